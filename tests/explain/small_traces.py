"""Traces small enough to work out by hand, and random ones."""

from hypothesis import strategies as st

from pytest_gpumem.trace import Activity, Frame, MemoryLog, Reservation, Span, Trace

DEVICE = "cuda:0"


def stack(function, line=1):
    return (
        Frame("/venv/site-packages/torch/nn/functional.py", 9, "linear"),
        Frame("/project/net.py", line, function),
    )


def log_of(*events, **columns):
    """Events are (time, size, address), and may add a function's name."""
    stacks = [stack(event[3]) if len(event) > 3 else () for event in events]
    defaults = {
        "times": [float(event[0]) for event in events],
        "addresses": [event[2] for event in events],
        "threads": [1] * len(events),
        "stacks": stacks if any(stacks) else None,
        "start": 0,
    }
    return MemoryLog([event[1] for event in events], **defaults | columns)


def operator(name, start, end, thread=1):
    return Span(name, "operator", thread, start, end)


def linear_then_relu(**columns):
    """A linear layer with 512 bytes of scratch and 4096 of output, then a relu whose output is kept."""
    log = log_of(
        (1005, -64, 0x900),
        (1012, 4096, 0x10000, "forward"),
        (1022, 512, 0x20000, "forward"),
        (1028, -512, 0x20000),
        (1052, 2048, 0x20000, "activate"),
        (1070, -4096, 0x10000),
        **{"start": 1000, "reserved_start": 1 << 20, "reservations": [Reservation(1, 2 << 20)]} | columns,
    )
    spans = [
        Span("Net", "module", 1, 1000, 1080),
        operator("aten::linear", 1010, 1040),
        operator("aten::empty", 1011, 1014),
        operator("aten::addmm", 1020, 1030),
        Span("cudaLaunchKernel", "launch", 1, 1024, 1026, 7),
        operator("aten::relu", 1050, 1060),
        Span("cudaMemcpyAsync", "launch", 1, 1054, 1056, 8),
    ]
    activities = [
        Activity("gemm", "kernel", DEVICE, 7, 1030, 1050, 7),
        Activity("Memcpy DtoD", "memcpy", DEVICE, 9, 1060, 1065, 8),
    ]
    return Trace("kineto", {DEVICE: log}, spans, activities)


@st.composite
def random_logs(draw, max_events=60):
    """A log that an allocator could have made: addresses are reused, and some blocks are older."""
    live = {0x1000 * (slot + 1): 1 + slot * 7 for slot in range(draw(st.integers(0, 3)))}
    start, events, time = sum(live.values()), [], 0
    steps = st.tuples(st.integers(1, 12), st.integers(1, 4000), st.integers(0, 3), st.integers(0, 11))
    for slot, size, wait, site in draw(st.lists(steps, max_size=max_events)):
        time, address = time + wait, 0x1000 * slot
        if address in live:
            events.append((time, -live.pop(address), address))
        else:
            live[address] = size
            events.append((time, size, address, f"site{site}"))
    return log_of(*events, start=start)


@st.composite
def nested_operators(draw, start=0, end=120, depth=3):
    """Spans that nest properly, each before those inside it."""
    cuts = sorted(draw(st.sets(st.integers(start, end), max_size=6)))
    spans = []
    for left, right in zip(cuts[::2], cuts[1::2], strict=False):
        spans.append(operator(draw(st.sampled_from("abcd")), left, right))
        if depth > 1:
            spans += draw(nested_operators(left, right, depth - 1))
    return spans
