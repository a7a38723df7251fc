"""The dry run against real GPUs. These run on a GPU where there is one, and in a dry run otherwise."""

import importlib.util
import json
from pathlib import Path

import pytest

from pytest_gpumem import dryrun
from pytest_gpumem.dryrun.machines import known_gpus

pytestmark = pytest.mark.cuda

PROGRAMS = Path(__file__).with_name("programs")
GIB = 1 << 30
# What torch gives cuBLAS from sm90, and before. Each record is run with its own card's, on any card.
LARGE_WORKSPACE, SMALL_WORKSPACE = ":4096:8", ":4096:2:16:8"


# docs/dry-run.md has the source of each record.
@pytest.mark.parametrize(
    ("program", "needs", "workspace", "record", "error"),
    [
        ("cross_entropy", "torch", LARGE_WORKSPACE, 1_048_584_196, 0),
        ("cross_entropy_reserved", "torch", LARGE_WORKSPACE, 1_050_673_152, 0),
        ("encoder_layer", "torch", LARGE_WORKSPACE, 94_398_464, 0),
        ("gpt2", "transformers", SMALL_WORKSPACE, 4.62 * GIB, 0.01),
        ("gpt2_checkpointed", "transformers", SMALL_WORKSPACE, 2.55 * GIB, 0.01),
        ("resnet50", "torchvision", SMALL_WORKSPACE, 2_791_636_480, 0.01),
    ],
)
def test_public_record(python, program, needs, workspace, record, error):
    if importlib.util.find_spec(needs) is None:
        pytest.skip(f"{needs} is not installed")
    # Some versions of torch give cuBLASLt 1 MiB of its own, which the records don't have.
    workspaces = {"CUBLAS_WORKSPACE_CONFIG": workspace, "TORCH_CUBLASLT_UNIFIED_WORKSPACE": "1"}
    figure = int(python(PROGRAMS / "records.py", program, **workspaces))
    assert figure == pytest.approx(record, rel=error, abs=0)


@pytest.mark.dryrun
def test_a_dry_run_of_this_card_gives_this_cards_figures(python):
    """On a GPU this compares the two directly. Without one, it shows that every figure repeats."""
    here = json.loads(python(PROGRAMS / "workloads.py"))
    alike = [
        name for name, gpu in known_gpus().items() if [gpu.capability, gpu.multiprocessors] == here["card"]
    ]
    if not alike:
        pytest.skip("this card is not in the dry run's table")
    real, dry = here["peaks"], json.loads(python(PROGRAMS / "workloads.py", on=alike[0]))["peaks"]

    for exact in ("mlp", "transformer", "churn"):
        assert dry[exact]["requested"] == real[exact]["requested"], exact
    for lower_bound in ("convolutions", "lstm"):
        assert 0 < dry[lower_bound]["requested"] <= real[lower_bound]["requested"], lower_bound
    if dryrun.active():
        assert dry == real
