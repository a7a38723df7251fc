"""What would lower a peak, and by how much.

Each piece of advice changes some lifetimes. The peak is then found again, since it may be in another phase.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, pairwise
from typing import NamedTuple

from msgspec import Struct

from pytest_gpumem.analysis.figures import Size
from pytest_gpumem.analysis.kinds import Kinds
from pytest_gpumem.analysis.profile import Profile, levels_of
from pytest_gpumem.analysis.reserving import replay

OF_RESERVED = "expandable-segments"
"""The one piece of advice that saves reserved memory, and leaves the peak as it is."""
_LEAST_SHARE = 0.05
"""Of the peak. The error of a smaller saving may be larger than the saving."""
_LEAST_BLOCKS = 3


class Advice(Struct, frozen=True):
    name: str
    text: str
    saving: Size


class _Change(NamedTuple):
    name: str
    text: str
    lifetimes: dict[int, int]
    """Those that would be different."""
    more: list[tuple[range, int]] = []
    """Allocations that would be new: when each would be alive, and its size."""


def advice_for(kinds: Kinds) -> list[Advice]:
    """The largest savings first."""
    profile, peak = kinds.profile, kinds.profile.figures.peak or 0
    best: dict[str, Advice] = {}
    for find in (_no_grad, _earlier_zero_grad, _fused_step, _checkpoints):
        for name, text, lifetimes, more in find(kinds):
            steps = [
                (at, change)
                for events, size in more
                for at, change in ((events.start, -size), (events.stop, size))
            ]
            saving = peak - max(levels_of(profile, kinds.lifetimes | lifetimes, steps))
            if name not in best or saving > 0.9 * best[name].saving:  # a later module is a more inner one
                best[name] = Advice(name, text, saving)
    found = [*best.values(), *_expandable_segments(profile)]
    return sorted(
        (each for each in found if each.saving > _LEAST_SHARE * peak), key=lambda each: -each.saving
    )


def _no_grad(kinds: Kinds) -> Iterator[_Change]:
    """With no graph, a tensor goes soon after the next has been made from it. The last is the result."""
    allocations, lifetimes = list(kinds.lifetimes), {}
    for index in kinds.unused_graph:
        later = bisect_right(allocations, index) + 1
        if later < len(allocations):
            lifetimes[index] = min(kinds.lifetimes[index], allocations[later])
    if lifetimes:
        text = "A graph is kept, and no backward pass follows. Run that forward pass under torch.no_grad()."
        yield _Change("no-grad", text, lifetimes)


def _earlier_zero_grad(kinds: Kinds) -> Iterator[_Change]:
    """Gradients that are still alive in the next backward pass are being accumulated, and must stay."""
    forward = [
        each.events
        for each, following in pairwise(kinds.passes)
        if (each.phase, following.phase) == ("forward", "backward")
    ]
    starts, lifetimes = [events.start for events in forward], {}
    for index in (index for index, kind in kinds.kinds.items() if kind == "gradients"):
        freed_at = kinds.lifetimes[index]
        before = bisect_right(starts, freed_at)
        if before and index < starts[before - 1] and freed_at in forward[before - 1]:
            lifetimes[index] = starts[before - 1]
    if lifetimes:
        text = "The last step's gradients live through the forward pass. Call zero_grad() before it."
        yield _Change("zero-grad", text, lifetimes)


def _fused_step(kinds: Kinds) -> Iterator[_Change]:
    made = [
        index
        for index, origin in kinds.origins.items()
        if origin.in_torch.endswith(("::_multi_tensor_adam", "::_multi_tensor_adamw"))
        and kinds.kinds[index] == "temporaries"
    ]
    if made:
        text = "The optimizer makes temporaries for all parameters at once. Give it fused=True."
        yield _Change("fused", text, {index: index for index in made})


def _checkpoints(kinds: Kinds) -> Iterator[_Change]:
    """For each class of module that is called again and again, and not inside itself."""
    forward = [kinds.made_in(each.events) for each in kinds.passes if each.phase == "forward"]
    paths = {kinds.origins[index].modules for made in forward for index in made}
    for path in sorted({whole[:depth] for whole in paths for depth in range(1, len(whole) + 1)}):
        text = f"Recompute the activations of each {path[-1]} in backward, with torch.utils.checkpoint."
        change = _Change("checkpoint", text, {}, [])
        for made in forward:
            calls = _calls(
                kinds, [index for index in made if kinds.origins[index].modules[: len(path)] == path]
            )
            for call in calls if len(calls) >= _LEAST_BLOCKS else ():
                _checkpoint(kinds, call, change)
        if change.lifetimes:
            yield change


def _calls(kinds: Kinds, made: list[int]) -> list[list[int]]:
    """The calls of one class have the same stacks, so each begins where the first stack comes again."""
    stacks = kinds.profile.log.stacks or ()
    calls: list[list[int]] = []
    for stack, run in groupby(made, stacks.__getitem__):
        if stack == stacks[made[0]]:
            calls.append([])
        calls[-1] += run
    # The first may differ, since its input needs no gradient. If more do, these are not calls.
    return calls if len(set(map(len, calls))) <= 2 else []


def _checkpoint(kinds: Kinds, call: list[int], change: _Change) -> None:
    """Its activations go when it returns, and come back for its backward pass. Its result stays."""
    sizes, stacks, lifetimes = kinds.profile.log.sizes, kinds.profile.log.stacks or (), kinds.lifetimes
    last_operator = [index for index in call if stacks[index] == stacks[call[-1]]]
    result = max(reversed(last_operator), key=lambda index: (lifetimes[index] > call[-1] + 1, sizes[index]))
    saved = [index for index in call if index != result and kinds.backward_around(lifetimes[index])]
    if saved:
        recomputed_at = min(lifetimes[index] for index in saved)
        change.lifetimes.update(dict.fromkeys(saved, call[-1] + 1))
        change.lifetimes[result] = max(lifetimes[result], recomputed_at)
        change.more.extend((range(recomputed_at - 1, lifetimes[index]), sizes[index]) for index in saved)


def _expandable_segments(profile: Profile) -> Iterator[Advice]:
    log = profile.log
    now = None if log.settings.expandable else replay(profile)
    expanded = replace(profile, log=replace(log, settings=log.settings._replace(expandable=True)))
    if now and (then := replay(expanded)) and now.peak > then.peak:
        text = "Reserved memory is fragmented. Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
        yield Advice(OF_RESERVED, text, now.peak - then.peak)
