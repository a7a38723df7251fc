"""Figures from the allocator's counters alone, for the recordings where those are exact.

The counters' peak is the body's own when
- nothing but known workspaces was alive at the start, so no older tensor was freed for credit;
- nothing survived, so no workspace was made;
- no free was held back for another stream, which the requested bytes would count as alive.
The recorder checks for clears, resets, side streams and collections; the rest is checked here.
"""

from pytest_gpumem.capture.counters import Reading, Stats
from pytest_gpumem.capture.recorder import Tally

Live = tuple[int, int]
"""Blocks, and their requested bytes."""


def live(stats: Stats) -> Live:
    return stats["active"]["all"]["current"], stats["requested_bytes"]["all"]["current"]


def tally(first: Reading, last: Reading) -> Tally | None:
    """`first` was read just ahead of a reset of the peaks, with only workspaces alive."""
    before, after, allocations = first.stats, last.stats, last.totals.allocations - first.totals.allocations
    if live(after) != live(before) or after["num_ooms"] != before["num_ooms"]:
        return None
    for with_held_back, without in (("active", "allocation"), ("active_bytes", "allocated_bytes")):
        if after[with_held_back] != after[without]:
            return None
    start = live(before)[1]
    peak = after["requested_bytes"]["all"]["peak"] - start
    if peak * allocations < last.totals.requested - first.totals.requested:
        return None  # no true peak is below the mean allocation, so someone reset it unseen
    return Tally(peak, allocations, start, after["reserved_bytes"]["all"]["peak"])
