"""The statement at which a test failed in a dry run, and whether an unknown value can have caused that."""

import ast
from functools import lru_cache
from inspect import unwrap
from traceback import walk_tb
from typing import Any

from pytest_gpumem import stdlib
from pytest_gpumem.analysis.definitions import parse
from pytest_gpumem.analysis.sites import SiteFinder
from pytest_gpumem.text_files import storable
from pytest_gpumem.trace import Frame, Stack

_LONGEST_STATEMENT = 160
_PURE = (ast.Constant, ast.Name, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.Tuple)


def stack_of(error: BaseException) -> Stack:
    """Innermost first."""
    frames = [(frame.f_code, line) for frame, line in walk_tb(error.__traceback__)]
    return tuple(Frame(code.co_filename, line, code.co_name) for code, line in reversed(frames))


def stopped_at(error: BaseException, finder: SiteFinder) -> str:
    """As `path::function: statement`, which stays the same when lines move."""
    site = finder.site(stack_of(error))
    source = "".join(stdlib.source_lines(site.file))
    around = [node for node in _nodes(source) if isinstance(node, ast.stmt) and _is_on(node, site.line)]
    text = type(error).__name__
    if around:
        text = ast.get_source_segment(source, around[-1]) or text
        text = text.partition("\n")[0] if hasattr(around[-1], "body") else text
    text = " ".join(text.split()).replace("( ", "(").replace(", )", ")").replace(" )", ")")
    return storable(f"{site.name}: {text[:_LONGEST_STATEMENT]}")


def summary_of(error: BaseException) -> str:
    """Without calling its `__str__`, which may print tensors."""
    message = error.args[0] if error.args and isinstance(error.args[0], str) else getattr(error, "msg", None)
    first_line = message.partition("\n")[0][:_LONGEST_STATEMENT] if isinstance(message, str) else ""
    return storable(f"{type(error).__name__}: {first_line}".removesuffix(": "))


def depends_on_no_value(error: BaseException, test: Any) -> bool:
    """Whether it is an `assert` on constants, which the test function reaches whatever any value is."""
    code, stack = getattr(test and unwrap(test), "__code__", None), stack_of(error)
    if code is None or not isinstance(error, AssertionError) or not stack:
        return False
    file, line, name = stack[0][:3]
    nodes = (
        _nodes("".join(stdlib.source_lines(file))) if (file, name) == (code.co_filename, code.co_name) else []
    )
    functions = [each for each in nodes if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)]
    constants: set[str] = set()
    for statement in next((each.body for each in functions if each.name == name and _is_on(each, line)), []):
        if _is_on(statement, line):
            return isinstance(statement, ast.Assert) and _is_constant(statement.test, constants)
        inside = list(ast.walk(statement))
        if any(isinstance(node, ast.Return | ast.Nonlocal) for node in inside):
            return False
        assigned = {node.id for node in inside if isinstance(node, ast.Name) and type(node.ctx) is ast.Store}
        if isinstance(statement, ast.Assign) and _is_constant(statement.value, constants):
            constants |= assigned
        else:
            constants -= assigned
    return False


def _is_constant(expression: ast.expr, constants: set[str]) -> bool:
    nodes = [node for node in ast.walk(expression) if isinstance(node, ast.expr)]
    return all(
        node.id in constants if isinstance(node, ast.Name) else isinstance(node, _PURE) for node in nodes
    )


def _is_on(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


@lru_cache(maxsize=4)
def _nodes(source: str) -> list[ast.AST]:
    """Outer ones come first."""
    return list(ast.walk(parse(source)))
