"""A test's `gpumem` markers, merged."""

from typing import Any, NamedTuple

import pytest

from pytest_gpumem.errors import GpumemError
from pytest_gpumem.gate.budgets import parse_keywords


class Marking(NamedTuple):
    wanted: bool | None
    """What the closest marker says; None with no marker."""
    keywords: dict[str, Any]


def read_markers(item: pytest.Item) -> Marking:
    markers = list(item.iter_markers("gpumem"))
    if len(markers) > 1 and (callspec := getattr(item, "callspec", None)):
        # pytest lists a parameter's markers after the function's, though they are closer.
        markers.sort(key=lambda marker: not any(marker is own for own in callspec.marks))
    wanted, keywords = None, {}
    try:
        for marker in reversed(markers):
            if len(marker.args) > 1 or not all(isinstance(each, bool) for each in marker.args):
                raise GpumemError(f"only False goes without a keyword. Write max_peak={marker.args[0]!r}.")
            wanted = all(marker.args)
            keywords.update(parse_keywords(marker.kwargs))
    except GpumemError as error:
        raise GpumemError(f"the marker on {item.nodeid}: {error}") from None
    return Marking(wanted, keywords)
