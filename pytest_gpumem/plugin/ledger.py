"""A run's results, built from test reports alone."""

from typing import Any

import msgspec
import pytest

from pytest_gpumem.gate.results import Result, Run

_Attempt = tuple[str, str]
"""A node id and a worker. A rerun replaces the attempt before it; `--dist each` has one on every worker."""


class Ledger:
    def __init__(self) -> None:
        self._machines: dict[str, Run] = {}
        self._results: dict[_Attempt, Result] = {}
        self._outcomes: dict[_Attempt, str] = {}
        self._unjudged: dict[_Attempt, tuple[str, bool]] = {}
        """The outcome, and whether there is a baseline."""

    def take(self, report: pytest.TestReport, payload: dict[str, Any] | None) -> Result | None:
        attempt = report.nodeid, str(getattr(report, "worker_id", ""))
        if report.when not in ("setup", "call", "teardown"):
            self._results[report.nodeid, ""] = _unmeasured(
                report.nodeid, "failed", "not measured: its worker crashed"
            )
            return None
        if report.when == "setup":
            self._results.pop((report.nodeid, ""), None)
            self._unjudged.pop(attempt, None)
        if not report.passed and self._outcomes.get(attempt) != "failed":
            self._outcomes[attempt] = "skipped" if report.skipped else "failed"
        if payload is None:
            return None
        outcome, platform = self._outcomes.pop(attempt, "passed"), payload["machine"]["platform"]
        if (
            platform not in self._machines
            or self._machines[platform].threads != payload["machine"]["threads"]
        ):
            self._machines[platform] = msgspec.convert(payload["machine"], Run)
        self._results.pop(attempt, None)
        if "result" in payload:
            self._results[attempt] = msgspec.convert(payload["result"], Result)
        elif payload["excuse"] is not None:
            result = self._results[attempt] = _unmeasured(report.nodeid, outcome, payload["excuse"])
            result.platform, (result.path, result.name) = platform, payload["key"]
        elif outcome != "passed":
            self._unjudged[attempt] = outcome, payload["has_baseline"]
        return self._results.get(attempt)

    def runs(self, expected: Run) -> list[Run]:
        """One for each platform that tests ran on, in an order that doesn't depend on theirs."""
        runs = {
            platform: msgspec.structs.replace(machine, tests=[])
            for platform, machine in self._machines.items()
        }
        runs = runs or {expected.platform: msgspec.structs.replace(expected, tests=[])}
        for result in sorted(self._results.values(), key=lambda each: (each.path or each.nodeid, each.name)):
            result.platform = result.platform or min(runs)
            runs[result.platform].tests.append(result)
        return [runs[platform] for platform in sorted(runs)]

    def notes(self) -> list[str]:
        notes = []
        if skipped := list(self._unjudged.values()).count(("skipped", True)):
            notes.append(f"{skipped} skipped with a baseline, so not checked.")
        if failed := sum(outcome == "failed" for outcome, _ in self._unjudged.values()):
            notes.append(f"{failed} failed for other reasons, so not judged.")
        return notes


def _unmeasured(nodeid: str, outcome: Any, why: str) -> Result:
    name = nodeid.partition("::")[2] or nodeid
    return Result(
        nodeid=nodeid, status="unmeasured", path=None, name=name, outcome=outcome, judged=False, notes=[why]
    )
