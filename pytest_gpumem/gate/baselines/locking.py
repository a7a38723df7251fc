"""Let one process at a time change a folder, and leave no file in it for git to see."""

import hashlib
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        if not _lock_the_folder_itself(folder, held):
            from filelock import FileLock

            key = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:16]
            held.enter_context(FileLock(Path(tempfile.gettempdir(), f"gpumem-{key}.lock")))
        yield


def _lock_the_folder_itself(folder: Path, held: ExitStack) -> bool:
    """This also works between containers. Windows and some network file systems can't do it."""
    if sys.platform == "win32":
        return False
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    held.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError:
        return False
    return True
