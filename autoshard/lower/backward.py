"""Makes the backward graph for the outputs that got a gradient, by dropping what only the absent ones reach."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from autoshard.graph.builder import GraphBuilder
from autoshard.graph.ir import Node, Value, live_nodes
from autoshard.graph.layout import SUM
from autoshard.graph.sizes import Shape
from autoshard.lower.calls import OutlinedGraph, call_nodes, outline
from autoshard.lower.hoisting import Epilogue, reduce_once
from autoshard.lower.local import Graph, free_values, is_call, is_comm, view_bases
from autoshard.lower.split import PartitionedProgram, unshared
from autoshard.lower.weight_gradients import split_backward

aten = torch.ops.aten


class BackwardPhase(NamedTuple):
    """A phase is a part of backward that runs at one time, with the inputs that it frees and their memory's owners."""

    graph: Graph
    freed: dict[Value, Value]


@dataclass(frozen=True)
class BackwardGraph:
    """Holds the backward graph for one set of outputs that got a gradient."""

    graph: Graph  # returns the gradients of `targets`, the terms for `epilogue`, and what it sends back
    targets: list[int]  # positions among the program's inputs
    deferred: dict[int, tuple[int, ...]]  # for some targets, the axes over which the gradient has yet to be averaged
    epilogue: Epilogue
    passes: tuple[BackwardPhase, ...]  # `graph`, or under a zero-bubble schedule the two of `split_backward`

    @property
    def held_bytes(self) -> int:
        """What one microbatch keeps from its input gradients until its weight gradients."""
        return sum(value.nbytes for later in self.passes[1:] for value in set(later.freed.values()))


def backward_for(
    parts: PartitionedProgram, present: Sequence[bool], mesh: Shape, defer: bool = False, closes: bool = True
) -> BackwardGraph:
    """The backward graph when only some outputs get a gradient.

    If it `closes`, the gradients that are reduced once a step are left to an epilogue. With `defer`, the others are
    not all-reduced.
    """
    program = parts.program
    device, nodes = program.coordinates[0].device, parts.backward
    wanted = {index: value for index, value in enumerate(parts.gradients) if value is not None}
    absent = [value for value, here in zip(program.tangents, present, strict=True) if value is not None and not here]
    if absent:
        pruner = _BackwardPruner(device, filter(None, program.tangents), absent, ())
        nodes = pruner.run(nodes)
        wanted = {index: pruner.same.get(v, v) for index, v in wanted.items() if v not in pruner.absent}
    late = {index: wanted.pop(index) for index in sorted(program.reduced_once) if closes and index in wanted}
    nodes, terms, epilogue = reduce_once(program, nodes, late)
    deferred: dict[str, tuple[int, ...]] = {}
    if defer:
        nodes, deferred = _without_all_reduces(nodes, mesh)
    # Autograd may keep a gradient as `.grad` and add to it later, so each needs memory of its own.
    copies = GraphBuilder(device)
    copies.backward = True
    made = [*wanted.values(), *terms]
    owner = view_bases(nodes)
    outputs = unshared(copies, made, owner, [*free_values(nodes, made), *(owner.get(v, v) for v in program.sent[1])])
    nodes = live_nodes(_after_makers(nodes, copies.nodes), [*outputs, *program.sent[1]])
    count = len(program.analysis.joint.parameters)
    parameters = {
        value: program.inputs[index]
        for index, value in zip([*wanted, *epilogue.owners], outputs, strict=True)
        if index < count
    }
    outputs += program.sent[1]
    axes = {index: tuple(sorted(deferred[name])) for index in wanted if (name := program.names[index]) in deferred}
    graph = Graph(free_values(nodes, outputs), nodes, outputs, parameters)
    return BackwardGraph(graph, list(wanted), axes, epilogue, _passes(graph, parts))


def _passes(graph: Graph, parts: PartitionedProgram) -> tuple[BackwardPhase, ...]:
    freed = parts.freed[1]
    if not parts.program.splits_backward:
        return (BackwardPhase(graph, freed),)
    first, second = split_backward(graph, parts.program)
    bases = view_bases(first.nodes)
    held = {value: bases.get(value, value) for value in first.outputs[len(parts.program.sent[1]) :]}
    return BackwardPhase(first, freed), BackwardPhase(second, {v: freed.get(base, base) for v, base in held.items()})


def _after_makers(nodes: list[Node], copies: Sequence[Node]) -> list[Node]:
    """Each copy follows the op that makes its operand, so that the gradient is ready as early as it can be."""
    if not copies:
        return nodes
    waiting: dict[Value, list[Node]] = {}
    for node in copies:
        waiting.setdefault(node.operands[0], []).append(node)
    merged = []
    for node in nodes:
        merged.append(node)
        for value in node.results:
            for copy in waiting.pop(value, ()):
                copy.note = node.note._replace(flops=None, cost_at=None, members=())
                merged.append(copy)
    return merged + [copy for rest in waiting.values() for copy in rest]


def _without_all_reduces(nodes: Sequence[Node], mesh: Shape) -> tuple[list[Node], dict[str, tuple[int, ...]]]:
    """Also returns the axes that were left out, by parameter.

    Such a gradient is scaled so that the mean over ranks is right. Taking that mean later then does no harm to
    whatever was already in `.grad`.
    """
    kept, deferred = [], dict[str, tuple[int, ...]]()
    for node in nodes:
        if node.note.last and is_comm(node) and node.target.kind == "all_reduce" and node.target.reduce == SUM:
            deferred[node.note.parameter] = (*deferred.get(node.note.parameter, ()), *node.target.axes)
            args = node.operands[0], math.prod(mesh[axis] for axis in node.target.axes)
            node = Node(aten.mul.Scalar, args, {}, node.results, None, True, node.origin, node.note)
        kept.append(node)
    return kept, deferred


class _BackwardPruner:
    """Leaves out the ops that autograd would not run, and gives the others zeros for the gradients that are absent."""

    def __init__(
        self, device: torch.device, flowing: Iterable[Value], absent: Iterable[Value], injected: Iterable[Value]
    ) -> None:
        self.flowing = set(flowing)  # made from the outputs' gradients
        self.absent = set(absent)
        self.injected = set(injected)  # made by a custom backward from a constant, as for an auxiliary loss
        self.same: dict[Value, Value] = {}  # sums of which one term is left
        self._builder = GraphBuilder(device)
        self._builder.backward = True
        self._bodies: dict[Any, tuple[_BackwardPruner, OutlinedGraph]] = {}

    def run(self, nodes: Sequence[Node]) -> list[Node]:
        for node in nodes:
            if is_call(node):
                self._call(node)
            else:
                self._op(node)
        return self._builder.nodes

    def _op(self, node: Node) -> None:
        builder = self._builder
        adds = node.target is aten.add.Tensor and not node.kwargs and len(node.args) == 2
        reads_injected = not self.injected.isdisjoint(node.operands)
        incoming = self.flowing.intersection(node.operands)
        if incoming:
            self.flowing.update(node.results)
            if incoming <= self.absent and not (adds and reads_injected):
                self.absent.update(node.results)
                return
        elif reads_injected or (node.target is aten.full.default and node.args[1] != 0):
            self.injected.update(node.results)
        operands = [self.same.get(value, value) for value in node.operands]
        if incoming & self.absent:
            rest = [value for value in operands if value not in self.absent]
            if adds and (rest[0].shape, rest[0].dtype) == (node.results[0].shape, node.results[0].dtype):
                self.same[node.results[0]] = rest[0]
                return
            builder.note, builder.origin = node.note._replace(flops=None, cost_at=None), node.origin
            operands = [builder.full(value, 0) if value in self.absent else value for value in operands]
        builder.nodes.append(node if operands == node.operands else node.copy(operands, node.results))

    def _call(self, node: Node) -> None:
        graph, block, template = node.target
        pairs = list(zip(graph.inputs, node.operands, strict=True))
        kinds = self.flowing, self.absent, self.injected
        marked = [tuple(formal for formal, value in pairs if value in kind) for kind in kinds]
        if (key := (graph, *marked)) not in self._bodies:
            inner = _BackwardPruner(self._builder.device, *marked)
            nodes = inner.run(graph.nodes)
            wanted = [inner.same.get(value, value) for value in graph.outputs if value not in inner.absent]
            self._bodies[key] = inner, outline(nodes, wanted)
        inner, shared = self._bodies[key]
        actual = {formal: self.same.get(value, value) for formal, value in pairs}
        results = list(zip(graph.outputs, node.results, strict=True))
        actual.update(results)
        self._builder.nodes += call_nodes(shared, block, template, True, actual)
        for formal, value in results:
            for theirs, ours in zip((inner.flowing, inner.absent, inner.injected), kinds, strict=True):
                if formal in theirs:
                    ours.add(value)
            if formal in inner.same:
                self.same[value] = actual[inner.same[formal]]
