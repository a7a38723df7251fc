"""Find a method's class in its source.

The allocator's frames have only a function's bare name, as all of Python 3.10's do.
"""

from ast import AST, AsyncFunctionDef, ClassDef, FunctionDef, PyCF_ONLY_AST, expr, iter_child_nodes
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from pytest_gpumem import stdlib
from pytest_gpumem.gc_pause import collector_paused
from pytest_gpumem.trace import Frame


class _Function(NamedTuple):
    name: str
    lines: range
    classes: str
    """As `Outer.Inner.`, or nothing."""


def qualified_name(frame: Frame) -> str:
    """`Class.method`, or the function's own name if it is no method, or its source can't be read."""
    functions = _functions(frame.file, stdlib.changed_at(frame.file))
    around = [each for each in functions if each.name == frame.function and frame.line in each.lines]
    return around[-1].classes + frame.function if around else frame.function


@lru_cache(maxsize=1024)
def _functions(file: str, changed_at: int | None) -> list[_Function]:
    # The source's own warnings would become the test's, and a collection would move its figures.
    with stdlib.catch_warnings(), collector_paused():
        stdlib.simplefilter("ignore")
        try:
            source = "".join(stdlib.source_lines(file))
            return list(_functions_in(stdlib.compile_source(source, file, "exec", PyCF_ONLY_AST), ""))
        except (SyntaxError, ValueError, RecursionError):
            return []


def _functions_in(parent: AST, classes: str) -> Iterator[_Function]:
    """Outer ones first."""
    for node in iter_child_nodes(parent):
        if isinstance(node, FunctionDef | AsyncFunctionDef):
            first = min(each.lineno for each in (node, *node.decorator_list))
            yield _Function(node.name, range(first, (node.end_lineno or first) + 1), classes)
            yield from _functions_in(node, "")
        elif not isinstance(node, expr):
            yield from _functions_in(
                node, f"{classes}{node.name}." if isinstance(node, ClassDef) else classes
            )
