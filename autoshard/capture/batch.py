"""Follows the batch through a graph.

Rows are joined rank after rank, so one digit of a batched tensor's index says which rank a row came from. It is written
as `Shard(dim, block)`, and rules say where it goes through most ops.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from autoshard.graph.ir import Node, Value
from autoshard.graph.joint import JointGraph
from autoshard.graph.layout import REPLICATE, Layout, Placement, Shard, replicated
from autoshard.graph.sizes import Shape
from autoshard.rules.rule import Dim, Rule

Carried = dict[Value, set[Shard]]


def batched_inputs(joint: JointGraph) -> Carried:
    return {item.value: {item.rows} for item in joint.inputs if item.rows is not None}


def propagate_batch_through(node: Node, rule: Rule, copies: int, carried: Carried) -> None:
    """Add this op's results. `copies` is the number of ranks with different rows."""
    for index, operand in enumerate(node.operands):
        for dim, block in carried.get(operand, ()):
            for factor in rule.factors:
                role = factor.operands[index]
                if not isinstance(role, Dim) or role.dim != dim or block % role.scale:
                    continue
                if factor.size % (block // role.scale * copies):
                    continue
                for result, after in zip(node.results, factor.results, strict=True):
                    if isinstance(after, Dim):
                        carried.setdefault(result, set()).add(Shard(after.dim, block // role.scale * after.scale))


def propagate_batch(
    nodes: Iterable[Node], rules: Mapping[Node, Rule], copies: int, carried: Carried, sure: bool
) -> Carried:
    """Carry the batch through the forward ops.

    Pieces that are concatenated along the batch keep it only if each rank has as many rows in all of them. Unless the
    answer must be `sure`, a piece in which the batch has been lost is taken to.
    """
    for node in nodes:
        if node.backward:
            continue
        propagate_batch_through(node, rules[node], copies, carried)
        if node.target is torch.ops.aten.cat.default and node.results[0] in carried:
            dim, blocks = concatenated_blocks(node, carried)
            if len(blocks if sure else blocks - {None}) > 1:
                carried[node.results[0]] = {digit for digit in carried[node.results[0]] if digit.dim != dim}
    return carried


def concatenated_blocks(node: Node, carried: Carried) -> tuple[int, set[int | None]]:
    """The dimension along which a `cat` joins, and each operand's block on it."""
    dim = node.argument("dim") % node.results[0].ndim
    return dim, {block_on(dim, carried.get(operand, ())) for operand in node.operands if operand.numel}


def block_on(dim: int, digits: Iterable[Shard]) -> int | None:
    """Of the outermost digit on that dimension."""
    return max((digit.block for digit in digits if digit.dim == dim), default=None)


def rows_layout(rows: Shard, mesh: Shape, batch_axes: Sequence[int]) -> Layout:
    layout: list[Placement] = []
    block = rows.block
    for axis in reversed(range(len(mesh))):
        splits = axis in batch_axes and mesh[axis] > 1
        layout.append(Shard(rows.dim, block) if splits else REPLICATE)
        block *= mesh[axis] if splits else 1
    return tuple(reversed(layout))


def with_rows_on(joint: JointGraph, traced_ranks: int, mesh: Shape, batch_axes: Sequence[int]) -> JointGraph:
    """Lay the inputs and outputs out on another mesh. In the trace, `traced_ranks` ranks had different rows."""
    copies = math.prod(mesh[axis] for axis in batch_axes)

    def moved(rows: Shard | None) -> dict[str, Any]:
        rows = rows and Shard(rows.dim, rows.block * traced_ranks // copies)
        return {"rows": rows, "layout": rows_layout(rows, mesh, batch_axes) if rows else replicated(mesh)}

    inputs = [dataclasses.replace(i, **moved(i.rows), own_rows=bool(i.rows) and copies > 1) for i in joint.inputs]
    outputs = [dataclasses.replace(output, **moved(output.rows)) for output in joint.outputs]
    return dataclasses.replace(joint, inputs=inputs, outputs=outputs)
