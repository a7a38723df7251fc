"""Measure one part of a recording: a test's body, a fixture's set-up, a region or a `measure()` block."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from math import inf

from msgspec import structs

from pytest_gpumem import stdlib
from pytest_gpumem.analysis.advice import advice_for
from pytest_gpumem.analysis.functions import FunctionProfile
from pytest_gpumem.analysis.kinds import LEAST_OF_A_GRAPH, Autograd, Kinds
from pytest_gpumem.analysis.makeup import Makeup, makeup_of
from pytest_gpumem.analysis.profile import Profile, Window, levels_of, profile_log
from pytest_gpumem.analysis.reserving import Gaps, Reserved, replay
from pytest_gpumem.analysis.sites import SiteFinder, matches_any
from pytest_gpumem.capture.holders.tensors import live_addresses
from pytest_gpumem.capture.recorder import EventRange, Position, Reason, Recorder
from pytest_gpumem.capture.sharing import Blocks, autograd_nodes
from pytest_gpumem.measuring.blame import blame, blame_blocks, explain_segments, functions_of, packages_behind
from pytest_gpumem.measuring.children import ChildParts
from pytest_gpumem.measuring.garbage import Collections, collections_in, release_step_by_step
from pytest_gpumem.measuring.measured import (
    COMPILER_SCALARS,
    ByProcess,
    Figure,
    Functions,
    Part,
    Sites,
    Usage,
    joined_functions,
)
from pytest_gpumem.notes import Note, NoteKind
from pytest_gpumem.sizes import format_size
from pytest_gpumem.trace import MemoryLog, Stack

_OTHER_THREAD = Note(
    "other-thread", "it began or ended on another thread, which the CPU profiler doesn't see"
)
_UNSEEN_FREES = Note("unseen-frees", "another thread may have freed what looks alive")
_REPLAYED = Note(
    "graph-replay",
    "it replayed a CUDA graph that was captured earlier: a replay allocates nothing, so that graph's "
    "memory counts only where it was captured",
)
_NOTED: dict[Reason, NoteKind] = {
    Reason.COMPILER: "compiling",
    Reason.AUTOTUNER: "autotuning",
    Reason.BENCHMARK: "autotuning",
}
_STILL_ITS_OWN = (Reason.TRY, Reason.EXCLUDED, Reason.IGNORED)
"""These count among its `allocations`."""
_REASONS = tuple(Reason)


class LivePart:
    def __init__(
        self,
        recorder: Recorder,
        finder: SiteFinder,
        ignore: Sequence[str] = (),
        children: ChildParts | None = None,
        *,
        with_functions: bool = False,
    ) -> None:
        self._with_functions = with_functions
        self.children = children
        self.recorder = recorder
        self.finder = finder
        self.ignore = ignore
        self.begin = recorder.now()
        self.end: Position | None = None
        self.older_gaps: Callable[[], Mapping[str, Gaps]] = dict
        """Those around older tensors, by device."""
        self.fixture_blocks: Mapping[str, Blocks] = {}
        """What function-scoped fixtures hold as it begins, by device."""
        self.older_blocks: Callable[[], Iterable[tuple[int, Stack]]] = tuple
        """The sizes and stacks of what all of its test's fixtures hold."""
        self._pinned = [recorder.pinned()] * 2
        self._nodes, self._has_unused_graph = autograd_nodes(), False
        self._forget()

    def _forget(self) -> None:
        self._frees_until: Position | None = None
        self._profiles: dict[str, Profile] | None = None
        self._reserved: dict[str, Reserved | None] = {}
        self._compiler_kept: dict[str, list[int]] | None = None
        self._unmeasured_reason: Note | None = None
        self._notes: list[Note] = []
        self._own: dict[tuple[bool, bool], Part] = {}
        self._alive_at_end: dict[str, int] = {}
        self._left_out: dict[str, dict[Reason, set[int]]] = {}
        self._all_on_card: dict[str, tuple[Profile, Reserved | None]] = {}
        self._kinds: dict[str, Kinds] = {}
        self._function_profiles: list[FunctionProfile] | None = None

    def stop(self) -> None:
        """End here. A second call moves the end."""
        self._forget()
        self.end = self.recorder.now()
        self._pinned[1] = self.recorder.pinned()
        unused_nodes = autograd_nodes() - max(self._nodes, self.recorder.nodes_at_backward)
        self._has_unused_graph = unused_nodes >= LEAST_OF_A_GRAPH
        if self.children is not None:
            self.children.stop()

    def close(self) -> None:
        if self.children is not None:
            self.children.close()

    # Which events count.

    def profiles(self) -> dict[str, Profile]:
        """Each device that was used, with the events behind its figures."""
        if self._profiles is None:
            assert self.end is not None
            if not self.recorder.has_read(self.end):
                self.recorder.read()
            self._unmeasured_reason = self.recorder.unmeasured_reason
            if self.begin.positions is None or self.end.positions is None:
                self._unmeasured_reason = self._unmeasured_reason or _OTHER_THREAD
            self._profiles = {} if self._unmeasured_reason else self._profile_devices()
        return self._profiles

    def _profile_devices(self) -> dict[str, Profile]:
        profiles = {}
        for device, log in self.recorder.trace.memory.items():
            if events := self._events(device):
                left_out = self._left_out[device] = self.find_left_out(device, events)
                frees_until = None if self._frees_until is None else self._frees_until.on(device)
                profile = profile_log(log, window_of(events, left_out, frees_until))
                if profile.figures.allocations or profile.figures.earlier_freed or _NOTED.keys() & left_out:
                    profiles[device] = profile
                    self._alive_at_end.setdefault(device, profile.figures.unreleased or 0)
        return profiles

    def _events(self, device: str) -> range:
        assert self.end is not None
        return range(self.begin.on(device), self.end.on(device))

    def find_left_out(self, device: str, events: range) -> dict[Reason, set[int]]:
        """Each has the first reason that applies, so a workspace stays one whoever made it."""
        recorder, log, taken, found = self.recorder, self.recorder.trace.memory[device], set[int](), {}
        for reason in _REASONS:
            indices: Iterable[int]
            if reason is Reason.IGNORED:
                indices = self._at_ignored_sites(log, events)
            elif reason in recorder.ranges:
                inside = self._on(device, recorder.ranges[reason])
                indices = [index for each in inside for index in each if log.sizes[index] > 0]
            else:
                indices = recorder.left_out(reason, device)
            if indices and (own := {index for index in indices if index in events} - taken):
                found[reason] = own
                taken |= own
        return found

    def _at_ignored_sites(self, log: MemoryLog, events: range) -> list[int]:
        if not self.ignore or log.stacks is None:
            return []
        names = {index: self.finder.site(log.stacks[index]).name for index in events if log.sizes[index] > 0}
        matching = {name for name in set(names.values()) if matches_any(name, self.ignore)}
        return [index for index, name in names.items() if name in matching]

    def left_out(self, device: str, *reasons: Reason) -> set[int]:
        found = self._left_out.get(device, {})
        return set().union(*(found[reason] for reason in reasons if reason in found))

    def _on(self, device: str, event_ranges: list[EventRange]) -> list[range]:
        """The events of those that began in this part."""
        if not event_ranges:
            return []
        first, last = (
            bisect_right(event_ranges, serial, key=lambda each: each.begin.serial)
            for serial in (self.begin.serial, self.end.serial if self.end else inf)
        )
        length = len(self.recorder.trace.memory[device].sizes)
        return [each.on(device, length) for each in event_ranges[first:last]]

    # What stays after the end.

    def has_survivors(self) -> bool:
        return any(profile.unreleased for profile in self.profiles().values())

    def collect_garbage(self, drop_pytest_refs: Callable[[], None] = lambda: None) -> None:
        """Let later frees count against `unreleased`."""
        release_step_by_step(self.has_survivors, self._catch_up, drop_pytest_refs)
        if self.has_survivors():
            self.recorder.release_finished()
            self._catch_up()
        if self.recorder.misses_frees and self.has_survivors():
            alive = live_addresses()
            for profile in self.profiles().values():
                if any((profile.log.addresses or ())[index] not in alive for index in profile.unreleased):
                    self._forget_unreleased(_UNSEEN_FREES)
        if self.children is not None:
            self.children.collect_garbage()

    def _catch_up(self) -> None:
        last, self._frees_until = self._frees_until or self.end, self.recorder.now()
        self.recorder.read()
        if self.recorder.unmeasured_reason or self._frees_until.positions is None:
            self._forget_unreleased(self.recorder.unmeasured_reason or _OTHER_THREAD)
        elif last is not None and last.positions != self._frees_until.positions:
            self._profiles, self._own = self._profile_devices(), {}

    def _forget_unreleased(self, why: Note) -> None:
        self._notes.append(Note(why.kind, f"unreleased is unknown: {why.text}"))
        self._own = {}
        for profile in self.profiles().values():
            profile.figures = structs.replace(profile.figures, unreleased=None, unreleased_count=None)
            profile.unreleased = []

    def find_what_compilers_kept(self) -> None:
        """Call this just after the end, before a teardown can reset the compiler."""

        def alive() -> dict[str, list[int]]:
            found = {}
            for device, profile in self.profiles().items():
                made = self.left_out(device, Reason.COMPILER, Reason.AUTOTUNER)
                found[device] = _only(profile.log, made, len(profile.log.sizes)).unreleased if made else []
            return found

        self._compiler_kept, self._own = alive(), {}
        logs = self.recorder.trace.memory
        if (
            sum(logs[on].sizes[i] for on, kept in self._compiler_kept.items() for i in kept)
            > COMPILER_SCALARS
        ):
            stdlib.collect()  # compiled graphs are full of cycles
            self.recorder.read()
            self._compiler_kept = alive()

    # The figures.

    def parts(self, *, with_sites: bool = False, with_waste: bool = False) -> ByProcess:
        own = self.own(with_sites=with_sites, with_waste=with_waste)
        return {"": own} if self.children is None else self.children.added_to(own)

    def own(self, *, with_sites: bool = False, with_waste: bool = False) -> Part:
        """The part in this process alone."""
        profiles = self.profiles()
        if self._unmeasured_reason:
            return Part(
                None,
                notes=[Note(self._unmeasured_reason.kind, f"not measured: {self._unmeasured_reason.text}")],
            )
        if (False, False) not in self._own:
            devices = {device: self._usage(device, profile) for device, profile in profiles.items()}
            self._own[False, False] = Part(
                devices,
                functions=self.functions() if self._with_functions else None,
                pinned=self._most_pinned(),
                notes=[*self.recorder.notes, *self._notes_on(devices.values()), *self._notes],
            )
        if (with_sites, with_waste) not in self._own:
            self._own[with_sites, with_waste] = self._with_sites(self._own[False, False], with_waste)
        return self._own[with_sites, with_waste]

    def _usage(self, device: str, profile: Profile) -> Usage:
        log, reserved, kept = profile.log, self._replayed(device), self._compiler_kept
        figures = structs.asdict(profile.figures) | {"reserved_peak": reserved.peak if reserved else None}

        collections, garbage, held_garbage, freed = self._collections(device), 0, 0, 0
        older_frees = collections.frees_of(self.fixture_blocks.get(device, {}), profile).values()
        if collections.automatic or older_frees:
            lifetimes = collections.lifetimes(profile)
            levels = levels_of(profile, lifetimes)
            highest, last = max(levels), levels[-1]
            garbage, held_garbage = highest - (profile.figures.peak or 0), last - self._alive_at_end[device]
            freed = highest - max(levels_of(profile, lifetimes, older_frees)) if older_frees else 0

        # Only the first user of a stream makes its workspace, so a baseline counts the streams.
        streams = log.streams
        used = set() if streams is None else set(streams[profile.begin : profile.end]) - {0}
        if streams is not None and used:
            used &= {streams[index] for index in profile.counted()}
        made = {streams[i] for i in self.workspaces_made(device)} if streams is not None and used else set()
        return Usage(
            **figures,
            fixtures_freed=freed,
            garbage=garbage,
            held_garbage=held_garbage,
            collectable=self._alive_at_end[device] + collections.freed,
            compiler_kept=None if kept is None else sum(log.sizes[index] for index in kept.get(device, ())),
            side_streams=len(used),
            new_workspaces=len(made & used),
        )

    def _collections(self, device: str) -> Collections:
        recorder = self.recorder
        automatic, asked = (
            self._on(device, each) for each in (recorder.collections, recorder.full_collections)
        )
        return collections_in(recorder.trace.memory[device].sizes, automatic, asked)

    def workspaces_made(self, device: str) -> list[int]:
        """Without the few bytes of generator state that a graph's capture makes."""
        sizes = self.recorder.trace.memory[device].sizes
        return [index for index in self.left_out(device, Reason.WORKSPACE) if sizes[index] > COMPILER_SCALARS]

    def _with_sites(self, part: Part, with_waste: bool) -> Part:
        sites: dict[str, Sites] = {}
        waste, makeup, packages = {}, {}, set()
        for device, profile in self.profiles().items():
            log, at_peak = profile.log, profile.at_peak()
            behind = {
                "peak": at_peak,
                "unreleased": profile.unreleased,
                "compiler_kept": (self._compiler_kept or {}).get(device, []),
            }
            if with_waste:
                on_card = self.on_card(device)[0]
                behind["workspace"] = self.workspaces_made(device)
                behind["footprint"] = [index for index in on_card.at_peak() if index in profile.left_out]
            sites[device] = {name: blame(log, each, self.finder) for name, each in behind.items() if each}  # type: ignore[misc]
            if with_waste and (blocks := self.fixture_blocks.get(device)):
                freed = self._collections(device).frees_of(blocks, profile)
                kept = [block for address, block in blocks.items() if address not in freed]
                sites[device]["total_peak"] = blame_blocks(kept, self.finder)
            makeup[device] = self._makeup(device, at_peak, with_advice=with_waste)
            packages |= packages_behind(log, {*at_peak, *profile.unreleased}, self.finder)
            if with_waste and (segments := explain_segments(profile, self.finder)):
                sites[device]["reserved_peak"], waste[device] = segments.sites, segments.explanation
        functions = self.functions(with_sites=True) if self._with_functions else None
        return structs.replace(
            part, sites=sites, waste=waste, makeup=makeup, packages=sorted(packages), functions=functions
        )

    def functions(self, *, with_sites: bool = False) -> Functions:
        collections = {device: self._collections(device) for device in self.profiles()}
        if self._function_profiles is None:
            self._function_profiles = [
                FunctionProfile(profile.log, collections[device].lifetimes(profile), self.finder)
                for device, profile in self.profiles().items()
            ]
        found = [functions_of(each, self.finder, with_sites=with_sites) for each in self._function_profiles]
        # NCCL frees a collective's tensors from a thread of its own.
        is_timed = self.recorder.most_nccl_groups or self.recorder.misses_frees
        is_timed = is_timed or any(each.may_lack_frees for each in collections.values())
        return structs.replace(joined_functions(found), **({"area": None} if is_timed else {}))

    def kinds(self, device: str) -> Kinds:
        if device not in self._kinds:
            profile = self.profiles()[device]
            calls = self._on(device, self.recorder.backward_calls)
            autograd = Autograd([each for each in calls if each], self._has_unused_graph)
            self._kinds[device] = Kinds(profile, self.finder, autograd, self.older_blocks())
        return self._kinds[device]

    def _makeup(self, device: str, at_peak: list[int], *, with_advice: bool) -> dict[Figure, Makeup]:
        kinds = self.kinds(device)
        alive_at_end = [index for index, freed_at in kinds.lifetimes.items() if freed_at == kinds.profile.end]
        advice = advice_for(kinds) if with_advice else []
        return {"peak": makeup_of(kinds, at_peak, advice), "held": makeup_of(kinds, alive_at_end)}

    def _most_pinned(self) -> int | None:
        """torch keeps one highest level, which is reset as a recording starts."""
        before, after = self._pinned
        if before is None or after is None:
            return None
        if after.ever == before.ever:
            return 0
        return after.highest - before.now if after.highest > before.highest else None

    def _notes_on(self, usages: Iterable[Usage]) -> list[Note]:
        """What the figures leave out, or may vary by."""
        assert self.end is not None
        recorder, notes, charged = self.recorder, [], 0
        if garbage := sum(each.garbage or 0 for each in usages):
            text = f"the peak may be up to {format_size(garbage)} higher in another run"
            notes.append(
                Note("garbage", f"{text}: tensors in reference cycles wait for a garbage collection")
            )
        for device, log in recorder.trace.memory.items():
            events = self._events(device)
            for reason, made in self._left_out.get(device, {}).items():
                if reason in _NOTED and sum(log.sizes[index] for index in made) >= COMPILER_SCALARS:
                    taken = format_size(_only(log, made, events.stop).figures.peak)
                    notes.append(
                        Note(_NOTED[reason], f"left out of the peak: {reason.value} took up to {taken}")
                    )
            stand_ins = recorder.stand_ins.get(device, ())
            charged = max([charged, *(log.sizes[index] for index in stand_ins if index in events)])
        if charged:
            text = "each call of a compiled CUDA graph counts as what its warm-up took"
            notes.append(Note("graph-replay", f"{text}: up to {format_size(charged)}"))
        first, last = (bisect_left(recorder.replays, (moment.serial,)) for moment in (self.begin, self.end))
        if any(each.captured_at < self.begin.serial for each in recorder.replays[first:last]):
            notes.append(_REPLAYED)
        return notes

    def on_card(self, device: str) -> tuple[Profile, Reserved | None]:
        """All that the part allocated, whatever its own figures leave out. Workspaces are counted apart."""
        if device not in self._all_on_card:
            profile = self.profiles()[device]
            unreal = self.left_out(device, Reason.PLUGIN, Reason.TRY, Reason.WORKSPACE)
            unreal.update(_searches(profile.log, self.left_out(device, Reason.BENCHMARK)))
            if self.left_out(device, Reason.GRAPH_TREE):  # so its real allocations are here
                unreal.update(self.recorder.stand_ins.get(device, ()))
            if unreal.issuperset(profile.left_out):
                self._all_on_card[device] = profile, self._replayed(device)
            else:
                whole = profile_log(profile.log, Window(profile.begin, profile.end, not_own=unreal))
                self._all_on_card[device] = whole, replay(whole)
        return self._all_on_card[device]

    def _replayed(self, device: str) -> Reserved | None:
        if device not in self._reserved:
            self._reserved[device] = replay(self.profiles()[device])
        return self._reserved[device]


def window_of(events: range, left_out: Mapping[Reason, set[int]], frees_until: int | None = None) -> Window:
    ignored, not_own = set[int](), set[int]()
    for reason, indices in left_out.items():
        if reason is not Reason.WORKSPACE:
            (ignored if reason in _STILL_ITS_OWN else not_own).update(indices)
    return Window(
        events.start, events.stop, frees_until, ignored, not_own, left_out.get(Reason.WORKSPACE, ())
    )


def _only(log: MemoryLog, allocations: set[int], end: int) -> Profile:
    """The profile of these allocations alone."""
    events = range(min(allocations), end)
    others = [index for index in events if log.sizes[index] > 0 and index not in allocations]
    return profile_log(log, Window(events.start, end, ignored=others))


def _searches(log: MemoryLog, scratch: Collection[int]) -> list[int]:
    """cuDNN's search takes what is free, so it always fits. The chosen plan's scratch follows its free."""
    return [index for index in scratch if index + 2 in scratch and log.sizes[index + 1] == -log.sizes[index]]
