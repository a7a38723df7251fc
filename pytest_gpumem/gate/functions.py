"""Whether a part's functions have grown, as apart from code having moved between them.

Moving code changes which functions are on an allocation's stack, and not what the part allocates in all. So
where a function's `allocated` has changed by more than the part's, the rest has moved. What has moved may
also live longer, as a local does once it is inlined, so every function may grow by that much.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from pytest_gpumem.analysis.functions import LEAST_STEPS
from pytest_gpumem.gate.budgets import DEFAULT_TOLERANCE, Tolerance
from pytest_gpumem.measuring.measured import Figure, Function, Functions, Part

# These are chosen by benchmarks/history.py.
_OF_ITS_OWN = 0.05
"""A function may grow by this share of its own figure..."""
_OF_THE_PEAK = 0.005
"""...or by this share of the part's peak, whichever is more."""
_OF_ALLOCATED, _AREA = 0.1, 0.04
"""With the same peak, what it allocates in all may grow by the first share, or the area by the second."""
_AREA_OF_STEPS = sum(range(LEAST_STEPS))
"""The least that a loop adds to the area, for each byte that it keeps in a step."""

_NONE = Function(0, 0)


class FunctionChange(NamedTuple):
    name: str
    figure: Figure
    limit: int
    now: int
    was: int


class FunctionComparison:
    """One part's functions, now and in the baseline."""

    def __init__(self, part: Part, stored: Part, tolerance: Tolerance, edited: Collection[str] = ()) -> None:
        self._edited = edited
        assert part.functions is not None
        assert stored.functions is not None
        now, was = self.now, self.was = part.functions, stored.functions
        peak = stored.total.peak or 0
        self._floor = int(peak * _OF_THE_PEAK)
        self._needs_less = (part.total.peak or 0) < peak - DEFAULT_TOLERANCE.allowance(peak)
        self._more_allocated = now.allocated - was.allocated
        self._more_area = 0 if now.area is None or was.area is None else now.area - was.area
        """With threads it differs from run to run, and proves nothing."""
        self.pairs = _paired(now, was)
        """Each function with its baseline. One that is new, or has gone, has zeros on the other side."""
        self.moved = self._most_moved()
        # What frees its fixtures' memory may take its place. A wide tolerance must let a test pass.
        freed = (part.total.fixtures_freed or 0) - (stored.total.fixtures_freed or 0)
        wider = max(0, tolerance.allowance(peak) - DEFAULT_TOLERANCE.allowance(peak))
        self._may_rise, self._may_fall = (self.moved + wider + max(0, each) for each in (freed, -freed))

    def _most_moved(self) -> int:
        """How much higher a peak can be, only because code has moved."""
        least, most = sorted((0, self._more_allocated))
        lost = gained = extracted = 0
        for now, was in self.pairs.values():
            change = now.allocated - was.allocated
            lost += max(0, least - change)
            # A function's callers gain what it does, so gains are not added up.
            if was.peak:
                gained = max(gained, min(change - most, now.peak))
            else:
                extracted = max(extracted, min(change - most, now.peak))
        return max(lost + extracted, gained)

    def _allowance(self, size: int) -> int:
        return max(int(size * _OF_ITS_OWN), self._floor)

    def grown(self) -> list[FunctionChange]:
        """Those that tell of the largest growth, innermost first, after any that are known to be edited."""
        for changes in (self._peaks(), self._steps(), self._allocations()):
            if over := [each for each in changes if each.now > each.limit]:
                most = max(each.now - each.was for each in over)
                large = [each for each in over if 2 * (each.now - each.was) >= most]
                # An edit that keeps others' memory alive may add little to its own function.
                edited = [each for each in (*large, *over) if each.name in self._edited]
                return list(dict.fromkeys(edited + large))
        return []

    def _peaks(self) -> Iterator[FunctionChange]:
        for name, (now, was) in self.pairs.items():
            allowed = self._allowance(was.peak) + self._may_rise
            if self._more_area > 0 or self._more_allocated > allowed:
                yield FunctionChange(name, "function_peak", was.peak + allowed, now.peak, was.peak)

    def _steps(self) -> Iterator[FunctionChange]:
        """However little a step keeps, a long run has many."""
        in_all = sum(now.per_step - was.per_step for now, was in self.pairs.values())
        for name, now, was in self._not_lower():
            gain, allowed = now.per_step - was.per_step, int(was.per_step * _OF_ITS_OWN) + self._may_rise
            # Passes are told by what happens between them. So a new temporary in a loop over layers changes
            # the gain of the lines around it, though they keep what they did.
            keeps_more = now.kept - was.kept >= (LEAST_STEPS - 2) * gain
            # A line that only fills in smaller pieces than it did leaves the curve as it was.
            if in_all > allowed and keeps_more and self._more_area >= _AREA_OF_STEPS * gain:
                yield FunctionChange(name, "per_step", was.per_step + allowed, now.per_step, was.per_step)

    def _allocations(self) -> Iterator[FunctionChange]:
        """Code that only moves adds nothing to what the part allocates, so it needs no allowance here."""
        area = self.was.area or 0
        # Each allocation adds the whole level to the area, so small temporaries add far more to that.
        are_small = 2 * self._more_allocated * area < self._more_area * self.was.allocated
        if self._more_area <= _AREA * area or are_small:
            return
        for name, now, was in self._not_lower():
            allowed = max(int(was.allocated * _OF_ALLOCATED), self._floor) + self._may_rise - self.moved
            if was.peak and self._more_allocated > allowed:
                yield FunctionChange(name, "allocated", was.allocated + allowed, now.allocated, was.allocated)

    def _not_lower(self) -> list[tuple[str, Function, Function]]:
        """Work in chunks lowers a peak, and does so with a loop that keeps results, and with more copies."""
        if self._needs_less:
            return []
        return [(name, now, was) for name, (now, was) in self.pairs.items() if now.peak >= was.peak]

    def fallen(self) -> list[FunctionChange]:
        """Their `limit` is the least that would not be an improvement."""
        found, kept = [], 0
        for name, (now, was) in self.pairs.items() if self._more_area < 0 else ():
            floor = was.peak - self._allowance(was.peak) - self._may_fall - kept
            if now.peak < floor:
                found.append(FunctionChange(name, "function_peak", floor, now.peak, was.peak))
            elif now.peak >= was.peak:
                # It may only have stopped freeing and remaking its memory, which lowers its callers' peaks.
                kept = max(kept, min(now.peak, was.allocated - now.allocated))
        return found

    def lowered(self) -> Functions:
        """Today's, with each peak that was lower, unless code has moved and made them incomparable."""
        by_name = dict(self.now.by_name)
        for name, (now, was) in self.pairs.items() if not self.moved else ():
            if 0 < was.peak < now.peak:
                by_name[name] = replace(now, peak=was.peak, lines=was.lines)
        return replace(self.now, by_name=by_name)

    @property
    def has_moved(self) -> bool:
        """Until the baseline is recorded anew, that leaves room for real growth."""
        return self.moved > self._floor

    @property
    def is_outdated(self) -> bool:
        return self.has_moved or self.now.worth_storing().keys() != self.was.by_name.keys()


def _paired(now: Functions, was: Functions) -> dict[str, tuple[Function, Function]]:
    """A new function with the very figures of one that has gone is that one, renamed."""
    gone = {name: function for name, function in was.by_name.items() if name not in now.by_name}
    pairs, outermost = {}, now.outermost
    for name, function in now.by_name.items():
        before = was.by_name.get(name)
        if name in outermost:
            # It may have been renamed, or not stored. The part's own figures judge all but its steps.
            alike = (
                old for old, each in gone.items() if each.allocated == function.allocated and each.per_step
            )
            before = before or gone.pop(next(alike, ""), _NONE)
            before = replace(function, per_step=before.per_step, kept=before.kept)
        elif before is None:
            sizes = function.peak, function.allocated
            alike = (old for old, each in gone.items() if (each.peak, each.allocated) == sizes)
            before = gone.pop(next(alike, ""), _NONE)
        pairs[name] = function, before
    return pairs | {name: (_NONE, function) for name, function in gone.items()}
