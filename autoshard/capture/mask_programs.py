"""Carries a long boolean attention mask as the vectors and the pointwise ops that make it.

Padding, packed documents and sliding windows are all of that kind. Memory is then linear in the length.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from autoshard.capture.bands import ORDERINGS, is_elementwise
from autoshard.capture.matching import Mismatch
from autoshard.graph.builder import Builder
from autoshard.graph.ir import Node, Value, is_free, live_nodes
from autoshard.graph.joint import Joint
from autoshard.graph.sizes import sizes_in
from autoshard.kernels import attention, row_program, tiled_attention
from autoshard.kernels.seeded import is_random

aten = torch.ops.aten
_QUERIES, _KEYS = 2, 3
Places = tuple[int | None, ...]  # for each dimension of a tensor, the mask's that it runs along; None if its size is 1


class _Structure(NamedTuple):
    """What attention gets in place of a mask, and the ops that make it."""

    arguments: tuple[Value, list[Value], str]
    triangular: bool
    nodes: list[Node]


class _MaskWalk:
    """Walks from a mask back to the tensors that do not vary with both the query and the key."""

    def __init__(self, mask: Node) -> None:
        self._outer, self._inner = Builder(mask.results[0].device), Builder(mask.results[0].device)
        self._outer.origin = mask.origin
        self._shape, self._sources = mask.results[0].shape, dict[Value, Value]()
        self._seen: dict[tuple[Value, Places], Value] = {}

    def structure(self, visible: Value) -> _Structure:
        result = self._visit(visible, tuple(range(4 - visible.ndim, 4)))
        sources, (queries, keys) = list(self._sources), self._shape[2:]
        program = row_program.write(self._inner.nodes, list(self._sources.values()), [result])
        lead = [next((value.shape[dim] for value in sources if value.shape[dim] != 1), 1) for dim in (0, 1)]
        like = visible.like((*lead, queries, 3), torch.int32)
        (spans,) = self._outer.add(tiled_attention.SPANS, (sources, program, queries, keys), {}, [like])
        triangular = any(getattr(node.target, "overloadpacket", None) in ORDERINGS for node in self._inner.nodes)
        return _Structure((spans, sources, program), triangular, self._outer.nodes)

    def _visit(self, value: Value, places: Sequence[int | None]) -> Value:
        places = tuple(None if size == 1 else place for size, place in zip(value.shape, places, strict=True))
        if (value, places) not in self._seen:
            self._seen[value, places] = self._read(value, places)
        return self._seen[value, places]

    def _read(self, value: Value, places: Places) -> Value:
        node = value.node
        if node is not None and is_free(value) and not sizes_in(node.args[1]):
            return self._source(self._outer.full(value.like(()), node.args[1]), ())
        if _QUERIES not in places or _KEYS not in places:
            return self._source(value, places)
        if node is None or is_random(node) or not node.operands:
            raise Mismatch
        source = node.operands[0]
        if node.target in (aten.expand.default, aten.clone.default):
            return self._visit(source, places[value.ndim - source.ndim :])
        if node.target is aten.permute.default:
            return self._visit(source, [places[node.args[1].index(dim)] for dim in range(source.ndim)])
        if node.target is aten.reshape.default and _long(source) == _long(value):
            taken = iter([place for place in places if place is not None])
            return self._visit(source, [None if size == 1 else next(taken) for size in source.shape])
        if node.target in (aten.tril.default, aten.triu.default) and places[-2:] == (_QUERIES, _KEYS):
            return self._triangle(node, self._visit(source, places))
        if (
            not is_elementwise(node)
            or node.slots
            or node.target.namespace != "aten"
            or node.target is aten.masked_fill.Tensor
        ):
            raise Mismatch
        args, kwargs = node.bind(self._visit(v, places[value.ndim - v.ndim :]) for v in node.operands)
        # A scalar tensor promotes dtypes otherwise than the four-dimensional one that takes its place.
        if sizes_in([args, kwargs]) or len({v.dtype for v in node.operands} - {torch.bool}) > 1:
            raise Mismatch
        return self._inner.add(node.target, args, kwargs, [value.like()])[0]

    def _source(self, value: Value, places: Places) -> Value:
        if value.ndim and value.device != self._outer.device:
            raise Mismatch
        if (along := [place for place in places if place is not None]) != sorted(along):
            order = sorted(range(value.ndim), key=lambda dim: places[dim] or 0)
            value, places = self._outer.permute(value, order), tuple(places[dim] for dim in order)
        shape = [value.shape[places.index(place)] if place in places else 1 for place in range(4)]
        value = self._outer.reshape(self._outer.to(value, self._outer.device), shape)
        return self._sources.setdefault(value, value.like())

    def _triangle(self, node: Node, source: Value) -> Value:
        diagonal, counts = node.argument("diagonal"), []
        for place, start in ((_KEYS, 0), (_QUERIES, diagonal)):
            like = Value((self._shape[place],), torch.int64, self._outer.device)
            (count,) = self._outer.add(aten.arange.default, like.shape, {"device": like.device}, [like])
            (count,) = self._outer.add(aten.add.Tensor, (count, start), {}, [like.like()])
            counts.append(self._source(count, (place,)))
        outside = aten.gt.Tensor if node.target is aten.tril.default else aten.lt.Tensor
        (cut,) = self._inner.add(outside, counts, {}, [source.like(dtype=torch.bool)])
        return self._inner.add(aten.masked_fill.Scalar, (source, cut, 0), {}, [source.like()])[0]


def _long(value: Value) -> list[int]:
    return [size for size in value.shape if size != 1]


def _structure(mask: Value) -> _Structure | None:
    """Capture has turned the model's booleans into a mask that is added to the scores."""
    if 1 in mask.shape[2:] or all(type(size) is int and size <= tiled_attention.SHORT for size in mask.shape[2:]):
        return None
    added = mask.node
    if added is not None and added.target is aten.reshape.default and _long(added.operands[0]) == _long(mask):
        added = added.operands[0].node
    if mask.node is None or added is None or added.target is not aten.where.self:
        return None
    visible = added.operands[0]
    if visible.shape != mask.shape[4 - visible.ndim :]:
        return None
    try:
        return _MaskWalk(mask.node).structure(visible)
    except Mismatch:
        return None


def carry_masks_as_programs(joint: Joint) -> None:
    structures: dict[Value, _Structure | None] = {}
    instead: dict[Node, list[Node]] = {}
    for node in joint.nodes:
        if node.target not in (attention.FORWARD, attention.BACKWARD) or node.argument("mask_kind") != "boolean":
            continue
        mask = node.argument("mask")
        if mask is None or node.argument("dropout_p") or node.argument("is_causal"):
            continue
        if mask not in structures:
            structures[mask] = _structure(mask)
        if (structure := structures[mask]) is not None:
            instead[mask.node] = [mask.node, *structure.nodes]
            target = tiled_attention.FORWARD if node.target is attention.FORWARD else tiled_attention.BACKWARD
            names = ("q", "k", "v") if node.target is attention.FORWARD else ("grad", "q", "k", "v", "out", "lse")
            args: tuple[Any, ...] = *map(node.argument, names), *structure.arguments, node.argument("scale")
            hints = {name: node.argument(name) for name in ("kernels", "training")}
            rest = node.results, node.slots, node.backward, node.origin
            instead[node] = [Node(target, (*args, structure.triangular), hints, *rest)]
    if instead:
        joint.nodes = live_nodes([new for node in joint.nodes for new in instead.get(node, [node])], joint.results())
