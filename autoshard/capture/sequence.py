"""Notices when the dimension that was taken for the batch is a sequence to the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from autoshard.capture.batch import Carried, block_on, propagate_batch
from autoshard.graph.ir import Node, Value
from autoshard.graph.joint import JointGraph
from autoshard.graph.sizes import concrete
from autoshard.rules.rule import Rule

aten = torch.ops.aten
_POSITIONS = 2  # the dimension, in our attention op's queries and keys
_SUMS = (aten.add.Tensor, aten.cat.default, aten.stack.default, aten.select_scatter.default, aten.slice_scatter.default)


def sequence_doubts(
    joint: JointGraph, rules: Mapping[Node, Rule], guessed: Mapping[Value, str], copies: int
) -> list[str]:
    """`guessed` names the inputs of which only the size says that they are batched."""
    if copies == 1 or not guessed:
        return []
    starts = {item.value: {item.rows} for item in joint.inputs if item.rows and item.value in guessed}
    nodes = [node for node in joint.nodes if not node.backward]
    carried = propagate_batch(nodes, rules, copies, starts, sure=True)
    for what, node in (("attention", _attention(nodes, rules, carried)), ("a recurrence", _recurrence(nodes, carried))):
        if node is not None:
            first = next(iter(guessed.values()))
            return [
                f"Dimension 0 of {', '.join(guessed.values())} is taken for the batch and joined across the ranks, but "
                f"{what} at {node.origin.source or node.origin.module or 'the model'} runs along it, so the ranks' "
                f"samples mix. If the batch is on dimension 1, pass input_placements={{{first!r}: Shard(1)}}. If you "
                "mean them to mix, declare Shard(0)."
            ]
    return []


def _attention(nodes: Sequence[Node], rules: Mapping[Node, Rule], carried: Carried) -> Node | None:
    """Our attention op, or scores of rows against rows that are exponentiated and then weigh the rows."""
    weights: set[Value] = set()
    for node in nodes:
        if rules[node].kind == "attention" and getattr(node.target, "namespace", "") == "autoshard":
            keys = carried.get(node.argument("k"), ())
            if block_on(_POSITIONS, keys) and not block_on(0, keys):
                return node
        elif rules[node].kind == "matmul":
            if any(value in weights for value in node.operands) and all(map(carried.get, node.operands[-2:])):
                return node
        elif node.target in (aten._softmax.default, aten._safe_softmax.default, aten.exp.default):
            if len({digit.dim for digit in carried.get(node.operands[0], ())}) > 1:
                weights.update(node.results)
        elif not weights.isdisjoint(node.operands):
            weights.update(value for value in node.results if len(carried.get(value, ())) > 1)
    return None


def _recurrence(nodes: Sequence[Node], carried: Carried) -> Node | None:
    """An op that computes on the first two rows together, where a later one does on the first three, or the reverse.

    A loop that treats each row alone only adds up or collects its results.
    """
    rows: dict[Value, int] = {}  # a bit for each single row that a value depends on
    pairs: Node | None = None
    for node in nodes:
        mask = 0
        for operand in node.operands:
            mask |= rows.get(operand, 0)
        if mask:
            rows.update(dict.fromkeys(node.results, mask))
        rows.update(_single_rows(node, carried))
        if node.target not in _SUMS and mask.bit_count() == 2:
            pairs = pairs or node
        elif node.target not in _SUMS and mask.bit_count() == 3 and pairs is not None:
            return pairs
    return None


def _single_rows(node: Node, carried: Carried) -> dict[Value, int]:
    """The results that are one row of a batched operand, each with its row's bit."""
    if node.target is aten.select.int:
        first = node.argument("index")
    elif node.target is aten.slice.Tensor:
        first = node.argument("start") or 0
    elif node.target in (aten.unbind.int, aten.split.Tensor, aten.split_with_sizes.default):
        first = 0
    else:
        return {}
    source = node.operands[0]
    dim = node.argument("dim") % source.ndim
    if not block_on(dim, carried.get(source, ())):
        return {}
    length = source.shape[dim]
    pieces = enumerate(node.results, concrete(first) % concrete(length))
    return {value: 1 << row for row, value in pieces if value.numel * length == source.numel}
