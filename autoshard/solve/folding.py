"""Finds repeated blocks from the order of ops alone, so that all copies can share one set of decisions.

Folding can cost optimality but never correctness: ops of one class have the same signature, and every edge between
them, from block to block too, is still priced.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from autoshard.graph.ir import Node, Value
from autoshard.rules.analysis import GraphAnalysis

_MOST_LAG = 16  # how many ops of one signature a block may hold and still be found


class PeriodicRun(NamedTuple):
    """A periodic run is a range of ops whose signatures repeat."""

    start: int
    end: int
    period: int


class RecomputeSegment(NamedTuple):
    """Names a part of forward within which recomputation stays. Where the ops repeat, it is one period."""

    run: int  # -1 outside repeated blocks
    number: int


class Folding:
    """Groups the ops and inputs that share their decisions into classes, and cuts forward into recompute segments."""

    def __init__(self, analysis: GraphAnalysis, fold: bool = True) -> None:
        self._analysis = analysis
        joint = analysis.joint
        self.kind: dict[Node | Value, int] = {}  # the class of each op and each graph input
        self.segment: dict[Node, RecomputeSegment] = {}
        self.repeats: list[int] = []  # per run of forward blocks
        self._ids: dict[Hashable, int] = {}
        # Masks and positions are computed once, in the first block that needs them, and would hide the pattern.
        starts = [item.value for item in joint.parameters] + [o.tangent for o in joint.outputs if o.tangent is not None]
        main = analysis.downstream(
            starts + [v for node in joint.nodes if analysis.is_random(node) for v in node.results]
        )
        for backward in (False, True):
            nodes = [node for node in joint.nodes if node.backward == backward and node.results[0] in main]
            signatures = np.array([analysis.signature[node] for node in nodes], dtype=np.int64)
            heavy = np.array([analysis.rules[node].heavy for node in nodes], dtype=bool)
            # Two layers a block at least, or column and row parallelism could not alternate.
            runs = list(_runs(signatures, heavy, 0, len(nodes), 4 if backward else 2))
            for run in runs if fold else ():
                for position in range(run.start, run.end):
                    self.kind[nodes[position]] = self._id((backward, run, position % run.period))
            for node in nodes:
                self.kind.setdefault(node, self._id(node))
            if not backward:
                self._cut(nodes, heavy, runs)
        for node in reversed(joint.nodes):
            if node not in self.kind:
                self.kind[node] = self._id((analysis.signature[node], self._reader(node.results[0])) if fold else node)
        for item in joint.inputs:
            about = item.kind, item.value.shape, item.dtype, item.layout, item.gradient is None, item.requires_grad
            self.kind[item.value] = self._id((about, self._reader(item.value)) if fold else item.value)

    def _id(self, key: Hashable) -> int:
        return self._ids.setdefault(key, len(self._ids))

    def _reader(self, value: Value) -> Hashable:
        users = self._analysis.users.get(value)
        return (self.kind[users[0]], users[0].operands.index(value)) if users else None

    def value_kind(self, value: Value) -> Hashable:
        return (
            self.kind.get(value, value)
            if value.node is None
            else (self.kind[value.node], value.node.results.index(value))
        )

    def largest_block_bytes(self) -> int:
        """The most bytes of parameters that one segment reads."""
        read: dict[RecomputeSegment | None, set[Value]] = {}
        for node in self._analysis.joint.nodes:
            if not node.backward:
                read.setdefault(self.segment.get(node), set()).update(node.operands)
        parameters = {item.value for item in self._analysis.joint.parameters}
        return max((sum(value.nbytes for value in values & parameters) for values in read.values()), default=0)

    def _cut(self, nodes: Sequence[Node], heavy: np.ndarray, runs: Sequence[PeriodicRun]) -> None:
        crossing = self._crossing_bytes(nodes)
        for number, run in enumerate(runs):
            cut = run.start + int(np.argmin(crossing[run.start : run.start + run.period]))
            self.repeats.append(round((run.end - run.start) / run.period))
            for position in range(run.start, run.end):
                block = (position - cut) // run.period + (2 * (cut - run.start) > run.period)
                if 0 <= block < self.repeats[-1]:
                    self.segment[nodes[position]] = RecomputeSegment(number, block)
        loose = [position for position, node in enumerate(nodes) if node not in self.segment and heavy[position]]
        stride = max(2, math.isqrt(len(loose)))
        pairs = list(itertools.pairwise(loose))[stride - 1 :: stride]
        cuts = {low + 1 + int(np.argmin(crossing[low + 1 : high + 1])) for low, high in pairs}
        last = max(np.flatnonzero(heavy), default=0)
        segment = 0
        for position, node in enumerate(nodes):
            segment += position in cuts or node in self.segment
            # What follows the last heavy op is needed again at once, so recomputing it would free nothing.
            if position < last:
                self.segment.setdefault(node, RecomputeSegment(-1, segment))

    def _crossing_bytes(self, nodes: Sequence[Node]) -> np.ndarray:
        """For each position, the bytes made before it and read at or after it."""
        position = {node: index for index, node in enumerate(nodes)}
        change = np.zeros(len(nodes) + 1)
        for index, node in enumerate(nodes):
            for value in node.results:
                last = max((position.get(user, index) for user in self._analysis.users.get(value, ())), default=index)
                change[index + 1] += value.nbytes
                change[last + 1] -= value.nbytes
        return np.cumsum(change)


def _runs(signatures: np.ndarray, heavy: np.ndarray, low: int, high: int, least_heavy: int) -> Iterator[PeriodicRun]:
    """The longest periodic stretch, and in the same way those on either side of it."""
    window, anchors = signatures[low:high], np.flatnonzero(heavy[low:high])
    periods: set[int] = set()
    for signature in np.unique(window[anchors]):
        positions = np.flatnonzero(window == signature)
        for lag in range(1, _MOST_LAG + 1):
            periods.update((positions[lag:] - positions[:-lag]).tolist())
    best, gain = None, 0
    for period in sorted(periods):
        edges = np.flatnonzero(np.diff(np.concatenate([[0], window[:-period] == window[period:], [0]])))
        for start, end in zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True):
            if end - start >= max(period, gain + 1) and heavy[low + start : low + start + period].sum() >= least_heavy:
                best, gain = PeriodicRun(low + start, low + end + period, period), end - start
    if best is not None:
        yield from _runs(signatures, heavy, low, best.start, least_heavy)
        yield best
        yield from _runs(signatures, heavy, best.end, high, least_heavy)
