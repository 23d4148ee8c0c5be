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

from autoshard._torch.attention import VARLEN, Sequences
from autoshard.kernels.attention import aligned_for_kernel, conform, run_backward, run_forward
from autoshard.kernels.mask_dispatch import SequenceBatch
from autoshard.kernels.math_attention import accumulation_dtype
from autoshard.kernels.tiles import PartCalls

Tokens = range | Tensor  # some of the tokens of all rows


class PackedCall(NamedTuple):
    """Holds a `SequenceBatch` with its indices on the device."""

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
        index: Tokens = range(int(starts[0]), int(starts[0] + offsets[-1]))
        if (shifts != shifts[0]).any():
            index = upload(np.arange(offsets[-1]) + shifts.repeat(lengths), device)
        return index, upload(offsets.astype(np.int32), device), int(lengths.max())

    own_queries, query_offsets, most_queries = tokens([segment.queries for segment in batch.segments], queries)
    own_keys, key_offsets, most_keys = tokens([segment.keys for segment in batch.segments], keys)
    sequences = Sequences(query_offsets, key_offsets, most_queries, most_keys, batch.left, batch.right)
    return PackedCall(own_queries, own_keys, sequences)


def _flat(tensor: Tensor) -> Tensor:
    """As [tokens, heads, width], which is a view if heads follow positions in memory, as after a projection."""
    return tensor.transpose(1, 2).flatten(0, 1)


def _in_rows(flat: Tensor, like: Tensor) -> Tensor:
    """The inverse of `_flat`, in the form that the ops promise for that operand."""
    return conform(flat.view(len(like), -1, *flat.shape[1:]).transpose(1, 2), like)


def _flat_lse(lse: Tensor) -> Tensor:
    """As [heads, tokens]."""
    return lse.transpose(0, 1).flatten(1)


def _take(flat: Tensor, tokens: Tokens, dim: int = 0) -> Tensor:
    if isinstance(tokens, Tensor):
        return flat.index_select(dim, tokens)
    part = flat.narrow(dim, tokens.start, len(tokens))
    return part if dim else aligned_for_kernel(part)


def _write(total: Tensor | None, count: int, tokens: Tokens, part: Tensor, dim: int = 0, adds: bool = False) -> Tensor:
    """Puts or adds a call's result into a tensor of `count` tokens, which starts as zeros."""
    if total is None:
        if part.shape[dim] == count:
            return part
        total = part.new_zeros((*part.shape[:dim], count, *part.shape[dim + 1 :]))
    if isinstance(tokens, Tensor):
        return (total.index_add_ if adds else total.index_copy_)(dim, tokens, part.to(total.dtype))
    (Tensor.add_ if adds else Tensor.copy_)(total.narrow(dim, tokens.start, len(tokens)), part)
    return total


def forward(
    q: Tensor, k: Tensor, v: Tensor, packed: Sequence[PackedCall], calls: PartCalls, results: Sequence[Tensor] | None
) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp. Queries that are in no call keep their `results`, or without those give zero."""
    flat = _flat(q), _flat(k), _flat(v)
    out, lse = (_flat(results[0]), _flat_lse(results[1])) if results else (None, None)
    for queries, keys, sequences in packed:
        operands = map(_take, flat, (queries, keys, keys))
        part, own = run_forward(VARLEN, calls.of_sequences(operands, sequences))
        out, lse = _write(out, len(flat[0]), queries, part), _write(lse, len(flat[0]), queries, own, dim=1)
    assert out is not None and lse is not None
    return _in_rows(out, q), lse.view(len(lse), len(q), -1).transpose(0, 1).contiguous()


def backward(
    tensors: Sequence[Tensor], packed: Sequence[PackedCall], calls: PartCalls, earlier: Sequence[Tensor] | None
) -> list[Tensor]:
    """The gradients of q, k and v, with those of other queries in `earlier`. `tensors` are as in `PartCalls`."""
    (grad, *flat, out), lse = map(_flat, tensors[:5]), _flat_lse(tensors[5])
    sums: list[Tensor | None] = [*map(_flat, earlier)] if earlier else [None] * 3
    if len(packed) > 2 and not earlier:  # a key may get many terms, which half precision is too narrow to add up
        sums[1:] = [tensor.new_zeros(tensor.shape, dtype=accumulation_dtype(tensor.dtype)) for tensor in flat[1:]]
    for queries, keys, sequences in packed:
        tokens = queries, keys, keys
        call = calls.of_sequences(map(_take, flat, tokens), sequences)
        parts = run_backward(VARLEN, call, _take(grad, queries), _take(out, queries), _take(lse, queries, dim=1))
        sums = [_write(sums[at], len(flat[at]), tokens[at], parts[at], adds=at > 0) for at in range(3)]
        del call, parts
    return [_in_rows(total, like) for total, like in zip(sums, tensors[1:4], strict=True) if total is not None]
