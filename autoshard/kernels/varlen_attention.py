"""Runs segments of a batch's rows as the sequences of the variable-length kernel.

That kernel takes the tokens of all rows end to end. Segments that follow one another without gaps are passed as a view,
and any others are gathered.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from autoshard._torch.attention import Sequences
from autoshard.kernels.attention import conform
from autoshard.kernels.mask_dispatch import SequenceBatch
from autoshard.kernels.math_attention import wide
from autoshard.kernels.tiles import PartCalls

Tokens = slice | Tensor  # some of the tokens of all rows


class PackedCall(NamedTuple):
    """A `SequenceBatch` with its indices on the device."""

    queries: Tokens
    keys: Tokens
    sequences: Sequences


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copies the array to the device without waiting for it."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def pack(batch: SequenceBatch, queries: int, keys: int, device: torch.device) -> PackedCall:
    """For rows of so many queries and keys."""

    def tokens(ranges: Sequence[range], row_length: int) -> tuple[Tokens, Tensor, int]:
        starts = np.array([s.row * row_length + own.start for s, own in zip(batch.segments, ranges, strict=True)])
        lengths = np.array(list(map(len, ranges)))
        offsets = np.concatenate([[0], lengths.cumsum()])
        shifts = starts - offsets[:-1]
        index: Tokens = slice(int(starts[0]), int(starts[0] + offsets[-1]))
        if (shifts != shifts[0]).any():
            index = upload(np.arange(offsets[-1]) + shifts.repeat(lengths), device)
        return index, upload(offsets.astype(np.int32), device), int(lengths.max())

    own_queries, query_offsets, most_queries = tokens([segment.queries for segment in batch.segments], queries)
    own_keys, key_offsets, most_keys = tokens([segment.keys for segment in batch.segments], keys)
    sequences = Sequences(query_offsets, key_offsets, most_queries, most_keys, batch.left, batch.right)
    return PackedCall(own_queries, own_keys, sequences)


def _flat(tensor: Tensor) -> Tensor:
    """As [tokens, heads, ...], which is a view if heads follow positions in memory, as after a projection."""
    return tensor.transpose(1, 2).flatten(0, 1)


def _in_rows(flat: Tensor, rows: int) -> Tensor:
    """The inverse of `_flat`."""
    return flat.unflatten(0, (rows, -1)).transpose(1, 2)


def _take(flat: Tensor, tokens: Tokens) -> Tensor:
    """Those tokens as a batch of one row."""
    return _in_rows(flat[tokens] if isinstance(tokens, slice) else flat.index_select(0, tokens), 1)


def _write(total: Tensor | None, like: Tensor, tokens: Tokens, part: Tensor, adds: bool = False) -> Tensor:
    """Puts or adds a call's result into a flat tensor with as many tokens as `like`, which starts as zeros."""
    part = _flat(part)
    if total is None:
        if len(part) == len(like):
            return part
        total = part.new_zeros((len(like), *part.shape[1:]))
    if isinstance(tokens, slice):
        (total[tokens].add_ if adds else total[tokens].copy_)(part)
    else:
        (total.index_add_ if adds else total.index_copy_)(0, tokens, part.to(total.dtype))
    return total


def forward(
    q: Tensor, k: Tensor, v: Tensor, packed: Sequence[PackedCall], calls: PartCalls, results: Sequence[Tensor] | None
) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp. Queries that are in no call keep their `results`, or without those give zero."""
    flat_q, flat_k, flat_v = map(_flat, (q, k, v))
    out, lse = map(_flat, results) if results else (None, None)
    for queries, keys, sequences in packed:
        part, own = calls.forward(_take(flat_q, queries), _take(flat_k, keys), _take(flat_v, keys), sequences=sequences)
        out, lse = _write(out, flat_q, queries, part), _write(lse, flat_q, queries, own)
    assert out is not None and lse is not None
    return conform(_in_rows(out, len(q)), q), _in_rows(lse, len(q)).contiguous()


def backward(
    tensors: Sequence[Tensor], packed: Sequence[PackedCall], calls: PartCalls, earlier: Sequence[Tensor] | None
) -> list[Tensor]:
    """The gradients of q, k and v, with those of other queries in `earlier`. `tensors` are as in `PartCalls`."""
    flat = list(map(_flat, tensors))
    sums: list[Tensor | None] = [*map(_flat, earlier)] if earlier else [None] * 3
    if len(packed) > 2 and not earlier:  # a key may get many terms, which half precision is too narrow to add up
        sums[1:] = [tensor.new_zeros(tensor.shape, dtype=wide(tensor.dtype)) for tensor in flat[2:4]]
    for queries, keys, sequences in packed:
        tokens = queries, queries, keys, keys, queries, queries
        parts = calls.backward(list(map(_take, flat, tokens)), sequences=sequences)
        for at in range(3):
            sums[at] = _write(sums[at], flat[1 + at], tokens[1 + at], parts.pop(0), adds=at > 0)
    totals = [total for total in sums if total is not None]
    return [conform(_in_rows(total, len(like)), like) for total, like in zip(totals, tensors[1:4], strict=True)]
