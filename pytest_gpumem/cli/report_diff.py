"""`diff` on two JSON reports."""

import os
import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pytest_gpumem.errors import GpumemError, first_few
from pytest_gpumem.gate.results import Run
from pytest_gpumem.report.saved import read_report
from pytest_gpumem.report.trace_text import printable
from pytest_gpumem.revisions.differences import Change, changes, entries_of
from pytest_gpumem.revisions.plan import key_of_test
from pytest_gpumem.sizes import format_size

_FORMAT = 1
_HEAD_BYTES = 1 << 16
_NAMED_TESTS = 3
_LEFT_OUT = {"only_old": "only in OLD", "only_new": "only in NEW", "unmeasured": "not measured in both"}
_MAY_EXPLAIN = ("torch", "platform", "card", "threads", "values", "world_size")


def is_report(path: str) -> bool:
    """No trace has both keys."""
    if not os.path.isfile(path := os.path.expanduser(path)):
        return False
    with open(path, "rb") as file:
        start = file.read(_HEAD_BYTES).replace(b"\0", b"")  # PowerShell writes UTF-16
    return bool(re.search(rb'"format"\s*:\s*\d', start) and re.search(rb'"platform"\s*:', start))


def report_diff(args: Namespace) -> str | dict[str, Any]:
    old, new = (read_report(Path(path).expanduser()) for path in (args.old, args.new))
    if args.device or args.by:
        raise GpumemError("--device and --by are for traces, and these are reports. Leave them out.")
    found: list[Change] = []
    left_out: dict[str, list[str]] = {kind: [] for kind in _LEFT_OUT}
    compared = 0
    for label, before, after in _by_platform(old, new):
        entries = entries_of(before)
        both = entries.keys() & entries_of(after).keys()
        was, now = ({key_of_test(each.path, each.name) for each in run.tests} for run in (before, after))
        for kind, tests in zip(_LEFT_OUT, (was - now, now - was, (was & now) - both), strict=True):
            left_out[kind] += (test + label for test in sorted(tests))
        found += (change._replace(test=change.test + label) for change in changes(entries, after))
        compared += len(both)
    if not compared:
        raise GpumemError(
            f"no test was measured in both {args.old} and {args.new}. "
            "Give reports of the same tests, from the same rootdir."
        )
    found.sort(key=lambda change: change.old - change.new)
    notes = [
        f"{name} went from {getattr(old, name)} to {getattr(new, name)}."
        for name in _MAY_EXPLAIN
        if getattr(old, name) != getattr(new, name)
    ]
    if args.json:
        rows = [change._asdict() for change in found]
        return {"format": _FORMAT, "compared": compared, "changes": rows, **left_out, "notes": notes}

    grew = {change.test for change in found if change.new > change.old}
    fell = {change.test for change in found} - grew
    lines = [*change_lines(found, args.top), ""] if found else []
    lines += (
        f"{_LEFT_OUT[kind]}: {first_few(names, _NAMED_TESTS)}" for kind, names in left_out.items() if names
    )
    lines += (f"note: {note}" for note in notes)
    lines.append(f"{len(grew)} grew, {len(fell)} fell, {compared - len(grew | fell)} within tolerance")
    return "\n".join(map(printable, lines))


def _by_platform(old: Run, new: Run) -> list[tuple[str, Run, Run]]:
    """Two runs on one platform each are compared whatever those are. Merged reports go like with like."""
    was, now = ({result.platform for result in run.tests} for run in (old, new))
    if len(was) <= 1 and len(now) <= 1:
        return [("", old, new)]

    def part(run: Run, platform: str) -> Run:
        return replace(run, tests=[result for result in run.tests if result.platform == platform])

    return [(f" ({each})", part(old, each), part(new, each)) for each in sorted(was | now)]


def change_lines(found: Sequence[Change], top: int | None) -> list[str]:
    """A line is quoted once, however many tests it made grow."""
    lines = [f"{'old':>10}  {'new':>10}  {'change':>10}  test"] if found else []
    quoted = set()
    for change in found[:top]:
        growth = change.new - change.old
        sizes = format_size(change.old), format_size(change.new), format_size(growth, signed=True)
        figure = "" if change.figure == "peak" else f", {change.figure}"
        lines.append("".join(f"{size:>10}  " for size in sizes) + change.test + figure)
        if place := change.line or change.site:
            lines.append(f"{'':38}{place}")
            if change.source and place not in quoted:
                lines.append(f"{'':42}{change.source}")
            quoted.add(place)
    if top is not None and len(found) > top:
        lines.append(f"... and {len(found) - top:,} more")
    return lines
