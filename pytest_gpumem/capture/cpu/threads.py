"""Notice Python threads that work during a recording, which the CPU profiler can't see."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from threading import Thread

from pytest_gpumem import stdlib
from pytest_gpumem.capture.bindings import intercept

# Threads of the test runner and of progress bars, which touch no tensors.
_HARMLESS_PACKAGES = ("execnet", "pytest_gpumem", "pytest_rerunfailures", "pytest_timeout", "tqdm")

_starts = 0


class ThreadWatch:
    def __init__(self) -> None:
        self._starts = _starts
        self._clocks = _clocks_of_others()

    def others_worked(self) -> bool:
        if _starts != self._starts:
            return True
        if not self._clocks:
            return False
        now = _clocks_of_others()
        return any(clock is None or now.get(thread) != clock for thread, clock in self._clocks.items())


def _is_harmless(thread: Thread) -> bool:
    task = getattr(thread, "_target", None) or getattr(thread, "function", None) or type(thread)
    return str(getattr(task, "__module__", "")).startswith(_HARMLESS_PACKAGES)


def _clocks_of_others() -> dict[int, int | None]:
    """Each other thread's CPU time, where the system tells."""
    clocks: dict[int, int | None] = {}
    running, own = stdlib.current_frames(), stdlib.thread_id()
    for thread in stdlib.all_threads():
        if thread.ident in running and thread.ident != own and not _is_harmless(thread):
            clocks[thread.ident] = None
            if stdlib.clock_ns and stdlib.thread_clock:
                with suppress(OSError):
                    clocks[thread.ident] = stdlib.clock_ns(stdlib.thread_clock(thread.ident))
    return clocks


@cache
def count_starts() -> None:
    intercept("thread start", _on_start)


def _on_start(start: Callable[[Thread], None], thread: Thread) -> None:
    global _starts
    _starts += not _is_harmless(thread)
    start(thread)
