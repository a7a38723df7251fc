import os
import subprocess
import sys

import pytest

from pytest_gpumem import dryrun
from pytest_gpumem.dryrun import values


@pytest.fixture
def python():
    """Runs a new Python, as a dry run of `on` or else as this process is, and returns what it printed."""

    def run(*arguments, on=None, **variables):
        environment = dryrun.child_environment(dryrun.parse_machine(on)) if on else os.environ
        result = subprocess.run(
            [sys.executable, "-X", "faulthandler", *map(str, arguments)],
            env={**environment, **variables},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


@pytest.fixture
def machine():
    """The machine that this process is a dry run of."""
    current = dryrun.active()
    if current is None:
        pytest.skip("this process is on a real GPU: use `pytest-gpumem dry-run h100x2 -- pytest`")
    return current


@pytest.fixture
def reports(machine):
    """The (kind, call) pairs that the runtime reports during the test."""
    seen = []
    dryrun.watch(lambda kind, call: seen.append((kind, call)))
    yield seen
    dryrun.watch(None)


@pytest.fixture
def nothing_unknown(reports):
    yield
    assert [report for report in reports if report[0] in ("read", "unmodelled")] == []


@pytest.fixture(autouse=True)
def own_budget():
    with values.account(values.DEFAULT_BUDGET):
        yield
