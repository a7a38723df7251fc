"""A test that passes under plain pytest passes under the plugin, and prints nothing more."""

import sys

import pytest

from pytest_gpumem import dryrun

MIB = 1 << 20


def test_every_patched_function_can_be_pickled_copied_and_kept_on_a_class(project):
    project.write("""
        import copy, inspect, os, pickle, pkgutil, unittest.mock
        from concurrent.futures import ProcessPoolExecutor, process
        from multiprocessing import get_context
        from pytest_gpumem.capture.bindings import PATCHES

        def test_pickles():
            found = []
            for path in ["os._exit", "os.kill", "os.killpg", *sum(PATCHES.values(), [])]:
                if path.startswith(("triton", "torch._inductor", "torch._dynamo")): continue  # slow imports
                try: function = pkgutil.resolve_name(path)
                except AttributeError: continue  # not in this torch
                if hasattr(function, "__wrapped__"):
                    found.append(path)
                    assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function
            assert len(found) > 3 and found[:3] == ["os._exit", "os.kill", "os.killpg"]
        def test_a_dead_worker_breaks_the_pool():
            with ProcessPoolExecutor(1, get_context("fork")) as pool:
                with pytest.raises(process.BrokenProcessPool):
                    pool.submit(os._exit, 1).result()
        def test_a_builtin_does_not_become_a_method():
            class Signaller:
                send = os.kill
            Signaller().send(os.getpid(), 0)
        def test_it_looks_as_it_did():
            assert (os.kill.__name__, repr(os.kill)) == ("kill", "<built-in function kill>")
            assert list(inspect.signature(os.kill).parameters) == ["pid", "signal"]
            with unittest.mock.patch("os.kill", autospec=True) as kill:
                os.kill(os.getpid(), 0)
            kill.assert_called_once()
        def test_errors_are_its_own():
            with pytest.raises(TypeError, match="cannot be interpreted as an integer"):
                os.kill("1", 15)
    """)
    project.run().expect(passed=5)


@pytest.mark.dryrun
@pytest.mark.usefixtures("real_processes")
@pytest.mark.slow
def test_warnings_as_errors_in_a_pytest_that_is_a_child(cuda, monkeypatch, tmp_path):
    """That is how xdist's workers and the run at another revision start."""
    monkeypatch.delenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD")
    monkeypatch.setenv("GPUMEM_CHILDREN", str(tmp_path))
    # An editable install lists no modules, and pytest rewrites those that a wheel lists.
    listed = cuda.pytester.mkdir("listed-0.dist-info")
    (listed / "METADATA").write_text("Name: listed\nVersion: 0\n")
    (listed / "entry_points.txt").write_text("[pytest11]\ngpumem = pytest_gpumem.plugin\n")
    (listed / "RECORD").write_text("pytest_gpumem/__init__.py,,\npytest_gpumem_startup.py,,\n")
    (cuda.path / "pytest_gpumem_startup.py").symlink_to(__import__("pytest_gpumem_startup").__file__)
    monkeypatch.setenv("PYTHONPATH", str(cuda.path), prepend=":")
    cuda.pytester.makeini("[pytest]\nfilterwarnings = error\n  ignore:Failed to initialize NumPy")
    cuda.write("def test_it(): block(MIB)")
    machine = dryrun.active() or dryrun.parse_machine("h100")
    command = [sys.executable, "-m", "pytest_gpumem", "dry-run", machine.name, "--", sys.executable, "-m"]
    result = cuda.pytester.run(*command, "pytest", "-p", "no:asyncio", "--gpumem-max-peak=1M")
    result.assert_outcomes(passed=1, warnings=0)


@pytest.mark.cuda
@pytest.mark.usefixtures("real_processes")
def test_a_measured_child_prints_nothing(cuda):
    """Its history starts on its main thread, and stops on ours."""
    cuda.write("""
        import subprocess, sys
        WORKER = "import sys, torch; x = torch.empty(1 << 20, device='cuda'); print(flush=True); input()"
        workers = []
        def test_starts():
            strict = ["-X", "dev", "-W", "error", "-W", "ignore:Failed to initialize NumPy"]
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            workers.append(subprocess.Popen([sys.executable, *strict, "-c", WORKER], **pipes))
            workers[0].stdout.readline()
        def test_ends(): assert workers.pop().communicate(b"\\n") == (b"", b"")
    """)
    assert cuda.run().expect(passed=2).tests["test_starts"]["peak"] == 4 * MIB


@pytest.mark.dryrun
@pytest.mark.parametrize("plugins", [("pytest_cov", "gpumem"), ("gpumem", "pytest_cov")], ids="-".join)
@pytest.mark.slow
@pytest.mark.usefixtures("real_processes")
def test_coverage_of_a_module_whose_package_imports_torch(cuda, monkeypatch, plugins):
    monkeypatch.setenv("LD_PRELOAD", "")
    monkeypatch.delenv("GPUMEM_DRY_RUN_MACHINE", raising=False)
    cuda.write("from some import module", "some/__init__.py")
    cuda.write("def count(): return torch.ones(5, device='cuda').sum().item()", "some/module.py")
    cuda.write("import some\ndef test_it(): assert some.module.count() == 5 + len(some.module.block(0))")
    cuda.options = [f"-p{name}" for name in plugins]
    run = cuda.run("--gpumem-dry-run=h100", "--cov=some.module", "--cov-fail-under=100", fresh=True)
    assert (run.code, run.each("peak")) == (0, {"test_it": 24})
