"""The limits that a test is held to, parsed from what people type."""

import re
from collections.abc import Mapping
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

from pytest_gpumem.errors import GpumemError, suggest
from pytest_gpumem.sizes import NUMBER, parse_size

DEFAULT_TOLERANCE = "2%+1K"
DEVICES = ("auto", "cuda", "cpu")


class Tolerance(NamedTuple):
    text: str
    share: Fraction
    size: int

    def allowance(self, baseline: int) -> int:
        return baseline * self.share.numerator // self.share.denominator + self.size


def parse_tolerance(value: object) -> Tolerance:
    """`2%`, `4M` or `2%+1K`."""
    return _parse_tolerance(str(value).strip())


@lru_cache(maxsize=256)
def _parse_tolerance(text: str) -> Tolerance:
    share, size = Fraction(0), 0
    try:
        for part in re.split(r"(?<![eE])\+", text):
            if percent := re.fullmatch(rf"\s*({NUMBER})\s*%\s*", part, re.IGNORECASE):
                share += Fraction(percent[1].replace("_", "")) / 100
            else:
                size += parse_size(part)
    except GpumemError:
        raise GpumemError(f"{text[:40]!r} is not a tolerance. Write 2%, 4M or 2%+1K.") from None
    return Tolerance(text, share, size)


def parse_globs(value: object) -> tuple[str, ...]:
    globs = [value] if isinstance(value, str) else value
    if not isinstance(globs, list | tuple | set | frozenset) or not all(isinstance(g, str) for g in globs):
        raise GpumemError(f'{value!r} is not a list of sites. Write ["*/rope.py::cached_freqs"].')
    for glob in globs:
        if "::" not in glob and ("*" not in glob or glob.endswith(".py")):
            raise GpumemError(f"{glob!r} matches no site. Write path::function, as in '*/rope.py::*'.")
    return tuple(globs)


def parse_device(value: object) -> str:
    if value not in DEVICES:
        raise GpumemError(f"{value!r} is not a device. {suggest(str(value), DEVICES)}")
    return str(value)


class Limits(NamedTuple):
    max_peak: int | None = None
    max_leak: int | None = None
    tolerance: Tolerance = parse_tolerance(DEFAULT_TOLERANCE)
    ignore: tuple[str, ...] = ()


def parse_keywords(keywords: Mapping[str, object]) -> dict[str, Any]:
    """A marker's keywords as fields of Limits. A budget of None lifts one set further out."""
    parsers = {
        "max_peak": parse_size,
        "max_leak": parse_size,
        "tolerance": parse_tolerance,
        "ignore": parse_globs,
    }
    parsed: dict[str, Any] = {}
    for keyword, value in keywords.items():
        if keyword not in parsers:
            raise GpumemError(f"unknown keyword {keyword!r}. {suggest(keyword, parsers)}")
        try:
            parsed[keyword] = None if value is None and keyword.startswith("max") else parsers[keyword](value)
        except GpumemError as error:
            raise GpumemError(f"{keyword}: {error}") from None
    return parsed
