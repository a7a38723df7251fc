"""The search, over real histories. Each commit has its figures in a file, in place of a run of pytest."""

import json

import pytest

from pytest_gpumem.cli import main
from pytest_gpumem.gate.results import Result, Run
from pytest_gpumem.revisions import running
from pytest_gpumem.revisions.plan import Ending, Plan, Revision


@pytest.fixture
def history(make_clone, monkeypatch, capsys):
    clone = make_clone()

    def measure(_runner, commit):
        revision = Revision(Run(platform="cpu", torch=""))
        for name in "ab":
            figure = json.loads(clone.git("show", f"{commit.id}:{name}"))
            if figure == "crash":
                raise running.RunFailed(3, "there", "", "")
            if figure == "fails":
                revision.endings[f"t.py::{name}"] = Ending("failed", "NameError")
            else:
                totals = {"peak": figure << 20, "unreleased": 0, "allocations": 1}
                revision.run.tests.append(Result(nodeid=name, path="t.py", name=name, status="new", **totals))
        return revision

    empty = {"args": [], "given": {}, "settings": [], "head": Run(platform="cpu", torch="")}
    plan = Plan(
        rootdir=str(clone.path), folder="", folder_is_on_path=True, tests=["t.py::a", "t.py::b"], **empty
    )
    monkeypatch.setattr("pytest_gpumem.cli.bisecting.collect_plan", lambda *_, **__: plan)
    monkeypatch.setattr(running.Runner, "measure", measure)
    monkeypatch.chdir(clone.path)
    clone.add = lambda **figures: clone.commit({name: json.dumps(each) for name, each in figures.items()})
    clone.bisect = lambda *names: (main(["bisect", *names]), "".join(capsys.readouterr()))
    return clone


def test_any_commit_can_be_found_in_few_steps(history):
    commits = [history.add(a=1, b=1), *(history.add() for _ in range(9))]
    for index in (0, 4, 9):
        history.git("reset", "--hard", commits[index])
        guilty = history.add(a=2)
        for _ in range(9 - index):
            history.add()
        code, output = history.bisect(commits[0])
        assert (code, f"{guilty} is the first bad" in output) == (0, True)
        assert output.count("A change") <= 7  # the ends, four steps, and the answer


def test_what_cannot_be_measured_is_skipped_and_never_blamed(history):
    good, crash, fails = history.add(a=1, b=1), history.add(a="crash"), history.add(a="fails")
    first_seen = history.add(a=2)
    code, output = history.bisect(good)
    assert code == 1
    assert f"skipped {crash[:7]} A change\n{'':16}pytest exited with 3" in output
    assert f"t.py::a failed at {fails[:7]}: NameError" in output
    listed = output.partition("is one of these")[2].splitlines()[1:4]
    assert {line.split()[0] for line in listed} == {crash[:7], fails[:7], first_seen[:7]}

    history.git("reset", "--hard", fails)
    history.add(a=1)
    guilty = history.add(a=2)
    code, output = history.bisect(good)
    assert (code, f"{guilty} is the first bad" in output) == (0, True)
    assert history.bisect(crash)[0] == 2


def test_a_merged_branch_is_searched_and_a_later_cause_is_pointed_to(history):
    wasteful = history.add(a=5, b=1)
    good = history.add(a=1)
    history.git("checkout", "-b", "early", wasteful)  # it lacks the saving, and adds nothing
    history.add(c=1)
    history.git("checkout", "-b", "topic", good)
    guilty = history.add(a=2)
    history.add()
    history.git("checkout", "main")
    for branch in ("early", "topic"):
        history.git("merge", "--no-ff", "--no-edit", branch)
    second = history.add(b=2)
    code, output = history.bisect(good)
    assert (code, f"{guilty} is the first bad" in output) == (0, True)
    assert f"1 regressed at a later commit. To find it: pytest-gpumem bisect {guilty[:7]} HEAD" in output
    assert f"{second} is the first bad" in history.bisect(guilty[:7], "HEAD")[1]
    code, output = history.bisect(wasteful, "topic")
    assert (code, "None of the 2 compared has regressed" in output) == (1, True)
