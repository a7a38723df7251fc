import shutil
import socket
from pathlib import Path

import pytest

HELPERS = """
import concurrent.futures, multiprocessing, os, signal, subprocess, sys
import work

def start(target, *args, method="forkserver"):
    multiprocessing.set_forkserver_preload(["torch", "work"])
    child = multiprocessing.get_context(method).Process(target=target, args=args)
    child.start()
    return child

def run(target, *args, **how):
    child = start(target, *args, **how)
    child.join()
    return child.exitcode

def start_and_wait(target, mib):
    ours, theirs = multiprocessing.Pipe()
    child = start(target, mib, theirs)
    ours.recv()
    child.line = ours
    return child

def make_pool(size=1):
    multiprocessing.set_forkserver_preload(["torch", "work"])
    return multiprocessing.get_context("forkserver").Pool(size)
"""


@pytest.fixture
def parent(cuda):
    """A project whose tests start children. A fork server spares each of them the import of torch."""
    shutil.copy(Path(__file__).with_name("work.py"), cuda.path)
    (cuda.path / "helpers.py").write_text(HELPERS)
    return cuda


@pytest.fixture
def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    addresses = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", *addresses]
