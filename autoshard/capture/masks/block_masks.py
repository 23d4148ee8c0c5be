"""Turns a `BlockMask` among a call's inputs into tensors alone, so that one trace serves every mask of its shape.

A `mask_mod` is Python, and may read tensors and numbers from a closure, a global or an object. It is also written for
this rank's rows, which joining and microbatches renumber. So each call evaluates it beforehand, into one bit for each
query and key. The bits are an input like any other, and the model gets a `mask_mod` that looks them up.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, noop_mask

from autoshard._torch.flex import over_all_indices
from autoshard.errors import AutoshardError

_ENTRIES = 2**24  # that are evaluated at once
_GATHER_BITS = 0x0102040810204080  # multiplying by it moves the lowest bit of each of eight bytes into the highest byte


class MaskBits:
    """Acts as a `mask_mod` whose answers are stored in `bits`, as [rows, heads, queries, keys / 8].

    `reads` says for the row and for the head whether the answers may depend on it.
    """

    def __init__(self, bits: Tensor, reads: tuple[bool, bool]) -> None:
        self.bits, self.reads = bits, reads

    def __call__(self, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        row, head = (
            index if read else torch.zeros_like(index) for index, read in zip((row, head), self.reads, strict=True)
        )
        return (self.bits[row, head, query, key // 8] & _bit(key)) != 0

    def for_all(self, rows: Tensor, heads: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        """The answers for all indices up to the vectors' lengths, by ops that attention need not run on all at once."""
        for dim, (what, argument, index) in enumerate((("row", "B", rows), ("head", "H", heads))):
            if self.reads[dim] and self.bits.shape[dim] != index.shape[0]:
                raise AutoshardError(
                    f"A BlockMask among the inputs depends on the {what}, but was not made for as many {what}s as "
                    f"attention has. Pass their number to create_block_mask as {argument}."
                )
        return (self.bits[:, :, : queries.shape[0]].index_select(3, keys // 8) & _bit(keys)) != 0


def _bit(key: Tensor) -> Tensor:
    return (2 ** (key % 8)).to(torch.uint8)


class InputBlockMask(BlockMask):
    """This `BlockMask` keeps its two lengths as sizes of tensors, where they can change without a new trace."""

    queries: Tensor
    keys: Tensor

    def __getattr__(self, name: str) -> Any:
        if name != "seq_lengths":
            raise AttributeError(f"'BlockMask' object has no attribute {name!r}")
        return self.queries.shape[-1], self.keys.shape[-1]


def as_input(mask: BlockMask) -> InputBlockMask:
    """The same mask, with nothing but tensors in what may change from call to call."""
    if isinstance(mask, InputBlockMask):
        return mask
    new, blocks = InputBlockMask.__new__(InputBlockMask), mask.kv_num_blocks
    vars(new).update({name: value for name, value in vars(mask).items() if name != "seq_lengths"})
    new.queries, new.keys = (blocks.new_zeros((*blocks.shape[:-1], n), dtype=torch.bool) for n in mask.seq_lengths)
    if mask.mask_mod is not noop_mask:
        new.mask_mod = _evaluate(mask)
    return new


def _evaluate(mask: BlockMask) -> MaskBits:
    (rows, heads, queries, keys), device = (1, 1, *mask.shape)[-4:], mask.kv_num_blocks.device
    # Where there is one row or head, two copies of its index show whether the function reads it, since a result that
    # does not depend on an index is only expanded along it.
    leading = [torch.arange(max(size, 2), device=device) % size for size in (rows, heads)]
    every_query, every_key = (torch.arange(size, device=device) for size in (queries, keys))
    bits = torch.empty((rows, heads, queries, (keys + 7) // 8), dtype=torch.uint8, device=device)
    function, height = over_all_indices(mask.mask_mod), max(1, _ENTRIES // (rows * heads * keys))
    for top in range(0, 1 if bits.is_meta else queries, height):
        visible = function(*leading, every_query[top : top + height], every_key)
        reads = rows > 1 or visible.stride(0) != 0, heads > 1 or visible.stride(1) != 0
        padded = bits.new_zeros((rows, heads, visible.shape[2], 8 * bits.shape[3]), dtype=torch.bool)
        padded[..., :keys] = visible[:rows, :heads]
        bits[:, :, top : top + height] = (padded.view(torch.int64) * _GATHER_BITS) >> 56
    return MaskBits(bits, reads)
