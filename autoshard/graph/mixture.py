"""The ops that a layer of experts runs on its sorted rows, in both passes. Captured graphs hold them as one op each."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from autoshard.graph.ir import KernelCost, Node, Value

TOKEN, SLOT, EXPERT = "token", "slot", "expert"  # what a tensor has a row for. A slot is a token at one of its experts
_GROUPED = {
    *("aten._grouped_mm.default", "autoshard.grouped_mm_backward.default"),
    *("transformers.grouped_mm_fallback.default", "transformers.grouped_mm_fallback_backward.default"),
}


def is_grouped_product(node: Node) -> bool:
    """Torch's, or one of those that stand in for it, with offsets that cut the rows."""
    return str(node.target) in _GROUPED and node.argument("offs") is not None


def with_expert_loop(cost: KernelCost, products: Sequence[Node], experts: int) -> KernelCost:
    """Add to an op's cost what its grouped products launch if they loop over that many experts."""
    # A backward op makes the gradients of both matrices, with a product for each.
    count = experts * sum(len(node.results) for node in products)
    is_torchs = all(node.target is torch.ops.aten._grouped_mm.default for node in products)
    is_bfloat16 = all(node.operands[0].dtype == torch.bfloat16 for node in products)
    return cost._replace(expert_products=count, has_grouped_kernel=is_torchs and is_bfloat16)


class StrayKeys(NamedTuple):
    """Says what a layer does with keys that are not the number of one of its experts. None means there are no such.

    Any other key below the first expert counts as that expert, and any other above the last as the last.
    """

    no_expert_above: int | None = None  # these rows sort last, and the grouped products skip them
    invalid_below: int | None = None
    invalid_above: int | None = None

    @property
    def may_be_invalid(self) -> bool:
        return self.invalid_below is not None or self.invalid_above is not None


class MixturePass(NamedTuple):
    """Holds the forward or the backward ops of a `Mixture`. Each operand and result comes with its kind."""

    nodes: list[Node]
    operands: list[tuple[Value, str]]
    results: list[tuple[Value, str]]


@dataclass(eq=False, repr=False)
class Mixture:
    """A mixture holds the ops that a layer of experts runs on its sorted rows, in both passes.

    Its values are its own, with a stand-in for the number of rows, so one serves all sizes and all layers.
    """

    experts: Value  # of the sorted rows
    offsets: Value
    zeros: list[Value]  # the filled tensors that have an entry for each expert
    forward: MixturePass
    backward: MixturePass  # its operands begin with forward's
    per_token: int  # slots
    across_own: bool  # whether ranks that compute on their own inputs may split the experts
    stray_keys: StrayKeys | None  # None if the graph proves that every key is an expert
    name: str  # equal for those that compute the same

    def __repr__(self) -> str:
        return self.name

    @functools.cached_property
    def split(self) -> tuple[list[Value], list[Node]]:
        """The rows that forward keeps, which are its operands and products, and the ops that backward redoes."""
        operands = dict(self.forward.operands)
        kept: dict[Value, None] = {}
        redone: set[Node] = set()
        forward = set(self.forward.nodes)
        stack = [value for node in self.backward.nodes for value in node.operands]
        while stack:
            value = stack.pop()
            if value.node in forward and not is_grouped_product(value.node):
                stack += value.node.operands if value.node not in redone else []
                redone.add(value.node)
            elif value.node in forward or operands.get(value, EXPERT) != EXPERT:
                kept[value] = None
        return list(kept), [node for node in self.forward.nodes if node in redone]
