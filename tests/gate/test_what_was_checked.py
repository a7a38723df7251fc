"""A rise fails wherever it is, and names its line. Moving work, or noise, doesn't."""

import json
import re
import shutil
from pathlib import Path

import pytest

MIB = 1 << 20
CASES = Path(__file__).parent.parent / "cases"

BESIDE_A_LARGER_LINE = """
    import os
    GROWS = int(os.environ.get("GROWS", 1))
    def mib(size, device=DEVICE): return dict(size=(size << 20,), dtype=torch.uint8, device=device)
    @pytest.fixture(params=["function", "session"])
    def either(request): return request.getfixturevalue(request.param)
    def make():
        weights = torch.empty(**mib(64))
        cache = torch.empty(**mib(GROWS))  # culprit
        return weights, cache
    @pytest.fixture
    def function(): return make()
    @pytest.fixture(scope="session")
    def session(): return make()
    def test_fixture(either): block(1)
    def test_region(gpumem):
        torch.empty(**mib(200))
        with gpumem.region("forward"): make()
    def test_second_gpu():
        first = torch.empty(**mib(500, "cuda:0"))
        weights = torch.empty(**mib(64, "cuda:1"))
        cache = torch.empty(**mib(GROWS, "cuda:1"))  # culprit
    @pytest.fixture
    def huge():
        weights = torch.empty(**mib(12 << 10))
        return weights, torch.empty(**mib(GROWS << 10))  # culprit
    @pytest.mark.gpumem(fits="16G")
    def test_fits(huge): torch.empty(**mib(1))
"""


@pytest.mark.dryrun
def test_each_kind_of_part_names_the_line_that_grew(cuda, monkeypatch):
    cuda.write(BESIDE_A_LARGER_LINE)
    cuda.gate("--gpumem-update", fresh=True).expect(passed=5)
    monkeypatch.setenv("GROWS", "8")
    outcome = cuda.run("--gpumem-html=page.html", fresh=True).expect(failed=5)
    violations = [each for test in outcome.tests.values() for each in test["violations"]]
    assert {each["figure"] for each in violations} == {"held", "peak", "footprint"}
    assert all(each["sites"][0]["lines"][0]["source"].endswith("# culprit") for each in violations)
    assert "weights =" not in outcome.output
    page = json.loads(re.search(r'id="data">(.*?)</script>', (cuda.path / "page.html").read_text("utf-8"))[1])
    assert all(cause["source"].endswith("# culprit") for cause in page["causes"])
    (second,) = (row for row in page["tests"] if row["nodeid"].endswith("test_second_gpu"))
    (site,) = second["device_sites"]["cuda:1"]["peak"]
    assert (site["before"], site["size"]) == (65 * MIB, 72 * MIB)


FIXTURES = {
    "in the body": "def test_it(): model = block({} * MIB); block(MIB)",
    "in a fixture": "@pytest.fixture\ndef model(): return block({} * MIB)\ndef test_it(model): block(MIB)",
    "renamed": "@pytest.fixture\ndef net(): return block({} * MIB)\ndef test_it(net): block(MIB)",
    "in a wider one": (
        "@pytest.fixture(scope='module')\ndef big(): return block({} * MIB)\ndef test_it(big): block(MIB)"
    ),
    "in an inner one": (
        "@pytest.fixture\ndef weights(): return block({} * MIB)\n"
        "@pytest.fixture\ndef model(weights): return weights\ndef test_it(model): block(MIB)"
    ),
}


@pytest.mark.parametrize("before", ["in the body", "in a fixture"])
@pytest.mark.parametrize("after", ["renamed", "in a wider one", "in an inner one"])
def test_a_new_fixture_is_judged_through_its_test(best, before, after):
    best.write(FIXTURES[before].format(4))
    best.gate("--gpumem-update")
    best.write(FIXTURES[after].format(4))
    best.gate().expect(passed=1)
    best.write(FIXTURES[after].format(5))
    assert "total peak is 6.00 MiB, 1.00 MiB over the baseline" in best.gate().expect(failed=1).words
    best.gate("--gpumem-ratchet").expect(failed=1)
    best.gate("--gpumem-update").expect(passed=1)
    assert len(best.entries()["test_it"]["fixtures"]) == 1 + (
        before == "in a fixture" and after == "in an inner one"
    )
    best.gate().expect(passed=1)


@pytest.mark.parametrize("scope", ["function", "module"])
def test_a_fixture_that_begins_to_allocate_or_to_leak(best, scope):
    source = "kept = []\n@pytest.fixture(scope={!r})\ndef free(): {}\ndef test_it(free): {}"
    best.write(source.format(scope, "pass", "block(MIB)"))
    best.gate("--gpumem-update")
    best.write(source.format(scope, "return block(MIB)", "block(MIB)"))
    assert "The baseline doesn't have the fixture 'free'" in best.gate().expect(failed=1).words
    best.write(source.format(scope, "kept.append(block(MIB // 2))", "block(MIB // 2)"))
    assert "fixture 'free': unreleased is 512 KiB" in best.gate().expect(passed=1, errors=1).words


@pytest.mark.parametrize(
    "source",
    [
        "def test_it(): block({}); {}",
        "@pytest.fixture\ndef model(): block({}); {}\ndef test_it(model): pass",
        "import unittest\nclass TestIt(unittest.TestCase):\n    def test_it(self): block({}); {}",
    ],
    ids=["body", "fixture", "unittest"],
)
def test_what_a_test_allocated_before_it_skipped_is_judged(best, source):
    best.write(source.format("MIB", "pass"))
    best.gate("--gpumem-update")
    entries = best.entries()
    best.write(source.format("8", "pytest.skip()"))
    best.gate("--gpumem-update").expect(skipped=1)
    best.write(source.format("50 * MIB", "pytest.skip()"))
    outcome = best.gate()
    assert (outcome.code, "49.0 MiB over the baseline" in outcome.words) == (1, True)
    assert best.entries() == entries
    best.gate("--gpumem-update").expect(skipped=1)
    best.gate().expect(skipped=1)


def test_a_test_that_a_marker_skips_has_no_part_in_a_fixture_that_grew(best):
    source = """
        @pytest.fixture(scope="module")
        def model(): return block({})
        def test_runs(model): pass
        @pytest.mark.skipif({}, reason="")
        def test_skipped(model): pass
    """
    best.write(source.format("MIB", False))
    best.gate("--gpumem-update")
    best.write(source.format("2 * MIB", True))
    best.gate().expect(failed=1, skipped=1)


def test_a_wider_fixtures_leak_is_found_though_one_of_its_tests_skipped(best, monkeypatch):
    best.write("""
        import os
        kept = []
        @pytest.fixture(scope="module")
        def model():
            yield (weights := block(MIB))
            os.environ.get("LEAK") and kept.append(weights)
        def test_it(model): pass
        def test_skips(model): pytest.skip()
    """)
    best.gate("--gpumem-update")
    assert best.gate().code == 0
    monkeypatch.setenv("LEAK", "1")
    assert "fixture 'model': unreleased is 1.00 MiB" in best.gate().words


def test_tiny_tensors_have_no_allowance_in_bytes(best):
    best.write("def test_it(): block(100)")
    best.gate("--gpumem-update")
    best.write("def test_it(): block(103)")
    best.gate().expect(failed=1)


GARBAGE = """
    import gc, os
    def test_it():
        gc.set_threshold(int(os.environ["THRESHOLD"]))
        try:
            for _ in range(10):
                cycle = [block(int(os.environ["SIZE"]) * MIB)]
                cycle.append(cycle)
                del cycle
                {}
        finally:
            gc.set_threshold({})
"""


def garbage(project, monkeypatch, step):
    def run(size, threshold, *options):
        monkeypatch.setenv("SIZE", str(size))
        monkeypatch.setenv("THRESHOLD", str(threshold))
        return project.run(*options)

    project.write(GARBAGE.format(step, __import__("gc").get_threshold()[0]))
    return run


def test_what_a_test_collects_itself_earns_no_allowance(project, monkeypatch):
    run = garbage(project, monkeypatch, "gc.collect()")
    run(10, 10**6, "--gpumem-update")
    assert "garbage" not in project.entries()["test_it"]
    run(11, 10**6).expect(failed=1)


@pytest.mark.parametrize(("recorded", "checked"), [(50, 10**6), (10**6, 50)])
def test_when_automatic_collections_come_decides_nothing(project, monkeypatch, recorded, checked):
    run = garbage(project, monkeypatch, "[[] for _ in range(200)]")
    before = run(10, recorded, "--gpumem-update").tests["test_it"]
    after = run(10, checked).expect(passed=1).tests["test_it"]
    assert (before["peak"] != after["peak"], after["status"]) == (True, "ok")
    assert "peak is 110 MiB, 10.0 MiB over the baseline of 100 MiB" in run(11, checked).expect(failed=1).words


def test_what_a_test_frees_while_another_thread_collects_is_not_garbage(best):
    best.write("""
        import gc, threading
        def test_it():
            began, done = threading.Event(), threading.Event()
            class Slow:
                def __del__(self): began.set(), done.wait(10)
            cycle = Slow(); cycle.itself = cycle; del cycle
            thread = threading.Thread(target=gc.collect, args=(1,))
            thread.start(), began.wait(10)
            for _ in range(10): block(MIB)
            done.set(), thread.join()
    """)
    best.gate("--gpumem-update").expect(passed=1)
    assert "garbage" not in best.entries()["test_it"]


def test_the_garbage_of_a_format_2_baseline_hides_no_manyfold_rise(best, monkeypatch):
    run = garbage(best, monkeypatch, "gc.collect()")
    best.baseline_file().parent.mkdir(parents=True)
    best.baseline_file().write_text("format: 2\ntests:\n  test_it: {peak: 10 MiB, garbage: 100 MiB}\n")
    run(10, 10**6).expect(passed=1)
    run(90, 10**6).expect(failed=1)


@pytest.mark.cuda
def test_reserved_memory_has_one_segment_of_allowance(cuda):
    source = """
        def test_it():
            for stream in [torch.cuda.Stream() for _ in range({})]:
                with torch.cuda.stream(stream): torch.empty({}, dtype=torch.uint8, device=DEVICE)
    """
    for size, allowed in (("8", 2), ("2 * MIB", 2), ("30 * MIB", 1)):
        shutil.rmtree(cuda.path / "baselines", ignore_errors=True)
        cuda.write(source.format(1, size))
        cuda.gate("--gpumem-update")
        cuda.write(source.format(allowed, size))
        cuda.gate().expect(passed=1)
        cuda.write(source.format(allowed + 1, size))
        assert "reserved_peak is" in cuda.gate().expect(failed=1).words


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("case", "says"),
    [
        ("workspace_per_capture", "This made them for 8 new streams, and its baseline used 1"),
        ("compile_folds_constants", "what the compiler keeps is 32.0 MiB"),
    ],
)
@pytest.mark.slow
def test_what_is_not_the_tests_own_does_not_grow_unseen(cuda, monkeypatch, case, says):
    shutil.copy(CASES / f"beyond/test_{case}.py", cuda.path)
    cuda.gate("--gpumem-update", fresh=True).expect(passed=1)
    monkeypatch.setenv("CASE_BUGGY", "1")
    words = cuda.gate(fresh=True).words
    assert says in words
    assert "# culprit" in words or case.startswith("compile")  # which is blamed on the compiled call
    cuda.gate("--gpumem-update", fresh=True).expect(passed=1)
    cuda.gate(fresh=True).expect(passed=1)


def test_when_the_peak_moves_what_is_kept_longer_is_named(best):
    source = """
        def first():
            return torch.empty(8 * MIB, dtype=torch.uint8, device=DEVICE)  # culprit
        def test_it():
            kept = (first(), first())[:{}]
            torch.empty(12 * MIB, dtype=torch.uint8, device=DEVICE)
    """
    best.write(source.format(0))
    best.gate("--gpumem-update")
    best.write(source.format(1))
    assert "# culprit" in best.gate().expect(failed=1).words.partition("The peak comes at another moment")[2]


def test_keeping_what_used_to_be_garbage_fails(project, monkeypatch):
    garbage(project, monkeypatch, "[[] for _ in range(200)]")(10, 50, "--gpumem-update")
    assert project.entries()["test_it"]["peak"] + project.entries()["test_it"]["garbage"] == 100 * MIB
    project.write("def test_it(): [block(10 * MIB) for _ in range(10)]")
    project.gate().expect(failed=1)


def test_a_small_new_fixture_does_not_stand_for_work_that_has_left_the_device(best):
    best.write("def test_it(): block(MIB)")
    best.gate("--gpumem-update")
    best.write("@pytest.fixture\ndef flag(): return block(8)\ndef test_it(flag): block(MIB, 'meta')")
    assert "has a baseline and allocated nothing" in best.gate().expect(failed=1).words
