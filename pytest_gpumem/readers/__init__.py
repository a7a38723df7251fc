"""Recorded files, as Traces: finding them and getting their bytes. One module reads each format."""

import gzip
import io
import json
import os
import zlib
from collections.abc import Callable
from pathlib import Path

from pytest_gpumem.errors import GpumemError
from pytest_gpumem.gc_pause import collector_paused
from pytest_gpumem.readers.formats import HOW_TO_RECORD, read_any
from pytest_gpumem.readers.problems import BadTrace, Damaged, Foreign, PastLimit, Truncated
from pytest_gpumem.sizes import format_size
from pytest_gpumem.trace import Trace

MAX_BYTES = 16 << 30
MAX_EXPANSION = 300
"""Real traces shrink 10 to 40 times under gzip, and a run of one byte about 1,000 times."""
CHUNK_BYTES = 16 << 20

_SUFFIXES = (".json", ".pickle", ".pkl", ".pb", ".pbtxt", ".gz")

Progress = Callable[[str], None]


def newest_first(folder: Path) -> list[Path]:
    """The files under a folder that are named like traces. Profilers write theirs some levels down."""
    found: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += (Path(parent, name) for name in names if name.lower().endswith(_SUFFIXES))
    return sorted(filter(Path.is_file, found), key=lambda path: (path.stat().st_mtime_ns, path), reverse=True)


def read_content(path: Path, progress: Progress) -> bytes:
    """A file's bytes, gunzipped, and as UTF-8 if they are text in another encoding."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > MAX_BYTES:
            raise PastLimit(f"is larger than {format_size(MAX_BYTES)}")
        data = _read_all(file, progress, MAX_BYTES)
    if data.startswith(b"\x1f\x8b"):
        data = _gunzip(data, progress)
    if (encoding := json.detect_encoding(data)) != "utf-8":
        data = data.decode(encoding, "replace").encode()
    if not data or data.isspace():
        raise BadTrace("is empty. Let the recorder finish, or record it again.")
    if len(data) > CHUNK_BYTES:
        progress(f"parsing {format_size(len(data))}")
    return data


def _gunzip(data: bytes, progress: Progress) -> bytes:
    limit = min(MAX_BYTES, max(CHUNK_BYTES, MAX_EXPANSION * len(data)))
    try:
        return _read_all(gzip.GzipFile(fileobj=io.BytesIO(data)), progress, limit)
    except EOFError:
        raise Truncated("gzip stream") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise Damaged(f"its gzip stream is corrupt ({error})") from None


def _read_all(stream: io.BufferedIOBase, progress: Progress, limit: int) -> bytes:
    content = io.BytesIO()
    while chunk := stream.read(CHUNK_BYTES):
        content.write(chunk)
        if content.tell() > limit:
            raise PastLimit(f"expands to more than {format_size(limit)}")
        if len(chunk) == CHUNK_BYTES:
            progress(f"read {format_size(content.tell())}")
    return content.getvalue()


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
