"""Sites as a report shows them, with their lines of source."""

from collections.abc import Iterable
from functools import lru_cache

from pytest_gpumem import stdlib
from pytest_gpumem.analysis.sites import SiteFinder, total_by_site
from pytest_gpumem.measuring.measured import Blame, SourceLine
from pytest_gpumem.text_files import storable
from pytest_gpumem.trace import MemoryLog, Stack

_BLAMED_SITES = 40
_LINES_A_SITE = 3
_LONGEST_SOURCE = 200


def blame(log: MemoryLog, allocations: Iterable[int], finder: SiteFinder) -> list[Blame]:
    """The largest sites, largest first."""
    blamed = []
    for total in total_by_site(log, allocations, finder)[:_BLAMED_SITES]:
        source = _source_of(total.file)
        largest = sorted(total.lines.items(), key=lambda line: (-line[1], line[0]))[:_LINES_A_SITE]
        lines = [
            SourceLine(line, size, "".join(source[line - 1 : line]).strip()[:_LONGEST_SOURCE])
            for line, size in largest
            if line
        ]
        path = storable(finder.path_to_open(total.file))
        blamed.append(Blame(total.name, path, total.size, total.count, lines))
    return blamed


def place_of(stack: Stack, finder: SiteFinder) -> str | None:
    """A stack's site, as `path:line`."""
    site = finder.site(stack)
    return storable(f"{finder.path_to_open(site.file)}:{site.line}") if site.line else None


def _source_of(file: str) -> list[str]:
    """Not through linecache, which opens files by names that a test may have mocked."""
    try:
        return _read_source(file, stdlib.stat(file).st_mtime_ns)
    except (OSError, SyntaxError, ValueError):
        return []


@lru_cache(maxsize=256)
def _read_source(file: str, changed_at: int) -> list[str]:
    with stdlib.open_source(file) as source:
        return source.readlines()
