from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_gpumem.analysis.calltree import gpu_time
from pytest_gpumem.trace import Activity, Trace


def time_of(*work):
    activities = [Activity("work", kind, device, 7, start, end) for kind, device, start, end in work]
    return gpu_time(Trace("kineto", activities=activities))


def test_no_activity_is_unknown():
    assert time_of() == (None, None, None)


def test_overlaps_merge_on_a_device_and_add_across_devices():
    first = ("kernel", "cuda:0", 0, 10), ("memcpy", "cuda:0", 8, 12), ("memset", "cuda:0", 20, 21)
    assert time_of(*first) == (13, 5, 8)
    assert time_of(*first, ("kernel", "cuda:1", 0, 10)) == (23, 5, 8)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    st.lists(
        st.tuples(st.sampled_from(["kernel", "memcpy"]), st.integers(0, 40), st.integers(1, 9)), min_size=1
    )
)
def test_times_equal_a_count_of_microseconds(work):
    ticks = [(kind, tick) for kind, start, length in work for tick in range(start, start + length)]
    busy = {tick for _, tick in ticks}
    memory = {tick for kind, tick in ticks if kind == "memcpy"}
    expected = len(busy), len(memory), max(busy) + 1 - min(busy) - len(busy)
    assert time_of(*[(kind, "cuda:0", start, start + length) for kind, start, length in work]) == expected
