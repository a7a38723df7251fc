"""The hooks that measure, in the process where tests run. They write no file."""

import heapq
from collections.abc import Generator
from contextlib import ExitStack
from typing import Any

import msgspec
import pytest

from pytest_gpumem.api.findings import at_out_of_memory
from pytest_gpumem.api.project import finder_for
from pytest_gpumem.capture import randomness
from pytest_gpumem.errors import GpumemError
from pytest_gpumem.gate.baselines.store import key_of
from pytest_gpumem.gate.verdict import Figure
from pytest_gpumem.plugin.activation import REPORT_ATTRIBUTE, asked_key
from pytest_gpumem.plugin.fixture import body_key
from pytest_gpumem.plugin.honesty import Honesty, is_out_of_memory
from pytest_gpumem.plugin.machine import CPU_TENSORS, describe_machine
from pytest_gpumem.plugin.markers import read_markers
from pytest_gpumem.plugin.naming import name_of, path_of
from pytest_gpumem.plugin.settings import Settings
from pytest_gpumem.plugin.trial import Bench, Trial
from pytest_gpumem.plugin.workers import Briefing
from pytest_gpumem.report.failure import out_of_memory_text

_NAMED_LEAKERS = 3
_NOT_FAILURES = (pytest.skip.Exception, pytest.xfail.Exception, pytest.exit.Exception, KeyboardInterrupt)


class Runner:
    def __init__(self, config: pytest.Config, settings: Settings, briefing: Briefing) -> None:
        machine = briefing.machine or describe_machine(config, settings)
        if briefing.machine is None:
            briefing.baselines.check(machine.platform)
        on_cpu = machine.device.startswith(CPU_TENSORS)
        finder = finder_for(config.rootpath)
        self._bench = Bench(settings, machine, "cpu" if on_cpu else "cuda", briefing.baselines, finder)
        self._honesty = Honesty(finder) if machine.dry_run else None
        self._trial: Trial | None = None
        self._random_state: tuple[object, object] | None = None
        self._excuse: str | None = None
        """Why the dry run skipped this test."""
        self._leakers: list[tuple[int, str]] = []
        if settings.seed is not None and hasattr(config.option, "randomly_reset_seed"):
            config.option.randomly_reset_seed = False  # pytest-randomly's seed, new in each run, would win

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._drop_trial()
        self._excuse = None
        seed = self._bench.settings.seed
        if seed is not None:
            randomness.seed_all(seed)
        self._random_state = randomness.fingerprints() if seed is None else None
        if self._honesty is not None:
            self._honesty.begin(getattr(item, "fixturenames", ()))

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        with ExitStack() as contexts:
            if self._trial is not None and self._trial.body.scope.end is None:  # through getfixturevalue
                body = self._trial.body
                contexts.enter_context(body.leaving_out(body.recorder.foreign))
            if self._honesty is not None and fixturedef.scope != "function":
                contexts.enter_context(self._honesty.in_wide_fixture(fixturedef.argname))
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        trial = self._trial = self._begin(item)
        if trial is None:
            return (yield)
        try:
            try:
                returned = yield
            finally:
                del item.stash[body_key]
                trial.body.stop()
        except BaseException as error:
            if not self._excused(item, trial, error):
                raise
            returned = None
        else:
            # A unittest body returns normally whatever happens in it.
            errors = vars(item).get("_excinfo") or []
            if not self._excused(item, trial, errors[0].value if errors else None) and errors:
                return returned
            errors.clear()
        if not trial.failed_by_itself:
            if self._honesty is not None:
                trial.result.notes += self._honesty.notes(trial.body)
                self._honesty.body = None
            trial.judge_peak()
            self._fail_if_due(trial, "peak")
        if self._excuse is not None:
            self._end_as_unmeasured(trial, self._excuse)
        return returned

    def _begin(self, item: pytest.Item) -> Trial | None:
        try:
            marking = read_markers(item)
        except GpumemError as error:
            raise pytest.fail.Exception(f"gpumem: {error}", pytrace=False) from None
        wanted = marking.wanted
        if wanted is None:
            wanted = self._bench.settings.policy.uses_baselines or asked_key in item.stash
        if not wanted:
            return None
        trial = Trial(item, marking, self._bench, self._random_state)
        item.stash[body_key] = trial.body
        if self._honesty is not None:
            self._honesty.body = trial.body
        return trial

    def _excused(self, item: pytest.Item, trial: Trial, error: BaseException | None) -> bool:
        """Whether the dry run takes the blame for how the body ended. If not, an error is the test's own."""
        excuse = self._find_excuse(error) or (self._excuse if error is None else None)
        if excuse is not None:
            self._excuse = excuse
            trial.result.judged = False
            trial.result.notes.append(excuse)
            if self._honesty is not None and self._honesty.ran_away():
                trial.abandon()
        elif error is not None:
            if is_out_of_memory(error):
                self._explain_out_of_memory(item, trial)
            trial.abandon()
        return excuse is not None

    def _find_excuse(self, error: BaseException | None) -> str | None:
        if self._honesty is None or isinstance(error, _NOT_FAILURES) or type(error).__name__ == "SkipTest":
            return None
        return self._honesty.excuse(error)

    def _end_as_unmeasured(self, trial: Trial | None, excuse: str) -> None:
        policy = self._bench.settings.policy
        if policy.strict and not policy.warn:
            if trial is not None:
                trial.failed_by_gate = True
            raise pytest.fail.Exception(
                f"gpumem: strict: this test could not be measured\n{excuse}", pytrace=False
            )
        raise pytest.skip.Exception(f"gpumem {excuse}", _use_item_location=True)

    def _explain_out_of_memory(self, item: pytest.Item, trial: Trial) -> None:
        if found := at_out_of_memory(trial.body):
            device, profile, request, sites = found
            held, before = profile.figures.unreleased or 0, profile.figures.start or 0
            text = out_of_memory_text(device, request, sites, held, before, self._leakers)
            item.add_report_section("call", "gpumem", text)

    def _fail_if_due(self, trial: Trial, figure: Figure) -> None:
        if complaint := trial.complaint(figure):
            trial.failed_by_gate = True
            raise pytest.fail.Exception(complaint, pytrace=False) from None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        trial, parent = self._trial, item.parent
        if trial is None or trial.failed_by_itself:
            return (yield)
        if (
            not trial.concluded
            and parent is not None
            and (nextitem is None or parent not in nextitem.listchain())
        ):
            parent.addfinalizer(
                trial.judge_unreleased
            )  # the last added, so it runs before wider fixtures end
        try:
            returned = yield
        except BaseException:
            trial.abandon()
            raise
        trial.judge_unreleased()
        others = [each for each in item.user_properties if not each[0].startswith("gpumem_")]  # from a rerun
        item.user_properties[:] = others + trial.junit_properties()
        if trial.result.unreleased:
            self._leakers = heapq.nlargest(
                _NAMED_LEAKERS, [*self._leakers, (trial.result.unreleased, item.nodeid)]
            )
        if trial.result.judged:
            self._fail_if_due(trial, "unreleased")
        return returned

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        trial = self._trial
        in_subtest = body_key in item.stash
        by_gate = trial is not None and trial.failed_by_gate
        if call.excinfo is not None and not by_gate and (call.when != "call" or trial is None or in_subtest):
            self._excuse_outside_the_body(call)
        report = yield
        if trial is not None:
            trial.failed_by_gate = False
            if report.failed and not by_gate and self._excuse is None:
                trial.failed_by_itself = True
                if not in_subtest:
                    trial.abandon()
            if not report.passed and not in_subtest and trial.result.outcome != "failed":
                trial.result.outcome = report.outcome
        if call.when == "teardown":
            setattr(report, REPORT_ATTRIBUTE, self._payload(item, trial))
            self._drop_trial()
        return report

    def _excuse_outside_the_body(self, call: pytest.CallInfo[None]) -> None:
        """For fixtures, subtests and tests that aren't measured."""
        assert call.excinfo is not None
        if excuse := self._find_excuse(call.excinfo.value):
            self._excuse = excuse
            ending = pytest.CallInfo.from_call(lambda: self._end_as_unmeasured(None, excuse), call.when)
            call.excinfo = ending.excinfo

    def _payload(self, item: pytest.Item, trial: Trial | None) -> dict[str, Any]:
        if trial is not None and not trial.failed_by_itself:
            return trial.payload()
        bench, path, name = self._bench, path_of(item), name_of(item)
        entries = bench.baselines.file(key_of(bench.machine.platform, path)).entries if path else {}
        return {
            "machine": msgspec.to_builtins(bench.machine),
            "key": (path, name),
            "has_baseline": name in entries,
            "excuse": self._excuse,
        }

    def _drop_trial(self) -> None:
        if self._trial is not None:
            self._trial.body.close()
            self._trial = None
        if self._honesty is not None:
            self._honesty.body = None

    def pytest_unconfigure(self) -> None:
        self._drop_trial()
        if self._honesty is not None:
            self._honesty.close()
