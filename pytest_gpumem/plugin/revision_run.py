"""Loaded with -p into each pytest that `revisions/` starts: one lists today's tests, and one runs them."""

import json
import os
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import msgspec
import pytest

from pytest_gpumem.plugin.keys import name_of, path_of, todays_name_key
from pytest_gpumem.plugin.options import OPTIONS, usage_errors
from pytest_gpumem.revisions.plan import Ending, Order, key_of_test

# By their names in config.option. Those of plugins that aren't installed are passed over.
_NO_OUTPUT = {
    **dict.fromkeys(("xmlpath", "htmlpath", "report_log", "allure_report_dir", "pastebin", "debug")),
    **dict.fromkeys(("json_report", "benchmark_json", "benchmark_save", "benchmark_autosave")),
    **dict.fromkeys(("store_durations", "update_snapshots", "cacheclear", "usepdb", "trace", "looponfail")),
    "log_file": os.devnull,
    "color": "no",
}
_RUN_THEM_ALL = {
    **dict.fromkeys(("maxfail", "lf", "stepwise", "stepwise_skip", "pyargs", "testmon", "no_gpumem")),
    "continue_on_collection_errors": True,
}
_LONGEST_REASON = 200


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--revision-plan", help="write what would run to this file")
    parser.addoption("--revision-order", help="run what this file says")


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    vars(early_config.known_args_namespace)["cov_source"] = []  # pytest-cov starts this early
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    """Before any plugin is configured, and after the revision's own `addopts` have been read."""
    values: dict[str, object] = {**_NO_OUTPUT}
    if file := config.getoption("revision_order"):
        order = msgspec.convert(json.loads(Path(file).read_bytes()), Order)
        given = {setting.partition("=")[0] for setting in order.settings}
        values |= {**_RUN_THEM_ALL, **{option.key: None for option in OPTIONS if option.flag not in given}}
        values |= {} if order.seed is None else {"randomly_seed": order.seed}
        config.args = order.paths
        config.pluginmanager.register(OrderedRun(config, order))
    for name, value in values.items():
        if hasattr(config.option, name):
            setattr(config.option, name, value)
    return (yield)


def pytest_sessionstart(session: pytest.Session) -> None:
    if session.config.getoption("revision_plan") and hasattr(session.config, "cache"):
        vars(session.config.cache)["set"] = lambda key, value: None  # it is the user's, and --lf reads it


def pytest_sessionfinish(session: pytest.Session) -> None:
    config, file = session.config, session.config.getoption("revision_plan")
    may_go_on = config.getoption("continue_on_collection_errors") and session.exitstatus == 1
    if file and (may_go_on or session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)):
        from pytest_gpumem.plugin.against import plan_of
        from pytest_gpumem.plugin.context import find_hardware
        from pytest_gpumem.plugin.settings import Settings

        with usage_errors():
            settings = Settings(config, every_test=True)
            plan = plan_of(config, session.items, settings, find_hardware(config, settings).run)
        Path(file).write_text(json.dumps(msgspec.to_builtins(plan)))


class OrderedRun:
    """The tests that were selected today, in their order, whatever would be selected at this revision."""

    def __init__(self, config: pytest.Config, order: Order) -> None:
        self._config, self._order = config, order
        files = {
            config.rootpath / test.partition("::")[0] for test in (*order.tests, *order.old_names.values())
        }
        self._needed = {path for file in files for path in (file, *file.parents)}
        self._endings: dict[str, Ending] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool:
        return collection_path not in self._needed

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        collected = list(items)
        yield
        by_key = {key_of_test(path_of(item), name_of(item)): item for item in (*collected, *items)}
        for test, old_name in self._order.old_names.items():
            if test not in by_key and old_name in by_key:
                by_key[test] = by_key.pop(old_name)
                path, _, name = test.partition("::")
                by_key[test].stash[todays_name_key] = path, name
        items[:] = [by_key[test] for test in dict.fromkeys(self._order.tests) if test in by_key]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report, root = (yield), self._config.rootpath
        files = (
            Path(entry.path) for entry in (call.excinfo.traceback if report.failed and call.excinfo else ())
        )
        own = [file for file in files if file.is_relative_to(root) and "site-packages" not in file.parts]
        report.revision_raised_in = str(own[-1].relative_to(root)) if own else ""
        if report.failed and call.excinfo and call.excinfo.errisinstance(AssertionError):
            report.revision_asserted_after = _functions_reached(item)
        report.revision_key = key_of_test(path_of(item), name_of(item))
        if todays_name_key in item.stash:
            report.revision_old_name = self._order.old_names[report.revision_key]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        key = getattr(report, "revision_key", report.nodeid)
        if report.failed or report.skipped:
            if key not in self._endings or self._endings[key].outcome == "passed":
                ending = self._endings[key] = Ending(report.outcome, _reason(report)[:_LONGEST_REASON])
                ending.raised_in = getattr(report, "revision_raised_in", "")
                ending.asserted_after = getattr(report, "revision_asserted_after", [])
        elif report.when == "call":
            self._endings.setdefault(key, Ending("passed"))
        if key in self._endings:
            self._endings[key].old_name = getattr(report, "revision_old_name", None)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.pytest_runtest_logreport(report)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        if record_imports := getattr(sys.modules.get("sitecustomize"), "record_imports", None):
            record_imports()  # some suites leave by os._exit
        if not hasattr(self._config, "workerinput"):
            for test, old_name in self._order.old_names.items():  # its old file may have failed to import
                if ending := self._endings.get(old_name.partition("::")[0]):
                    self._endings.setdefault(test, ending)
            Path(self._order.endings_file).write_text(json.dumps(msgspec.to_builtins(self._endings)))


def _functions_reached(item: pytest.Item) -> list[str]:
    from pytest_gpumem.plugin.measured_test import test_key  # not before a dry run has started

    body = item.stash[test_key].body if test_key in item.stash else None
    return list(body.part.functions().by_name) if body and not body.is_running else []


def _reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    if hasattr(report, "wasxfail"):
        return "xfail"
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped").removeprefix(": ")
    if crash := getattr(report.longrepr, "reprcrash", None):
        return str(crash.message).partition("\n")[0]
    return report.longreprtext.strip().rpartition("\n")[2].removeprefix("E ").strip()
