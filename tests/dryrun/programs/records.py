"""Programs whose figures on real GPUs are public. `records.py NAME` prints one's figure, in bytes.

Each needs a process of its own, as its record had: rounded bytes depend on what the allocator has cached.
"""

import sys

import torch
from torch import nn


def requested(which):
    return torch.cuda.memory_stats()[f"requested_bytes.all.{which}"]


def cross_entropy():
    scores = torch.randn(1024, 128000, device="cuda", dtype=torch.bfloat16)
    labels = torch.randint(0, 128000, (1024,), device="cuda")
    nn.functional.cross_entropy(scores.requires_grad_(), labels).backward()
    return requested("peak")


def cross_entropy_reserved():
    cross_entropy()
    return torch.cuda.max_memory_reserved()


def encoder_layer():
    attention = nn.MultiheadAttention(512, 8, batch_first=True).cuda().eval()
    mlp = nn.Sequential(nn.Linear(512, 2048), nn.ReLU(), nn.Linear(2048, 512)).cuda()
    first, second = nn.LayerNorm(512).cuda(), nn.LayerNorm(512).cuda()
    batch = torch.randn(16, 128, 512).cuda()
    with torch.no_grad():
        attended, _weights = attention(batch, batch, batch)
        hidden = first(batch + attended)
        second(hidden + mlp(hidden))
    return torch.cuda.max_memory_allocated()


def gpt2(checkpointed=False):
    import transformers

    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).train()
    if checkpointed:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters())
    loaded = requested("current")
    for _ in range(5):
        ids = torch.randint(0, 50257, (4, 512))
        optimizer.zero_grad()
        output = model(input_ids=ids.cuda(), labels=ids.cuda())
        output.loss.backward()
        optimizer.step()
    return requested("peak") - loaded


def gpt2_checkpointed():
    return gpt2(checkpointed=True)


def resnet50():
    import torchvision

    model = torchvision.models.resnet50().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, foreach=False)
    for step in range(4):
        if step == 2:
            steady = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
        images, labels = torch.zeros(32, 3, 224, 224).cuda(), torch.zeros(32, dtype=torch.long).cuda()
        loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad(set_to_none=False)
        loss.backward()
        optimizer.step()
    return torch.cuda.max_memory_allocated() - steady


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
