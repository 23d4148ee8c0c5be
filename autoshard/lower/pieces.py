"""Cuts a scheduled graph into the pieces that are compiled one by one, and those between them that run eagerly.

Gathers and reductions that span a block are eager, since a compiler must see a collective together with its wait.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from autoshard.graph.ir import Node, Value, freeze
from autoshard.kernels.seeded import SEEDED, SHIFTED_SEED
from autoshard.lower.calls import outline
from autoshard.lower.local import GRADIENT, WAIT, WEIGHT, BlockCall, Graph, free_values, is_call, is_comm, is_transfer


class GraphPiece(NamedTuple):
    """A piece is a run of consecutive ops. `inputs` and `outputs` are the whole graph's values for those of `graph`."""

    graph: Graph
    inputs: list[Value]
    outputs: list[Value]
    compiled: bool  # if so, each output has memory of its own
    end: int  # the position, in the whole graph, of the op after it
    call: BlockCall | None = None  # if it is one pass through a block


def cut_into_pieces(graph: Graph) -> list[GraphPiece]:
    nodes, eager = graph.nodes, _eager(graph.nodes)
    last_read = {value: position for position, node in enumerate(nodes) for value in node.operands}
    last_read |= dict.fromkeys(graph.outputs, len(nodes))
    pieces: list[GraphPiece] = []
    glue: list[Node] = []

    def wanted(ops: Sequence[Node], start: int) -> list[Value]:
        return [value for node in ops for value in node.results if last_read.get(value, -1) >= start]

    def end_glue(end: int) -> None:
        if glue:
            part = Graph(free_values(glue, ()), list(glue), wanted(glue, end))
            pieces.append(GraphPiece(part, part.inputs, part.outputs, False, end))
            glue.clear()

    for start, end in _stretches(nodes, eager):
        ops = nodes[start:end]
        if is_call(ops[0]):
            end_glue(start)
            pieces.append(GraphPiece(ops[0].target.graph, ops[0].operands, ops[0].results, True, end, ops[0].target))
        elif start in eager or not _is_worth_compiling(ops):
            glue += ops
        else:
            part, views, _ = outline(ops, wanted(ops, end))
            for value in free_values(views, ()):
                last_read[value] = max(last_read[value], end)
            end_glue(start)
            pieces.append(GraphPiece(part, part.inputs, part.outputs, True, end))
            glue += views
    end_glue(len(nodes))
    return pieces


def _is_glue(node: Node) -> bool:
    if is_comm(node) or node.is_view or node.target is SHIFTED_SEED or node.note.stream == WEIGHT:
        return True
    return node.note.stream == GRADIENT and node.note.flops is None


def _is_worth_compiling(ops: Sequence[Node]) -> bool:
    """One op alone has nothing to fuse with. A compiler draws other random numbers, so it must get all such ops."""
    computing = [node for node in ops if not (is_comm(node) or node.is_view)]
    return len(computing) > 1 or any(node.target is SEEDED for node in computing)


def _stretches(nodes: Sequence[Node], eager: set[int]) -> list[tuple[int, int]]:
    """Each call alone, and the runs of eager ops and of others between them."""

    def kind(position: int) -> Hashable:
        return nodes[position] if is_call(nodes[position]) else position in eager

    runs = [list(run) for _, run in itertools.groupby(range(len(nodes)), kind)]
    return [(run[0], run[-1] + 1) for run in runs]


def _eager(nodes: Sequence[Node]) -> set[int]:
    """Transfers, the glue at the edges of each stretch, and the collectives whose waits are in another."""
    started = {node.results[0]: position for position, node in enumerate(nodes) if is_comm(node)}
    pairs = [(started[node.operands[0]], position) for position, node in enumerate(nodes) if node.target is WAIT]
    eager = {position for position, node in enumerate(nodes) if is_transfer(node)}
    while True:
        count, stretch_of = len(eager), {}
        for start, end in _stretches(nodes, eager):
            for edge in (range(start, end), range(end - 1, start - 1, -1)):
                eager.update(itertools.takewhile(lambda position: _is_glue(nodes[position]), edge))
            stretch_of.update(dict.fromkeys(range(start, end), start))
        for pair in pairs:
            if stretch_of[pair[0]] != stretch_of[pair[1]] or not eager.isdisjoint(pair):
                eager.update(pair)
        if len(eager) == count:
            return eager


def structural_key(graph: Graph) -> Hashable:
    """Equal for graphs that compute the same."""
    number = {value: index for index, value in enumerate(graph.inputs)}
    ops = []
    for node in graph.nodes:
        ops.append((node.target, freeze([node.args, node.kwargs], lambda value: ("tensor", number[value])), node.slots))
        for value in node.results:
            number[value] = len(number)
    tensors = tuple([(value.shape, value.dtype, value.device) for value in number])
    return tuple(ops), tensors, tuple([number[value] for value in graph.outputs])
