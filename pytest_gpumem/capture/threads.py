"""Notice Python threads that work during a recording, which the CPU profiler can't see."""

import functools
import sys
import threading
import time
from collections.abc import Callable

from pytest_gpumem.capture.patches import intercept

# Threads of the test runner and of progress bars, which touch no tensors.
_HARMLESS_PACKAGES = ("execnet", "pytest_gpumem", "pytest_rerunfailures", "pytest_timeout", "tqdm")

_starts = 0


class ThreadWatch:
    def __init__(self) -> None:
        _count_starts()
        self._starts = _starts
        self._clocks = _clocks_of_others()

    def others_worked(self) -> bool:
        if _starts != self._starts:
            return True
        if not self._clocks:
            return False
        now = _clocks_of_others()
        return any(clock is None or now.get(thread) != clock for thread, clock in self._clocks.items())


def _is_harmless(thread: threading.Thread) -> bool:
    task = getattr(thread, "_target", None) or getattr(thread, "function", None) or type(thread)
    return str(getattr(task, "__module__", "")).startswith(_HARMLESS_PACKAGES)


def _clocks_of_others() -> dict[int, int | None]:
    """Each other thread's CPU time, where the system tells."""
    clocks: dict[int, int | None] = {}
    running, own = sys._current_frames(), threading.get_ident()
    for thread in threading.enumerate():
        if thread.ident in running and thread.ident != own and not _is_harmless(thread):
            try:
                clocks[thread.ident] = time.clock_gettime_ns(time.pthread_getcpuclockid(thread.ident))
            except (AttributeError, OSError):
                clocks[thread.ident] = None
    return clocks


@functools.cache
def _count_starts() -> None:
    intercept(threading.Thread, "start", _on_start)


def _on_start(start: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
    global _starts
    _starts += not _is_harmless(thread)
    start(thread)
