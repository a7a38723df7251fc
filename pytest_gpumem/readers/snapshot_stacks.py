"""A snapshot's frames, as Python stacks and operator names."""

import re
from typing import Annotated

import msgspec

from pytest_gpumem.readers.problems import Damaged
from pytest_gpumem.readers.records import MAX_STACK_DEPTH
from pytest_gpumem.trace import Frame, Stack

MAX_NAME_LENGTH = 1000

_NATIVE_FILE = re.compile(r"\A(?:\?\?|<unknown>|)\Z|\.(?:c|cc|cpp|cu|cuh|h|hpp|S|so[.0-9]{0,20})\Z")
# The dispatcher's entry points. Nearly every allocation ends in `empty`, so its caller says more.
_MALLOCS = ("aten::empty", "aten::new_empty", "aten::resize_")
_OPERATOR = re.compile(r"at::_ops::(\w+)::call\b")

Origin = tuple[Stack, str | None]


class _Frame(msgspec.Struct):
    filename: str = ""
    line: Annotated[int, msgspec.Meta(ge=-(1 << 62), le=1 << 62)] | None = None
    name: str = ""


def encodable(text: str) -> str:
    """Pickles keep the lone surrogates of an undecodable path, which no report could write.

    They can also use one huge name any number of times, so it is cut short.
    """
    return text[:MAX_NAME_LENGTH].encode(errors="replace").decode()


class StackTable:
    """A snapshot shares a few hundred frames among millions of uses, so each is converted once.

    Frames are known by identity, which holds as long as the snapshot is alive.
    """

    def __init__(self) -> None:
        self._frames: dict[int, Frame | str | None] = {}
        self._by_list: dict[int, Origin] = {}
        self._by_items: dict[tuple[int, ...], Origin] = {}

    def origin(self, frames: object) -> Origin:
        """The Python stack, and the innermost operator if there are C++ frames."""
        if not frames:
            return (), None
        if not isinstance(frames, list):
            raise Damaged("an entry's frames are not a list")
        if id(frames) not in self._by_list:
            items = tuple(map(id, frames))
            if items not in self._by_items:
                parts = list(map(self._convert, frames))
                stack = tuple(part for part in parts if isinstance(part, Frame))[:MAX_STACK_DEPTH]
                operators = [part for part in parts if isinstance(part, str)]
                callers = (operator for operator in operators if not operator.startswith(_MALLOCS))
                self._by_items[items] = stack, next(callers, operators[-1] if operators else None)
            self._by_list[id(frames)] = self._by_items[items]
        return self._by_list[id(frames)]

    def _convert(self, raw: object) -> Frame | str | None:
        if id(raw) not in self._frames:
            frame = msgspec.convert(raw, _Frame)
            if _NATIVE_FILE.search(frame.filename[-64:]):
                operator = _OPERATOR.match(frame.name, 0, MAX_NAME_LENGTH)
                self._frames[id(raw)] = f"aten::{operator[1]}" if operator else None
            else:
                self._frames[id(raw)] = Frame(
                    encodable(frame.filename), frame.line or 0, encodable(frame.name)
                )
        return self._frames[id(raw)]
