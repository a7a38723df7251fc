"""The baselines folder: `<platform>/<test file's path, with .yaml for .py>`."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from pytest_gpumem.errors import GpumemError
from pytest_gpumem.gate.baselines.locking import locked
from pytest_gpumem.gate.baselines.reading import MAX_BYTES, BaselineFile, Origin, read_baseline
from pytest_gpumem.gate.baselines.writing import rewrite
from pytest_gpumem.gate.changes import recordable
from pytest_gpumem.gate.results import Entry, Result, Run
from pytest_gpumem.text_files import read_at_most, write_atomically

_NEARLY_A_BASELINE = re.compile(r"(.*?)(?:\.py)?\.ya?ml(?:\.txt)?", re.IGNORECASE | re.DOTALL)

_RANK = re.compile(r"-rank\d+$")
"""Under a launcher such as torchrun, each rank is a platform of its own."""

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

    def file_with(self, platform: str, test_path: str, name: str) -> BaselineFile:
        """A rank that has no entry of its own yet goes by the one that all ranks used to share."""
        own = self.file(key_of(platform, test_path))
        shared = own if name in own.entries else self.file(key_of(_RANK.sub("", platform), test_path))
        return shared if name in shared.entries else own

    def keys(self, platform: str) -> list[str]:
        return [key for key in self.contents if key.startswith(f"{platform}/")]

    def platforms(self) -> list[str]:
        return sorted({key.partition("/")[0] for key in self.contents})

    def check(self, platform: str) -> None:
        for key in self.keys(platform):
            self.file(key)

    def refresh(self, key: str, data: bytes, parsed: BaselineFile | None = None) -> None:
        if self.contents.get(key) != data:
            self.forget(key)
            self.contents[key] = data
        if parsed is not None:
            self._parsed[key] = parsed

    def forget(self, key: str) -> None:
        self.contents.pop(key, None)
        self._parsed.pop(key, None)


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        name = os.path.relpath(folder) if folder.is_relative_to(Path.cwd()) else str(folder)
        if os.path.exists(folder) and not os.path.isdir(folder):
            raise GpumemError(f"{name} is a file, and baselines need a folder. Name another.")
        self.baselines = Baselines({}, name.replace(os.sep, "/"))
        self._not_read: dict[str, str] = {}

    def load(self) -> Baselines:
        try:
            self._load(self.folder, frozenset())
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            raise GpumemError(
                f"{error.filename} can't be read: {error.strerror}. Check its permissions."
            ) from None
        return self.baselines

    def _load(self, folder: Path, outer: frozenset[str]) -> None:
        """Links are followed, but not in circles."""
        real = os.path.realpath(folder)
        for path in sorted(folder.iterdir()) if real not in outer else ():
            key, nearly = path.relative_to(self.folder).as_posix(), _NEARLY_A_BASELINE.fullmatch(path.name)
            if path.is_dir():
                self._load(path, outer | {real})
            elif path.name.startswith(("._", ".#")):  # macOS and Emacs leave these beside a file
                continue
            elif path.is_symlink() and not path.exists():
                self._not_read[key] = "is a link to nothing. Mend it, or delete it"
            elif nearly and outer and path.name == f"{nearly[1]}.yaml":
                self._read(key)
            elif nearly and outer:
                self._not_read[key] = f"is not read. Rename it to {nearly[1]}.yaml"

    def unused_files(self, platform: str) -> dict[str, str]:
        """Those that look like a platform's baselines and gate nothing, each with why."""
        unused = {key: why for key, why in self._not_read.items() if key.partition("/")[0] == platform}
        for key in self.baselines.keys(platform):
            if not self.baselines.file(key).entries:
                unused[key] = "has no entries. Restore it, or delete it"
        return unused

    def record(self, runs: Sequence[Run], change: Change, *, follow_links: bool = False) -> Counter[str]:
        """Apply a change for each test, and count the entries `added` and `changed`."""
        by_file: defaultdict[str, list[Result]] = defaultdict(list)
        run_of = {id(result): run for run in runs for result in run.tests}
        for result in recordable(result for run in runs for result in run.tests):
            by_file[key_of(parse_platform(result.platform), result.path or "")].append(result)
        counts: Counter[str] = Counter()
        if not by_file:
            return counts
        for key in by_file:
            self._check_inside(key, follow_links=follow_links)
        with self._changing():
            texts = {}
            for key in sorted(by_file):
                old, new = self._current(key), {}  # under the lock: another process may have got there first
                for result in by_file[key]:
                    entry = change(result, old.entries.get(result.name))
                    if entry is not None and entry != old.entries.get(result.name):
                        new[result.name] = entry
                if new:
                    run = run_of[id(by_file[key][0])]
                    origin = Origin(run.torch, run.threads, run.plugin, run.card, run.world_size)
                    texts[key] = rewrite(old, {**old.entries, **new}, origin)
                    counts.update("changed" if name in old.entries else "added" for name in new)
            self._write(texts)
        return counts

    def delete(self, stale: Mapping[str, set[str]]) -> int:
        """Delete entries, given by file and name, and any file that this empties."""
        deleted, texts, emptied = 0, {}, []
        with self._changing():
            for key in sorted(stale):
                old = self._current(key)
                kept = {name: entry for name, entry in old.entries.items() if name not in stale[key]}
                deleted += len(old.entries) - len(kept)
                if not kept:
                    emptied.append(key)
                elif kept != old.entries:
                    texts[key] = rewrite(old, kept, old.origin)
            self._write(texts)
            for key in emptied:
                (self.folder / key).unlink(missing_ok=True)
                self.baselines.forget(key)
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

    def _check_inside(self, key: str, *, follow_links: bool) -> None:
        """A report can come from anywhere."""
        parts = key.split("/")
        odd = any(part in ("", ".", "..") for part in parts) or re.search(r"[\\\0]|/\w:", key)
        if odd or not (follow_links or _real(self.folder / key).is_relative_to(_real(self.folder))):
            raise GpumemError(
                f"{key[:200]!r} leads outside {self.baselines.folder_name}, so nothing was written. "
                "Check the test's path, and links in that folder."
            )

    def _current(self, key: str) -> BaselineFile:
        self._read(key)
        return self.baselines.file(key)

    def _read(self, key: str) -> None:
        try:
            self.baselines.refresh(key, read_at_most(self.folder / key, MAX_BYTES))
        except (FileNotFoundError, NotADirectoryError):
            self.baselines.forget(key)
        except OSError as error:
            name = f"{self.baselines.folder_name}/{key}"
            raise GpumemError(f"{name} can't be read: {error.strerror}. Check the file.") from None

    def _write(self, texts: Mapping[str, str]) -> None:
        """None is written unless we would read them all."""
        files = {key: text.encode() for key, text in texts.items()}
        checked = Baselines(files, self.baselines.folder_name)
        for key in files:
            try:
                checked.file(key)
            except GpumemError as error:
                raise GpumemError(
                    f"Nothing was written, since it could not have been read back. {error}"
                ) from None
        for key, data in files.items():
            write_atomically(self.folder / key, data, writer="baseline")
            self.baselines.refresh(key, data, checked.file(key))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
