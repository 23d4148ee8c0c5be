"""Causal attention for one rank's share of the query positions, against all keys.

Each run of consecutive queries is two tiles: one without a mask on the keys before it, and a causal square.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from autoshard.kernels import tiles
from autoshard.kernels.math_attention import empty_result, empty_results
from autoshard.kernels.tiles import PartCalls, Tile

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


def _span(start: int, end: int) -> tuple[slice, ...]:
    return slice(None), slice(None), slice(start, end)


def _tiles(
    seed: Tensor, axes: Sequence[int], ranks: Sequence[int], blocks: Sequence[int], queries: int, keys: int
) -> Iterator[Tile]:
    _, *coordinates = seed.tolist()
    for first in range(0, queries, blocks[-1]):
        start, end = first, first + blocks[-1]
        for axis, count, block in zip(axes[::-1], ranks[::-1], blocks[::-1], strict=True):
            start = (start // block * count + coordinates[axis]) * block + start % block
        real = min(max(keys - start, 0), blocks[-1])
        if real and start:
            yield Tile(_span(first, first + real), _span(0, start), False)
        if real:
            yield Tile(_span(first, first + real), _span(start, start + real), True)
        if first + real < end:  # padding, which repeats the last query
            yield Tile(_span(first + real, end), _span(0, keys), False)


def _forward(*args: Any, **hints: Any) -> tuple[Tensor, Tensor]:
    seed, axes, ranks, blocks, q, k, v, scale = args
    own = _tiles(seed, axes, ranks, blocks, q.shape[2], k.shape[2])
    return tiles.forward(q, k, v, own, PartCalls(q.device, 0.0, scale), **hints)


def _backward(*args: Any, **hints: Any) -> list[Tensor]:
    seed, axes, ranks, blocks, grad, q, k, v, out, lse, scale = args
    own = _tiles(seed, axes, ranks, blocks, q.shape[2], k.shape[2])
    return tiles.backward((grad, q, k, v, out, lse), own, PartCalls(q.device, 0.0, scale), **hints)


def _forward_fake(*args: Any, **hints: Any) -> tuple[Tensor, Tensor]:
    return empty_results(args[4], args[6])


def _backward_fake(*args: Any, **hints: Any) -> list[Tensor]:
    return [empty_result(tensor, tensor.shape[3]) for tensor in args[5:8]]


_library.impl("causal_share", _forward, "CompositeExplicitAutograd")
_library.impl("causal_share_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("autoshard::causal_share", _forward_fake, lib=_library)
torch.library.register_fake("autoshard::causal_share_backward", _backward_fake, lib=_library)
