"""Prints, as JSON, every event of the allocator in some small programs that read no value."""

import json

import torch
from torch import nn
from workloads import train

torch.autograd.set_multithreading_enabled(False)  # its thread races this one to free tensors
torch.set_autocast_cache_enabled(False)  # it is emptied in the order of host addresses


def solvers():
    x = torch.randn(8, 16, 16, device="cuda", requires_grad=True)
    (torch.fft.rfft2(x).abs().sum() + torch.linalg.inv_ex(x)[0].sort()[0].cumsum(0).sum()).backward()


PROGRAMS = {
    "transformer": lambda: train(nn.TransformerEncoderLayer(64, 4, batch_first=True), torch.randn(2, 16, 64)),
    "convolutions": lambda: train(
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)), torch.randn(2, 3, 9, 9)
    ),
    "lstm": lambda: train(nn.LSTM(8, 16, num_layers=2, dropout=0.1), torch.randn(5, 4, 8)),
    "embedding": lambda: train(nn.Embedding(99, 8), torch.arange(64)),
    "solvers": solvers,
}

found = {"one": torch.ones(1, device="cuda").item()}
for name, program in PROGRAMS.items():
    torch.cuda.memory._record_memory_history(context=None, stacks="python")
    program()
    entries = torch.cuda.memory._snapshot()["device_traces"][0]
    found[name] = [(entry["action"], entry["addr"], entry["size"]) for entry in entries]
    torch.cuda.memory._record_memory_history(None)
print(json.dumps(found))
