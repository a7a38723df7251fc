"""Measure what each of several calls of a step leaves behind, and how a call's peak grows with a size."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise

from pytest_gpumem import stdlib
from pytest_gpumem.analysis.profile import Profile, levels_of, lifetimes_of
from pytest_gpumem.analysis.reserving import replay
from pytest_gpumem.analysis.sites import Site, SiteFinder
from pytest_gpumem.capture.recorder import Position
from pytest_gpumem.measuring.blame import blame, explain_segments
from pytest_gpumem.measuring.live_part import LivePart
from pytest_gpumem.measuring.measured import Growth, Part, Scaling, Segments


def measure_growth(step: Callable[[], object], warmup: int, rounds: int, body: LivePart) -> Growth:
    __tracebackhide__ = True
    whole = LivePart(body.recorder, body.finder, body.ignore)
    for _ in range(warmup):
        step()
    starts = []
    stdlib.collect()  # or the rounds would get credit for older garbage
    sizes: list[int] = []
    last_to_grow = None
    for _ in range(rounds):
        live = LivePart(body.recorder, body.finder, body.ignore)
        starts.append(live.begin)
        step()
        live.stop()
        if _added(live.own()):
            stdlib.collect()
            live.stop()
        added = _added(live.own())
        if added is None:
            return Growth(sizes, unknown_because=live.own().notes)
        sizes.append(added)
        last_to_grow = live if added else last_to_grow
    by_device = last_to_grow.own(with_sites=True).sites if last_to_grow else {}
    left = (site for sites in by_device.values() for site in sites.get("unreleased", ()))
    whole.stop()
    assert whole.end is not None
    reserved, segments = _reserved(whole, [*starts[not warmup :], whole.end])
    return Growth(sizes, sorted(left, key=lambda site: -site.size), reserved=reserved, segments=segments)


def _reserved(whole: LivePart, positions: list[Position]) -> tuple[list[int], Segments | None]:
    """What was added from each position to the next, on the device where that is most."""
    added: list[int] = []
    segments = None
    for device, profile in whole.profiles().items():
        if reserved := replay(profile):
            levels = [reserved.level_before(position.on(device)) for position in positions]
            if levels[-1] - levels[0] > sum(added):
                added = [max(0, after - before) for before, after in pairwise(levels)]
                segments = explain_segments(profile, whole.finder)
    return added, segments


def _added(part: Part) -> int | None:
    """Net of what the round replaced, on the devices where that is positive."""
    if part.devices is None or part.total.unreleased is None:
        return None
    return sum(max(0, (each.unreleased or 0) - (each.earlier_freed or 0)) for each in part.devices.values())


_Lines = dict[Site, list[int]]
"""A run's allocations, in order."""


def measure_scaling(
    run: Callable[[int], object], sizes: Sequence[int], at_most: str, body: LivePart
) -> Scaling:
    __tracebackhide__ = True
    run(sizes[0])  # to fill caches
    repeats = []
    for size in sizes:
        stdlib.collect()
        repeats.append(live := LivePart(body.recorder, body.finder, body.ignore))
        run(size)
        live.stop()
    runs = [live.own() for live in repeats]
    if unknown := next((each for each in runs if each.total.peak is None), None):
        return Scaling(list(sizes), at_most, unknown_because=unknown.notes)
    device = runs[-1].highest_device() or ""
    profiles = [live.profiles().get(device) for live in repeats]
    peaks = [each.total.peak or 0 for each in runs]
    last = profiles[-1]
    if last is None:
        return Scaling(list(sizes), at_most, peaks)

    # At a small size the peak may come at another moment, so follow those lines that make the last one.
    by_line = [_by_line(profile, body.finder) for profile in profiles]
    at_peak, lines = set(last.at_peak()), []
    for site, allocations in by_line[-1].items():
        ordinals = [ordinal for ordinal, index in enumerate(allocations) if index in at_peak]
        alike = all(len(each.get(site, ())) == len(allocations) for each in by_line)
        if ordinals:
            series = [
                _size_of(profile, each.get(site, []), ordinals if alike else None)
                for profile, each in zip(profiles, by_line, strict=True)
            ]
            (blamed,) = blame(last.log, [allocations[ordinal] for ordinal in ordinals], body.finder)
            lines.append((blamed, series))
    return Scaling(list(sizes), at_most, peaks, lines)


def _by_line(profile: Profile | None, finder: SiteFinder) -> _Lines:
    lines: _Lines = defaultdict(list)
    if profile is not None and profile.log.stacks is not None:
        for index in profile.counted():
            lines[finder.site(profile.log.stacks[index])].append(index)
    return lines


def _size_of(profile: Profile | None, allocations: list[int], ordinals: list[int] | None) -> int:
    """Of the same allocations where the runs made as many, and otherwise the line's own peak."""
    if profile is None or profile.pairing is None:
        return 0
    if ordinals is not None:
        return sum(profile.log.sizes[allocations[ordinal]] for ordinal in ordinals)
    lifetimes = lifetimes_of(profile)
    return max(levels_of(profile, {index: lifetimes[index] for index in allocations}))
