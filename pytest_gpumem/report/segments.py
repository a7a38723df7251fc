"""Rebuild the allocator's segments, which a snapshot needs and a trace doesn't keep.

Blocks keep their true addresses. A segment that the pool grew by starts at the allocation that needed it,
as in torch's allocator. The rest of the pool lies around the other blocks, or at addresses that nothing used.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

_ALIGNMENT = 2 << 20


class Extent(NamedTuple):
    address: int
    size: int

    @property
    def end(self) -> int:
        return self.address + self.size


class Segment(NamedTuple):
    extent: Extent
    blocks: list[Extent]
    """Those in use at the end, in order."""


class SpareAddresses:
    """Room above every block, for memory whose address is not known."""

    def __init__(self, used: Iterable[Extent], largest_segment: int) -> None:
        self._next = max((extent.end for extent in used), default=0) + largest_segment

    def take(self, size: int) -> Extent:
        address = (self._next // _ALIGNMENT + 1) * _ALIGNMENT
        self._next = address + size
        return Extent(address, size)


def place_changes(
    changes: Sequence[tuple[int, int | None]], survivors: list[Extent], spare: SpareAddresses
) -> tuple[list[Extent], list[Extent]]:
    """A segment for each (size, address of the next allocation), and those that are left at the end."""
    starts = [block.address for block in survivors]
    placed: list[Extent] = []
    in_use: dict[int, Extent] = {}
    emptied: dict[int, list[Extent]] = {}
    for size, address in changes:
        if size > 0:
            segment = spare.take(size) if address is None or address in in_use else Extent(address, size)
            in_use[segment.address] = segment
            is_empty = bisect_left(starts, segment.address) == bisect_left(starts, segment.end)
            # A shrink takes one that ends empty if it can.
            candidates = emptied.setdefault(size, [])
            candidates.insert(len(candidates) if is_empty else 0, segment)
        elif emptied.get(-size):
            segment = in_use.pop(emptied[-size].pop().address)
        else:
            segment = spare.take(-size)
        placed.append(segment)
    return placed, list(in_use.values())


def covering(blocks: Iterable[Extent], elsewhere: Iterable[Extent]) -> list[Extent]:
    """The fewest extents that hold each of the blocks that doesn't start `elsewhere`."""
    taken = _merged(elsewhere)
    starts = [extent.address for extent in taken]

    def is_taken(address: int) -> bool:
        index = bisect_right(starts, address) - 1
        return index >= 0 and address < taken[index].end

    return _merged(block for block in blocks if not is_taken(block.address))


def _merged(extents: Iterable[Extent]) -> list[Extent]:
    merged: list[Extent] = []
    for extent in sorted(extents):
        if merged and extent.address <= merged[-1].end:
            merged[-1] = Extent(merged[-1].address, max(merged[-1].end, extent.end) - merged[-1].address)
        else:
            merged.append(extent)
    return merged


def filled(extents: Iterable[Extent], survivors: list[Extent]) -> Iterator[Segment]:
    """The extents with the sorted survivors in them. A block that fits in none is a segment by itself."""
    homeless, starts = set(survivors), [block.address for block in survivors]
    for extent in extents:
        blocks, reached = [], extent.address
        for block in survivors[bisect_left(starts, extent.address) : bisect_left(starts, extent.end)]:
            if block in homeless and reached <= block.address and block.end <= extent.end:
                homeless.remove(block)
                blocks.append(block)
                reached = block.end
        yield Segment(extent, blocks)
    yield from (Segment(block, [block]) for block in sorted(homeless))
