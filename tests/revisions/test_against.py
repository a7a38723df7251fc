"""`--gpumem-against`, `bisect` and `diff`, by the recipes of the guide."""

import json
import os
import shlex
import textwrap
from unittest import mock

import pytest
import yaml

from pytest_gpumem import dryrun
from pytest_gpumem.cli import main
from pytest_gpumem.version import VERSION

MIB = 1 << 20
NOT_CHECKED = "no test that was compared function by function allocated in them"
MODEL = """
import os, torch
def block(size): return torch.empty(size << 20, dtype=torch.uint8, device=os.environ["DEVICE"])
def table(): return torch.empty(1 << 20, dtype=torch.uint8, device=os.environ["DEVICE"])
def step():
    x = block(1)
    return {}
"""
TESTS = """
import os, pytest, model
def test_step(): model.step()
def test_ignored(): model.table(), model.block(1)
def test_variable(): model.block(int(os.environ["SIZE"]))
def test_left_out(): {left_out}
def test_idle(): {idle}
def test_mended(): {mended}
def test_listed(): {listed}
{marker}
def test_newly_marked(): model.block(1)
"""


@pytest.fixture
def clone(best, make_clone, on_path, monkeypatch):
    """The project is in a folder of the repository, and its package in src/."""
    monkeypatch.setenv("DEVICE", best.device)
    (best.path / "tox.ini").unlink()
    clone = make_clone(best.path)
    best.path = best.path / "project"
    clone.path = best.path
    clone.write(
        {".gitignore": "*.json\n*.xml\n*.md\n", "pytest.ini": "[pytest]", "src/model.py": MODEL.format("x")}
    )
    clone.write({"tests/test_model.py": "import model\ndef test_step(): model.step()\n"})
    on_path(clone.path / "src")
    monkeypatch.chdir(clone.path)
    return clone


def test_a_branch_is_gated_by_its_base(best, clone, scratch, recipe, tmp_path):
    conftest = "import os\nos.environ.setdefault('SIZE', '{}')"
    old = {"left_out": "os._exit(3)", "idle": "pass", "mended": "1 / 0", "listed": "pytest.skip('later')"}
    old_ini = f"""
        [pytest]
        addopts = --gpumem-update --gpumem-against=gone --gpumem-html={tmp_path}/old.html -x
        gpumem_strict = true
        gpumem_max_paek = 1
        gpumem_markdown = {tmp_path}/old.md
        log_file = {tmp_path}/old.log
    """
    files = {
        "pytest.ini": old_ini,
        "tests/conftest.py": conftest.format(1),
        "tests/test_import.py": "import gone",
    }
    base = clone.commit({**files, "tests/test_model.py": TESTS.format(**old, marker="")})
    clone.git("checkout", "-b", "topic")
    clone.commit(
        {
            "pytest.ini": "[pytest]\nmarkers = big\ngpumem_ignore = *::table\ngpumem_unmeasurable = *listed",
            "src/model.py": MODEL.format("x, x.clone()"),
            "tests/conftest.py": conftest.format(2),
            "tests/test_import.py": "import model\ndef test_imports(): model.block(1)",
            "tests/test_model.py": TESTS.format(
                **dict.fromkeys(old, "model.block(1)"), marker="@pytest.mark.big"
            ),
        }
    )
    clone.write({"tests/test_added.py": "import model\ndef test_added(): model.block(1)"})
    arguments = [
        "--gpumem-against=main",
        "tests/test_added.py::test_added",
        "tests/test_model.py",
        str(clone.path / "tests/test_import.py"),
    ]
    arguments += ["-k", "not left_out", "-m", "big or not big", "-p", "no:cacheprovider"]
    git = type(clone)(clone.path.parent / ".git")
    before = git.state()

    with mock.patch.dict(os.environ):  # the conftest sets a variable, and so does an older torch
        outcome = best.run(*arguments).expect(passed=6, failed=3, deselected=1)
    baselines = {name: entry and entry["peak"] for name, entry in outcome.each("baseline").items()}
    assert baselines == {
        **dict.fromkeys(["test_step", "test_ignored", "test_variable", "test_newly_marked"], MIB),
        **dict.fromkeys(["test_added", "test_mended", "test_listed", "test_imports"]),
        "test_idle": 0,
    }
    words = f"main ({base[:7]})"
    assert {name: notes for name, notes in outcome.each("notes").items() if notes} == {
        "test_added": [f"not compared: it is new since {words}"],
        "test_mended": [f"not compared: it failed at {words}: ZeroDivisionError: division by zero"],
        "test_listed": [f"not compared: it was skipped at {words}: later"],
        "test_imports": [f"not compared: it failed at {words}: ModuleNotFoundError: No module named 'gone'"],
    }
    assert outcome.tests["test_step"]["violations"][0]["sites"][0]["site"] == "model.py::step"
    assert f"Not compared with {words}: 2 failed there, 1 new, 1 skipped." in outcome.words
    assert outcome.report["against"] == words
    assert "--gpumem-update" not in outcome.output
    assert (git.state(), list(scratch.glob("gpumem-*")), list(tmp_path.glob("old.*"))) == (before, [], [])
    assert clone.git("status", "--porcelain") == "?? project/tests/test_added.py"

    assert f"test_import.py::test_imports failed at {words}" in outcome.words
    assert "(and 1 more)" not in outcome.words  # the change has mended the other

    outcome = best.run(*arguments, "--gpumem-strict")
    passed = {name for name, ending in outcome.each("outcome").items() if ending == "passed"}
    assert passed == {"test_ignored", "test_newly_marked", "test_added", "test_listed"}


@pytest.mark.cuda
@pytest.mark.very_slow
def test_the_github_job_under_xdist(best, clone, recipe):
    drawing = "import random, model\ndef test_draws(): model.block(1)[: random.randrange(1, 1 << 20)].clone()"
    clone.write({"tests/test_here.py": "import model\ndef test_before(): model.step()"})
    clone.commit({"pytest.ini": "[pytest]\npythonpath = src", "tests/test_drawing.py": drawing})
    clone.git("update-ref", "refs/remotes/origin/main", "HEAD")
    tests = "import model\ndef test_step(): model.step()\ndef test_new(): model.block(3)"
    clone.write(
        {"tests/test_here.py": None, "tests/test_there.py": "import model\ndef test_after(): model.step()"}
    )
    clone.commit({"src/model.py": MODEL.format("x, x.clone()"), "tests/test_model.py": tests})
    command = yaml.safe_load(recipe("Against the base branch", "yaml"))["jobs"]["gpumem"]["steps"][-1]["run"]
    for name, value in {
        "$GITHUB_BASE_REF": "main",
        "$GITHUB_STEP_SUMMARY": "job.md",
        "$ACCEPTED": "",
    }.items():
        command = command.replace(name, value)
    gpu = (
        f"--gpumem-dry-run={dryrun.active().name}" if dryrun.active() else ""
    )  # this process has one already
    arguments = shlex.split(command.replace("--gpumem-dry-run=h100", gpu))[1:]
    outcome = best.run(*arguments, "-p", "xdist", "-n1", "-p", "randomly").expect(passed=2, failed=2)
    assert outcome.tests["test_after"]["renamed_from"] == "tests/test_here.py::test_before"
    assert outcome.each("status") == {
        "test_step": "regressed",
        "test_after": "regressed",
        "test_new": "new",
        "test_draws": "ok",
    }
    assert outcome.tests["test_draws"]["baseline"]["peak"] == outcome.tests["test_draws"]["peak"]
    assert outcome.tests["test_new"]["note_kinds"] == ["not-at-base"]
    assert (clone.path / "job.md").read_text().count("regressed") == 3  # their rows, and the count


def test_a_base_that_gives_nothing_never_passes(best, clone):
    test = {"tests/test_model.py": "import model\ndef test_step(): model.step()"}
    nothing = clone.commit({"tests/test_model.py": None})
    crash = clone.commit({**test, "conftest.py": "import os\nprint('last words', flush=True)\nos.abort()"})
    broken = clone.commit({"conftest.py": None, "tests/test_model.py": "import gone"})
    clone.commit(test)
    for arguments, code, text in [
        ([crash, "-s"], 4, f"pytest was killed by signal 6 at {crash[:7]}. Leave out what it can't run"),
        ([broken], 4, "nothing to compare with. Select tests that pass there"),
        ([nothing], 1, f"This run fails, because it compared no test with {nothing[:7]}."),
        ([nothing, "--gpumem-warn"], 0, "1 passed"),
        (["mian"], 4, "--gpumem-against: 'mian' is no revision"),
        ([""], 4, "the revision is empty"),
        (["main", "--gpumem-update"], 4, "a run against main uses none"),
        (["main", "--gpumem-prune"], 4, "a run against main uses none"),
        ([crash, "--collect-only"], 0, "1 test collected"),
    ]:
        outcome = best.run(f"--gpumem-against={arguments[0]}", *arguments[1:])
        assert (outcome.code, text in outcome.words) == (code, True), outcome.output
        assert ("| last words" in outcome.output) == ("-s" in arguments)


@pytest.mark.very_slow
def test_bisect_names_the_commit(best, clone, recipe, scratch, capsys):
    # The test is followed back through a change of its name and its file.
    today = (clone.path / "tests/test_model.py").read_text()
    clone.commit(
        {"tests/test_model.py": None, "tests/test_a.py": today.replace("test_step", "test_a")}, "Release 1.0"
    )
    clone.write({"tests/test_model.py": today, "tests/test_a.py": None})
    clone.git("tag", "v1.0")
    guilty = clone.commit({"src/model.py": MODEL.format("x, x.clone()")}, "Keep a copy of the activations")
    clone.commit({}, "Tidy the docs")
    before = clone.state()
    (arguments,) = recipe("Find the guilty commit")

    assert main([*arguments, *best.options]) == 0
    output = capsys.readouterr().out
    assert f"{guilty} is the first bad commit: Keep a copy of the activations" in output
    assert output.endswith(recipe("Find the guilty commit", "text").split("\n\n")[-1])
    assert (clone.state(), list(scratch.glob("gpumem-*"))) == (before, [])

    for words, text in [
        ("", "one or two revisions"),
        ("v1.0 -k x", "one or two"),
        ("HEAD v1.0", "older revision"),
    ]:
        assert main(["bisect", *words.split()]) == 2
        assert text in capsys.readouterr().err


def test_diff_compares_two_reports(best, clone, recipe, capsys):
    source = "import model\ndef test_step(): model.step()\ndef test_same(): model.block(1)\n"
    source += "def test_less(): model.block({})\ndef test_{}(): pass\n"
    first, second, diff = recipe("Compare two reports")
    clone.write({"tests/test_model.py": source.format(3, "gone")})
    best.run(*first, report=False)
    clone.write(
        {"tests/test_model.py": source.format(1, "added"), "src/model.py": MODEL.format("x, x.clone()")}
    )
    best.run(*second, report=False)
    capsys.readouterr()

    assert main(diff) == 0
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "old new change test",
        "1.00 MiB 2.00 MiB +1.00 MiB tests/test_model.py::test_step",
        "src/model.py:6",
        "return x, x.clone()",
        "3.00 MiB 1.00 MiB -2.00 MiB tests/test_model.py::test_less",
        "",
        "only in OLD: tests/test_model.py::test_gone",
        "only in NEW: tests/test_model.py::test_added",
        "1 grew, 1 fell, 1 within tolerance",
    ]
    assert main([*diff, "--json"]) == 0
    changes = json.loads(capsys.readouterr().out)["changes"]
    assert [(each["old"], each["new"]) for each in changes] == [(MIB, 2 * MIB), (3 * MIB, MIB)]
    other = (clone.path / "new.json").read_text().replace("test_model", "test_other")
    clone.write({"trace.json": '{"traceEvents": []}', "other.json": other})
    for name, text in [
        ("trace.json", "is not a gpumem report"),
        ("other.json", "no test was measured in both"),
    ]:
        assert main(["diff", "old.json", name]) == 2
        assert text in capsys.readouterr().err


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"pytest-gpumem {VERSION}\n"


def test_changed_functions_that_no_test_allocated_in_are_listed(best, clone):
    library = """
        import torch
        from torch import Tensor, nn
        class Net(nn.Module):
            def forward(self, x): return x * {0}
        def scale(x: Tensor): return x * {0}
        def version(): return {0}
        def reworded(x):
            "{0}"
            return torch.ones(1)  # {0}
    """
    clone.commit({"src/library.py": library.format(1)})
    changes = {"src/library.py": library.format(2), "src/new.py": "import torch as t\ndef make(): t.ones(1)"}
    changes["src/model.py"] = MODEL.format("x").replace("size << 20", "size * 2**20")
    changes["tests/test_other.py"] = "import torch\ndef test_other(): torch.ones(1)"
    clone.write(changes)
    outcome = best.run("--gpumem-against=HEAD", "tests/test_model.py").expect(passed=1)
    listed = ["library.py::Net.forward", "library.py::scale", "new.py::make"]
    assert (outcome.code, outcome.report["unchecked_functions"]) == (0, listed)
    assert f"{NOT_CHECKED}: {', '.join(listed)}." in outcome.words


@pytest.mark.parametrize(
    "workers", [[], pytest.param(["-pxdist", "-n2"], marks=pytest.mark.slow)], ids=["alone", "xdist"]
)
def test_both_sides_draw_the_same_numbers_from_a_torch_that_nobody_seeded(best, clone, workers):
    test = """
        import os, pytest, torch
        @pytest.mark.parametrize("number", range(8))
        def test_random(number): torch.empty(1 + torch.randint(999, ()), device=os.environ["DEVICE"])
        @pytest.fixture(scope="class")
        def seeded():
            torch.manual_seed(7)
            yield
            torch.seed()
        class TestSeeded:
            @pytest.mark.parametrize("number", range(2))
            def test_it(self, seeded, number): assert torch.initial_seed() == 7
    """
    clone.commit({"tests/test_model.py": test, "conftest.py": "import torch\ntorch.seed()"})
    first, second = (best.run("--gpumem-against=HEAD", *workers).expect(passed=10) for _ in range(2))
    assert set(first.each("status").values()) == {"ok"}
    assert first.each("peak") != second.each("peak")


def test_of_the_functions_that_grew_the_edited_one_is_named(best, clone):
    test = "import model\ndef test_it(): model.block(8); model.step()"
    clone.commit({"tests/test_model.py": test})
    clone.write({"src/model.py": MODEL.format("x, table()")})
    (violation,) = best.run("--gpumem-against=HEAD").expect(failed=1).tests["test_it"]["violations"]
    assert [site["site"] for site in violation["sites"]] == ["model.py::step", "model.py::table"]


def test_of_two_edited_functions_the_one_that_grew_much_is_named(best, clone):
    source = """
        import model
        def large(): model.block({})
        def small(): model.block({})
        def around(): small()
    """
    test = "import model, two\ndef test_it(): model.block(64); two.large(); two.around()"
    clone.commit({"tests/test_model.py": test, "src/two.py": source.format(1, 1)})
    clone.write({"src/two.py": source.format(9, 2)})
    (violation,) = best.run("--gpumem-against=HEAD").expect(failed=1).tests["test_it"]["violations"]
    assert violation["function"] == "two.py::large"


def test_an_edit_that_keeps_another_functions_memory_alive_is_named(best, clone):
    result = """
        import model
        class Result:
            def __init__(self, scores):
                self.scores, self.mask = scores, model.torch.ones(1 << 18, device=scores.device, dtype=bool)
                {}
        def predict(): return Result(model.block(4))
    """
    test = "import result\ndef test_it():\n    for _ in range(3): result.predict()"
    clone.commit({"tests/test_model.py": test, "src/result.py": result.format("pass")})
    clone.write({"src/result.py": result.format("self.cycle = self")})
    (violation,) = best.run("--gpumem-against=HEAD").expect(failed=1).tests["test_it"]["violations"]
    assert violation["function"] == "result.py::Result.__init__"


def test_a_test_that_is_edited_to_call_more_is_compared_as_a_whole(best, clone):
    test = "import model\ndef test_it(): model.block(8); model.table(){}"
    clone.commit({"tests/test_model.py": test.format("")})
    clone.write({"tests/test_model.py": test.format("; model.table(); model.step()")})
    outcome = best.run("--gpumem-against=HEAD").expect(passed=1)
    assert "1 test edited since HEAD" in outcome.words


def test_a_changed_function_that_only_an_edited_test_reaches_is_not_checked(best, clone):
    test = "import model\ndef test_it(): model.block(8); model.step(){}"
    clone.commit({"tests/test_model.py": test.format("")})
    clone.write({"tests/test_model.py": test.format("; pass")})
    clone.write({"src/model.py": MODEL.format("x").replace("size << 20", "size * 2**20")})
    outcome = best.run("--gpumem-against=HEAD").expect(passed=1)
    assert f"{NOT_CHECKED}: model.py::block." in outcome.words


@pytest.mark.parametrize("body", ["pass", "model.step()"], ids=["allocates nothing", "loses its region"])
def test_a_test_that_checks_less_than_at_the_base_is_given_a_remedy_that_works(best, clone, body):
    test = "import model\ndef test_other(): model.step()\ndef test_it(gpumem):\n    {}"
    clone.commit({"tests/test_model.py": test.format("with gpumem.region('step'): model.step()")})
    clone.write({"tests/test_model.py": test.format(body)})
    words = best.run("--gpumem-against=HEAD").expect(passed=1, failed=1).words
    assert "list the test in gpumem_unmeasurable, or pass --gpumem-warn" in words
    assert "baseline file" not in words
    assert "--gpumem-update" not in words
    for remedy in ("-ogpumem_unmeasurable=*::test_it", "--gpumem-warn"):
        assert best.run("--gpumem-against=HEAD", remedy).expect(passed=2).code == 0


@pytest.mark.cuda
def test_the_base_has_the_same_default_device(best, clone):
    test = "import torch\ndef make(): torch.ones({})\ndef test_it(): torch.ones(1000); make()"
    clone.commit({"tests/test_model.py": test.format(100)})
    clone.write({"tests/test_model.py": test.format(200)})
    outcome = best.run("--gpumem-against=HEAD", "--gpumem-default-device").expect(failed=1)
    assert "peak of tests/test_model.py::make is 800 B, 400 B over the baseline of 400 B" in outcome.words


def test_a_leak_names_the_edited_function_that_allocated_some_of_it(best, clone):
    source = "import model\nkept = []\ndef cache(x): y = model.table()[:1].clone(); {}\n"
    test = "import model, store\ndef test_it(): store.cache(model.block(8))"
    clone.commit({"src/store.py": source.format("pass"), "tests/test_model.py": test})
    clone.write({"src/store.py": source.format("kept.append((x, y))")})
    outcome = best.run("--gpumem-against=HEAD")
    (leak,) = (each for each in outcome.tests["test_it"]["violations"] if each["figure"] == "unreleased")
    assert (leak["sites"][0]["site"], leak["function"]) == ("model.py::block", "store.py::cache")
    assert "Some of it is from store.py::cache, which you edited." in outcome.words


@pytest.mark.slow
def test_both_sides_get_the_same_examples_from_hypothesis(best, clone, monkeypatch):
    monkeypatch.delenv("CI", raising=False)  # where Hypothesis fixes them by itself
    test = """
        import model
        from hypothesis import given, settings, strategies
        class TestIt:
            @settings(max_examples=5, derandomize=False, deadline=None)
            @given(strategies.integers(1, 9999))
            def test_it(self, size): model.block(1)[:size].clone()
    """
    clone.commit({"tests/test_model.py": textwrap.dedent(test)})
    (test,) = best.run("--gpumem-against=HEAD", fresh=True).expect(passed=1).tests.values()
    assert test["allocated"] == test["baseline"]["allocated"]
