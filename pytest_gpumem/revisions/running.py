"""Run a plan at a commit."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from pytest_gpumem.errors import GpumemError
from pytest_gpumem.report.saved import read_report
from pytest_gpumem.revisions import imports
from pytest_gpumem.revisions.cache import CacheEntry
from pytest_gpumem.revisions.checkout import carry_over, check_out, find_ignored
from pytest_gpumem.revisions.git import Commit, Repository, without_location
from pytest_gpumem.revisions.plan import PLUGIN, Ending, Order, Plan, Revision
from pytest_gpumem.revisions.processes import Finished, run_pytest, scratch_folder
from pytest_gpumem.revisions.redirect import Layout

_Data = TypeVar("_Data")
_RAN_TO_ITS_END = (0, 1, 5)  # passed, failed, no tests
# Files that a CI job shows or reads afterwards.
_APPENDED_TO = ("GITHUB_STEP_SUMMARY", "GITHUB_OUTPUT", "GITHUB_ENV", "GITHUB_PATH")
_STARTS_COVERAGE = ("COV_CORE_", "COVERAGE_PROCESS_")


class RunFailed(GpumemError):
    """A pytest that we started gave no result."""

    def __init__(self, text: str, remedy: str, finished: Finished) -> None:
        super().__init__(text)
        self.headline = text
        self._whole = f"{text}. {remedy} Its output:\n{finished.last_lines()}"

    def __str__(self) -> str:
        return self._whole


def collect_plan(
    args: Sequence[str], folder: Path, environment: Mapping[str, str], *, folder_is_on_path: bool
) -> Plan:
    """For a process that doesn't collect tests itself."""
    with scratch_folder() as scratch:
        file = scratch / "plan.json"
        ours = [f"-p{PLUGIN}", f"--revision-plan={file}", "--gpumem", "--collect-only"]
        environment = {**_own(environment), "PYTHONDONTWRITEBYTECODE": "1"}
        finished = run_pytest(
            _with(args, ours), folder, environment, scratch / "log", folder_is_on_path=folder_is_on_path
        )
        if not file.exists():
            text = f"pytest {finished.how()} as it collected the working tree's tests"
            raise RunFailed(text, "Mend that first.", finished)
        plan = _read(file, Plan)
    plan.args = [arg for arg in plan.args if arg not in ours]
    return plan


class Runner:
    def __init__(
        self, repository: Repository, plan: Plan, environment: Mapping[str, str], *, use_cache: bool = True
    ) -> None:
        if not Path(os.path.realpath(plan.rootdir)).is_relative_to(repository.top):
            raise GpumemError(
                f"pytest's rootdir, {plan.rootdir}, is outside this repository. Pass --rootdir=."
            )
        self._repository = repository
        self._plan = plan
        self._environment = _own(environment)
        self._use_cache = use_cache
        self._ignored = find_ignored(repository, set(map(os.path.realpath, plan.outputs)))

    def measure(self, commit: Commit, say: Callable[[str], None] = lambda text: None) -> Revision:
        entry = CacheEntry(commit.id, self._plan, self._environment, self._repository.top, self._ignored)
        if self._use_cache and (revision := entry.read()):
            say(f"the figures of {commit.words} are from the cache (--cache-clear measures them again)")
            return revision
        say(f"running the selected tests at {commit.words} first")
        try:
            with scratch_folder() as scratch:
                revision, imported = self._run(commit, scratch, say)
        except OSError as error:
            raise GpumemError(
                f"{commit.words} can't be checked out: {error}. Set TMPDIR to a folder with room for it."
            ) from None
        if revision.run.tests:
            entry.write(revision, imported)
        return revision

    def _run(self, commit: Commit, scratch: Path, say: Callable[[str], None]) -> tuple[Revision, list[str]]:
        plan, top, ignored = self._plan, self._repository.top, self._ignored
        checkout, startup = scratch / "checkout" / top.name, scratch / "startup"
        check_out(self._repository, commit.id, checkout)
        rootdir = checkout / Path(os.path.realpath(plan.rootdir)).relative_to(top)
        layout = imports.lay_out(top, checkout, rootdir, ignored)
        carry_over(ignored, top, checkout)
        tests = [test for test in plan.tests if os.path.isfile(rootdir / test.partition("::")[0])]
        if not tests:
            return Revision(plan.head), []
        imports.write_startup(layout, startup)
        folder = Path(layout.moved(plan.folder) or plan.folder)
        folder.mkdir(parents=True, exist_ok=True)

        report, endings, order = scratch / "report.json", scratch / "endings.json", scratch / "order.json"
        settings = [*plan.settings, "--gpumem-warn", f"--gpumem-json={report}"]
        paths = (layout.moved(path) or path for path in plan.given.values())
        existing = list(dict.fromkeys(filter(os.path.exists, paths))) or [str(rootdir)]
        order.write_text(
            json.dumps(msgspec.to_builtins(Order(existing, tests, settings, plan.seed, str(endings))))
        )
        ours = [f"-p{PLUGIN}", f"--revision-order={order}", f"--rootdir={rootdir}", *settings]
        ours.append(f"--basetemp={scratch / 'tmp'}")
        search_path = filter(None, [str(startup), self._environment.get("PYTHONPATH")])
        finished = run_pytest(
            _with([_moved_argument(arg, plan, layout) for arg in plan.args], ours),
            folder,
            {**self._environment, "PYTHONPATH": os.pathsep.join(search_path)},
            scratch / "log",
            folder_is_on_path=plan.folder_is_on_path,
            on_progress=lambda percent: say(f"{percent} done at {commit.words}"),
        )
        if finished.code not in _RAN_TO_ITS_END or not (report.exists() and endings.exists()):
            finished = finished._replace(output=finished.output.replace(f"{checkout}{os.sep}", ""))
            remedy = "Leave out what it can't run, or name a revision that works in this environment."
            raise RunFailed(f"pytest {finished.how()} at {commit.words}", remedy, finished)
        imported = imports.verify(layout, ignored, startup, commit.words)
        revision = Revision(read_report(report), _read(endings, dict[str, Ending]), imported.extensions)
        if revision.run.device != plan.head.device:
            raise GpumemError(
                f"the run at {commit.words} measured {revision.run.device}, and this one measures "
                f"{plan.head.device}. Name the device for both, with --gpumem-device or --gpumem-dry-run."
            )
        for ending in revision.endings.values():
            ending.reason = ending.reason.replace(f"{checkout}{os.sep}", "")
        return revision, imported.outside


def _moved_argument(arg: str, plan: Plan, layout: Layout) -> str:
    """A path in it leads to the checkout if it led to the working tree, and otherwise to where it did."""
    if arg in plan.given:  # only for finding conftests: the order says what is collected
        path = Path(layout.moved(plan.given[arg]) or plan.given[arg])
        return str(next(each for each in (path, *path.parents) if each.exists()))
    option, equals, value = arg.partition("=") if arg.startswith("-") else ("", "", arg)
    whole = os.path.abspath(os.path.join(plan.folder, value))
    leaves_checkout = os.path.isabs(value) or value.startswith(os.pardir) or not layout.moved(plan.folder)
    if value and leaves_checkout and os.path.exists(whole):
        return f"{option}{equals}{layout.moved(whole) or whole}"
    return arg


def _with(args: Sequence[str], options: list[str]) -> list[str]:
    """Last, so that they win."""
    end = args.index("--") if "--" in args else len(args)
    return [*args[:end], *options, *args[end:]]


def _own(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: os.devnull if name in _APPENDED_TO else value
        for name, value in without_location(environment).items()
        if not name.startswith(_STARTS_COVERAGE)
    }


def _read(file: Path, kind: type[_Data]) -> _Data:
    return msgspec.convert(json.loads(file.read_bytes()), kind)
