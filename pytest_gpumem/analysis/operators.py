"""Memory by operator: a row for each allocation, a row for each operator, and the spread of sizes.

Times, in rows and in the `since` and `until` of a window, are microseconds from the trace's first event.
A window includes both its ends.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from pytest_gpumem.analysis.calltree import NO_CALL, Call, Calls, CallTree, NamedCalls, SpanCalls, origin
from pytest_gpumem.analysis.picture import own_levels
from pytest_gpumem.analysis.profile import NEVER, Pairing, Profile, pair, profile_log
from pytest_gpumem.errors import GpumemError
from pytest_gpumem.trace import MemoryLog, Trace


class MemoryEvent(NamedTuple):
    """An allocation and its free. A time is None outside the window, or if the log has no times."""

    operator: str | None
    """What allocated it; None outside any operator, or before the trace."""
    size: int
    allocated_at: float | None
    released_at: float | None
    duration: float | None
    allocation: int | None
    """Its index in the log; None when it was allocated before the window."""
    release: int | None
    """Its free's index in the log; None when it was not released in the window."""
    released_by: str | None
    path: tuple[str, ...]
    """From the outermost module or annotation to the innermost operator."""


class SizeBand(NamedTuple):
    """The allocations of at least `smallest` bytes, and fewer than twice that."""

    smallest: int
    allocations: int
    size: int


def has_operators(trace: Trace, device: str) -> bool:
    log = trace.memory[device]
    if log.operators is not None:
        return any(log.operators)
    return log.times is not None and any(span.kind == "operator" for span in trace.spans)


def find_calls(trace: Trace, log: MemoryLog) -> Calls:
    return SpanCalls(CallTree(trace), log) if log.operators is None else NamedCalls(trace.spans, log)


def memory_events(
    trace: Trace, device: str, since: float | None = None, until: float | None = None
) -> list[MemoryEvent]:
    """A row for each allocation in the window, and for each free of an earlier one, in order."""
    log, zero = trace.memory[device], origin(trace)
    if log.addresses is None:
        raise GpumemError(
            f"The events of {device} have no addresses, so allocations can't be paired with frees. "
            "Use the figures by operator, or record with torch 1.10 or later."
        )
    window = _window(log, zero, since, until)
    return event_rows(log, find_calls(trace, log), pair(log), window, window, zero)


def event_rows(
    log: MemoryLog, calls: Calls, pairing: Pairing, events: Iterable[int], window: range, zero: float
) -> list[MemoryEvent]:
    """The rows that begin at `events`, which lie in `window`. Times count from `zero`."""
    sizes, times, freed_at = log.sizes, log.times, pairing.freed_at
    unpaired = set(pairing.earlier)
    # What was allocated before the window, by the event that frees it.
    older = {freed_at(index): index for index in range(pairing.begin, window.start) if sizes[index] > 0}
    rows = []
    for index in events:
        size, at = sizes[index], None if times is None else times[index] - zero
        if size > 0:
            release = released_at = duration = released_by = None
            if (end := freed_at(index)) != NEVER and end < window.stop:
                release = end
                if times is not None:
                    released_at, duration = times[end] - zero, times[end] - times[index]
                # A block whose free went unseen ends at its address's next allocation.
                released_by = calls.label(end) if sizes[end] < 0 else None
            name, path = calls.label(index), calls.path(index)
            rows.append(MemoryEvent(name, size, at, released_at, duration, index, release, released_by, path))
        elif index in unpaired or index in older:
            made = older.get(index)
            name, path = (None, ()) if made is None else (calls.label(made), calls.path(made))
            rows.append(MemoryEvent(name, -size, None, at, None, None, index, calls.label(index), path))
    return rows


def size_spread(
    trace: Trace, device: str, since: float | None = None, until: float | None = None
) -> list[SizeBand]:
    """The window's allocations by power of two, smallest first. Empty bands are left out."""
    log = trace.memory[device]
    window = _window(log, origin(trace), since, until)
    return size_bands(log.sizes[window.start : window.stop])


def size_bands(sizes: Iterable[int]) -> list[SizeBand]:
    counts: Counter[int] = Counter()
    totals: Counter[int] = Counter()
    for size, count in Counter(sizes).items():
        if size > 0:
            smallest = 1 << (size.bit_length() - 1)
            counts[smallest] += count
            totals[smallest] += size * count
    return [SizeBand(smallest, counts[smallest], totals[smallest]) for smallest in sorted(counts)]


def _window(log: MemoryLog, zero: float, since: float | None, until: float | None) -> range:
    if since is None and until is None:
        return range(len(log.sizes))
    if log.times is None:
        raise GpumemError("These memory events have no times. Leave the time window out.")
    if since is not None and until is not None and since > until:
        raise GpumemError("The time window ends before it starts. Swap its ends.")
    # Subtract as the rows do, so that a time copied from a row finds that row.
    begin = 0 if since is None else bisect_left(log.times, since, key=lambda time: time - zero)
    end = len(log.times) if until is None else bisect_right(log.times, until, key=lambda time: time - zero)
    return range(begin, end)


# Totals by operator.

NO_OPERATOR = "(no operator)"

_Names = tuple[str, ...]
"""The operators around an event, outermost first."""
_Sums = Counter[str]
"""Totals so far, by their names in `OperatorRow`."""


@dataclass(slots=True)
class OperatorRow:
    """An operator's figures, with those of the operators that it called. None is unknown."""

    operator: str
    calls: int | None
    """Those in which the device's memory changed."""
    allocations: int
    allocated: int
    own_allocated: int
    """Without the operators that it called, so this column adds up to the whole."""
    frees: int
    freed: int
    net: int
    temporary: int | None
    """Allocated in a call and freed before it returned."""
    output: int | None
    """Allocated in a call and alive when it returned."""
    persistent: int | None
    """The part of `output` that was never freed."""
    level_at_end: int | None
    """The allocator's highest level at the end of a call."""
    reserved_allocations: int | None
    reserved_allocated: int | None
    reserved_frees: int | None
    reserved_freed: int | None
    reserved_net: int | None
    at_peak: int | None
    """Alive when the window's level was highest, whenever it was allocated."""


class OperatorTotals:
    """Tables for windows of one log, asked for in order. Each call is counted once, so the tables add up.

    Events are summed by the names of the calls around them, of which there are few, and only then
    handed to each name. Allocations that the profile leaves out, and their frees, count nowhere.
    """

    def __init__(self, profile: Profile, calls: Calls) -> None:
        log, pairing, left_out = profile.log, profile.pairing, profile.left_out
        self._profile, self._log, self._pairing, self._call_of = profile, log, pairing, calls.of_event
        self._skipped = set(left_out)
        if pairing is not None:
            ends = (pairing.freed_at(index) for index in left_out)
            self._skipped.update(end for end in ends if end != NEVER and log.sizes[end] < 0)
        self._counted: set[Call] = set()
        self._own_levels = own_levels(profile)
        self.at_peak: list[int] = []
        """The allocations at the peak of the last table's window."""
        self._followed = profile.begin
        """The allocations in `at_peak` are those that had not been freed before this event."""
        self._levels: Sequence[int] | None = None
        if log.start is not None:
            self._levels = log.levels or list(accumulate(log.sizes, initial=log.start))[1:]

    def table(self, window: range) -> list[OperatorRow]:
        nested: defaultdict[_Names, _Sums] = defaultdict(Counter)
        touched = self._add_events(window, nested)
        self._add_reservations(window, nested)
        self._add_at_peak(window, nested)
        by_name: defaultdict[str, _Sums] = defaultdict(Counter)
        for names, sums in nested.items():
            by_name[names[-1] if names else NO_OPERATOR]["own_allocated"] += sums["allocated"]
            # An operator that calls itself counts each event once.
            for name in set(names) or (NO_OPERATOR,):
                by_name[name].update(sums)
        self._add_calls(touched, by_name)
        rows = [self._row(name, sums) for name, sums in by_name.items()]
        return sorted(rows, key=lambda row: (-row.allocated, -row.freed, row.operator))

    def peak(self, window: range) -> int:
        """The highest level that an event of the window led to."""
        begin = self._profile.begin
        return max(self._own_levels[window.start - begin + 1 : window.stop - begin + 1])

    def _add_events(self, window: range, nested: defaultdict[_Names, _Sums]) -> dict[Call, _Sums]:
        sizes, call_of, pairing, skipped = self._log.sizes, self._call_of, self._pairing, self._skipped
        touched: dict[Call, _Sums] = {}
        for index in window:
            if index in skipped:
                continue
            size, call = sizes[index], call_of[index]
            sums = touched.get(call)
            if sums is None:
                sums = touched[call] = nested[call.names]
            if size < 0:
                sums["frees"] += 1
                sums["freed"] -= size
                continue
            sums["allocations"] += 1
            sums["allocated"] += size
            release = NEVER if pairing is None else pairing.freed_at(index)
            if release == NEVER:
                sums["persistent"] += size
            elif (running := call.still_running(release)) is not NO_CALL:
                nested[running.names]["temporary"] += size
        return touched

    def _add_at_peak(self, window: range, nested: defaultdict[_Names, _Sums]) -> None:
        if self._pairing is None or not window:
            return
        sizes, begin, freed_at = self._log.sizes, self._profile.begin, self._pairing.freed_at
        stop = begin + self._own_levels.index(self.peak(window), window.start - begin + 1)
        made = [i for i in range(self._followed, stop) if sizes[i] > 0 and i not in self._skipped]
        self.at_peak = [i for i in self.at_peak + made if freed_at(i) == NEVER or freed_at(i) >= stop]
        self._followed = stop
        for index in self.at_peak:
            nested[self._call_of[index].names]["at_peak"] += sizes[index]

    def _add_reservations(self, window: range, nested: defaultdict[_Names, _Sums]) -> None:
        changes, call_of = self._log.reservations, self._call_of
        # Those after the last event belong to the window that ends there.
        stop = window.stop + 1 if window and window.stop == len(call_of) else window.stop
        first, last = (bisect_left(changes, at, key=attrgetter("position")) for at in (window.start, stop))
        changes = changes[first:last]
        grown_at = {position for position, size in changes if size > 0}
        for position, size in changes:
            # The pool grows for the allocation that follows, and may shrink first to make room.
            if position in grown_at:
                call = call_of[position] if position < len(call_of) else NO_CALL
            else:
                call = call_of[position - 1].still_running(position) if position else NO_CALL
            sums = nested[call.names]
            if size > 0:
                sums["reserved_allocations"] += 1
                sums["reserved_allocated"] += size
            else:
                sums["reserved_frees"] += 1
                sums["reserved_freed"] -= size

    def _add_calls(self, touched: Collection[Call], by_name: defaultdict[str, _Sums]) -> None:
        seen = set()
        for call in touched:
            while call.caller and call not in seen:
                seen.add(call)
                name = call.names[-1]
                if name not in call.caller.names:  # only the outermost of an operator that calls itself
                    sums = by_name[name]
                    if call not in self._counted:
                        sums["calls"] += 1
                    if self._levels is not None:
                        level = self._levels[max(call.returned - 1, 0)]
                        sums["level_at_end"] = max(sums["level_at_end"], level)
                call = call.caller
        self._counted |= seen

    def _row(self, name: str, sums: _Sums) -> OperatorRow:
        is_call, is_paired = name != NO_OPERATOR, self._pairing is not None
        has_pool = self._log.reserved_start is not None or bool(self._log.reservations)
        return OperatorRow(
            operator=name,
            calls=sums["calls"] if is_call else None,
            allocations=sums["allocations"],
            allocated=sums["allocated"],
            own_allocated=sums["own_allocated"],
            frees=sums["frees"],
            freed=sums["freed"],
            net=sums["allocated"] - sums["freed"],
            temporary=sums["temporary"] if is_call and is_paired else None,
            output=sums["allocated"] - sums["temporary"] if is_call and is_paired else None,
            persistent=sums["persistent"] if is_paired else None,
            level_at_end=sums.get("level_at_end"),
            reserved_allocations=sums["reserved_allocations"] if has_pool else None,
            reserved_allocated=sums["reserved_allocated"] if has_pool else None,
            reserved_frees=sums["reserved_frees"] if has_pool else None,
            reserved_freed=sums["reserved_freed"] if has_pool else None,
            reserved_net=sums["reserved_allocated"] - sums["reserved_freed"] if has_pool else None,
            at_peak=sums["at_peak"] if is_paired else None,
        )


def operator_table(
    trace: Trace, device: str, since: float | None = None, until: float | None = None
) -> list[OperatorRow]:
    """Each operator's figures over the window, the one that allocated most first."""
    log = trace.memory[device]
    window = _window(log, origin(trace), since, until)
    return OperatorTotals(profile_log(log), find_calls(trace, log)).table(window)
