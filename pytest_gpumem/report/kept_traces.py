"""`--gpumem-traces`: a test's trace as text for its report, and from there into files."""

import hashlib
import re
import tempfile
from base64 import b64decode, b64encode
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar
from zlib import compress, decompress

from pytest_gpumem.analysis.profile import NEVER, Profile
from pytest_gpumem.errors import GpumemError
from pytest_gpumem.gate.results import Result
from pytest_gpumem.report.snapshot import snapshot_bytes
from pytest_gpumem.report.timeline import timeline_pieces
from pytest_gpumem.text_files import write_atomically
from pytest_gpumem.trace import MemoryLog, Reservation, Trace

_SNAPSHOT, _TIMELINE = ".pickle", ".trace.json"
_LONGEST_STEM = 120


def pack(whole: Trace, profiles: Mapping[str, Profile]) -> dict[str, str]:
    """By suffix, as text: other plugins save reports as JSON."""
    trace = excerpt(whole, profiles)
    contents = {_TIMELINE: b"".join(timeline_pieces(trace)), _SNAPSHOT: snapshot_bytes(trace)}
    return {suffix: b64encode(compress(data, 1)).decode() for suffix, data in contents.items()}


class KeptTraces:
    """They wait in a file that is already open, since a fixture's mocks may be on until the run ends."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._waiting = tempfile.TemporaryFile()  # noqa: SIM115
        self._files: list[tuple[str, str, int]] = []
        """The test, the suffix and the packed size."""
        self._error: OSError | None = None

    def add(self, packed: dict[str, str], result: Result) -> None:
        if self._error is not None:
            return
        try:
            for suffix in (_TIMELINE, _SNAPSHOT):
                size = self._waiting.write(b64decode(packed[suffix]))
                self._files.append((f"{result.path or result.nodeid}::{result.name}", suffix, size))
        except OSError as error:
            self._error = error

    def write(self) -> None:
        try:
            self._waiting.seek(0)
            for test, suffix, size in self._files:
                data = decompress(self._waiting.read(size))
                write_atomically(self._folder / f"{_stem(test)}{suffix}", data)
        except OSError as error:
            raise GpumemError(
                f"{self._folder} can't be written: {error.strerror}. Choose another folder."
            ) from None
        if self._error is not None:
            raise GpumemError(
                f"Some traces were not kept: {self._error.strerror}. Set TMPDIR to a larger disk."
            )

    def close(self) -> None:
        self._waiting.close()


def _stem(test: str) -> str:
    """Safe on every system. The digest keeps apart tests that it would make alike."""
    stem = re.sub(r"[^A-Za-z0-9_]+", "-", test.replace(".py::", "-")).strip("-")[-_LONGEST_STEM:].lstrip("-")
    return f"{stem}-{hashlib.sha256(test.encode(errors='replace')).hexdigest()[:8]}"


_Value = TypeVar("_Value")


def excerpt(trace: Trace, profiles: Mapping[str, Profile]) -> Trace:
    """Only the windows' own allocations, so that it has their figures."""
    return replace(trace, memory={device: _own_events(profile) for device, profile in profiles.items()})


def _own_events(profile: Profile) -> MemoryLog:
    log, pairing = profile.log, profile.pairing
    assert pairing is not None
    allocations = list(profile.counted())
    frees = (index for index in map(pairing.freed_at, allocations) if index != NEVER and log.sizes[index] < 0)
    kept = sorted([*allocations, *frees])

    def pick(column: Sequence[_Value] | None) -> list[_Value] | None:
        return None if column is None else [column[index] for index in kept]

    return MemoryLog(
        sizes=pick(log.sizes) or [],
        addresses=pick(log.addresses),
        times=pick(log.times),
        stacks=pick(log.stacks),
        threads=pick(log.threads),
        start=profile.figures.start,
        reserved_start=log.reserved_start,
        reservations=[
            Reservation(bisect_left(kept, at), size) for at, size in log.reservations if at <= profile.end
        ],
        out_of_memory=[
            each._replace(position=bisect_left(kept, each.position)) for each in log.out_of_memory
        ],
    )
