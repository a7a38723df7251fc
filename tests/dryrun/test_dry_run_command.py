import subprocess
import sys

import pytest


def dry_run(*arguments):
    command = [sys.executable, "-m", "pytest_gpumem", "dry-run", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.dryrun
def test_the_command_keeps_its_arguments_output_and_exit_code():
    code = (
        "import sys; from pytest_gpumem import dryrun; print(dryrun.active().name, sys.argv[1:]); sys.exit(7)"
    )
    result = dry_run("l40sx4", "--", sys.executable, "-c", code, "--help", "--", "a b")
    assert (result.returncode, result.stdout) == (7, "l40sx4 ['--help', '--', 'a b']\n")
    assert "dry run of l40sx4" in result.stderr


@pytest.mark.slow
@pytest.mark.dryrun
@pytest.mark.parametrize(
    ("arguments", "printed"),
    [
        (["l4", "--values=1M", "--"], "1.0\n"),
        (["l4", "--values", "0"], "0.0\n"),
        (["--values=0", "l4", "--"], "0.0\n"),
    ],
)
def test_the_budget_of_values(arguments, printed):
    code = "import torch; print(torch.ones(1, device='cuda').item())"
    assert dry_run(*arguments, sys.executable, "-c", code).stdout == printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["h1000", "--", "true"], "Did you mean h100?"),
        (["h100", "--values=lots", "--", "true"], "'lots' is not a size"),
        (["h100", "--value-budget=1", "--", "true"], "unknown option --value-budget"),
        (["h100"], "No command to run"),
        (["h100", "--"], "No command to run"),
        pytest.param(
            ["h100", "--", "no-such-program"], "Can't run 'no-such-program'", marks=pytest.mark.dryrun
        ),
        pytest.param(["h100", "--", "train.py"], "python train.py", marks=pytest.mark.dryrun),
    ],
)
def test_bad_input(arguments, message):
    result = dry_run(*arguments)
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.dryrun
def test_it_ends_with_the_peak_and_the_headroom_whatever_the_program_resets():
    code = "import torch; torch.empty(1 << 30, device='cuda:1'); torch.cuda.empty_cache()\n"
    code += "torch.cuda.reset_peak_memory_stats(1)"
    _, line = dry_run("l4x2", "--", sys.executable, "-c", code).stderr.splitlines()
    assert line.startswith("gpumem: cuda:1: peak 4.00 GiB, reserved 4.00 GiB; 17.3 GiB of headroom on l4")


@pytest.mark.slow
@pytest.mark.dryrun
def test_a_program_that_ran_out_of_memory_is_given_no_headroom():
    code = "import torch; x = torch.empty(1, device=0); torch.empty(1 << 40, device=0)"
    last = dry_run("l4", "--", sys.executable, "-c", code).stderr.splitlines()[-1]
    assert "it ran out of memory on l4" in last


SAVES = """
import os, shutil, sys, torch, safetensors.torch
from pytest_gpumem import GpumemError
state = {"weight": torch.zeros(4)}
def in_two_steps(path):
    torch.save(state, "unfinished")
    os.replace("unfinished", path)
ways = [
    lambda path: torch.save(state, path),
    lambda path: torch.save(state, open(path, "wb")),
    lambda path: safetensors.torch.save_file(state, path),
    in_two_steps,
]
ways += [os.remove, lambda path: shutil.rmtree("real", ignore_errors=True)] if "real" in sys.argv[1] else []
for way in ways:
    try: way(sys.argv[1])
    except GpumemError as error: print(error)
torch.load("real/last.pth.tar")
"""


@pytest.mark.dryrun
@pytest.mark.slow
def test_it_replaces_its_own_checkpoints_and_never_a_real_runs(tmp_path, monkeypatch, torch_loaded):
    pytest.importorskip("safetensors")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "real").mkdir()
    torch_loaded.save(torch_loaded.ones(4), real := tmp_path / "real/last.pth.tar")
    weights = real.read_bytes()
    refused = dry_run("l4", sys.executable, "-c", SAVES, "real/last.pth.tar")
    assert (refused.returncode, real.read_bytes()) == (0, weights)
    assert refused.stdout.count("real/last.pth.tar was there before this dry run") == 6
    for _ in range(2):
        own = dry_run("l4", sys.executable, "-c", SAVES, "own.pt")
        assert (own.returncode, own.stdout) == (0, "")
        assert f"don't resume a real run from {tmp_path}/own.pt" in own.stderr
