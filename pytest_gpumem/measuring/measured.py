"""What was measured, as plain data. It is all that the gate sees.

A *part* is a named set of allocations in one process: a test's body, a fixture's set-up or a region. A
measurement and a baseline are the same mapping of keys to parts, and kinds of part differ only by `KINDS`.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import inf
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from pytest_gpumem.analysis.figures import Figures, Size, combine
from pytest_gpumem.analysis.makeup import Makeup
from pytest_gpumem.notes import Note

COMPILER_SCALARS = 1024
"""Nearly every compilation folds a few scalars, and which it makes depends on its cache."""

Figure = Literal[
    "peak", "unreleased", "held", "reserved_peak", "compiler_kept", "workspace", "total_peak", "footprint",
    "function_peak", "allocated", "per_step",
]  # fmt: skip
OF_A_FUNCTION: tuple[Figure, ...] = ("function_peak", "allocated", "per_step")
Kind = Literal["body", "fixture", "region"]


class Rules(NamedTuple):
    figures: tuple[Figure, ...]
    """Those that a baseline limits."""
    is_set_up: bool = False
    """Whether it comes before the body, which then needs what it holds. Such a part may come, go or be
    renamed, so long as the test needs no more. Any other part that has a baseline must run."""
    is_in_body: bool = False
    """Whether its allocations are the body's too. Its functions are then judged there."""


_OF_A_WHOLE: tuple[Figure, ...] = ("peak", "unreleased", "reserved_peak", "compiler_kept", "workspace")
KINDS: dict[Kind, Rules] = {
    "body": Rules(_OF_A_WHOLE),
    "fixture": Rules(("held", *_OF_A_WHOLE), is_set_up=True),
    "region": Rules(("peak", "reserved_peak"), is_in_body=True),
}


class Key(NamedTuple):
    kind: Kind
    name: str = ""
    process: str = ""
    """A child's name, or nothing for the test's own process."""

    @property
    def own(self) -> "Key":
        """The same part in the test's own process."""
        return Key(self.kind, self.name)


BODY = Key("body")


class Usage(Figures, frozen=True):
    """A part's figures on one device, with those that only the gate needs."""

    held: Size | None = None
    """What was alive when its set-up ended."""
    garbage: Size | None = None
    """How much higher the peak would be, had no automatic garbage collection happened."""
    held_garbage: Size | None = None
    """The same, for what is alive at its end."""
    collectable: Size | None = None
    """What any garbage collection freed in it, and what was alive at its end."""
    fixtures_freed: Size | None = None
    """How much less it needs than its peak, since it frees what function-scoped fixtures made."""
    compiler_kept: Size | None = None
    side_streams: Size | None = None
    """How many streams it allocated on, besides the default one."""
    new_workspaces: Size | None = None
    """How many of those were given a workspace."""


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


Sites = dict[Figure, list[Blame]]
"""Who makes up each figure, largest first."""


def first_place(sites: list[Blame]) -> str | None:
    return next((f"{site.path}:{at.line}" for site in sites for at in site.lines), None)


def summed(sites: Iterable[Blame]) -> list[Blame]:
    """One for each site, with one line for each of its lines, largest first."""
    totals: dict[str, Blame] = {}
    for site in sites:
        if was := totals.get(site.site):
            lines: dict[tuple[int, str], SourceLine] = {}
            for at in (*was.lines, *site.lines):
                same = lines.get((at.line, at.source))
                lines[at.line, at.source] = replace(at, size=at.size + same.size) if same else at
            largest = sorted(lines.values(), key=lambda at: -at.size)
            site = replace(was, size=was.size + site.size, count=was.count + site.count, lines=largest)
        totals[site.site] = site
    return sorted(totals.values(), key=lambda site: -site.size)


class KnownSites(NamedTuple):
    """The largest sites and lines of a figure, as a baseline keeps them."""

    sites: Mapping[str, int] = {}
    lines: Mapping[str, int] = {}


class Function(Struct, frozen=True, omit_defaults=True):
    """The allocations whose stack passes through one of the project's functions."""

    peak: Size
    allocated: Size
    """In all, whether or not it was freed."""
    per_step: Size = 0
    """What its own lines gain with each pass of a loop."""
    kept: Size = 0
    """The most that each of its own lines in a loop still held as it allocated again, added up."""
    lines: dict[str, Size] = {}
    """The largest at its peak, as a baseline keeps them. Only in what is stored."""


class Functions(Struct, frozen=True):
    """A part's functions, with two figures of the whole part that don't depend on where its code is."""

    by_name: dict[str, Function] = {}
    """Innermost first."""
    allocated: Size = 0
    area: Size | None = 0
    """The sum of its levels after each allocation. None if that depends on timing."""
    sites: dict[str, Sites] = {}
    """By name. They may be left out, as a part's may."""

    def figures(self) -> dict[str, dict[str, int]]:
        """As the public `functions` attributes have them."""
        return {
            name: {"peak": each.peak, "allocated": each.allocated, "per_step": each.per_step}
            for name, each in self.by_name.items()
        }

    @property
    def outermost(self) -> list[str]:
        """The test with its decorators, or the fixture itself. The part's own figures judge these."""
        names = list(reversed(self.by_name))
        for count, name in enumerate(names, 1):
            if self.by_name[name].allocated != self.by_name[names[0]].allocated:
                break
            if name.replace("::", ".").rpartition(".")[2].startswith("test"):
                return names[:count]
        return [name for name in names[:1] if self.by_name[name].allocated == self.allocated]

    def worth_storing(self) -> dict[str, Function]:
        outermost = self.outermost
        return {name: each for name, each in self.by_name.items() if name not in outermost or each.per_step}


_ADDED_UP = ("allocated", "per_step", "kept")


def joined_functions(several: Sequence[Functions]) -> Functions:
    """Those of several devices or processes as one. Each function has its highest peak."""
    if len(several) == 1:
        return several[0]
    by_name: dict[str, Function] = {}
    sites = {}
    for each in several:
        for name, function in each.by_name.items():
            was = by_name.get(name, Function(0, 0))
            if function.peak > was.peak and name in each.sites:
                sites[name] = each.sites[name]
            sums = (getattr(was, key) + getattr(function, key) for key in _ADDED_UP)
            by_name[name] = Function(max(was.peak, function.peak), *sums)
    areas = [each.area for each in several if each.area is not None]
    area = sum(areas) if len(areas) == len(several) else None
    return Functions(by_name, sum(each.allocated for each in several), area, sites)


class Footprint(Struct, frozen=True):
    """What one card needs, for all the processes that were on it together."""

    device: str | None = None
    older: Size = 0
    """What was on it already, from fixtures, imports and earlier tests."""
    peak: Size = 0
    """With all that `peak` itself leaves out."""
    waste: Size = 0
    workspaces: Size = 0
    nccl: Size = 0
    context: Size = 0
    shares: list[tuple[str, Size]] = []
    """With children: what each process needs, largest first. `device` is in the words of the first."""

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.older, self.peak, self.waste, self.workspaces, self.nccl, self.context

    @property
    def total(self) -> int:
        return sum(self.sizes)


def largest_footprint(footprints: Iterable[Footprint]) -> Footprint:
    return max(footprints, key=lambda each: each.total, default=Footprint())


class SetUp(Struct, frozen=True):
    """Which set-up of which fixture a part is."""

    scope: str
    defined_in: str = ""
    instance: str = ""
    """Tells it from the run's other set-ups."""


class Part(Struct, frozen=True):
    devices: dict[str, Usage] | None
    """Those that it used. None if nothing is known."""
    sites: dict[str, Sites] = {}
    """By device. They take time to find and decide nothing, so they may be left out."""
    makeup: dict[str, dict[Figure, Makeup]] = {}
    """By device, for its peak and what it holds. They come with the sites."""
    waste: dict[str, list[str]] = {}
    """Why more was reserved than requested on each device, in words. Only for a failure."""
    packages: list[str] = []
    """The import names of the installed packages that allocated. They come with the sites."""
    functions: Functions | None = None
    """On all of its devices."""
    pinned: Size | None = None
    footprint: Footprint | None = None
    """In the test's own process it covers the children too. A region has none."""
    set_up: SetUp | None = None
    ends_later: bool = False
    """Whether its `unreleased` is not for this test to check, as that of a fixture with a wider scope."""
    known_sites: dict[str, dict[Figure, KnownSites]] = {}
    """A baseline has these in place of `sites`."""
    is_total: bool = False
    """Whether it is from an older baseline, whose figures are for all devices and processes together."""
    notes: list[Note] = []

    @property
    def total(self) -> Usage:
        return combine(Usage, None if self.devices is None else self.devices.values())

    def highest_device(self, figure: Figure = "peak") -> str | None:
        devices = self.devices or {}
        return max(devices, key=lambda name: getattr(devices[name], figure) or 0, default=None)

    def sites_on(self, device: str | None, figure: Figure) -> list[Blame]:
        return self.sites.get(device or "", {}).get(figure, [])

    def makeup_of(self, figure: Figure, device: str | None = None) -> Makeup:
        """On a device, or else where the figure is highest."""
        return self.makeup.get(device or self.highest_device(figure) or "", {}).get(figure, Makeup())

    def with_figures(self, **figures: int | None) -> "Part":
        """With these on every device."""
        if self.devices is None:
            return self
        return replace(self, devices={name: replace(each, **figures) for name, each in self.devices.items()})


Parts = dict[Key, Part]
ByProcess = dict[str, Part]
"""One part in each process that used a device. The test's own is always there, with no name."""


def keyed(key: Key, by_process: Mapping[str, Part]) -> Parts:
    return {Key(key.kind, key.name, process): part for process, part in by_process.items()}


def grouped(parts: Parts) -> dict[Key, ByProcess]:
    groups: dict[Key, ByProcess] = {}
    for key, part in parts.items():
        groups.setdefault(key.own, {})[key.process] = part
    return groups


def total_of(by_process: Mapping[str, Part]) -> Usage:
    return combine(Usage, [part.total for part in by_process.values()])


def highest_process(by_process: Mapping[str, Part]) -> str:
    return max(by_process, key=lambda name: by_process[name].total.peak or 0)


def without_unreleased(part: Part) -> Part:
    """For a part whose survivors may yet be released, or never had the chance."""
    sites = {
        on: {name: each[name] for name in each if name != "unreleased"} for on, each in part.sites.items()
    }
    return replace(part.with_figures(unreleased=None, unreleased_count=None), sites=sites)


def footprint_of(parts: Parts) -> tuple[Key, Footprint | None]:
    """The most that a test needs of a card, and the part in which it does. An unknown one wins."""
    own = {
        key: part.footprint for key, part in parts.items() if not (key.process or KINDS[key.kind].is_in_body)
    }
    return max(reversed(own.items()), key=lambda each: each[1].total if each[1] else inf)


def merge(repeats: Sequence[Part], *, together: bool) -> Part:
    """Parts of one name as one, with the highest of each figure. An unknown one wins.

    If they may be alive `together`, as a pool's workers are, all figures but the peaks add up.
    """
    unknown = [part for part in repeats if part.devices is None]
    if unknown or len(repeats) == 1:
        return (unknown or repeats)[0]
    devices, sites, waste, makeup = {}, {}, {}, {}
    for device in sorted({name for part in repeats for name in part.devices or ()}):
        users = [(part.devices[device], part) for part in repeats if part.devices and device in part.devices]
        figures: dict[str, int | None] = {}
        found: Sites = {}
        for name in Usage.__struct_fields__:
            values = [getattr(usage, name) for usage, _ in users]
            adds_up = together and name not in _NEVER_ADDED
            figures[name] = None if None in values else sum(values) if adds_up else max(values)
            blamed = [part.sites.get(device, {}).get(name, []) for _, part in users]  # type: ignore[call-overload]
            if any(blamed):
                highest = values.index(figures[name]) if figures[name] in values else 0
                found[name] = summed(site for each in blamed for site in each) if adds_up else blamed[highest]  # type: ignore[index]
        worst = max((usage.peak or 0) + (usage.garbage or 0) for usage, _ in users)
        figures["garbage"] = max(0, worst - (figures["peak"] or 0))
        devices[device], sites[device] = Usage(**figures), found
        waste[device] = max(users, key=lambda user: user[0].reserved_peak or 0)[1].waste.get(device, [])
        makeup[device] = max(users, key=lambda user: user[0].peak or 0)[1].makeup.get(device, {})
    functions = [part.functions for part in repeats if part.functions is not None]
    return replace(
        max(repeats, key=lambda part: part.footprint.total if part.footprint else 0),
        devices=devices,
        sites=sites,
        waste=waste,
        makeup=makeup,
        # Which of a pool's workers takes a task is up to timing.
        functions=replace(joined_functions(functions), area=None) if functions else None,
        packages=sorted({name for part in repeats for name in part.packages}),
        notes=list(dict.fromkeys(note for part in repeats for note in part.notes)),
    )


_NEVER_ADDED = frozenset({"peak", "reserved_peak", "device_peak", "side_streams", "new_workspaces"})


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
    """What the path goes through: see `capture.holders.search.Cause`."""


class Segments(Struct, frozen=True):
    """What the allocator had reserved at its peak."""

    sites: list[Blame]
    """The lines that made it reserve more."""
    explanation: list[str]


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
    """Memory that an earlier test or fixture did not release."""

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


Ending = Literal["completed", "failed", "skipped", "cut-short", "unmeasurable"]
"""A test fails or skips by itself. A dry run is to blame for the other two: `cut-short` is a failure after
reading an unknown value, and `unmeasurable` is a call that it doesn't model."""


class Measured(Struct, frozen=True):
    """A test, or a trace file."""

    parts: Parts
    """Fixtures come first, in the order of their set-ups."""
    ending: Ending = "completed"
    stopped_at: str | None = None
    """Where it was cut short, as `path::function: statement`."""
    growth: list[Growth | Scaling] = []
    out_of_memory: FailedRequest | None = None
    notes: list[Note] = []

    def total(self, key: Key = BODY) -> Usage:
        """A part's figures in all processes."""
        found = [part.total for each, part in self.parts.items() if each.own == key]
        return combine(Usage, found or None)
