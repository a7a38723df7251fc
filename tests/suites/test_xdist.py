"""pytest-xdist: the same figures, outcomes and files."""

import shutil

import pytest

from pytest_gpumem.cli import main

MIB = 1 << 20
XDIST = ("-p", "xdist")


def test_an_update_keeps_every_test_and_accept_writes_the_same_bytes(best):
    source = """
        @pytest.mark.parametrize("n", range(200))
        def test_it(n): block(MIB + n + {} * (n == 7))
    """
    best.write(source.format(0))
    best.run("--gpumem-update", *XDIST, "-n2").expect(passed=200)
    assert {name: entry["peak"] for name, entry in best.entries().items()} == {
        f"test_it[{n}]": MIB + n for n in range(200)
    }
    written = best.baseline_file().read_bytes()
    shutil.rmtree(best.path / "baselines")
    assert main(["accept", "report.json"]) == 0
    assert best.baseline_file().read_bytes() == written

    best.write(source.format(MIB))
    best.gate("--gpumem-update", "test_it.py::test_it[7]").expect(passed=1)
    assert best.baseline_file().read_bytes() == written.replace(b": 1048583", b": 2097159")


@pytest.mark.parametrize("dist", ["loadgroup", "loadscope", "worksteal", "each"])
def test_any_distribution_finds_the_baselines(best, dist):
    source = """
        kept = []
        @pytest.mark.xdist_group("group")
        def test_grouped(): block({0} * MIB)
        def test_leaks(): kept.append(block({0} * MIB - MIB + 1))
        def test_same(): block(MIB)
    """
    best.write(source.format(1))
    best.gate("--gpumem-update")
    best.write(source.format(2))
    outcome = best.run(*XDIST, "-n1", f"--dist={dist}").expect(passed=1, failed=2, errors=1)
    assert outcome.each("status") == {
        "test_grouped": "regressed",
        "test_leaks": "regressed",
        "test_same": "ok",
    }
    assert "test_it.py::test_grouped\n" in outcome.output  # the command to accept it has no @group


def test_a_remote_worker_needs_no_shared_disk(best):
    """The baselines are out of reach for as long as the worker lives."""
    best.write("def test_it(): block(MIB)")
    best.gate("--gpumem-update")
    best.write("def test_it(): block(2 * MIB)")
    best.pytester.makeconftest("""
        import os, shutil, pytest
        @pytest.hookimpl(trylast=True)
        def pytest_configure_node(node):
            shutil.move("baselines", "out_of_reach")
        @pytest.hookimpl(tryfirst=True)
        def pytest_sessionfinish(session):
            if not hasattr(session.config, "workerinput"):
                assert not os.path.exists("baselines")
                shutil.move("out_of_reach", "baselines")
    """)
    remote = (*XDIST, "--dist=load", "--tx=popen//id=remote")
    outcome = best.run(*remote, "--gpumem-update", "--gpumem-traces=traces").expect(passed=1)
    assert "on the workers' devices" in outcome.output
    assert outcome.tests["test_it"]["baseline"]["peak"] == MIB
    assert best.entries()["test_it"]["peak"] == 2 * MIB
    assert len(list((best.path / "traces").iterdir())) == 2


def test_a_crashed_worker_costs_only_its_test(best):
    best.write("""
        import os
        def test_before(): block(1)
        def test_crashes(): os._exit(1)
        def test_after(): block(2)
    """)
    outcome = best.run("--gpumem-update", *XDIST, "-n1").expect(passed=2, failed=1)
    assert outcome.tests["test_crashes"]["notes"] == ["not measured: its worker crashed"]
    assert set(best.entries()) == {"test_before", "test_after"}


def test_markers_alone_work_and_a_bad_one_is_a_usage_error(best):
    best.options = ["-p", "gpumem", *XDIST, "-n1"]
    best.write("@pytest.mark.gpumem(max_peak=1)\ndef test_it(): block(2)")
    assert "1 over-budget" in best.run(report=False).expect(failed=1).output
    best.write("def test_first(): open('ran', 'w')\n@pytest.mark.gpumem(max_peek=1)\ndef test_it(): pass")
    outcome = best.run(report=False)
    assert outcome.code == pytest.ExitCode.USAGE_ERROR
    assert "Did you mean max_peak?" in outcome.output
    assert "INTERNALERROR" not in outcome.output
    assert not (best.path / "ran").exists()
