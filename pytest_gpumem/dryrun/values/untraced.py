"""An operator may run eagerly inside a compiled function. The Python that it calls must not be compiled."""

from collections.abc import Callable
from typing import Any

from torch._C._dynamo import eval_frame

_native: Any = eval_frame


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        compiler = _native.set_eval_frame(None)
        try:
            return function(*args)
        finally:
            _native.set_eval_frame(compiler)

    if hasattr(_native, "set_code_exec_strategy"):
        skip = _native._FrameAction.SKIP
        _native.set_code_exec_strategy(run.__code__, _native._FrameExecStrategy(skip, skip))
    else:
        _native.skip_code(run.__code__)
    return run
