"""Time the way from a Kineto file to paired memory events, beside torch-tb-profiler.

    python benchmarks/read_trace.py [TRACE] [--tb-python=PYTHON] [--scale=10]

With no TRACE, it generates one of about 216,000 events. Each run is a process of its own, and the
figures are the least CPU time of the runs, without imports, and the highest resident memory.
The two tools' rows are also compared. `--scale` measures growth, on the trace repeated that often.
"""

import argparse
import gzip
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def ours():
    from pytest_gpumem.analysis.operators import memory_events
    from pytest_gpumem.gc_pause import collector_paused
    from pytest_gpumem.readers import read_trace

    @collector_paused()  # as the `events` command has it
    def read(path):
        trace = read_trace(path)
        return [
            (event.operator or "<unknown>", event.size, event.allocated_at, event.released_at)
            for device in trace.memory
            for event in memory_events(trace, device)
        ]

    return read


def theirs():
    from torch_tb_profiler.profiler.data import RunProfileData
    from torch_tb_profiler.run import RunProfile

    def read(path):
        with tempfile.TemporaryDirectory() as cache:
            data = RunProfileData.parse("worker", 0, path, cache)
        profile = RunProfile("worker", 0)
        profile.memory_snapshot, profile.profiler_start_ts = data.memory_snapshot, data.profiler_start_ts
        devices = profile.get_memory_events(time_metric="us", memory_metric="B")["rows"]
        return [row[:4] for rows in devices.values() for row in rows]

    return read


def run_once(tool, path):
    read = {"ours": ours, "theirs": theirs}[tool]()
    began, began_user = time.process_time(), os.times().user
    rows = read(path)
    seconds, user = time.process_time() - began, os.times().user - began_user
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps({"seconds": seconds, "user": user, "memory": peak, "rows": rows}))


def child(python, *arguments):
    """Large work stays out of this process, whose resident memory its children would report as theirs."""
    done = subprocess.run([python, __file__, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr}\nA run failed. Is torch-tb-profiler installed? See --tb-python.")
    return done.stdout


def measure(label, python, tool, path, runs):
    results = [json.loads(child(python, path, f"--child={tool}")) for _ in range(runs)]
    seconds, memory = min(run["seconds"] for run in results), max(run["memory"] for run in results)
    # The kernel's share is mostly page faults, whose cost swings widely on a virtual machine.
    user, rows = min(run["user"] for run in results), results[0]["rows"]
    print(f"{label:24} {seconds:6.2f} s ({user:.2f} s user) {memory / 2**20:7,.0f} MiB {len(rows):9,} rows")
    return seconds, memory, rows


def count_same(mine, others):
    """torch-tb-profiler rounds times to 0.01 us."""

    def in_order(rows):
        return sorted(rows, key=lambda row: (row[2] or 0, row[3] or 0, row[1], row[0]))

    return sum(
        a[:2] == b[:2]
        and all(
            x == y or (None not in (x, y) and abs(x - y) < 0.011) for x, y in zip(a[2:], b[2:], strict=True)
        )
        for a, b in zip(in_order(mine), in_order(others), strict=False)
    )


def generate(calls=24_000):
    """Operators that each allocate a block, launch a kernel and free the block before last."""
    events, level, sizes = [], 0, [512 * (1 + call * 7919 % 4096) for call in range(calls)]

    def add(phase, category, name, at, args, pid=100, tid=100, **more):
        events.append(
            {
                "ph": phase,
                "cat": category,
                "name": name,
                "pid": pid,
                "tid": tid,
                "ts": at,
                **more,
                "args": args,
            }
        )

    def memory(at, call, sign):
        nonlocal level
        level += sign * sizes[call]
        block = {"Device Type": 1, "Device Id": 0, "Addr": (1 + call % 4) << 32, "Bytes": sign * sizes[call]}
        add(
            "i",
            "cpu_instant_event",
            "[memory]",
            at,
            {**block, "Total Allocated": level, "Total Reserved": 1 << 30},
        )

    for call in range(calls):
        at, ids = 1_700_000_000_000_000 + call * 100, {"External id": call + 1, "correlation": call + 1}
        shapes = {"External id": call + 1, "Input Dims": [[64, 512], [512, 512]], "Input type": ["float"] * 2}
        add("X", "cpu_op", "aten::linear", at, shapes, dur=80)
        add("X", "cpu_op", f"aten::op{call % 50}", at + 5, shapes, dur=60)
        add("X", "cpu_op", "aten::empty", at + 10, shapes, dur=10)
        memory(at + 15, call, 1)
        add("X", "cuda_runtime", "cudaLaunchKernel", at + 30, ids, dur=10)
        add("s", "ac2g", "ac2g", at + 30, {}, id=call + 1)
        kernel = {**ids, "device": 0, "stream": 7, "grid": [64, 1, 1], "block": [128, 1, 1]}
        add("X", "kernel", f"void kernel{call % 50}<float>(float*)", at + 50, kernel, pid=0, tid=7, dur=40)
        add("f", "ac2g", "ac2g", at + 50, {}, pid=0, tid=7, id=call + 1)
        if call >= 2:
            memory(at + 90, call - 2, -1)
    return events


def write_repeated(source, target, times):
    """The source's events, or generated ones, `times` over, each copy after the last."""
    if source is None:
        events = generate()
    else:
        data = Path(source).read_bytes()
        events = json.loads(gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data)["traceEvents"]
    events = [event for event in events if "ts" in event]
    period = (
        max(event["ts"] + event.get("dur", 0) for event in events) - min(event["ts"] for event in events) + 1
    )
    with open(target, "w") as file:
        file.write('{"schemaVersion": 1, "traceEvents": [')
        for copy in range(times):
            shifted = [{**event, "ts": event["ts"] + copy * period} for event in events]
            file.write(("," if copy else "") + json.dumps(shifted)[1:-1])
        file.write("]}")


def compare(args, folder):
    def repeated(times):
        path = Path(folder, f"{times}.pt.trace.json")
        child(sys.executable, *filter(None, [args.trace]), f"--write={path}", f"--scale={times}")
        return path

    path = args.trace or repeated(1)
    seconds, _, rows = measure("pytest-gpumem", sys.executable, "ours", path, args.runs)
    their_seconds, _, their_rows = measure("torch-tb-profiler", args.tb_python, "theirs", path, args.runs)
    print(f"{their_seconds / seconds:.1f} times faster; {count_same(rows, their_rows):,} rows are the same")
    if args.scale:
        small = measure("uncompressed, once", sys.executable, "ours", repeated(1), args.runs)
        large = measure(
            f"uncompressed, {args.scale} times", sys.executable, "ours", repeated(args.scale), args.runs
        )
        print(f"time grows {large[0] / small[0]:.1f} times, and memory {large[1] / small[1]:.1f} times")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trace", nargs="?")
    parser.add_argument("--tb-python", default=sys.executable, help="a Python that has torch-tb-profiler")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--scale", type=int, default=0)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    parser.add_argument("--write", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        run_once(args.child, args.trace)
    elif args.write:
        write_repeated(args.trace, args.write, args.scale)
    else:
        with tempfile.TemporaryDirectory() as folder:
            compare(args, folder)


if __name__ == "__main__":
    main()
