"""What `events` and `ops` print: a row for each allocation, and a row for each operator."""

from dataclasses import asdict
from typing import Any, NamedTuple

from pytest_gpumem.analysis.operators import NO_OPERATOR, MemoryEvent, OperatorRow, SizeBand
from pytest_gpumem.report.trace_text import format_count, section, table, top_rows
from pytest_gpumem.sizes import UNITS, format_size

MICROSECONDS = {"us": 1, "ms": 1000, "s": 1_000_000}

# All of an operator's figures in one table would be too wide for a terminal.
_OPERATOR_TABLES = {
    "allocated memory": ["calls", "allocations", "allocated", "own_allocated", "frees", "freed", "net"],
    "lifetimes": ["temporary", "output", "persistent", "level_at_end", "at_peak"],
    "reserved memory": [f"reserved_{name}" for name in ("allocations", "allocated", "frees", "freed", "net")],
}
_COUNTS = {"calls", "allocations", "frees", "reserved_allocations", "reserved_frees"}


class Units(NamedTuple):
    size: str | None
    """None gives each size the unit that suits it."""
    time: str

    def size_text(self, size: int | None) -> str:
        if size is None or self.size is None:
            return format_size(size)
        return f"{size / UNITS[self.size]:,.{0 if self.size == 'B' else 2}f} {self.size}"

    def time_text(self, microseconds: float | None) -> str:
        decimals = 6 if self.time == "s" else 3
        return "-" if microseconds is None else f"{microseconds / MICROSECONDS[self.time]:,.{decimals}f}"


def event_data(device: str, event: MemoryEvent) -> dict[str, Any]:
    times = {name: getattr(event, name) for name in ("allocated_at", "released_at", "duration")}
    return {
        "device": device,
        "operator": event.operator,
        "size": event.size,
        **{name: None if time is None else round(time, 3) for name, time in times.items()},
        "allocated_in_window": event.allocation is not None,
        "released_in_window": event.release is not None,
        "released_by": event.released_by,
        "path": event.path,
    }


def events_text(device: str, events: list[MemoryEvent], units: Units, top: int | None, paths: bool) -> str:
    def cells(event: MemoryEvent) -> list[str]:
        name = " > ".join(event.path) if paths else event.operator
        return [
            name or (NO_OPERATOR if event.allocation is not None else "(allocated earlier)"),
            units.size_text(event.size),
            "earlier" if event.allocation is None else units.time_text(event.allocated_at),
            "not released" if event.release is None else units.time_text(event.released_at),
            units.time_text(event.duration),
        ]

    times = [f"{name} ({units.time})" for name in ("allocated at", "released at", "duration")]
    shown = events[:top]
    body = table(["operator", "size", *times], map(cells, shown), shorten=not paths)
    return section(f"{device}: memory events", body, len(events) - len(shown))


def operators_text(device: str, rows: list[OperatorRow], units: Units, top: int | None) -> list[str]:
    def cell(name: str, value: int | None) -> str:
        return format_count(value) if name in _COUNTS else units.size_text(value)

    sections = []
    for title, names in _OPERATOR_TABLES.items():
        filled = [row for row in map(asdict, rows) if any(row[name] for name in names)]
        if "at_peak" in names:
            filled.sort(key=lambda row: -(row["at_peak"] or 0))
        cells = [[row["operator"], *(cell(name, row[name]) for name in names)] for row in filled]
        if cells:
            headers = ["operator", *(name.removeprefix("reserved_") for name in names)]
            sections.append(top_rows(f"{device}: {title}", headers, cells, top))
    return sections or [section(f"{device}: allocated memory", "No events.")]


def size_spread_text(device: str, bands: list[SizeBand], units: Units) -> str:
    cells = [
        [format_size(band.smallest), format_count(band.allocations), units.size_text(band.size)]
        for band in bands
    ]
    return top_rows(f"{device}: sizes", ["at least", "allocations", "allocated"], cells, None)
