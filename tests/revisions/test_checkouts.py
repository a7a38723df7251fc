"""Git, the checkout and its imports. Nothing here loads torch."""

import os
import shlex
import signal
import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES

import msgspec
import pytest

from pytest_gpumem.errors import GpumemError
from pytest_gpumem.gate.results import Run
from pytest_gpumem.revisions import imports
from pytest_gpumem.revisions.cache import CacheEntry
from pytest_gpumem.revisions.checkout import carry_over, check_out, find_ignored
from pytest_gpumem.revisions.differences import unbuilt_changes
from pytest_gpumem.revisions.git import Repository
from pytest_gpumem.revisions.plan import Plan, Revision


def test_the_base_is_where_the_branch_left(make_clone):
    clone = make_clone()
    fork = clone.commit({"a": "1"})
    assert Repository(clone.path).merge_base("main") == (fork, f"main ({fork[:7]})")
    clone.commit({"a": "2"})
    clone.git("checkout", "-b", "topic", fork)
    clone.commit({"b": "1"})
    clone.write({"c": "untracked"})
    repository = Repository(clone.path)
    assert repository.merge_base("main") == (fork, f"the merge base with main ({fork[:7]})")
    assert repository.changed_since(fork) == {"b", "c"}
    for name in ("mian", "--all", "main:a"):
        with pytest.raises(GpumemError, match="is no revision"):
            repository.merge_base(name)
    with pytest.raises(GpumemError, match="needs a git clone"):
        Repository(clone.path.parent)


@pytest.mark.parametrize(
    ("how", "name"),
    [
        (["--depth=1"], "main"),
        (["--depth=1"], "origin/main"),
        (["--depth=1"], "v1"),
        (["--depth=1"], "HEAD~2"),
        (["--depth=1", "--no-single-branch"], "main"),
        (["--single-branch"], "main"),
    ],
)
def test_the_command_that_is_given_mends_the_clone(make_clone, how, name):
    origin = make_clone("origin")
    fork = origin.commit({"a": "1"})
    origin.git("tag", "v1")
    origin.commit({"a": "2"})
    origin.git("checkout", "-b", "topic", fork)
    origin.commit({"b": "1"})
    origin.commit({"b": "2"})
    clone = make_clone("clone", *how, "--branch=topic", origin.path.as_uri())
    with pytest.raises(GpumemError) as refusal:
        Repository(clone.path).merge_base(name)
    clone.git(*shlex.split(str(refusal.value).rpartition(": git ")[2]))
    assert Repository(clone.path).merge_base(name).id == fork


def test_a_checkout_has_submodules_and_build_products_and_touches_nothing(make_clone, tmp_path, monkeypatch):
    library = make_clone("library")
    library.commit({"lib.py": "old", ".gitignore": "*.so"})
    clone = make_clone()
    clone.git("submodule", "add", library.path.as_uri(), "vendor")
    base = clone.commit({"pkg/a.py": "old", "far/b.py": "old", ".gitignore": "_version.py\n*.bin\nenv\n.c\n"})
    library.commit({"lib.py": "new"})
    clone.git("submodule", "update", "--remote")
    clone.commit({"pkg/a.py": "new"})
    clone.git("sparse-checkout", "set", "--no-cone", "/*", "!/far")
    clone.git("config", "core.splitIndex", "true")
    clone.write({"pkg/_version.py": "1", "vendor/x.so": "", "env/pyvenv.cfg": "", ".c/x": "", "new.py": ""})
    make_clone("clone/other", library.path.as_uri())
    with (clone.path / "weights.bin").open("wb") as file:
        file.truncate(33 << 20)
    monkeypatch.setenv("GIT_INDEX_FILE", str(clone.path / ".git/index"))  # as in a pre-commit hook
    before, folder, repository = clone.state(), tmp_path / "base", Repository(clone.path)

    check_out(repository, base, folder)
    assert (Repository(folder).find("HEAD"), Repository(folder).changed_since(base)) == (base, set())
    carry_over(find_ignored(repository, ()), clone.path, folder)
    assert [(folder / name).read_text() for name in ("pkg/a.py", "far/b.py", "vendor/lib.py")] == ["old"] * 3
    assert {path.name for path in folder.glob("[!.]*")} == {"pkg", "far", "vendor", "other", "weights.bin"}
    assert (folder / "vendor/x.so").exists()
    assert (folder / "weights.bin").is_symlink()
    assert (folder / "pkg/_version.py").write_text("2") == 1
    assert "new.py" in repository.changed_since(base)
    assert clone.state() == before


FINDER = """
import importlib.util, sys
class Finder:
    def find_spec(name, path=None, target=None):
        files = {{"pkg": "pkg/__init__.py", **{more}}}
        if name in files:
            return importlib.util.spec_from_file_location(name, "{src}/" + files[name])
sys.meta_path.insert({where}, Finder)
"""
PROBE = """
import subprocess, sys, pkg.core, pkg.gone, pkg._version
print(pkg.core.AGE)
try: import pkg.added
except ImportError: print("none")
sys.stdout.flush()
subprocess.run([sys.executable, "-c", "import pkg.core; print(pkg.core.AGE)"])
"""


@pytest.fixture
def run_at_base(make_clone, tmp_path):
    """In an environment inside the project, into which `install(site_packages, src)` puts the package."""
    clone = make_clone()
    old = {"src/pkg/__init__.py": "", "src/pkg/core.py": "AGE = 'old'", "src/pkg/gone.py": ""}
    base = clone.commit({**old, "pyproject.toml": "", ".gitignore": "_version.py\nbuild\n*.so\n"})
    clone.commit({"src/pkg/core.py": "AGE = 'new'", "src/pkg/gone.py": None, "src/pkg/added.py": ""})
    clone.write({"src/pkg/_version.py": ""})
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", clone.path / "env"], check=True)

    def run(install, code=PROBE):
        install(next(clone.path.glob("env/lib/*/site-packages")), clone.path / "src")
        repository, checkout, startup = (
            Repository(clone.path),
            tmp_path / "s/checkout/c",
            tmp_path / "s/startup",
        )
        ignored = find_ignored(repository, ())
        check_out(repository, base, checkout)
        layout = imports.lay_out(repository.top, checkout, checkout, ignored)
        carry_over(ignored, repository.top, checkout)
        imports.write_startup(layout, startup)
        command = [clone.path / "env/bin/python", "-c", code.replace("SRC", str(clone.path / "src"))]
        output = subprocess.check_output(command, cwd=checkout, env={"PYTHONPATH": str(startup)}, text=True)
        return output.split(), imports.verify(layout, ignored, startup, "main")

    return run


def by_path(site, src):
    (site / "pkg.pth").write_text(str(src))


def by_finder(site, src, where=99, more=()):
    (site / "finder.py").write_text(FINDER.format(src=src, where=where, more=dict(more)))
    (site / "pkg.pth").write_text("import finder")


def by_finder_of_each_file(site, src):
    by_finder(site, src, 0, {f"pkg.{name}": f"pkg/{name}.py" for name in ("core", "added")})


def by_link(site, src):
    (site / "pkg").symlink_to(src / "pkg")


def by_tree_of_links(site, src):
    (tree := src.parent / "build/editable/pkg").mkdir(parents=True)
    for file in (src / "pkg").iterdir():
        (tree / file.name).symlink_to(file)
    by_path(site, tree.parent)


@pytest.mark.parametrize("install", [by_path, by_finder, by_finder_of_each_file, by_link, by_tree_of_links])
def test_each_kind_of_editable_install_gives_the_old_code(run_at_base, install):
    assert run_at_base(install)[0] == ["old", "none", "old"]


@pytest.mark.parametrize("where", ["site-packages", "build"])
def test_an_installed_copy_is_refused(run_at_base, where):
    def by_copy(site, src):
        (folder := src.parent / "build" if where == "build" else site).mkdir(exist_ok=True)
        subprocess.run(["cp", "-r", src / "pkg", folder], check=True)
        by_path(site, folder)

    with pytest.raises(GpumemError, match=rf"import pkg from .*/clone/.*{where}/pkg/.* pip install -e "):
        run_at_base(by_copy, "import pkg.core")


def test_a_library_may_have_the_name_of_a_projects_folder(run_at_base):
    def with_library(site, src):
        (site / "pkg").mkdir()
        (site / "pkg/__init__.py").write_text("print('library')")

    assert run_at_base(with_library, "import pkg")[0] == ["library"]


def test_a_file_that_is_loaded_by_its_path_is_refused(run_at_base):
    code = "import importlib.machinery as m; m.SourceFileLoader('c', 'SRC/pkg/core.py').load_module()"
    with pytest.raises(GpumemError, match=r"imported today's .*src/pkg/core\.py"):
        run_at_base(by_path, code)


def test_a_change_to_compiled_code_is_said_not_to_be_compared(run_at_base):
    import _testbuffer as extension

    def with_extension(site, src):
        subprocess.run(
            ["cp", extension.__file__, src / f"pkg/_testbuffer{EXTENSION_SUFFIXES[0]}"], check=True
        )
        by_path(site, src)

    extensions = run_at_base(with_extension, "import pkg._testbuffer")[1].extensions
    assert extensions == ["pkg._testbuffer"]
    assert "csrc/k.cu is not compared" in unbuilt_changes(extensions, ["a.py", "csrc/k.cu"])
    assert unbuilt_changes(extensions, ["a.py"]) is None


def test_the_cache_holds_only_while_nothing_changes(make_clone, tmp_path):
    clone = make_clone()
    clone.commit({".gitignore": "*.bin\n*.json"})
    clone.write({"data.bin": "1", "../dependency.py": "1"})
    run = Run(platform="cpu", torch="2.5")
    empty = {name: [] for name in ("args", "tests", "settings", "outputs")}
    plan = Plan(rootdir="", folder="", folder_is_on_path=False, given={}, head=run, **empty)

    def entry(commit="a", environment=(), **changes):
        ignored = find_ignored(Repository(clone.path), [str(clone.path / "report.json")])
        return CacheEntry(
            commit, msgspec.structs.replace(plan, **changes), dict(environment), clone.path, ignored
        )

    for file in ("../dependency.py", "data.bin"):
        entry().write(Revision(run), [str(tmp_path / "dependency.py")])
        clone.write({"report.json": file})
        assert entry(environment={"GITHUB_RUN_ID": "2"}).read() == Revision(run)
        others = [entry("b"), entry(environment={"BATCH": "2"}), entry(head=Run(platform="cpu", torch="2.6"))]
        others += [entry(**{name: ["x"]}) for name in ("args", "tests", "settings")]
        assert [each.read() for each in others] == [None] * 6
        clone.write({file: "22"})
        assert entry().read() is None
    entry().write(Revision(run), [])
    for file in (tmp_path / "cache").rglob("*.json"):
        file.write_text('{"revision": ')
    assert entry().read() is None


HANGS = """
import os, subprocess, sys, time
child = subprocess.Popen(["sh", "-c", "trap '' INT TERM; sleep 100"])
with open(os.environ["PIPE"], "w") as pipe:
    print(os.getpid(), child.pid, file=pipe)
time.sleep(100)
"""
MEASURES = """
import os, pathlib, signal
from pytest_gpumem.gate.results import Run
from pytest_gpumem.revisions import git, plan, running
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for a job in the background
here, head = pathlib.Path.cwd(), Run(platform="cpu", torch="")
what = plan.Plan(rootdir=str(here), folder=str(here), folder_is_on_path=False, args=["-p", "gpumem"],
    given={}, tests=["test_it.py::test_it"], settings=[], outputs=[], head=head)
repository = git.Repository(here)
running.Runner(repository, what, os.environ).measure(repository.resolve("HEAD"))
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_nothing_is_left_after_a_signal(make_clone, scratch, tmp_path, number):
    clone = make_clone()
    clone.commit({"conftest.py": HANGS, "test_it.py": ""})
    os.mkfifo(pipe := tmp_path / "pipe")
    before, environment = clone.state(), {**os.environ, "PIPE": str(pipe)}
    with subprocess.Popen([sys.executable, "-c", MEASURES], cwd=clone.path, env=environment) as process:
        pids = subprocess.check_output(["cat", pipe], text=True, timeout=120).split()
        assert list(scratch.glob("gpumem-*/checkout/clone/conftest.py"))
        process.send_signal(number)
    assert process.returncode == -number
    assert (list(scratch.iterdir()), clone.state()) == ([], before)
    states = subprocess.run(["ps", "-o", "stat=", "-p", ",".join(pids)], capture_output=True, text=True)
    assert [state for state in states.stdout.split() if not state.startswith("Z")] == []
