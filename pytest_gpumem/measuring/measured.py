"""What was measured of a body, a region or a trace file, as plain data. It is all that the gate sees."""

from dataclasses import replace
from typing import Literal

from msgspec import Struct, structs

from pytest_gpumem.analysis.figures import Figures, Size, Totals, combine
from pytest_gpumem.notes import Note

Figure = Literal["peak", "unreleased"]
FIGURES: tuple[Figure, ...] = ("peak", "unreleased")

Ending = Literal["completed", "failed", "unmeasurable"]
"""`failed` is a test's own failure or skip. `unmeasurable` is an end that a dry run is to blame for."""


class SourceLine(Struct, frozen=True):
    line: int
    size: Size
    source: str = ""


class Blame(Struct, frozen=True):
    """One site's share of a figure."""

    site: str
    path: str
    """The site's file, as an editor opens it from the rootdir."""
    size: Size
    count: Size
    lines: list[SourceLine] = []
    """Largest first."""


class Holder(Struct, frozen=True):
    """Unreleased memory, and what keeps it."""

    site: str
    size: Size
    count: Size = 1
    tensor: str | None = None
    """Dtype and shape, as `float32[4, 512]`."""
    path: str | None = None
    """From a root to the tensor; None when no holder was found."""
    causes: tuple[str, ...] = ()
    """What the path goes through: see `capture.holders.paths.Cause`."""


class Growth(Struct, frozen=True):
    """Repeated calls of one step."""

    rounds: list[Size]
    """What each added."""
    sites: list[Blame] = []
    """What the last to grow left."""
    unknown_because: list[Note] = []


class LeftBehind(Struct, frozen=True, order=True):
    """By an earlier test."""

    size: Size
    nodeid: str
    failed: bool = False


class FailedRequest(Struct, frozen=True, kw_only=True):
    """Running out of memory. What is not known is None."""

    place: str | None = None
    """As `path:line`."""
    size: Size | None = None
    device: str | None = None
    held: Size | None = None
    """By the body, at that moment."""
    sites: list[Blame] = []
    held_before: Size | None = None
    left_behind: list[LeftBehind] = []


class Measured(Struct, frozen=True):
    devices: dict[str, Figures] | None
    """Those that were used. None if nothing is known."""
    ending: Ending = "completed"
    regions: "dict[str, Measured]" = {}
    sites: dict[str, dict[Figure, list[Blame]]] = {}
    """By device, largest first. They take time to find and decide nothing, so they may be left out."""
    growth: list[Growth] = []
    out_of_memory: FailedRequest | None = None
    notes: list[Note] = []

    @property
    def total(self) -> Totals:
        return combine(None if self.devices is None else self.devices.values())

    @property
    def highest_device(self) -> str | None:
        devices = self.devices or {}
        return max(devices, key=lambda name: devices[name].peak or 0, default=None)

    def sites_on(self, device: str | None, figure: Figure) -> list[Blame]:
        return self.sites.get(device or "", {}).get(figure, [])


def without_unreleased(measured: Measured) -> Measured:
    """For a body whose survivors may yet be released, or never had the chance."""
    if measured.devices is None:
        return measured
    devices = {
        name: replace(each, unreleased=None, unreleased_count=None) for name, each in measured.devices.items()
    }
    sites: dict[str, dict[Figure, list[Blame]]] = {
        name: {"peak": each["peak"]} for name, each in measured.sites.items()
    }
    return structs.replace(measured, devices=devices, sites=sites)
