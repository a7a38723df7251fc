"""Prepare a revision's imports, and check afterwards that its run really had that revision's code."""

import json
import os
import shutil
import sys
import sysconfig
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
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
        if is_inside(real, layout.checkout) and not is_copied:
            continue
        if not is_inside(real, str(startup.parent)):
            found.outside.append(real)
        if package in redirect.OURS or (package == "__main__" and not file.endswith(".py")):
            continue
        if layout.moved(real) is not None:
            raise GpumemError(
                f"the run at {words} imported today's {os.path.relpath(real)}, so it measured a mixture. "
                "Something loads that file by its full path: have it use `import`, or a relative path."
            )
        if real.endswith(tuple(EXTENSION_SUFFIXES)):
            if is_copied or is_inside(file, layout.checkout) or _source_of(package, layout):
                found.extensions.append(name)
        elif package not in sys.stdlib_module_names and package != "__main__":
            source = _source_of(name, layout)
            if source is not None and not source.samefile(real):
                raise _installed_copy(name, real, source, layout, words)
    return found


def _source_of(name: str, layout: Layout) -> Path | None:
    stems = (os.path.join(root, *name.split(".")) for root in layout.roots)
    files = (file for stem in stems for file in (os.path.join(stem, "__init__.py"), f"{stem}.py"))
    return next(map(Path, filter(os.path.isfile, files)), None)


def _installed_copy(name: str, file: str, source: Path, layout: Layout, words: str) -> GpumemError:
    checkout = Path(layout.checkout)
    folders = (folder for folder in source.parents if folder.is_relative_to(checkout))
    project = next((each for each in folders if _PROJECT_FILES.intersection(os.listdir(each))), checkout)
    project = layout.top / project.relative_to(checkout)
    return GpumemError(
        f"the tests import {name} from {file.replace(layout.checkout, layout.top)}, a copy that stays "
        f"the same at {words}, so nothing would be compared. Install this checkout: "
        f"pip install -e {os.path.join(os.curdir, os.path.relpath(project)).removesuffix(os.sep + os.curdir)}"
    )
