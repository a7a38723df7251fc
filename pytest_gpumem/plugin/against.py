"""`--gpumem-against`: the baselines come from a run of the selected tests at another revision."""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path

import pytest

from pytest_gpumem.errors import GpumemError
from pytest_gpumem.gate.baselines.reading import Origin
from pytest_gpumem.gate.baselines.store import Baselines, key_of
from pytest_gpumem.gate.baselines.writing import render
from pytest_gpumem.gate.results import Entry, Run
from pytest_gpumem.plugin import options
from pytest_gpumem.plugin.context import Hardware, absences_key, against_key, has_remote_workers
from pytest_gpumem.plugin.keys import name_of, path_of
from pytest_gpumem.plugin.settings import Settings
from pytest_gpumem.revisions.differences import absences, entries_of, unbuilt_changes
from pytest_gpumem.revisions.git import Repository
from pytest_gpumem.revisions.plan import Plan, Revision, key_of_test
from pytest_gpumem.revisions.running import Runner, collect_plan

_CHANGE_THE_FIGURES = ("device", "platform", "seed", "tolerance", "values", "world-size", "dry-run")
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
        self._environment, self._for_tests = environment, for_tests
        self._has_run = False
        self._notes: list[str] = []
        self._doubts: list[str] = []
        if has_remote_workers(config):
            raise GpumemError("--gpumem-against can't reach remote workers. Use -n, or committed baselines.")
        try:
            self._repository = Repository(config.rootpath)
            self._base = self._repository.merge_base(settings.against)
        except GpumemError as error:
            raise GpumemError(f"--gpumem-against: {error}") from None
        config.stash[against_key] = self._base.words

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
        self._has_run, base = True, self._base
        if not plan.tests:
            return
        plan.seed = _random_seed(self._config, self._settings)  # under xdist, the plan has another process's
        use_cache = not self._config.getoption("cacheclear", False)
        runner = Runner(self._repository, plan, self._environment, use_cache=use_cache)
        revision = runner.measure(base, self._say)
        entries = entries_of(revision.run)
        absent = absences(plan.tests, revision, base.words)
        failures = [f"{test} {each.text}" for test, each in absent.items() if each.kind == "failed"]
        if failures and not entries:
            raise GpumemError(
                f"no test could be measured at {base.words}, so there is nothing to compare with. "
                f"Select tests that pass there, or name another revision. For one, {failures[0]}"
            )
        self._config.stash[absences_key] = {test: tuple(each) for test, each in absent.items()}
        self._install(entries, revision.run)
        self._note_limits(revision)

    def _install(self, entries: Mapping[str, Entry], run: Run) -> None:
        by_file: defaultdict[str, dict[str, Entry]] = defaultdict(dict)
        for test, entry in entries.items():
            path, _, name = test.partition("::")
            by_file[key_of(run.platform, path)][name] = entry
        baselines, origin = self._for_tests()[1], Origin(run.torch, run.threads, run.plugin, run.card)
        for key, in_file in by_file.items():
            baselines.refresh(key, render(in_file, origin).encode())
        baselines.check(run.platform)

    def _note_limits(self, revision: Revision) -> None:
        changed = self._repository.changed_since(self._base.id)
        if not changed:
            self._notes.append(f"Nothing has changed since {self._base.words}: it is compared with itself.")
        if note := unbuilt_changes(revision.extensions, changed):
            self._notes.append(note)
            self._doubts.append("compiled code has changed, and was not compared")

    def conclude(self, runs: Sequence[Run]) -> tuple[list[str], list[str]]:
        """The run's notes, and the reasons for which strict fails it."""
        notes, doubts, words = list(self._notes), list(self._doubts), self._base.words
        results = [result for run in runs for result in run.tests if result.judged]
        absent = self._config.stash.get(absences_key, {})
        keys = (key_of_test(result.path, result.name) for result in results)
        kinds = Counter(absent[key][0] for key in keys if key in absent)
        if kinds:
            counted = ", ".join(f"{count} {kind}" for kind, count in sorted(kinds.items()))
            notes.append(f"Not compared with {words}: {counted.replace('failed', 'failed there')}.")
        if results and not any(result.baseline for result in results):
            notes.append(f"No test was compared with {words}.")
            doubts.append("it compared no test")
        return notes, doubts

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
    reports = [config.getoption(name, None) for name in ("xmlpath", "log_file", "htmlpath", "report_log")]
    outputs = [settings.json, settings.markdown, settings.html, settings.traces, *reports]
    return Plan(
        rootdir=str(config.rootpath),
        folder=str(folder),
        folder_is_on_path=_is_on_path(folder),
        args=list(_without_our_options(list(map(str, config.invocation_params.args)))),
        given=given,
        tests=[key_of_test(path, name_of(item)) for item in items if (path := path_of(item)) is not None],
        settings=list(_settings_as_arguments(config, settings)),
        seed=_random_seed(config, settings),
        outputs=[str(folder / path) for path in outputs if path],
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
            yield f"{option.flag}={value}"
    yield from ("--override-ini=gpumem=true", "--override-ini=gpumem_unmeasurable=")
    yield "--override-ini=gpumem_ignore=" + "\n".join(settings.limits.ignore)
    if hasattr(config, "cache"):
        yield "--override-ini=cache_dir=.pytest_cache"
