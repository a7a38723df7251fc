"""What was measured of a body, a region or a trace file, as plain data. It is all that the gate sees."""

from dataclasses import replace
from math import inf
from typing import Literal, NamedTuple

from msgspec import Struct, structs

from pytest_gpumem.analysis.figures import Figures, Size, Totals, combine
from pytest_gpumem.notes import Note

Figure = Literal["peak", "unreleased", "reserved_peak", "held", "footprint"]
FIGURES: tuple[Figure, ...] = ("peak", "unreleased")
"""Those that every back end has for each device."""

Ending = Literal["completed", "failed", "unmeasurable"]
"""`failed` is a test's own failure or skip. `unmeasurable` is an end that a dry run is to blame for."""


class SourceLine(Struct, frozen=True):
    line: int
    size: Size
    source: str = ""
    before: Size | None = None
    """In a violation: its size in the baseline, if that is known."""


class Blame(Struct, frozen=True):
    """One site's share of a figure."""

    site: str
    path: str
    """The site's file, as an editor opens it from the rootdir."""
    size: Size
    count: Size
    lines: list[SourceLine] = []
    """Largest first; in a violation with a `before`, by growth."""
    inside: "list[Blame]" = []
    """Where in a dependency the bytes were allocated, largest first."""
    before: Size | None = None
    """In a violation: its size in the baseline, if that is known."""
    before_is_bound: bool = False
    """The baseline didn't list it, and `before` is the most that it can have had."""


def first_place(sites: list[Blame]) -> str | None:
    return next((f"{site.path}:{at.line}" for site in sites for at in site.lines), None)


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


class Segments(Struct, frozen=True):
    """What the allocator had reserved at its peak."""

    sites: list[Blame]
    """The lines that made it reserve more."""
    explanation: list[str]


class FixtureFigures(Struct, frozen=True):
    """One set-up of a fixture."""

    scope: str
    defined_in: str = ""
    instance: str = ""
    """Tells it from the run's other set-ups."""
    peak: Size | None = None
    held: Size | None = None
    unreleased: Size | None = None
    """None until its teardown, too."""
    garbage: Size = 0
    held_on: dict[str, Size] = {}
    sites: dict[Figure, list[Blame]] = {}
    note: str | None = None
    """Why a figure is unknown."""


class Footprint(Struct, frozen=True):
    """The parts of what one card needs."""

    device: str | None = None
    fixtures: Size = 0
    body: Size = 0
    waste: Size = 0
    workspaces: Size = 0
    context: Size = 0

    @property
    def total(self) -> int:
        return self.fixtures + self.body + self.waste + self.workspaces + self.context


class Scaling(Struct, frozen=True, tag=True):
    """Calls of one function with rising sizes."""

    sizes: list[int]
    at_most: str
    peaks: list[Size] = []
    lines: list[tuple[Blame, list[Size]]] = []
    """Each line in the last peak, and its bytes at each size."""
    unknown_because: list[Note] = []


class Growth(Struct, frozen=True, tag=True):
    """Repeated calls of one step."""

    rounds: list[Size]
    """What each added."""
    sites: list[Blame] = []
    """What the last to grow left."""
    unknown_because: list[Note] = []
    reserved: list[Size] = []
    """What each round but a very first added to reserved memory."""
    segments: Segments | None = None


class LeftBehind(Struct, frozen=True, order=True):
    """By an earlier test or fixture."""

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


class Incident(NamedTuple):
    """Something that a dry run could not do as a GPU would."""

    text: str
    place: str
    """In words."""


class Measured(Struct, frozen=True):
    devices: dict[str, Figures] | None
    """Those that this process used. None if nothing is known."""
    ending: Ending = "completed"
    regions: "dict[str, Measured]" = {}
    sites: dict[str, dict[Figure, list[Blame]]] = {}
    """By device, largest first. They take time to find and decide nothing, so they may be left out."""
    segments: dict[str, Segments] = {}
    """By device. Only for a failure."""
    packages: list[str] = []
    """The import names of the installed packages that allocated. They come with the sites."""
    garbage: Size = 0
    """What collections freed in it. They might have come later."""
    pinned: Size | None = None
    fixtures: dict[str, FixtureFigures] = {}
    """Those that it uses."""
    ended_fixtures: dict[str, FixtureFigures] = {}
    """Those with a wider scope whose teardown came with this test's."""
    footprint: Footprint | None = None
    processes: "dict[str, Measured]" = {}
    """The children that used a device, by name."""
    growth: list[Growth | Scaling] = []
    out_of_memory: FailedRequest | None = None
    notes: list[Note] = []

    @property
    def own(self) -> Totals:
        return combine(None if self.devices is None else self.devices.values())

    @property
    def total(self) -> Totals:
        return combine([part.own for _, part in self.each_process()]) if self.processes else self.own

    def each_process(self) -> "list[tuple[str | None, Measured]]":
        """This one first, with no name."""
        return [(None, self), *self.processes.items()]

    @property
    def highest_process(self) -> "tuple[str | None, Measured]":
        return max(self.each_process(), key=lambda each: each[1].own.peak or 0)

    @property
    def largest_footprint(self) -> "tuple[str | None, Measured]":
        """The process that has it. An unknown one wins."""
        return max(
            self.each_process(), key=lambda each: each[1].footprint.total if each[1].footprint else inf
        )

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
    processes = {name: without_unreleased(each) for name, each in measured.processes.items()}
    return structs.replace(measured, devices=devices, sites=sites, processes=processes)
