"""Run the CUDA build of torch with no GPU, on a runtime that allocates and doesn't compute."""

from pytest_gpumem.dryrun.loader import activate, active, child_environment, watch
from pytest_gpumem.dryrun.machines import Machine, parse_machine

__all__ = ["Machine", "activate", "active", "child_environment", "parse_machine", "watch"]
