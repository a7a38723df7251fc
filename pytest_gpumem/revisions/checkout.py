"""A commit's files in a folder of their own, with what the user's tree has that git doesn't."""

import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from pytest_gpumem.errors import GpumemError
from pytest_gpumem.revisions.git import Repository

_SUBMODULE = "160000"
_MOST_FILES = 1000
_MOST_BYTES = 32 << 20
_SIGNS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")


class Ignored(NamedTuple):
    """The files and folders that git ignores, by their paths from the top."""

    copied: dict[str, list[str]]
    """Build products such as `_version.py`, and small data; each with the files in it."""
    linked: list[str]
    """Those that are too large to copy, and clones of other projects."""
    left: list[str]
    """Environments and tools' caches."""


def check_out(repository: Repository, commit: str, folder: Path) -> None:
    """`git worktree` would write to the user's .git. This is a repository that borrows its objects."""
    folder.mkdir(parents=True, exist_ok=True)
    own = folder / ".git"
    hashes = repository.git("rev-parse", "--show-object-format")
    repository.git("init", "--quiet", "--template=", f"--object-format={hashes}", str(folder))
    shared = repository.top / repository.git("rev-parse", "--git-common-dir")
    (own / "objects/info/alternates").write_bytes(os.fsencode(shared / "objects") + b"\n")
    (own / "HEAD").write_text(f"{commit}\n")
    if (shared / "shallow").exists():
        shutil.copy(shared / "shallow", own)
    # Through the user's repository, whose settings have its filters and a partial clone's remote.
    repository.git(
        *("-c", "core.sparseCheckout=false", f"--work-tree={folder}"),
        *("read-tree", "--reset", "-u", "--no-recurse-submodules", commit),
        index=own / "index",
    )
    for path, pinned, submodule in _submodules(repository, commit):
        if submodule.find(pinned) is None:
            deepen = " --unshallow" * (submodule.git("rev-parse", "--is-shallow-repository") == "true")
            raise GpumemError(
                f"the submodule {path} lacks its commit {pinned[:7]}. "
                f"Run: git -C {os.path.relpath(submodule.top)} fetch{deepen} origin {pinned}"
            )
        check_out(submodule, pinned, folder / path)


def _submodules(repository: Repository, commit: str) -> Iterator[tuple[str, str, Repository]]:
    """One that the user has not checked out stays empty on both sides."""
    for line in repository.paths("ls-tree", "-r", commit):
        details, _, path = line.partition("\t")
        if details.startswith(_SUBMODULE) and (repository.top / path / ".git").exists():
            yield path, details.split()[2], Repository(repository.top / path)


def find_ignored(repository: Repository, outputs: Collection[str]) -> Ignored:
    """`outputs` are the run's own reports, which no test reads."""
    # Of the untracked, only a repository of its own is listed as a folder: a dependency, cloned in here.
    untracked = repository.paths("ls-files", "-o", "--exclude-standard")
    found = Ignored({}, [path.rstrip("/") for path in untracked if path.endswith("/")], [])
    for path in _ignored_paths(repository):
        source = repository.top / path
        if source.name == "__pycache__" or source.name.startswith(".coverage") or str(source) in outputs:
            continue
        is_environment = any(os.path.exists(source / sign) for sign in _SIGNS_OF_AN_ENVIRONMENT)
        if is_environment or (source.name.startswith(".") and source.is_dir()):
            found.left.append(path)
        elif (files := _files_if_small(source)) is None:
            found.linked.append(path)
        elif files := [file for file in files if file not in outputs]:
            found.copied[path] = files
    return found


def _ignored_paths(repository: Repository) -> Iterator[str]:
    folder = None
    for path in sorted(repository.paths("ls-files", "-o", "-i", "--exclude-standard", "--directory")):
        if folder is None or not path.startswith(folder):
            folder = path if path.endswith("/") else None
            yield path.rstrip("/")
    for path, _, submodule in _submodules(repository, "HEAD"):
        yield from (f"{path}/{inner}" for inner in _ignored_paths(submodule))


def _files_if_small(source: Path) -> list[str] | None:
    if source.is_symlink() or not (source.is_file() or source.is_dir()):
        return None
    files = [str(source)] if source.is_file() else []
    for parent, folders, names in os.walk(source):
        folders[:] = [name for name in folders if name != "__pycache__"]
        files += (os.path.join(parent, name) for name in names)
        files += filter(os.path.islink, (os.path.join(parent, name) for name in folders))
        if len(files) > _MOST_FILES:
            return None
    try:
        return files if sum(os.lstat(file).st_size for file in files) <= _MOST_BYTES else None
    except OSError:
        return None


def carry_over(ignored: Ignored, top: Path, folder: Path) -> None:
    """Copies where that is cheap, so that a test which writes to one leaves the user's alone."""

    def has_room(path: str) -> bool:
        return not os.path.lexists(folder / path) and (folder / path).parent.is_dir()

    for path in filter(has_room, ignored.linked):
        (folder / path).symlink_to(top / path)
    for path in filter(has_room, ignored.copied):
        for file in map(Path, ignored.copied[path]):
            target = folder / file.relative_to(top)
            target.parent.mkdir(parents=True, exist_ok=True)
            if file.is_file() and not file.is_symlink() and os.access(file, os.R_OK):
                shutil.copy2(file, target)
            else:
                target.symlink_to(file)
