"""Lowers a whole graph: its inputs, outputs and gradients, its ops, and a call for each pass through a block."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import torch

from autoshard.graph.blocks import Block, BlockOrder, BlockPass
from autoshard.graph.ir import Node, Provenance, Value, is_free, live_nodes
from autoshard.graph.joint import Input, Stage, whole_graph
from autoshard.graph.layout import REPLICATE, SUM, Layout, local_shape, replicated
from autoshard.kernels.seeded import SHIFTED_SEED
from autoshard.lower.body import LoweredBlock, lower_body
from autoshard.lower.calls import call_nodes
from autoshard.lower.emitter import SITES_PER_DRAW, DecisionLookup, Emitter, Flattens
from autoshard.lower.local import GRADIENT, LOAD, OFFLOAD, Graph, is_call
from autoshard.options import Options
from autoshard.plan.decisions import Decisions
from autoshard.rules.analysis import GraphAnalysis
from autoshard.solve.space import tangent_layout

aten = torch.ops.aten


@dataclass(frozen=True)
class RankProgram:
    """Holds one rank's share of a joint graph, or of a stage of it. Lists follow the captured inputs and outputs.

    A stage has only its own `outputs`, and None for the updates and the gradients that others make.
    """

    analysis: GraphAnalysis
    blocks: BlockOrder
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
    flattened: list[tuple[str, tuple[int, ...], int]]  # as in `Decisions`
    received: tuple[list[Value], list[Value]]  # from the neighbouring stages, in forward and in backward
    sent: tuple[list[Value], list[Value]]
    prologue: Graph = field(default_factory=lambda: Graph([], [], []))  # gets the weights that stay gathered
    reduced_once: frozenset[int] = frozenset()  # positions among the inputs
    offloaded_bytes: int = 0  # as in `Decisions`
    splits_backward: bool = False  # as in `Decisions`

    @property
    def given(self) -> list[Value]:
        """What both passes can read without its being saved."""
        return [*self.inputs, *self.coordinates, self.seed, *self.prologue.outputs]


def lower(
    analysis: GraphAnalysis, options: Options, decisions: Decisions, flattens: Flattens | None = None
) -> RankProgram:
    """The collectives that the decisions flatten are flattened, and so are those for which `flattens` says so."""
    return Lowering(analysis, options, decisions, flattens).stage(whole_graph(analysis.joint))


class Lowering:
    """Lowers the stages of one graph, which share the graphs of their blocks."""

    def __init__(
        self, analysis: GraphAnalysis, options: Options, decisions: Decisions, flattens: Flattens | None = None
    ) -> None:
        joint = analysis.joint
        self.choices = DecisionLookup(analysis, options, decisions, flattens)
        self.blocks = analysis.blocks if decisions.blocks else BlockOrder(joint.nodes)
        self.homes = {item: item.layout for item in joint.inputs}
        self.homes |= zip(joint.parameters, decisions.storage, strict=True)
        self.inputs = [
            item.value.like(local_shape(item.value.shape, home, options.mesh), item.dtype)
            for item, home in self.homes.items()
        ]
        self.bodies: dict[Hashable, LoweredBlock] = {}
        self.offloaded, self.offloaded_bytes = set(decisions.offloaded.parameters), decisions.offloaded_bytes
        self._splits_backward = decisions.splits_backward

    def stage(self, stage: Stage) -> RankProgram:
        return replace(_ProgramEmitter(self, stage).run(), splits_backward=self._splits_backward)


class _ProgramEmitter(Emitter):
    """Emits the outer graph of one stage."""

    def __init__(self, lowering: Lowering, stage: Stage) -> None:
        super().__init__(lowering.choices)
        self._stage, self._inputs = stage, lowering.inputs
        self._blocks, self._homes, self._bodies = lowering.blocks, lowering.homes, lowering.bodies
        self._order = [
            part
            for part in self._blocks.order
            if (part if type(part) is Node else part.block.nodes[0]) in stage.nodes  # type: ignore[union-attr]
        ]
        self._calls: dict[Block, tuple[LoweredBlock, dict[Value, Value]]] = {}  # with our values for the body's inputs
        self._offloaded, self._offloaded_bytes = lowering.offloaded, lowering.offloaded_bytes
        self._on_host = {item.value for item in self.analysis.joint.parameters if item.name in self._offloaded}

    def get(self, value: Value, layout: Layout) -> Value:
        if value in self._on_host:
            self._on_host.remove(value)
            shard, home = self.produced[value]
            self.builder.note = self._note(value, home)
            self.produced[value] = self.builder.add(LOAD, (shard,), {}, [shard.like()])[0], home
        return super().get(value, layout)

    def run(self) -> RankProgram:
        joint, builder, homes, stage = self.analysis.joint, self.builder, self._homes, self._stage
        self.produced = {item.value: (local, homes[item]) for item, local in zip(homes, self._inputs, strict=True)}
        received = self._receive(stage.receives[0]), self._receive(stage.receives[1])
        for part in self._order:
            if not part.backward:
                self._emit(part)
        self.current = None
        outputs = [self.get(o.value, o.layout) for position, o in enumerate(joint.outputs) if position in stage.outputs]
        updates = [
            builder.cast(self.get(item.update, home), item.dtype) if item.update and item in stage.updates else None
            for item, home in homes.items()
        ]
        sent = self._send(stage.sends[0])
        forward, builder.nodes, builder.backward = builder.nodes, [], True
        options = self.choices.options
        tangents = [o.tangent and self._tangent(o.tangent, tangent_layout(o, options)) for o in joint.outputs]
        gradients = self._backward()
        sent_back = self._send(stage.sends[1])
        backward = live_nodes(builder.nodes, [*gradients, *sent_back])
        read_later = [value for node in backward for value in node.operands]
        read_later += [value for node in forward if is_call(node) for value in node.results]  # for what they save
        return RankProgram(
            analysis=self.analysis,
            blocks=self._blocks,
            forward=live_nodes(forward, [*outputs, *updates, *sent, *gradients, *read_later]),
            backward=backward,
            names=[item.name for item in homes],
            inputs=self._inputs,
            coordinates=builder.coordinates,
            seed=self.seed,
            outputs=outputs,
            tangents=tangents,
            updates=updates,
            gradients=gradients,
            flattened=list(self.choices.flattened),
            received=received,
            sent=(sent, sent_back),
            offloaded_bytes=self._offloaded_bytes,
        )

    def _receive(self, values: Sequence[Value]) -> list[Value]:
        for value in values:
            layout = self.choices.resting(value)
            self.copies[value, layout] = local = value.like(local_shape(value.shape, layout, self.mesh))
            self.produced[value] = local, layout
        return [self.produced[value][0] for value in values]

    def _send(self, values: Sequence[Value]) -> list[Value]:
        return [self.get(value, self.choices.resting(value)) for value in values]

    def _backward(self) -> list[Value | None]:
        """Each gradient goes to its input's layout as soon as it has been made."""
        waiting: dict[Node | BlockPass | None, list[tuple[Input, Value]]] = {}
        for item, terms in self._stage.gradients.items():
            for term in terms:
                maker: Node | BlockPass | None = term.node if term.node is not None and term.node.backward else None
                if term.node is not None and maker in self._blocks.of_node:
                    maker = BlockPass(self._blocks.of_node[term.node][0], True)
                waiting.setdefault(maker, []).append((item, term))
        gradients: dict[Input, Value] = {}
        for part in (None, *(part for part in self._order if part.backward)):
            if part is not None:
                self._emit(part)
            for item, term in waiting.get(part, ()):
                gradient = self._gradient(item, term)
                if item in gradients:
                    gradient = self.builder.op(aten.add.Tensor, gradients[item], gradient)
                gradients[item] = gradient
        return [gradients.get(item) for item in self._homes]

    def _emit(self, part: Node | BlockPass) -> None:
        if isinstance(part, Node):
            self.lower(part)
            return
        block, backward = part
        if not backward:
            body = self._body(block)
            self._calls[block] = body, dict(zip(body.coordinates, self.builder.coordinates, strict=True))
        body, actual = self._calls[block]
        for formal in body.passes[backward].graph.inputs:
            if formal not in actual:
                actual[formal] = self._argument(block, body, formal)
        self.builder.nodes += call_nodes(body.passes[backward], block, body.template, backward, actual)
        for position, local, layout in body.results[backward]:
            self.current = block.values[position].node
            self.record(block.values[position], actual[local], layout)

    def _body(self, block: Block) -> LoweredBlock:
        picks, shared = self.choices.picks, self.choices.shared
        read_inside = {value for node in block.nodes for value in node.operands}
        layouts = [shared.get(value) for value in block.values if value in read_inside]
        if (key := (block.kind, *map(picks.__getitem__, block.nodes), *layouts)) not in self._bodies:
            self._bodies[key] = lower_body(block, self.choices)
        return self._bodies[key]

    def _argument(self, block: Block, body: LoweredBlock, formal: Value) -> Value:
        if formal is body.seed:
            draws = self.analysis.draws
            pairs = zip(block.nodes, body.template.nodes, strict=True)
            ahead = next((draws[ours] - draws[theirs] for ours, theirs in pairs if ours in draws), None)
            if ahead is None:  # it reads only the coordinates
                return self.seed
            self.builder.note = Provenance()
            return self.builder.add(SHIFTED_SEED, (self.seed, ahead * SITES_PER_DRAW), {}, [self.seed.like()])[0]
        reader, operand, layout = body.arguments[formal]
        self.current = block.nodes[reader]
        self.builder.origin = self.current.origin
        return self.operand(self.current.operands[operand], layout)

    def _tangent(self, value: Value, layout: Layout) -> Value:
        """Dividing here makes every gradient that of the mean of the ranks' losses."""
        local = scaled = value.like(local_shape(value.shape, layout, self.mesh))
        self.builder.note = Provenance(None, value)
        if (copies := self.choices.options.data_ranks) > 1:
            scaled = self.builder.op(aten.div.Scalar, local, copies)
        self.produced[value] = scaled, layout
        return local

    def _gradient(self, item: Input, value: Value) -> Value:
        builder, options = self.builder, self.choices.options
        home = tuple(REPLICATE if placement == SUM else placement for placement in self._homes[item])
        if is_free(value):
            local, source = self.filled(value, replicated(self.mesh)), replicated(self.mesh)
        elif value in self.choices.shared:
            local, source = self.get(value, self.choices.shared[value]), self.choices.shared[value]
        else:
            local, source = self.produced[value]
        if value.node is not None:
            self.current, builder.origin = value.node, value.node.origin
        if item.kind != "parameter":
            builder.note = Provenance(self.current, value)
            local = self.move(value, local, source, home)
            # As under DDP, a rank's rows get the gradient of that rank's loss, which whatever made them will average.
            copies = options.data_ranks if item.own_rows else 1
            return builder.op(aten.mul.Scalar, local, copies) if copies > 1 else local
        builder.note = Provenance(self.current, value, GRADIENT, item.name, last=True)
        source = options.pending_mean(source)
        if SUM in source:
            local = builder.cast(local, options.reduce_dtype(value.dtype))
        local = builder.cast(self.move(value, local, source, home), item.dtype)
        # Only here, since what a custom backward or a hook does to a rank's own gradient need not be linear.
        local = builder.op(aten.div.Scalar, local, options.own_ranks) if options.own_ranks > 1 else local
        return builder.add(OFFLOAD, (local,), {}, [local.like()])[0] if item.name in self._offloaded else local
