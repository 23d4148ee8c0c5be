"""Lowers a whole graph: its inputs, outputs and gradients, its ops, and a call for each pass through a block."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import torch

from autoshard.graph.blocks import Block, BlockOrder, BlockPass
from autoshard.graph.ir import Node, Provenance, Value, is_free, live_nodes
from autoshard.graph.joint import Input
from autoshard.graph.layout import REPLICATE, SUM, Layout, local_shape, replicated
from autoshard.kernels.seeded import SHIFTED_SEED
from autoshard.lower.body import Body, lower_body
from autoshard.lower.calls import call_nodes
from autoshard.lower.emitter import SITES_PER_DRAW, Choices, Emitter, Flattens
from autoshard.lower.local import GRADIENT, is_call
from autoshard.options import Options
from autoshard.plan.decisions import Decisions
from autoshard.rules.analysis import GraphAnalysis
from autoshard.solve.space import tangent_layout

aten = torch.ops.aten


@dataclass(frozen=True)
class RankProgram:
    """One rank's share of a captured graph. Lists follow the captured inputs and outputs."""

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


def lower(
    analysis: GraphAnalysis, options: Options, decisions: Decisions, flattens: Flattens | None = None
) -> RankProgram:
    """The collectives that the decisions flatten are flattened, and so are those for which `flattens` says so."""
    return _ProgramEmitter(Choices(analysis, options, decisions, flattens), decisions).run()


class _ProgramEmitter(Emitter):
    """Emits the outer graph."""

    def __init__(self, choices: Choices, decisions: Decisions) -> None:
        super().__init__(choices)
        joint = self.analysis.joint
        self._blocks = self.analysis.blocks if decisions.blocks else BlockOrder(joint.nodes)
        self._homes = {item: item.layout for item in joint.inputs}
        self._homes |= zip(joint.parameters, decisions.storage, strict=True)
        self._bodies: dict[Hashable, Body] = {}
        self._calls: dict[Block, tuple[Body, dict[Value, Value]]] = {}  # with our values for the body's inputs

    def run(self) -> RankProgram:
        joint, builder, homes, order = self.analysis.joint, self.builder, self._homes, self._blocks.order
        inputs = [item.value.like(local_shape(item.value.shape, homes[item], self.mesh), item.dtype) for item in homes]
        self.produced = {item.value: (local, homes[item]) for item, local in zip(homes, inputs, strict=True)}
        for part in order:
            if not part.backward:
                self._emit(part)
        self.current = None
        outputs = [self.get(output.value, output.layout) for output in joint.outputs]
        updates = [item.update and builder.cast(self.get(item.update, homes[item]), item.dtype) for item in homes]
        forward, builder.nodes, builder.backward = builder.nodes, [], True
        options = self.choices.options
        tangents = [o.tangent and self._tangent(o.tangent, tangent_layout(o, options)) for o in joint.outputs]
        gradients = self._backward()
        backward = live_nodes(builder.nodes, gradients)
        read_later = [value for node in backward for value in node.operands]
        read_later += [value for node in forward if is_call(node) for value in node.results]  # for what they save
        return RankProgram(
            analysis=self.analysis,
            blocks=self._blocks,
            forward=live_nodes(forward, [*outputs, *updates, *gradients, *read_later]),
            backward=backward,
            names=[item.name for item in homes],
            inputs=inputs,
            coordinates=builder.coordinates,
            seed=self.seed,
            outputs=outputs,
            tangents=tangents,
            updates=updates,
            gradients=gradients,
            flattened=list(self.choices.flattened),
        )

    def _backward(self) -> list[Value | None]:
        """Each gradient goes to its input's layout as soon as it has been made."""
        waiting: dict[Node | BlockPass | None, list[Input]] = {}
        for item in self._homes:
            if item.gradient is None:
                continue
            maker = item.gradient.node
            if maker is None or not maker.backward:
                waiting.setdefault(None, []).append(item)
            elif maker in self._blocks.of_node:
                waiting.setdefault(BlockPass(self._blocks.of_node[maker][0], True), []).append(item)
            else:
                waiting.setdefault(maker, []).append(item)
        gradients = {item: self._gradient(item) for item in waiting.get(None, ())}
        for part in self._blocks.order:
            if part.backward:
                self._emit(part)
                gradients.update((item, self._gradient(item)) for item in waiting.get(part, ()))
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
        for position, local, layout in body.exports[backward]:
            self.current = block.values[position].node
            self.record(block.values[position], actual[local], layout)

    def _body(self, block: Block) -> Body:
        picks, shared = self.choices.picks, self.choices.shared
        read_inside = {value for node in block.nodes for value in node.operands}
        layouts = [shared.get(value) for value in block.values if value in read_inside]
        if (key := (block.kind, *map(picks.__getitem__, block.nodes), *layouts)) not in self._bodies:
            self._bodies[key] = lower_body(block, self.choices)
        return self._bodies[key]

    def _argument(self, block: Block, body: Body, formal: Value) -> Value:
        if formal is body.seed:
            draws = self.analysis.draws
            pairs = zip(block.nodes, body.template.nodes, strict=True)
            ahead = next((draws[ours] - draws[theirs] for ours, theirs in pairs if ours in draws), None)
            if ahead is None:  # it reads only the coordinates
                return self.seed
            self.builder.note = Provenance()
            return self.builder.add(SHIFTED_SEED, (self.seed, ahead * SITES_PER_DRAW), {}, [self.seed.like()])[0]
        reader, operand, layout = body.passed[formal]
        self.current = block.nodes[reader]
        self.builder.origin = self.current.origin
        return self.get(self.current.operands[operand], layout)

    def _tangent(self, value: Value, layout: Layout) -> Value:
        """Dividing here makes every gradient that of the mean of the ranks' losses."""
        local = scaled = value.like(local_shape(value.shape, layout, self.mesh))
        self.builder.note = Provenance(None, value)
        if (copies := self.choices.options.data_ranks) > 1:
            scaled = self.builder.op(aten.div.Scalar, local, copies)
        self.produced[value] = scaled, layout
        return local

    def _gradient(self, item: Input) -> Value:
        value, builder, options = item.gradient, self.builder, self.choices.options
        assert value is not None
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
        return builder.op(aten.div.Scalar, local, options.own_ranks) if options.own_ranks > 1 else local
