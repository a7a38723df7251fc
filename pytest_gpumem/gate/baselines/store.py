"""The baselines folder: `<platform>/<test file's path, with .yaml for .py>`."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from pytest_gpumem.errors import GpumemError
from pytest_gpumem.gate.baselines.locking import locked
from pytest_gpumem.gate.baselines.reading import MAX_BYTES, BaselineFile, read_baseline
from pytest_gpumem.gate.baselines.writing import rewrite
from pytest_gpumem.gate.changes import recordable
from pytest_gpumem.gate.results import Entry, Result, Run
from pytest_gpumem.text_files import write_atomically

Change = Callable[[Result, Entry | None], Entry | None]


def parse_platform(value: object) -> str:
    if not re.fullmatch(r"\w[\w.+-]{0,99}", str(value)):
        raise GpumemError(
            f"{str(value)[:40]!r} can't name a platform's folder. Write a name such as cuda-sm90."
        )
    return str(value)


def key_of(platform: str, test_path: str) -> str:
    """A baseline file's path in the folder."""
    return f"{platform}/{test_path.removesuffix('.py')}.yaml"


class Baselines:
    """The files' contents, each parsed on first use. An xdist worker gets them with no disk in between."""

    def __init__(self, contents: Mapping[str, bytes], folder_name: str) -> None:
        self.contents = dict(contents)
        self.folder_name = folder_name
        self._parsed: dict[str, BaselineFile] = {}

    def file(self, key: str) -> BaselineFile:
        if key not in self._parsed:
            self._parsed[key] = read_baseline(self.contents.get(key, b""), f"{self.folder_name}/{key}")
        return self._parsed[key]

    def keys(self, platform: str) -> list[str]:
        return [key for key in self.contents if key.startswith(f"{platform}/")]

    def platforms(self) -> list[str]:
        return sorted({key.partition("/")[0] for key in self.contents})

    def check(self, platform: str) -> None:
        for key in self.keys(platform):
            self.file(key)

    def refresh(self, key: str, data: bytes) -> None:
        if self.contents.get(key, b"") != data:
            self.contents[key] = data
            self._parsed.pop(key, None)


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        name = os.path.relpath(folder) if folder.is_relative_to(Path.cwd()) else str(folder)
        if folder.exists() and not folder.is_dir():
            raise GpumemError(f"{name} is a file, and baselines need a folder. Name another.")
        self.baselines = Baselines({}, name.replace(os.sep, "/"))

    def load(self) -> Baselines:
        def refuse(error: OSError) -> None:
            raise GpumemError(f"{error.filename} can't be read: {error.strerror}. Check its permissions.")

        for platform in sorted(self.folder.iterdir()) if self.folder.is_dir() else ():
            for parent, _, names in os.walk(platform, onerror=refuse) if platform.is_dir() else ():
                # macOS leaves `._name` files beside those that it copies.
                for name in sorted(n for n in names if n.endswith(".yaml") and not n.startswith("._")):
                    self._read(Path(parent, name).relative_to(self.folder).as_posix())
        return self.baselines

    def record(self, runs: Sequence[Run], change: Change) -> Counter[str]:
        """Apply a change for each test, and count the entries `added` and `changed`."""
        by_file: defaultdict[str, list[Result]] = defaultdict(list)
        run_of = {id(result): run for run in runs for result in run.tests}
        for result in recordable(result for run in runs for result in run.tests):
            by_file[key_of(parse_platform(result.platform), result.path or "")].append(result)
        counts: Counter[str] = Counter()
        if not by_file:
            return counts
        for key in by_file:
            self._check_inside(key)
        with self._changing():
            # Under the lock, and all before the first write: another process may have got there first.
            files = {key: self._current(key) for key in sorted(by_file)}
            for key, old in files.items():
                new = {}
                for result in by_file[key]:
                    entry = change(result, old.entries.get(result.name))
                    if entry is not None and entry != old.entries.get(result.name):
                        new[result.name] = entry
                if new:
                    run = run_of[id(by_file[key][0])]
                    self._write(key, rewrite(old, {**old.entries, **new}, run.torch, run.threads))
                    counts.update("changed" if name in old.entries else "added" for name in new)
        return counts

    def delete(self, stale: Mapping[str, set[str]]) -> int:
        """Delete entries, given by file and name, and any file that this empties."""
        deleted = 0
        with self._changing():
            for key, old in {key: self._current(key) for key in sorted(stale)}.items():
                kept = {name: entry for name, entry in old.entries.items() if name not in stale[key]}
                deleted += len(old.entries) - len(kept)
                if not kept:
                    (self.folder / key).unlink(missing_ok=True)
                elif kept != old.entries:
                    self._write(key, rewrite(old, kept, old.torch, old.threads))
        return deleted

    @contextmanager
    def _changing(self) -> Iterator[None]:
        try:
            with locked(self.folder):
                yield
        except OSError as error:
            raise GpumemError(
                f"{self.baselines.folder_name} can't be written: {error.strerror}. "
                "Make it writable, or name another folder."
            ) from None

    def _check_inside(self, key: str) -> None:
        """A report can come from anywhere."""
        parts = key.split("/")
        odd = any(part in ("", ".", "..") for part in parts) or re.search(r"[\\\0]|/\w:", key)
        if odd or not (self.folder / key).resolve().is_relative_to(self.folder.resolve()):
            raise GpumemError(
                f"{key[:200]!r} leads outside {self.baselines.folder_name}, so nothing was written. "
                "Check the test's path, and links in that folder."
            )

    def _current(self, key: str) -> BaselineFile:
        self._read(key)
        return self.baselines.file(key)

    def _read(self, key: str) -> None:
        try:
            with open(self.folder / key, "rb") as file:
                self.baselines.refresh(key, file.read(MAX_BYTES + 1))
        except (FileNotFoundError, NotADirectoryError):
            self.baselines.refresh(key, b"")
        except OSError as error:
            name = f"{self.baselines.folder_name}/{key}"
            raise GpumemError(f"{name} can't be read: {error.strerror}. Check the file.") from None

    def _write(self, key: str, text: str) -> None:
        write_atomically(self.folder / key, text.encode(), writer="baseline")
