"""Programs whose figures on real GPUs are public. `record_programs.py NAME...` prints each one's, in bytes.

accuracy.py has the records. A whole model needs a process of its own, as its record had: rounded bytes depend
on what the allocator has cached.
"""

import sys
from functools import partial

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


def workspace(dtype, image, weight, **options):
    """What one convolution takes and gives back, in the allocator's blocks."""
    image, weight = (torch.empty(shape, dtype=dtype, device="cuda") for shape in (image, weight))
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    _output = nn.functional.conv2d(image, weight, **options)
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


conv_bf16 = partial(workspace, torch.bfloat16, (2, 64, 128, 128), (64, 64, 3, 3), padding=1)
conv_fp32 = partial(workspace, torch.float32, (2, 64, 128, 128), (64, 64, 3, 3), padding=1)
conv_fp32_wide = partial(workspace, torch.float32, (4, 128, 64, 64), (128, 128, 3, 3), padding=1)
vit_patches = partial(workspace, torch.bfloat16, (4, 3, 224, 224), (768, 3, 16, 16), stride=16)
timesformer_patches = partial(workspace, torch.bfloat16, (128, 3, 224, 224), (768, 3, 16, 16), stride=16)
owlv2_patches = partial(workspace, torch.bfloat16, (1, 3, 1008, 1008), (1024, 3, 14, 14), stride=14)
particles_first = partial(workspace, torch.float16, (128, 4, 1, 8256), (64, 4, 1, 1))
particles_middle = partial(workspace, torch.float16, (128, 64, 1, 8256), (64, 64, 1, 1))
particles_last = partial(workspace, torch.float16, (128, 64, 1, 8256), (8, 64, 1, 1))


def video_fp32():
    torch.backends.cudnn.deterministic = True
    nn.Conv3d(256, 64, 3).cuda()(torch.empty(1, 256, 4, 1090, 1922, device="cuda"))
    return torch.cuda.max_memory_allocated()


def video_bf16():
    convolution = nn.Conv3d(3, 128, 3, padding=1).to("cuda", torch.bfloat16)
    with torch.no_grad():
        convolution(torch.empty(1, 3, 24, 740, 1316, dtype=torch.bfloat16, device="cuda"))
    return torch.cuda.max_memory_allocated()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(globals()[name]())
