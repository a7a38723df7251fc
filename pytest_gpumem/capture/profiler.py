"""One thread's run of torch's profiler, which gives way when a test starts its own."""

import ctypes
import functools
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch._C import _autograd, _profiler

from pytest_gpumem.capture.counters import cuda_has_started
from pytest_gpumem.capture.patches import intercept
from pytest_gpumem.capture.recorder import Wishes

_ERRORS_ONLY = 2
_STDERR = 2

_running: "set[ProfilerSession]" = set()
_labels: "weakref.WeakSet[Any]" = weakref.WeakSet()


class ProfilerSession:
    """Starts when made. `on_displaced` is called if another profiler is, or later comes, in its way."""

    def __init__(self, wishes: Wishes, exports: list[bytes], on_displaced: Callable[[], None]) -> None:
        _watch_for_other_profilers()
        self._wishes = wishes
        self._exports = exports
        self._on_displaced = on_displaced
        self.thread = threading.get_ident()
        self.running = False
        self.start()

    def start(self) -> None:
        if _running or _autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled:
            self._on_displaced()
            return
        activities = {_profiler.ProfilerActivity.CPU}
        if self._wishes.device_activity and cuda_has_started():
            activities |= _autograd._supported_activities() & {_profiler.ProfilerActivity.CUDA}
        # The high-level profiler imports dynamo, and can't leave operators out.
        config = _profiler.ProfilerConfig(
            _profiler.ProfilerState.KINETO, False, True, False, False, False, _profiler._ExperimentalConfig()
        )
        scopes = set() if self._wishes.operators else {_profiler.RecordScope.USER_SCOPE}
        # Looked up first: a profiler that is prepared and never enabled breaks every later one.
        enable: Callable[..., None] = _autograd._enable_profiler
        with _kineto_silenced():
            _autograd._prepare_profiler(config, activities)
            enable(config, activities, scopes)
        self._usual_log_level, _log_level().value = _log_level().value, max(_log_level().value, _ERRORS_ONLY)
        self.running = True
        _running.add(self)

    def stop(self) -> Any:
        """The profiler's result, or None if it wasn't running."""
        if not self.running:
            return None
        self.running = False
        _running.discard(self)
        _log_level().value = self._usual_log_level
        if not _autograd._profiler_enabled():
            self._on_displaced()
            return None
        _end_open_labels()
        with _kineto_silenced():
            result = _autograd._disable_profiler()
        if self._wishes.operators:
            with tempfile.TemporaryDirectory(prefix="gpumem-") as folder, _kineto_silenced():
                path = Path(folder, "operators.json")
                result.save(str(path))
                self._exports.append(path.read_bytes())
        return result

    def give_way(self) -> None:
        if self.thread == threading.get_ident():
            self.stop()
        self._on_displaced()


@contextmanager
def _kineto_silenced() -> Iterator[None]:
    """It logs each start and stop into the test's output, and its level can't be changed once it has run."""
    with ExitStack() as undo:
        with suppress(OSError):
            usual = os.dup(_STDERR)
            undo.callback(os.close, usual)
            undo.callback(os.dup2, usual, _STDERR)
            null = os.open(os.devnull, os.O_WRONLY)
            undo.callback(os.close, null)
            os.dup2(null, _STDERR)
        yield


@functools.cache
def _log_level() -> ctypes.c_int:
    """torch's C++ one. Freeing an older tensor logs a warning now and then, which would upset `capfd`."""
    for library in Path(torch.__file__).parent.glob("lib/*c10.*"):
        with suppress(OSError, ValueError):
            return ctypes.c_int.in_dll(ctypes.CDLL(str(library)), "FLAGS_caffe2_log_level")
    return ctypes.c_int()


def _end_open_labels() -> None:
    """A `record_function` that outlives its profiler writes to freed memory when it ends under the next."""
    for label in list(_labels):
        if label.record is not None:
            torch.ops.profiler._record_function_exit._RecordFunction(label.record)
    _labels.clear()


@functools.cache
def _watch_for_other_profilers() -> None:
    intercept(torch.autograd.profiler, "_prepare_profiler", _on_other_profiler)
    intercept(torch.autograd.profiler, "_enable_profiler", _on_other_profiler)
    intercept(torch.autograd.profiler.record_function, "__enter__", _on_label)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_forget_sessions)


def _on_other_profiler(start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    for session in list(_running):
        session.give_way()
    return start(*args, **kwargs)


def _on_label(enter: Callable[[Any], Any], label: Any) -> Any:
    if _running:
        _labels.add(label)
    return enter(label)


def _forget_sessions() -> None:
    while _running:
        _running.pop().running = False
