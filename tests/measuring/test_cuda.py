"""What only the allocator's history can do, and what tests do to it."""

import pytest

from pytest_gpumem import dryrun

pytestmark = pytest.mark.cuda

MIB = 1 << 20
WORKSPACE = """
    def workspace_size():
        torch._C._cuda_clearCublasWorkspaces()
        x = torch.ones(8, 8, device="cuda")
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        x @ x
        size = torch.cuda.memory_stats()["requested_bytes.all.current"] - before
        torch._C._cuda_clearCublasWorkspaces()
        return size
    SIZE = workspace_size()
    print("SIZE", SIZE)
"""


@pytest.fixture
def two_gpus(cuda, monkeypatch, torch_loaded):
    """Whether runs must be `fresh`: with one real GPU, two are a dry run's."""
    if torch_loaded.cuda.device_count() >= 2:
        return False
    for name, value in dryrun.child_environment(dryrun.parse_machine("h100x2")).items():
        monkeypatch.setenv(name, value)
    return True


def test_two_gibibytes_pass_and_one_byte_more_fails(cuda):
    cuda.write("""
        @pytest.mark.gpumem(max_peak="2G")
        @pytest.mark.parametrize("extra", [0, 1])
        def test_it(extra): block((2 << 30) + extra)
    """)
    outcome = cuda.run(report=False).expect(passed=1, failed=1)
    assert "test_it[1] - Failed: gpumem: peak is 2.00 GiB, 1 B over" in outcome.output


def test_a_leak_of_a_workspaces_size_is_reported_and_the_workspace_is_not(cuda):
    cuda.write(
        WORKSPACE
        + """
    kept = []
    def test_it():
        x = torch.ones(8, 8, device="cuda")
        kept.append(block(SIZE))
        x @ x
    """
    )
    outcome = cuda.run("-s")
    size, test = int(outcome.output.split("SIZE")[1].split()[0]), outcome.tests["test_it"]
    assert size >= MIB
    assert (test["unreleased"], test["unreleased_count"], test["workspace"]) == (size, 1, size)
    assert (test["peak"], test["allocations"]) == (size + 512, 3)


def test_workspaces_that_the_test_clears_count_nowhere(cuda):
    cuda.write("""
        def test_it():
            x = torch.ones(8, 8, device="cuda")
            for _ in range(3):
                x @ x
                torch._C._cuda_clearCublasWorkspaces()
    """)
    assert cuda.run().each("peak") == {"test_it": 512}


def test_a_later_test_finds_the_workspaces_that_it_would_have_found(cuda):
    cuda.write("""
        torch._C._cuda_clearCublasWorkspaces()
        def multiply():
            x = torch.ones(8, 8, device="cuda", requires_grad=True)
            (x @ x).sum().backward()
        def test_first(): multiply()
        def test_second():
            before = torch.cuda.memory_allocated()
            multiply()
            assert torch.cuda.memory_allocated() == before
    """)
    workspace = cuda.run().expect(passed=2).each("workspace")
    assert workspace["test_first"] > 0 == workspace["test_second"]


def test_after_a_graph_is_captured_workspaces_are_never_cleared(cuda):
    cuda.write("""
        graphs = []
        def test_captures():
            x = torch.ones(8, 8, device="cuda")
            side = torch.cuda.Stream()
            with torch.cuda.stream(side):
                x @ x
            graphs.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(graphs[0], stream=side):
                x @ x
            del x
            graphs.append(torch.cuda.memory_allocated())
        def test_after(): assert torch.cuda.memory_allocated() == graphs[1] >= MIB
    """)
    test = cuda.run(fresh=True).expect(passed=2).tests["test_captures"]
    assert test["peak"] < MIB <= test["workspace"]


def test_every_thread_and_stream_counts(cuda):
    cuda.write("""
        import threading
        def test_it():
            held = [block(1)]
            def work():
                with torch.cuda.stream(torch.cuda.Stream()):
                    held.append(block(20))
            thread = threading.Thread(target=work)
            thread.start()
            thread.join()
    """)
    test = cuda.run(fresh=True).tests["test_it"]
    assert (test["peak"], test["unreleased"], test["notes"]) == (21, 0, [])


def test_a_budget_applies_to_each_device(cuda, two_gpus):
    cuda.write("""
        @pytest.mark.gpumem(max_peak=100)
        @pytest.mark.parametrize("second", [100, 101])
        def test_it(second): both = block(90, "cuda:0"), block(second, "cuda:1")
    """)
    outcome = cuda.run(fresh=two_gpus).expect(passed=1, failed=1)
    test = outcome.tests["test_it[101]"]
    assert (test["peak"], test["allocations"], test["violations"][0]["device"]) == (101, 2, "cuda:1")
    assert "peak on cuda:1" in outcome.output


def test_baselines_hold_devices_in_order_of_use(cuda, two_gpus):
    source = """
        def test_one(): block(MIB, "cuda:{}")
        def test_two(): both = block(4 * MIB, "cuda:0"), block({} * MIB, "cuda:1")
    """
    cuda.write(source.format(0, 1))
    cuda.run("--gpumem-update", fresh=two_gpus)
    assert [device["peak"] for device in cuda.entries()["test_two"]["devices"]] == [4 * MIB, MIB]
    cuda.write(source.format(1, 2))
    assert cuda.run(fresh=two_gpus).each("status") == {"test_one": "ok", "test_two": "regressed"}


def test_a_stray_tensor_on_another_gpu_is_blamed_and_not_the_work(cuda, two_gpus):
    source = """
        def stray(): return torch.empty({}, device="cuda:0")
        def test_it(): stray(), block(8 * MIB, "cuda:1")
    """
    cuda.write(source.format(0))
    cuda.gate("--gpumem-update", fresh=two_gpus)
    assert cuda.entries()["test_it"]["device_indices"] == [1]
    cuda.write(source.format(1024))
    (violation,) = cuda.run(fresh=two_gpus).expect(failed=1).tests["test_it"]["violations"]
    assert (violation["device"], violation["actual"], violation["baseline"]) == ("cuda:0", 4096, 0)
    assert [site["site"] for site in violation["sites"]] == ["test_it.py::stray"]


@pytest.mark.parametrize(
    "meddling",
    [
        "torch.cuda.reset_peak_memory_stats()",
        "torch.cuda.reset_accumulated_memory_stats()",
        "torch.cuda.empty_cache()",
        "torch.cuda.memory._record_memory_history(None)",
        "torch.cuda.memory._record_memory_history(stacks='python')",
        "torch.cuda.memory._record_memory_history(False)",
        "torch.cuda.memory._snapshot()",
        "with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]): pass",
    ],
)
def test_meddling_with_the_allocator_changes_no_figure(cuda, meddling):
    cuda.write(f"""
        kept = []
        def teardown_module(): torch.cuda.memory._record_memory_history(None)
        @pytest.mark.gpumem(max_peak=4999)
        def test_meddles():
            block(5000)
            {meddling}
            block(100)
        def test_after(): kept.append(block(7))
    """)
    assert "5,000 bytes" in cuda.gate().expect(failed=1, passed=1).output
    outcome = cuda.run()
    assert outcome.each("allocations") == {"test_meddles": 2, "test_after": 1}
    assert outcome.each("unreleased") == {"test_meddles": 0, "test_after": 7}


@pytest.mark.parametrize("afterwards", [0, 32])
def test_a_reset_behind_our_back_that_leaves_an_impossible_peak_hides_nothing(cuda, afterwards):
    cuda.write(f"""
        from torch._C import _cuda_resetPeakMemoryStats as unwrapped_reset
        @pytest.mark.gpumem(max_peak="1K")
        def test_it():
            block(MIB)
            unwrapped_reset(0)
            block({afterwards})
    """)
    assert "1,048,576 bytes" in cuda.gate(fresh=True).expect(failed=1).output


def test_a_test_gets_its_own_history_and_a_fixtures_is_left_on(cuda):
    cuda.write("""
        def sizes():
            entries = torch.cuda.memory._snapshot()["device_traces"][0]
            return [entry["size"] for entry in entries if entry["action"] == "alloc"]
        def test_own():
            block(1)
            torch.cuda.memory._record_memory_history(stacks="python")
            block(2)
            assert sizes() == [2]
            torch.cuda.memory._record_memory_history(None)
        @pytest.fixture
        def ring():
            torch.cuda.memory._record_memory_history(stacks="python", max_entries=20)
            for _ in range(50): block(3)
            yield
            assert sizes()[-2:] == [3, 4]
            torch.cuda.memory._record_memory_history(None)
        def test_under_a_full_ring(ring): block(4)
    """)
    assert cuda.run().expect(passed=2).each("peak") == {"test_own": 2, "test_under_a_full_ring": 4}


def test_tests_read_the_peak_counters_that_they_would_have_read(cuda):
    cuda.write("""
        def test_first():
            torch.cuda.reset_peak_memory_stats()
            block(64 * MIB)
        def test_second():
            block(1)
            assert torch.cuda.max_memory_allocated() >= 64 * MIB
            torch.cuda.reset_peak_memory_stats()
            assert torch.cuda.max_memory_allocated() < 64 * MIB
    """)
    cuda.gate(fresh=True).expect(passed=2)


@pytest.mark.usefixtures("real_processes")
def test_cuda_is_not_started_for_a_test_that_forks(cuda, monkeypatch):
    cuda.write("""
        import os
        def test_forks():
            assert not torch.cuda.is_initialized()
            if (child := os.fork()) == 0:
                try:
                    block(1)
                    os._exit(0)
                finally:
                    os._exit(1)
            assert os.waitpid(child, 0)[1] == 0
        def test_starts_cuda(): block(123)
    """)
    # As on a real GPU, which must be looked for.
    cuda.pytester.makeconftest("import pytest_gpumem.dryrun\npytest_gpumem.dryrun.active = lambda: None")
    outcome = cuda.run("--gpumem-json=report.json", report=False, fresh=True).expect(passed=2)
    assert outcome.each("peak") == {"test_forks": 1, "test_starts_cuda": 123}
    assert outcome.report["platform"].startswith(("cuda-sm", "rocm-gfx"))


@pytest.mark.usefixtures("real_processes")
@pytest.mark.slow
def test_reading_history_imports_no_compiler_and_harms_no_reference_count(cuda):
    cuda.write("""
        import sys
        from pytest_gpumem.capture.cuda.history import _NO_SUCH_POOL
        def test_it(gpumem):
            before = sys.getrefcount(_NO_SUCH_POOL[0])
            for _ in range(20):
                with gpumem.region("part") as part: block(1)
                assert part.peak == 1
            after = sys.getrefcount(_NO_SUCH_POOL[0])
            assert after >= before and "torch._dynamo" not in sys.modules
    """)
    cuda.run(fresh=True).expect(passed=1)


@pytest.mark.parametrize("options", [(), ("--gpumem-ops",)], ids=["plain", "ops"])
def test_a_fixture_that_mocks_cudas_state_does_not_blind_the_gate(cuda, options):
    cuda.write("""
        block(1)
        @pytest.fixture
        def mocked(monkeypatch):
            for name in ("is_available", "is_initialized"):
                monkeypatch.setattr(torch.cuda, name, lambda: False)
            for name in ("device_count", "current_device", "get_device_capability", "get_device_properties"):
                monkeypatch.setattr(torch.cuda, name, lambda *_: 0)
        def test_it(mocked): block(10)
        def test_with_a_workspace(mocked):
            torch._C._cuda_clearCublasWorkspaces()
            x = torch.ones(8, 8, device="cuda")
            x @ x
    """)
    outcome = cuda.run(*options)
    assert outcome.each("peak") == {"test_it": 10, "test_with_a_workspace": 2 * 8 * 8 * 4}
    assert set(outcome.each("unreleased").values()) == {0}


def test_running_out_of_memory_says_what_held_it(cuda):
    cuda.write("""
        kept = []
        def test_leaks(): kept.append(block(3 * MIB))
        def test_too_big():
            activations = torch.empty(8 * MIB, dtype=torch.uint8, device="cuda")
            block(1 << 42)
        def test_recovers():
            with pytest.raises(torch.OutOfMemoryError):
                block(1 << 42)
            block(5)
    """)
    outcome = cuda.run().expect(passed=2, failed=1)
    assert "A request for 4.00 TiB on cuda:0 failed. The test held 8.00 MiB" in outcome.output
    assert "test_it.py:8: 8.00 MiB" in outcome.output
    assert "3.00 MiB left unreleased by test_it.py::test_leaks" in outcome.words
    assert outcome.each("peak") == {"test_leaks": 3 * MIB, "test_too_big": 8 * MIB, "test_recovers": 5}


def test_a_long_body_is_read_as_it_runs_and_stays_exact(cuda, monkeypatch):
    monkeypatch.setattr("pytest_gpumem.capture.cuda.recorder._READ_EVERY", 11_000)
    monkeypatch.setattr("pytest_gpumem.capture.cuda.allocator._POLL_SECONDS", 0.01)
    cuda.write("""
        import threading
        kept = []
        def churn(size):
            for _ in range(20_000): block(size)
        def test_it():
            kept.append(block(1000))
            threads = [threading.Thread(target=churn, args=(1,)) for _ in range(2)]
            for thread in threads: thread.start()
            for thread in threads: thread.join()
            block(70_000)
            kept.append(block(1))
    """)
    test = cuda.run().tests["test_it"]
    assert (test["peak"], test["unreleased"], test["allocations"]) == (71_000, 1001, 40_003)
    assert test["functions"]["test_it.py::churn"]["allocated"] == 40_000
    assert test["unreleased_sites"]["test_it.py::block"] == 1001


def test_a_thread_that_never_stops_allocating_does_not_blind_the_gate(cuda):
    cuda.write("""
        import threading
        @pytest.fixture(scope="module", autouse=True)
        def churning():
            stop = threading.Event()
            def churn():
                while not stop.is_set(): block(1)
            thread = threading.Thread(target=churn)
            thread.start()
            yield
            stop.set()
            thread.join()
        @pytest.mark.parametrize("turn", range(5))
        def test_it(turn): block(MIB)
    """)
    assert set(cuda.run().each("peak").values()) <= {MIB, MIB + 1}


def test_kernels_are_recorded_from_cudas_start_and_waited_for(cuda):
    cuda.write("""
        def test_starts_cuda():
            assert not torch.cuda.is_initialized()
            block(123)
    """)
    # As on a real GPU. The spies pass each call on.
    cuda.pytester.makeconftest("""
        import ctypes, pytest, torch
        from pytest_gpumem.capture import bindings
        from pytest_gpumem.capture.cuda.recorder import CudaRecorder
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_char_p
        seen = []
        def spy(name, says):
            real = getattr(bindings.calls, name)
            setattr(bindings.calls, name, lambda *args: (seen.append(says(*args)), real(*args))[1])
        def pytest_collection_finish():
            bindings.bind("cuda", "profiler")
            calls, start = bindings.calls, CudaRecorder.__init__
            CudaRecorder.__init__ = lambda self, options: start(self, options._replace(device_activity=True))
            spy("prepare_profiler", lambda _, kinds: "kernels" if calls.CUDA_ACTIVITY in kinds else "host")
            spy("synchronize", lambda: "wait")
            spy("disable_profiler", lambda: f"stop:{getenv(b'TEARDOWN_CUPTI')}")
        def pytest_unconfigure(): print("SEEN", *seen, getenv(b"TEARDOWN_CUPTI"))
    """)
    outcome = cuda.run("--gpumem-ops", fresh=True).expect(passed=1)
    assert outcome.each("peak") == {"test_starts_cuda": 123}
    assert "SEEN host stop:None kernels wait stop:b'0' None" in outcome.output
