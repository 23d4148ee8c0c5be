"""Emits one rank's ops, with a redistribution wherever a tensor is wanted in another layout than it has."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from autoshard.graph.builder import RankBuilder
from autoshard.graph.ir import KernelCost, Node, Provenance, Value, is_free
from autoshard.graph.layout import PENDING, REPLICATE, SUM, Layout, local_shape
from autoshard.graph.route import RedistributeStep, route
from autoshard.graph.sizes import Shape, sizes_in
from autoshard.kernels.seeded import SEEDED, describe
from autoshard.lower.host_spans import HostSpans, is_spans
from autoshard.lower.local import GRADIENT, WEIGHT
from autoshard.lower.redistribute import redistribute
from autoshard.options import Options
from autoshard.plan.decisions import Decisions
from autoshard.rules.analysis import GraphAnalysis
from autoshard.rules.emit_context import Strategy
from autoshard.rules.expansion import strategy_for
from autoshard.rules.flops import split_flops
from autoshard.rules.rule import emit, kernel_cost_of

Flattens = Callable[[RedistributeStep, RedistributeStep, RedistributeStep, int], bool]  # a `Merge` with the itemsize
SITES_PER_DRAW = 1024  # a captured random op may become several local ones, each with a seed of its own


class DecisionLookup:
    """Looks up the planner's decisions by op and by value. `flattens` can add to the flattened collectives."""

    def __init__(
        self, analysis: GraphAnalysis, options: Options, decisions: Decisions, flattens: Flattens | None
    ) -> None:
        self.analysis, self.options, self._flattens = analysis, options, flattens
        joint, entries = analysis.joint, analysis.entries()
        self.picks = dict(zip(joint.nodes, decisions.picks, strict=True))
        self.shared = {item.value: layout for item, layout in zip(joint.parameters, decisions.used_as, strict=True)}
        for position, result, layout in decisions.shared_layouts:
            self.shared[entries[result] if position < 0 else joint.nodes[position].results[result]] = layout
        self.parameter_numbers = {item.name: analysis.number[item.value] for item in joint.parameters}
        self.flops = analysis.flops
        self.flattened = dict.fromkeys(decisions.flattened)
        self.route = functools.cache(self._route)
        self._strategies: dict[Any, Strategy] = {}
        self._costs: dict[Any, Callable[[tuple[int, ...]], KernelCost | None]] = {}

    def strategy(self, node: Node) -> Strategy:
        picks = self.picks[node]
        if (key := (self.analysis.signature[node], picks)) not in self._strategies:
            found = strategy_for(node, self.analysis.rules[node], picks, self.options.mesh)
            assert found is not None, f"{picks} is no strategy of {node}"
            self._strategies[key] = found
        return self._strategies[key]

    def resting(self, value: Value) -> Layout:
        """The layout from which the readers of an op's result start."""
        assert value.node is not None
        return self.shared.get(value) or self.strategy(value.node).results[value.node.results.index(value)]

    def cost(self, node: Node, strategy: Strategy) -> Callable[[tuple[int, ...]], KernelCost | None] | None:
        """By the values of the symbols, since a step's memory is counted again for other sizes."""
        rule, mesh, key = self.analysis.rules[node], self.options.mesh, (self.analysis.signature[node], strategy)
        if rule.cost is not None and key not in self._costs:
            device = self.options.cost_model.device_type
            self._costs[key] = functools.lru_cache(16)(lambda sizes: kernel_cost_of(node, rule, strategy, mesh, device))
        return self._costs.get(key)

    def _route(self, shape: Shape, source: Layout, target: Layout, itemsize: int) -> list[RedistributeStep]:
        def merge(first: RedistributeStep, second: RedistributeStep, joined: RedistributeStep) -> bool:
            key = joined.kind, joined.axes, joined.numel(self.options.mesh)
            if self._flattens and key not in self.flattened and self._flattens(first, second, joined, itemsize):
                self.flattened[key] = None
            return key in self.flattened

        return route(shape, source, target, self.options.mesh, merge)


class Emitter:
    """Builds one graph, and knows in which layouts it has each captured value."""

    def __init__(self, choices: DecisionLookup) -> None:
        self.choices, self.analysis, self.mesh = choices, choices.analysis, choices.options.mesh
        self.builder = RankBuilder(self.analysis.joint.device, self.mesh)
        if choices.options.whole_step:  # the microbatch's number follows the coordinates
            self.builder.seed = self.builder.seed.like((2 + len(self.mesh),))
        self.seed = self.builder.seed
        self.produced: dict[Value, tuple[Value, Layout]] = {}
        self.copies: dict[tuple[Value, Layout], Value] = {}
        self.current: Node | None = None  # the captured op that is being lowered
        self._host_spans = HostSpans(self.builder, self.analysis, choices.strategy)

    def _note(self, value: Value, moved_to: Layout | None) -> Provenance:
        moves = None if moved_to is None else value
        if name := self.analysis.weights.get(value):
            return Provenance(self.current, moves, WEIGHT, name, unit=(self.choices.parameter_numbers[name], ()))
        if name := self.analysis.gradient_only.get(value):
            return Provenance(self.current, moves, GRADIENT, name)
        return Provenance(self.current, moves, unit=(self.analysis.number[value], moved_to or ()))

    def move(self, value: Value, local: Value, source: Layout, target: Layout) -> Value:
        if value in self.analysis.gradient_only and SUM in source:
            local = self.builder.cast(local, self.choices.options.reduce_dtype(value.dtype))
        return redistribute(self.builder, local, self.choices.route(value.shape, source, target, local.dtype.itemsize))

    def get(self, value: Value, layout: Layout) -> Value:
        """The value in this layout. Each redistribution is made once."""
        if (value, layout) in self.copies:
            return self.copies[value, layout]
        if is_free(value):
            return self.filled(value, layout)
        local, source = self.produced[value]
        if layout != source and self.choices.shared.get(value, source) not in (source, layout):
            source = self.choices.shared[value]
            local = self.get(value, source)
        self.builder.note, target = self._note(value, layout), layout
        if value in self.analysis.gradient_only and any(source[a] != layout[a] for a in self.choices.options.own_axes):
            # Experts that such ranks share out get the sum of their gradients, of which a whole one is only a term.
            source, target = map(self.choices.options.pending_mean, (source, layout))
        local = self.move(value, self.builder.cast(local, value.dtype), source, target)
        self.copies[value, layout] = self.builder.cast(local, value.dtype)
        return self.copies[value, layout]

    def operand(self, value: Value, layout: Layout) -> Value:
        """What an op that reads the value in this layout is passed."""
        if is_spans(value):
            return self._host_spans.get(value, layout, self.produced, self.get)
        return self.get(value, layout)

    def filled(self, value: Value, layout: Layout) -> Value:
        assert value.node is not None
        fill = value.node.args[1]
        self.builder.note = Provenance(self.current, value)
        local = self.builder.full(value.like(local_shape(value.shape, layout, self.mesh)), fill)
        whole = tuple(REPLICATE if placement in PENDING else placement for placement in layout)
        return self.move(value, local, whole, layout) if fill != 0 else local

    def record(self, value: Value, local: Value, layout: Layout) -> None:
        """Take note of a result, and bring it into the layout that its readers share."""
        self.produced[value], self.copies[value, layout] = (local, layout), local
        if value in self.choices.shared:
            self.get(value, self.choices.shared[value])

    def lower(self, node: Node) -> None:
        if is_free(node.results[0]):
            return
        builder, rule, strategy = self.builder, self.analysis.rules[node], self.choices.strategy(node)
        self.current, builder.origin = node, node.origin
        operands = [self.operand(*pair) for pair in zip(node.operands, strategy.operands, strict=True)]
        builder.note = self._note(node.results[0], None)
        start = len(builder.nodes)
        results = emit(builder, node, rule, strategy, operands)
        if rule.kind != "view":
            self._finish(node, strategy, start)
        for value, local, layout in zip(node.results, results, strategy.results, strict=True):
            self.record(value, local, layout)

    def _finish(self, node: Node, strategy: Strategy, start: int) -> None:
        """Mark the op that does the work, and seed those that draw random numbers."""
        nodes = self.builder.nodes
        made = [local for local in nodes[start:] if not local.is_view]
        main = max(made, key=functools.partial(_likeness, node), default=None)
        if main is not None:
            main.note = main.note._replace(cost_at=self.choices.cost(node, strategy))
            cost = main.note.cost or KernelCost(split_flops(self.choices.flops[node], strategy, self.mesh))
            main.note = main.note._replace(flops=cost.flops)
        drawing = self.analysis.joint.twins.get(node, node)
        if drawing not in self.analysis.draws:
            return
        axes, microbatch = strategy.split_axes, self.analysis.joint.microbatch
        if self.choices.options.whole_step and not (microbatch and drawing in microbatch.shared_draws):
            axes.append(len(self.mesh))
        for position, local in enumerate(nodes[start:], start):
            if local is main or torch.Tag.nondeterministic_seeded in getattr(local.target, "tags", ()):
                site = self.analysis.draws[drawing] * SITES_PER_DRAW + position - start
                sizes = sizes_in([local.args, local.kwargs])
                args = self.seed, site, axes, describe(local), local.operands, sizes
                slots = tuple(range(len(local.results)))
                nodes[position] = Node(SEEDED, args, {}, local.results, slots, local.backward, local.origin, local.note)


def _likeness(whole: Node, local: Node) -> tuple[bool, bool]:
    """Highest for the local op that does the captured one's work: the same op, or else a kernel of ours."""
    return local.target is whole.target, getattr(local.target, "namespace", "") == "autoshard"
