"""Prepare a revision's imports, and check afterwards that its run really had that revision's files."""

import filecmp
import json
import os
import re
import shutil
import sysconfig
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.metadata import distributions
from pathlib import Path, PurePosixPath
from shlex import quote

from pytest_gpumem.errors import GpumemError, first_few
from pytest_gpumem.revisions import redirect
from pytest_gpumem.revisions.checkout import Checkout
from pytest_gpumem.revisions.redirect import Layout, is_inside

_PROJECT_FILES = {"pyproject.toml", "setup.py", "setup.cfg"}
_SOURCE_FOLDERS = ("", "src", "python", "lib")
_COMPILED_SOURCES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hpp", ".hip", ".pyx", ".pxd", ".rs")


def prepare(checkout: Checkout, rootdir: Path) -> Layout:
    """Write the start-up folder, which must go first in PYTHONPATH. `rootdir` is the checkout's."""
    projects = [checkout.folder, rootdir]
    for path in map(PurePosixPath, checkout.tracked):
        # Tests have sample projects and stubs.
        if path.name in _PROJECT_FILES and not any(part.startswith((".", "test")) for part in path.parts):
            projects.append(checkout.folder / path.parent)
    roots = [project / name for project in dict.fromkeys(projects) for name in _SOURCE_FOLDERS]
    ours = Path(__file__).resolve().parents[2]
    shared = [Path(sysconfig.get_path("stdlib")), *(ours / each for each in redirect.OURS)]
    # A folder that has some of the commit's own files is the commit's, whatever was left out of it.
    shared += (each for each in checkout.left_out if not checkout.has(each))
    layout = Layout(
        top=str(checkout.top),
        checkout=str(checkout.folder),
        startup=str(checkout.scratch / "startup"),
        shared=[os.path.realpath(folder) for folder in shared],
        roots=[str(root) for root in roots if root.is_dir() and not (root / "__init__.py").exists()],
        plugin_folder=str(ours),
        changed_names=sorted({os.path.basename(path) for path in checkout.changed}),
    )
    os.mkdir(layout.startup)
    shutil.copy(redirect.__file__, Path(layout.startup, "sitecustomize.py"))
    Path(layout.startup, redirect.LAYOUT_FILE).write_text(json.dumps(layout), "utf-8")
    return layout


def verify(checkout: Checkout, layout: Layout, words: str) -> str | None:
    """Refuse a run that had today's files. Return what is to be said if it had today's compiled code."""
    records: set[tuple[str, str, str]] = set()
    for record in Path(layout.startup).glob(f"*{redirect.RECORD_SUFFIX}"):
        for line in record.read_text("utf-8").splitlines():
            with suppress(ValueError):  # a test killed its subprocess
                records.add(tuple(json.loads(line)))
    if not any(event == "import" for event, _, _ in records):
        raise GpumemError(
            f"what the tests imported at {words} is unknown, since Python did not run our sitecustomize.py. "
            "Use a Python that reads PYTHONPATH."
        )
    sources, compiled = _Sources(checkout, layout, {file for _, _, file in records}), []
    for event, name, file in sorted(records):
        real, package = Path(os.path.realpath(file)), name.partition(".")[0]
        is_the_commits = real.is_relative_to(checkout.scratch) and real not in checkout.copied
        if is_the_commits or package in redirect.OURS or (name == "__main__" and not file.endswith(".py")):
            continue
        is_todays = layout.moved(file) is not None
        if event == "open":
            if is_todays and sources.differs(real.relative_to(checkout.top).as_posix()):
                raise GpumemError(
                    f"the run at {words} read today's {_shown(real)}, so it measured a mixture. Something "
                    "opens that file by its full path: have it start from `__file__`, or the rootdir."
                )
        elif event == "ctypes.dlopen" or file.endswith(tuple(EXTENSION_SUFFIXES)):
            if is_todays or real in checkout.copied or sources.has_built(package, real):
                compiled.append(name or real.name)
        elif is_todays:
            raise GpumemError(
                f"the run at {words} imported today's {_shown(real)}, so it measured a mixture. "
                "Something loads that file by its full path: have it use `import`, or a relative path."
            )
        elif project := sources.project_copied_to(name, real):
            raise GpumemError(
                f"the tests import {package} from {checkout.copied.get(real, real)}, a copy that stays "
                f"the same at {words}, so nothing would be compared. "
                f"Install this checkout: pip install -e {quote(_shown(project))}"
            )
    changed = sorted(path for path in checkout.changed if path.endswith(_COMPILED_SOURCES))
    if not (compiled and changed):
        return None
    return (
        f"The change to {first_few(changed)} is not compared: each side ran today's build of {min(compiled)}."
    )


class _Sources:
    """The commit's Python files, wherever they lie in it, to tell their installed copies by."""

    def __init__(self, checkout: Checkout, layout: Layout, loaded: set[str]) -> None:
        self._checkout, self._roots = checkout, layout.roots
        self._changed = checkout.changed.intersection(checkout.tracked)
        self._installed = dict(_installed_from(checkout.top))
        self._not_loaded: defaultdict[str, list[str]] = defaultdict(list)
        for path in checkout.tracked:
            if path.endswith(".py") and str(checkout.folder / path) not in loaded:
                self._not_loaded[os.path.basename(path)].append(path)

    def differs(self, path: str) -> bool:
        """Tell whether the commit has this file, or one in this folder, and today's is another."""
        return any(f"{each}/".startswith(f"{path}/") for each in self._changed)

    def has_built(self, package: str, file: Path) -> bool:
        is_ours = any(Path(root, package, "__init__.py").exists() for root in self._roots)
        return is_ours or file in self._installed

    def project_copied_to(self, module: str, file: Path) -> Path | None:
        """Return the project that a module is a copy from.

        The name alone doesn't tell: a project may have an `evaluate.py`, and use the library `evaluate`.
        """
        top, folder = self._checkout.top, self._checkout.folder
        depth = module.count(".") + (file.name == "__init__.py")
        for path in self._not_loaded[file.name]:
            parts = Path(path).parts
            has_its_name = parts[-depth - 1 :] == file.parts[-depth - 1 :]
            if not has_its_name and path not in self._changed:
                continue
            project = self._project_of(path)
            is_copy = _have_same_text(file, folder / path) or _have_same_text(file, top / path)
            is_copy = is_copy or self._installed.get(file) == top / project
            if not has_its_name:
                # A build may give the folder another name. Files with no function are often alike by chance.
                if is_copy and b"def " in file.read_bytes():
                    return top / project
                continue
            package = Path(*parts[: len(parts) - depth])
            is_named = _is_named(folder / project, module.partition(".")[0])
            is_under_test = is_named and project == Path() and str(folder / package.parent) in self._roots
            # A library that is kept in the repository matters only once it has changed.
            if is_under_test or ((is_copy or is_named) and self.differs(package.as_posix())):
                return top / project
        return None

    def _project_of(self, path: str) -> Path:
        for parent in Path(path).parents:
            if any((self._checkout.folder / parent / name).is_file() for name in _PROJECT_FILES):
                return parent
        return Path()


def _installed_from(top: Path) -> Iterator[tuple[Path, Path]]:
    """List the files that pip installed from a folder under `top`, each with that folder."""
    from urllib.request import url2pathname

    for distribution in distributions():
        with suppress(ValueError, KeyError, OSError):
            origin = json.loads(distribution.read_text("direct_url.json") or "{}")
            folder = Path(url2pathname(origin["url"].removeprefix("file://"))).resolve()
            if "dir_info" in origin and folder.is_relative_to(top):
                yield from ((Path(file.locate()).resolve(), folder) for file in distribution.files or ())


def _have_same_text(one: Path, other: Path) -> bool:
    with suppress(OSError):
        return one.stat().st_size > 0 and filecmp.cmp(one, other, shallow=False)
    return False


def _is_named(project: Path, package: str) -> bool:
    named = re.compile(rf"""\bname\s*=\s*["']?{re.escape(package).replace("_", "[-_.]")}(?![\w.-])""", re.I)
    settings = (project / name for name in _PROJECT_FILES)
    return any(each.is_file() and named.search(each.read_text("utf-8", "replace")) for each in settings)


def _shown(path: Path) -> str:
    if not is_inside(str(path), os.getcwd()):
        return str(path)
    return os.curdir if path == Path.cwd() else os.path.join(os.curdir, os.path.relpath(path))
