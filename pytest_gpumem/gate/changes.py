"""The entry that an update or a ratchet writes for a test. `accept` and pytest both go through here."""

from collections.abc import Iterable

from msgspec.structs import replace

from pytest_gpumem.gate.budgets import parse_tolerance
from pytest_gpumem.gate.comparison import (
    NOTABLE_PINNED,
    Comparison,
    compare,
    entry_of,
    has_more_pinned,
    index_of,
    is_blind,
    lacks_figures,
    match_devices,
    used_devices,
)
from pytest_gpumem.gate.results import DeviceEntry, Entry, FixtureEntry, Peak, ProcessFigures, Result
from pytest_gpumem.gate.site_changes import stored_lines
from pytest_gpumem.measuring.measured import Measured


def recordable(results: Iterable[Result]) -> list[Result]:
    """One result for each test that may get an entry. Of several runs of a test, the highest."""
    highest: dict[tuple[str, str, str], Result] = {}
    for result in sorted(results, key=lambda result: (result.peak or 0, result.unreleased or 0)):
        if result.judged and result.peak is not None and result.path is not None:
            highest[result.platform, result.path, result.name] = result
    return list(highest.values())


def updated(result: Result, stored: Entry | None) -> Entry | None:
    """The new entry, or None to leave things as they are."""
    if stored is None:
        return _entry(result) if result.allocations != 0 or result.fixtures else None
    if is_blind(result.measured(), stored):
        return None
    entry = _entry(result)
    for name, fixture in entry.fixtures.items():
        if fixture.unreleased is None and name in stored.fixtures:
            fixture.unreleased = stored.fixtures[name].unreleased
    entry.fixtures = stored.fixtures | entry.fixtures if result.status == "unmeasured" else entry.fixtures
    moved = any(each.regressed or each.improved for each in _compare(result, stored))
    learnt = (stored.unreleased is None and entry.unreleased is not None) or (
        entry.device_indices and not stored.device_indices
    )
    learnt = learnt or entry.read_unknown != stored.read_unknown or lacks_figures(result.measured(), stored)
    learnt = learnt or entry.garbage > stored.garbage or has_more_pinned(result.measured(), stored)
    return entry if moved or learnt or entry.regions.keys() != stored.regions.keys() else None


def ratcheted(result: Result, stored: Entry | None) -> Entry | None:
    """As `updated`, but no figure ever rises, even within tolerance, and no region goes."""
    entry = updated(result, stored)
    if entry is None or stored is None:
        return entry
    is_less_sure = entry.read_unknown and not stored.read_unknown
    if is_less_sure or any(each.regressed for each in _compare(result, stored)):
        return None
    lowered = {
        name: Peak(_lower(region.peak, stored.regions.get(name, region).peak))
        for name, region in entry.regions.items()
    }
    measured = result.measured()
    return replace(
        _lowered_entry(entry, stored, measured),
        regions=stored.regions | lowered,
        fixtures=stored.fixtures
        | {name: _lowered(now, stored.fixtures.get(name, now)) for name, now in entry.fixtures.items()},
        processes={
            name: _lowered_entry(now, entry_of(name, measured, stored) or now, measured.processes[name])
            for name, now in entry.processes.items()
        },
    )


def _lowered_entry(entry: Entry, stored: Entry, measured: Measured) -> Entry:
    before = [was for _, was in match_devices(list(used_devices(measured)), stored)]
    has_new_children = bool(entry.processes) and not stored.knows_processes
    return replace(
        entry,
        peak=entry.peak if has_new_children else min(entry.peak, stored.peak),
        unreleased=entry.unreleased if has_new_children else _lower(entry.unreleased, stored.unreleased),
        reserved_peak=_lower(entry.reserved_peak, stored.reserved_peak),
        pinned=_lower(entry.pinned, stored.pinned),
        devices=[
            DeviceEntry(min(now.peak, (was or now).peak), _lower(now.unreleased, (was or now).unreleased))
            for now, was in zip(entry.devices, before, strict=False)
        ],
    )


def _lowered(now: FixtureEntry, was: FixtureEntry) -> FixtureEntry:
    unreleased = _lower(now.unreleased, was.unreleased)
    return FixtureEntry(min(now.peak, was.peak), min(now.held, was.held), unreleased, now.garbage)


def _compare(result: Result, stored: Entry) -> Iterable[Comparison]:
    return compare(result.measured(), stored, parse_tolerance(result.tolerance))


def _lower(now: int | None, was: int | None) -> int | None:
    return min((size for size in (now, was) if size is not None), default=None)


def _entry(result: Result) -> Entry:
    return replace(
        _process_entry(result),
        regions={name: region for name, region in result.regions.items() if region.peak is not None},
        read_unknown=result.read_unknown,
        packages=result.packages,
        fixtures={
            name: FixtureEntry(each.peak or 0, each.held or 0, each.unreleased, each.garbage)
            for name, each in result.fixtures.items()
        },
        processes={name: _process_entry(each) for name, each in result.processes.items()},
    )


def _process_entry(figures: ProcessFigures) -> Entry:
    measured = figures.measured()
    used = used_devices(measured)
    devices = [DeviceEntry(each.peak or 0, each.unreleased) for each in used.values()]
    indices = list(map(index_of, used))
    return Entry(
        peak=figures.peak or 0,
        unreleased=figures.unreleased,
        unreleased_count=figures.unreleased_count,
        peak_sites=figures.peak_sites,
        unreleased_sites=figures.unreleased_sites,
        peak_lines=stored_lines(figures.peak_blame),
        unreleased_lines=stored_lines(figures.unreleased_blame),
        devices=(devices or [DeviceEntry(0, 0)]) if len(devices) > 1 or measured.processes else [],
        device_indices=[] if indices == list(range(len(indices))) else indices,
        reserved_peak=measured.own.reserved_peak or None,
        pinned=figures.pinned if (figures.pinned or 0) >= NOTABLE_PINNED else None,
        garbage=figures.garbage,
    )
