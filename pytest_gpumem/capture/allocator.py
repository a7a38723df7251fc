"""This process's CUDA allocator, and what it has been through between recordings."""

import _thread
import atexit
import functools
import gc
import os
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch

from pytest_gpumem.capture import shortcut, workspaces
from pytest_gpumem.capture.counters import Counters, cuda_has_started, lock
from pytest_gpumem.capture.history import History
from pytest_gpumem.capture.patches import intercept

_POLL_SECONDS = 0.1


class Listener(Protocol):
    blind: str | None

    def on_cuda_started(self) -> None: ...
    def on_poll(self) -> None: ...
    def around_backward(self, run: Callable[[], Any]) -> Any: ...
    def around_workspace_clear(self, clear: Callable[[], None]) -> None: ...
    def around_history_switch(self, switch: Callable[[], None]) -> None: ...


class Allocator:
    def __init__(self) -> None:
        self.counters = Counters()
        self.history = History(self.counters)
        self.listener: Listener | None = None
        self.captured_graph = False
        self.made_side_stream = False
        self.known_workspaces: dict[int, shortcut.Live] = {}
        self._ran_backward = False
        self._polling = False
        self._stop_polling = threading.Event()
        intercept(torch.autograd, "_engine_run_backward", self._on_backward)
        intercept(torch._C, "_cuda_clearCublasWorkspaces", self._on_workspace_clear)
        intercept(torch._C, "_cuda_record_memory_history", self._on_history_switch)
        intercept(torch._C, "_cuda_record_memory_history_legacy", self._on_history_switch)
        intercept(torch._C, "_cuda_cudaCachingAllocator_enable", self._on_caching_switch)
        intercept(torch.cuda.CUDAGraph, "capture_begin", self._on_capture)
        intercept(torch.cuda.Stream, "__new__", self._on_stream)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._on_fork)
        if cuda_has_started():
            self._look_back()
        else:
            torch.cuda._lazy_call(self._on_cuda_started)

    def frees_may_wait(self) -> bool:
        """Whether a block may be in use on a second stream, which holds back its free."""
        return self.made_side_stream or (
            torch.distributed.is_available() and torch.distributed.is_initialized()
        )

    def restore_workspaces(self, device: int) -> None:
        before = shortcut.live(self.counters.stats(device))
        workspaces.restore(device, backward=self._ran_backward)
        after = shortcut.live(self.counters.stats(device))
        self.known_workspaces[device] = after[0] - before[0], after[1] - before[1]

    def keep_polling(self) -> None:
        """History takes kilobytes for each allocation, so a long body's must be read as it runs."""
        if not self._polling:
            self._polling = True
            atexit.register(self._stop_polling.set)
            _thread.start_new_thread(self._poll, ())  # not in threading.enumerate(), which tests check

    def _poll(self) -> None:
        while not self._stop_polling.wait(_POLL_SECONDS):
            with lock:
                if self.listener is not None:
                    self.listener.on_poll()

    def _look_back(self) -> None:
        """CUDA was in use before our patches were there."""
        for thing in gc.get_referrers(
            *_with_subclasses(torch.cuda.CUDAGraph), *_with_subclasses(torch.cuda.Stream)
        ):
            if issubclass(type(thing), torch.cuda.CUDAGraph):
                self.captured_graph = True
            elif issubclass(type(thing), torch.cuda.Stream) and thing.stream_id:
                self.made_side_stream = True

    def _on_cuda_started(self) -> None:
        if self.listener is not None:
            self.listener.on_cuda_started()

    def _on_fork(self) -> None:
        self.listener, self._polling, self._stop_polling = None, False, threading.Event()
        lock._at_fork_reinit()  # type: ignore[attr-defined]

    def _on_backward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._ran_backward = True
        if self.listener is None:
            return run(*args, **kwargs)
        return self.listener.around_backward(functools.partial(run, *args, **kwargs))

    def _on_workspace_clear(self, clear: Callable[[], None]) -> None:
        self.known_workspaces.clear()
        if self.listener is None:
            clear()
        else:
            self.listener.around_workspace_clear(clear)

    def _on_history_switch(self, switch: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self.listener is None or self.history.switching:
            switch(*args, **kwargs)
        else:
            self.listener.around_history_switch(functools.partial(switch, *args, **kwargs))

    def _on_caching_switch(self, switch: Callable[[bool], None], enabled: bool) -> None:
        if self.listener is not None and not enabled:
            self.listener.blind = "the test turned the caching allocator off, and with it the history"
        switch(enabled)

    def _on_capture(self, begin: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self.captured_graph = True
        begin(*args, **kwargs)

    def _on_stream(self, new: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        stream = new(*args, **kwargs)
        self.made_side_stream |= stream.stream_id != 0
        return stream


def _with_subclasses(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [kind, *(each for child in children for each in _with_subclasses(child))]


@functools.cache
def the_allocator() -> Allocator:
    return Allocator()
