"""What a recorded trace's peak and unreleased memory are made of, and how two traces differ."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

from pytest_gpumem.analysis.operators import NO_OPERATOR, find_calls, has_operators
from pytest_gpumem.analysis.profile import Profile
from pytest_gpumem.analysis.sites import SiteFinder, total_by_site
from pytest_gpumem.trace import MemoryLog, Trace

Grouping = Literal["site", "operator"]
Part = Literal["peak", "unreleased", "allocated"]
"""`allocated` is every allocation added up, which needs no addresses."""
Row = dict[str, Any]
"""As `--json` prints it."""

_Key = TypeVar("_Key")


def sizes_by(key: Callable[[int], _Key], log: MemoryLog, allocations: Iterable[int]) -> dict[_Key, list[int]]:
    """The allocations' sizes under each key. The key with the most bytes comes first."""
    sizes = defaultdict(list)
    for index in allocations:
        sizes[key(index)].append(log.sizes[index])
    return dict(sorted(sizes.items(), key=lambda item: -sum(item[1])))


def groupings(trace: Trace, device: str) -> list[Grouping]:
    """The ways in which a device's allocations can be told apart."""
    found: list[Grouping] = ["site"] if any(trace.memory[device].stacks or ()) else []
    return [*found, "operator"] if has_operators(trace, device) else found


def parts(*profiles: Profile) -> list[Part]:
    """The parts that all of these profiles can be broken down into."""
    if any(profile.figures.peak is None for profile in profiles):
        return []
    return ["allocated"] if any(profile.pairing is None for profile in profiles) else ["peak", "unreleased"]


def break_down(trace: Trace, profile: Profile, by: Grouping, wanted: list[Part]) -> dict[Part, list[Row]]:
    """Each wanted part's shares, largest first."""
    allocations: dict[Part, Callable[[], Iterable[int]]] = {
        "peak": profile.at_peak,
        "unreleased": lambda: profile.unreleased,
        "allocated": profile.counted,
    }
    if by == "site":
        return {part: _by_site(profile.log, allocations[part]()) for part in wanted}
    label = find_calls(trace, profile.log).label
    return {part: _by_operator(profile.log, allocations[part](), label) for part in wanted}


def _by_site(log: MemoryLog, allocations: Iterable[int]) -> list[Row]:
    rows = []
    for total in total_by_site(log, allocations, SiteFinder()):
        lines = [line for line, _ in total.lines.most_common() if line]
        rows.append({"name": total.name, "size": total.size, "count": total.count, "lines": lines})
    return rows


def _by_operator(log: MemoryLog, allocations: Iterable[int], label: Callable[[int], str | None]) -> list[Row]:
    sizes = sizes_by(lambda index: label(index) or NO_OPERATOR, log, allocations)
    rows: list[Row] = [
        {"name": name, "size": sum(each), "count": len(each), "lines": []} for name, each in sizes.items()
    ]
    return sorted(rows, key=lambda row: (-row["size"], row["name"]))


def changes(old: list[Row], new: list[Row]) -> list[Row]:
    """The shares that differ, largest change first. The changes add up to that of the whole."""
    before, after = ({share["name"]: share["size"] for share in shares} for shares in (old, new))
    rows = [{"name": name, **change(before.get(name, 0), after.get(name, 0))} for name in before | after]
    rows.sort(key=lambda row: (-abs(row["change"]), row["change"] < 0, row["name"]))
    return [row for row in rows if row["change"]]


def change(old: int | None, new: int | None) -> Row:
    return {"old": old, "new": new, "change": None if old is None or new is None else new - old}
