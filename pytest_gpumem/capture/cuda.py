"""Record CUDA (and ROCm) through the allocator's history: every thread, stream and device."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from pytest_gpumem.capture import shortcut, workspaces
from pytest_gpumem.capture.allocator import the_allocator
from pytest_gpumem.capture.counters import Reading, cuda_has_started, lock
from pytest_gpumem.capture.device_log import DeviceLog
from pytest_gpumem.capture.history import why_no_history
from pytest_gpumem.capture.patches import hide_from_compiler
from pytest_gpumem.capture.profiler import ProfilerSession
from pytest_gpumem.capture.recorder import (
    Mark,
    Recorder,
    Stretch,
    Tally,
    Wishes,
    users_stack,
)
from pytest_gpumem.capture.stacks import LazyStacks
from pytest_gpumem.gc_pause import collector_paused
from pytest_gpumem.trace import Stack, Trace

SITE_LIMIT = 500_000
"""Allocations past this many have no stack, unless a figure depends on sites."""
_READ_EVERY = 100_000
_INTERRUPTED = (
    "the allocator's history was interrupted, and lacks events that its counters have; "
    "leave history on, with room for all entries"
)
_BY_SIZE = "approximate: a CUDA graph was captured, so cuBLAS workspaces were told from tensors by size"


class CudaRecorder(Recorder):
    def __init__(self, wishes: Wishes) -> None:
        super().__init__(Trace("cuda-history"), wishes)
        self._allocator = the_allocator()
        self._counters = self._allocator.counters
        self._names: list[str] = []
        self._at_start: list[Reading] = []
        self._logs: list[DeviceLog] = []
        self._backward_calls: list[tuple[Stretch, Stack]] = []
        self._clears: list[Stretch] = []
        self._to_restore: set[int] = set()
        self._peak_resets: int | None = None
        """The count of others' resets at our own, while the counters may still stand in for events."""
        self._session: ProfilerSession | None = None
        self._allocator.listener = self
        if cuda_has_started():
            self.on_cuda_started()
        else:
            self.blind = why_no_history()
        if wishes.operators:
            self._session = ProfilerSession(wishes, self.profiler_exports, self._lose_operators)

    def on_cuda_started(self) -> None:
        self.blind = self.blind or why_no_history()
        if self.blind:
            return
        try:
            with lock:
                self._start()
        except (AttributeError, KeyError, RuntimeError, TypeError) as error:
            self._fail(error)

    def _start(self) -> None:
        allocator, counters = self._allocator, self._counters
        allocator.history.start()
        allocator.keep_polling()
        self._at_start = counters.read_all(torch._C._cuda_getDeviceCount())
        self._names = [f"cuda:{device}" for device in range(len(self._at_start))]
        known = allocator.known_workspaces
        if all(
            shortcut.live(at.stats) == known.get(device, (0, 0)) for device, at in enumerate(self._at_start)
        ):
            self._peak_resets = counters.peak_resets
            for device, reading in enumerate(self._at_start):
                counters.restart_peaks(device, reading.stats)

    def _fail(self, error: Exception) -> None:
        cause = str(error).partition("\n")[0]
        self.blind = f"torch {torch.__version__}'s allocator history can't be used ({cause})"
        self._names = []

    def mark(self) -> Mark:
        return self._mark_at(self._counters.read_all(len(self._names)))

    def first_mark(self) -> Mark:
        return Mark({})

    def _mark_at(self, readings: list[Reading]) -> Mark:
        events = (now.totals.events - then.totals.events for now, then in zip(readings, self._at_start))  # noqa: B905
        return Mark(dict(zip(self._names, events)))  # noqa: B905 (CUDA may be starting on another thread)

    def mark_and_tally(self) -> tuple[Mark, dict[str, Tally] | None]:
        readings = self._counters.read_all(len(self._names))
        mark = self._mark_at(readings)
        if self.blind or self.wishes.operators:
            return mark, None
        tallies = {}
        for name, before, after in zip(self._names, self._at_start, readings, strict=False):
            if after.totals != before.totals:
                if not self._counters_suffice() or (tally := shortcut.tally(before, after)) is None:
                    return mark, None
                tallies[name] = tally
        return mark, tallies

    def _counters_suffice(self) -> bool:
        collected = (each.end and each.begin.positions != each.end.positions for each in self.collections)
        undisturbed = self._peak_resets == self._counters.peak_resets
        return undisturbed and not self._allocator.frees_may_wait() and not any(collected)

    def read(self) -> None:
        with lock, collector_paused():
            self._read_history()
            self._identify_workspaces()

    def _read_history(self, at_least: int = 1) -> None:
        if self.blind or not self._names:
            return
        if not self._logs:
            for name, (stats, totals) in zip(self._names, self._at_start, strict=True):
                stacks = LazyStacks(name, self._backward_calls, self.wishes.is_users)
                self._logs.append(DeviceLog(stats, totals, stacks))
                self.trace.memory[name] = self._logs[-1].log
        unread = sum(log.unread(self._counters.totals(device)) for device, log in enumerate(self._logs))
        if 0 <= unread < at_least and not self._ran_out_of_memory(at_least):
            return
        try:
            fetched = self._allocator.history.fetch(range(len(self._logs)), unread)
            if fetched is None or not all(map(DeviceLog.append, self._logs, *fetched)):
                self.blind = _INTERRUPTED
        except (AttributeError, KeyError, RuntimeError, TypeError) as error:
            self._fail(error)

    def _ran_out_of_memory(self, at_least: int) -> bool:
        """A failed request is worth a read, though it moves no counter of events."""
        return at_least == 1 and any(
            self._counters.stats(device)["num_ooms"] != stats["num_ooms"]
            for device, (stats, _) in enumerate(self._at_start)
        )

    def on_poll(self) -> None:
        if self.blind:
            self._allocator.history.clear()
        elif self._names and sum((self.mark().positions or {}).values()) > _READ_EVERY:
            with collector_paused():
                self._read_history(_READ_EVERY)
                for log in self._logs:
                    log.stacks.compact()
            too_long = sum(len(log.stacks) for log in self._logs) > 2 * SITE_LIMIT
            if too_long and not self.wishes.every_site and self._allocator.history.is_ours:
                self._allocator.history.start(with_stacks=False)
                self.note(
                    f"figures are exact, but only the first {SITE_LIMIT:,} or so allocations have sites"
                )

    def _identify_workspaces(self) -> None:
        if self.blind or not self._logs:
            return
        by_size = self._allocator.captured_graph  # a graph may still point into a workspace
        sizes = workspaces.current_sizes() if by_size else workspaces.possible_sizes()
        suspects = [log.take_survivors_sized(sizes) for log in self._logs]
        if any(suspects) and by_size:
            self.note(_BY_SIZE)
            for name, found in zip(self._names, suspects, strict=True):
                self.workspaces.setdefault(name, set()).update(found)
        elif any(suspects):
            torch._C._cuda_clearCublasWorkspaces()
            self._read_history()
            for device, name in enumerate(self._names):
                if self._clears[-1].on(name, 0):
                    self._to_restore.add(device)
        while self._clears and not self.blind:
            clear = self._clears.pop()
            for name, log in zip(self._names, self._logs, strict=True):
                frees = (i for i in clear.on(name, 0) if -log.log.sizes[i] in sizes)
                made_here = (index for index in map(log.allocation_of, frees) if index is not None)
                self.workspaces.setdefault(name, set()).update(made_here)

    def around_backward(self, run: Callable[[], Any]) -> Any:
        stack = users_stack(sys._getframe(1), self.wishes.is_users)
        if not stack:
            return run()
        stretch = Stretch(self.mark())
        self._backward_calls.append((stretch, stack))
        try:
            return run()
        finally:
            stretch.end = self.mark()

    def around_workspace_clear(self, clear: Callable[[], None]) -> None:
        self._peak_resets = None
        with lock, collector_paused():
            before = self.mark()
            clear()
            self._clears.append(Stretch(before, self.mark()))

    def around_history_switch(self, switch: Callable[[], None]) -> None:
        """Save what history has before the test clears it, and go on with the test's or a new one."""
        history = self._allocator.history
        with lock, collector_paused():
            self._peak_resets = None
            self._read_history()
            history.stop()
            try:
                switch()
            finally:
                if self._names and not self.blind:
                    history.start()

    def _lose_operators(self) -> None:
        self.note("operators are partial: the test ran a profiler of its own")

    def stop_detail(self) -> None:
        if self._session is not None:
            self._session.stop()

    def close(self) -> None:
        self.stop_detail()
        with lock:
            if self._allocator.listener is not self:  # a forked child
                return
            self._allocator.listener = None
            self._allocator.history.stop()
            self._names = []
        if not self._allocator.captured_graph:
            for device in self._to_restore:
                self._allocator.restore_workspaces(device)


hide_from_compiler(
    CudaRecorder.mark,
    CudaRecorder.on_collection,
    CudaRecorder.around_backward,
    CudaRecorder.around_workspace_clear,
    users_stack,
)
