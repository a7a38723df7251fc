"""One test, from its set-up to its row in the reports: record, then `Measured`, then judge."""

from collections.abc import Sequence
from shlex import join
from typing import Any

import pytest
from msgspec import to_builtins
from msgspec.structs import replace

from pytest_gpumem.analysis.excerpt import excerpt
from pytest_gpumem.capture import randomness
from pytest_gpumem.capture.bindings import calls
from pytest_gpumem.errors import GpumemError
from pytest_gpumem.gate.baselines.reading import BaselineFile
from pytest_gpumem.gate.baselines.store import key_of
from pytest_gpumem.gate.checks import Reference, Verdict, judge
from pytest_gpumem.gate.hints import find_hints
from pytest_gpumem.gate.results import Budgets, Outcome, Problem, Result, Violation, measured_fields
from pytest_gpumem.measuring import explaining
from pytest_gpumem.measuring.body import Body
from pytest_gpumem.measuring.measured import (
    FIGURES,
    Ending,
    FailedRequest,
    Figure,
    Growth,
    Holder,
    LeftBehind,
    Measured,
    without_unreleased,
)
from pytest_gpumem.notes import Note
from pytest_gpumem.plugin import compat
from pytest_gpumem.plugin.context import RunContext
from pytest_gpumem.plugin.keys import asked_key, gate_failure, is_gate_failure, name_of, path_of
from pytest_gpumem.plugin.settings import Marking, read_markers
from pytest_gpumem.report import kept_traces
from pytest_gpumem.report.failure import failure_text, problem_text

_LATE_MARKER = Note(
    "late-marker", "not measured: its marker came after the body had begun; use a decorator or a fixture"
)
_OUTSIDE_ROOTDIR = Note("outside-rootdir", "no baseline: the test's file is outside the rootdir")


class GrowthError(AssertionError):
    growth: Growth


def is_about_memory(error: BaseException | None) -> bool:
    grew = any(isinstance(cause, GrowthError) for cause in explaining.causes_of(error))
    return grew or explaining.out_of_memory_in(error) is not None


class MeasuredTest:
    """Every test has one. Only a test that is to be measured gets a `body`."""

    def __init__(self, item: pytest.Item, context: RunContext, left_behind: list[LeftBehind]) -> None:
        self.item = item
        self.body: Body | None = None
        self.in_body = False
        self.ending: Ending = "completed"
        self.outcome: Outcome = "passed"
        self._context, self._settings = context, context.settings
        self._left_behind = left_behind
        self._path, self._name = path_of(item), name_of(item)
        compared = self._settings.policy.uses_baselines and self._path is not None
        self._policy = self._settings.policy._replace(uses_baselines=compared)
        key = key_of(context.run.platform, self._path or "")
        self._stored = context.baselines.file(key) if compared else BaselineFile()
        self._marking = Marking(None, {})
        self._references = compat.FixtureRefs(item)
        self._random_state = randomness.fingerprints() if self._settings.seed is None else None
        self._notes: list[Note] = []
        self._objections: list[str] = []
        self._out_of_memory: FailedRequest | None = None
        self._holders: list[Holder] = []
        self._figures_hold = True
        self._settled = False
        self._raised: set[Figure] = set()
        """The figures for which the gate has failed the test."""

    def begin_body(self) -> None:
        __tracebackhide__ = True
        context = self._context
        if self._is_wanted():
            if context.kind == "cpu" and context.run.threads is None and callable(calls.cpu_threads):
                context.run.threads = calls.cpu_threads()  # by now, fixtures have set it
            self._references.begin_body()
            self.body = Body(context.kind, context.record_options, context.finder, self._ignored())
        elif self._objections:
            self._fail_if_due("peak")
        self.in_body = True

    def check_growth(self, growth: Growth) -> None:
        __tracebackhide__ = True
        assert self.body is not None
        for problem in judge(Measured({}, growth=[growth]), Reference(Budgets())).problems:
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
        body, self.in_body = self.body, False
        if body is not None:
            body.stop()
        wanted = self._is_wanted()
        self._figures_hold &= wanted
        if wanted and body is None and error is None:
            self._notes.append(_LATE_MARKER)
        if body is not None:
            body.read(self._ignored())
        if error is not None:
            self.record_ending(error, "call")
        if body is not None and (self.ending != "completed" or not body.scope.has_survivors()):
            self._close(settled=self.ending == "completed")
        self._fail_if_due("peak")

    def settle(self) -> None:
        """After the function-scoped fixtures are gone, and before any wider one is."""
        body = self.body
        if body is None or not body.is_recording:
            return
        body.scope.settle(self._references.let_go)
        self._references.give_back()
        self._close(settled=True)
        if not self._policy.update and any(each.figure == "unreleased" for each in self._judge().violations):
            stored = self._stored.entries.get(self._name)
            roots = compat.holder_roots(self.item)
            self._holders = explaining.holders_of(body, roots, stored.unreleased_sites if stored else {})

    def end_teardown(self) -> None:
        """Raises the gate's failure, if there is one that it has not raised yet."""
        __tracebackhide__ = True
        self.settle()
        if self.body is not None and not (self._policy.strict and not self._policy.warn):
            for note in self._judge().notes if self._marking.keywords or self.body.region_budgets else ():
                if note.kind == "unused-peak-budget":
                    self._warn(note.text)
        self._fail_if_due(*FIGURES)

    def end_early(self, error: BaseException, when: str) -> None:
        """In set-up or teardown. Raises the gate's failure, if this ending is one."""
        __tracebackhide__ = True
        self.record_ending(error, when)
        self._fail_if_due("peak")

    def record_ending(self, error: BaseException | None, when: str) -> None:
        """The test has failed or skipped."""
        if is_gate_failure(error):
            return
        if self.ending == "completed":
            self.ending = "failed"
        if self.body is not None and not self.in_body:
            self._close(settled=self._settled)
        if not isinstance(error, Exception) or type(error).__name__ == "SkipTest":
            return
        for cause in explaining.causes_of(error):
            if isinstance(cause, GrowthError) and self.body and cause.growth not in self.body.growth:
                self.body.growth.append(cause.growth)
        cause_of_it = explaining.out_of_memory_in(error)
        if cause_of_it is not None and self._out_of_memory is None and self._is_wanted():
            body = self.body if when == "call" and not self.in_body else None
            finder = self._context.finder
            self._out_of_memory = explaining.failed_request(cause_of_it, body, finder, self._left_behind)
            self.item.add_report_section(when, "gpumem", problem_text(self._judge().problems[0]))

    def mark_unmeasurable(self, why: Note, *, figures_hold: bool) -> None:
        """A dry run is to blame for how the test ends. Its peak so far counts if `figures_hold`."""
        self._figures_hold &= figures_hold
        if self.ending == "completed":
            self.ending = "unmeasurable"
            self._notes.insert(0, why)

    def payload(self, report: pytest.TestReport) -> dict[str, Any]:
        """Plain data for the ReportPlugin. Function-scoped mocks are off by now."""
        settings, body, traces = self._settings, self.body, None
        payload = {"run": to_builtins(self._context.run), "has_baseline": self._name in self._stored.entries}
        if not self._has_row():
            return payload
        reported = (
            settings.json or settings.html or settings.traces or self._policy.update or self._policy.ratchet
        )
        measured = self._measure(with_sites=bool(reported))
        verdict, detail = self._judge(measured), None
        if verdict.violations and not reported:
            verdict = self._judge(measured := self._measure(with_sites=True))
        if body is not None and measured.total.allocations and self.ending != "unmeasurable":
            failing = verdict.violations or verdict.problems
            if settings.html or (settings.json and (settings.operators or failing)):
                detail = explaining.picture_of(body)
            if settings.traces:
                traces = kept_traces.pack(excerpt(explaining.finished_trace(body), body.scope.profiles()))
        result = self._result(measured, verdict, detail)
        for properties in (self.item.user_properties, report.user_properties):
            others = [each for each in properties if not each[0].startswith("gpumem_")]  # from a rerun
            properties[:] = others + self._junit_properties(result)
        return {**payload, "result": to_builtins(result), "traces": traces}

    def _is_wanted(self) -> bool:
        """Read the markers again each time, since fixtures and the body can add some."""
        try:
            self._marking = read_markers(self.item)
        except GpumemError as error:
            if str(error) not in self._objections:
                self._objections.append(str(error))
                self._notes += [Note("bad-marker", str(error))] * self._policy.warn
            return False
        if self._marking.wanted is None:
            return self._settings.policy.uses_baselines or asked_key in self.item.stash
        return self._marking.wanted

    def _ignored(self) -> Sequence[str]:
        return tuple(dict.fromkeys(self._settings.limits.ignore + self._marking.keywords.get("ignore", ())))

    def _has_row(self) -> bool:
        """One that ended by itself has none, unless memory was the cause or the gate failed it too."""
        if self._raised or self._out_of_memory or (self.body and self.body.growth):
            return True
        if self.ending == "completed":
            return bool(self._notes or (self.body and self._figures_hold))
        return self.ending == "unmeasurable"

    def _close(self, *, settled: bool) -> None:
        assert self.body is not None
        self._settled = settled
        self.body.close()

    def _measure(self, *, with_sites: bool = False) -> Measured:
        measured = Measured(None)
        if self.body is not None and self._figures_hold and not self.body.is_running:
            measured = self.body.measured(with_sites=with_sites)
            if not self._settled or self.ending != "completed":
                measured = without_unreleased(measured)
        outside = self._path is None and self._settings.policy.uses_baselines
        notes = [*self._notes, *[_OUTSIDE_ROOTDIR] * outside, *measured.notes]
        return replace(measured, ending=self.ending, out_of_memory=self._out_of_memory, notes=notes)

    def _reference(self, measured: Measured) -> Reference:
        keywords = self._marking.keywords
        limits = self._settings.limits._replace(**keywords)
        regions = self.body.region_budgets if self.body and measured.regions else {}
        return Reference(
            Budgets(limits.max_peak, limits.max_leak, regions),
            self._stored.entries.get(self._name),
            limits.tolerance,
            self._policy,
            frozenset(name for name, value in keywords.items() if value is not None),
            self._context.run.device,
            tuple(self._objections),
            any(
                map(self._settings.unmeasurable.fullmatch, (self.item.nodeid, f"{self._path}::{self._name}"))
            ),
        )

    def _judge(self, measured: Measured | None = None) -> Verdict:
        measured = measured or self._measure()
        return judge(measured, self._reference(measured))

    def _result(self, measured: Measured, verdict: Verdict, detail: dict[str, Any] | None = None) -> Result:
        reference, run, hints = self._reference(measured), self._context.run, []
        if verdict.violations:
            drew = self._random_state is not None and randomness.drew_since(self._random_state)
            hints = find_hints(
                self._name,
                verdict.violations,
                self._holders,
                self._stored.origin,
                run,
                drew_unseeded=drew,
                baseline_read_unknown=reference.baseline is not None and reference.baseline.read_unknown,
            )
        return Result(
            nodeid=self.item.nodeid,
            path=self._path,
            name=self._name,
            platform=run.platform,
            **measured_fields(measured),
            status=verdict.status,
            outcome=self.outcome,
            baseline=reference.baseline,
            tolerance=reference.tolerance.text,
            budgets=reference.budgets,
            notes=[note.text for note in verdict.notes],
            note_kinds=[note.kind for note in verdict.notes],
            hints=hints,
            violations=verdict.violations,
            problems=verdict.problems,
            holders=self._holders,
            detail=detail,
        )

    def _fail_if_due(self, *figures: Figure) -> None:
        """A test that has failed by itself keeps its own failure."""
        __tracebackhide__ = True

        def due(verdict: Verdict) -> list[Violation | Problem]:
            failing = verdict.failing(self._policy)
            return [each for each in failing if each.figure in figures and each.figure not in self._raised]

        if self.ending == "failed" or not (self._has_row() or self._objections) or not due(self._judge()):
            return
        verdict = self._judge(measured := self._measure(with_sites=True))
        findings, context = due(verdict), self._context
        self._raised.update(each.figure for each in findings)
        selector = f"{context.path_to_type(self.item.path)}::{self._name}"
        command = join(["pytest", "--gpumem-update", *context.update_options, selector])
        raise gate_failure(failure_text(self._result(measured, verdict), findings, command)) from None

    def _warn(self, text: str) -> None:
        try:
            self.item.warn(pytest.PytestWarning(f"gpumem: {self._name} {text}"))
        except pytest.PytestWarning:
            self._objections.append("warnings are errors here, and a max_peak had nothing to check")

    def _junit_properties(self, result: Result) -> list[tuple[str, object]]:
        figures = {
            name: getattr(result, name)
            for name in ("peak", "unreleased", "allocations", "status", "platform")
        }
        if result.baseline is not None:
            figures["baseline_peak"] = result.baseline.peak
        if self._context.run.dry_run is not None:
            figures["dry_run"] = self._context.run.dry_run
        return [(f"gpumem_{name}", "?" if value is None else value) for name, value in figures.items()]


test_key = pytest.StashKey[MeasuredTest]()
