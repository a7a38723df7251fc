"""Leave out what compilers and autotuners allocate, and trace Inductor's generated code back to its source.

What they allocate depends on their caches, and not on the test.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from threading import local
from typing import Any

from pytest_gpumem import stdlib
from pytest_gpumem.capture.bindings import hide_from_compiler, intercept
from pytest_gpumem.capture.recorder import Reason, Recorder
from pytest_gpumem.trace import Frame, Stack


class _ThisThread(local):
    reasons: tuple[Reason, ...] = ()
    """Of the calls that it is in, outermost first."""


_this_thread = _ThisThread()


def watch(recorders: Callable[[], Iterable[Recorder]]) -> None:
    def on_compiling(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return run_left_out(Reason.COMPILER, recorders(), partial(run, *args, **kwargs))

    def on_graph(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with _tracebacks_of(args[0] if args else None):
            return on_compiling(run, *args, **kwargs)

    def on_autotuning(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return run_left_out(Reason.AUTOTUNER, recorders(), partial(run, *args, **kwargs))

    intercept("compiling", on_compiling)
    intercept("compiling a graph", on_graph)
    intercept("compiled code loaded", _on_load)
    intercept("autotuning", on_autotuning)


def run_left_out(reason: Reason, recorders: Iterable[Recorder], run: Callable[[], Any]) -> Any:
    """Its frame on a stack tells this thread's allocations from those of the test's others."""
    __tracebackhide__ = True
    if is_compiling():
        return run()
    outer = _this_thread.reasons
    _this_thread.reasons = (*outer, reason)
    try:
        with ExitStack() as stack:
            for recorder in recorders:
                stack.enter_context(recorder.leaving_out_this_thread(reason))
            return run()
    finally:
        _this_thread.reasons = outer


def is_compiling() -> bool:
    """Tell whether this thread is compiling or autotuning."""
    return Reason.COMPILER in _this_thread.reasons or Reason.AUTOTUNER in _this_thread.reasons


def is_left_out() -> bool:
    return bool(_this_thread.reasons)


hide_from_compiler(run_left_out, is_compiling, is_left_out)


# A comment at each generated kernel names nodes of the traced graph, and those have stacks. The graph is
# traced anew in each process, so this holds whether the code was generated now or came from a cache.

_SOURCE_NODES = re.compile(r"Source Nodes: \[(.*?)\]")
_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in (.*)$', re.MULTILINE)

_Tracebacks = dict[str, str]
"""As text, by node."""

_being_compiled: ContextVar[_Tracebacks | None] = ContextVar("being_compiled", default=None)
_by_file: dict[str, _Tracebacks] = {}


@contextmanager
def _tracebacks_of(module: object) -> Iterator[None]:
    nodes = getattr(getattr(module, "graph", None), "nodes", ())
    # Inductor may call itself with a rewritten graph.
    tracebacks = _being_compiled.get() or {node.name: node.meta.get("stack_trace") or "" for node in nodes}
    usual = _being_compiled.set(tracebacks)
    try:
        yield
    finally:
        _being_compiled.reset(usual)


def _on_load(load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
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
