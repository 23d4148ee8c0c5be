"""Carries a boolean attention mask as the vectors and the pointwise ops that make it.

Padding, packed documents and sliding windows are all of that kind, and their memory is then linear in the length. Any
other mask is carried whole. Either way, attention chooses its kernels from the mask's values when it runs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from autoshard.capture.masks.bands import is_elementwise
from autoshard.capture.masks.patterns import MaskPattern, mask_pattern
from autoshard.capture.patterns.matching import PatternMismatch
from autoshard.graph.builder import GraphBuilder
from autoshard.graph.ir import Node, Value, is_free, live_nodes
from autoshard.graph.joint import JointGraph
from autoshard.graph.sizes import sizes_in
from autoshard.kernels import attention, mask_spans, row_program, tiled_attention
from autoshard.kernels.seeded import is_random

aten = torch.ops.aten
_QUERIES, _KEYS = 2, 3
Places = tuple[int | None, ...]  # for each dimension of a tensor, the mask's that it runs along; None if its size is 1


class _MaskProgram(NamedTuple):
    """Holds the arguments that attention gets in place of a mask, and the ops that make them."""

    arguments: tuple[Value, list[Value], str]
    pattern: MaskPattern
    nodes: list[Node]


class _MaskWalk:
    """Walks from a mask back to the tensors that do not vary with both the query and the key."""

    def __init__(self, visible: Value) -> None:
        self._outer, self._inner = GraphBuilder(visible.device), GraphBuilder(visible.device)
        if visible.node is not None:
            self._outer.origin, self._outer.backward = visible.node.origin, visible.node.backward
        self._visible, self._shape = visible, (1,) * (4 - visible.ndim) + visible.shape
        self._sources: dict[Value, Value] = {}  # each with the program's input for it
        self._seen: dict[tuple[Value, Places], Value] = {}

    def structure(self, decompose: bool) -> _MaskProgram:
        """Unless it is decomposed, the mask is its own only source."""
        visible, places = self._visible, tuple(range(4 - self._visible.ndim, 4))
        result = self._visit(visible, places) if decompose else self._source(visible, places)
        sources, (queries, keys) = list(self._sources), self._shape[2:]
        graph = row_program.RowGraph(live_nodes(self._inner.nodes, [result]), list(self._sources.values()), [result])
        program = row_program.write(graph)
        lead = [next((value.shape[dim] for value in sources if value.shape[dim] != 1), 1) for dim in (0, 1)]
        like = visible.like((*lead, queries, 3), torch.int32)
        (spans,) = self._outer.add(mask_spans.SPANS, (sources, program, queries, keys), {}, [like])
        pattern = mask_pattern(self._inner.nodes, self._sources, result)
        return _MaskProgram((spans, sources, program), pattern, self._outer.nodes)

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
            raise PatternMismatch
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
        if node.target is aten.index_select.default and places[node.args[1]] == _KEYS == places[-1]:
            return self._lookup(node, places)
        if (
            not is_elementwise(node)
            or node.slots
            or node.target.namespace != "aten"
            or node.target is aten.masked_fill.Tensor
        ):
            raise PatternMismatch
        args, kwargs = node.bind(self._visit(v, places[value.ndim - v.ndim :]) for v in node.operands)
        # A scalar tensor promotes dtypes otherwise than the four-dimensional one that takes its place.
        if sizes_in([args, kwargs]) or len({v.dtype for v in node.operands} - {torch.bool}) > 1:
            raise PatternMismatch
        return self._inner.add(node.target, args, kwargs, [value.like()])[0]

    def _source(self, value: Value, places: Places) -> Value:
        if value.ndim and value.device != self._outer.device:
            raise PatternMismatch
        if (along := [place for place in places if place is not None]) != sorted(along):
            order = sorted(range(value.ndim), key=lambda dim: places[dim] or 0)
            value, places = self._outer.permute(value, order), tuple(places[dim] for dim in order)
        shape = [value.shape[places.index(place)] if place in places else 1 for place in range(4)]
        value = self._outer.reshape(self._outer.to(value, self._outer.device), shape)
        return self._sources.setdefault(value, value.like())

    def _lookup(self, node: Node, places: Places) -> Value:
        """For a table with a row for each query, in which each key names a column. Flex attention's masks have such."""
        (table, columns), (result,) = node.operands, node.results
        if any(place not in (None, dim) for dim, place in enumerate(places, 4 - len(places))):
            raise PatternMismatch
        shape = (1,) * (4 - table.ndim) + table.shape
        table = self._outer.reshape(table, (*shape[:3], 1, shape[3]))
        own, index = self._sources.setdefault(table, table.like()), self._source(columns, (_KEYS,))
        (rows,) = self._inner.add(aten.squeeze.dim, (own, _KEYS), {}, [own.like(shape)])
        (index,) = self._inner.add(aten.flatten.using_ints, (index,), {}, [columns.like()])
        return self._inner.add(node.target, (rows, _KEYS, index), {}, [result.like()])[0]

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


def _booleans(mask: Value) -> Value | None:
    """The model's own mask, from which capture has made the one that is added to the scores."""
    added = mask.node
    if added is not None and added.target is aten.reshape.default and _long(added.operands[0]) == _long(mask):
        added = added.operands[0].node
    if added is None or added.target is not aten.where.self:
        return None
    visible = added.operands[0]
    return visible if visible.shape == mask.shape[4 - visible.ndim :] else None


def _structure(visible: Value) -> _MaskProgram:
    try:
        return _MaskWalk(visible).structure(decompose=True)
    except PatternMismatch:
        return _MaskWalk(visible).structure(decompose=False)


def _tiled(node: Node, structure: _MaskProgram) -> Node:
    is_forward, pattern = node.target is attention.FORWARD, structure.pattern
    tensors = map(node.argument, ("q", "k", "v") if is_forward else ("grad", "q", "k", "v", "out", "lse"))
    args = *tensors, *structure.arguments, node.argument("dropout_p"), node.argument("scale"), pattern.triangular
    hints = {name: node.argument(name) for name in ("kernels", "training")}
    hints |= {"window": pattern.window, "expects": pattern.expects}
    target = tiled_attention.FORWARD if is_forward else tiled_attention.BACKWARD
    return Node(target, args, hints, node.results, node.slots, node.backward, node.origin)


def carry_masks_as_programs(joint: JointGraph, is_part: bool) -> None:
    """A mask that is the same for all queries or for all keys is small, and stays an operand of plain attention.

    So does a whole mask that eager code passes to a single layer, since each layer would have to read it for itself.
    """
    is_layer = is_part and sum(node.target is attention.FORWARD for node in joint.nodes) == 1
    structures: dict[Value, _MaskProgram] = {}
    instead: dict[Node, Node] = {}
    for node in joint.nodes:
        if node.target not in (attention.FORWARD, attention.BACKWARD) or node.argument("mask_kind") != "boolean":
            continue
        mask = node.argument("mask")
        if mask is None or node.argument("is_causal") or 1 in mask.shape[2:] or 0 in node.argument("q").shape:
            continue
        if mask.numel and mask.device == joint.device and (visible := _booleans(mask)) is not None:
            if visible not in structures:
                structures[visible] = _structure(visible)
            if not is_layer or structures[visible].pattern.expects != "dense":
                instead[node] = _tiled(node, structures[visible])
    if not instead:
        return
    # Spans are made as soon as their mask would be, so that the host can read those of several masks together.
    after: dict[Node | None, list[Node]] = {}
    for visible, structure in structures.items():
        after.setdefault(visible.node, []).extend(structure.nodes)
    nodes = after.get(None, []) + [new for old in joint.nodes for new in (instead.get(old, old), *after.get(old, ()))]
    joint.nodes = live_nodes(nodes, joint.results())
    # Backward is split as forward is, so it needs the same spans on the host, and draws the same dropout.
    joint.twins |= {new: new.argument("lse").node for new in instead.values() if new.target is tiled_attention.BACKWARD}
