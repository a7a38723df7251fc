"""`measure()`, and the figures that it and regions give."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from pytest_gpumem.analysis.profile import Figures
from pytest_gpumem.api.project import finder_for
from pytest_gpumem.api.scope import Scope
from pytest_gpumem.capture import sharing
from pytest_gpumem.capture.hardware import find_gpu
from pytest_gpumem.capture.recorder import DeviceKind, Wishes
from pytest_gpumem.errors import GpumemError
from pytest_gpumem.gate.budgets import parse_device, parse_globs


class Measurement:
    """The figures of a block, in whole bytes, once it has closed. One that is not known is None."""

    def __init__(self, scope: Callable[[], Scope]) -> None:
        self._scope = scope

    def _closed(self) -> Scope:
        scope = self._scope()
        if scope.end is None:
            raise GpumemError("These figures aren't known yet. Read them after the `with` block.")
        return scope

    @property
    def peak(self) -> int | None:
        """The most that the block's own allocations held at one time, on its highest device."""
        return self._closed().total().peak

    @property
    def unreleased(self) -> int | None:
        """What the block allocated and was still alive at its end."""
        return self._closed().total().unreleased

    @property
    def unreleased_count(self) -> int | None:
        return self._closed().total().unreleased_count

    @property
    def allocations(self) -> int | None:
        return self._closed().total().allocations

    @property
    def earlier_freed(self) -> int | None:
        """What the block freed of memory from before it."""
        return self._closed().total().earlier_freed

    @property
    def earlier_freed_count(self) -> int | None:
        return self._closed().total().earlier_freed_count

    @property
    def workspace(self) -> int | None:
        """Lasting cuBLAS workspaces that the block happened to create."""
        return self._closed().total().workspace

    @property
    def devices(self) -> dict[str, Figures]:
        """The same figures for each device that was used, with `start`, `device_peak` and `reserved`."""
        return dict(self._closed().figures() or {})

    @property
    def notes(self) -> list[str]:
        """Why a figure is unknown, partial or approximate."""
        return self._closed().notes()

    def __repr__(self) -> str:
        if self._scope().end is None:
            return "<Measurement in progress>"
        return f"<Measurement peak={self.peak} unreleased={self.unreleased}>"


def choose_device(device: str) -> DeviceKind:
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
    globs, wanted = parse_globs(ignore), parse_device(device)
    kind = (wanted == "auto" and sharing.active_kind()) or choose_device(wanted)
    finder = finder_for(Path.cwd())
    if gc.isenabled() and sharing.active_kind() is None:
        gc.collect(1)
    recorder = sharing.join(kind, Wishes(finder.is_users, every_site=bool(globs)))
    try:
        scope = Scope(recorder, finder, globs)
        try:
            yield Measurement(lambda: scope)
        finally:
            scope.stop()
            scope.figures()
        scope.settle()
    finally:
        sharing.leave(recorder)
