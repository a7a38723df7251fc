"""Turn one device's history entries into its log, checked against the allocator's counters."""

from array import array
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate, compress, count, islice
from operator import itemgetter
from typing import Any

from pytest_gpumem import stdlib
from pytest_gpumem.capture.compiling import origin_of
from pytest_gpumem.capture.cuda.allocator import Totals
from pytest_gpumem.capture.cuda.history import Entry, Stats
from pytest_gpumem.capture.recorder import EventRange
from pytest_gpumem.trace import (
    POOL_SIGNS,
    RUNS_A_TEST,
    Emptying,
    Frame,
    MemoryLog,
    OutOfMemory,
    Reservation,
    Stack,
    is_generated,
    pool_number,
)

_RNN_FILES = ("torch/nn/modules/rnn.py", "torch\\nn\\modules\\rnn.py")
_RNN_DEPTH = 4  # a test's modes come in between
_SMALLEST_DROPOUT_STATE = 1 << 17
_STAND_IN_ADDRESS, _STAND_IN_POOL = 1, (1 << 63) - 1
_RawFrames = list[dict[str, Any]]
_NATIVE = (".c", ".cc", ".cpp", ".cu", ".h", "??")
_SIGNS = {"alloc": 1, "free_requested": -1}
_NO_POOL = (0, 0)
_OUTERMOST = ("<module>", "_run_module_as_main", "_bootstrap")
_file_of, _fields_of = itemgetter("filename"), itemgetter("filename", "line", "name")
_as_frame: Callable[[Any], Frame] = partial(tuple.__new__, Frame)


class Stacks:
    """Turns torch's frames, which take far more room, into stacks that equal allocations share."""

    def __init__(
        self, device: str, backward_calls: list[tuple[EventRange, Stack]], is_users: Callable[[str], bool]
    ) -> None:
        self._device, self._backward_calls, self._is_users = device, backward_calls, is_users
        self._interned: dict[Stack, Stack] = {}
        self._whole: set[int] = set()
        """The ids of the stacks that reach back to the test, or to the start of a thread of the user's."""
        self._as_recorded: dict[int, Stack] = {}
        """By the id of a stack that was given the frames of backward's callers."""

    def of_events(self, frames: list[_RawFrames], first: int) -> list[Stack]:
        """`first` is the index of the first in the log."""
        known: dict[tuple[int, ...], Stack] = {(): ()}
        stacks = []
        for each in frames:
            key = tuple(map(id, each)) if each else ()  # within a snapshot, equal frames are one object
            if key not in known:
                known[key] = self.convert(each)
            stacks.append(known[key])
        # Autograd's threads lack the frames of the calls that wait for them. Inner calls come first.
        for call, waiting in reversed(self._backward_calls):
            events = call.on(self._device, first + len(stacks))
            inside = slice(max(0, events.start - first), max(0, events.stop - first))
            distinct = dict(zip(map(id, stacks[inside]), stacks[inside], strict=True))
            joined = {key: self._joined(stack, waiting) for key, stack in distinct.items()}
            stacks[inside] = map(joined.__getitem__, map(id, stacks[inside]))
        return stacks

    def _joined(self, stack: Stack, waiting: Stack) -> Stack:
        if id(stack) in self._whole:
            return stack
        joined = self._interned.setdefault(stack + waiting, stack + waiting)
        self._as_recorded[id(joined)] = self.as_recorded(stack)
        return joined

    def as_recorded(self, stack: Stack) -> Stack:
        """With only the frames of the thread that allocated."""
        return self._as_recorded.get(id(stack), stack)

    def convert(self, frames: _RawFrames) -> Stack:
        # There are dozens of frames, so no step here runs Python for each.
        python = compress(frames, map(_is_python, map(_file_of, frames)))
        stack = tuple(map(_as_frame, map(_fields_of, python)))
        if (interned := self._interned.get(stack)) is None:
            files = set(map(_file_of, frames))
            interned = self._interned[stack] = _with_origin(stack) if any(map(is_generated, files)) else stack
            has_start = stack and (
                stack[-1].function in _OUTERMOST or RUNS_A_TEST in map(itemgetter(2), stack)
            )
            if has_start and any(map(self._is_users, map(itemgetter(0), interned))):
                self._whole.add(id(interned))
        return interned


def _with_origin(stack: Stack) -> Stack:
    """Put the source that generated code came from just inside it."""
    for depth, frame in enumerate(stack):
        if is_generated(frame.file) and (origin := origin_of(frame)):
            return stack[:depth] + origin + stack[depth:]
    return stack


@cache
def _is_python(file: str) -> bool:
    return bool(file) and not file.endswith(_NATIVE)


class DeviceLog:
    def __init__(self, stats: Stats, totals: Totals, stacks: Stacks) -> None:
        self._at_start = self._logged = totals
        self._sizes, self._addresses, self._times = array("q"), array("Q"), array("d")
        self._streams = array("Q")
        # Kept as they come, so that a part late in a long recording need not add up all that went before.
        self._levels, self._reserved_levels = array("q"), array("q")
        self._level, self._reserved = (
            stats[f"{name}_bytes"]["all"]["current"] for name in ("requested", "reserved")
        )
        self._converter = stacks
        self.stacks: list[Stack] = []
        self.log = MemoryLog(
            self._sizes,
            self._addresses,
            self._times,
            self.stacks,
            streams=self._streams,
            start=self._level,
            levels=self._levels,
            reserved_start=self._reserved,
            reserved_levels=self._reserved_levels,
        )
        self._checked_for_workspaces = 0
        self._searched: dict[int, int] = {}
        self.stand_ins: set[int] = set()
        self._stand_in_events = 0
        self._due: deque[tuple[int, int, Stack]] = deque()
        """Stand-ins to log: how many real events come before each, its size and its stack."""
        self.by_rnn: list[int] = []
        """Allocations by torch's recurrent layers that may be cuDNN's dropout state."""

    def position(self, totals: Totals) -> int:
        return totals.events - self._at_start.events + self._stand_in_events

    def add_stand_in(self, totals: Totals, size: int, stack: Stack) -> None:
        """Log an allocation that was not made, and its free, as of now."""
        self._due.append((totals.events, size, stack))
        self._stand_in_events += 2

    def append(self, entries: list[Entry], totals: Totals, overlaps: bool) -> bool:
        """Log the entries that the counters say are new. False if the two disagree."""
        events: list[Entry] = []
        sizes: list[int] = []
        others: list[tuple[int, Entry]] = []
        for entry in entries:
            if sign := _SIGNS.get(entry["action"]):
                events.append(entry)
                sizes.append(sign * entry["size"])
            elif entry["action"] != "free_completed":
                others.append((len(events), entry))
        old = len(events) - (totals.events - self._logged.events)
        if not 0 <= old <= (min(len(events), self._logged.events) if overlaps else 0):
            return False
        del events[:old], sizes[:old]
        allocated = [size for size in sizes if size > 0]
        logged = self._logged
        counted = totals.allocations - logged.allocations, totals.requested - logged.requested
        if (len(allocated), sum(allocated)) != counted:
            return False
        later = deque((position - old, entry) for position, entry in others if position >= old)
        done = 0
        while True:
            is_last = not self._due or self._due[0][0] > totals.events
            until = len(events) if is_last else max(done, self._due[0][0] - logged.events)
            while later and later[0][0] <= until:
                position, entry = later.popleft()
                self._append_other(entry, len(self._sizes) + position - done, position == 0 and old > 0)
            self._append_events(events[done:until], sizes[done:until])
            if is_last:
                self._logged = totals
                return True
            self._append_stand_in(*self._due.popleft()[1:])
            done = until

    def _append_events(self, events: list[Entry], sizes: list[int]) -> None:
        frames, pool_ids = [], []
        # One pass, since the entries are too many for the processor's cache.
        for event, size in zip(events, sizes, strict=True):
            frames.append(event.get("frames", []) if size > 0 else [])
            pool_ids.append(event.get("pool_id", _NO_POOL))
            self._addresses.append(event["addr"])
            self._streams.append(event["stream"])
            self._times.append(event["time_us"])
        for index in compress(count(), map(_SMALLEST_DROPOUT_STATE.__le__, sizes)):
            if any(frame["filename"].endswith(_RNN_FILES) for frame in frames[index][:_RNN_DEPTH]):
                self.by_rnn.append(len(self._sizes) + index)
        self.stacks += self._converter.of_events(frames, len(self._sizes))
        if pool_ids.count(_NO_POOL) < len(events):  # a graph's, or a MemPool
            pools = enumerate(map(pool_number, pool_ids), len(self._sizes))
            self.log.graph_pools.update((index, pool) for index, pool in pools if pool)
        self._sizes.extend(sizes)
        self._levels.extend(islice(accumulate(sizes, initial=self._level), 1, None))
        self._level += sum(sizes)

    def _append_stand_in(self, size: int, stack: Stack) -> None:
        """It leaves the device's own level as it is."""
        self.stand_ins.add(len(self._sizes))
        self.log.graph_pools[len(self._sizes)] = _STAND_IN_POOL
        self._sizes.extend((size, -size))
        self._levels.extend([self._level] * 2)
        self._addresses.extend([_STAND_IN_ADDRESS] * 2)
        self._streams.extend((0, 0))
        self._times.extend([self._times[-1] if self._times else stdlib.time_ns() / 1000] * 2)
        self.stacks.extend((stack, ()))

    def _append_other(self, entry: Entry, position: int, maybe_seen: bool) -> None:
        sign = POOL_SIGNS.get(entry["action"])
        if sign is not None:
            reservation = Reservation(position, sign * entry["size"])
            if pool := pool_number(entry.get("pool_id")):
                self.log.graph_reservations.append(reservation)
                if sign < 0:
                    self.log.emptyings.append(Emptying(position, pool))
            if not (maybe_seen and (sign < 0 or reservation in self.log.reservations[-8:])):
                self.log.reservations.append(reservation)
                self._reserved += reservation.size
                self._reserved_levels.append(self._reserved)
        elif entry["action"] == "oom":
            failure = OutOfMemory(position, entry["size"], self._converter.convert(entry.get("frames", [])))
            if failure not in self.log.out_of_memory:
                self.log.out_of_memory.append(failure)

    def stack_as_recorded(self, allocation: int) -> Stack:
        return self._converter.as_recorded(self.stacks[allocation])

    def take_survivors_sized(self, sizes: Collection[int]) -> list[int]:
        """The live allocations with one of these sizes that no earlier call has returned."""
        begin, self._checked_for_workspaces = self._checked_for_workspaces, len(self._sizes)
        live: dict[int, int] = {}
        watched = {*sizes, *(-size for size in sizes)}
        for index in compress(count(begin), map(watched.__contains__, self._sizes[begin:])):
            if self._sizes[index] > 0:
                live[self._addresses[index]] = index
            else:
                live.pop(self._addresses[index], None)
        return list(live.values())

    def new_allocation_at(self, address: int, position: int) -> int | None:
        """The one that is alive there after `position` events, unless an earlier call has returned it."""
        begin, end = self._searched.get(address, 0), min(position, len(self._addresses))
        self._searched[address] = max(begin, end)
        with suppress(ValueError):
            index = end - 1 - self._addresses[begin:end][::-1].index(address)
            return index if self._sizes[index] > 0 else None
        return None

    def highest_level(self, allocations: set[int], since: int) -> int:
        """The most that these held, just after one of them that comes from `since` on."""
        held: dict[int, int] = {}
        level = highest = 0
        for index in range(min(allocations, default=0), max(allocations, default=-1) + 1):
            level -= held.pop(self._addresses[index], 0)
            if index in allocations:
                held[self._addresses[index]] = self._sizes[index]
                level += self._sizes[index]
                highest = max(highest, level) if index >= since else 0
        return highest

    def free_of(self, allocation: int) -> int | None:
        with suppress(ValueError):
            return self._addresses.index(self._addresses[allocation], allocation + 1)
        return None

    def allocation_of(self, free: int) -> int | None:
        address, addresses = self._addresses[free], self._addresses
        return next((index for index in range(free - 1, -1, -1) if addresses[index] == address), None)
