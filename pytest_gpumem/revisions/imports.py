"""Prepare a revision's imports, and check afterwards that its run really had that revision's code."""

import filecmp
import json
import os
import re
import shutil
import sysconfig
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from pytest_gpumem.errors import GpumemError
from pytest_gpumem.revisions import redirect
from pytest_gpumem.revisions.checkout import Ignored
from pytest_gpumem.revisions.redirect import Layout, is_inside

_PROJECT_FILES = {"pyproject.toml", "setup.py", "setup.cfg"}
_SOURCE_FOLDERS = ("", "src", "python")


class Imported(NamedTuple):
    outside: list[str]
    """The files that are not the commit's own."""
    extensions: list[str]
    """The project's compiled modules, which are today's build."""


def lay_out(top: Path, checkout: Path, rootdir: Path, ignored: Ignored) -> Layout:
    """`rootdir` is the checkout's, which has only the commit's files so far."""
    projects = [checkout, rootdir]
    for parent, folders, names in os.walk(checkout):
        # Not inside a package or among tests, which have sample projects and stubs; nor in a submodule.
        is_submodule = ".git" in folders and parent != str(checkout)
        skip = "__init__.py" in names or is_submodule
        folders[:] = [] if skip else [name for name in folders if not name.startswith((".", "test"))]
        projects += [Path(parent)] * (not is_submodule and not _PROJECT_FILES.isdisjoint(names))
    roots = [project / name for project in dict.fromkeys(projects) for name in _SOURCE_FOLDERS]
    python = os.path.realpath(sysconfig.get_path("stdlib"))
    return Layout(
        str(top),
        str(checkout),
        [python, *(str(top / path) for path in ignored.left + ignored.linked)],
        [str(root) for root in roots if root.is_dir() and not (root / "__init__.py").exists()],
        str(Path(__file__).parents[2]),
    )


def write_startup(layout: Layout, folder: Path) -> None:
    """`folder` then goes first in PYTHONPATH."""
    folder.mkdir()
    shutil.copy(redirect.__file__, folder / "sitecustomize.py")
    (folder / redirect.LAYOUT_FILE).write_text(json.dumps(layout), "utf-8")


def verify(layout: Layout, ignored: Ignored, startup: Path, words: str) -> Imported:
    modules: set[tuple[str, str]] = set()
    for record in startup.glob(f"*{redirect.RECORD_SUFFIX}"):
        try:
            modules.update(map(tuple, json.loads(record.read_text("utf-8"))))
        except ValueError:  # a test killed its subprocess
            continue
    if not modules:
        raise GpumemError(
            f"what the tests imported at {words} is unknown, since Python did not run our sitecustomize.py. "
            "Use a Python that reads PYTHONPATH."
        )
    copies = [os.path.join(layout.checkout, path) for path in ignored.copied]
    found = Imported([], [])
    for name, file in sorted(modules):
        real, package = os.path.realpath(file), name.partition(".")[0]
        is_copied = any(is_inside(real, copy) for copy in copies)
        if not is_copied:
            if is_inside(real, str(startup.parent)):  # the commit's own, or made by a test
                continue
            found.outside.append(real)
        if package in redirect.OURS or (package == "__main__" and not file.endswith(".py")):
            continue
        if layout.moved(real) is not None:
            raise GpumemError(
                f"the run at {words} imported today's {_to_type(real)}, so it measured a mixture. "
                "Something loads that file by its full path: have it use `import`, or a relative path."
            )
        if real.endswith(tuple(EXTENSION_SUFFIXES)):
            if is_inside(file, layout.checkout) or _source_of(package, layout):
                found.extensions.append(name)
        elif (source := _source_of(name, layout)) and _is_copy(Path(real), source, package, layout):
            project = _in_working_tree(_project_of(source, layout), layout)
            raise GpumemError(
                f"the tests import {package} from {_in_working_tree(Path(real), layout)}, a copy that stays "
                f"the same at {words}, so nothing would be compared. "
                f"Install this checkout: pip install -e {quote(_to_type(project))}"
            )
    return found


def _source_of(name: str, layout: Layout) -> Path | None:
    stems = (os.path.join(root, *name.split(".")) for root in layout.roots)
    files = (file for stem in stems for file in (os.path.join(stem, "__init__.py"), f"{stem}.py"))
    return next(map(Path, filter(os.path.isfile, files)), None)


def _is_copy(file: Path, source: Path, package: str, layout: Layout) -> bool:
    """The name alone doesn't tell: a project may have an `evaluate.py`, and use the library `evaluate`."""
    if file.name != source.name or not file.is_file() or file.samefile(source):
        return False
    versions = [each for each in (source, _in_working_tree(source, layout)) if each.is_file()]
    if file.stat().st_size and any(filecmp.cmp(file, each, shallow=False) for each in versions):
        return True
    named = re.compile(rf"""\bname\s*=\s*["']?{re.escape(package).replace("_", "[-_.]")}(?![\w.-])""", re.I)
    settings = (_project_of(source, layout) / name for name in _PROJECT_FILES)
    return any(each.is_file() and named.search(each.read_text("utf-8", "replace")) for each in settings)


def _project_of(source: Path, layout: Layout) -> Path:
    folders = (folder for folder in source.parents if folder.is_relative_to(layout.checkout))
    projects = (folder for folder in folders if _PROJECT_FILES.intersection(os.listdir(folder)))
    return next(projects, Path(layout.checkout))


def _in_working_tree(path: Path, layout: Layout) -> Path:
    return layout.top / path.relative_to(layout.checkout) if path.is_relative_to(layout.checkout) else path


def _to_type(path: str | Path) -> str:
    if not is_inside(str(path), os.getcwd()):
        return str(path)
    return os.curdir if Path(path) == Path.cwd() else os.path.join(os.curdir, os.path.relpath(path))
