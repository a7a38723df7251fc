"""Baselines from the first update to pruning."""

import subprocess
import sys

import pytest

MIB = 1 << 20


def sized(project, name="test_it.py", **sizes):
    project.write("".join(f"def test_{test}(): block({size})\n" for test, size in sizes.items()), name)


def peaks(project, name="test_it"):
    return {test.removeprefix("test_"): entry["peak"] for test, entry in project.entries(name).items()}


def test_the_limit_is_the_baseline_plus_the_tolerance_to_the_byte(best):
    sized(best, at=100_000, over=100_000, low=100_000, lower=100_000)
    assert set(best.run().each("status").values()) == {"new"}
    assert not (best.path / "baselines").exists()
    best.gate("--gpumem-update").expect(passed=4)
    sized(best, at=102_000, over=102_001, low=98_000, lower=97_999)
    statuses = best.run().expect(passed=3, failed=1).each("status")
    assert statuses == {"test_at": "ok", "test_over": "regressed", "test_low": "ok", "test_lower": "improved"}
    best.gate("--gpumem-tolerance=4%").expect(passed=4)
    best.gate("--gpumem-tolerance=0").expect(passed=2, failed=2)


def test_the_file_is_as_documented(best):
    best.write(
        """
        kept = []
        class TestBlock:
            @pytest.mark.parametrize("size", ["small"])
            def test_step(self, size, gpumem):
                with gpumem.region("forward"): kept.append(block(5))
        def test_allocates_nothing(): pass
        """,
        "tests/test_model.py",
    )
    report = best.run("--gpumem-update").report
    threads = f"threads: {report['threads']}\n" * (best.device == "cpu")
    card = f'card: "{report["card"]}"\n' if best.device == "cuda" else 'recorder: "tracker"\n'
    reserved = "reserved_peak: 2097152, " * (best.device == "cuda")
    assert best.baseline_file("tests/test_model").read_bytes().decode() == (
        f"format: 3\ntorch: {report['torch']}\n{threads}plugin: {report['plugin']}\n{card}"
        "tests:\n"
        "  TestBlock::test_step[small]:\n"
        "    peak: 5\n"
        "    unreleased: 5\n"
        "    unreleased_count: 1\n"
        "    peak_sites:\n"
        "      tests/test_model.py::block: 5\n"
        "    unreleased_sites:\n"
        "      tests/test_model.py::block: 5\n"
        "    regions:\n"
        f'      forward: {{peak: 5, peak_sites: {{"tests/test_model.py::block": 5}}, {reserved}'
        "peak_lines: {x785da726: 5}}\n"
        + "    reserved_peak: 2097152\n" * (best.device == "cuda")
        + "    peak_lines: {x785da726: 5}\n    unreleased_lines: {x785da726: 5}\n"
        + "    allocated: 5\n    area: 5\n    functions:\n"
        + "      tests/test_model.py::block: {peak: 5, allocated: 5, lines: {xa726: 5}}\n"
    )


def test_an_update_rewrites_only_what_is_out_of_tolerance(best):
    sized(best, up=MIB, down=MIB, near=MIB, gone=MIB)
    sized(best, "test_other.py", same=MIB)
    best.gate("--gpumem-update")
    untouched = best.baseline_file("test_other").stat()
    sized(best, up=2 * MIB, down=10, near=MIB + 5, new=7, more=8)
    assert "2 added and 2 changed" in best.gate("--gpumem-update").expect(passed=6).output
    assert peaks(best) == {"up": 2 * MIB, "down": 10, "near": MIB, "gone": MIB, "new": 7, "more": 8}
    assert best.baseline_file("test_other").stat().st_ino == untouched.st_ino


def test_an_update_still_enforces_budgets_and_records_no_test_that_failed_by_itself(best):
    best.write("""
        @pytest.mark.gpumem(max_peak=1)
        def test_over(): block(2)
        def test_fails(): assert block(3) is None
        def test_skips(): block(4), pytest.skip()
        @pytest.fixture
        def broken():
            yield
            raise OSError
        def test_teardown_fails(broken): block(5)
    """)
    best.gate("--gpumem-update").expect(failed=2, skipped=1, passed=1, errors=1)
    assert peaks(best) == {"over": 2}


def test_a_ratchet_only_lowers(best):
    sized(best, up=MIB, down=MIB, blind=MIB)
    best.gate("--gpumem-update")
    sized(best, up=2 * MIB, down=10, new=7, blind=0)
    best.gate("--gpumem-ratchet").expect(passed=2, failed=2)
    assert peaks(best) == {"up": MIB, "down": 10, "new": 7, "blind": MIB}


def test_a_ratchet_does_not_let_one_figure_creep_up_as_another_falls(best):
    source = "kept = []\ndef test_it(): block({}); kept.append(block({}))"
    best.write(source.format(MIB, 100))
    best.gate("--gpumem-update")
    best.write(source.format(5000, 102))
    best.gate("--gpumem-ratchet").expect(passed=1)
    assert (best.entries()["test_it"]["peak"], best.entries()["test_it"]["unreleased"]) == (5000, 100)


def test_the_key_does_not_depend_on_the_working_directory(best, monkeypatch):
    sized(best, "tests/test_it.py", it=MIB)
    best.gate("--gpumem-update")
    sized(best, "tests/test_it.py", it=2 * MIB)
    monkeypatch.chdir("tests")
    assert "test_it.py::test_it" in best.gate().expect(failed=1).output


def test_a_file_outside_the_rootdir_gets_budgets_and_no_baseline(best):
    sized(best, "outside/test_it.py", it=10)
    (best.path / "root").mkdir()
    assert (
        "outside the rootdir"
        in best.gate("--gpumem-update", "--rootdir=root", "outside").expect(passed=1).words
    )
    assert not list(best.path.rglob("*.yaml"))
    best.gate("--gpumem-max-peak=9", "--rootdir=root", "outside").expect(failed=1)


class TestPruning:
    @pytest.fixture
    def aged(self, best):
        """One test and one file are gone; one test and one file now skip."""
        sized(best, kept=1, gone=2, skips=3)
        sized(best, "test_deleted.py", it=4)
        sized(best, "test_needs_more.py", it=5)
        best.gate("--gpumem-update")
        best.write("def test_kept(): block(1)\n@pytest.mark.skip\ndef test_skips(): pass")
        best.write("pytest.importorskip('absent')", "test_needs_more.py")
        (best.path / "test_deleted.py").unlink()
        return best

    @staticmethod
    def files(project):
        return {path.name: path.read_text("utf-8") for path in (project.path / "baselines").rglob("*.yaml")}

    def test_stale_and_skipped_are_counted_and_nothing_else_deletes(self, aged):
        before, output = self.files(aged), aged.gate("--gpumem-update").output
        assert "2 stale" in output
        assert "1 skipped with a baseline" in output
        assert self.files(aged) == before

    @pytest.mark.parametrize("arguments", [[], ["-p", "xdist", "-n1"]])
    def test_only_tests_that_are_gone_are_pruned(self, aged, arguments):
        assert "2 stale pruned" in aged.gate("--gpumem-prune", *arguments).output
        assert peaks(aged) == {"kept": 1, "skips": 3}
        assert set(self.files(aged)) == {"test_it.yaml", "test_needs_more.yaml"}

    @pytest.mark.parametrize(
        "arguments",
        [
            ["-k", "kept"],
            ["-m", "not slow"],
            ["--lf"],
            ["test_it.py::test_kept"],
            ["--deselect", "test_it.py::test_skips"],
            ["test_needs_more.py"],
            ["--collect-only"],
        ],
    )
    def test_a_partial_run_deletes_nothing(self, aged, arguments):
        before = self.files(aged)
        aged.gate("--gpumem-prune", *arguments)
        assert self.files(aged) == before

    @pytest.mark.parametrize(
        "trouble", ["def test_z(): assert 0", "def test_z(): pytest.exit('stop')", "def ("]
    )
    def test_a_failed_or_interrupted_run_deletes_nothing(self, aged, trouble):
        before = self.files(aged)
        aged.write(trouble, "test_z.py")
        assert "Nothing was pruned" in aged.gate("--gpumem-prune").output
        assert self.files(aged) == before

    def test_doctests_that_were_not_collected_still_exist(self, best):
        best.write('def helper():\n    """\n    >>> _ = block(9)\n    """\ndef test_it(): block(1)')
        best.gate("--gpumem-update", "--doctest-modules")
        best.gate("--gpumem-prune")
        assert peaks(best) == {"it.helper": 9, "it": 1}


@pytest.mark.usefixtures("real_processes")
@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_process_killed_during_an_update_leaves_the_baselines_whole(cpu, call):
    sized(cpu, it=MIB)
    cpu.gate("--gpumem-update")
    before = cpu.baseline_file().read_bytes()
    sized(cpu, it=2 * MIB)
    killer = cpu.pytester.makeconftest(f"""
        import os, signal
        def pytest_runtest_teardown(): os.{call} = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    """)
    assert cpu.gate("--gpumem-update", fresh=True).code == -9
    assert cpu.baseline_file().read_bytes() == before
    killer.unlink()
    cpu.gate("--gpumem-update").expect(passed=1)
    assert [path.name for path in cpu.baseline_file().parent.iterdir()] == ["test_it.yaml"]
    assert peaks(cpu) == {"it": 2 * MIB}


def test_what_another_process_wrote_during_the_run_is_kept(best):
    best.write(f"""
        def test_it():
            import pathlib
            file = pathlib.Path({str(best.baseline_file())!r})
            file.parent.mkdir(parents=True)
            file.write_text("tests:\\n  test_theirs:\\n    peak: 5\\n")
            block(7)
    """)
    best.gate("--gpumem-update")
    assert peaks(best) == {"it": 7, "theirs": 5}


def test_processes_that_write_one_file_at_once_lose_nothing(cpu):
    writer = """
import pathlib, sys
from pytest_gpumem.gate.baselines.store import Store
from pytest_gpumem.gate.changes import updated
from pytest_gpumem.gate.results import Result, Run
print(flush=True), input()
for turn in range(30):
    name, store = f"{sys.argv[1]}{turn}", Store(pathlib.Path("baselines").absolute())
    result = Result(nodeid="", status="new", platform="here", path="test_it.py", name=name, peak=1)
    store.record([Run(platform="here", torch="2.5.1", tests=[result])], updated)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", writer, name], **pipes) for name in "abc"]
    for process in writers:
        process.stdout.readline()
    for process in writers:
        process.stdin.write(b"\n")
        process.stdin.flush()
    assert [process.communicate(timeout=120)[0] for process in writers] == [b""] * 3
    assert len(cpu.entries()) == 90


def test_a_folder_that_cannot_be_written_is_an_error_and_the_figures_are_saved(best, tmp_path, monkeypatch):
    from pytest_gpumem.cli import main

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    sized(best, it=10)
    outcome = best.gate("--gpumem-update", "--gpumem-baselines=tox.ini/below")
    assert outcome.code == pytest.ExitCode.USAGE_ERROR
    assert "tox.ini/below can't be written" in outcome.output
    assert (
        main(["accept", outcome.output.split("pytest-gpumem accept ")[1].split()[0], "--baselines=baselines"])
        == 0
    )
    assert peaks(best) == {"it": 10}


@pytest.mark.parametrize("arguments", [[], ["--gpumem-update"], ["-p", "xdist", "-n1"]])
def test_a_damaged_file_stops_the_run_and_is_never_overwritten(best, arguments):
    sized(best, it=10)
    best.gate("--gpumem-update")
    damaged = "format: 1\ntests:\n<<<<<<< HEAD\n"
    best.baseline_file().write_text(damaged)
    outcome = best.gate(*arguments)
    assert outcome.code == pytest.ExitCode.USAGE_ERROR
    assert "baselines/here/test_it.yaml:3: this baseline has a merge conflict" in outcome.output
    assert best.baseline_file().read_text("utf-8") == damaged
