"""Emits one rank's ops, with a redistribution wherever a tensor is wanted in another layout than it has."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from autoshard.graph.builder import RankBuilder
from autoshard.graph.ir import Node, Provenance, Value, live_nodes
from autoshard.graph.joint import Input
from autoshard.graph.layout import PENDING, REPLICATE, SUM, Layout, local_shape, replicated
from autoshard.graph.route import Step, route
from autoshard.graph.sizes import sizes_in
from autoshard.kernels.seeded import describe
from autoshard.lower.local import GRADIENT, WEIGHT, is_view
from autoshard.lower.redistribute import redistribute
from autoshard.options import Options
from autoshard.plan.decisions import Decisions
from autoshard.rules.analysis import GraphAnalysis, is_free
from autoshard.rules.expansion import strategy_for
from autoshard.rules.rule import emit
from autoshard.rules.strategy import Strategy
from autoshard.solve.pricing import split_flops
from autoshard.solve.space import tangent_layout

aten = torch.ops.aten
Flattens = Callable[[Step, Step, Step, int], bool]  # as `Merge`, and given the bytes per element


@dataclass
class Program:
    """One rank's share of a captured graph. Lists follow the captured inputs and outputs."""

    forward: list[Node]
    backward: list[Node]
    names: list[str]
    inputs: list[Value]
    coordinates: list[Value]
    seed: Value
    outputs: list[Value]
    tangents: list[Value | None]
    updates: list[Value | None]
    gradients: list[Value | None]


def lower(analysis: GraphAnalysis, options: Options, decisions: Decisions, flattens: Flattens | None = None) -> Program:
    """Given `flattens`, this also records its answers in the decisions. Otherwise it follows those recorded."""
    return _Lowering(analysis, options, decisions, flattens).run()


class _Lowering:
    def __init__(
        self, analysis: GraphAnalysis, options: Options, decisions: Decisions, flattens: Flattens | None
    ) -> None:
        self.analysis, self.options, self.decisions, self.flattens = analysis, options, decisions, flattens
        self.joint, self.mesh = analysis.joint, options.mesh
        self.builder = RankBuilder(self.joint.device, self.mesh)
        self.seed = Value((1 + len(self.mesh),), torch.int64, torch.device("cpu"))
        self.index = {node: index for index, node in enumerate(self.joint.nodes)}
        self.produced: dict[Value, tuple[Value, Layout]] = {}
        self.copies: dict[tuple[Value, Layout], Value] = {}
        self.shared_layouts: dict[Value, Layout] = {}
        self.current: Node | None = None
        self.strategies: dict[Any, Strategy] = {}
        self.route = functools.cache(self._route)
        self.flattened = set(decisions.flattened)

    def run(self) -> Program:
        joint, builder = self.joint, self.builder
        homes = {item: item.layout for item in joint.inputs} | dict(
            zip(joint.parameters, self.decisions.storage, strict=True)
        )
        inputs = [item.value.like(local_shape(item.value.shape, homes[item], self.mesh), item.dtype) for item in homes]
        self.produced = {item.value: (local, homes[item]) for item, local in zip(homes, inputs, strict=True)}
        self.shared_layouts = {
            item.value: layout for item, layout in zip(joint.parameters, self.decisions.used_as, strict=True)
        }
        entries = self.analysis.entries()
        for position, result, layout in self.decisions.shared_layouts:
            self.shared_layouts[entries[result] if position < 0 else joint.nodes[position].results[result]] = layout
        split = next((index for index, node in enumerate(joint.nodes) if node.backward), len(joint.nodes))
        for node in joint.nodes[:split]:
            self._lower(node)
        self.current = None
        outputs = [self._get(output.value, output.layout) for output in joint.outputs]
        updates = [item.update and builder.cast(self._get(item.update, homes[item]), item.dtype) for item in homes]
        forward, builder.nodes, builder.backward = builder.nodes, [], True
        tangents = [o.tangent and self._tangent(o.tangent, tangent_layout(o, self.options)) for o in joint.outputs]
        waiting: dict[Node | None, list[Input]] = {}
        for item in homes:
            if item.gradient is not None:
                maker = item.gradient.node
                waiting.setdefault(maker if maker and maker.backward else None, []).append(item)
        gradients = {item: self._gradient(item, homes[item]) for item in waiting.get(None, ())}
        for node in joint.nodes[split:]:
            self._lower(node)
            gradients.update((item, self._gradient(item, homes[item])) for item in waiting.get(node, ()))
        backward = live_nodes(builder.nodes, gradients.values())
        forward = live_nodes(
            forward, [*outputs, *updates, *gradients.values(), *(v for n in backward for v in n.operands)]
        )
        ordered = [gradients.get(item) for item in homes]
        names = [item.name for item in homes]
        return Program(
            forward, backward, names, inputs, builder.coordinates, self.seed, outputs, tangents, updates, ordered
        )

    def _route(self, shape: tuple[int, ...], source: Layout, target: Layout, itemsize: int) -> list[Step]:
        def merge(first: Step, second: Step, joined: Step) -> bool:
            key = joined.kind, joined.axes, joined.numel(self.mesh)
            if self.flattens and key not in self.flattened and self.flattens(first, second, joined, itemsize):
                self.flattened.add(key)
                self.decisions.flattened.append(key)
            return key in self.flattened

        return route(shape, source, target, self.mesh, merge)

    def _note(self, value: Value, moves: bool) -> Provenance:
        weight, gradient = self.analysis.weights.get(value), self.analysis.gradient_only.get(value)
        stream = WEIGHT if weight else GRADIENT if gradient else ""
        return Provenance(self.current, value if moves else None, stream, weight or gradient or "")

    def _move(self, value: Value, local: Value, source: Layout, target: Layout) -> Value:
        if value in self.analysis.gradient_only and SUM in source:
            local = self.builder.cast(local, self.options.reduce_dtype(value.dtype))
        return redistribute(self.builder, local, self.route(value.shape, source, target, local.dtype.itemsize))

    def _get(self, value: Value, layout: Layout) -> Value:
        """The value in this layout. Each redistribution is made once."""
        if (value, layout) in self.copies:
            return self.copies[value, layout]
        if is_free(value):
            return self._filled(value, layout)
        local, source = self.produced[value]
        if layout != source and self.shared_layouts.get(value, source) not in (source, layout):
            source = self.shared_layouts[value]
            local = self._get(value, source)
        self.builder.note = self._note(value, moves=True)
        local = self._move(value, self.builder.cast(local, value.dtype), source, layout)
        self.copies[value, layout] = self.builder.cast(local, value.dtype)
        return self.copies[value, layout]

    def _filled(self, value: Value, layout: Layout) -> Value:
        assert value.node is not None
        fill = value.node.args[1]
        self.builder.note = Provenance(self.current, value)
        local = self.builder.full(value.like(local_shape(value.shape, layout, self.mesh)), fill)
        whole = tuple(REPLICATE if placement in PENDING else placement for placement in layout)
        return self._move(value, local, whole, layout) if fill != 0 else local

    def _tangent(self, value: Value, layout: Layout) -> Value:
        """Dividing here makes every gradient that of the mean of the ranks' losses."""
        local = scaled = value.like(local_shape(value.shape, layout, self.mesh))
        self.builder.note = Provenance(None, value)
        if self.options.data_ranks > 1:
            scaled = self.builder.op(aten.div.Scalar, local, self.options.data_ranks)
        self.produced[value] = scaled, layout
        return local

    def _gradient(self, item: Input, home: Layout) -> Value:
        value, builder = item.gradient, self.builder
        assert value is not None
        home = tuple(REPLICATE if placement == SUM else placement for placement in home)
        if is_free(value):
            local, source = self._filled(value, replicated(self.mesh)), replicated(self.mesh)
        elif value in self.shared_layouts:
            local, source = self._get(value, self.shared_layouts[value]), self.shared_layouts[value]
        else:
            local, source = self.produced[value]
        if item.kind != "parameter":
            builder.note = Provenance(self.current, value)
            local = self._move(value, local, source, home)
            # As under DDP, a rank's rows get the gradient of that rank's loss, which whatever made them will average.
            copies = self.options.data_ranks if item.own_rows else 1
            return builder.op(aten.mul.Scalar, local, copies) if copies > 1 else local
        builder.note = Provenance(self.current, value, GRADIENT, item.name, last=True)
        if SUM in source:
            local = builder.cast(local, self.options.reduce_dtype(value.dtype))
        return builder.cast(self._move(value, local, source, home), item.dtype)

    def _lower(self, node: Node) -> None:
        if is_free(node.results[0]):
            return
        builder, rule, picks = self.builder, self.analysis.rules[node], self.decisions.picks[self.index[node]]
        if (key := (self.analysis.signature[node], picks)) not in self.strategies:
            found = strategy_for(node, rule, picks, self.mesh)
            assert found is not None, f"{picks} is no strategy of {node}"
            self.strategies[key] = found
        strategy = self.strategies[key]
        self.current, builder.origin = node, node.origin
        operands = [self._get(value, layout) for value, layout in zip(node.operands, strategy.operands, strict=True)]
        builder.note = self._note(node.results[0], moves=False)
        start = len(builder.nodes)
        results = emit(builder, node, rule, strategy, operands)
        if rule.kind != "view":
            self._finish(node, strategy, start)
        for value, local, layout in zip(node.results, results, strategy.results, strict=True):
            self.produced[value], self.copies[value, layout] = (local, layout), local
        for value in node.results:
            if value in self.shared_layouts:
                self._get(value, self.shared_layouts[value])

    def _finish(self, node: Node, strategy: Strategy, start: int) -> None:
        """Mark the op that does the work, and seed those that draw random numbers."""
        nodes = self.builder.nodes
        made = [local for local in nodes[start:] if not is_view(local)]
        main = next((local for local in made if local.target is node.target), made[0] if made else None)
        if main is not None:
            main.note = main.note._replace(flops=split_flops(self.analysis.flops[node], strategy, self.mesh))
        for position in range(start, len(nodes)) if self.analysis.is_random(node) else ():
            local = nodes[position]
            if local is main or torch.Tag.nondeterministic_seeded in getattr(local.target, "tags", ()):
                site = self.analysis.draws[self.joint.twins.get(node, node)] * 1024 + position - start
                args = (
                    self.seed,
                    site,
                    strategy.split_axes,
                    describe(local),
                    local.operands,
                    sizes_in([local.args, local.kwargs]),
                )
                slots = tuple(range(len(local.results)))
                seeded = torch.ops.autoshard.seeded.default
                nodes[position] = Node(seeded, args, {}, local.results, slots, local.backward, local.origin, local.note)
