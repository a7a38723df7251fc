"""Models from their config alone: placeholders, weights on the CPU, managed memory, and the usual stack."""

import ctypes
import importlib.util
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import recipes
import torch
from model_configs import MODELS

from pytest_gpumem import dryrun
from pytest_gpumem.cli import main
from pytest_gpumem.dryrun import placeholders, values

MIB = 1 << 20


def needs(*names):
    for name in names:
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"needs {name}")


def resident():
    return int(Path("/proc/self/statm").read_text("utf-8").split()[1]) * os.sysconf("SC_PAGESIZE")


def causes(reports):
    return [text for kind, text in reports if kind == "read"]


@pytest.mark.dryrun
@pytest.mark.usefixtures("machine")
class TestWeightsOnTheCpu:
    def test_a_large_model_takes_no_host_memory_and_is_unknown(self, reports):
        torch.ones(1, device="cuda")
        before = resident()
        with values.account(8 * MIB):
            model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(256))).half()
            assert resident() - before < 200 * MIB
            assert causes(reports) == []
            first, last = model[0].weight.detach(), model[-1].weight.detach()
            assert first.abs().sum().item() > 0
            assert causes(reports) == []
            for read in (
                last.sum,
                last.numpy,
                last[0].tolist,
                torch.inference_mode()(last[0].tolist),
                last[0, 0].item,
                lambda: last.cuda()[0, 0].item(),
                lambda: (last + 1).max(),
            ):
                reports.clear()
                read()
                assert "model on the CPU" in causes(reports)[0]
            reports.clear()
            assert last.copy_(first).equal(first)
            assert causes(reports) == []

    def test_small_models_and_other_tensors_have_torchs_own_numbers(self, nothing_unknown):
        with values.account(8 * MIB):
            for _ in range(8):
                assert torch.nn.Linear(1024, 1024).weight.abs().sum() > 0
            assert all(each.abs().sum() > 0 for each in [torch.randn(MIB) for _ in range(8)])

    def test_a_wrong_shape_is_still_an_error(self):
        weight = torch.empty(1024, 1024)
        values.forget(weight, "a test")
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            weight @ weight[:5]
        with pytest.raises(RuntimeError, match="size"):
            torch.empty(1024, 1000).copy_(weight)

    def test_a_placeholder_is_unknown_on_either_device(self, reports, tmp_path):
        safetensors = pytest.importorskip("safetensors.torch")
        shapes = {"small": torch.empty(4, dtype=torch.bfloat16), "large": torch.empty(1 << 32, device="meta")}
        (tmp_path / "model.safetensors").write_bytes(placeholders.placeholder_of(shapes))
        for device in ("cpu", "cuda"):
            loaded = safetensors.load_file(tmp_path / "model.safetensors", device)
            for name, tensor in loaded.items():
                assert (tensor.shape, tensor.dtype) == (shapes[name].shape, shapes[name].dtype)
                reports.clear()
                tensor.float().cuda()[0].item()
                assert "placeholder" in causes(reports)[0]
        safetensors.save_file({"real": torch.ones(2)}, tmp_path / "real.safetensors")
        assert safetensors.load_file(tmp_path / "real.safetensors")["real"].tolist() == [1, 1]


class TestPlaceholderCommand:
    @pytest.mark.slow
    def test_it_has_the_models_tensors_and_loads_nowhere_else(self, tmp_path, capsys):
        needs("transformers")
        config = MODELS["llama-small"] | {"tie_word_embeddings": True}
        (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8")
        for _ in range(2):
            assert main(["placeholder", str(tmp_path)]) == 0
        assert "LlamaForCausalLM, 4,064,512 parameters, 7.75 MiB" in capsys.readouterr().out
        assert (tmp_path / "model.safetensors").stat().st_size < 10_000
        code = f"import safetensors; safetensors.safe_open({str(tmp_path / 'model.safetensors')!r}, 'pt')"
        done = subprocess.run([sys.executable, "-c", code], env={}, capture_output=True, text=True)
        assert "SafetensorError" in done.stderr

    @pytest.mark.parametrize(
        ("files", "message"),
        [
            ({}, "has no config.json"),
            ({"config.json": "{"}, "is not a model's config"),
            ({"config.json": "3"}, "is not a model's config"),
            ({"config.json": '{"quantization_config": {"bits": 4}}'}, "quantize as you load it"),
            ({"config.json": "{}", "model.safetensors": "real"}, "may be real weights"),
            ({"config.json": "{}", "model-00001-of-00002.safetensors": "real"}, "may be real weights"),
            ({"config.json": "{}", "pytorch_model.bin": "real"}, "may be real weights"),
            pytest.param({"config.json": '{"model_type": "x"}'}, "transformers", marks=pytest.mark.slow),
        ],
    )
    def test_a_refusal_leaves_the_folder_as_it_was(self, tmp_path, capsys, files, message):
        for name, text in files.items():
            (tmp_path / name).write_text(text, encoding="utf-8")
        assert main(["placeholder", str(tmp_path)]) == 2
        assert message in capsys.readouterr().err
        assert {path.name: path.read_text("utf-8") for path in tmp_path.iterdir()} == files


@pytest.mark.dryrun
def test_managed_memory_can_be_used_and_is_not_charged(machine):
    runtime, address = ctypes.CDLL(None), ctypes.c_void_p()
    before, free = dryrun.managed_bytes(), torch.cuda.mem_get_info()[0]
    assert runtime.cudaMallocManaged(ctypes.byref(address), ctypes.c_size_t(1 << 30), 1) == 0
    ctypes.memset(address, 1, 16)
    assert (dryrun.managed_bytes() - before, torch.cuda.mem_get_info()[0]) == (1 << 30, free)
    assert runtime.cudaFree(address) == 0


EXITS = """
    import ctypes, os, torch

    def test_first():
        torch.empty(3 << 20, dtype=torch.uint8, device="cuda")
        ctypes.CDLL(None).cudaMallocManaged(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(5 << 20), 1)

    def test_exits():
        kept = torch.empty(7 << 20, dtype=torch.uint8, device="cuda")
        os._exit(ctypes.CDLL(None).cudaMallocArray() and 9)

    if __name__ == "__main__":
        test_exits()
"""


@pytest.mark.slow
@pytest.mark.dryrun
@pytest.mark.parametrize("runner", [[], ["-mpytest", "--gpumem", "-pno:randomly"]], ids=["program", "pytest"])
def test_a_library_that_ends_the_process_leaves_the_figures_so_far(tmp_path, runner):
    (tmp_path / "test_it.py").write_text(textwrap.dedent(EXITS), encoding="utf-8")
    command = [sys.executable, "-m", "pytest_gpumem", "dry-run", "h100x2", "--", sys.executable, *runner]
    done = subprocess.run([*command, "test_it.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 9
    said, _, figures = " ".join(done.stderr.split()).partition("Until then:")
    assert "cudaMallocArray is not modelled in a dry run (reached at test_it.py:10)" in said
    assert "cuda:0: peak 7.00 MiB" in figures
    assert not runner or ("test_first 3.00 MiB" in figures and "5.00 MiB of managed memory" in figures)


@pytest.mark.very_slow
@pytest.mark.dryrun
def test_generate_runs_to_its_limit_at_real_size_and_its_cache_is_exact(cuda, monkeypatch):
    needs("transformers", "accelerate")
    for name, value in recipes.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    (cuda.path / "config.json").write_text(json.dumps(MODELS["llama-8b"]), encoding="utf-8")
    assert main(["placeholder", str(cuda.path)]) == 0
    cuda.write("""
        from transformers import AutoModelForCausalLM

        @pytest.fixture(scope="module")
        def model(): return AutoModelForCausalLM.from_pretrained(".", device_map="cuda")

        @pytest.mark.parametrize("sampled", [False, True])
        def test_it(model, sampled):
            ids = torch.randint(5, 50000, (4, 1024), device="cuda")
            out = model.generate(ids, max_new_tokens=16, do_sample=sampled, return_dict_in_generate=True)
            assert out.sequences.shape == (4, 1024 + 16)
            cache = sum(each.keys.nbytes + each.values.nbytes for each in out.past_key_values.layers)
            assert cache == 4 * (1024 + 15) * 32 * 2 * 8 * 128 * 2
    """)
    cuda.gate("--gpumem-update", fresh=True).expect(passed=2)
    assert "2 ok on" in cuda.gate(fresh=True).expect(passed=2).words


@pytest.mark.very_slow
@pytest.mark.dryrun
@pytest.mark.parametrize("name", recipes.RECIPES)
def test_each_recipe_runs_with_a_small_model(name):
    needs("accelerate", "bitsandbytes", "deepspeed", "diffusers", "liger_kernel", "peft", "torchao", "trl")
    outcome = recipes.run(name, small=True)
    assert outcome.code == 0, outcome.output
    assert "of headroom on" in outcome.output
    assert "not modelled in a dry run" not in outcome.output
    assert name == "sparse" or "weights" in outcome.output.partition("tensors at the peak")[2]
    assert name != "experts" or "assumed to be balanced" in outcome.output
