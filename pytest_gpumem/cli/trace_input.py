"""From a command's arguments to a trace, its devices and a time window."""

import re
import sys
from fnmatch import fnmatchcase

from pytest_gpumem.analysis.gated_devices import gated_devices, in_order
from pytest_gpumem.errors import GpumemError
from pytest_gpumem.readers import read_trace
from pytest_gpumem.report.trace_tables import MICROSECONDS
from pytest_gpumem.sizes import NUMBER
from pytest_gpumem.trace import Trace

_CLEAR_LINE = "\r\x1b[K"
_TIME = re.compile(rf"({NUMBER})\s*(us|ms|s)?")


def open_trace(path: str) -> Trace:
    """Read a trace, with a line of progress on a terminal if that takes long."""
    shown = False

    def show_progress(step: str) -> None:
        nonlocal shown
        if sys.stderr.isatty():
            shown = True
            print(f"{_CLEAR_LINE}pytest-gpumem: {step}...", end="", file=sys.stderr, flush=True)

    try:
        return read_trace(path, show_progress)
    finally:
        if shown:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)


def chosen_devices(trace: Trace, path: str, patterns: list[str] | None) -> list[str]:
    """The devices that `--device` names, or else the gated ones."""
    if not patterns or not trace.memory:
        return gated_devices(trace)
    chosen: set[str] = set()
    for pattern in patterns:
        # `cuda` means every `cuda:N`.
        found = {
            name
            for name in trace.memory
            if pattern in (name, name.split(":")[0]) or fnmatchcase(name, pattern)
        }
        if not found:
            raise GpumemError(
                f"{path} has no memory events on {pattern!r}. Use: {', '.join(in_order(trace.memory))}."
            )
        chosen |= found
    return in_order(chosen)


def measurable_devices(trace: Trace, path: str, patterns: list[str] | None) -> list[str]:
    """The chosen devices that have events to list. With no GPU's, the host's are better than nothing."""
    chosen = chosen_devices(trace, path, patterns) or in_order(trace.memory)
    measurable = [device for device in chosen if trace.memory[device].unknown_because is None]
    if not measurable:
        raise GpumemError(f"{path}: {' '.join(trace.notes)}")
    return measurable


def parse_time(option: str, text: str | None) -> float | None:
    """Microseconds. A bare number is refused, since tables and JSON count in different units."""
    if text is None:
        return None
    match = _TIME.fullmatch(text.strip().lower().replace("\N{MICRO SIGN}", "u"))
    if match is None or (match[2] is None and float(match[1])):
        raise GpumemError(
            f"{option}={text} is not a time. Write a number and a unit, such as 250us, 1.5ms or 2s."
        )
    return round(float(match[1]) * MICROSECONDS[match[2] or "us"], 6)
