"""Recorded files, as Traces. One module reads each format."""

import os
from pathlib import Path

from pytest_gpumem.errors import GpumemError
from pytest_gpumem.gc_pause import collector_paused
from pytest_gpumem.readers.files import Progress, newest_first, read_content
from pytest_gpumem.readers.formats import HOW_TO_RECORD, read_any
from pytest_gpumem.readers.problems import BadTrace, Foreign, PastLimit
from pytest_gpumem.sizes import format_size
from pytest_gpumem.trace import Trace


def read_trace(path: str | os.PathLike[str], progress: Progress = lambda step: None) -> Trace:
    """Read a file, or a folder's newest trace. `progress` hears of each step of a long read."""
    given = file = Path(os.path.expanduser(path))
    try:
        if not given.is_dir():
            return _read_file(given, progress)
        for file in newest_first(given):
            # Only foreign files are passed over: an older trace must not stand in for a damaged one.
            try:
                trace = _read_file(file, progress)
            except Foreign:
                continue
            trace.notes.insert(0, f"Read {file.relative_to(given)}, the folder's newest trace.")
            return trace
    except BadTrace as error:
        raise GpumemError(f"{file} {error}") from None
    except OSError as error:
        raise GpumemError(f"{file} can't be read: {error.strerror}. Check the path.") from None
    raise GpumemError(f"{given} holds no trace. Name the trace's file, or check that the recorder wrote one.")


def _read_file(file: Path, progress: Progress) -> Trace:
    try:
        with collector_paused():
            trace = read_any(read_content(file, progress))
    except RecursionError:
        raise PastLimit("is nested hundreds of levels deep") from None
    except MemoryError:
        raise BadTrace("doesn't fit in memory. Record fewer steps, or use a larger machine.") from None
    trace.notes += _explain_gaps(trace)
    return trace


def _explain_gaps(trace: Trace) -> list[str]:
    notes = []
    for device, log in trace.memory.items():
        if log.unknown_because is not None:
            notes.append(f"{device}: {log.unknown_because}, so its figures are unknown.")
        elif log.addresses is None:
            notes.append(
                f"{device}: there are no addresses to pair, so peak is the rise above the start "
                "and unreleased is unknown."
            )
        if log.out_of_memory:
            count, largest = len(log.out_of_memory), max(failure.size for failure in log.out_of_memory)
            notes.append(
                f"{device}: ran out of memory (failed requests: {count}, "
                f"the largest {format_size(largest)}). The peak leaves them out."
            )
    if all(log.unknown_because for log in trace.memory.values()):
        notes.append(f"The trace has no memory events to measure. {HOW_TO_RECORD[trace.source]}")
    return notes
