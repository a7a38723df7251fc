"""What is the largest batch of a 1-billion-parameter model on a 24 GB card? It needs no GPU to answer.

pytest examples/dry_run/test_largest_batch.py --gpumem-dry-run=rtx4090 -s
"""

import pytest
import torch
from torch import nn
from torch.nn import functional

import pytest_gpumem

VOCABULARY, WIDTH, LAYERS, LENGTH = 32_000, 2048, 18, 1024

pytestmark = pytest.mark.skipif(
    "not config.getoption('gpumem_dry_run')", reason="add --gpumem-dry-run=rtx4090"
)


@pytest.fixture
def step():
    options = {"device": "cuda", "dtype": torch.bfloat16}
    layers = (
        nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, 0, batch_first=True, **options)
        for _ in range(LAYERS)
    )
    model = nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH, **options), *layers, nn.Linear(WIDTH, VOCABULARY, **options)
    )
    assert sum(weight.numel() for weight in model.parameters()) > 1_000_000_000
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def train(batch):
        tokens = torch.randint(VOCABULARY, (batch, LENGTH), device="cuda")
        functional.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    train(1)  # AdamW makes its state in the first step, and every try needs it
    return train


@pytest.mark.gpumem(fits="rtx4090")
def test_largest_batch(step):
    batch = pytest_gpumem.largest(step, fits="rtx4090", upto=64)
    print(f"\nThe largest batch is {batch} sequences of {LENGTH} tokens.")
    step(batch)
