"""Attention in tiles: each is one call of the usual kernels, and their results are merged by their log-sum-exps."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoshard._torch.attention import AttentionCall, Sequences
from autoshard.kernels.attention import attend, attend_backward, default_generator
from autoshard.kernels.math_attention import accumulation_dtype, empty_result, empty_results


class Tile(NamedTuple):
    """A tile is some queries with some of their keys. The slices index [batch, heads, positions]."""

    queries: tuple[slice, ...]
    keys: tuple[slice, ...]
    causal: bool  # only for a square, since kernels disagree on where any other's diagonal lies
    visible: Tensor | None = None


class PartCalls:
    """Calls the kernels on the parts of one attention, in one pass.

    With dropout, each part gets a seed of its own. Backward draws the same numbers if it takes the parts in the same
    order, and starts from the same seed.
    """

    def __init__(self, device: torch.device, dropout_p: float, scale: float) -> None:
        self._dropout_p, self._scale = dropout_p, scale
        if dropout_p:
            self._generator = default_generator(device)
            self._seeds = itertools.count(self._generator.initial_seed())

    def _reseed(self) -> None:
        if self._dropout_p:
            self._generator.manual_seed(next(self._seeds))

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool = False, visible: Tensor | None = None, **hints: Any
    ) -> tuple[Tensor, Tensor]:
        self._reseed()
        return attend(q, k, v, _bias(visible, q), self._dropout_p, causal, self._scale, mask_kind="boolean", **hints)

    def backward(
        self, tensors: Sequence[Tensor], causal: bool = False, visible: Tensor | None = None, **hints: Any
    ) -> list[Tensor]:
        """`tensors` are the output's gradient, q, k, v, and the output and log-sum-exp over all keys."""
        self._reseed()
        grad, q, k, v, out, lse = tensors
        options = self._dropout_p, causal, self._scale, False
        return attend_backward(
            grad, q, k, v, _bias(visible, q), out, lse, *options, mask_kind="boolean", partial=True, **hints
        )

    def of_sequences(self, operands: Iterable[Tensor], sequences: Sequences) -> AttentionCall:
        """The next part, as a call of the variable-length kernel that is about to be made in either pass."""
        self._reseed()
        q, k, v = operands
        return AttentionCall(q, k, v, None, self._dropout_p, False, self._scale, sequences=sequences)


def _bias(visible: Tensor | None, q: Tensor) -> Tensor | None:
    return None if visible is None else torch.where(visible, 0, q.new_full((), -torch.inf))


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tiles: Iterable[Tile],
    calls: PartCalls,
    results: tuple[Tensor, Tensor] | None = None,
    **hints: Any,
) -> tuple[Tensor, Tensor]:
    """Writes the output and log-sum-exp of the tiles' queries, into `results` if those are given.

    Tiles of the same queries must follow one another. A query that sees no key gives zero.
    """
    out, lse = results or [tensor.zero_() for tensor in empty_results(q, v)]
    previous, total, merged = None, out, lse
    for tile in tiles:
        part, own = calls.forward(q[tile.queries], k[tile.keys], v[tile.keys], tile.causal, tile.visible, **hints)
        if tile.visible is not None:
            is_blank = ~tile.visible.any(-1)
            part.masked_fill_(is_blank.unsqueeze(-1), 0)
            own.masked_fill_(is_blank, -torch.inf)
        if tile.queries == previous:
            share = (own - merged).sigmoid_().masked_fill_(own == -torch.inf, 0).unsqueeze(-1)
            part, own = total.to(share.dtype).lerp_(part.to(share.dtype), share), own.logaddexp(merged)
        out[tile.queries], lse[tile.queries], previous, total, merged = part, own, tile.queries, part, own
    return out, lse.masked_fill_(lse == -torch.inf, 0)


def backward(
    tensors: Sequence[Tensor], tiles: Iterable[Tile], calls: PartCalls, sums: list[Tensor] | None = None, **hints: Any
) -> list[Tensor]:
    """The gradients of q, k and v, which are added to `sums` if those are given. `tensors` are as in `PartCalls`."""
    grad, q, k, v, out, lse = tensors
    sums = sums or [empty_result(tensor, tensor.shape[3], accumulation_dtype(q.dtype)).zero_() for tensor in (q, k, v)]
    for tile in tiles:
        queries, keys = tile.queries, tile.keys
        cut = grad[queries], q[queries], k[keys], v[keys], out[queries], lse[queries]
        parts = calls.backward(cut, tile.causal, tile.visible, **hints)
        for total, span in zip(sums, (queries, keys, keys), strict=True):
            total[span].add_(parts.pop(0))
    return [total.to(q.dtype) for total in sums]
