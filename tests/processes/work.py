"""GPU work for children: work.py MIB [ENDING]"""

import os
import sys

import torch

KEPT = []


def allocate(mib):
    torch.empty(mib << 20, dtype=torch.uint8, device="cuda")  # line 12


def keep(mib):
    KEPT.append(torch.empty(mib << 20, dtype=torch.uint8, device="cuda"))  # line 16


def allocate_by_rank(rank, mib):
    allocate(mib + rank)


def allocate_in_a_group(store, mib):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=0, world_size=1)
    allocate(mib)
    torch.distributed.destroy_process_group()


def allocate_and_wait(mib, ready):
    allocate(mib)
    ready.send(True)
    ready.recv()


def allocate_and_wait_in_a_group(mib, ready):
    os.setpgrp()
    allocate_and_wait(mib, ready)


def allocate_and_exit(mib):
    allocate(mib)
    os._exit(0)


def allocate_and_crash(mib):
    allocate(mib)
    os.system(f"kill -9 {os.getpid()}")


def allocate_for_ever(mib, ready):
    allocate(mib)
    ready.send(True)
    while True:
        allocate(1)


def start_grandchild(mib):
    import multiprocessing

    child = multiprocessing.get_context("fork").Process(target=allocate, args=(mib,))
    child.start()
    child.join()


if __name__ == "__main__":
    allocate_by_rank(int(os.environ.get("RANK", 0)), int(sys.argv[1]))
