"""Run with `pytest examples --gpumem`, then again with PLANT=regression or PLANT=leak."""

import pytest
import torch
from tiny_gpt import VOCABULARY, TinyGPT, next_token_loss, predict, train_step


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def model(device):
    return TinyGPT().to(device)


@pytest.fixture
def tokens(device):
    return torch.randint(VOCABULARY, (4, 128), device=device)


def test_train_step(model, tokens):
    """With no marker, --gpumem holds a test to its baseline."""
    optimizer = torch.optim.AdamW(model.parameters())
    train_step(model, optimizer, tokens)
    assert len(optimizer.state) == len(list(model.parameters()))


@pytest.mark.gpumem(max_peak="8M", max_leak=0)
def test_predict(model, tokens):
    """A budget holds with or without --gpumem."""
    assert predict(model, tokens).shape == (4,)


def test_regions(model, tokens, gpumem):
    with gpumem.region("training") as training:
        next_token_loss(model(tokens), tokens)
    with gpumem.region("inference", max_peak="8M") as inference, torch.no_grad():
        model(tokens)
    assert inference.peak < training.peak


def test_steady_state(model, tokens, gpumem):
    optimizer = torch.optim.AdamW(model.parameters())
    gpumem.assert_no_growth(lambda: train_step(model, optimizer, tokens))
