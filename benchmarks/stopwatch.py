"""A pytest plugin for the benchmarks: it times the test loop, and provides the peers' fixtures."""

import json
import os
import resource
import time
from pathlib import Path

import pytest

PEER = os.environ.get("PEER")

seconds = {}


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop():
    start = time.perf_counter()
    try:
        return (yield)
    finally:
        seconds["loop"] = time.perf_counter() - start


def pytest_unconfigure():
    host_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    Path("stopwatch.json").write_text(json.dumps({**seconds, "host_memory": host_memory}))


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
        assert any(event.name == "[memory]" for event in run.events())

elif PEER == "leak-check":

    @pytest.fixture(autouse=True)
    def leak_checked(request):
        from torch.testing._internal.common_utils import CudaMemoryLeakCheck

        with CudaMemoryLeakCheck(None, request.node.name):
            yield
