"""CPU versions of operators that have none, or whose private outputs differ on the CPU.

Each takes the operator's arguments, on the host and in float32 or wider, and returns its tensors. None is a
buffer that stays unknown. A short 1-D tensor goes at the start of its buffer.
"""

from typing import Any

import torch
from torch._C import DisableTorchFunction
from torch._C._dynamo import eval_frame

from pytest_gpumem.dryrun.values.references import attention, layers, recurrent  # noqa: F401 (they register)
from pytest_gpumem.dryrun.values.references.table import REFERENCES, SEEDED

__all__ = ["REFERENCES", "call", "register"]

_libraries: list[object] = []


def call(name: str, arguments: list[Any], seed: int) -> list[Any]:
    # An operator may run eagerly inside a compiled function, and this must not be traced.
    compiler = eval_frame.set_eval_frame(None)
    try:
        with DisableTorchFunction():
            result = REFERENCES[name](*arguments, **({"seed": seed} if name in SEEDED else {}))
    finally:
        eval_frame.set_eval_frame(compiler)
    return list(result) if isinstance(result, tuple | list) else [result]


def register() -> None:
    native: Any = eval_frame
    if hasattr(native, "set_code_exec_strategy"):
        skip = native._FrameAction.SKIP
        native.set_code_exec_strategy(call.__code__, native._FrameExecStrategy(skip, skip))
    else:
        native.skip_code(call.__code__)
    library = torch.library.Library("gpumem", "FRAGMENT")
    library.define("reference(str name, Any[] arguments, int seed) -> Tensor?[]")
    library.impl("reference", call, "CompositeExplicitAutograd")
    _libraries.append(library)
