"""Turn one device's history entries into its log, checked against the allocator's counters."""

from array import array
from collections.abc import Collection
from itertools import accumulate, compress, count, islice

from pytest_gpumem.capture.cuda.allocator import Totals
from pytest_gpumem.capture.cuda.history import Entry, Stats
from pytest_gpumem.capture.cuda.stacks import LazyStacks
from pytest_gpumem.trace import POOL_SIGNS, Emptying, MemoryLog, OutOfMemory, Reservation, pool_number


class DeviceLog:
    def __init__(self, stats: Stats, totals: Totals, stacks: LazyStacks) -> None:
        self._at_start = self._logged = totals
        self._sizes, self._addresses, self._times = array("q"), array("Q"), array("d")
        self._streams = array("Q")
        # Kept as they come, so that a scope late in a long recording need not add up all that went before.
        self._levels, self._reserved_levels = array("q"), array("q")
        self._level, self._reserved = (
            stats[f"{name}_bytes"]["all"]["current"] for name in ("requested", "reserved")
        )
        self.stacks = stacks
        self.log = MemoryLog(
            self._sizes,
            self._addresses,
            self._times,
            stacks,
            streams=self._streams,
            start=self._level,
            levels=self._levels,
            reserved_start=self._reserved,
            reserved_levels=self._reserved_levels,
        )
        self._checked_for_workspaces = 0

    def position(self, totals: Totals) -> int:
        return totals.events - self._at_start.events

    def append(self, entries: list[Entry], totals: Totals, overlaps: bool, has_pools: bool) -> bool:
        """Log the entries that the counters say are new. False if the two disagree."""
        events: list[Entry] = []
        others: list[tuple[int, Entry]] = []
        for entry in entries:
            action = entry["action"]
            if action == "alloc" or action == "free_requested":
                events.append(entry)
            elif action != "free_completed":
                others.append((len(events), entry))
        old = len(events) - (totals.events - self._logged.events)
        if not 0 <= old <= (min(len(events), self._logged.events) if overlaps else 0):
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
        self._streams.extend([event["stream"] for event in events])
        if has_pools:
            pools = enumerate((pool_number(event.get("pool_id")) for event in events), len(self._sizes))
            self.log.graph_pools.update((index, pool) for index, pool in pools if pool)
        self._sizes.extend(sizes)
        self._levels.extend(islice(accumulate(sizes, initial=self._level), 1, None))
        self._level += sum(sizes)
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
            if pool := pool_number(entry.get("pool_id")):
                self.log.graph_reservations.append(reservation)
                self.log.emptyings += [Emptying(position, pool)] * (sign < 0)
            if not (maybe_seen and (sign < 0 or reservation in self.log.reservations[-8:])):
                self.log.reservations.append(reservation)
                self._reserved += reservation.size
                self._reserved_levels.append(self._reserved)
        elif entry["action"] == "oom":
            failure = OutOfMemory(position, entry["size"], self.stacks.convert(entry.get("frames", ())))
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
