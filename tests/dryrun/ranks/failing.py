"""Rank 1 lets rank 0 down, in a new group each time. A case gives the error that its rank got."""

import os
import signal
import sys
import time
from unittest import mock

import torch
import torch.distributed as dist
from jobs import RANK, case, run_cases


def error_of(call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except RuntimeError as error:
        return str(error)
    return None


def ones(length=4):
    return torch.ones(length, device="cuda")


def new_group():
    dist.all_reduce(ones(), group=(group := dist.new_group()))
    return group


def until_rank_0_is_done(key):
    store = dist.distributed_c10d._get_default_store()
    store.wait([key]) if RANK else store.set(key, "")


@case
def another_call():
    group = new_group()
    return error_of(dist.barrier, group) if RANK else error_of(dist.all_reduce, ones(), group=group)


@case
def another_size_and_then_the_same():
    group = new_group()
    return [error_of(dist.broadcast, ones(length), 0, group) for length in (4 + RANK, 4)]


@case
def destroyed():
    group = new_group()
    return dist.destroy_process_group(group) if RANK else error_of(dist.all_reduce, ones(), group=group)


@case
def idle():
    errors = []
    for index, group in enumerate([new_group(), dist.new_group()]):  # the second has made no call yet
        with mock.patch.dict(os.environ, GPUMEM_DRY_RUN_PATIENCE="1"):
            errors.append(None if RANK else error_of(dist.all_reduce, ones(), group=group))
        until_rank_0_is_done(f"idle {index}")
    return errors


@case
def slow():
    group, began = new_group(), time.monotonic()
    while RANK and time.monotonic() < began + 4:
        pass
    with mock.patch.dict(os.environ, GPUMEM_DRY_RUN_PATIENCE="1"):
        return error_of(dist.all_reduce, ones(), group=group)


@case
def killed_with_a_fork_alive():
    group = new_group()
    if RANK == 0:
        return error_of(dist.all_reduce, ones(), group=group)
    if os.fork() == 0:
        os.read(0, 1)  # until the test ends
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)


torch.cuda.set_device(RANK)
dist.init_process_group("nccl", f"file://{sys.argv[1]}/store", rank=RANK, world_size=2)
run_cases()
