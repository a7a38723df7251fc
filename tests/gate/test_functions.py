"""Regressions under a test's peak: each function's own peak, growth with each step, and missing frees."""

import re
import shutil
from pathlib import Path

import pytest

MIB = 1 << 20
CASES = Path(__file__).parent.parent / "cases" / "under_the_peak"
UNDER_A_PEAK = """
    def train(): block(8 * MIB)
    def evaluate(): {}
    def run():
        train()
        evaluate()
    def test_it(): run()
"""


def empty(size):
    return f"torch.empty({size}, dtype=torch.uint8, device=DEVICE)"


def violation(outcome, name="test_it"):
    (found,) = outcome.tests[name]["violations"]
    return found["figure"], found["function"].rpartition("::")[2], found["baseline"], found["actual"]


def test_the_cases_fail_with_their_culprits_and_none_reads_as_improved(project, monkeypatch):
    monkeypatch.setenv("CASE_DEVICE", project.device)
    # On the CPU, `.cpu()` keeps the tensor where it is, so those two bugs are there in both forms.
    for file in CASES.glob("test_*.py" if project.device == "cuda" else "test_offload*.py"):
        shutil.copy(file, project.path)
    assert project.run("--gpumem-update").code == 0
    assert set(project.run().each("status").values()) == {"ok"}
    monkeypatch.setenv("CASE_BUGGY", "1")
    buggy = project.run()
    failed = {name for name, test in buggy.tests.items() if test["outcome"] == "failed"}
    on_cuda = {"test_fit_then_evaluate", "test_evaluate_only", "test_loss_falls"}
    on_cuda.add("test_loss_falls_with_shared_trainer")
    assert failed == {"test_train_while_asleep", *(on_cuda if project.device == "cuda" else ())}
    for name in failed:
        assert buggy.tests[name]["violations"][0]["sites"][0]["lines"][0]["source"].endswith("# culprit")
    assert "improved" not in buggy.each("status").values()
    # A ratchet must not lock the bug in, and the fix must not fail.
    project.run("--gpumem-ratchet")
    monkeypatch.setenv("CASE_BUGGY", "0")
    assert set(project.run().each("status").values()) == {"ok"}


def test_each_function_has_the_peak_of_the_allocations_under_it(project):
    project.write("""
        import pytest_gpumem
        class Model:
            def forward(self): return [block(100) for _ in range(3)]
        def step(model):
            first = block(1000)
            del first
            return model.forward()
        def test_it():
            older = block(5000)
            with pytest_gpumem.measure() as measured:
                kept = step(Model()), step(Model())
                del older
            assert measured.functions["test_it.py::step"] == {"peak": 1300, "allocated": 2600, "per_step": 0}
    """)
    test = project.run("--gpumem-update").expect(passed=1).tests["test_it"]
    peaks = {name.removeprefix("test_it.py::"): each["peak"] for name, each in test["functions"].items()}
    assert peaks == {"block": 6300, "Model.forward": 600, "step": 1300, "test_it": 6300}
    assert (test["allocated"], test["area"]) == (7600, 5000 + 6000 + 15600 + 6300 + 16500)
    # The test's own figures are the entry's.
    assert set(project.entries()["test_it"]["functions"]) == set(test["functions"]) - {"test_it.py::test_it"}


def test_backward_counts_for_the_callers_of_backward_in_a_custom_function_too(project):
    project.write("""
        class Double(torch.autograd.Function):
            @staticmethod
            def forward(context, x): return x * 2
            @staticmethod
            def backward(context, grad):
                block(8 * MIB)
                return grad * 2
        def learn(loss): loss.backward()
        def fit(x): learn(Double.apply(x).sum())
        def test_it(): fit(torch.ones(1, device=DEVICE, requires_grad=True))
    """)
    functions = project.run().tests["test_it"]["functions"]
    for name in ("Double.backward", "learn", "fit"):
        assert 0 <= functions[f"test_it.py::{name}"]["peak"] - 8 * MIB < 100, name


def test_the_innermost_function_and_its_line_are_named_once_for_all_tests(project):
    source = f"""
        def train(): {empty("8 * MIB")}
        def evaluate():
            large = {empty("2 * MIB")}
            small = {empty("{}")}
        def score(): evaluate()
        @pytest.mark.parametrize("number", range(5))
        def test_it(number):
            train()
            score()
    """
    project.write(source.format("MIB // 2"))
    project.run("--gpumem-update")
    project.write(source.format("MIB"))
    outcome = project.run().expect(failed=5)
    assert violation(outcome, "test_it[0]") == ("function_peak", "evaluate", 5 * MIB // 2, 3 * MIB)
    assert "peak of test_it.py::evaluate is 3.00 MiB, 512 KiB over the baseline of 2.50 MiB" in outcome.words
    assert outcome.words.count("in 5 tests, evaluate grew by 512 KiB at test_it.py:8") == 1
    project.run("--gpumem-update").expect(passed=5)
    project.run().expect(passed=5)


def test_a_function_that_allocated_nothing_before(project):
    project.write(UNDER_A_PEAK.format("pass"))
    project.run("--gpumem-update")
    project.write(UNDER_A_PEAK.format(empty("MIB")))
    assert violation(project.run().expect(failed=1)) == ("function_peak", "evaluate", 0, MIB)
    project.run("--gpumem-tolerance=20%").expect(passed=1)
    project.run("--gpumem-warn").expect(passed=1)


def test_more_allocations_with_the_same_peaks(project):
    project.write(UNDER_A_PEAK.format(empty("MIB")))
    project.run("--gpumem-update")
    project.write(UNDER_A_PEAK.format("; ".join([empty("MIB")] * 3)))
    assert violation(project.run().expect(failed=1)) == ("allocated", "evaluate", MIB, 3 * MIB)


@pytest.mark.parametrize("usual", ["MIB", "MIB // 4"], ids=["for the function", "only for the test"])
def test_temporaries_that_are_small_do_not_fail_with_the_same_peaks(project, usual):
    source = UNDER_A_PEAK.replace("def run():", "def run():\n        weights = block(8 * MIB)")
    project.write(source.format(empty(usual)))
    project.run("--gpumem-update")
    project.write(source.format("; ".join([empty(usual), *[empty("MIB // 4")] * 8])))
    project.run().expect(passed=1)


def test_a_temporary_in_a_loop_over_layers_is_not_growth_with_each_step(project):
    source = f"""
        def forward():
            saved = []
            for _ in range(8):
                {{}}
                saved.append({empty("MIB")})
                saved.append({empty("MIB")})
        def test_it():
            weights = {empty("64 * MIB")}
            forward()
    """
    project.write(source.format("pass"))
    project.run("--gpumem-update")
    project.write(source.format(empty(4)))
    project.run().expect(passed=1)


@pytest.mark.parametrize("first", ["block(1)", "block(64 * MIB)"], ids=["at the peak", "under it"])
def test_doing_the_work_in_chunks_does_not_fail(project, first):
    source = """
        def distances(rows): return (rows[:, None] - rows.new_ones(256, 16)).square().sum(-1)
        def nearest(rows): return {}
        def test_it():
            {}
            nearest(torch.ones(256, 16, device=DEVICE))
    """
    project.write(source.format("distances(rows)", first))
    project.run("--gpumem-update")
    project.write(source.format("torch.cat([distances(each.clone()) for each in rows.split(16)])", first))
    assert project.run().tests["test_it"]["violations"] == []


def test_a_test_and_its_decorators_are_judged_as_a_whole(project):
    source = f"""
        import functools
        def logged(test):
            @functools.wraps(test)
            def wrapper(): test()
            return wrapper
        @logged
        def test_it():
            for _ in range({{}}): {empty("MIB")}
    """
    project.write(source.format(1))
    project.run("--gpumem-update")
    assert "functions" not in project.entries()["test_it"]
    project.write(source.format(3))
    project.run().expect(passed=1)


def test_a_fixtures_functions_are_gated(project):
    source = UNDER_A_PEAK.replace(
        "def test_it(): run()", "model = pytest.fixture(lambda: run(), name='model')"
    )
    source += "    def test_it(model): pass"
    project.write(source.format(empty("MIB")))
    project.run("--gpumem-update")
    project.write(source.format(empty("2 * MIB")))
    outcome = project.run().expect(failed=1)
    assert violation(outcome) == ("function_peak", "evaluate", MIB, 2 * MIB)
    assert "fixture 'model': peak of test_it.py::evaluate is 2.00 MiB" in outcome.words


@pytest.mark.cuda
@pytest.mark.slow
def test_a_childs_functions_are_gated(cuda):
    cuda.write("""
        import subprocess, sys
        def test_it(): subprocess.run([sys.executable, "job.py"], check=True)
    """)
    job = UNDER_A_PEAK.replace("def test_it(): run()", "run()")
    cuda.write(job.format(empty("MIB")), "job.py")
    cuda.run("--gpumem-update").expect(passed=1)
    cuda.write(job.format(empty("2 * MIB")), "job.py")
    outcome = cuda.run().expect(failed=1)
    assert violation(outcome) == ("function_peak", "evaluate", MIB, 2 * MIB)
    assert "job.py: peak of job.py::evaluate is 2.00 MiB" in outcome.words


def test_a_saving_under_the_peak_is_an_improvement_that_a_ratchet_keeps(project):
    project.write(UNDER_A_PEAK.format(empty("2 * MIB")))
    project.run("--gpumem-update")
    project.write(UNDER_A_PEAK.format(empty("MIB")))
    assert project.run("--gpumem-ratchet").each("status") == {"test_it": "improved"}
    project.write(UNDER_A_PEAK.format(empty("2 * MIB")))
    project.run("--gpumem-ratchet").expect(failed=1)
    assert project.entries()["test_it"]["functions"]["test_it.py::evaluate"]["peak"] == MIB


def test_renaming_hides_no_growth_elsewhere_and_an_update_takes_the_new_name(project):
    project.write(UNDER_A_PEAK.format(empty("MIB")))
    project.run("--gpumem-update")
    renamed = UNDER_A_PEAK.replace("train", "fit")
    project.write(renamed.format(empty("2 * MIB")))
    assert violation(project.run().expect(failed=1))[1] == "evaluate"
    project.write(renamed.format(empty("MIB")))
    assert project.run("--gpumem-update").each("status") == {"test_it": "ok"}
    assert "test_it.py::fit" in project.entries()["test_it"]["functions"]


def test_inlined_code_passes_with_a_note_until_an_update(project):
    project.write(UNDER_A_PEAK.format(empty("MIB")))
    project.run("--gpumem-update")
    project.write(UNDER_A_PEAK.format("pass").replace("        evaluate()", f"        {empty('MIB')}"))
    assert project.run().expect(passed=1).tests["test_it"]["note_kinds"] == ["code-moved"]
    project.run("--gpumem-update")
    assert project.run().expect(passed=1).tests["test_it"]["note_kinds"] == []


@pytest.mark.parametrize(
    "keep", ["log.append(value)", "log[:] = [torch.cat([*log, value])]"], ids=["list", "cat"]
)
def test_a_few_bytes_for_each_step_fail_unless_the_baseline_kept_them_too(project, keep):
    source = f"""
        def step(log):
            {empty("MIB")}
            value = {empty(4)}
            {{}}
        def test_it():
            log = []
            for _ in range({{}}): step(log)
    """
    project.write(source.format("pass", 6))
    project.run("--gpumem-update")
    project.write(source.format(keep, 6))
    outcome = project.run().expect(failed=1)
    assert violation(outcome) == ("per_step", "step", 0, 4)
    assert "for _ in range(6): step(log)" in outcome.output
    project.run("--gpumem-update")
    project.write(source.format(keep, 7))
    assert "per_step" not in project.run().words


def test_a_loop_in_the_test_itself_may_not_begin_to_keep_memory(project):
    source = f"""
        def test_{{}}():
            log = []
            for _ in range(6):
                {empty("MIB")}
                value = {empty(4)}
                {{}}
    """
    project.write(source.format("it", "pass"))
    project.run("--gpumem-update")
    project.write(source.format("it", "log.append(value)"))
    assert violation(project.run().expect(failed=1)) == ("per_step", "test_it", 0, 4)
    project.run("--gpumem-update")
    project.write(source.format("renamed", "log.append(value)"))
    assert project.run().each("status") == {"test_renamed": "ok"}


def test_what_runs_only_for_the_first_test_is_no_functions(project):
    project.write(f"def probe(): {empty('MIB')}\nprobe()", "lazy.py")
    project.write(f"""
        import functools
        @functools.lru_cache(maxsize=None)
        def has_feature(): return {empty("MIB")} is not None
        def run():
            import lazy
            has_feature()
        @pytest.mark.parametrize("number", range(2))
        def test_it(number):
            block(8 * MIB)
            run()
    """)
    first, second = project.run("--gpumem-update").each("functions").values()
    assert first == second
    project.run("test_it.py::test_it[1]").expect(passed=1)


def test_the_timing_of_collections_and_threads_fails_no_function(project, monkeypatch):
    project.write(f"""
        import gc, os, threading
        IS_LATE = "LATE" in os.environ
        def cycle():
            links = [{empty("MIB")}]
            links.append(links)
        def test_garbage():
            block(8 * MIB)
            for _ in range(4):
                cycle()
                if not IS_LATE: gc.collect(1)
        def produce(queue): queue.append({empty("MIB")})
        def test_threads():
            block(8 * MIB)
            queue = []
            for _ in range(6):
                thread = threading.Thread(target=produce, args=[queue])
                thread.start()
                thread.join()
                if not IS_LATE: queue.clear()
    """)
    project.run("--gpumem-update")
    monkeypatch.setenv("LATE", "1")
    assert set(project.run().each("status").values()) == {"ok"}


def test_a_body_may_free_less_of_a_fixture_that_holds_less(project):
    source = """
        @pytest.fixture
        def cache(): return [block({})]
        def test_it(cache):
            {}
            block(4 * MIB)
    """
    project.write(source.format("8 * MIB", "cache.clear()"))
    project.run("--gpumem-update")
    project.write(source.format("2 * MIB", "cache.clear()"))
    project.run().expect(passed=1)
    project.write(source.format("8 * MIB", "pass"))
    (found,) = project.run().expect(failed=1).tests["test_it"]["violations"]
    assert (found["figure"], found["baseline"], found["actual"]) == ("total_peak", 8 * MIB, 12 * MIB)


def test_an_entry_without_functions_gates_the_rest_and_an_update_adds_them(project):
    project.write(UNDER_A_PEAK.format(empty("MIB")))
    project.baseline_file().parent.mkdir(parents=True)
    project.baseline_file().write_text("format: 1\ntests:\n  test_it: {peak: 8 MiB}\n")
    assert project.run().expect(passed=1).words.count("--gpumem-update adds the rest") == 1
    project.run("--gpumem-update")
    assert project.entries()["test_it"]["functions"]["test_it.py::evaluate"]["peak"] == MIB


def test_an_update_changes_the_lines_of_what_grew_and_two_totals(project):
    project.write(UNDER_A_PEAK.format(empty("2 * MIB")))
    project.run("--gpumem-update")
    before = project.baseline_file().read_text().splitlines()
    project.write(UNDER_A_PEAK.format(empty("3 * MIB")))
    project.run("--gpumem-update")
    changed = [line for line in project.baseline_file().read_text().splitlines() if line not in before]
    keys = [re.match(r" *(\S+):", line)[1] for line in changed]
    assert keys == ["allocated", "area", "test_it.py::evaluate", "test_it.py::run"]


@pytest.mark.cuda
def test_the_default_device_is_the_cards_only_when_asked_for(cuda, torch_loaded):
    cuda.write("""
        @pytest.fixture(scope="module")
        def weights(): return torch.ones(256)
        def test_first(weights):
            assert (weights + torch.ones(256)).sum() == 512
            torch.set_default_device(None)
        def test_second(weights): weights * torch.ones(256)
    """)
    assert set(cuda.run().expect(passed=2).each("peak").values()) == {0}
    outcome = cuda.run("--gpumem-default-device", "--gpumem-update").expect(passed=2)
    assert outcome.tests["test_second"]["peak"] == 2048
    assert outcome.tests["test_second"]["fixtures"]["weights"]["held"] == 1024
    assert torch_loaded.empty(0).device.type == "cpu"
    assert "has a baseline and allocated nothing" in cuda.run().expect(failed=2).words
