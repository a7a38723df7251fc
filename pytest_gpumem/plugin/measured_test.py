"""One test, from its set-up to its row in the reports: record, then `Measured`, then judge."""

from collections.abc import Sequence
from enum import IntEnum
from shlex import join
from typing import Any, NamedTuple

import pytest
from msgspec import to_builtins
from msgspec.structs import replace

from pytest_gpumem.capture import randomness, sharing
from pytest_gpumem.capture.bindings import calls
from pytest_gpumem.errors import GpumemError
from pytest_gpumem.gate.budgets import Limits
from pytest_gpumem.gate.checks import Reference, Verdict, in_words, judge
from pytest_gpumem.gate.formats import baseline_of, fixture_row, row_fields
from pytest_gpumem.gate.hints import differences_from, find_hints
from pytest_gpumem.gate.results import Budgets, Outcome, Problem, Result, Violation, package_versions
from pytest_gpumem.gate.trends import problems_of
from pytest_gpumem.measuring import explaining
from pytest_gpumem.measuring.body import Body
from pytest_gpumem.measuring.measured import (
    BODY,
    Ending,
    FailedRequest,
    Footprint,
    Growth,
    Holder,
    LeftBehind,
    Measured,
    Part,
    Scaling,
    without_unreleased,
)
from pytest_gpumem.notes import Note
from pytest_gpumem.plugin import compat, debug
from pytest_gpumem.plugin.context import RunContext, edited_key
from pytest_gpumem.plugin.fixtures import LiveFixtures, UsedFixtures
from pytest_gpumem.plugin.keys import asked_key, gate_failure, is_gate_failure, name_of, path_of, selector_of
from pytest_gpumem.plugin.settings import Marking, read_markers
from pytest_gpumem.report import kept_traces
from pytest_gpumem.report.causes import ReportedCauses
from pytest_gpumem.report.failure import failure_text, problem_text, short_failure_text

_LATE_MARKER = Note(
    "late-marker", "not measured: its marker came after the test had begun; use a decorator or a fixture"
)
_NEED_MORE_THAN_SITES = {"reserved_peak", "workspace", "total_peak"}
_SKIPPED = Note("skipped", "it skipped itself, and is checked up to there")
_OUTSIDE_ROOTDIR = Note("outside-rootdir", "no baseline: the test's file is outside the rootdir")


class GrowthError(AssertionError):
    growth: Growth | Scaling


def is_about_memory(error: BaseException | None) -> bool:
    grew = any(isinstance(cause, GrowthError) for cause in explaining.causes_of(error))
    return grew or explaining.out_of_memory_in(error) is not None


class Phase(IntEnum):
    SET_UP = 0
    BODY = 1
    AFTER_BODY = 2
    """Its peak is known, and the recording may go on for the frees of what is still alive."""
    RELEASED = 3
    """Its `unreleased` is known too."""


class Judged(NamedTuple):
    measured: Measured
    reference: Reference
    verdict: Verdict


class MeasuredTest:
    """Every test has one. Only a test that is to be measured gets a `body`.

    It is judged after its call, on all but `unreleased`, and again after its teardown if anything changed.
    """

    def __init__(
        self,
        item: pytest.Item,
        context: RunContext,
        fixtures: LiveFixtures,
        left_behind: list[LeftBehind],
        reported: ReportedCauses,
    ) -> None:
        self.item = item
        self.phase = Phase.SET_UP
        self.body: Body | None = None
        self.ending: Ending = "completed"
        self.outcome: Outcome = "passed"
        self._context, self._settings = context, context.settings
        self._left_behind, self._reported = left_behind, reported
        self._path, self._name = path_of(item), name_of(item)
        compared = self._settings.policy.uses_baselines and self._path is not None
        self._policy = self._settings.policy._replace(uses_baselines=compared)
        self._stored = context.baseline_of(item)
        self._baseline = baseline_of(self._stored.entry) if self._stored.entry else None
        self.fixtures = UsedFixtures(fixtures, item, self._baseline)
        self._marking = Marking(None, {})
        self._references = compat.FixtureRefs(item)
        self._random_state = randomness.fingerprints() if self._settings.seed is None else None
        self._notes: list[Note] = []
        self._setup_errors: list[str] = []
        self._stopped_at: str | None = None
        self._error: BaseException | None = None
        self._out_of_memory: FailedRequest | None = None
        self._holders: list[Holder] = []
        self._figures_hold = True
        self._was_brief = False
        self._judged: Judged | None = None
        """Dropped whenever something changes."""
        self._raised: set[bool] = set()
        """What the gate has failed the test for: True for what is known only after teardown."""

    def begin_setup(self) -> None:
        self.fixtures.live.begin_test(must_fit=self._is_wanted() and bool(self._marking.keywords.get("fits")))

    def begin_body(self) -> None:
        __tracebackhide__ = True
        context = self._context
        if self._is_wanted():
            if context.kind == "cpu" and context.run.threads is None and callable(calls.cpu_threads):
                context.run.threads = calls.cpu_threads()  # by now, fixtures have set it
            self._references.begin_body()
            older = self.fixtures.parts, self.fixtures.live.older_gaps()
            self.body = Body(context.kind, context.record_options, context.finder, self.ignored(), *older)
            self.body.part.fixture_blocks = self.fixtures.own_blocks()
            self.body.part.older_blocks = self.fixtures.all_blocks
        else:
            sharing.stop_between_measurements()
            self._fail_if_due()
        self.phase = Phase.BODY

    def check_growth(self, growth: Growth | Scaling) -> None:
        __tracebackhide__ = True
        assert self.body is not None
        for problem in problems_of(growth):
            if self._policy.warn:
                self.body.growth.append(growth)
                return
            # It counts only if it ends the test, which may expect it.
            error = GrowthError(f"gpumem: {problem_text(problem)}")
            error.growth = growth
            raise error

    def end_body(self, error: BaseException | None) -> None:
        """Raises the gate's failure, if the peak is one."""
        __tracebackhide__ = True
        body, self.phase, self._judged = self.body, Phase.AFTER_BODY, None
        if body is not None:
            body.stop()
        wanted = self._is_wanted()
        self._figures_hold &= wanted
        if wanted and body is None and error is None:
            self._notes.append(_LATE_MARKER)
        if body is not None:
            body.read(self.ignored())
        if error is not None:
            self.record_ending(error, "call")
        if body and self.ending != "completed":
            body.close()
        elif body and not body.holds_memory():
            body.close()
            self.phase = Phase.RELEASED
        self._fail_if_due()

    def collect_garbage(self) -> None:
        """After the function-scoped fixtures are gone and before any wider one is, and again at the end."""
        body = self.body if self.body and self.body.is_recording else None
        if body is not None:
            body.part.collect_garbage(self._references.drop_pytest_refs)
            body.find_graph_pools_kept()
            self._references.restore_pytest_refs()
            body.close()
            self.phase = Phase.RELEASED
        if self.ending != "completed" and self.outcome != "failed":
            # A skip's or an xfail's traceback holds the test's fixtures, which would look like their leak.
            compat.drop_last_error()
            for cause in explaining.causes_of(self._error) if self.fixtures.used() else ():
                compat.clear_locals(cause)
        self._error = None
        has_failed = self.ending != "completed" and self.outcome == "failed"
        ended = self.fixtures.collect_garbage(self._references, has_failed=has_failed)
        if body or ended:
            self._judged = None
        leaking = [fixture for fixture in ended if fixture.unreleased]
        if self._policy.update or not (leaking or (body and body.part.has_survivors())):
            return
        # What holds a leak may be a wider fixture, which is about to go.
        violations = self._judge().verdict.violations
        over = {each.key.own for each in violations if each.figure == "unreleased"}
        if not over or self._reported.is_known(self.item.nodeid, violations):
            return
        roots = compat.holder_roots(self.item)
        if body is not None and BODY in over:
            expected = self._stored.entry.unreleased_sites if self._stored.entry else {}
            self._holders = explaining.holders_of(body, roots, expected)
        for fixture in (fixture for fixture in leaking if fixture.key in over):
            self._holders += fixture.memory.holders(roots)

    def end_teardown(self) -> None:
        """Raises the gate's failure, if there is one that it has not raised yet."""
        __tracebackhide__ = True
        self.collect_garbage()
        has_budget = self.body is not None and (self._marking.keywords or self.body.region_budgets)
        if has_budget and not (self._policy.strict and not self._policy.warn):
            for note in self._judge().verdict.notes:
                if note.kind == "unused-peak-budget":
                    self._warn(note.text)
        self._fail_if_due(after_teardown=True)

    def end_early(self, error: BaseException, when: str) -> None:
        """In set-up or teardown. Raises the gate's failure, if this ending is one."""
        __tracebackhide__ = True
        self.record_ending(error, when)
        if when == "teardown":
            self.outcome = "failed" if self.ending == "failed" else self.outcome
            self.collect_garbage()
        self._fail_if_due()

    def record_ending(self, error: BaseException | None, when: str) -> None:
        """The test has failed or skipped."""
        if is_gate_failure(error):
            return
        is_skip = isinstance(error, pytest.skip.Exception) or type(error).__name__ == "SkipTest"
        self._judged, self._error = None, error
        if self.ending == "completed":
            self.ending = "skipped" if is_skip else "failed"
        if self.body is not None and self.phase != Phase.BODY:
            self.body.close()
        if is_skip or not isinstance(error, Exception):
            return
        for cause in explaining.causes_of(error):
            if isinstance(cause, GrowthError) and self.body and cause.growth not in self.body.growth:
                self.body.growth.append(cause.growth)
        cause_of_it = explaining.out_of_memory_in(error)
        if cause_of_it is not None and self._out_of_memory is None and self._is_wanted():
            body = self.body if when == "call" and self.phase != Phase.BODY else None
            finder = self._context.finder
            self._out_of_memory = explaining.failed_request(cause_of_it, body, finder, self._left_behind)
            self.item.add_report_section(when, "gpumem", problem_text(self._judge().verdict.problems[0]))

    def end_by_dry_run(self, why: Note, stopped_at: str | None, *, figures_hold: bool) -> None:
        """It is cut short at `stopped_at`, or else unmeasurable. Its peak so far counts if `figures_hold`."""
        self._figures_hold &= figures_hold
        self._judged = None
        if self.ending == "completed":
            self.ending, self._stopped_at = "cut-short" if stopped_at else "unmeasurable", stopped_at
            self._notes.insert(0, why)

    def payload(self) -> dict[str, Any]:
        """Plain data for the ReportPlugin. Function-scoped mocks are off by now."""
        settings, body, traces, detail = self._settings, self.body, None, None
        payload = {"run": to_builtins(self._context.run), "has_baseline": self._baseline is not None}
        wide = (each.memory.parts() for each in self.fixtures.ended if each.is_wide)
        payload["ended_fixtures"] = [to_builtins(fixture_row(each)) for each in wide]
        if not self._has_row():
            debug.log.debug("%s: has no row (%s)", self.item.nodeid, self.ending if body else "not measured")
            return payload
        measured, _, verdict = judged = self._judge()
        if body is not None and measured.total().allocations and self.ending != "unmeasurable":
            failing = (verdict.violations and not self._was_brief) or verdict.problems
            if settings.html or (settings.json and (settings.operators or failing)):
                detail = explaining.picture_of(body)
            if settings.traces:
                traces = kept_traces.pack(explaining.finished_trace(body), body.part.profiles())
        result = self._result(judged, detail)
        debug.log_result(result, self.ending, body)
        return {**payload, "result": to_builtins(result), "traces": traces}

    def _is_wanted(self) -> bool:
        """Read the markers again each time, since fixtures and the body can add some."""
        try:
            self._marking = read_markers(self.item)
        except GpumemError as error:
            if str(error) not in self._setup_errors:
                self._setup_errors.append(str(error))
                if self._policy.warn:
                    self._notes.append(Note("bad-marker", str(error)))
            return False
        if self._marking.wanted is None:
            return self._settings.policy.uses_baselines or asked_key in self.item.stash
        return self._marking.wanted

    def is_left_alone(self) -> bool:
        return not self._is_wanted() and self._marking.wanted is not None

    def ignored(self) -> Sequence[str]:
        return tuple(dict.fromkeys(self._settings.limits.ignore + self._marking.keywords.get("ignore", ())))

    def _has_row(self) -> bool:
        """One that failed or skipped has none, unless memory was the cause or the gate failed it."""
        if self._raised or self._out_of_memory or (self.body and self.body.growth):
            return True
        if self.ending == "completed" and (self._notes or (self.body and self._figures_hold)):
            return True
        if self.ending in ("cut-short", "unmeasurable"):
            return True
        is_judged = self.fixtures.ended_wide() or (self.ending == "skipped" and self._is_wanted())
        return bool(is_judged and self._due(self._judge().verdict.violations))

    def _due(self, findings: Sequence[Violation | Problem]) -> list[Violation | Problem]:
        """A test that has failed by itself, or is left alone, can only add a wider fixture's leak."""
        if self.ending != "failed":
            return list(findings)
        ended = {key for parts, _ in self.fixtures.ended_wide() for key in parts}
        leaks = (each for each in findings if isinstance(each, Violation) and each.figure == "unreleased")
        return [each for each in leaks if each.key in ended]

    def _judge(self) -> Judged:
        """Sites take time to find, so they wait for a violation, or for the last verdict of a report."""
        if self._judged is None:
            settings, policy = self._settings, self._policy
            reported = settings.json or settings.html or settings.traces or policy.update or policy.ratchet
            is_last = self.body is None or not self.body.is_recording
            measured = self._measure(with_sites=bool(reported and is_last))
            reference = self._reference(measured)
            verdict = judge(measured, reference)
            if verdict.violations:
                figures = {each.figure for each in verdict.violations}
                with_waste = any(
                    each.baseline is None for each in verdict.violations
                ) or not figures.isdisjoint(_NEED_MORE_THAN_SITES)
                measured = self._measure(with_sites=True, with_waste=with_waste)
                verdict = judge(measured, reference)
            self._judged = Judged(measured, reference, verdict)
        return self._judged

    def _measure(self, *, with_sites: bool, with_waste: bool = False) -> Measured:
        body, fixtures = self.body, self.fixtures.parts(with_sites=with_sites, with_waste=with_waste)
        if body is not None and self._figures_hold and not body.is_running:
            own = body.parts(with_sites=with_sites, with_waste=with_waste)
        elif self.phase == Phase.SET_UP and self.ending in ("skipped", "cut-short") and self._is_wanted():
            own = {BODY: Part({}, footprint=Footprint())}
        else:
            own, fixtures = {BODY: Part(None)}, {}
        # A baseline that saw every thread would take the profiler's partial figures for an improvement.
        is_partial = any(note.kind == "other-threads-ran" for note in own[BODY].notes)
        if is_partial and self._baseline and self._stored.origin.recorder == "tracker":
            own, fixtures = {BODY: Part(None, notes=own[BODY].notes)}, {}
        if self.phase != Phase.RELEASED or self.ending != "completed":
            own = {key: without_unreleased(part) if key.own == BODY else part for key, part in own.items()}
        if not self.fixtures.live.are_measured:
            own[BODY] = replace(own[BODY], footprint=None)
        notes = [*self._notes, *own[BODY].notes]
        if self._path is None and self._settings.policy.uses_baselines:
            notes.insert(len(self._notes), _OUTSIDE_ROOTDIR)
        unknown = (
            (key, part.notes[-1]) for key, part in fixtures.items() if part.devices is None and part.notes
        )
        notes += (Note(note.kind, f"{in_words(key)}: {note.text}") for key, note in unknown)
        if self.ending == "skipped":
            notes.insert(0, _SKIPPED)
        parts = fixtures | own
        allocates = any(part.total.allocations for part in parts.values())
        if self._stored.note and self.ending in ("completed", "cut-short") and allocates:
            notes.append(self._stored.note)
        growth = list(body.growth) if body else []
        return Measured(parts, self.ending, self._stopped_at, growth, self._out_of_memory, notes)

    def _reference(self, measured: Measured) -> Reference:
        keywords, baseline = self._marking.keywords, self._baseline
        limits = self._settings.limits._replace(**keywords)
        regions = self.body.region_budgets if self.body and self._figures_hold else {}
        if self._marking.wanted is False:
            limits, baseline = Limits(tolerance=limits.tolerance), None
        if self._stored.renamed_from and not any(part.total.allocations for part in measured.parts.values()):
            baseline = None  # such a test never had an entry, so it need not be the one that has gone
        if baseline and any(part.total.compiler_kept for part in measured.parts.values()):
            baseline = baseline._replace(all_compiler_kept=self._context.all_compiler_kept)
        if baseline and self._settings.against:
            baseline = baseline._replace(edited=self.item.config.stash.get(edited_key, []))
        names = self.item.nodeid, f"{self._path}::{self._name}"
        return Reference(
            Budgets(limits.max_peak, limits.max_leak, regions, *limits.fits or ()),
            baseline,
            limits.tolerance,
            self._policy,
            marked=frozenset(name for name, value in keywords.items() if value is not None),
            device=self._context.run.device,
            setup_errors=tuple(self._setup_errors),
            is_known_unmeasurable=self._marking.wanted is False
            or any(map(self._settings.unmeasurable.fullmatch, names)),
            ended=self.fixtures.ended_wide(),
            needs_baseline=self._stored.is_needed,
            is_renamed=self._stored.renamed_from is not None,
            is_stored=not self._settings.against,
        )

    def _result(self, judged: Judged, detail: dict[str, Any] | None = None) -> Result:
        (measured, reference, verdict), run, hints = judged, self._context.run, []
        packages, entry = package_versions(measured.parts), self._stored.entry
        if verdict.violations:
            drew = self._random_state is not None and randomness.drew_since(self._random_state)
            # A peak fails before it is known whether what survived the body will stay.
            may_stay = self.body is not None and self.body.is_recording and self.body.part.has_survivors()
            wide = (key.name for key, each in self.fixtures.used().items() if each.is_wide and may_stay)
            if entry and any(each.baseline is not None for each in verdict.violations):
                hints = differences_from(entry, self._stored.origin, run, packages)
            hints += find_hints(
                self._name,
                verdict.violations,
                self._holders,
                drew_unseeded=drew,
                may_stay_in=next(wide, None),
            )
        return Result(
            nodeid=self.item.nodeid,
            path=self._path,
            name=self._name,
            platform=run.platform,
            **row_fields(measured.parts),
            status=verdict.status,
            outcome=self.outcome,
            judged=self.ending in ("completed", "cut-short")
            or (self.ending == "skipped" and entry is not None),
            stopped_at=self._stopped_at,
            baseline=entry,
            renamed_from=self._stored.renamed_from,
            tolerance=reference.tolerance.text,
            budgets=reference.budgets,
            notes=[note.text for note in verdict.notes],
            note_kinds=[note.kind for note in verdict.notes],
            hints=hints,
            violations=verdict.violations,
            problems=verdict.problems,
            holders=self._holders,
            packages=packages,
            detail=detail,
        )

    def _fail_if_due(self, *, after_teardown: bool = False) -> None:
        # This frame is not hidden, or pytest would add a line to say that all are.
        if not (self._has_row() or self._setup_errors or (after_teardown and self.fixtures.ended_wide())):
            return
        judged, context, phases = self._judge(), self._context, {False, after_teardown} - self._raised
        failing = self._due(judged.verdict.failing(self._policy))
        if not (findings := [each for each in failing if (each.figure == "unreleased") in phases]):
            return
        self._raised.update(each.figure == "unreleased" for each in findings)
        result, violations = self._result(judged), [each for each in findings if isinstance(each, Violation)]
        if violations == findings and (earlier := self._reported.earlier_test(self.item.nodeid, violations)):
            self._was_brief = True
            raise gate_failure(short_failure_text(result, violations, earlier)) from None
        command = ["pytest", "--gpumem-update", *context.update_options]
        if not any(each.fixture for each in violations):  # each test that uses one has its baseline
            command.append(f"{context.path_to_type(self.item.path)}::{selector_of(self.item)}")
        raise gate_failure(
            failure_text(result, findings, None if context.run.against else join(command))
        ) from None

    def _warn(self, text: str) -> None:
        try:
            self.item.warn(pytest.PytestWarning(f"gpumem: {self._name} {text}"))
        except pytest.PytestWarning:
            self._setup_errors.append("warnings are errors here, and a max_peak had nothing to check")
            self._judged = None


test_key = pytest.StashKey[MeasuredTest]()
