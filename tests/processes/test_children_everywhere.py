"""Children count in a fixture's set-up, in a script, from before the run, and on a card that they share."""

import sys

import pytest

from pytest_gpumem.dryrun.machines import CONTEXT_SIZE

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("real_processes")]

MIB, GIB = 1 << 20, 1 << 30

IN_FIXTURES = """
    from helpers import *
    SIZE = int(os.environ.get("SIZE", 4))
    servers = []
    @pytest.fixture
    def converted(): run(work.allocate, SIZE)
    def test_converted(converted): pass
    @pytest.fixture(scope="module")
    def server():
        servers.append(pool := make_pool())
        pool.apply(work.keep, (8,))
        yield pool
        os.environ.get("LEAK") or pool.terminate()
    def test_served(server): server.apply(work.allocate, (1,))
    def test_asks_for_one(request, server):
        request.getfixturevalue("converted")
"""


@pytest.mark.slow
def test_in_a_fixture(parent, monkeypatch):
    parent.write(IN_FIXTURES)
    tests = parent.run("--gpumem-update").expect(passed=3).tests
    assert [(test["peak"], test["unreleased"]) for test in tests.values()] == [(0, 0), (0, 0), (MIB, 0)]
    server = tests["test_served"]["fixtures"]["server"]
    assert (server["held"], server["unreleased"], list(server["processes"])) == (8 * MIB, 0, ["pool worker"])
    monkeypatch.setenv("SIZE", "5")
    monkeypatch.setenv("LEAK", "1")
    words = parent.gate(fresh=True).expect(passed=1, failed=2, errors=1).words
    assert "allocate: fixture 'converted': peak is 5.00 MiB" in words
    assert "work.py:12: 5.00 MiB" in words
    assert "pool worker: fixture 'server': unreleased is 8.00 MiB" in words


SHARED_CARD = """
    from helpers import *
    def test_one_after_another(): run(work.allocate, 1024), run(work.allocate, 1024)
    def test_together():
        for child in [start_and_wait(work.allocate_and_wait, 1024) for _ in range(2)]:
            child.line.send(True), child.join()
    def test_on_two_cards():
        script = "import work; work.allocate(1024); input('.')"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        cards = [os.environ | {"CUDA_VISIBLE_DEVICES": card} for card in "01"]
        children = [subprocess.Popen([sys.executable, "-c", script], env=each, **pipes) for each in cards]
        [child.stdout.read(1) for child in children], [child.communicate(b"\\n") for child in children]
    @pytest.fixture
    def server():
        with make_pool() as pool:
            pool.apply(work.keep, (1024,))
            yield
    @pytest.mark.gpumem(fits="2G")
    def test_beside_one_that_only_holds(server): block(MIB)
"""


@pytest.mark.dryrun
@pytest.mark.slow
def test_processes_on_one_card_add_up(parent):
    parent.write(SHARED_CARD)
    outcome = parent.run(fresh=True).expect(passed=3, failed=1)
    footprints, one = outcome.each("footprint"), GIB + CONTEXT_SIZE + 64 * MIB
    assert [footprints[f"test_{name}"] for name in ("one_after_another", "together", "on_two_cards")] == [
        one,
        2 * one,
        one,
    ]
    assert "on one card: pool worker 1.76 GiB, the test 778 MiB" in outcome.words


@pytest.mark.slow
def test_one_that_allocated_as_a_conftest_was_imported(parent):
    conftest = (
        "import pytest\nfrom helpers import *\npytest.pool = make_pool()\npytest.pool.apply(work.keep, (8,))"
    )
    parent.pytester.makeconftest(conftest)
    parent.write(
        "from work import *\n@pytest.mark.gpumem(max_peak='1G')\n"
        "def test_it(): pytest.pool.apply(allocate, (3,))"
    )
    assert parent.run(fresh=True).expect(passed=1).each("peak") == {"test_it": 3 * MIB}
    parent.options = ["-p", "gpumem"]
    assert "where gpumem could not reach it" in parent.run(report=False, fresh=True).expect(failed=1).words


SCRIPT = """
from helpers import *
from pytest_gpumem import measure
if __name__ == "__main__":
    with measure() as first:
        pool = make_pool()
        pool.apply(work.allocate, (2,))
    with measure() as second:
        pool.apply(work.allocate, (3,))
    print("peaks", first.peak >> 20, second.processes["pool worker"].peak >> 20)
"""


@pytest.mark.slow
def test_in_a_script(parent):
    (parent.path / "script.py").write_text(SCRIPT)
    assert "peaks 2 3" in parent.pytester.run(sys.executable, "script.py").outlines
