import pytest
from trace_samples import paddle_json, paddle_protobuf

from pytest_gpumem.measuring.recorded import load
from pytest_gpumem.readers import read_trace

both_formats = pytest.mark.parametrize(
    "content", [paddle_json(), paddle_protobuf()], ids=["json", "protobuf"]
)


@both_formats
def test_allocated_and_reserved_are_paired_apart(saved, content):
    trace = load(saved(content))
    figures = trace.devices["cuda:0"]
    assert (trace.source, trace.peak, trace.unreleased, trace.allocations) == ("paddle", 600, 200, 2)
    assert (figures.start, figures.device_peak, figures.reserved, trace.notes) == (1000, 1600, 3000, [])


@both_formats
def test_an_operator_gets_its_blocks_and_its_chunk(command, content):
    row = command("ops", content, "--json").json["operators"][0]
    assert (row["operator"], row["allocated"], row["reserved_allocated"]) == ("matmul", 400, 2000)


@both_formats
def test_a_kernel_shares_its_launchs_correlation(saved, content):
    trace = read_trace(saved(content))
    (kernel,), (launch,) = trace.activities, [span for span in trace.spans if span.kind == "launch"]
    assert (kernel.name, kernel.device, kernel.end - kernel.start) == ("gemm", "cuda:0", 6)
    assert kernel.correlation == launch.correlation == 77


def test_a_free_listed_before_its_allocation_in_the_same_microsecond(saved):
    changes = [
        (20, "Free", 0xB, -50, 8, 64),
        (10, "Allocate", 0xA, 8, 8, 64),
        (20, "Allocate", 0xB, 50, 58, 64),
    ]
    trace = load(saved(paddle_json(changes)))
    assert (trace.peak, trace.unreleased, trace.earlier_freed) == (58, 8, 0)


def test_no_memory_events(saved):
    assert "paddle.profiler" in load(saved(paddle_json([]))).notes[0]
