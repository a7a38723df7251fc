"""Figures for each of the project's functions, from the stacks of a log's allocations.

They go by stack and not by time, so other threads and the frees of older memory don't count.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from pytest_gpumem.analysis.sites import Site, SiteFinder, once_per_stack
from pytest_gpumem.trace import MemoryLog, Stack

LEAST_STEPS = 5
"""Fewer rises in a row than this are not taken for a loop."""


@dataclass(eq=False, slots=True)
class FunctionTotal:
    name: str
    file: str
    peak: int = 0
    allocated: int = 0
    per_step: int = 0
    kept: int = 0
    """These four are `Function`'s."""
    level: int = 0
    peak_at: int = 0


@dataclass(eq=False, slots=True)
class _Caller:
    """The allocations that have one stack."""

    functions: list[FunctionTotal]
    """Innermost first."""
    lines: list[int]
    """One for each function."""
    allocated: int = 0
    count: int = 0
    per_step: int = 0
    kept: int = 0
    level: int = 0
    levels: list[int] = field(default_factory=list)
    """As each pass began. It is a new pass if another stack has allocated since, and something was freed."""
    frees_seen: int = -1


class FunctionProfile:
    def __init__(self, log: MemoryLog, lifetimes: Mapping[int, int], finder: SiteFinder) -> None:
        """`lifetimes` has the event that frees each allocation that counts, in their order."""
        self.area = 0
        """The sum of the levels after each allocation. It grows when memory is kept for longer."""
        self.has_threads = False
        self._sizes, self._lifetimes, self._finder = log.sizes, lifetimes, finder
        self._totals: dict[str, FunctionTotal] = {}
        self._callers: dict[Stack, _Caller | None] = {}
        self._caller_of = self._find_callers(log)
        self._follow_levels()
        callers = [caller for caller in self._callers.values() if caller is not None]
        self.allocated = sum(caller.allocated for caller in callers)
        for caller in callers:
            for function in caller.functions:
                function.allocated += caller.allocated
            if caller.functions and caller.count >= LEAST_STEPS:
                caller.per_step = _gain_per_step(caller.levels)
                caller.functions[0].kept += caller.kept
                caller.functions[0].per_step += caller.per_step

    def _find_callers(self, log: MemoryLog) -> dict[int, _Caller]:
        stacks, caller_with = log.stacks or (), once_per_stack(self._caller_with)
        return {index: caller for index in self._lifetimes if (caller := caller_with(stacks[index]))}

    def _caller_with(self, stack: Stack) -> _Caller | None:
        if stack not in self._callers:
            self.has_threads |= bool(stack) and stack[-1].function == "_bootstrap"
            caller, sites = None, self._finder.functions(stack)
            if sites is not None:
                caller = _Caller([], [site.line for site in sites])
                for name, file, _ in sites:
                    if name not in self._totals:
                        self._totals[name] = FunctionTotal(name, file)
                    caller.functions.append(self._totals[name])
            self._callers[stack] = caller
        return self._callers[stack]

    def _follow_levels(self) -> None:
        sizes, lifetimes, caller_of = self._sizes, self._lifetimes, self._caller_of
        by_end = sorted(caller_of, key=lifetimes.__getitem__)
        level = frees = 0
        previous = None
        for index, caller in caller_of.items():
            while lifetimes[by_end[frees]] <= index:
                size, freed = sizes[by_end[frees]], caller_of[by_end[frees]]
                frees += 1
                level -= size
                freed.level -= size
                for function in freed.functions:
                    function.level -= size
            if caller is not previous and caller.frees_seen != frees:
                caller.levels.append(caller.level)
                caller.frees_seen = frees
            if caller.level > caller.kept:
                caller.kept = caller.level
            size, previous = sizes[index], caller
            level += size
            self.area += level
            caller.level += size
            caller.allocated += size
            caller.count += 1
            for function in caller.functions:
                function.level += size
                if function.level > function.peak:
                    function.peak, function.peak_at = function.level, index

    def totals(self) -> list[FunctionTotal]:
        """Those that are deepest in any stack come first, so a function comes before its callers."""
        depths: dict[FunctionTotal, int] = {}
        for caller in filter(None, self._callers.values()):
            for depth, function in enumerate(reversed(caller.functions)):
                depths[function] = max(depth, depths.get(function, 0))
        return sorted(depths, key=lambda function: (-depths[function], function.name))

    def callers_in_loop(self, function: FunctionTotal) -> list[Site]:
        """The calls that lead to the line of it that gains most with each pass. One of them keeps that."""
        own = (
            each
            for each in self._callers.values()
            if each and each.per_step and each.functions[0] is function
        )
        most = max(own, key=lambda each: each.per_step)
        return [
            Site(each.name, each.file, line) for each, line in zip(most.functions, most.lines, strict=True)
        ][1:]

    def lines(self) -> dict[tuple[str, str], Counter[int]]:
        """For a function's name and one of its figures, the bytes by line number."""
        found: defaultdict[tuple[str, str], Counter[int]] = defaultdict(Counter)
        for caller in filter(None, self._callers.values()):
            for function, line in zip(caller.functions, caller.lines, strict=True):
                found[function.name, "allocated"][line] += caller.allocated
            if caller.per_step:
                found[caller.functions[0].name, "per_step"][caller.lines[0]] += caller.per_step
        for index, caller in self._caller_of.items():
            freed_at = self._lifetimes[index]
            for function in caller.functions:
                if index <= function.peak_at < freed_at:
                    line = caller.lines[caller.functions.index(function)]
                    found[function.name, "function_peak"][line] += self._sizes[index]
        return found


def _gain_per_step(levels: Iterable[int]) -> int:
    """The mean rise in a run of passes in which the level never fell."""
    gain = rises = first = last = 0
    for level in levels:
        if level < last:
            rises, first = 0, level
        elif level > last:
            rises += 1
            if rises >= LEAST_STEPS - 1:
                gain = max(gain, (level - first) // rises)
        last = level
    return gain
