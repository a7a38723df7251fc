"""Fill in a test's Result from its measured body: figures first, and explanations only when wanted."""

from collections.abc import Mapping

from pytest_gpumem.analysis.profile import TEST_FIGURES, Profile, Window, combine, profile_log
from pytest_gpumem.api.body import Body
from pytest_gpumem.api.scope import Scope
from pytest_gpumem.capture.recorder import MARKER
from pytest_gpumem.gate.blame import STORED_SITES, blame, stored_sites
from pytest_gpumem.gate.results import Blame, DeviceFigures, Holder, Peak, Result
from pytest_gpumem.gate.verdict import find_violations
from pytest_gpumem.trace import Trace

_HOLDERS_SOUGHT = 3


def take_figures(result: Result, body: Body, *, settled: bool) -> None:
    """Until the body is `settled`, what is still alive may yet be released, and violates nothing."""
    devices = body.scope.figures()
    if devices is not None:
        total = combine(devices.values())
        for name in TEST_FIGURES:
            setattr(result, name, getattr(total, name))
        result.devices = {name: DeviceFigures(**vars(figures)) for name, figures in devices.items()}
    region_devices = {}
    for name, scope in _highest_regions(body).items():
        result.regions[name] = Peak(scope.total().peak)
        if scope.profiles():
            region_devices[name] = _highest(scope.profiles())
    for name, _, budget in body.regions:
        if budget is not None:
            result.budgets.regions[name] = min(budget, result.budgets.regions.get(name, budget))
    violations = find_violations(result, region_devices)
    result.violations = [each for each in violations if settled or each.figure == "peak"]
    notes = [
        note for scope in (body.scope, *(region.scope for region in body.regions)) for note in scope.notes()
    ]
    result.notes = list(dict.fromkeys([*result.notes, *notes, *body.complaints]))


def take_sites(result: Result, body: Body) -> None:
    profiles, finder = body.scope.profiles(), body.scope.finder
    if not profiles:
        return
    at_peak = {name: blame(each.log, each.at_peak(), finder) for name, each in profiles.items()}
    unreleased = {name: blame(each.log, each.unreleased, finder) for name, each in profiles.items()}
    all_unreleased = sorted(
        (site for sites in unreleased.values() for site in sites), key=lambda site: -site.size
    )
    result.peak_blame = at_peak[_highest(profiles)][:STORED_SITES]
    result.unreleased_blame = all_unreleased[:STORED_SITES]
    result.peak_sites, result.unreleased_sites = stored_sites(result.peak_blame), stored_sites(all_unreleased)
    regions = _highest_regions(body)
    for violation in result.violations:
        device = violation.device or ""
        if violation.region is not None:
            profile = regions[violation.region].profiles()[device]
            violation.sites = blame(profile.log, profile.at_peak(), finder)
        else:
            violation.sites = (at_peak if violation.figure == "peak" else unreleased).get(device, [])


def take_holders(result: Result, body: Body, roots: Mapping[str, object]) -> None:
    """Search for what keeps the largest allocation of each of the largest sites."""
    from pytest_gpumem.capture.holders import find_holders

    finder = body.scope.finder
    by_site: dict[str, list[tuple[int, int]]] = {}
    for profile in body.scope.profiles().values():
        log = profile.log
        assert log.stacks is not None
        assert log.addresses is not None
        for index in profile.unreleased:
            site = finder.site(log.stacks[index]).name
            by_site.setdefault(site, []).append((log.sizes[index], log.addresses[index]))
    stored = result.baseline.unreleased_sites if result.baseline else {}
    totals = {site: sum(size for size, _ in blocks) for site, blocks in by_site.items()}
    sites = sorted(totals, key=lambda site: (stored.get(site, 0) - totals[site], site))[:_HOLDERS_SOUGHT]
    sought = {site: max(by_site[site], key=lambda block: block[0])[1] for site in sites}
    found = find_holders(set(sought.values()), roots, finder.is_users)
    result.holders = [
        Holder(site, totals[site], len(by_site[site]), *found.get(address, (None, None)))
        for site, address in sought.items()
    ]


def at_out_of_memory(body: Body) -> tuple[str, Profile, int, list[Blame]] | None:
    """The device of the last failed request, its profile, the request's size, and what the body held."""
    body.scope.profiles()
    for device, log in body.recorder.trace.memory.items():
        if log.out_of_memory:
            position, size = log.out_of_memory[-1]
            profile = profile_log(log, Window(body.scope.begin.on(device), position))
            return device, profile, size, blame(log, profile.unreleased, body.scope.finder)
    return None


def finished_trace(body: Body) -> Trace:
    """The closed body's recording, with operators if they were recorded."""
    trace, exports = body.recorder.trace, body.recorder.profiler_exports
    if exports:
        from pytest_gpumem.analysis.merging import add_operators
        from pytest_gpumem.readers.formats import read_any

        profiled = [read_any(exports.pop(0)) for _ in range(len(exports))]
        for each in profiled:
            each.spans = [span for span in each.spans if not span.name.startswith(MARKER)]
        add_operators(trace, profiled)
    return trace


def take_picture(result: Result, body: Body) -> None:
    from pytest_gpumem.analysis.detail import describe

    profiles = body.scope.profiles()
    regions = [
        (name, {device: (scope.begin.on(device), scope.end.on(device)) for device in profiles})
        for name, scope, _ in body.regions
        if scope.end is not None and scope.end.positions is not None
    ]
    result.detail = describe(finished_trace(body), profiles, body.scope.finder, regions)


def _highest(profiles: Mapping[str, Profile]) -> str:
    return max(profiles, key=lambda device: profiles[device].figures.peak or 0)


def _highest_regions(body: Body) -> dict[str, Scope]:
    """Of each name, the use with the highest peak, or else one whose peak is unknown."""
    highest: dict[str, tuple[float, Scope]] = {}
    for name, scope, _ in body.regions:
        peak = scope.total().peak
        height = float("inf") if peak is None else peak
        if name not in highest or height > highest[name][0]:
            highest[name] = height, scope
    return {name: scope for name, (_, scope) in highest.items()}
