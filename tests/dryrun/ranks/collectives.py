"""Each collective against what one process computes on the CPU. A case that holds gives None."""

import os
import sys
import time
from functools import reduce

import torch
import torch.distributed as dist
from jobs import RANK, SIZE, case, run_cases
from torch.distributed.device_mesh import init_device_mesh

from pytest_gpumem import dryrun

RANKS = range(SIZE)
FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
reads = []


def of(rank, dtype=torch.float32, length=6):
    numbers = torch.randn(length, generator=torch.Generator().manual_seed(rank), dtype=torch.float64)
    if dtype.is_floating_point:  # from float16's subnormal numbers to its infinity
        return (numbers * torch.logspace(-8, 5, length)).to(dtype)
    return (numbers * 100).long().to(dtype)


def empty(length=6, dtype=torch.float32):
    return torch.empty(length, dtype=dtype, device="cuda")


def unknown():
    return torch.empty(1 << 30, device="cuda").normal_()[:6]  # beyond the budget


def expect(tensor, wanted):
    reads.clear()
    torch.testing.assert_close(tensor.cpu(), wanted, rtol=0, atol=0, equal_nan=True)
    assert reads == []


def expect_unknown(tensor):
    reads.clear()
    tensor.cpu()
    assert reads == [("read", "it is beyond the budget of --gpumem-values")]


@case
def reductions():
    steps = {"SUM": torch.add, "PRODUCT": torch.mul, "MAX": torch.maximum, "MIN": torch.minimum}
    for dtype in (*FLOATS, torch.int8, torch.uint8, torch.int32, torch.int64):
        for name, step in steps.items():
            dist.all_reduce(x := of(RANK, dtype, 5000).cuda(), getattr(dist.ReduceOp, name))
            expect(x, reduce(step, [of(rank, dtype, 5000) for rank in RANKS]))
    dist.all_reduce(x := torch.tensor([RANK == 1, False]).cuda())
    expect(x, torch.tensor([True, False]))


@case
def averages_and_scaled_sums():
    for dtype in (*FLOATS, torch.int64):
        dist.all_reduce(x := torch.tensor([SIZE * 2 * RANK], dtype=dtype).cuda(), dist.ReduceOp.AVG)
        expect(x, torch.tensor([SIZE * (SIZE - 1)], dtype=dtype))
    for factor in (RANK + 0.5, torch.tensor([RANK + 0.5]).cuda()):
        dist.all_reduce(x := torch.ones(2).cuda(), dist._make_nccl_premul_sum(factor))
        expect(x, torch.full([2], SIZE * SIZE / 2))


@case
def zeros_and_views():
    x = torch.zeros(6, device="cuda") if RANK != 1 else of(1).cuda()
    dist.all_reduce(x[2:4], dist.ReduceOp.MAX)
    wanted = of(1) * (RANK == 1)
    wanted[2:4] = of(1)[2:4].clamp(min=0)
    expect(x, wanted)
    dist.broadcast(part := x[:3] if RANK else torch.zeros(3, device="cuda"), 0)
    expect(part, torch.zeros(3))


@case
def rooted():
    dist.broadcast(x := of(RANK).cuda(), 1)
    expect(x, of(1))
    dist.reduce(x := of(RANK).cuda(), 1)
    expect(x, sum(map(of, RANKS)) if RANK == 1 else of(RANK))
    dist.scatter(x, [of(rank + 9).cuda() for rank in RANKS] if RANK == 1 else None, 1)
    expect(x, of(RANK + 9))
    dist.gather(x, parts := [empty() for _ in RANKS] if RANK == 1 else None, 1)
    for rank, part in enumerate(parts or ()):
        expect(part, of(rank + 9))


@case
def gathered_and_scattered():
    dist.all_gather_into_tensor(x := empty(6 * SIZE), of(RANK).cuda())
    expect(x, torch.cat([of(rank) for rank in RANKS]))
    dist.all_gather(parts := [empty(rank + 1) for rank in RANKS], of(RANK)[: RANK + 1].cuda())
    expect(torch.cat(parts), torch.cat([of(rank)[: rank + 1] for rank in RANKS]))
    dist.reduce_scatter_tensor(x := empty(6 // SIZE), of(RANK).cuda())
    expect(x, sum(map(of, RANKS)).chunk(SIZE)[RANK])
    dist.all_to_all_single(x := empty(), of(RANK).cuda())
    expect(x, torch.cat([of(rank).chunk(SIZE)[RANK] for rank in RANKS]))
    sent = [rank + 1 for rank in RANKS]
    dist.all_to_all_single(
        x := empty(SIZE * sent[RANK]), of(RANK)[: sum(sent)].cuda(), [RANK + 1] * SIZE, sent
    )
    expect(x, torch.cat([of(rank)[: sum(sent)].split(sent)[RANK] for rank in RANKS]))
    dist.all_to_all(parts := [empty() for _ in RANKS], [of(RANK * SIZE + rank).cuda() for rank in RANKS])
    expect(torch.cat(parts), torch.cat([of(rank * SIZE + RANK) for rank in RANKS]))


@case
def a_ring_of_large_messages():
    length, before = 4 << 20, (RANK - 1) % SIZE
    steps = (
        (dist.irecv, x := empty(length), before),
        (dist.isend, of(RANK, length=length).cuda(), (RANK + 1) % SIZE),
    )
    for work in dist.batch_isend_irecv([dist.P2POp(*step) for step in steps]):
        work.wait()
    expect(x, of(before, length=length))


@case
def objects():
    dist.all_gather_object(got := [None] * SIZE, "x" * 1000**RANK)
    assert got == ["x" * 1000**rank for rank in RANKS]
    dist.broadcast_object_list(got := [RANK, {"from": RANK}], 1)
    assert got == [1, {"from": 1}]
    dist.gather_object(RANK, got := [None] * SIZE if RANK == 0 else None)
    assert got == (None if RANK else list(RANKS))
    dist.scatter_object_list(got := [None], [str(rank) for rank in RANKS])
    assert got == [str(RANK)]
    if RANK < 2:
        (dist.recv_object_list if RANK else dist.send_object_list)(got, 1 - RANK)
        assert got == ["0"]


@case
def smaller_groups():
    group = dist.new_group([0, SIZE - 1])
    if RANK in (0, SIZE - 1):
        dist.all_reduce(x := of(RANK).cuda(), group=group)
        expect(x, of(0) + of(SIZE - 1))
    mesh = init_device_mesh("cuda", (1, SIZE))
    for dim, wanted in enumerate([of(RANK), sum(map(of, RANKS))]):
        dist.all_reduce(x := of(RANK).cuda(), group=mesh.get_group(dim))
        expect(x, wanted)


@case
def what_one_rank_does_not_know():
    def mine():
        return unknown() if RANK == 1 else of(RANK).cuda()

    dist.all_reduce(x := mine())
    expect_unknown(x)
    dist.all_gather_into_tensor(x := empty(6 * SIZE), mine())
    expect_unknown(x)
    dist.broadcast(x := mine(), 1)
    expect_unknown(x)
    dist.broadcast(x := mine().clone(), 0)
    expect(x, of(0))


@case
def a_barrier_waits():
    mark = os.path.join(sys.argv[1], "mark")
    if RANK == 1:
        time.sleep(0.2)
        os.mkdir(mark)
    dist.barrier()
    assert os.path.exists(mark)


torch.cuda.set_device(RANK)
dist.init_process_group(
    "nccl", f"file://{sys.argv[1]}/store", rank=RANK, world_size=SIZE, device_id=torch.device("cuda", RANK)
)
dryrun.watch(lambda *report: report[0] == "random" or reads.append(report))
run_cases()
dist.destroy_process_group()
