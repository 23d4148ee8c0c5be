"""Attention under a boolean mask that is never built whole.

The mask is a program of pointwise ops on `sources`, each of which has one entry for all queries or one for all keys. A
tile of queries skips the keys that none of them sees, takes those that all see without a mask, and builds the mask only
for the rest.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from autoshard._torch.attention_choice import allowed_kernels
from autoshard.kernels import row_program, tiles
from autoshard.kernels.math_attention import empty_result, empty_results
from autoshard.kernels.tiles import Tile

_library = torch.library.Library("autoshard", "FRAGMENT")
_MASK = "Tensor[] sources, str program"
# For each query: the first key that it sees, the one after the last, and 1 if it sees all between them.
_library.define(f"mask_spans({_MASK}, SymInt queries, SymInt keys) -> Tensor")
# `triangular` says that the mask orders positions, and only guides prices.
_OPTIONS = 'float scale, bool triangular, *, str kernels="", bool training=True'
_library.define(f"tiled_attention(Tensor q, Tensor k, Tensor v, Tensor spans, {_MASK}, {_OPTIONS}) -> (Tensor, Tensor)")
_library.define(
    "tiled_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor spans, "
    f"{_MASK}, {_OPTIONS}) -> Tensor[]"
)
SPANS = torch.ops.autoshard.mask_spans.default
FORWARD, BACKWARD = torch.ops.autoshard.tiled_attention.default, torch.ops.autoshard.tiled_attention_backward.default
SHORT = 512  # up to this length, a mask is cheaper to build than to take apart
_ALIGNMENT, _ALL = 64, slice(None)


def tile_shape(device_type: str) -> tuple[int, int]:
    """The most queries and keys of a tile that has a mask."""
    return (256, 1024) if device_type == "cpu" else (2048, 4096)


def _visible(sources: Sequence[Tensor], program: str, *index: slice) -> Tensor:
    """That part of the mask, which may have a size of 1 on any dimension."""
    cut = [t[tuple(part if size > 1 else _ALL for part, size in zip(index, t.shape, strict=True))] for t in sources]
    ((_, mask),) = row_program.read(program).run(cut, 0, sources[0].device)
    return mask


def _empty_spans(sources: Sequence[Tensor], program: str, queries: int, keys: int) -> Tensor:
    rows, heads = torch.broadcast_shapes(*(tensor.shape[:2] for tensor in sources))
    return sources[0].new_empty((rows, heads, queries, 3), dtype=torch.int32)


def _spans(sources: Sequence[Tensor], program: str, queries: int, keys: int) -> Tensor:
    spans, (height, width) = _empty_spans(sources, program, queries, keys).zero_(), tile_shape(sources[0].device.type)
    spans[..., 0] = keys
    for top in range(0, queries, height):
        first, end, count = spans[:, :, top : top + height].unbind(-1)
        for left in range(0, keys, width):
            after = torch.arange(left + 1, min(left + width, keys) + 1, dtype=torch.int32, device=spans.device)
            seen = _visible(sources, program, _ALL, _ALL, slice(top, top + height), slice(left, left + width))
            first.copy_(first.minimum(torch.where(seen, after - 1, keys).amin(-1)))
            end.copy_(end.maximum(torch.where(seen, after, 0).amax(-1)))
            count.add_(seen.expand(*seen.shape[:3], len(after)).sum(-1, dtype=torch.int32))
        count.eq_(end - first)
    return spans


def _ranges(spans: Tensor, keys: int) -> Iterator[tuple[slice, slice, int, int, bool]]:
    """For each tile: its rows of the batch, its queries, its first and last key, and whether it needs the mask."""
    height, width = tile_shape(spans.device.type)
    if max(spans.shape[2], keys) <= SHORT:
        yield _ALL, _ALL, 0, keys, True
        return
    spans = spans.cpu()
    for row, own in enumerate(spans):
        for top in range(0, spans.shape[2], height):
            first, end, solid = own[:, top : top + height].unbind(-1)
            low, high = int(first.min()), int(end.max())
            low, high = low - low % _ALIGNMENT, min(high + -high % _ALIGNMENT, keys)
            start, stop = int(first.max()), int(end.min())
            start, stop = start + -start % _ALIGNMENT, stop - stop % _ALIGNMENT
            where = slice(row, row + 1) if len(spans) > 1 else _ALL, slice(top, top + height)
            edges = [(low, high)]
            if solid.all() and start < stop:
                edges = [(low, start), (stop, high)]
                yield *where, start, stop, False
            for left, right in edges:
                yield from ((*where, at, min(at + width, right), True) for at in range(left, right, width))


def _tiles(k: Tensor, spans: Tensor, sources: Sequence[Tensor], program: str) -> Iterator[Tile]:
    for rows, queries, start, end, is_masked in _ranges(spans, k.shape[2]):
        mask = _visible(sources, program, rows, _ALL, queries, slice(start, end)) if is_masked else None
        yield Tile((rows, _ALL, queries), (rows, _ALL, slice(start, end)), False, mask)


def _hints(q: Tensor, kernels: str = "", training: bool = True) -> dict[str, Any]:
    """Tiles have ever new shapes, for each of which cuDNN would build a kernel."""
    names = (kernels or allowed_kernels(q.device)).split()
    others = [name for name in names if name != "cudnn"] or ["flash", "efficient"]
    return {"kernels": " ".join(others), "training": training}


def _forward(*args: Any, **hints: Any) -> tuple[Tensor, Tensor]:
    q, k, v, spans, sources, program, scale, _ = args
    return tiles.forward(q, k, v, _tiles(k, spans, sources, program), scale, _hints(q, **hints))


def _backward(*args: Any, **hints: Any) -> list[Tensor]:
    grad, q, k, v, out, lse, spans, sources, program, scale, _ = args
    return tiles.backward(grad, q, k, v, out, lse, _tiles(k, spans, sources, program), scale, _hints(q, **hints))


def _backward_fake(*args: Any, **hints: Any) -> list[Tensor]:
    return [empty_result(tensor, tensor.shape[3]) for tensor in args[1:4]]


_library.impl("mask_spans", _spans, "CompositeExplicitAutograd")
_library.impl("tiled_attention", _forward, "CompositeExplicitAutograd")
_library.impl("tiled_attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("autoshard::mask_spans", _empty_spans, lib=_library)
torch.library.register_fake(
    "autoshard::tiled_attention", lambda q, k, v, *_, **hints: empty_results(q, v), lib=_library
)
torch.library.register_fake("autoshard::tiled_attention_backward", _backward_fake, lib=_library)
