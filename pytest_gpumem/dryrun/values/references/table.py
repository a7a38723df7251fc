"""The table of references. They call torch through `aten` and tensors' methods, which tests don't mock."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Generator, Tensor, default_generator

aten: Any = torch.ops.aten

REFERENCES: dict[str, Callable[..., Any]] = {}
SEEDED: set[str] = set()
"""Those with a keyword `seed`, which comes from the state of CUDA's generator."""

_Function = TypeVar("_Function", bound=Callable[..., Any])


def reference(*names: str) -> Callable[[_Function], _Function]:
    def add(function: _Function) -> _Function:
        for name in names:
            REFERENCES[f"aten::{name}"] = function
            if function.__code__.co_kwonlyargcount:
                SEEDED.add(f"aten::{name}")
        return function

    return add


def kept_by_dropout(shape: Sequence[int], probability: float, seed: int) -> Tensor:
    draws: Tensor = aten.rand(shape, generator=Generator().manual_seed(seed), dtype=torch.float32)
    return draws >= probability


@contextmanager
def global_generator_seeded(seed: int) -> Iterator[None]:
    """For operators that take no generator. The test finds it as it was."""
    state = default_generator.get_state()
    default_generator.manual_seed(seed)
    try:
        yield
    finally:
        default_generator.set_state(state)
