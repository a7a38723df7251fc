"""In a dry run, watch for what makes a test's figures doubtful, and skip the tests that it breaks."""

from collections.abc import Generator
from types import FrameType
from typing import Any, NamedTuple

import pytest

from pytest_gpumem import dryrun, stdlib
from pytest_gpumem.analysis.sites import SiteFinder
from pytest_gpumem.capture.recorder import Mark, users_stack
from pytest_gpumem.measuring.blame import place_of
from pytest_gpumem.measuring.body import Body
from pytest_gpumem.notes import Note
from pytest_gpumem.plugin import compat
from pytest_gpumem.plugin.measured_test import MeasuredTest, is_about_memory, test_key

_NOT_FAILURES = (pytest.skip.Exception, pytest.xfail.Exception, pytest.exit.Exception, KeyboardInterrupt)
_CUDNN = Note(
    "cudnn-workspace", "dry run: used cuDNN, whose workspace is not modelled, so the peak is a lower bound"
)


class Incident(NamedTuple):
    call: str
    place: str
    mark: Mark | None
    """None if it came before the body."""


class DryRunPlugin:
    """Its wrappers are inside the MeasuringPlugin's, which so sees only the endings that are left."""

    def __init__(self, finder: SiteFinder) -> None:
        self._finder = finder
        self._test: MeasuredTest | None = None
        self._first: dict[str, Incident] = {}
        """By the runtime's kind."""
        self._of_fixtures: dict[str, dict[str, Incident]] = {}
        self._excuse: Note | None = None
        self._armed = False
        self._arm()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, object, object]:
        """A wider fixture's incidents are those of every test that uses it, not only of the first."""
        __tracebackhide__ = True
        self._first, self._excuse = {}, None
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
        return (yield)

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
                "not-modelled", f"dry run: {refused.call} is not modelled (reached {refused.place})"
            )
        elif error is not None and read and not is_about_memory(error):
            text = f"dry run: failed after reading a value from the device {read.place}"
            self._excuse = Note("failed-after-read", text)
        elif error is not None or self._excuse is None:
            return None
        # After a loop that a GPU would have ended, no figure is true.
        self._test.mark_unmeasurable(self._excuse, figures_hold="endless" not in self._first)
        return compat.skip_at_test(f"gpumem {self._excuse.text}")

    def _arm(self) -> None:
        """The runtime reports only the first incident of each kind."""
        if not self._armed:
            self._armed = True
            dryrun.watch(self._on_incident)

    def _on_incident(self, kind: str, call: str) -> None:
        self._armed = False
        if kind == "read" and _is_printing():
            self._arm()
        elif kind not in self._first:
            place = place_of(users_stack(stdlib.get_frame(), self._finder.is_users), self._finder)
            body = self._test and self._test.body
            mark = body.recorder.mark() if body and body.is_running else None
            self._first[kind] = Incident(call, f"at {place}" if place else "on another thread", mark)

    def _notes(self, body: Body) -> list[Note]:
        notes = []
        if read := self._first.get("read"):
            peaks = {device: each.peak_at for device, each in body.scope.profiles().items()}
            text = f"dry run: read values that were never computed, first {read.place}"
            if any(at is not None and (not read.mark or read.mark.on(on) <= at) for on, at in peaks.items()):
                notes.append(Note("read-before-peak", f"{text}, before the peak, which may differ on a GPU"))
            else:
                notes.append(Note("read-after-peak", f"{text}, after the peak"))
        return notes + [_CUDNN] * ("cudnn" in self._first)


def _is_printing() -> bool:
    """A failed assertion prints its tensors, and that must not excuse the failure."""
    frame: FrameType | None = stdlib.get_frame()
    while frame is not None and frame.f_globals.get("__name__") != "torch._tensor_str":
        frame = frame.f_back
    return frame is not None
