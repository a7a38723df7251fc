"""The one way from what was measured to a verdict, for tests and for trace files."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, get_args

from pytest_gpumem.gate.budgets import DEFAULT_TOLERANCE, Tolerance
from pytest_gpumem.gate.changes import has_more_pinned
from pytest_gpumem.gate.formats import Baseline, index_of, used_devices
from pytest_gpumem.gate.limits import Comparison, Limit
from pytest_gpumem.gate.results import Budgets, Problem, Status, Violation
from pytest_gpumem.gate.trends import problems_of
from pytest_gpumem.gate.violations import violation_of
from pytest_gpumem.measuring.measured import BODY, KINDS, Figure, Key, Measured, Parts, footprint_of, grouped
from pytest_gpumem.notes import Note
from pytest_gpumem.sizes import format_size

_URGENCY = get_args(Status)
_ELSEWHERE = "did its work run somewhere else?"
_MOVED = Note(
    "code-moved",
    "code has moved since its baseline, which leaves its functions room to grow until --gpumem-update",
)
_ACCEPT = "To accept that, list the test in the ini key gpumem_unmeasurable"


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
    baseline: Baseline | None = None
    tolerance: Tolerance = DEFAULT_TOLERANCE
    policy: Policy = Policy()
    marked: frozenset[str] = frozenset()
    """The budgets that markers state. An option's is for every test, also those with no GPU work."""
    device: str = "the device"
    """In words."""
    setup_errors: tuple[str, ...] = ()
    """The caller's own reasons for not vouching for the test."""
    is_known_unmeasurable: bool = False
    ended: Sequence[tuple[Parts, Baseline]] = ()
    """The set-ups with a wider scope that ended in this test, each with what its own tests expect of it."""
    needs_baseline: bool = True
    is_renamed: bool = False
    is_stored: bool = False
    """Whether the baseline is from a file, and not from another revision."""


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


class Case(NamedTuple):
    """What every check is given."""

    measured: Measured
    reference: Reference
    comparison: Comparison | None
    """None with no baseline."""

    @property
    def is_recordable(self) -> bool:
        """Whether the test ran as far as it can."""
        return self.measured.ending in ("completed", "cut-short")


def judge(measured: Measured, reference: Reference) -> Verdict:
    violations, problems, notes = [], [], list(measured.notes)
    statuses: list[Status] = ["ok"]
    comparison = reference.baseline and Comparison(measured.parts, reference.baseline, reference.tolerance)
    case = Case(measured, reference, comparison)
    for check in CHECKS:
        for finding in check(case):
            if isinstance(finding, Violation):
                violations.append(finding)
                statuses.append("over-budget" if finding.baseline is None else "regressed")
            elif isinstance(finding, Problem):
                problems.append(finding)
                statuses.append(finding.status)
            elif isinstance(finding, Note):
                notes.append(finding)
            else:
                statuses.append(finding)
    return Verdict(min(statuses, key=_URGENCY.index), violations, problems, notes)


def in_words(key: Key) -> str:
    part = "this test" if key.own == BODY else f"{key.kind} {key.name!r}"
    if not key.process:
        return part
    return f"process {key.process!r}" + ("" if key.own == BODY else f" in {part}")


def _out_of_memory(case: Case) -> Iterator[Finding]:
    if (request := case.measured.out_of_memory) is None:
        return
    text, details = "It ran out of memory.", []
    if request.size is not None:
        text = f"A request for {format_size(request.size)} on {request.device} failed."
    if request.held is not None:
        text += f" The test held {format_size(request.held)}."
    if request.held_before is not None:
        before = format_size(request.held_before)
        details.append(f"Fixtures, imports and earlier tests held {before} when the body began.")
    for each in request.left_behind:
        how = "in the traceback, which pytest keeps, of the failed" if each.failed else "left unreleased by"
        details.append(f"{format_size(each.size):>10}  {how} {each.nodeid}")
    yield Problem("out-of-memory", text, place=request.place, sites=request.sites, details=details)


def _growth(case: Case) -> Iterator[Finding]:
    for trend in case.measured.growth:
        yield from problems_of(trend)


def _budgets(case: Case) -> Iterator[Finding]:
    parts, budgets = case.measured.parts, case.reference.budgets.by_part()
    for key, part in parts.items() if budgets else ():
        for device, usage in (part.devices or {}).items():
            for (own, figure), size in budgets.items():
                limit = Limit(key, figure, device, size, getattr(usage, figure))
                if key.own == own and limit.is_exceeded:
                    yield violation_of(limit, parts, case.comparison)


def _fits(case: Case) -> Iterator[Finding]:
    measured, reference, comparison = case
    size = reference.budgets.fits
    if size is None or measured.ending == "failed" or measured.total().peak is None:
        return
    key, footprint = footprint_of(measured.parts)
    if footprint is None and measured.ending == "skipped":
        return
    if footprint is None:
        why = "it needs CUDA or a dry run, a marker that is there at collection, and its fixtures measured"
        yield Note("no-footprint", f"its footprint is unknown: {why}")
        yield from _fails(reference, "this test has a budget, and its footprint is unknown")
    elif footprint.total > size:
        key = key._replace(process=footprint.shares[0][0] if footprint.shares else "")
        limit = Limit(key, "footprint", footprint.device, size, footprint.total)
        yield violation_of(limit, measured.parts, comparison)


def _no_baseline(case: Case) -> Iterator[Finding]:
    measured, reference, comparison = case
    policy = reference.policy
    if comparison is not None or not (policy.uses_baselines and case.is_recordable):
        return
    if any(part.total.allocations for part in measured.parts.values()) or measured.stopped_at:
        yield "new"
        is_excused = policy.update or policy.ratchet or not reference.needs_baseline
        if policy.strict and not is_excused and measured.stopped_at and not reference.is_known_unmeasurable:
            yield from _fails(
                reference, "strict: this test was cut short, and has no baseline", "no-baseline"
            )
        elif policy.strict and not is_excused and not measured.stopped_at and reference.budgets == Budgets():
            text = "strict: this test allocates, and has neither a baseline nor a budget"
            yield from _fails(reference, text, "no-baseline")


def _baseline(case: Case) -> Iterator[Finding]:
    measured, reference, comparison = case
    # After a call that a dry run doesn't model, it may have taken a path that a GPU would not.
    if comparison is None or measured.ending == "unmeasurable":
        return
    yield from (violation_of(limit, measured.parts, comparison) for limit in comparison.exceeded())
    if not case.is_recordable:
        return
    if any(limit.is_improved for limit in comparison.limits):
        yield "improved"
    if (
        reference.is_stored
        and not reference.policy.update
        and any(each.has_moved for each in comparison.functions.values())
    ):
        yield _MOVED
    entry, own = comparison.baseline.entry, measured.parts[BODY]
    if has_more_pinned(own.pinned, entry):
        was = format_size(entry.pinned) if entry.pinned else "less than 1 MiB"
        yield Note("pinned-grew", f"held {format_size(own.pinned)} of pinned host memory, up from {was}")
    used = list(used_devices(own)) if entry.device_indices else []
    if used and not set(entry.device_indices) <= set(map(index_of, used)):
        was = ", ".join(f"cuda:{index}" for index in entry.device_indices)
        yield Note("other-device", f"ran on {', '.join(used)}, and its baseline is from {was}")


def _ended_set_ups(case: Case) -> Iterator[Finding]:
    for parts, baseline in case.reference.ended:
        comparison = Comparison(parts, baseline, case.reference.tolerance)
        for limit in (limit for limit in comparison.limits if limit.figure == "unreleased"):
            if limit.is_exceeded:
                yield violation_of(limit, parts, comparison)
            elif limit.actual is None:
                yield from _unchecked(case, limit, parts)


def _setup_errors(case: Case) -> Iterator[Finding]:
    for text in case.reference.setup_errors:
        yield from _fails(case.reference, text)


def _unknown_figures(case: Case) -> Iterator[Finding]:
    """What has a budget or a baseline must be measured. Strict asks that of every test."""
    measured, reference, comparison = case
    if measured.ending in ("failed", "skipped"):
        yield "unmeasured"
        return
    unknown: list[tuple[Key, Figure]] = [
        (key, "peak") for key in grouped(measured.parts) if measured.total(key).peak is None
    ]
    if measured.ending == "unmeasurable" or (BODY, "peak") in unknown:
        unknown = [(BODY, "peak")]
    elif measured.ending == "completed" and measured.total().unreleased is None:
        unknown.append((BODY, "unreleased"))
    unchecked = comparison.unchecked() if comparison else []
    if measured.ending == "cut-short":
        unchecked = [limit for limit in unchecked if limit.figure != "unreleased"]
    if comparison and (BODY, "peak") in unknown:
        unchecked = [Limit(BODY, "peak", None, 0, None)]
    if unknown:
        yield "unmeasured"
    budgets = reference.budgets.by_part()
    has_budget = (BODY, "peak") in unknown and reference.budgets != Budgets()
    figure = unknown[0][1] if unknown else "peak"
    # A test that the dry run skips doesn't pass, so its budget needs no failure.
    if (has_budget or budgets.keys() & unknown) and measured.ending != "unmeasurable":
        yield from _fails(reference, "this test has a budget, and could not be measured", figure=figure)
    elif unchecked:
        for limit in {
            each.key.own: each for each in sorted(unchecked, key=lambda each: each.figure == "peak")
        }.values():
            yield from _unchecked(case, limit, measured.parts)
    elif unknown and reference.policy.strict and not reference.is_known_unmeasurable:
        text = f"strict: {in_words(unknown[0][0])} could not be measured. {_ACCEPT}"
        yield from _fails(reference, text, figure=figure)


def _unchecked(case: Case, limit: Limit, parts: Parts) -> Iterator[Finding]:
    key = limit.key.own
    what = "its unreleased memory could" if limit.figure == "unreleased" else "could"
    text = f"{in_words(key)} has a baseline, and {what} not be measured"
    if limit.figure == "total_peak":
        text = f"this test has a baseline, and {in_words(key)}, which is new to it, could not be measured"
    if key != BODY and parts[key].notes:
        text += f" ({parts[key].notes[0].text})"
    yield from _not_checked(case, text, _ACCEPT, "unreleased" if limit.figure == "unreleased" else "peak")


def _unused_budgets(case: Case) -> Iterator[Finding]:
    measured, reference, _ = case
    if measured.ending != "completed" or reference.budgets == Budgets():
        return
    nothing, is_idle = f"allocated nothing on {reference.device}", measured.total().allocations == 0
    inner = (key for key, _ in reference.budgets.by_part() if key != BODY)
    idle = [(in_words(key), "max_peak") for key in inner if measured.total(key).allocations == 0]
    if is_idle and "max_peak" in reference.marked:
        idle = [("", "max_peak")]
    if reference.budgets.fits is not None and not any(
        part.total.allocations != 0 for part in measured.parts.values()
    ):
        idle.append(("", "fits budget"))
    for who, budget in idle:
        yield Note("unused-peak-budget", f"{who} has a {budget} and {nothing}; {_ELSEWHERE}".lstrip())
        if reference.policy.strict:
            yield from _fails(reference, f"strict: {who or 'this test'} has a {budget} and allocated nothing")
    # Only a note: it is often set for a whole module.
    if not idle and is_idle and "max_leak" in reference.marked:
        yield Note("unused-leak-budget", f"has a max_leak and {nothing}")


def _unused_baseline(case: Case) -> Iterator[Finding]:
    """What was checked stays checked."""
    measured, reference, comparison = case
    if comparison is None or not case.is_recordable or measured.total().peak is None:
        return
    is_update, stored = reference.policy.update, comparison.baseline.entry.stopped_at
    if reference.is_stored:
        accept = "If that is intended, accept it with --gpumem-update"
        delete = "If that is intended, delete the test's entry from its baseline file"
    else:
        accept = delete = "If that is intended, list the test in gpumem_unmeasurable, or pass --gpumem-warn"
    if measured.stopped_at and not _is_same_place(measured.stopped_at, stored, reference.is_renamed):
        if not is_update:
            was = f"stopped somewhere else, at {stored}" if stored else "ran to its end"
            text = f"this test was cut short, and its baseline {was}"
            yield from _not_checked(case, text, f"Mend the test, or raise --gpumem-values. {accept}")
        return
    for key in comparison.idle or (key for key in comparison.missing if key.process):
        text = f"{in_words(key)} has a baseline and allocated nothing"
        yield from _not_checked(case, text, f"Did its work run somewhere else? {delete}")
    for key in (key for key in comparison.missing if KINDS[key.kind].is_in_body and not key.process):
        if not is_update:
            yield from _not_checked(case, f"{in_words(key)} has a baseline and did not run", accept)


def _is_same_place(now: str, stored: str | None, is_renamed: bool) -> bool:
    """The file may have moved, and the statement may have been reformatted."""

    def key(place: str) -> tuple[str, str]:
        function, _, statement = place.partition("::")[2].partition(": ")
        return "" if is_renamed else function, "".join(statement.replace("'", '"').split()).replace(",)", ")")

    return stored is not None and key(now) == key(stored)


def _not_checked(case: Case, text: str, remedy: str, figure: Figure = "peak") -> Iterator[Finding]:
    reference = case.reference
    yield "unmeasured"
    if reference.is_known_unmeasurable or reference.policy.warn:
        yield Note("unused-baseline", text)
    else:
        yield Problem("unmeasured", f"{text}. {remedy}", figure)


def _fails(
    reference: Reference, text: str, status: Status = "unmeasured", *, figure: Figure = "peak"
) -> Iterator[Problem]:
    if not reference.policy.warn:
        yield Problem(status, text, figure)


CHECKS: tuple[Callable[[Case], Iterator[Finding]], ...] = (
    _out_of_memory,
    _growth,
    _budgets,
    _fits,
    _no_baseline,
    _baseline,
    _ended_set_ups,
    _setup_errors,
    _unknown_figures,
    _unused_budgets,
    _unused_baseline,
)
