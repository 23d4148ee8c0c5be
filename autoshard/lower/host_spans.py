"""Emits the ops that bring masks' spans to the host, where attention chooses its kernels from them.

The captured graph keeps spans on the mesh's device, so they are sharded, cut and sent like any tensor. Only attention's
own operand is a copy on the host. That copy is never recomputed, so all layers and both passes share one wait.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

from autoshard.capture.masks.constants import constant_subgraph
from autoshard.graph.builder import RankBuilder
from autoshard.graph.ir import Node, Provenance, Value
from autoshard.graph.layout import Layout, Shard
from autoshard.graph.sizes import sizes_in
from autoshard.kernels.mask_spans import READ, READ_CONSTANT, SPANS
from autoshard.rules.analysis import GraphAnalysis
from autoshard.rules.emit_context import Strategy

HOST = torch.device("cpu")


def is_spans(value: Value) -> bool:
    return value.node is not None and value.node.target is SPANS


class HostSpans:
    """Emits one graph's copies of masks' spans to the host, each only once."""

    def __init__(self, builder: RankBuilder, analysis: GraphAnalysis, strategy: Callable[[Node], Strategy]) -> None:
        self._builder, self._analysis, self._strategy = builder, analysis, strategy
        self._copies: dict[tuple[Value, Layout], Value] = {}

    def get(
        self, spans: Value, layout: Layout, produced: Iterable[Value], on_device: Callable[[Value, Layout], Value]
    ) -> Value:
        """The copy of those spans. Any other spans among the `produced` values are read with them."""
        if (spans, layout) not in self._copies:
            wanted = dict.fromkeys(
                (value, self._strategy(reader).operands[reader.operands.index(value)])
                for value in filter(is_spans, produced)
                for reader in self._analysis.users[value]
            )
            self._read({key: on_device(*key) for key in wanted if key not in self._copies})
        return self._copies[spans, layout]

    def _read(self, shards: dict[tuple[Value, Layout], Value]) -> None:
        builder, changing = self._builder, {}
        for (spans, layout), shard in shards.items():
            copy = self._copies[spans, layout] = Value(shard.shape, shard.dtype, HOST)
            builder.note = Provenance(spans.node, spans)
            if (nodes := self._constant_recipe(spans)) is None:
                changing[shard] = copy
                continue
            name = f"{self._analysis.fingerprint} {self._analysis.number[spans]} {layout} {builder.mesh}"
            axes = [axis for axis, placement in enumerate(layout) if isinstance(placement, Shard)]
            sizes = list(dict.fromkeys(sizes_in([(node.args, node.kwargs) for node in nodes])))
            builder.add(READ_CONSTANT, (shard, builder.seed, axes, name, sizes), {}, [copy])
        if changing:
            builder.add(READ, (list(changing),), {}, list(changing.values()), tuple(range(len(changing))))

    def _constant_recipe(self, spans: Value) -> list[Node] | None:
        """The ops that make the spans, if they depend on no input. A block's graph serves copies that may differ."""
        assert spans.node is not None
        if spans.node in self._analysis.blocks.of_node:
            return None
        nodes = [spans.node]
        for source in spans.node.operands:
            if (needed := constant_subgraph(source)) is None:
                return None
            nodes += needed
        return nodes
