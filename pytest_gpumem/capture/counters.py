"""The CUDA allocator's counters, made proof against resets: a test's, and our own."""

import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from pytest_gpumem.capture.patches import intercept

Stats = dict[str, Any]

lock = threading.RLock()
"""Held while counters and history must agree."""


def cuda_has_started() -> bool:
    """Not `torch.cuda.is_initialized()`: a test that mocks that would blind us."""
    return torch.cuda._initialized and not torch.cuda._is_in_bad_fork()


class Totals(NamedTuple):
    """Since the process began."""

    allocations: int
    frees: int
    requested: int

    @property
    def events(self) -> int:
        return self.allocations + self.frees


class Reading(NamedTuple):
    stats: Stats
    totals: Totals


class Counters:
    def __init__(self) -> None:
        self.stats: Callable[[int], Stats] = torch._C._cuda_memoryStats
        self.peak_resets = 0
        """How often someone else has reset the peaks."""
        self._reset_peaks: Callable[[int], None] = torch._C._cuda_resetPeakMemoryStats
        self._before_reset: defaultdict[int, Totals] = defaultdict(lambda: Totals(0, 0, 0))
        self._peak_keys: list[tuple[str, str]] = []
        self._hidden_peaks: dict[int, list[int]] = {}
        for name in ("_cuda_resetAccumulatedMemoryStats", "_accelerator_resetAccumulatedStats"):
            intercept(torch._C, name, self._on_reset_totals)
        for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"):
            intercept(torch._C, name, self._on_reset_peaks)
        for name in ("_cuda_memoryStats", "_accelerator_getDeviceStats"):
            intercept(torch._C, name, self._on_read)

    def read_all(self, devices: int) -> list[Reading]:
        return [Reading(stats := self.stats(device), self.totals(device, stats)) for device in range(devices)]

    def totals(self, device: int, stats: Stats | None = None) -> Totals:
        stats = stats or self.stats(device)
        count, earlier = stats["allocation"]["all"], self._before_reset[device]
        return Totals(
            count["allocated"] + earlier.allocations,
            count["freed"] + earlier.frees,
            stats["requested_bytes"]["all"]["allocated"] + earlier.requested,
        )

    def restart_peaks(self, device: int, stats: Stats) -> None:
        """Reset the peaks for ourselves. Everyone else goes on reading what they would have read."""
        if not self._peak_keys:
            pooled = {name: pools for name, pools in stats.items() if type(pools) is dict and "all" in pools}
            self._peak_keys = [(name, pool) for name, pools in pooled.items() for pool in pools]
        peaks = [stats[name][pool]["peak"] for name, pool in self._peak_keys]
        hidden = self._hidden_peaks.get(device, peaks)
        self._hidden_peaks[device] = [
            now if now > was else was for now, was in zip(peaks, hidden, strict=True)
        ]
        self._reset_peaks(device)

    def _on_read(self, read: Callable[[int], Stats], device: int) -> Stats:
        stats = read(device)
        for (name, pool), peak in zip(self._peak_keys, self._hidden_peaks.get(device, ()), strict=False):
            if name in stats:
                stats[name][pool]["peak"] = max(stats[name][pool]["peak"], peak)
        return stats

    def _on_reset_peaks(self, reset: Callable[[int], None], device: int) -> None:
        reset(device)
        self.peak_resets += 1
        self._hidden_peaks.pop(device, None)

    def _on_reset_totals(self, reset: Callable[[int], None], device: int) -> None:
        with lock:
            totals = self.totals(device) if cuda_has_started() else Totals(0, 0, 0)
            reset(device)
            self._before_reset[device] = totals
