"""Which dimensions of a call's tensors are symbolic: those that have been seen to change."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import sympy

from autoshard.capture.call import Argument, Call
from autoshard.errors import NotPlannableError
from autoshard.graph.layout import Shard
from autoshard.graph.sizes import Shape, Size, all_hold, size_hints, size_of, symbol

Shapes = tuple[Shape, ...]  # of the tensors that one rank passes
Dimension = tuple[int, int]  # a tensor's position among those, and one of its dimensions

_REMEMBERED = 32
_TRIES = 2  # one setback may come from a branch on one particular size
_LARGEST_UNIT = 256


@contextlib.contextmanager
def reporting_unsupported_sizes() -> Iterator[None]:
    """Raise NotPlannableError where a rule declines a case, or where code that needs an int is given a `Size`."""
    try:
        yield
    except (NotImplementedError, TypeError) as error:
        if isinstance(error, TypeError) and not re.search(r"(?<!torch\.)\bSize\b", str(error)):
            raise
        raise NotPlannableError(f"{type(error).__name__}: {error}") from error


class SharedSize(NamedTuple):
    """A shared size is the symbol of some dimensions. Their size is `unit` times its value."""

    dimensions: tuple[Dimension, ...]
    unit: int


class ShapePattern(NamedTuple):
    """A pattern gives the shapes that one trace is for: those of `example`, apart from the symbolic dimensions."""

    example: Shapes
    symbols: tuple[SharedSize, ...] = ()

    def at(self, sizes: Sequence[int]) -> Shapes:
        shapes = list(map(list, self.example))
        for (dimensions, unit), size in zip(self.symbols, sizes, strict=True):
            for tensor, dim in dimensions:
                shapes[tensor][dim] = unit * size
        return tuple(map(tuple, shapes))

    def match(self, shapes: Shapes) -> tuple[int, ...] | None:
        """The symbols' values, if it has such shapes. Sizes of 0 and 1 broadcast, so no symbol stands for them."""
        if list(map(len, shapes)) != list(map(len, self.example)):
            return None
        sizes = tuple(shapes[tensor][dim] // unit for ((tensor, dim), *_), unit in self.symbols)
        return sizes if min(sizes, default=2) >= 2 and self.at(sizes) == shapes else None

    def symbolic_shapes(self) -> Shapes:
        return self.at([size_of(symbol(number)) for number in range(len(self.symbols))])

    def generalise(self, call: Call, shapes: Shapes) -> Call:
        """The call, which was read from tensors of those shapes, with the symbols in place of their sizes."""
        arguments = map(_generalise, call.arguments, shapes, self.symbolic_shapes())
        return dataclasses.replace(call, arguments=tuple(arguments))


def _generalise(argument: Argument, given: Shape, symbolic: Shape) -> Argument:
    """Along a symbolic dimension, the whole size and each block are in proportion to what one rank passes."""

    def scaled(dim: int, size: int) -> int:
        return size * symbolic[dim] // given[dim] if isinstance(symbolic[dim], Size) else size

    return argument._replace(
        shape=tuple(scaled(dim, size) for dim, size in enumerate(argument.shape)),
        layout=tuple(Shard(p.dim, scaled(*p)) if isinstance(p, Shard) else p for p in argument.layout),
        rows=argument.rows and Shard(argument.rows.dim, scaled(*argument.rows)),
    )


class ShapeHistory:
    """Records the shapes for which one signature has needed programs, and how its symbolic traces have fared."""

    def __init__(self, fixed_rows: bool = False) -> None:
        """Microbatches need `fixed_rows`, since their count has to divide the rows."""
        self._fixed_rows = fixed_rows
        self._seen: deque[Shapes] = deque(maxlen=_REMEMBERED)
        self._specialised: Counter[Dimension] = Counter()
        self._units: dict[Dimension, int] = {}
        self._failures = 0
        self.loops = False  # whether each number of chunks of some size needs a trace of its own

    @property
    def has_given_up(self) -> bool:
        return self._failures >= _TRIES

    @property
    def fixes_a_size(self) -> bool:
        """Whether the model has repeatedly kept a size that changes from being symbolic."""
        return self.loops or self.has_given_up or any(count >= _TRIES for count in self._specialised.values())

    def note(self, shapes: Shapes) -> None:
        if shapes not in self._seen:
            self._seen.append(shapes)

    def note_failure(self) -> None:
        self._failures += 1

    def note_guards(self, pattern: ShapePattern, guards: Sequence[sympy.Basic]) -> bool:
        """Count the symbols that the model has turned into numbers, and say whether there are any."""
        equalities = [guard.args for guard in guards if isinstance(guard, sympy.Eq)]
        fixed = {side for sides in equalities if any(side.is_Integer for side in sides) for side in sides}
        found = [dimensions for number, (dimensions, _) in enumerate(pattern.symbols) if symbol(number) in fixed]
        for dimensions in found:
            self._specialised.update(dimensions)
        return bool(found)

    def note_units(self, pattern: ShapePattern, guards: Sequence[sympy.Basic]) -> None:
        """Find the sizes that the model takes only in multiples, as of a patch. A symbol then counts the patches."""
        sizes = pattern.match(pattern.example) or ()
        for number, (dimensions, unit) in enumerate(pattern.symbols):
            if (factor := _common_factor(sizes, number, guards)) > 1:
                self._units.update(dict.fromkeys(dimensions, unit * factor))

    def pattern_for(self, call: Call, shapes: Shapes) -> ShapePattern:
        """Dimensions that have always been equal share a symbol."""
        if self.has_given_up:
            return ShapePattern(shapes)
        batch = _batch_dimensions(call, shapes)
        groups: dict[tuple[int, ...] | None, list[Dimension]] = {}
        changed, fixed = set(), {None} if self._fixed_rows else set[Any]()
        of_batch = {tuple(seen[tensor][dim] for seen in (*self._seen, shapes)) for tensor, dim in batch}
        for tensor, shape in enumerate(shapes):
            for dim, size in enumerate(shape):
                sizes = tuple(seen[tensor][dim] for seen in (*self._seen, shapes))
                key = None if sizes in of_batch else sizes
                groups.setdefault(key, []).append((tensor, dim))
                if len(set(sizes)) > 1:
                    changed.add(key)
                if size < 2 or self._specialised[tensor, dim] >= _TRIES:
                    fixed.add(key)
        symbols = []
        for group in (group for key, group in groups.items() if key in changed - fixed):
            size = shapes[group[0][0]][group[0][1]]
            units = [_pieces(call.arguments[tensor], dim) for tensor, dim in group]
            units += [self._units[place] for place in group if place in self._units and not size % self._units[place]]
            if size >= 2 * (unit := math.lcm(*units)):
                symbols.append(SharedSize(tuple(group), unit))
        return ShapePattern(shapes, tuple(symbols))


def _common_factor(sizes: tuple[int, ...], number: int, guards: Sequence[sympy.Basic]) -> int:
    """That of a symbol's value and the nearest others at which the guards hold."""
    own, found = sizes[number], []
    for distance in range(1, min(own, _LARGEST_UNIT) + 1):
        for other in (own - distance, own + distance) if not own % distance else ():
            with size_hints((*sizes[:number], other, *sizes[number + 1 :])):
                if other >= 2 and all_hold(guards):
                    found.append(other)
        if found:
            return math.gcd(own, *found)
    return 1


def _batch_dimensions(call: Call, shapes: Shapes) -> set[Dimension]:
    """Those that must stay equal, since only their equal sizes say that some of them are the batch."""
    guessed = {shape[0] for argument, shape in zip(call.arguments, shapes, strict=True) if argument.guessed}
    joined = [(tensor, argument.rows) for tensor, argument in enumerate(call.arguments) if argument.rows]
    return {(tensor, rows.dim) for tensor, rows in joined if shapes[tensor][rows.dim] in guessed}


def _pieces(argument: Argument, dim: int) -> int:
    """A DTensor's size is the whole one, and stays a multiple of the pieces that it is cut into."""
    splits = [split for split in (*argument.layout, argument.rows) if isinstance(split, Shard) and split.dim == dim]
    return math.lcm(*(argument.shape[dim] // split.block for split in splits)) if argument.distributed else 1
