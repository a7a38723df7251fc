"""A pytest plugin that runs a fixed sample of a suite, and logs each test's outcome and CPU time."""

import hashlib
import json
import socket
import time
from collections import Counter

import pytest


def pytest_addoption(parser):
    parser.addoption("--sample-size", type=int, default=400)
    parser.addoption("--sample-log")


def key_of(nodeid):
    """The same for a test's CPU and CUDA forms."""
    return nodeid.replace("cuda", "cpu")


def pytest_configure(config):
    def refuse(*_, **__):
        raise OSError("a sample uses no network")

    socket.getaddrinfo = refuse
    config.pluginmanager.register(Log(config.getoption("sample_log")))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """By a hash of the node id, and spread over test functions, so that no long list of parameters rules."""
    taken, ranks = Counter(), {}
    for item in sorted(items, key=lambda item: hashlib.md5(key_of(item.nodeid).encode()).digest()):
        function = item.nodeid.partition("[")[0]
        ranks[item] = taken[function]
        taken[function] += 1
    chosen = set(sorted(ranks, key=ranks.get)[: config.getoption("sample_size")])
    items[:] = [item for item in items if item in chosen]


class Log:
    def __init__(self, path):
        self.path, self.record = path, {}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item):
        self.record = {"key": key_of(item.nodeid), "nodeid": item.nodeid, "outcome": "passed"}
        start = time.process_time()
        returned = yield
        self.record["seconds"] = time.process_time() - start
        if self.path:
            with open(self.path, "a", encoding="utf-8") as log:
                print(json.dumps(self.record), file=log)
        return returned

    def pytest_runtest_logreport(self, report):
        if not report.passed and self.record.get("outcome") == "passed":
            crash = getattr(report.longrepr, "reprcrash", None)
            why = crash.message if crash else report.longrepr[2] if report.skipped else str(report.longrepr)
            self.record.update(outcome=report.outcome, why=why.strip().partition("\n")[0][:300])
