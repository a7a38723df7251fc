"""Gate a training step of a 70-billion-parameter model on 64 GPUs, from one process with none.

pytest examples/dry_run -k 70b --gpumem-dry-run=h100 --gpumem-world-size=64    # passes
pytest examples/dry_run -k 70b --gpumem-dry-run=h100 --gpumem-world-size=16    # fails: CUDA out of memory
"""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

# The size of Llama 3 70B. test_7b_training_step.py shows the rotary embedding that this leaves out.
VOCABULARY, WIDTH, HIDDEN, LAYERS, TOKENS = 128_256, 8192, 28_672, 80, 8192
HEAD_WIDTH, QUERY_HEADS, KEY_HEADS = 128, 64, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.heads = nn.Linear(WIDTH, (QUERY_HEADS + 2 * KEY_HEADS) * HEAD_WIDTH, bias=False)
        self.output = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 2 * HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        return checkpoint(self.compute, x, use_reentrant=False)

    def compute(self, x):
        heads = self.heads(self.attention_norm(x)).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
        query, key, value = heads.split([QUERY_HEADS, KEY_HEADS, KEY_HEADS], dim=1)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        gate, up = self.up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(functional.silu(gate) * up)


@pytest.fixture
def process_group():
    dist.init_process_group("nccl")  # as under torchrun
    yield
    dist.destroy_process_group()


@pytest.mark.skipif(
    "not config.getoption('gpumem_world_size')", reason="add --gpumem-dry-run=h100 --gpumem-world-size=64"
)
@pytest.mark.gpumem(fits="h100")
def test_sharded_training_step(process_group):
    with torch.device("meta"):
        blocks = [Block() for _ in range(LAYERS)]
        head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.RMSNorm(WIDTH), head)
    assert sum(weight.numel() for weight in model.parameters()) > 70_000_000_000
    for module in (*blocks, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32))
    model.to_empty(device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens = torch.randint(VOCABULARY, (1, TOKENS + 1), device="cuda")

    for _ in range(2):  # the second step is the first with AdamW's state in place
        functional.cross_entropy(model(tokens[:, :-1])[0].float(), tokens[0, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
