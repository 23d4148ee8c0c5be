"""Cuts a program into its forward and backward graphs. The plan says what backward recomputes; the rest is saved."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from autoshard.graph.builder import Builder
from autoshard.graph.ir import Node, Provenance, Value, live_nodes
from autoshard.graph.layout import SUM
from autoshard.graph.sizes import Shape
from autoshard.lower.local import WEIGHT, Graph, is_comm, is_view, owners, reads
from autoshard.lower.lowering import Program

aten = torch.ops.aten


@dataclass
class Split:
    program: Program
    forward: Graph  # returns the user's outputs, then the updates, then `saved`
    saved: list[Value]
    backward: list[Node]  # for a gradient on every output
    gradients: list[Value | None]


@dataclass
class Backward:
    graph: Graph  # returns the gradients of `targets`
    targets: list[int]  # positions among the program's inputs
    deferred: dict[int, tuple[int, ...]]  # for some targets, the axes over which the gradient has yet to be averaged


def split(program: Program, recomputed: Collection[int]) -> Split:
    forward, device = program.forward, program.coordinates[0].device
    redo = {forward[index] for index in recomputed}
    maker = {value: node for node in forward for value in node.results}
    order = {node: index for index, node in enumerate(forward)}
    owner = owners(forward)
    ahead, behind = Builder(device), Builder(device)
    ahead.note = Provenance()
    changed = {value for value, update in zip(program.inputs, program.updates, strict=True) if update is not None}
    stand_in: dict[Value, Value] = {}

    def repeats(node: Node) -> bool:
        """Views and constants are free to make again. A kept weight, though, is saved ready for use."""
        if node in redo or node.target is aten.full.default:
            return True
        if not is_view(node):
            return False
        source = maker.get(owner[node.results[0]])
        return node.note.stream != WEIGHT or node.note.moves is None or source is None or source in redo

    def fetch(values: Sequence[Value]) -> list[Value]:
        missing: dict[Node, None] = {}
        stack = list(values)
        while stack:
            value = stack.pop()
            if value in stand_in:
                continue
            if value in changed:
                stand_in[value] = ahead.clone(value)
            elif (node := maker.get(value)) and node not in missing and repeats(node):
                missing[node] = None
                stack += node.operands
        for node in sorted(missing, key=order.__getitem__):
            again = node.copy([stand_in.get(value, value) for value in node.operands])
            stand_in.update(zip(node.results, again.results, strict=True))
            behind.nodes.append(again)
        return [stand_in.get(value, value) for value in values]

    for node in program.backward:
        operands = fetch(node.operands)
        behind.nodes.append(node if operands == node.operands else node.copy(operands, node.results))
    gradients = [value and fetch([value])[0] for value in program.gradients]
    given = {*program.inputs, *program.coordinates, program.seed, *program.tangents}
    saved = [value for value in reads(behind.nodes, filter(None, gradients)) if value not in given]
    # Users may edit an output in place, which must not reach anything else.
    taken = given | {owner.get(value, value) for value in saved}
    returned = [*program.outputs, *filter(None, program.updates)]
    outputs = _unshared(ahead, returned, owner, taken) + saved
    nodes = live_nodes(forward + ahead.nodes, outputs)
    return Split(program, Graph(reads(nodes, outputs), nodes, outputs), saved, behind.nodes, gradients)


def _unshared(
    builder: Builder, values: Sequence[Value], owner: dict[Value, Value], taken: set[Value | None]
) -> list[Value]:
    results = []
    for value in values:
        base = owner.get(value, value)
        results.append(builder.clone(value) if base in taken or base.numel != value.numel else value)
        taken.add(base)
    return results


def backward_for(parts: Split, present: Sequence[bool], mesh: Shape, defer: bool = False) -> Backward:
    """The backward graph when only some outputs get a gradient. With `defer`, gradients are not all-reduced.

    A deferred gradient is scaled so that the mean over ranks is right. Taking that mean later then does no harm to
    whatever was already in `.grad`.
    """
    program = parts.program
    builder = Builder(program.coordinates[0].device)
    builder.backward = True
    flowing = set(filter(None, program.tangents))
    absent = {value for value, here in zip(program.tangents, present, strict=True) if value is not None and not here}
    injected: set[Value] = set()  # gradients that a custom backward makes from a constant, as for an auxiliary loss
    same: dict[Value, Value] = {}
    deferred: dict[str, tuple[int, ...]] = {}
    for node in parts.backward:
        builder.note, builder.origin = node.note, node.origin
        adds = node.target is aten.add.Tensor and not node.kwargs and len(node.args) == 2
        if incoming := flowing.intersection(node.operands):
            flowing.update(node.results)
            if incoming <= absent and not (adds and injected.intersection(node.operands)):  # autograd would not run it
                absent.update(node.results)
                continue
        elif node.args[1] != 0 if node.target is aten.full.default else not injected.isdisjoint(node.operands):
            injected.update(node.results)
        operands = [same.get(value, value) for value in node.operands]
        if incoming & absent:
            rest = [value for value in operands if value not in absent]
            if adds and (rest[0].shape, rest[0].dtype) == (node.results[0].shape, node.results[0].dtype):
                same[node.results[0]] = rest[0]
                continue
            operands = [builder.full(value, 0) if value in absent else value for value in operands]
        if (
            defer
            and node.note.last
            and is_comm(node)
            and node.target.kind == "all_reduce"
            and node.target.reduce == SUM
        ):
            deferred[node.note.parameter] = (*deferred.get(node.note.parameter, ()), *node.target.axes)
            builder.add(aten.mul.Scalar, (operands[0], math.prod(mesh[a] for a in node.target.axes)), {}, node.results)
        else:
            builder.nodes.append(node if operands == node.operands else node.copy(operands, node.results))
    wanted = {i: same.get(value, value) for i, value in enumerate(parts.gradients) if value and value not in absent}
    # Autograd may keep a gradient as `.grad` and add to it later, so each needs memory of its own.
    builder.note = Provenance()
    outputs = _unshared(
        builder, list(wanted.values()), owners(builder.nodes), set(reads(builder.nodes, wanted.values()))
    )
    nodes = live_nodes(builder.nodes, outputs)
    axes = {index: tuple(sorted(deferred[name])) for index in wanted if (name := program.names[index]) in deferred}
    return Backward(Graph(reads(nodes, outputs), nodes, outputs), list(wanted), axes)
