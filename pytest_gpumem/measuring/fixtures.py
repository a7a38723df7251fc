"""One set-up of a fixture, and what becomes of its memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from pytest_gpumem import stdlib
from pytest_gpumem.analysis.sites import SiteFinder
from pytest_gpumem.capture import sharing
from pytest_gpumem.capture.following import Followed
from pytest_gpumem.capture.holders.tensors import live_addresses
from pytest_gpumem.capture.recorder import DeviceKind, RecordOptions, Stretch
from pytest_gpumem.measuring.blame import blame
from pytest_gpumem.measuring.explaining import holders_in
from pytest_gpumem.measuring.measured import FixtureFigures, Holder
from pytest_gpumem.measuring.scope import Scope, release_step_by_step
from pytest_gpumem.trace import MemoryLog

_SITES = 4


class FixtureMemory:
    def __init__(self, finder: SiteFinder, identity: FixtureFigures) -> None:
        self.figures = identity
        self.allocates = False
        self.may_be_held_by_pytest = False
        """In the traceback of a test that failed or skipped."""
        self._finder = finder
        self._followed: Followed | None = None

    @contextmanager
    def setting_up(self, kind: DeviceKind, options: RecordOptions, ignore: Sequence[str]) -> Iterator[None]:
        __tracebackhide__ = True
        recorder = sharing.join(kind, options._replace(every_site=bool(ignore), operators_folder=None))
        stretch = Stretch(recorder.mark())
        recorder.foreign.append(stretch)  # to a body or a fixture that asked for this one
        scope = Scope(recorder, self._finder, ignore)
        try:
            yield
            scope.stop()
            if scope.has_survivors() and stdlib.gc_is_enabled() and stdlib.collect(1):
                scope.stop()
            self._take(scope)
        finally:
            stretch.end = recorder.mark()
            sharing.leave(recorder)

    def _take(self, scope: Scope) -> None:
        measured = scope.measured(with_sites=True)
        total, devices = measured.total, measured.devices or {}
        self.allocates = bool(total.allocations)
        if total.peak is None:
            self.figures = replace(self.figures, note=measured.notes[0].text)
            return
        held = (site for device in devices for site in measured.sites_on(device, "unreleased"))
        self.figures = replace(
            self.figures,
            peak=total.peak,
            held=total.unreleased,
            garbage=measured.garbage,
            held_on={device: figures.unreleased or 0 for device, figures in devices.items()},
            sites={
                "peak": measured.sites_on(measured.highest_device, "peak")[:_SITES],
                "held": sorted(held, key=lambda site: -site.size)[:_SITES],
            },
        )
        alive = {}
        for device, profile in scope.profiles().items():
            log = profile.log
            assert log.addresses is not None
            assert log.stacks is not None
            alive[device] = {log.addresses[i]: (log.sizes[i], log.stacks[i]) for i in profile.unreleased}
        assert scope.end is not None
        self._followed = Followed(alive, scope.recorder, scope.end)
        sharing.follow(self._followed)

    def has_survivors(self) -> bool:
        return bool(self._followed) and self._followed is not None and self._followed.missed is None

    def end(self) -> None:
        """After its teardown, and after `settle`."""
        followed = self._followed
        if followed is None:
            return
        sharing.stop_following(followed)
        log, why = self._survivors(), None
        if followed and self.may_be_held_by_pytest:
            why = "pytest may hold its value in a traceback"
        elif followed and followed.missed:
            why = followed.missed.text
        elif followed and followed.other_threads_ran and not live_addresses() >= set(log.addresses or ()):
            why = "another thread may have freed what looks alive"
        if why is not None:
            self.figures = replace(self.figures, note=f"unreleased is unknown: {why}")
            return
        sites = {**self.figures.sites, "unreleased": blame(log, range(len(log.sizes)), self._finder)[:_SITES]}
        self.figures = replace(self.figures, unreleased=sum(log.sizes), sites=sites)

    def holders(self, roots: Mapping[str, object]) -> list[Holder]:
        log = self._survivors()
        return holders_in([(log, range(len(log.sizes)))], self._finder, roots, {})

    def _survivors(self) -> MemoryLog:
        devices = self._followed.alive.values() if self._followed is not None else ()
        blocks = [(address, *block) for device in devices for address, block in device.items()]
        addresses, sizes, stacks = zip(*blocks, strict=True) if blocks else ((), (), ())
        return MemoryLog(sizes, addresses, stacks=stacks)


def settle(fixtures: Sequence[FixtureMemory], let_go: Callable[[], None], *, hopeless: bool) -> None:
    """Find what fixtures that have been torn down still hold. It is `hopeless` under a fresh traceback."""
    if any(each.has_survivors() for each in fixtures):
        if hopeless:
            sharing.catch_up()
        else:
            release_step_by_step(
                lambda: any(each.has_survivors() for each in fixtures), sharing.catch_up, let_go
            )
    for fixture in fixtures:
        fixture.end()
