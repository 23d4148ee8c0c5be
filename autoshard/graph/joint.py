"""The captured program: a model's forward and backward ops on the global batch, and what goes in and comes out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch

from autoshard.graph.ir import Node, Origin, Value
from autoshard.graph.layout import Layout, Shard
from autoshard.graph.sizes import Size, map_sizes

# Links lead to ignored modules, and the runtime carries some values from one microbatch to the next.
InputKind = Literal["parameter", "buffer", "argument", "link", "constant", "carried"]


@dataclass(eq=False)
class Input:
    """An input is a tensor that the joint graph reads. Tensors kept as plain module attributes count as buffers."""

    kind: InputKind
    name: str
    value: Value
    layout: Layout  # how it arrives; for a parameter the planner chooses instead
    dtype: torch.dtype  # as stored, which mixed precision may make differ from the value's
    requires_grad: bool = False
    aliases: tuple[str, ...] = ()  # the other names of a tied tensor
    rows: Shard | None = None  # where it has the batch: the dimension, and how much of it each rank brings in a stretch
    own_rows: bool = False  # whether it is a plain tensor with this rank's own part, and so gets its own gradient
    gradient: Value | None = None
    update: Value | None = None  # the new contents, if the forward pass changes the tensor
    tensor: torch.Tensor | None = None  # a constant's contents


@dataclass(eq=False)
class Output:
    """An output is a tensor that forward returns, or leaves on a module or in a container."""

    value: Value
    layout: Layout  # how it is handed to the user
    tangent: Value | None = None  # the gradient that comes back for it
    expected: bool = False  # whether a gradient is likely to come back; a loss's is, and then the logits' is not
    name: str = "output"
    rows: Shard | None = None  # as for an input


class BatchSum(NamedTuple):
    """A batch sum is a sum over the whole call's rows, to which each microbatch adds its part."""

    running: Input  # over the earlier microbatches. Its update includes this one
    total: Input | None  # over all, if the gradients depend on that. A forward pass of its own finds it first


@dataclass(eq=False)
class Microbatch:
    """Describes a graph as one of `count` equal parts of a call, whose gradients add up to the whole call's.

    Its outputs and updates are the whole call's when the last part runs.
    """

    count: int
    pieces: dict[Input, Shard]  # the arguments that are cut, each into blocks that go to the parts in turn
    wholes: dict[Input, Input] = field(default_factory=dict)  # inputs that hold all rows, with the argument for each
    index: Input | None = None  # which part this is
    sums: list[BatchSum] = field(default_factory=list)
    shared_draws: set[Node] = field(default_factory=set)  # the random ops that draw the same in every part


@dataclass(eq=False)
class JointGraph:
    """A joint graph is a model's forward and backward pass on the global batch, before any sharding."""

    nodes: list[Node]  # forward ops, then backward ops
    inputs: list[Input]
    outputs: list[Output]
    device: torch.device
    structure: Any = None  # how the outputs nest in what the model returns
    twins: dict[Node, Node] = field(default_factory=dict)  # a backward op that replays a forward op's random numbers
    ignored: list[Any] = field(default_factory=list)  # the calls of ignored modules, by site
    microbatch: Microbatch | None = None
    # For a grouped product that is in no recognised layer of experts: the op that stood in the way, if one did.
    obstacles: dict[Origin, Node] = field(default_factory=dict)

    @property
    def parameters(self) -> list[Input]:
        return [item for item in self.inputs if item.kind == "parameter"]

    def results(self) -> list[Value | None]:
        """Every value that leaves the program."""
        outputs: list[Value | None] = [output.value for output in self.outputs]
        return outputs + [value for item in self.inputs for value in (item.update, item.gradient)]


def copied(joint: JointGraph, change: Callable[[Size], Any] = lambda size: size) -> JointGraph:
    """With ops and values of its own, which a rewrite may change. Each size that changes can be replaced."""
    copy = GraphResizer(change)
    nodes = dict(zip(joint.nodes, map(copy.node, joint.nodes), strict=True))

    def boundary(item: Any, *names: str) -> Any:
        values = {name: getattr(item, name) and copy.value(getattr(item, name)) for name in names}
        return replace(item, layout=map_sizes(item.layout, change), rows=map_sizes(item.rows, change), **values)

    return replace(
        joint,
        nodes=list(nodes.values()),
        inputs=[boundary(item, "value", "gradient", "update") for item in joint.inputs],
        outputs=[boundary(output, "value", "tangent") for output in joint.outputs],
        twins={nodes[node]: nodes[twin] for node, twin in joint.twins.items()},
    )


class GraphResizer:
    """Copies ops and values with other sizes. Each value is copied once."""

    def __init__(self, change: Callable[[Size], Any]) -> None:
        self._change = change
        self._copies: dict[Value, Value] = {}

    def value(self, value: Value) -> Value:
        if value not in self._copies:
            shape = map_sizes(value.shape, self._change)
            self._copies[value] = Value(shape, value.dtype, value.device, counts_along=value.counts_along)
        return self._copies[value]

    def node(self, node: Node) -> Node:
        args, kwargs = map_sizes(node.bind(map(self.value, node.operands)), self._change)
        results = list(map(self.value, node.results))
        return Node(node.target, args, kwargs, results, node.slots, node.backward, node.origin)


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
