"""Which tensors are alive when, if each is freed after its last use."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from autoshard.graph.ir import Node, Value
from autoshard.lower.local import OFFLOAD, WAIT, BlockCall, Graph, is_call, view_bases
from autoshard.passes.scratch import scratch_bytes

aten = torch.ops.aten
_FUSED_TOO = {aten._to_copy.default, aten.full.default, aten.sum.dim_IntList, aten.mean.dim, aten.amax.default}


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


def _is_elementwise(node: Node) -> bool:
    """Views and simple reductions count too, since they do not interrupt a fused kernel."""
    if node.target is WAIT:
        return False
    return node.is_view or node.target in _FUSED_TOO or torch.Tag.pointwise in getattr(node.target, "tags", ())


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
        self._fused = self._fused_extras() if assumptions.fused and assumptions.device_type else {}
        for position, node in enumerate(graph.nodes):
            if type(node.target) is BlockCall:
                self._count_call(position, node)
            elif position in self._fused or node.note.flops is not None:
                self.in_use[position] += self._scratch(position)

    def _scratch(self, position: int) -> int:
        if position in self._fused or not (device_type := self.assumptions.device_type):
            return self._fused.get(position, 0)
        return scratch_bytes(self.graph.nodes[position], device_type)

    def _fused_extras(self) -> dict[int, int]:
        """For each elementwise op, the bytes that a fused kernel may hold there beyond those of running op by op.

        Such a kernel holds operands that would be gone, and results that would come later: at most one of each is
        counted. It never stores a value that only its next elementwise op reads.
        """
        nodes, extras = self.graph.nodes, dict[int, int]()
        for is_run, group in itertools.groupby(range(len(nodes)), lambda at: _is_elementwise(nodes[at])):
            run = [position for position in group if not nodes[position].is_view]
            if not is_run or not run:
                continue
            reads = Counter(self._owner.get(v, v) for position in run for v in set(nodes[position].operands))
            first, change = run[0], [0] * (run[-1] - run[0] + 2)
            made = {value for position in run for value in nodes[position].results}
            for value in reads.keys() | made:
                if (span := self.spans.get(value)) is None:
                    continue
                size, is_made = self._sizes[value], value in made
                if not is_made and span[1] <= run[-1]:
                    change[span[1] + 1 - first] += size
                elif is_made and (span[1] > run[-1] or reads[value] > 1):
                    change[0] += size
                    change[span[0] - first] -= size
                elif is_made:
                    change[span[0] - first] -= size
                    change[span[1] + 1 - first] += size
            held = list(itertools.accumulate(change))
            extras.update((at, max(0, min(held[at - first], 2 * nodes[at].results[0].nbytes))) for at in run)
        return extras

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
            return list(alive.items()), self._scratch(position) if position < end else 0
        node, inner = self.graph.nodes[position], self._inside[position][1]
        results = dict(zip(inner.graph.outputs, node.results, strict=True))
        within, scratch = inner.at(int(inner.in_use.argmax()))
        within = [(results[v], alive[results[v]]) if v in results else (v, False) for v, _ in within]
        for value in (*self._given_up(position), *node.results):
            alive.pop(value, None)  # type: ignore[arg-type]
        return [*alive.items(), *within], scratch
