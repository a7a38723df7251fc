"""`pytest-gpumem bisect`: find the first commit at which tests regress, by the rule that the gate uses."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from shlex import join
from typing import NamedTuple

from msgspec.structs import replace

from pytest_gpumem.cli.arguments import BISECT_USAGE
from pytest_gpumem.cli.report_diff import change_lines
from pytest_gpumem.errors import GpumemError
from pytest_gpumem.gate.formats import Entry
from pytest_gpumem.report.trace_text import printable
from pytest_gpumem.revisions.differences import Change, absences, changes, entries_of
from pytest_gpumem.revisions.git import Commit, Repository
from pytest_gpumem.revisions.plan import Revision, key_of_test
from pytest_gpumem.revisions.running import RunFailed, Runner, collect_plan


class Finding(NamedTuple):
    commit: str
    """The earliest that was seen to regress."""
    grown: list[Change]
    unmeasured: list[str]
    """Earlier ones that could not be measured, of which one may be the first."""
    later: list[Change]
    """What has grown by the bad commit, and not yet by this one."""


class Bisection:
    def __init__(
        self, repository: Repository, runner: Runner, tests: list[str], say: Callable[[str, str], None]
    ) -> None:
        """`say` gets each commit and its verdict."""
        self._repository, self._runner, self._tests, self._say = repository, runner, tests, say
        self._good: dict[str, Entry] = {}
        self._tolerances: dict[str, str] = {}
        self.compared = 0
        self.unbuilt: str | None = None

    def search(self, good: Commit, bad: Commit) -> Finding | None:
        """None if nothing has regressed."""
        at_good = self._measure_an_end(good)
        self._good = entries_of(at_good.run)
        self._say(good.id, "good")
        at_bad = self._measure_an_end(bad)
        self.unbuilt = at_good.unbuilt or at_bad.unbuilt
        self.compared = len(self._good.keys() & entries_of(at_bad.run).keys())
        if not self.compared:
            raise GpumemError(f"no test was measured at both {good.words} and {bad.words}. Name closer ones.")
        # One limit for the whole search, whatever each commit's markers said.
        self._tolerances = {key_of_test(each.path, each.name): each.tolerance for each in at_bad.run.tests}
        in_the_end = grown = self._grown(at_bad)
        self._say(bad.id, "bad" if grown else "good")
        if not grown:
            return None

        goods, first_bad, skipped = [good.id], bad.id, set[str]()
        possible = self._repository.between(good.id, bad.id) - {bad.id}
        while True:
            left = [each for each in self._repository.by_halving(goods, first_bad) if each in possible]
            commit = next((each for each in left if each not in skipped), None)
            if commit is None:
                seen = set(map(_subject, grown))
                return Finding(
                    first_bad, grown, left, [each for each in in_the_end if _subject(each) not in seen]
                )
            verdict = self._judge(commit, grown)
            if isinstance(verdict, str):
                skipped.add(commit)
                self._say(commit, f"skipped: {verdict}")
                continue
            possible.remove(commit)
            self._say(commit, "bad" if verdict else "good")
            if verdict:
                first_bad, grown = commit, verdict
            else:
                goods.append(commit)

    def _measure_an_end(self, commit: Commit) -> Revision:
        revision = self._runner.measure(commit)
        if not entries_of(revision.run):
            test, why = next(iter(absences(self._tests, revision, commit.words).items()))
            raise GpumemError(
                f"no test could be measured at {commit.words}. Select tests that pass there, "
                f"or name another revision. For one, {test} {why.text}"
            )
        return revision

    def _judge(self, commit: str, known: list[Change]) -> list[Change] | str:
        """Those of the `known` regressions that a commit has, or why that can't be told."""
        try:
            revision = self._runner.measure(Commit(commit, commit[:7]))
        except RunFailed as error:
            return error.headline
        subjects = set(map(_subject, known))
        if grown := [change for change in self._grown(revision) if _subject(change) in subjects]:
            return grown
        for test, why in absences((change.test for change in known), revision, commit[:7]).items():
            return f"{test} {'does not exist there' if why.kind == 'new' else why.text}"
        return []

    def _grown(self, revision: Revision) -> list[Change]:
        tests = [
            replace(each, tolerance=self._tolerances.get(key_of_test(each.path, each.name), each.tolerance))
            for each in revision.run.tests
        ]
        run = replace(revision.run, tests=tests)
        return [change for change in changes(self._good, run) if change.new > change.old]


def _subject(change: Change) -> tuple[str, str]:
    return change.test, change.figure


_SHOWN = 5


def bisect(args: argparse.Namespace) -> int:
    end = args.words.index("--") if "--" in args.words else len(args.words)
    names, pytest_args = args.words[:end], args.words[end + 1 :]
    if len(names) not in (1, 2) or any(name.startswith("-") for name in names):
        raise GpumemError(
            f"bisect takes one or two revisions, then pytest's arguments. Write: bisect {BISECT_USAGE}"
        )
    repository, bad_name = Repository(Path.cwd()), [*names, "HEAD"][1]
    good, bad = repository.merge_base(names[0], bad_name), repository.resolve(bad_name)
    if good.id == bad.id:
        raise GpumemError(f"{bad_name} has no commit that {names[0]} lacks. Name the older revision first.")
    plan = collect_plan(pytest_args, Path.cwd(), os.environ, folder_is_on_path=True)
    if not plan.tests:
        raise GpumemError("these arguments select no test. Check them with pytest --collect-only.")

    def say(commit: str, verdict: str) -> None:
        word, _, why = verdict.partition(": ")
        print(printable(f"{word:8}{commit[:7]} {repository.subject(commit)}"), flush=True)
        if why:
            print(f"{'':16}{printable(why)}", flush=True)

    count = len(repository.between(good.id, bad.id))
    print(f"Bisecting {count} commits after {good.words}, on {plan.head.device}.", flush=True)
    runner = Runner(repository, plan, os.environ)
    bisection = Bisection(repository, runner, plan.tests, say)
    finding = bisection.search(good, bad)
    if finding is None:
        lines = [f"None of the {bisection.compared} compared has regressed at {bad.words}."]
        if bad_name == "HEAD" and repository.changed_since(bad.id):
            lines.append(
                f"Changes that are not committed were left out. Try: pytest --gpumem-against={names[0]}"
            )
    else:
        lines = _conclusion(finding, repository, [bad_name, "--", *pytest_args])
    if left_out := len(set(plan.tests)) - bisection.compared:
        lines.append(
            f"{left_out} of the selected tests could not be measured at both ends, and played no part."
        )
    if bisection.unbuilt:
        lines.append(bisection.unbuilt)
    print("", *map(printable, lines), sep="\n")
    return int(finding is None or bool(finding.unmeasured))


def _conclusion(finding: Finding, repository: Repository, rest: list[str]) -> list[str]:
    if finding.unmeasured:
        lines = ["The first bad commit is one of these, of which only the last could be measured:"]
        lines += [
            f"  {each[:7]} {repository.subject(each)}" for each in (*finding.unmeasured, finding.commit)
        ]
    else:
        lines = [f"{finding.commit} is the first bad commit: {repository.subject(finding.commit)}"]
    lines += ["", *change_lines(finding.grown, _SHOWN)]
    if later := {change.test for change in finding.later}:
        command = join(["pytest-gpumem", "bisect", finding.commit[:7], *rest])
        lines.append(f"{len(later)} regressed at a later commit. To find it: {command}")
    return lines
