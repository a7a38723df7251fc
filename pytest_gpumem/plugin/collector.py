"""The hooks that gather results from reports, on the controller. Only this part writes files."""

import sys
import tempfile
from typing import Any

import pytest

from pytest_gpumem.capture.hardware import torch_version
from pytest_gpumem.errors import GpumemError
from pytest_gpumem.gate.baselines.store import Store
from pytest_gpumem.gate.results import Run
from pytest_gpumem.plugin import kept_traces
from pytest_gpumem.plugin.activation import REPORT_ATTRIBUTE
from pytest_gpumem.plugin.ledger import Ledger
from pytest_gpumem.plugin.machine import CPU_TENSORS, describe_machine
from pytest_gpumem.plugin.settings import Settings
from pytest_gpumem.plugin.upkeep import Upkeep
from pytest_gpumem.plugin.workers import Briefing, has_remote_workers, send_briefing
from pytest_gpumem.report.saved import json_text, merged, write_report


class Collector:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config = config
        self._settings = settings
        self._store = Store(settings.baselines)
        self._machine: Run | None = None
        self._ledger = Ledger()
        self._run: Run | None = None
        self._next_step: str | None = None
        self._errors: list[str] = []

    def prepare(self) -> None:
        """Raise whatever is wrong before any test runs."""
        if not has_remote_workers(self._config):
            self._machine = describe_machine(self._config, self._settings)
        if self._settings.policy.uses_baselines:
            baselines = self._store.load()
            if self._machine is not None:
                baselines.check(self._machine.platform)

    def briefing(self) -> Briefing:
        return Briefing(self._machine, self._store.baselines)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        send_briefing(node, self.briefing())

    def pytest_report_header(self) -> str:
        machine = self._machine
        if machine is None:
            return "gpumem: measuring on the workers' devices"
        folder = f"{self._store.baselines.folder_name}/{machine.platform}"
        against = f", against {folder}" if self._settings.policy.uses_baselines else ""
        on = "" if machine.device.startswith(CPU_TENSORS) else "on "
        return f"gpumem: measuring {on}{machine.device}{against}"

    def take(self, report: pytest.TestReport) -> None:
        payload = getattr(report, REPORT_ATTRIBUTE, None)
        result = self._ledger.take(report, payload)
        if result is not None and payload is not None and self._settings.traces:
            try:
                if packed := payload.pop("traces", None):
                    kept_traces.unpack(packed, result, self._settings.traces)
            except GpumemError as error:
                self._errors.append(str(error))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config, settings = self._config, self._settings
        idle = any(config.getoption(name, False) for name in ("collectonly", "setuponly", "showfixtures"))
        if idle or session.exitstatus == pytest.ExitCode.USAGE_ERROR:
            return
        runs = self._ledger.runs(self._machine or Run(platform="unknown", torch=torch_version()))
        run = self._run = merged(runs)
        run.baselines = runs[0].baselines
        if settings.policy.uses_baselines:
            upkeep = Upkeep(config, settings, self._store, runs)
            self._check_something_was_measured(session, run)
            try:
                upkeep.carry_out(passed=session.exitstatus == pytest.ExitCode.OK)
            except GpumemError as error:
                self._errors.append(f"{error} {self._rescue(run)}")
            run.notes += upkeep.notes + self._ledger.notes()
            self._next_step = (
                "see the failures" if session.testsfailed and not run.tests else upkeep.next_step
            )
        if settings.policy.warn and any(result.violations for result in run.tests):
            run.notes.append("Nothing failed for its memory, because of --gpumem-warn.")
        self._write_reports(run)
        if self._errors:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def _check_something_was_measured(self, session: pytest.Session, run: Run) -> None:
        policy = self._settings.policy
        measured = [result for result in run.tests if result.peak is not None and result.judged]
        if measured and not any(result.allocations for result in measured):
            run.notes.append(f"No test allocated anything on {run.device}.")
        if policy.strict and not policy.warn and not measured:
            run.notes.append("strict: this run fails, because it measured no test.")
            if session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _rescue(self, run: Run) -> str:
        """Keep the figures of a run whose files could not be written."""
        try:
            with tempfile.NamedTemporaryFile("w", prefix="gpumem-", suffix=".json", delete=False) as file:
                file.write(json_text(run))
        except OSError:
            return "The figures are in the table."
        return f"The figures are saved; to record them, run: pytest-gpumem accept {file.name}"

    def _write_reports(self, run: Run) -> None:
        settings = self._settings
        for path, render in (
            (settings.json, json_text),
            (settings.markdown, self._markdown),
            (settings.html, _html),
        ):
            try:
                if path is not None:
                    write_report(path, render(run), append=render == self._markdown)
            except GpumemError as error:
                self._errors.append(f"{error} {self._rescue(run)}" if render is json_text else str(error))

    def _markdown(self, run: Run) -> str:
        from pytest_gpumem.report.markdown import markdown_text

        return markdown_text(run, self._settings.top, self._next_step)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        run = self._run
        if run is None or not (run.tests or self._settings.policy.uses_baselines):
            return
        from pytest_gpumem.report.terminal import summary_lines

        terminalreporter.write_sep("=", "gpumem")
        width = self._config.get_terminal_writer().fullwidth
        for text, colour, bold in summary_lines(run, self._settings.top, width, self._next_step):
            terminalreporter.write_line(text, bold=bold, **({colour: True} if colour else {}))

    def pytest_unconfigure(self) -> None:
        """On stderr, as a usage error is, so that it shows with no summary too."""
        for error in dict.fromkeys(self._errors):
            print(f"ERROR: gpumem: {error}", file=sys.stderr)


def _html(run: Run) -> str:
    from pytest_gpumem.report.html import run_page

    return run_page(run)
