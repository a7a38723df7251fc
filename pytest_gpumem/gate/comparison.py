"""Set what was measured beside a baseline, figure by figure."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from pytest_gpumem.analysis.figures import Figures
from pytest_gpumem.analysis.gated_devices import in_order
from pytest_gpumem.gate.budgets import Tolerance
from pytest_gpumem.gate.results import DeviceEntry, Entry
from pytest_gpumem.measuring.measured import FIGURES, Figure, Measured

_UNUSED = DeviceEntry(0, 0)


class Comparison(NamedTuple):
    figure: Figure
    actual: int
    baseline: int
    allowance: int
    device: str | None = None
    region: str | None = None

    @property
    def regressed(self) -> bool:
        return self.actual > self.baseline + self.allowance

    @property
    def improved(self) -> bool:
        return self.actual < self.baseline - self.allowance


def used_devices(measured: Measured) -> dict[str, Figures]:
    """In order of index, which is how a baseline holds them."""
    devices = measured.devices or {}
    return {name: devices[name] for name in in_order(devices) if devices[name].allocations != 0}


def index_of(device: str) -> int:
    index = device.partition(":")[2]
    return int(index) if index.isascii() and index.isdecimal() and len(index) < 6 else 0


def match_devices(used: list[str], baseline: Entry) -> list[tuple[str | None, DeviceEntry | None]]:
    """By index if the baseline's devices are among those used. Otherwise the work has moved: by order."""
    stored = dict(zip(baseline.device_indices, baseline.each_device(), strict=False))
    if stored and stored.keys() <= set(map(index_of, used)):
        return [(name, stored.get(index_of(name))) for name in used]
    return list(zip_longest(used, baseline.each_device()))


def compare(measured: Measured, baseline: Entry, tolerance: Tolerance) -> Iterator[Comparison]:
    """The figures that both know. A device that one didn't use has 0 there."""
    if measured.total.peak is None:
        return
    devices = used_devices(measured)
    for name, before in match_devices(list(devices), baseline):
        for figure in FIGURES:
            actual = getattr(_UNUSED if name is None else devices[name], figure)
            was = getattr(before or _UNUSED, figure)
            if actual is not None and was is not None:
                yield Comparison(figure, actual, was, tolerance.allowance(was), name or None)
    for name, region in measured.regions.items():
        actual, was = region.total.peak, baseline.regions[name].peak if name in baseline.regions else None
        if actual is not None and was is not None:
            yield Comparison("peak", actual, was, tolerance.allowance(was), region.highest_device, name)


def found_nothing(measured: Measured, baseline: Entry) -> list[str]:
    """What has memory in the baseline and none now. Its work has more likely moved than become free."""
    if measured.total.allocations == 0 and baseline.peak:
        return ["this test"]
    stored = baseline.regions
    empty = (name for name, region in measured.regions.items() if region.total.peak == 0)
    return [f"region {name!r}" for name in empty if name in stored and stored[name].peak]


def is_blind(measured: Measured, baseline: Entry) -> bool:
    """Whether the run saw less than the baseline knows."""
    unknown = {name for name, region in measured.regions.items() if region.total.peak is None}
    return bool(
        found_nothing(measured, baseline)
        or unknown & baseline.regions.keys()
        or (measured.total.unreleased is None and baseline.unreleased is not None)
    )
