"""What this process measures on, as the head of a Run."""

import pytest

from pytest_gpumem import dryrun
from pytest_gpumem.capture.hardware import find_gpu, torch_version
from pytest_gpumem.errors import GpumemError
from pytest_gpumem.gate.results import Run
from pytest_gpumem.plugin.settings import Settings

CPU_TENSORS = "CPU tensors"


def describe_machine(config: pytest.Config, settings: Settings) -> Run:
    stand_in = None if settings.device == "cpu" else dryrun.active()
    if config.getoption("gpumem_dry_run") and settings.device == "cpu":
        raise GpumemError("a dry run measures CUDA memory. Leave out --gpumem-device=cpu, or the dry run.")
    if stand_in is not None:
        platform, device = f"dryrun-sm{stand_in.capability}", f"a dry run of {stand_in.name}"
    elif settings.device == "cpu":
        platform, device = "cpu", CPU_TENSORS
    elif gpu := find_gpu():
        platform = device = gpu.platform
    elif settings.device == "cuda" or settings.policy.strict:
        why = "--gpumem-device=cuda" if settings.device == "cuda" else "--gpumem-strict"
        raise GpumemError(
            f"{why} needs a GPU, and torch finds none. Check the driver and CUDA_VISIBLE_DEVICES, "
            "or use --gpumem-dry-run=h100, or measure CPU tensors with --gpumem-device=cpu."
        )
    else:
        platform, device = "cpu", f"{CPU_TENSORS} (no GPU)"
    inside = settings.baselines.is_relative_to(config.rootpath)
    return Run(
        platform=settings.platform or platform,
        torch=torch_version(),
        device=device,
        dry_run=stand_in.name if stand_in else None,
        baselines=settings.baselines.relative_to(config.rootpath).as_posix() if inside else None,
    )
