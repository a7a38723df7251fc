"""A run's failures, grouped by cause."""

from collections.abc import Sized
from dataclasses import dataclass, field

from pytest_gpumem.gate.results import Problem, Result, Run, Violation
from pytest_gpumem.gate.violations import Cause, cause_of
from pytest_gpumem.measuring.measured import OF_A_FUNCTION
from pytest_gpumem.sizes import format_size

URGENT = {"out-of-memory": "ran out of memory", "growing": "failed a check of growth"}
TOLD_IN_FULL = 3
"""Tests of a group that get the whole explanation."""


@dataclass
class Group:
    cause: Cause
    is_over_budget: bool
    """If not, it is over a baseline."""
    results: list[Result] = field(default_factory=list)
    violations: list[Violation] = field(default_factory=list)
    """The largest of each result."""

    @property
    def headline(self) -> str:
        """As "200 tests grew by 2.0 MiB at lib.py:11"."""
        cause, tests, fixture = self.cause, count_of(self.results), self.violations[0].fixture
        excesses = sorted(map(excess_of, self.violations))
        by = " to ".join(dict.fromkeys(map(format_size, (excesses[0], excesses[-1]))))
        if self.is_over_budget:
            return f"{tests} went over budget by {by}{where(cause)}"
        if fixture is not None:
            return f"for {tests}, fixture {fixture!r} grew by {by}{where(cause)}"
        if self.violations[0].figure in OF_A_FUNCTION:
            name = str(self.violations[0].function).rpartition("::")[2]
            each_step = " with each pass of a loop" if self.violations[0].figure == "per_step" else ""
            place = where(cause).removesuffix(f" in {self.violations[0].function}")
            return f"in {tests}, {name} grew by {by}{each_step}{place}"
        if all(each.figure == "unreleased" for each in self.violations):
            return f"{tests} left {by} more unreleased{where(cause).replace(' at ', ', from ', 1)}"
        return f"{tests} grew by {by}{where(cause)}"

    @property
    def source(self) -> str:
        """The line's text, if the headline names one."""
        line = self.cause.line
        return line.source if line and not (self.cause.has_grown and line.before is None) else ""

    @property
    def holder(self) -> str | None:
        """What keeps the memory, for a leak."""
        site = self.cause.site.site if self.cause.site else None
        paths = (each.path for test in self.results for each in test.holders if each.site == site)
        return next(filter(None, paths), None)


def count_of(tests: Sized) -> str:
    return "1 test" if len(tests) == 1 else f"{len(tests):,} tests"


def where(cause: Cause) -> str:
    if cause.has_grown:
        knows_line = cause.line is not None and cause.line.before is not None
        return f" at {cause.place}" if knows_line else f" in {cause.site.site if cause.site else cause.name}"
    return f"; most is at {cause.place}" if cause.place else ""


def excess_of(violation: Violation) -> int:
    return violation.actual - (violation.limit if violation.baseline is None else violation.baseline)


def own_causes(violations: list[Violation]) -> list[tuple[Cause, Violation]]:
    """One test's, largest first. If some are known to have grown, only those and its fixtures' count."""
    causes = [(cause_of(each), each) for each in sorted(violations, key=lambda each: -excess_of(each))]
    if any(cause.has_grown for cause, _ in causes):
        causes = [(cause, each) for cause, each in causes if cause.has_grown or each.fixture is not None]
    first: dict[str, tuple[Cause, Violation]] = {}
    for cause, each in sorted(causes, key=lambda pair: pair[1].baseline is None):
        first.setdefault(cause.name, (cause, each))
    return list(first.values())


def groups_of(run: Run) -> list[Group]:
    """Those with the most tests first."""
    groups: dict[tuple[str, bool], Group] = {}
    found = [(result, *each) for result in run.tests for each in own_causes(result.violations)]
    # An older baseline tells the line only where a site has just one.
    whole_sites = {cause.name: cause for _, cause, _ in found if cause.site and cause.name == cause.site.site}
    for result, cause, violation in found:
        cause = whole_sites.get(cause.site.site, cause) if cause.site and cause.has_grown else cause
        is_budget = violation.baseline is None
        group = groups.setdefault((cause.name, is_budget), Group(cause, is_budget))
        group.results.append(result)
        group.violations.append(violation)
    return sorted(
        groups.values(), key=lambda each: (-len(each.results), -max(map(excess_of, each.violations)))
    )


def problems_by_cause(run: Run) -> list[tuple[Problem, list[Result]]]:
    """Each is that of the first of its tests. Running out of memory comes first, then the most tests."""
    alike: dict[tuple[str, str], tuple[Problem, dict[int, Result]]] = {}
    for result in run.tests:
        for problem in result.problems:
            what = problem.place or ("" if problem.status in URGENT else problem.text)
            alike.setdefault((problem.status, what), (problem, {}))[1][id(result)] = result
    found = [(problem, list(results.values())) for problem, results in alike.values()]
    return sorted(found, key=lambda each: (each[0].status != "out-of-memory", -len(each[1])))


class ReportedCauses:
    """The tests of one process whose failures had the whole explanation."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._tests: dict[str, list[str]] = {}

    def is_known(self, nodeid: str, violations: list[Violation]) -> bool:
        """Whether enough other tests have had the whole explanation of each of these causes."""
        earlier = [self._tests.get(cause.name, []) for cause, _ in own_causes(violations)]
        return bool(earlier) and all(len(tests) >= self._most and nodeid not in tests for tests in earlier)

    def earlier_test(self, nodeid: str, violations: list[Violation]) -> str | None:
        """One to refer to. With none, this test gets the whole explanation."""
        earlier = [self._tests.setdefault(cause.name, []) for cause, _ in own_causes(violations)]
        if self.is_known(nodeid, violations):
            return earlier[0][0]
        for tests in earlier:
            if nodeid not in tests:
                tests.append(nodeid)
        return None
