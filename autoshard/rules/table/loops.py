"""A loop can be split in each way that passes through all ops of its body without communication."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from autoshard.graph.ir import InnerOp, KernelCost, Node, Value, is_free, is_zero
from autoshard.graph.layout import REPLICATE, SUM, Layout, local_numel, local_shape
from autoshard.graph.loop import Loop, WindowAccess, kept_dims
from autoshard.graph.sizes import concrete, hinted_sizes
from autoshard.kernels.loop import LOOP, decode, encode
from autoshard.rules.emit_context import EmitContext, Strategy
from autoshard.rules.expansion import strategy_for
from autoshard.rules.flops import flops_of, split_flops
from autoshard.rules.registry import rule, rule_for
from autoshard.rules.rule import Dim, Factor, Role, Rule, emit


class _LoopSplit(NamedTuple):
    """Describes one factor of a loop by the way that it splits the body's values and ops."""

    size: int
    roles: dict[Value, Role]
    picks: dict[Node, tuple[int, int]]  # each op's own factor, and by how much that op's blocks are larger


class _LoopBody:
    """Holds a loop's ops with their rules. Each read, write and initial value is an op here too, and passes data on."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        with loop.iteration(loop.counters[len(loop.counters) // 2]):
            self.rules = {node: rule_for(node) for node in loop.nodes if not is_free(node.results[0])}
            links = [WindowAccess(operand, (), result) for result, operand in loop.initial.items()]
            self.reads, self.writes = ({_link(item): item for item in some} for some in (loop.reads, loop.writes))
            links_by_node = {_link(item): item for item in links} | self.reads
            self.factors = {node: _link_factors(item) for node, item in links_by_node.items()}
            self.factors |= {node: rule.factors for node, rule in self.rules.items()}
            self.factors |= {node: _link_factors(item) for node, item in self.writes.items()}
            self._places: dict[Value, list[tuple[Node, int]]] = {}
            for node in self.factors:
                for position, value in enumerate(_tensors(node)):
                    self._places.setdefault(value, []).append((node, position))
            self.splits = _merged(list(self._splits()))

    def _splits(self) -> Iterator[_LoopSplit]:
        used: set[tuple[Node, int]] = set()
        for node, factors in self.factors.items():
            for index, factor in enumerate(factors):
                if not factor.size or factor.whole or (node, index) in used:
                    continue
                split = _LoopSplit(factor.size, {}, {})
                if self._spread(split, node, index) and self._pass_sums(split) and self._is_consistent(split):
                    used.update((other, pick[0]) for other, pick in split.picks.items())
                    if not split.roles.keys().isdisjoint(self.loop.results):
                        yield split

    def _roles(self, node: Node, pick: tuple[int, int] | None) -> list[Role]:
        if pick is None:
            return [REPLICATE] * len(_tensors(node))
        factor = self.factors[node][pick[0]]
        return [Dim(r.dim, r.scale * pick[1]) if isinstance(r, Dim) else r for r in (*factor.operands, *factor.results)]

    def _spread(self, split: _LoopSplit, seed: Node, index: int) -> bool:
        """Follows a factor of one op to every op that touches a tensor which it splits."""
        split.picks[seed], waiting = (index, 1), [seed]
        while waiting:
            node = waiting.pop()
            for value, role in zip(_tensors(node), self._roles(node, split.picks[node]), strict=True):
                if is_free(value) or role == REPLICATE or value in split.roles:
                    continue
                split.roles[value] = role
                for other, position in self._places[value] if isinstance(role, Dim) else ():
                    if other not in split.picks:
                        if (pick := self._containing(other, position, role, split.size)) is None:  # type: ignore[arg-type]
                            return False
                        split.picks[other] = pick
                        waiting.append(other)
        return True

    def _containing(self, node: Node, position: int, wanted: Dim, size: int) -> tuple[int, int] | None:
        for index, factor in enumerate(self.factors[node]):
            role = (*factor.operands, *factor.results)[position]
            if factor.whole or not isinstance(role, Dim) or role.dim != wanted.dim or wanted.scale % role.scale:
                continue
            if not factor.size % (wanted.scale // role.scale * size):
                return index, wanted.scale // role.scale
        return None

    def _pass_sums(self, split: _LoopSplit) -> bool:
        """A pending sum may go through linear ops into a result that the iterations add to, such as a gradient."""
        for node, factors in self.factors.items():
            pending = [split.roles.get(value) == SUM for value in node.operands]
            if node in self.writes:
                pending = pending[:1] * 2
            if node in split.picks or not any(pending):
                continue
            for index, factor in enumerate(factors):
                operands = zip(node.operands, factor.operands, pending, strict=True)
                if not factor.size and all(is_zero(v) or (role == SUM) == flag for v, role, flag in operands):
                    split.picks[node] = index, 0
                    written = [self.writes[node].array] if node in self.writes else node.results
                    split.roles.update((value, SUM) for value in written if value not in split.roles)
                    break
            else:
                return False
        return True

    def _is_consistent(self, split: _LoopSplit) -> bool:
        """Whether every op gets each tensor as it lies. A filled tensor is made as each reader wants it."""
        for node in self.factors:
            for value, role in zip(_tensors(node), self._roles(node, split.picks.get(node)), strict=True):
                if not isinstance(role, Dim) and role not in (REPLICATE, SUM):
                    return False
                if is_free(value) and role == SUM and not is_zero(value):
                    return False
                if not is_free(value) and split.roles.get(value, REPLICATE) != role:
                    return False
        return all(split.roles.get(value) != SUM for value in self.loop.operands)

    def strategy(self, node: Node, ctx: EmitContext) -> Strategy:
        """That of an op of the body, under the loop's own."""
        picks = []
        for pick in ctx.strategy.picks:
            inner = pick and self.splits[pick[0]].picks.get(node)
            picks.append(pick and inner and (inner[0], pick[1] * inner[1]))
        strategy = strategy_for(node, self.rules.get(node) or Rule(self.factors[node]), picks, ctx.builder.mesh)
        if strategy is None:
            raise NotImplementedError(f"{node.target} in a loop cannot be split by {picks}")
        return strategy

    def emit(self, ctx: EmitContext) -> list[Value]:
        """The same loop on this rank's shards."""
        loop, outer = self.loop, ctx.builder
        builder = type(outer)(ctx.results[0].device, outer.mesh)
        shards = [value.like() for value in (*ctx.operands, *ctx.results)]
        local = dict(zip((*loop.operands, *loop.results), shards, strict=True))

        def get(value: Value, layout: Layout) -> Value:
            if not is_free(value):
                return local[value]
            return builder.full(value.like(local_shape(value.shape, layout, outer.mesh)), value.node.args[1])  # type: ignore[union-attr]

        reads, writes = [], []
        with loop.iteration(loop.counters[len(loop.counters) // 2]):
            for node, (array, window, value, _) in self.reads.items():
                local[value] = value.like(local_shape(value.shape, self.strategy(node, ctx).operands[0], outer.mesh))
                reads.append(WindowAccess(local[array], window, local[value]))
            for node, inner in self.rules.items():
                strategy = self.strategy(node, ctx)
                operands = list(map(get, node.operands, strategy.operands))
                local.update(zip(node.results, emit(builder, node, inner, strategy, operands), strict=True))
            for node, (array, window, value, adds) in self.writes.items():
                writes.append(
                    WindowAccess(local[array], window, get(value, self.strategy(node, ctx).operands[0]), adds)
                )
        formals, actuals = [local[value] for value in loop.operands], list(ctx.operands)
        read = {value for node in builder.nodes for value in node.operands}
        for axis, coordinate in enumerate(builder.coordinates):
            if coordinate in read:
                formals.append(coordinate.like())
                actuals.append(outer.coordinate(axis, coordinate))
                reads.append(WindowAccess(formals[-1], (), coordinate))
        results, initial = [local[v] for v in loop.results], {local[a]: local[b] for a, b in loop.initial.items()}
        text, sizes = encode(Loop(loop.counters, loop.symbol, formals, results, initial, reads, builder.nodes, writes))
        return outer.add(LOOP, (text, actuals, sizes), {}, ctx.results, ctx.node.slots)

    def _samples(self) -> list[tuple[int, float]]:
        """Counters with weights, by Simpson's rule, since the body's sizes may change from one to the next."""
        counters, count = self.loop.counters, len(self.loop.counters)
        return [(counters[0], count / 6), (counters[count // 2], 4 * count / 6), (counters[-1], count / 6)]

    def flops(self) -> int:
        total = 0.0
        for counter, weight in self._samples():
            with self.loop.iteration(counter):
                total += weight * sum(flops_of(node, inner) for node, inner in self.rules.items())
        return round(total)

    def cost(self, ctx: EmitContext) -> KernelCost:
        """Every op of the body is priced by itself, and so is each write that copies or adds."""
        mesh, ops, scratch = ctx.builder.mesh, list[InnerOp](), 0
        nodes = [node for node, inner in self.rules.items() if inner.kind != "view"]
        nodes += [node for node, access in self.writes.items() if access.window or access.adds]
        with self.loop.iteration(self.loop.counters[len(self.loop.counters) // 2]):
            strategies = {node: self.strategy(node, ctx) for node in nodes}
        for counter, weight in self._samples():
            held = 0
            with self.loop.iteration(counter):
                for node, strategy in strategies.items():
                    layouts = zip(_tensors(node), (*strategy.operands, *strategy.results), strict=True)
                    sizes = [concrete(local_numel(v.shape, layout, mesh)) * v.dtype.itemsize for v, layout in layouts]
                    if inner := self.rules.get(node):
                        flops = split_flops(flops_of(node, inner), strategy, mesh)
                        ops.append(InnerOp(node, inner.kind, flops, sizes, inner.gathers_from, weight))
                        held += sum(sizes[len(node.operands) :])
                    else:
                        ops.append(
                            InnerOp(node, "pointwise", 0, sizes[:1] * (2 + self.writes[node].adds), None, weight)
                        )
            scratch = max(scratch, held)
        work, traffic = sum(op.times * op.flops for op in ops), sum(op.times * sum(op.sizes) for op in ops)
        # The state of the iteration before is alive too. It is no larger than what one iteration makes.
        return KernelCost(round(work), round(traffic), 2 * scratch, inner_ops=tuple(ops))


def _tensors(node: Node) -> list[Value]:
    return [*node.operands, *node.results]


def _link(access: WindowAccess) -> Node:
    """An op with the body's value and then the whole tensor as its operands."""
    return Node("window", (access.value, access.array), {}, [])


def _link_factors(access: WindowAccess) -> tuple[Factor, ...]:
    array = access.array
    kept = [(dim, inner) for dim, inner in kept_dims(array.ndim, access.window) if array.shape[dim] not in (0, 1)]
    factors = [Factor(array.shape[dim], (Dim(inner), Dim(dim)), ()) for dim, inner in kept]
    return (*factors, *[Factor(0, (SUM, SUM), ())] * access.adds)


def _merged(splits: list[_LoopSplit]) -> list[_LoopSplit]:
    """An axis takes only one factor, so those of equal size in unconnected parts of the body become one."""
    merged: list[_LoopSplit] = []
    for split in splits:
        for other in merged:
            if other.size == split.size and other.picks.keys().isdisjoint(split.picks):
                other.roles.update(split.roles)
                other.picks.update(split.picks)
                break
        else:
            merged.append(split)
    return merged


@rule(LOOP)
def loop(node: Node) -> Rule:
    text, _, sizes = node.args
    body = _LoopBody(decode(text, sizes, node.results[0].device, len(hinted_sizes())))
    factors = []
    for size, roles, _ in body.splits:
        operands = tuple(roles.get(value, REPLICATE) for value in body.loop.operands)
        factors.append(Factor(size, operands, tuple(roles.get(value, REPLICATE) for value in body.loop.results)))
    kind = "matmul" if any(inner.heavy for inner in body.rules.values()) else "other"
    return Rule(tuple(factors), body.emit, kind, body.flops(), cost=body.cost)
