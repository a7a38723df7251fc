"""A test's body: a scope, with the regions and exclusions in it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar, NamedTuple

from msgspec.structs import replace

from pytest_gpumem import stdlib
from pytest_gpumem.analysis.sites import SiteFinder
from pytest_gpumem.capture import sharing
from pytest_gpumem.capture.recorder import DeviceKind, RecordOptions, Stretch
from pytest_gpumem.measuring.children import watch_children
from pytest_gpumem.measuring.footprint import footprint_of
from pytest_gpumem.measuring.measured import FixtureFigures, Growth, Measured, Scaling, Segments
from pytest_gpumem.measuring.scope import Scope
from pytest_gpumem.measuring.segments import explain_segments
from pytest_gpumem.notes import Note
from pytest_gpumem.sizes import format_size


class Region(NamedTuple):
    name: str
    """With those of the regions around it, as `forward/attention`."""
    scope: Scope


class Body:
    running: "ClassVar[Body | None]" = None

    def __init__(
        self,
        kind: DeviceKind,
        options: RecordOptions,
        finder: SiteFinder,
        ignore: Sequence[str],
        fixtures: Callable[[], dict[str, FixtureFigures] | None],
    ) -> None:
        """`fixtures` gives those that its test uses so far, or None if they are not measured."""
        self.fixtures = fixtures
        self._outer, Body.running = Body.running, self
        self.recorder = sharing.join(kind, options._replace(every_site=bool(ignore)))
        self.scope = Scope(self.recorder, finder, ignore, watch_children(ignore))
        self.regions: list[Region] = []
        self.region_budgets: dict[str, int] = {}
        self.growth: list[Growth | Scaling] = []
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
        ignore = self.scope.ignore
        region = Region(name, Scope(self.recorder, self.scope.finder, ignore, watch_children(ignore)))
        self.regions.append(region)
        self._open_regions.append(region)
        try:
            yield region.scope
        finally:
            if region.scope.end is None:
                region.scope.stop()
            region.scope.close()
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
            Body.running = self._outer
            if self.recorder.users == 1:
                self.recorder.stop_detail()

    def read(self, ignore: Sequence[str]) -> None:
        """`ignore` comes again, since the body may have added a marker."""
        for scope in (self.scope, *(region.scope for region in self.regions)):
            scope.ignore = ignore
            scope.profiles()

    def holds_memory(self) -> bool:
        children = self.scope.children
        return bool(
            self.scope.has_survivors() or self.graph_pools_held() or (children and children.hold_memory())
        )

    def graph_pools_held(self) -> int:
        """What the body made the allocator reserve for CUDA graphs, and is still reserved."""
        made = (
            each.size
            for device, log in self.recorder.trace.memory.items()
            for each in log.graph_reservations
            if each.position >= self.scope.begin.on(device)
        )
        return sum(made)

    def note_graph_pools(self) -> None:
        """Nothing is allocated in a pool that outlives its test, so no other figure shows it."""
        if self.graph_pools_held() > 0:
            stdlib.collect()
            self.recorder.empty_cache()
            self.recorder.read()
            if (kept := self.graph_pools_held()) > 0:
                text = (
                    f"{format_size(kept)} stays reserved after empty_cache, in the pools of live CUDA graphs"
                )
                self.notes.append(
                    Note("graph-pools-kept", f"{text}; delete them, or call torch.compiler.reset()")
                )

    def close(self) -> None:
        self.stop()
        if self.is_recording:
            self.is_recording = False
            for scope in (*(region.scope for region in self._open_regions), self.scope):
                scope.close()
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
        fixtures = self.fixtures()
        return replace(
            whole,
            regions=regions,
            fixtures=fixtures or {},
            footprint=None
            if fixtures is None
            else footprint_of(whole, fixtures, {}, self.recorder.workspace_size()),
            growth=list(self.growth),
            notes=list(dict.fromkeys(notes)),
        )

    def segments(self) -> dict[str, Segments]:
        found = {
            name: explain_segments(each, self.scope.finder) for name, each in self.scope.profiles().items()
        }
        return {device: segments for device, segments in found.items() if segments is not None}
