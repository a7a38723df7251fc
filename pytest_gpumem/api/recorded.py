"""Figures from a trace that a subprocess, a cluster job or another framework wrote."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from pytest_gpumem.analysis.gated_devices import gated_devices, in_order, trace_notes
from pytest_gpumem.analysis.profile import Figures, profile_log
from pytest_gpumem.readers import read_trace


@dataclass(frozen=True, kw_only=True)
class RecordedTrace:
    """Whole bytes and counts. A figure that is not known is None, and `notes` says why.

    The overall figures cover the GPUs, or the host when the run used no GPU.
    """

    source: str
    """`kineto`, `snapshot`, `run-metadata`, `tensorflow-timeline`, `xspace` or `paddle`."""
    peak: int | None
    """The highest device's. The other figures are sums."""
    unreleased: int | None
    unreleased_count: int | None
    allocations: int | None
    earlier_freed: int | None
    earlier_freed_count: int | None
    devices: dict[str, Figures]
    """Every device with memory events, the host too: `cuda:0`, `cpu`, or a TensorFlow allocator's name."""
    notes: list[str]


def load(path: str | os.PathLike[str]) -> RecordedTrace:
    """Read a trace file, or the newest trace in a folder. Raises GpumemError if it can't be read."""
    trace = read_trace(path)
    devices = {device: profile_log(trace.memory[device]).figures for device in in_order(trace.memory)}
    gated = [devices[device] for device in gated_devices(trace)]

    def overall(figure: str, combine: Callable[[list[int]], int] = sum) -> int | None:
        values = [getattr(figures, figure) for figures in gated]
        return None if not values or None in values else combine(values)

    return RecordedTrace(
        source=trace.source,
        peak=overall("peak", max),
        unreleased=overall("unreleased"),
        unreleased_count=overall("unreleased_count"),
        allocations=overall("allocations"),
        earlier_freed=overall("earlier_freed"),
        earlier_freed_count=overall("earlier_freed_count"),
        devices=devices,
        notes=trace_notes(trace),
    )
