"""Open the file that a trace is exported to."""

import gzip
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pytest_gpumem.errors import GpumemError


@contextmanager
def trace_file(path: str | os.PathLike[str]) -> Iterator[Callable[[bytes], object]]:
    """Gives the file's `write`. A name that ends in `.gz` is compressed."""
    file = Path(path)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with gzip.open(file, "wb", compresslevel=3) if file.suffix == ".gz" else file.open("wb") as stream:
            yield stream.write
    except OSError as error:
        raise GpumemError(f"{file} can't be written: {error.strerror}. Choose another path.") from None
