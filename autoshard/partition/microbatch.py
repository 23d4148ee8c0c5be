"""Makes the graph of one microbatch from that of the whole call, so that every divisor in it is the whole call's."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from autoshard.capture.batch import rows_layout
from autoshard.errors import AutoshardError
from autoshard.graph.builder import RankBuilder
from autoshard.graph.ir import Node, Origin, Value, is_free, is_zero, live_nodes
from autoshard.graph.joint import BatchSum, Input, JointGraph, Microbatch
from autoshard.graph.layout import REPLICATE, SUM, Placement, Shard, local_shape, replicated
from autoshard.graph.route import route
from autoshard.lower.redistribute import redistribute
from autoshard.options import Options
from autoshard.partition.rows import RowSplit
from autoshard.rules.analysis import GraphAnalysis
from autoshard.rules.emit_context import EmitContext, Strategy
from autoshard.rules.rule import emit

aten = torch.ops.aten


def own_rows(joint: JointGraph) -> int:
    """How many rows each rank passes. Other inputs may have several entries for each."""
    lengths = [item.rows.block for item in joint.inputs if item.kind == "argument" and item.rows is not None]
    fixed = [length for length in lengths if type(length) is int]
    return min(fixed, default=1)


def split_rows(analysis: GraphAnalysis, count: int, model: str) -> RowSplit:
    """For a count that divides `own_rows`. The rows go to the microbatches in turn."""
    rows, pieces = own_rows(analysis.joint), {}
    for item in analysis.joint.inputs:
        if item.kind == "argument" and item.rows is not None and not item.rows.block % rows:
            pieces[item.value] = Shard(item.rows.dim, item.rows.block // rows)
    return RowSplit(analysis, count, pieces, model)


def microbatch_of(analysis: GraphAnalysis, count: int, options: Options, model: str) -> JointGraph:
    if analysis.joint.ignored:
        raise AutoshardError(
            "Nothing shows whether rows interact in the ignored_modules, so microbatches might change the result. Pass "
            "microbatches=1, or join_batches=False for the mean over the microbatches."
        )
    for item in analysis.joint.inputs:
        if item.kind != "argument" or item.rows is None:
            continue
        if item.layout != rows_layout(item.rows, options.mesh, options.batch_axes) or not _is_plain(item, options):
            raise AutoshardError("Microbatches are cut from this rank's own rows. Pass plain tensors, not DTensors.")
    return _MicrobatchEmitter(analysis, split_rows(analysis, count, model), count, options).run()


def _is_plain(item: Input, options: Options) -> bool:
    return item.own_rows or options.data_ranks == 1


class _MicrobatchBuilder(RankBuilder):
    """Builds a graph that is lowered again, and so leaves strides to that."""

    def add(self, target: Any, args: Sequence[Any], *rest: Any, **keywords: Any) -> list[Value]:  # type: ignore[override]
        return [args[0]] if target is aten.contiguous.default else super().add(target, args, *rest, **keywords)


class _MicrobatchEmitter:
    """Emits one microbatch's ops under their strategies, as lowering does for a rank."""

    def __init__(self, analysis: GraphAnalysis, split: RowSplit, count: int, options: Options) -> None:
        self._analysis, self._split, self._count, self._options = analysis, split, count, options
        self._builder = _MicrobatchBuilder(analysis.joint.device, (count,))
        self._have: dict[tuple[Value, Placement], Value] = {}
        self._whole = replicated(options.mesh)
        self._about = Microbatch(count, {})
        self._same: dict[Node, Node] = {}  # the new call of each op
        sums = set(split.sums)
        backward = [node for node in analysis.joint.nodes if node.backward]
        read = {value for node in backward for value in node.operands}
        for node in reversed(analysis.joint.nodes):
            if not read.isdisjoint(node.results) and sums.isdisjoint(node.results):
                read.update(node.operands)
        self._sums, self._needed_first = sums, sums & read

    def run(self) -> JointGraph:
        joint, about, builder = self._analysis.joint, self._about, self._builder
        inputs = [self._input(item) for item in joint.inputs]
        for output in joint.outputs:
            if output.tangent is not None:
                self._have[output.tangent, REPLICATE] = output.tangent.like()
        for node in joint.nodes:
            builder.backward = node.backward
            for strategy in self._split.strategies.get(node, ()):
                self._emit(node, strategy)
        outputs = [
            dataclasses.replace(
                o, value=self._get(o.value, REPLICATE), tangent=o.tangent and self._have[o.tangent, REPLICATE]
            )
            for o in joint.outputs
        ]
        builder.backward, builder.origin = True, Origin()
        for item, new in zip(joint.inputs, inputs, strict=True):
            new.update = item.update and self._get(item.update, REPLICATE)
            new.gradient = item.gradient and self._get(item.gradient, about.pieces.get(new, SUM))
            if item.update is not None and new in about.pieces:
                raise AutoshardError("forward changes an input in place, which microbatches cannot. Change a clone.")
        index = builder.coordinates[0]
        about.index = Input("carried", "microbatch", index, self._whole, index.dtype)
        inputs += [*about.wholes, about.index, *(item for pair in about.sums for item in pair if item is not None)]
        nodes = sorted(builder.nodes, key=lambda node: node.backward)
        twins = {self._same[node]: self._same[twin] for node, twin in joint.twins.items() if node in self._same}
        cut = JointGraph(nodes, inputs, outputs, joint.device, joint.structure, twins, microbatch=about)
        cut.nodes = live_nodes(nodes, cut.results())
        return cut

    def _input(self, item: Input) -> Input:
        placement, options = self._split.placement(item.value), self._options
        new = dataclasses.replace(item, value=self._like(item.value, placement))
        self._have[item.value, placement] = new.value
        if isinstance(placement, Shard):
            assert item.rows is not None
            new.rows = Shard(item.rows.dim, item.rows.block // self._count)
            new.layout = rows_layout(new.rows, options.mesh, options.batch_axes)
            self._about.pieces[new] = placement
            if set(self._split.wanted.get(item.value, ())) - {placement}:
                whole = Input("carried", f"all of {item.name}", item.value.like(), item.layout, item.dtype)
                self._have[item.value, REPLICATE], self._about.wholes[whole] = whole.value, new
        return new

    def _like(self, value: Value, placement: Placement) -> Value:
        return value.like(local_shape(value.shape, (placement,), (self._count,)))

    def _get(self, value: Value, placement: Placement) -> Value:
        builder = self._builder
        if (value, placement) in self._have:
            return self._have[value, placement]
        if placement == SUM and is_zero(value):
            made = self._get(value, REPLICATE)
        elif placement != SUM and is_free(value):
            assert value.node is not None
            made = builder.full(self._like(value, placement), value.node.args[1])
            builder.nodes[-1].backward, builder.nodes[-1].origin = value.node.backward, value.node.origin
        else:
            hops = route(value.shape, (REPLICATE,), (placement,), (self._count,), lambda *hops: False)
            made = redistribute(builder, self._get(value, REPLICATE), hops)
        self._have[value, placement] = made
        return made

    def _emit(self, node: Node, strategy: Strategy) -> None:
        builder, rule = self._builder, self._analysis.rules[node]
        builder.origin = node.origin
        operands = [self._get(v, placement) for v, (placement,) in zip(node.operands, strategy.operands, strict=True)]
        start = len(builder.nodes)
        if rule.same_on_rows or not strategy.split_axes:
            results = EmitContext(builder, node, strategy, operands).call()
        else:
            results = emit(builder, node, rule, strategy, operands)
        self._note(node, strategy, builder.nodes[start:])
        for value, local, (placement,) in zip(node.results, results, strategy.results, strict=True):
            if not isinstance(placement, Shard) or placement.dim != value.counts_along:
                local.counts_along = value.counts_along
            if value in self._sums:
                self._have[value, REPLICATE] = self._add_up(value, local)
            else:
                self._have[value, placement] = local

    def _note(self, node: Node, strategy: Strategy, made: Sequence[Node]) -> None:
        if same := [new for new in made if new.target is node.target]:
            self._same[node] = same[0]
        if node in self._analysis.draws and not strategy.split_axes:
            self._about.shared_draws.update(made)

    def _add_up(self, value: Value, part: Value) -> Value:
        """What the readers of a sum over all rows get. Half precision is too narrow to add many terms in."""
        builder, name = self._builder, f"sum {len(self._about.sums)}"
        dtype = torch.promote_types(part.dtype, torch.float32) if part.dtype.is_floating_point else part.dtype
        running = Input("carried", name, part.like(dtype=dtype), self._whole, dtype)
        running.update = builder.op(aten.add.Tensor, running.value, builder.cast(part, dtype))
        total = None
        if value in self._needed_first:
            total = Input("carried", f"whole {name}", part.like(dtype=dtype), self._whole, dtype)
        self._about.sums.append(BatchSum(running, total))
        return builder.cast(running.update if total is None else total.value, part.dtype)


def counts_for(rows: int, options: Options) -> list[int]:
    """The counts of microbatches to choose from. One that does not divide the rows gives way to the next that does."""
    divisors = [count for count in range(1, rows + 1) if not rows % count]
    if options.microbatches is None:
        return divisors
    return [next((count for count in divisors if count >= options.microbatches), rows)]
