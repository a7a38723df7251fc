"""Spell a chain of references as a Python programmer would write it."""

import re
from collections import deque
from functools import lru_cache
from itertools import pairwise
from types import CellType, FrameType, FunctionType, MethodType, TracebackType
from typing import Any, Literal

from pytest_gpumem import stdlib
from pytest_gpumem.capture.holders import tensors

Cause = Literal["global", "graph", "cache", "cached-object", "exception", "hook", "view", "key"]
"""What a path goes through."""

_SPOKEN: dict[Cause, str] = {
    "graph": "an autograd graph",
    "cache": "an lru_cache",
    "exception": "a stored exception",
    "hook": "a hook",
}
_LRU_CACHE = type(lru_cache(len))
_MODULE_MEMBER = re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]")
_KEY = ".<key>"
_MOST_STEPS = 12


def spell_path(steps: list[tuple[Any, str | None]]) -> tuple[str, tuple[Cause, ...]]:
    """Each step is an object, and the attribute that led to it if known. The first has the root's label."""
    parts: list[str] = []
    causes: list[Cause] = []
    for number, ((parent, _), (child, name)) in enumerate(pairwise(steps)):
        if tensors.is_graph_node(parent):
            causes.append("graph")
        if "graph" not in causes:
            in_attributes = number > 0 and _attributes(steps[number - 1][0]) is parent
            parts.append(f".{name}" if name else _edge(parent, child, in_attributes))
            if "cache" in causes and parts[-1][1:].isidentifier():  # as with an lru_cache on a method
                causes.append("cached-object")
        if type(parent) is _LRU_CACHE:
            causes.append("cache")
        if issubclass(type(parent), BaseException):
            causes.append("exception")
    if any("_hooks" in part for part in parts):
        causes.append("hook")
    if _KEY in parts:
        causes.append("key")
    parts = [part for part in parts if part]
    if len(parts) > _MOST_STEPS:
        parts[_MOST_STEPS // 2 : -_MOST_STEPS // 2] = [" ... "]
    path = str(steps[0][1]) + _MODULE_MEMBER.sub(r".\1", "".join(parts))
    if spoken := [_SPOKEN[cause] for cause in dict.fromkeys(causes) if cause in _SPOKEN]:
        path += f", through {' and '.join(spoken)}"
    if tensors.is_small_view(steps[-1][0]):
        causes.append("view")
        path += ", a view of a larger storage"
    return path, tuple(dict.fromkeys(causes))


def _edge(parent: Any, child: object, parent_is_attributes: bool) -> str:
    kind = type(parent)
    if child is kind:
        return ".__class__"
    if child is _attributes(parent):
        return ""
    if issubclass(kind, dict):
        for key, value in list(dict.items(parent)):
            if value is child:
                return f".{key}" if parent_is_attributes else f"[{_short(key)}]"
        if any(key is child for key in list(dict.keys(parent))):
            return _KEY
    for base in (list, tuple, deque):
        if issubclass(kind, base):
            items: list[object] = list(base.__iter__(parent))
            return next((f"[{index}]" for index, item in enumerate(items) if item is child), "")
    if kind is FunctionType and child is parent.__closure__:
        return f".<closure of {parent.__name__}>"
    if kind is FrameType:
        local = next((name for name, value in parent.f_locals.items() if value is child), "locals")
        return f".<{local} in {parent.f_code.co_name}>"
    if kind is MethodType:
        return ".__self__" if child is parent.__self__ else ""
    for name, value in list((_attributes(parent) or {}).items()):
        if value is child:
            return f".{name}"
    if issubclass(kind, BaseException) and child is parent.__traceback__:
        return ".__traceback__"
    if kind is _LRU_CACHE:
        return ".<cache>"
    return "" if kind is CellType or kind is TracebackType else _slot(parent, child)


def _slot(parent: object, child: object) -> str:
    for owner in type(parent).__mro__:
        for name, member in vars(owner).items():
            if type(member).__name__ == "member_descriptor" and getattr(parent, name, None) is child:
                return f".{name}"
    return f".<{type(child).__name__}>"


def _attributes(thing: object) -> dict[str, object] | None:
    """An object's own `__dict__`, without running its `__getattr__`."""
    if issubclass(type(thing), type):
        return next((child for child in stdlib.get_referents(thing) if type(child) is dict), None)
    try:
        found = object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return None
    return found if type(found) is dict else None


def _short(key: object) -> str:
    return repr(key)[:40] if type(key) in (str, int, float, bool) else f"<{type(key).__name__}>"
