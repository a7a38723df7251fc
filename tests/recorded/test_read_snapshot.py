import pickle

import pytest
from trace_samples import entry, freed, segment, snapshot

from pytest_gpumem.analysis.figures import Figures
from pytest_gpumem.measuring.recorded import load
from pytest_gpumem.readers import read_trace
from pytest_gpumem.trace import Frame, Span


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize(
    ("grow", "shrink"), [("segment_alloc", "segment_free"), ("segment_map", "segment_unmap")]
)
def test_a_late_start_is_worked_back_from_the_segments(saved, protocol, grow, shrink):
    history = [*freed(300, 0xC), entry(grow, 4096, 0xA), entry("alloc", 1001, 0xA), entry("alloc", 50, 0xB)]
    history += [*freed(1001, 0xA), entry(shrink, 4096, 0xA), entry("snapshot", 750, 0)]
    segments = [segment(2048, 1, active_allocated=700, inactive=300), segment(1024, 1, active_allocated=50)]
    trace = load(saved(snapshot(segments, [], history, protocol=protocol, long_text="x" * 300)))
    assert trace.devices == {
        "cuda:1": Figures(
            peak=1051,
            unreleased=50,
            unreleased_count=1,
            allocations=2,
            earlier_freed=300,
            earlier_freed_count=1,
            start=1000,
            device_peak=1751,
            reserved=7168,
        )
    }
    assert "started late" in trace.notes[0]


def test_a_ring_cut_between_a_frees_two_entries(saved):
    history = [entry("free_completed", 300, 0xA), entry("alloc", 8, 0xA), *freed(8, 0xA)]
    figures = load(saved(snapshot([segment(512)], history))).devices["cuda:0"]
    assert (figures.start, figures.peak, figures.earlier_freed) == (0, 8, 0)


@pytest.mark.parametrize("state", ["active_pending_free", "active_awaiting_free"])
def test_a_block_that_waits_for_another_stream_is_freed(saved, state):
    history = [entry("alloc", 8, 0xA), entry("free_requested", 8, 0xA)]
    figures = load(saved(snapshot([segment(512, **{state: 8})], history))).devices["cuda:0"]
    assert (figures.start, figures.unreleased) == (0, 0)


def test_a_history_that_skips_free_requested(saved):
    history = [entry("alloc", 8, 0xA), entry("free_completed", 8, 0xA)]
    assert load(saved(snapshot([segment(512)], history))).unreleased == 0


def test_a_history_that_skips_every_free_is_noted(saved):
    trace = load(saved(snapshot([segment(512)], [entry("alloc", 8, 0xA), entry("alloc", 8, 0xB)])))
    assert trace.devices["cuda:0"].start is None
    assert "lacks some frees" in trace.notes[0]


def test_running_out_of_memory(saved):
    history = [entry("alloc", 8, 0xA), entry("oom", 1 << 52, device_free=5)]
    trace = load(saved(snapshot([segment(512, active_allocated=8)], history)))
    assert trace.peak == 8
    assert "4096 TiB" in trace.notes[0]


@pytest.mark.parametrize(
    "content",
    [
        snapshot([segment(512, active_allocated=80)], []),
        snapshot([segment(512, active_allocated=80)], [entry("snapshot", 80, 0)]),
        snapshot([segment(512, active_allocated=80)], [entry("alloc", 8, 0xA)]),
        pickle.dumps([segment(512, active_allocated=80)]),
    ],
    ids=["off", "ring-of-one", "ring-of-one-allocation", "segments-only"],
)
def test_no_history_is_unknown(saved, content):
    trace = load(saved(content))
    assert trace.devices == {"cuda:0": Figures()}
    assert "_record_memory_history" in trace.notes[-1]


def test_the_oldest_layout_keeps_requested_sizes_in_history(saved):
    block = {"size": 512, "state": "active_allocated", "history": [{"addr": 1, "real_size": 70}]}
    content = snapshot([{"total_size": 512, "blocks": [block]}], [entry("alloc", 8, 0xA), *freed(8, 0xA)])
    assert load(saved(content)).devices["cuda:0"].start == 70


def test_native_frames_name_the_operator_and_leave_the_stack(saved):
    native = [("??", 0, "at::_ops::empty_memory_format::call()"), ("Op.cpp", 0, "at::_ops::mm::call(a)")]
    frames = [*native, ("", 0, "at::_ops::linear::call()"), ("C:\\net\udcff.py", 7, "forward")]
    history = [entry("alloc", 8, 0xA, frames), entry("alloc", 8, 0xB, frames[3:])]
    history.append(entry("alloc", 8, 0xC, [frames[0], frames[3]]))
    log = read_trace(saved(snapshot([segment(512, active_allocated=16)], history))).memory["cuda:0"]
    assert log.stacks == [(Frame("C:\\net?.py", 7, "forward"),)] * 3
    assert log.operators == ["aten::mm", None, "aten::empty_memory_format"]


def test_a_shared_stack_is_cut_to_its_innermost_frames(saved):
    deep = entry("alloc", 8, 0xA, [("x" * 5000, line, "f") for line in range(1000)])
    (stack,) = read_trace(saved(snapshot([], [deep]))).memory["cuda:0"].stacks
    assert (len(stack), stack[0]) == (256, Frame("x" * 1000, 0, "f"))


@pytest.mark.parametrize("width", [1, 2, 3, 5])
def test_a_pickles_frame_can_end_inside_a_tuple(saved, width):
    pools = [tuple(range(1 << 20, (1 << 20) + width)) for _ in range(40_000)]
    assert load(saved(snapshot([], pools=pools))).source == "snapshot"


def test_annotations_become_spans(saved):
    stages = [("END", 1), ("START", 2), ("END", 5), ("START", 6)]
    marks = [{"name": "step", "stage": stage, "time_us": at} for stage, at in stages]
    assert read_trace(saved(snapshot([], external_annotations=marks))).spans == [
        Span("step", "annotation", 0, 2, 5)
    ]


def test_an_earlier_snapshot_does_not_make_an_idle_device_unknown(saved):
    earlier = entry("snapshot", 0, 0)
    used = [earlier, entry("alloc", 50, 0xA)]
    assert load(saved(snapshot([segment(1024, 0, active_allocated=50)], used, [earlier]))).peak == 50
