"""Predicts from a mask's ops, without its values, which kernels will run it and how many keys a query sees.

The mask's program is run for one query in the middle of a long row, as if that row were one document without padding.
Only prices and the choice of splits depend on the answer.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autoshard.capture.masks.bands import ORDERINGS, run_on_cpu
from autoshard.graph.ir import Node, Value, is_free, live_nodes
from autoshard.kernels.mask_spans import is_dense

aten = torch.ops.aten
_QUERY = 2**17  # its position. A window that is wider than this counts as none
_KEEPING = (aten.reshape, aten.permute, aten.expand, aten.clone, aten._to_copy)
_UNIONS = (aten.bitwise_or, aten.logical_or)


class MaskPattern(NamedTuple):
    """Describes the pattern that an attention mask is expected to have, such as a triangle or a sliding window."""

    triangular: bool  # whether a query sees keys on only one side of itself
    window: int  # the most keys that a query sees, or 0 for no limit
    # "causal" for torch's causal kernel, "sequences" for the variable-length one, "tiles" for tiles under a mask, and
    # "dense" for one call under the whole mask.
    expects: str


def mask_pattern(nodes: Sequence[Node], sources: Mapping[Value, Value], mask: Value) -> MaskPattern:
    """`nodes` make the `mask`. `sources` maps the captured graph's values to the inputs of those nodes."""
    if any(is_dense(source.shape) for source in sources):
        return MaskPattern(False, 0, "dense")
    try:
        sample = _SampleRow(nodes, sources)
    except RuntimeError:  # an op that cannot take the stand-ins, such as a division by one that is zero
        return MaskPattern(False, 0, "tiles")
    seen = sample.tensors[mask].expand(1, 1, 1, 2 * _QUERY).flatten()
    keys = seen.nonzero().flatten().tolist()
    if not keys:
        return MaskPattern(False, 0, "tiles")
    is_window = not (seen[0] or seen[-1])
    triangular = keys[-1] <= _QUERY if is_window else bool(seen[0] != seen[-1])
    if len(keys) <= keys[-1] - keys[0] or (is_window and sample.has_extra_keys):
        return MaskPattern(triangular, 0, "tiles")
    is_causal = triangular and not (seen[-1] or sample.has_documents or sample.has_extra_keys)
    return MaskPattern(triangular, len(keys) if is_window else 0, "causal" if is_causal else "sequences")


def _family(node: Node) -> object:
    return getattr(node.target, "overloadpacket", None)


class _SampleRow:
    """Runs a mask's ops on stand-ins: positions for the vectors that are ordered, and ones for the others."""

    def __init__(self, nodes: Sequence[Node], sources: Mapping[Value, Value]) -> None:
        self.has_documents = False  # whether queries and keys are matched by a label
        self.has_extra_keys = False  # whether some are shown whatever their position, as a prefix or an image is
        compared = [value for node in nodes if _family(node) in ORDERINGS for value in node.operands]
        positions = {*compared, *(value for node in live_nodes(nodes, compared) for value in node.operands)}
        self.tensors = {own: _stand_in(source, own in positions) for source, own in sources.items()}
        self._ordered: set[Value] = set()  # the values that depend on an ordering of positions
        # These add no keys to a mask that they are joined with: constants, and the lists of a flex mask's blocks.
        self._neutral = {own for source, own in sources.items() if _fill(source) is not None}
        for node in nodes:
            self.tensors[node.results[0]] = self._run(node)
            if _family(node) in ORDERINGS or not self._ordered.isdisjoint(node.operands):
                self._ordered.add(node.results[0])

    def _run(self, node: Node) -> Tensor:
        family, ordered = _family(node), [value for value in node.operands if value in self._ordered]
        ones = torch.ones((), dtype=node.results[0].dtype, device="cpu")
        if family is aten.index_select:
            self._neutral.add(node.results[0])
            return ones
        if family in (aten.eq, aten.ne) and len(node.operands) == 2 and self._neutral.isdisjoint(node.operands):
            self.has_documents = True
            return ones if family is aten.eq else ~ones
        if family in _UNIONS and len(ordered) == 1:
            self.has_extra_keys |= self._neutral.isdisjoint(node.operands) and not self._hides(ordered[0])
            return self.tensors[ordered[0]]
        return run_on_cpu(node, [self.tensors[value] for value in node.operands])

    def _hides(self, value: Value) -> bool:
        """Whether the value marks the keys that are hidden, which the query's own is not among."""
        return not self.tensors[value].expand(1, 1, 1, 2 * _QUERY)[..., _QUERY].item()


def _behind_views(value: Value) -> Value:
    while value.node is not None and _family(value.node) in _KEEPING:
        value = value.node.operands[0]
    return value


def _fill(source: Value) -> float | None:
    base = _behind_views(source)
    return (
        base.node.args[1]
        if base.node is not None and is_free(base) and isinstance(base.node.args[1], int | float)
        else None
    )


def _stand_in(source: Value, is_position: bool) -> Tensor:
    fill, (queries, keys) = _fill(source), source.shape[2:4]
    if fill is not None or not is_position or source.dtype.itemsize < 4 or queries == keys == 1:
        return torch.full((1,) * source.ndim, 1 if fill is None else fill, dtype=source.dtype, device="cpu")
    offset, base = 1, _behind_views(source)
    while base.node is not None and _family(base.node) in (aten.add, aten.sub) and len(base.node.operands) == 1:
        if isinstance(term := base.node.args[1], int):
            offset += term if _family(base.node) is aten.add else -term
        base = _behind_views(base.node.operands[0])
    start, stop = (0, 2 * _QUERY) if queries == 1 else (_QUERY, _QUERY + 1)
    return torch.arange(start + offset, stop + offset, device="cpu").to(source.dtype).view(1, 1, 1, -1)
