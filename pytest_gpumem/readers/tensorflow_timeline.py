"""TensorFlow 1's timeline.json, whose counters give each allocator's estimated level."""

from collections import defaultdict
from typing import Any

from pytest_gpumem.readers.chrome import decode
from pytest_gpumem.readers.problems import Damaged
from pytest_gpumem.readers.records import Record, add_log
from pytest_gpumem.readers.tensorflow_steps import ESTIMATE_NOTE, Run, add_runs
from pytest_gpumem.trace import Trace

HOW_TO_RECORD = "Write it with generate_chrome_trace_format(show_memory=True)."


def read_timeline(data: bytes) -> Trace:
    # A counter's argument is named after its allocator, so no fixed set of fields will do.
    events, _ = decode(data, dict[str, Any])
    devices: dict[int | str, str] = {}
    runs: dict[int | str, list[Run]] = defaultdict(list)
    levels: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for event in events:
        args = event.args or {}
        name = args["name"] if isinstance(args.get("name"), str) else event.name
        if event.ph == "M" and event.name == "process_name":
            devices[event.pid] = name.removesuffix(" Compute")
        elif event.ph == "X" and event.ts is not None:
            runs[event.pid].append(Run(event.ts, event.ts + max(event.dur, 0), name))
        elif event.ph == "C" and event.cat == "Memory":
            level = args.get(event.name)
            if event.ts is None or not isinstance(level, int):
                raise Damaged("a memory counter has no time or no level")
            levels[event.name].append((event.ts, level))
    trace = Trace("tensorflow-timeline")
    add_runs(trace, {devices.get(pid, str(pid)): found for pid, found in runs.items()})
    for allocator, points in levels.items():
        points.sort(key=lambda point: point[0])
        steps = zip([(0.0, 0), *points], points, strict=False)
        add_log(trace, allocator, (Record(at, new - old, level=new) for (_, old), (at, new) in steps))
    if trace.memory:
        trace.notes.append(ESTIMATE_NOTE)
    return trace
