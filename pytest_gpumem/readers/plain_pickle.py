"""Read a pickle of plain data, which can't run code.

Refusing globals stops code, but a few bytes can still crash the unpickler or take all memory: it
sizes its memo by an index in the file, and hashes nested tuples by unchecked recursion. So the
opcodes are vetted first.
"""

import io
import pickle
import pickletools
import re
from typing import NoReturn

from pytest_gpumem.readers.problems import BadTrace, Damaged, Foreign, Truncated


def _counted(lengths: int, padding: bytes = b"") -> bytes:
    """A pattern for a one-byte length and then that many bytes."""
    return b"(?:%b)" % b"|".join(rb"\x%02x%b.{%d}" % (n, padding, n) for n in range(lengths))


_SCALAR = rb"K.|M..|J....|\x8a%b|[N\x88\x89]|G.{8}|\x8c%b|X%b" % (
    _counted(17),
    _counted(256),
    _counted(256, rb"\0\0\0"),
)
_MEMOIZE = rb"\x94|q.|r...\0"
_FRAME = rb"\x95...\0{5}"
# A frame can begin between any two values, even those of a tuple.
_ITEM = rb"(?:%b)(?:%b)?(?:%b)?" % (_SCALAR, _MEMOIZE, _FRAME)
_FLAT_TUPLE = rb"%b(?:\x85|%b(?:\x86|%b\x87))|\((?:%b)?(?:%b){0,64}t" % (_ITEM, _ITEM, _ITEM, _FRAME, _ITEM)
# One match passes over thousands of opcodes, many times faster than pickletools does.
_HARMLESS = re.compile(
    rb"(?:h.|j....|[\]})aesu]|%b|%b|%b|\(|%b){0,2000}" % (_MEMOIZE, _FLAT_TUPLE, _SCALAR, _FRAME), re.DOTALL
)
_RARE = {
    "PROTO",
    "FRAME",
    "BINUNICODE",
    "BINUNICODE8",
    "SHORT_BINBYTES",
    "BINBYTES",
    "SHORT_BINSTRING",
    "BINSTRING",
}
_IMPORTS = {"GLOBAL", "STACK_GLOBAL", "INST", "EXT1", "EXT2", "EXT4", "PERSID", "BINPERSID"}


class _NotPlain(Foreign):
    def __init__(self) -> None:
        super().__init__("it is a pickle that imports Python objects, which is refused as it could run code")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise _NotPlain


def load_plain(data: bytes) -> object:
    _vet(data)
    # With everything in one buffer, frames can't make the unpickler see other opcodes than were vetted.
    unpickler = _Unpickler(io.BufferedReader(io.BytesIO(data), len(data)), errors="replace")
    try:
        return unpickler.load()
    except (BadTrace, MemoryError):
        raise
    except Exception as error:  # pickle documents no closed list
        raise Damaged(f"its pickle is malformed ({error})") from None


def _vet(data: bytes) -> None:
    stream, position = io.BytesIO(data), 0
    while True:
        run = _HARMLESS.match(data, position)
        if run is not None and run.end() > position:
            position = run.end()
            continue
        stream.seek(position)
        try:
            opcode, argument, _ = next(pickletools.genops(stream))
        except ValueError as error:
            if stream.tell() >= len(data):
                raise Truncated("pickle") from None
            raise Damaged(f"its pickle is malformed ({error})") from None
        if opcode.name == "STOP":
            return
        if opcode.name in _IMPORTS:
            raise _NotPlain
        if opcode.name == "FRAME" and (argument or 0) > len(data):
            raise Truncated("pickle")
        # Every memo entry takes at least a byte of the file.
        if opcode.name not in _RARE and not (opcode.name == "LONG_BINPUT" and (argument or 0) < position):
            what = "tuples of more than plain values" if "TUPLE" in opcode.name else opcode.name
            # A damaged snapshot must not be taken for some other file, which a folder's search would skip.
            problem = Damaged if b"segments" in data[:64] else Foreign
            raise problem(f"it is a pickle with {what}, which torch never writes in a snapshot")
        position = stream.tell()
