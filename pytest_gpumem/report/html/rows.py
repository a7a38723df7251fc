"""A run's tests and fixtures, as the page's scripts take them. Failures are in the terminal's words."""

from collections import Counter
from dataclasses import replace
from typing import Any

import msgspec

from pytest_gpumem.gate.results import Result, Run, Violation
from pytest_gpumem.report.failure import problem_text, subject_of, violation_lines
from pytest_gpumem.report.fixtures import FixtureTotals, fixture_totals
from pytest_gpumem.report.html.pictures import saved_picture
from pytest_gpumem.report.overview import change_text

Row = dict[str, Any]

_Failure = tuple[Result, Violation]


def rows_of(run: Run) -> list[Row]:
    """The tests in the run's order, then the fixtures."""
    places = {id(result): place for place, result in enumerate(run.tests)}
    rows = [*map(_test_row, run.tests), *(_fixture_row(each, places) for each in fixture_totals(run))]
    # Merged reports can have one test twice, and each needs a link of its own.
    seen: Counter[tuple[str, str]] = Counter()
    for row in rows:
        row["platform"] = row["platform"] or run.platform
        key = row["nodeid"], row["platform"]
        seen[key] += 1
        row["copy"] = seen[key] if seen[key] > 1 else None
    return rows


def _test_row(result: Result) -> Row:
    row = _row(result, [(result, violation) for violation in result.violations])
    if result.detail is not None:
        return row | saved_picture(result.detail)
    if result.allocations == 0:
        return row | {"no_chart": "No chart: its body allocated nothing."}
    if result.peak is None or not result.judged:
        return row | {"no_chart": "No chart: it could not be measured."}
    return row | {"no_chart": "No chart was recorded for this test. Run it with --gpumem-html=PATH."}


def _fixture_row(fixture: FixtureTotals, places: dict[int, int]) -> Row:
    name = fixture.name.partition(" in ")[0]  # namesakes are told apart by their files
    failures = [
        (test, each) for test in fixture.failed_tests for each in test.violations if each.fixture == name
    ]
    held = [each.held for each in fixture.set_ups.values() if each.held is not None]
    return _row(fixture.row(), failures) | {
        "is_fixture": True,
        "held": max(held, default=None),
        "failed_in": list(dict.fromkeys(places[id(test)] for test in fixture.failed_tests)),
        "no_chart": "A fixture has no chart.",
    }


def _row(result: Result, failures: list[_Failure]) -> Row:
    by_subject: dict[str, list[_Failure]] = {}
    for failure in failures:
        by_subject.setdefault(subject_of(*failure), []).append(failure)
    # One figure can be over both its budget and its baseline.
    findings = [
        _finding(violation_lines(test, violation), violation) for (test, violation), *_ in by_subject.values()
    ]
    findings += [_finding(problem_text(problem).split("\n")) for problem in result.problems]
    row: Row = msgspec.to_builtins(replace(result, detail=None, violations=[], problems=[]))
    figure, failed = next(iter(by_subject.items()), ("peak", []))
    return row | {"findings": findings, "gated": _gated(result, figure, [each for _, each in failed])}


def _finding(lines: list[str], violation: Violation | None = None) -> Row:
    headline, *rest = "\n".join(lines).strip().removeprefix("gpumem: ").split("\n")
    where = {} if violation is None else {"device": violation.device, "region": violation.region}
    return {"headline": headline, "lines": rest, **where}


def _gated(result: Result, figure: str, violations: list[Violation]) -> Row:
    """The figure that the list sets beside its baseline and its budget."""
    size = violations[0].actual if violations else result.peak
    baseline = next((each.baseline for each in violations if each.baseline is not None), None)
    budget = next((each.limit for each in violations if each.baseline is None), None)
    if figure == "peak":
        baseline = result.baseline.peak if baseline is None and result.baseline else baseline
        budget = result.budgets.max_peak if budget is None else budget
    change = None if baseline is None else change_text(size, baseline)
    return {"figure": figure, "size": size, "baseline": baseline, "budget": budget, "change": change}
