"""`measure()`, and the figures that it and regions give."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from msgspec.structs import replace

from pytest_gpumem import stdlib
from pytest_gpumem.analysis.figures import TOTALS, Figures
from pytest_gpumem.analysis.profile import Window, profile_log
from pytest_gpumem.analysis.sites import SiteFinder
from pytest_gpumem.capture import sharing
from pytest_gpumem.capture.hardware import find_gpu
from pytest_gpumem.capture.recorder import DeviceKind, RecordOptions
from pytest_gpumem.errors import GpumemError
from pytest_gpumem.measuring.arguments import parse_device, parse_globs
from pytest_gpumem.measuring.body import Body
from pytest_gpumem.measuring.children import Channel, watching_children
from pytest_gpumem.measuring.footprint import footprint_of
from pytest_gpumem.measuring.measured import FixtureFigures, Footprint, Measured
from pytest_gpumem.measuring.project import finder_for
from pytest_gpumem.measuring.scope import Scope


class Measurement:
    """The figures of a block, in whole bytes, once it has closed. One that is not known is None."""

    _times_read = 0
    """Of all instances. A dry run excuses no failed assertion on a figure."""

    def __init__(self, scope: Callable[[], Scope]) -> None:
        self._scope, self._body = scope, Body.running

    def _closed(self) -> Measured:
        scope = self._scope()
        if scope.end is None:
            raise GpumemError("These figures aren't known yet. Read them after the `with` block.")
        Measurement._times_read += 1
        return scope.measured()

    @property
    def peak(self) -> int | None:
        """The most that the block's own allocations held at one time, on its highest process and device."""
        return self._closed().total.peak

    @property
    def unreleased(self) -> int | None:
        """What the block allocated and was still alive at its end."""
        return self._closed().total.unreleased

    @property
    def unreleased_count(self) -> int | None:
        return self._closed().total.unreleased_count

    @property
    def allocations(self) -> int | None:
        return self._closed().total.allocations

    @property
    def earlier_freed(self) -> int | None:
        """What the block freed of memory from before it."""
        return self._closed().total.earlier_freed

    @property
    def earlier_freed_count(self) -> int | None:
        return self._closed().total.earlier_freed_count

    @property
    def workspace(self) -> int | None:
        """Lasting cuBLAS workspaces that the block happened to create."""
        return self._closed().total.workspace

    @property
    def reserved_peak(self) -> int | None:
        """The most that the allocator had to reserve for the block, as from an empty cache."""
        return self._closed().total.reserved_peak

    @property
    def pinned(self) -> int | None:
        """The most page-locked host memory that the block held."""
        return self._closed().pinned

    @property
    def fixtures(self) -> dict[str, dict[str, int | None]]:
        """`peak`, `held` and `unreleased` of each allocating fixture of the test that the block is in."""
        self._closed()
        used = (self._body and self._body.fixtures()) or {}
        return {
            name: {"peak": each.peak, "held": each.held, "unreleased": each.unreleased}
            for name, each in used.items()
        }

    @property
    def footprint(self) -> int | None:
        """What a card needs: what was held before the block, `reserved_peak`, workspaces and a context."""
        measured, scope = self._closed(), self._scope()
        parts = largest_footprint(measured, scope, held_before(scope, self._body))
        return None if parts is None else parts.total

    @property
    def processes(self) -> dict[str, Figures] | None:
        """The figures of each child process that used a device. None where the plugin is not measuring."""
        measured = self._closed()
        if self._scope().children is None or measured.devices is None:
            return None
        totals = {name: each.own for name, each in measured.processes.items()}
        return {name: Figures(*(getattr(each, figure) for figure in TOTALS)) for name, each in totals.items()}

    @property
    def devices(self) -> dict[str, Figures]:
        """The same figures for each device that was used, with `start`, `device_peak` and `reserved`."""
        return dict(self._closed().devices or {})

    @property
    def notes(self) -> list[str]:
        """Why a figure is unknown, partial or approximate."""
        return [note.text for note in self._closed().notes]

    def __repr__(self) -> str:
        if self._scope().end is None:
            return "<Measurement in progress>"
        return f"<Measurement peak={self.peak} unreleased={self.unreleased}>"


def held_before(scope: Scope, body: Body | None) -> tuple[dict[str, FixtureFigures], dict[str, int]]:
    """Fixtures, and other bytes by device. In a test, what other tests left is not among them."""
    logs = scope.recorder.trace.memory
    if body is None or body.recorder is not scope.recorder or (fixtures := body.fixtures()) is None:
        levels = {device: profile_log(log, Window(scope.begin.on(device))) for device, log in logs.items()}
        return {}, {device: size for device, each in levels.items() if (size := each.figures.start)}
    own = {
        name: profile_log(log, body.scope.window(name, scope.begin.on(name))) for name, log in logs.items()
    }
    return fixtures, {device: size for device, each in own.items() if (size := each.figures.unreleased)}


def largest_footprint(
    measured: Measured, scope: Scope, before: tuple[dict[str, FixtureFigures], dict[str, int]]
) -> Footprint | None:
    """Of a block, in this process or in a child. `before` is from `held_before`."""
    own = footprint_of(measured, *before, scope.recorder.workspace_size())
    return replace(measured, footprint=own).largest_footprint[1].footprint


def _choose_device(device: str) -> DeviceKind:
    if (active := sharing.active_kind()) and device in ("auto", active):
        return active
    if device == "cpu" or (device == "auto" and find_gpu() is None):
        return "cpu"
    if find_gpu() is None:
        raise GpumemError("There is no GPU that torch can use.")
    return "cuda"


@contextmanager
def measure(
    *, device: Literal["auto", "cuda", "cpu"] = "auto", ignore: Sequence[str] = ()
) -> Iterator[Measurement]:
    """Measure a block, in a script, a notebook or a test.

    `auto` is the device of the measurement around this one, else CUDA if there is a GPU, else CPU tensors.
    `ignore` takes sites (globs) out of `peak` and `unreleased`.
    """
    with measuring(parse_device(device), parse_globs(ignore)) as scope:
        yield Measurement(lambda: scope)


@contextmanager
def measuring(device: str, globs: Sequence[str]) -> Iterator[Scope]:
    kind = _choose_device(device)
    # Inside another measurement only `ignore` needs sites, and looking for the project reads files.
    finder = finder_for(stdlib.getcwd()) if globs or kind != sharing.active_kind() else SiteFinder()
    recorder = sharing.join(kind, RecordOptions(finder.is_users, every_site=bool(globs)))
    try:
        with watching_children(ignore=globs) as children:
            is_watched = Channel.current is not None and Channel.current.kind == kind
            scope = Scope(recorder, finder, globs, children if is_watched else None)
            try:
                yield scope
            finally:
                scope.stop()
                scope.profiles()
            scope.settle()
    finally:
        sharing.leave(recorder)
