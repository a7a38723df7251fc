"""Run a pytest in a scratch folder, and leave neither behind, however the run ends."""

import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from pytest_gpumem.report.trace_text import printable

_STOPPING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_GRACE_SECONDS = 2
_PROGRESS_SECONDS = 60
_SHOWN_LINES = 25
_WITHOUT_FOLDER_ON_PATH = (
    "import sys; sys.path[:] = filter(None, sys.path); import pytest; sys.exit(pytest.main())"
)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A signal that would end this process takes effect once the folder is gone."""
    received: list[int] = []
    is_in_use = False

    def stop(number: int, _frame: object) -> None:
        received.append(number)
        if is_in_use and len(received) == 1:
            raise KeyboardInterrupt

    can_handle = threading.current_thread() is threading.main_thread()
    numbers = [
        each for each in _STOPPING if can_handle and signal.getsignal(each) not in (signal.SIG_IGN, None)
    ]
    handlers = {number: signal.signal(number, stop) for number in numbers}
    try:
        with TemporaryDirectory(prefix="gpumem-", ignore_cleanup_errors=True) as folder:
            try:
                is_in_use = True
                if received:
                    raise KeyboardInterrupt
                yield Path(os.path.realpath(folder))
            finally:
                is_in_use = False
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


class Finished(NamedTuple):
    code: int
    output: str

    def how(self) -> str:
        return f"was killed by signal {-self.code}" if self.code < 0 else f"exited with {self.code}"

    def last_lines(self) -> str:
        lines = self.output.strip().splitlines()
        # Python follows a crash with a long stack, of which the start matters.
        crash = [index for index, line in enumerate(lines) if "Fatal Python error" in line]
        shown = lines[crash[-1] :][:_SHOWN_LINES] if crash else lines[-_SHOWN_LINES:]
        return "\n".join(f"  | {printable(line[:200])}" for line in shown)


def run_pytest(
    args: Sequence[str],
    folder: Path,
    environment: Mapping[str, str],
    log: Path,
    *,
    folder_is_on_path: bool,
    on_progress: Callable[[str], None] = lambda percent: None,
) -> Finished:
    start = ["-m", "pytest"] if folder_is_on_path else ["-c", _WITHOUT_FOLDER_ON_PATH]
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, *start, *args],
            cwd=folder,
            env={**environment, "PWD": str(folder)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that its workers and its tests' children can be ended with it
        )
        try:
            while process.returncode is None:
                try:
                    process.wait(_PROGRESS_SECONDS)
                except subprocess.TimeoutExpired:
                    on_progress([b"0%", *re.findall(rb"\[ *(\d+%)\]", log.read_bytes())][-1].decode())
        finally:
            _end(process)
    return Finished(process.returncode, log.read_text("utf-8", "replace"))


def _end(process: "subprocess.Popen[bytes]") -> None:
    if sys.platform == "win32":
        process.kill()
    else:
        with suppress(ProcessLookupError, PermissionError):
            try:
                os.killpg(process.pid, signal.SIGINT)  # fixtures get to clean up
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_GRACE_SECONDS)
            finally:
                os.killpg(process.pid, signal.SIGKILL)
    process.wait()
