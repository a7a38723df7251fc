import pytest
from trace_samples import RUN_METADATA_TEXT, message, run_metadata, step_stats, tf_node, tf_timeline, xspace

from pytest_gpumem.measuring.recorded import load
from pytest_gpumem.readers import read_trace
from pytest_gpumem.trace import Activity, Span


def test_records_are_merged_across_nodes(saved):
    trace = load(saved(run_metadata()))
    assert (trace.source, trace.peak, trace.allocations, trace.unreleased) == ("run-metadata", 24, 3, None)


def test_text_skips_the_fields_it_does_not_know(saved):
    assert load(saved(RUN_METADATA_TEXT)).devices["gpu_bfc"].peak == 12


@pytest.mark.parametrize("consumed", ["a:1", "a:1/_7"])
def test_without_records_an_output_lives_until_its_last_consumer_ends(saved, consumed):
    nodes = [
        tf_node("a", 100, 10, outputs=[1000, 4]),
        tf_node("b", 110, 10, outputs=[8], inputs="a:1"),
        tf_node("c", 120, 10, outputs=[2000], inputs=f"b, {consumed}, ^gone"),
    ]
    trace = load(saved(step_stats({"/gpu:0": nodes})))
    assert (trace.peak, trace.unreleased) == (2012, None)
    assert "estimate" in trace.notes[0]


@pytest.mark.parametrize("host", ["cuda_host_bfc", "gpu_host_bfc", "cpu_pool", "bfc_cpu_allocator_for_gpu"])
def test_host_allocators_are_not_gpus(saved, host):
    nodes = [
        tf_node("a", 0, 1, records=[(1, size)], allocator=name) for name, size in (("gpu_bfc", 4), (host, 99))
    ]
    assert load(saved(message((1, step_stats({"/gpu:0": nodes}))))).peak == 4


def test_stream_rows_are_gpu_work_and_parallel_nodes_do_not_nest(saved):
    kernel = tf_node("a:MatMul", 5, 3)
    rows = {"/gpu:1/stream:all": [kernel], "/gpu:1/stream:7": [kernel], "/gpu:1/memcpy": [tf_node("a", 9, 1)]}
    nodes = [tf_node("long", 0, 10), tf_node("beside", 2, 2), tf_node("after", 5, 2)]
    trace = read_trace(saved(step_stats({"/gpu:1": nodes, **rows})))
    assert [(work.kind, work.device) for work in trace.activities] == [
        ("kernel", "cuda:1"),
        ("memcpy", "cuda:1"),
    ]
    assert trace.spans[0].thread != trace.spans[1].thread == trace.spans[2].thread


def test_a_timeline_gives_a_peak_and_never_a_leak(command):
    shown = command("show", tf_timeline(), "--json").json
    figures = shown["devices"]["GPU_0_bfc"]
    assert (shown["source"], figures["device_peak"], figures["unreleased"]) == (
        "tensorflow-timeline",
        24,
        None,
    )
    assert shown["gpu_time_us"]["busy"] == 3


def test_a_timeline_without_counters_says_how_to_get_them(saved):
    assert "show_memory=True" in load(saved(tf_timeline(levels=()))).notes[0]


def test_xspace_orders_events_across_lines(saved):
    trace = load(saved(xspace()))
    figures = trace.devices["GPU_0_bfc"]
    assert (figures.start, figures.device_peak, figures.unreleased, figures.reserved) == (
        1000,
        1768,
        256,
        None,
    )
    assert (trace.source, trace.notes) == ("xspace", [])


def test_xspace_operators_launches_and_streams(saved):
    trace = read_trace(saved(xspace()))
    assert trace.memory["GPU_0_bfc"].operators == ["dense/MatMul", None, None]
    assert trace.spans == [
        Span("dense/MatMul", "operator", 1, 5, 15),
        Span("cuLaunchKernel", "launch", 1, 11, 12, 77),
    ]
    assert trace.activities == [Activity("MemcpyH2D", "memcpy", "cuda:0", 7, 12, 18, 77)]
