"""Sites as a report shows them, with their lines of source."""

from collections import Counter
from collections.abc import Collection, Iterable

from pytest_gpumem import stdlib
from pytest_gpumem.analysis.functions import FunctionProfile
from pytest_gpumem.analysis.profile import Profile
from pytest_gpumem.analysis.reserving import replay
from pytest_gpumem.analysis.sites import SiteFinder, SiteTotal, total_by, total_by_site
from pytest_gpumem.measuring.measured import (
    OF_A_FUNCTION,
    Blame,
    Function,
    Functions,
    Segments,
    Sites,
    SourceLine,
)
from pytest_gpumem.sizes import format_size
from pytest_gpumem.text_files import storable
from pytest_gpumem.trace import MemoryLog, Stack, installed_path

_BLAMED_SITES = 40
_SITES_INSIDE = 5
_LINES_A_SITE = 20  # the one that grew may be small
_LONGEST_SOURCE = 200


def blame(log: MemoryLog, allocations: Iterable[int], finder: SiteFinder) -> list[Blame]:
    """The largest sites, largest first."""
    blamed = []
    for total in total_by_site(log, allocations, finder)[:_BLAMED_SITES]:
        parts = total_by(finder.site_in_dependency, log, total.allocations)[:_SITES_INSIDE]
        # Where a dependency is installed differs between machines, and says nothing.
        inside = [_with_source(part, installed_path(part.file), [], finder) for part in parts]
        blamed.append(_with_source(total, finder.path_to_open(total.file), inside, finder))
    return blamed


def blame_blocks(blocks: Collection[tuple[int, Stack]], finder: SiteFinder) -> list[Blame]:
    """Each is a size and a stack."""
    log = MemoryLog([size for size, _ in blocks], stacks=[stack for _, stack in blocks])
    return blame(log, range(len(blocks)), finder)


def _with_source(total: SiteTotal, path: str, inside: list[Blame], finder: SiteFinder) -> Blame:
    source = stdlib.source_lines(total.file) if finder.has_source else []
    largest = sorted(total.lines.items(), key=lambda line: (-line[1], line[0]))[:_LINES_A_SITE]
    lines = [
        SourceLine(line, size, "".join(source[line - 1 : line]).strip()[:_LONGEST_SOURCE])
        for line, size in largest
        if line
    ]
    return Blame(total.name, storable(path), total.size, total.count, lines, inside)


def functions_of(found: FunctionProfile, finder: SiteFinder, *, with_sites: bool) -> Functions:
    totals = found.totals()
    by_name = {f.name: Function(f.peak, f.allocated, f.per_step, f.kept) for f in totals}
    sites: dict[str, Sites] = {}
    lines = found.lines() if with_sites else {}
    for function in totals if with_sites else ():
        name, path = function.name, finder.path_to_open(function.file)
        sites[name] = {
            figure: [
                _with_source(SiteTotal(name, function.file, sizes.total(), lines=sizes), path, [], finder)
            ]
            for figure in OF_A_FUNCTION
            if (sizes := lines.get((name, figure)))
        }
        for caller in found.callers_in_loop(function) if function.per_step else ():
            total = SiteTotal(caller.name, caller.file, lines=Counter({caller.line: function.per_step}))
            sites[name]["per_step"].append(_with_source(total, finder.path_to_open(caller.file), [], finder))
    return Functions(by_name, found.allocated, None if found.has_threads else found.area, sites)


def packages_behind(log: MemoryLog, allocations: Iterable[int], finder: SiteFinder) -> set[str]:
    stacks = [] if log.stacks is None else [log.stacks[index] for index in allocations]
    distinct = {id(stack): stack for stack in stacks}.values()
    return {storable(name) for stack in distinct for name in finder.dependencies(stack)}


def place_of(stack: Stack, finder: SiteFinder) -> str | None:
    """A stack's site, as `path:line`."""
    site = finder.site(stack)
    return storable(f"{finder.path_to_open(site.file)}:{site.line}") if site.line else None


def explain_segments(profile: Profile, finder: SiteFinder) -> Segments | None:
    """Why the allocator reserved what it did, in words."""
    reserved, log = replay(profile, explain=True), profile.log
    if reserved is None:
        return None
    made = [(size, log.stacks[event] if log.stacks else ()) for event, size in reserved.segments]
    waste = reserved.waste
    kinds = [
        (
            waste.streams,
            f"is free in other streams' caches: each of the {reserved.stream_count} streams has its own. "
            "Reuse one stream.",
        ),
        (waste.graph_pools, "is free in CUDA graphs' pools. Share one, with torch.cuda.graph(pool=...)."),
        (
            waste.fragmentation,
            "is fragmentation: free blocks that were too small or in use in part.",
        ),
    ]
    # The lesser kinds are left out, since their remedies would not help.
    lines = [
        f"{format_size(size)} {text}" for size, text in sorted(kinds, reverse=True) if size * 10 > sum(waste)
    ]
    return Segments(blame_blocks(made, finder), lines)
