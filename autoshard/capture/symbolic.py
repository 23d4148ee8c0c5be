"""Between our sizes and torch's symbolic numbers, for the length of one trace."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import sympy
import torch

from autoshard._torch.symbols import SYMBOLIC, SymbolicSizes
from autoshard.graph.sizes import Shape, Size, hinted_sizes, is_uneven, map_sizes, size_of, sizes_in, symbol


class SizeSymbols:
    """Converts between our sizes and torch's SymInts, for the symbols that occur in some shapes."""

    def __init__(self, mode: Any, shapes: Iterable[Shape]) -> None:
        used = {item for size in sizes_in(list(shapes)) for item in size.expression.free_symbols}
        examples = {symbol(number): value for number, value in enumerate(hinted_sizes()) if symbol(number) in used}
        self.mode, self._theirs = mode, SymbolicSizes(mode, examples)

    def counter(self, values: range) -> Any:
        """The SymInt for a loop's counter, which is the symbol after those that are assumed."""
        return self._theirs.counter(symbol(len(hinted_sizes())), values)

    def carrier(self) -> list[torch.Tensor]:
        """An empty input with each symbol as a size of its own, from which the trace can compute any other."""
        sizes = list(self._theirs.numbers.values())
        return [torch.empty(0, *sizes, device="cpu")] if sizes else []

    def to_torch(self, item: Any) -> Any:
        """Nested sizes as SymInts."""
        return map_sizes(item, lambda size: self._theirs.number(size.expression))

    def from_torch(self, number: Any) -> Any:
        """A Size or a Python number. None for one that depends on a tensor's values, or is a condition."""
        if not isinstance(number, SYMBOLIC):
            return number
        expression = self._theirs.expression(number)
        if expression is None or (isinstance(number, torch.SymBool) and expression.free_symbols):
            return None
        size = size_of(expression)
        return float(size) if isinstance(number, torch.SymFloat) and type(size) is int else size

    def shape(self, tensor: torch.Tensor) -> Any:
        return tuple([size if type(size) is int else self.from_torch(size) for size in tensor.shape])

    def settled(self, item: Any) -> Any:
        """Nested sizes, as the graph spells them now that the model has fixed or equated some symbols."""

        def change(size: Size) -> Any:
            return size if is_uneven(size) else self.from_torch(self.to_torch(size))

        return map_sizes(item, change)

    def guards(self) -> list[sympy.Basic]:
        return self._theirs.guards()
