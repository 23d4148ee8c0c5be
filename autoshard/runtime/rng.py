"""Splits a random op alike in all the programs that may run it on the same shapes, so that one seed draws the same."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from autoshard.graph.ir import Node
from autoshard.graph.sizes import Shape, block_of, concrete, period_of, size_hints, sizes_in
from autoshard.plan.decisions import Decisions, Picks
from autoshard.rules.analysis import GraphAnalysis
from autoshard.rules.rule import Rule
from autoshard.runtime.signature import Signature
from autoshard.runtime.size_ranges import REACH


class _Drawn(NamedTuple):
    """Records how one plan split a random op, in numbers."""

    signature: Signature
    shapes: list[Shape] | None  # None if they change
    numel: int
    splits: list[tuple[int, int, int] | None]  # per axis: the factor, into how many stretches it is cut, and how long


class DrawSplits:
    """Remembers how earlier plans split random ops. Plans for one signature differ in sizes, and are independent."""

    def __init__(self, mesh: Shape) -> None:
        self._mesh = mesh
        self._drawn: dict[Any, list[_Drawn]] = {}

    def note(self, signature: Signature, analysis: GraphAnalysis, decisions: Decisions) -> None:
        picks = dict(zip(analysis.joint.nodes, decisions.picks, strict=True))
        with size_hints(decisions.sizes):
            for key, node in _random_ops(analysis):
                splits = []
                for pick, ranks in zip(picks[node], self._mesh, strict=False):
                    period = concrete(period_of(pick[1], ranks)) if pick else 0
                    size = concrete(analysis.rules[node].factors[pick[0]].size) if pick else 0
                    splits.append((pick[0], size // period, period) if pick and period else None)
                drawn = _Drawn(signature, _fixed_shapes(node), concrete(node.results[0].numel), splits)
                if drawn not in self._drawn.setdefault(key, []):
                    self._drawn[key].append(drawn)

    def pins(self, signature: Signature, analysis: GraphAnalysis) -> dict[Node, Picks]:
        """The picks that a new plan must keep to."""
        found = {}
        for key, node in _random_ops(analysis):
            drawn = _binding(self._drawn.get(key, []), signature, node)
            if drawn is not None and (picks := self._picks(drawn, analysis.rules[node])) is not None:
                found[node] = picks
        return found

    def _picks(self, drawn: _Drawn, rule: Rule) -> Picks | None:
        picks: list[tuple[int, int] | None] = []
        for split, ranks in zip(drawn.splits, self._mesh, strict=True):
            if split is None:
                picks.append(None)
                continue
            factor, stretches, period = split
            if factor >= len(rule.factors):
                return None
            size = rule.factors[factor].size
            if (block := block_of(period if size % stretches else size // stretches, ranks)) is None:
                return None
            picks.append((factor, block))
        return tuple(picks)


def _random_ops(analysis: GraphAnalysis) -> Iterator[tuple[Any, Node]]:
    """Each with a key that is the same at all sizes, and with and without gradients."""
    for node, number in analysis.draws.items():
        if not node.backward:
            yield (number, node.target, *[(v.ndim, v.dtype) for v in (*node.operands, *node.results)]), node


def _fixed_shapes(node: Node) -> list[Shape] | None:
    shapes = [value.shape for value in (*node.operands, *node.results)]
    return None if sizes_in(shapes) else shapes


def _binding(earlier: list[_Drawn], signature: Signature, node: Node) -> _Drawn | None:
    """That for the same shapes, or else the one that another signature most likely uses at these sizes."""
    shapes = _fixed_shapes(node)
    if same := [drawn for drawn in earlier if shapes is not None and drawn.shapes == shapes]:
        return same[0]
    others = [drawn for drawn in earlier if drawn.signature != signature and None in (drawn.shapes, shapes)]
    numel = concrete(node.results[0].numel)
    reaching = [drawn for drawn in others if drawn.shapes is None and numel <= REACH * drawn.numel]
    return next(iter(reaching or reversed(others)), None)
