"""Measure what each of several calls of a step leaves behind."""

from collections.abc import Callable

from pytest_gpumem import stdlib
from pytest_gpumem.measuring.measured import Growth, Measured
from pytest_gpumem.measuring.scope import Scope


def measure_growth(step: Callable[[], object], rounds: int, body: Scope) -> Growth:
    __tracebackhide__ = True
    stdlib.collect()  # or the rounds would get credit for older garbage
    sizes: list[int] = []
    last_to_grow = None
    for _ in range(rounds):
        scope = Scope(body.recorder, body.finder, body.ignore)
        step()
        scope.stop()
        if _added(scope.measured()):
            stdlib.collect()
            scope.stop()
        added = _added(scope.measured())
        if added is None:
            return Growth(sizes, unknown_because=scope.measured().notes)
        sizes.append(added)
        last_to_grow = scope if added else last_to_grow
    by_device = last_to_grow.measured(with_sites=True).sites if last_to_grow else {}
    left = (site for sites in by_device.values() for site in sites["unreleased"])
    return Growth(sizes, sorted(left, key=lambda site: -site.size))


def _added(measured: Measured) -> int | None:
    """Net of what the round replaced, on the devices where that is positive."""
    if measured.devices is None or measured.total.unreleased is None:
        return None
    return sum(
        max(0, (each.unreleased or 0) - (each.earlier_freed or 0)) for each in measured.devices.values()
    )
