"""A sharding rule is data: the factors of an op, each of which is one way to use a mesh axis."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from autoshard.graph.builder import RankBuilder
from autoshard.graph.ir import KernelCost, Node, Value
from autoshard.graph.layout import REPLICATE, SUM, local_shape
from autoshard.graph.sizes import Shape, gcd, is_uneven
from autoshard.rules.emit_context import EmitContext, Strategy


class Dim(NamedTuple):
    """Locates a factor in a tensor: splitting the factor in blocks of b splits `dim` in blocks of `b * scale`."""

    dim: int
    scale: int = 1


@dataclass(frozen=True)
class ChunkedDim:
    """Cuts `dim` into one chunk for each rank, whatever the factor's block. Axes nest in mesh order."""

    dim: int


Role = Dim | ChunkedDim | str  # a dimension, REPLICATE, or a pending reduction


@dataclass(frozen=True)
class Factor:
    """A factor is one way to split an op along a mesh axis: what each operand must be, and each result then is.

    An axis of n ranks can split the factor in blocks of b if `n * b` divides `size`. Size 0 marks a factor that splits
    nothing and lets pending sums through a linear op. A `whole` factor is never split, and only says which dimensions
    correspond, so that the batch can be followed through the op.
    """

    size: int
    operands: tuple[Role, ...]
    results: tuple[Role, ...]
    whole: bool = False
    sequence: bool = False  # positions within a sample, worth splitting only on axes that do not split the batch
    causal: bool = field(default=False, repr=False)  # later positions take more work, so small blocks balance it
    own: bool = field(default=False, repr=False)  # only for the axes along which ranks compute on their own inputs


@dataclass(frozen=True)
class Rule:
    """A sharding rule says how one call can be split and what it costs. It may depend only on the call's signature."""

    factors: tuple[Factor, ...] = ()
    emit: Callable[[EmitContext], Any] | None = None  # builds a rank's ops; by default, the same call on the shards
    kind: str = "pointwise"  # as in `Op.kind`, or "view" for results that alias the first operand
    flops: int | None = None  # of the whole op; by default torch's formula, else one per element
    gathers_from: int | None = None  # an operand, such as an embedding table, of which only the result's worth is read
    random: bool = False  # for ops that draw random numbers but lack torch's tag for it
    by_rows: bool = False  # the batch axes must split the first factor, if there is one, and no other axis may
    zeros_add_nothing: bool = False  # where all operands are zero it adds nothing to a sum, though it is not linear
    fallback: bool = False  # no rule is known, so the op runs replicated
    private: int = 0  # how many of the last results only the op's twin reads. `emit` may give them any shape
    cost: Callable[[EmitContext], KernelCost | None] | None = None  # if an even share of `flops` is not the cost
    same_on_rows: bool = False  # whether, whatever `emit` makes of it, the op itself can run on a part of the rows

    @property
    def heavy(self) -> bool:
        return self.kind in ("matmul", "attention", "convolution")


def emit(builder: RankBuilder, node: Node, rule: Rule, strategy: Strategy, operands: Sequence[Value]) -> list[Value]:
    """Append this rank's part of the op, and return its shards of the results."""
    if rule.emit is not None and strategy.split_axes and not rule.by_rows:
        # Torch takes indices on the CPU for a tensor on a GPU, but not the masks that a rule derives from them.
        operands = [builder.to(value, node.results[0].device) if value.ndim else value for value in operands]
    ctx = EmitContext(builder, node, strategy, operands)
    for axis, pick in enumerate(strategy.picks):
        if pick and is_uneven(pick[1]) and SUM in rule.factors[pick[0]].results:
            ctx.zero_padding(axis)
    made = ctx.call() if rule.emit is None else rule.emit(ctx)
    results = [made] if isinstance(made, Value) else list(made)
    expected = ctx.results[: len(ctx.results) - rule.private]
    if [(v.shape, v.dtype) for v in results[: len(results) - rule.private]] != [(v.shape, v.dtype) for v in expected]:
        raise AssertionError(f"the rule for {node} made {results} under {strategy}, not {ctx.results}")
    return results


def shards_of(node: Node, strategy: Strategy, mesh: Shape) -> list[Value]:
    """Stand-ins for a rank's operands."""
    return [
        v.like(local_shape(v.shape, layout, mesh)) for v, layout in zip(node.operands, strategy.operands, strict=True)
    ]


def kernel_cost_of(node: Node, rule: Rule, strategy: Strategy, mesh: Shape, device_type: str) -> KernelCost | None:
    """At the sizes that are assumed, on that kind of device. A plan for GPUs may have been traced on a CPU."""
    if rule.cost is None:
        return None
    traced = node.results[0].device
    builder = RankBuilder(torch.device(device_type) if traced.type == "cpu" else traced, mesh)
    return rule.cost(EmitContext(builder, node, strategy, shards_of(node, strategy, mesh)))


Labels = Sequence[Hashable | None]


def labelled(
    node: Node,
    operands: Sequence[Labels],
    results: Sequence[Labels],
    *,
    whole: Collection[Hashable] = (),
    sequence: Collection[Hashable] = (),
    reduce: str = SUM,
    addends: Collection[int] = (),
    unaffected: Mapping[Hashable, Collection[int]] | None = None,
) -> tuple[Factor, ...]:
    """One factor for each label, given a label per dimension of each tensor. None marks a dimension that stays whole.

    A dimension of size 1 broadcasts. Other sizes may be multiples of each other, as query heads are of KV heads.
    A result without the label is pending under `reduce`, unless `unaffected` lists its index under the label. When a
    result is pending, the operands in `addends` that lack the label, such as a bias, must be pending too.
    """
    tensors = list(zip([*node.operands, *node.results], [*operands, *results], strict=True))
    places: dict[Hashable, dict[int, int]] = {}
    repeated = set()
    for index, (value, labels) in enumerate(tensors):
        for dim, (size, label) in enumerate(zip(value.shape, labels, strict=True)):
            if label is not None and size != 1 and places.setdefault(label, {}).setdefault(index, dim) != dim:
                repeated.add(label)
    factors = []
    for label, dims in places.items():
        sizes = {index: tensors[index][0].shape[dim] for index, dim in dims.items()}
        if label in repeated or not all(sizes.values()):
            continue
        size = gcd(*sizes.values())
        roles = {index: Dim(dim, sizes[index] // size) for index, dim in dims.items()}
        same = (unaffected or {}).get(label, ())
        outs = tuple(roles.get(len(operands) + i, REPLICATE if i in same else reduce) for i in range(len(results)))
        ins = tuple(roles.get(i, SUM if i in addends and SUM in outs else REPLICATE) for i in range(len(operands)))
        factors.append(Factor(size, ins, outs, label in whole, label in sequence))
    return tuple(factors)


def einsum(node: Node, equation: str, **options: Any) -> tuple[Factor, ...]:
    """`labelled`, written as in "...mk,kn->...mn". "_" is a dimension that stays whole; "..." broadcasts."""
    terms = [side.split(",") if side else [""] * count for side, count in _sides(node, equation)]
    operands, results = (
        [term_labels(term, value) for term, value in zip(side, values, strict=True)]
        for side, values in zip(terms, (node.operands, node.results), strict=True)
    )
    return labelled(node, operands, results, **options)


def _sides(node: Node, equation: str) -> list[tuple[str, int]]:
    left, right = equation.replace(" ", "").split("->")
    return [(left, len(node.operands)), (right, len(node.results))]


def term_labels(term: str, value: Value) -> Labels:
    head, dots, tail = term.partition("...")
    spread = range(len(head) + len(tail) - value.ndim, 0) if dots else ()
    return [None if label == "_" else label for label in (*head, *spread, *tail)]


def linear(node: Node, *groups: Collection[int]) -> tuple[Factor, ...]:
    """Factors that let pending sums through: one for each group of operands in which the op is jointly linear.

    A sum has one group with every operand, a product a group for each, and a quotient one with the numerator. A group
    is left out if the results lose range or precision, since rounding is not linear.
    """
    factors = []
    for group in groups:
        if all(_holds(result, node.operands[index]) for index in group for result in node.results):
            roles = tuple(SUM if index in group else REPLICATE for index in range(len(node.operands)))
            factors.append(Factor(0, roles, (SUM,) * len(node.results)))
    return tuple(factors)


def _holds(result: Value, operand: Value) -> bool:
    if operand.dtype.is_floating_point:
        return operand.dtype == result.dtype or (
            result.dtype.is_floating_point and result.dtype.itemsize > operand.dtype.itemsize
        )
    return operand.dtype.itemsize == 8 and (operand.dtype == result.dtype or result.dtype.is_floating_point)
