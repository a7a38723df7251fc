"""A test's figures depend neither on the scheduler nor on the tests before it."""

import sys

import pytest

pytestmark = pytest.mark.cuda

MIB = 1 << 20
# Autograd's threads get the one core only while the test's thread sleeps, so they lose every race.
SCHEDULING = """
    import os, pathlib, threading

    @pytest.fixture(autouse=True, scope="session")
    def autograd_comes_last():
        torch.ones(1, device="cuda", requires_grad=True).sum().backward()
        core = {min(os.sched_getaffinity(0))}
        for task in pathlib.Path("/proc/self/task").iterdir():
            os.sched_setaffinity(int(task.name), core)
            if (task / "comm").read_text().startswith("pt_autograd"):
                os.sched_setscheduler(int(task.name), os.SCHED_IDLE, os.sched_param(0))

    def leaf(): return torch.empty(MIB, device="cuda", requires_grad=True)
    def gradient(x, **options): return torch.autograd.grad(x.sin().sum(), x, **options)
"""
SCENARIOS = """
    def dropped_gradient():
        x = leaf()
        gradient(x)
        block(64 * MIB)
    def gradient_with_a_graph():
        x = leaf()
        gradient(x, create_graph=True)
        block(64 * MIB)
    def gradient_with_a_python_object():  # its thread needs the GIL to drop this
        class Double(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                context.kept = block(MIB)
                return x * 2
            @staticmethod
            def backward(context, grad): return Double.apply(grad)
        x = leaf()
        torch.autograd.grad(Double.apply(x).sin().sum(), x, create_graph=True)
        block(64 * MIB)
    def function_transform():
        x = leaf()
        torch.func.grad(lambda x: x.sin().sum())(x)
        block(64 * MIB)

    @pytest.mark.parametrize("repeat", range(5))
    @pytest.mark.parametrize(
        "work", [dropped_gradient, gradient_with_a_graph, gradient_with_a_python_object, function_transform]
    )
    def test_it(work, repeat): work()

    def test_hooks_still_run_on_autograds_thread():
        x, threads = leaf(), []
        x.register_hook(lambda _: threads.append(threading.get_ident()))
        gradient(x)
        assert threads != [threading.get_ident()] and len(threads) == 1
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows what a thread waits for")
@pytest.mark.usefixtures("real_processes")
@pytest.mark.slow
def test_what_a_backward_pass_held_is_freed_before_the_next_line(cuda):
    cuda.write(SCHEDULING + SCENARIOS)
    peaks = cuda.run(fresh=True).expect(passed=21).each("peak")
    del peaks["test_hooks_still_run_on_autograds_thread"]
    assert peaks == dict.fromkeys(peaks, 68 * MIB)


def test_a_memory_pool_reserves_the_same_before_and_after_a_graph(cuda, torch_loaded):
    if torch_loaded.__version__ < "2.14":
        pytest.skip("this torch's history may name no pool")
    cuda.write("""
        def use_a_pool():
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_reserved()
            block(512 * MIB)
            pool = torch.cuda.MemPool()
            with torch.cuda.use_mem_pool(pool):
                block(512 * MIB)
            assert torch.cuda.max_memory_reserved() - before == 1024 * MIB
        def test_before(): use_a_pool()
        def test_graph():
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                block(MIB).fill_(1)
        def test_after(): use_a_pool()
    """)
    reserved = cuda.run(fresh=True).expect(passed=3).each("reserved_peak")
    assert reserved["test_before"] == reserved["test_after"] == 1024 * MIB
