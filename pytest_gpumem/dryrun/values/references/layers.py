"""References for dropout, normalisation, sampling, bags and other small operators."""

from typing import Any

import torch
from torch import Tensor, finfo

from pytest_gpumem.dryrun.values.references.table import aten, kept_by_dropout, reference

_BILINEAR = _ZERO_PADDING = 0
_MAX = 2


@reference("native_dropout")
def _dropout(x: Tensor, probability: float, train: bool | None, *, seed: int) -> Any:
    probability = 0 if train is False else probability
    mask = kept_by_dropout(x.shape, probability, seed)
    return x * mask * (1 / (1 - probability) if probability < 1 else 0), mask


@reference("cudnn_batch_norm")
def _batch_norm(*arguments: Any) -> Any:
    return aten.native_batch_norm(*arguments)


@reference("cudnn_batch_norm_backward")
def _batch_norm_backward(x: Tensor, grad: Tensor, *rest: Any) -> Any:
    *statistics, epsilon, _reserve = rest
    return aten.native_batch_norm_backward(grad, x, *statistics, True, epsilon, [True] * 3)


@reference("_fused_rms_norm")
def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, epsilon: float | None) -> Any:
    mean_square = x.square().mean(list(range(-len(shape), 0)), keepdim=True)
    scale = (mean_square + (finfo(x.dtype).eps if epsilon is None else epsilon)).rsqrt()
    return x * scale * (1 if weight is None else weight), scale


@reference("_fused_rms_norm_backward")
def _rms_norm_backward(
    grad: Tensor, x: Tensor, shape: list[int], scale: Tensor, weight: Tensor | None, _wanted: list[bool]
) -> Any:
    normed, weighted = x * scale, grad * (1 if weight is None else weight)
    along = (weighted * normed).mean(list(range(-len(shape), 0)), keepdim=True)
    return (weighted - normed * along) * scale, (grad * normed).reshape(-1, *shape).sum(0)


@reference("cudnn_grid_sampler")
def _grid_sample(x: Tensor, grid: Tensor) -> Any:
    return aten.grid_sampler_2d(x, grid, _BILINEAR, _ZERO_PADDING, True)


@reference("cudnn_grid_sampler_backward")
def _grid_sample_backward(x: Tensor, grid: Tensor, grad: Tensor) -> Any:
    return aten.grid_sampler_2d_backward(grad, x, grid, _BILINEAR, _ZERO_PADDING, True, [True, True])


@reference("log_sigmoid_forward.output")
def _log_sigmoid_into(x: Tensor, out: Tensor, _buffer: Tensor) -> None:
    out.copy_(aten.log_sigmoid(x))


@reference("log_sigmoid_backward")
def _log_sigmoid_backward(grad: Tensor, x: Tensor, _buffer: Tensor) -> Any:
    return grad * (-x).sigmoid()


@reference("histc")
def _histogram(x: Tensor, *rest: Any) -> Any:
    return aten.histc(x if x.is_floating_point() else x.double(), *rest)


@reference("mm.dtype", "bmm.dtype")
def _product_as_dtype(a: Tensor, b: Tensor, _dtype: int) -> Any:
    return a @ b


@reference("addmm.dtype", "baddbmm.dtype")
def _sum_with_product_as_dtype(x: Tensor, a: Tensor, b: Tensor, _dtype: int, beta: Any, alpha: Any) -> Any:
    return (aten.addmm if a.dim() == 2 else aten.baddbmm)(x, a, b, beta=beta, alpha=alpha)


@reference("mm.dtype_out", "bmm.dtype_out", "addmm.dtype_out", "baddbmm.dtype_out")
def _product_into(*arguments: Any) -> None:
    *inputs, out = arguments
    out.copy_((_product_as_dtype if len(inputs) == 3 else _sum_with_product_as_dtype)(*inputs))


@reference("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(weight: Tensor, indices: Tensor, offsets: Tensor, *rest: Any) -> Any:
    """The CPU's kernel leaves out what its own backward pass can do without."""
    _by_frequency, mode, _sparse, _sample_weights, has_last_offset, padding = rest
    output, _, _, largest = aten._embedding_bag(weight, indices, offsets, *rest)
    starts = (offsets[:-1] if has_last_offset else offsets).long().contiguous()
    bags = aten.searchsorted(starts, aten.arange(len(indices)), right=True) - 1
    sizes = aten.zeros([len(offsets)], dtype=torch.int64).index_add_(0, bags, (indices != padding).long())
    return output, bags, sizes, largest if mode == _MAX else None
