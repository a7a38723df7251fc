"""The limits that a test is held to, parsed from what people type."""

import re
from collections.abc import Mapping
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

from pytest_gpumem.errors import GpumemError, about, suggest
from pytest_gpumem.measuring.arguments import Capacity, parse_capacity, parse_globs
from pytest_gpumem.sizes import NUMBER, parse_size

_PLUS = re.compile(r"(?<![eE])\+")
_PERCENT = re.compile(rf"\s*({NUMBER})\s*%\s*", re.IGNORECASE)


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
        for part in _PLUS.split(text):
            if percent := _PERCENT.fullmatch(part):
                share += Fraction(percent[1].replace("_", "")) / 100
            else:
                size += parse_size(part)
    except GpumemError:
        raise GpumemError(f"{text[:40]!r} is not a tolerance. Write 2%, 4M or 2%+1K.") from None
    return Tolerance(text, share, size)


DEFAULT_TOLERANCE = parse_tolerance("2%")


class Limits(NamedTuple):
    max_peak: int | None = None
    max_leak: int | None = None
    tolerance: Tolerance = DEFAULT_TOLERANCE
    ignore: tuple[str, ...] = ()
    fits: Capacity | None = None


def parse_keywords(keywords: Mapping[str, object]) -> dict[str, Any]:
    """A marker's keywords as fields of Limits. A budget of None lifts one set further out."""
    parsers = {
        "max_peak": parse_size,
        "max_leak": parse_size,
        "fits": parse_capacity,
        "tolerance": parse_tolerance,
        "ignore": parse_globs,
    }
    parsed: dict[str, Any] = {}
    for keyword, value in keywords.items():
        if keyword not in parsers:
            raise GpumemError(f"unknown keyword {keyword!r}. {suggest(keyword, parsers)}")
        with about(keyword):
            parsed[keyword] = (
                None if value is None and keyword.startswith(("max", "fits")) else parsers[keyword](value)
            )
    return parsed
