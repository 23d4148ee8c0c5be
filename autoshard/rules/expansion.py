"""Expands a rule over the mesh axes into strategies."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from autoshard.graph.builder import RankBuilder
from autoshard.graph.ir import Node
from autoshard.graph.layout import PENDING, REPLICATE, SUM, Layout, Placement, Shard, is_valid
from autoshard.graph.sizes import Shape, block_of, is_uneven, period_of
from autoshard.rules.emit_context import Pick, Strategy
from autoshard.rules.rule import ChunkedDim, Dim, Factor, Role, Rule, emit, shards_of

Option = tuple[int, int] | None  # (index of a factor, period): split each stretch of that length into chunks


def _place(role: Role, block: int) -> Placement | ChunkedDim:
    return Shard(role.dim, block * role.scale) if isinstance(role, Dim) else role


def _layout(shape: Shape, placed: Sequence[Any], mesh: Shape) -> Layout | None:
    if ChunkedDim not in map(type, placed):
        return tuple(placed)
    layout, rest = [], list(shape)
    for placement, ranks in zip(placed, mesh, strict=True):
        if isinstance(placement, ChunkedDim):
            if rest[placement.dim] % ranks:
                return None
            rest[placement.dim] //= ranks
            placement = Shard(placement.dim, rest[placement.dim])
        layout.append(placement)
    return tuple(layout)


def strategy_for(node: Node, rule: Rule, picks: Sequence[Pick], mesh: Shape) -> Strategy | None:
    """None if the picks do not divide their factors, or collide on a dimension."""
    columns: list[list[Placement | ChunkedDim]] = []
    for pick, ranks in zip(picks, mesh, strict=True):
        if pick is None:
            columns.append([REPLICATE] * (len(node.operands) + len(node.results)))
            continue
        factor, block = rule.factors[pick[0]], pick[1]
        if factor.whole or ranks == 1 or (factor.size and (not block or factor.size % period_of(block, ranks))):
            return None
        if is_uneven(block) and not _takes_padding(node, rule, factor):
            return None
        columns.append([_place(role, block) for role in (*factor.operands, *factor.results)])
    layouts = []
    for value, placed in zip((*node.operands, *node.results), zip(*columns, strict=True), strict=True):
        layout = _layout(value.shape, placed, mesh)
        if layout is None or not is_valid(value.shape, layout, mesh) or len(set(layout).intersection(PENDING)) > 1:
            return None
        layouts.append(layout)
    strategy = Strategy(tuple(picks), tuple(layouts[: len(node.operands)]), tuple(layouts[len(node.operands) :]))
    if any(pick and is_uneven(pick[1]) for pick in picks) and not _can_emit(node, rule, strategy, mesh):
        return None
    return strategy


def _takes_padding(node: Node, rule: Rule, factor: Factor) -> bool:
    """Whether the factor can be split in blocks that are rounded up.

    A sum over it must come out right with the padding set to zero, so the op has to be linear in a padded operand.
    """
    if any(isinstance(role, Dim) and role.scale != 1 for role in (*factor.operands, *factor.results)):
        return False
    pending = set(factor.results).intersection(PENDING)
    if not pending or rule.zeros_add_nothing:
        return True
    padded = {i for i, role in enumerate(factor.operands) if isinstance(role, Dim)}
    zeroed = {i for i in padded if node.operands[i].dtype.is_floating_point}
    terms = zeroed | {i for i, role in enumerate(factor.operands) if role == SUM}
    groups = [{i for i, role in enumerate(other.operands) if role == SUM} for other in rule.factors if not other.size]
    return pending == {SUM} and any(group & zeroed and group <= terms for group in groups)


def _can_emit(node: Node, rule: Rule, strategy: Strategy, mesh: Shape) -> bool:
    """A rule that counts positions along a dimension refuses blocks that are rounded up there."""
    if rule.emit is None:
        return True
    try:
        emit(RankBuilder(node.results[0].device, mesh), node, rule, strategy, shards_of(node, strategy, mesh))
    except NotImplementedError:
        return False
    return True


def strategies(node: Node, rule: Rule, options: Sequence[Sequence[Option]], mesh: Shape) -> list[Strategy]:
    """Every valid way to give each axis one of its options. Axes that take the same option nest in mesh order."""
    found: dict[tuple[Pick, ...], Strategy | None] = {}
    for combination in itertools.product(*options):
        picks: list[Pick] = []
        rest: dict[Option, int] = {}
        for option, ranks in zip(combination, mesh, strict=True):
            if option is None:
                picks.append(None)
                continue
            if (block := block_of(rest.get(option, option[1]), ranks)) is None:
                break
            rest[option] = block
            picks.append((option[0], block))
        else:
            if tuple(picks) not in found:
                found[tuple(picks)] = strategy_for(node, rule, picks, mesh)
    return [strategy for strategy in found.values() if strategy is not None]


def strategy_following(node: Node, rule: Rule, operand: int, layout: Layout, mesh: Shape) -> Strategy:
    """The strategy that takes one operand as it lies, replicating along the axes where the rule cannot."""
    picks: list[Pick] = [None] * len(mesh)
    best = strategy_for(node, rule, picks, mesh)
    assert best is not None
    for axis, placement in enumerate(layout):
        for index, factor in enumerate(rule.factors if placement != REPLICATE else ()):
            role = factor.operands[operand]
            if isinstance(placement, Shard):
                if not isinstance(role, Dim) or role.dim != placement.dim or placement.block % role.scale:
                    continue
                pick = (index, placement.block // role.scale)
            elif role == placement and not factor.size:
                pick = (index, 0)
            else:
                continue
            if wider := strategy_for(node, rule, [*picks[:axis], pick, *picks[axis + 1 :]], mesh):
                best, picks[axis] = wider, pick
                break
    return best
