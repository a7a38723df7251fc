"""The one way from what was measured to a verdict, for tests and for trace files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, get_args

from pytest_gpumem.gate.budgets import DEFAULT_TOLERANCE, Tolerance
from pytest_gpumem.gate.comparison import (
    Comparison,
    compare,
    compare_fixture,
    entry_of,
    found_nothing,
    has_more_pinned,
    index_of,
    is_blind,
    used_devices,
)
from pytest_gpumem.gate.results import Budgets, Entry, FixtureEntry, Problem, Status, Violation
from pytest_gpumem.gate.site_changes import with_changes
from pytest_gpumem.gate.trends import problems_of
from pytest_gpumem.measuring.measured import FIGURES, Blame, Figure, Measured, Segments
from pytest_gpumem.notes import Note
from pytest_gpumem.sizes import format_size

_URGENCY = get_args(Status)
_ELSEWHERE = "did its work run somewhere else?"


class Policy(NamedTuple):
    """How the run was started."""

    uses_baselines: bool = False
    update: bool = False
    ratchet: bool = False
    strict: bool = False
    warn: bool = False


class Reference(NamedTuple):
    """What a measurement is held to."""

    budgets: Budgets
    baseline: Entry | None = None
    tolerance: Tolerance = DEFAULT_TOLERANCE
    policy: Policy = Policy()
    marked: frozenset[str] = frozenset()
    """The budgets that markers state. An option's is for every test, also those with no GPU work."""
    device: str = "the device"
    """In words."""
    objections: tuple[str, ...] = ()
    """The caller's own reasons for not vouching for the test."""
    is_known_unmeasurable: bool = False
    ended_fixtures: Mapping[str, FixtureEntry] = {}
    """Their baselines, from the entries of the tests that used them."""
    needs_baseline: bool = True


class Verdict(NamedTuple):
    status: Status
    violations: list[Violation]
    problems: list[Problem]
    notes: list[Note]
    """Those of the measurement too."""

    def failing(self, policy: Policy) -> list[Violation | Problem]:
        """What this run doesn't forgive."""
        kept = [each for each in self.violations if each.baseline is None or not policy.update]
        return [] if policy.warn else [*kept, *self.problems]


Finding = Violation | Problem | Note | Status
"""A bare status is one that fails nothing."""
Check = Callable[[Measured, Reference], Iterator[Finding]]


def judge(measured: Measured, reference: Reference) -> Verdict:
    violations, problems, notes = [], [], list(measured.notes)
    statuses: list[Status] = ["ok"]
    for check in CHECKS:
        for finding in check(measured, reference):
            if isinstance(finding, Violation):
                violations.append(with_growth(finding, measured, reference.baseline))
                statuses.append("over-budget" if finding.baseline is None else "regressed")
            elif isinstance(finding, Problem):
                problems.append(finding)
                statuses.append(finding.status)
            elif isinstance(finding, Note):
                notes.append(finding)
            else:
                statuses.append(finding)
    return Verdict(min(statuses, key=_URGENCY.index), violations, problems, notes)


def with_growth(violation: Violation, measured: Measured, baseline: Entry | None) -> Violation:
    part = measured.processes.get(violation.process or "", measured)
    entry = baseline and entry_of(violation.process, measured, baseline)
    return with_changes(violation, entry, getattr(part.own, violation.figure, None))


def _out_of_memory(measured: Measured, reference: Reference) -> Iterator[Finding]:
    if (request := measured.out_of_memory) is None:
        return
    text, details = "It ran out of memory.", []
    if request.size is not None:
        text = f"A request for {format_size(request.size)} on {request.device} failed."
    if request.held is not None:
        text += f" The body held {format_size(request.held)}."
    if request.held_before is not None:
        before = format_size(request.held_before)
        details.append(f"Fixtures, imports and earlier tests held {before} when the body began.")
    for each in request.left_behind:
        how = "in the traceback, which pytest keeps, of the failed" if each.failed else "left unreleased by"
        details.append(f"{format_size(each.size):>10}  {how} {each.nodeid}")
    yield Problem("out-of-memory", text, place=request.place, sites=request.sites, details=details)


def _growth(measured: Measured, reference: Reference) -> Iterator[Finding]:
    for trend in measured.growth:
        yield from problems_of(trend)


def _budgets(measured: Measured, reference: Reference) -> Iterator[Finding]:
    budgets = reference.budgets
    for process, part in measured.each_process():
        for device, figures in (part.devices or {}).items():
            for figure, limit in zip(FIGURES, (budgets.max_peak, budgets.max_leak), strict=True):
                actual = getattr(figures, figure)
                if limit is not None and actual is not None and actual > limit:
                    sites = part.sites_on(device, figure)
                    yield Violation(figure, limit, actual, device, sites=sites, process=process)
    for name, limit in budgets.regions.items():
        process, part = measured.regions[name].highest_process
        if (actual := part.own.peak) is not None and actual > limit:
            sites = part.sites_on(part.highest_device, "peak")
            yield Violation("peak", limit, actual, part.highest_device, name, sites=sites, process=process)


def _fits(measured: Measured, reference: Reference) -> Iterator[Finding]:
    if (
        (limit := reference.budgets.fits) is None
        or measured.ending == "failed"
        or measured.total.peak is None
    ):
        return
    process, measured = measured.largest_footprint
    parts = measured.footprint
    if parts is None:
        why = "it needs CUDA or a dry run, a marker that is there at collection, and its fixtures measured"
        yield Note("no-footprint", f"its footprint is unknown: {why}")
        if not reference.policy.warn:
            yield Problem("unmeasured", "this test has a budget, and its footprint is unknown")
    elif parts.total > limit:
        held = [(each.held_on.get(parts.device or "", 0), name) for name, each in measured.fixtures.items()]
        largest = ", ".join(f"{name} {format_size(size)}" for size, name in sorted(held, reverse=True)[:3])
        items = [
            (parts.fixtures, "held before" if process else f"fixtures{': ' * bool(largest)}{largest}"),
            (parts.body, "the body's peak"),
            (parts.waste, "reserved beyond that"),
            (parts.workspaces, "cuBLAS's workspaces: an estimate, for two threads"),
            (parts.context, "CUDA's context: an estimate, from an RTX 6000 Ada's"),
        ]
        details = [f"{format_size(size):>10}  {text}" for size, text in items]
        if (segments := measured.segments.get(parts.device or "")) and parts.waste * 10 > parts.total:
            details += segments.explanation
        sites = measured.sites_on(parts.device, "peak")
        yield Violation(
            "footprint", limit, parts.total, parts.device, None, None, sites, None, details, process
        )


def _baseline(measured: Measured, reference: Reference) -> Iterator[Finding]:
    baseline, policy, budgets = reference.baseline, reference.policy, reference.budgets
    if baseline is None:
        allocates = measured.total.allocations or any(each.peak for each in measured.fixtures.values())
        if policy.uses_baselines and allocates and measured.ending == "completed":
            yield "new"
            is_excused = policy.update or policy.ratchet or not reference.needs_baseline
            if measured.total.allocations and budgets == Budgets() and not is_excused:
                text = "this test allocates, and has neither a baseline nor a budget"
                yield from _under_strict(reference, text, status="no-baseline")
        return
    if measured.ending == "unmeasurable":  # it may have taken a path that a GPU would not
        return
    yield from _changes(measured, list(compare(measured, baseline, reference.tolerance)))
    if has_more_pinned(measured, baseline):
        was = format_size(baseline.pinned) if baseline.pinned else "less than 1 MiB"
        yield Note("pinned-grew", f"held {format_size(measured.pinned)} of pinned host memory, up from {was}")
    used = list(used_devices(measured))
    if used and not set(baseline.device_indices) <= set(map(index_of, used)):
        was = ", ".join(f"cuda:{index}" for index in baseline.device_indices)
        yield Note("other-device", f"ran on {', '.join(used)}, and its baseline is from {was}")


def _ended_fixtures(measured: Measured, reference: Reference) -> Iterator[Finding]:
    for name, baseline in reference.ended_fixtures.items():
        fixture = measured.ended_fixtures[name]
        for each in compare_fixture(name, fixture, baseline, reference.tolerance):
            if each.figure == "unreleased" and each.regressed:
                yield _violation(each, fixture.sites.get(each.figure, []))


def _changes(measured: Measured, comparisons: list[Comparison]) -> Iterator[Finding]:
    """A figure that only follows from another's rise is left out."""
    risen = {
        (each.figure, each.fixture or each.process, each.region) for each in comparisons if each.regressed
    }
    for each in comparisons:
        if each.improved:
            yield "improved"
        elif not each.regressed:
            continue
        elif each.fixture is not None:
            if each.figure != "peak" or ("held", each.fixture, None) not in risen:
                yield _violation(each, measured.fixtures[each.fixture].sites.get(each.figure, []))
        elif each.figure != "reserved_peak":
            part = measured if each.region is None else measured.regions[each.region]
            part = part.processes.get(each.process or "", part)
            yield _violation(each, part.sites_on(each.device, each.figure))
        elif ("peak", each.process, None) not in risen:
            part = measured.processes.get(each.process or "", measured)
            segments = part.segments.get(each.device or "", Segments([], []))
            yield _violation(each, segments.sites, segments.explanation)


def _violation(each: Comparison, sites: list[Blame], details: Sequence[str] = ()) -> Violation:
    limit = each.baseline + each.allowance
    where = each.device, each.region
    return Violation(
        each.figure,
        limit,
        each.actual,
        *where,
        each.baseline,
        sites,
        each.fixture,
        list(details),
        each.process,
    )


def _unknown_figures(measured: Measured, reference: Reference) -> Iterator[Finding]:
    budgets, total = reference.budgets, measured.total
    unknown = [name for name, region in measured.regions.items() if region.total.peak is None]
    figure: Figure = "peak"
    if measured.ending == "failed":
        yield "unmeasured"
        return
    if measured.ending == "unmeasurable":
        has_budget = False  # it is skipped, and so doesn't pass
    elif total.peak is None:
        has_budget = budgets != Budgets()
    elif unknown:
        has_budget = any(name in budgets.regions for name in unknown)
    elif total.unreleased is None:
        has_budget, figure = budgets.max_leak is not None, "unreleased"
    else:
        return
    yield "unmeasured"
    if not has_budget and not reference.is_known_unmeasurable:
        text = "this test could not be measured. To accept that, list it in the ini key gpumem_unmeasurable"
        yield from _under_strict(reference, text, figure=figure)
    elif has_budget and not reference.policy.warn:
        yield Problem("unmeasured", "this test has a budget, and could not be measured", figure)


def _unused_budgets(measured: Measured, reference: Reference) -> Iterator[Finding]:
    if measured.ending != "completed":
        return
    nothing = f"allocated nothing on {reference.device}"
    idle = [
        f"region {name!r} "
        for name in reference.budgets.regions
        if measured.regions[name].total.allocations == 0
    ]
    if measured.total.allocations == 0 and "max_peak" in reference.marked:
        idle = [""]
    footprint = measured.largest_footprint[1].footprint if reference.budgets.fits is not None else None
    if footprint is not None and not footprint.total:
        yield Note("unused-peak-budget", f"has a fits budget and {nothing}; {_ELSEWHERE}")
        yield from _under_strict(reference, "this test has a fits budget and allocated nothing")
    for what in idle:
        yield Note("unused-peak-budget", f"{what}has a max_peak and {nothing}; {_ELSEWHERE}")
        yield from _under_strict(reference, f"{what or 'this test '}has a max_peak and allocated nothing")
    # Only a note: it is often set for a whole module.
    if not idle and measured.total.allocations == 0 and "max_leak" in reference.marked:
        yield Note("unused-leak-budget", f"has a max_leak and {nothing}")


def _unused_baseline(measured: Measured, reference: Reference) -> Iterator[Finding]:
    baseline, policy = reference.baseline, reference.policy
    if baseline is None or measured.ending != "completed":
        return
    for what in found_nothing(measured, baseline):
        text = f"{what} has a baseline and allocated nothing"
        yield "unmeasured"
        yield Note("unused-baseline", f"{text}; {_ELSEWHERE} If that is intended, delete its entry")
        yield from _under_strict(reference, text)
    for name in baseline.regions if not policy.update else ():
        if name not in measured.regions:
            text = f"region {name!r} has a baseline and did not run"
            yield Note("unused-baseline", f"{text}. If that is intended, run with --gpumem-update")
            yield from _under_strict(reference, text)
    for name in (name for name in baseline.fixtures if measured.total.peak is not None):
        if name in measured.fixtures and measured.fixtures[name].peak is None:
            text = f"fixture {name!r} has a baseline and could not be measured"
            yield "unmeasured"
            yield Note("unused-baseline", f"{text} ({measured.fixtures[name].note})")
            yield from _under_strict(reference, text)
    if (policy.update or policy.ratchet) and is_blind(measured, baseline):
        yield Note("unused-baseline", "its entry is left as it is, since it knows more than this run saw")


def _objections(measured: Measured, reference: Reference) -> Iterator[Finding]:
    if not reference.policy.warn:
        yield from (Problem("unmeasured", text) for text in reference.objections)


def _under_strict(
    reference: Reference, text: str, *, status: Status = "unmeasured", figure: Figure = "peak"
) -> Iterator[Problem]:
    if reference.policy.strict and not reference.policy.warn:
        yield Problem(status, f"strict: {text}", figure)


CHECKS: tuple[Check, ...] = (
    _out_of_memory,
    _growth,
    _budgets,
    _fits,
    _baseline,
    _ended_fixtures,
    _objections,
    _unknown_figures,
    _unused_budgets,
    _unused_baseline,
)
