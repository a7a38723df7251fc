"""Workflow commands, by which GitHub Actions shows a failure on its line of the diff."""

from collections.abc import Iterator
from pathlib import Path

from pytest_gpumem.gate.results import Result, Run
from pytest_gpumem.report.causes import groups_of, problems_by_cause
from pytest_gpumem.report.failure import problem_text, violation_lines

_MOST = 10  # of a level, that GitHub shows for a step
_NAMED_TESTS = 5


def annotations(run: Run, root: Path, workspace: Path) -> list[str]:
    """One for each cause. `root` is pytest's rootdir, and `workspace` the repository's."""
    lines = []
    for place, title, results, text in list(_causes(run))[:_MOST]:
        level = "error" if any(each.outcome == "failed" for each in results) else "warning"
        path, _, line = (place or "").rpartition(":")
        properties = {"file": path, "line": line}
        if not place or "site-packages/" in path or not (root / path).is_relative_to(workspace):
            properties = {"file": results[0].path} if results[0].path else {}
        if (file := root / properties.get("file", "")).is_relative_to(workspace) and properties:
            properties["file"] = file.relative_to(workspace).as_posix()
        properties["title"] = title
        listed = ",".join(f"{key}={_property(value)}" for key, value in properties.items())
        names = [each.nodeid for each in results[:_NAMED_TESTS]]
        if len(results) > _NAMED_TESTS:
            names.append("...")
        message = "\n".join([*names, "", text])
        lines.append(f"::{level} {listed}::{_data(message)}")
    return lines


def _causes(run: Run) -> Iterator[tuple[str | None, str, list[Result], str]]:
    for problem, results in problems_by_cause(run):
        if problem.place:
            yield problem.place, f"gpumem: {results[0].status}", results, problem_text(problem)
    for group in groups_of(run):
        text = "\n".join(violation_lines(group.results[0], group.violations[0]))
        yield group.cause.place, f"gpumem: {group.headline}", group.results, text


def _data(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")
