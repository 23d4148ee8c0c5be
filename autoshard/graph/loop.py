"""A loop as data: a body of ops that runs many times, and the parts of whole tensors that it reads and writes."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import NamedTuple

from autoshard.graph.ir import Node, Value
from autoshard.graph.sizes import hinted_sizes, size_hints

FIRST_COUNT = 2  # where a loop's counter starts, because torch takes a symbolic size to be at least 2


class Affine(NamedTuple):
    """Represents an integer that changes by the same amount in each iteration."""

    slope: int
    intercept: int

    def at(self, counter: int) -> int:
        return self.slope * counter + self.intercept


class WindowPart(NamedTuple):
    """Selects consecutive positions along one dimension. Without a length it is one index, and drops the dimension."""

    dim: int
    start: Affine
    length: Affine | None = None


Window = tuple[
    WindowPart, ...
]  # a part of a tensor that moves with the counter, by ascending dimension; () is all of it


class WindowAccess(NamedTuple):
    """Ties a value of the body to a window of one of the loop's operands or results."""

    array: Value
    window: Window
    value: Value
    adds: bool = False  # whether a write adds to what the window holds, instead of replacing it


@dataclass(eq=False)
class Loop:
    """A loop runs one body many times: each iteration takes its `reads`, runs the `nodes`, and makes its `writes`.

    All writes go to `results`. A result starts as a copy of its `initial` operand, or as zeros. State that passes from
    one iteration to the next is a result that is both read and written. Sizes in the body may depend on the counter,
    which is the size symbol numbered `symbol`.
    """

    counters: range
    symbol: int
    operands: list[Value]
    results: list[Value]
    initial: dict[Value, Value]
    reads: list[WindowAccess]
    nodes: list[Node]
    writes: list[WindowAccess]

    def iteration(self, counter: int) -> contextlib.AbstractContextManager[None]:
        """Inside, the body's sizes are those of that iteration."""
        return size_hints((*hinted_sizes()[: self.symbol], counter))


def kept_dims(ndim: int, window: Window) -> list[tuple[int, int]]:
    """The dimensions that a window takes whole, each by its number in the tensor and by its number in the window."""
    dropped = [part.dim for part in window if part.length is None]
    moving = {part.dim for part in window}
    return [(dim, dim - sum(other < dim for other in dropped)) for dim in range(ndim) if dim not in moving]


def _bounds(window: Window, dim: int, counter: int) -> tuple[int, float]:
    for part in window:
        if part.dim == dim:
            start = part.start.at(counter)
            return start, start + (1 if part.length is None else part.length.at(counter))
    return 0, float("inf")


def are_disjoint(first: Window, second: Window, counters: list[tuple[int, int]]) -> bool:
    """Whether, along some dimension, one window lies before the other at all these pairs of their counters.

    Windows move linearly, so the corners of a set of pairs stand for the whole set.
    """
    for part in first:
        bounds = [(_bounds(first, part.dim, a), _bounds(second, part.dim, b)) for a, b in counters]
        if all(one[1] <= other[0] for one, other in bounds) or all(other[1] <= one[0] for one, other in bounds):
            return True
    return False
