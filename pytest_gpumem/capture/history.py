"""The CUDA allocator's history: switching it, and fetching it together with the counters."""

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
_NO_SUCH_POOL = (0, 1 << 62)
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
        memory = torch.cuda.memory
        self._record: Callable[..., None] = memory._record_memory_history
        can_skip = "skip_actions" in inspect.signature(memory._record_memory_history_impl).parameters
        self._options = {"skip_actions": ["free_completed"]} if can_skip else {}
        # Asking for a pool that doesn't exist spares us a description of every live block.
        self._snapshot_arguments: list[tuple[Any, ...]] = [
            ((*_NO_SUCH_POOL, True),),
            (_NO_SUCH_POOL,),
            (None,),
            (),
        ]

    def start(self, *, with_stacks: bool = True) -> None:
        """Turn history on, unless someone else has: then theirs is read, and left as it is."""
        if self.is_ours or not torch._C._cuda_isHistoryEnabled():
            self._switch("all", context="alloc" if with_stacks else None, stacks="python", **self._options)
            self.is_ours, self._with_stacks = True, with_stacks

    def stop(self) -> None:
        if self.is_ours:
            self._switch(None)
            self.is_ours = False

    def fetch(self, devices: range, expected: int) -> tuple[list[list[Entry]], list[Totals]] | None:
        """Each device's entries, and its counters as of the last of them. None if threads never pause."""
        clear = self.is_ours and expected > _WORTH_CLEARING
        for attempt in range(_ATTEMPTS):
            with _other_threads_held() if clear or attempt else nullcontext():
                before = [self._counters.totals(device) for device in devices]
                entries: list[list[Entry]] = self._snapshot()["device_traces"]
                if before == [self._counters.totals(device) for device in devices]:
                    if self.is_ours and sum(map(len, entries)) > _WORTH_CLEARING and (clear or attempt):
                        self.stop()
                        self.start(with_stacks=self._with_stacks)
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
        while len(self._snapshot_arguments) > 1:
            try:
                return snapshot(*self._snapshot_arguments[0])
            except (TypeError, RuntimeError):  # an older torch
                del self._snapshot_arguments[0]
        return snapshot(*self._snapshot_arguments[0])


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
