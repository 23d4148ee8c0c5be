"""Drops attention masks that do not depend on any input and turn out to be causal, or to mask nothing.

Libraries build such masks when they are traced, because they cannot look at values. A mask would cost quadratic
memory, double the arithmetic, and rule out the fastest kernels.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from autoshard.capture.masks.bands import BandedMatrix, OuterSum, StructuredTensor, compress
from autoshard.capture.masks.constants import constant_subgraph, evaluate
from autoshard.graph.ir import Node, Value
from autoshard.graph.sizes import concrete_shape
from autoshard.kernels.attention import BACKWARD, FORWARD, without_mask

_MASKED = torch.finfo(torch.float16).min  # adding this or less leaves a key no weight; torch itself uses it for -inf


class DroppedMask(NamedTuple):
    """Records a mask that attention does without, and the ops that made it."""

    mask: Value
    nodes: list[Node]
    causal: bool  # or else it masked nothing

    def holds(self) -> bool:
        """Whether it is of the same kind at the sizes now assumed. A sliding window is causal only while it fits."""
        return is_causal(self.nodes, self.mask) is self.causal


def simplify_masks(nodes: list[Node]) -> tuple[list[Node], list[DroppedMask]]:
    learned = [node.argument("mask") for node in nodes if node.target is BACKWARD and node.argument("mask_grad")]
    verdicts: dict[Value, DroppedMask | None] = dict.fromkeys(learned)
    simplified = []
    for node in nodes:
        if (node.target is FORWARD or node.target is BACKWARD) and (mask := node.argument("mask")) is not None:
            if mask not in verdicts:
                verdicts[mask] = _dropped(mask)
            if (dropped := verdicts[mask]) is not None:
                args, hints = without_mask(node, dropped.causal)
                node = Node(node.target, args, hints, node.results, node.slots, node.backward, node.origin)
        simplified.append(node)
    return simplified, [dropped for dropped in verdicts.values() if dropped is not None]


def _dropped(mask: Value) -> DroppedMask | None:
    needed = constant_subgraph(mask)
    if needed is None or (causal := is_causal(needed, mask)) is None:
        return None
    return DroppedMask(mask, needed, causal)


def is_causal(needed: Sequence[Node], mask: Value) -> bool | None:
    """True for a causal mask, False for one that masks nothing, and None for any other. `needed` is its recipe."""
    with torch.device("cpu"):
        return _is_causal(evaluate(needed, mask), mask.like(concrete_shape(mask.shape)))


def _is_causal(form: StructuredTensor | None, mask: Value) -> bool | None:
    if form is None or isinstance(form, OuterSum) or not mask.dtype.is_floating_point:
        return None
    added = form.values if isinstance(form, BandedMatrix) else compress(form)
    if not added.any():
        return False
    if isinstance(form, BandedMatrix):
        later = torch.tensor([False, False, True])
    elif added.shape[2:] == mask.shape[2:] and min(mask.shape[2:]) > 1:  # so it is broadcast along neither
        later = torch.ones(mask.shape[2:], dtype=torch.bool).triu_(1)
    else:
        return None
    return True if torch.where(later, added <= _MASKED, added == 0).all() else None
