"""A simulated rank's memory over one step."""

from __future__ import annotations

from typing import NamedTuple

from autoshard.graph.ir import Node, Value
from autoshard.lower.backward import BackwardGraph
from autoshard.lower.calls import distinct_nodes
from autoshard.lower.local import Graph, is_call
from autoshard.lower.split import PartitionedProgram
from autoshard.passes.memory import Liveness


class LiveTensor(NamedTuple):
    """A live tensor is one that is in memory at the peak."""

    value: Value
    maker: Node | None
    lasting: bool  # whether it lasts from one pass to the next


class MemoryUsage(NamedTuple):
    """A memory usage has one stage's bytes in use through forward, backward and the optimizer's step."""

    parts: PartitionedProgram
    backward: BackwardGraph
    passes: tuple[Liveness, Liveness]
    outside: tuple[int, int]  # the bytes that are held beside each graph
    optimizer: int
    waiting: int  # the part of `outside` that other microbatches have saved

    @property
    def graphs(self) -> tuple[Graph, Graph]:
        return self.passes[0].graph, self.passes[1].graph

    def peak_of(self, phase: int) -> int:
        return self.outside[phase] + int(self.passes[phase].in_use.max())

    @property
    def peak(self) -> int:
        return max(self.peak_of(0), self.peak_of(1), self.optimizer)

    @property
    def saved_bytes(self) -> int:
        return self.parts.saved_bytes

    @property
    def peak_phase(self) -> int:
        """Which graph holds the most."""
        return int(self.peak_of(1) > self.peak_of(0))

    def at_peak(self) -> tuple[list[LiveTensor], int]:
        """The graphs' tensors when they hold the most, and the scratch memory of the op that runs then."""
        liveness, maker = self.passes[self.peak_phase], dict[Value, Node]()
        for nodes in (self.parts.forward.nodes, liveness.graph.nodes):
            maker.update((value, node) for node in distinct_nodes(nodes) for value in node.results)
            for call in filter(is_call, nodes):
                maker.update(zip(call.results, map(maker.__getitem__, call.target.graph.outputs), strict=True))
        saved = set(self.parts.saved_owners.values()) if self.peak_phase else set()
        alive, scratch = liveness.at(int(liveness.in_use.argmax()))
        return [LiveTensor(value, maker.get(value), returned or value in saved) for value, returned in alive], scratch
