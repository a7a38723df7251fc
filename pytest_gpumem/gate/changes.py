"""The entry that an update or a ratchet writes for a test. `accept` and pytest both go through here."""

from collections.abc import Iterable

from msgspec.structs import replace

from pytest_gpumem.gate.budgets import parse_tolerance
from pytest_gpumem.gate.comparison import (
    NOTABLE_PINNED,
    Comparison,
    compare,
    has_more_pinned,
    index_of,
    is_blind,
    lacks_figures,
    match_devices,
    used_devices,
)
from pytest_gpumem.gate.results import DeviceEntry, Entry, FixtureEntry, Peak, Result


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
    before = [was for _, was in match_devices(list(used_devices(result.measured())), stored)]
    lowered = {
        name: Peak(_lower(region.peak, stored.regions.get(name, region).peak))
        for name, region in entry.regions.items()
    }
    return replace(
        entry,
        peak=min(entry.peak, stored.peak),
        unreleased=_lower(entry.unreleased, stored.unreleased),
        regions=stored.regions | lowered,
        reserved_peak=_lower(entry.reserved_peak, stored.reserved_peak),
        pinned=_lower(entry.pinned, stored.pinned),
        fixtures=stored.fixtures
        | {name: _lowered(now, stored.fixtures.get(name, now)) for name, now in entry.fixtures.items()},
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
    used = used_devices(result.measured())
    devices = [DeviceEntry(each.peak or 0, each.unreleased) for each in used.values()]
    indices = list(map(index_of, used))
    return Entry(
        peak=result.peak or 0,
        unreleased=result.unreleased,
        unreleased_count=result.unreleased_count,
        peak_sites=result.peak_sites,
        unreleased_sites=result.unreleased_sites,
        regions={name: region for name, region in result.regions.items() if region.peak is not None},
        devices=devices if len(devices) > 1 else [],
        device_indices=[] if indices == list(range(len(indices))) else indices,
        read_unknown=result.read_unknown,
        reserved_peak=result.reserved_peak or None,
        pinned=result.pinned if (result.pinned or 0) >= NOTABLE_PINNED else None,
        garbage=result.garbage,
        fixtures={
            name: FixtureEntry(each.peak or 0, each.held or 0, each.unreleased, each.garbage)
            for name, each in result.fixtures.items()
        },
    )
