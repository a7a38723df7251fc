"""Whenever the allocator's counters stand in for its events, they give the same figures."""

import gc
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.cuda

SIZES = st.sampled_from([1, 511, 513, 70_000, 1 << 20, (1 << 20) + 1, 3 << 20, 32 << 20])
STEPS = st.one_of(
    st.tuples(st.just("allocate"), SIZES),
    st.tuples(st.just("allocate"), SIZES),
    st.tuples(st.just("free"), st.integers(0, 5)),
    st.tuples(st.sampled_from(["multiply", "backward", "cycle", "reset", "clear", "empty"]), st.none()),
)


def compare_both_ways():
    import torch

    from pytest_gpumem.analysis.sites import SiteFinder
    from pytest_gpumem.api.body import Body
    from pytest_gpumem.capture.recorder import Wishes

    gc.freeze()
    finder, shortcuts = SiteFinder("."), []

    def block(size):
        return torch.empty(size, dtype=torch.uint8, device="cuda")

    def take(step, argument, held):
        if step == "allocate":
            held.append(block(argument))
        elif step == "free":
            del held[argument : argument + 1]
        elif step in ("multiply", "backward"):
            x = torch.ones(8, 8, device="cuda", requires_grad=step == "backward")
            total = (x @ x).sum()
            if x.requires_grad:
                total.backward()
        elif step == "cycle":
            cycle = [block(999)]
            cycle.append(cycle)
            del cycle
            gc.collect(0)
        elif step == "reset":
            torch.cuda.reset_peak_memory_stats()
        elif step == "clear":
            torch._C._cuda_clearCublasWorkspaces()
        else:
            torch.cuda.empty_cache()

    @settings(max_examples=400, derandomize=True, deadline=None, database=None)
    @given(
        st.just([]) | st.lists(SIZES, max_size=2), st.lists(STEPS, max_size=10), st.sampled_from([0, 0, 0, 1])
    )
    def check(older, steps, kept):
        held = [block(size) for size in older]
        body = Body("cuda", Wishes(finder.is_users), finder, ())
        try:
            for step in steps:
                take(*step, held)
            del held[kept:]
            body.stop()
            quick, quick_notes = body.scope.figures(), body.scope.notes()
            shortcuts.append(bool(quick) and not body.recorder.trace.memory)
            assert quick == {device: profile.figures for device, profile in body.scope.profiles().items()}
            assert quick_notes == body.scope.notes()
        finally:
            body.close()
            held.clear()

    check()
    assert 30 < sum(shortcuts) < len(shortcuts) - 30, sum(shortcuts)

    # A free that waits for another stream is still alive to the counters.
    body = Body("cuda", Wishes(finder.is_users), finder, ())
    block(1000).record_stream(torch.cuda.Stream())
    block(10)
    body.stop()
    assert body.recorder.mark_and_tally()[1] is None
    assert body.scope.figures()["cuda:0"].peak == 1000
    body.close()


def test_counters_agree_with_events():
    """In a process of its own: what other tests leave alive would rule the short cut out."""
    subprocess.run([sys.executable, __file__], check=True, timeout=300)


if __name__ == "__main__":
    compare_both_ways()
