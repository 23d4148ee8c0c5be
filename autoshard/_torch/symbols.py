"""Torch's symbolic sizes: making them, reading what a trace assumed of them, and computing them in a graph."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import sympy
import torch
from torch import fx
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.utils._sympy.functions import FloorDiv as FloorDiv
from torch.utils._sympy.functions import Mod, PythonMod
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from autoshard._torch.overrides import whole_tensors

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def is_changing(number: Any) -> bool:
    """Whether it is a symbolic number that follows from sizes, and not from a tensor's values."""
    return isinstance(number, SYMBOLIC) and number.node.has_hint()


def example_of(number: Any) -> Any:
    """What a symbolic number is in the example. Nothing is assumed of it by asking."""
    return number.node.hint if is_changing(number) else number


@contextlib.contextmanager
def remembered_arithmetic() -> Iterator[None]:
    """For one trace. Torch works out the same few strides and storage sizes anew for every tensor."""
    results: dict[tuple[Any, ...], SymNode] = {}

    def remembering(operation: Callable[[SymNode, SymNode], SymNode]) -> Callable[[SymNode, SymNode], SymNode]:
        def operate(left: SymNode, right: SymNode) -> SymNode:
            if type(right) is not SymNode or type(left._hint) is not int or type(right._hint) is not int:
                return operation(left, right)
            key = operation, left._expr, right._expr, id(left.shape_env), get_proxy_mode()
            if key not in results:
                results[key] = operation(left, right)
            return results[key]

        return operate

    with contextlib.ExitStack() as stack:
        for name in ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge", "sym_max"):
            stack.enter_context(mock.patch.object(SymNode, name, remembering(getattr(SymNode, name))))
        yield


@contextlib.contextmanager
def whole_chunks() -> Iterator[None]:
    """For one trace. Spells the padding `-n % c`, or `(c - n % c) % c`, as `c * ceil(n / c) - n`.

    Torch then knows that the padded length is a multiple of c, and that each of its chunks has a fixed size.
    """
    modulo = SymNode.mod

    def mod(left: SymNode, right: SymNode) -> SymNode:
        result, chunk = modulo(left, right), getattr(right, "expr", None)
        if isinstance(chunk, sympy.Integer) and chunk > 0 and isinstance(result.expr, Mod | PythonMod):
            constant, length = (-left.expr).as_coeff_Add()
            if isinstance(length, Mod | PythonMod) and length.args[1] == chunk:
                length = length.args[0]
            if length.is_positive and not constant % chunk:
                result._expr = chunk * FloorDiv(length + chunk - 1, chunk) - length
        return result

    with mock.patch.object(SymNode, "mod", mod):
        yield


def unguarded_pooling() -> contextlib.AbstractContextManager[Any]:
    """Torch 2.11 guards on a remainder in pooling's sizes, so odd and even sizes would be traced and compiled apart."""
    return mock.patch.object(torch._meta_registrations, "div_rtn", operator.floordiv)


def _rounding(function: Callable[[Any], int]) -> Any:
    def rounded(number: Any, dtype: torch.dtype) -> Any:
        if isinstance(number, fx.Proxy):
            return number.tracer.create_proxy("call_function", function, (number,), {})
        return function(number)

    return staticmethod(rounded)


class _Arithmetic(PythonReferenceAnalysis):
    """Also for the quotients and roundings of interpolation, which torch's own cannot apply to a graph's nodes."""

    int_truediv = staticmethod(operator.truediv)
    trunc_to_int, round_to_int = _rounding(math.trunc), _rounding(round)
    floor_to_int, ceil_to_int = _rounding(math.floor), _rounding(math.ceil)


class SymbolicSizes:
    """Torch's counterparts of some symbols of ours, in one fake mode. `examples` decide every branch on them."""

    def __init__(self, mode: Any, examples: Mapping[sympy.Symbol, int]) -> None:
        self._env = mode.shape_env
        self._ours: dict[sympy.Symbol, sympy.Symbol] = {}
        self._fixed = [sympy.Eq(symbol, example) for symbol, example in examples.items() if example < 2]
        self.numbers: dict[sympy.Symbol, Any] = dict(examples)  # torch has no symbols for sizes of 0 and 1
        for symbol, example in examples.items():
            if example >= 2:
                source = ConstantSource(str(symbol))
                theirs = self._env.create_symbol(example, source, DimDynamic.DYNAMIC)
                self._ours[theirs] = symbol
                self.numbers[symbol] = self._env.create_symintnode(theirs, hint=example, source=source)
        self._expressions: dict[sympy.Basic, sympy.Expr | None] = {}
        self._counters: dict[sympy.Symbol, range] = {}

    def counter(self, symbol: sympy.Symbol, values: range) -> Any:
        """A SymInt that stands for each of these values in turn. A guard on it becomes one guard for each."""
        example, source = values[len(values) // 2], ConstantSource(f"counter{len(self._counters)}")
        theirs = self._env.create_symbol(example, source, DimDynamic.DYNAMIC)
        self._ours[theirs], self._counters[theirs] = symbol, values
        return self._env.create_symintnode(theirs, hint=example, source=source)

    def number(self, expression: sympy.Expr) -> Any:
        """The SymInt for an expression in our symbols."""
        return sympy_interp(_Arithmetic, self.numbers, expression)

    def expression(self, number: Any) -> sympy.Expr | None:
        """A symbolic number in our symbols, or None if it depends on a tensor's values. Ask once the trace is over."""
        theirs = number.node.expr
        if theirs not in self._expressions:
            found = self._env.simplify(theirs)
            self._expressions[theirs] = found.xreplace(self._ours) if found.free_symbols <= self._ours.keys() else None
        return self._expressions[theirs]

    def guards(self) -> list[sympy.Basic]:
        """What has been assumed of the symbols so far, apart from that each is at least 2."""
        found = [guard.expr for guard in self._env.guards]
        found += [sympy.Eq(symbol, other, evaluate=False) for symbol, other in self._env.replacements.items()]
        for counter, values in self._counters.items():
            counted = [guard for guard in found if counter in guard.free_symbols]
            found = [guard for guard in found if counter not in guard.free_symbols]
            found += {guard.xreplace({counter: sympy.Integer(value)}): None for guard in counted for value in values}
        found = [guard.xreplace(self._ours) for guard in found if guard.free_symbols <= self._ours.keys()]
        return [guard for guard in dict.fromkeys(self._fixed + found) if guard is not sympy.true]


@whole_tensors()  # a proxy records torch.sym_float and the like through __torch_function__
def add_arithmetic(graph: fx.Graph, symbols: Mapping[sympy.Symbol, fx.Node], expression: sympy.Expr) -> Any:
    """Append the ops that compute the expression from the nodes of its symbols."""
    tracer = fx.proxy.GraphAppendingTracer(graph)
    proxies = {symbol: fx.Proxy(node, tracer) for symbol, node in symbols.items()}
    result = sympy_interp(_Arithmetic, proxies, expression)
    return result.node if isinstance(result, fx.Proxy) else result
