"""One recording of the CUDA allocator."""

from collections.abc import Callable
from typing import Any

from pytest_gpumem import stdlib
from pytest_gpumem.capture.bindings import calls, hide_from_compiler
from pytest_gpumem.capture.cuda import workspaces
from pytest_gpumem.capture.cuda.allocator import lock, the_allocator
from pytest_gpumem.capture.cuda.device_log import DeviceLog
from pytest_gpumem.capture.cuda.history import Entry
from pytest_gpumem.capture.cuda.stacks import LazyStacks
from pytest_gpumem.capture.profiler import ProfilerSession
from pytest_gpumem.capture.recorder import (
    TORCH_ERRORS,
    Mark,
    Pinned,
    Recorder,
    RecordOptions,
    Stretch,
    runs_library,
    unusable_torch,
    users_stack,
)
from pytest_gpumem.gc_pause import collector_paused
from pytest_gpumem.notes import Note
from pytest_gpumem.trace import Emptying, Stack, Trace

SITE_LIMIT = 500_000
"""Allocations past this many have no stack, unless a figure depends on sites."""
_READ_EVERY = 100_000
_INTERRUPTED = Note(
    "history-interrupted",
    "the allocator's history was interrupted, or its counters were reset from native code, and the two "
    "disagree; leave history on, with room for all entries",
)
_START_UNSEEN = Note(
    "start-unseen", "CUDA started without torch.cuda.init(), as it does under a mock; call that first"
)
_BY_SIZE = Note(
    "workspaces-by-size",
    "approximate: cuBLAS's workspaces could not be cleared, so they were told from tensors by size",
)
_OWN_PROFILER = Note("partial-operators", "operators are partial: the test ran a profiler of its own")


class CudaRecorder(Recorder):
    def __init__(self, options: RecordOptions) -> None:
        super().__init__(Trace("cuda-history"), options)
        self._allocator = the_allocator()
        self._logs: dict[str, DeviceLog] = {}
        """In order of index. Empty until CUDA starts."""
        self._backward_calls: list[tuple[Stretch, Stack]] = []
        self._clears: list[Stretch] = []
        self._session: ProfilerSession | None = None
        started = self._allocator.devices() > 0
        if options.operators_folder:
            self._session = ProfilerSession(
                options.operators_folder,
                self.profiler_exports,
                lambda: self.note(_OWN_PROFILER),
                gpu=options.device_activity and started,
            )
        self.blind = self._allocator.why_no_history()
        self._allocator.listener = self
        if started:
            self.on_cuda_started()

    def on_cuda_started(self) -> None:
        try:
            self.blind = self.blind or self._allocator.why_no_history()
            with lock:
                if not self.blind and not self._logs:
                    self._start()
        except TORCH_ERRORS as error:
            self.blind = unusable_torch(error)

    def _start(self) -> None:
        allocator = self._allocator
        devices = range(allocator.devices())
        stats = list(map(calls.memory_stats, devices))
        allocator.history.start(with_stacks=not self.options.only_frees)
        if calls.reset_pinned_peak is not None:
            calls.reset_pinned_peak()
        allocator.keep_polling()
        if stats != list(map(calls.memory_stats, devices)):  # another thread is at work
            fetched = allocator.history.fetch(len(devices))
            if fetched is None:
                self.blind = _INTERRUPTED
                return
            stats = fetched.stats
        logs = {}
        for device in devices:
            name = f"cuda:{device}"
            stacks = LazyStacks(name, self._backward_calls, self.options.is_users)
            logs[name] = DeviceLog(stats[device], allocator.totals(device, stats[device]), stacks)
            self.trace.memory[name] = logs[name].log
        self._logs = logs

    def mark(self) -> Mark:
        logs = enumerate(self._logs.items())
        return Mark({name: log.position(self._allocator.totals(device)) for device, (name, log) in logs})

    def _read(self) -> bool:
        with lock, collector_paused():
            try:
                self.blind = self.blind or self._allocator.why_no_history()
                if not self._logs and self._allocator.devices():
                    self.blind = self.blind or _START_UNSEEN
                self._read_history()
                if not self.options.only_frees:
                    self._identify_workspaces()
            except TORCH_ERRORS as error:
                self.blind = unusable_torch(error)
        return True

    def _read_history(self, *, clear: bool = False) -> list[list[Entry]]:
        """Even when the counters show nothing new: they are the cross-check, and may have been reset."""
        if self.blind or not self._logs:
            return []
        allocator = self._allocator
        fetched = allocator.history.fetch(len(self._logs), clear=clear)
        for device, log in enumerate(self._logs.values()):
            totals = fetched and allocator.totals(device, fetched.stats[device])
            log.log.settings = allocator.history.settings
            entries = fetched.entries[device] if fetched else []
            if not (
                fetched and totals and log.append(entries, totals, fetched.overlaps, allocator.captured_graph)
            ):
                self.blind = _INTERRUPTED
        return fetched.entries if fetched and not self.blind else []

    def on_poll(self) -> None:
        history, logs = self._allocator.history, self._logs.values()
        if self.blind:
            history.clear()
            return
        logged = sum(len(log.stacks) for log in logs)
        if sum((self.mark().positions or {}).values()) - logged < _READ_EVERY:
            return
        try:
            self._read_history(clear=True)
        except TORCH_ERRORS as error:
            self.blind = unusable_torch(error)
        for log in logs:
            log.stacks.compact()
        too_long = sum(len(log.stacks) for log in logs) > 2 * SITE_LIMIT
        if too_long and not self.options.every_site and history.is_ours:
            history.start(with_stacks=False)
            limit = f"figures are exact, but only the first {SITE_LIMIT:,} or so allocations have sites"
            self.note(Note("site-limit", limit))

    def _identify_workspaces(self) -> None:
        if self.blind or not self._logs:
            return
        # A graph may still point into a workspace.
        by_size = self._allocator.captured_graph or not self.options.may_clear_workspaces
        sizes = workspaces.current_sizes() if by_size else workspaces.possible_sizes()
        suspects = {name: log.take_survivors_sized(sizes) for name, log in self._logs.items()}
        if any(suspects.values()) and by_size:
            self.note(_BY_SIZE)
            for name, found in suspects.items():
                self.workspaces.setdefault(name, set()).update(found)
        elif any(suspects.values()):
            self._clear_and_restore(sizes)
        while self._clears and not self.blind:
            clear = self._clears.pop()
            for name, log in self._logs.items():
                frees = (i for i in clear.on(name, 0) if -log.log.sizes[i] in sizes)
                made_here = (index for index in map(log.allocation_of, frees) if index is not None)
                self.workspaces.setdefault(name, set()).update(made_here)

    def _clear_and_restore(self, sizes: set[int]) -> None:
        ours = Stretch(self.mark())
        self.around_workspace_clear(calls.clear_workspaces)
        for device, entries in enumerate(self._read_history()):
            freed = [each for each in entries if each["action"] == "free_requested" and each["size"] in sizes]
            count = len(self._clears[-1].on(f"cuda:{device}", 0))
            if cleared := [(each["stream"], each["size"]) for each in freed[-count:] if count]:
                self._allocator.workspaces.restore(device, cleared)
        ours.end = self.mark()
        self._read_history()
        own_sizes = {*sizes, *workspaces.SCRATCH_SIZES}  # another thread may have been at work too
        for name, log in self._logs.items() if not self.blind else ():
            own = (index for index in ours.on(name, 0) if abs(log.log.sizes[index]) in own_sizes)
            self.own_events.setdefault(name, set()).update(own)
            log.take_survivors_sized(sizes)

    def pinned(self) -> Pinned | None:
        if calls.pinned_stats is None:
            return None
        if not self._logs:
            return Pinned()
        used = calls.pinned_stats().get("active_bytes")
        return used and Pinned(used["current"], used["peak"], used["allocated"])

    def workspace_size(self) -> int | None:
        return max(workspaces.current_sizes(), default=0) if self._allocator.devices() else 0

    def empty_cache(self) -> None:
        calls.empty_cache()

    def on_cache_emptied(self) -> None:
        now = self.mark()
        for name, log in self._logs.items():
            log.log.emptyings.append(Emptying(now.on(name)))

    def around_backward(self, run: Callable[[], Any]) -> Any:
        stack = users_stack(stdlib.get_frame(1), self.options.is_users, runs_library)
        if not stack:
            return run()
        stretch = Stretch(self.mark())
        self._backward_calls.append((stretch, stack))
        try:
            return run()
        finally:
            stretch.end = self.mark()

    def around_workspace_clear(self, clear: Callable[[], None]) -> None:
        with lock, collector_paused():
            before = self.mark()
            clear()
            self._clears.append(Stretch(before, self.mark()))

    def around_history_switch(self, switch: Callable[[], None]) -> None:
        """Save what history has before the test clears it, and go on with the test's or a new one."""
        history = self._allocator.history
        with lock, collector_paused():
            self._read_history()
            history.stop()
            try:
                switch()
            finally:
                if self._logs and not self.blind:
                    history.start()

    def stop_detail(self) -> None:
        if self._session is not None:
            self._session.stop()

    def close(self) -> None:
        self.stop_detail()
        with lock:
            if self._allocator.listener is self:  # not in a forked child
                self._allocator.listener = None
                self._allocator.history.stop()


hide_from_compiler(
    CudaRecorder.on_cache_emptied,
    CudaRecorder.mark,
    CudaRecorder.around_backward,
    CudaRecorder.around_workspace_clear,
)
