"""The CUDA allocator's history: switching it, and fetching it together with the counters."""

import ctypes
import importlib
import inspect
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from pytest_gpumem.capture.counters import Counters, Totals

Entry = dict[str, Any]

_WORTH_CLEARING = 10_000
_NO_SUCH_POOL = (1 << 62, 1 << 62)
_ATTEMPTS = 20


def why_no_history() -> str | None:
    """What is wrong with this process's allocator, if anything. This doesn't start CUDA."""
    backend = torch.cuda.get_allocator_backend()
    if backend != "native":
        return f"the {backend} allocator keeps no history; use torch's native allocator"
    caching = getattr(torch._C, "_cuda_cudaCachingAllocator_is_enabled", None)
    if caching is not None:
        uncached = not caching()
    else:
        uncached = any(f"PYTORCH_NO_{name}_MEMORY_CACHING" in os.environ for name in ("CUDA", "HIP"))
    return "the caching allocator is off and keeps no history; turn it on" if uncached else None


class History:
    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self.switching = False
        """Whether the call that is switching history is ours."""
        self.is_ours = False
        self._with_stacks = True
        self._kept = 0
        """Entries that were fetched and are still in the history."""
        memory = torch.cuda.memory
        self._record: Callable[..., None] = memory._record_memory_history
        parameters = inspect.signature(memory._record_memory_history_impl).parameters
        self._options: dict[str, Any] = {"stacks": "python"}
        if "skip_actions" in parameters:
            self._options["skip_actions"] = ["free_completed"]
        self._can_clear = "clear_history" in parameters
        # Asking for a pool that doesn't exist spares us a description of every live block.
        self._snapshot_arguments: list[tuple[Any, ...]] = [(_NO_SUCH_POOL,), (None,), ()]

    def start(self, *, with_stacks: bool = True) -> None:
        """Turn history on, unless someone else has: then theirs is read, and left as it is."""
        if self.is_ours or not torch._C._cuda_isHistoryEnabled():
            self._switch("all", context="alloc" if with_stacks else None, **self._options)
            self.is_ours, self._with_stacks = True, with_stacks

    def clear(self) -> None:
        self._kept = 0
        if self.is_ours and self._can_clear:  # these versions object to a stop on another thread
            context = "alloc" if self._with_stacks else None
            self._switch("all", context=context, clear_history=True, **self._options)
        elif self.is_ours:
            self.stop()
            self.start(with_stacks=self._with_stacks)

    def stop(self) -> None:
        if self.is_ours:
            self._switch(None)
            self.is_ours, self._kept = False, 0

    def fetch(self, devices: range, expected: int) -> tuple[list[list[Entry]], list[Totals]] | None:
        """Each device's entries, and its counters as of the last of them. None if threads never pause."""
        for attempt in range(_ATTEMPTS):
            # Clearing would lose what another thread logs meanwhile.
            held = attempt or (self.is_ours and expected + self._kept > _WORTH_CLEARING)
            with _other_threads_held() if held else nullcontext():
                before = [self._counters.totals(device) for device in devices]
                with _inductor_left_unimported():
                    entries: list[list[Entry]] = self._snapshot()["device_traces"]
                if before == [self._counters.totals(device) for device in devices]:
                    self._kept = sum(map(len, entries))
                    if held and self._kept > _WORTH_CLEARING:
                        self.clear()
                    return entries, before
        return None

    def _switch(self, enabled: str | None, **options: Any) -> None:
        self.switching = True
        try:
            self._record(enabled, **options)
        finally:
            self.switching = False

    def _snapshot(self) -> Any:
        snapshot: Callable[..., Any] = torch._C._cuda_memorySnapshot
        for number in _NO_SUCH_POOL:  # torch drops a reference to each, which it never took
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(number))
        while len(self._snapshot_arguments) > 1:
            try:
                return snapshot(*self._snapshot_arguments[0])
            except (TypeError, RuntimeError):  # an older torch
                del self._snapshot_arguments[0]
        return snapshot(*self._snapshot_arguments[0])


class _UnimportedInductor:
    def __getattr__(self, name: str) -> Any:
        if name == "codecache":
            raise AttributeError(name)
        return getattr(importlib.import_module("torch._inductor"), name)


@contextmanager
def _inductor_left_unimported() -> Iterator[None]:
    """A snapshot asks torch for Inductor's compiled code, and the asking alone imports it, for seconds."""
    attributes, stand_in = vars(torch), _UnimportedInductor()
    attributes.setdefault("_inductor", stand_in)
    try:
        yield
    finally:
        if attributes["_inductor"] is stand_in:
            del attributes["_inductor"]


@contextmanager
def _other_threads_held() -> Iterator[None]:
    """Keep the GIL, so that other threads stop at the end of their operator and history stands still."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(5)
    try:
        # A thread that was already waiting asks for the GIL once more, after the old interval.
        deadline = time.perf_counter_ns() + int(min(interval, 0.05) * 1.5e9)
        for _ in range(1_000_000):  # bounded, since a test may have frozen the clock
            if time.perf_counter_ns() > deadline:
                break
        yield
    finally:
        sys.setswitchinterval(interval)
