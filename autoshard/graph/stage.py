"""One pipeline stage's part of a captured graph."""

from __future__ import annotations

from dataclasses import dataclass, field

from autoshard.graph.ir import Node, Value
from autoshard.graph.joint import Input, JointGraph


@dataclass(eq=False)
class Stage:
    """A stage is one pipeline stage's part of a graph. Its neighbour sends what it receives, in the same order."""

    nodes: set[Node] = field(default_factory=set)
    receives: tuple[list[Value], list[Value]] = field(default_factory=lambda: ([], []))  # in forward and in backward
    sends: tuple[list[Value], list[Value]] = field(default_factory=lambda: ([], []))
    outputs: set[int] = field(default_factory=set)  # positions among the graph's
    updates: set[Input] = field(default_factory=set)
    gradients: dict[Input, list[Value]] = field(default_factory=dict)  # its terms of each
    reads: set[Input] = field(default_factory=set)


def whole_graph(joint: JointGraph) -> Stage:
    """The only stage, where there is no pipeline."""
    return Stage(
        nodes=set(joint.nodes),
        outputs=set(range(len(joint.outputs))),
        updates={item for item in joint.inputs if item.update is not None},
        gradients={item: [item.gradient] for item in joint.inputs if item.gradient is not None},
        reads=set(joint.inputs),
    )
