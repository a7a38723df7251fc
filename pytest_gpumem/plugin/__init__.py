"""The pytest plugin. The only code that imports pytest.

Every pytest run imports this module. It registers the other parts when, and only when, something asks.
"""

import os
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from pytest_gpumem.errors import GpumemError, about
from pytest_gpumem.plugin import options
from pytest_gpumem.plugin.keys import REPORT_ATTRIBUTE, asked_key, gate_failure

if TYPE_CHECKING:
    from pytest_gpumem.measuring.children import Channel
    from pytest_gpumem.plugin.context import Hardware
    from pytest_gpumem.plugin.fixture import GpumemFixture
    from pytest_gpumem.plugin.measuring import MeasuringPlugin
    from pytest_gpumem.plugin.reporting import ReportPlugin
    from pytest_gpumem.plugin.settings import Settings

_WORKER_ERROR = "gpumem_error"
_ACTIVATION = "gpumem-activation"
_channel_key: "pytest.StashKey[Channel | None]" = pytest.StashKey()
_environment_key = pytest.StashKey[dict[str, str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, args: list[str]
) -> Generator[None, None, None]:
    """A dry run must start before a conftest, or another plugin's hook, imports torch."""
    with options.usage_errors():
        options.check_arguments(args, early_config.invocation_params.dir)
        options.start_dry_run(early_config, early_config.known_args_namespace)
        early_config.stash[_environment_key] = dict(os.environ)
        if _has_any_option(early_config):
            _open_channel(early_config)  # a conftest may start children as it is imported
    return (yield)


def _has_any_option(config: pytest.Config) -> bool:
    given = vars(config.known_args_namespace)
    flags = (value for name, value in given.items() if name.startswith("gpumem"))
    return not given.get("no_gpumem") and bool(any(flags) or options.ini_value(config, "gpumem"))


def _open_channel(config: pytest.Config) -> "Channel | None":
    if _channel_key not in config.stash:
        from pytest_gpumem.measuring.children import open_channel

        channel = config.stash[_channel_key] = open_channel(str(config.rootpath))
        if channel is not None:
            config.add_cleanup(channel.close)
    return config.stash[_channel_key]


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "gpumem(max_peak=, max_leak=, fits=, tolerance=, ignore=): measure this test's GPU memory and "
        "hold it to these budgets; gpumem(False) leaves it alone",
    )
    if not config.getoption("no_gpumem") and not config.getoption("help"):
        with options.usage_errors():
            config.pluginmanager.register(Activation(config), _ACTIVATION)


@pytest.fixture
def gpumem(request: pytest.FixtureRequest) -> "GpumemFixture":
    """Regions, exclusions and growth checks. Asking for this fixture is enough to have a test measured."""
    from pytest_gpumem.plugin.fixture import GpumemFixture

    request.node.stash[asked_key] = True
    return GpumemFixture(request.node if request.config.pluginmanager.has_plugin(_ACTIVATION) else None)


class Activation:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._is_worker = hasattr(config, "workerinput")
        self._settings: Settings | None = None
        self._reporting: ReportPlugin | None = None
        self._measuring: MeasuringPlugin | None = None
        self._error: str | None = None
        if not config.getoption("revision_order", None):  # an old ini file is past mending
            options.check_ini_keys(config)
        options.start_dry_run(config, config.option)  # on a remote worker; elsewhere it has started
        given = [option for option in options.OPTIONS if config.getoption(option.key) is not None]
        with about("the ini key gpumem"):
            in_ini = options.parse_switch(options.ini_value(config, "gpumem"))
        self._every_test = config.getoption("gpumem") or in_ini or any(each.implies_gpumem for each in given)
        self._has_options = bool((self._every_test or given) and self._read_settings())

    def _read_settings(self) -> "Settings":
        """Not a property: pytest 8.0 would evaluate it as it looks for fixtures."""
        if self._settings is None:
            from pytest_gpumem.plugin.settings import Settings

            self._settings = Settings(self._config, every_test=self._every_test)
            if self._settings.debug:
                from pytest_gpumem.plugin.debug import log_to_stderr

                log_to_stderr(self._config)
        return self._settings

    def _start_reporting(self) -> "ReportPlugin":
        if self._reporting is None:
            from pytest_gpumem.plugin.reporting import ReportPlugin

            self._reporting = ReportPlugin(self._config, self._read_settings())
            self._config.pluginmanager.register(self._reporting, "gpumem-reporting")
        return self._reporting

    def _start_against(self) -> None:
        config, settings = self._config, self._read_settings()
        if settings.against and not config.getoption("revision_plan", None):
            from pytest_gpumem.plugin.against import AgainstPlugin
            from pytest_gpumem.plugin.baselines import AGAINST

            environment = config.stash.get(_environment_key, os.environ)
            plugin = AgainstPlugin(config, settings, environment, self._start_reporting().for_tests)
            config.pluginmanager.register(plugin, AGAINST)

    def _start_measuring(self) -> "MeasuringPlugin":
        """This imports, binds and patches all that a test will need, so it comes before any fixture."""
        if self._measuring is None:
            from pytest_gpumem.plugin.context import Hardware, RunContext, received_by_worker
            from pytest_gpumem.plugin.dry_run import DryRunPlugin
            from pytest_gpumem.plugin.measuring import MeasuringPlugin

            config = self._config
            given = received_by_worker(config) if self._is_worker else self._start_reporting().for_tests()
            context = RunContext(config, self._read_settings(), *given)
            self._watch_children(Hardware(context.kind, context.run))
            self._measuring = MeasuringPlugin(context)
            config.pluginmanager.register(self._measuring, "gpumem-measuring")
            if context.run.dry_run:  # registered later, so that its wrappers are the inner ones
                so_far = self._reporting.summary_so_far if self._reporting else list
                config.pluginmanager.register(DryRunPlugin(context, so_far), "gpumem-dry-run")
        return self._measuring

    def _watch_children(self, hardware: "Hardware | None") -> None:
        if hardware is not None and (channel := _open_channel(self._config)):
            channel.start(hardware.kind, on_a_gpu=hardware.kind == "cuda" and hardware.run.dry_run is None)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if self._every_test:
            from pytest_gpumem.plugin.baselines import COLLECTED_TESTS, CollectedTests

            self._config.pluginmanager.register(CollectedTests(self._config), COLLECTED_TESTS)
        if self._has_options and not self._is_worker:
            with options.usage_errors():
                self._start_against()
                self._start_reporting().prepare()
                # Under xdist, children are each worker's business.
                if self._config.getoption("dist", "no") == "no":
                    self._watch_children(self._start_reporting().for_tests()[0])
                elif channel := self._config.stash.get(_channel_key, None):
                    channel.close()
        elif self._has_options:
            from pytest_gpumem.plugin.context import received_by_worker

            self._watch_children(received_by_worker(self._config)[0])

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        marked = [item for item in session.items if _asks(item)]
        if not marked and not (self._has_options and session.items):
            return
        from pytest_gpumem.plugin.settings import read_markers

        try:
            fits = [read_markers(item).keywords.get("fits") for item in marked]
            if not self._config.getoption("collectonly"):
                self._start_measuring().fixtures.are_measured |= any(fits)
        except GpumemError as error:
            if not self._is_worker:
                raise pytest.UsageError(f"gpumem: {error}") from None
            # xdist shows a worker's exception as an internal error, so the controller raises this one.
            self._config.workeroutput[_WORKER_ERROR] = str(error)  # type: ignore[attr-defined]
            session.items.clear()

    def _start_late(self, item: pytest.Item) -> "MeasuringPlugin | None":
        if self._measuring is not None or not _asks(item):
            return None
        try:
            return self._start_measuring()
        except GpumemError as error:
            raise gate_failure(f"gpumem: {error}") from None

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """A fixture may have added the marker, or asked for ours."""
        if measuring := self._start_late(item):
            measuring.test_for(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        """So may the body, too late."""
        __tracebackhide__ = True
        returned = yield
        if measuring := self._start_late(item):
            measuring.test_for(item).end_body(None)
        return returned

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not self._is_worker and (self._reporting is not None or hasattr(report, REPORT_ATTRIBUTE)):
            self._start_reporting().take(report)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: object) -> None:
        self._error = self._error or getattr(node, "workeroutput", {}).get(_WORKER_ERROR)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            if self._error is not None:
                raise pytest.UsageError(f"gpumem: {self._error}")


def _asks(item: pytest.Item) -> bool:
    return (
        item.get_closest_marker("gpumem") is not None
        or "gpumem" in getattr(item, "fixturenames", ())
        or asked_key in item.stash
    )
