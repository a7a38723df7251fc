"""What pytest itself holds of a test, and the roots that a search for holders starts from."""

import logging
import weakref
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import pytest

_HOLD_NO_TENSORS = (str, bytes, int, float, PurePath, pytest.FixtureRequest)


def _captured_log_records() -> list[list[logging.LogRecord]]:
    """The lists that pytest's handlers fill in this phase, and keep."""
    handlers: list[Any] = logging.getLogger().handlers
    return [handler.records for handler in handlers if type(handler).__name__ == "LogCaptureHandler"]


class Loan:
    """Takes the values of function-scoped fixtures from a test, and gives back those that are still alive.

    Other plugins read `funcargs` in their report hooks, so its keys stay.
    """

    def __init__(self, item: pytest.Item) -> None:
        """Made as the body begins."""
        self._item = item
        self._log_records = _captured_log_records()
        # Before 8.2, pytest's own setUpClass fixture keeps the unittest instance of a class's first test.
        case = vars(item).get("_testcase") if pytest.version_tuple < (8, 2) else None
        self._attributes = {} if case is None else vars(case)
        self._older_attributes = set(self._attributes)
        self._taken: dict[str, weakref.ref[object]] = {}

    def take(self) -> None:
        for records in self._log_records + _captured_log_records():
            records.clear()
        for name in self._attributes.keys() - self._older_attributes:
            del self._attributes[name]
        values = getattr(self._item, "funcargs", None) or {}
        wide = _wide_fixtures(self._item)
        for name in [name for name in values if name not in wide]:
            if not isinstance(values[name], _HOLD_NO_TENSORS):
                with suppress(TypeError):
                    self._taken[name] = weakref.ref(values[name])
                values[name] = None

    def give_back(self) -> None:
        for name, reference in self._taken.items():
            self._item.funcargs[name] = reference()  # type: ignore[attr-defined]


def holder_roots(item: pytest.Item) -> dict[str, object]:
    roots: dict[str, object] = {}
    for name, fixture in _wide_fixtures(item).items():
        if fixture.cached_result is not None:
            roots[f"the {fixture.scope}-scoped fixture {name}"] = fixture.cached_result[0]
    # Asking a unittest item for its instance now would make a new one.
    instance = vars(item).get("_instance") or getattr(vars(item).get("_obj"), "__self__", None)
    if instance is not None:
        roots["the test class's instance, which pytest keeps to the end of the session: self"] = instance
    for name, value in getattr(getattr(item, "callspec", None), "params", {}).items():
        roots[f"the parameter {name}"] = value
    return roots


def _wide_fixtures(item: pytest.Item) -> dict[str, Any]:
    used = getattr(getattr(item, "_request", None), "_fixture_defs", {})
    return {name: fixture for name, fixture in used.items() if fixture.scope != "function"}
