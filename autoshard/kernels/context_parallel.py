"""Causal attention for one rank's share of the query positions, against all keys.

Each run of consecutive queries is two calls of the usual kernels: one without a mask on the keys before it, and a
causal square. Their results are merged by their log-sum-exps. No kernel gets a causal call that is not square,
since they disagree on where its diagonal lies.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoshard.kernels.attention import attend, attend_backward
from autoshard.kernels.math_attention import empty_result, wide

_library = torch.library.Library("autoshard", "FRAGMENT")
# `seed` holds the rank's coordinates. `axes` split the positions, outermost first, among so many ranks in such blocks.
_SPLIT = "Tensor seed, int[] axes, int[] ranks, SymInt[] blocks"
_OPTIONS = 'float scale, *, str kernels="", bool training=True'
_library.define(f"causal_share({_SPLIT}, Tensor q, Tensor k, Tensor v, {_OPTIONS}) -> (Tensor, Tensor)")
_library.define(
    f"causal_share_backward({_SPLIT}, Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, {_OPTIONS}) "
    "-> Tensor[]"
)
FORWARD, BACKWARD = torch.ops.autoshard.causal_share.default, torch.ops.autoshard.causal_share_backward.default


class _Tile(NamedTuple):
    """One call of a kernel. The slices index [batch, heads, positions]."""

    queries: tuple[slice, ...]
    keys: tuple[slice, ...]
    causal: bool


def _span(start: int, end: int) -> tuple[slice, ...]:
    return slice(None), slice(None), slice(start, end)


def _tiles(
    seed: Tensor, axes: Sequence[int], ranks: Sequence[int], blocks: Sequence[int], queries: int, keys: int
) -> Iterator[_Tile]:
    _, *coordinates = seed.tolist()
    for first in range(0, queries, blocks[-1]):
        start, end = first, first + blocks[-1]
        for axis, count, block in zip(axes[::-1], ranks[::-1], blocks[::-1], strict=True):
            start = (start // block * count + coordinates[axis]) * block + start % block
        real = min(max(keys - start, 0), blocks[-1])
        if real and start:
            yield _Tile(_span(first, first + real), _span(0, start), False)
        if real:
            yield _Tile(_span(first, first + real), _span(start, start + real), True)
        if first + real < end:  # padding, which repeats the last query
            yield _Tile(_span(first + real, end), _span(0, keys), False)


def _forward(*args: Any, **hints: Any) -> tuple[Tensor, Tensor]:
    seed, axes, ranks, blocks, q, k, v, scale = args
    out, lse = _forward_fake(*args)
    previous = None
    for queries, keys, causal in _tiles(seed, axes, ranks, blocks, q.shape[2], k.shape[2]):
        part, own = attend(q[queries], k[keys], v[keys], None, 0.0, causal, scale, **hints)
        if queries == previous:
            share = (own - lse[queries]).sigmoid_().unsqueeze(-1)
            part, own = out[queries].to(share.dtype).lerp(part.to(share.dtype), share), own.logaddexp(lse[queries])
        out[queries], lse[queries], previous = part, own, queries
    return out, lse


def _backward(*args: Any, **hints: Any) -> list[Tensor]:
    seed, axes, ranks, blocks, grad, q, k, v, out, lse, scale = args
    sums = [empty_result(tensor, tensor.shape[3], wide(q.dtype)).zero_() for tensor in (q, k, v)]
    for queries, keys, causal in _tiles(seed, axes, ranks, blocks, q.shape[2], k.shape[2]):
        tensors = grad[queries], q[queries], k[keys], v[keys], None, out[queries], lse[queries]
        parts = attend_backward(*tensors, 0.0, causal, scale, False, partial=True, **hints)
        for total, span in zip(sums, (queries, keys, keys), strict=True):
            total[span].add_(parts.pop(0))
    return [total.to(q.dtype) for total in sums]


def _forward_fake(*args: Any, **hints: Any) -> tuple[Tensor, Tensor]:
    q, _, v = args[4:7]
    return empty_result(q, v.shape[3]), q.new_empty(q.shape[:3], dtype=wide(q.dtype))


def _backward_fake(*args: Any, **hints: Any) -> list[Tensor]:
    return [empty_result(tensor, tensor.shape[3]) for tensor in args[5:8]]


_library.impl("causal_share", _forward, "CompositeExplicitAutograd")
_library.impl("causal_share_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("autoshard::causal_share", _forward_fake, lib=_library)
torch.library.register_fake("autoshard::causal_share_backward", _backward_fake, lib=_library)
