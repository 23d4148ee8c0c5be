"""Overlaps a collective with the matrix product that reads or feeds it, by running both in chunks.

A chunk is a part of the product's result, so every sum keeps its terms and their order. The sharding rules follow the
chunks through the views between the two.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import torch

from autoshard.graph.builder import RankBuilder
from autoshard.graph.ir import Node, Value, live_nodes, users_of
from autoshard.graph.layout import REPLICATE, Shard, local_shape
from autoshard.graph.sizes import sizes_in
from autoshard.lower.local import Graph, buffer_bytes, is_comm
from autoshard.passes.bucket import BucketPolicies
from autoshard.rules import rule_for
from autoshard.rules.emit_context import Strategy
from autoshard.rules.expansion import strategy_following
from autoshard.rules.rule import emit

aten = torch.ops.aten
PRODUCTS = (aten.mm.default, aten.addmm.default)
_MOVES = (aten.reshape.default, aten.permute.default, aten.clone.default)
_MOST_CHUNKS = 4
LEAST_WIDTH = 512  # rows or columns of a chunk's product, below which a GPU would not be kept busy


def is_worth_hiding(node: Node, links: BucketPolicies) -> bool:
    """Whether it is a collective of activations, on a link that can run beside compute, and not mostly latency."""
    if not is_comm(node) or node.note.stream:
        return False
    return 0 < 2 * links[node.target[:2]].chunk_bytes <= buffer_bytes(node)


def chunk(graph: Graph, links: BucketPolicies, hidden: Collection[Node]) -> list[Node]:
    """For each collective that is not `hidden` already, if the product beside it takes at least half as long."""
    nodes = graph.nodes
    for comm in [node for node in nodes if is_worth_hiding(node, links) and node not in hidden]:
        policy = links[comm.target[:2]]
        count = _MOST_CHUNKS if buffer_bytes(comm) >= _MOST_CHUNKS * policy.chunk_bytes else 2
        if comm in nodes and not sizes_in([comm.operands[0].shape]):
            chunks = _Chunker(nodes, graph.outputs, count, buffer_bytes(comm) * policy.flops_per_byte / 2)
            changed = chunks.after(comm) if comm.target.kind == "all_gather" else chunks.before(comm)
            nodes = nodes if changed is None else live_nodes(changed, graph.outputs)
    return nodes


class _Chunker:
    """Rewrites the ops around one collective."""

    def __init__(self, nodes: Sequence[Node], outputs: Collection[Value], count: int, least_flops: float) -> None:
        self._nodes, self._outputs, self._count, self._least_flops = nodes, outputs, count, least_flops
        self._users, self._builder = users_of(nodes), RankBuilder(nodes[0].results[0].device, (count,))
        self._makers = {value: node for node in nodes for value in node.results}

    def _strategy(self, node: Node, value: Value, shard: Shard) -> Strategy | None:
        """That under which the op takes the value in such chunks and its other operands whole, and gives chunks."""
        if node.target not in (*_MOVES, *PRODUCTS) or node.operands.count(value) > 1:
            return None
        position = node.operands.index(value)
        strategy = strategy_following(node, rule_for(node), position, (shard,), (self._count,))
        others = [layout for index, layout in enumerate(strategy.operands) if index != position]
        (made,) = strategy.results[0]
        if not isinstance(made, Shard) or any(layout != (REPLICATE,) for layout in others):
            return None
        is_narrow = node.target in PRODUCTS and node.results[0].shape[made.dim] < self._count * LEAST_WIDTH
        return None if is_narrow else strategy

    def _plain_splits(self, value: Value) -> Iterator[Shard]:
        for dim, size in enumerate(value.shape):
            if type(size) is int and size and not size % self._count:
                yield Shard(dim, size // self._count)

    def _like(self, node: Node) -> None:
        """For the ops that are added next."""
        self._builder.backward, self._builder.origin = node.backward, node.origin
        self._builder.note = node.note._replace(flops=None, cost_at=None)

    def _run(self, node: Node, strategy: Strategy, value: Value, part: Value) -> Value:
        self._like(node)
        operands = [part if operand is value else operand for operand in node.operands]
        (result,) = emit(self._builder, node, rule_for(node), strategy, operands)
        if node.note.flops:
            self._builder.nodes[-1].note = node.note._replace(flops=node.note.flops // self._count)
        return result

    def _send(self, comm: Node, shard: Shard, part: Value) -> Value:
        self._like(comm)
        result = comm.results[0].like(local_shape(comm.results[0].shape, (shard,), (self._count,)))
        return self._builder.add(comm.target, [part], {}, [result])[0]

    def _slice(self, value: Value, shard: Shard, number: int) -> Value:
        like = value.like(local_shape(value.shape, (shard,), (self._count,)))
        bounds = number * shard.block, (number + 1) * shard.block
        return self._builder.add(aten.slice.Tensor, (value, shard.dim, *bounds), {}, [like])[0]

    def _join(self, node: Node, shard: Shard, parts: Sequence[Value]) -> None:
        """Makes the op's own result from its chunks."""
        self._like(node)
        builder, (whole,), (dim, block) = self._builder, node.results, shard
        pieces = [builder.stretches(part, dim, block) for part in parts]
        shape = [self._count * size if at == dim + 1 else size for at, size in enumerate(pieces[0].shape)]
        (joined,) = builder.add(aten.cat.default, (pieces, dim + 1), {}, [whole.like(shape)])
        builder.add(aten.reshape.default, (joined, list(whole.shape)), {}, [whole])

    def _taken(self) -> list[Node]:
        nodes, self._builder.nodes = self._builder.nodes, []
        return nodes

    def after(self, gather: Node) -> list[Node] | None:
        """The products that read a gathered tensor start on its first chunk. Other readers get it joined again."""
        for shard in self._plain_splits(gather.operands[0]):
            if readers := self._readers(gather, shard):
                return self._gather_in_chunks(gather, shard, readers)
        return None

    def _readers(self, gather: Node, shard: Shard) -> dict[Node, tuple[Value, Strategy]]:
        """The ops that can take the chunks, in order. None do unless a large product is the first to need them."""
        shards, found, flops = {gather.results[0]: shard}, {}, 0
        for node in self._nodes[self._nodes.index(gather) + 1 :]:
            read = [value for value in node.operands if value in shards]
            strategy = self._strategy(node, read[0], shards[read[0]]) if len(read) == 1 else None
            if strategy is not None and node.target in _MOVES:
                shards[node.results[0]] = strategy.results[0][0]  # type: ignore[assignment]
            elif read and not flops:
                flops = (strategy and node.note.flops) or -1
            if strategy is not None:
                found[node] = read[0], strategy
        return found if flops >= self._least_flops else {}

    def _gather_in_chunks(self, gather: Node, shard: Shard, readers: dict[Node, tuple[Value, Strategy]]) -> list[Node]:
        self._like(gather)
        slices = [self._slice(gather.operands[0], shard, number) for number in range(self._count)]
        parts = {(gather.results[0], n): self._send(gather, shard, part) for n, part in enumerate(slices)}
        start = self._nodes.index(gather)
        out = [*self._nodes[:start], *self._taken()]
        self._join(gather, shard, list(parts.values()))
        late = self._taken()  # the ops on the whole tensor, which wait until something reads their results

        def part_of(value: Value, number: int) -> Value:
            if (value, number) not in parts:
                source, strategy = readers[maker := self._makers[value]]
                parts[value, number] = self._run(maker, strategy, source, part_of(source, number))
            return parts[value, number]

        for node in self._nodes[start + 1 :]:
            if node in readers and node.target in PRODUCTS:
                made = [part_of(node.results[0], number) for number in range(self._count)]
                self._join(node, readers[node][1].results[0][0], made)  # type: ignore[arg-type]
                out += self._taken()
            elif node in readers:
                late.append(node)
            elif any(value in waiting.results for waiting in late for value in node.operands):
                out, late = [*out, *late, node], []
            else:
                out.append(node)
        return out + late

    def before(self, reduction: Node) -> list[Node] | None:
        """Each chunk of a product is reduced while the next is computed."""
        chain, value = list[Node](), reduction.operands[0]
        while not chain or chain[0].target not in PRODUCTS:
            maker = self._makers.get(value)
            if maker is None or maker.target not in (*_MOVES, *PRODUCTS):
                return None
            if len(self._users[value]) > 1 or value in self._outputs:
                return None
            chain, value = [maker, *chain], maker.operands[0]
        if reduction.target.kind == "all_to_all" or (chain[0].note.flops or 0) < self._least_flops:
            return None
        for operand, dim in ((chain[0].operands[-1], 1), (chain[0].operands[-2], 0)):
            for shard in (split for split in self._plain_splits(operand) if split.dim == dim):
                if steps := self._follow(chain, operand, shard, reduction):
                    return self._reduce_in_chunks(steps, shard, reduction)
        return None

    def _follow(
        self, chain: Sequence[Node], value: Value, shard: Shard, reduction: Node
    ) -> list[tuple[Node, Strategy, Value]]:
        """Empty unless each chunk has a part for every rank."""
        steps = []
        for node in chain:
            if (strategy := self._strategy(node, value, shard)) is None:
                return []
            steps.append((node, strategy, value))
            value, shard = node.results[0], strategy.results[0][0]  # type: ignore[assignment]
        return [] if reduction.results[0].shape[shard.dim] % (self._count * shard.block) else steps

    def _reduce_in_chunks(self, steps: list[tuple[Node, Strategy, Value]], shard: Shard, reduction: Node) -> list[Node]:
        (product, _, operand), reduced = steps[0], []
        last: Shard = steps[-1][1].results[0][0]  # type: ignore[assignment]
        for number in range(self._count):
            self._like(product)
            part = self._slice(operand, shard, number)
            for node, strategy, value in steps:
                part = self._run(node, strategy, value, part)
            reduced.append(self._send(reduction, last, part))
        chunks = self._taken()
        self._join(reduction, last, reduced)
        replaced = {product: chunks, reduction: self._taken()}
        return [new for node in self._nodes for new in replaced.get(node, [node])]
