"""Splits a stage's backward graph for a zero-bubble schedule: first the input gradients, later the weight gradients."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from autoshard.graph.ir import Node, Value, live_nodes
from autoshard.lower.calls import OutlinedGraph, call_nodes, outline
from autoshard.lower.local import GRADIENT, Graph, free_values, is_call
from autoshard.lower.lowering import RankProgram


def split_backward(graph: Graph, program: RankProgram) -> tuple[Graph, Graph]:
    """Return the graph of the input gradients and that of the weight gradients.

    The first returns what the stage sends back, and then the second's inputs, without those that the program is given.
    The second returns the rest of `graph`'s outputs.
    """
    sent, splitter = program.sent[1], _BackwardSplitter(program)
    gradients = graph.outputs[: len(graph.outputs) - len(sent)]
    early, late = splitter.partition(splitter.with_split_calls(graph.nodes, sent), sent, gradients)
    second = Graph(free_values(late, gradients), late, gradients, graph.parameters)
    given = {*program.given, *program.tangents}
    outputs = [*sent, *(value for value in second.inputs if value not in given)]
    return Graph(free_values(early, outputs), early, outputs), second


class _BackwardSplitter:
    """Decides which backward ops can be put off, in a stage's graph and in those of its blocks."""

    def __init__(self, program: RankProgram) -> None:
        self._rules = program.analysis.rules
        self._late_calls: set[Node] = set()
        self._bodies: dict[tuple[Graph, tuple[Value, ...]], tuple[OutlinedGraph, OutlinedGraph]] = {}

    def partition(
        self, nodes: Sequence[Node], needed: Collection[Value], outputs: Collection[Value]
    ) -> tuple[list[Node], list[Node]]:
        """Return the ops that run at once, and those that are put off.

        Only products and reductions across ranks are worth putting off. A norm's weight gradient, for one, is fused
        with its input gradient, and is much smaller than the activations that it would keep alive.
        """
        if not needed:
            return [], list(nodes)
        urgent, put_off, wanted = set(live_nodes(nodes, needed)), set[Value](), list(outputs)
        for node in nodes:
            is_reduction = node.note.stream == GRADIENT
            if node not in urgent and (is_reduction or self._is_heavy(node) or not put_off.isdisjoint(node.operands)):
                put_off.update(node.results)
                wanted += node.operands if is_reduction else ()
        early = set(live_nodes(nodes, [*needed, *(value for value in wanted if value not in put_off)]))
        return [node for node in nodes if node in early], [node for node in nodes if node not in early]

    def _is_heavy(self, node: Node) -> bool:
        if is_call(node):
            return node in self._late_calls
        return node.note.flops is not None and node.note.node is not None and self._rules[node.note.node].heavy

    def with_split_calls(self, nodes: Sequence[Node], sent: Collection[Value]) -> list[Node]:
        """Return the ops with two calls in place of each block's."""
        needed, groups = set(sent), []
        for node in reversed(nodes):
            groups.append(self._split_call(node, needed) if is_call(node) else [node])
            for part in reversed(groups[-1]):
                if not needed.isdisjoint(part.results):
                    needed.update(part.operands)
        return [node for group in reversed(groups) for node in group]

    def _split_call(self, call: Node, needed: Collection[Value]) -> list[Node]:
        body, block, template = call.target
        actual = dict(zip((*body.inputs, *body.outputs), (*call.operands, *call.results), strict=True))
        wanted = tuple(formal for formal in body.outputs if actual[formal] in needed)
        if (body, wanted) not in self._bodies:
            early, late = self.partition(body.nodes, wanted, body.outputs)
            second = outline(late, body.outputs)
            self._bodies[body, wanted] = outline(early, [*body.outputs, *second.graph.inputs]), second
        early, late = (call_nodes(half, block, template, True, actual) for half in self._bodies[body, wanted])
        self._late_calls.update(late)
        return early + late
