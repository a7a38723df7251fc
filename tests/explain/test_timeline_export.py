import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from small_traces import DEVICE, linear_then_relu, log_of, operator, random_logs

from pytest_gpumem.analysis.calltree import gpu_time
from pytest_gpumem.analysis.operators import memory_events, operator_table
from pytest_gpumem.analysis.profile import profile_trace
from pytest_gpumem.readers import read_trace
from pytest_gpumem.report.timeline import write_timeline
from pytest_gpumem.trace import Activity, OutOfMemory, Span, Trace


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("timeline") / "trace.json"


def exported(trace, path):
    write_timeline(trace, path)
    return json.loads(path.read_text(encoding="utf-8"))["traceEvents"]


def arrows(events):
    """Each arrow's two slices, bound as Perfetto binds them: to the last one opened in the lane."""
    opened, ends = {}, {}
    for event in sorted((e for e in events if e["ph"] in "Xsf"), key=lambda event: event["ts"]):
        lane = opened.setdefault((event["pid"], event["tid"]), [])
        if event["ph"] == "X":
            lane.append(event)
        else:
            assert event["ph"] not in ends.setdefault(event["id"], {})
            ends[event["id"]][event["ph"]] = lane[-1]["name"]
    return sorted((pair["s"], pair["f"]) for pair in ends.values())


def names(events, kind):
    return {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["name"] == kind}


def test_a_process_for_each_device_and_a_lane_for_each_thread_and_stream(path):
    events = exported(linear_then_relu(), path)
    processes, lanes = names(events, "process_name"), names(events, "thread_name")
    place = {
        e["name"]: (processes[e["pid"], None], lanes[e["pid"], e["tid"]]) for e in events if e["ph"] == "X"
    }
    assert place["aten::relu"] == ("host", "thread 1")
    assert (place["gemm"], place["Memcpy DtoD"]) == ((DEVICE, "stream 7"), (DEVICE, "stream 9"))


def test_counters_follow_the_allocator(path):
    counters = [
        (e["name"], e["ts"], e["args"]["bytes"]) for e in exported(linear_then_relu(), path) if e["ph"] == "C"
    ]
    assert [level for name, _, level in counters if name == "allocated"] == [
        936,
        5032,
        5544,
        5032,
        7080,
        2984,
    ]
    assert [rest for name, *rest in counters if name == "reserved"] == [[5, 1 << 20], [12, 3 << 20]]


def test_arrows_run_from_operator_to_launch_to_kernel(path):
    assert arrows(exported(linear_then_relu(), path)) == [
        ("aten::addmm", "cudaLaunchKernel"),
        ("aten::relu", "cudaMemcpyAsync"),
        ("cudaLaunchKernel", "gemm"),
        ("cudaMemcpyAsync", "Memcpy DtoD"),
    ]


def test_each_kernel_of_a_graph_has_an_arrow_and_an_orphan_has_none(path):
    work = [("a", 5), ("b", 5), ("orphan", 6), ("anonymous", None)]
    kernels = [
        Activity(name, "kernel", DEVICE, 7, 10 + at, 11 + at, id_) for at, (name, id_) in enumerate(work)
    ]
    spans = [Span("graph", "launch", 1, 0, 4, 5), operator("replay", 0, 4), Span("sync", "launch", 1, 5, 6)]
    found = arrows(exported(Trace("kineto", {}, spans, kernels), path))
    assert found == [("graph", "a"), ("graph", "b"), ("replay", "graph")]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 25)), max_size=12))
def test_slices_of_a_lane_never_cross_and_none_is_lost(path, intervals):
    spans = [
        operator(f"op{index}", start / 2, (start + length) / 2)
        for index, (start, length) in enumerate(intervals)
    ]
    kernels = [Activity(span.name, "kernel", DEVICE, 7, span.start, span.end) for span in spans]
    slices = [event for event in exported(Trace("kineto", {}, spans, kernels), path) if event["ph"] == "X"]
    assert len(slices) == 2 * len(spans)
    for first in slices:
        for second in (other for other in slices if other["tid"] == first["tid"]):
            assert not first["ts"] < second["ts"] < first["ts"] + first["dur"] < second["ts"] + second["dur"]
    assert gpu_time(read_trace(path)) == gpu_time(Trace("kineto", activities=kernels))


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
@pytest.mark.parametrize("threads", [[1] * 6, None])
def test_our_reader_gets_the_same_tables_back(tmp_path, name, threads):
    trace = linear_then_relu(threads=threads, out_of_memory=[OutOfMemory(3, 99), OutOfMemory(3, 100)])
    trace.spans[0] = trace.spans[0]._replace(name="nn.Module: Net_0")
    write_timeline(trace, tmp_path / name)
    again = read_trace(tmp_path / name)
    assert memory_events(again, DEVICE) == memory_events(trace, DEVICE)
    assert operator_table(again, DEVICE) == operator_table(trace, DEVICE)
    assert again.memory[DEVICE].out_of_memory == [OutOfMemory(3, 99), OutOfMemory(3, 100)]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    random_logs().filter(lambda log: log.sizes),
    st.sampled_from(["cpu", "cuda:0", "cuda:3"]),
    st.sets(st.sampled_from(["addresses", "times", "threads", "start"])),
)
def test_our_reader_gets_the_same_figures_back(path, log, device, missing):
    trace = Trace("live", {device: replace(log, **dict.fromkeys(missing))})
    write_timeline(trace, path)
    assert profile_trace(read_trace(path))[device].figures == profile_trace(trace)[device].figures


def test_awkward_names_and_clocks_make_a_sound_file(path):
    log = log_of((9, 8, 1, "caf\udce9"), (3, -8, 1), threads=[1 << 47] * 2)
    events = exported(Trace("live", {"GPU_0_bfc": log}, [operator('"\\\n\udce9', 0, 10, "main")]), path)
    assert [event["ts"] for event in events if event["name"] == "[memory]"] == [9, 9]
    assert all(0 < event.get("tid", 1) < 1 << 31 for event in events)
    assert '"\\\n?' in [event["name"] for event in events]
