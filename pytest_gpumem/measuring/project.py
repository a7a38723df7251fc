"""Tell which installed packages are the project's own."""

import re
import sys
from configparser import ConfigParser, Error
from contextlib import suppress
from functools import cache
from pathlib import Path

from pytest_gpumem.analysis.sites import SiteFinder
from pytest_gpumem.text_files import decode
from pytest_gpumem.trace import MACHINERY

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# A file that is absent, damaged or names nothing is not ours to object to.
_NO_NAME = (OSError, ValueError, KeyError, TypeError, AttributeError, Error)


@cache
def finder_for(folder: str) -> SiteFinder:
    """The package under test is the user's code even when tests import it from site-packages."""
    root, packages, projects = Path(folder), set(), []
    for parent in (root, root / "src"):
        with suppress(OSError):
            packages |= {init.parent.name for init in parent.glob("*/__init__.py")}
    with suppress(*_NO_NAME):
        settings = tomllib.loads(decode((root / "pyproject.toml").read_bytes()))
        projects.append(settings.get("project", {}).get("name") or settings["tool"]["poetry"]["name"])
    with suppress(*_NO_NAME):
        setup = ConfigParser(interpolation=None, strict=False)
        setup.read_string(decode((root / "setup.cfg").read_bytes()))
        projects.append(setup["metadata"]["name"])
    packages.update(re.sub(r"[-.]", "_", str(name)) for name in projects)
    return SiteFinder(folder, packages - MACHINERY)
