"""Sizes that change from call to call.

A `Size` is a whole number times some irreducible terms in the symbols n0, n1 and so on. It stands wherever an int can,
in shapes, arguments and layouts. Equality and divisibility go by the terms, so what they show holds for all values.
Order, and every count of bytes or of flops, goes by the values that `size_hints` has set, and must only guide choices.
A Size has no `__index__`, so code that would freeze it into a number fails.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import sympy

from autoshard._torch.symbols import FloorDiv

Shape = tuple[int, ...]  # any of them may be a Size
_assumed: contextvars.ContextVar[tuple[int, ...]] = contextvars.ContextVar("sizes", default=())


class CeilDiv(NamedTuple):
    """Represents one rank's part of a symbolic term. It is rounded up, so the last ranks may hold padding."""

    whole: sympy.Expr
    ranks: int


Term: TypeAlias = sympy.Expr | CeilDiv


@functools.total_ordering
@dataclass(frozen=True, slots=True, repr=False)
class Size:
    """A symbolic size is `coefficient` times the product of `terms`. A scalar that is no integer is one term."""

    coefficient: int
    terms: tuple[Term, ...]  # sorted

    @property
    def expression(self) -> sympy.Expr:
        factors = [FloorDiv(t.whole + t.ranks - 1, t.ranks) if isinstance(t, CeilDiv) else t for t in self.terms]
        return sympy.Mul(self.coefficient, *factors)

    def __mul__(self, other: Any) -> Any:
        if type(other) is int:
            return Size(self.coefficient * other, self.terms) if other else 0
        if type(other) is Size:
            return _product(self.coefficient * other.coefficient, self.terms + other.terms)
        return NotImplemented

    __rmul__ = __mul__

    def __floordiv__(self, other: Any) -> Any:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Any) -> Any:
        return _divide(other, self)[0]

    def __mod__(self, other: Any) -> Any:
        return _divide(self, other)[1]

    def __rmod__(self, other: Any) -> Any:
        return _divide(other, self)[1]

    def __add__(self, other: Any) -> Any:
        return size_of(self.expression + expression_of(other))

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __neg__(self) -> Size:
        return Size(-self.coefficient, self.terms)

    def __lt__(self, other: Any) -> bool:
        return concrete(self) < concrete(other)

    def __repr__(self) -> str:
        terms = [f"({term})" if isinstance(term, sympy.Add) else str(term) for term in self.terms]
        return "*".join(terms if self.coefficient == 1 else [str(self.coefficient), *terms])


def symbol(number: int) -> sympy.Symbol:
    return sympy.Symbol(f"n{number}", integer=True, positive=True)


def symbols_of(sizes: Iterable[Size]) -> dict[int, sympy.Symbol]:
    """Those that the sizes depend on, by number and in order."""
    found = {int(item.name[1:]): item for size in set(sizes) for item in size.expression.free_symbols}
    return dict(sorted(found.items()))


def expression_of(size: Any) -> sympy.Expr:
    return size.expression if type(size) is Size else sympy.sympify(size)


@functools.lru_cache(maxsize=4096, typed=True)
def size_of(expression: sympy.Expr) -> Any:
    """A Size, or a Python number if the expression has no symbol."""
    if not expression.free_symbols:
        return _python(expression)
    if not expression.is_integer:
        return Size(1, (expression,))
    coefficient, terms = 1, []
    for factor in sympy.Mul.make_args(sympy.factor(expression)):
        base, power = factor.as_base_exp()
        if factor.is_Integer:
            coefficient *= int(factor)
        elif base.is_integer and power.is_Integer and power > 0:
            terms += [base] * int(power)
        else:
            return Size(1, (expression,))
    sums = [index for index, term in enumerate(terms) if isinstance(term, sympy.Add)]
    if coefficient < 0 and sums:  # as in 100 - n0, whose term must be positive
        coefficient, terms[sums[0]] = -coefficient, -terms[sums[0]]
    return _product(coefficient, tuple(terms))


def _python(number: sympy.Basic) -> Any:
    if isinstance(number, sympy.logic.boolalg.BooleanAtom):
        return bool(number)
    return int(number) if number.is_Integer else float(number)


@functools.lru_cache(maxsize=4096)
def _product(coefficient: int, terms: tuple[Term, ...]) -> Any:
    return Size(coefficient, tuple(sorted(terms, key=str))) if terms else coefficient


def _parts(size: Any) -> tuple[int, Counter[Term]]:
    return (size.coefficient, Counter(size.terms)) if type(size) is Size else (size, Counter())


@functools.lru_cache(maxsize=16384)
def _divide(size: Any, divisor: Any) -> tuple[Any, Any]:
    (top, above), (bottom, below) = _parts(size), _parts(divisor)
    if not top:
        return 0, 0
    if top % bottom == 0 and below <= above:
        return _product(top // bottom, tuple((above - below).elements())), 0
    quotient = FloorDiv(expression_of(size), expression_of(divisor))
    # The remainder stays one term, so that it is never taken for 0.
    return size_of(quotient), Size(1, (expression_of(size) - quotient * expression_of(divisor),))


def gcd(*sizes: Any) -> Any:
    """The largest size that divides all of them, whatever the symbols' values."""
    if Size not in map(type, sizes):
        return math.gcd(*sizes)
    parts = [_parts(size) for size in sizes if size]
    shared = functools.reduce(Counter.__and__, (terms for _, terms in parts))
    return _product(math.gcd(*(coefficient for coefficient, _ in parts)), tuple(shared.elements()))


def lcm(first: Any, second: Any) -> Any:
    return first * second // gcd(first, second)


def block_of(period: Any, ranks: int) -> Any:
    """Each rank's part of a stretch of that length, or None if it cannot be shared out. A single term always can."""
    if not period % ranks:
        return period // ranks
    if type(period) is Size and period.coefficient == 1 and len(period.terms) == 1 and not is_uneven(period):
        return Size(1, (CeilDiv(period.terms[0], ranks),))
    return None


def period_of(block: Any, ranks: int) -> Any:
    """The inverse of `block_of`."""
    if type(block) is Size and block.coefficient == 1 and len(block.terms) == 1:
        term = block.terms[0]
        if isinstance(term, CeilDiv) and term.ranks == ranks:
            return Size(1, (term.whole,))
    return block * ranks


def is_uneven(size: Any) -> bool:
    """Whether it was rounded up."""
    return type(size) is Size and any(isinstance(term, CeilDiv) for term in size.terms)


def never_shrinks(size: Size) -> bool:
    """Whether it is sure to be at least as large when the symbols are larger."""

    def grows(term: sympy.Expr) -> bool:
        if term.is_Symbol or not term.free_symbols:
            return True
        if isinstance(term, FloorDiv):
            return grows(term.args[0]) and term.args[1].is_Integer and bool(term.args[1] > 0)
        if term.is_Mul or term.is_Pow:
            return all(grows(part) if part.free_symbols else part > 0 for part in term.args)
        return type(term).__name__ in ("Add", "Max", "Min") and all(map(grows, term.args))

    return grows(size.expression)


@contextlib.contextmanager
def size_hints(values: Sequence[int]) -> Iterator[None]:
    """Inside, the symbols have these values."""
    token = _assumed.set(tuple(values))
    try:
        yield
    finally:
        _assumed.reset(token)


def hinted_sizes() -> tuple[int, ...]:
    return _assumed.get()


def concrete(size: Any) -> Any:
    """The number that it is at the assumed values."""
    return _value_of(size, _assumed.get()) if type(size) is Size else size


def concrete_shape(shape: Shape) -> Shape:
    return tuple(map(concrete, shape))


@functools.lru_cache(maxsize=16384)
def _value_of(size: Size, values: tuple[int, ...]) -> Any:
    total = size.coefficient
    for term in size.terms:
        total *= -(-evaluate(term.whole, values) // term.ranks) if isinstance(term, CeilDiv) else evaluate(term, values)
    return total


@functools.lru_cache(maxsize=16384, typed=True)
def evaluate(expression: sympy.Basic, values: tuple[int, ...]) -> Any:
    """A term or a condition, at those values of the symbols."""
    return _python(expression.xreplace({symbol(number): sympy.Integer(n) for number, n in enumerate(values)}))


def all_hold(guards: Iterable[sympy.Basic]) -> bool:
    """Whether the conditions are true at the assumed values."""
    try:
        return all(evaluate(guard, _assumed.get()) is True for guard in guards)
    except (ArithmeticError, AssertionError, TypeError):  # such as a division by a size that would be 0
        return False


def map_sizes(item: Any, change: Callable[[Size], Any]) -> Any:
    """Nested tuples, lists and dicts, with each Size changed."""
    if type(item) is Size:
        return change(item)
    if isinstance(item, dict):
        return {key: map_sizes(value, change) for key, value in item.items()}
    if not isinstance(item, list | tuple):
        return item
    changed = [map_sizes(element, change) for element in item]
    if isinstance(item, list):
        return changed
    return type(item)(*changed) if hasattr(item, "_fields") else tuple(changed)


def sizes_in(item: Any) -> list[Size]:
    """Those in nested tuples, lists and dicts, in order."""
    if type(item) is Size:
        return [item]
    if not isinstance(item, dict | list | tuple):
        return []
    return [size for inner in (item.values() if isinstance(item, dict) else item) for size in sizes_in(inner)]
