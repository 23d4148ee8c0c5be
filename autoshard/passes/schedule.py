"""Runs the passes that the plan names on one graph. They use no clock and no cost model, so all ranks agree."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from autoshard.graph.ir import Node, Value
from autoshard.graph.sizes import Shape
from autoshard.lower.backward import BackwardGraph
from autoshard.lower.local import Graph, is_call, is_comm
from autoshard.lower.split import PartitionedProgram
from autoshard.passes.bucket import bucket, gather_together
from autoshard.passes.chunks import chunk, is_worth_hiding
from autoshard.passes.fillers import fill_with_weight_gradients, start_early
from autoshard.passes.memory import Liveness, MemoryAssumptions
from autoshard.passes.overlap import prefetch, wait_at_once, wait_late
from autoshard.passes.specialize import specialize
from autoshard.plan.decisions import Decisions

_SHARES = (1.0, 0.6, 0.3, 0.1)  # of the free memory that a pass is told of, until its result fits


class ScheduledGraph(NamedTuple):
    """Holds a graph after the passes, with its memory."""

    liveness: Liveness
    failed: dict[str, str]  # the passes that were skipped, with their errors

    @property
    def graph(self) -> Graph:
        return self.liveness.graph


def held_by_user(parts: PartitionedProgram, backward: BackwardGraph) -> int:
    """The outputs and their gradients, which stay alive through backward."""
    tangents = [value for value in parts.program.tangents if value in backward.graph.inputs]
    return sum(value.nbytes for value in (*parts.program.outputs, *tangents) if value is not None)


def memory_assumptions(decisions: Decisions) -> MemoryAssumptions:
    return MemoryAssumptions(decisions.device_type, decisions.fused, decisions.accumulates)


def schedule_forward(parts: PartitionedProgram, decisions: Decisions, mesh: Shape) -> ScheduledGraph:
    return schedule(Liveness(parts.forward, parts.freed[0], memory_assumptions(decisions)), 0, decisions, mesh)


def schedule_backward(
    parts: PartitionedProgram, backward: BackwardGraph, decisions: Decisions, mesh: Shape, number: int = 0
) -> ScheduledGraph:
    """Schedule the phase of backward that has that number. There are two only under a zero-bubble schedule."""
    plain = Liveness(*backward.passes[number], memory_assumptions(decisions))
    return schedule(plain, held_by_user(parts, backward), decisions, mesh)


def schedule_once(graph: Graph, freed: Sequence[Value], decisions: Decisions, mesh: Shape) -> ScheduledGraph:
    """For a step's prologue or epilogue graph. What it is given to free, or returns, is among the fixed bytes."""
    plain = Liveness(graph, {value: value for value in freed}, memory_assumptions(decisions))
    return schedule(plain, -sum(value.nbytes for value in freed or graph.outputs), decisions, mesh)


def schedule(plain: Liveness, held: int, decisions: Decisions, mesh: Shape) -> ScheduledGraph:
    """`held` is the memory that neither the graph nor the decisions' fixed bytes account for."""
    if plain.assumptions != memory_assumptions(decisions):
        plain = Liveness(plain.graph, plain.freed, memory_assumptions(decisions))
    return _PassManager(plain, decisions.memory_cap - decisions.fixed_bytes - held, decisions, mesh).run()


class _PassManager:
    """Tries the passes on one graph in turn, and keeps each result that stays under the cap."""

    def __init__(self, plain: Liveness, cap: int, decisions: Decisions, mesh: Shape) -> None:
        self._graph, self._counted, self._decisions, self._mesh = plain.graph, plain, decisions, mesh
        self._cap = max(cap, int(plain.in_use.max()))
        self._policies = {policy[:2]: policy for policy in decisions.links}
        self._failed: dict[str, str] = {}

    def run(self) -> ScheduledGraph:
        self._schedule_bodies()
        if any(map(is_comm, self._graph.nodes)):
            self._attempt("bucket", self._bucket)
            if any(is_worth_hiding(node, self._policies) for node in self._graph.nodes):
                self._overlap()
            self._specialize()
            self._attempt("reorder", lambda room: prefetch(self._graph.nodes, self._policies, room))
            if not self._attempt("reorder", lambda room: wait_late(self._graph.nodes, room)):
                self._adopt(wait_at_once(self._graph.nodes), anyway=True)
        return ScheduledGraph(self._counted, self._failed)

    def _overlap(self) -> None:
        """Chunks cost copies, so they are for the collectives that no other product can hide."""
        hidden: set[Node] = set()

        def filled(room: np.ndarray) -> list[Node]:
            nodes, early = start_early(self._graph.nodes, self._policies)
            hidden.update(early)
            return fill_with_weight_gradients(nodes, self._policies, hidden)

        if not self._attempt("overlap", filled, tries=1):
            hidden.clear()
        self._attempt("overlap", lambda room: chunk(self._graph, self._policies, hidden), tries=1)

    def _specialize(self) -> None:
        """What is done for gloo takes more memory, so it may have to be left out."""
        if self._decisions.gloo and self._attempt(
            "specialize", lambda room: specialize(self._graph, self._mesh, True), 1
        ):
            return
        self._attempt("specialize", lambda room: specialize(self._graph, self._mesh, gloo=False), tries=1)

    def _bucket(self, room: np.ndarray) -> list[Node]:
        position = {node: index for index, node in enumerate(self._graph.nodes)}
        nodes = gather_together(self._graph.nodes, self._policies, room)
        return bucket(nodes, self._policies, room[[position[node] for node in nodes]], self._mesh)

    def _attempt(self, name: str, change: Callable[[np.ndarray], list[Node]], tries: int = len(_SHARES)) -> bool:
        if name not in self._decisions.passes:
            return False
        for share in _SHARES[:tries]:
            try:
                nodes = change(share * (self._cap - self._counted.in_use))
            except Exception as error:
                self._failed[name] = repr(error)
                return False
            if self._adopt(nodes):
                return True
        return False

    def _adopt(self, nodes: list[Node], anyway: bool = False) -> bool:
        if nodes == self._graph.nodes:
            return True
        changed = dataclasses.replace(self._graph, nodes=nodes)
        counted = Liveness(changed, self._counted.freed, self._counted.assumptions)
        if counted.in_use.max() > self._cap and not anyway:
            return False
        self._graph, self._counted = changed, counted
        return True

    def _schedule_bodies(self) -> None:
        """The collectives inside a block are scheduled once, in the room that its fullest call leaves."""
        spare: dict[Graph, int] = {}
        for position, node in enumerate(self._graph.nodes):
            if is_call(node):
                room = self._cap - int(self._counted.in_use[position])
                spare[node.target.graph] = min(room, spare.get(node.target.graph, room))
        talking = [body for body in spare if any(map(is_comm, body.nodes))]
        if not talking:
            return
        for share in (1, 0):
            scheduled = {}
            for body in talking:
                alone = Liveness(body, {}, self._counted.assumptions)
                cap = int(alone.in_use.max()) + share * spare[body]
                result = _PassManager(alone, cap, self._decisions, self._mesh).run()
                scheduled[body] = result.graph
                self._failed |= result.failed
            if self._adopt(self._calling(scheduled)):
                return
        plain = {body: dataclasses.replace(body, nodes=wait_at_once(body.nodes)) for body in talking}
        self._adopt(self._calling(plain), anyway=True)

    def _calling(self, bodies: Mapping[Graph, Graph]) -> list[Node]:
        """The ops, with other graphs for some of those that they call."""
        nodes = []
        for node in self._graph.nodes:
            if is_call(node) and node.target.graph in bodies:
                node = dataclasses.replace(node, target=node.target._replace(graph=bodies[node.target.graph]))
            nodes.append(node)
        return nodes
