"""What the user asked for, checked: a run's options and ini keys, and a test's markers."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pytest

from pytest_gpumem import dryrun
from pytest_gpumem.errors import GpumemError, about
from pytest_gpumem.gate.baselines.store import parse_platform
from pytest_gpumem.gate.budgets import Limits, parse_keywords, parse_tolerance
from pytest_gpumem.gate.checks import Policy
from pytest_gpumem.measuring.arguments import parse_device, parse_globs
from pytest_gpumem.plugin.options import OPTIONS, ini_value, parse_switch
from pytest_gpumem.sizes import parse_size

_Value = TypeVar("_Value")
_BY_NAME = {option.name: option for option in OPTIONS}
_DEFAULT_TOP = 10


class Settings:
    def __init__(self, config: pytest.Config, *, every_test: bool) -> None:
        self._config = config
        self.device = self._get("device", parse_device) or "auto"
        self.policy = Policy(every_test, *map(self._is_on, ("update", "ratchet", "strict", "warn")))
        self.default_device = self._is_on("default-device")
        self.debug = self._is_on("debug")
        self.prune = self._is_on("prune")
        self.operators = self._is_on("ops")
        self.no_junit = self._is_on("no-junit")
        self.rank = None if self._get("world-size", str) or dryrun.world_size() else _launched_rank()
        self.seed = self._get("seed", _parse_count)
        top = self._get("top", _parse_count)
        self.top = _DEFAULT_TOP if top is None else top
        self.platform = self._get("platform", parse_platform)
        self.baselines = self._path("baselines", is_folder=True) or config.rootpath / "baselines"
        self.traces = self._path("traces", is_folder=True)
        self.json, self.markdown, self.html = map(self._path, ("json", "markdown", "html"))
        self.values = self._get("values", parse_size)
        self.against = self._get("against", _parse_revision) if every_test else None
        self.unmeasurable = _parse_tests(ini_value(config, "gpumem_unmeasurable"))
        with about("gpumem_ignore"):
            ignore = parse_globs(ini_value(config, "gpumem_ignore"))
        self.limits = Limits(
            self._get("max-peak", parse_size),
            self._get("max-leak", parse_size),
            self._get("tolerance", parse_tolerance) or Limits().tolerance,
            ignore,
        )
        if self.policy.update and self.policy.ratchet:
            raise GpumemError("--gpumem-update raises baselines and --gpumem-ratchet never does. Choose one.")
        if self.against and self.rank is not None:
            raise GpumemError(
                "--gpumem-against can't run under a launcher such as torchrun. "
                "Start the ranks from the tests, or use committed baselines."
            )
        writing = [name for name in ("update", "ratchet", "prune") if self._is_on(name)]
        if self.against and writing:
            in_ini = config.getoption("gpumem_against") is None
            raise GpumemError(
                f"--gpumem-{writing[0]} changes the baseline files, and a run against {self.against} uses "
                f"none. {'Add -o gpumem_against=' if in_ini else 'Leave one of them out.'}"
            )

    def _get(self, name: str, parse: Callable[[object], _Value]) -> _Value | None:
        option = _BY_NAME[name]
        value, source = self._config.getoption(option.key), option.flag
        if value is None and option.has_ini_key:
            value, source = ini_value(self._config, option.key), option.key
        with about(source):
            return None if value is None else parse(value)

    def _is_on(self, name: str) -> bool:
        return bool(self._get(name, parse_switch))

    def _path(self, name: str, *, is_folder: bool = False) -> Path | None:
        """An option is relative to the working directory, and an ini key to the rootdir."""
        config = self._config
        base = (
            config.rootpath if config.getoption(_BY_NAME[name].key) is None else config.invocation_params.dir
        )

        def parse(value: object) -> Path:
            if not str(value):
                raise GpumemError("the path is empty. Is a variable unset?")
            path = Path(os.path.abspath(base / os.path.expandvars(os.path.expanduser(str(value)))))
            if os.path.exists(path) and os.path.isdir(path) != is_folder:
                raise GpumemError(f"{value} is {'not ' if is_folder else ''}a folder. Name another path.")
            return path

        return self._get(name, parse)


def _parse_tests(value: object) -> re.Pattern[str]:
    """Only * is special, since node ids have brackets."""
    lines = value.splitlines() if isinstance(value, str) else value or []
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise GpumemError(
            f'gpumem_unmeasurable: {value!r} is not a list of tests. Write ["tests/test_a.py::*"].'
        )
    patterns = (".*".join(map(re.escape, line.strip().split("*"))) for line in lines)
    return re.compile("|".join(patterns), re.DOTALL)


def _launched_rank() -> int | None:
    """This pytest's own, where a launcher has started several."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return int(rank) if rank.isdecimal() and size.isdecimal() and int(size) > 1 else None


def _parse_revision(value: object) -> str:
    if not (name := str(value).strip()):
        raise GpumemError("the revision is empty. Is a variable unset?")
    return name


def _parse_count(value: object) -> int:
    text = str(value).strip()
    if not text.isdecimal() or len(text) > 10 or int(text) >= 1 << 32:
        raise GpumemError(f"{text[:40]!r} won't do. Write a whole number, from 0 to 4294967295.")
    return int(text)


class Marking(NamedTuple):
    wanted: bool | None
    """What the closest marker says; None with no marker."""
    keywords: dict[str, Any]


def read_markers(item: pytest.Item) -> Marking:
    markers = list(item.iter_markers("gpumem"))
    if len(markers) > 1 and (callspec := getattr(item, "callspec", None)):
        # pytest lists a parameter's markers after the function's, though they are closer.
        markers.sort(key=lambda marker: not any(marker is own for own in callspec.marks))
    wanted, keywords = None, {}
    with about(f"the marker on {item.nodeid}"):
        for marker in reversed(markers):
            if len(marker.args) > 1 or not all(isinstance(each, bool) for each in marker.args):
                raise GpumemError(f"only False goes without a keyword. Write max_peak={marker.args[0]!r}.")
            wanted = all(marker.args)
            keywords.update(parse_keywords(marker.kwargs))
    return Marking(wanted, keywords)
