"""In a dry run, keep track of what makes a test's figures doubtful: values read, and calls not modelled."""

import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from pytest_gpumem import dryrun
from pytest_gpumem.analysis.sites import SiteFinder
from pytest_gpumem.api.body import Body
from pytest_gpumem.api.growth import GrowthError
from pytest_gpumem.capture.recorder import Mark, users_stack


class Incident(NamedTuple):
    call: str
    place: str
    mark: Mark | None
    """None if it came before the body."""


class Honesty:
    def __init__(self, finder: SiteFinder) -> None:
        self._finder = finder
        self._first: dict[str, Incident] = {}
        self._of_fixtures: dict[str, dict[str, Incident]] = {}
        self.body: Body | None = None
        self._armed = False

    def begin(self, fixtures: Iterable[str]) -> None:
        """A wider fixture's incidents are those of every test that uses it, not only of the first."""
        self._first, self.body = {}, None
        for name in fixtures:
            if self._of_fixtures.get(name):
                self._first = {**self._of_fixtures[name], **self._first}
        self._arm()

    def close(self) -> None:
        dryrun.watch(None)

    def _arm(self) -> None:
        """The runtime reports only the first incident of each kind."""
        if not self._armed:
            self._armed = True
            dryrun.watch(self._on_incident)

    @contextmanager
    def in_wide_fixture(self, name: str) -> Iterator[None]:
        outer, self._first = self._first, {}
        self._arm()
        try:
            yield
        finally:
            self._of_fixtures[name] = {kind: each._replace(mark=None) for kind, each in self._first.items()}
            self._first = {**self._first, **outer}

    def _on_incident(self, kind: str, call: str) -> None:
        self._armed = False
        if kind == "read" and _is_printing():
            self._arm()
        elif kind not in self._first:
            stack = users_stack(sys._getframe(), self._finder.is_users)
            place = (
                f"at {self._finder.path_to_open(stack[0].file)}:{stack[0].line}"
                if stack
                else "on another thread"
            )
            self._first[kind] = Incident(call, place, self.body.recorder.mark() if self.body else None)

    def excuse(self, error: BaseException | None) -> str | None:
        """Why the dry run, and not the test, is to blame for how it ended; or None."""
        if unmodelled := self._first.get("unmodelled"):
            return f"dry run: {unmodelled.call} is not modelled (reached {unmodelled.place})"
        about_memory = isinstance(error, GrowthError) or is_out_of_memory(error)
        if error is not None and not about_memory and (read := self._first.get("read")):
            return f"dry run: failed after reading a value from the device {read.place}"
        return None

    def ran_away(self) -> bool:
        """Whether the runtime stopped a loop that a GPU would have ended. Then no figure is true."""
        return "unmodelled" in self._first and self._first["unmodelled"].call.startswith("A loop")

    def notes(self, body: Body) -> list[str]:
        notes = []
        if read := self._first.get("read"):
            peaks = {device: each.peak_at for device, each in body.scope.profiles().items()}
            before = any(
                at is not None and (read.mark is None or read.mark.on(device) <= at)
                for device, at in peaks.items()
            )
            when = "before the peak, which may differ on a GPU" if before else "after the peak"
            notes.append(f"dry run: read values that were never computed, first {read.place}, {when}")
        if "cudnn" in self._first:
            notes.append("dry run: used cuDNN, whose workspace is not modelled, so the peak is a lower bound")
        return notes


def _is_printing() -> bool:
    """A failed assertion prints its tensors, and that must not excuse the failure."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == "torch._tensor_str" for frame, _ in frames)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also when a library has wrapped it in an error of its own."""
    seen = set()
    while error is not None and id(error) not in seen:
        if type(error).__name__ == "OutOfMemoryError":
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False
