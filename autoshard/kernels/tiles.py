"""Attention in tiles: each is one call of the usual kernels, and their results are merged by their log-sum-exps."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoshard.kernels.attention import attend, attend_backward
from autoshard.kernels.math_attention import empty_result, empty_results, wide


class Tile(NamedTuple):
    """Some queries with some of their keys. The slices index [batch, heads, positions]."""

    queries: tuple[slice, ...]
    keys: tuple[slice, ...]
    causal: bool  # only for a square, since kernels disagree on where any other's diagonal lies
    visible: Tensor | None = None

    def mask(self, q: Tensor) -> Tensor | None:
        return None if self.visible is None else torch.where(self.visible, 0, q.new_full((), -torch.inf))


def forward(
    q: Tensor, k: Tensor, v: Tensor, tiles: Iterable[Tile], scale: float, hints: Mapping[str, Any]
) -> tuple[Tensor, Tensor]:
    """Tiles of the same queries must follow one another. A query that sees no key gives zero."""
    out, lse = empty_results(q, v)
    out.zero_()
    lse.fill_(-torch.inf)
    previous, total = None, out
    for tile in tiles:
        part, own = attend(q[tile.queries], k[tile.keys], v[tile.keys], tile.mask(q), 0.0, tile.causal, scale, **hints)
        if tile.visible is not None:
            is_blank = ~tile.visible.any(-1)
            part.masked_fill_(is_blank.unsqueeze(-1), 0)
            own.masked_fill_(is_blank, -torch.inf)
        if tile.queries == previous:
            share = (own - lse[previous]).sigmoid_().masked_fill_(own == -torch.inf, 0).unsqueeze(-1)
            part, own = total.to(share.dtype).lerp_(part.to(share.dtype), share), own.logaddexp(lse[previous])
        out[tile.queries], lse[tile.queries], previous, total = part, own, tile.queries, part
    return out, lse.masked_fill_(lse == -torch.inf, 0)


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    tiles: Iterable[Tile],
    scale: float,
    hints: Mapping[str, Any],
) -> list[Tensor]:
    sums = [empty_result(tensor, tensor.shape[3], wide(q.dtype)).zero_() for tensor in (q, k, v)]
    for tile in tiles:
        queries, keys = tile.queries, tile.keys
        tensors = grad[queries], q[queries], k[keys], v[keys], tile.mask(q), out[queries], lse[queries]
        parts = attend_backward(*tensors, 0.0, tile.causal, scale, False, partial=True, **hints)
        for total, span in zip(sums, (queries, keys, keys), strict=True):
            total[span].add_(parts.pop(0))
    return [total.to(q.dtype) for total in sums]
