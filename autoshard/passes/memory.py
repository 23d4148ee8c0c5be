"""Which tensors are alive when, if each is freed after its last use."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from autoshard.graph.ir import Node, Value
from autoshard.lower.local import OFFLOAD, BlockCall, Graph, is_call, view_bases
from autoshard.passes.scratch import scratch_bytes


class MemoryAssumptions(NamedTuple):
    """Holds the facts, beside a graph itself, that its memory depends on."""

    device_type: str  # whose kernels' scratch memory counts; with none, kernels need no more than their tensors
    fused: bool  # whether a compiler fuses ops
    accumulates: bool  # whether a gradient is added to an earlier one, and so freed, when it is handed over


def hand_over_points(graph: Graph) -> dict[Value, int]:
    """For each parameter's gradient, the position of the op before which autograd gets it.

    That is the next call of a block, once the gradient is finished and nothing will read the parameter, which a hook
    may then change.
    """
    calls = [position for position, node in enumerate(graph.nodes) if is_call(node)]
    if not calls or not graph.parameters:
        return {}
    owner = view_bases(graph.nodes)
    last: dict[Value, int] = {}
    for position, node in enumerate(graph.nodes):
        for value in node.operands:
            last[owner.get(value, value)] = last[value] = position
        for value in node.results:
            last[value] = position
    points = {}
    for gradient, parameter in graph.parameters.items():
        following = bisect.bisect_right(calls, max(last.get(gradient, 0), last.get(parameter, 0)))
        if following < len(calls):
            points[gradient] = calls[following]
    return points


class Liveness:
    """Counts one graph's live bytes at each op. Inputs count only if in `freed`, which maps them to their owners."""

    def __init__(self, graph: Graph, freed: Mapping[Value, Value], assumptions: MemoryAssumptions) -> None:
        self.graph, self.freed, self.assumptions = graph, freed, assumptions
        self._owner = dict(freed)
        self.spans = self._spans(freed)  # the first and the last op during which each owner of memory is alive
        self._sizes = {value: value.nbytes for value in self.spans}
        change = np.zeros(len(graph.nodes) + 2, np.int64)
        if self.spans:
            sizes = np.fromiter(self._sizes.values(), np.int64)
            ends = np.fromiter(itertools.chain.from_iterable(self.spans.values()), np.int64).reshape(-1, 2)
            np.add.at(change, ends[:, 0], sizes)
            np.add.at(change, ends[:, 1] + 1, -sizes)
        self.in_use = np.cumsum(change)[:-1]  # bytes during each op, and then once the graph has returned
        self._inside: dict[int, tuple[int, Liveness]] = {}  # for each call: what stays outside it, and its own memory
        self._bodies: dict[Any, tuple[Liveness, int]] = {}
        for position, node in enumerate(graph.nodes):
            if type(node.target) is BlockCall:
                self._count_call(position, node)
            elif assumptions.fused or node.note.flops is not None:
                self.in_use[position] += self._scratch(node)

    def _scratch(self, node: Node) -> int:
        device_type, fused, _ = self.assumptions
        return scratch_bytes(node, device_type, fused) if device_type else 0

    def _spans(self, freed: Mapping[Value, Value]) -> dict[Value, list[int]]:
        graph, owner = self.graph, self._owner
        spans = {freed[value]: [0, 0] for value in graph.inputs if value in freed}
        for position, node in enumerate(graph.nodes):
            for value in node.operands:
                if span := spans.get(owner.get(value, value)):
                    span[1] = position
            if node.is_view:
                base = owner.get(node.operands[0], node.operands[0])
                for value in node.results:
                    owner[value] = base
            elif node.target is not OFFLOAD:
                for value in node.results:
                    spans[value] = [position, position]
        handed = hand_over_points(graph) if self.assumptions.accumulates else {}
        for value in graph.outputs:
            if span := spans.get(owner.get(value, value)):
                span[1] = max(span[1], handed[value] - 1 if value in handed else len(graph.nodes))
        return spans

    def _given_up(self, position: int) -> list[Value | None]:
        """For each operand of a call, its owner if the call is the last to need that."""
        bases = [self._owner.get(value, value) for value in self.graph.nodes[position].operands]
        return [base if base in self.spans and self.spans[base][1] == position else None for base in bases]

    def _count_call(self, position: int, node: Node) -> None:
        body, given_up = node.target.graph, self._given_up(position)
        first: dict[Value | None, int] = {}
        key = body, *[base and (first.setdefault(base, i), self._sizes[base]) for i, base in enumerate(given_up)]
        if key not in self._bodies:
            freed = {formal: base for formal, base in zip(body.inputs, given_up, strict=True) if base}
            inner = Liveness(body, freed, self.assumptions)
            self._bodies[key] = inner, int(inner.in_use.max())
        inner, peak = self._bodies[key]
        outside = int(self.in_use[position]) - sum(self._sizes[value] for value in (*first, *node.results) if value)
        self._inside[position] = outside, inner
        self.in_use[position] = outside + peak

    def by_op(self) -> np.ndarray:
        """Like `in_use`, with the ops of each call in its place."""
        parts, start = [], 0
        for position, (outside, inner) in self._inside.items():
            parts += [self.in_use[start:position], outside + inner.in_use[:-1]]
            start = position + 1
        return np.concatenate([*parts, self.in_use[start:]])

    def at(self, position: int) -> tuple[list[tuple[Value, bool]], int]:
        """The owners that are alive at the peak of that op, each with whether the graph returns it, and the scratch."""
        end = len(self.graph.nodes)
        alive = {value: last == end for value, (first, last) in self.spans.items() if first <= position <= last}
        if position not in self._inside:
            return list(alive.items()), self._scratch(self.graph.nodes[position]) if position < end else 0
        node, inner = self.graph.nodes[position], self._inside[position][1]
        results = dict(zip(inner.graph.outputs, node.results, strict=True))
        within, scratch = inner.at(int(inner.in_use.argmax()))
        within = [(results[v], alive[results[v]]) if v in results else (v, False) for v, _ in within]
        for value in (*self._given_up(position), *node.results):
            alive.pop(value, None)  # type: ignore[arg-type]
        return [*alive.items(), *within], scratch
