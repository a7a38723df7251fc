"""One measured part of a recording: a test's body, a region or a `measure()` block."""

import gc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from pytest_gpumem.analysis.profile import Figures, Profile, Window, combine, profile_log
from pytest_gpumem.analysis.sites import SiteFinder, matches_any
from pytest_gpumem.capture.recorder import Mark, Recorder, Stretch, Tally
from pytest_gpumem.sizes import format_size
from pytest_gpumem.trace import MemoryLog

_GARBAGE_NOTE = "the peak may vary: a garbage collection in the body freed"
_OTHER_THREAD = "it began or ended on another thread, which the CPU profiler doesn't see"
_UNSEEN_FREES = "unreleased is unknown: another thread may have freed what looks alive"
_MOST_COLLECTIONS = 4


class Scope:
    def __init__(self, recorder: Recorder, finder: SiteFinder, ignore: Sequence[str] = ()) -> None:
        self.recorder = recorder
        self.finder = finder
        self.ignore = ignore
        self._began_the_recording = recorder.users == 1 and not recorder.has_scopes
        recorder.has_scopes = True
        self.begin = recorder.first_mark() if self._began_the_recording else recorder.mark()
        self.end: Mark | None = None
        self._settled: Mark | None = None
        self._tallied: dict[str, Figures] | None = None
        self._profiles: dict[str, Profile] | None = None
        self._blind: str | None = None
        self._notes: list[str] = []

    def stop(self) -> None:
        """End here. A second call moves the end."""
        recorder = self.recorder
        self._profiles, self._tallied, self._notes = None, None, []
        if not self._began_the_recording or self.ignore or recorder.excluded or recorder.foreign:
            self.end = recorder.mark()
            return
        self.end, tallies = recorder.mark_and_tally()
        if tallies is not None:
            self._tallied = {device: _from_tally(tally) for device, tally in tallies.items()}

    def figures(self) -> dict[str, Figures] | None:
        """Each device that was used, or None if nothing is known. This reads no events unless it must."""
        if self._profiles is None and self._tallied is not None:
            return self._tallied
        profiles = self.profiles()
        return None if self._blind else {name: profile.figures for name, profile in profiles.items()}

    def total(self) -> Figures:
        """Over all devices. Each figure is None if nothing is known."""
        devices = self.figures()
        return Figures() if devices is None else combine(devices.values())

    def profiles(self) -> dict[str, Profile]:
        """Each device that was used, with the events behind its figures."""
        if self._profiles is None:
            assert self.end is not None
            self.recorder.read()
            self._blind = self.recorder.blind
            if self.begin.positions is None or self.end.positions is None:
                self._blind = self._blind or _OTHER_THREAD
            self._profiles = {} if self._blind else self._profile_devices()
            self._note_garbage(self._profiles)
        return self._profiles

    def notes(self) -> list[str]:
        self.figures()  # which finds out what there is to note
        if self._blind:
            return [f"not measured: {self._blind}"]
        return [*self.recorder.trace.notes, *self._notes]

    def has_survivors(self) -> bool:
        return any(figures.unreleased for figures in (self.figures() or {}).values())

    def settle(self, let_go: Callable[[], None] = lambda: None) -> None:
        """Let later frees count against `unreleased`, and work harder for them while something survives."""
        for step in (lambda: None, let_go, lambda: gc.collect(1)):
            if self.has_survivors():
                step()
                self._catch_up()
        # A full collection is slow. One that counts nothing may still have run a finalizer that lets go.
        fruitless = 0
        for _ in range(_MOST_COLLECTIONS):
            if self.has_survivors() and fruitless < 2:
                fruitless = 0 if gc.collect() else fruitless + 1
                self._catch_up()
        if self.recorder.misses_frees and self.has_survivors():
            self._doubt_survivors()

    def _catch_up(self) -> None:
        last, self._settled = self._settled or self.end, self.recorder.mark()
        self.recorder.read()
        if self.recorder.blind or self._settled.positions is None:
            self._forget_unreleased(f"unreleased is unknown: {self.recorder.blind or _OTHER_THREAD}")
        elif last is not None and last.positions != self._settled.positions:
            self._profiles = self._profile_devices()

    def _doubt_survivors(self) -> None:
        from pytest_gpumem.capture.tensors import live_addresses

        alive = live_addresses()
        for profile in self.profiles().values():
            addresses = profile.log.addresses or ()
            if any(addresses[index] not in alive for index in profile.unreleased):
                self._forget_unreleased(_UNSEEN_FREES)

    def _forget_unreleased(self, why: str) -> None:
        self._notes.append(why)
        for profile in self.profiles().values():
            profile.figures = replace(profile.figures, unreleased=None, unreleased_count=None)
            profile.unreleased = []

    def _profile_devices(self) -> dict[str, Profile]:
        assert self.end is not None
        profiles = {}
        for device, log in self.recorder.trace.memory.items():
            begin, end = self.begin.on(device), self.end.on(device)
            if begin == end:
                continue
            ignored = self._allocations_in(self.recorder.excluded, device, log)
            ignored.update(self._ignored_by_site(log, range(begin, end)))
            window = Window(
                begin,
                end,
                settled=None if self._settled is None else self._settled.on(device),
                ignored=ignored,
                foreign=self._allocations_in(self.recorder.foreign, device, log),
                workspaces=self.recorder.workspaces.get(device, ()),
            )
            profile = profile_log(log, window)
            if profile.figures.allocations or profile.figures.earlier_freed:
                profiles[device] = profile
        return profiles

    def _inner(self, stretches: Iterable[Stretch]) -> list[Stretch]:
        assert self.end is not None
        return [each for each in stretches if self.begin.serial < each.begin.serial < self.end.serial]

    def _allocations_in(self, stretches: Iterable[Stretch], device: str, log: MemoryLog) -> set[int]:
        events = (each.on(device, len(log.sizes)) for each in self._inner(stretches))
        return {index for indices in events for index in indices if log.sizes[index] > 0}

    def _ignored_by_site(self, log: MemoryLog, events: range) -> list[int]:
        if not self.ignore or log.stacks is None:
            return []
        names = {index: self.finder.site(log.stacks[index]).name for index in events if log.sizes[index] > 0}
        ignored = {name for name in set(names.values()) if matches_any(name, self.ignore)}
        return [index for index, name in names.items() if name in ignored]

    def _note_garbage(self, profiles: dict[str, Profile]) -> None:
        freed = 0
        for device, profile in profiles.items():
            log, pairing = profile.log, profile.pairing
            frees = {
                i for each in self._inner(self.recorder.collections) for i in each.on(device, len(log.sizes))
            }
            if frees and pairing is not None:
                freed += sum(log.sizes[i] for i in profile.counted() if pairing.freed_at(i) in frees)
        if freed:
            self._notes.append(f"{_GARBAGE_NOTE} {format_size(freed)} that reference cycles held")


def _from_tally(tally: Tally) -> Figures:
    return Figures(
        peak=tally.peak,
        unreleased=0,
        unreleased_count=0,
        allocations=tally.allocations,
        earlier_freed=0,
        earlier_freed_count=0,
        workspace=0,
        start=tally.start,
        device_peak=tally.start + tally.peak,
        reserved=tally.reserved,
    )
