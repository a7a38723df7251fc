"""Budgets from markers and options."""

import pytest


def test_a_marker_alone_measures_its_test_and_no_other(project):
    project.write("""
        @pytest.mark.gpumem(max_peak=100)
        def test_at(): block(100)
        @pytest.mark.gpumem(max_peak=100)
        def test_over(): block(101)
        def test_unmarked(): block(MIB)
    """)
    outcome = project.run(report=False).expect(passed=2, failed=1)
    assert "1 over-budget, 1 ok" in outcome.output
    assert "test_unmarked" not in outcome.output


def test_a_leak_fails_the_teardown_and_a_failed_peak_is_still_measured_to_the_end(project):
    project.write("""
        kept = []
        @pytest.mark.gpumem(max_leak=9)
        def test_leak(): kept.append(block(10))
        @pytest.mark.gpumem(max_peak=1)
        def test_peak(): kept.append(block(20))
    """)
    outcome = project.run().expect(passed=1, failed=1, errors=1)
    assert "ERROR at teardown of test_leak" in outcome.output
    assert outcome.each("unreleased") == {"test_leak": 10, "test_peak": 20}
    assert set(outcome.each("outcome").values()) == {"failed"}


def test_markers_merge_by_keyword_and_the_closest_wins(best):
    best.write("""
        pytestmark = pytest.mark.gpumem(max_peak=1000, max_leak=1)
        def test_module(): block(1)
        @pytest.mark.gpumem(max_peak=2000)
        class TestClass:
            def test_class(self): block(1)
            @pytest.mark.gpumem(max_peak=3000, max_leak=None)
            @pytest.mark.parametrize("n", [1, pytest.param(2, marks=pytest.mark.gpumem(max_peak=4000))])
            def test_own(self, n): block(1)
            @pytest.mark.gpumem(False)
            def test_left_alone(self): block(MIB)
    """)
    assert best.run("--gpumem-max-peak=1", "--gpumem-max-leak=5").expect(passed=5).each("budgets") == {
        "test_module": {"max_peak": 1000, "max_leak": 1},
        "TestClass::test_class": {"max_peak": 2000, "max_leak": 1},
        "TestClass::test_own[1]": {"max_peak": 3000},
        "TestClass::test_own[2]": {"max_peak": 4000},
    }


def test_a_marker_that_a_fixture_adds_counts(best):
    best.write("""
        @pytest.fixture
        def budget(request): request.applymarker(pytest.mark.gpumem(max_peak=1))
        def test_it(budget): block(2)
    """)
    best.options = ["-p", "gpumem"]
    best.run(report=False).expect(failed=1)


def test_ignored_sites_count_in_neither_figure(project):
    project.write("""
        import functools
        @functools.cache
        def freqs(size): return torch.empty(size, device=DEVICE)
        @functools.cache
        def table(): return torch.empty(500, device=DEVICE)
        @pytest.mark.gpumem(ignore=["*/test_it.py::freqs"])
        def test_it(): freqs(1000), table(), block(10)
    """)
    test = project.run("-o", "gpumem_ignore=*::table").tests["test_it"]
    assert (test["peak"], test["unreleased"]) == (10, 0)


def test_no_gpumem_turns_everything_off(best):
    best.write("""
        @pytest.mark.gpumem(max_peak=1)
        def test_marked(gpumem):
            with gpumem.excluded(), gpumem.region("part", max_peak=1): block(2)
            steps = []
            gpumem.assert_no_growth(lambda: steps.append(block(2)))
            assert len(steps) == 5
        def test_reads_a_figure(gpumem):
            with gpumem.region("part") as part: block(2)
            assert part.peak < 3
    """)
    outcome = best.run("--no-gpumem", "--strict-markers").expect(passed=1, skipped=1)
    assert outcome.report is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("max_peek='1G'", "unknown keyword 'max_peek'. Did you mean max_peak?"),
        ("max_peak='2 gigs'", "max_peak: '2 gigs' is not a size"),
        ("max_leak=-1", "max_leak: '-1' is negative"),
        ("max_peak=True", "'True' is not a size"),
        ("max_peak=1.5", "Add a unit, as in 1.5G"),
        ("tolerance='lots'", "'lots' is not a tolerance"),
        ("tolerance=0.05", "'0.05' is not a tolerance"),
        ("ignore=['rope.py']", "'rope.py' matches no site"),
        ("ignore=3", "3 is not a list of sites"),
        ("'2G'", "Write max_peak='2G'"),
    ],
)
def test_a_bad_marker_stops_the_run_before_any_test(best, arguments, message):
    best.write(f"""
        def test_first(): open("ran", "w").close()
        @pytest.mark.gpumem({arguments})
        def test_second(): pass
    """)
    outcome = best.run(report=False)
    assert outcome.code == pytest.ExitCode.USAGE_ERROR
    assert "test_it.py::test_second" in outcome.output
    assert message in outcome.output
    assert not (best.path / "ran").exists()
