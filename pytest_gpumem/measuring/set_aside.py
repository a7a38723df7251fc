"""Say what compilers, autotuners and CUDA graphs took that a scope's figures don't have."""

from bisect import bisect_left

from pytest_gpumem.analysis.profile import Window, profile_log
from pytest_gpumem.capture.recorder import Cause, Mark, Recorder
from pytest_gpumem.notes import Note, NoteKind
from pytest_gpumem.sizes import format_size
from pytest_gpumem.trace import MemoryLog

_LEFT_OUT: dict[Cause, tuple[NoteKind, str]] = {
    "compiling": ("compiling", "compiling"),
    "autotuning": ("autotuning", "autotuning"),
    "benchmarking": ("autotuning", "under cudnn.benchmark, the convolutions' scratch"),
}
_WORTH_A_NOTE = 1024  # nearly every compilation folds a few scalars
_REPLAYED = Note(
    "graph-replay",
    "it replayed a CUDA graph that was captured earlier: a replay allocates nothing, so that graph's "
    "memory counts only where it was captured",
)


def set_aside_in(recorder: Recorder, device: str, events: range) -> dict[Cause, set[int]]:
    """A workspace stays one, whoever made it."""
    workspaces = recorder.workspaces.get(device, set())
    return {
        cause: allocations.intersection(events) - workspaces
        for (cause, on), allocations in recorder.set_aside.items()
        if on == device
    }


def notes_on_set_aside(recorder: Recorder, begin: Mark, end: Mark) -> list[Note]:
    notes, charged = [], 0
    for device, log in recorder.trace.memory.items():
        events = range(begin.on(device), end.on(device))
        for cause, allocations in set_aside_in(recorder, device, events).items():
            if cause in _LEFT_OUT and sum(log.sizes[index] for index in allocations) >= _WORTH_A_NOTE:
                kind, who = _LEFT_OUT[cause]
                notes.append(Note(kind, f"left out: {who} took {_taken(log, allocations, events)}"))
        stand_ins = recorder.stand_ins.get(device, ())
        charged = max([charged, *(log.sizes[index] for index in stand_ins if index in events)])
    if charged:
        text = "each call of a compiled CUDA graph counts as what its warm-up took"
        notes.append(Note("graph-replay", f"{text}: up to {format_size(charged)}"))
    first, last = (bisect_left(recorder.replays, (mark.serial,)) for mark in (begin, end))
    if any(replay.captured_at < begin.serial for replay in recorder.replays[first:last]):
        notes.append(_REPLAYED)
    return notes


def _taken(log: MemoryLog, allocations: set[int], events: range) -> str:
    events = range(min(allocations), events.stop)
    others = [index for index in events if log.sizes[index] > 0 and index not in allocations]
    figures = profile_log(log, Window(events.start, events.stop, ignored=others)).figures
    kept = f", and kept {format_size(figures.unreleased)}" if figures.unreleased else ""
    return f"up to {format_size(figures.peak or 0)}{kept}"
