"""Blame allocations on the user's own code."""

import os
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple

from pytest_gpumem import stdlib
from pytest_gpumem.text_files import storable
from pytest_gpumem.trace import MemoryLog, Stack

NO_SITE = "(no Python frame)"

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.*)")
_STANDARD_LIBRARY = re.compile(
    r".*/(?:lib(?:64)?/python\d\.\d+t?|(?:[Pp]ython|envs/|\w*conda)[^/]*/[Ll]ib)/(.*)"
)
_MACHINERY = re.compile(r"(?:^|.*/)((?:torch|_pytest|pluggy|pytest_gpumem)/.*)")
_HOME = re.compile(r"^(?:\w:)?/(?:(?:home|Users)/[^/]+/|root/)?")
# Python 3.12 inlines most of these, so they take the name of the function that they stand in.
_COMPREHENSIONS = frozenset({"<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>"})
_OWN_PACKAGE = os.path.dirname(os.path.dirname(__file__)).replace("\\", "/") + "/"


class Site(NamedTuple):
    name: str
    """`path::function`. It has no line number, so it survives edits."""
    file: str = ""
    """Where the source can be read."""
    line: int = 0


@dataclass
class SiteTotal:
    name: str
    file: str
    size: int = 0
    count: int = 0
    lines: Counter[int] = field(default_factory=Counter)
    """Bytes by line number."""


class SiteFinder:
    """Finds a stack's innermost frame in the user's code.

    `root` is the project's folder, and None for a trace from another machine.
    `packages` are the project's own top-level packages, which may be installed.
    """

    def __init__(self, root: str | None = None, packages: Collection[str] = ()) -> None:
        self._root = None if root is None else _as_folder(root)
        self._packages = packages
        self._classify = cache(self._classify_file)
        self._sites: dict[Stack, Site] = {}

    def is_users(self, file: str) -> bool:
        return self._classify(file)[1]

    def path_to_open(self, file: str) -> str:
        """A file's path from the project's folder, if it is in there."""
        return file.replace("\\", "/").removeprefix(self._root or "")

    def site(self, stack: Stack) -> Site:
        site = self._sites.get(stack)
        if site is None:
            site = self._sites[stack] = self._find(stack)
        return site

    def _find(self, stack: Stack) -> Site:
        candidates = [depth for depth, frame in enumerate(stack) if self.is_users(frame.file)]
        # A thread can run library code alone.
        candidates = candidates or [d for d, frame in enumerate(stack) if not _MACHINERY.match(frame.file)]
        if not stack:
            return Site(NO_SITE)
        depth = candidates[0] if candidates else 0
        file, line, function = stack[depth]
        named = (f.function for f in stack[depth:] if f.file == file and f.function not in _COMPREHENSIONS)
        return Site(storable(f"{self._classify(file)[0]}::{next(named, function)}"), file, line)

    def _classify_file(self, file: str) -> tuple[str, bool]:
        """A file's path as sites spell it, and whether it is the user's."""
        path = file.replace("\\", "/")
        if path.startswith("<"):
            return path, path.startswith(("<stdin", "<ipython", "<doctest", "<python-input"))
        if installed := _INSTALLED.match(path):
            return installed[1], installed[1].split("/")[0].removesuffix(".py") in self._packages
        if path.startswith(_OWN_PACKAGE):
            return "pytest_gpumem/" + path.removeprefix(_OWN_PACKAGE), False
        if standard := _STANDARD_LIBRARY.match(path):
            return standard[1], False
        if self._root is not None:
            path = stdlib.abspath(path).replace("\\", "/")
            if path.startswith(self._root):
                relative = path.removeprefix(self._root)
                # An editable and a regular install of a src layout must agree on the name.
                return relative.removeprefix("src/"), "/bin/" not in path or path.endswith(".py")
        if machinery := _MACHINERY.match(path):
            return machinery[1], False
        return self._without_home(path), "/torchinductor_" not in path and path.endswith((".py", ".ipynb"))

    def _without_home(self, path: str) -> str:
        """A path outside the project, without the part that differs between machines."""
        if self._root is not None:
            folders = [folder for folder in map(_as_folder, sys.path) if path.startswith(folder)]
            if folders:
                return path.removeprefix(max(folders, key=len))
        parts = _HOME.sub("", path).split("/")
        return "/".join(parts[-2:])


def _as_folder(path: str) -> str:
    return stdlib.abspath(path).replace("\\", "/").rstrip("/") + "/"


def total_by_site(log: MemoryLog, allocations: Iterable[int], finder: SiteFinder) -> list[SiteTotal]:
    """The allocations' bytes by site, largest first."""
    totals: dict[str, SiteTotal] = {}
    for index in allocations:
        site = finder.site(() if log.stacks is None else log.stacks[index])
        if site.name not in totals:
            totals[site.name] = SiteTotal(site.name, site.file)
        total = totals[site.name]
        total.size += log.sizes[index]
        total.count += 1
        total.lines[site.line] += log.sizes[index]
    return sorted(totals.values(), key=lambda total: (-total.size, total.name))


def matches_any(name: str, globs: Iterable[str]) -> bool:
    """Whether a site is ignored. `*/rope.py::f` also matches a `rope.py` at the top of the project."""
    return any(name == glob or fnmatchcase(name, glob) or fnmatchcase("/" + name, glob) for glob in globs)
