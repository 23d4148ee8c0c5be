"""Chooses where the stages of a pipeline begin, so that they take about the same time and their weights fit."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from autoshard.graph.ir import Node, Value
from autoshard.partition.stages import forward_items, repeatable
from autoshard.rules.analysis import GraphAnalysis

_BACKWARD = 2  # the time of an op's backward pass, as a multiple of its own, where no block says which ops those are
_EMPTY = 1e3  # the price of an idle stage, as a multiple of the whole pass


class StageBalancer:
    """Chooses where a pipeline's stages begin: at a repeated module, after one, or at an op that reads a weight.

    `parts` lie between those places. Modules that are not folded here stay whole too, since another call may fold them.
    """

    def __init__(
        self,
        analysis: GraphAnalysis,
        seconds: Callable[[Node], float],
        transfer: Callable[[Value], float],
        state_bytes: Mapping[str, int],
    ) -> None:
        """`transfer` is the time that sending a value takes, and `state_bytes` what each parameter takes on a rank."""
        items, anywhere, weights = forward_items(analysis), repeatable(analysis), analysis.weights
        blocks, trained = (
            analysis.blocks.of_node,
            analysis.downstream(i.value for i in analysis.joint.inputs if i.gradient),
        )
        self._starts, times, self._reads = [0], [0.0], [set[str]()]
        part_of: dict[Node, int] = {}
        previous = 0
        for position, nodes in enumerate(items):
            if nodes[0] in anywhere:
                continue
            reads = {weights[value] for node in nodes for value in node.operands if value in weights}
            call = nodes[0].origin.block
            if (call != previous or (reads and not call)) and part_of:
                self._starts.append(position)
                times.append(0.0)
                self._reads.append(set())
            previous = call
            self._reads[-1] |= reads
            if nodes[0] in blocks:
                times[-1] += sum(map(seconds, blocks[nodes[0]][0].nodes))
            else:
                times[-1] += seconds(nodes[0]) * (1 + _BACKWARD * (nodes[0].results[0] in trained))
            part_of.update(dict.fromkeys(nodes, len(times) - 1))
        self.parts = len(times)
        self._starts.append(len(items))
        self._time = np.concatenate([[0], np.cumsum(times)])
        self._crossing = np.zeros(self.parts + 1)  # the time that a cut before each part takes, in both passes
        for node, part in part_of.items():
            for value in node.results:
                last = max((part_of.get(user, part) for user in analysis.users.get(value, ())), default=part)
                if last > part:
                    self._crossing[part + 1 : last + 1] += transfer(value) * (1 + (value in trained))
        self._bytes = np.zeros((self.parts + 1, self.parts + 1))  # of the parameters that the parts [i, j) read
        latest: dict[str, int] = {}
        for part, names in enumerate(self._reads):
            for name in names:
                self._bytes[latest.get(name, -1) + 1 : part + 1, part + 1 :] += state_bytes[name]
                latest[name] = part

    def cut(
        self,
        count: int,
        slowness: Sequence[float],
        room: Sequence[float],
        holders: Mapping[str, Collection[int]] | None,
    ) -> list[int] | None:
        """The starts of `count` stages, which go to the ranks in turn. None if there is no such cut.

        For each rank, `slowness` scales the time and `room` bounds a stage's parameters. `holders` binds the parameters
        to ranks. The sum of the squared times is least, which evens out all stages and not just the slowest.
        """
        span = self._time[None, :] - self._time[:, None] + (self._crossing[None, :] + self._crossing[:, None]) / 2
        np.fill_diagonal(span, _EMPTY * self._time[-1])
        span[np.tril_indices_from(span, -1)] = np.inf
        costs = []
        for rank, (factor, most) in enumerate(zip(slowness, room, strict=True)):
            cost = np.where(self._bytes > most, np.inf, (factor * span) ** 2)
            for part, names in enumerate(self._reads) if holders is not None else ():
                if holders is not None and any(rank not in holders[name] for name in names):
                    cost[: part + 1, part + 1 :] = np.inf
            costs.append(cost)
        best = np.where(np.arange(self.parts + 1) == 0, 0.0, np.inf)
        origins = []
        for stage in range(count):
            total = best[:, None] + costs[stage % len(costs)]
            origins.append(total.argmin(0))
            best = total.min(0)
        if not np.isfinite(best[-1]):
            return None
        parts = [self.parts]
        for origin in reversed(origins):
            parts.insert(0, int(origin[parts[0]]))
        return [self._starts[part] for part in parts[:-1]]

    def _spans(self, starts: Sequence[int]) -> list[tuple[int, int]]:
        return list(itertools.pairwise([*map(self._starts.index, starts), self.parts]))

    def times(self, starts: Sequence[int], with_transfers: bool = False) -> list[float]:
        """Each stage's estimated time for one microbatch."""
        return [
            float(
                self._time[end] - self._time[start] + with_transfers * (self._crossing[start] + self._crossing[end]) / 2
            )
            for start, end in self._spans(starts)
        ]

    def sizes(self, starts: Sequence[int]) -> list[float]:
        """The bytes of each stage's parameters, with their gradients and state."""
        return [float(self._bytes[span]) for span in self._spans(starts)]
