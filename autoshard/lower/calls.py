"""Turns ops into a call of a shared graph, and looks inside such calls."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from autoshard.graph.blocks import Block, BlockOrder
from autoshard.graph.ir import Node, Provenance, Value, live_nodes
from autoshard.lower.local import WAIT, BlockCall, Graph, free_values, is_call, is_comm


class OutlinedGraph(NamedTuple):
    """Holds some ops as a graph whose outputs own their memory, with the views to take after it has run."""

    graph: Graph
    views: list[Node]
    flops: int


def _is_plain_view(node: Node) -> bool:
    return node.is_view and node.target is not WAIT and not is_comm(node)


def outline(nodes: Sequence[Node], wanted: Iterable[Value]) -> OutlinedGraph:
    view_of = {value: node for node in nodes if _is_plain_view(node) for value in node.results}
    made = {value for node in nodes for value in node.results}
    outputs: dict[Value, None] = {}
    views: set[Node] = set()
    for value in wanted:
        while value in view_of:
            views.add(view_of[value])
            value = view_of[value].operands[0]
        if value in made:
            outputs[value] = None
    kept = live_nodes(nodes, outputs)
    graph = Graph(free_values(kept, ()), kept, list(outputs))
    return OutlinedGraph(graph, [node for node in nodes if node in views], sum(node.note.flops or 0 for node in kept))


def call_nodes(
    shared: OutlinedGraph, block: Block, template: Block, backward: bool, actual: dict[Value, Value]
) -> list[Node]:
    """`actual` has the caller's value for each input, and may have some results. It gets the others."""

    def results(values: Sequence[Value]) -> list[Value]:
        for value in values:
            if value not in actual:
                actual[value] = value.like()
        return [actual[value] for value in values]

    graph, origin, nodes = shared.graph, block.nodes[0].origin, []
    if graph.outputs:
        operands, slots = tuple([actual[value] for value in graph.inputs]), tuple(range(len(graph.outputs)))
        target, note = BlockCall(graph, block, template), Provenance(flops=shared.flops)
        nodes.append(Node(target, operands, {}, results(graph.outputs), slots, backward, origin, note))
    for view in shared.views:
        nodes.append(view.copy([actual[value] for value in view.operands], results(view.results)))
        nodes[-1].note = view.note._replace(unit=None)
    return nodes


def called_graphs(nodes: Iterable[Node]) -> list[Graph]:
    """The graphs that the ops call, once each."""
    return list(dict.fromkeys(node.target.graph for node in nodes if is_call(node)))


def distinct_nodes(nodes: Sequence[Node]) -> Iterator[Node]:
    """The ops, and those of each graph that they call."""
    yield from nodes
    for body in called_graphs(nodes):
        yield from body.nodes


def walk(graph: Graph) -> list[tuple[Node, BlockCall | None]]:
    """Every op that runs, in order, with the call that it is part of."""
    ops: list[tuple[Node, BlockCall | None]] = []
    for node in graph.nodes:
        if is_call(node):
            ops += [(inner, node.target) for inner in node.target.graph.nodes]
        else:
            ops.append((node, None))
    return ops


def in_copy(captured: Node, call: BlockCall | None, blocks: BlockOrder) -> Node:
    """For a captured op that a shared graph's notes name, its counterpart in the block that is being called."""
    block, index = blocks.of_node.get(captured, (None, 0))
    return call.block.nodes[index] if call is not None and block is call.template else captured


def inline(graph: Graph, blocks: BlockOrder) -> Graph:
    """The same ops in the same order, without calls."""
    nodes = []
    for node in graph.nodes:
        if not is_call(node):
            nodes.append(node)
            continue
        body = node.target.graph
        actual = dict(zip((*body.inputs, *body.outputs), (*node.operands, *node.results), strict=True))
        for inner in body.nodes:
            results = [actual.setdefault(value, value.like()) for value in inner.results]
            nodes.append(inner.copy([actual[value] for value in inner.operands], results))
            if inner.note.node is not None:
                nodes[-1].origin = in_copy(inner.note.node, node.target, blocks).origin
    return dataclasses.replace(graph, nodes=nodes)
