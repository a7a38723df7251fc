"""`measure()`, and the figures that it and regions give."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from pytest_gpumem import stdlib
from pytest_gpumem.analysis.figures import Figures
from pytest_gpumem.analysis.sites import SiteFinder
from pytest_gpumem.capture import sharing
from pytest_gpumem.capture.hardware import find_gpu
from pytest_gpumem.capture.recorder import DeviceKind, RecordOptions
from pytest_gpumem.errors import GpumemError
from pytest_gpumem.measuring.arguments import parse_device, parse_globs
from pytest_gpumem.measuring.measured import Measured
from pytest_gpumem.measuring.project import finder_for
from pytest_gpumem.measuring.scope import Scope


class Measurement:
    """The figures of a block, in whole bytes, once it has closed. One that is not known is None."""

    _times_read = 0
    """Of all instances. A dry run excuses no failed assertion on a figure."""

    def __init__(self, scope: Callable[[], Scope]) -> None:
        self._scope = scope

    def _closed(self) -> Measured:
        scope = self._scope()
        if scope.end is None:
            raise GpumemError("These figures aren't known yet. Read them after the `with` block.")
        Measurement._times_read += 1
        return scope.measured()

    @property
    def peak(self) -> int | None:
        """The most that the block's own allocations held at one time, on its highest device."""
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
    globs, kind = parse_globs(ignore), _choose_device(parse_device(device))
    # Inside another measurement only `ignore` needs sites, and looking for the project reads files.
    finder = finder_for(stdlib.getcwd()) if globs or kind != sharing.active_kind() else SiteFinder()
    recorder = sharing.join(kind, RecordOptions(finder.is_users, every_site=bool(globs)))
    try:
        scope = Scope(recorder, finder, globs)
        try:
            yield Measurement(lambda: scope)
        finally:
            scope.stop()
            scope.profiles()
        scope.settle()
    finally:
        sharing.leave(recorder)
