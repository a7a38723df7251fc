"""What a failure says: what grew, who holds it, and what may be the cause."""

import pytest


def test_growth_names_a_small_site_and_not_the_largest(project):
    source = """
        def weights(): return torch.empty(10 * MIB, dtype=torch.uint8, device=DEVICE)
        def mask(): return torch.empty({}, dtype=torch.uint8, device=DEVICE)
        def test_it(): both = weights(), mask()
    """
    project.write(source.format(1024))
    project.gate("--gpumem-update")
    project.write("\n        # moved" + source.format("MIB"))
    outcome = project.gate().expect(failed=1)
    assert "1.00 KiB 1.00 MiB +1023 KiB test_it.py::mask test_it.py:7: 1.00 MiB def mask()" in outcome.words
    assert "weights" not in outcome.output


def test_a_site_that_the_baseline_left_out_has_a_bound(best):
    sites = "".join(f"def site{n}(): return torch.empty({{}} * 256, device=DEVICE)\n" for n in range(12))
    source = sites + f"def test_it(): held = {', '.join(f'site{n}()' for n in range(12))}"
    best.write(source.format(*range(1, 13)))
    best.gate("--gpumem-update")
    best.write(source.format(50, *range(2, 13)))
    assert "<=3.00 KiB 50.0 KiB +47.0 KiB test_it.py::site0" in best.gate().words


def test_the_command_in_a_failure_accepts_it(best):
    import shlex

    source = "@pytest.mark.parametrize('n', ['a b'])\ndef test_it(n): block({} * MIB)"
    best.write(source.format(1), "tests/test_it.py")
    best.gate("--gpumem-update", "--gpumem-baselines=memory")
    best.write(source.format(2), "tests/test_it.py")
    output = best.gate("--gpumem-baselines=memory").expect(failed=1).output
    best.run(*shlex.split(output.split("baseline: pytest")[1].splitlines()[0]), report=False).expect(passed=1)
    best.gate("--gpumem-baselines=memory").expect(passed=1)


@pytest.mark.parametrize(
    ("leak", "path"),
    [
        ("Box.shared = block(9)", "the global test_it.Box.shared"),
        ("store['key'] = Box(); store['key'].value = block(9)", "the global test_it.store['key'].value"),
        ("store[1] = Slotted(); store[1].value = block(9)", "the global test_it.store[1].value"),
        ("held = block(9); store[1] = lambda: held", "the global test_it.store[1].<closure of <lambda>>[0]"),
        ("fail_and_keep()", "store[1].__traceback__.<held in fail>, through a stored exception"),
        ("weight.grad = torch.zeros_like(weight)", "the global test_it.weight.grad"),
        ("import json; json.kept_by_a_test = block(9)", "the global json.kept_by_a_test"),
    ],
)
def test_the_holder_is_named(best, leak, path):
    best.write(f"""
        store, weight = {{}}, torch.ones(3, device=DEVICE, requires_grad=True)
        class Box: pass
        class Slotted: __slots__ = ["value"]
        def fail():
            held = block(9)
            raise ValueError
        def fail_and_keep():
            try: fail()
            except ValueError as error: store[1] = error
        def teardown_module(): vars(__import__("json")).pop("kept_by_a_test", None)
        def test_it(): {leak}
    """)
    (holder,) = best.run("--gpumem-max-leak=0").tests["test_it"]["holders"]
    assert holder["path"].endswith(path)


def test_it_says_so_when_no_holder_is_found(best, monkeypatch):
    monkeypatch.setattr("pytest_gpumem.capture.holders.search.SEARCH_SECONDS", 0.2)
    best.write("import ctypes\ndef test_it(): ctypes.pythonapi.Py_IncRef(ctypes.py_object(block(9)))")
    output = best.gate("--gpumem-max-leak=0").output
    assert "as uint8[9]" in output
    assert "no holder was found" in output


@pytest.mark.parametrize(
    "cache",
    [
        "import functools\n@functools.cache\ndef freqs(): return torch.ones(100, device=DEVICE)",
        "TABLE = torch.ones(9)\ndef freqs(): global TABLE; TABLE = TABLE.to(DEVICE, torch.float64)",
    ],
)
def test_a_first_use_cache_gets_an_ignore_line_that_works(best, cache):
    source = cache + "\n{}\ndef test_it(): freqs()"
    best.write(source.format(""))
    output = best.gate("--gpumem-max-leak=0").expect(passed=1, errors=1).output
    (marker,) = {line.strip() for line in output.splitlines() if "ignore=" in line}
    best.write(source.format(marker))
    best.gate("--gpumem-max-leak=0").expect(passed=1)


@pytest.mark.parametrize("draw", ["random.random()", "numpy.random.rand()"])
def test_only_a_test_that_drew_random_numbers_is_pointed_to_the_seed(best, draw):
    best.write(f"""
        import random, numpy
        def test_draws(): block(2), {draw}
        def test_does_not(): block(2)
    """)
    hints = best.run("--gpumem-max-peak=1").each("hints")
    assert "--gpumem-seed" in hints["test_draws"][0]
    assert hints["test_does_not"] == []


def test_a_failure_mentions_another_torch_and_thread_count(cpu):
    cpu.write("def test_it(): block(MIB)")
    cpu.baseline_file().parent.mkdir(parents=True)
    cpu.baseline_file().write_text("torch: 2.0.1\nthreads: 999\ntests: {test_it: {peak: 1}}")
    words = cpu.gate().expect(failed=1).words
    assert "recorded with torch 2.0.1" in words
    assert "recorded with 999 CPU threads" in words
