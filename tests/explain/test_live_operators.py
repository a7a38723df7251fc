"""Operator tables and kept traces of real torch programs, whose answers follow from their shapes."""

from pytest_gpumem.analysis.operators import memory_events, operator_table
from pytest_gpumem.analysis.profile import profile_trace
from pytest_gpumem.readers import read_trace

PROGRAMS = """
    kept = []

    @pytest.fixture
    def x():
        return torch.ones(64, 256, device=DEVICE)

    @pytest.fixture
    def weight():
        return torch.ones(512, 256, device=DEVICE, requires_grad=True)

    def test_linear(x, weight):
        with torch.no_grad():
            for _ in range(3):
                torch.nn.functional.linear(x, weight)

    def test_reshape(x):
        kept.append(x.T.reshape(-1))

    def test_widen(x):
        torch.vstack([x, x]).double()

    def test_triple_product(x, weight):
        torch.linalg.multi_dot([x, weight.detach().T, weight.detach()])

    def test_backward(x, weight):
        (x @ weight.T).backward(torch.ones(64, 512, device=DEVICE))
"""
X, WEIGHT, PRODUCT = 64 * 256 * 4, 512 * 256 * 4, 64 * 512 * 4


def kept_trace(project, name, suffix=".trace.json"):
    [path] = (project.path / "traces").glob(f"*{name}-*{suffix}")
    trace = read_trace(path)
    [device] = trace.memory
    return trace, device


def table(project, name):
    return {row.operator: row for row in operator_table(*kept_trace(project, name))}


def page_total(test, operator, column):
    [picture] = test["detail"]["devices"].values()
    tables = picture["operators"]
    rows = [row for part in tables["slices"] for row in part["rows"] if tables["names"][row[0]] == operator]
    return sum(row[tables["columns"].index(column)] for row in rows)


def test_operators_allocate_what_their_shapes_say(project):
    project.write(PROGRAMS)
    run = project.run("--gpumem-ops", "--gpumem-traces=traces", "--gpumem-html=page.html").expect(passed=5)

    linear = table(project, "test_linear")["aten::linear"]
    assert (linear.calls, linear.output, linear.persistent) == (3, 3 * PRODUCT, 0)
    assert page_total(run.tests["test_linear"], "aten::linear", "output") == 3 * PRODUCT

    reshape = table(project, "test_reshape")["aten::reshape"]
    assert (reshape.output, reshape.own_allocated, reshape.persistent) == (X, 0, X)
    assert page_total(run.tests["test_reshape"], "aten::reshape", "persistent") == X

    joined, widened = memory_events(*kept_trace(project, "test_widen"))
    assert (joined.size, joined.path[:2]) == (2 * X, ("aten::vstack", "aten::cat"))
    assert (widened.operator, widened.size) == ("aten::_to_copy (aten::empty_strided)", 4 * X)
    assert joined.allocated_at < widened.allocated_at < joined.released_at
    start = next(iter(run.tests["test_widen"]["devices"].values()))["start"]
    level = table(project, "test_widen")["aten::to"].level_at_end
    assert level == (start + 6 * X if project.device == "cuda" else None)

    chain = table(project, "test_triple_product")["aten::linalg_multi_dot"]
    assert (chain.temporary, chain.output, chain.net) == (PRODUCT, X, X)
    assert page_total(run.tests["test_triple_product"], "aten::linalg_multi_dot", "temporary") == PRODUCT

    # On CUDA, backward runs on a thread of its own.
    assert table(project, "test_backward")["MmBackward0"].output == WEIGHT


def test_operators_change_no_figure_and_kept_traces_have_the_gates(project):
    project.write(PROGRAMS)
    plain = project.run().expect(passed=5)
    run = project.run("--gpumem-ops", "--gpumem-traces=traces", "--gpumem-html=page.html").expect(passed=5)
    for name, test in plain.tests.items():
        expected = test["peak"], test["unreleased"], test["allocations"]
        assert tuple(run.tests[name][figure] for figure in ("peak", "unreleased", "allocations")) == expected
        [picture] = run.tests[name]["detail"]["devices"].values()
        assert picture["curve"]["running_peak"][-1] == test["peak"]
        for suffix in (".trace.json", ".pickle"):
            trace, device = kept_trace(project, name, suffix)
            figures = profile_trace(trace)[device].figures
            assert (figures.peak, figures.unreleased, figures.allocations) == expected
            assert device.startswith(project.device)
