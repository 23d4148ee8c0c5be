"""Sharding rules for users' own ops: a decorator that registers one, and a checker that verifies it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from autoshard._torch.decompositions import is_overload, overload_of
from autoshard.errors import AutoshardError, NotPlannableError
from autoshard.graph.ir import Node, Value
from autoshard.graph.layout import SUM
from autoshard.graph.sizes import hinted_sizes, size_hints
from autoshard.rules.oracle import SampleCall, check
from autoshard.rules.registry import rule, rule_for
from autoshard.rules.rule import Dim, Factor, Rule, einsum, linear, term_labels
from autoshard.rules.table.common import can_be_pending

_F = TypeVar("_F", bound=Callable[..., Any])
_EXTREMES = (2, 2**24)  # of a size that changes; a rule must be the same at both
_TERM = re.compile(r"[A-Za-z_]*(\.\.\.)?[A-Za-z_]*")


@dataclass(frozen=True)
class Annotation:
    """An annotation says how a custom op may be split. `register_rule` has an example.

    `equation` names each dimension of each tensor argument and result, as in "...k,kn->...n". The op can be split
    along any letter, and a result that lacks the letter is then the sum of the ranks' results. "_" and the letters in
    `whole` are never split. `linear` lists the tensor arguments, by position among the tensors, in which the op is
    linear: `(0, 1)` for a product, `((0, 1),)` for a sum. `flops` is the arithmetic of the whole call.
    """

    equation: str
    whole: str = ""
    linear: Sequence[int | Sequence[int]] = ()
    flops: int | None = None


def register_rule(op: Any) -> Callable[[_F], _F]:
    """Return a decorator that makes a function the sharding rule of `op`, a custom op or an op's overload.

    The function takes the op's arguments, with an object that has `shape`, `ndim` and `dtype` in place of each tensor.
    It returns an equation, an `Annotation`, or None for no rule. For example::

        @autoshard.register_rule(project)
        def _(x, weight):
            return autoshard.Annotation("...k,kn->...n", linear=(0, 1))
    """
    target = _overload(op)

    def register(function: _F) -> _F:
        rule(target)(lambda node: _annotated(node, function))
        return function

    return register


def check_rule(op: Any, /, *args: Any, **kwargs: Any) -> None:
    """Run `op(*args, **kwargs)` on simulated shards in every way that its rule allows, and raise if a result is wrong.

    It needs no process group. Sizes that are multiples of 12 reach every strategy. For example::

        autoshard.check_rule(project, torch.randn(12, 12), torch.randn(12, 12))
    """
    target = _overload(op)
    with torch.no_grad():
        try:
            example = SampleCall(target, args, kwargs)
        except Exception as error:
            raise AutoshardError(f"{target} fails on these arguments before any sharding: {error}") from error
        if (found := rule_for(example.node)).fallback:
            raise AutoshardError(f"{target} has no rule for these arguments. Give it one with register_rule.")
        if not check(example, found):
            raise AutoshardError(
                f"The rule for {target} splits nothing on {example.node.operands}, so nothing was checked. "
                "Use sizes above 1; multiples of 12 reach every strategy."
            )


def _overload(op: Any) -> Any:
    target = overload_of(op)
    if not is_overload(target):
        raise AutoshardError(
            f"{op!r} is not a single torch op. Pass what torch.library.custom_op returns, or an overload such as "
            "torch.ops.mylib.myop.default. A plain function needs no rule, because its ops are traced."
        )
    if target._schema.is_mutable or not target._schema.returns:
        raise AutoshardError(f"{target} changes its arguments or returns nothing. Make it return new tensors.")
    return target


def _annotated(node: Node, function: Callable[..., Any]) -> Rule | None:
    formals = node.target._schema.arguments
    args = [node.argument(formal.name) for formal in formals if not formal.kwarg_only]
    kwargs = {formal.name: node.argument(formal.name) for formal in formals if formal.kwarg_only}
    try:
        note = function(*args, **kwargs)
        for size in _EXTREMES if hinted_sizes() else ():
            with size_hints([size] * len(hinted_sizes())):
                if _without_flops(function(*args, **kwargs)) != _without_flops(note):
                    raise ValueError("it depends on how large a size is that changes between calls.")
        return None if note is None else _rule(node, Annotation(note) if isinstance(note, str) else note)
    except Exception as error:
        raise NotPlannableError(
            f"The rule for {node.target} does not fit the call {node.operands} -> {node.results}: {error}"
        ) from error


def _without_flops(note: Any) -> Any:
    return dataclasses.replace(note, flops=None) if isinstance(note, Annotation) else note


def _rule(node: Node, note: Any) -> Rule:
    if not isinstance(note, Annotation):
        raise TypeError(f"it returned {note!r}. Return an equation such as 'mk,kn->mn', an Annotation, or None.")
    _check_equation(node, note.equation)
    if unknown := set(note.whole) - set(note.equation):
        raise ValueError(f"`whole` names {sorted(unknown)}, which {note.equation!r} does not have.")
    groups = [(group,) if isinstance(group, int) else tuple(group) for group in note.linear]
    if not all(group and set(group) <= set(range(len(node.operands))) for group in groups):
        raise ValueError(f"`linear` is {note.linear}, but the tensor arguments are 0 to {len(node.operands) - 1}.")
    factors = [factor for factor in einsum(node, note.equation, whole=set(note.whole)) if _is_usable(node, factor)]
    return Rule((*factors, *linear(node, *groups)), kind="other", flops=note.flops)


def _is_usable(node: Node, factor: Factor) -> bool:
    """The op learns of a split only from its operands' shapes, and some types cannot be summed over ranks."""
    pending = [value for value, role in zip(node.results, factor.results, strict=True) if role == SUM]
    return any(isinstance(role, Dim) for role in factor.operands) and all(map(can_be_pending, pending))


def _check_equation(node: Node, equation: str) -> None:
    sides = equation.replace(" ", "").split("->")
    if len(sides) != 2:
        raise ValueError(f"{equation!r} needs one '->' between the arguments and the results.")
    sizes: dict[Any, int] = {}
    for side, values, noun in zip(sides, (node.operands, node.results), ("tensor arguments", "results"), strict=True):
        terms = side.split(",") if values or side else []
        if len(terms) != len(values):
            raise ValueError(f"{equation!r} has {len(terms)} terms for {len(values)} {noun}.")
        for term, value in zip(terms, values, strict=True):
            _check_term(term, value, sizes)


def _check_term(term: str, value: Value, sizes: dict[Any, int]) -> None:
    if not _TERM.fullmatch(term):
        raise ValueError(f"the term {term!r} may hold only letters, '_' and one '...'.")
    if len(labels := term_labels(term, value)) != value.ndim:
        raise ValueError(f"the term {term!r} does not have the {value.ndim} dimensions of {value}.")
    for label, size in zip(labels, value.shape, strict=True):
        if label is not None and size != 1 and sizes.setdefault(label, size) != size:
            name = label if isinstance(label, str) else "..."
            raise ValueError(f"{name!r} stands for both {sizes[label]} and {size}. Use another letter, or '_'.")
