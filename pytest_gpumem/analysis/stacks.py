"""Work on each distinct stack once."""

from collections.abc import Callable
from typing import TypeVar

from pytest_gpumem.trace import Stack

Answer = TypeVar("Answer")


def once_per_stack(function: Callable[[Stack], Answer]) -> Callable[[Stack], Answer]:
    """Cache by identity: a log's events share their stacks, and a deep one is slow to hash."""
    known: dict[int, tuple[Stack, Answer]] = {}

    def cached(stack: Stack) -> Answer:
        entry = known.get(id(stack))
        if entry is None:
            # Holding the stack keeps its id from being used again.
            entry = known[id(stack)] = stack, function(stack)
        return entry[1]

    return cached
