"""A test's body while it is measured, and the `gpumem` fixture's view of it."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

from pytest_gpumem.analysis.sites import SiteFinder
from pytest_gpumem.api.growth import GrowthError, check_counts, find_growth
from pytest_gpumem.api.measurement import Measurement
from pytest_gpumem.api.scope import Scope
from pytest_gpumem.capture import sharing
from pytest_gpumem.capture.recorder import DeviceKind, Stretch, Wishes
from pytest_gpumem.errors import GpumemError
from pytest_gpumem.sizes import parse_size


class Region(NamedTuple):
    name: str
    """With those of the regions around it, as `forward/attention`."""
    scope: Scope
    max_peak: int | None


class Body:
    def __init__(self, kind: DeviceKind, wishes: Wishes, finder: SiteFinder, ignore: Sequence[str]) -> None:
        if gc.isenabled():
            gc.collect(1)  # so that collections fall at the same points whatever ran before
        self.recorder = sharing.join(kind, wishes)
        self.scope = Scope(self.recorder, finder, ignore)
        self.regions: list[Region] = []
        self.complaints: list[str] = []
        """Failed growth checks that were let pass."""
        self._open_regions: list[Region] = []
        self._recording = True

    @contextmanager
    def region(self, name: str, max_peak: int | None) -> Iterator[Scope]:
        if self._open_regions:
            name = f"{self._open_regions[-1].name}/{name}"
        region = Region(name, Scope(self.recorder, self.scope.finder, self.scope.ignore), max_peak)
        self.regions.append(region)
        self._open_regions.append(region)
        try:
            yield region.scope
        finally:
            if region.scope.end is None:
                region.scope.stop()
            self._open_regions.remove(region)

    @contextmanager
    def leaving_out(self, stretches: list[Stretch]) -> Iterator[None]:
        stretch = Stretch(self.recorder.mark())
        stretches.append(stretch)
        try:
            yield
        finally:
            stretch.end = self.recorder.mark()

    def stop(self) -> None:
        for region in self._open_regions:
            region.scope.stop()
        self.scope.stop()
        if self.recorder.users == 1:
            self.recorder.stop_detail()
        for region in self.regions:
            region.scope.profiles()

    def close(self) -> None:
        if self._recording:
            self._recording = False
            sharing.leave(self.recorder)


class GpumemFixture:
    """The `gpumem` fixture."""

    def __init__(
        self, body: Callable[[], Body | None], when_off: Callable[[], NoReturn], *, lenient: bool = False
    ) -> None:
        """`body` gives None for a test that is not measured, where reading a figure calls `when_off`."""
        self._body = body
        self._when_off = when_off
        self._lenient = lenient

    @contextmanager
    def region(self, name: str, *, max_peak: int | str | None = None) -> Iterator[Measurement]:
        """Measure a named part of the test. Regions nest, and get baselines."""
        if not isinstance(name, str) or not name:
            raise GpumemError(f'A region needs a name, as in region("forward"), and got {name!r}.')
        budget = None if max_peak is None else parse_size(max_peak)
        body = self._body()
        if body is None:
            yield Measurement(self._when_off)
            return
        with body.region(name, budget) as scope:
            yield Measurement(lambda: scope)

    @contextmanager
    def excluded(self) -> Iterator[None]:
        """Take what is allocated inside out of `peak` and `unreleased`: for autotuning and compiling."""
        body = self._body()
        if body is None:
            yield
            return
        with body.leaving_out(body.recorder.excluded):
            yield

    def assert_no_growth(self, step: Callable[[], object], *, warmup: int = 2, rounds: int = 3) -> None:
        """Call `step` repeatedly, and fail if more than one round after the warm-up leaves memory behind."""
        __tracebackhide__ = True
        check_counts(step, warmup, rounds)
        body = self._body()
        if body is None:
            for _ in range(warmup + rounds):
                step()
            return
        problem = find_growth(step, warmup, rounds, body.scope)
        if problem is not None and self._lenient:
            body.complaints.append(problem)
        elif problem is not None:
            raise GrowthError(f"gpumem: {problem}")
