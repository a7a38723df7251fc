"""Set what was measured beside a baseline, figure by figure."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from pytest_gpumem.analysis.figures import Figures
from pytest_gpumem.analysis.gated_devices import in_order
from pytest_gpumem.analysis.reserving import SEGMENT_NOISE
from pytest_gpumem.gate.budgets import Tolerance
from pytest_gpumem.gate.results import DeviceEntry, Entry, FixtureEntry
from pytest_gpumem.measuring.measured import FIGURES, Figure, FixtureFigures, Measured

NOTABLE_PINNED = 1 << 20
"""Any read of a value pins a few bytes."""

_UNUSED = DeviceEntry(0, 0)
_FIXTURE_FIGURES: tuple[Figure, ...] = ("held", "peak", "unreleased")
_RESERVED_SHARE = 10  # a size that differs within tolerance can fit other holes


class Comparison(NamedTuple):
    figure: Figure
    actual: int
    baseline: int
    allowance: int
    device: str | None = None
    region: str | None = None
    fixture: str | None = None
    process: str | None = None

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


def match_processes(measured: Measured, baseline: Entry) -> list[tuple[str | None, str | None]]:
    """Each child's name now and in the baseline. The rest, such as temporary scripts, match by order."""
    same = [name for name in measured.processes if name in baseline.processes]
    new = [name for name in measured.processes if name not in same]
    gone = sorted((name for name in baseline.processes if name not in same), key=lambda n: (len(n), n))
    return [*zip(same, same, strict=True), *zip_longest(new, gone)]


def entry_of(process: str | None, measured: Measured, baseline: Entry) -> Entry | None:
    """What a process is compared with."""
    if process is None:
        return baseline
    stored = dict(match_processes(measured, baseline)).get(process)
    return baseline.processes.get(stored or "", Entry(0) if baseline.knows_processes else None)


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
                doubt = baseline.garbage if figure == "peak" else 0
                yield Comparison(figure, actual, was, tolerance.allowance(was) + doubt, name or None)
    for name, region in measured.regions.items():
        actual = (region.total if baseline.knows_processes else region.own).peak
        was = baseline.regions[name].peak if name in baseline.regions else None
        if actual is not None and was is not None:
            allowance = tolerance.allowance(was) + baseline.garbage
            process, part = region.highest_process
            yield Comparison("peak", actual, was, allowance, part.highest_device, name, process=process)
    for name, child in measured.processes.items():
        if stored := entry_of(name, measured, baseline):
            yield from (each._replace(process=name) for each in compare(child, stored, tolerance))
    actual, was = measured.own.reserved_peak, baseline.reserved_peak
    if actual is not None and was is not None:
        highest = max(devices, key=lambda name: devices[name].reserved_peak or 0, default=None)
        allowance = tolerance.allowance(was) + baseline.garbage + was // _RESERVED_SHARE + SEGMENT_NOISE
        yield Comparison("reserved_peak", actual, was, allowance, highest or None)
    for name, fixture in measured.fixtures.items():
        if name in baseline.fixtures:
            yield from compare_fixture(name, fixture, baseline.fixtures[name], tolerance)


def compare_fixture(
    name: str, fixture: FixtureFigures, baseline: FixtureEntry, tolerance: Tolerance
) -> Iterator[Comparison]:
    for figure in _FIXTURE_FIGURES:
        actual, was = getattr(fixture, figure), getattr(baseline, figure)
        if actual is not None and was is not None:
            doubt = 0 if figure == "unreleased" else baseline.garbage
            yield Comparison(figure, actual, was, tolerance.allowance(was) + doubt, fixture=name)


def has_more_pinned(measured: Measured, baseline: Entry) -> bool:
    """A baseline with no `reserved_peak` is from before pinned memory was measured."""
    was = baseline.pinned or 0
    return baseline.reserved_peak is not None and (measured.pinned or 0) >= was + was // 10 + NOTABLE_PINNED


def lacks_figures(measured: Measured, baseline: Entry) -> bool:
    """Whether the baseline leaves something ungated that was measured."""
    stored = baseline.fixtures
    if measured.processes and not baseline.knows_processes:
        return True
    return bool(measured.own.reserved_peak and baseline.reserved_peak is None) or any(
        name not in stored or (stored[name].unreleased is None and fixture.unreleased is not None)
        for name, fixture in measured.fixtures.items()
    )


def found_nothing(measured: Measured, baseline: Entry) -> list[str]:
    """What has memory in the baseline and none now. Its work has more likely moved than become free."""
    if measured.total.allocations == 0 and baseline.peak:
        return ["this test"]
    stored = baseline.regions
    empty = (name for name, region in measured.regions.items() if region.total.peak == 0)
    regions = [f"region {name!r}" for name in empty if name in stored and stored[name].peak]
    idle = (name for name, fixture in measured.fixtures.items() if fixture.peak == 0)
    fixtures = baseline.fixtures
    matches = match_processes(measured, baseline) if measured.total.peak is not None else []
    return [
        *regions,
        *(f"fixture {name!r}" for name in idle if name in fixtures and fixtures[name].peak),
        *(f"process {was!r}" for now, was in matches if now is None),
    ]


def is_blind(measured: Measured, baseline: Entry) -> bool:
    """Whether the run saw less than the baseline knows."""
    unknown = {name for name, region in measured.regions.items() if region.total.peak is None}
    return bool(
        found_nothing(measured, baseline)
        or unknown & baseline.regions.keys()
        or (measured.total.unreleased is None and baseline.unreleased is not None)
    )
