"""Finding the children that have a context. A file that is named as a driver's device stands in for it."""

import ctypes
import mmap
import os
import subprocess
import sys
import threading

import pytest

from pytest_gpumem import dryrun
from pytest_gpumem.capture.descendants import ContextSearch, _descendants

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the search reads /proc")

MIB = 1 << 20
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}


@pytest.fixture
def device(tmp_path):
    path = tmp_path / "dev" / "nvidia-uvm"
    path.parent.mkdir()
    path.write_bytes(bytes(mmap.PAGESIZE))
    return path


@pytest.fixture
def own_context(device):
    with device.open("r+b") as file, mmap.mmap(file.fileno(), 0):
        yield


@pytest.fixture
def search(tmp_path):
    """Searches once, and returns the processes that it found."""

    def run():
        ContextSearch(str(tmp_path), poll=False).search_once()
        return {int(path.stem) for path in tmp_path.glob("*.used")} - earlier

    earlier = {pid for pid, _ in _descendants(os.getpid())}  # other tests' servers
    return run


@pytest.mark.usefixtures("own_context")
def test_a_child_with_a_mapping_of_its_own_is_found(device, search):
    script = f"import mmap, os; kept = mmap.mmap(os.open({str(device)!r}, os.O_RDWR), 0); input('.')"
    with subprocess.Popen([sys.executable, "-c", script], **PIPES) as user, subprocess.Popen("cat", **PIPES):
        user.stdout.read(1)
        found = search()
        user.communicate(b"\n")
    assert found == {user.pid}


@pytest.mark.usefixtures("own_context")
def test_a_child_that_has_not_called_exec_yet_is_not(search, tmp_path):
    """It shares our memory, and is held there by opening a pipe that has no writer."""
    libc, actions, pid = ctypes.CDLL(None), ctypes.create_string_buffer(256), ctypes.c_int()
    libc.posix_spawn_file_actions_init(actions)
    for name in ("reached", "released"):
        os.mkfifo(tmp_path / name)
        libc.posix_spawn_file_actions_addopen(actions, 0, bytes(tmp_path / name), os.O_RDONLY, 0)
    arguments = (ctypes.byref(pid), b"true", actions, None, (ctypes.c_char_p * 2)(b"true"), None)
    spawning = threading.Thread(target=libc.posix_spawnp, args=arguments)
    spawning.start()
    (tmp_path / "reached").write_bytes(b"")
    found = search()
    (tmp_path / "released").write_bytes(b"")
    spawning.join()
    assert (found, os.waitpid(pid.value, 0)[1]) == (set(), 0)


@pytest.mark.dryrun
def test_a_dry_run_finds_a_grandchild_that_allocated_before_the_search_began(search):
    """And not its fork, which inherits the mapping."""
    script = "import ctypes, os, sys\n"
    script += "assert not ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(1))\n"
    script += "if os.fork(): print(os.getpid(), flush=True)\nsys.stdin.read()"
    environment = dryrun.child_environment(dryrun.parse_machine("h100"))
    command = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", script]
    with subprocess.Popen(command, env=environment, **PIPES) as shell:
        user = int(shell.stdout.readline())
        assert search() == {user}


@pytest.mark.dryrun
@pytest.mark.usefixtures("real_processes")
@pytest.mark.slow
def test_a_run_on_a_card_measures_tests_whose_children_never_touch_it(cuda, device):
    """The plugin takes its path for real cards, from the probe on, with the dry run's runtime as the card."""
    conftest = f"""
        import mmap, os, pytest_gpumem.dryrun
        pytest_gpumem.dryrun.active = lambda: None
        kept = mmap.mmap(os.open({str(device)!r}, os.O_RDWR), 0)
    """
    cuda.write(conftest, "conftest.py")
    cuda.write("""
        import multiprocessing, subprocess, time
        pytestmark = pytest.mark.gpumem(max_peak="1G")

        def test_a_fork_that_uses_it():
            child = multiprocessing.get_context("fork").Process(target=block, args=(2 * MIB,))
            child.start()
            child.join()
        def slowly(batch): time.sleep(0.2)
        def test_data_loader():
            block(MIB)
            forks = {"num_workers": 2, "multiprocessing_context": "fork"}
            list(torch.utils.data.DataLoader(range(4), collate_fn=slowly, **forks))
        @pytest.mark.parametrize("repeat", range(20))
        def test_commands(repeat):
            block(MIB)
            for _ in range(10): subprocess.run(["true"])
    """)
    run = cuda.run("--gpumem-strict", "--gpumem-update", fresh=True).expect(passed=22)
    peaks = run.each("peak")
    assert peaks.pop("test_a_fork_that_uses_it") == 2 * MIB
    assert set(peaks.values()) == {MIB}
    assert "dry run of" not in run.words
