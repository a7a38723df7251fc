"""Stand between torch and its callers, to learn of calls that would spoil a recording.

Patches stay for the life of the process, and pass calls straight on while nothing records.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch


def intercept(owner: object, name: str, around: Callable[..., Any]) -> None:
    """Have `around(original, *args, **kwargs)` take the calls of a function, if this torch has it."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    hide_from_compiler(intercepted, around)
    setattr(owner, name, staticmethod(intercepted) if name == "__new__" else intercepted)


def hide_from_compiler(*functions: Callable[..., Any]) -> None:
    """Keep torch.compile from tracing functions of ours that run under a compiled frame."""
    frames: Any = torch._C._dynamo.eval_frame
    for function in functions:
        if hasattr(frames, "set_code_exec_strategy"):
            action = frames._FrameAction
            strategy = frames._FrameExecStrategy(action.SKIP, action.DEFAULT)
            frames.set_code_exec_strategy(function.__code__, strategy)
        else:
            frames.skip_code(function.__code__)
