"""A test's body: a scope, with the regions and exclusions in it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from pytest_gpumem.analysis.sites import SiteFinder
from pytest_gpumem.capture import sharing
from pytest_gpumem.capture.recorder import DeviceKind, RecordOptions, Stretch
from pytest_gpumem.measuring.measured import Growth, Measured
from pytest_gpumem.measuring.scope import Scope
from pytest_gpumem.notes import Note


class Region(NamedTuple):
    name: str
    """With those of the regions around it, as `forward/attention`."""
    scope: Scope


class Body:
    def __init__(
        self, kind: DeviceKind, options: RecordOptions, finder: SiteFinder, ignore: Sequence[str]
    ) -> None:
        self.recorder = sharing.join(kind, options._replace(every_site=bool(ignore)))
        self.scope = Scope(self.recorder, finder, ignore)
        self.regions: list[Region] = []
        self.region_budgets: dict[str, int] = {}
        self.growth: list[Growth] = []
        """The growth checks that count against the test."""
        self.notes: list[Note] = []
        self.is_recording = True
        self._open_regions: list[Region] = []

    @property
    def is_running(self) -> bool:
        return self.scope.end is None

    @contextmanager
    def region(self, name: str, max_peak: int | None) -> Iterator[Scope]:
        if self._open_regions:
            name = f"{self._open_regions[-1].name}/{name}"
        if max_peak is not None:
            self.region_budgets[name] = min(max_peak, self.region_budgets.get(name, max_peak))
        region = Region(name, Scope(self.recorder, self.scope.finder, self.scope.ignore))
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
        """The recording goes on, for the frees of what is still alive."""
        if self.is_running:
            for region in self._open_regions:
                region.scope.stop()
            self.scope.stop()
            if self.recorder.users == 1:
                self.recorder.stop_detail()

    def read(self, ignore: Sequence[str]) -> None:
        """`ignore` comes again, since the body may have added a marker."""
        for scope in (self.scope, *(region.scope for region in self.regions)):
            scope.ignore = ignore
            scope.profiles()

    def close(self) -> None:
        if self.is_recording:
            self.is_recording = False
            sharing.leave(self.recorder)

    def measured(self, *, with_sites: bool) -> Measured:
        whole = self.scope.measured(with_sites=with_sites)
        notes = [*self.notes, *whole.notes]
        highest: dict[str, tuple[float, Scope]] = {}
        for name, scope in self.regions:
            part = scope.measured()
            notes += part.notes
            height = float("inf") if part.total.peak is None else part.total.peak  # an unknown use wins
            if name not in highest or height > highest[name][0]:
                highest[name] = height, scope
        regions = {name: scope.measured(with_sites=with_sites) for name, (_, scope) in highest.items()}
        return replace(whole, regions=regions, growth=list(self.growth), notes=list(dict.fromkeys(notes)))
