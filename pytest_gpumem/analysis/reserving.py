"""What torch's caching allocator would reserve for some allocations, if its cache began empty.

The real cache holds what earlier tests left, so its level depends on their order. This replay doesn't.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_gpumem.analysis.profile import Profile
from pytest_gpumem.trace import AllocatorSettings

# From c10/core/AllocatorConfig.h.
_MIB = 1 << 20
_SMALLEST, _LARGEST_SMALL, _LARGEST_MEDIUM = 512, _MIB, 10 * _MIB
_SMALL_SEGMENT, _MEDIUM_SEGMENT, _LARGE_ROUNDING = 2 * _MIB, 20 * _MIB, 2 * _MIB
_ADDRESS_SPACE = 1 << 60

SEGMENT_NOISE = _SMALL_SEGMENT + _MEDIUM_SEGMENT
"""What a small change in the order of allocations can cost."""


class Waste(NamedTuple):
    """Reserved and not requested, by cause."""

    streams: int = 0
    graph_pools: int = 0
    fragmentation: int = 0


@dataclass
class Reserved:
    peak: int = 0
    levels: list[tuple[int, int]] = field(default_factory=list)
    """The event at which it changed, and the bytes reserved after that."""
    segments: list[tuple[int, int]] = field(default_factory=list)
    """At the peak: the allocation that made each, and its size."""
    waste: Waste = field(default_factory=Waste)
    stream_count: int = 0

    def level_before(self, event: int) -> int:
        changes = bisect_left(self.levels, (event,))
        return self.levels[changes - 1][1] if changes else 0


class _Cache:
    """The blocks of one stream, graph pool and size class. No other can use them."""

    def __init__(self, number: int, small: bool, settings: AllocatorSettings) -> None:
        self._small, self._expandable = small, settings.expandable
        self._unsplittable = settings.max_split_size or _ADDRESS_SPACE
        self._next_address = (number + 1) * _ADDRESS_SPACE
        self._by_size: list[tuple[int, int]] = []
        self._size_at: dict[int, int] = {}
        self._start_of_end: dict[int, int] = {}
        self.segments: dict[int, tuple[int, int]] = {}
        """By address: the allocation that made it, and its size."""
        self.reserved = self.requested = 0

    def take(self, request: int, event: int) -> tuple[int, int]:
        """A block's address and size."""
        size = -(-request // _SMALLEST) * _SMALLEST
        address = self._best_fit(size)
        if address is None:
            address, found = self._grow(size, event)
        else:
            found = self._remove(address)
        rest = found - size
        if self._small or self._expandable:
            splits = rest >= _SMALLEST
        else:
            splits = rest > _LARGEST_SMALL and size < self._unsplittable
        if not splits:
            return address, found
        self._add(address + size, rest)
        return address, size

    def give_back(self, address: int, size: int) -> None:
        if address + size in self._size_at:
            size += self._remove(address + size)
        if address in self._start_of_end:
            address = self._start_of_end[address]
            size += self._remove(address)
        self._add(address, size)

    def empty(self) -> None:
        """Of an expandable segment, only the free pages at its end."""
        for address, (_, size) in sorted(self.segments.items(), reverse=True):
            start = self._start_of_end.get(address + size)
            is_last = not self._expandable or address + size == self._next_address
            if start is not None and start <= address and is_last:
                self._remove(start)
                if start < address:
                    self._add(start, address - start)
                del self.segments[address]
                self.reserved -= size
                self._next_address -= size * self._expandable

    def _best_fit(self, size: int) -> int | None:
        index = bisect_left(self._by_size, (size,))
        for found, address in self._by_size[index : index + 2]:
            if self._expandable and address + found == self._next_address:
                continue  # the block that can grow is used last
            if found >= self._unsplittable and (size < self._unsplittable or found >= size + _MEDIUM_SEGMENT):
                return None
            return address
        return None

    def _grow(self, size: int, event: int) -> tuple[int, int]:
        page = _SMALL_SEGMENT if self._small else _MEDIUM_SEGMENT
        if self._expandable:
            address = self._start_of_end.get(self._next_address, self._next_address)
            found = self._remove(address) if address in self._size_at else 0
            added = max(0, -(-(size - found) // page) * page)
            self.segments.update((self._next_address + at, (event, page)) for at in range(0, added, page))
            self._next_address += added
        else:
            added = page if size < _LARGEST_MEDIUM else -(-size // _LARGE_ROUNDING) * _LARGE_ROUNDING
            # Upwards, since a tie goes to the older segment, and apart, so that blocks never merge across.
            address, found = self._next_address, 0
            self._next_address += added + _SMALLEST
            self.segments[address] = event, added
        self.reserved += added
        return address, found + added

    def _add(self, address: int, size: int) -> None:
        insort(self._by_size, (size, address))
        self._size_at[address] = size
        self._start_of_end[address + size] = address

    def _remove(self, address: int) -> int:
        size = self._size_at.pop(address)
        del self._start_of_end[address + size], self._by_size[bisect_left(self._by_size, (size, address))]
        return size


_Key = tuple[int, int, bool]
"""Stream, graph pool, and whether small."""


def replay(profile: Profile, *, explain: bool = False) -> Reserved | None:
    """None where the source has no streams. `segments` and `waste` are found only to `explain`."""
    log = profile.log
    if log.streams is None or log.addresses is None or profile.pairing is None:
        return None
    found = _replay(profile, profile.end)
    if explain and found.peak:
        at_peak = next(event for event, level in found.levels if level == found.peak)
        detail = _replay(profile, at_peak + 1, explain=True)
        found.segments, found.waste, found.stream_count = detail.segments, detail.waste, detail.stream_count
    return found


def _replay(profile: Profile, end: int, *, explain: bool = False) -> Reserved:
    log, begin, left_out = profile.log, profile.begin, profile.left_out
    assert log.streams is not None
    assert log.addresses is not None
    caches: dict[_Key, _Cache] = {}
    live: dict[int, tuple[_Cache, int, int, int]] = {}
    emptyings = sorted((each for each in log.emptyings if begin < each.position < end), reverse=True)
    found, level, last = Reserved(), 0, None
    for event, size, address in zip(
        range(begin, end), log.sizes[begin:end], log.addresses[begin:end], strict=True
    ):
        while emptyings and emptyings[-1].position <= event:
            pool = emptyings.pop().pool
            for cache in (cache for key, cache in caches.items() if key[1] == pool):
                cache.empty()
            level = sum(cache.reserved for cache in caches.values())
            found.levels.append((event - 1, level))
        if address in live:
            cache, start, block, request = live.pop(address)
            cache.give_back(start, block)
            cache.requested -= request
        if size > 0 and event not in left_out:
            last = log.streams[event], log.graph_pools.get(event, 0), size <= _LARGEST_SMALL
            if last not in caches:
                caches[last] = _Cache(len(caches), last[2], log.settings)
            cache = caches[last]
            before = cache.reserved
            live[address] = (cache, *cache.take(size, event), size)
            cache.requested += size
            if cache.reserved != before:
                level += cache.reserved - before
                found.levels.append((event, level))
    found.peak = max((level for _, level in found.levels), default=0)
    if explain and last is not None:
        found.segments = [segment for cache in caches.values() for segment in cache.segments.values()]
        found.waste = _waste(caches.items(), last[0])
        found.stream_count = len({key[0] for key, cache in caches.items() if cache.reserved and not key[1]})
    return found


def _waste(caches: Iterable[tuple[_Key, _Cache]], asking_stream: int) -> Waste:
    streams = graph_pools = fragmentation = 0
    for (stream, pool, _), cache in caches:
        unused = cache.reserved - cache.requested
        if pool:
            graph_pools += unused
        elif stream != asking_stream:
            streams += unused
        else:
            fragmentation += unused
    return Waste(streams, graph_pools, fragmentation)
