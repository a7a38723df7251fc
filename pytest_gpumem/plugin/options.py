"""The command-line options and ini keys."""

import argparse
import difflib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

import pytest

from pytest_gpumem.errors import GpumemError, about
from pytest_gpumem.plugin.compat import written_ini


class Option(NamedTuple):
    name: str
    metavar: str | None
    """None for a switch."""
    help: str
    has_ini_key: bool = True
    implies_gpumem: bool = True

    @property
    def flag(self) -> str:
        return f"--gpumem-{self.name}"

    @property
    def key(self) -> str:
        return f"gpumem_{self.name.replace('-', '_')}"


OPTIONS = (
    Option("device", "auto|cuda|cpu", "what to measure; auto is a GPU if there is one", implies_gpumem=False),
    Option("default-device", None, "make the measured device torch's default in tests and fixtures"),
    Option("update", None, "add new tests' baselines, and rewrite those out of tolerance", has_ini_key=False),
    Option("ratchet", None, "add new tests' baselines, and lower improved ones", has_ini_key=False),
    Option("prune", None, "delete the baselines of tests that no longer exist", has_ini_key=False),
    Option("strict", None, "also fail tests that allocate and have no baseline or budget"),
    Option("warn", None, "report everything, fail nothing"),
    Option("seed", "N", "seed Python, NumPy, torch and Hypothesis for each test", implies_gpumem=False),
    Option("tolerance", "T", "allowed above a baseline: 2% (the default), 4M or 2%+1K"),
    Option("max-peak", "SIZE", "a peak budget for every test without its own"),
    Option("max-leak", "SIZE", "a budget of unreleased memory for every test without its own"),
    Option("baselines", "DIR", "the baselines folder (default: baselines, under the rootdir)"),
    Option("platform", "NAME", "the folder in it to use (default: such as cuda-sm90 or cpu)"),
    Option("against", "REF", "take the baselines from a run of the same tests at this git revision"),
    Option("top", "N", "rows of passing tests in the table (default 10; 0 for all)", implies_gpumem=False),
    Option("json", "PATH", "write a JSON report"),
    Option("markdown", "PATH", "append a Markdown summary"),
    Option("html", "PATH", "write one self-contained HTML page"),
    Option("no-junit", None, "leave the figures out of --junitxml's file", implies_gpumem=False),
    Option("ops", None, "also record operators (slower)"),
    Option("traces", "DIR", "keep each test's trace in this folder"),
    Option("debug", None, "log what the plugin decides, to stderr", implies_gpumem=False),
    Option("dry-run", "GPU", "run CUDA torch with no GPU, as on an h100, l4, ...", has_ini_key=False),
    Option(
        "values", "SIZE", "host memory for a dry run's values (default 1G; 0 for none)", implies_gpumem=False
    ),
    Option("world-size", "N", "in a dry run, be rank 0 of N and simulate the others", implies_gpumem=False),
)
LISTS = {
    "gpumem_ignore": "sites (globs) to take out of every test's figures",
    "gpumem_unmeasurable": "tests (node ids, with * for any text) that may pass unmeasured",
}
"""Ini keys with one item to a line."""


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("gpumem", "GPU memory checks")
    everything = "measure every test, and compare it with its baseline"
    group.addoption("--gpumem", action="store_true", help=everything)
    group.addoption("--no-gpumem", action="store_true", help="measure nothing, not even marked tests")
    parser.addini("gpumem", everything, type="bool", default=False)
    for key, text in LISTS.items():
        parser.addini(key, text, type="linelist")
    for option in OPTIONS:
        text = option.help.replace("%", "%%")
        if option.metavar is None:
            group.addoption(option.flag, action="store_true", default=None, help=text)
        else:
            group.addoption(option.flag, metavar=option.metavar, help=text)
        if option.has_ini_key:
            kind: Literal["string", "bool"] = "string" if option.metavar else "bool"
            parser.addini(option.key, option.help, kind, default=None)


def check_arguments(args: Sequence[str], folder: Path) -> None:
    flags = ["--gpumem", "--no-gpumem", *(option.flag for option in OPTIONS)]
    for flag in (arg.partition("=")[0] for arg in map(str, args)):
        if flag.startswith(("--gpumem", "--gpu-mem")) and flag not in flags:
            _refuse_near_miss("option", flag, flags)
    takes_path = {option.flag for option in OPTIONS if option.metavar in ("PATH", "DIR")}
    for flag, value in pairwise(map(str, args)):
        if flag in takes_path and os.path.exists(folder / value):
            raise GpumemError(
                f"pytest would take {value} for a test path, and may then miss your settings. "
                f"Write {flag}={value}"
            )


def check_ini_keys(config: pytest.Config) -> None:
    """pytest only warns of an unknown key, and a misspelt budget would gate nothing."""
    keys = ["gpumem", *LISTS, *(option.key for option in OPTIONS if option.has_ini_key)]
    flags_only = {option.key: option.flag for option in OPTIONS if not option.has_ini_key}
    for key in written_ini(config):
        if key in flags_only:
            raise GpumemError(f"{key} is no ini key, so that it is never left on. Pass {flags_only[key]}.")
        if key.startswith("gpumem") and key not in keys:
            _refuse_near_miss("ini key", key, keys)


def ini_value(config: pytest.Config, key: str) -> object:
    """A value of the wrong type comes as it was written: `gpumem_top = 5` is fine in TOML."""
    try:
        value = config.getini(key)
    except (TypeError, ValueError, pytest.UsageError):
        value = written_ini(config).get(key, "?")
        value = getattr(value, "value", value)
    return None if value == "" else value


def parse_switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise GpumemError(f"{value!r} is not a switch. Write true or false, without quotes.")
    return value


def _refuse_near_miss(kind: str, word: str, known: list[str]) -> None:
    """A conftest may define other names with our prefix."""
    if close := difflib.get_close_matches(word[:100], known, n=1, cutoff=0.8):
        raise GpumemError(f"unknown {kind} {word}. Did you mean {close[0]}?")


def start_dry_run(config: pytest.Config, parsed: argparse.Namespace) -> None:
    if (name := getattr(parsed, "gpumem_dry_run", None)) is not None:
        from pytest_gpumem import dryrun
        from pytest_gpumem.sizes import parse_size

        size = parsed.gpumem_values or ini_value(config, "gpumem_values")
        with about("--gpumem-values" if parsed.gpumem_values else "gpumem_values"):
            budget = None if size is None else parse_size(size)
        dryrun.activate(dryrun.parse_machine(name), budget)
    _simulate_ranks(config, getattr(parsed, "gpumem_world_size", None))
    if not config.pluginmanager.has_plugin("_cov"):  # which pytest-cov registers as it starts
        _import_for_coverage(parsed)


def _import_for_coverage(parsed: argparse.Namespace) -> None:
    """For `--cov=some.module`, coverage imports `some` and then forgets every module that came with it.

    torch doesn't survive a second import. So in a dry run we import first, and forget only the package.
    """
    sources = getattr(parsed, "cov_source", None) or ()
    names = [name for name in sources if isinstance(name, str) and "." in name and not os.path.isdir(name)]
    if not names or getattr(parsed, "no_cov", False):
        return
    from pytest_gpumem.dryrun import active

    if active() is None:
        return
    before = set(sys.modules)
    for name in names:
        with suppress(Exception):  # coverage will say so
            find_spec(name)
    packages = {name.partition(".")[0] for name in names} - {"torch"}
    for name in set(sys.modules) - before:
        if name.partition(".")[0] in packages:
            del sys.modules[name]


def _simulate_ranks(config: pytest.Config, given: str | None) -> None:
    """The ini key waits for a dry run that has no ranks yet, so that its project also runs on cards."""
    text = ini_value(config, "gpumem_world_size") if given is None else given
    if text is None:
        return
    from pytest_gpumem.dryrun import active, world

    with about("gpumem_world_size" if given is None else "--gpumem-world-size"):
        size = world.parse_size(text)
        machine = active()
        if machine is None and given is not None:
            raise GpumemError("only a dry run can simulate ranks. Add --gpumem-dry-run=h100, or another GPU.")
        if machine is not None and (given is not None or "RANK" not in os.environ):
            world.simulate(machine, size)


@contextmanager
def usage_errors() -> Iterator[None]:
    try:
        yield
    except GpumemError as error:
        raise pytest.UsageError(f"gpumem: {error}") from None
