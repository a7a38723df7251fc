"""A dry run's part in a test: a budget, notes on what is doubtful, a skip if it is to blame."""

from collections.abc import Generator
from traceback import walk_tb
from types import FrameType
from typing import Any, NamedTuple

import pytest

from pytest_gpumem import dryrun, stdlib
from pytest_gpumem.capture.recorder import Mark, users_stack
from pytest_gpumem.dryrun import values
from pytest_gpumem.measuring.blame import place_of
from pytest_gpumem.measuring.body import Body
from pytest_gpumem.measuring.measurement import Measurement
from pytest_gpumem.notes import Note, NoteKind
from pytest_gpumem.plugin import compat
from pytest_gpumem.plugin.context import RunContext
from pytest_gpumem.plugin.keys import is_gate_failure
from pytest_gpumem.plugin.measured_test import MeasuredTest, is_about_memory, test_key

_NOT_FAILURES = (pytest.skip.Exception, pytest.xfail.Exception, pytest.exit.Exception, KeyboardInterrupt)
_WORKSPACES: dict[str, NoteKind] = {
    "cuDNN": "cudnn-workspace",
    "cuSOLVER": "cusolver-workspace",
    "cuFFT": "cufft-workspace",
}
_SHARED = Note(
    "shared-values",
    "dry run: used an older tensor as it was before a kernel outside torch's operators ran in another "
    "test or fixture. If that kernel wrote to it, its values are out of date",
)
_RANDOM = "dry run: this test drew random numbers. They repeat with the seed, and are not those of a GPU."


class Incident(NamedTuple):
    text: str
    place: str
    mark: Mark | None
    """None if it came before the body."""


class DryRunPlugin:
    """Its wrappers are inside the MeasuringPlugin's, which so sees only the endings that are left."""

    def __init__(self, context: RunContext) -> None:
        self._finder, self._budget = context.finder, context.run.values or 0
        self._test: MeasuredTest | None = None
        self._first: dict[str, Incident] = {}
        """By the runtime's kind."""
        self._of_fixtures: dict[str, dict[str, Incident]] = {}
        self._excuse: Note | None = None
        self._figures_read_before = 0
        self._reading_lines: set[tuple[str, int]] = set()
        """Those of the user's code that have read an unknown value since the test read a figure."""
        self._arm()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        with values.account(self._budget):
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, object, object]:
        """A wider fixture's incidents are those of every test that uses it, not only of the first."""
        __tracebackhide__ = True
        self._first, self._excuse, self._reading_lines = {}, None, set()
        self._figures_read_before = Measurement._times_read
        for name in getattr(item, "fixturenames", ()):
            self._first = {**self._of_fixtures.get(name, {}), **self._first}
        self._arm()
        return (yield from self._excusing(item))

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if fixturedef.scope == "function":
            return (yield)
        outer, self._first = self._first, {}
        self._arm()
        try:
            with values.account(self._budget):
                return (yield)
        finally:
            own = {kind: each._replace(mark=None) for kind, each in self._first.items()}
            self._of_fixtures[fixturedef.argname] = own
            self._first = {**self._first, **outer}

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        __tracebackhide__ = True
        try:
            returned = yield from self._excusing(item)
            errors, body = compat.unittest_errors(item), item.stash[test_key].body
            # A library may have swallowed a refusal, or a subtest been skipped for it.
            if skip := self._skip_for(errors[0].value) if errors else body and self._skip_for(None):
                errors.clear()
                raise skip
            return returned
        finally:
            if body := item.stash[test_key].body:
                body.stop()
                body.notes += self._notes(body)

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
        doubts = [_RANDOM] * ("random" in self._first) + [f"{_SHARED.text}."] * ("doubt" in self._first)
        if read := self._first.get("read"):
            doubts.append(f"dry run: this test read an unknown value {read.place}: {read.text}.")
        return doubts

    def pytest_unconfigure(self) -> None:
        dryrun.watch(None)

    def _excusing(self, item: pytest.Item) -> Generator[None, object, object]:
        __tracebackhide__ = True
        self._test = item.stash[test_key]
        try:
            return (yield)
        except BaseException as error:
            if skip := self._skip_for(error):
                raise skip from None
            raise

    def _skip_for(self, error: BaseException | None) -> BaseException | None:
        """The skip to end with, if the dry run is to blame and not the test."""
        if isinstance(error, _NOT_FAILURES) or type(error).__name__ == "SkipTest" or self._test is None:
            return None
        refused, read = self._first.get("endless") or self._first.get("unmodelled"), self._first.get("read")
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
        self._test.mark_unmeasurable(self._excuse, figures_hold="endless" not in self._first)
        return compat.skip_at_test(f"gpumem {self._excuse.text}")

    def _a_wrong_value_may_cause(self, error: BaseException) -> bool:
        if isinstance(error, AssertionError) and Measurement._times_read > self._figures_read_before:
            lines = ((frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__))
            return not is_about_memory(error) and not self._reading_lines.isdisjoint(lines)
        is_typo = type(error) in (NameError, ImportError, ModuleNotFoundError) or (
            isinstance(error, AttributeError) and error.obj is not None
        )
        return not is_typo and not is_about_memory(error)

    def _arm(self) -> None:
        """Most kinds are reported only once."""
        dryrun.watch(self._on_incident)

    def _on_incident(self, kind: str, text: str) -> None:
        has_read_figures = Measurement._times_read > self._figures_read_before
        if (kind in self._first and not has_read_figures) or (kind == "read" and _is_printing()):
            return
        stack = users_stack(stdlib.get_frame(), self._finder.is_users)
        if kind == "read" and has_read_figures:
            self._reading_lines.update((frame.file, frame.line) for frame in stack)
        if kind not in self._first:
            place, body = place_of(stack, self._finder), self._test and self._test.body
            mark = body.recorder.mark() if body and body.is_running else None
            self._first[kind] = Incident(text, f"at {place}" if place else "on another thread", mark)

    def _notes(self, body: Body) -> list[Note]:
        notes = []
        if read := self._first.get("read"):
            peaks = {device: each.peak_at for device, each in body.scope.profiles().items()}
            text = f"dry run: read an unknown value {read.place}"
            if any(at is not None and (not read.mark or read.mark.on(on) <= at) for on, at in peaks.items()):
                text += f", before the peak, which may differ on a GPU: {read.text}"
                notes.append(Note("read-before-peak", text))
            else:
                notes.append(Note("read-after-peak", f"{text}, after the peak: {read.text}"))
        for library in (library for library in _WORKSPACES if library in self._first):
            text = f"dry run: used {library}, whose workspace is not modelled, so the peak is a lower bound"
            notes.append(Note(_WORKSPACES[library], text))
        return notes + [_SHARED] * ("doubt" in self._first)


def _is_printing() -> bool:
    """A failed assertion prints its tensors, and that must not excuse the failure."""
    frame: FrameType | None = stdlib.get_frame()
    while frame is not None and frame.f_globals.get("__name__") != "torch._tensor_str":
        frame = frame.f_back
    return frame is not None
