"""The order in which earlier passes gathered weights and reduced gradients, which later passes repeat.

A pass is cut into segments at the points where all ranks must agree, such as the call of a submodule's program. Each
segment has a list of collectives. Every rank issues all of them in order, also those that its own code does not need,
so they match without a word between the ranks.
"""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Sequence
from typing import Any, NamedTuple

Entry = tuple[int, Any]  # a gather or a reduction, as the need and the subject of its request

_MOST_ORDERS = 8  # that are learned from at once
_MOST_SEGMENTS = 4096
_PRUNING_PERIOD = 64  # passes


class Orders(NamedTuple):
    """The distinct sequences of requests that the ranks made in one segment."""

    sequences: tuple[tuple[Entry, ...], ...]

    def merged(self, other: Orders) -> Orders:
        return Orders(tuple(sorted({*self.sequences, *other.sequences}, key=_longest_first)[:_MOST_ORDERS]))


def _longest_first(sequence: tuple[Entry, ...]) -> tuple[int, tuple[Entry, ...]]:
    return -len(sequence), sequence


class Positions(NamedTuple):
    """The entries of a segment that some rank has needed, as bits."""

    bits: int

    def merged(self, other: Positions) -> Positions:
        return Positions(self.bits | other.bits)


@dataclasses.dataclass
class ReplaySegment:
    """The recorded collectives of one stretch of a pass. Apart from `needed`, they are the same on all ranks."""

    entries: list[Entry] = dataclasses.field(default_factory=list)
    ends_in_vote: bool = False  # whether the ranks were all at one submodule or collective when it last ended
    passes: int = 0
    needed: int = 0  # the bits of the entries that this rank has needed since the last pruning

    def learn(self, orders: Orders) -> None:
        """Extend the entries so that each rank's sequence is a subsequence of them."""
        fresh: list[Entry] = []
        for sequence in orders.sequences:
            fresh, self.entries = _supersequence(fresh, sequence), _supersequence(self.entries, sequence)
        if len(self.entries) > 2 * max(len(fresh), len(set(self.entries))):  # the order keeps changing
            self.entries = fresh
        self.passes = self.needed = 0

    @property
    def is_due_for_pruning(self) -> bool:
        return bool(self.entries) and self.passes >= _PRUNING_PERIOD

    def prune(self, needed: Positions) -> None:
        self.entries = [entry for position, entry in enumerate(self.entries) if needed.bits >> position & 1]
        self.passes = self.needed = 0


def _supersequence(first: Sequence[Entry], second: Sequence[Entry]) -> list[Entry]:
    remaining = iter(first)
    if all(entry in remaining for entry in second):
        return list(first)
    merged: list[Entry] = []
    for tag, start, end, other_start, other_end in difflib.SequenceMatcher(None, first, second, False).get_opcodes():
        merged += first[start:end] if tag == "equal" else [*first[start:end], *second[other_start:other_end]]
    return merged


class ReplaySegments:
    """The most recently used segments, by a hash of all that the ranks have agreed on earlier in the pass."""

    def __init__(self) -> None:
        self._by_path: dict[int, ReplaySegment] = {}

    def at(self, path: int) -> ReplaySegment:
        segment = self._by_path[path] = self._by_path.pop(path, ReplaySegment())
        if len(self._by_path) > _MOST_SEGMENTS:
            del self._by_path[next(iter(self._by_path))]
        return segment
