"""Entries whose tests have been seen to be gone. Not being collected is not enough."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from os.path import exists, isfile
from pathlib import Path
from typing import NamedTuple

from pytest_gpumem.gate.baselines.store import Store, key_of


class CollectedFile(NamedTuple):
    """A test file that was collected whole. Names are as in a baseline."""

    tests: list[str]
    others: list[str]
    """Its other functions and classes, which other settings may collect."""
    generated: list[str]
    """Test functions with parameters from a hook, which other options may change."""


class Stale(NamedTuple):
    entries: dict[str, set[str]]
    """Names by baseline file."""
    other_rootdir: list[str]
    """Baseline files whose test file lies under another folder than this run's rootdir."""


def find_stale(
    store: Store,
    platform: str,
    collected: Mapping[str, CollectedFile],
    root: Path,
    searched: Sequence[Path],
    *,
    with_doctests: bool,
) -> Stale:
    """Of a file that is not `collected` we know nothing, unless it would lie in a `searched` folder."""
    baselines, stale = store.baselines, Stale({}, [])
    paths = {key_of(platform, path): path for path in collected}
    keys = baselines.keys(platform)
    for key in keys:
        stem, names = key.removeprefix(f"{platform}/").removesuffix(".yaml"), set(baselines.file(key).entries)
        if key in paths:
            names = _gone(names, collected[paths[key]], root / paths[key])
            names = {name for name in names if with_doctests or not _may_be_doctest(name, Path(stem))}
        elif _has_file(root / stem) or not any((root / stem).is_relative_to(each) for each in searched):
            continue
        elif any(_has_file(folder / stem) for folder in {*root.parents, *store.folder.parents}):
            stale.other_rootdir.append(key)
            continue
        elif paths.keys().isdisjoint(keys):  # nothing shows that these baselines are this suite's
            continue
        if names:
            stale.entries[key] = names
    return stale


def _has_file(stem: Path) -> bool:
    return isfile(stem) or exists(f"{stem}.py")


def _gone(names: set[str], file: CollectedFile, path: Path) -> set[str]:
    names = names - set(file.tests)
    if not names:
        return names
    functions = {name.partition("[")[0] for name in file.tests}
    classes = {outer for function in functions for outer in list(_nesting(function))[:-1]}
    uncollected = {*file.others, *_written_in(path)} - functions - classes
    may_exist = uncollected.union(file.generated)
    return {name for name in names if may_exist.isdisjoint(_nesting(name.partition("[")[0]))}


def _nesting(name: str) -> Iterator[str]:
    """`A`, then `A::b`."""
    parts = name.split("::")
    return ("::".join(parts[: count + 1]) for count in range(len(parts)))


def _written_in(path: Path) -> set[str]:
    """Functions and classes, also those under an `if` that was false in this run."""

    def names(node: ast.AST, prefix: str) -> Iterator[str]:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                yield prefix + child.name
            if isinstance(child, ast.ClassDef):
                yield from names(child, f"{prefix}{child.name}::")
            elif not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.expr):
                yield from names(child, prefix)

    try:
        return set(names(ast.parse(path.read_bytes()), ""))
    except (OSError, SyntaxError, ValueError):  # not Python
        return set()


def _may_be_doctest(name: str, stem: Path) -> bool:
    """A doctest is named `module` or `module.function`, and is only collected on request."""
    return "." in name.partition("[")[0] or (name == stem.name and not name.startswith("test"))
