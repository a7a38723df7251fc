"""References for fused attention. Dropout's seed reaches the backward pass in the output for CUDA's own."""

from math import inf
from typing import Any, NamedTuple

from torch import Tensor

from pytest_gpumem.dryrun.values.references.table import aten, kept_by_dropout, reference

_EFFICIENT_ALIGNMENT = 32


class _Attention(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    dropout: float
    causal: bool
    scale: float | None
    ends_align: bool = False
    """Whether a causal mask lets the last query see the last key, and not the first the first."""

    def forward(self, seed: int) -> tuple[Tensor, Tensor, Tensor]:
        scores, weights, kept = self._weights(seed)
        return (weights * kept) @ self._for_each_head(self.value), scores.logsumexp(-1), aten.full([1], seed)

    def backward(self, grad: Tensor, seed: Tensor) -> tuple[Tensor, ...]:
        _, weights, kept = self._weights(int(seed.reshape(-1)[0]) if self.dropout else 0)
        d_weights = grad @ self._for_each_head(self.value).mT * kept
        d_scores = weights * (d_weights - (d_weights * weights).sum(-1, keepdim=True))
        d_query = d_scores @ self._for_each_head(self.key) * self._scale()
        d_key, d_value = d_scores.mT @ self.query * self._scale(), (weights * kept).mT @ grad
        grouped = (each.unflatten(1, (self.key.size(1), -1)).sum(2) for each in (d_key, d_value))
        return d_query, *grouped, d_scores

    def _scale(self) -> float:
        return self.query.size(-1) ** -0.5 if self.scale is None else self.scale

    def _for_each_head(self, shared: Tensor) -> Tensor:
        group = self.query.size(1) // shared.size(1)
        return shared if group == 1 else shared.repeat_interleave(group, 1)

    def _weights(self, seed: int) -> tuple[Tensor, Tensor, Tensor | int]:
        scores = self.query @ self._for_each_head(self.key).mT * self._scale()
        if self.bias is not None:
            scores += self.bias
        if self.causal:
            rows, columns = scores.shape[-2:]
            unseen = scores.new_ones(rows, columns).triu(1 + (columns - rows) * self.ends_align)
            scores.masked_fill_(unseen.bool(), -inf)
        kept: Tensor | int = 1
        if self.dropout:
            kept = kept_by_dropout(scores.shape, self.dropout, seed).to(scores.dtype) / (1 - self.dropout)
        return scores, aten._safe_softmax(scores, -1), kept


@reference("_scaled_dot_product_flash_attention")
def _flash(*arguments: Any, seed: int) -> Any:
    q, k, v, dropout, causal, _debug, scale = arguments
    output, log_sums, state = _Attention(q, k, v, None, dropout, causal, scale, True).forward(seed)
    return output, log_sums, None, None, state


@reference("_scaled_dot_product_flash_attention_backward")
def _flash_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    dropout, causal, seed, _offset, scale = rest[-5:]
    return _Attention(q, k, v, None, dropout, causal, scale, True).backward(grad, seed)[:3]


@reference("_scaled_dot_product_efficient_attention")
def _efficient(*arguments: Any, seed: int) -> Any:
    q, k, v, bias, _wants_log_sums, dropout, causal, scale = arguments
    output, log_sums, state = _Attention(q, k, v, bias, dropout, causal, scale).forward(seed)
    return output, aten.constant_pad_nd(log_sums, [0, -log_sums.size(-1) % _EFFICIENT_ALIGNMENT], inf), state


@reference("_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(grad: Tensor, *rest: Any) -> Any:
    q, k, v, bias, _output, _log_sums, seed, _offset, dropout, _wanted, causal, scale = rest
    return _Attention(q, k, v, bias, dropout, causal, scale).backward(grad, seed)


@reference("_scaled_dot_product_cudnn_attention")
def _cudnn(*arguments: Any, seed: int) -> Any:
    q, k, v, bias, _wants_log_sums, dropout, causal, _debug, scale = arguments
    output, log_sums, state = _Attention(q, k, v, bias, dropout, causal, scale).forward(seed)
    return output, log_sums, None, None, state


@reference("_scaled_dot_product_cudnn_attention_backward")
def _cudnn_backward(grad: Tensor, *rest: Any) -> Any:
    q, k, v, _output, _log_sums, seed, _offset, bias, *_, dropout, causal, scale = rest
    return _Attention(q, k, v, bias, dropout, causal, scale).backward(grad, seed)[:3]
