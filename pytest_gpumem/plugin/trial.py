"""One measured test, from the start of its body to its verdict."""

import os
import shlex
from typing import Any, NamedTuple

import msgspec
import pytest

from pytest_gpumem.analysis.excerpt import excerpt
from pytest_gpumem.analysis.sites import SiteFinder
from pytest_gpumem.api import findings
from pytest_gpumem.api.body import Body
from pytest_gpumem.capture import randomness
from pytest_gpumem.capture.hardware import cpu_threads
from pytest_gpumem.capture.recorder import DeviceKind, Wishes
from pytest_gpumem.gate.baselines.store import Baselines, key_of
from pytest_gpumem.gate.changes import updated
from pytest_gpumem.gate.hints import find_hints
from pytest_gpumem.gate.results import Budgets, Result, Run
from pytest_gpumem.gate.verdict import Figure, find_status
from pytest_gpumem.plugin import kept_traces, references
from pytest_gpumem.plugin.markers import Marking
from pytest_gpumem.plugin.naming import name_of, path_of
from pytest_gpumem.plugin.settings import Settings
from pytest_gpumem.report.failure import failure_text, objection_text

_REPEATED_OPTIONS = ("dry-run", "device", "platform", "baselines", "seed", "tolerance")


class Bench(NamedTuple):
    """What all of a process's trials share."""

    settings: Settings
    machine: Run
    kind: DeviceKind
    baselines: Baselines
    finder: SiteFinder


class Trial:
    def __init__(
        self, item: pytest.Item, marking: Marking, bench: Bench, random_state: tuple[object, object] | None
    ) -> None:
        self._item = item
        self._bench = bench
        self._random_state = random_state
        settings, machine = bench.settings, bench.machine
        limits = settings.limits._replace(**marking.keywords)
        self._marked_peak = marking.keywords.get("max_peak") is not None
        path, name = path_of(item), name_of(item)
        compared = settings.policy.uses_baselines and path is not None
        self._policy = settings.policy._replace(uses_baselines=compared)
        self._stored = bench.baselines.file(key_of(machine.platform, path or "")) if compared else None
        self.result = Result(
            nodeid=item.nodeid,
            status="unmeasured",
            path=path,
            name=name,
            platform=machine.platform,
            baseline=self._stored.entries.get(name) if self._stored else None,
            tolerance=limits.tolerance.text,
            budgets=Budgets(limits.max_peak, limits.max_leak),
        )
        if settings.policy.uses_baselines and path is None:
            self.result.notes.append("no baseline: the test's file is outside the rootdir")
        if bench.kind == "cpu" and machine.threads is None:
            machine.threads = cpu_threads()
        self.failed_by_itself = False
        self.failed_by_gate = False
        self.concluded = False
        self._traces: dict[str, str] | None = None
        self._loan = references.Loan(item)
        ignore = tuple(dict.fromkeys(settings.limits.ignore + limits.ignore))
        wishes = Wishes(bench.finder.is_users, bool(ignore), settings.operators, machine.dry_run is None)
        self.body = Body(bench.kind, wishes, bench.finder, ignore)

    def judge_peak(self) -> None:
        """After the body. If nothing survives it, all is known now."""
        result = self.result
        if not result.judged or not self.body.scope.has_survivors():
            self._conclude()
        else:
            self._judge(settled=False)
        if self._marked_peak and result.allocations == 0 and result.judged:
            text = f"has a max_peak and allocated nothing on {self._bench.machine.device}"
            result.notes.append(f"{text}; did its work run somewhere else?")
            if not self._policy.strict:
                self._item.warn(pytest.PytestWarning(f"gpumem: {result.name} {text}"))

    def judge_unreleased(self) -> None:
        """After the function-scoped fixtures are gone, and before any wider one is."""
        if not self.concluded:
            self.body.scope.settle(self._loan.take)
            self._loan.give_back()
            self._conclude()

    def abandon(self) -> None:
        """The test failed or skipped by itself."""
        self.failed_by_itself = self.concluded = True
        self.body.close()

    def _judge(self, *, settled: bool) -> None:
        result, settings, policy = self.result, self._bench.settings, self._policy
        findings.take_figures(result, self.body, settled=settled)
        result.status = find_status(result, uses_baselines=policy.uses_baselines)
        reported = settled and (settings.json or settings.html or settings.traces)
        recorded = settled and (policy.update or policy.ratchet) and updated(result, result.baseline)
        if result.violations or reported or recorded:
            findings.take_sites(result, self.body)
        if any(violation.figure == "unreleased" for violation in result.violations) and not policy.update:
            findings.take_holders(result, self.body, references.holder_roots(self._item))
        if result.violations:
            drew = self._random_state is not None and randomness.drew_since(self._random_state)
            result.hints = find_hints(result, self._stored, self._bench.machine, drew_unseeded=drew)

    def _conclude(self) -> None:
        result, settings, body = self.result, self._bench.settings, self.body
        self.concluded = True
        try:
            self._judge(settled=result.judged)
        finally:
            body.close()
        if not result.judged:
            result.unreleased = result.unreleased_count = None
            for device in result.devices.values():
                device.unreleased = device.unreleased_count = None
        elif result.allocations:
            if settings.html or (settings.json and (settings.operators or result.violations)):
                findings.take_picture(result, body)
            if settings.traces:
                self._traces = kept_traces.pack(excerpt(findings.finished_trace(body), body.scope.profiles()))

    def complaint(self, figure: Figure) -> str | None:
        """The text with which the gate fails this phase, if it does."""
        result, policy = self.result, self._policy
        if policy.warn or self.failed_by_itself:
            return None
        if violations := policy.failing(result, figure):
            return failure_text(result, violations, self._update_command())
        if objection := policy.objection(result, figure, marked_peak=self._marked_peak):
            return objection_text(result, objection, self._update_command())
        return None

    def _update_command(self) -> str:
        config = self._item.config
        given = {name: config.getoption(f"--gpumem-{name}") for name in _REPEATED_OPTIONS}
        given["dry-run"] = self._bench.machine.dry_run
        options = [f"--gpumem-{name}={value}" for name, value in given.items() if value is not None]
        try:
            file = os.path.relpath(self._item.path, config.invocation_params.dir)
        except ValueError:  # another drive
            file = str(self._item.path)
        return shlex.join(["pytest", "--gpumem-update", *options, f"{file}::{self.result.name}"])

    def junit_properties(self) -> list[tuple[str, object]]:
        result = self.result
        figures = {
            name: getattr(result, name)
            for name in ("peak", "unreleased", "allocations", "status", "platform")
        }
        if result.baseline is not None:
            figures["baseline_peak"] = result.baseline.peak
        if self._bench.machine.dry_run is not None:
            figures["dry_run"] = self._bench.machine.dry_run
        return [(f"gpumem_{name}", "?" if value is None else value) for name, value in figures.items()]

    def payload(self) -> dict[str, Any]:
        """Plain data for the Collector, which may be on another machine."""
        payload = {"machine": msgspec.to_builtins(self._bench.machine), "traces": self._traces}
        return {**payload, "result": msgspec.to_builtins(self.result)}
