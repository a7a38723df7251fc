"""Every command's arguments. Its `run` names a function in this folder, so that --help imports none."""

import argparse
from collections.abc import Callable
from pathlib import Path

from pytest_gpumem.errors import GpumemError
from pytest_gpumem.sizes import UNITS, parse_size
from pytest_gpumem.version import VERSION

BISECT_USAGE = "GOOD [BAD] -- PYTEST_ARGS..."
DRY_RUN_USAGE = "GPU [--values=SIZE] [--world-size=N] -- COMMAND..."
_TRACE = "a trace file, or a folder, meaning its newest trace"

_AddCommand = Callable[[str, str, str], argparse.ArgumentParser]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pytest-gpumem",
        description="Accept, render and compare gpumem reports, find a guilty commit, and analyse traces.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command", required=True)

    def add(name: str, run: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        command.set_defaults(run=run)
        return command

    _add_report_commands(add)

    summary = "name the first commit at which tests regress; exit 1 if no single one is found"
    bisect = add("bisect", "bisecting:bisect", summary)
    bisect.usage = f"%(prog)s {BISECT_USAGE}"
    bisect.epilog = "GOOD is the revision to compare with, and BAD is HEAD unless given."
    bisect.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    _add_trace_commands(add)

    dry_run = add("dry-run", "dry_run:run", "run a command that uses CUDA torch with no GPU")
    dry_run.usage = f"%(prog)s {DRY_RUN_USAGE}"
    dry_run.add_argument("gpu", metavar="GPU", help="such as l4, a100 or h100, or h100x2 for two")
    add_arguments_after_gpu(dry_run)

    placeholder = add("placeholder", "placeholder:run", "write weight files with no data, for a dry run")
    placeholder.add_argument(
        "folder",
        metavar="DIR",
        type=Path,
        help="with a model's config.json, or a diffusers pipeline's configs",
    )
    return parser


def add_arguments_after_gpu(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--values", metavar="SIZE", help="host memory for real values (default 1G; 0 for none)"
    )
    parser.add_argument("--world-size", metavar="N", help="run as rank 0 of N, and simulate the others")
    parser.add_argument("program", metavar="COMMAND", nargs=argparse.REMAINDER, help="with its arguments")


def _add_report_commands(add: _AddCommand) -> None:
    accept = add(
        "accept", "reports:accept", "turn JSON reports into baselines, as --gpumem-update would have"
    )
    accept.add_argument("reports", metavar="REPORT", nargs="+", type=Path, help="from --gpumem-json")
    accept.add_argument(
        "--baselines",
        metavar="DIR",
        type=Path,
        help="default: the one that the report names, under this project",
    )
    accept.add_argument(
        "--cause",
        action="append",
        metavar="PLACE",
        help="only the tests that grew for this cause, such as lib.py:11 or fixture:model; may be repeated",
    )

    summary = "the table, Markdown or HTML from JSON reports; exit 1 if a check failed in them"
    report = add("report", "reports:report", summary)
    report.add_argument("reports", metavar="REPORT", nargs="+", type=Path, help="from --gpumem-json")
    report.add_argument("--top", metavar="N", type=int, default=10, help="rows of passing tests (0 for all)")
    report.add_argument("--markdown", metavar="PATH", type=Path, help="append a job summary")
    report.add_argument("--html", metavar="PATH", type=Path, help="write one self-contained page")
    report.add_argument("--json", action="store_true", help="print the merged report in place of the table")


def _add_trace_commands(add_command: _AddCommand) -> None:
    def add(name: str, summary: str, *traces: str) -> argparse.ArgumentParser:
        parser = add_command(name, "trace_commands:run", summary)
        text = f"{_TRACE}; or a JSON report" if traces else _TRACE
        for trace in traces or ["trace"]:
            parser.add_argument(trace, metavar=trace.upper(), help=text)
        return parser

    show = add("show", "show a trace's figures, what makes its peak, and what is unreleased")
    _add_table_options(show, top=10)

    events = add("events", "list a trace's allocations, each with its operator and lifetime")
    _add_table_options(events, top=0)
    _add_window_options(events)
    events.add_argument("--sort", choices=["time", "size", "duration"], default="time", help="default: time")
    events.add_argument("--paths", action="store_true", help="name the modules and operators around each")
    events.add_argument(
        "--time-unit", choices=["us", "ms", "s"], default="ms", help="for the table's times (default: ms)"
    )

    ops = add("ops", "show a trace's memory by operator")
    _add_table_options(ops, top=20)
    _add_window_options(ops)

    diff = add("diff", "show what grew between two traces, or two JSON reports", "old", "new")
    _add_table_options(diff, top=10)
    diff.add_argument("--by", choices=["site", "operator"], help="default: each that both traces have")

    check = add("check", "fail if a trace is over its budget, or can't be measured")
    check.add_argument("--max-peak", type=_size, metavar="SIZE", help="for each device's peak, such as 2G")
    check.add_argument("--max-leak", type=_size, metavar="SIZE", help="for each device's unreleased memory")
    check.add_argument(
        "--against", metavar="TRACE", help="an earlier trace of the same steps, as its baseline"
    )
    _add_table_options(check, top=5)

    html = add("html", "write a trace as one self-contained page")
    timeline = add("timeline", "write a trace as a Chrome trace for Perfetto")
    for parser in (html, timeline):
        parser.add_argument("-o", "--output", required=True, metavar="PATH", help="the file to write")


def _add_table_options(parser: argparse.ArgumentParser, top: int) -> None:
    parser.add_argument(
        "--device",
        action="append",
        metavar="NAME",
        help="such as cuda:1, cpu or 'GPU_*'; repeatable (default: the GPUs, or the host if none was used)",
    )
    parser.add_argument(
        "--top",
        type=_rows,
        default=top or None,
        metavar="N",
        help=f"rows in a table; 0 for all (default: {top})",
    )
    parser.add_argument(
        "--json", action="store_true", help="print every row as JSON, in bytes and microseconds"
    )


def _add_window_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--since", metavar="TIME", help="from the trace's first event, such as 1.5ms or 2s")
    parser.add_argument("--until", metavar="TIME", help="likewise")
    parser.add_argument(
        "--size-unit", type=_size_unit, metavar="UNIT", help=f"for the table: {', '.join(UNITS)}"
    )


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except GpumemError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _size_unit(text: str) -> str:
    for unit in UNITS:
        if text.upper() in (unit.upper(), unit[0], unit.replace("i", "")):
            return unit
    raise argparse.ArgumentTypeError(f"{text!r} is not a unit. Use one of: {', '.join(UNITS)}.")


def _rows(text: str) -> int | None:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of rows. Write 0 for all of them.")
    return int(text) or None
