"""Keep what a commit measured, for as long as nothing that could change it has changed."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from pytest_gpumem.dryrun.build import users_cache
from pytest_gpumem.revisions.checkout import Ignored
from pytest_gpumem.revisions.plan import Plan, Revision
from pytest_gpumem.text_files import write_atomically

_KEPT = 100
# Any other variable may be one that the tests read.
_OF_NO_CONSEQUENCE = re.compile(
    r"_|(OLD)?PWD|SHLVL|COLUMNS|LINES|WINDOWID|GPG_TTY|HOSTNAME|INVOCATION_ID|JOURNAL_STREAM|SYSTEMD_EXEC_PID"
    r"|PYTEST_(CURRENT_TEST|VERSION)|(GITHUB|RUNNER|ACTIONS|CI|GITLAB|SSH|XDG_SESSION|VSCODE)_.*|(TERM|TMUX).*"
)
_ONLY_FOR_SHOW = re.compile(r"-[vqx]+|-r[a-zA-Z]+|--(tb|color|durations|maxfail|junit-?xml)=.*")


class _Saved(msgspec.Struct):
    revision: Revision
    imported: dict[str, str | None]
    """The stamp of each module from outside the commit: an editable one changes with no new version."""


class CacheEntry:
    def __init__(
        self, commit: str, plan: Plan, environment: Mapping[str, str], top: Path, ignored: Ignored
    ) -> None:
        carried = [*map(top.joinpath, ignored.linked), *(f for each in ignored.copied.values() for f in each)]
        key = [
            commit,
            [plan.rootdir, plan.folder, plan.folder_is_on_path, plan.tests, plan.settings, plan.seed],
            [arg for arg in plan.args if arg not in plan.given and not _ONLY_FOR_SHOW.fullmatch(arg)],
            msgspec.to_builtins(plan.head),
            {name: value for name, value in environment.items() if not _OF_NO_CONSEQUENCE.fullmatch(name)},
            [sys.executable, sys.version, os.cpu_count(), _installed()],
            _stamps(map(str, carried)),
        ]
        name = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]
        self._path = users_cache() / "revisions" / f"{name}.json"

    def read(self) -> Revision | None:
        try:
            saved = msgspec.convert(json.loads(self._path.read_bytes()), _Saved)
        except (OSError, ValueError, msgspec.ValidationError):
            return None
        return saved.revision if _stamps(saved.imported) == saved.imported else None

    def write(self, revision: Revision, imported: Iterable[str]) -> None:
        """A cache that can't be written only costs time."""
        with suppress(OSError):
            saved = msgspec.to_builtins(_Saved(revision, _stamps(imported)))
            write_atomically(self._path, json.dumps(saved).encode())
            for old in sorted(self._path.parent.glob("*.json"), key=os.path.getmtime)[:-_KEPT]:
                old.unlink()


def _installed() -> list[str]:
    """Names and versions. A package that was absent can change what a test does too."""
    names: set[str] = set()
    for folder in (folder for folder in sys.path if folder.endswith("-packages")):
        with suppress(OSError):
            names.update(name for name in os.listdir(folder) if name.endswith(("-info", ".pth", ".egg-link")))
    return sorted(names)


def _stamps(files: Iterable[str]) -> dict[str, str | None]:
    stamps: dict[str, str | None] = dict.fromkeys(files)
    for file in stamps:
        with suppress(OSError):
            status = os.stat(file)
            stamps[file] = f"{status.st_size} {status.st_mtime_ns}"
    return stamps
