"""Tensors in reference cycles: freeing them after a part, and what their timing does to its figures."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from pytest_gpumem import stdlib
from pytest_gpumem.analysis.profile import Profile, lifetimes_of, postponed
from pytest_gpumem.capture.sharing import Blocks

_MOST_COLLECTIONS = 4


def release_step_by_step(
    has_survivors: Callable[[], bool], catch_up: Callable[[], None], drop_pytest_refs: Callable[[], None]
) -> None:
    """Work harder for frees only while something survives."""
    for step in (lambda: None, drop_pytest_refs, lambda: stdlib.collect(1)):
        if has_survivors():
            step()
            catch_up()
    # A full collection is slow. One that counts nothing may still have run a finalizer that lets go.
    fruitless = 0
    for _ in range(_MOST_COLLECTIONS):
        if has_survivors() and fruitless < 2:
            fruitless = 0 if stdlib.collect() else fruitless + 1
            catch_up()


class Collections(NamedTuple):
    """The garbage collections in a part, on one device."""

    automatic: set[int]
    """The frees in those that come sooner or later in another run."""
    asked_at: list[int]
    """Where the test's own begin."""
    freed: int
    """By both kinds."""
    may_lack_frees: bool
    """Whether another thread ran during an automatic one, whose frees then can't be told from its own."""

    def lifetimes(self, profile: Profile) -> dict[int, int]:
        """As if no automatic collection had come, which makes them the same in each run."""
        return lifetimes_of(profile, self.automatic, self.asked_at)

    def frees_of(self, blocks: Blocks, profile: Profile) -> dict[int, tuple[int, int]]:
        """By address: the event by which one of these older blocks has surely been freed, and its size."""
        addresses, found = profile.log.addresses or (), {}
        for index in profile.pairing.earlier if blocks and profile.pairing else ():
            event = postponed(index, self.asked_at, profile.end) if index in self.automatic else index
            if addresses[index] in blocks and event < profile.end:
                found[addresses[index]] = event, blocks[addresses[index]][0]
        return found


def collections_in(sizes: Sequence[int], automatic: Iterable[range], asked: Sequence[range]) -> Collections:
    frees, overlaps = set[int](), False
    for events in automatic:
        if any(sizes[index] > 0 for index in events):
            overlaps = True
        else:
            frees.update(events)
    freed = sum(max(0, -sizes[index]) for events in (frees, *asked) for index in events)
    return Collections(frees, [events.start for events in asked], freed, overlaps and bool(frees))
