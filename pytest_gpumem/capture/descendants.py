"""Find child processes that have a context on a real GPU. In a dry run, the runtime itself says so."""

import os
from collections.abc import Iterator
from contextlib import suppress
from os import getpid, kill
from threading import Lock
from time import thread_time

from pytest_gpumem import stdlib

_MAPPED_BY_A_CONTEXT = (b"/dev/nvidia-uvm", b"/dev/kfd")
_SHORTEST_PAUSE = 0.05  # making a context takes longer
_PAUSE_PER_SECOND_OF_WORK = 50
_HAS_PROC = os.path.isdir("/proc/self/task")


class ContextSearch:
    """Writes `PID.used` in a folder for each, with its command's name."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._closed = Lock()
        self._closed.acquire()
        if _HAS_PROC:
            stdlib.start_thread(self._search, ())

    def close(self) -> None:
        self._closed.release()

    def _search(self) -> None:
        took = 0.0
        while not self._closed.acquire(timeout=max(_SHORTEST_PAUSE, took * _PAUSE_PER_SECOND_OF_WORK)):
            start = thread_time()
            with suppress(OSError):
                self.search_once()
            took = thread_time() - start

    def search_once(self) -> None:
        known = {name.partition(".")[0] for name in stdlib.listdir(self._folder)}
        for pid in (pid for pid in _descendants(getpid()) if str(pid) not in known):
            maps = _read(f"/proc/{pid}/maps")
            if any(device in maps for device in _MAPPED_BY_A_CONTEXT):
                with stdlib.open_file(f"{self._folder}/{pid}.used", "w") as file:
                    file.write(_read(f"/proc/{pid}/comm").strip())


def is_running(pid: int) -> bool:
    """One that has ended and was not waited for is not."""
    if _HAS_PROC:
        return _read(f"/proc/{pid}/stat").rpartition(b") ")[2][:1] not in (b"", b"Z")
    try:
        kill(pid, 0)
    except OSError:
        return False
    return True


def _descendants(pid: int) -> Iterator[int]:
    with suppress(OSError):
        for thread in stdlib.listdir(f"/proc/{pid}/task"):
            for child in map(int, _read(f"/proc/{pid}/task/{thread}/children").split()):
                yield child
                yield from _descendants(child)


def _read(path: str) -> bytes:
    try:
        with stdlib.open_file(path) as file:
            return file.readall()
    except OSError:
        return b""
