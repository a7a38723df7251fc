"""The table in the terminal summary."""

from collections import Counter
from textwrap import wrap
from typing import NamedTuple
from unicodedata import category, east_asian_width

from tabulate import DataRow, TableFormat, tabulate

from pytest_gpumem.gate.results import Result, Run
from pytest_gpumem.report import overview
from pytest_gpumem.report.causes import groups_of
from pytest_gpumem.report.trace_text import printable

_NARROWEST = 80
_SHOWN_CAUSES = 6


class Line(NamedTuple):
    text: str
    colour: str | None = None
    bold: bool = False


def summary_lines(run: Run, top: int, width: int = _NARROWEST, next_step: str | None = None) -> list[Line]:
    width = max(width, _NARROWEST)
    results, hidden = overview.shown_results(run, top)
    lines = _table(results, width) if results else []
    if hidden and results:
        lines.append(Line(f"... and {hidden:,} more (--gpumem-top=0 shows all)"))
    lines += _causes(run, width)
    for name, note in overview.notes(run, results):
        lines += [Line(text, "yellow") for text in _note(name, note, width)]
    colours = {_colour(result) for result in run.tests} or {"yellow"}
    colour = "red" if run.failed else next(each for each in ("red", "yellow", "green") if each in colours)
    conclusion = _wrap(overview.conclusion(run, next_step), width)
    return lines + [Line(text, colour, bold=True) for text in conclusion]


def _columns(text: str) -> int:
    """In a terminal, a wide character takes two columns and a combining mark none."""
    visible = [each for each in text if category(each) not in ("Mn", "Me")]
    return len(visible) + sum(east_asian_width(each) in "WF" for each in visible)


def _wrap(text: str, width: int) -> list[str]:
    # textwrap counts characters, so each wide one gets a filler. Printable text has no NUL of its own.
    padded = "".join(each.ljust(_columns(each), "\0") for each in printable(text))
    lines = wrap(padded, width, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False)
    return [line.replace("\0", "") for line in lines]


def _note(name: str, text: str, width: int) -> list[str]:
    """A test's name stays whole, so that it can be copied."""
    if not name:
        return _wrap(text, width)
    label = f"{printable(name)}:"
    placeholder = "x" * _columns(label)
    first, *rest = _wrap(f"{placeholder} {text}", width)
    return [label + first.removeprefix(placeholder), *rest]


def _causes(run: Run, width: int) -> list[Line]:
    groups, lines = groups_of(run), []
    for group in groups[:_SHOWN_CAUSES]:
        colour = "red" if any(each.outcome == "failed" for each in group.results) else "yellow"
        lines += [Line(text, colour, bold=True) for text in _wrap(group.headline, width)]
        if group.source:
            first, *rest = _wrap(f"    {group.source}", width - len(" ..."))
            lines.append(Line(f"{first} ..." if rest else first))
        lines += map(Line, _wrap(f"    held by {group.holder}", width) if group.holder else ())
    if len(groups) > _SHOWN_CAUSES:
        lines.append(Line(f"... and {len(groups) - _SHOWN_CAUSES:,} more causes"))
    return lines


def _table(results: list[Result], width: int) -> list[Line]:
    row = DataRow("", "  " if width >= 100 else " ", "")
    figures = tabulate(
        [overview.HEADERS[1:], *map(overview.cells, results)],
        tablefmt=TableFormat(None, None, None, None, row, row, 0, None),
        colalign=["right"] * 5 + ["left"],
        disable_numparse=True,
    ).split("\n")
    room = width - max(map(len, figures)) - 1
    names = [overview.HEADERS[0], *_names(results, room)]
    room = min(room, max(map(_columns, names)) + 1)

    def row_of(name: str, rest: str) -> list[str]:
        if _columns(name) > room:
            return [name, f"{'':{room}} {rest}"]
        return [f"{name}{'':{room - _columns(name)}} {rest}"]

    lines = [Line(row_of(names[0], figures[0])[0], bold=True)]
    for name, rest, result in zip(names[1:], figures[1:], results, strict=True):
        lines += [Line(text, _colour(result)) for text in row_of(name, rest)]
        if note := overview.row_note(result):
            lines += [Line(each, "yellow") for each in _wrap(f"  {note}", width)]
    return lines


def _names(results: list[Result], room: int) -> list[str]:
    """The longest form in which all fit. One that would then look like another keeps its whole node id."""
    in_file = [f"{(each.path or '').rpartition('/')[2]}::{each.name}".removeprefix("::") for each in results]
    whole = [printable(result.nodeid) for result in results]
    short = [_shortened(printable(result.name), room) for result in results]
    forms = (whole, list(map(printable, in_file)), short)
    names = next(form for form in forms if all(_columns(name) <= room for name in form))
    if len({result.platform for result in results}) > 1:
        whole = [
            name if name.startswith(overview.CHILD) else f"{name} ({printable(result.platform)})"
            for name, result in zip(whole, results, strict=True)
        ]
    uses = Counter(names)
    return [name if uses[name] == 1 else long for name, long in zip(names, whole, strict=True)]


def _shortened(name: str, room: int) -> str:
    """The class goes first, and then the middle, since parameters at the end tell tests apart."""
    if _columns(name) > room:
        function, bracket, parameters = name.partition("[")
        name = function.rpartition("::")[2] + bracket + parameters
    short, keep = name, room - 2
    while _columns(short) > room:
        short = f"{name[: keep - keep // 3]}..{name[len(name) - keep // 3 :]}"
        keep -= 1
    return short


def _colour(result: Result) -> str:
    if result.outcome == "failed":
        return "red"
    return "green" if result.status in ("ok", "improved") else "yellow"
