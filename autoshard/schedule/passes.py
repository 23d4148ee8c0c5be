"""Runs the passes that the plan names on one graph. They use no clock and no cost model, so all ranks agree."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from autoshard.graph.ir import Node, Value
from autoshard.graph.sizes import Shape
from autoshard.lower.backward import Backward
from autoshard.lower.calls import distinct_nodes
from autoshard.lower.local import Graph, is_call, is_comm
from autoshard.lower.split import Split
from autoshard.plan.decisions import Decisions
from autoshard.schedule.bucket import bucket, gather_together
from autoshard.schedule.memory import Counting, Liveness
from autoshard.schedule.overlap import prefetch, wait_at_once, wait_late
from autoshard.schedule.specialize import specialize

_SHARES = (1.0, 0.6, 0.3, 0.1)  # of the free memory that a pass is told of, until its result fits


class Scheduled(NamedTuple):
    """A graph after the passes."""

    graph: Graph
    failed: dict[str, str]  # the passes that were skipped, with their errors


def held_by_user(parts: Split, backward: Backward) -> int:
    """The outputs and their gradients, which stay alive through backward."""
    tangents = [value for value in parts.program.tangents if value in backward.graph.inputs]
    return sum(value.nbytes for value in (*parts.program.outputs, *tangents) if value is not None)


def schedule_forward(parts: Split, decisions: Decisions, mesh: Shape) -> Scheduled:
    return _schedule(parts.forward, {}, decisions.memory_cap - decisions.fixed_bytes, decisions, mesh)


def schedule_backward(parts: Split, backward: Backward, decisions: Decisions, mesh: Shape) -> Scheduled:
    cap = decisions.memory_cap - decisions.fixed_bytes - held_by_user(parts, backward)
    return _schedule(backward.graph, parts.saved_owners, cap, decisions, mesh)


def _schedule(graph: Graph, freed: Mapping[Value, Value], cap: int, decisions: Decisions, mesh: Shape) -> Scheduled:
    if not any(map(is_comm, distinct_nodes(graph.nodes))):
        return Scheduled(graph, {})
    scheduler = _Scheduler(graph, freed, decisions, mesh)
    return scheduler.run(cap - int(scheduler.in_use.max()))


class _Scheduler:
    """Tries the passes on one graph in turn, and keeps each result that stays under the cap."""

    def __init__(self, graph: Graph, freed: Mapping[Value, Value], decisions: Decisions, mesh: Shape) -> None:
        self._graph, self._freed, self._decisions, self._mesh = graph, freed, decisions, mesh
        self._policies = {policy[:2]: policy for policy in decisions.links}
        self._counting = Counting(decisions.device_type, decisions.fused, decisions.accumulates)
        self._failed: dict[str, str] = {}
        self.in_use = Liveness(graph, freed, self._counting).in_use
        self._cap = int(self.in_use.max())

    def run(self, spare: int) -> Scheduled:
        """The peak may rise by `spare` bytes."""
        self._cap += max(spare, 0)
        self._schedule_bodies()
        if any(map(is_comm, self._graph.nodes)):
            mesh, gloo = self._mesh, self._decisions.gloo
            self._attempt("bucket", self._bucket)
            if not self._attempt("specialize", lambda room: specialize(self._graph, mesh, gloo), tries=1) and gloo:
                self._attempt("specialize", lambda room: specialize(self._graph, mesh, gloo=False), tries=1)
            self._attempt("reorder", lambda room: prefetch(self._graph.nodes, self._policies, room))
            if not self._attempt("reorder", lambda room: wait_late(self._graph.nodes, room)):
                self._graph = dataclasses.replace(self._graph, nodes=wait_at_once(self._graph.nodes))
        return Scheduled(self._graph, self._failed)

    def _bucket(self, room: np.ndarray) -> list[Node]:
        position = {node: index for index, node in enumerate(self._graph.nodes)}
        nodes = gather_together(self._graph.nodes, self._policies, room)
        return bucket(nodes, self._policies, room[[position[node] for node in nodes]], self._mesh)

    def _attempt(self, name: str, change: Callable[[np.ndarray], list[Node]], tries: int = len(_SHARES)) -> bool:
        if name not in self._decisions.passes:
            return False
        for share in _SHARES[:tries]:
            try:
                nodes = change(share * (self._cap - self.in_use))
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
        in_use = Liveness(changed, self._freed, self._counting).in_use
        if in_use.max() > self._cap and not anyway:
            return False
        self._graph, self.in_use = changed, in_use
        return True

    def _schedule_bodies(self) -> None:
        """The collectives inside a block are scheduled once, in the room that its fullest call leaves."""
        spare: dict[Graph, int] = {}
        for position, node in enumerate(self._graph.nodes):
            if is_call(node):
                room = self._cap - int(self.in_use[position])
                spare[node.target.graph] = min(room, spare.get(node.target.graph, room))
        talking = [body for body in spare if any(map(is_comm, body.nodes))]
        if not talking:
            return
        for share in (1, 0):
            scheduled = {}
            for body in talking:
                scheduled[body], failed = _Scheduler(body, {}, self._decisions, self._mesh).run(share * spare[body])
                self._failed |= failed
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
