"""Matrices that are known by their structure, so that a mask of any size can be told without building it.

Each function gives an exact answer, or None where it cannot tell.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoshard.graph.ir import Node
from autoshard.graph.sizes import Shape

aten = torch.ops.aten
ORDERINGS = (aten.lt, aten.le, aten.gt, aten.ge)
_EQUALITIES = (aten.eq, aten.ne)
_LARGEST_TERM = 2**29  # so that no sum of them wraps round, even as int32


class BandedMatrix(NamedTuple):
    """Stands for equal matrices, at least 2 x 2, with one value below the diagonal, one on it and one above it."""

    values: Tensor  # those three


class OuterSum(NamedTuple):
    """Stands for equal integer matrices whose element (i, j) is `rows[i] + columns[j]`."""

    rows: Tensor
    columns: Tensor


StructuredTensor = Tensor | BandedMatrix | OuterSum


def compress(tensor: Tensor) -> Tensor:
    """Cut each dimension along which the tensor is constant to one element. Large tensors are not searched."""
    for dim in range(tensor.ndim):
        if tensor.shape[dim] > 1 and not tensor.stride(dim):
            tensor = tensor.narrow(dim, 0, 1)
    for dim in range(tensor.ndim):
        if tensor.shape[dim] > 1 and tensor.numel() < 2**24:
            first = tensor.narrow(dim, 0, 1)
            if torch.equal(first.expand_as(tensor), tensor):
                tensor = first
    return tensor


def is_elementwise(node: Node) -> bool:
    others = aten._to_copy.default, aten.masked_fill.Scalar, aten.masked_fill.Tensor
    return node.target in others or torch.Tag.pointwise in getattr(node.target, "tags", ())


def run_on_cpu(node: Node, operands: list[Any]) -> Any:
    args, kwargs = node.bind(operands)
    if "device" in kwargs:
        kwargs["device"] = "cpu"
    return node.target(*args, **kwargs)


def build(form: StructuredTensor, shape: Shape) -> Tensor:
    """The last two dimensions in full."""
    if isinstance(form, OuterSum):
        return form.rows[:, None] + form.columns
    if isinstance(form, BandedMatrix):
        rows, columns = torch.arange(shape[-2])[:, None], torch.arange(shape[-1])
        below, on, above = form.values
        return torch.where(columns < rows, below, torch.where(columns == rows, on, above))
    return form


def structure(node: Node, operands: list[StructuredTensor]) -> BandedMatrix | OuterSum | None:
    """The node's result, if it follows from the structure of its operands."""
    shape, family = node.results[0].shape, getattr(node.target, "overloadpacket", None)
    if node.slots is not None or not operands or len(shape) < 2 or min(shape[-2:]) < 2 or not all(shape):
        return None
    if family in (aten.tril, aten.triu):
        return _triangle(operands[0], family is aten.tril, node.argument("diagonal"))
    if not is_elementwise(node):
        return None if isinstance(operands[0], Tensor) else _moved(node, operands[0])
    if all(isinstance(operand, Tensor) for operand in operands) and not _vary_both_ways(operands):
        return None  # a vector is cheap as it is
    if family in (aten.add, aten.sub, *ORDERINGS, *_EQUALITIES) and (found := _of_sums(node, operands)) is not None:
        return found
    values = [_band_values(operand) for operand in operands]
    if any(item is None for item in values) or not any(isinstance(operand, BandedMatrix) for operand in operands):
        return None
    result = run_on_cpu(node, values)
    return BandedMatrix(result) if result.dtype == node.results[0].dtype else None


def _vary_both_ways(tensors: list[Any]) -> bool:
    return min(torch.broadcast_shapes((1, 1), *(compress(tensor).shape for tensor in tensors))[-2:]) > 1


def _band_values(form: StructuredTensor) -> Tensor | None:
    """A tensor without dimensions stays so, because that matters to type promotion."""
    if isinstance(form, BandedMatrix):
        return form.values
    if isinstance(form, OuterSum) or (single := compress(form)).numel() != 1:
        return None
    return single.reshape(1).repeat(3) if single.ndim else single


def _triangle(form: StructuredTensor, lower: bool, diagonal: int) -> BandedMatrix | None:
    values = _band_values(form)
    kept = {(True, -1): [0], (True, 0): [0, 1], (False, 0): [1, 2], (False, 1): [2]}.get((lower, diagonal))
    if values is None or kept is None:
        return None
    result = torch.zeros_like(values)
    result[kept] = values[kept]
    return BandedMatrix(result)


def _moved(node: Node, form: BandedMatrix | OuterSum) -> BandedMatrix | OuterSum | None:
    """Views that leave each matrix as it is, transpose it, or keep its top left corner."""
    before, after = node.operands[0].shape, node.results[0].shape
    if node.target in (aten.expand.default, aten.reshape.default):
        return form if before[-2:] == after[-2:] else None
    if node.target is aten.permute.default:
        last = len(after) - 1
        if list(node.args[1][-2:]) == [last, last - 1]:
            return (
                BandedMatrix(form.values.flip(0))
                if isinstance(form, BandedMatrix)
                else OuterSum(form.columns, form.rows)
            )
        return form if list(node.args[1][-2:]) == [last - 1, last] else None
    if node.target is aten.slice.Tensor:
        if node.argument("dim") % len(after) < len(after) - 2:
            return form
        if not node.argument("start") and node.argument("step") == 1:
            return (
                form if isinstance(form, BandedMatrix) else OuterSum(form.rows[: after[-2]], form.columns[: after[-1]])
            )
    return None


def _as_sum(item: Any, shape: Shape) -> OuterSum | None:
    if type(item) is int and abs(item) < _LARGEST_TERM:
        item = torch.tensor(item)
    if isinstance(item, Tensor) and item.dtype in (torch.int32, torch.int64):
        vector = compress(item).long()
        vector = vector[(None,) * (2 - vector.ndim)] if vector.ndim < 2 else vector
        rows, columns = (torch.zeros(size, dtype=torch.int64) for size in shape[-2:])
        if vector.numel() == vector.shape[-1]:
            item = OuterSum(rows, columns + vector.flatten())
        elif vector.numel() == vector.shape[-2]:
            item = OuterSum(rows + vector.flatten(), columns)
    if isinstance(item, OuterSum) and all(term.min() > -_LARGEST_TERM and term.max() < _LARGEST_TERM for term in item):
        return item
    return None


def _of_sums(node: Node, operands: list[StructuredTensor]) -> BandedMatrix | OuterSum | None:
    """The sum, the difference or the comparison of two integer operands."""
    if len(node.args) != 2 or node.kwargs:
        return None
    args, _ = node.bind(operands)
    left, right = (_as_sum(item, node.results[0].shape) for item in args)
    if left is None or right is None:
        return None
    family = node.target.overloadpacket
    if family is aten.add:
        return OuterSum(left.rows + right.rows, left.columns + right.columns)
    difference = OuterSum(left.rows - right.rows, left.columns - right.columns)
    return difference if family is aten.sub else _compared(family, difference)


def _compared(family: Any, difference: OuterSum) -> BandedMatrix | None:
    """Compares with zero. A band has one answer if its least and its greatest element agree on it."""
    answers = []
    for least, greatest in _ranges(difference):
        if family in _EQUALITIES and least != greatest and least <= 0 <= greatest:
            return None
        low, high = family(torch.tensor([least, greatest]), 0).tolist()
        if low != high:
            return None
        answers.append(low)
    return BandedMatrix(torch.tensor(answers))


def _ranges(matrix: OuterSum) -> list[tuple[int, int]]:
    """The least and the greatest element below the diagonal, on it and above it."""

    def below(rows: Tensor, columns: Tensor) -> tuple[int, int]:
        last = torch.arange(len(rows) - 1).clamp(max=len(columns) - 1)  # of the columns that count, from row 1 on
        least, greatest = rows[1:] + columns.cummin(0).values[last], rows[1:] + columns.cummax(0).values[last]
        return int(least.min()), int(greatest.max())

    side = min(map(len, matrix))
    diagonal = matrix.rows[:side] + matrix.columns[:side]
    return [below(*matrix), (int(diagonal.min()), int(diagonal.max())), below(matrix.columns, matrix.rows)]
