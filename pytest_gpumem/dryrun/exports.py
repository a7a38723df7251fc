"""List the functions that a shared library or a header offers."""

import re
import struct
from pathlib import Path

_DYNAMIC_SYMBOLS = 11
_FUNCTION = 2


def library_functions(library: Path) -> set[str]:
    """Reads 64-bit little-endian ELF, the only kind that CUDA comes in."""
    with library.open("rb") as file:

        def read(offset: int, size: int) -> bytes:
            file.seek(offset)
            return file.read(size)

        table, count = struct.unpack("<40xQ12xH2x", read(0, 64))
        sections = list(struct.iter_unpack("<4xI16xQQI20x", read(table, 64 * count)))
        offset, size, link = next(section[1:] for section in sections if section[0] == _DYNAMIC_SYMBOLS)
        names = read(*sections[link][1:3])
        return {
            names[start : names.index(0, start)].decode()
            for start, kind, defined_in in struct.iter_unpack("<IBxH16x", read(offset, size))
            if kind & 0xF == _FUNCTION and defined_in
        }


def driver_functions(header: Path) -> set[str]:
    """The driver isn't installed, so its names come from cuda.h: those declared, and their versions."""
    source = header.read_text(encoding="utf-8", errors="replace")
    return {*re.findall(r"CUDAAPI\s+(cu\w+) *\(", source), *re.findall(r"\bcu[A-Z]\w+_v\d\b", source)}


def declared_parameters(header: Path) -> dict[str, list[str]]:
    source = re.sub(r"(?s)/\*.*?\*/|//[^\n]*", "", header.read_text(encoding="utf-8", errors="replace"))
    declarations = re.findall(r"API\s+(\w+)\s*\(([^)]*)\)", source)
    return {name: [each.strip() for each in parameters.split(",")] for name, parameters in declarations}
