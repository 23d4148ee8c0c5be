"""The vocabulary of a rank's graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from autoshard.graph.blocks import Block
from autoshard.graph.ir import Node, Value
from autoshard.graph.layout import SUM

WEIGHT, GRADIENT = "weight", "gradient"


class CollectiveOp(NamedTuple):
    """Names a collective, as a node's target. As in torch, the ranks' parts follow one another along dimension 0."""

    kind: str
    axes: tuple[int, ...]
    reduce: str = SUM
    via: str = ""  # another torch op than the one named like `kind`

    @property
    def is_view(self) -> bool:
        return self.via == IN_PLACE


# A transfer between the device and the host is a collective without axes, so that the same passes overlap it.
LOAD, OFFLOAD = CollectiveOp("load", ()), CollectiveOp("offload", ())


class _Wait:
    """This target waits for a collective and aliases its result. It also takes the operand, to keep that alive."""

    is_view = True

    def __repr__(self) -> str:
        return "wait"


WAIT = _Wait()
IN_PLACE = "all_reduce_"


@dataclass(eq=False)
class Graph:
    """A graph holds one rank's ops in the order in which they run."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    # In a backward graph, for each output that is a parameter's gradient, that parameter.
    parameters: Mapping[Value, Value] = field(default_factory=dict)


class BlockCall(NamedTuple):
    """This target calls the graph of one pass through a block. Each result has memory of its own."""

    graph: Graph  # shared by many calls
    block: Block
    template: Block  # the copy from which the graph was lowered, and which its notes name


def is_call(node: Node) -> bool:
    return type(node.target) is BlockCall


def is_comm(node: Node) -> bool:
    return type(node.target) is CollectiveOp


def is_transfer(node: Node) -> bool:
    return type(node.target) is CollectiveOp and not node.target.axes


def buffer_bytes(node: Node) -> int:
    return max(node.operands[0].nbytes, node.results[0].nbytes)


def view_bases(nodes: Iterable[Node]) -> dict[Value, Value]:
    """For each view, the value that owns its memory."""
    owner: dict[Value, Value] = {}
    for node in nodes:
        if node.is_view:
            base = owner.get(node.operands[0], node.operands[0])
            for result in node.results:
                owner[result] = base
    return owner


def free_values(nodes: Iterable[Node], outputs: Iterable[Value]) -> list[Value]:
    """What the nodes and the outputs need from outside, in order of first use."""
    made: set[Value] = set()
    needed: dict[Value, None] = {}
    for node in nodes:
        for operand in node.operands:
            if operand not in made:
                needed[operand] = None
        made.update(node.results)
    return list(needed | {value: None for value in outputs if value not in made})
