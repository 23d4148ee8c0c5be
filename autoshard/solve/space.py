"""The choices of the ILP, and how every op's strategy and every tensor's layout depend on them.

Few ops get a variable of their own: heavy ops, and ops after an input or a pending sum. The rest follow an operand. A
result that several readers need redistributed gets a variable too, its shared layout: it goes there once, and the
readers start from there.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from autoshard.graph.ir import Node, Value, is_free
from autoshard.graph.joint import Input, Output
from autoshard.graph.layout import PENDING, REPLICATE, SUM, Layout, Shard, digits, local_numel, replace
from autoshard.graph.sizes import Shape
from autoshard.options import Options
from autoshard.rules.analysis import GraphAnalysis
from autoshard.rules.emit_context import Strategy
from autoshard.rules.expansion import Option, strategies, strategy_following, strategy_for
from autoshard.rules.rule import Dim, Factor, Rule
from autoshard.solve.candidates import SplitCandidates
from autoshard.solve.folding import Folding

FIXED = 0  # the variable with one choice, on which given layouts depend


@dataclass(eq=False)
class LayoutByChoice:
    """Gives a tensor's layout for each choice of one of the ILP's variables."""

    variable: int
    layouts: list[Layout]  # distinct
    index: np.ndarray  # per choice, into `layouts`
    pending: list[bool]  # per axis, whether any of the layouts is

    def at(self, choices: Sequence[int]) -> Layout:
        return self.layouts[self.index[choices[self.variable]]]


@dataclass(eq=False)
class StrategyByChoice:
    """Gives an op's strategy for each choice of one of the ILP's variables."""

    node: Node  # one of the ops that share the table
    variable: int
    strategies: list[Strategy]
    operands: list[LayoutByChoice]
    results: list[LayoutByChoice]


@dataclass(eq=False)
class ParameterClass:
    """Groups the parameters that share one of the ILP's variables."""

    items: list[Input]
    storage: LayoutByChoice
    use: LayoutByChoice


def tangent_layout(output: Output, options: Options) -> Layout:
    """Ranks with different rows each send back their own gradient for a whole output, and those are summed."""
    return tuple(
        SUM if placement == REPLICATE and axis in options.batch_axes and options.mesh[axis] > 1 else placement
        for axis, placement in enumerate(output.layout)
    )


class SearchSpace:
    """The search space holds the ILP's variables for one graph on one mesh, and the choices of each."""

    def __init__(self, analysis: GraphAnalysis, folding: Folding, options: Options) -> None:
        self.analysis, self.folding, self.options, self.mesh = analysis, folding, options, options.mesh
        self.candidates = SplitCandidates(analysis, folding, options)
        self.sizes = [1]  # choices per variable
        self.layouts_of: dict[Value, LayoutByChoice] = {}  # as produced
        self.shared_layouts: dict[Value, LayoutByChoice] = {}
        self.strategies_of: dict[Node, StrategyByChoice] = {}
        self.deciding: list[StrategyByChoice] = []  # those that have a variable of their own
        self.stored: dict[Input, ParameterClass] = {}
        self._made: dict[Hashable, Any] = {}
        joint = analysis.joint
        for item in joint.inputs:
            self.layouts_of[item.value] = self._parameter(item) if item.kind == "parameter" else self.fixed(item.layout)
            self._add_shared_layout(item.value)
        for output in joint.outputs:
            if output.tangent is not None:
                self.layouts_of[output.tangent] = self.fixed(tangent_layout(output, options))
                self._add_shared_layout(output.tangent)
        self._twins_of: dict[Node, list[Node]] = {}
        for twin, node in analysis.joint.twins.items():
            self._twins_of.setdefault(node, []).append(twin)
        self._order = {node: index for index, node in enumerate(joint.nodes)}
        for node in joint.nodes:
            if not is_free(node.results[0]):
                table = self._twin(node) or self._pinned(node) or self._follower(node) or self._decider(node)
                self.strategies_of[node] = table
                for value, track in zip(node.results, table.results, strict=True):
                    self.layouts_of[value] = track
                    self._add_shared_layout(value)

    def fixed(self, layout: Layout) -> LayoutByChoice:
        return self._track(FIXED, [layout])

    def source(self, value: Value, wanted: LayoutByChoice) -> LayoutByChoice:
        """Where a reader starts from."""
        return wanted if wanted is self.layouts_of[value] else self.shared_layouts.get(value, self.layouts_of[value])

    def pending_mean(self, track: LayoutByChoice) -> LayoutByChoice:
        """For a parameter's gradient, which has yet to be averaged over the ranks that compute on their own."""
        return self._track(track.variable, [self.options.pending_mean(track.layouts[i]) for i in track.index])

    def settled(self, value: Value) -> LayoutByChoice:
        """The layout in which the value can be used without a reduction."""
        track = self.layouts_of[value]
        return self.shared_layouts.get(value, track) if any(track.pending) else track

    def _variable(self, size: int) -> int:
        self.sizes.append(size)
        return len(self.sizes) - 1

    def _track(self, variable: int, layouts: Sequence[Layout]) -> LayoutByChoice:
        if (key := (variable, tuple(layouts))) not in self._made:
            distinct = {layout: number for number, layout in enumerate(dict.fromkeys(layouts))}
            pending = [any(layout[axis] in PENDING for layout in distinct) for axis in range(len(self.mesh))]
            self._made[key] = LayoutByChoice(
                variable, list(distinct), np.array([distinct[x] for x in layouts]), pending
            )
        return self._made[key]

    def _table(self, node: Node, variable: int, chosen: list[Strategy]) -> StrategyByChoice:
        operands = [self._track(variable, column) for column in zip(*(s.operands for s in chosen), strict=True)]
        results = [self._track(variable, column) for column in zip(*(s.results for s in chosen), strict=True)]
        return StrategyByChoice(node, variable, chosen, operands, results)

    def _layouts(self, value: Value) -> list[Layout]:
        rule = Rule(tuple(Factor(size, (Dim(dim),), ()) for dim, size in enumerate(value.shape)))
        options: list[list[Option]] = [[None, *pairs] for pairs in self.candidates.for_value(value)]
        return [s.operands[0] for s in strategies(Node(None, (value,), {}, []), rule, options, self.mesh)]

    def _parameter(self, item: Input) -> LayoutByChoice:
        required = self.options.constraints.get(item.name)
        if (key := ("parameter", self.folding.kind[item.value], required)) not in self._made:
            uses = self._layouts(item.value)
            pairs = storage_choices(item.value.shape, uses, self.mesh)
            pairs += [(required, use) for use in uses if required and (required, use) not in pairs]
            variable = self._variable(len(pairs))
            self._made[key] = ParameterClass(
                [], *(self._track(variable, column) for column in zip(*pairs, strict=True))
            )
        stored = self.stored[item] = self._made[key]
        stored.items.append(item)
        return stored.use

    def _add_shared_layout(self, value: Value) -> None:
        users = self.analysis.users.get(value, ())
        if len(users) < 2 or (value.node is None and value in self.analysis.weights):
            return
        if any(self.layouts_of[value].pending) or sum(self.analysis.rules[user].heavy for user in users) > 1:
            if (key := ("shared_layout", self.folding.value_kind(value))) not in self._made:
                layouts = self._layouts(value)
                self._made[key] = self._track(self._variable(len(layouts)), layouts)
            self.shared_layouts[value] = self._made[key]

    def _twin(self, node: Node) -> StrategyByChoice | None:
        if node not in self.analysis.joint.twins:
            return None
        twin = self.strategies_of[self.analysis.joint.twins[node]]
        if (key := ("twin", self.analysis.signature[node], twin)) not in self._made:
            chosen = [strategy_for(node, self.analysis.rules[node], s.picks, self.mesh) for s in twin.strategies]
            self._made[key] = self._table(node, twin.variable, chosen)  # type: ignore[arg-type]
        return self._made[key]

    def _pinned(self, node: Node) -> StrategyByChoice | None:
        picks = self.analysis.pinned.get(node)
        strategy = None if picks is None else strategy_for(node, self.analysis.rules[node], picks, self.mesh)
        if strategy is None:
            return None
        if (key := ("pinned", self.folding.kind[node], picks)) not in self._made:
            self._made[key] = self._table(node, self._variable(1), [strategy])
            self.deciding.append(self._made[key])
        return self._made[key]

    def _follower(self, node: Node) -> StrategyByChoice | None:
        rule = self.analysis.rules[node]
        if rule.heavy or rule.by_rows:
            return None
        view = rule.kind == "view"
        largest = max(value.numel for value in (*node.operands, *node.results))
        leaders = [(i, v) for i, v in enumerate(node.operands) if v.numel == largest and not is_free(v)]
        for operand, value in sorted(leaders, key=lambda pair: -self._order.get(pair[1].node, -1)):  # type: ignore[arg-type]
            track = self.settled(value)
            # A pending sum passes through views, and through what is left to do to a gradient.
            if any(track.pending) and not (view or (len(node.operands) == 1 and value in self.analysis.gradient_only)):
                continue
            if (key := ("follow", self.folding.kind[node], operand, track)) not in self._made:
                each = [strategy_following(node, rule, operand, layout, self.mesh) for layout in track.layouts]
                # Following must not lose a factor that the op could have split.
                covers = (view and value.node is not None) or all(
                    {factor for factor, _ in pairs} <= {(s.picks[axis] or (-1,))[0] for s in each}
                    for axis, pairs in enumerate(self.candidates.for_node(node))
                )
                self._made[key] = self._table(node, track.variable, [each[i] for i in track.index]) if covers else None
            if self._made[key] is not None:
                return self._made[key]
        return None

    def _decider(self, node: Node) -> StrategyByChoice:
        rule = self.analysis.rules[node]
        options: list[list[Option]] = [
            [
                None,
                *pairs,
                *((index, 0) for index, factor in enumerate(rule.factors) if self._defers(node, factor, axis)),
            ]
            for axis, pairs in enumerate(self.candidates.for_node(node))
        ]
        if rule.by_rows and rule.factors:
            splits = [axis in self.options.batch_axes and ranks > 1 for axis, ranks in enumerate(self.mesh)]
            options = [[(0, rule.factors[0].size) if split else None] for split in splits]
        twins = {self.analysis.signature[twin]: twin for twin in self._twins_of.get(node, ())}
        if (key := ("decide", self.folding.kind[node], tuple(map(tuple, options)), *twins)) not in self._made:
            chosen = strategies(node, rule, options, self.mesh)
            for twin in twins.values():  # a backward op may be unable to take the padding that its forward op can
                chosen = [s for s in chosen if strategy_for(twin, self.analysis.rules[twin], s.picks, self.mesh)]
            self._made[key] = self._table(node, self._variable(len(chosen)), chosen)
            self.deciding.append(self._made[key])
        return self._made[key]

    def _defers(self, node: Node, factor: Factor, axis: int) -> bool:
        """Whether passing pending sums through can pay: by merging several, or by reducing a smaller tensor later."""
        if factor.size or self.analysis.rules[node].heavy:
            return False
        values = [v for v, role in zip(node.operands, factor.operands, strict=True) if role == SUM and not is_free(v)]
        pending = [value for value in values if self.settled(value).pending[axis]]
        if pending and node.results[0] in self.analysis.gradient_only:
            return True
        return len(pending) == len(values) and sum(v.numel for v in values) > sum(v.numel for v in node.results)


def storage_choices(shape: Shape, uses: Iterable[Layout], mesh: Shape) -> list[tuple[Layout, Layout]]:
    """(stored as, used as) pairs."""
    pairs: dict[tuple[Layout, Layout], None] = {}
    for use in uses:
        spare = [axis for axis, placement in enumerate(use) if placement == REPLICATE and mesh[axis] > 1]
        for count in range(len(spare) + 1):
            for axes in itertools.combinations(spare, count):
                stored = _shard_further(shape, use, axes, mesh)
                pairs[stored, use] = None
                # Inside the rows that a rank uses, the shards can be gathered without being reordered.
                strided = _nest(shape, use, 0, axes, mesh) if axes and digits(use, 0) else None
                if strided is not None:
                    pairs[strided, use] = None
    return list(pairs)


def _shard_further(shape: Shape, layout: Layout, axes: Sequence[int], mesh: Shape) -> Layout:
    """The smallest shard. Among equals, one that needs no padding or stride, on the earliest dimension."""
    if not axes or not math.prod(shape):
        return layout
    ranked = [((local_numel(shape, layout, mesh), 0, 0), layout)]
    for dims in itertools.product(range(len(shape)), repeat=len(axes)):
        result: Layout | None = layout
        for dim in set(dims):
            result = result and _nest(
                shape, result, dim, [a for a, d in zip(axes, dims, strict=True) if d == dim], mesh
            )
        if result is not None:
            strided = any(digits(layout, dim) for dim in dims)
            ranked.append(((local_numel(shape, result, mesh), strided, len(set(dims))), result))
    return min(ranked, key=lambda pair: pair[0])[1]


def _nest(shape: Shape, layout: Layout, dim: int, axes: Sequence[int], mesh: Shape) -> Layout | None:
    taken = digits(layout, dim)
    room = taken[-1][0] if taken else shape[dim]
    padding = -room % math.prod(mesh[axis] for axis in axes)
    if padding and taken:
        return None
    room += padding
    for axis in axes:
        room //= mesh[axis]
        layout = replace(layout, axis, Shard(dim, room))
    return layout
