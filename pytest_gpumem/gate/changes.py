"""The entry that an update or a ratchet writes for a test. `accept` and pytest both go through here."""

from collections.abc import Iterable

from msgspec.structs import replace

from pytest_gpumem.gate.budgets import parse_tolerance
from pytest_gpumem.gate.comparison import Comparison, compare, index_of, is_blind, match_devices, used_devices
from pytest_gpumem.gate.results import DeviceEntry, Entry, Peak, Result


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
        return _entry(result) if result.allocations != 0 else None
    if is_blind(result.measured(), stored):
        return None
    entry = _entry(result)
    moved = any(each.regressed or each.improved for each in _compare(result, stored))
    learnt = (stored.unreleased is None and entry.unreleased is not None) or (
        entry.device_indices and not stored.device_indices
    )
    learnt = learnt or entry.read_unknown != stored.read_unknown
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
        devices=[
            DeviceEntry(min(now.peak, (was or now).peak), _lower(now.unreleased, (was or now).unreleased))
            for now, was in zip(entry.devices, before, strict=False)
        ],
    )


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
    )
