"""What counts, on both back ends."""

import pytest

MIB = 1 << 20


def test_figures_are_requested_bytes(project):
    project.write("""
        kept = []
        def test_it():
            first, second = block(1_258_291), block(3)
            del first
            kept.extend([block(1001), second])
    """)
    test = project.run().tests["test_it"]
    assert [test[key] for key in ("peak", "unreleased", "unreleased_count", "allocations")] == [
        1_258_294,
        1004,
        2,
        3,
    ]


@pytest.mark.parametrize("report", [True, False], ids=["events", "counters"])
def test_older_memory_neither_counts_nor_earns_credit(project, report):
    project.write("""
        @pytest.fixture
        def box(): return [block(5000)]
        @pytest.mark.gpumem(max_peak=4999)
        def test_replaces(box):
            box.clear()
            box.append(block(5000))
    """)
    assert "5,000 bytes" in project.run(report=report).expect(failed=1).output


def test_a_fixture_asked_for_in_the_body_does_not_count(project):
    project.write("""
        @pytest.fixture(scope="module")
        def big(): return block(MIB)
        def test_it(request):
            small = block(10)
            request.getfixturevalue("big")
    """)
    test = project.run().tests["test_it"]
    assert (test["peak"], test["unreleased"], test["allocations"]) == (10, 0, 1)


def test_teardown_does_not_count(project):
    project.write("""
        kept = []
        @pytest.fixture
        def box():
            yield []
            kept.append(block(MIB))
        def test_it(box): box.append(block(10))
    """)
    test = project.run().tests["test_it"]
    assert (test["peak"], test["unreleased"]) == (10, 0)


@pytest.mark.parametrize("scope", ["class", "module", "session"])
def test_a_wider_fixture_holds_unreleased_memory_even_in_its_last_test(project, scope):
    project.write(f"""
        @pytest.fixture(scope={scope!r})
        def box():
            box = []
            yield box
            box.clear()
        class TestIt:
            def test_first(self, box): box.append(block(10))
            def test_last(self, box): box.append(block(20))
    """)
    assert project.run().each("unreleased") == {"TestIt::test_first": 10, "TestIt::test_last": 20}


def test_other_plugins_still_find_their_fixtures_in_funcargs(project):
    project.pytester.makeconftest("""
        def pytest_runtest_makereport(item, call):
            assert "box" in item.funcargs
            assert item.funcargs["tmp_path"].name and item.funcargs["request"].node is item
    """)
    project.write("""
        @pytest.fixture
        def box(): return []
        def test_it(box, tmp_path, request): box.append(block(10))
    """)
    assert project.run().expect(passed=1).each("unreleased") == {"test_it": 0}


def test_a_collection_that_frees_the_bodys_tensors_is_noted(project):
    project.write("""
        import gc
        def test_cycle():
            cycle = [block(MIB)]
            cycle.append(cycle)
            del cycle
            gc.collect(1)
            block(MIB)
        def test_other_garbage():
            tensor, cycle = block(MIB), []
            cycle.append(cycle)
            del cycle
            gc.collect()
    """)
    notes = project.run().each("notes")
    assert "the peak may be up to 1.00 MiB higher" in notes["test_cycle"][0]
    assert notes["test_other_garbage"] == []
    assert (
        "garbage collection"
        in project.gate("--gpumem-max-peak=1").expect(failed=2).words.split("= gpumem =")[0]
    )


def test_garbage_that_takes_several_collections_is_not_unreleased(project):
    project.write("""
        import gc
        registry, others = [], []
        class Plain: pass
        class Lingering:
            def __del__(self):
                cycle = [self]  # new garbage, which keeps this object through one collection
                cycle.append(cycle)
        class Owner:
            def __del__(self): registry.clear()
        def in_a_cycle(made):
            made.tensor, made.itself = block(10), made
            return made
        def unregister(listed):
            itself = yield
            try: yield
            finally: listed.clear()
        def suspended(listed):
            generator = unregister(listed)
            next(generator), generator.send(generator)
            return generator
        def test_lingering():
            held = in_a_cycle(Lingering())
            gc.collect()
        def test_lingering_behind_an_owner():
            registry.append(in_a_cycle(Lingering()))
            owner = in_a_cycle(Owner())
            gc.collect()
        def test_behind_a_generator():
            registry.append(in_a_cycle(Owner()))
            generator = suspended(registry)
            gc.collect()
        def test_behind_a_generator_behind_an_owner():
            others.append(in_a_cycle(Plain()))
            registry.append(suspended(others))
            owner = in_a_cycle(Owner())
            gc.collect()
    """)
    assert list(project.run().each("unreleased").values()) == [0, 0, 0, 0]


def test_the_backward_pass_takes_the_site_of_its_call(project):
    project.write("""
        def by_backward(x): x.sum().backward()
        def by_grad(x): return torch.autograd.grad((x * x).sum(), x)
        kept = []
        def test_it():
            x = torch.ones(1000, device=DEVICE, requires_grad=True)
            by_backward(x)
            kept.extend([x.grad, by_grad(x)])
    """)
    sites = project.run().tests["test_it"]["unreleased_sites"]
    assert sites == {"test_it.py::by_backward": 4000, "test_it.py::by_grad": 4000}


def test_a_site_is_the_users_innermost_function_on_every_python(project):
    project.write("""
        def build():
            return [torch.nn.Linear(10, 10, bias=False, device=DEVICE) for _ in range(2)]
        def test_it(): build()
    """)
    assert project.run().tests["test_it"]["peak_sites"] == {"test_it.py::build": 800}


def test_the_package_under_test_is_the_users_even_when_installed(project, monkeypatch):
    for package in ("my_lib", "other"):
        project.write(
            "def make(): return torch.empty(25, device=DEVICE)", f"env/site-packages/{package}/__init__.py"
        )
    project.pytester.makepyprojecttoml('[project]\nversion = "1"\nname = "my-lib"')
    monkeypatch.syspath_prepend(project.path / "env/site-packages")
    project.write("""
        import my_lib, other
        def test_it(): both = my_lib.make(), other.make()
    """)
    sites = project.run("test_it.py").tests["test_it"]["peak_sites"]
    assert sites == {"my_lib/__init__.py::make": 100, "test_it.py::test_it": 100}


def test_no_body_runs_twice_and_nothing_is_printed_into_it(project):
    project.write("""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]): pass
        runs, older = [], [block(10) for _ in range(2000)]
        @pytest.mark.gpumem(max_peak=1)
        def test_fails_the_gate(): runs.append(block(10).shape)
        def test_after(capfd, gpumem):
            with gpumem.region("frees") as frees:
                older.clear()
            assert frees.peak == 0
            assert len(runs) == 1 and capfd.readouterr() == ("", "")
    """)
    project.run().expect(failed=1, passed=1)


def test_compiled_code_is_compiled_as_without_the_gate(project):
    project.write("""
        graphs = []
        def backend(graph, inputs):
            graphs.append(graph)
            return graph.forward
        def step(x):
            (x * 2).sum().backward()
            return x + 1
        def test_it(recwarn):
            torch._dynamo.reset()
            torch.compile(step, backend=backend)(torch.ones(100, device=DEVICE, requires_grad=True))
            print("graphs:", len(graphs), "frames:", torch._dynamo.convert_frame.FRAME_COUNTER, "end")
            warned = str([each.message for each in recwarn])
            assert "gpumem" not in warned and "_cuda_" not in warned
    """)
    plain = project.run("-s", "--no-gpumem").expect(passed=1).output
    gated = project.run("-s").expect(passed=1)
    assert gated.output.split("graphs:")[1].split("end")[0] == plain.split("graphs:")[1].split("end")[0]
    assert gated.tests["test_it"]["peak"] >= 1200
