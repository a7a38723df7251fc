"""TensorFlow's RunMetadata, or the StepStats inside it, as binary or text protobuf."""

from collections import defaultdict
from typing import Any

from pytest_gpumem.readers.protobufs import Schema, parse, text
from pytest_gpumem.readers.records import Record, add_log
from pytest_gpumem.readers.tensorflow_steps import ESTIMATE_NOTE, Run, add_runs, is_gpu_row
from pytest_gpumem.trace import Trace

HOW_TO_RECORD = "Run the session with RunOptions(trace_level=RunOptions.FULL_TRACE)."

STEP_STATS: Schema = {
    "StepStats": {"dev_stats": (1, "Device[]")},
    "Device": {"device": (1, "bytes"), "node_stats": (2, "Node[]")},
    "Node": {
        "node_name": (1, "bytes"),
        "all_start_micros": (2, "int64"),
        "all_end_rel_micros": (5, "int64"),
        "memory": (6, "Memory[]"),
        "output": (7, "Output[]"),
        "timeline_label": (8, "bytes"),
    },
    "Memory": {"allocator_name": (1, "bytes"), "allocation_records": (6, "Record[]")},
    "Record": {"alloc_micros": (1, "int64"), "alloc_bytes": (2, "int64")},
    "Output": {"slot": (1, "int32"), "tensor_description": (3, "Tensor")},
    "Tensor": {"allocation_description": (4, "Allocation")},
    "Allocation": {"requested_bytes": (1, "int64"), "allocator_name": (3, "bytes")},
}
RUN_METADATA: Schema = {"RunMetadata": {"step_stats": (1, "StepStats")}, **STEP_STATS}


def read_run_metadata(data: bytes, *, as_text: bool, bare: bool) -> Trace:
    """`bare` is for a file that holds only the StepStats."""
    root = parse(STEP_STATS if bare else RUN_METADATA, data, as_text=as_text)
    trace = Trace("run-metadata")
    runs: dict[str, list[Run]] = defaultdict(list)
    nodes: list[tuple[Run, Any]] = []
    for stats in (root if bare else root.step_stats).dev_stats:
        device = text(stats.device)
        timed = [(_run(node), node) for node in stats.node_stats]
        runs[device] += (run for run, _ in timed)
        if not is_gpu_row(device):
            nodes += timed
    add_runs(trace, runs)
    for allocator, records in _recorded(nodes).items():
        add_log(trace, allocator, records)
    if not trace.memory:
        for allocator, records in _estimated(nodes).items():
            add_log(trace, allocator, records)
        if trace.memory:
            trace.notes.append(ESTIMATE_NOTE)
    return trace


def _run(node: Any) -> Run:
    start = node.all_start_micros
    return Run(start, start + max(node.all_end_rel_micros, 0), text(node.node_name))


def _recorded(nodes: list[tuple[Run, Any]]) -> dict[str, list[Record]]:
    """A free is listed under the node that allocated, so all nodes must be merged."""
    records: dict[str, list[Record]] = defaultdict(list)
    for run, node in nodes:
        for memory in node.memory:
            records[text(memory.allocator_name)] += (
                Record(record.alloc_micros, record.alloc_bytes, operator=run.name)
                for record in memory.allocation_records
            )
    return records


def _estimated(nodes: list[tuple[Run, Any]]) -> dict[str, list[Record]]:
    """As TensorFlow's timeline has it, an output lives from its node's start to its last consumer's end."""
    outputs: dict[str, tuple[Run, Any]] = {}
    for run, node in nodes:
        for output in node.output:
            name = f"{run.name}:{output.slot}" if output.slot else run.name
            outputs[name] = run, output.tensor_description.allocation_description
    ends = {name: run.end for name, (run, _) in outputs.items()}
    for run, node in nodes:
        # The label is `name = Op(input, input)`.
        for name in text(node.timeline_label).rpartition("(")[2].removesuffix(")").split(", "):
            # Partitioning adds a suffix to a tensor that it sends between devices.
            source = name if name in ends else name.rpartition("/_")[0]
            if source in ends:
                ends[source] = max(ends[source], run.end - 1)
    records: dict[str, list[Record]] = defaultdict(list)
    for name, (run, allocation) in outputs.items():
        size = max(allocation.requested_bytes, 0)
        records[text(allocation.allocator_name)] += (
            Record(run.start, size, operator=run.name),
            Record(ends[name], -size, operator=run.name),
        )
    for changes in records.values():
        changes.sort(key=lambda record: (record.time, record.size))  # at one instant, frees come first
    return records
