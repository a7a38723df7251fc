"""Run today's tests at a commit, in a scratch folder, and leave nothing behind, however the run ends."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import msgspec

from pytest_gpumem.errors import GpumemError
from pytest_gpumem.gate.baselines.renames import match_sources
from pytest_gpumem.report.saved import read_report
from pytest_gpumem.report.trace_text import printable
from pytest_gpumem.revisions import imports
from pytest_gpumem.revisions.checkout import Checkout
from pytest_gpumem.revisions.git import Commit, Repository, without_location
from pytest_gpumem.revisions.plan import PLUGIN, Ending, Order, Plan, Revision
from pytest_gpumem.revisions.redirect import Layout

_Data = TypeVar("_Data")
_RAN_TO_ITS_END = (0, 1, 5)  # passed, failed, no tests
# Files that a CI job shows or reads afterwards.
_APPENDED_TO = ("GITHUB_STEP_SUMMARY", "GITHUB_OUTPUT", "GITHUB_ENV", "GITHUB_PATH")
_STARTS_COVERAGE = ("COV_CORE_", "COVERAGE_PROCESS_")
# Python and this plugin must find the same things on both sides.
_NOT_MOVED = re.compile(r"HOME|TMPDIR|PYTHON(HOME|USERBASE)|GPUMEM_.*")
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_GRACE_SECONDS = 2
_PROGRESS_SECONDS = 60
_SHOWN_LINES = 25
_WITHOUT_FOLDER_ON_PATH = (
    "import sys; sys.path[:] = filter(None, sys.path); import pytest; sys.exit(pytest.main())"
)


class RunFailed(GpumemError):
    """A pytest that we started gave no result."""

    def __init__(self, code: int, when: str, remedy: str, output: str) -> None:
        how = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
        self.headline = f"pytest {how} {when}"
        super().__init__(f"{self.headline}. {remedy} Its output:\n{_last_lines(output)}")

    def __str__(self) -> str:
        return str(self.args[0])  # not cut short, as other errors are


def _last_lines(output: str) -> str:
    lines = output.strip().splitlines()
    # Python follows a crash with a long stack, of which the start matters.
    crash = [index for index, line in enumerate(lines) if "Fatal Python error" in line]
    shown = lines[crash[-1] :][:_SHOWN_LINES] if crash else lines[-_SHOWN_LINES:]
    return "\n".join(f"  | {printable(line[:200])}" for line in shown)


def collect_plan(
    args: Sequence[str], folder: Path, environment: Mapping[str, str], *, folder_is_on_path: bool
) -> Plan:
    """Have another pytest collect the tests, for a process that doesn't collect them itself."""
    with _scratch_folder() as scratch:
        file = scratch / "plan.json"
        ours = [f"-p{PLUGIN}", f"--revision-plan={file}", "--gpumem", "--collect-only"]
        environment = {**_child_environment(environment), "PYTHONDONTWRITEBYTECODE": "1"}
        args, log = _with_options(args, ours), scratch / "log"
        code, output = _run_pytest(args, folder, environment, log, folder_is_on_path=folder_is_on_path)
        if not file.exists():
            raise RunFailed(code, "as it collected the working tree's tests", "Mend that first.", output)
        plan = _read(file, Plan)
    plan.args = [arg for arg in plan.args if arg not in ours]
    return plan


class Runner:
    def __init__(self, repository: Repository, plan: Plan, environment: Mapping[str, str]) -> None:
        if not Path(os.path.realpath(plan.rootdir)).is_relative_to(repository.top):
            raise GpumemError(
                f"pytest's rootdir, {plan.rootdir}, is outside this repository. Pass --rootdir=."
            )
        self._repository = repository
        self._plan = plan
        self._environment = _child_environment(environment)

    def measure(self, commit: Commit, say: Callable[[str], None] = lambda text: None) -> Revision:
        """Nothing is cached, since a test's figures may depend on any file, on the network, or on luck."""
        try:
            with _scratch_folder() as scratch:
                return self._run(commit, Checkout(self._repository, commit.id, scratch, say), say)
        except OSError as error:
            raise GpumemError(
                f"{commit.words} can't be checked out: {error}. Set TMPDIR to a folder with room for it."
            ) from None

    def _run(self, commit: Commit, checkout: Checkout, say: Callable[[str], None]) -> Revision:
        plan, scratch, today = self._plan, checkout.scratch, Path(os.path.realpath(self._plan.rootdir))
        rootdir = checkout.folder / today.relative_to(checkout.top)
        changed = (checkout.top / path for path in checkout.changed)
        in_rootdir = [path.relative_to(today).as_posix() for path in changed if path.is_relative_to(today)]
        old_names = match_sources(set(plan.tests), in_rootdir, rootdir, today)
        old_files = sorted({str(rootdir / test.partition("::")[0]) for test in old_names.values()})
        test_files = (rootdir / test.partition("::")[0] for test in plan.tests)
        if not old_files and not any(map(os.path.isfile, test_files)):  # all the tests are new
            return Revision(plan.head)
        layout = imports.prepare(checkout, rootdir)
        folder = Path(layout.moved(plan.folder) or plan.folder)
        folder.mkdir(parents=True, exist_ok=True)

        report, endings, order = scratch / "report.json", scratch / "endings.json", scratch / "order.json"
        settings = [*plan.settings, "--gpumem-warn", f"--gpumem-json={report}"]
        paths = (layout.moved(path) or path for path in plan.given.values())
        existing = list(dict.fromkeys(filter(os.path.exists, paths)))
        existing += [file for file in old_files if not any(map(Path(file).is_relative_to, existing))]
        what = Order(existing or [str(rootdir)], plan.tests, old_names, settings, plan.seed, str(endings))
        order.write_text(json.dumps(msgspec.to_builtins(what)))
        ours = [f"-p{PLUGIN}", f"--revision-order={order}", f"--rootdir={rootdir}", *settings]
        ours.append(f"--basetemp={scratch / 'tmp'}")
        environment = {
            name: value if _NOT_MOVED.fullmatch(name) else _moved_text(value, layout)
            for name, value in self._environment.items()
        }
        search_path = filter(None, [layout.startup, environment.get("PYTHONPATH")])
        code, output = _run_pytest(
            _with_options([_moved_argument(arg, plan, layout) for arg in plan.args], ours),
            folder,
            {**environment, "PYTHONPATH": os.pathsep.join(search_path)},
            scratch / "log",
            folder_is_on_path=plan.folder_is_on_path,
            on_progress=lambda percent: say(f"{percent} done at {commit.words}"),
        )
        prefix = f"{checkout.folder}{os.sep}"
        if code not in _RAN_TO_ITS_END or not (report.exists() and endings.exists()):
            remedy = "Leave out what it can't run, or name a revision that works in this environment."
            raise RunFailed(code, f"at {commit.words}", remedy, output.replace(prefix, ""))
        unbuilt = imports.verify(checkout, layout, commit.words)
        revision = Revision(read_report(report), _read(endings, dict[str, Ending]), unbuilt)
        if revision.run.device != plan.head.device:
            raise GpumemError(
                f"the run at {commit.words} measured {revision.run.device}, and this one measures "
                f"{plan.head.device}. Name the device for both, with --gpumem-device or --gpumem-dry-run."
            )
        for ending in revision.endings.values():
            ending.reason = ending.reason.replace(prefix, "")
        return revision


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
    return _moved_text(arg, layout)


def _moved_text(text: str, layout: Layout) -> str:
    """Make each full path to the working tree lead to the checkout, in a list or a URL too."""

    def moved(found: re.Match[str]) -> str:
        path = found[0].rstrip(os.sep)
        return ((path and layout.moved(path)) or path) + found[0][len(path) :]

    return re.sub(rf"""(?<![\w.~])(?:{re.escape(layout.top)}|/(?!/))[^\s:;,='"]*""", moved, text)


def _with_options(args: Sequence[str], options: list[str]) -> list[str]:
    """Put the options last, so that they win."""
    end = args.index("--") if "--" in args else len(args)
    return [*args[:end], *options, *args[end:]]


def _child_environment(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: os.devnull if name in _APPENDED_TO else value
        for name, value in without_location(environment).items()
        if not name.startswith(_STARTS_COVERAGE)
    }


def _read(file: Path, kind: type[_Data]) -> _Data:
    return msgspec.convert(json.loads(file.read_bytes()), kind)


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """A signal that would end this process takes effect once the folder is gone."""
    received: list[int] = []
    is_in_use = False

    def stop(number: int, _frame: object) -> None:
        received.append(number)
        if is_in_use and len(received) == 1:
            raise KeyboardInterrupt

    can_handle = threading.current_thread() is threading.main_thread()
    numbers = [
        each for each in _STOP_SIGNALS if can_handle and signal.getsignal(each) not in (signal.SIG_IGN, None)
    ]
    handlers = {number: signal.signal(number, stop) for number in numbers}
    try:
        with TemporaryDirectory(prefix="gpumem-", ignore_cleanup_errors=True) as folder:
            try:
                is_in_use = True
                if received:
                    raise KeyboardInterrupt
                yield Path(os.path.realpath(folder))
            finally:
                is_in_use = False
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


def _run_pytest(
    args: Sequence[str],
    folder: Path,
    environment: Mapping[str, str],
    log: Path,
    *,
    folder_is_on_path: bool,
    on_progress: Callable[[str], None] = lambda percent: None,
) -> tuple[int, str]:
    """Return its exit code and its output."""
    start = ["-m", "pytest"] if folder_is_on_path else ["-c", _WITHOUT_FOLDER_ON_PATH]
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, *start, *args],
            cwd=folder,
            env={**environment, "PWD": str(folder)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that its workers and its tests' children can be ended with it
        )
        try:
            while process.returncode is None:
                try:
                    process.wait(_PROGRESS_SECONDS)
                except subprocess.TimeoutExpired:
                    on_progress([b"0%", *re.findall(rb"\[ *(\d+%)\]", log.read_bytes())][-1].decode())
        finally:
            _stop_process_group(process)
    return process.returncode, log.read_text("utf-8", "replace")


def _stop_process_group(process: "subprocess.Popen[bytes]") -> None:
    if sys.platform == "win32":
        process.kill()
    else:
        with suppress(ProcessLookupError, PermissionError):
            try:
                os.killpg(process.pid, signal.SIGINT)  # fixtures get to clean up
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_GRACE_SECONDS)
            finally:
                os.killpg(process.pid, signal.SIGKILL)
    process.wait()
