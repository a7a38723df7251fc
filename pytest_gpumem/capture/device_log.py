"""Turn one device's history entries into its log, checked against the allocator's counters."""

from array import array
from collections.abc import Collection
from itertools import compress, count

from pytest_gpumem.capture.counters import Stats, Totals
from pytest_gpumem.capture.history import Entry
from pytest_gpumem.capture.stacks import LazyStacks
from pytest_gpumem.trace import POOL_SIGNS, MemoryLog, OutOfMemory, Reservation


class DeviceLog:
    def __init__(self, stats: Stats, totals: Totals, stacks: LazyStacks) -> None:
        self._logged = totals
        self._sizes, self._addresses, self._times = array("q"), array("Q"), array("d")
        self.stacks = stacks
        self.log = MemoryLog(
            self._sizes,
            self._addresses,
            self._times,
            stacks,
            start=stats["requested_bytes"]["all"]["current"],
            reserved_start=stats["reserved_bytes"]["all"]["current"],
        )
        self._checked_for_workspaces = 0

    def unread(self, totals: Totals) -> int:
        return totals.events - self._logged.events

    def append(self, entries: list[Entry], totals: Totals) -> bool:
        """Log the entries that the counters say are new. False if history doesn't have them all."""
        events: list[Entry] = []
        others: list[tuple[int, Entry]] = []
        for entry in entries:
            action = entry["action"]
            if action == "alloc" or action == "free_requested":
                events.append(entry)
            elif action != "free_completed":
                others.append((len(events), entry))
        old = len(events) - self.unread(totals)
        if not 0 <= old <= len(events):
            return False
        del events[:old]
        sizes = [event["size"] if event["action"] == "alloc" else -event["size"] for event in events]
        allocated = [size for size in sizes if size > 0]
        logged = self._logged
        if (logged.allocations + len(allocated), logged.requested + sum(allocated)) != (
            totals.allocations,
            totals.requested,
        ):
            return False
        for position, entry in others:
            if position >= old:
                self._append_other(entry, len(self._sizes) + position - old, position == old and old > 0)
        self._sizes.extend(sizes)
        self._addresses.extend([event["addr"] for event in events])
        self._times.extend([event["time_us"] for event in events])
        self.stacks.extend(
            [e.get("frames", ()) if size > 0 else () for e, size in zip(events, sizes, strict=True)]
        )
        self._logged = totals
        return True

    def _append_other(self, entry: Entry, position: int, maybe_seen: bool) -> None:
        sign = POOL_SIGNS.get(entry["action"])
        if sign is not None:
            reservation = Reservation(position, sign * entry["size"])
            if not (maybe_seen and (sign < 0 or reservation in self.log.reservations[-8:])):
                self.log.reservations.append(reservation)
        elif entry["action"] == "oom":
            failure = OutOfMemory(position, entry["size"])
            if failure not in self.log.out_of_memory:
                self.log.out_of_memory.append(failure)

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

    def allocation_of(self, free: int) -> int | None:
        address, addresses = self._addresses[free], self._addresses
        return next((index for index in range(free - 1, -1, -1) if addresses[index] == address), None)
