"""Gate a training step of a 7-billion-parameter language model, with no GPU.

pytest examples/dry_run -k 7b --gpumem-dry-run=h100    # passes
pytest examples/dry_run -k 7b --gpumem-dry-run=l4      # fails: CUDA out of memory
"""

import pytest
import torch
from torch import nn
from torch.nn import functional

# The shape of Mistral 7B.
VOCABULARY, WIDTH, HIDDEN, LAYERS = 32_000, 4096, 14_336, 32
HEAD_WIDTH, QUERY_HEADS, KEY_HEADS = 128, 32, 8


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(WIDTH, QUERY_HEADS * HEAD_WIDTH, bias=False)
        self.key = nn.Linear(WIDTH, KEY_HEADS * HEAD_WIDTH, bias=False)
        self.value = nn.Linear(WIDTH, KEY_HEADS * HEAD_WIDTH, bias=False)
        self.output = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x, angles):
        query, key, value = (
            project(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(
            rotate(query, angles), rotate(key, angles), value, is_causal=True, enable_gqa=True
        )
        return self.output(attended.transpose(1, 2).flatten(2))


def rotate(x, angles):
    cos, sin = angles
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(WIDTH), Attention()
        self.mlp_norm = nn.RMSNorm(WIDTH)
        self.gate = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.up = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x, angles):
        x = x + self.attention(self.attention_norm(x), angles)
        normed = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm = nn.RMSNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        x = self.embedding(tokens)
        frequencies = 10_000 ** -(torch.arange(0, HEAD_WIDTH, 2, device=x.device) / HEAD_WIDTH)
        turns = torch.arange(tokens.shape[1], device=x.device)[:, None] * frequencies
        angles = turns.cos().to(x.dtype), turns.sin().to(x.dtype)
        for block in self.blocks:
            x = block(x, angles)
        return self.head(self.norm(x))


@pytest.mark.skipif("not config.getoption('gpumem_dry_run')", reason="add --gpumem-dry-run=h100")
@pytest.mark.gpumem(max_peak="58G")
def test_training_step():
    # Build it on the device: 7 billion weights made on the CPU would need real memory.
    with torch.device("meta"):
        model = LanguageModel().bfloat16()
    model.to_empty(device="cuda")
    assert sum(weight.numel() for weight in model.parameters()) > 7_000_000_000
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens = torch.randint(VOCABULARY, (1, 2049), device="cuda")

    for _ in range(2):  # the second step is the first with AdamW's state in place
        scores = model(tokens[:, :-1])
        functional.cross_entropy(scores[0].float(), tokens[0, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
