"""One set-up of a fixture, and what becomes of its memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from msgspec.structs import replace

from pytest_gpumem import stdlib
from pytest_gpumem.analysis.reserving import Gaps
from pytest_gpumem.analysis.sites import SiteFinder
from pytest_gpumem.capture import sharing
from pytest_gpumem.capture.holders.tensors import live_addresses
from pytest_gpumem.capture.recorder import DeviceKind, Reason, RecordOptions
from pytest_gpumem.capture.sharing import Blocks, Followed
from pytest_gpumem.measuring.blame import blame
from pytest_gpumem.measuring.children import ChildParts, own_channel, watch_children, watching_children
from pytest_gpumem.measuring.explaining import holders_in
from pytest_gpumem.measuring.footprint import gaps_after, whole_footprint
from pytest_gpumem.measuring.garbage import release_step_by_step
from pytest_gpumem.measuring.live_part import LivePart
from pytest_gpumem.measuring.measured import ByProcess, Holder, Part, SetUp, total_of, without_unreleased
from pytest_gpumem.notes import Note
from pytest_gpumem.trace import MemoryLog

_IN_TRACEBACK = Note("unseen-frees", "pytest may hold its value in a failed test's traceback")
_OTHER_THREAD = Note("unseen-frees", "another thread may have freed what looks alive")


class FixtureMemory:
    def __init__(self, finder: SiteFinder, set_up: SetUp) -> None:
        self.set_up = set_up
        self.is_idle = False
        """Whether it is known to have allocated nothing."""
        self.is_in_traceback = False
        """Whether a test that used it has failed."""
        self.gaps: Mapping[str, Gaps] = {}
        self._finder = finder
        self._live: LivePart | None = None
        self._children: ChildParts | None = None
        self._followed: Followed | None = None
        self._parts: ByProcess = {"": Part(None)}
        self._has_ended = False

    @contextmanager
    def setting_up(
        self, kind: DeviceKind, options: RecordOptions, ignore: Sequence[str], older_gaps: Mapping[str, Gaps]
    ) -> Iterator[None]:
        __tracebackhide__ = True
        # A body or a fixture that asked for this one by name doesn't pay for it, in any process.
        channel = own_channel()
        with ExitStack() as stack:
            if channel and channel.running:
                stack.enter_context(watching_children("exclude"))
            recorder = sharing.join(kind, options._replace(operators_folder=None))
            stack.callback(sharing.leave, recorder)
            stack.enter_context(recorder.leaving_out(Reason.FIXTURE))
            live = LivePart(recorder, self._finder, ignore, watch_children(ignore), with_functions=True)
            live.older_gaps = lambda: older_gaps
            stack.callback(lambda: None if self._children else live.close())
            stack.callback(self._take, live)
            yield

    def _take(self, live: LivePart) -> None:
        live.stop()
        if live.has_survivors() and stdlib.gc_is_enabled() and stdlib.collect(1):
            live.stop()
        live.find_what_compilers_kept()
        # A wider fixture outlives many tests, and its recording shouldn't.
        is_wide = self.set_up.scope != "function"
        self._live = None if is_wide else live
        self._parts = {name: _as_held(part) for name, part in live.parts().items()}
        total = total_of(self._parts)
        self.is_idle = total.allocations == 0 and not total.compiler_kept
        own = _as_held(live.own(with_sites=True, with_waste=True)) if is_wide else self._parts[""]
        if total.peak is None:
            self._parts[""], self._live = replace(self._parts[""], set_up=self.set_up), None
            return
        self._parts[""] = replace(own, set_up=self.set_up, footprint=whole_footprint(live))
        self.gaps = gaps_after(live)
        if live.children is not None and live.children.hold_memory():
            self._children = live.children
        alive = {}
        for device, profile in live.profiles().items():
            log = profile.log
            assert log.addresses is not None
            assert log.stacks is not None
            alive[device] = {log.addresses[i]: (log.sizes[i], log.stacks[i]) for i in profile.unreleased}
        assert live.end is not None
        self._followed = Followed(alive, live.recorder, live.end)
        sharing.follow(self._followed)

    def parts(self, *, with_sites: bool = False, with_waste: bool = False) -> ByProcess:
        own = self._parts[""]
        if self._live is None or not with_sites or self.is_idle:
            return self._parts
        found = _as_held(self._live.own(with_sites=True, with_waste=with_waste))
        sites = {device: {**each, **own.sites.get(device, {})} for device, each in found.sites.items()}
        own = replace(
            own,
            sites=sites,
            waste=found.waste,
            makeup=found.makeup,
            packages=found.packages,
            functions=found.functions,
        )
        return {**self._parts, "": own}

    def blocks(self) -> Mapping[str, Blocks]:
        """What it is known to hold, by device, as of the start of the recording in progress."""
        return self._followed.alive if self._followed and not self._followed.missed else {}

    def has_survivors(self) -> bool:
        return bool(self._followed) and self._followed is not None and self._followed.missed is None

    def end(self) -> None:
        """Read `unreleased`, after its teardown and after `collect_garbage`."""
        followed, children = self._followed, self._children
        if followed is None or self._has_ended:
            return
        self._has_ended = True
        sharing.stop_following(followed)
        logs, why = self._survivors(), None
        if children is not None:
            children.collect_garbage()
            children.close()
            why = children.lost
        if followed and self.is_in_traceback:
            why = _IN_TRACEBACK
        elif followed and followed.missed:
            why = followed.missed
        elif followed and followed.other_threads_ran:
            alive = live_addresses()
            why = why if all(alive >= set(log.addresses or ()) for log in logs.values()) else _OTHER_THREAD
        own = self._parts[""]
        if why is not None:
            notes = [Note(why.kind, f"unreleased is unknown: {why.text}"), *own.notes]
            is_excused = why in (_IN_TRACEBACK, sharing.NOT_RECORDED)
            self._parts = {**self._parts, "": replace(own, notes=notes, ends_later=is_excused)}
            return
        left = {
            "": {on: (log.sizes, blame(log, range(len(log.sizes)), self._finder)) for on, log in logs.items()}
        }
        for name, child in children.processes.items() if children else ():
            left[name] = {
                on: ([each.unreleased] if each.unreleased else [], child.sites_on(on, "unreleased"))
                for on, each in (child.devices or {}).items()
            }
        parts = {}
        for name, part in self._parts.items():
            devices, sites = dict(part.devices or {}), dict(part.sites)
            for device, usage in devices.items():
                sizes, blamed = left.get(name, {}).get(device, ((), []))
                devices[device] = replace(usage, unreleased=sum(sizes), unreleased_count=len(sizes))
                sites[device] = {**sites.get(device, {}), "unreleased": blamed}
            parts[name] = replace(part, devices=devices, sites=sites)
        self._parts = parts

    def holders(self, roots: Mapping[str, object]) -> list[Holder]:
        survivors = [(log, range(len(log.sizes))) for log in self._survivors().values()]
        return holders_in(survivors, self._finder, roots, {})

    def _survivors(self) -> dict[str, MemoryLog]:
        logs = {}
        for device, blocks in self._followed.alive.items() if self._followed is not None else ():
            if blocks:
                sizes, stacks = zip(*blocks.values(), strict=True)
                logs[device] = MemoryLog(sizes, list(blocks), stacks=stacks)
        return logs


def _as_held(part: Part) -> Part:
    """What is alive as a set-up ends is held. Whether it is released is known after teardown."""
    if not part.devices:
        return part
    devices = {device: replace(each, held=each.unreleased) for device, each in part.devices.items()}
    sites = {device: {**each, "held": each.get("unreleased", [])} for device, each in part.sites.items()}
    return without_unreleased(replace(part, devices=devices, sites=sites))


def collect_garbage(fixtures: Sequence[FixtureMemory], drop_pytest_refs: Callable[[], None]) -> None:
    """Find what fixtures that have been torn down still hold."""
    if any(each.has_survivors() for each in fixtures):
        if all(each.is_in_traceback for each in fixtures):  # no collection would free them
            sharing.catch_up()
        else:
            release_step_by_step(
                lambda: any(each.has_survivors() for each in fixtures), sharing.catch_up, drop_pytest_refs
            )
    for fixture in fixtures:
        fixture.end()
