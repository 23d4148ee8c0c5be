"""A small dataflow graph. It holds the whole model before lowering, and one rank's share of it after."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from autoshard.graph.layout import Layout
from autoshard.graph.sizes import Shape, concrete, hinted_sizes

# What can be recomputed by itself: a captured value, by its number, and the layout that it is moved to. With no layout
# it is the op that makes the value, or for a parameter all that is done to get it ready.
Unit = tuple[int, Layout]
_FULL = torch.ops.aten.full.default
_SEQUENCES, _LITERALS = (list, tuple), (float, bool, complex)


class ProfilerSpan(NamedTuple):
    """Names a call of `record_function`, or of a repeated module, that a profiler shows around some ops."""

    name: str
    is_block: bool = False


class Origin(NamedTuple):
    """An origin says where the user's code asked for an op. A backward op has that of its forward op."""

    module: str = ""
    source: str = ""  # "file:line"
    checkpoint: int = 0  # numbers the enclosing torch.utils.checkpoint call; 0 outside any
    block: int = 0  # numbers the enclosing call of a repeated module; 0 outside any
    spans: tuple[ProfilerSpan, ...] = ()  # the outermost first


@dataclass(frozen=True)
class GroupName:
    """Stands, among an op's arguments, for the name of this rank's process group along some mesh axes."""

    axes: tuple[int, ...]


class InnerOp(NamedTuple):
    """Describes an op that a kernel runs several times on one rank."""

    node: Node
    kind: str
    flops: int
    sizes: Sequence[int]  # the local bytes of its operands, then of its results
    gathers_from: int | None
    times: float


class KernelCost(NamedTuple):
    """Describes what a kernel of several steps costs one rank, beyond reading its operands and writing its results."""

    flops: int  # on the busiest rank
    traffic: int = 0  # bytes that its pointwise steps read and write
    scratch: int = 0  # the most bytes that it holds meanwhile
    exchanges: tuple[tuple[str, tuple[int, ...], int], ...] = ()  # its own collectives: the kind, the axes, the bytes
    # How many products it launches where its grouped products run expert by expert, and whether they are of the one
    # kind for which some GPUs have a single kernel.
    expert_products: int = 0
    has_grouped_kernel: bool = False
    inner_ops: tuple[InnerOp, ...] = ()  # if it lists them, its time is the sum of theirs
    fusible: int = 0  # the part of `traffic` that a compiler saves
    returning: int = 0  # how many of `exchanges` follow its products
    chunks: int = 1  # in so many, all exchanges but the first overlap with its products
    waits: bool = False  # whether the host reads from the device, which so stands idle until the next launches


class Provenance(NamedTuple):
    """Records why an op of a rank's graph exists: which captured op it computes, or which tensor it moves."""

    node: Node | None = None  # the captured op that was being lowered
    moves: Value | None = None  # the captured value that it redistributes, if it is not part of `node` itself
    stream: str = ""  # "weight" if it can run at any time before it is needed, "gradient" if at any time after it can
    parameter: str = ""
    flops: int | None = None  # set on the one op that does the work of `node`
    last: bool = False  # part of the route by which a gradient reaches its parameter's layout
    members: tuple[Node, ...] = ()  # the collectives in a bucket
    unit: Unit | None = None
    cost_at: Callable[[tuple[int, ...]], KernelCost | None] | None = None  # set with `flops`, if the rule states one

    @property
    def cost(self) -> KernelCost | None:
        """At the sizes that are assumed."""
        return None if self.cost_at is None else self.cost_at(hinted_sizes())


@dataclass(eq=False, slots=True)
class Value:
    """A value is a tensor in a graph, known only by its metadata. Graph inputs have no `node`."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    node: Node | None = None
    counts_along: int | None = None  # set when the tensor is 0, 1, 2, ... along this dimension and constant on others

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """At the sizes that are assumed."""
        size = math.prod(self.shape) * self.dtype.itemsize
        return size if type(size) is int else concrete(size)

    def like(self, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> Value:
        """A new value, not yet in any graph, that differs from this one as given."""
        return Value(self.shape if shape is None else tuple(shape), dtype or self.dtype, self.device)

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


@dataclass(eq=False, slots=True)
class Node:
    """A node is one op of a graph: a call of `target`, with a `Value` in place of each tensor.

    `operands` are the tensors among the arguments and `results` those returned, both in order and without any None.
    For an op that returns a sequence, `slots` gives each result's index in it.
    """

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Value]
    slots: tuple[int, ...] | None = None
    backward: bool = False
    origin: Origin = Origin()  # noqa: RUF009 (it is immutable)
    note: Provenance = Provenance()  # noqa: RUF009 (it is immutable)
    operands: list[Value] = field(init=False)
    is_view: bool = field(init=False)  # whether the results live in the first operand's memory

    def __post_init__(self) -> None:
        self.operands, self.is_view = [], getattr(self.target, "is_view", False)
        _collect(self.args, self.operands)
        if self.kwargs:
            _collect(self.kwargs.values(), self.operands)
        for result in self.results:
            result.node = self

    def argument(self, name: str) -> Any:
        """The argument of that name in the op's schema, however it was passed, or its default."""
        for position, formal in enumerate(self.target._schema.arguments):
            if formal.name == name:
                return self.args[position] if position < len(self.args) else self.kwargs.get(name, formal.default_value)
        raise KeyError(f"{self.target} has no argument {name!r}")

    def bind(self, operands: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments with `operands` in place of this node's own."""
        supply = iter(operands).__next__
        args = tuple([_fill(item, supply) for item in self.args])
        return args, {key: _fill(item, supply) for key, item in self.kwargs.items()}

    def copy(self, operands: Iterable[Value], results: list[Value] | None = None) -> Node:
        """The same call on other operands, with new results unless they are given."""
        results = results or [value.like() for value in self.results]
        return Node(self.target, *self.bind(operands), results, self.slots, self.backward, self.origin, self.note)

    def __repr__(self) -> str:
        return f"{self.target}{self.args}{self.kwargs or ''} -> {self.results}"


def _collect(items: Iterable[Any], found: list[Value]) -> None:
    for item in items:
        if type(item) is Value:
            found.append(item)
        elif isinstance(item, _SEQUENCES):
            _collect(item, found)


def _fill(item: Any, supply: Callable[[], Any]) -> Any:
    if type(item) is Value:
        return supply()
    if isinstance(item, _SEQUENCES):
        return [_fill(element, supply) for element in item]
    return item


def freeze(item: Any, describe: Callable[[Value], Any]) -> Any:
    """A hashable form of an argument, in which 1, 1.0 and True differ, as do 0.0 and -0.0."""
    if type(item) is Value:
        return describe(item)
    if isinstance(item, _SEQUENCES):
        return tuple([freeze(element, describe) for element in item])
    if isinstance(item, dict):
        return tuple([(key, freeze(element, describe)) for key, element in item.items()])
    return ("literal", repr(item)) if isinstance(item, _LITERALS) else item


def _metadata(value: Value) -> Any:
    return value.shape, value.dtype, value.device, value.counts_along


def call_signature(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Equal for calls that differ only in which tensors they read."""
    return target, freeze(args, _metadata), freeze(kwargs, _metadata) if kwargs else ()


def is_free(value: Value) -> bool:
    """A filled tensor, which each reader makes for itself in the layout that it wants."""
    return value.node is not None and value.node.target is _FULL


def is_zero(item: Any) -> bool:
    """Whether an argument is the number 0, or a tensor that is filled with it."""
    if isinstance(item, Value):
        return item.node is not None and is_free(item) and item.node.args[1] == 0
    return bool(item == 0)


def live_nodes(nodes: Sequence[Node], wanted: Iterable[Value | None]) -> list[Node]:
    """The nodes that `wanted` depends on, in order."""
    needed = set(wanted)
    kept = []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.results):
            kept.append(node)
            needed.update(node.operands)
    return kept[::-1]


def users_of(nodes: Iterable[Node]) -> dict[Value, list[Node]]:
    users: dict[Value, list[Node]] = {}
    for node in nodes:
        for operand in node.operands:
            users.setdefault(operand, []).append(node)
    return users
