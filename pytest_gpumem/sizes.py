"""Sizes as people type and read them. Every unit is a power of 1024."""

import re
from fractions import Fraction

from pytest_gpumem.errors import GpumemError

UNITS = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}
LARGEST_SIZE = 1 << 63

NUMBER = r"(?:[0-9]{1,30}(?:_[0-9]{1,30}){0,10}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:e[+-]?[0-9]{1,2})?"
_SIZE = re.compile(rf"\+?({NUMBER})\s*(?:([kmgt])(?:i?b|i)?|b|bytes?)?", re.IGNORECASE)
_SCALES = {name[0].lower(): scale for name, scale in UNITS.items()}


def parse_size(value: object) -> int:
    """Whole bytes for `2048`, `2G`, `2 GiB`, `1.5g`, `1_000K` or `1e6`."""
    text = str(value).strip()
    match = _SIZE.fullmatch(text)
    if match is None:
        cause = "is negative" if _SIZE.fullmatch(text.lstrip("-")) else "is not a size"
        raise GpumemError(f"{_quoted(text)} {cause}. Write whole bytes, or a size such as 512M or 1.5 GiB.")
    size = Fraction(match[1].replace("_", "")) * _SCALES[(match[2] or "b").lower()]
    if match[2] is None and size.denominator != 1:
        raise GpumemError(f"{_quoted(text)} is not a whole number of bytes. Add a unit, as in {match[1]}G.")
    if size >= LARGEST_SIZE:
        raise GpumemError(f"{_quoted(text)} is too large. Write a size such as 512M or 1.5 GiB.")
    return int(size)


def format_size(size: int | None, *, signed: bool = False) -> str:
    """`1.50 GiB`, with three significant digits or more; `?` for a figure that is not known."""
    if size is None:
        return "?"
    sign = "-" if size < 0 else "+" if signed and size else ""
    unit = next((name for name, scale in reversed(UNITS.items()) if abs(size) >= scale), "B")
    amount = abs(size) / UNITS[unit]
    decimals = 0 if unit == "B" or amount >= 99.95 else 1 if amount >= 9.995 else 2
    return f"{sign}{amount:.{decimals}f} {unit}"


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:37] + "...")
