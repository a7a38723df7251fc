from dataclasses import replace

import pytest
from hypothesis import given, settings
from small_traces import DEVICE, linear_then_relu, log_of, nested_operators, operator, random_logs

from pytest_gpumem.analysis.operators import (
    NO_OPERATOR,
    has_operators,
    memory_events,
    operator_table,
    size_spread,
)
from pytest_gpumem.errors import GpumemError
from pytest_gpumem.trace import Reservation, Span, Trace


def table(trace, *window):
    return {row.operator: row for row in operator_table(trace, DEVICE, *window)}


def test_a_row_for_each_allocation_and_each_earlier_free():
    assert [row[:5] for row in memory_events(linear_then_relu(), DEVICE)] == [
        (None, 64, None, 5, None),
        ("aten::linear (aten::empty)", 4096, 12, 70, 58),
        ("aten::addmm", 512, 22, 28, 6),
        ("aten::relu", 2048, 52, None, None),
    ]


@pytest.mark.parametrize(
    ("kind", "parent", "label"),
    [
        ("module", "Net", "Net (aten::empty_strided)"),
        ("annotation", "ProfilerStep#3", "ProfilerStep#3 (aten::empty_strided)"),
        ("annotation", "load batch", "aten::empty_strided"),
    ],
)
def test_a_bare_malloc_takes_the_parent_that_torch_tb_profiler_gives_it(kind, parent, label):
    spans = [Span(parent, kind, 1, 0, 9), operator("aten::empty_strided", 1, 3)]
    assert memory_events(Trace("kineto", {DEVICE: log_of((2, 8, 1))}, spans), DEVICE)[0].operator == label


def test_rows_give_the_path_and_what_freed_the_block():
    scratch = memory_events(linear_then_relu(), DEVICE)[2]
    assert scratch.path == ("Net", "aten::linear", "aten::addmm")
    assert scratch.released_by == "aten::addmm"


def test_a_window_includes_its_ends_and_hides_times_outside_it():
    assert [row[:5] for row in memory_events(linear_then_relu(), DEVICE, 28, 52)] == [
        ("aten::addmm", 512, None, 28, None),
        ("aten::relu", 2048, 52, None, None),
    ]
    assert [row[:5] for row in memory_events(linear_then_relu(), DEVICE, 6, 21)] == [
        ("aten::linear (aten::empty)", 4096, 12, None, None)
    ]


def test_an_operator_includes_those_that_it_calls():
    rows = table(linear_then_relu())
    assert list(rows) == ["aten::linear", "aten::relu", "aten::addmm", NO_OPERATOR]
    linear = rows["aten::linear"]
    assert (linear.calls, linear.allocations, linear.allocated, linear.own_allocated) == (1, 2, 4608, 4096)
    assert (linear.frees, linear.freed, linear.net) == (1, 512, 4096)
    assert (linear.temporary, linear.output, linear.persistent) == (512, 4096, 0)
    assert linear.level_at_end == 1000 - 64 + 4096
    assert (rows["aten::relu"].output, rows["aten::relu"].persistent) == (2048, 2048)
    assert (rows[NO_OPERATOR].freed, rows[NO_OPERATOR].temporary) == (4160, None)


def test_the_pool_grows_for_the_next_allocation_and_shrinks_between_operators():
    changes = [Reservation(1, 2048), Reservation(4, -100), Reservation(4, 300), Reservation(6, -2048)]
    rows = table(linear_then_relu(reservations=changes))
    assert (rows["aten::linear"].reserved_allocations, rows["aten::linear"].reserved_allocated) == (1, 2048)
    assert (rows["aten::relu"].reserved_freed, rows["aten::relu"].reserved_net) == (100, 200)
    assert (rows[NO_OPERATOR].reserved_frees, rows[NO_OPERATOR].reserved_net) == (1, -2048)
    assert rows["aten::addmm"].reserved_net == 0


def test_a_block_freed_after_the_window_is_not_persistent():
    linear = table(linear_then_relu(), 0, 25)["aten::linear"]
    assert (linear.freed, linear.temporary, linear.persistent) == (0, 512, 0)


def test_a_window_says_what_was_held_at_its_own_peak_whenever_that_was_allocated():
    def held(*window):
        return {name: row.at_peak for name, row in table(linear_then_relu(), *window).items() if row.at_peak}

    assert held() == held(50, 60) == {"aten::linear": 4096, "aten::relu": 2048}
    assert held(20, 30) == {"aten::linear": 4608, "aten::addmm": 512}
    assert held(65, 80) == {"aten::relu": 2048}
    assert table(linear_then_relu(), 50, 60)["aten::linear"].level_at_end is None
    assert table(linear_then_relu(addresses=None))["aten::linear"].at_peak is None


def test_missing_columns_give_unknown_figures():
    trace = linear_then_relu(addresses=None, start=None, reserved_start=None, reservations=[])
    linear = table(trace)["aten::linear"]
    assert linear.net == 4096
    assert {linear.temporary, linear.output, linear.persistent, linear.level_at_end, linear.reserved_net} == {
        None
    }


def test_events_match_only_their_own_threads_spans():
    log = log_of((5, 8, 1), (5, 16, 2), (5, 32, 3), threads=[1, 2, 3])
    trace = Trace("kineto", {DEVICE: log}, [operator("forward", 0, 10), operator("backward", 1, 9, thread=2)])
    assert [row.operator for row in memory_events(trace, DEVICE)] == ["forward", "backward", None]


def test_events_with_no_thread_match_the_span_that_began_last():
    log = log_of((1, 8, 1), (5, 16, 2), (9, 32, 3), (10, 64, 4), threads=None)
    trace = Trace("live", {DEVICE: log}, [operator("forward", 0, 10), operator("backward", 2, 9, thread=2)])
    assert [row.operator for row in memory_events(trace, DEVICE)] == ["forward", "backward", "forward", None]


def test_named_events_without_spans_make_a_call_of_each_run():
    events = (0, 100, 1), (1, 30, 2), (2, -30, 2), (3, -100, 1), (4, 7, 1)
    trace = Trace("xplane", {DEVICE: log_of(*events, operators=["mm", "mm", "mm", None, "mm"])})
    mm = table(trace)["mm"]
    assert (mm.calls, mm.temporary, mm.output, mm.persistent, mm.level_at_end) == (2, 30, 107, 7, 100)


def test_a_free_listed_under_the_node_that_allocated_is_not_temporary():
    log = log_of((1, 100, 1), (2, 30, 2), (5, -30, 2), (50, -100, 1), operators=["MatMul"] * 4)
    matmul = table(Trace("run-metadata", {DEVICE: log}, [operator("MatMul", 0, 5)]))["MatMul"]
    assert (matmul.calls, matmul.temporary, matmul.output) == (1, 30, 100)


def test_sizes_spread_by_powers_of_two():
    log = log_of((0, 1, 1), (1, 1023, 2), (2, 512, 3), (3, -512, 3), (4, 1024, 3))
    assert size_spread(Trace("live", {DEVICE: log}), DEVICE) == [(1, 1, 1), (512, 2, 1535), (1024, 1, 1024)]


def test_annotations_alone_are_not_operators():
    trace = linear_then_relu()
    assert has_operators(trace, DEVICE)
    assert not has_operators(replace(trace, spans=[Span("step", "annotation", 1, 0, 2000)]), DEVICE)


@pytest.mark.parametrize(
    ("trace", "arguments", "message"),
    [
        (linear_then_relu(addresses=None), (DEVICE,), "no addresses"),
        (linear_then_relu(times=None), (DEVICE, 3), "no times"),
        (linear_then_relu(), (DEVICE, 9, 3), "ends before it starts"),
    ],
)
def test_what_cannot_be_answered_says_why(trace, arguments, message):
    with pytest.raises(GpumemError, match=message):
        memory_events(trace, *arguments)


@settings(derandomize=True, max_examples=80, deadline=None)
@given(random_logs(), nested_operators())
def test_figures_equal_their_definitions(log, spans):
    rows = table(Trace("kineto", {DEVICE: log}, spans))
    events = list(zip(log.times, log.sizes, log.addresses, strict=True))
    assert sum(row.own_allocated for row in rows.values()) == sum(size for size in log.sizes if size > 0)
    for name in "abcd":
        calls = []
        for span in spans:
            if span.name == name and not any(call.start <= span.start < call.end for call in calls):
                calls.append(span)
        used, net, temporary, persistent, levels = set(), 0, 0, 0, []
        for index, (time, size, address) in enumerate(events):
            for call in (call for call in calls if call.start <= time < call.end):
                freed_at = next((then for then, _, other in events[index + 1 :] if other == address), None)
                used.add(call)
                net += size
                persistent += size if size > 0 and freed_at is None else 0
                temporary += size if size > 0 and freed_at is not None and freed_at < call.end else 0
                levels.append(log.start + sum(change for then, change, _ in events if then < call.end))
        row = rows.get(name)
        found = row and (row.calls, row.net, row.temporary, row.persistent, row.level_at_end)
        assert found == ((len(used), net, temporary, persistent, max(levels)) if used else None)
