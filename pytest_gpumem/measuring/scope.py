"""One measured part of a recording: a test's body, a region or a `measure()` block."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import inf

from pytest_gpumem import stdlib
from pytest_gpumem.analysis.profile import Profile, Window, profile_log
from pytest_gpumem.analysis.reserving import replay
from pytest_gpumem.analysis.sites import SiteFinder, matches_any
from pytest_gpumem.capture.holders.tensors import live_addresses
from pytest_gpumem.capture.recorder import Mark, Recorder, Stretch
from pytest_gpumem.measuring.blame import blame, packages_behind
from pytest_gpumem.measuring.children import ChildScope
from pytest_gpumem.measuring.measured import Blame, Figure, Measured
from pytest_gpumem.measuring.set_aside import notes_on_set_aside, set_aside_in
from pytest_gpumem.notes import Note
from pytest_gpumem.sizes import format_size
from pytest_gpumem.trace import MemoryLog

_GARBAGE_NOTE = "the peak may vary: a garbage collection in the body freed"
_OTHER_THREAD = Note(
    "other-thread", "it began or ended on another thread, which the CPU profiler doesn't see"
)
_UNSEEN_FREES = Note("unseen-frees", "another thread may have freed what looks alive")
_MOST_COLLECTIONS = 4


def release_step_by_step(
    has_survivors: Callable[[], bool], catch_up: Callable[[], None], let_go: Callable[[], None]
) -> None:
    """Work harder for frees only while something survives."""
    for step in (lambda: None, let_go, lambda: stdlib.collect(1)):
        if has_survivors():
            step()
            catch_up()
    # A full collection is slow. One that counts nothing may still have run a finalizer that lets go.
    fruitless = 0
    for _ in range(_MOST_COLLECTIONS):
        if has_survivors() and fruitless < 2:
            fruitless = 0 if stdlib.collect() else fruitless + 1
            catch_up()


class Scope:
    def __init__(
        self,
        recorder: Recorder,
        finder: SiteFinder,
        ignore: Sequence[str] = (),
        children: ChildScope | None = None,
    ) -> None:
        self.children = children
        self.recorder = recorder
        self.finder = finder
        self.ignore = ignore
        self.begin = recorder.mark()
        self.end: Mark | None = None
        self._settled: Mark | None = None
        self._profiles: dict[str, Profile] | None = None
        self._blind: Note | None = None
        self._notes: list[Note] = []
        self._pinned = [recorder.pinned()] * 2
        self._reserved: dict[str, int | None] = {}
        self._garbage = 0

    def stop(self) -> None:
        """End here. A second call moves the end."""
        self._profiles, self._notes, self._reserved = None, [], {}
        self.end = self.recorder.mark()
        self._pinned[1] = self.recorder.pinned()
        if self.children is not None:
            self.children.stop()

    def profiles(self) -> dict[str, Profile]:
        """Each device that was used, with the events behind its figures."""
        if self._profiles is None:
            assert self.end is not None
            if not self.recorder.has_read(self.end):
                self.recorder.read()
            self._blind = self.recorder.blind
            if self.begin.positions is None or self.end.positions is None:
                self._blind = self._blind or _OTHER_THREAD
            self._profiles = {} if self._blind else self._profile_devices()
            self._note_garbage(self._profiles)
            self._notes += [] if self._blind else notes_on_set_aside(self.recorder, self.begin, self.end)
        return self._profiles

    def measured(self, *, with_sites: bool = False) -> Measured:
        own = self._own(with_sites)
        return own if self.children is None else self.children.added_to(own)

    def _own(self, with_sites: bool) -> Measured:
        profiles = self.profiles()
        if self._blind:
            return Measured(None, notes=[Note(self._blind.kind, f"not measured: {self._blind.text}")])
        sites: dict[str, dict[Figure, list[Blame]]] = {}
        packages: set[str] = set()
        for device, profile in profiles.items() if with_sites else ():
            log, at_peak = profile.log, profile.at_peak()
            sites[device] = {
                "peak": blame(log, at_peak, self.finder),
                "unreleased": blame(log, profile.unreleased, self.finder),
            }
            packages |= packages_behind(log, {*at_peak, *profile.unreleased}, self.finder)
        return Measured(
            {device: profile.figures for device, profile in profiles.items()},
            sites=sites,
            packages=sorted(packages),
            garbage=self._garbage,
            pinned=self._most_pinned(),
            notes=[*self.recorder.notes, *self._notes],
        )

    def _most_pinned(self) -> int | None:
        """torch keeps one highest level, which is reset as a recording starts."""
        before, after = self._pinned
        if before is None or after is None:
            return None
        if after.ever == before.ever:
            return 0
        return after.highest - before.now if after.highest > before.highest else None

    def has_survivors(self) -> bool:
        return any(profile.unreleased for profile in self.profiles().values())

    def settle(self, let_go: Callable[[], None] = lambda: None) -> None:
        """Let later frees count against `unreleased`."""
        release_step_by_step(self.has_survivors, self._catch_up, let_go)
        if self.has_survivors():
            self.recorder.release_finished()
            self._catch_up()
        if self.recorder.misses_frees and self.has_survivors():
            self._doubt_survivors()
        if self.children is not None:
            self.children.settle()

    def close(self) -> None:
        if self.children is not None:
            self.children.close()

    def _catch_up(self) -> None:
        last, self._settled = self._settled or self.end, self.recorder.mark()
        self.recorder.read()
        if self.recorder.blind or self._settled.positions is None:
            self._forget_unreleased(self.recorder.blind or _OTHER_THREAD)
        elif last is not None and last.positions != self._settled.positions:
            self._profiles = self._profile_devices()

    def _doubt_survivors(self) -> None:
        alive = live_addresses()
        for profile in self.profiles().values():
            addresses = profile.log.addresses or ()
            if any(addresses[index] not in alive for index in profile.unreleased):
                self._forget_unreleased(_UNSEEN_FREES)

    def _forget_unreleased(self, why: Note) -> None:
        self._notes.append(Note(why.kind, f"unreleased is unknown: {why.text}"))
        for profile in self.profiles().values():
            profile.figures = replace(profile.figures, unreleased=None, unreleased_count=None)
            profile.unreleased = []

    def window(self, device: str, end: int) -> Window:
        """Which of a device's events count, up to `end`."""
        recorder, begin = self.recorder, self.begin.on(device)
        log = recorder.trace.memory[device]
        ignored = self._allocations_in(recorder.excluded, device, log)
        ignored.update(self._ignored_by_site(log, range(begin, end)))
        foreign = self._allocations_in(recorder.foreign, device, log)
        foreign.update(recorder.own_events.get(device, set()).intersection(range(begin, end)))
        for allocations in set_aside_in(recorder, device, range(begin, end)).values():
            foreign.update(allocations)
        return Window(begin, end, None, ignored, foreign, recorder.workspaces.get(device, ()))

    def _profile_devices(self) -> dict[str, Profile]:
        assert self.end is not None
        profiles = {}
        for device, log in self.recorder.trace.memory.items():
            if self.begin.on(device) == self.end.on(device):
                continue
            window = self.window(device, self.end.on(device))
            if self._settled is not None:
                window = replace(window, settled=self._settled.on(device))
            profile = profile_log(log, window)
            if profile.figures.allocations or profile.figures.earlier_freed:
                if device not in self._reserved:
                    reserved = replay(profile)
                    self._reserved[device] = None if reserved is None else reserved.peak
                profile.figures = replace(profile.figures, reserved_peak=self._reserved[device])
                profiles[device] = profile
        return profiles

    def _inner(self, stretches: list[Stretch]) -> list[Stretch]:
        first, last = (
            bisect_right(stretches, serial, key=lambda each: each.begin.serial)
            for serial in (self.begin.serial, self.end.serial if self.end else inf)
        )
        return stretches[first:last]

    def _allocations_in(self, stretches: list[Stretch], device: str, log: MemoryLog) -> set[int]:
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
        self._garbage = freed
        if freed:
            self._notes.append(
                Note("garbage", f"{_GARBAGE_NOTE} {format_size(freed)} that reference cycles held")
            )
