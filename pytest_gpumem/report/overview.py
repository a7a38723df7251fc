"""What the terminal's table and the Markdown one both say."""

from collections import Counter
from itertools import zip_longest
from typing import get_args

from pytest_gpumem.gate.results import Budgets, Result, Run, Status
from pytest_gpumem.report.failure import problem_headline
from pytest_gpumem.report.fixtures import fixture_rows, fixture_totals
from pytest_gpumem.sizes import format_size

HEADERS = ("test", "peak", "baseline", "change", "unreleased", "budget", "status")

_URGENCY = get_args(Status)
_SHOWN_NOTES = 10
_NAMED = 3
_NOTABLE_CLIMB = 1 << 20


def _is_failure(result: Result) -> bool:
    """Also one that --gpumem-warn or an update let pass."""
    return result.outcome == "failed" or bool(result.violations or result.problems)


def shown_results(run: Run, top: int) -> tuple[list[Result], int]:
    """Failures, `top` each of unmeasured, doubtful and other tests, then fixtures; and the tests left out."""
    results = sorted(run.tests, key=lambda result: (-(result.peak or 0), result.nodeid))
    failures = [result for result in results if _is_failure(result)]
    failures.sort(key=lambda result: (result.outcome != "failed", _URGENCY.index(result.status)))
    others = [result for result in results if not _is_failure(result) and (not top or _has_figures(result))]
    groups: dict[str, list[Result]] = {"unmeasured": [], "doubtful": [], "measured": []}
    for result in others:
        sure = "doubtful" if result.read_unknown else "measured"
        groups["unmeasured" if result.status == "unmeasured" else sure].append(result)
    shown = failures + [result for group in groups.values() for result in group[: top or None]]
    return shown + fixture_rows(run, top), len(results) - len(shown)


def _has_figures(result: Result) -> bool:
    return (
        result.allocations != 0
        or bool(result.baseline and result.baseline.peak)
        or result.budgets != Budgets()
    )


def cells(result: Result) -> list[str]:
    """All but the test's name."""
    baseline, budget = result.baseline, result.budgets.max_peak
    return [
        format_size(result.peak),
        "-" if baseline is None else format_size(baseline.peak),
        "-" if baseline is None else _change(result.peak, baseline.peak),
        format_size(result.unreleased),
        "-" if budget is None else format_size(budget),
        result.status,
    ]


def doubt(result: Result) -> str | None:
    """The note that belongs in a test's own row."""
    if result.read_unknown and result.judged:
        return result.notes[result.note_kinds.index("read-before-peak")]
    return None


def _change(peak: int | None, baseline: int) -> str:
    if peak is None:
        return "?"
    if peak == baseline:
        return "0%"
    if peak >= 1000 * baseline:
        return ">999x"
    if peak >= 10 * baseline:
        return f"{peak / baseline:.0f}x"
    percent = 100 * (peak - baseline) / baseline
    return f"{percent:+.1f}%" if abs(percent) < 9.95 else f"{percent:+.0f}%"


def notes(run: Run, rows: list[Result]) -> list[str]:
    """Each line that ran out of memory or grew, one example of each kind of note, then the run's own."""
    by_kind: dict[object, list[str]] = {}
    in_rows = {(id(result), doubt(result)) for result in rows}
    for result in run.tests:
        for problem in result.problems:
            kind = (problem.status, problem.place) if problem.place else problem.text
            by_kind.setdefault(kind, []).append(f"{result.name}: {problem_headline(problem)}")
    for result in sorted(run.tests, key=lambda result: not _is_failure(result)):
        # Of a test that didn't run to its end, only the reason matters.
        shown = result.notes if result.judged else result.notes[:1]
        for note, note_kind in zip_longest(shown, result.note_kinds[: len(shown)]):
            text = note.partition("\n")[0]
            if (id(result), note) not in in_rows:
                by_kind.setdefault(note_kind or text, []).append(f"{result.name}: {text}")
    lines = [f"{first} (and {len(rest)} like it)" if rest else first for first, *rest in by_kind.values()]
    if len(lines) > _SHOWN_NOTES:
        lines[_SHOWN_NOTES:] = [
            f"{len(lines) - _SHOWN_NOTES} more kinds of note are in --gpumem-json's report."
        ]
    return lines + _left_behind(run) + run.notes


def _left_behind(run: Run) -> list[str]:
    """Who made the level climb from test to test."""
    left = [(each.left_in_all, f"fixture {each.name}", each.leak_sites) for each in fixture_totals(run)]
    for result in run.tests:
        left.append(
            ((result.unreleased or 0) - (result.earlier_freed or 0), result.name, result.unreleased_blame)
        )
    left = sorted((each for each in left if each[0] > 0), key=lambda each: (-each[0], each[1]))
    if (total := sum(size for size, *_ in left)) < _NOTABLE_CLIMB:
        return []
    named = []
    for size, name, sites in left[:_NAMED]:
        place = next((f" ({site.path}:{at.line})" for site in sites for at in site.lines), "")
        named.append(f"{format_size(size)} by {name}{place}")
    return [f"{format_size(total)} was left allocated, most of all: {', '.join(named)}."]


def conclusion(run: Run, next_step: str | None = None) -> str:
    """The counts, the device, and what to do next."""
    counts: Counter[str] = Counter(result.status for result in run.tests)
    counted = ", ".join(f"{counts[status]} {status}" for status in _URGENCY if counts[status])
    next_step = "see the notes" if run.failed and counts else next_step or _next_step(counts)
    return f"{counted or 'no test was measured'} on {run.device or run.platform}; {next_step}"


def _next_step(counts: Counter[str]) -> str:
    if counts["out-of-memory"] or counts["growing"]:
        return "see the lines above"
    if counts["over-budget"]:
        return "use less, or raise the budget"
    if counts["regressed"] or counts["improved"]:
        return "accept with --gpumem-update"
    if counts["new"] or counts["no-baseline"]:
        return "record with --gpumem-update"
    if counts["unmeasured"]:
        return "see the notes"
    return "nothing to do" if counts else "check the selection"
