"""Register the plugin's parts when, and only when, something asks for them."""

from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from pytest_gpumem.errors import GpumemError
from pytest_gpumem.plugin import options

if TYPE_CHECKING:
    from pytest_gpumem.plugin.collector import Collector
    from pytest_gpumem.plugin.runner import Runner
    from pytest_gpumem.plugin.settings import Settings

activation_key = pytest.StashKey["Activation"]()

REPORT_ATTRIBUTE = "gpumem"
"""Of a teardown report: the plain data that a Runner has for the Collector."""
WORKER_ERROR = "gpumem_error"


class Activation:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._is_worker = hasattr(config, "workerinput")
        self._every_test = False
        self._settings: Settings | None = None
        self._collector: Collector | None = None
        self._runner: Runner | None = None
        self._error: str | None = None

    def configure(self) -> None:
        config = self._config
        options.check_ini_keys(config)
        options.start_dry_run(config.option)  # on a remote worker; elsewhere it has started
        given = [option for option in options.OPTIONS if config.getoption(option.key) is not None]
        try:
            in_ini = options.parse_switch(options.ini_value(config, "gpumem"))
        except GpumemError as error:
            raise GpumemError(f"the ini key gpumem: {error}") from None
        self._every_test = config.getoption("gpumem") or in_ini or any(each.implies_gpumem for each in given)
        if self._every_test or given:
            self.settings()

    def settings(self) -> "Settings":
        if self._settings is None:
            from pytest_gpumem.plugin.settings import Settings

            self._settings = Settings(self._config, every_test=self._every_test)
        return self._settings

    def collector(self) -> "Collector":
        if self._collector is None:
            from pytest_gpumem.plugin.collector import Collector

            self._collector = Collector(self._config, self.settings())
            self._config.pluginmanager.register(self._collector, "gpumem-collector")
        return self._collector

    def runner(self) -> "Runner":
        if self._runner is None:
            from pytest_gpumem.plugin.runner import Runner
            from pytest_gpumem.plugin.workers import briefing_of

            briefing = briefing_of(self._config) if self._is_worker else self.collector().briefing()
            self._runner = Runner(self._config, self.settings(), briefing)
            self._config.pluginmanager.register(self._runner, "gpumem-runner")
        return self._runner

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if self._every_test:
            from pytest_gpumem.plugin.census import Census

            self._config.pluginmanager.register(Census(self._config), "gpumem-census")
        if self._settings is not None and not self._is_worker:
            with options.usage_errors():
                self.collector().prepare()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        marked = [item for item in session.items if _asks(item)]
        if not marked and self._settings is None:
            return
        from pytest_gpumem.plugin.markers import read_markers

        try:
            for item in marked:
                read_markers(item)
            self.runner()
        except GpumemError as error:
            if not self._is_worker:
                raise pytest.UsageError(f"gpumem: {error}") from None
            # xdist shows a worker's exception as an internal error, so the controller raises this one.
            self._config.workeroutput[WORKER_ERROR] = str(error)  # type: ignore[attr-defined]
            session.items.clear()

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """A fixture may have added the marker, or asked for ours."""
        if self._runner is None and _asks(item):
            try:
                self.runner()
            except GpumemError as error:
                raise pytest.fail.Exception(f"gpumem: {error}", pytrace=False) from None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._is_worker or (self._collector is None and not hasattr(report, REPORT_ATTRIBUTE)):
            return
        self.collector().take(report)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: object) -> None:
        self._error = self._error or getattr(node, "workeroutput", {}).get(WORKER_ERROR)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            if self._error is not None:
                raise pytest.UsageError(f"gpumem: {self._error}")


asked_key = pytest.StashKey[bool]()
"""Set on a test for which the fixture was made."""


def _asks(item: pytest.Item) -> bool:
    return (
        item.get_closest_marker("gpumem") is not None
        or "gpumem" in getattr(item, "fixturenames", ())
        or asked_key in item.stash
    )
