"""Ordinary training in each style. A case gives its losses, and its figures on each of REPEATS runs."""

import os
from unittest import mock

import torch
import torch.distributed as dist
from jobs import RANK, SIZE, case, run_cases
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import pytest_gpumem
from pytest_gpumem import dryrun

WIDTH, STEPS, REPEATS = 64, 3, int(os.environ.get("REPEATS", 1))
reads = []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def new_model(device="cuda"):
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block()).to(device)


def batch(seed):
    return torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(seed))


def train(model, seed=RANK, device="cuda"):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = model(batch(seed).to(device)).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def measured(run):
    figures = []
    reads.clear()
    for _ in range(REPEATS):
        with pytest_gpumem.measure(device="cuda") as measurement:
            losses = run()
        figures.append([measurement.peak, measurement.unreleased])
    return {"losses": losses, "figures": figures, "unknown": sorted(set(reads))}


@case
def on_cpu_alone():
    return {"losses": train(new_model("cpu"), 0, "cpu")}


@case
def on_cpu_with_gloo():
    model = DistributedDataParallel(new_model("cpu"), process_group=dist.new_group(backend="gloo"))
    return {"losses": train(model, device="cpu")}


@case
def ddp(group=None):
    return measured(lambda: train(DistributedDataParallel(new_model(), process_group=group)))


@case
def ddp_with_a_hook():
    def run():
        model = DistributedDataParallel(new_model(), find_unused_parameters=True)
        model.register_comm_hook(None, fp16_compress_hook)
        return train(model)

    return measured(run)


@case
def fsdp1():
    policy = ModuleWrapPolicy({Block})
    return measured(lambda: train(FullyShardedDataParallel(new_model(), auto_wrap_policy=policy)))


@case
def fsdp2():
    def run():
        model = new_model()
        for module in (*model, model):
            fully_shard(module)
        return train(model)

    return measured(run)


@case
def tensor_parallel():
    mesh = init_device_mesh("cuda", (SIZE,))

    def run():
        model = new_model()
        for block in model:
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        return train(model, 0)

    return measured(run)


@case
def pipeline():
    def run():
        block, losses = new_model()[RANK], []
        example = {"input_args": batch(0)[:4].cuda()} if torch.__version__ < "2.6" else {}
        stage = PipelineStage(block, RANK, 2, torch.device("cuda", RANK), **example)
        schedule = Schedule1F1B(stage, 2, lambda output, target: (output - target).square().mean())
        if RANK == 0:
            schedule.step(batch(0).cuda())
        else:
            schedule.step(target=torch.zeros(8, WIDTH).cuda(), losses=losses)
        return [loss.item() for loss in losses] or [block.up.weight.grad.abs().sum().item()]

    return measured(run)


@case
def nobody_waits(group=None):
    return measured(
        lambda: bool(dist.all_reduce(torch.ones(1 << 18, device="cuda"), group=group, async_op=True))
    )


@case
def with_the_watchdog_of_a_card():
    with mock.patch.dict(os.environ, TORCH_NCCL_BLOCKING_WAIT="0"):
        group = dist.new_group()
    return {"ddp": ddp(group), "nobody_waits": nobody_waits(group)}


@case
def rank_0_ends_before_the_first_call():
    group = dist.new_group()
    try:
        return {"error": RANK and dist.all_reduce(torch.ones(1, device="cuda"), group=group)}
    except RuntimeError as error:
        return {"error": str(error)}


torch.cuda.set_device(RANK)
dist.init_process_group("nccl")
dryrun.watch(lambda kind, text: kind in ("read", "unmodelled") and reads.append(text))
run_cases()
dist.destroy_process_group()
