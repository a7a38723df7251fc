"""Pairing and figures against a naive replay."""

from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_gpumem.analysis.profile import NEVER, Window, pair, profile_log, profile_trace
from pytest_gpumem.report.kept_traces import excerpt
from pytest_gpumem.trace import MemoryLog, Trace


@st.composite
def logs(draw, *, lose_frees=True):
    """Few addresses, so that they are reused; some blocks are older than the log, and some frees unseen."""
    live = draw(st.dictionaries(st.integers(0, 5), st.integers(1, 99)))
    start, sizes, addresses = sum(live.values()), [], []
    for address, size, lost in draw(
        st.lists(st.tuples(st.integers(0, 5), st.integers(1, 99), st.integers(0, 9)))
    ):
        if address in live and (lost or not lose_frees):
            sizes.append(-live.pop(address))
        else:
            sizes.append(size)
            live[address] = size
        addresses.append(address)
    return MemoryLog(sizes, addresses, start=start)


def naive_end(log, index, limit):
    return next(
        (later for later in range(index + 1, limit) if log.addresses[later] == log.addresses[index]), NEVER
    )


@given(logs())
def test_an_allocation_ends_at_the_next_event_of_its_address(log):
    pairing, count = pair(log), len(log.sizes)
    ends = {index: naive_end(log, index, count) for index in range(count) if log.sizes[index] > 0}
    assert {index: pairing.freed_at(index) for index in ends} == ends
    assert pairing.unreleased == [index for index, end in ends.items() if end == NEVER]
    assert pairing.earlier == [i for i in range(count) if log.sizes[i] < 0 and i not in ends.values()]


@settings(max_examples=400)
@given(logs(), st.data())
def test_figures_of_any_window(log, data):
    begin, end, frees_until = sorted(data.draw(st.tuples(*[st.integers(0, len(log.sizes))] * 3)))
    allocations = [index for index, size in enumerate(log.sizes) if size > 0]
    kinds = {index: data.draw(st.sampled_from("ooooifw")) for index in allocations}
    ignored, foreign, workspaces = ({index for index in kinds if kinds[index] == kind} for kind in "ifw")
    profile = profile_log(log, Window(begin, end, frees_until, ignored, foreign, workspaces))

    made = [index for index in allocations if begin <= index < end]
    own = [index for index in made if kinds[index] == "o"]

    def held(after):
        return [index for index in own if index <= after and naive_end(log, index, after + 1) == NEVER]

    def total(indices):
        return sum(log.sizes[index] for index in indices)

    figures = profile.figures
    assert figures.peak == max((total(held(after)) for after in range(begin, end)), default=0)
    assert total(profile.at_peak()) == figures.peak
    assert (figures.unreleased, figures.unreleased_count) == (
        total(held(frees_until - 1)),
        len(held(frees_until - 1)),
    )
    assert figures.allocations == sum(kinds[index] in "oi" for index in made)
    assert figures.workspace == total(index for index in made if kinds[index] == "w")
    ends = {naive_end(log, index, end) for index in made}
    assert figures.earlier_freed == -total(i for i in range(begin, end) if log.sizes[i] < 0 and i not in ends)
    assert figures.device_peak == max(log.start + sum(log.sizes[:after]) for after in range(begin, end + 1))


@given(logs(lose_frees=False), st.data())
def test_an_excerpt_has_its_windows_figures(log, data):
    window = Window(*sorted(data.draw(st.tuples(*[st.integers(0, len(log.sizes))] * 3))))
    whole = profile_log(log, window)
    cut = profile_trace(excerpt(Trace("test"), {"cpu": whole}))["cpu"]
    assert (cut.figures.peak, cut.figures.unreleased) == (whole.figures.peak, whole.figures.unreleased)
