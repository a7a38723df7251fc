"""A job summary, in GitHub's and GitLab's Markdown."""

import re

from pytest_gpumem.gate.results import Result, Run
from pytest_gpumem.report import overview
from pytest_gpumem.report.failure import failure_text
from pytest_gpumem.report.trace_text import printable

# GitHub drops a step's summary that is over 1 MiB.
_MOST_ROWS = 1000
_MOST_FAILURES = 30
_LONGEST_NAME = 300


def markdown_text(run: Run, top: int, next_step: str | None = None) -> str:
    results, hidden = overview.shown_results(run, top)
    results, hidden = results[:_MOST_ROWS], hidden + len(results[_MOST_ROWS:])
    lines = ["### gpumem", "", _text(overview.conclusion(run, next_step)), ""]
    if results:
        lines += [_row(list(overview.HEADERS)), _row([":--", *["--:"] * 5, ":--"])]
        for result in results:
            *figures, status = overview.cells(result)
            status = f"**{status}**" if result.outcome == "failed" else status
            if doubt := overview.doubt(result):
                status += f" ({_text(doubt)})"
            lines.append(_row([_text(result.nodeid[:_LONGEST_NAME]), *figures, status]))
        lines += ["", f"And {hidden:,} more.", ""] if hidden else [""]
    if notes := overview.notes(run, results):
        lines += [*(f"- {_text(note)}" for note in notes), ""]
    for result in [result for result in results if result.violations or result.problems][:_MOST_FAILURES]:
        lines += _failure(result)
    return "\n".join(lines) + "\n"


def _failure(result: Result) -> list[str]:
    text = failure_text(result, [*result.violations, *result.problems], "pytest-gpumem accept REPORT.json")
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return [f"#### {_text(result.nodeid[:_LONGEST_NAME])}", "", f"{fence}text", text, fence, ""]


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _text(text: str) -> str:
    """An underscore inside a word means nothing, so the usual test name stays readable in the source."""
    marked_up = r"[\\`*\[\]|~$#!@]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=^\d)[.)]|:(?=//|\w+:(?!:))"
    escaped = re.sub(marked_up, lambda found: "\\" + found[0], printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
