"""A TensorFlow step's nodes as spans and activities, for RunMetadata and the timeline made from it."""

import heapq
import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from pytest_gpumem.trace import Activity, Span, Trace

ESTIMATE_NOTE = (
    "Memory is TensorFlow's estimate from the sizes and lifetimes of outputs. It misses scratch memory, "
    "counts a shared buffer once for each output, and can't show a leak."
)

_GPU_ROW = re.compile(r"gpu:([0-9]{1,9})/(stream:\w+|memcpy)", re.IGNORECASE)


class Run(NamedTuple):
    """One execution of a node."""

    start: float
    end: float
    name: str


def activity_kind(name: str) -> Literal["kernel", "memcpy", "memset"]:
    lowered = name.lower()
    return "memcpy" if "memcpy" in lowered else "memset" if "memset" in lowered else "kernel"


def is_gpu_row(device: str) -> bool:
    """Whether a "device" is really one of the GPU tracer's rows, whose nodes are kernels and copies."""
    return _GPU_ROW.search(device) is not None


def add_runs(trace: Trace, runs_by_device: Mapping[str, list[Run]]) -> None:
    rows = {device: _GPU_ROW.search(device) for device in runs_by_device}
    with_streams = {row[1] for row in rows.values() if row and row[2] not in ("stream:all", "memcpy")}
    for device, runs in runs_by_device.items():
        row = rows[device]
        if row is None:
            trace.spans += _in_lanes(runs, device.replace("/job:localhost/replica:0/task:0/", ""))
        elif row[2] != "stream:all" or row[1] not in with_streams:  # `all` repeats the other streams
            stream = row[2].removeprefix("stream:")
            trace.activities += (
                Activity(name, activity_kind(f"{stream} {name}"), f"cuda:{row[1]}", stream, start, end)
                for start, end, name in runs
            )


def _in_lanes(runs: list[Run], device: str) -> list[Span]:
    """Nodes run side by side and name no thread. In one lane they would seem to call each other."""
    spans = []
    lanes: list[tuple[float, int]] = []
    for start, end, name in sorted(runs):
        lane = heapq.heappop(lanes)[1] if lanes and lanes[0][0] <= start else len(lanes)
        heapq.heappush(lanes, (end, lane))
        spans.append(Span(name, "operator", f"{device} lane {lane}", start, end))
    return spans
