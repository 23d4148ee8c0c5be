"""Which splits are worth offering to each op.

A dimension can be split in blocks of any size, but only a few are of use: those that split the batch, a parameter or a
factor of a heavy op into chunks. These seeds spread through the rules, forward and backward, and so become the strided
splits that a merged batch and sequence, or a fused projection, need.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence

from autoshard.graph.ir import Node, Value, is_free
from autoshard.graph.layout import Layout, Shard
from autoshard.graph.sizes import block_of, period_of
from autoshard.options import Options
from autoshard.rules.analysis import GraphAnalysis
from autoshard.rules.rule import ChunkedDim, Dim, Factor
from autoshard.solve.folding import Folding

_MOST_PERIODS = 3  # for one dimension or factor on one axis
_CYCLES, _LEAST_RUN = (16, 8, 4, 2), 512  # how often a causal split goes round the ranks, and its shortest useful block

Spot = tuple[Hashable, int]  # a dimension of a class of values, or a factor of a class of ops


class SplitCandidates:
    """Finds the splits worth offering to each op. Each is a period, whose every stretch is cut among the ranks."""

    def __init__(self, analysis: GraphAnalysis, folding: Folding, options: Options) -> None:
        mesh, batch_axes = options.mesh, options.batch_axes
        self._analysis, self._folding, self._mesh = analysis, folding, mesh
        self._links: dict[Spot, dict[tuple[Spot, int, int], None]] = defaultdict(dict)
        self._sizes: dict[Spot, int] = {}
        self._periods: list[dict[Spot, list[int]]] = [{} for _ in mesh]
        self._batch: list[set[Spot]] = [set() for _ in mesh]
        self._causal: dict[Hashable, Sequence[Factor]] = {}  # the factors of the classes of ops that have such a one
        self._shared_experts: list[Spot] = []  # where ranks with their own inputs may split a weight, and its factor
        joint = analysis.joint
        chunks, positions = self._link()
        arguments = [item for item in joint.inputs if item.kind == "argument"]
        boundary = [(item.value, item.layout) for item in arguments]
        boundary += [(v, o.layout) for o in joint.outputs for v in (o.value, o.tangent) if v is not None]
        for axis in range(len(mesh)):
            self._spread(axis, self._given(boundary, axis))
            self._batch[axis] = set(self._periods[axis])
        carries_batch = set().union(*self._batch)
        chunks += [spot for item in joint.parameters for spot in self._dims(item.value)]
        sharing = math.prod(ranks for axis, ranks in enumerate(mesh) if axis not in options.row_axes)
        balanced = self._balanced(sharing, carries_batch)
        for axis in range(len(mesh)):
            if axis in options.own_axes:
                self._spread(axis, [(spot, self._sizes[spot]) for spot in self._shared_experts])
                continue
            seeds = [(spot, self._sizes[spot]) for spot in chunks if spot not in carries_batch]
            if axis not in batch_axes:
                seeds += [(spot, self._sizes[spot]) for spot in positions if spot not in carries_batch]
                seeds += balanced
                for item in arguments:
                    for dim, spot in enumerate(self._dims(item.value)):
                        blocks = [p.block for p in item.layout if isinstance(p, Shard) and p.dim == dim]
                        seeds.append((spot, min(blocks, default=self._sizes[spot])))
            self._spread(axis, seeds)

    def _balanced(self, ranks: int, carries_batch: set[Spot]) -> list[tuple[Spot, int]]:
        """Block-cyclic splits of causal positions, for the ops whose heads do not go round so many ranks."""
        seeds = []
        for kind, factors in self._causal.items():
            others = [f for i, f in enumerate(factors) if not f.sequence and (kind, i) not in carries_batch]
            for index, factor in enumerate(factors):
                if not factor.causal or type(factor.size) is not int or any(f.size % ranks == 0 for f in others):
                    continue
                cycles = [count for count in _CYCLES if factor.size % (count * ranks) == 0]
                cycles = [count for count in cycles if factor.size >= count * ranks * _LEAST_RUN] or cycles[-1:]
                seeds += [((kind, index), factor.size // count) for count in cycles[:1]]
        return seeds

    def _dims(self, value: Value) -> list[Spot]:
        spots = [(("value", self._folding.value_kind(value)), dim) for dim in range(value.ndim)]
        self._sizes.update(zip(spots, value.shape, strict=True))
        return spots  # type: ignore[return-value]

    def _given(self, boundary: Iterable[tuple[Value, Layout]], axis: int) -> list[tuple[Spot, int]]:
        placed = [(value, layout[axis]) for value, layout in boundary]
        return [(self._dims(v)[p.dim], period_of(p.block, self._mesh[axis])) for v, p in placed if isinstance(p, Shard)]

    def _link(self) -> tuple[list[Spot], list[Spot]]:
        """Join factors to dimensions. Returns the factors of heavy ops, and those that are positions in a sample."""
        chunks: dict[Spot, None] = {}
        positions: dict[Spot, None] = {}
        seen = set()
        for node in self._analysis.joint.nodes:
            kind, rule = self._folding.kind[node], self._analysis.rules[node]
            if (key := (kind, *map(self._folding.value_kind, node.operands))) in seen:
                continue
            seen.add(key)
            values = [*node.operands, *node.results]
            dims = [self._dims(value) for value in values]
            for index, factor in enumerate(rule.factors):
                if factor.whole or not factor.size:
                    continue
                spot = (kind, index)
                self._sizes[spot] = factor.size
                roles = list(zip(dims, (*factor.operands, *factor.results), strict=True))
                if factor.own:
                    self._shared_experts += [spot, *(spots[r.dim] for spots, r in roles if isinstance(r, ChunkedDim))]
                    continue
                if factor.causal:
                    self._causal[kind] = rule.factors
                if factor.sequence or rule.heavy:
                    (positions if factor.sequence else chunks)[spot] = None
                for value, (spots, role) in zip(values, roles, strict=True):
                    if isinstance(role, Dim) and not is_free(value):
                        self._links[spot][spots[role.dim], role.scale, 1] = None
                        self._links[spots[role.dim]][spot, 1, role.scale] = None
        for item in self._analysis.joint.parameters:
            for pair in zip(self._dims(item.value), self._dims(item.gradient or item.value), strict=True):
                self._links[pair[0]][pair[1], 1, 1] = self._links[pair[1]][pair[0], 1, 1] = None
        return list(chunks), list(positions)

    def _spread(self, axis: int, seeds: Iterable[tuple[Spot, int]]) -> None:
        queue, ranks = deque(seeds), self._mesh[axis]
        while queue and ranks > 1:
            spot, period = queue.popleft()
            if not period or block_of(period, ranks) is None or self._sizes[spot] % period or spot in self._batch[axis]:
                continue
            periods = self._periods[axis].setdefault(spot, [])
            if period not in periods and len(periods) < _MOST_PERIODS:
                periods.append(period)
                for to, up, down in self._links[spot]:
                    # A stretch that the ranks do not divide is padded, so it keeps its length wherever it goes.
                    if up == down == 1 or not (period % ranks or period * up % (down * ranks)):
                        queue.append((to, period * up // down))

    def _options(self, spots: Sequence[Spot]) -> list[list[tuple[int, int]]]:
        return [[(spot[1], period) for spot in spots for period in periods.get(spot, ())] for periods in self._periods]

    def for_node(self, node: Node) -> list[list[tuple[int, int]]]:
        """Per axis, (factor, period) pairs."""
        return self._options(
            [(self._folding.kind[node], index) for index in range(len(self._analysis.rules[node].factors))]
        )

    def for_value(self, value: Value) -> list[list[tuple[int, int]]]:
        """Per axis, (dimension, period) pairs."""
        return self._options(self._dims(value))

    def splits_batch(self, node: Node, axis: int, factor: int) -> bool:
        return (self._folding.kind[node], factor) in self._batch[axis]
