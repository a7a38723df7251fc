"""What `--gpumem-dry-run` says about the limits of its figures."""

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


def test_notes_say_what_may_differ_on_a_gpu(cuda, dry_run):
    cuda.write("""
        def test_before():
            block(1).item()
            block(MIB).sum().item()
        def test_after():
            block(MIB)
            block(1).item()
        def test_cudnn(): torch.nn.Conv2d(8, 8, 3, device=DEVICE)(torch.ones(1, 8, 8, 8, device=DEVICE))
        def test_neither(): block(1)
    """)
    notes = dry_run().expect(passed=4).each("notes")
    assert "first at test_it.py:6, before the peak" in notes["test_before"][0]
    assert "first at test_it.py:10, after the peak" in notes["test_after"][0]
    assert "lower bound" in notes["test_cudnn"][0]
    assert notes["test_neither"] == []


def test_a_failure_after_a_read_is_skipped_and_never_recorded(cuda, dry_run):
    cuda.write("""
        import unittest
        def check(): assert torch.ones(1, device=DEVICE).item() == 1
        def test_body(): block(MIB), check()
        @pytest.fixture(scope="module")
        def checked(): check()
        def test_first_user(checked): pass
        def test_second_user(checked): pass
        class TestIt(unittest.TestCase):
            def test_method(self): check()
    """)
    outcome = dry_run("--gpumem-update", "-rs").expect(skipped=4)
    assert set(outcome.each("status").values()) == {"unmeasured"}
    assert "4 unmeasured" in outcome.output
    assert "failed after reading a value from the device at test_it.py:6" in outcome.words
    assert not (cuda.path / "baselines").exists()
    dry_run("--gpumem-strict").expect(failed=2, errors=2)


def test_the_peak_so_far_can_still_break_a_budget(cuda, dry_run):
    cuda.write("""
        @pytest.mark.gpumem(max_peak=100)
        @pytest.mark.parametrize("size", [100, 101])
        def test_it(size):
            block(size)
            assert block(1).item()
    """)
    assert dry_run().expect(skipped=1, failed=1).each("status") == {
        "test_it[100]": "unmeasured",
        "test_it[101]": "over-budget",
    }


def test_a_call_that_is_not_modelled_is_named(cuda, dry_run):
    cuda.write("def test_it(): torch.linalg.eigh(torch.ones(64, 64, device=DEVICE))")
    (note,) = dry_run().expect(skipped=1).tests["test_it"]["notes"]
    assert "cusolver" in note.lower()
    assert "is not modelled (reached at test_it.py:5)" in note


def test_a_loop_that_only_a_gpu_would_end_breaks_no_budget(cuda, dry_run):
    cuda.write("""
        @pytest.mark.gpumem(max_peak=100)
        def test_it():
            tokens = []
            while not (block(1) == 1).item(): tokens.append(block(1))
    """)
    assert dry_run().expect(skipped=1).each("peak") == {"test_it": None}


def test_any_other_failure_stays_a_failure(cuda, dry_run):
    cuda.write("""
        def test_shape():
            tensor = block(3)
            assert tensor.shape == (4,), f"{tensor}"
        def test_out_of_memory_after_a_read(): block(1).item(), block(1 << 42)
        def test_growth_after_a_read(gpumem):
            kept = []
            gpumem.assert_no_growth(lambda: (block(1).item(), kept.append(block(9))))
    """)
    dry_run().expect(failed=3)
