"""Keep a program under the `dry-run` command from replacing or deleting the checkpoints of a real run.

Its own hold zeros. The cache remembers those, so that the next dry run may replace them.
"""

import atexit
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pytest_gpumem.errors import GpumemError, first_few
from pytest_gpumem.patching import after_import, patch

_CHECKPOINT = re.compile(r"\.(pt|pth|ckpt|bin|safetensors|distcp)(\.\w+)?$")
_WRITES = os.O_WRONLY | os.O_TRUNC

_written: dict[str, None] = {}


def protect(started: int) -> None:
    """`started` is when the command did, in nanoseconds."""

    def check(path: object, *, is_written: bool = True) -> None:
        # Tests write where they did before, and pytest deletes its older temporary folders.
        if not isinstance(path, str | os.PathLike) or "_pytest" in sys.modules:
            return
        with suppress(OSError):
            status = os.stat(path)
            is_a_dry_runs = status.st_ctime_ns >= started or _marker(status).exists()
            if status.st_size and os.path.isfile(path) and not is_a_dry_runs:
                raise GpumemError(
                    f"{path} was there before this dry run, which may not replace or delete it, since "
                    "a dry run's weights are not real. Save to another folder, or turn saving off."
                )
        if is_written:
            _written[os.path.abspath(path)] = None

    def on_event(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and args[2] & _WRITES and _is_checkpoint(args[0]):
            check(args[0])
        elif event == "os.rename":  # a checkpoint may be written under any name first
            for path in filter(_is_checkpoint, args[:2]):
                check(path)
        elif event == "os.remove" and args[1] == -1 and _is_checkpoint(args[0]):
            check(args[0], is_written=False)
        elif event == "shutil.rmtree":
            for path in filter(_is_checkpoint, Path(os.fsdecode(args[0])).rglob("*")):
                check(None if path.is_symlink() else path, is_written=False)

    def before_native_write(position: int, write: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        check(args[position] if position < len(args) else None)
        return write(*args, **kwargs)

    def patch_writer(module: str, name: str, position: int) -> None:
        after_import(module, lambda: patch(sys.modules[module], name, partial(before_native_write, position)))

    sys.addaudithook(on_event)
    patch_writer("torch.serialization", "_open_zipfile_writer", 0)
    patch_writer("safetensors.torch", "serialize_file", 1)
    atexit.register(_remember)


def _is_checkpoint(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and _CHECKPOINT.search(os.fsdecode(path)) is not None


def _marker(status: os.stat_result) -> Path:
    """Its name changes when anything writes to the file."""
    from pytest_gpumem.dryrun.build import users_cache  # not as each Python starts

    return users_cache() / "checkpoints" / f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"


def _remember() -> None:
    paths = [path for path in _written if os.path.isfile(path)]
    with suppress(OSError):
        for marker in (_marker(os.stat(path)) for path in paths):
            marker.parent.mkdir(exist_ok=True)
            marker.touch()
    if paths:
        print(f"gpumem: don't resume a real run from {first_few(paths)}: a dry run wrote it", file=sys.stderr)
