"""Whatever fails for memory is in each report, with a status that says so."""

import pytest

from pytest_gpumem.cli import main

REPORTS = ["--gpumem-markdown=r.md", "--gpumem-html=r.html"]


def expect_everywhere(project, outcome, statuses):
    assert outcome.each("status") == statuses
    summary = outcome.output.partition("= gpumem =")[2]
    for text in (summary, *((project.path / name).read_text("utf-8") for name in ("r.md", "r.html"))):
        assert [each for each in (*statuses, *statuses.values()) if each not in text.replace("\\", "")] == []
    assert "other reasons" not in outcome.output
    assert main(["report", "report.json"]) == 1


def test_growth_and_what_strict_fails(project):
    project.write("""
        kept = []
        def test_grows(gpumem): gpumem.assert_no_growth(lambda: kept.append(block(1024)))
        def test_new(): block(1)
        def test_idle(gpumem):
            with gpumem.region("forward", max_peak="1M"): pass
    """)
    outcome = project.run("--gpumem-strict", *REPORTS)
    assert set(outcome.each("outcome").values()) == {"failed"}
    statuses = {"test_grows": "growing", "test_new": "no-baseline", "test_idle": "unmeasured"}
    expect_everywhere(project, outcome, statuses)
    assert outcome.tests["test_grows"]["problems"][0]["place"] == "test_it.py:4"


def test_growth_that_the_test_expects_is_no_failure(best):
    best.write("""
        kept = []
        def test_it(gpumem):
            with pytest.raises(AssertionError, match="grew"):
                gpumem.assert_no_growth(lambda: kept.append(block(1024)))
    """)
    assert best.run().expect(passed=1).each("status") == {"test_it": "new"}


@pytest.mark.cuda
def test_running_out_of_memory_in_a_body_a_set_up_and_after_a_failure(cuda):
    cuda.write("""
        def share(part): return block(int(torch.cuda.get_device_properties(0).total_memory * part))
        @pytest.fixture
        def huge(): return share(2)
        def test_set_up(huge): pass
        def test_too_big():
            kept = share(0.6)
            share(0.6)
        def test_after(): share(0.6)
    """)
    outcome = cuda.run(*REPORTS, fresh=True).expect(failed=2, errors=1)
    names = ["test_set_up", "test_too_big", "test_after"]
    expect_everywhere(cuda, outcome, dict.fromkeys(names, "out-of-memory"))
    assert {test["problems"][0]["place"] for test in outcome.tests.values()} == {"test_it.py:4"}
    details = outcome.tests["test_after"]["problems"][0]["details"]
    assert "in the traceback, which pytest keeps, of the failed test_it.py::test_too_big" in details[-1]


def test_a_run_that_strict_fails_as_a_whole(best):
    best.write("@pytest.mark.skip\ndef test_it(): pass")
    assert best.run("--gpumem-strict").code == 1
    assert main(["report", "report.json"]) == 1


@pytest.mark.cuda
def test_check_fails_a_trace_that_ran_out_of_memory_and_names_the_line(cuda, capsys):
    cuda.write("""
        def test_it():
            torch.cuda.memory._record_memory_history(stacks="python")
            block(8)
            with pytest.raises(torch.OutOfMemoryError):
                torch.empty(1 << 48, device="cuda")
            torch.cuda.memory._dump_snapshot("snapshot.pickle")
            torch.cuda.memory._record_memory_history(None)
    """)
    cuda.run(report=False).expect(passed=1)
    capsys.readouterr()
    assert main(["check", "snapshot.pickle", "--max-peak=1G"]) == 1
    printed = capsys.readouterr().out
    assert "PASSED" not in printed
    assert "test_it.py:9" in printed
