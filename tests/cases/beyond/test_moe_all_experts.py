"""A sparse layer sends every token through every expert, not only through those it was routed to."""

import os

import torch

DEVICE = os.environ.get("CASE_DEVICE", "cuda")
BUGGY = os.environ.get("CASE_BUGGY") == "1"

EXPERTS, WIDTH, HIDDEN, TOKENS = 8, 256, 1024, 4096


def dense(x, up, down, choice):
    inner = torch.bmm(x.expand(EXPERTS, -1, -1), up).relu_()  # culprit
    return torch.bmm(inner, down)[choice, torch.arange(len(x), device=x.device)]


def routed(x, up, down, choice):
    out = torch.zeros_like(x)
    for expert in range(EXPERTS):
        rows = (choice == expert).nonzero()[:, 0]
        out[rows] = (x[rows] @ up[expert]).relu_() @ down[expert]
    return out


def test_moe_all_experts():
    torch.manual_seed(0)
    up, down = (
        torch.randn(EXPERTS, WIDTH, HIDDEN, device=DEVICE),
        torch.randn(EXPERTS, HIDDEN, WIDTH, device=DEVICE),
    )
    x = torch.randn(TOKENS, WIDTH, device=DEVICE)
    choice = torch.arange(TOKENS, device=DEVICE) % EXPERTS
    assert (dense if BUGGY else routed)(x, up, down, choice).shape == x.shape
