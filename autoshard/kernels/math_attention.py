"""Attention from plain ops, for the calls that no fused kernel takes. It holds one chunk of the scores at a time.

The chunks follow from the shapes and the device alone, so forward and backward draw the same dropout.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from autoshard._torch.attention import AttentionCall, Kernel, State, no_state
from autoshard.graph.sizes import Shape

# Scores in a chunk. A CPU's stay in its cache, and a GPU's are enough to hide the time to launch each op.
_CPU_SCORES, _GPU_SCORES = 2**17, 2**25


class _QueryChunk(NamedTuple):
    """Selects some queries, whose scores against all their keys are computed at once."""

    rows: slice
    heads: slice
    queries: slice

    def of_mask(self, mask: Tensor) -> Tensor:
        return mask[tuple(part if size > 1 else slice(None) for part, size in zip(self, mask.shape, strict=False))]


def chunk_shape(q: Shape, keys: int, device_type: str) -> Shape:
    """How many rows of the batch, heads and queries a chunk has at most."""
    room = (_CPU_SCORES if device_type == "cpu" else _GPU_SCORES) // max(keys, 1)
    counts = []
    for size in reversed(q[:3]):
        counts.append(max(1, min(size, room)))
        room //= max(size, 1)
    return tuple(reversed(counts))


def _chunks(call: AttentionCall) -> Iterator[_QueryChunk]:
    steps = chunk_shape(call.q.shape, call.k.shape[2], call.q.device.type)
    cuts = [
        [slice(start, start + step) for start in range(0, size, step)]
        for size, step in zip(call.q.shape, steps, strict=False)
    ]
    return itertools.starmap(_QueryChunk, itertools.product(*cuts))


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the scores and their log-sum-exp."""
    return torch.promote_types(dtype, torch.float32)


def result_strides(like: Tensor, width: int) -> tuple[int, ...]:
    """Results keep their operand's order of heads and positions, so that the usual transpose and view need no copy."""
    _, heads, length, _ = like.shape
    if like.stride(1) < like.stride(2):
        return heads * length * width, width, heads * width, 1
    return heads * length * width, length * width, width, 1


def empty_result(like: Tensor, width: int, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty_strided((*like.shape[:3], width), result_strides(like, width), dtype=dtype)


def empty_results(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """For the output and its log-sum-exp."""
    return empty_result(q, v.shape[3]), q.new_empty(q.shape[:3], dtype=accumulation_dtype(q.dtype))


def _scores(call: AttentionCall, chunk: _QueryChunk) -> Tensor:
    dtype = accumulation_dtype(call.q.dtype)
    scores = (call.q[chunk].to(dtype) * call.scale) @ call.k[chunk[:2]].to(dtype).mT
    if call.is_causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu_(1 + chunk.queries.start)
        scores.masked_fill_(later, -torch.inf)
    return scores if call.mask is None else scores.add_(chunk.of_mask(call.mask))


def _weights(call: AttentionCall, chunk: _QueryChunk) -> tuple[Tensor, Tensor]:
    """The softmax, in which a fully masked row is zero, and its log-sum-exp."""
    scores = _scores(call, chunk)
    lse = scores.logsumexp(-1)
    blank = lse == -torch.inf
    return scores.softmax(-1).masked_fill_(blank.unsqueeze(-1), 0), lse.masked_fill_(blank, 0)


def _dropout_factors(weights: Tensor, p: float) -> Tensor:
    draws = torch.rand(weights.shape, dtype=torch.float32, device=weights.device)
    return draws.ge_(p).to(weights.dtype).div_((1 - p) or 1)


def _forward_chunk(call: AttentionCall, chunk: _QueryChunk) -> tuple[Tensor, Tensor]:
    weights, lse = _weights(call, chunk)
    if call.dropout_p:
        weights.mul_(_dropout_factors(weights, call.dropout_p))
    return weights @ call.v[chunk[:2]].to(weights.dtype), lse


def _forward(call: AttentionCall) -> tuple[Tensor, Tensor, State]:
    out, lse = empty_results(call.q, call.v)
    for chunk in _chunks(call):
        out[chunk], lse[chunk] = _forward_chunk(call, chunk)
    return out, lse, ()


def _score_gradients(
    call: AttentionCall, chunk: _QueryChunk, grad: Tensor, out: Tensor, lse: Tensor, d_v: Tensor
) -> Tensor:
    """This also adds the chunk's part to the gradient of v, while it has the weights."""
    weights = _scores(call, chunk).sub_(lse[chunk].unsqueeze(-1)).exp_() if call.partial else _weights(call, chunk)[0]
    grad = grad[chunk].to(weights.dtype)
    applied = _dropout_factors(weights, call.dropout_p).mul_(weights) if call.dropout_p else weights
    d_v[chunk[:2]].add_(applied.mT @ grad)
    products = (grad @ call.v[chunk[:2]].to(weights.dtype).mT).mul_(applied)
    terms = grad * out[chunk] if call.partial else products
    return products.addcmul_(weights, terms.sum(-1, keepdim=True), value=-1)


def _backward_chunk(call: AttentionCall, chunk: _QueryChunk, d_scores: Tensor, grads: list[Tensor]) -> None:
    grads[0][chunk] = (d_scores @ call.k[chunk[:2]].to(d_scores.dtype)).mul_(call.scale)
    grads[1][chunk[:2]].add_(d_scores.mT @ call.q[chunk].to(d_scores.dtype), alpha=call.scale)
    if len(grads) > 3:
        d_mask = chunk.of_mask(grads[3])
        d_mask.add_(d_scores.sum_to_size(d_mask.shape))


def _backward(call: AttentionCall, grad: Tensor, out: Tensor, lse: Tensor, state: State) -> list[Tensor]:
    dtype = accumulation_dtype(call.q.dtype)
    grads = [empty_result(call.q, call.q.shape[3])]
    grads += [empty_result(tensor, tensor.shape[3], dtype).zero_() for tensor in (call.k, call.v)]
    if call.mask is not None and call.mask_kind == "learned":
        grads.append(call.mask.new_zeros(call.mask.shape, dtype=dtype))
    for chunk in _chunks(call):
        _backward_chunk(call, chunk, _score_gradients(call, chunk, grad, out, lse, grads[2]), grads)
    return grads


MATH = Kernel(_forward, _backward, no_state)
