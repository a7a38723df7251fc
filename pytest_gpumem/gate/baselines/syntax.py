"""YAML text as a tree that keeps line numbers, and in which every scalar is text."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import yaml

MAX_DEPTH = 10
MAX_ALIASES = 100

_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_CONFLICT = re.compile(r"^(?:<{7}|={7}|>{7}|\|{7})(?: |$)", re.MULTILINE)


class BadBaseline(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class Field(NamedTuple):
    line: int
    value: "Value"


Value = str | list[Field] | dict[str, Field]


def parse(text: str) -> Value:
    if conflict := _CONFLICT.search(text):
        line = text.count("\n", 0, conflict.start()) + 1
        raise BadBaseline(line, "has a merge conflict. Keep either side, then run pytest --gpumem-update.")
    try:
        return _Builder(_Loader(text).get_event).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise BadBaseline(line, f"is not YAML ({error.problem}). Mend it, indenting with spaces.") from None
    except yaml.YAMLError:
        odd = yaml.reader.Reader.NON_PRINTABLE.search(text)
        line = text.count("\n", 0, odd.start() if odd else 0) + 1
        raise BadBaseline(line, "has a control character. Delete it, or restore the file.") from None


class _Builder:
    def __init__(self, next_event: Callable[[], Any]) -> None:
        self._next = next_event
        self._anchors: dict[str, Value] = {}
        self._aliases = 0

    def document(self) -> Value:
        found: Value = ""
        while type(event := self._next()) is not yaml.StreamEndEvent:
            if isinstance(event, yaml.NodeEvent):
                value = self._value(event, 0)
                if found and value:
                    raise BadBaseline(_line(event), "starts a second YAML document. Merge the two.")
                found = found or value
        return found

    def _value(self, event: Any, depth: int) -> Value:
        kind = type(event)
        value: Value
        if kind is yaml.ScalarEvent:
            value = event.value
        elif kind is yaml.AliasEvent:
            return self._alias(event)
        elif depth >= MAX_DEPTH:
            raise BadBaseline(_line(event), f"is nested over {MAX_DEPTH} deep. Restore the file.")
        elif kind is yaml.MappingStartEvent:
            value = self._mapping(depth + 1)
        else:
            value = []
            while type(item := self._next()) is not yaml.SequenceEndEvent:
                value.append(Field(_line(item), self._value(item, depth + 1)))
        if event.anchor is not None:
            self._anchors[event.anchor] = value
        return value

    def _mapping(self, depth: int) -> dict[str, Field]:
        fields: dict[str, Field] = {}
        while type(event := self._next()) is not yaml.MappingEndEvent:
            key, line = self._value(event, depth), event.start_mark.line + 1
            if not isinstance(key, str):
                raise BadBaseline(line, "has a key that is not text. Put it in quotes.")
            if key in fields:
                raise BadBaseline(
                    line, f"repeats {key[:80]!r} from line {fields[key].line}. Keep one of them."
                )
            fields[key] = Field(line, self._value(self._next(), depth))
        return fields

    def _alias(self, event: Any) -> Value:
        self._aliases += 1
        if self._aliases > MAX_ALIASES:
            raise BadBaseline(_line(event), f"has over {MAX_ALIASES} aliases. Write the values out.")
        if event.anchor not in self._anchors:
            raise BadBaseline(
                _line(event), f"refers to an unknown anchor, *{event.anchor}. Quote it if it is text."
            )
        return self._anchors[event.anchor]


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1
