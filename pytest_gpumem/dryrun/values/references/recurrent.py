"""References for recurrent layers. A cell's workspace holds what torch's CUDA kernel would put there."""

from typing import Any

import torch
from torch import Generator, Tensor, enable_grad
from torch.autograd import grad as gradients

from pytest_gpumem.dryrun.values.references.table import aten, global_generator_seeded, reference

_MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")

_dropout_state = Generator()
"""As cuDNN's: torch seeds it after each manual_seed, and every call draws from it."""


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


@reference("_thnn_fused_lstm_cell")
def _lstm_cell(x: Tensor, h: Tensor, c: Tensor, x_bias: Tensor | None, h_bias: Tensor | None) -> Any:
    i, f, g, o = (_plus(x, x_bias) + _plus(h, h_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    c = f * c + i * g
    return o * c.tanh(), c, aten.cat([i, f, g, o], 1)


@reference("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(d_h: Any, d_c: Any, before: Tensor, c: Tensor, workspace: Tensor, _bias: bool) -> Any:
    i, f, g, o = workspace.chunk(4, 1)
    d_h = 0 if d_h is None else d_h
    d_c = _plus(d_h * o * (1 - c.tanh().square()), d_c)
    gates = [
        d_c * g * i * (1 - i),
        d_c * before * f * (1 - f),
        d_c * i * (1 - g * g),
        d_h * c.tanh() * o * (1 - o),
    ]
    d_gates = aten.cat(gates, 1)
    return d_gates, d_c * f, d_gates.sum(0)


@reference("_thnn_fused_gru_cell")
def _gru_cell(x: Tensor, h: Tensor, before: Tensor, x_bias: Tensor | None, h_bias: Tensor | None) -> Any:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = _plus(x, x_bias).chunk(3, 1), _plus(h, h_bias).chunk(3, 1)
    r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
    n = (x_n + r * h_n).tanh()
    return n + z * (before - n), aten.cat([r, z, n, before, h_n], 1)


@reference("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(d_h: Tensor, workspace: Tensor, _bias: bool) -> Any:
    r, z, n, before, h_n = workspace.chunk(5, 1)
    d_n = d_h * (1 - z) * (1 - n * n)
    d_r, d_z = d_n * h_n * r * (1 - r), d_h * (before - n) * z * (1 - z)
    d_x, d_hidden = aten.cat([d_r, d_z, d_n], 1), aten.cat([d_r, d_z, d_n * r], 1)
    return d_x, d_hidden, d_h * z, d_x.sum(0), d_hidden.sum(0)


@reference("_cudnn_init_dropout_state")
def _seed_dropout(_probability: float, _train: bool, state_seed: int, *_: Any) -> None:
    _dropout_state.manual_seed(state_seed)


def _layers(x: Tensor, weights: list[Tensor], h: Tensor, c: Any, settings: Any, seed: int) -> list[Tensor]:
    mode, _hidden, projected, layers, batch_first, dropout, train, both_ways, batch_sizes = settings[:9]
    has_bias = len(weights) // (layers * (1 + both_ways)) - bool(projected) == 4
    shared = ([h, c] if _MODES[mode] == "lstm" else h, weights, has_bias, layers, dropout, train, both_ways)
    run = getattr(aten, _MODES[mode])
    with global_generator_seeded(seed):
        if batch_sizes:
            return list(run.data(x, torch.LongTensor(batch_sizes), *shared))
        return list(run.input(x, *shared, batch_first))


@reference("_cudnn_rnn")
def _rnn(x: Tensor, weights: list[Tensor], _stride: int, flat: Any, h: Tensor, c: Any, *settings: Any) -> Any:
    seed = aten.randint(1 << 31, [1], generator=_dropout_state)
    output, h, *last = _layers(x, weights, h, c, settings, int(seed))
    return output, h, last[0] if last else None, seed.view(torch.uint8)  # in the reserve space


@reference("_cudnn_rnn_backward")
def _rnn_backward(x: Any, weights: list[Any], _stride: int, _flat: Any, h: Any, c: Any, *rest: Any) -> Any:
    _output, d_output, d_h, d_c, *settings, reserve, _wanted = rest
    seed = int(reserve[:8].view(torch.int64)) if len(reserve) >= 8 else 0
    with enable_grad():
        x, h, c, *weights = leaves = [
            t if t is None else t.detach().requires_grad_() for t in (x, h, c, *weights)
        ]
        outputs = zip(_layers(x, weights, h, c, settings, seed), (d_output, d_h, d_c), strict=False)
        total: Any = sum((output * grad).sum() for output, grad in outputs if grad is not None)
        found = iter(gradients(total, [t for t in leaves if t is not None]))
    return [t if t is None else next(found) for t in leaves]
