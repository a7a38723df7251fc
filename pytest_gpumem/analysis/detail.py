"""Summarise a trace as a `Picture` for the HTML page, of a bounded size however long the test."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from heapq import nlargest
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec

from pytest_gpumem.analysis.breakdown import sizes_by
from pytest_gpumem.analysis.calltree import Calls, durations_by_path, gpu_time_by_device, origin
from pytest_gpumem.analysis.kinds import Kinds
from pytest_gpumem.analysis.operators import (
    NO_OPERATOR,
    OperatorRow,
    OperatorTotals,
    event_rows,
    find_calls,
    has_operators,
    size_bands,
)
from pytest_gpumem.analysis.picture import (
    OTHERS,
    Block,
    Curve,
    DevicePicture,
    EventSlice,
    GpuWork,
    Operators,
    PathShare,
    Picture,
    PictureRegion,
    PictureShare,
    thinned_curve,
)
from pytest_gpumem.analysis.profile import Profile
from pytest_gpumem.analysis.sites import SiteFinder, once_per_stack
from pytest_gpumem.text_files import encodable
from pytest_gpumem.trace import MemoryLog, Stack, Trace

_MAX_NAME = 300
_COLUMNS = [column.name for column in fields(OperatorRow)]

_Place = Callable[[int], tuple[str, int]]
"""An allocation's site and line, or its operator."""
_PathRow = tuple[str, str, int, int]
"""An operator, a path of calls, a size and a count."""


class _PictureSize(NamedTuple):
    buckets: int
    shares: int
    regions: int
    slices: int
    operators: int
    slice_paths: int
    blocks: int


# A page holds a thousand tests, or one trace.
FOR_A_TEST = _PictureSize(
    buckets=100, shares=20, regions=100, slices=16, operators=60, slice_paths=15, blocks=320
)
FOR_A_TRACE = _PictureSize(
    buckets=800, shares=200, regions=500, slices=200, operators=400, slice_paths=30, blocks=20_000
)


def describe(
    trace: Trace,
    profiles: dict[str, Profile],
    finder: SiteFinder,
    regions: Sequence[tuple[str, dict[str, tuple[int, int]]]] = (),
    limits: _PictureSize = FOR_A_TEST,
    kinds_on: Callable[[str], Kinds] | None = None,
) -> dict[str, Any]:
    """A `Picture` as plain data. A region is a name and, by device, a [begin, end) range of events.

    `kinds_on` gives a device's kinds where more is known than the trace has.
    """
    zero, devices = origin(trace), {}
    for device, profile in profiles.items():
        log = profile.log
        if log.unknown_because is not None:
            devices[device] = DevicePicture(unknown_because=_short(log.unknown_because))
            continue
        calls = find_calls(trace, log) if has_operators(trace, device) else None
        kinds = None
        if log.stacks is not None and profile.pairing is not None:
            kinds = kinds_on(device) if kinds_on else Kinds(profile, finder)
        picture = devices[device] = _picture(profile, finder, calls, kinds, limits, zero)
        ranges = [(name, *by_device[device]) for name, by_device in regions if device in by_device]
        picture.region_count = len(ranges)
        picture.regions = _longest(profile, ranges, limits.regions, zero)
    gpu_time = {device: time._asdict() for device, time in gpu_time_by_device(trace).items()}
    work = _gpu_work(trace, limits.shares)
    plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(Picture(devices, gpu_time, work)))
    return plain


def _gpu_work(trace: Trace, limit: int) -> list[GpuWork]:
    longest = nlargest(limit, durations_by_path(trace).items(), key=lambda item: sum(item[1]))
    return [
        GpuWork(device, _short(path[-1]), _short(_joined(path[:-1])), len(times), round(sum(times), 3))
        for (device, path), times in longest
    ]


def _picture(
    profile: Profile,
    finder: SiteFinder,
    calls: Calls | None,
    kinds: Kinds | None,
    limits: _PictureSize,
    zero: float,
) -> DevicePicture:
    log, picture = profile.log, DevicePicture(paired=profile.pairing is not None)
    if log.stacks is not None and (calls is None or any(log.stacks)):
        picture.grouped_by, place = "site", _by_site(log.stacks, finder)
    elif calls is not None:
        picture.grouped_by, place = "operator", lambda index: (_short(calls.label(index) or NO_OPERATOR), 0)
    else:
        picture.grouped_by, place = "nothing", lambda index: ("(all allocations)", 0)
    picture.curve = thinned_curve(profile, lambda index: place(index)[0], kinds, limits.buckets, zero)
    if kinds and picture.curve.kind_layers:
        passes = [(phase, events.start, events.stop) for phase, events in kinds.passes if phase != "building"]
        picture.phases = _longest(profile, passes, limits.regions, zero)
        picture.lines_by_kind = _lines_by_kind(kinds, picture.curve, place, limits.shares)
    picture.at_peak = _shares(log, profile.at_peak(), place, limits.shares)
    picture.unreleased = _shares(log, profile.unreleased, place, limits.shares)
    failed = (request for request in log.out_of_memory if profile.begin <= request.position <= profile.end)
    picture.out_of_memory = [[at - profile.begin, size] for at, size, _ in failed][-limits.shares :]
    if calls is not None and profile.begin < profile.end:
        picture.operators = _operators(profile, calls, limits, zero)
    return picture


def _by_site(stacks: Sequence[Stack], finder: SiteFinder) -> _Place:
    @once_per_stack
    def place(stack: Stack) -> tuple[str, int]:
        site = finder.site(stack)
        return _short(site.name), site.line

    return lambda index: place(stacks[index])


def _shares(log: MemoryLog, allocations: Iterable[int], place: _Place, limit: int) -> list[PictureShare]:
    sizes = sizes_by(place, log, allocations)
    shares = [PictureShare(*key, sum(each), len(each)) for key, each in sizes.items()]
    if rest := shares[limit:]:
        size, count = sum(share.size for share in rest), sum(share.count for share in rest)
        shares[limit:] = [PictureShare(OTHERS, 0, size, count)]
    return shares


def _lines_by_kind(kinds: Kinds, curve: Curve, place: _Place, limit: int) -> dict[str, list[PictureShare]]:
    lines, summit = {}, curve.running_peak.index(curve.running_peak[-1])
    for layer in curve.kind_layers:
        point = summit if layer.sizes[summit] else layer.sizes.index(max(layer.sizes))
        event = kinds.profile.begin + curve.positions[point]
        alive = (index for index, freed_at in kinds.lifetimes.items() if index < event <= freed_at)
        of_kind = [index for index in alive if kinds.kinds[index] == layer.name]
        lines[layer.name] = _shares(kinds.profile.log, of_kind, place, limit)
    return lines


def _longest(
    profile: Profile, ranges: Iterable[tuple[str, int, int]], limit: int, zero: float
) -> list[PictureRegion]:
    longest = nlargest(limit, ranges, key=lambda region: region[2] - region[1])
    regions = (_region(profile, *region, zero) for region in longest)
    return sorted(regions, key=lambda region: (region.begin, -region.end))


def _region(profile: Profile, name: str, begin: int, end: int, zero: float) -> PictureRegion:
    begin, end = (min(max(index, profile.begin), profile.end) for index in (begin, end))
    # A region is known by its events alone. It is drawn up to the next one, so that its last level shows.
    first, last = (_time(profile, min(index, profile.end - 1), zero) for index in (begin, end))
    return PictureRegion(_short(name), begin - profile.begin, end - profile.begin, first, last)


def _time(profile: Profile, index: int, zero: float) -> float | None:
    times = profile.log.times
    return None if times is None or index < profile.begin else round(times[index] - zero, 3)


def _operators(profile: Profile, calls: Calls, limits: _PictureSize, zero: float) -> Operators:
    log, begin, count = profile.log, profile.begin, profile.end - profile.begin
    edges = sorted({begin + count * part // limits.slices for part in range(limits.slices + 1)})
    windows = [range(left, right) for left, right in pairwise(edges)]
    totals = OperatorTotals(profile, calls)
    tables, peaks = [], []
    for window in windows:
        tables.append(totals.table(window))
        peaks.append(_by_path(log, calls, totals.at_peak, limits.slice_paths))
    traffic: Counter[str] = Counter()
    held: Counter[str] = Counter()
    for row in (row for table in tables for row in table):
        traffic[row.operator] += row.allocated + row.freed
        held[row.operator] = max(held[row.operator], row.at_peak or 0)
    # Up to half the rows are for operators that hold the peak, as they may allocate little in all.
    kept = {name for name, size in held.most_common(limits.operators // 2) if size}
    busiest = [name for name, _ in traffic.most_common() if name not in kept]
    kept.update(busiest[: limits.operators - len(kept)])
    names: dict[str, int] = {}

    def number(name: str) -> int:
        return names.setdefault(name, len(names))

    def numbered(shares: list[_PathRow]) -> list[PathShare]:
        return [PathShare(number(name), number(path), size, count) for name, path, size, count in shares]

    def main_paths(allocations: Iterable[int]) -> list[tuple[int, int, int]]:
        found = _main_paths(log, calls, allocations).items()
        return [(number(name), number(path), size) for name, (path, size) in found if name in kept]

    slices = []
    for window, table, peak in zip(windows, tables, peaks, strict=True):
        rows: list[list[int | None]] = [
            [number(row.operator), *(getattr(row, column) for column in _COLUMNS[1:])]
            for row in table
            if row.operator in kept
        ]
        made = [index for index in window if log.sizes[index] > 0 and index not in profile.left_out]
        bands = [list(band) for band in size_bands(log.sizes[index] for index in made)]
        times = _time(profile, window[0], zero), _time(profile, window[-1], zero)
        span = window.start - begin, window.stop - begin
        slices.append(
            EventSlice(*span, *times, rows, bands, totals.peak(window), numbered(peak), main_paths(made))
        )
    blocks, block_count = _blocks(profile, calls, windows, limits.blocks, zero, number)
    at_peak = numbered(_by_path(log, calls, profile.at_peak(), limits.operators))
    paths = [(name, path) for name, path, _ in main_paths(profile.counted())]
    short_names = list(map(_short, names))
    return Operators(short_names, _COLUMNS, len(traffic), slices, blocks, block_count, at_peak, paths)


def _by_path(log: MemoryLog, calls: Calls, allocations: Iterable[int], limit: int) -> list[_PathRow]:
    """Past the limit, an operator's small paths become one."""
    sizes: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for index in allocations:
        sizes[calls.label(index) or NO_OPERATOR, _joined(calls.path(index))].append(log.sizes[index])
    for name, path in sorted(sizes, key=lambda key: -sum(sizes[key]))[limit:]:
        sizes[name, OTHERS] += sizes.pop((name, path))
    rows = sorted(((*key, sum(each), len(each)) for key, each in sizes.items()), key=lambda row: -row[2])
    if rest := rows[2 * limit :]:
        rows[2 * limit :] = [(OTHERS, "", sum(row[2] for row in rest), sum(row[3] for row in rest))]
    return rows


def _main_paths(log: MemoryLog, calls: Calls, allocations: Iterable[int]) -> dict[str, tuple[str, int]]:
    """For each operator, the callers through which it allocated most, and how much."""
    by_call: Counter[tuple[str, ...]] = Counter()
    for path, sizes in sizes_by(calls.path, log, allocations).items():
        size = sum(sizes)
        for name in set(path):
            by_call[path[: path.index(name) + 1]] += size
    smallest_first = sorted(by_call, key=lambda path: (by_call[path], path))
    return {path[-1]: (_joined(path[:-1]), by_call[path]) for path in smallest_first}


def _joined(path: Iterable[str]) -> str:
    return " > ".join(path)


def _blocks(
    profile: Profile,
    calls: Calls,
    windows: list[range],
    limit: int,
    zero: float,
    number: Callable[[str], int],
) -> tuple[list[Block], int]:
    """The memory events, or else the largest of each slice, so that every time window has some."""
    log, pairing = profile.log, profile.pairing
    if pairing is None:
        return [], 0
    sizes, earlier, left_out = log.sizes, set(pairing.earlier), profile.left_out
    parts = [
        [i for i in window if i in earlier or (sizes[i] > 0 and i not in left_out)] for window in windows
    ]
    count = sum(map(len, parts))
    if count > limit:
        parts = [nlargest(limit // len(parts), part, key=lambda index: abs(sizes[index])) for part in parts]
    chosen = sorted(index for part in parts for index in part)
    blocks = [
        Block(
            operator=None if row.operator is None else number(row.operator),
            size=row.size,
            allocation=None if row.allocation is None else row.allocation - profile.begin,
            release=None if row.release is None else row.release - profile.begin,
            allocated_at=None if row.allocated_at is None else round(row.allocated_at, 3),
            released_at=None if row.released_at is None else round(row.released_at, 3),
            released_by=None if row.released_by is None else number(row.released_by),
            path=number(_joined(row.path)),
        )
        for row in event_rows(log, calls, pairing, chosen, range(profile.begin, len(sizes)), zero)
    ]
    return blocks, count


def _short(text: str) -> str:
    """Bounded, and fit for JSON: a file's name can hold bytes that are not UTF-8."""
    if len(text) > _MAX_NAME:
        text = f"{text[: _MAX_NAME // 3]}…{text[-_MAX_NAME * 2 // 3 + 1 :]}"
    return encodable(text)
