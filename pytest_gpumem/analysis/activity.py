"""How long the GPUs worked, moved memory and waited."""

from collections.abc import Iterable
from typing import NamedTuple

from pytest_gpumem.analysis.calltree import CallTree
from pytest_gpumem.trace import Activity, Trace


class GpuTime(NamedTuple):
    """Microseconds. All are None when the trace has no device activity: unknown, not 0."""

    busy: float | None = None
    """Some kernel, copy or set was running."""
    memory: float | None = None
    """Some copy or set was running. It is part of `busy`."""
    idle: float | None = None
    """Nothing was running, between a device's first work and its last."""


def gpu_time(trace: Trace) -> GpuTime:
    """Merged on each device, and then summed."""
    devices = gpu_time_by_device(trace).values()
    return GpuTime(*map(sum, zip(*devices, strict=True)))


def gpu_time_by_device(trace: Trace) -> dict[str, GpuTime]:
    by_device: dict[str, list[Activity]] = {}
    for activity in trace.activities:
        by_device.setdefault(activity.device, []).append(activity)
    times = {}
    for device, activities in by_device.items():
        busy, idle = _covered_and_gaps(activities)
        memory, _ = _covered_and_gaps(work for work in activities if work.kind != "kernel")
        times[device] = GpuTime(busy, memory, idle)
    return times


def durations_by_path(trace: Trace) -> dict[tuple[str, tuple[str, ...]], list[float]]:
    """Of each device's kernels, copies and sets, by the path of calls that ends in them."""
    durations: dict[tuple[str, tuple[str, ...]], list[float]] = {}
    if trace.activities:
        tree = CallTree(trace)
        for work in trace.activities:
            durations.setdefault((work.device, tree.path_to_activity(work)), []).append(work.end - work.start)
    return durations


def _covered_and_gaps(activities: Iterable[Activity]) -> tuple[float, float]:
    intervals = sorted((work.start, work.end) for work in activities)
    covered = gaps = 0.0
    reached = intervals[0][0] if intervals else 0.0
    for start, end in intervals:
        if start > reached:
            gaps += start - reached
            reached = start
        if end > reached:
            covered += end - reached
            reached = end
    return covered, gaps
