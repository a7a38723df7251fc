"""Reading a trace makes millions of objects and no cycles, so collecting garbage would only take time."""

from collections.abc import Iterator
from contextlib import contextmanager

from pytest_gpumem import stdlib


@contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = stdlib.gc_is_enabled()
    stdlib.gc_disable()
    try:
        yield
    finally:
        if was_enabled:
            stdlib.gc_enable()
