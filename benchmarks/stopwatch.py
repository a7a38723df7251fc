"""A pytest plugin for the benchmarks: it times each test, and provides the peers' fixtures."""

import json
import os
import resource
import time
from pathlib import Path

import pytest

PEER = os.environ.get("PEER")
TESTS_A_TURN = int(os.environ["TESTS_A_TURN"])
TURN_SOCKET = int(os.environ["TURN_SOCKET"])

seconds = {}
failed = set()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """Wait for our turn every few tests, so that all contenders meet the same noise."""
    if len(seconds) % TESTS_A_TURN == 0:
        os.write(TURN_SOCKET, b".")
        os.read(TURN_SOCKET, 1)
    start = time.perf_counter()
    try:
        return (yield)
    finally:
        seconds[item.nodeid] = time.perf_counter() - start


def pytest_runtest_logreport(report):
    if not report.passed:
        failed.add(report.nodeid)


def pytest_unconfigure():
    host_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    found = {"seconds": seconds, "failed": sorted(failed), "host_memory": host_memory}
    Path(os.environ["STOPWATCH"]).write_text(json.dumps(found))


def pytest_collection_finish():
    """The peers' imports are not their cost per test."""
    if PEER == "profiler":
        import torch

        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
            pass
    elif PEER == "leak-check":
        import torch.testing._internal.common_utils


if PEER == "profiler":

    @pytest.fixture(autouse=True)
    def profiled():
        import torch

        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
        ) as run:
            yield
        run.events()

elif PEER == "history":

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call():
        """The least that a gate with sites can do: record, and never read."""
        import torch

        torch.cuda.memory._record_memory_history(stacks="python", context="alloc")
        try:
            return (yield)
        finally:
            torch.cuda.memory._record_memory_history(None)

elif PEER == "leak-check":

    @pytest.fixture(autouse=True)
    def leak_checked(request):
        from torch.testing._internal.common_utils import CudaMemoryLeakCheck, TestCase

        with CudaMemoryLeakCheck(TestCase(), request.node.name):
            yield
