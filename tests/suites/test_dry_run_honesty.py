"""What `--gpumem-dry-run` says about the limits of its figures."""

import re
import textwrap
from pathlib import Path

import pytest

from pytest_gpumem import dryrun

pytestmark = pytest.mark.dryrun

MIB = 1 << 20


@pytest.fixture
def dry_run(cuda):
    """In this process if it is a dry run already."""
    machine = dryrun.active()
    cuda.options = ["-p", "gpumem", f"--gpumem-dry-run={machine.name if machine else 'h100'}"]
    return lambda *args: cuda.run(*args, fresh=machine is None)


@pytest.mark.slow
def test_the_option_alone_is_a_gate_on_a_platform_of_its_own(cuda, monkeypatch):
    for name in ("LD_PRELOAD", "CUDA_VISIBLE_DEVICES", "GPUMEM_DRY_RUN_MACHINE"):
        monkeypatch.delenv(name, raising=False)
    cuda.pytester.makeconftest("import torch")
    cuda.options = ["-p", "gpumem", "--gpumem-dry-run=l4"]
    cuda.write("def test_it(): block(MIB)")
    cuda.run("--gpumem-update", "-p", "xdist", "-n1", report=False, fresh=True).expect(passed=1)
    assert (cuda.path / "baselines/dryrun-sm89/test_it.yaml").exists()
    cuda.write("def test_it(): block(2 * MIB)")
    reports = [
        "--gpumem-json=report.json",
        "--gpumem-markdown=r.md",
        "--gpumem-html=r.html",
        "--junitxml=r.xml",
    ]
    outcome = cuda.run(*reports, report=False, fresh=True).expect(failed=1)
    assert outcome.report["dry_run"] == "l4"
    assert "pytest --gpumem-update --gpumem-dry-run=l4 test_it.py::test_it" in outcome.output
    assert "gpumem_dry_run" in (cuda.path / "r.xml").read_text("utf-8")
    pages = [(cuda.path / name).read_text("utf-8").lower() for name in ("r.md", "r.html")]
    for text in (outcome.output, *pages):
        assert "dry run" in text


def write(project, source):
    """`unknown()` is beyond any budget, and takes 1 GiB for a moment."""
    helper = "def unknown(): return torch.ones(1 << 30, dtype=torch.uint8, device=DEVICE)[:1].clone()\n"
    project.write(helper + textwrap.dedent(source).lstrip("\n"))


def test_notes_say_what_may_differ_on_a_gpu(cuda, dry_run):
    write(
        cuda,
        """
        def test_before():
            unknown().item()
            block(2 << 30)
        def test_after():
            block(2 << 30)
            unknown().item()
        def test_cudnn(): torch.nn.LSTM(8, 8, device=DEVICE)(torch.ones(3, 2, 8, device=DEVICE))
        def test_cusolver():
            size = ctypes.c_int()  # torch has no operator that asks this, for a solver that we can't size
            ctypes.CDLL(None).cusolverDnSgebrd_bufferSize(None, 8, 8, ctypes.byref(size))
        def test_cufft(): torch.fft.rfft(torch.ones(8, device=DEVICE))
        def test_known(): assert torch.ones(3, device=DEVICE).sum().item() == 3
        import ctypes
    """,
    )
    outcome = dry_run("--gpumem-update", "--gpumem-top=1", "--gpumem-markdown=r.md").expect(passed=6)
    notes = outcome.each("notes")
    assert "at test_it.py:7, before the peak" in notes["test_before"][0]
    assert "at test_it.py:11, after the peak: it is beyond the budget" in notes["test_after"][0]
    for library in ("cuDNN", "cuSOLVER", "cuFFT"):
        assert f"used {library}, whose workspace is not modelled" in notes[f"test_{library.lower()}"][0]
    assert notes["test_known"] == []
    outcome.result.stdout.re_match_lines(
        [r".*test_before +2", "  dry run: read an unknown"], consecutive=True
    )
    assert re.search(r"test_before \|.*before the peak", (cuda.path / "r.md").read_text("utf-8"))
    assert [name for name, entry in cuda.entries().items() if entry.get("read_unknown")] == ["test_before"]


def test_a_baseline_is_not_lowered_by_a_run_that_knows_less_and_says_when_it_knew_less(cuda, dry_run):
    cuda.write("""
        def test_it():
            rows = torch.ones(MIB, device=DEVICE).nonzero()
            block(len(rows) * 64 + 8 * MIB)
    """)
    dry_run("--gpumem-update")
    before = cuda.entries()
    assert dry_run("--gpumem-ratchet", "--gpumem-values=1M").each("status") == {"test_it": "improved"}
    assert cuda.entries() == before
    dry_run("--gpumem-update", "--gpumem-values=1M")
    assert "The baseline read unknown values" in dry_run("--gpumem-values=1G").expect(failed=1).words


def test_a_failure_after_an_unknown_read_is_skipped_and_fails_strict_with_no_baseline(cuda, dry_run):
    write(
        cuda,
        """
        import unittest
        def check(): assert unknown().item() == 1
        def test_body(): block(MIB), check()
        @pytest.fixture(scope="module")
        def checked(): check()
        def test_first_user(checked): pass
        @pytest.mark.parametrize("size", [1])
        def test_second_user(checked, size): pass
        class TestIt(unittest.TestCase):
            def test_method(self): check()
    """,
    )
    outcome = dry_run("-rs").expect(skipped=4)
    assert set(outcome.each("stopped_at").values()) == {"test_it.py::check: assert unknown().item() == 1"}
    assert "4 skipped by gpumem" in outcome.output
    assert "failed after reading an unknown value at test_it.py:7: it is beyond the budget" in outcome.words
    assert (
        "was cut short, and has no baseline" in dry_run("--gpumem-strict").expect(failed=2, errors=2).output
    )
    accepted = "-ogpumem_unmeasurable=test_it.py::test_second_user[1]\n*::TestIt::*"
    outcomes = dry_run("--gpumem-strict", accepted).each("outcome")
    skipped = {name for name, outcome in outcomes.items() if outcome == "skipped"}
    assert skipped == {"test_second_user[1]", "TestIt::test_method"}


def test_the_peak_so_far_can_still_break_a_budget(cuda, dry_run):
    write(
        cuda,
        """
        @pytest.mark.gpumem(max_peak="2G")
        @pytest.mark.parametrize("extra", [0, 1])
        def test_it(extra):
            block((2 << 30) + extra)
            assert unknown().item()
    """,
    )
    statuses = dry_run().expect(skipped=1, failed=1).each("status")
    assert statuses == {"test_it[0]": "new", "test_it[1]": "over-budget"}


def test_a_call_that_is_not_modelled_is_named(cuda, dry_run):
    cuda.write("def test_it(): (x := torch.eye(4, device=DEVICE).to_sparse()) @ x")
    (note,) = dry_run().expect(skipped=1).tests["test_it"]["notes"]
    assert "cusparse" in note
    assert "is not modelled (reached at test_it.py:5)" in note


def test_what_is_known_does_not_depend_on_earlier_tests(cuda, dry_run):
    cuda.write("""
        import ctypes
        kept = []
        def filled(): return torch.ones(10 * MIB, dtype=torch.uint8, device=DEVICE)
        @pytest.fixture(scope="module")
        def shared(): return filled()
        @pytest.mark.parametrize("number", range(3))
        def test_it(shared, number):
            kept.append(filled())
            assert shared[0] == kept[-1][0] == 1
            ctypes.CDLL(None).cudaLaunchKernel()
    """)
    kinds = dry_run("--gpumem-values=16M").expect(passed=3).each("note_kinds")
    assert list(kinds.values()) == [[], ["shared-values"], ["shared-values"]]


def test_a_loop_that_only_a_gpu_would_end_breaks_no_budget(cuda, dry_run):
    write(
        cuda,
        """
        @pytest.mark.gpumem(max_peak=100)
        def test_it():
            tokens, done = [], unknown()
            while not (done == 1).item(): tokens.append(block(1))
    """,
    )
    assert dry_run().expect(skipped=1).each("peak") == {"test_it": None}


def test_any_other_failure_stays_a_failure(cuda, dry_run):
    write(
        cuda,
        """
        def test_known_value(): assert torch.ones(1, device=DEVICE).item() == 2
        def test_shape():
            tensor = unknown()
            assert tensor.shape == (4,), f"{tensor}"
        def test_typo(): unknown().item(), block(1).no_such_method()
        def test_out_of_memory(): unknown().item(), block(1 << 42)
        def test_growth(gpumem):
            kept = []
            gpumem.assert_no_growth(lambda: (unknown().item(), kept.append(block(9))))
        def test_figure(gpumem):
            with gpumem.region("part") as part: block(2)
            peak = part.peak
            unknown().item()
            assert peak == 1
    """,
    )
    assert "random" not in dry_run("-pno:randomly").expect(failed=6).output.partition("FAILURES")[2]


def test_a_check_of_an_unknown_value_beside_one_of_a_figure_is_skipped(cuda, dry_run):
    write(
        cuda,
        """
        def test_it(gpumem):
            with gpumem.region("part") as part: block(2)
            assert part.peak == 2
            assert unknown().item() == 1
    """,
    )
    dry_run().expect(skipped=1)


def test_a_failure_after_random_numbers_says_that_they_are_not_a_gpus(cuda, dry_run):
    cuda.write("def test_it(): assert torch.rand(1, device=DEVICE).item() == 0.399")
    assert "this test drew random numbers" in dry_run().expect(failed=1).output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "lack"), [("no-such-c++", "found no no-such-c++"), ("false", "could not")]
)
def test_with_no_working_cpp_compiler_it_goes_on_and_says_what_it_lacks(cuda, monkeypatch, compiler, lack):
    for name in ("LD_PRELOAD", "CUDA_VISIBLE_DEVICES", "GPUMEM_DRY_RUN_MACHINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GPUMEM_CACHE_DIR", str(cuda.path / "cache"))
    monkeypatch.setenv("CXX", compiler)
    cuda.options = ["-p", "gpumem", "--gpumem-dry-run=l4"]
    cuda.write("""
        def test_memory(): block(MIB)
        def test_value(): assert torch.ones(1, device=DEVICE).item() == 1
    """)
    outcome = cuda.run("-pxdist", "-n1", fresh=True).expect(passed=1, skipped=1)
    assert (outcome.tests["test_memory"]["peak"], outcome.report["values"]) == (MIB, 0)
    assert lack in outcome.words.partition("This dry run computes no values")[2]


@pytest.mark.parametrize(
    ("name", "more"),
    [("moe_all_experts", 184 * MIB - 26.5 * MIB), ("generate_logits_copy", 62.5 * MIB)],
)
def test_bugs_that_need_values(cuda, dry_run, monkeypatch, name, more):
    if "generate" in name:
        pytest.importorskip("transformers")
    source = (Path(__file__).parents[1] / f"cases/beyond/test_{name}.py").read_text("utf-8")
    (cuda.path / "test_it.py").write_text(source)
    fixed = dry_run("--gpumem-update", "--gpumem-strict")
    assert fixed.code == 0
    monkeypatch.setenv("CASE_BUGGY", "1")
    buggy = dry_run().expect(failed=len(fixed.tests))
    (line,) = (number for number, text in enumerate(source.splitlines(), 1) if "# culprit" in text)
    for name, test in buggy.tests.items():
        assert test["peak"] - fixed.tests[name]["peak"] == pytest.approx(more, rel=0.01)
        assert line in [at["line"] for site in test["peak_blame"] for at in site["lines"]]


@pytest.mark.slow
@pytest.mark.usefixtures("real_processes")
def test_a_pytest_that_inherits_a_dry_run_warns_of_nothing(cuda, monkeypatch):
    """The .pth file imports the package before pytest does."""
    for name, value in dryrun.child_environment(dryrun.parse_machine("l4")).items():
        monkeypatch.setenv(name, value)
    cuda.write("def test_it(): pass")
    monkeypatch.delenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD")
    assert "cannot be rewritten" not in cuda.run(report=False, fresh=True).expect(passed=1).output
