"""Decode Chrome trace JSON, which Kineto, Paddle and TensorFlow's timeline all write.

Only the fields named here are kept. The rest, which can hold environment variables, is never built.
"""

import re
from typing import Annotated, Any, Generic, TypeVar

import msgspec
from msgspec import field

from pytest_gpumem.readers.problems import Damaged, Foreign, Truncated

Microseconds = Annotated[float, msgspec.Meta(ge=-1e19, le=1e19)]
Args = TypeVar("Args")

# Kineto and Paddle print their JSON by hand, and these slips of theirs are harmless.
_BARE_WORD = re.compile(rb'(":\s{0,8})(?:N/A|-?nan|-?inf(?:inity)?)(?=\s{0,8}[,}])', re.IGNORECASE)
_BACKSLASH = re.compile(rb'(\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}))|\\')
_THREAD = re.compile(r"(?:stream )?([0-9]{1,20})(?:\(.*\))?")
_RAW_WHITESPACE = bytes.maketrans(b"\t\n\r", b"   ")


class ProfilerArgs(msgspec.Struct, gc=False, frozen=True):
    """Kineto's arguments, then those that our own timelines add, then Paddle's."""

    size: int | None = field(default=None, name="Bytes")
    address: int | None = field(default=None, name="Addr")
    device_type: int | None = field(default=None, name="Device Type")
    device_id: int = field(default=0, name="Device Id")
    allocated: int | None = field(default=None, name="Total Allocated")
    reserved: int | None = field(default=None, name="Total Reserved")
    call_stack: str | None = field(default=None, name="Call stack")
    correlation: int | None = None

    device_name: str | int | None = field(default=None, name="Device")  # in 2021, an operator's process
    operator: str | None = field(default=None, name="Operator")
    site: str | None = field(default=None, name="Site")

    place: str | None = None
    addr: int | str | None = None
    increase_bytes: int | None = None
    current_allocated: int | None = None
    current_reserved: int | None = None
    correlation_id: int | None = field(default=None, name="correlation id")


class Event(msgspec.Struct, Generic[Args], gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: Microseconds | None = None
    dur: Microseconds = 0.0
    args: Args | None = None


class Document(msgspec.Struct, Generic[Args]):
    events: list[Event[Args]] | None = field(default=None, name="traceEvents")
    schema: int | str | None = field(default=None, name="schemaVersion")


def decode(data: bytes, args: type[Args]) -> tuple[list[Event[Args]], int | str | None]:
    """A trace's events, with arguments of the given type, and its `schemaVersion`."""
    shape: Any = Document[args] | list[Event[args]]  # type: ignore[valid-type]
    try:
        document = _decode_leniently(data, shape)
    except msgspec.ValidationError as error:
        if b'"ph"' not in data and b'"traceEvents"' not in data:
            raise Foreign("it is JSON with no trace events") from None
        raise Damaged(error) from None
    except msgspec.DecodeError as error:
        raise (Truncated("JSON") if "truncated" in str(error) else Damaged(error)) from None
    if isinstance(document, list):
        document = Document(document if any(event.ph for event in document) else None)
    if document.events is None:
        raise Foreign("it is JSON with no trace events")
    return document.events, document.schema


def _decode_leniently(data: bytes, shape: Any) -> Any:
    # Not strict, as a tool that rewrites a trace may turn 512 into 512.0 or "512".
    try:
        return msgspec.json.decode(data, type=shape, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if isinstance(error, msgspec.ValidationError) or "truncated" in str(error):
            raise
    data = data.decode(errors="replace").encode().translate(_RAW_WHITESPACE)
    data = _BACKSLASH.sub(lambda match: match[1] or rb"\\", _BARE_WORD.sub(rb"\1null", data))
    return msgspec.json.decode(data, type=shape, strict=False)


def thread_id(tid: int | str) -> int | str:
    """One thread can be `25738`, `"25738"` and `"25738(C++)"` in one file, and stream 7 `"stream 7"`."""
    number = _THREAD.fullmatch(tid) if isinstance(tid, str) else None
    return int(number[1]) if number else tid
