"""Hand out the one recording of each kind, so that measurements nest."""

import gc
import os
from dataclasses import replace

from pytest_gpumem.capture.recorder import DeviceKind, Mark, Recorder, Wishes
from pytest_gpumem.trace import Trace

_active: dict[DeviceKind, Recorder] = {}


class _NoRecorder(Recorder):
    """Stands in when this torch lacks a private call that a back end needs."""

    def mark(self) -> Mark:
        return Mark({})

    def read(self) -> None:
        pass

    def stop_detail(self) -> None:
        pass

    def close(self) -> None:
        pass


def active_kind() -> DeviceKind | None:
    return next(iter(_active), None)


def join(kind: DeviceKind, wishes: Wishes) -> Recorder:
    """The recording in progress, or a new one. Each call needs a `leave`."""
    recorder = _active.get(kind)
    if recorder is None:
        recorder = _active[kind] = _start(kind, wishes)
        gc.callbacks.append(recorder.on_collection)
    elif wishes.every_site:
        recorder.wishes = replace(recorder.wishes, every_site=True)
    recorder.users += 1
    return recorder


def leave(recorder: Recorder) -> None:
    recorder.users -= 1
    for kind in [kind for kind, active in _active.items() if active is recorder and not recorder.users]:
        _forget(kind).close()


def _start(kind: DeviceKind, wishes: Wishes) -> Recorder:
    try:
        if kind == "cuda":
            from pytest_gpumem.capture.cuda import CudaRecorder

            return CudaRecorder(wishes)
        from pytest_gpumem.capture.cpu import CpuRecorder

        return CpuRecorder(wishes)
    except (AttributeError, ImportError, RuntimeError, TypeError) as error:
        recorder = _NoRecorder(Trace(kind), wishes)
        cause = str(error).partition("\n")[0]
        recorder.blind = f"this torch lacks a call that gpumem needs ({cause}); try another version"
        return recorder


def _forget(kind: DeviceKind) -> Recorder:
    recorder = _active.pop(kind)
    if recorder.on_collection in gc.callbacks:
        gc.callbacks.remove(recorder.on_collection)
    return recorder


def _forget_all() -> None:
    for kind in list(_active):
        _forget(kind)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)
