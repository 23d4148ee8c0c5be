"""One rank's share of a layer of experts: the call that it makes, and what that costs."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Collection, Sequence
from typing import Any

import torch

from autoshard.graph.builder import RankBuilder
from autoshard.graph.ir import GroupName, KernelCost, Node, Value, is_free, live_nodes
from autoshard.graph.layout import REPLICATE, SUM, Shard, local_shape, uneven_axes
from autoshard.graph.mixture import EXPERT, SLOT, TOKEN, Mixture, is_grouped_product, with_expert_loop
from autoshard.graph.sizes import concrete
from autoshard.kernels import row_program
from autoshard.kernels.mixture import EXPERTS, LayerSpec, TensorSpec
from autoshard.kernels.routing import INVALID, chunk_count
from autoshard.kernels.row_program import ROWS, RowGraph, fusible_runs
from autoshard.rules.emit_context import EmitContext
from autoshard.rules.expansion import strategy_for
from autoshard.rules.registry import rule_for
from autoshard.rules.rule import Dim, emit
from autoshard.rules.widths import width_of

aten = torch.ops.aten
LOCAL, EXCHANGE, MASKED, OWN, WIDTH = range(5)  # the factors
ROOM = (5, 4)  # a rank has room for this fraction of an even share of the rows. Any more take further rounds
IMBALANCE = 1.1  # the busiest rank's rows, as priced. Real routing cost 4 to 17% in Megatron's published runs
KEPT = "kept"
ValuesWithKinds = Sequence[tuple[Value, str]]


def operands_and_results(node: Node) -> tuple[ValuesWithKinds, ValuesWithKinds]:
    """The mixture's own values for the operands after the keys, and for the results."""
    mixture, backward = node.args[0], node.args[3]
    side, kept = mixture.backward if backward else mixture.forward, [(value, KEPT) for value in mixture.split[0]]
    return (side.operands + kept, side.results) if backward else (side.operands, side.results + kept)


def flops_of_a_row(nodes: Sequence[Node]) -> int:
    return sum(rule_for(node).flops or 0 for node in nodes if is_grouped_product(node)) // ROWS


class _LayerShare:
    """Works out one rank's part of a layer of experts under a strategy: its ops, and how many rows it takes."""

    def __init__(self, ctx: EmitContext) -> None:
        self._picks, self._mesh = ctx.strategy.picks, ctx.builder.mesh
        self.mixture: Mixture = ctx.node.args[0]
        self.backward: bool = ctx.node.args[3]
        self.exchanging, self.masking = self._axes(EXCHANGE, OWN), self._axes(MASKED)
        self.ranks, self.masks = (math.prod(self._mesh[a] for a in axes) for axes in (self.exchanging, self.masking))
        self.experts = self.mixture.offsets.shape[0] // (self.ranks * self.masks)
        self.slots, self.is_split = ctx.operands[0].shape[0], self.ranks * self.masks > 1
        self.capacity = self.slots
        if self.is_split:
            self.capacity = (self.slots * ROOM[0] + (ROOM[1] * self.masks - 1)) // (ROOM[1] * self.masks)
        self._builder, self._width = RankBuilder(ctx.builder.device, self._mesh), width_of(self.mixture)
        self._local: dict[Value, Value] = {}
        forward, backward, (kept, redone) = self.mixture.forward, self.mixture.backward, self.mixture.split
        # Rows that did not travel are cheaper to look up again than to keep.
        self.kept = [value for value in kept if self.exchanging or value.node is not None]
        given, self.again = list(dict(forward.operands)), None
        if not self.backward:
            self.program = self._program(given, forward.nodes, [value for value, _ in forward.results] + self.kept)
            return
        if self.is_split:
            self.again = self._program(given, forward.nodes, self.kept)
        wanted = [value for value, _ in backward.results]
        self.program = self._program([*dict(backward.operands), *self.kept], redone + backward.nodes, wanted)

    def _axes(self, *factors: int) -> tuple[int, ...]:
        return tuple(axis for axis, pick in enumerate(self._picks) if pick and pick[0] in factors)

    def shard(self, value: Value) -> Value:
        """Of one of the mixture's values, with all experts."""
        role = self._width.roles.get(value) if self._width else None
        layout = tuple(
            Shard(role.dim, pick[1] * role.scale) if isinstance(role, Dim) and pick and pick[0] == WIDTH else REPLICATE
            for pick in self._picks
        )
        return value.like(local_shape(value.shape, layout, self._mesh))

    def _program(self, given: Sequence[Value], nodes: Sequence[Node], wanted: Sequence[Value]) -> RowGraph:
        inputs = [self.mixture.experts, self.mixture.offsets, *given]
        self._builder.nodes, self._local = [], {value: self.shard(value) for value in inputs}
        for node in nodes:
            self._local.update(zip(node.results, self._lower(node), strict=True))
        outputs = [self._local[value] for value in wanted]
        return RowGraph(live_nodes(self._builder.nodes, outputs), [self._local[value] for value in inputs], outputs)

    def _lower(self, node: Node) -> list[Value]:
        builder, width, axes = self._builder, self._width, self._axes(WIDTH)
        if is_free(node.results[0]):
            made = builder.full(self.shard(node.results[0]), node.args[1])
            if node.results[0] in self.mixture.zeros:
                builder.nodes[-1].args = ([self.experts, *made.shape[1:]], node.args[1])
            return [made]
        inner, operands = rule_for(node), [self._local[value] for value in node.operands]
        picks: list[tuple[int, int] | None] = [None] * len(self._mesh)
        if axes and width and node in width.picks:
            index, times = width.picks[node]
            picks = [(index, pick[1] * times) if pick and pick[0] == WIDTH else None for pick in self._picks]
            for at, role in enumerate(inner.factors[index].operands):
                if role == SUM and node.operands[at] not in width.roles:  # a bias, of which each rank adds its part
                    operands[at] = builder.op(aten.div.Scalar, operands[at], math.prod(self._mesh[a] for a in axes))
        strategy = strategy_for(node, inner, picks, self._mesh)
        assert strategy is not None
        return emit(builder, node, inner, strategy, operands)

    def tensor_spec(self, value: Value, kind: str) -> TensorSpec:
        _, *rest = self.shard(value).shape
        return TensorSpec(
            kind, [self.experts, *rest] if kind == EXPERT else rest, str(value.dtype).removeprefix("torch.")
        )


def _local_keys(ctx: EmitContext, share: _LayerShare) -> Value:
    """The keys in the form that `routing.rounds` takes."""
    keys = given = ctx.builder.cast(ctx.operands[0], torch.int64)

    def replaced(keys: Value, comparison: Any, limit: int | None, key: int) -> Value:
        return keys if limit is None else ctx.op(aten.masked_fill.Scalar, keys, ctx.op(comparison, given, limit), key)

    if (stray := share.mixture.stray_keys) is not None:
        experts = share.mixture.offsets.shape[0]
        keys = ctx.op(aten.clamp.default, keys, 0, experts - 1)
        keys = replaced(keys, aten.gt.Scalar, stray.no_expert_above, experts)
        keys = replaced(keys, aten.lt.Scalar, stray.invalid_below, INVALID)
        keys = replaced(keys, aten.gt.Scalar, stray.invalid_above, INVALID)
    if not share.masking:
        return keys
    pairs = zip(ctx.strategy.operands[1:], operands_and_results(ctx.node)[0], strict=True)
    weight = next(layout for layout, (_, kind) in pairs if kind == EXPERT)
    # The number after the last expert falls to the first of these ranks, and INVALID stays as it is on all.
    local, mine = ctx.locate(keys, tuple(p if a in share.masking else REPLICATE for a, p in enumerate(weight)), 0)
    is_valid = ctx.op(aten.ne.Scalar, keys, INVALID)
    elsewhere = ctx.op(aten.logical_and.default, ctx.op(aten.logical_not.default, mine), is_valid)
    return ctx.op(aten.masked_fill.Scalar, local, elsewhere, share.ranks * share.experts + 1)


def emit_share(ctx: EmitContext) -> list[Value]:
    node, builder, share = ctx.node, ctx.builder, _LayerShare(ctx)
    if uneven_axes(ctx.strategy.operands[0]):
        raise NotImplementedError("padding would be routed as tokens")
    keys, operands = _local_keys(ctx, share), list(ctx.operands[1:])
    given, made = operands_and_results(node)
    ins, outs = ([share.tensor_spec(*pair) for pair in pairs if pair[1] != KEPT] for pairs in (given, made))
    kept = [share.tensor_spec(value, SLOT) for value in share.kept]
    spec = LayerSpec(share.experts, ins, outs, kept, row_program.write(share.program, typed=True), share.backward)
    results, is_kept = ctx.results[: len(outs)], [value in share.kept for value in share.mixture.split[0]]
    if share.backward:
        again = row_program.write(share.again, typed=True) if share.again else ""
        spec = spec._replace(earlier=len(share.mixture.forward.operands), again=again)
        operands[len(ins) :] = itertools.compress(operands[len(ins) :], is_kept)
    else:
        stray = share.mixture.stray_keys  # a split layer sees invalid keys in the counts that it reads anyway
        spec = spec._replace(checks_keys=stray is not None and stray.may_be_invalid and not share.is_split)
        results += [
            v.like((share.capacity, *v.shape[1:])) for v in itertools.compress(ctx.results[len(outs) :], is_kept)
        ]
    group = GroupName(share.exchanging) if share.exchanging else ""
    sharing = share.capacity if share.is_split else -1, share.ranks, group
    args = json.dumps(spec), keys, operands, share.slots // share.mixture.per_token, *sharing
    results = list(builder.add(EXPERTS, args, {}, results, tuple(range(len(results)))))
    for position, flag in enumerate(() if share.backward else is_kept, len(outs)):
        if not flag:
            results.insert(position, builder.full(ctx.results[position].like((0,)), 0))
    return results


def _row_bytes(value: Value) -> int:
    return value.nbytes // ROWS if ROWS in value.shape else 0


def _row_traffic(parts: Sequence[Node | RowGraph]) -> int:
    """The bytes that the elementwise ops among these read and write for each row. A graph is one fused kernel."""
    ops = [part for part in parts if isinstance(part, Node) and not (part.is_view or is_grouped_product(part))]
    values = [value for node in ops for value in (*node.operands, *node.results)]
    values += [value for part in parts if isinstance(part, RowGraph) for value in (*part.inputs, *part.outputs)]
    return sum(map(_row_bytes, values))


def _most_alive(program: RowGraph, outside: Collection[Value]) -> int:
    """Bytes for each row, without the values that the op's operands and results account for."""
    owner = {value: value for value in program.inputs}
    first, last = dict.fromkeys(program.inputs, 0), dict[Value, int]()
    for index, node in enumerate(program.nodes):
        for value in node.results:
            owner[value] = owner[node.operands[0]] if node.is_view else value
            first[value] = index
        last.update((owner[value], index) for value in (*node.operands, *node.results))
    spans = [(first[value], end, _row_bytes(value)) for value, end in last.items() if value not in outside]
    return max(sum(size for start, end, size in spans if start <= at <= end) for at in range(len(program.nodes) or 1))


def share_cost(ctx: EmitContext) -> KernelCost:
    share, (given, made) = _LayerShare(ctx), operands_and_results(ctx.node)
    program, slots, capacity = share.program, concrete(share.slots), concrete(share.capacity)
    rows = int(slots / share.masks * (IMBALANCE if share.is_split else 1))
    earlier = len(share.mixture.forward.operands) if share.backward and share.exchanging else 0
    sent, returned = (
        [_row_bytes(share.shard(value)) for value, kind in pairs if kind in (TOKEN, SLOT)]
        for pairs in (given[earlier:], made)
    )
    moved = sent + returned
    kept = (program.inputs if share.backward else program.outputs)[::-1][: len(share.kept)]
    unfused = _row_traffic(program.nodes)
    traffic = unfused + sum(moved) * (4 if share.exchanging else 2)
    fused = unfused - _row_traffic(fusible_runs(program))
    copies_kept = share.is_split and not share.backward
    traffic += 2 * sum(map(_row_bytes, kept)) * copies_kept
    scratch = capacity * _most_alive(program, () if copies_kept else kept)
    gradients = [value.nbytes for value, (_, kind) in zip(ctx.results, made, strict=True) if kind == EXPERT]
    chunks = chunk_count(share.experts, share.ranks, capacity * max(moved))
    if chunks > 1:  # other chunks' rows are on their way meanwhile
        scratch += slots * max(moved)
    if share.exchanging:  # what is sent, what arrives, and that sorted
        scratch = max(scratch, (slots + 2 * capacity) * max(moved))
    if share.is_split:  # a further round makes another gradient to add
        scratch += max(gradients, default=0)
    flops, traffic = rows * flops_of_a_row(program.nodes), rows * traffic + 2 * sum(gradients) * (chunks > 1)
    cost = KernelCost(flops, traffic, scratch + 32 * slots, fusible=rows * fused, waits=share.is_split)
    if share.exchanging:
        sizes = 8 * share.ranks**2 * share.experts, *(rows * size for size in moved)
        exchanges = tuple(("all_to_all", share.exchanging, size) for size in sizes)
        cost = cost._replace(exchanges=exchanges, returning=len(returned), chunks=chunks)
    return with_expert_loop(cost, list(filter(is_grouped_product, program.nodes)), share.experts)
