"""The many ops that read or write whole rows at a vector of indices, in one form."""

from __future__ import annotations

from typing import NamedTuple

import torch

from autoshard.graph.ir import Node, Value

aten = torch.ops.aten


class RowIndexing(NamedTuple):
    """Describes an op that reads or writes whole rows of `table`, at a vector of indices."""

    table: Value
    indices: Value
    written: Value | None = None
    adds: bool = False


def row_indexing(node: Node) -> RowIndexing | None:
    target, operands = node.target, node.operands
    if target in (aten.index.Tensor, aten.index_put.default):
        if len(node.args[1]) != 1:
            return None
    elif target in (aten.index_select.default, aten.index_copy.default, aten.index_add.default):
        if node.args[1] % operands[0].ndim or node.kwargs.get("alpha", 1) != 1:
            return None
    elif target in (aten.gather.default, aten.scatter.src, aten.scatter_add.default):
        vector = _spread_vector(operands[1])
        if node.args[1] % operands[0].ndim or vector is None or operands[1].shape[1:] != operands[0].shape[1:]:
            return None
        operands = [operands[0], vector, *operands[2:]]
    else:
        return None
    adds = target in (aten.index_add.default, aten.scatter_add.default)
    adds = adds or (target is aten.index_put.default and bool(node.argument("accumulate")))
    if len(operands) > 2 and operands[2].shape != (*operands[1].shape, *operands[0].shape[1:]):
        return None
    return RowIndexing(operands[0], operands[1], operands[2] if len(operands) > 2 else None, adds)


def _spread_vector(index: Value) -> Value | None:
    """The vector that the index repeats in all its columns."""
    if index.node is not None and index.node.target is aten.expand.default:
        index = index.node.operands[0] if index.node.operands[0].ndim == index.ndim else index
    if index.ndim > 1 and index.node is not None and index.node.target is aten.reshape.default:
        source = index.node.operands[0]
        index = source if source.shape == index.shape[:1] else index
    return index if index.ndim == 1 else None
