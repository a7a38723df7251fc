"""Tell which installed packages are the project's own."""

import re
from functools import cache
from pathlib import Path

from pytest_gpumem.analysis.sites import SiteFinder

_NEVER_THE_USERS = {"torch", "pytest", "_pytest", "pluggy", "pytest_gpumem"}


@cache
def finder_for(root: Path) -> SiteFinder:
    """The package under test is the user's code even when tests import it from site-packages."""
    names: set[str] = set()
    for folder in (root, root / "src"):
        try:
            names.update(init.parent.name for init in folder.glob("*/__init__.py"))
        except OSError:
            continue
    for file in ("pyproject.toml", "setup.cfg"):
        try:
            text = (root / file).read_text(encoding="utf-8", errors="replace")
        except OSError:
            continue
        section = r"^\[(?:project|tool\.poetry|metadata)\]\s*$(?:\n(?!\[).*)*?"
        if found := re.search(section + r"\nname\s*=\s*['\"]?([\w.-]+)", text, re.MULTILINE):
            names.add(re.sub(r"[-.]", "_", found[1]))
    return SiteFinder(str(root), names - _NEVER_THE_USERS)
