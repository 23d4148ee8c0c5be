"""Runs the passes that the plan names on one graph. They use no clock and no cost model, so all ranks agree."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from autoshard.graph.ir import Node, Value
from autoshard.graph.sizes import Shape
from autoshard.lower.local import Graph, is_comm, owners
from autoshard.lower.split import Backward, Split
from autoshard.plan.decisions import Decisions
from autoshard.schedule.bucket import bucket, gather_together
from autoshard.schedule.memory import profile
from autoshard.schedule.overlap import prefetch, wait_at_once, wait_late
from autoshard.schedule.specialize import specialize

_SHARES = (1.0, 0.6, 0.3, 0.1)  # of the free memory that a pass is told of, until its result fits


class Scheduled(NamedTuple):
    graph: Graph
    failed: dict[str, str]  # the passes that were skipped, with their errors


def saved_owners(parts: Split) -> dict[Value, Value]:
    owner = owners(parts.forward.nodes)
    return {value: owner.get(value, value) for value in parts.saved}


def held_by_user(parts: Split, backward: Backward) -> int:
    """The outputs and their gradients, which stay alive through backward."""
    tangents = [value for value in parts.program.tangents if value in backward.graph.inputs]
    return sum(value.nbytes for value in (*parts.program.outputs, *tangents) if value is not None)


def schedule_forward(parts: Split, decisions: Decisions, mesh: Shape) -> Scheduled:
    return _schedule(parts.forward, {}, decisions.memory_cap - decisions.fixed_bytes, decisions, mesh)


def schedule_backward(parts: Split, backward: Backward, decisions: Decisions, mesh: Shape) -> Scheduled:
    cap = decisions.memory_cap - decisions.fixed_bytes - held_by_user(parts, backward)
    return _schedule(backward.graph, saved_owners(parts), cap, decisions, mesh)


def _schedule(graph: Graph, freed: Mapping[Value, Value], cap: int, decisions: Decisions, mesh: Shape) -> Scheduled:
    if not any(map(is_comm, graph.nodes)):
        return Scheduled(graph, {})
    failed: dict[str, str] = {}
    links = {link[:2]: link for link in decisions.links}
    in_use = profile(graph, freed, decisions.device_type, decisions.fused)
    cap = max(cap, int(in_use.max()))

    def attempt(name: str, change: Callable[[Graph, np.ndarray], list[Node]], tries: int = len(_SHARES)) -> bool:
        nonlocal graph, in_use
        for share in _SHARES[:tries] if name in decisions.passes else ():
            try:
                changed = dataclasses.replace(graph, nodes=change(graph, share * (cap - in_use)))
            except Exception as error:
                failed[name] = repr(error)
                break
            if (after := profile(changed, freed, decisions.device_type, decisions.fused)).max() <= cap:
                graph, in_use = changed, after
                return True
        return False

    def bucket_all(graph: Graph, room: np.ndarray) -> list[Node]:
        position = {node: index for index, node in enumerate(graph.nodes)}
        nodes = gather_together(graph.nodes, links, room)
        return bucket(nodes, links, room[[position[node] for node in nodes]], mesh)

    attempt("bucket", bucket_all)
    if not attempt("specialize", lambda graph, room: specialize(graph, mesh, decisions.gloo), tries=1):
        attempt("specialize", lambda graph, room: specialize(graph, mesh, gloo=False), tries=1)
    attempt("reorder", lambda graph, room: prefetch(graph.nodes, links, room))
    if not attempt("reorder", lambda graph, room: wait_late(graph.nodes, room)):
        graph = dataclasses.replace(graph, nodes=wait_at_once(graph.nodes))
    return Scheduled(graph, failed)
