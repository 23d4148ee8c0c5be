"""Cuts a call's own inputs into microbatches, as someone would who accumulates by hand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from autoshard.capture.tree import flatten, unflatten
from autoshard.errors import AutoshardError

Arguments = tuple[Sequence[Any], dict[str, Any]]


def own_microbatches(args: Sequence[Any], kwargs: Mapping[str, Any], count: int) -> list[Arguments]:
    """Each has a consecutive part of the tensors that are as long as the first, and the others whole."""
    tensors: list[Tensor] = []
    structure = flatten((tuple(args), dict(kwargs)), tensors, inputs=True)
    rows = next((len(tensor) for tensor in tensors if tensor.ndim), 0)
    if count > 1 and (not rows or rows % count):
        raise AutoshardError(
            f"This rank's {rows} rows cannot be cut into {count} equal microbatches, whose mean is the loss under "
            "join_batches=False. Pass a multiple of that count, as drop_last=True does."
        )
    parts = [
        tensor.chunk(count) if tensor.shape[:1] == (rows,) and count > 1 else [tensor] * count for tensor in tensors
    ]
    return [unflatten(structure, [each[number] for each in parts]) for number in range(count)]
