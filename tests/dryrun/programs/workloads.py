"""Prints, as JSON, the card that it ran on and the peaks of the workloads named, or of all."""

import json
import random
import sys

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel


def train(model, batch):
    optimizer = torch.optim.AdamW(model.cuda().parameters())
    for _ in range(2):
        with torch.autocast("cuda", torch.float16):
            output = model(batch.cuda())
        (output[0] if isinstance(output, tuple) else output).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def mlp():
    train(nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)), torch.zeros(2048, 1024))


def transformer():
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        train(nn.TransformerEncoderLayer(512, 8, batch_first=True), torch.zeros(16, 512, 512))


def convolutions():
    train(
        nn.Sequential(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.Conv2d(64, 64, 3)),
        torch.zeros(8, 3, 96, 96),
    )


def lstm():
    train(nn.LSTM(128, 512, num_layers=2), torch.zeros(100, 64, 128))


def churn():
    """Many holes of equal size, among which the allocator chooses by address."""
    choose, held = random.Random(0), {}
    for step in range(2000):
        held[choose.randrange(60)] = torch.empty(choose.choice([3, 5, 7, 12, 20]) << 18, device="cuda")
        if step % 50 == 0:
            torch.cuda.empty_cache()


def peaks(workload):
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    workload()
    stats = torch.cuda.memory_stats()
    return {name: stats[f"{name}_bytes.all.peak"] for name in ("requested", "allocated", "reserved")}


if __name__ == "__main__":
    card = torch.cuda.get_device_properties(0)
    name = f"sm{card.major}{card.minor}-{card.multi_processor_count}-{card.total_memory}"
    wanted = sys.argv[1:] or ["mlp", "transformer", "convolutions", "lstm", "churn"]
    print(json.dumps({"card": name, "peaks": {each: peaks(globals()[each]) for each in wanted}}))
