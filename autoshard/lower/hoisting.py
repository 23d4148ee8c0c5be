"""Takes the gathers and the reductions of some parameters out of a microbatch's graphs, to run once a step."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from autoshard.graph.builder import GraphBuilder
from autoshard.graph.ir import Node, Value, live_nodes, users_of
from autoshard.lower.calls import outline
from autoshard.lower.local import GRADIENT, WEIGHT, Graph, free_values, is_comm, view_bases
from autoshard.lower.lowering import RankProgram
from autoshard.lower.split import unshared

aten = torch.ops.aten


class Epilogue(NamedTuple):
    """The epilogue finishes some gradients once their terms have been added up over a step's microbatches."""

    graph: Graph  # reads `sums` and the coordinates, and returns the gradients of `targets`
    sums: list[Value]
    owners: list[int]  # the parameter of each
    targets: list[int]

    @property
    def bytes(self) -> int:
        return sum(value.nbytes for value in self.sums)


def hoist(program: RankProgram, gathered_once: Collection[int], reduced_once: Collection[int]) -> RankProgram:
    """With those parameters gathered and cast by its prologue graph. `backward_for` takes out the reductions."""
    names = {program.names[index] for index in gathered_once}
    everything = [*program.forward, *program.backward]
    moved = [node for node in everything if node.note.stream == WEIGHT and node.note.parameter in names]
    gone = set(moved)
    wanted = [value for node in everything if node not in gone for value in node.operands]
    wanted += filter(None, [*program.outputs, *program.updates, *program.gradients])
    prologue, views, _ = outline(moved, wanted)
    gone.difference_update(views)
    return dataclasses.replace(
        program,
        forward=[node for node in program.forward if node not in gone],
        backward=[node for node in program.backward if node not in gone],
        prologue=prologue,
        reduced_once=frozenset(reduced_once),
    )


def _is_linear(node: Node) -> bool:
    if node.note.moves is not None or node.is_view or node.target is aten._to_copy.default:
        return True
    return node.target is aten.add.Tensor and len(node.operands) == 2


def _widens(node: Node) -> bool:
    source, result = node.operands[:1], node.results[0]
    is_cast = node.target is aten._to_copy.default and source[0].device == result.device
    return is_cast and result.dtype.itemsize > source[0].dtype.itemsize


def _tail(program: RankProgram, nodes: Sequence[Node], gradients: Mapping[int, Value]) -> dict[Node, int]:
    """The last ops of those gradients, with their parameters, as far back as a sum of terms can go through them.

    Terms are added up in the dtype in which they would be reduced, so a cast before the first collective is left out.
    """
    number = {program.names[index]: index for index in gradients}
    users, sent, tail = users_of(nodes), set(program.sent[1]), dict[Node, int]()
    for node in reversed(nodes):
        readers = [user for value in node.results for user in users.get(value, ())]
        is_last = node.note.stream == GRADIENT and node.note.parameter in number and _is_linear(node)
        if is_last and sent.isdisjoint(node.results) and all(reader in tail for reader in readers):
            tail[node] = number[node.note.parameter]
    reduced: set[Value] = set()
    for node in [node for node in nodes if node in tail]:
        if is_comm(node) or not reduced.isdisjoint(node.operands):
            reduced.update(node.results)
        elif _widens(node):
            stack = [node]
            while stack:
                if tail.pop(earlier := stack.pop(), None) is not None:
                    stack += [value.node for value in earlier.operands if value.node is not None]
    return tail


def reduce_once(
    program: RankProgram, nodes: Sequence[Node], gradients: Mapping[int, Value]
) -> tuple[list[Node], list[Value], Epilogue]:
    """The backward ops that remain, the terms that they give for each of the epilogue's sums, and the epilogue."""
    if not gradients:
        return list(nodes), [], Epilogue(Graph([], [], []), [], [], [])
    tail, coordinates = _tail(program, nodes, gradients), set(program.coordinates)
    last = live_nodes([node for node in nodes if node in tail], gradients.values())
    owner = {value: index for index, value in gradients.items()}
    owner |= {value: tail[node] for node in last for value in node.operands}
    sums = [value for value in free_values(last, gradients.values()) if value not in coordinates]
    copies = GraphBuilder(program.coordinates[0].device)
    outputs = unshared(copies, list(gradients.values()), view_bases(last), ())
    last += copies.nodes
    makers = {value: node for node in nodes for value in node.results}
    # The cast is part of the addition, so that no wide copy is made.
    terms = [makers[value].operands[0] if value in makers and _widens(makers[value]) else value for value in sums]
    epilogue = Epilogue(
        Graph(free_values(last, outputs), last, outputs), sums, [owner[v] for v in sums], list(gradients)
    )
    return [node for node in nodes if node not in tail], terms, epilogue
