"""Sites as a report shows them: with their lines, and against a baseline's."""

import linecache
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from pytest_gpumem.analysis.sites import SiteFinder, total_by_site
from pytest_gpumem.gate.results import Blame, SourceLine
from pytest_gpumem.trace import MemoryLog

STORED_SITES = 10
_BLAMED_SITES = 40
_LINES_A_SITE = 3
_LONGEST_SOURCE = 200


def blame(log: MemoryLog, allocations: Iterable[int], finder: SiteFinder) -> list[Blame]:
    """The largest sites, largest first."""
    blamed = []
    for total in total_by_site(log, allocations, finder)[:_BLAMED_SITES]:
        linecache.checkcache(total.file)
        largest = sorted(total.lines.items(), key=lambda line: (-line[1], line[0]))[:_LINES_A_SITE]
        lines = [
            SourceLine(line, size, linecache.getline(total.file, line).strip()[:_LONGEST_SOURCE])
            for line, size in largest
            if line
        ]
        blamed.append(Blame(total.name, finder.path_to_open(total.file), total.size, total.count, lines))
    return blamed


def stored_sites(blamed: Iterable[Blame]) -> dict[str, int]:
    """The largest few, as a baseline keeps them."""
    sizes: dict[str, int] = {}
    for site in blamed:
        sizes[site.site] = sizes.get(site.site, 0) + site.size
    return dict(sorted(sizes.items(), key=lambda site: (-site[1], site[0]))[:STORED_SITES])


class Growth(NamedTuple):
    site: Blame
    before: int
    exact: bool
    """False when the baseline didn't list the site, and `before` is the most that it can have had."""

    @property
    def change(self) -> int:
        return self.site.size - self.before


def growth_by_site(now: Iterable[Blame], stored: Mapping[str, int], total: int) -> list[Growth]:
    """The sites that have grown since a baseline of `total` bytes, most growth first."""
    unlisted = max(0, min([total - sum(stored.values()), *stored.values()]))
    growths = [
        Growth(site, stored.get(site.site, unlisted), site.site in stored or not unlisted) for site in now
    ]
    return sorted((growth for growth in growths if growth.change > 0), key=lambda growth: -growth.change)
