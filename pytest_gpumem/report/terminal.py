"""The table in the terminal summary."""

from typing import NamedTuple

from tabulate import DataRow, TableFormat, tabulate
from wcwidth import wcswidth, wrap

from pytest_gpumem.gate.results import Result, Run
from pytest_gpumem.report import overview
from pytest_gpumem.report.trace_text import printable

_NARROWEST = 80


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
    for note in overview.notes(run, results):
        lines += [Line(text, "yellow") for text in _wrap(note, width)]
    colours = {_colour(result) for result in run.tests} or {"yellow"}
    colours |= {"red"} if run.failed else set()
    colour = next(each for each in ("red", "yellow", "green") if each in colours)
    return lines + [
        Line(text, colour, bold=True) for text in _wrap(overview.conclusion(run, next_step), width)
    ]


def _wrap(text: str, width: int) -> list[str]:
    return wrap(printable(text), width, subsequent_indent="  ", break_on_hyphens=False)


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
    room = min(room, max(map(wcswidth, names)) + 1)
    texts = [
        f"{name}{' ' * (room - wcswidth(name))} {rest}" for name, rest in zip(names, figures, strict=True)
    ]
    lines = [Line(texts[0], bold=True)]
    for text, result in zip(texts[1:], results, strict=True):
        lines.append(Line(text, _colour(result)))
        if doubt := overview.doubt(result):
            lines += [Line(each, "yellow") for each in _wrap(f"  {doubt}", width)]
    return lines


def _names(results: list[Result], room: int) -> list[str]:
    """The longest form in which all fit."""
    in_file = [f"{(each.path or '').rpartition('/')[2]}::{each.name}".removeprefix("::") for each in results]
    for form in ([result.nodeid for result in results], in_file):
        if all(wcswidth(printable(name)) <= room for name in form):
            return list(map(printable, form))
    return [_shortened(printable(result.name), room) for result in results]


def _shortened(name: str, room: int) -> str:
    """The class goes first, and then the middle, since parameters at the end tell tests apart."""
    if wcswidth(name) > room:
        function, bracket, parameters = name.partition("[")
        name = function.rpartition("::")[2] + bracket + parameters
    short, keep = name, room - 2
    while wcswidth(short) > room:
        short = f"{name[: keep - keep // 3]}..{name[len(name) - keep // 3 :]}"
        keep -= 1
    return short


def _colour(result: Result) -> str:
    if result.outcome == "failed":
        return "red"
    return "green" if result.status in ("ok", "improved") else "yellow"
