"""Splits each expert's hidden width, as tensor parallelism splits an MLP, by following the rules of its ops."""

from __future__ import annotations

import functools
from typing import NamedTuple

from autoshard.graph.ir import Node, Value, is_free
from autoshard.graph.layout import REPLICATE, SUM
from autoshard.graph.mixture import Mixture, is_grouped_product
from autoshard.kernels.row_program import ROWS
from autoshard.rules.registry import rule_for
from autoshard.rules.rule import Dim, Factor, Role


class HiddenWidthSplit(NamedTuple):
    """Describes the factor that splits every expert's hidden width, through all ops of a mixture."""

    size: int
    roles: dict[Value, Role]  # those that are missing are replicated
    picks: dict[Node, tuple[int, int]]  # each op's factor, and how many times larger its blocks are; 0 for a linear op


def _scaled(factor: Factor, times: int) -> list[Role]:
    return [Dim(r.dim, r.scale * times) if isinstance(r, Dim) else r for r in (*factor.operands, *factor.results)]


def _matching(node: Node, width: HiddenWidthSplit) -> tuple[int, int] | None:
    """The factor that splits one of the op's tensors as it is known to be split."""
    for index, factor in enumerate(rule_for(node).factors):
        for value, role in zip((*node.operands, *node.results), _scaled(factor, 1), strict=True):
            known = width.roles.get(value)
            if isinstance(role, Dim) and isinstance(known, Dim) and role.dim == known.dim and not factor.whole:
                times, rest = divmod(known.scale, role.scale)
                if not rest and not factor.size % (times * width.size):
                    return index, times
    return None


def _choose(node: Node, pick: tuple[int, int], width: HiddenWidthSplit) -> None:
    width.picks[node] = pick
    for value, role in zip(
        (*node.operands, *node.results), _scaled(rule_for(node).factors[pick[0]], pick[1]), strict=True
    ):
        if isinstance(role, Dim):
            width.roles.setdefault(value, role)


def _settle(node: Node, width: HiddenWidthSplit) -> bool:
    """Pass pending sums on, and say whether the op gets its tensors as it needs them."""
    factors, roles = rule_for(node).factors, width.roles
    if node not in width.picks:
        pending = [index for index, value in enumerate(node.operands) if roles.get(value) == SUM]
        linear = [i for i, f in enumerate(factors) if not f.size and all(f.operands[at] == SUM for at in pending)]
        if not pending or not linear:
            return roles.keys().isdisjoint((*node.operands, *node.results))
        width.picks[node] = linear[0], 0
    index, times = width.picks[node]
    wanted = _scaled(factors[index], times)
    for value, role in zip(node.results, wanted[len(node.operands) :], strict=True):
        roles.setdefault(value, role)
    pairs = zip((*node.operands, *node.results), wanted, strict=True)
    return all(roles.get(value, REPLICATE) == role or (role == SUM and value not in roles) for value, role in pairs)


@functools.lru_cache(maxsize=64)
def width_of(mixture: Mixture) -> HiddenWidthSplit | None:
    """It starts from the dimension that forward's last product sums over."""
    products = list(filter(is_grouped_product, mixture.forward.nodes))
    summed = [(i, f) for i, f in enumerate(rule_for(products[-1]).factors) if f.results == (SUM,) and f.size > 1]
    if len(products) < 2 or len(summed) != 1 or summed[0][1].size == ROWS:
        return None
    width = HiddenWidthSplit(summed[0][1].size, {}, {})
    _choose(products[-1], (summed[0][0], 1), width)
    nodes = [node for node in (*mixture.forward.nodes, *mixture.backward.nodes) if not is_free(node.results[0])]
    while found := [(node, pick) for node in nodes if node not in width.picks and (pick := _matching(node, width))]:
        for node, pick in found:
            _choose(node, pick, width)
    if not all(_settle(node, width) for node in nodes):
        return None
    splits_rows = any(isinstance(role, Dim) and value.shape[role.dim] == ROWS for value, role in width.roles.items())
    return None if splits_rows else width
