"""The data behind the HTML page's charts and tables, and how its curve is thinned to a few points.

It is small and plain, and is checked when a saved report brings it back.
A *position* is how many of the window's events have happened. Times are microseconds from the trace's start.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Literal

from msgspec import Struct

from pytest_gpumem.analysis.kinds import MEMORY_KINDS, Kinds
from pytest_gpumem.analysis.profile import NEVER, Profile, levels_of, lifetimes_of

_MAX_LAYERS = 8
OTHERS = "(others)"
_UNPAIRED = "(rise above the start)"


class Layer(Struct):
    name: str
    sizes: list[int]


class Curve(Struct):
    """Levels at some positions. Each holds until the next, and the layers add up to the test's own memory."""

    positions: list[int]
    times: list[float] | None
    layers: list[Layer]
    running_peak: list[int]
    allocated: list[int] | None
    """This and the rest are the whole device's."""
    allocated_peak: list[int] | None
    reserved: list[int] | None
    reserved_peak: list[int] | None
    kind_layers: list[Layer] = []
    """The same memory as in `layers`, by kind, if any at the peak can be told."""

    def __post_init__(self) -> None:
        device = self.allocated, self.allocated_peak, self.reserved, self.reserved_peak
        layers = (layer.sizes for layer in self.layers + self.kind_layers)
        columns = self.times, self.running_peak, *device, *layers
        if not self.positions or any(len(c) != len(self.positions) for c in columns if c is not None):
            raise ValueError("the curve is empty, or its columns differ in length")


class PictureRegion(Struct, array_like=True):
    name: str
    begin: int
    end: int
    start_time: float | None
    end_time: float | None


class PictureShare(Struct, array_like=True):
    """What one site, or one operator, holds."""

    name: str
    line: int
    size: int
    count: int


class Block(Struct, array_like=True):
    """A row of the memory events. Operators and paths are indices into `Operators.names`."""

    operator: int | None
    size: int
    allocation: int | None
    release: int | None
    allocated_at: float | None
    released_at: float | None
    released_by: int | None
    path: int


class PathShare(Struct, array_like=True):
    """What one path of calls allocated. The operator and the path are indices into `Operators.names`."""

    operator: int
    path: int
    size: int
    count: int


class EventSlice(Struct):
    """The tables of the events from `begin` to `end`. The page adds slices up to make a time window."""

    begin: int
    end: int
    start_time: float | None
    end_time: float | None
    rows: list[list[int | None]]
    bands: list[list[int]]
    peak: int = 0
    """A window takes what is at its peak from its highest slice."""
    at_peak: list[PathShare] = []
    paths: list[tuple[int, int, int]] = []
    """Each operator, the callers through which it allocated most in this slice, and how much."""


class Operators(Struct):
    names: list[str]
    columns: list[str]
    """Of a slice's rows. The first is an index into `names`."""
    operator_count: int
    slices: list[EventSlice]
    blocks: list[Block]
    block_count: int
    at_peak: list[PathShare] = []
    """They add up to the peak."""
    paths: list[tuple[int, int]] = []
    """Each operator, and the path of calls through which it allocated most."""


class DevicePicture(Struct):
    unknown_because: str | None = None
    grouped_by: Literal["site", "operator", "nothing"] = "nothing"
    paired: bool = False
    curve: Curve | None = None
    regions: list[PictureRegion] = []
    region_count: int = 0
    at_peak: list[PictureShare] = []
    unreleased: list[PictureShare] = []
    out_of_memory: list[list[int]] = []
    """The position and size of requests that failed."""
    operators: Operators | None = None
    phases: list[PictureRegion] = []
    lines_by_kind: dict[str, list[PictureShare]] = {}
    """At the peak. For a kind that has nothing there, at its own highest point."""


class GpuWork(Struct, array_like=True):
    """The kernels, copies or sets of one name that one path of calls launched."""

    device: str
    name: str
    path: str
    count: int
    time: float


class Picture(Struct):
    devices: dict[str, DevicePicture]
    gpu_time: dict[str, dict[str, float | None]] = {}
    gpu_work: list[GpuWork] = []
    """The longest."""


def thinned_curve(
    profile: Profile, name_of: Callable[[int], str], kinds: Kinds | None, buckets: int, zero: float
) -> Curve:
    """About three points for each bucket, which keep the peak. `name_of` gives an allocation's layer."""
    log, begin, end = profile.log, profile.begin, profile.end
    own, device = own_levels(profile), _device_levels(profile)
    # A position's time is that of its last event, and position 0 has the first event's.
    times = None if log.times is None or begin == end else [log.times[begin], *log.times[begin:end]]
    positions = _positions(own, device, times, buckets)
    reserved, reserved_peak = _reserved(profile, positions)
    return Curve(
        positions=positions,
        times=None if times is None else [round(times[position] - zero, 3) for position in positions],
        layers=_layers(profile, name_of, positions, own),
        running_peak=_running_peak(own, positions),
        allocated=None if device is None else [device[position] for position in positions],
        allocated_peak=None if device is None else _running_peak(device, positions),
        reserved=reserved,
        reserved_peak=reserved_peak,
        kind_layers=_kind_layers(kinds, positions) if kinds else [],
    )


def own_levels(profile: Profile) -> list[int]:
    """What the counted allocations hold at each position."""
    if profile.pairing is None:
        return list(accumulate(profile.log.sizes[profile.begin : profile.end], initial=0))
    return levels_of(profile, lifetimes_of(profile))


def _device_levels(profile: Profile) -> list[int] | None:
    log, start = profile.log, profile.figures.start
    if start is None:
        return None
    if log.levels is not None:
        return [start, *log.levels[profile.begin : profile.end]]
    return list(accumulate(log.sizes[profile.begin : profile.end], initial=start))


def _positions(
    own: list[int], device: list[int] | None, times: list[float] | None, buckets: int
) -> list[int]:
    count = len(own)
    if count <= 3 * buckets:
        return list(range(count))
    kept = {0, count - 1}
    for left, right in pairwise(count * bucket // buckets for bucket in range(buckets + 1)):
        part = own[left:right]
        kept.update((left + part.index(max(part)), left + part.index(min(part))))
    if device is not None:
        kept.add(device.index(max(device)))
    if times is not None:
        # A long pause must be drawn at the level that really held during it.
        steps = buckets // 2
        for step in range(1, steps):
            after = bisect_right(times, times[0] + (times[-1] - times[0]) * step / steps)
            kept.update((max(after - 1, 0), min(after, count - 1)))
    return sorted(kept)


def _running_peak(levels: Sequence[int], positions: list[int]) -> list[int]:
    highs = (max(levels[left + 1 : right + 1]) for left, right in pairwise(positions))
    return list(accumulate(highs, max, initial=levels[0]))


def _layers(
    profile: Profile, name_of: Callable[[int], str], positions: list[int], own: list[int]
) -> list[Layer]:
    totals = [max(own[position], 0) for position in positions]
    if profile.pairing is None:
        return [Layer(_UNPAIRED, totals)]
    changes = _changes(profile, name_of, positions)
    peaks = {name: max(accumulate(steps[at] for at in sorted(steps))) for name, steps in changes.items()}
    names = sorted(peaks, key=lambda name: -peaks[name])
    # In order of first appearance, so that what lasts longest tends to lie at the bottom.
    names = sorted(names[:_MAX_LAYERS], key=lambda name: min(changes[name]))
    layers = [_layer(name, changes[name], len(positions)) for name in names]
    rest = [total - sum(layer.sizes[at] for layer in layers) for at, total in enumerate(totals)]
    return [*layers, Layer(OTHERS, rest)] if any(rest) else layers


def _kind_layers(kinds: Kinds, positions: list[int]) -> list[Layer]:
    """All six, so that each has one color in every chart."""
    if all(kinds.kinds[index] == "other" for index in kinds.profile.at_peak()):
        return []
    changes = _changes(kinds.profile, kinds.kinds.__getitem__, positions)
    return [_layer(kind, changes[kind], len(positions)) for kind in MEMORY_KINDS]


def _layer(name: str, steps: Counter[int], count: int) -> Layer:
    return Layer(name, list(accumulate(steps[at] for at in range(count))))


def _changes(
    profile: Profile, name_of: Callable[[int], str], positions: list[int]
) -> defaultdict[str, Counter[int]]:
    """How each layer changes at each point that is drawn."""
    assert profile.pairing is not None
    sizes, freed_at = profile.log.sizes, profile.pairing.freed_at
    shown = [profile.begin + position for position in positions]
    changes: defaultdict[str, Counter[int]] = defaultdict(Counter)
    for index in profile.counted():
        release = freed_at(index)
        first = bisect_right(shown, index)
        last = len(shown) if release == NEVER else bisect_right(shown, release)
        if first < last:
            steps = changes[name_of(index)]
            steps[first] += sizes[index]
            steps[last] -= sizes[index]
    return changes


def _reserved(profile: Profile, positions: list[int]) -> tuple[list[int] | None, list[int] | None]:
    log, begin = profile.log, profile.begin
    if log.reserved_start is None:
        return None, None
    before = log.reserved_start + sum(size for at, size in log.reservations if at < begin)
    during = [change for change in log.reservations if begin <= change.position <= profile.end]
    levels = list(accumulate((size for _, size in during), initial=before))
    peaks = list(accumulate(levels, max))
    places = [at - begin for at, _ in during]
    # The pool grows with the allocation that needs it. The last point also takes what follows it.
    seen = [bisect_left(places, position) for position in positions[:-1]] + [len(during)]
    return [levels[count] for count in seen], [peaks[count] for count in seen]
