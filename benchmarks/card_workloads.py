"""Work whose memory is compared between a card and a dry run of it. Add a function to WORKLOADS.

`python card_workloads.py NAME...` prints a line of JSON for each, as it ends. It needs only torch: the
figures are the allocator's own, and the plugin's stand beside them where it can be imported.
"""

import gc
import importlib.util
import json
import sys
from contextlib import nullcontext

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel


def train(model, batch, forward=None):
    optimizer = torch.optim.AdamW(model.cuda().parameters())
    for _ in range(2):
        with torch.autocast("cuda", torch.float16):
            output = (forward or model)(batch.cuda())
        (output[0] if isinstance(output, tuple) else output).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def make_mlp():
    return nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024))


def mlp():
    train(make_mlp(), torch.zeros(2048, 1024))


def encoder_layer():
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        train(nn.TransformerEncoderLayer(512, 8, batch_first=True), torch.zeros(16, 512, 512))


def transformers_llama():
    import transformers

    config = transformers.LlamaConfig(
        hidden_size=512, intermediate_size=1408, num_hidden_layers=4, num_attention_heads=8, vocab_size=8000
    )
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(config)
    train(model, torch.zeros(4, 512, dtype=torch.long), lambda ids: model(ids, labels=ids).loss)


def convolutions():
    layers = nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.Conv2d(64, 64, 3), nn.ConvTranspose2d(64, 8, 4, 2)
    train(nn.Sequential(*layers), torch.zeros(8, 3, 96, 96))


def torchvision_resnet50():
    import torchvision

    train(torchvision.models.resnet50(), torch.zeros(32, 3, 224, 224))


def cudnn_attention():
    qkv = [torch.ones(4, 8, 1024, 64, device="cuda", dtype=torch.half, requires_grad=True) for _ in range(3)]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        nn.functional.scaled_dot_product_attention(*qkv, is_causal=True).sum().backward()


def lstm():
    train(nn.LSTM(128, 512, num_layers=2), torch.zeros(100, 64, 128))


def gru_with_dropout():
    train(nn.GRU(128, 512, num_layers=2, dropout=0.1), torch.zeros(100, 64, 128))


def solvers():
    matrix = torch.eye(512, device="cuda") * 2
    for solve in (torch.linalg.inv, torch.linalg.cholesky, torch.linalg.qr, torch.linalg.eigh):
        solve(matrix)


def fft():
    torch.fft.irfft2(torch.fft.rfft2(torch.ones(16, 500, 500, device="cuda")))


def cuda_graph():
    model, batch, side = make_mlp().cuda(), torch.zeros(256, 1024, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.no_grad():
        with torch.cuda.stream(side):
            model(batch)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side):
            model(batch)
    graph.replay()
    torch.cuda.synchronize()


def compiled():
    model = make_mlp()
    train(model, torch.zeros(2048, 1024), torch.compile(model))


# With the package that each needs. Graphs and compiling come late, since they change the process for good.
WORKLOADS = {
    mlp: "torch",
    encoder_layer: "torch",
    transformers_llama: "transformers",
    convolutions: "torch",
    torchvision_resnet50: "torchvision",
    cudnn_attention: "torch",
    lstm: "torch",
    gru_with_dropout: "torch",
    solvers: "torch",
    fft: "torch",
    cuda_graph: "torch",
    compiled: "triton",
}


def figures(workload):
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()
    with _measuring() as measured:
        workload()
        after = torch.cuda.memory_stats()
    found = {
        name: after[f"{name}_bytes.all.peak"] - before[f"{name}_bytes.all.current"]
        for name in ("requested", "allocated", "reserved")
    }
    if measured is not None:
        found |= {name: getattr(measured, name) for name in ("peak", "unreleased", "workspace", "notes")}
    return found


def _measuring():
    try:
        from pytest_gpumem import measure
    except ImportError:
        return nullcontext()
    return measure(device="cuda")


def outcome(workload):
    if importlib.util.find_spec(WORKLOADS[workload]) is None:
        return {"skipped": f"{WORKLOADS[workload]} is not installed"}
    try:
        return figures(workload)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"[:300]}


if __name__ == "__main__":
    torch.cuda.init()
    chosen = [workload for workload in WORKLOADS if workload.__name__ in sys.argv or not sys.argv[1:]]
    print(json.dumps({"workloads": [workload.__name__ for workload in chosen]}), flush=True)
    for workload in chosen:
        print("\n" + json.dumps({workload.__name__: outcome(workload)}), flush=True)
