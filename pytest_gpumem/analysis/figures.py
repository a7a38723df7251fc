"""The figures, in whole bytes and counts. None is unknown, which is never 0."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Annotated

from msgspec import Meta

from pytest_gpumem.sizes import LARGEST_SIZE

Size = Annotated[int, Meta(ge=0, le=LARGEST_SIZE - 1)]


@dataclass(frozen=True)
class Totals:
    """Those that a whole test has, and not only each of its devices."""

    peak: Size | None = None
    unreleased: Size | None = None
    unreleased_count: Size | None = None
    allocations: Size | None = None
    earlier_freed: Size | None = None
    earlier_freed_count: Size | None = None
    workspace: Size | None = None
    reserved_peak: Size | None = None


@dataclass(frozen=True)
class Figures(Totals):
    """One device's figures, in whole bytes and counts. One that is not known is None."""

    start: Size | None = None
    device_peak: Size | None = None
    reserved: Size | None = None


TOTALS = tuple(figure.name for figure in fields(Totals))


def combine(devices: Collection[Totals] | None) -> Totals:
    """The highest peaks, and the sum of each other figure. With no devices all are 0; with None, unknown."""
    if devices is None:
        return Totals()
    if len(devices) == 1:
        return next(iter(devices))
    combined = {}
    for name in TOTALS:
        values = [getattr(figures, name) for figures in devices]
        if None not in values:
            combined[name] = max(values, default=0) if name.endswith("peak") else sum(values)
    return Totals(**combined)
