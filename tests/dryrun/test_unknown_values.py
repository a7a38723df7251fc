"""What a dry run did not compute is never passed off as known."""

import ctypes
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pytest_gpumem.dryrun import values

pytestmark = [pytest.mark.dryrun, pytest.mark.usefixtures("machine")]

MIB = 1 << 20
TO_DEVICE = 1


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


@pytest.fixture
def read(reports):
    """A tensor's first value, or why it is unknown."""

    def first_of(tensor):
        reports.clear()
        value = tensor.flatten()[0].item()
        return next((cause for kind, cause in reports if kind == "read"), value)

    return first_of


def address(tensor):
    return ctypes.c_void_p(tensor.data_ptr())


def launch_a_foreign_kernel():
    ctypes.CDLL(None).cudaLaunchKernel()


class TestBudget:
    def test_small_tensors_stay_known_beside_a_model_that_is_not(self, read, reports):
        with values.account(16 * MIB):
            weights = [ones(size) for size in [1 << 33] + [MIB // 2] * 20 + [MIB // 8] * 20]
            ids = torch.arange(1, 4096, device="cuda")
            assert reports == []
            assert [read(weights[1]), read(ids * 2)] == [1, 2]
            for unknown in (weights[0], weights[20], weights[0][:4095] + ids):
                assert "budget" in read(unknown)

    def test_zeros_are_free(self, read):
        with values.account(MIB):
            assert read(torch.zeros(1 << 33, device="cuda")[:4] + 1) == 1
            assert read(torch.full((4,), -0.0, device="cuda").reciprocal()) == -torch.inf

    def test_freeing_gives_the_memory_back(self, read):
        with values.account(16 * MIB):
            assert [read(ones(2 * MIB)) for _ in range(5)] == [1] * 5

    def test_work_is_bounded_for_one_operator_and_for_all(self, read):
        with values.account(16 * MIB):
            assert "budget" in read(ones(700, 700) @ ones(700, 700))
            x = ones(400, 400)
            results = [read(x @ x) for _ in range(70)]
            assert results[0] == 400
            assert "budget" in results[-1]
            assert read(ones(3) + 1) == 2

    def test_what_another_account_holds_does_not_count(self, read):
        with values.account(16 * MIB):
            leaked = ones(3 * MIB)
        with values.account(16 * MIB):
            assert read(ones(3 * MIB)) == read(leaked) == 1

    def test_a_known_write_mends_a_tensor_only_if_it_covers_it(self, read):
        x = ones(1 << 30)[:4].clone()
        x[:2] = 5
        assert "budget" in read(x)
        assert read(x.fill_(7)) == 7


class TestOtherWriters:
    def test_another_librarys_copies_and_fills_take_effect(self, read):
        x, y, host = ones(4, dtype=torch.uint8), ones(4, dtype=torch.uint8), (ctypes.c_uint8 * 2)(7, 8)
        cuda, two = ctypes.CDLL(None), ctypes.c_size_t(2)
        cuda.cudaMemcpy(address(x[1:]), host, two, TO_DEVICE)
        cuda.cudaMemset(address(y), 9, two)
        cuda.cudaMemcpy(address(y[2:]), address(x), two, 3)
        assert (x.tolist(), y.tolist()) == ([1, 7, 8, 1], [9, 9, 1, 7])
        unknown = ones(1 << 31, dtype=torch.uint8)
        cuda.cudaMemcpy(address(x), address(unknown), two, 3)
        assert "budget" in read(x)

    def test_a_foreign_kernel_makes_all_that_is_older_unknown_for_its_own_account(self, read, reports):
        shared = ones(1)
        with values.account(MIB):
            own = ones(1)
            launch_a_foreign_kernel()
            assert all("kernel outside torch" in read(each) for each in (shared, own))
            assert read(ones(1)) == 1
        with values.account(MIB):
            assert read(shared) == 1
            assert [kind for kind, _ in reports] == ["doubt"]
            assert "kernel outside torch" in read(own)

    def test_tritons_arguments_stay_unknown(self, read, tmp_path, monkeypatch):
        pytest.importorskip("triton")
        source = "import triton, triton.language as tl\n@triton.jit\ndef put(at): tl.store(at, 5.0)"
        (tmp_path / "a_triton_kernel.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        target, bystander = ones(1), ones(1)
        with values.account(MIB):
            __import__("a_triton_kernel").put[(1,)](target)
        assert ("kernel outside torch" in read(target), read(bystander)) == (True, 1)

    def test_a_graphs_replay_makes_its_targets_unknown(self, python):
        code = """
import torch
from pytest_gpumem import dryrun
dryrun.watch(lambda kind, cause: print(cause))
x, bystander, graph = torch.ones(1, device="cuda"), torch.ones(1, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    x += 1
print(x.fill_(3).item())
graph.replay()
print(bystander.item(), x.item())
"""
        assert python("-c", code) == "3.0\na CUDA graph wrote it\n1.0 0.0\n"

    def test_a_custom_operator_runs_once_and_has_values(self, read):
        calls = []

        @torch.library.custom_op("gpumem_tests::double", mutates_args=(), device_types=("cpu", "cuda"))
        def double(x: torch.Tensor) -> torch.Tensor:
            calls.append(x.device.type)
            return x * 2

        assert (read(double(ones(1))), calls) == (2, ["cuda"])


@pytest.mark.parametrize(
    "operation",
    [
        lambda x, bad: x[bad],
        lambda x, bad: x.index_put_((bad,), x[:1].clone()),
        lambda x, bad: x.gather(0, bad[None]),
        lambda x, bad: x.index_select(0, bad),
        lambda x, bad: x.scatter_add(0, bad[None], x),
        lambda x, bad: torch.nn.functional.embedding(bad, x),
        lambda x, bad: torch.nn.functional.cross_entropy(x[:1], bad),
    ],
)
def test_an_index_out_of_range_raises(operation):
    with pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range)"):
        operation(ones(2, 2), torch.tensor([5], device="cuda"))


def test_a_singular_matrix_raises_as_on_a_card():
    with pytest.raises(torch.linalg.LinAlgError):
        ones(3, 3).inverse()


@pytest.mark.slow
def test_a_program_with_no_plugin_is_told_once():
    code = "import torch; x = torch.ones(1 << 30, device='cuda'); x[0].item(), x[1].item()"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert printed.count("was read as zero: it is beyond the budget") == 1


@pytest.mark.slow
def test_the_allocators_events_are_the_same_with_values_and_without(python):
    program = Path(__file__).with_name("programs") / "allocator_events.py"
    on, off = (
        json.loads(python(program, on="h100", GPUMEM_DRY_RUN_VALUES=size)) for size in ("1073741824", "0")
    )
    assert (on.pop("one"), off.pop("one")) == (1, 0)
    assert on == off
    assert min(map(len, on.values())) > 50
