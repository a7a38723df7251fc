"""Entries whose tests no longer exist."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from pytest_gpumem.gate.baselines.store import Baselines, key_of


def find_stale(
    baselines: Baselines,
    platform: str,
    collected: Mapping[str, Collection[str]],
    root: Path,
    searched: Sequence[Path],
    *,
    with_doctests: bool,
) -> dict[str, set[str]]:
    """Names by baseline file.

    `collected` has the names of all the tests in each file that was collected whole. Of any other file
    we know nothing, unless it would lie in one of the `searched` folders and isn't there.
    """
    existing = {key_of(platform, path): names for path, names in collected.items()}
    stale = {}
    for key in baselines.keys(platform):
        stem = root / key.removeprefix(f"{platform}/").removesuffix(".yaml")
        names = set(baselines.file(key).entries)
        if key in existing:
            names -= set(existing[key])
            names = {name for name in names if with_doctests or not _may_be_doctest(name, stem)}
        elif not _is_gone(stem, searched):
            continue
        if names:
            stale[key] = names
    return stale


def _is_gone(stem: Path, searched: Sequence[Path]) -> bool:
    exists = stem.is_file() or stem.with_name(f"{stem.name}.py").exists()
    return not exists and any(stem.is_relative_to(folder) for folder in searched)


def _may_be_doctest(name: str, stem: Path) -> bool:
    """A doctest is named `module` or `module.function`, and is only collected on request."""
    return "." in name.partition("[")[0] or (name == stem.name and not name.startswith("test"))
