"""Trace a line of Inductor's generated code back to the source that it was compiled from.

A comment at each kernel names nodes of the traced graph, and those have stacks. The graph is traced anew in
each process, so this holds whether the code was generated now or came from a cache.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from pytest_gpumem import stdlib
from pytest_gpumem.trace import Frame, Stack

_SOURCE_NODES = re.compile(r"Source Nodes: \[(.*?)\]")
_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in (.*)$', re.MULTILINE)

_Tracebacks = dict[str, str]
"""As text, by node."""

_being_compiled: ContextVar[_Tracebacks | None] = ContextVar("being_compiled", default=None)
_by_file: dict[str, _Tracebacks] = {}


@contextmanager
def compiling(module: object) -> Iterator[None]:
    nodes = getattr(getattr(module, "graph", None), "nodes", ())
    # Inductor may call itself with a rewritten graph.
    tracebacks = _being_compiled.get() or {node.name: node.meta.get("stack_trace") or "" for node in nodes}
    usual = _being_compiled.set(tracebacks)
    try:
        yield
    finally:
        _being_compiled.reset(usual)


def on_load(load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    module = load(*args, **kwargs)
    if tracebacks := _being_compiled.get():
        _by_file[getattr(module, "__file__", "")] = tracebacks
    return module


def origin_of(frame: Frame) -> Stack:
    """Empty where that isn't recorded, as for a backward graph."""
    tracebacks = _by_file.get(frame.file)
    if tracebacks is None:
        return ()
    lines = stdlib.source_lines(frame.file)
    if "_backward" in "".join(lines[:1]):  # only a warm cache loads it while its forward graph is compiled
        return ()
    before, after = lines[: frame.line], lines[frame.line :]
    # A buffer is made before its kernel's comment. An operator that makes its own comes after that.
    nearest = after if "empty_strided" in "".join(before[-1:]) else reversed(before)
    comment = next(filter(None, map(_SOURCE_NODES.search, nearest)), None)
    # Of the nodes that were fused, the last gives the result.
    for name in reversed(comment[1].split(", ") if comment else ()):
        if frames := _FRAME.findall(tracebacks.get(name, "")):
            return tuple(Frame(file, int(line), function) for file, line, function in reversed(frames))
    return ()
