"""One recording of the CUDA allocator."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import takewhile
from typing import Any

from pytest_gpumem import stdlib
from pytest_gpumem.capture import compiling
from pytest_gpumem.capture.bindings import calls, hide_from_compiler
from pytest_gpumem.capture.cuda import collectives, cudnn, workspaces
from pytest_gpumem.capture.cuda.allocator import lock, the_allocator
from pytest_gpumem.capture.cuda.device_log import DeviceLog, Stacks
from pytest_gpumem.capture.cuda.graphs import NEVER_SEEN
from pytest_gpumem.capture.cuda.history import Entry
from pytest_gpumem.capture.cuda.lasting_scratch import LastingScratch
from pytest_gpumem.capture.profiler import OWN_PROFILER, ProfilerSession
from pytest_gpumem.capture.recorder import (
    TORCH_ERRORS,
    EventRange,
    Pinned,
    Position,
    Reason,
    Recorder,
    RecordOptions,
    runs_library,
    unusable_torch,
    users_stack,
)
from pytest_gpumem.gc_pause import collector_paused
from pytest_gpumem.notes import Note
from pytest_gpumem.trace import Emptying, Stack, Trace

_READ_EVERY = 100_000
_INTERRUPTED = Note(
    "history-interrupted",
    "the allocator's history was interrupted, or its counters were reset from native code, and the two "
    "disagree; leave history on, with room for all entries",
)
_START_UNSEEN = Note(
    "start-unseen", "CUDA started without torch.cuda.init(), as it does under a mock; call that first"
)
_RNG_STATE_SIZE = 8
_NO_KERNELS = Note("partial-operators", "kernels are missing: CUDA was started on another thread")


class CudaRecorder(Recorder):
    def __init__(self, options: RecordOptions) -> None:
        super().__init__(Trace("cuda-history"), options)
        self._allocator = the_allocator()
        self._older_workspaces = self._allocator.workspace_bytes.copy()
        self._logs: dict[str, DeviceLog] = {}
        """In order of index. Empty until CUDA starts."""
        self._backward_calls: list[tuple[EventRange, Stack]] = []
        """Those whose events may not have been read yet, each with its callers."""
        self._lasting = LastingScratch(self, self._logs, self._read_history)
        self._capture_starts: list[EventRange] = []
        self._restorations: list[EventRange] = []
        self._benchmarks = cudnn.Benchmarks(self.now)
        self._session: ProfilerSession | None = None
        started = self._allocator.devices() > 0
        if options.operators_folder:
            self._session = ProfilerSession(
                options.operators_folder,
                self.profiler_exports,
                lambda: self.note(OWN_PROFILER),
                gpu=options.device_activity and started,
                synchronize=self._synchronize,
            )
        self.unmeasured_reason = self._allocator.why_no_history()
        self._allocator.listener = self
        self.on_new_process_group()
        if started:
            self._start_history()

    def on_cuda_started(self) -> None:
        self._start_history()
        if self._session and self.options.device_activity and not self._session.restart_with_gpu():
            self.note(_NO_KERNELS)

    def _start_history(self) -> None:
        try:
            self.unmeasured_reason = self.unmeasured_reason or self._allocator.why_no_history()
            with lock:
                if not self.unmeasured_reason and not self._logs:
                    self._start()
        except TORCH_ERRORS as error:
            self.unmeasured_reason = unusable_torch(error)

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
                self.unmeasured_reason = _INTERRUPTED
                return
            stats = fetched.stats
        logs = {}
        for device in devices:
            name = f"cuda:{device}"
            stacks = Stacks(name, self._backward_calls, self.options.is_users)
            logs[name] = DeviceLog(stats[device], allocator.totals(device, stats[device]), stacks)
            self.trace.memory[name] = logs[name].log
        self._logs.update(logs)

    def now(self) -> Position:
        logs = enumerate(self._logs.items())
        return Position({name: log.position(self._allocator.totals(device)) for device, (name, log) in logs})

    def _read(self) -> bool:
        with lock, collector_paused():
            try:
                self.unmeasured_reason = self.unmeasured_reason or self._allocator.why_no_history()
                if not self._logs and self._allocator.devices():
                    self.unmeasured_reason = self.unmeasured_reason or _START_UNSEEN
                has_table = not self.options.only_frees and self.look_for_workspaces()
                self._read_history()
                if not self.options.only_frees:
                    self._lasting.identify_workspaces(has_table)
                    self._lasting.identify_dropout_states()
                    self._identify_the_rest()
            except TORCH_ERRORS as error:
                self.unmeasured_reason = unusable_torch(error)
        return True

    def _read_history(self, *, clear: bool = False) -> list[list[Entry]]:
        """Fetch even if the counters show nothing new: they are the cross-check, and may have been reset."""
        if self.unmeasured_reason or not self._logs:
            return []
        allocator = self._allocator
        ended = sum(1 for _ in takewhile(lambda call: call[0].end, self._backward_calls))
        fetched = allocator.history.fetch(len(self._logs), clear=clear)
        for device, log in enumerate(self._logs.values()):
            totals = fetched and allocator.totals(device, fetched.stats[device])
            log.log.settings = allocator.history.settings
            entries = fetched.entries[device] if fetched else []
            if not (fetched and totals and log.append(entries, totals, fetched.overlaps)):
                self.unmeasured_reason = _INTERRUPTED
        del self._backward_calls[:ended]
        return fetched.entries if fetched and not self.unmeasured_reason else []

    def on_poll(self) -> None:
        history, logs = self._allocator.history, self._logs.values()
        if self.unmeasured_reason:
            history.clear()
            return
        logged = sum(len(log.stacks) for log in logs)
        if sum((self.now().positions or {}).values()) - logged < _READ_EVERY:
            return
        try:
            self._read_history(clear=True)
        except TORCH_ERRORS as error:
            self.unmeasured_reason = unusable_torch(error)

    def look_for_workspaces(self) -> bool:
        return self._lasting.look_at_table()

    def _identify_the_rest(self) -> None:
        logs = {} if self.unmeasured_reason else self._logs
        for name, log in logs.items():
            sizes = log.log.sizes
            self.stand_ins[name] = log.stand_ins
            if scratch := self._benchmarks.new_scratch(name, log):
                self.left_out(Reason.BENCHMARK, name).update(scratch)
            for event_range in self._capture_starts:
                made = (i for i in event_range.on(name, 0) if i < len(sizes) and sizes[i] == _RNG_STATE_SIZE)
                self.left_out(Reason.WORKSPACE, name).update(made)
            # Restoring a pool allocates each of its blocks, and then frees those that were free.
            for events in (event_range.on(name, 0) for event_range in self._restorations):
                frees = (index for index in events if index < len(sizes) and sizes[index] < 0)
                blocks = set(events).intersection(map(log.allocation_of, frees))
                self.left_out(Reason.PLUGIN, name).update(blocks)
        self._capture_starts.clear()
        self._restorations.clear()

    def _is_another_threads(self, device: str, allocation: int) -> bool:
        stack = self._logs[device].stack_as_recorded(allocation)
        is_ours = any(frame.file == compiling.__file__ for frame in stack)
        return not is_ours and any(self.options.is_users(frame.file) for frame in stack)

    def starting_capture(self) -> AbstractContextManager[None]:
        return self._range_in(self._capture_starts)

    def restoring_pool(self) -> AbstractContextManager[None]:
        return self._range_in(self._restorations)

    @contextmanager
    def _range_in(self, event_ranges: list[EventRange]) -> Iterator[None]:
        begin = self.now()
        yield
        event_ranges.append(EventRange(begin, self.now()))

    def around_tree_run(self, run: Callable[[], Any], device: int, size: int | None) -> tuple[Any, int]:
        """Return the result and the bytes that it took, which are measured if `size` is None."""
        __tracebackhide__ = True
        name, begin = f"cuda:{device}", self.now()
        result = compiling.run_left_out(Reason.GRAPH_TREE, [self], run)
        if size is None:
            self.read()
            is_known = not (self.unmeasured_reason or self.options.only_frees)
            size = self._tree_peak(name, begin) if is_known else NEVER_SEEN
        if size > 0 and not self.unmeasured_reason:
            stack = users_stack(stdlib.get_frame(), self.options.is_users, runs_library, with_callers=True)
            with lock:
                self._logs[name].add_stand_in(self._allocator.totals(device), size, stack)
        return result, size

    def _tree_peak(self, device: str, since: Position) -> int:
        """It includes earlier graphs' outputs that are still alive, such as the backward pass's inputs."""
        others = (self.left_out(reason, device) for reason in Reason if reason != Reason.GRAPH_TREE)
        counted = self.left_out(Reason.GRAPH_TREE, device).difference(*others)
        return self._logs[device].highest_level(counted, since.on(device))

    def _synchronize(self) -> None:
        """Wait for the devices that were used. On another, that would make a context."""
        if self._allocator.graphs.capturing:
            return
        for device in range(self._allocator.devices()):
            if calls.memory_stats(device)["reserved_bytes"]["all"]["current"]:
                with workspaces.on_the_default_stream(device):
                    calls.synchronize()

    def pinned(self) -> Pinned | None:
        if calls.pinned_stats is None:
            return None
        if not self._logs:
            return Pinned()
        used = calls.pinned_stats().get("active_bytes")
        return used and Pinned(used["current"], used["peak"], used["allocated"])

    def workspace_size(self) -> int | None:
        return workspaces.size_for_a_thread() if self._allocator.devices() else 0

    def workspaces_before(self, device: str, moment: Position) -> int:
        sizes, made = self.trace.memory[device].sizes, self.left_out(Reason.WORKSPACE, device)
        return self._older_workspaces[device] + sum(sizes[i] for i in made if i < moment.on(device))

    def unusable_cache(self) -> dict[str, int]:
        return self._allocator.unusable_cache()

    def on_new_process_group(self) -> None:
        self.most_nccl_groups = max(self.most_nccl_groups, collectives.count_groups())

    def empty_cache(self) -> None:
        calls.empty_cache()

    def release_finished(self) -> None:
        collectives.release_finished()

    def on_cache_emptied(self) -> None:
        now = self.now()
        if not compiling.is_left_out():
            for name, log in self._logs.items():
                log.log.emptyings.append(Emptying(now.on(name)))

    def on_benchmark_switch(self) -> None:
        self._benchmarks.on_switch()

    def around_backward(self, run: Callable[[], Any], roots: Any) -> Any:
        stack = users_stack(stdlib.get_frame(1), self.options.is_users, runs_library, with_callers=True)
        event_range = EventRange(self.now())
        if stack:
            self._backward_calls.append((event_range, stack))
        threads = self._allocator.autograd_threads
        threads.running.append(None)
        try:
            with self._benchmarks.watching_backward(roots) if self._benchmarks.is_on else nullcontext():
                return run()
        finally:
            threads.running.pop()
            event_range.end = end = self.now()
            threads.wait([device for device, name in enumerate(self._logs) if end.on(name)])

    def around_workspace_clear(self, clear: Callable[[], None]) -> None:
        self._lasting.around_clear(clear)

    def around_history_switch(self, switch: Callable[[], None]) -> None:
        """Save what history has before the test clears it, and go on with the test's or a new one."""
        history = self._allocator.history
        with lock, collector_paused():
            self._read_history()
            history.stop()
            try:
                switch()
            finally:
                if self._logs and not self.unmeasured_reason:
                    history.start()

    def stop_detail(self) -> None:
        if self._session is not None:
            self._session.stop()

    def close(self) -> None:
        self.stop_detail()
        with lock:
            if self._allocator.listener is self:  # not in a forked child
                for name in self._logs:
                    made = self.left_out(Reason.WORKSPACE, name)
                    self._allocator.workspace_bytes[name] += sum(self._logs[name].log.sizes[i] for i in made)
                self._allocator.listener = None
                self._allocator.history.stop()


hide_from_compiler(
    CudaRecorder.on_cache_emptied,
    CudaRecorder.now,
    CudaRecorder.around_backward,
    CudaRecorder.on_benchmark_switch,
    CudaRecorder.look_for_workspaces,
    CudaRecorder._range_in,
    CudaRecorder.around_workspace_clear,
)
