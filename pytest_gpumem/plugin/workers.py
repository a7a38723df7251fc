"""What passes between an xdist controller and its workers, which may share no disk."""

from typing import Any, NamedTuple

import msgspec
import pytest

from pytest_gpumem.gate.baselines.store import Baselines
from pytest_gpumem.gate.results import Run

_BRIEFING = "gpumem_briefing"


class Briefing(NamedTuple):
    """What a Runner is told."""

    machine: Run | None
    """None when it must look for itself."""
    baselines: Baselines


def has_remote_workers(config: pytest.Config) -> bool:
    """Whether tests run where this process's GPU, or lack of one, says nothing."""
    specs = config.getoption("tx", None) or ()
    return config.getoption("dist", "no") != "no" and any(
        spec.rpartition("*")[2] != "popen" for spec in specs
    )


def send_briefing(node: Any, briefing: Briefing) -> None:
    baselines = briefing.baselines
    keys = baselines.contents if briefing.machine is None else baselines.keys(briefing.machine.platform)
    node.workerinput[_BRIEFING] = (
        msgspec.to_builtins(briefing.machine),
        {key: baselines.contents[key] for key in keys},
        baselines.folder_name,
    )


def briefing_of(config: pytest.Config) -> Briefing:
    machine, contents, folder_name = config.workerinput.get(_BRIEFING, (None, {}, ""))  # type: ignore[attr-defined]
    return Briefing(machine and msgspec.convert(machine, Run), Baselines(contents, folder_name))
