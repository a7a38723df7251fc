"""Find trace files and get their bytes, within limits."""

import gzip
import io
import json
import os
import zlib
from collections.abc import Callable
from pathlib import Path

from pytest_gpumem.readers.problems import BadTrace, Damaged, PastLimit, Truncated
from pytest_gpumem.sizes import format_size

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
