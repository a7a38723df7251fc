"""Which sites and lines have grown since a baseline.

A baseline knows a line by a checksum of its site and its text, which survives edits elsewhere in the file.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from zlib import crc32

from msgspec.structs import replace

from pytest_gpumem.analysis.sites import without_class
from pytest_gpumem.gate.results import Entry, Violation
from pytest_gpumem.measuring.measured import FIGURES, Blame, SourceLine

STORED_LINES = 24


def stored_lines(blamed: Iterable[Blame]) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for site in blamed:
        for at in site.lines:
            sizes[_key(site.site, at)] += at.size
    return dict(sorted(sizes.items(), key=lambda line: (-line[1], line[0]))[:STORED_LINES])


def with_changes(violation: Violation, baseline: Entry | None, own_total: int | None) -> Violation:
    """Its sites and their lines get a `before`, and those that grew most come first.

    `baseline` and `own_total` are those of its process.
    """
    is_stored = violation.figure in FIGURES and violation.region is None and violation.fixture is None
    if baseline is None or not is_stored or violation.actual != own_total:
        return violation
    if violation.figure == "peak":
        sites, lines = baseline.peak_sites, baseline.peak_lines
        total = max(each.peak for each in baseline.each_device())
    else:
        sites, lines = baseline.unreleased_sites, baseline.unreleased_lines
        total = sum(each.unreleased or 0 for each in baseline.each_device())
    # With several devices, the stored sites may be another's.
    if (
        (total and not sites)
        or violation.baseline not in (None, total)
        or getattr(baseline, violation.figure) is None
    ):
        return violation
    unlisted = _most_if_unlisted(sites, total)
    changed = []
    for site in _as_stored(violation.sites, sites):
        before, is_exact = sites.get(site.site, unlisted), site.site in sites or not unlisted
        changed.append(
            replace(site, before=before, before_is_bound=not is_exact, lines=_lines(site, before, lines))
        )
    changed.sort(key=lambda site: (site.before or 0) - site.size)
    has_grown = changed and changed[0].size > (changed[0].before or 0)
    return replace(violation, sites=changed) if has_grown else violation


def _most_if_unlisted(largest: Mapping[str, int], total: int) -> int:
    """What one part of `total` can have had, if it is not among the largest."""
    return max(0, min([total - sum(largest.values()), *largest.values()]))


def _as_stored(now: Sequence[Blame], stored: Mapping[str, int]) -> list[Blame]:
    """An older baseline has one site for all methods of a name in a file."""
    merged: dict[str, Blame] = {}
    for site in now:
        name = (
            without_class(site.site)
            if site.site not in stored and without_class(site.site) in stored
            else site.site
        )
        if was := merged.get(name):
            lines = sorted([*was.lines, *site.lines], key=lambda at: -at.size)
            site = replace(was, size=was.size + site.size, count=was.count + site.count, lines=lines)
        merged[name] = replace(site, site=name)
    return list(merged.values())


def _lines(site: Blame, before: int, stored: Mapping[str, int]) -> list[SourceLine]:
    """Text that is new is taken for an edit of a line that has gone, largest for largest."""
    own = {key: size for key, size in stored.items() if key.startswith(_prefix(site.site))}
    if before and not own:
        return [replace(site.lines[0], before=before)] if len(site.lines) == 1 else site.lines
    alike = Counter(_key(site.site, at) for at in site.lines)
    gone = sorted(size for key, size in own.items() if key not in alike)
    unlisted = _most_if_unlisted(own, before)
    lines = []
    for at in site.lines:
        key = _key(site.site, at)
        was = own[key] // alike[key] if key in own else gone.pop() if gone else unlisted
        lines.append(replace(at, before=was))
    return sorted(lines, key=lambda at: (at.before or 0) - at.size)


def _key(site: str, at: SourceLine) -> str:
    return _prefix(site) + _checksum("".join(at.source.split()))


def _prefix(site: str) -> str:
    return f"x{_checksum(site)}"  # a letter first, or YAML may read a number


def _checksum(text: str) -> str:
    return f"{crc32(text.encode(errors='replace')) & 0xFFFF:04x}"
