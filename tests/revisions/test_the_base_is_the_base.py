"""A run against a revision harms no file, and compares rightly or fails. All with default options."""

import os
import shutil
from importlib.machinery import EXTENSION_SUFFIXES

import pytest

MIB = 1 << 20
LIB = """
import torch
N = {}
def step(n=1): return torch.ones(N * n << 20, dtype=torch.uint8)
"""
GROWN = {"lib.py": LIB.format(50)}


@pytest.fixture
def clone(cpu, make_clone):
    clone = make_clone(cpu.path)
    clone.write(
        {
            ".gitignore": ".pytest_cache\nreport.json\ncheckpoints\ndata\n*.so",
            "tox.ini": "[pytest]\npythonpath = .",
            "lib.py": LIB.format(1),
            "test_other.py": "import lib\ndef test_other(): lib.torch.ones(9)",
        }
    )
    return clone


def peaks(outcome, name):
    test = outcome.tests[name]
    return test["baseline"] and test["baseline"]["peak"] // MIB, test["peak"] // MIB


def test_the_base_does_not_write_to_a_large_ignored_folder(cpu, clone):
    test = "import lib\ndef test_save(tmp_path): lib.torch.save(lib.step(), {})"
    clone.commit({"test_a.py": test.format("'checkpoints/last.pt'")})
    clone.write({"test_a.py": test.format("tmp_path / 'last.pt'"), "checkpoints/last.pt": ""})
    (checkpoint := clone.path / "checkpoints/last.pt").write_bytes(weights := os.urandom(40 * MIB))
    outcome = cpu.run("--gpumem-against=HEAD")
    assert (outcome.code, peaks(outcome, "test_save")) == (0, (1, 1))
    assert checkpoint.read_bytes() == weights


def test_the_base_is_measured_with_todays_data(cpu, clone):
    clone.commit({"test_a.py": "import lib\ndef test_a(): lib.step(int(open('data/batch.txt').read()))"})
    clone.write({"data/batch.txt": "60", "data/big.bin": ""})
    os.truncate(clone.path / "data/big.bin", 40 * MIB)
    assert cpu.run("--gpumem-against=HEAD").code == 0
    clone.write({"data/batch.txt": "1", **GROWN})
    outcome = cpu.run("--gpumem-against=HEAD")
    assert (outcome.code, peaks(outcome, "test_a")) == (1, (1, 50))


@pytest.mark.parametrize("edit", ["", "    # a comment"], ids=["in another file", "in an edited file"])
def test_a_chance_failure_at_the_base_hides_no_growth(cpu, clone, tmp_path, edit):
    (flag := tmp_path / "down").touch()
    test = f"""
        import lib, os
        def test_a():
            if os.path.exists({str(flag)!r}): os.remove({str(flag)!r}); raise OSError("hub timed out")
            lib.step()
    """
    clone.commit({"test_a.py": test})
    clone.write({**GROWN, "test_a.py": test + edit})
    outcome = cpu.run("--gpumem-against=HEAD").expect(passed=1, failed=1)
    assert peaks(outcome, "test_a") == (1, 50)
    assert "failed there" not in outcome.words.partition("once more")[2]


def test_a_test_is_mended_only_if_edited_code_ran_before_its_assertion_failed(cpu, clone):
    tests = """
        import lib, os
        def test_result(): assert lib.step().all()
        def test_data(): assert os.path.exists("fetched"); lib.step()
    """
    clone.commit({"test_a.py": tests, "lib.py": LIB.format(1).replace("ones", "zeros")})
    clone.write({"lib.py": LIB.format(1), "fetched": ""})
    outcome = cpu.run("--gpumem-against=HEAD").expect(passed=3)
    assert outcome.code == 1
    assert "could not be compared: test_a.py::test_data failed" in outcome.words
    assert "(and 1 more)" not in outcome.words


def test_only_a_test_that_is_held_to_nothing_fails_the_run_for_lacking_a_base(cpu, clone):
    tests = """
        import lib, pytest
        def test_turned_on(): {skip}; lib.step()
        def test_listed(): {fail}; lib.step()
        def test_idle(): {fail}
        @pytest.mark.gpumem(max_peak="1G")
        def test_budget(): {fail}; lib.step()
    """
    needs_data = (
        "import lib, os, pytest\ndef test_data(): os.path.exists('fetched') or pytest.skip(); lib.step()"
    )
    clone.commit({"test_a.py": tests.format(skip="pytest.skip()", fail="1 / 0"), "test_b.py": needs_data})
    clone.write({"test_a.py": tests.format(skip="pass", fail="pass"), "fetched": ""})
    outcome = cpu.run("--gpumem-against=HEAD", "-ogpumem_unmeasurable=*listed").expect(passed=6)
    assert outcome.code == 1
    assert "a test could not be compared: test_b.py::test_data was skipped at HEAD" in outcome.words
    assert " more)" not in outcome.words


def test_a_variable_that_names_the_project_leads_to_the_base(cpu, clone, monkeypatch, tmp_path):
    (tmp_path / "link").symlink_to(clone.path)
    values = {"ROOT": "{}", "LIST": "/usr:{}/", "URL": "file://{}", "FLAG": "-v --root={}"}
    for name, value in values.items():
        monkeypatch.setenv(f"PROJECT_{name}", value.format(clone.path))
    monkeypatch.setenv("PROJECT_LINK", str(tmp_path / "link"))
    test = """
        import lib, os, pytest, re
        @pytest.mark.parametrize("name", ["ROOT", "LIST", "URL", "FLAG", "LINK"])
        def test_a(name):
            root = re.split("://|[:=]", os.environ[f"PROJECT_{name}"])[-1]
            with open(root + "/batch.txt") as file: lib.step(int(file.read()))
    """
    clone.commit({"test_a.py": test, "batch.txt": "1"})
    clone.write({"batch.txt": "50"})
    outcome = cpu.run("--gpumem-against=HEAD").expect(passed=1, failed=5)
    assert {peaks(outcome, f"test_a[{name}]") for name in [*values, "LINK"]} == {(1, 50)}


def test_an_installed_copy_is_refused(cpu, clone, tmp_path, on_path):
    clone.write({"pyproject.toml": '[project]\nname = "mypkg"', "code/mypkg/__init__.py": LIB.format(1)})
    clone.commit({"test_a.py": "def test_a(): __import__('mypkg').step()"})
    clone.write({"code/mypkg/__init__.py": LIB.format(50)})
    on_path(shutil.copytree(clone.path / "code", tmp_path / "site-packages"))
    outcome = cpu.run("--gpumem-against=HEAD")
    assert (outcome.code, "a copy that stays the same" in outcome.words) == (4, True)


def test_a_change_to_compiled_code_fails_the_run(cpu, clone):
    import _testbuffer as extension

    clone.commit({"test_a.py": "import ctypes, glob\ndef test_a(): ctypes.CDLL(*glob.glob('./*.so'))"})
    clone.write({"kernel.cu": ""})
    shutil.copy(extension.__file__, clone.path / f"ops{EXTENSION_SUFFIXES[0]}")
    outcome = cpu.run("--gpumem-against=HEAD").expect(passed=2)
    assert (outcome.code, "The change to kernel.cu is not compared" in outcome.words) == (1, True)


def test_tests_are_compared_whatever_their_names_have_become(cpu, clone):
    tests = """
        import glob, lib, os, pytest
        @pytest.mark.parametrize("config", glob.glob(os.path.dirname(__file__) + "/configs/*.yaml"))
        def test_path_in_id(config): lib.step()
        @pytest.mark.parametrize("size", [1, 2])
        def test_{}(size): lib.step(size)
        def test_not_selected(): lib.step(3)
        class Shared:
            def test_inherited(self): lib.step(self.size)
        class Test{}(Shared): size = 2
    """
    moved = "import lib\ndef test_moved(): lib.step()\n"
    files = {"test_a.py": tests.format("old_name", "Before"), "configs/a.yaml": "", "old/test_b.py": moved}
    clone.commit({**files, "test_d.py": "import lib\ndef test_dropped(): lib.torch.zeros(3, 4).sum().item()"})
    added = "import lib\ndef test_added(): lib.step(3)"
    clone.write(
        {"test_a.py": tests.format("new_name", "After"), "test_c.py": moved, "test_d.py": added, **GROWN}
    )
    shutil.rmtree(clone.path / "old")
    outcome = cpu.run("--gpumem-against=HEAD", "-k", "not not_selected").expect(
        passed=2, failed=5, deselected=1
    )
    compared = {name: (old, peaks(outcome, name)[0]) for name, old in outcome.each("renamed_from").items()}
    assert compared == {
        "test_path_in_id[<rootdir>/configs/a.yaml]": (None, 1),
        "test_new_name[1]": ("test_a.py::test_old_name[1]", 1),
        "test_new_name[2]": ("test_a.py::test_old_name[2]", 2),
        "TestAfter::test_inherited": ("test_a.py::TestBefore::test_inherited", 2),
        "test_moved": ("old/test_b.py::test_moved", 1),
        "test_added": (None, None),
        "test_other": (None, 0),
    }
    outcome = cpu.run("--gpumem-against=HEAD", "test_c.py::test_moved").expect(failed=1)
    assert outcome.tests["test_moved"]["notes"] == ["compared with old/test_b.py::test_moved, which has gone"]
