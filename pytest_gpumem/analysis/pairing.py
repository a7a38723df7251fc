"""Pair one device's allocations with their frees, by address."""

from array import array
from dataclasses import dataclass

from pytest_gpumem.trace import MemoryLog

NEVER = -1


@dataclass
class Pairing:
    """The events from `begin` on, paired. Events are named by their index in the log."""

    begin: int
    _partners: "array[int]"
    unreleased: list[int]
    """Allocations with no free, in order."""
    earlier: list[int]
    """Frees whose allocation came before `begin`, in order."""
    overwritten: list[int]
    """Allocations whose free went unseen: each ends at the next allocation of its address."""

    def freed_at(self, allocation: int) -> int:
        """The event that ended an allocation, or NEVER."""
        return self._partners[allocation - self.begin]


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
