"""Finds out from a graph whether padding on the right can change what the model computes for the real positions.

A padded dimension is one whose size has a padded length's symbol. Each op along such a dimension must treat positions
one by one, look only at earlier ones, or reduce a tensor whose padding is neutral. To know the last, the analysis
follows each tensor's *fill*: the constant that it holds in the padding of a dimension, as a mask holds 0 there.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import sympy
import torch

from autoshard.capture.masks.bands import ORDERINGS, BandedMatrix, is_elementwise, run_on_cpu
from autoshard.capture.masks.constants import constant_subgraph, evaluate
from autoshard.graph.ir import Node, Value, is_free
from autoshard.graph.layout import MAX, MIN, PENDING
from autoshard.graph.sizes import Size, concrete, sizes_in
from autoshard.kernels import attention, mask_spans, tiled_attention
from autoshard.rules.analysis import GraphAnalysis
from autoshard.rules.rule import Dim, Factor

aten = torch.ops.aten
_HIDDEN = -1e4  # a score this low gives a position no weight
_KEYS = 2  # the dimension of the positions in attention's keys and values
_SOFTMAXES = (aten._softmax, aten._safe_softmax)
_LOOKUPS = (aten.index, aten.gather, aten.index_select)
_MOVES = (aten.reshape, aten.permute, aten.expand, aten.repeat, aten.select, aten.unbind, aten.slice, aten.split)
_MOVES += (aten.split_with_sizes, aten.cat, aten.stack)  # type: ignore[assignment]
_LOOK_BACK = (aten.cumsum, aten.cumprod, aten.cummax, aten.cummin, aten.logcumsumexp, aten.tril, aten.triu)
_POSITION_ARGUMENTS = {
    aten.select: "index",
    aten.select_scatter: "index",
    aten.slice: "start",
    aten.slice_scatter: "start",
}


class Leak(NamedTuple):
    """An op through which padding can reach a result."""

    node: Node
    deed: str
    counts_from_the_end: bool = False  # otherwise it takes the padding's values in, or its length


def find_leaks(
    analysis: GraphAnalysis, symbols: Collection[sympy.Symbol], values: Mapping[Value, Any]
) -> Iterator[Leak]:
    """`values` has what pads each input. Call this where a call's sizes are assumed."""
    flow = _PaddingFlow(analysis, set(symbols), values)
    for node in analysis.joint.nodes:
        if not node.backward:
            if (leak := flow.leak_in(node)) is not None:
                yield leak
            flow.note_fills(node)


def _family(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _axis(node: Node, value: Value) -> int:
    return node.argument("dim") % value.ndim  # type: ignore[no-any-return]


def _is_hidden(fill: Any) -> bool:
    return fill is not None and fill <= _HIDDEN


class _PaddingFlow:
    """Knows the fills of the values so far. A fill holds at the real positions of all other dimensions."""

    def __init__(self, analysis: GraphAnalysis, symbols: set[sympy.Symbol], values: Mapping[Value, Any]) -> None:
        self._rules = analysis.rules
        self._is_padded = functools.cache(
            lambda size: type(size) is Size and bool(size.expression.free_symbols & symbols)
        )
        self._least = functools.cache(self._lower_bound)
        self._longest = max(concrete(n) for value in values for n in value.shape if self._is_padded(n))
        self._fills = {(value, dim): fill for value, fill in values.items() for dim in self._dims(value)}
        self._arguments = {item.value for item in analysis.joint.inputs if item.kind == "argument"}
        self._users: dict[Value, list[Node]] = collections.defaultdict(list)  # in forward
        for node in analysis.joint.nodes:
            for operand in () if node.backward else node.operands:
                self._users[operand].append(node)
        scalars = [item for item in analysis.joint.inputs if item.tensor is not None and item.value.numel == 1]
        self._uniform = {item.value: item.tensor.item() for item in scalars}  # type: ignore[union-attr]

    def _dims(self, value: Value) -> list[int]:
        return [dim for dim, size in enumerate(value.shape) if self._is_padded(size)]

    def _fill(self, value: Value, dim: int) -> Any:
        return self._fills.get((value, dim), self._uniform.get(value))

    def _factor(self, node: Node, index: int, dim: int) -> Factor | None:
        """How the op can be split along a padded dimension of an operand."""
        factors = [factor for factor in self._rules[node].factors if self._is_padded(factor.size) and not factor.whole]
        return next((f for f in factors if isinstance(role := f.operands[index], Dim) and role.dim == dim), None)

    # Leaks

    def leak_in(self, node: Node) -> Leak | None:
        family = _family(node)
        position = node.argument(_POSITION_ARGUMENTS[family]) if family in _POSITION_ARGUMENTS else None
        if self._is_padded(position) or (
            family is aten.arange and len(node.args) > 1 and self._is_padded(node.args[0])
        ):
            return Leak(node, "counts positions from the end", True)
        numbers = node.args[1:] if is_elementwise(node) or family in (aten.full, aten.tril, aten.triu) else ()
        if any(self._is_padded(number) for number in numbers if type(number) is Size):
            return Leak(node, "computes with the padded length")
        for index, operand in enumerate(node.operands):
            for dim in self._dims(operand):
                if self._reads_from_the_end(node, index, dim):
                    return Leak(node, "counts positions from the end", True)
                if not self._ignores_padding(node, index, dim):
                    return Leak(node, "takes in all positions without a mask")
        return None

    def _reads_from_the_end(self, node: Node, index: int, dim: int) -> bool:
        family, operand = _family(node), node.operands[index]
        if index:
            return False
        if family in _POSITION_ARGUMENTS:
            return dim == _axis(node, operand) and (node.argument(_POSITION_ARGUMENTS[family]) or 0) < 0
        if family in (aten.flip, aten.roll):
            return dim in [other % operand.ndim for other in node.argument("dims") or range(operand.ndim)]
        if family in _LOOKUPS and (positions := self._positions(node, dim)) is not None:
            if family is aten.index:
                return self._is_given(positions) or self._least(positions) < 0
            return self._has_negative(positions)
        if family in (aten.split_with_sizes, aten.split) and dim == _axis(node, operand):
            return any(self._is_padded(piece.shape[dim]) for piece in node.results[:-1])
        return False

    def _positions(self, node: Node, dim: int) -> Value | None:
        """The indices with which an op looks up along that dimension of its first operand."""
        if _family(node) is aten.index:
            return node.args[1][dim] if dim < len(node.args[1]) else None  # type: ignore[no-any-return]
        return node.operands[1] if dim == _axis(node, node.operands[0]) else None

    def _is_given(self, positions: Value) -> bool:
        """Whether the indices come from an input, and so may be negative in any call."""
        node = positions.node
        if node is None:
            return positions in self._arguments and not self._dims(positions)
        return (is_elementwise(node) or _family(node) in _MOVES) and any(map(self._is_given, node.operands))

    def _lower_bound(self, positions: Value) -> float:
        """A lower bound on indices that are computed from the data, as `argmax(...) - 1` is.

        It follows their arithmetic back to an op such as `argmax`, which gives 0 or more. A row has a real position, so
        a count along a padded dimension is at least 1.
        """
        node = positions.node
        if positions in self._uniform:
            return self._uniform[positions]  # type: ignore[no-any-return]
        if constant_subgraph(positions) is not None:
            return -math.inf if self._has_negative(positions) else 0
        if node is None or positions.dtype == torch.bool:
            return 0
        family = _family(node)
        if family is aten.sum:
            return int(len(self._dims(node.operands[0])) > len(self._dims(positions)))
        if family is aten.cumsum:
            return int(bool(self._dims(node.operands[0])))
        if family in _MOVES:
            return min(map(self._least, node.operands))
        return self._elementwise_bound(node) if is_elementwise(node) else 0

    def _elementwise_bound(self, node: Node) -> float:
        family = _family(node)
        terms = [self._least(a) if isinstance(a, Value) else concrete(a) if type(a) is Size else a for a in node.args]
        if family is aten.sub:
            is_constant = not isinstance(node.args[1], Value) or node.args[1] in self._uniform
            return terms[0] - terms[1] if is_constant else -math.inf  # type: ignore[no-any-return]
        numbers = [term for term in terms if isinstance(term, int | float)]
        if family is aten.add:
            return sum(numbers)
        if family in (aten.maximum, aten.clamp_min) or (family is aten.clamp and node.argument("min") is not None):
            return max(numbers[:2])
        if family in (aten.remainder, aten.abs):
            return 0
        if family in (aten.neg, aten.rsub) or min(numbers) < 0:
            return -math.inf
        return numbers[0] if len(numbers) == 1 else 0

    def _is_trimmed(self, value: Value, dim: int, length: Any) -> bool:
        """Whether only its first `length` positions are ever read."""
        for user in self._users[value]:
            result = user.results[0]
            if _family(user) is aten.slice and _axis(user, value) == dim:
                if user.argument("start") or result.shape[dim] != length:
                    return False
            else:
                kept = [own for own, size in enumerate(result.shape) if size == value.shape[dim]]
                is_passed_on = is_elementwise(user) or _family(user) in (aten.permute, aten.reshape)
                if not (is_passed_on and len(kept) == 1 and self._is_trimmed(result, kept[0], length)):
                    return False
        return bool(self._users[value])

    def _has_negative(self, positions: Value) -> bool:
        if positions in self._uniform:
            return self._uniform[positions] < 0  # type: ignore[no-any-return]
        if (needed := constant_subgraph(positions)) is None:
            return False
        with torch.device("cpu"):
            known = evaluate(needed, positions)
        return isinstance(known, torch.Tensor) and bool((known < 0).any())

    def _ignores_padding(self, node: Node, index: int, dim: int) -> bool:
        family, operand = _family(node), node.operands[index]
        fill = self._fill(operand, dim)
        if is_elementwise(node) or family in _LOOK_BACK or family in _POSITION_ARGUMENTS or family in _LOOKUPS:
            return True
        if family is aten.cat and dim == _axis(node, node.results[0]):
            return self._keeps_its_place(node, index, dim)
        if family in _MOVES or node.target is mask_spans.SPANS:
            return True
        if family is aten.constant_pad_nd:
            widths = node.args[1][2 * (operand.ndim - 1 - dim) :][:2]
            return (
                not widths
                or not widths[1]
                or (type(widths[1]) is int and widths[1] < 0)
                or fill == node.argument("value")
            )
        if node.target in (attention.FORWARD, tiled_attention.FORWARD):
            return index not in (1, 2) or dim != _KEYS or self._hides_padded_keys(node)
        if family in _SOFTMAXES and dim == _axis(node, operand):
            return _is_hidden(fill)
        if family is aten.convolution and dim > 1 and not index and not node.argument("transposed"):
            padding, dilation = (
                node.argument(name)[min(dim - 2, len(node.argument(name)) - 1)] for name in ("padding", "dilation")
            )
            is_causal = padding == (node.operands[1].shape[dim] - 1) * dilation
            return (
                fill == 0 or not padding or (is_causal and self._is_trimmed(node.results[0], dim, operand.shape[dim]))
            )
        factor = self._factor(node, index, dim)
        pending = (
            {MAX} if family is aten.argmax and factor is None else set(factor.results if factor else ()) & set(PENDING)
        )
        if not pending:
            return factor is not None
        if MAX in pending:
            return _is_hidden(fill) or (fill is not None and fill <= 0 and not operand.dtype.is_floating_point)
        if MIN in pending:
            return fill is not None and (_is_hidden(-fill) or (operand.dtype == torch.bool and bool(fill)))
        assert factor is not None
        terms = [(v, role.dim) for v, role in zip(node.operands, factor.operands, strict=True) if isinstance(role, Dim)]
        terms = terms if self._rules[node].kind == "matmul" else terms[-1:]
        return family is not aten.mean and any(self._fill(*term) == 0 for term in terms)

    def _keeps_its_place(self, node: Node, index: int, dim: int) -> bool:
        """Whether what `cat` puts after an operand is as good as padding, or they are only stacks of flattened rows."""
        operand = node.operands[index]
        if concrete(operand.shape[dim]) >= 2 * self._longest:
            return True
        fill, later = self._fill(operand, dim), [value for value in node.operands[index + 1 :] if value.numel]
        return all(fill is not None and self._uniform.get(value) == fill for value in later)

    def _hides_padded_keys(self, node: Node) -> bool:
        if node.target is tiled_attention.FORWARD:
            return node.argument("triangular") or any(self._fill(source, 3) == 0 for source in node.argument("sources"))
        mask = node.argument("mask")
        return node.argument("is_causal") or (mask is not None and _is_hidden(self._fill(mask, mask.ndim - 1)))

    # Fills

    def note_fills(self, node: Node) -> None:
        family, result = _family(node), node.results[0]
        if is_free(result) and not sizes_in(node.args[1]):
            self._uniform[result] = node.args[1]
        elif node.operands and all(value in self._uniform for value in node.operands):
            known = [self._uniform[value] for value in node.operands]
            if family in _MOVES and len(set(known)) == 1:
                self._uniform.update(dict.fromkeys(node.results, known[0]))
            elif is_elementwise(node) and (fill := _elementwise_fill(node, known)) is not None:
                self._uniform[result] = fill
        for position, made in enumerate(node.results):
            for dim in self._dims(made):
                if (fill := self._fill_of(node, position, dim)) is not None:
                    self._fills[made, dim] = fill

    def _fill_of(self, node: Node, position: int, dim: int) -> Any:
        family, result = _family(node), node.results[position]
        if (
            family in (*ORDERINGS, aten.tril, aten.triu)
            and dim == result.ndim - 1
            and (fill := _above(result)) is not None
        ):
            return fill
        if is_elementwise(node):
            return _elementwise_fill(node, [self._fill(v, dim - result.ndim + v.ndim) for v in node.operands])
        if family in _SOFTMAXES and dim == _axis(node, result):
            return 0
        if family is aten.constant_pad_nd:
            return fill if (fill := self._fill(node.operands[0], dim)) == node.argument("value") else None
        if family is aten.slice and dim == _axis(node, result):
            source, start = node.operands[0], node.argument("start") or 0
            return self._fill(source, dim) if result.shape[dim] + start == source.shape[dim] else None
        if family is aten.cat and dim == _axis(node, result):
            fills = {
                self._fill(value, dim)
                for value in node.operands
                if value.ndim > dim and self._is_padded(value.shape[dim])
            }
            return fills.pop() if len(fills) == 1 else None
        if family is aten.index:
            return self._looked_up_fill(node, dim)
        if family not in _MOVES:
            return None
        fills = set()
        for index, operand in enumerate(node.operands):
            factors = {own: self._factor(node, index, own) for own in self._dims(operand)}
            leading = [own for own, f in factors.items() if f and getattr(f.results[position], "dim", None) == dim]
            if family is aten.reshape and len(factors) == len(self._dims(result)):
                leading = [list(factors)[self._dims(result).index(dim)]]
            fills.add(self._fill(operand, leading[0] if leading else -1))
        return fills.pop() if len(fills) == 1 else None

    def _looked_up_fill(self, node: Node, dim: int) -> Any:
        """For a mask that is indexed by ranges of positions, as Transformers builds its masks."""
        source, result = node.operands[0], node.results[0]
        for own in self._dims(source) if len(node.operands) == source.ndim + 1 else ():
            positions = node.operands[own + 1]
            if dim - result.ndim + positions.ndim == positions.counts_along:
                return self._fill(source, own)
        return None


def _above(matrix: Value) -> Any:
    """What a constant square matrix holds above its diagonal, which is where a real query meets a padded key."""
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2] or (needed := constant_subgraph(matrix)) is None:
        return None
    with torch.device("cpu"):
        form = evaluate(needed, matrix)
    return form.values[2].item() if isinstance(form, BandedMatrix) else None


def _elementwise_fill(node: Node, fills: list[Any]) -> Any:
    """The result for these values of the operands, some of which may be unknown."""
    family = _family(node)
    if None not in fills and len(node.results) == 1 and not sizes_in([node.args, node.kwargs]):
        scalars = [torch.tensor(fill, device="cpu").to(v.dtype) for fill, v in zip(fills, node.operands, strict=True)]
        return run_on_cpu(node, scalars).item()
    if family is aten.where and fills[0] is not None and len(fills) == 3:
        return fills[1 if fills[0] else 2]
    if family is aten.masked_fill and fills[1] is not None:
        return fills[0] if not fills[1] else fills[2] if len(fills) == 3 else node.args[2]
    if family in (aten.mul, aten.bitwise_and, aten.logical_and) and 0 in fills:
        return 0
    if family in (aten.bitwise_or, aten.logical_or) and True in fills and node.results[0].dtype == torch.bool:
        return True
    if family is aten.div and fills[0] == 0:
        return 0
    hiding = fills if family is aten.add else fills[:1] if family is aten.sub else []
    return next(filter(_is_hidden, hiding), None)
