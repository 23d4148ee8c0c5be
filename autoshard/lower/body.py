"""Lowers a block once, for all the copies that are split in the same way."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from autoshard.graph.blocks import Block
from autoshard.graph.ir import Provenance, Value, is_free
from autoshard.graph.layout import Layout, local_shape
from autoshard.lower.calls import OutlinedGraph, outline
from autoshard.lower.emitter import DecisionLookup, Emitter
from autoshard.lower.host_spans import HOST, is_spans
from autoshard.lower.local import view_bases


class BlockArgument(NamedTuple):
    """Says what the caller passes for one input of a block: an operand of one of its ops, by their positions."""

    node: int
    operand: int
    layout: Layout


class BlockResult(NamedTuple):
    """Identifies a value that a lowered block returns, by its position in the block."""

    position: int
    local: Value
    layout: Layout


class LoweredBlock(NamedTuple):
    """Holds one rank's graphs for a block. Backward reads forward's values until `split` has said which are saved."""

    template: Block
    passes: tuple[OutlinedGraph, OutlinedGraph]  # forward and backward, with only the caller's arguments as inputs
    results: tuple[list[BlockResult], list[BlockResult]]
    arguments: dict[Value, BlockArgument]
    coordinates: list[Value]
    seed: Value


def lower_body(block: Block, choices: DecisionLookup) -> LoweredBlock:
    return _BodyEmitter(block, choices).run()


class _BodyEmitter(Emitter):
    """Lowers a single block. An outside value is an input in each layout that is wanted, and the caller moves it."""

    def __init__(self, block: Block, choices: DecisionLookup) -> None:
        super().__init__(choices)
        self._block, self._inside = block, set(block.values)
        self._read_inside = {value for node in block.nodes for value in node.operands}
        self._arguments: dict[Value, BlockArgument] = {}

    def get(self, value: Value, layout: Layout) -> Value:
        if value not in self._inside and not is_free(value) and (value, layout) not in self.copies:
            assert self.current is not None
            local = self.copies[value, layout] = value.like(local_shape(value.shape, layout, self.mesh))
            reader = self._block.nodes.index(self.current)
            self._arguments[local] = BlockArgument(reader, self.current.operands.index(value), layout)
        return super().get(value, layout)

    def operand(self, value: Value, layout: Layout) -> Value:
        if value in self._inside or not is_spans(value):
            return super().operand(value, layout)
        local = self.get(value, layout)
        local.device = HOST  # the caller passes its own copy
        return local

    def record(self, value: Value, local: Value, layout: Layout) -> None:
        if value in self._read_inside:
            super().record(value, local, layout)
        else:
            self.produced[value] = local, layout

    def _result(self, position: int) -> BlockResult:
        value = self._block.values[position]
        local, layout = self.produced[value]
        if value in self._read_inside and value in self.choices.shared:
            layout = self.choices.shared[value]
            local = self.get(value, layout)
        base = view_bases(self.builder.nodes).get(local, local)
        if not any(base in node.results for node in self.builder.nodes):  # an input, or forward's value in backward
            self.builder.note = Provenance(value.node, value)
            local = self.builder.clone(local)
        return BlockResult(position, local, layout)

    def run(self) -> LoweredBlock:
        block, nodes, results = self._block, [], []
        for backward in (False, True):
            self.builder.nodes, self.builder.backward = [], backward
            ops = [node for node in block.nodes if node.backward == backward]
            for node in ops:
                self.lower(node)
            results.append([self._result(at) for at in sorted(block.exported) if block.values[at].node in ops])
            nodes.append(self.builder.nodes)
        given = [*self._arguments, *self.builder.coordinates, self.seed]
        passes = []
        for ops, leaving in zip(nodes, results, strict=True):
            shared = outline(ops, [result.local for result in leaving])
            read = {value for node in ops for value in node.operands}
            graph = dataclasses.replace(shared.graph, inputs=[value for value in given if value in read], nodes=ops)
            passes.append(shared._replace(graph=graph))
        graphs, returned = (passes[0], passes[1]), (results[0], results[1])
        return LoweredBlock(block, graphs, returned, self._arguments, self.builder.coordinates, self.seed)
