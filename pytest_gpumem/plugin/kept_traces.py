"""`--gpumem-traces`: a test's trace as files' contents, which the controller writes."""

import base64
import hashlib
import re
import tempfile
import zlib
from pathlib import Path

from pytest_gpumem.errors import GpumemError
from pytest_gpumem.gate.results import Result
from pytest_gpumem.text_files import write_atomically
from pytest_gpumem.trace import Trace

_SNAPSHOT, _TIMELINE = ".pickle", ".trace.json"
_LONGEST_STEM = 120


def pack(trace: Trace) -> dict[str, str]:
    """By suffix, as text: other plugins save reports as JSON."""
    from pytest_gpumem.report.snapshot import write_snapshot
    from pytest_gpumem.report.timeline import write_timeline

    packed = {}
    with tempfile.TemporaryDirectory(prefix="gpumem-") as folder:
        for suffix, write in ((_TIMELINE, write_timeline), (_SNAPSHOT, write_snapshot)):
            path = Path(folder, f"trace{suffix}")
            write(trace, path)
            packed[suffix] = base64.b64encode(zlib.compress(path.read_bytes(), 1)).decode()
    return packed


def unpack(packed: dict[str, str], result: Result, folder: Path) -> None:
    """The name is safe on every system, and the digest keeps apart tests that it would make alike."""
    key = f"{result.path or result.nodeid}::{result.name}"
    stem = re.sub(r"[^A-Za-z0-9_]+", "-", key.replace(".py::", "-")).strip("-")[-_LONGEST_STEM:].lstrip("-")
    name = f"{stem}-{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:8]}"
    try:
        for suffix in (_TIMELINE, _SNAPSHOT):
            write_atomically(folder / f"{name}{suffix}", zlib.decompress(base64.b64decode(packed[suffix])))
    except OSError as error:
        raise GpumemError(f"{folder} can't be written: {error.strerror}. Choose another folder.") from None
