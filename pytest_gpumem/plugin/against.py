"""`--gpumem-against`: the baselines come from a run of the selected tests at another revision."""

import os
import secrets
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path

import pytest
from msgspec.structs import replace

from pytest_gpumem.capture import randomness
from pytest_gpumem.errors import GpumemError, about, first_few
from pytest_gpumem.gate.baselines.reading import Origin
from pytest_gpumem.gate.baselines.store import Baselines, key_of
from pytest_gpumem.gate.baselines.writing import render
from pytest_gpumem.gate.changes import recordable, updated
from pytest_gpumem.gate.formats import Entry, parts_of
from pytest_gpumem.gate.results import Budgets, Result, Run
from pytest_gpumem.measuring.measured import Functions
from pytest_gpumem.measuring.project import finder_for
from pytest_gpumem.plugin import options
from pytest_gpumem.plugin.baselines import BaselineUpdate
from pytest_gpumem.plugin.context import (
    Hardware,
    absences_key,
    against_key,
    edited_key,
    has_remote_workers,
    renames_key,
)
from pytest_gpumem.plugin.keys import name_of, path_of
from pytest_gpumem.plugin.settings import Settings
from pytest_gpumem.report.causes import count_of
from pytest_gpumem.revisions.changed_functions import ChangedFunction, changed_functions
from pytest_gpumem.revisions.differences import absences, entries_of
from pytest_gpumem.revisions.git import Repository
from pytest_gpumem.revisions.plan import Plan, Revision, key_of_test
from pytest_gpumem.revisions.running import Runner, collect_plan

_CHANGE_THE_FIGURES = (
    "device",
    "platform",
    "seed",
    "tolerance",
    "values",
    "world-size",
    "dry-run",
    "default-device",
)
_NAMED_FUNCTIONS = 10
_IDLE = ("collectonly", "setuponly", "showfixtures")


class AgainstPlugin:
    """On the controller. The base runs first, and has ended before any test here begins."""

    def __init__(
        self,
        config: pytest.Config,
        settings: Settings,
        environment: Mapping[str, str],
        for_tests: Callable[[], tuple[Hardware | None, Baselines]],
    ) -> None:
        """`environment` is from before today's conftests could change it."""
        assert settings.against is not None
        self._config, self._settings = config, settings
        self._for_tests = for_tests
        self._has_run = False
        self._tests: list[str] = []
        self._changed: set[str] = set()
        self._changed_functions: list[ChangedFunction] = []
        self._edited_tests: set[str] = set()
        self._mended: set[str] = set()
        self._unbuilt: str | None = None
        if has_remote_workers(config):
            raise GpumemError("--gpumem-against can't reach remote workers. Use -n, or committed baselines.")
        with about("--gpumem-against"):
            self._repository = Repository(config.rootpath)
            self._base = self._repository.merge_base(settings.against)
        config.stash[against_key] = self._base.words
        # Workers and the base's run both find it in their environment.
        shared = {randomness.SHARED_SEED: str(secrets.randbits(32))}
        self._environment = {**environment, **shared}
        os.environ.update(shared)

    def pytest_unconfigure(self) -> None:
        os.environ.pop(randomness.SHARED_SEED, None)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self) -> None:
        """Workers get their baselines as they start, and this process collects nothing."""
        started = self._config.invocation_params
        with options.usage_errors():
            args, is_on_path = list(map(str, started.args)), _is_on_path(started.dir)
            self._measure(collect_plan(args, started.dir, self._environment, folder_is_on_path=is_on_path))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        config, hardware = self._config, self._for_tests()[0]
        will_stop = session.testsfailed and not config.getoption("continue_on_collection_errors")
        if hardware and not (self._has_run or will_stop or any(config.getoption(each, 0) for each in _IDLE)):
            with options.usage_errors():
                self._measure(plan_of(config, session.items, self._settings, hardware.run))
        return (yield)

    def _measure(self, plan: Plan) -> None:
        self._has_run, self._tests, base = True, plan.tests, self._base
        if not plan.tests:
            return
        plan.seed = _random_seed(self._config, self._settings)  # under xdist, the plan has another process's
        revision = self._run_base(plan)
        entries = entries_of(revision.run)
        absent = absences(plan.tests, revision, base.words)
        failures = [f"{test} {each.text}" for test, each in absent.items() if each.kind == "failed"]
        if failures and not entries:
            raise GpumemError(
                f"no test could be measured at {base.words}, so there is nothing to compare with. "
                f"Select tests that pass there, or name another revision. For one, {failures[0]}"
            )
        self._config.stash[absences_key] = {test: tuple(each) for test, each in absent.items()}
        self._config.stash[renames_key] = {
            test: ending.old_name for test, ending in revision.endings.items() if ending.old_name
        }
        self._changed, self._unbuilt = self._repository.changed_since(base.id), revision.unbuilt
        finder = finder_for(str(self._config.rootpath))
        self._changed_functions = list(changed_functions(self._repository, base.id, self._changed, finder))
        edited = self._config.stash[edited_key] = [function.name for function in self._changed_functions]
        self._mended = {
            test
            for test, each in revision.endings.items()
            if (each.raised_in and self._has_changed(each.raised_in)) or set(edited) & {*each.asserted_after}
        }
        self._leave_out_functions_of_edited_tests(entries, revision.run)
        self._install(entries, revision.run)

    def _run_base(self, plan: Plan) -> Revision:
        """A test that fails gets a second run. A chance failure would fail today's, or pass for mended."""
        self._say(f"running the selected tests at {self._base.words} first")
        first = Runner(self._repository, plan, self._environment).measure(self._base, self._say)
        failed = [test for test, each in first.endings.items() if each.outcome == "failed"]
        if again := [test for test in failed if test in plan.tests]:
            self._say(f"running the {len(again)} that failed there once more")
            runner = Runner(self._repository, replace(plan, tests=again), self._environment)
            second = runner.measure(self._base, self._say)
            first.run.tests += second.run.tests
            first.endings |= second.endings
        return first

    def _leave_out_functions_of_edited_tests(self, entries: Mapping[str, Entry], run: Run) -> None:
        """Such a test may call other functions now, or call them more often, and that is no regression."""
        changed = set(self._config.stash[edited_key])
        for result in recordable(run.tests):
            if not changed.isdisjoint(Functions(result.functions, result.allocated or 0).outermost):
                self._edited_tests.add(test := key_of_test(result.path, result.name))
                entries[test].allocated, entries[test].functions = None, {}

    def _install(self, entries: Mapping[str, Entry], run: Run) -> None:
        by_file: defaultdict[str, dict[str, Entry]] = defaultdict(dict)
        for test, entry in entries.items():
            path, _, name = test.partition("::")
            by_file[key_of(run.platform, path)][name] = entry
        baselines, origin = self._for_tests()[1], Origin(run.torch, run.threads, run.plugin, run.card)
        for key, in_file in by_file.items():
            baselines.refresh(key, render(in_file, origin).encode())
        baselines.check(run.platform)

    def conclude(self, runs: Sequence[Run]) -> BaselineUpdate:
        notes, failures, words = [], [], self._base.words
        if self._tests and not self._changed:
            notes.append(f"Nothing has changed since {words}: it is compared with itself.")
        if self._unbuilt:
            notes.append(self._unbuilt)
            failures.append(
                "compiled code has changed, and was not compared. "
                "Check it with committed baselines, or let it in with --gpumem-warn"
            )
        results = [result for run in runs for result in run.tests]
        absent = self._config.stash.get(absences_key, {})
        keys = (key_of_test(result.path, result.name) for result in results if result.judged)
        if kinds := Counter(absent[key][0] for key in keys if key in absent):
            counted = ", ".join(f"{count} {kind}" for kind, count in sorted(kinds.items()))
            notes.append(f"Not compared with {words}: {counted.replace('failed', 'failed there')}.")
        if unchecked := [f"{test} {absent[test][1]}" for test in sorted(self._unchecked(results, absent))]:
            more = f" (and {len(unchecked) - 1} more)" if len(unchecked) > 1 else ""
            failures.append(
                f"a test could not be compared: {unchecked[0]}{more}. Run again if that was by chance. "
                "Otherwise give it a budget, list it in gpumem_unmeasurable, or pass --gpumem-warn"
            )
        if (self._tests or results) and all(result.baseline is None for result in recordable(results)):
            failures.append(f"it compared no test with {words}. Select some that run on both sides")
        if self._edited_tests:
            tests = count_of(self._edited_tests)
            notes.append(
                f"{tests} edited since {words}, so compared as a whole and not function by function."
            )
        not_reached = self._functions_not_reached(results)
        if shown := first_few(not_reached, _NAMED_FUNCTIONS):
            why = "no test that was compared function by function allocated in them"
            notes.append(f"Changed but not checked, since {why}: {shown}.")
        return BaselineUpdate(notes, failures=failures, unchecked_functions=not_reached)

    def _functions_not_reached(self, results: list[Result]) -> list[str]:
        """Those that have changed and use tensors, outside the test files."""
        compared = (
            result
            for result in results
            if result.judged
            and result.baseline
            and key_of_test(result.path, result.name) not in self._edited_tests
        )
        parts = (part for result in compared for part in parts_of(result).values())
        reached = {name for part in parts if part.functions for name in part.functions.by_name}
        test_files = [*self._config.getini("python_files"), "conftest.py"]
        names = (
            function.name
            for function in self._changed_functions
            if function.uses_tensors and not any(map(Path(function.path).match, test_files))
        )
        return [name for name in dict.fromkeys(names) if name not in reached]

    def _unchecked(self, results: list[Result], absent: Mapping[str, tuple[str, ...]]) -> Iterator[str]:
        """List the tests that allocate, are not new, and are held to nothing."""
        for result in recordable(results):
            test = key_of_test(result.path, result.name)
            if test not in absent or absent[test][0] == "new" or updated(result, None) is None:
                continue
            # One that this change turns on or mends is as good as new. Another may have lacked its data.
            is_turned_on = absent[test][0] == "skipped" and self._has_changed(str(result.path))
            is_listed = any(map(self._settings.unmeasurable.fullmatch, (result.nodeid, test)))
            if not (is_turned_on or test in self._mended or is_listed) and result.budgets == Budgets():
                yield test

    def _has_changed(self, path: str) -> bool:
        file = os.path.relpath((self._config.rootpath / path).resolve(), self._repository.top)
        return Path(file).as_posix() in self._changed

    def _say(self, text: str) -> None:
        if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
            terminal.write_line(f"gpumem: {text}")
            terminal.flush()


def plan_of(config: pytest.Config, items: Sequence[pytest.Item], settings: Settings, head: Run) -> Plan:
    folder = config.invocation_params.dir
    paths = {arg: os.path.abspath(folder / arg.partition("::")[0]) for arg in config.args}
    given = {arg: path for arg, path in paths.items() if os.path.exists(path)}
    if len(given) < len(paths):  # --pyargs
        given |= {str(item.path): str(item.path) for item in items}
    return Plan(
        rootdir=str(config.rootpath),
        folder=str(folder),
        folder_is_on_path=_is_on_path(folder),
        args=list(_without_our_options(list(map(str, config.invocation_params.args)))),
        given=given,
        tests=[key_of_test(path, name_of(item)) for item in items if (path := path_of(item)) is not None],
        settings=list(_settings_as_arguments(config, settings)),
        seed=_random_seed(config, settings),
        head=head,
    )


def _random_seed(config: pytest.Config, settings: Settings) -> int | None:
    seed = config.getoption("randomly_seed", None)
    return seed if settings.seed is None and isinstance(seed, int) else None


def _is_on_path(folder: Path) -> bool:
    """Not by a conftest or the ini file, which the revision has its own of."""
    by_module = getattr(sys.modules.get("__main__"), "__spec__", None) is not None
    return "" in sys.path or (by_module and str(folder) in sys.path)


def _without_our_options(args: list[str]) -> Iterator[str]:
    flags = {"--gpumem": False, **{option.flag: bool(option.metavar) for option in options.OPTIONS}}
    remaining = iter(args)
    for arg in remaining:
        if flags.get(arg):
            next(remaining, None)
        elif arg.partition("=")[0] not in flags and arg != "--cache-clear":
            yield arg


def _settings_as_arguments(config: pytest.Config, settings: Settings) -> Iterator[str]:
    for option in options.OPTIONS:
        value = config.getoption(option.key)
        if option.has_ini_key:
            value = options.ini_value(config, option.key) if value is None else value
            yield f"--override-ini={option.key}={'' if option.metavar else 'false'}"
        if value is not None and option.name in _CHANGE_THE_FIGURES:
            yield f"{option.flag}={value}" if option.metavar else option.flag
    yield from ("--override-ini=gpumem=true", "--override-ini=gpumem_unmeasurable=")
    yield "--override-ini=gpumem_ignore=" + "\n".join(settings.limits.ignore)
    if hasattr(config, "cache"):
        yield "--override-ini=cache_dir=.pytest_cache"
