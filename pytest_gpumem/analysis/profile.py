"""The figures of one device over a window of its events."""

from array import array
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from operator import indexOf

from pytest_gpumem.analysis.pairing import NEVER, Pairing, pair
from pytest_gpumem.trace import MemoryLog, Trace

TEST_FIGURES = (
    "peak",
    "unreleased",
    "unreleased_count",
    "allocations",
    "earlier_freed",
    "earlier_freed_count",
    "workspace",
)
"""Those that a whole test has, and not only each of its devices."""


@dataclass
class Figures:
    """Whole bytes and counts. None is unknown, which is never 0."""

    peak: int | None = None
    unreleased: int | None = None
    unreleased_count: int | None = None
    allocations: int | None = None
    earlier_freed: int | None = None
    earlier_freed_count: int | None = None
    workspace: int | None = None
    start: int | None = None
    device_peak: int | None = None
    reserved: int | None = None


def combine(devices: Collection[Figures]) -> Figures:
    """The TEST_FIGURES of several devices: the highest peak, and the sum of each of the others."""
    if len(devices) <= 1:
        return next(iter(devices), None) or Figures(0, 0, 0, 0, 0, 0, 0)
    combined = Figures()
    for name in TEST_FIGURES:
        values = [getattr(figures, name) for figures in devices]
        if None not in values:
            setattr(combined, name, max(values) if name == "peak" else sum(values))
    return combined


@dataclass(frozen=True)
class Window:
    """Which events of a log count. The default is all of them."""

    begin: int = 0
    end: int | None = None
    settled: int | None = None
    """Frees from `end` up to here still release the window's allocations."""
    ignored: Collection[int] = ()
    """Allocations that are left out of `peak` and `unreleased`."""
    foreign: Collection[int] = ()
    """Allocations that someone else made, which count nowhere."""
    workspaces: Collection[int] | None = None
    """Allocations that count only as `workspace`; None where the source can't tell."""


@dataclass
class Profile:
    """A window's figures, and the events behind them."""

    log: MemoryLog
    figures: Figures
    begin: int = 0
    end: int = 0
    pairing: Pairing | None = None
    peak_at: int | None = None
    """The event that first reached the peak."""
    unreleased: list[int] = field(default_factory=list)
    left_out: Collection[int] = ()

    def counted(self) -> Iterator[int]:
        """The allocations that count towards the peak, in order."""
        sizes, left_out = self.log.sizes, self.left_out
        return (index for index in range(self.begin, self.end) if sizes[index] > 0 and index not in left_out)

    def live_at(self, position: int) -> list[int]:
        """The counted allocations that are alive just after an event."""
        if self.pairing is None:
            return []
        freed_at = self.pairing.freed_at
        return [i for i in self.counted() if i <= position and not 0 <= freed_at(i) <= position]

    def at_peak(self) -> list[int]:
        return [] if self.peak_at is None else self.live_at(self.peak_at)


def profile_trace(trace: Trace) -> dict[str, Profile]:
    return {device: profile_log(log) for device, log in trace.memory.items()}


def profile_log(log: MemoryLog, window: Window = Window()) -> Profile:
    if log.unknown_because is not None:
        return Profile(log, Figures())
    begin, end = window.begin, len(log.sizes) if window.end is None else window.end
    changes = array("q", log.sizes[begin:end])
    profile = Profile(log, _whole_device(log, begin, changes), begin, end)
    figures = profile.figures
    workspaces = {index for index in window.workspaces or () if begin <= index < end}
    not_its_own = workspaces.union(index for index in window.foreign if begin <= index < end)
    figures.allocations = sum(map((0).__lt__, changes)) - len(not_its_own)
    if window.workspaces is not None:
        figures.workspace = sum(log.sizes[index] for index in workspaces)
    if log.addresses is not None:
        profile.left_out = not_its_own.union(index for index in window.ignored if begin <= index < end)
        profile.pairing = pair(log, begin, max(end, window.settled or 0))
        _count_own_allocations(profile, profile.pairing, changes)
    figures.peak = max(accumulate(changes, initial=0))
    if figures.peak:
        profile.peak_at = begin + indexOf(accumulate(changes), figures.peak)
    return profile


def _count_own_allocations(profile: Profile, pairing: Pairing, changes: "array[int]") -> None:
    """Fill in the paired figures, and leave in `changes` only what the counted allocations did."""
    sizes, figures, begin, end = profile.log.sizes, profile.figures, profile.begin, profile.end
    earlier = [index for index in pairing.earlier if index < end]
    figures.earlier_freed = -sum(sizes[index] for index in earlier)
    figures.earlier_freed_count = len(earlier)
    for index in earlier:
        changes[index - begin] = 0
    for index in pairing.overwritten:
        if pairing.freed_at(index) < end:
            changes[pairing.freed_at(index) - begin] -= sizes[index]
    for index in profile.left_out:
        changes[index - begin] -= sizes[index]
        freed_at = pairing.freed_at(index)
        if freed_at != NEVER and freed_at < end:
            changes[freed_at - begin] += sizes[index]
    profile.unreleased = [i for i in pairing.unreleased if i < end and i not in profile.left_out]
    figures.unreleased = sum(sizes[index] for index in profile.unreleased)
    figures.unreleased_count = len(profile.unreleased)


def _whole_device(log: MemoryLog, begin: int, changes: "array[int]") -> Figures:
    figures, end = Figures(), begin + len(changes)
    if log.start is not None:
        if log.levels is not None:
            figures.start = log.levels[begin - 1] if begin else log.start
            figures.device_peak = max(figures.start, max(log.levels[begin:end], default=0))
        else:
            figures.start = log.start + sum(log.sizes[:begin])
            figures.device_peak = max(accumulate(changes, initial=figures.start))
    if log.reserved_start is not None:
        before = log.reserved_start + sum(size for at, size in log.reservations if at < begin)
        during = (size for at, size in log.reservations if begin <= at <= end)
        figures.reserved = max(accumulate(during, initial=before))
    return figures
