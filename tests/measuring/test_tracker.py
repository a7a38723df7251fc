"""The CPU back end's native tracker: what it sees, what it survives, and when it is not used."""

import shutil
import subprocess
import sys

import pytest

from pytest_gpumem.capture.cpu import tracker

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the tracker needs Linux")

MIB = 1 << 20


def test_it_is_built_here():
    """Otherwise every test of the CPU back end would only test the profiler."""
    assert tracker.choose_cpu_recorder()[:2] == ("tracker", "")


def test_every_thread_counts_with_its_own_lines(cpu):
    cpu.write("""
        from concurrent.futures import ThreadPoolExecutor
        @pytest.fixture(scope="module")
        def pool():
            with ThreadPoolExecutor(1) as pool:
                pool.submit(int).result()
                yield pool
        @pytest.fixture
        def freed_there(pool):
            box = [block(7)]
            yield
            pool.submit(box.clear).result()
        kept = []
        def work(): return torch.empty(MIB, dtype=torch.uint8)
        def test_there(pool): pool.submit(work).result()
        def test_leaks_there(pool): pool.submit(lambda: kept.append(block(10))).result()
        def test_freed_there(pool, freed_there): pool.submit([block(20)].clear).result()
        def test_region_there(pool, gpumem):
            def in_region():
                with gpumem.region("part") as part: block(30)
                return part.peak
            assert pool.submit(in_region).result() == 30
    """)
    outcome = cpu.run().expect(passed=4)
    assert {name: (test["peak"], test["unreleased"]) for name, test in outcome.tests.items()} == {
        "test_there": (MIB, 0),
        "test_leaks_there": (10, 10),
        "test_freed_there": (20, 0),
        "test_region_there": (30, 0),
    }
    assert outcome.tests["test_there"]["peak_sites"] == {"test_it.py::work": MIB}
    assert outcome.tests["test_freed_there"]["fixtures"]["freed_there"]["unreleased"] == 0
    assert not any(outcome.each("notes").values())


def test_each_way_to_cpu_memory_counts_at_its_site(cpu):
    cpu.write("""
        import copy, io, pickle
        older, empty = block(MIB), block(0)
        pickled, saved = pickle.dumps(older), io.BytesIO()
        torch.save(older, saved)
        def test_deepcopy(): copy.deepcopy(older.untyped_storage())
        def test_unpickle(): pickle.loads(pickled)
        def test_load(): torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
        def test_resize():
            empty.untyped_storage().resize_(MIB)
            empty.untyped_storage().resize_(0)
    """)
    outcome = cpu.run().expect(passed=4)
    assert set(outcome.each("unreleased").values()) == {0}
    for name, sites in outcome.each("peak_sites").items():
        assert list(sites) == [f"test_it.py::{name}"]
        assert sites[f"test_it.py::{name}"] == pytest.approx(
            MIB, abs=200
        )  # torch.load reads small records too


def test_code_that_takes_the_address_of_dead_code_keeps_its_own_name(cpu):
    cpu.write("""
        def test_it():
            kept = []
            for size in range(1, 10):
                names = {"torch": torch}
                exec(compile(f"def f{size}(): return torch.empty({size})", f"made{size}.py", "exec"), names)
                kept.append(names.pop(f"f{size}")())
    """)
    sites = cpu.run().expect(passed=1).tests["test_it"]["peak_blame"]
    assert {each["site"]: each["size"] for each in sites} == {
        f"made{size}.py::f{size}": 4 * size for size in range(1, 10)
    }


def test_intra_op_threads_move_no_figure(cpu):
    cpu.write("""
        sparse, index = torch.ones(300, 300).to_sparse(), torch.arange(500) % 300
        images, weight = torch.ones(16, 8, 32, 32).double(), torch.ones(8, 8, 3, 3).double().requires_grad_()
        @pytest.fixture(params=[1, 4, 4, 2, 1])
        def threads(request):
            usual = torch.get_num_threads()
            torch.set_num_threads(request.param)
            yield
            torch.set_num_threads(usual)
        def test_scratch_on_workers(threads): sparse.index_select(0, index)
        def test_backward(threads): torch.autograd.grad(torch.conv2d(images, weight).sum(), weight)
    """)
    outcome = cpu.run().expect(passed=10)
    for name in ("test_scratch_on_workers", "test_backward"):
        tests = [test for test in outcome.tests.values() if test["name"].startswith(name)]
        assert all(test["peak_sites"] == {f"test_it.py::{name}": tests[0]["peak"]} for test in tests)
        assert {test["unreleased"] for test in tests} == {0}


def test_scratch_on_intra_op_workers_is_left_out(torch_loaded):
    """How much of it overlaps is up to the scheduler. Such a thread has no Python frames."""
    torch, usual = torch_loaded, torch_loaded.get_num_threads()
    sparse, index = torch.ones(300, 300).to_sparse(), torch.arange(500) % 300
    recorder = tracker.TrackerRecorder(tracker.RecordOptions(bool), tracker.choose_cpu_recorder().library)
    torch.set_num_threads(4)
    try:
        sparse.index_select(0, index)
    finally:
        torch.set_num_threads(usual)
        recorder.close()
    recorder.read()
    log = recorder.trace.memory["cpu"]
    assert sum(log.sizes) == 0
    assert {bool(stack) for size, stack in zip(log.sizes, log.stacks, strict=True) if size > 0} == {True}


def test_a_tests_own_profiler_sees_its_memory_and_operators_change_no_figure(cpu):
    cpu.write("""
        def test_it():
            with torch.autograd.profiler.profile(profile_memory=True) as profiler:
                kept = block(1000)
            assert max(event.cpu_memory_usage for event in profiler.function_events) == 1000
            block(10)
    """)
    plain, with_operators = (cpu.run(*more).expect(passed=1) for more in ([], ["--gpumem-ops"]))
    assert plain.each("peak") == with_operators.each("peak") == {"test_it": 1010}
    assert plain.each("note_kinds") == {"test_it": []}
    assert with_operators.each("note_kinds") == {"test_it": ["partial-operators"]}


@pytest.mark.slow
def test_forks_beside_busy_threads_and_an_exit_in_mid_recording_are_safe(cpu):
    cpu.write("""
        import os, threading, pytest_gpumem
        stop, stopped = threading.Event(), threading.Barrier(4)
        def busy(depth):
            if depth: return busy(depth - 1)
            while not stop.is_set():
                torch.randperm(9)  # allocates under the generator's lock, which get_rng_state waits for
                kept = torch.ones(50) + 1
            stopped.wait()  # torch itself aborts if a daemon thread is in an operator at the exit
            threading.Event().wait()
        def teardown_module():
            stop.set()
            stopped.wait()
        def test_threads():
            for depth in (0, 10, 100): threading.Thread(target=busy, args=(depth,), daemon=True).start()
            for _ in range(20): torch.get_rng_state()
        def test_forks():
            for _ in range(10):
                before = block(5)
                if not (child := os.fork()):
                    peak = 0
                    try:
                        with pytest_gpumem.measure(device="cpu") as result:
                            del before
                            block(42)
                        peak = result.peak
                    finally:
                        os._exit(peak or 0)
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 42
    """)
    cpu.pytester.makeconftest("""
        import atexit, threading, pytest_gpumem, torch
        began, freed_at_exit = threading.Event(), []
        atexit.register(lambda: freed_at_exit.append(torch.ones(10)))
        def measure_for_ever():
            with pytest_gpumem.measure(device="cpu"):
                freed_at_exit.append(torch.ones(10))
                began.set()
                threading.Event().wait()
        def pytest_unconfigure():
            threading.Thread(target=measure_for_ever, daemon=True).start()
            assert began.wait(60)
    """)
    outcome = cpu.run(fresh=True).expect(passed=2)
    assert (outcome.code, outcome.result.errlines) == (0, [])
    assert all(outcome.each("peak").values())


class TestFallingBack:
    @pytest.fixture
    def choose(self, tmp_path, monkeypatch):
        monkeypatch.setenv("GPUMEM_CACHE_DIR", str(tmp_path / "cache"))
        return tracker.choose_cpu_recorder.__wrapped__

    @pytest.mark.parametrize(
        ("variable", "value", "why"),
        [
            ("CXX", "no-such-c++", "found no no-such-c++: install g++"),
            ("CXX", "false", "false could not compile"),
            ("GPUMEM_CACHE_DIR", f"{__file__}/cache", "set GPUMEM_CACHE_DIR"),
        ],
        ids=["no compiler", "a compiler that fails", "no cache"],
    )
    def test_if_it_cannot_be_built(self, choose, monkeypatch, variable, value, why):
        monkeypatch.setenv(variable, value)
        assert choose().recorder == "profiler"
        assert why in choose().why

    def test_if_it_crashes_in_its_self_test_which_is_not_run_again(self, choose, monkeypatch, tmp_path):
        source = tmp_path / "crash.cpp"
        source.write_text("int crash = (__builtin_trap(), 0);")
        monkeypatch.setattr(tracker, "_SOURCE", source)
        monkeypatch.setattr(tracker, "_SELF_TEST", "import ctypes, sys; ctypes.CDLL(sys.argv[1])")
        first = choose()
        (failure,) = tmp_path.glob("cache/*.failed")
        assert first.recorder == "profiler"
        assert f"failed its self-test: report {failure}" in first.why
        assert "exit status -" in failure.read_text()
        assert not list(tmp_path.glob("cache/*.so"))
        monkeypatch.setenv("CXX", "no-such-c++")
        assert choose() == first

    def test_not_if_it_is_in_the_cache_which_takes_no_compiler_and_no_torch(self, monkeypatch, tmp_path):
        shutil.copy(tracker.choose_cpu_recorder().library, tmp_path)
        monkeypatch.setenv("GPUMEM_CACHE_DIR", str(tmp_path))
        monkeypatch.setenv("CXX", "no-such-c++")
        code = (
            f"import sys, {tracker.__name__} as t; print(t.choose_cpu_recorder()[0], 'torch' in sys.modules)"
        )
        assert subprocess.check_output([sys.executable, "-c", code], text=True) == "tracker False\n"


def test_a_torch_with_no_profiler_and_no_compiler_is_unmeasured(cpu, monkeypatch):
    monkeypatch.setenv("GPUMEM_CACHE_DIR", str(cpu.path / "cache"))
    monkeypatch.setenv("CXX", "no-such-c++")
    cpu.pytester.makeconftest("import torch; del torch._C._autograd._enable_profiler")
    cpu.write("def test_it(): block(1)")
    test = cpu.run(fresh=True).expect(passed=1).tests["test_it"]
    assert (test["status"], test["peak"]) == ("unmeasured", None)
    assert "_enable_profiler" in test["notes"][0]
