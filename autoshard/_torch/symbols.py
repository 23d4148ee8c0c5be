"""Torch's symbolic sizes: making them, reading what a trace assumed of them, and computing them in a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.utils._sympy.functions import FloorDiv as FloorDiv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class SymbolicSizes:
    """Torch's counterparts of some symbols of ours, in one fake mode. `examples` decide every branch on them."""

    def __init__(self, mode: Any, symbols: Sequence[sympy.Symbol], examples: Sequence[int]) -> None:
        self._env = mode.shape_env
        self._ours: dict[sympy.Symbol, sympy.Symbol] = {}
        self.numbers: dict[sympy.Symbol, torch.SymInt] = {}
        for symbol, example in zip(symbols, examples, strict=True):
            source = ConstantSource(str(symbol))
            theirs = self._env.create_symbol(example, source, DimDynamic.DYNAMIC)
            self._ours[theirs] = symbol
            self.numbers[symbol] = self._env.create_symintnode(theirs, hint=example, source=source)

    def number(self, expression: sympy.Expr) -> Any:
        """The SymInt for an expression in our symbols."""
        return sympy_interp(PythonReferenceAnalysis, self.numbers, expression)

    def expression(self, number: Any) -> sympy.Expr | None:
        """A symbolic number in our symbols, or None if it depends on a tensor's values."""
        found = self._env.simplify(number.node.expr)
        return found.xreplace(self._ours) if found.free_symbols <= self._ours.keys() else None

    def guards(self) -> list[sympy.Basic]:
        """What has been assumed of the symbols so far, apart from that each is at least 2."""
        found = [guard.expr for guard in self._env.guards]
        found += [sympy.Eq(symbol, other) for symbol, other in self._env.replacements.items()]
        return [guard.xreplace(self._ours) for guard in found if guard.free_symbols <= self._ours.keys()]


def add_arithmetic(graph: fx.Graph, symbols: Mapping[sympy.Symbol, fx.Node], expression: sympy.Expr) -> Any:
    """Append the ops that compute the expression from the nodes of its symbols."""
    tracer = fx.proxy.GraphAppendingTracer(graph)
    proxies = {symbol: fx.Proxy(node, tracer) for symbol, node in symbols.items()}
    result = sympy_interp(PythonReferenceAnalysis, proxies, expression)
    return result.node if isinstance(result, fx.Proxy) else result
