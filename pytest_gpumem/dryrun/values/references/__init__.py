"""CPU versions of operators that have none, or whose private outputs differ on the CPU.

Each takes the operator's arguments, on the host and in float32 or wider, and returns its tensors. None is a
buffer that stays unknown. A short 1-D tensor goes at the start of its buffer.
"""

from typing import Any

from pytest_gpumem.dryrun.values.references import attention, layers, recurrent  # noqa: F401 (they register)
from pytest_gpumem.dryrun.values.references.table import REFERENCES, SEEDED

__all__ = ["REFERENCES", "call"]


def call(name: str, arguments: list[Any], seed: int) -> list[Any]:
    result = REFERENCES[name](*arguments, **({"seed": seed} if name in SEEDED else {}))
    return list(result) if isinstance(result, tuple | list) else [result]
