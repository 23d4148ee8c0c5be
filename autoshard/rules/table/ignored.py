"""Calls of ignored modules, which must see exactly this rank's rows."""

from __future__ import annotations

import json

from autoshard.graph.ir import Node
from autoshard.graph.layout import REPLICATE
from autoshard.kernels.ignored import BACKWARD, FORWARD, describe
from autoshard.rules.registry import rule
from autoshard.rules.rule import Dim, Factor, Rule


@rule(FORWARD, BACKWARD)
def ignored(node: Node) -> Rule:
    rows, *sides = json.loads(node.argument("rows") or "[0]")
    roles = [tuple(Dim(*place) if place else REPLICATE for place in side) for side in sides]
    factors = (Factor(rows, (REPLICATE, REPLICATE, *roles[0]), roles[1]),) if rows else ()
    return Rule(factors, lambda ctx: ctx.call(results=describe(ctx.results)), "other", by_rows=True)
