"""Pair one device's allocations with their frees, and find its figures over a window of its events."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import indexOf, itemgetter

from pytest_gpumem.analysis.figures import Figures
from pytest_gpumem.trace import MemoryLog, Trace

NEVER = -1


@dataclass
class Pairing:
    """The events from `begin` on, paired. Events are named by their index in the log."""

    begin: int
    partners: "array[int]"
    """`freed_at` for each event in turn."""
    unreleased: list[int]
    """Allocations with no free, in order."""
    earlier: list[int]
    """Frees whose allocation came before `begin`, in order."""
    overwritten: list[int]
    """Allocations whose free went unseen: each ends at the next allocation of its address."""

    def freed_at(self, allocation: int) -> int:
        """The event that ended an allocation, or NEVER."""
        return self.partners[allocation - self.begin]


def pair(log: MemoryLog, begin: int = 0, end: int | None = None) -> Pairing:
    """Pair the events in [begin, end) of a log that has addresses."""
    assert log.addresses is not None
    sizes, addresses = log.sizes[begin:end], log.addresses[begin:end]
    partners = array("q", [NEVER]) * len(sizes)
    live: dict[int, int] = {}
    earlier, overwritten = [], []
    for index, (size, address) in enumerate(zip(sizes, addresses, strict=True), begin):
        allocation = live.pop(address, None)
        if allocation is not None:
            partners[allocation - begin] = index
            if size > 0:
                overwritten.append(allocation)
        elif size < 0:
            earlier.append(index)
        if size > 0:
            live[address] = index
    return Pairing(begin, partners, list(live.values()), earlier, overwritten)


@dataclass(frozen=True)
class Window:
    """Which events of a log count. The default is all of them."""

    begin: int = 0
    end: int | None = None
    frees_until: int | None = None
    """Frees from `end` up to here still release the window's allocations."""
    ignored: Collection[int] = ()
    """Allocations that are left out of `peak` and `unreleased`."""
    not_own: Collection[int] = ()
    """Events that someone else caused, which count nowhere."""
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
        events = zip(range(self.begin, min(position + 1, self.end)), self.pairing.partners, strict=False)
        unfreed = [index for index, freed_at in events if not 0 <= freed_at <= position]
        sizes, left_out = self.log.sizes, self.left_out
        return [index for index in unfreed if sizes[index] > 0 and index not in left_out]

    def at_peak(self) -> list[int]:
        return [] if self.peak_at is None else self.live_at(self.peak_at)


def profile_trace(trace: Trace) -> dict[str, Profile]:
    return {device: profile_log(log) for device, log in trace.memory.items()}


def profile_log(log: MemoryLog, window: Window = Window()) -> Profile:
    if log.unknown_because is not None:
        return Profile(log, Figures())
    sizes, begin, end = log.sizes, window.begin, len(log.sizes) if window.end is None else window.end
    changes = array("q", sizes[begin:end])
    profile = Profile(log, Figures(), begin, end)
    figures = _whole_device(log, begin, changes)
    not_own = {index for index in window.not_own if begin <= index < end}
    workspaces = {index for index in window.workspaces or () if begin <= index < end} - not_own
    not_its_own = workspaces.union(index for index in not_own if sizes[index] > 0)
    figures["allocations"] = sum(map((0).__lt__, changes)) - len(not_its_own)
    if window.workspaces is not None:
        figures["workspace"] = sum(sizes[index] for index in workspaces)
    if log.addresses is not None:
        profile.left_out = not_its_own.union(index for index in window.ignored if begin <= index < end)
        pairing = profile.pairing = pair(log, begin, max(end, window.frees_until or 0))
        profile.unreleased = [i for i in pairing.unreleased if i < end and i not in profile.left_out]
        earlier = [index for index in pairing.earlier if index < end and index not in not_own]
        figures.update(
            unreleased=sum(sizes[index] for index in profile.unreleased),
            unreleased_count=len(profile.unreleased),
            earlier_freed=-sum(sizes[index] for index in earlier),
            earlier_freed_count=len(earlier),
        )
        _keep_counted_changes(profile, pairing, changes)
    peak = max(accumulate(changes, initial=0))
    if peak:
        profile.peak_at = begin + indexOf(accumulate(changes), peak)
    if log.levels is not None and "start" in figures and window == Window():
        # The allocator's own counter shows a rise whose events are missing from a file.
        peak = max(peak, figures["device_peak"] - figures["start"])
    profile.figures = Figures(peak=peak, **figures)
    return profile


def _keep_counted_changes(profile: Profile, pairing: Pairing, changes: "array[int]") -> None:
    """Leave in `changes` only what the counted allocations did."""
    sizes, begin, end = profile.log.sizes, profile.begin, profile.end
    for index in pairing.earlier:
        if index < end:
            changes[index - begin] = 0
    for index in pairing.overwritten:
        if pairing.freed_at(index) < end:
            changes[pairing.freed_at(index) - begin] -= sizes[index]
    for index in profile.left_out:
        changes[index - begin] -= sizes[index]
        freed_at = pairing.freed_at(index)
        if freed_at != NEVER and freed_at < end:
            changes[freed_at - begin] += sizes[index]


def lifetimes_of(profile: Profile, frees: Collection[int] = (), later: Sequence[int] = ()) -> dict[int, int]:
    """The event that frees each counted allocation, or the end. `frees` wait for the next of `later`."""
    assert profile.pairing is not None
    begin, end = profile.begin, profile.end
    events = zip(range(begin, end), profile.log.sizes[begin:end], profile.pairing.partners, strict=False)
    found = {index: freed_at if 0 <= freed_at < end else end for index, size, freed_at in events if size > 0}
    for index in profile.left_out:
        found.pop(index, None)
    if frees:
        found |= {index: postponed(at, later, end) for index, at in found.items() if at in frees and at < end}
    return found


def postponed(free: int, later: Sequence[int], end: int) -> int:
    following = bisect_left(later, free)
    return later[following] if following < len(later) else end


def levels_of(
    profile: Profile, lifetimes: Mapping[int, int], older_frees: Iterable[tuple[int, int]] = ()
) -> list[int]:
    """What these lifetimes hold before each event, and at the end. `older_frees` are events and sizes."""
    sizes, begin = profile.log.sizes, profile.begin
    changes = array("q", bytes(8 * (profile.end - begin + 1)))
    for index, freed_at in lifetimes.items():
        changes[index - begin] += sizes[index]
        changes[freed_at - begin] -= sizes[index]
    for event, size in older_frees:
        changes[event - begin] -= size
    changes.pop()
    return list(accumulate(changes, initial=0))


def level_before(log: MemoryLog, position: int) -> int | None:
    """What the whole process had allocated."""
    if log.start is None or not position:
        return log.start
    return log.start + sum(log.sizes[:position]) if log.levels is None else log.levels[position - 1]


def _whole_device(log: MemoryLog, begin: int, changes: "array[int]") -> dict[str, int]:
    figures: dict[str, int] = {}
    end = begin + len(changes)
    if (start := level_before(log, begin)) is not None:
        levels = accumulate(changes, initial=start) if log.levels is None else log.levels[begin:end]
        figures.update(start=start, device_peak=max(start, max(levels, default=0)))
    if log.reserved_start is not None:
        reservations, position, size = log.reservations, itemgetter(0), itemgetter(1)
        first, last = (
            bisect_left(reservations, begin, key=position),
            bisect_right(reservations, end, key=position),
        )
        if first and log.reserved_levels is not None:
            before = log.reserved_levels[first - 1]
        else:
            before = log.reserved_start + sum(map(size, reservations[:first]))
        figures["reserved"] = max(accumulate(map(size, reservations[first:last]), initial=before))
    return figures
