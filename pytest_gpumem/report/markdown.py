"""A job summary, in GitHub's and GitLab's Markdown."""

import re
from itertools import accumulate
from shlex import quote

from pytest_gpumem.gate.results import Result, Run
from pytest_gpumem.report import overview
from pytest_gpumem.report.causes import Group, count_of, groups_of, problems_by_cause
from pytest_gpumem.report.failure import failure_text, problem_headline
from pytest_gpumem.report.trace_text import printable

MOST_BYTES = 60_000
"""A pull request's comment holds 65,536 characters."""
_LONGEST_NAME = 300
_NAMED_TESTS = 20
_CUT = "The rest is left out, to fit a comment. The JSON and HTML reports have it."


def markdown_text(run: Run, top: int, next_step: str | None = None) -> str:
    """What matters most comes first, and whole parts are left out if it is too long."""
    results, hidden = overview.shown_results(run, top)
    notes = [f"- {_text(f'{name}: {note}' if name else note)}" for name, note in overview.notes(run, results)]
    command = None if run.against else "pytest-gpumem accept REPORT.json"
    head = ["### gpumem\n", _text(overview.conclusion(run, next_step)[:1000]) + "\n"]
    causes = [_cause(group, command) for group in groups_of(run)]
    for problem, tests in problems_by_cause(run):
        if tests := [each for each in tests if not each.violations]:  # the others have a section by now
            causes.append(_section(f"{count_of(tests)}: {problem_headline(problem)}", tests, command))
    table = [_row(list(overview.HEADERS)), _row([":--", *["--:"] * 5, ":--"])] if results else []
    table += map(_table_row, results)
    tail = [f"\nAnd {hidden:,} more.\n" if hidden and results else ""]
    room, parts, is_cut = MOST_BYTES - len(_CUT) - 2, [], False
    # The causes and the table may each take half of the room that is left, so that the notes get some.
    for section, share in ((head, 1), (causes, 2), (table, 2), (tail, 1), (notes, 1)):
        sizes = accumulate(len(part.encode(errors="backslashreplace")) + 1 for part in section)
        fitting = [size for size in sizes if size <= room // share]
        parts += section[: len(fitting)]
        room -= max(fitting, default=0)
        is_cut |= len(fitting) < len(section)
    if is_cut:
        parts.append(f"\n{_CUT}")
    return "\n".join(parts) + "\n"


def _table_row(result: Result) -> str:
    *figures, status = overview.cells(result)
    status = f"**{status}**" if result.outcome == "failed" else status
    if note := overview.row_note(result):
        status += f" ({_text(note)})"
    return _row([_text(result.nodeid[:_LONGEST_NAME]), *figures, status])


def _cause(group: Group, command: str | None) -> str:
    return _section(group.headline, group.results, command and f"{command} --cause={quote(group.cause.name)}")


def _section(headline: str, results: list[Result], command: str | None) -> str:
    """The first test's whole failure, and the others' names."""
    first, others = results[0], [_text(each.nodeid[:_LONGEST_NAME]) for each in results[1 : _NAMED_TESTS + 1]]
    text = failure_text(first, [*first.violations, *first.problems], command)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    lines = [f"#### {_text(headline[:_LONGEST_NAME])}", "", _text(first.nodeid[:_LONGEST_NAME]), ""]
    lines += [f"{fence}text", text, fence, ""]
    if others:
        lines += ["<details><summary>The other tests</summary>", "", *(f"- {name}" for name in others)]
        if more := len(results) - 1 - len(others):
            lines.append(f"- and {more:,} more")
        lines += ["", "</details>", ""]
    return "\n".join(lines)


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _text(text: str) -> str:
    """An underscore inside a word means nothing, so the usual test name stays readable in the source."""
    marked_up = r"[\\`*\[\]|~$#!@]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=^\d)[.)]|:(?=//|\w+:(?!:))"
    escaped = re.sub(marked_up, lambda found: "\\" + found[0], printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
