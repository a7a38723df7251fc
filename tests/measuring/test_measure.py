"""`pytest_gpumem.measure()`."""

import pytest

import pytest_gpumem


def test_in_a_script(project):
    project.write(
        """
        import pytest_gpumem
        with pytest_gpumem.measure(device=DEVICE) as outer:
            kept = block(100)
            with pytest_gpumem.measure(ignore=["*::block"]) as inner:
                block(5000), torch.empty(5, device=DEVICE)
            cycle = [block(7)]
            cycle.append(cycle)
            del cycle
        print(outer, inner, outer.allocations, outer.unreleased_count, list(outer.devices), outer.notes)
        """,
        "script.py",
    )
    device = {"cuda": "cuda:0", "cpu": "cpu"}[project.device]
    assert project.pytester.runpython("script.py").outlines == [
        f"<Measurement peak=5120 unreleased=100> <Measurement peak=20 unreleased=0> 4 1 ['{device}'] []"
    ]


@pytest.mark.cuda
def test_a_mock_of_cudas_state_does_not_choose_the_device(cuda):
    cuda.write(
        """
        import pytest_gpumem, unittest.mock
        block(1)
        with unittest.mock.patch("torch.cuda.is_available", return_value=False):
            with pytest_gpumem.measure() as mocked: block(10)
        with pytest_gpumem.measure() as later: block(20)
        print(mocked.peak, later.peak)
        """,
        "script.py",
    )
    assert cuda.pytester.runpython("script.py").outlines == ["10 20"]


def test_it_nests_in_a_measured_test(project):
    project.write("""
        import pytest_gpumem
        def test_it():
            held = block(100)
            with pytest_gpumem.measure() as inner:
                block(20)
                del held
            assert (inner.peak, inner.earlier_freed, inner.earlier_freed_count) == (20, 100, 1)
            block(110)
    """)
    assert project.run().expect(passed=1).each("peak") == {"test_it": 120}


def test_figures_can_be_read_after_an_exception_and_not_before_the_end(torch_loaded):
    with pytest.raises(pytest_gpumem.GpumemError, match="after the `with` block"):  # noqa: PT012, SIM117
        with pytest_gpumem.measure(device="cpu") as result:
            torch_loaded.empty(25)
            print(result.peak)
    assert result.peak == 100


def test_a_bad_device_gets_the_right_spelling():
    with (
        pytest.raises(pytest_gpumem.GpumemError, match="Did you mean cuda"),
        pytest_gpumem.measure(device="cdua"),
    ):
        pass
