"""A simulated rank's memory over one step."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from autoshard.graph.ir import Node, Value
from autoshard.lower.local import Graph
from autoshard.lower.split import Backward, Split
from autoshard.schedule.memory import lifetimes
from autoshard.schedule.passes import saved_owners


class Usage(NamedTuple):
    parts: Split
    backward: Backward
    graphs: tuple[Graph, Graph]
    curves: tuple[np.ndarray, np.ndarray]  # bytes in total, during each op of the graphs
    optimizer: int

    @property
    def peak(self) -> int:
        return int(max(self.curves[0].max(), self.curves[1].max(), self.optimizer))

    @property
    def saved_bytes(self) -> int:
        return sum(value.nbytes for value in set(saved_owners(self.parts).values()))

    def peak_position(self) -> tuple[int, int]:
        """Which graph holds the most, and during which op."""
        phase = int(self.curves[1].max() > self.curves[0].max())
        return phase, int(self.curves[phase].argmax())

    def alive_at_peak(self) -> list[tuple[Value, Node | None, bool]]:
        """Each tensor of the graphs with the op that made it, and whether it lasts from one pass to the next."""
        phase, position = self.peak_position()
        graph = self.graphs[phase]
        freed = saved_owners(self.parts) if phase else {}
        maker = {v: node for nodes in (self.parts.forward.nodes, graph.nodes) for node in nodes for v in node.results}
        return [
            (value, maker.get(value), last == len(graph.nodes) or value in freed or (not first and bool(phase)))
            for value, (first, last) in lifetimes(graph, freed).items()
            if first <= position <= last
        ]
