"""What the ranks compare at a call and at its backward pass. No summary grows with the number of ranks."""

from __future__ import annotations

import enum
import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

from autoshard.runtime.dynamic_shapes import Shapes

Sizes = tuple[int, ...]  # the values of a program's symbols
_SAMPLE = 8


def stable_hash(item: object) -> int:
    """A hash of the item's `repr` that is the same in every process, and fits an int64."""
    return int.from_bytes(hashlib.blake2b(repr(item).encode(), digest_size=7).digest())


class Extremes(NamedTuple):
    """Extremes are the least and the greatest of the ranks' numbers."""

    least: int = 0
    most: int = 0

    @classmethod
    def of(cls, number: int) -> Extremes:
        return cls(number, number)

    @property
    def differ(self) -> bool:
        return self.least != self.most

    def merged(self, other: Extremes) -> Extremes:
        return Extremes(min(self.least, other.least), max(self.most, other.most))


class Flag(enum.IntFlag):
    """A flag is a fact about one rank's call that all ranks must act on together."""

    STEPPED = enum.auto()  # its optimizer has changed the shards since the last call
    NO_SYNC = enum.auto()
    STALE_WEIGHTS = enum.auto()  # a shard has changed since the weights that no_sync holds were gathered
    UNTRACEABLE = enum.auto()
    SPLIT = enum.auto()  # its program has been wrong for other ranks' sizes before, since forward branches on one
    ONLY_TOGETHER = enum.auto()  # it has failed to make a program of its own for the whole model
    CHANGED_BUFFERS = enum.auto()
    RECOMPUTE = enum.auto()  # it has no room to keep the call's activations
    MEASURE = enum.auto()  # it has run code whose memory has not been measured
    PICKLED_SHARDS = enum.auto()  # it has pickled a state dict since the last call
    LESS_ROOM = enum.auto()  # other models have come to take part of its default budget
    HAS_GRADIENTS = enum.auto()  # those of earlier calls, for which its plans have no room


class CallSummary(NamedTuple):
    """A call summary describes one rank's call of a model or a submodule, or, once merged, the calls of all ranks."""

    model: Extremes  # its number on the mesh
    programs: tuple[tuple[str, Sizes], ...]  # the digests of those that every rank can run, with the largest sizes
    on_any: int  # flags
    on_all: int
    kind: Extremes = Extremes()  # a hash of all that keeps calls from sharing a trace, such as a size of 1
    shapes: tuple[Shapes, Shapes] | None = None  # each size's least and greatest value, where batches are joined
    checked: Extremes = Extremes()  # a hash of the shared inputs that are being compared
    entry: Extremes = Extremes()  # the module that is called and the grad mode, where batches are not joined
    buffers: Extremes = Extremes()  # a hash of the buffers' shapes, where they are to be broadcast
    scale: int = 0  # the logarithm of the inputs' size, where eager code's memory is predicted from it

    def merged(self, other: CallSummary) -> CallSummary:
        theirs = dict(other.programs)
        programs = [(key, tuple(map(max, sizes, theirs[key]))) for key, sizes in self.programs if key in theirs]
        return CallSummary(
            self.model.merged(other.model),
            tuple(programs),
            self.on_any | other.on_any,
            self.on_all & other.on_all,
            self.kind.merged(other.kind),
            _merged_shapes(self.shapes, other.shapes),
            self.checked.merged(other.checked),
            self.entry.merged(other.entry),
            self.buffers.merged(other.buffers),
            max(self.scale, other.scale),
        )

    def any_has(self, flag: Flag) -> bool:
        return bool(self.on_any & flag.value)

    def all_have(self, flag: Flag) -> bool:
        return bool(self.on_all & flag.value)


def _merged_shapes(
    ours: tuple[Shapes, Shapes] | None, theirs: tuple[Shapes, Shapes] | None
) -> tuple[Shapes, Shapes] | None:
    """None unless the tensors can be paired up, dimension by dimension."""
    if ours is None or theirs is None or list(map(len, ours[0])) != list(map(len, theirs[0])):
        return None
    least = tuple(tuple(map(min, *pair)) for pair in zip(ours[0], theirs[0], strict=True))
    return least, tuple(tuple(map(max, *pair)) for pair in zip(ours[1], theirs[1], strict=True))


class ShapeSample(NamedTuple):
    """A sample has the ranks' distinct shapes, the largest first. Of very many, it keeps the largest and smallest."""

    calls: tuple[Shapes, ...]

    def merged(self, other: ShapeSample) -> ShapeSample:
        calls = sorted({*self.calls, *other.calls}, key=lambda call: (elements_in(call), call), reverse=True)
        del calls[_SAMPLE:-_SAMPLE]
        return ShapeSample(tuple(calls))


def elements_in(shapes: Sequence[Sequence[int]]) -> int:
    return sum(map(math.prod, shapes))


class BackwardSummary(NamedTuple):
    """A backward summary describes one rank's backward pass through a program, or, once merged, those of all ranks."""

    call: Extremes  # a hash of the program and its sizes
    defers: Extremes  # whether its reductions are put off, as under no_sync
    settles: Extremes  # whether it finishes those that earlier passes have put off
    outputs: int  # a bit for each output that has a gradient
    may_fail: bool = False  # whether the user's code runs after the graph has begun

    def merged(self, other: BackwardSummary) -> BackwardSummary:
        return BackwardSummary(
            self.call.merged(other.call),
            self.defers.merged(other.defers),
            self.settles.merged(other.settles),
            self.outputs | other.outputs,
            self.may_fail or other.may_fail,
        )
