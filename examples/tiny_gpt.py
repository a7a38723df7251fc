"""A small language model. PLANT=regression and PLANT=leak each put a common bug in it."""

import os

import torch
from torch import nn

PLANT = os.environ.get("PLANT", "")
VOCABULARY = 2048

recent_logits = []


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.project_in = nn.Linear(width, 3 * width)
        self.project_out = nn.Linear(width, width)

    def forward(self, x):
        # Written out: the fused CPU kernel takes scratch for each thread, so its peak depends on the machine.
        query, key, value = self.project_in(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = query @ key.mT / key.shape[-1] ** 0.5
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
        weights = scores.masked_fill(future, -torch.inf).softmax(-1)
        return self.project_out((weights @ value).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.attention = Attention(width, heads)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        x = x + self.attention(self.norms[0](x))
        return x + self.mlp(self.norms[1](x))


class TinyGPT(nn.Module):
    def __init__(self, width=128, heads=4, layers=2):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


def next_token_loss(logits, tokens):
    log_probs = logits[:, :-1].flatten(0, 1).log_softmax(-1)
    targets = tokens[:, 1:].flatten()
    if PLANT == "regression":
        dense = torch.eye(VOCABULARY, device=logits.device)[targets]  # the planted regression
        return -(dense * log_probs).sum(-1).mean()
    return nn.functional.nll_loss(log_probs, targets)


def train_step(model, optimizer, tokens):
    next_token_loss(model(tokens), tokens).backward()
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def predict(model, tokens):
    logits = model(tokens)
    if PLANT == "leak":
        recent_logits.append(logits[:, -1].clone())  # the planted leak
    return logits[:, -1].argmax(-1)
