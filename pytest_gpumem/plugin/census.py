"""Which tests exist, as apart from which were selected and which ran. Pruning is only safe with this."""

from collections.abc import Generator, Sequence
from typing import Any

import pytest

from pytest_gpumem.plugin.naming import name_of, path_of

_CENSUS = "gpumem_census"
_SELECTING = {"keyword": "-k", "markexpr": "-m", "deselect": "--deselect", "lf": "--lf", "stepwise": "--sw"}


class Census:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._names: dict[str, list[str]] = {}
        self._doubtful: set[str] = set()
        self._deselected = False

    def whole_files(self) -> dict[str, list[str]]:
        """All the tests' names, for each file that was collected whole."""
        if self._config.getoption("lf", False) or self._given_node_ids():
            return {}
        return {path: names for path, names in self._names.items() if path not in self._doubtful}

    def why_partial(self) -> str | None:
        for key, flag in _SELECTING.items():
            if self._config.getoption(key, None):
                return f"{flag} selected some tests"
        if self._deselected or self._given_node_ids():
            return "only some tests were selected"
        return None

    def _given_node_ids(self) -> bool:
        return any("::" in str(arg) for arg in self._config.args)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if (path := path_of(collector)) is not None:
            if not report.passed:
                self._doubtful.add(path)
            elif isinstance(collector, pytest.File) and type(collector).__name__ != "DoctestModule":
                self._names.setdefault(path, [])
        return report

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if (path := path_of(item)) is not None:
            self._names.setdefault(path, []).append(name_of(item))

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._deselected |= bool(items)

    def pytest_collection_finish(self) -> None:
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_CENSUS] = self.whole_files(), self._deselected

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        names, deselected = getattr(node, "workeroutput", {}).get(_CENSUS, ({}, False))
        self._names.update(names)
        self._deselected |= deselected
