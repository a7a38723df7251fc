"""A dry run's part in a test: a budget, notes on what is doubtful, a skip if it is to blame."""

from collections.abc import Generator
from traceback import walk_tb
from typing import Any

import pytest

from pytest_gpumem import dryrun
from pytest_gpumem.capture.recorder import Mark
from pytest_gpumem.dryrun import values
from pytest_gpumem.measuring.incidents import SHARED, Incidents
from pytest_gpumem.measuring.measured import Incident
from pytest_gpumem.measuring.measurement import Measurement
from pytest_gpumem.notes import Note
from pytest_gpumem.plugin import compat
from pytest_gpumem.plugin.context import RunContext
from pytest_gpumem.plugin.keys import is_gate_failure
from pytest_gpumem.plugin.measured_test import MeasuredTest, is_about_memory, test_key

_NOT_FAILURES = (pytest.skip.Exception, pytest.xfail.Exception, pytest.exit.Exception, KeyboardInterrupt)
_RANDOM = "dry run: this test drew random numbers. They repeat with the seed, and are not those of a GPU."


class DryRunPlugin:
    """Its wrappers are inside the MeasuringPlugin's, which so sees only the endings that are left."""

    def __init__(self, context: RunContext) -> None:
        self._budget = context.run.values or 0
        self._test: MeasuredTest | None = None
        self._incidents = Incidents(context.finder, self._mark)
        self._of_fixtures: dict[str, dict[str, Incident]] = {}
        self._excuse: Note | None = None
        self._figures_read_before = 0
        self._incidents.wants_each_read = self._has_read_figures
        self._incidents.begin()

    def _mark(self) -> Mark | None:
        body = self._test and self._test.body
        return body.recorder.mark() if body and body.is_running else None

    def _has_read_figures(self) -> bool:
        return Measurement._times_read > self._figures_read_before

    def _first(self) -> dict[str, Incident]:
        """By the runtime's kind, with those of the test's children."""
        children = self._test and self._test.body and self._test.body.scope.children
        return {**(children.incidents if children else {}), **self._incidents.first}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        with values.account(self._budget):
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, object, object]:
        """A wider fixture's incidents are those of every test that uses it, not only of the first."""
        __tracebackhide__ = True
        self._excuse, self._incidents.reading_lines = None, set()
        self._figures_read_before = Measurement._times_read
        earlier: dict[str, Incident] = {}
        for name in getattr(item, "fixturenames", ()):
            earlier = {**self._of_fixtures.get(name, {}), **earlier}
        self._incidents.begin(earlier)
        return (yield from self._excusing(item))

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if fixturedef.scope == "function":
            return (yield)
        with self._incidents.apart() as own, values.account(self._budget):
            self._of_fixtures[fixturedef.argname] = own
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        __tracebackhide__ = True
        try:
            returned = yield from self._excusing(item, ends_body=True)
            errors, body = compat.unittest_errors(item), item.stash[test_key].body
            # A library may have swallowed a refusal, or a subtest been skipped for it.
            if skip := self._skip_for(errors[0].value) if errors else body and self._skip_for(None):
                errors.clear()
                raise skip
            return returned
        finally:
            if body := item.stash[test_key].body:
                body.notes += self._incidents.notes(body.scope)
                item.stash[test_key].counted_workspaces = "workspace" in self._first()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, object, object]:
        __tracebackhide__ = True
        try:
            return (yield from self._excusing(item))
        finally:
            self._test = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """A subtest's failure reaches no other hook."""
        in_subtest = self._test is not None and self._test.in_body
        if in_subtest and call.excinfo and (skip := self._skip_for(call.excinfo.value)):
            try:
                raise skip
            except pytest.skip.Exception:
                call.excinfo = pytest.ExceptionInfo.from_current()
        report = yield
        by_itself = report.failed and call.excinfo and not is_gate_failure(call.excinfo.value)
        if by_itself and (doubts := self._doubts_of_a_failure()):
            report.sections.append(("gpumem", "\n".join(doubts)))
        return report

    def _doubts_of_a_failure(self) -> list[str]:
        first = self._first()
        doubts = [_RANDOM] * ("random" in first) + [f"{SHARED.text}."] * ("doubt" in first)
        if read := first.get("read"):
            doubts.append(f"dry run: this test read an unknown value {read.place}: {read.text}.")
        return doubts

    def pytest_unconfigure(self) -> None:
        dryrun.watch(None)

    def _excusing(self, item: pytest.Item, *, ends_body: bool = False) -> Generator[None, object, object]:
        __tracebackhide__ = True
        test = self._test = item.stash[test_key]
        try:
            try:
                return (yield)
            finally:
                if ends_body and test.body:
                    test.body.stop()  # which has the children report
        except BaseException as error:
            if skip := self._skip_for(error):
                raise skip from None
            raise

    def _skip_for(self, error: BaseException | None) -> BaseException | None:
        """The skip to end with, if the dry run is to blame and not the test."""
        if isinstance(error, _NOT_FAILURES) or type(error).__name__ == "SkipTest" or self._test is None:
            return None
        first = self._first()
        refused, read = first.get("endless") or first.get("unmodelled"), first.get("read")
        if refused:
            self._excuse = Note(
                "not-modelled", f"dry run: {refused.text} is not modelled (reached {refused.place})"
            )
        elif error is not None and read and self._a_wrong_value_may_cause(error):
            text = f"dry run: failed after reading an unknown value {read.place}: {read.text}"
            self._excuse = Note("failed-after-read", text)
        elif error is not None or self._excuse is None:
            return None
        # After a loop that a GPU would have ended, no figure is true.
        self._test.mark_unmeasurable(self._excuse, figures_hold="endless" not in first)
        return compat.skip_at_test(f"gpumem {self._excuse.text}")

    def _a_wrong_value_may_cause(self, error: BaseException) -> bool:
        if isinstance(error, AssertionError) and self._has_read_figures():
            lines = ((frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__))
            return not is_about_memory(error) and not self._incidents.reading_lines.isdisjoint(lines)
        is_typo = type(error) in (NameError, ImportError, ModuleNotFoundError) or (
            isinstance(error, AttributeError) and error.obj is not None
        )
        return not is_typo and not is_about_memory(error)
