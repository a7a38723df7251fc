"""Compare a test's figures with its budgets and its baseline."""

from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Literal, NamedTuple

from pytest_gpumem.gate.budgets import parse_tolerance
from pytest_gpumem.gate.results import DeviceEntry, DeviceFigures, Entry, Result, Status, Violation

Figure = Literal["peak", "unreleased"]
FIGURES: tuple[Figure, ...] = ("peak", "unreleased")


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


def used_devices(result: Result) -> dict[str, DeviceFigures]:
    """In order of index, which is how a baseline holds them."""
    used = [(name, figures) for name, figures in result.devices.items() if figures.allocations != 0]
    return dict(sorted(used, key=lambda device: (len(device[0]), device[0])))


def compare(result: Result, baseline: Entry) -> Iterator[Comparison]:
    """The figures that both know, unless none has changed. A device that one didn't use has 0 there."""
    unchanged = (result.peak, result.unreleased) == (baseline.peak, baseline.unreleased)
    if result.peak is None or (
        unchanged and len(result.devices) < 2 and not (baseline.devices or result.regions)
    ):
        return
    allowance, devices = parse_tolerance(result.tolerance).allowance, used_devices(result)
    now = [(name, DeviceEntry(each.peak or 0, each.unreleased)) for name, each in devices.items()]
    if len(now) < 2:
        now = [(next(iter(devices), ""), DeviceEntry(result.peak, result.unreleased))]
    for used, before in zip_longest(now, baseline.each_device()):
        name, device = used or ("", DeviceEntry(0, 0))
        for figure in FIGURES:
            actual, was = getattr(device, figure), getattr(before or DeviceEntry(0, 0), figure)
            if actual is not None and was is not None:
                yield Comparison(figure, actual, was, allowance(was), name or None)
    for name, region in result.regions.items():
        was = baseline.regions[name].peak if name in baseline.regions else None
        if region.peak is not None and was is not None:
            yield Comparison("peak", region.peak, was, allowance(was), region=name)


def find_violations(result: Result, region_devices: Mapping[str, str]) -> list[Violation]:
    """Those of budgets first. `region_devices` names the device of each region's peak."""
    budgets, found = result.budgets, []
    has_budget = budgets.max_peak is not None or budgets.max_leak is not None
    for name, device in result.devices.items() if has_budget else ():
        for figure, limit in zip(FIGURES, (budgets.max_peak, budgets.max_leak), strict=True):
            actual = getattr(device, figure)
            if limit is not None and actual is not None and actual > limit:
                found.append(Violation(figure, limit, actual, name))
    for name, limit in budgets.regions.items():
        actual = result.regions[name].peak
        if actual is not None and actual > limit:
            found.append(Violation("peak", limit, actual, region_devices.get(name), name))
    for each in compare(result, result.baseline) if result.baseline is not None else ():
        if each.regressed:
            where = each.device or region_devices.get(each.region or "")
            limit = each.baseline + each.allowance
            found.append(Violation(each.figure, limit, each.actual, where, each.region, each.baseline))
    return found


def is_blind(result: Result) -> bool:
    """Whether a figure that the gate should know is unknown."""
    regions = (region.peak for region in result.regions.values())
    return result.peak is None or result.unreleased is None or None in regions


def find_status(result: Result, *, uses_baselines: bool) -> Status:
    if any(violation.baseline is None for violation in result.violations):
        return "over-budget"
    if not result.judged:
        return "unmeasured"
    if result.violations:
        return "regressed"
    if is_blind(result):
        return "unmeasured"
    if result.baseline is None:
        return "new" if uses_baselines and result.allocations else "ok"
    return "improved" if any(each.improved for each in compare(result, result.baseline)) else "ok"
