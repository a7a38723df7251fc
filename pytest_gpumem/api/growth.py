"""Tell a leak in every step from a cache that fills once."""

import gc
from collections.abc import Callable

from pytest_gpumem.api.scope import Scope
from pytest_gpumem.errors import GpumemError
from pytest_gpumem.gate.blame import blame
from pytest_gpumem.sizes import format_size


class GrowthError(AssertionError):
    pass


def check_counts(step: object, warmup: object, rounds: object) -> None:
    if not callable(step):
        raise GpumemError("assert_no_growth needs a function to call. Pass `step`, not `step()`.")
    for name, count, least in (("warmup", warmup, 0), ("rounds", rounds, 1)):
        if type(count) is not int or count < least:
            raise GpumemError(f"assert_no_growth: {name} is {count!r}. Use a whole number from {least}.")


def find_growth(step: Callable[[], object], warmup: int, rounds: int, body: Scope) -> str | None:
    """What is wrong, or None if memory doesn't keep growing."""
    for _ in range(warmup):
        step()
    gc.collect()  # or the rounds would get credit for older garbage
    scopes, growths = [], []
    for _ in range(rounds):
        scope = Scope(body.recorder, body.finder, body.ignore)
        step()
        scope.stop()
        growth = _growth(scope)
        if growth:
            gc.collect()
            scope.stop()
            growth = _growth(scope)
        if growth is None:
            return f"growth could not be judged ({'; '.join(scope.notes())})"
        scopes.append(scope)
        growths.append(growth)
    if sum(map(bool, growths)) < min(2, rounds):
        return None
    sizes = ", ".join(format_size(growth, signed=True) for growth in growths)
    lines = [f"memory grew with each step: {sizes} in {rounds} rounds. The last to grow left:"]
    last = [scope for scope, growth in zip(scopes, growths, strict=True) if growth][-1]
    for profile in last.profiles().values():
        for site in blame(profile.log, profile.unreleased, body.finder)[:3]:
            lines += [f"{format_size(at.size):>10}  {site.path}:{at.line}  {at.source}" for at in site.lines]
    return "\n".join(lines)


def _growth(scope: Scope) -> int | None:
    """What a round added, net of what it replaced, on the devices where that is positive."""
    devices = scope.figures()
    if devices is None or scope.total().unreleased is None:
        return None
    return sum(max(0, (each.unreleased or 0) - (each.earlier_freed or 0)) for each in devices.values())
