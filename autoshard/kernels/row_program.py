"""A few ops as text, so that a kernel can take them as an argument and run them on any number of rows."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoshard.graph.ir import Node, Value, live_nodes
from autoshard.graph.mixture import is_grouped_product
from autoshard.graph.sizes import Size, map_sizes
from autoshard.kernels.seeded import describe, parse

ROWS = 1_000_003  # stands for the number of rows in the ops' shapes. It is a prime, so no split takes it for a width


class RowGraph(NamedTuple):
    """A row graph holds ops whose shapes have `ROWS` for the number of rows."""

    nodes: list[Node]
    inputs: list[Value]
    outputs: list[Value]


class RowProgram:
    """A row program runs a row graph on any number of rows."""

    def __init__(self, graph: RowGraph) -> None:
        def positions(values: Sequence[Value]) -> list[tuple[int, Value]]:
            return [(position, value) for position, value in enumerate(graph.outputs) if value in values]

        last = {value: node for node in graph.nodes for value in (*node.operands, *node.results)}
        self._inputs, self._given = graph.inputs, positions(graph.inputs)
        self._steps = [
            (
                Node(node.target, tuple(with_rows(node.args, Size(1, ()))), node.kwargs, node.results),
                positions(node.results),
                [value for value, reader in last.items() if reader is node],
            )
            for node in graph.nodes
        ]
        # The positions that `run` yields.
        self.order = [position for ready in (self._given, *(s[1] for s in self._steps)) for position, _ in ready]

    def run(self, tensors: list[Any], rows: int, device: torch.device) -> Iterator[tuple[int, Tensor]]:
        """Yield each output with its position as soon as it is made. This empties the list, to free the inputs."""
        alive = dict(zip(self._inputs, tensors, strict=False))
        tensors.clear()
        yield from ((position, alive[value]) for position, value in self._given)
        for call, ready, freed in self._steps:
            args, kwargs = map_sizes(call.bind(alive[value] for value in call.operands), lambda _: rows)
            made = call.target(*args, **(kwargs | {"device": device} if "device" in kwargs else kwargs))
            alive.update(zip(call.results, [made] if isinstance(made, Tensor) else made, strict=True))
            del args, kwargs, made
            yield from ((position, alive[value]) for position, value in ready)
            for value in freed:
                del alive[value]


def with_rows(item: Any, rows: Any) -> Any:
    """Return the argument or shape with `rows` in place of `ROWS`."""
    if isinstance(item, list | tuple):
        return [with_rows(element, rows) for element in item]
    return rows if type(item) is int and item == ROWS else item


def _is_fusible(node: Node) -> bool:
    is_on_rows = all(ROWS in value.shape for value in node.results) and not is_grouped_product(node)
    return is_on_rows and "index" not in str(node.target)


def fusible_runs(graph: RowGraph) -> list[Node | RowGraph]:
    """Return the ops in order, with one graph in place of each run of elementwise ops that a compiler can fuse.

    Such a graph returns no views. Those that other ops need follow it.
    """
    needed, parts = set(graph.outputs), list[Node | RowGraph]()
    for fuses, group in itertools.groupby(reversed(graph.nodes), _is_fusible):
        run = list(group)
        is_fused = fuses and sum(not node.is_view for node in run) > 1
        for node in run:
            if not is_fused or (node.is_view and not needed.isdisjoint(node.results)):
                parts.append(node)
                needed.update(node.operands)
        if is_fused:
            outputs = [value for node in run[::-1] if not node.is_view for value in node.results if value in needed]
            nodes = live_nodes(run[::-1], outputs)
            made = {value for node in nodes for value in node.results}
            inputs = list(dict.fromkeys(value for node in nodes for value in node.operands if value not in made))
            parts.append(RowGraph(nodes, inputs, outputs))
            needed.update(inputs)
    return parts[::-1]


def write(graph: RowGraph, typed: bool = False) -> str:
    """The text names no device. Only a `typed` one has the shapes and dtypes, which a compiler needs."""
    values, steps = [*graph.inputs, *(value for node in graph.nodes for value in node.results)], []
    number = {value: index for index, value in enumerate(values)}  # an input that is listed twice gets its last place
    for node in graph.nodes:
        kwargs = {key: None if key == "device" else item for key, item in node.kwargs.items()}
        numbers = ([number[value] for value in some] for some in (node.operands, node.results))
        steps.append([describe(Node(node.target, node.args, kwargs, [])), *numbers, *[node.slots] * typed])
    types = [[value.shape, str(value.dtype).removeprefix("torch.")] for value in values if typed]
    return json.dumps([steps, len(graph.inputs), [number[value] for value in graph.outputs], *types])


def read(text: str, device: torch.device) -> RowGraph:
    """The inverse of `write`."""
    steps, inputs, outputs, *types = json.loads(text)
    types = types or [[(), "float32"]] * (inputs + sum(len(step[2]) for step in steps))
    values, nodes = [Value(tuple(shape), getattr(torch, dtype), device) for shape, dtype in types], []
    for described, operands, results, *typed in steps:
        call, slots = parse(described), tuple(typed[0]) if any(typed) else None
        args, kwargs = call.bind(values[number] for number in operands)
        kwargs |= {"device": device} if "device" in kwargs else {}
        nodes.append(Node(call.target, args, kwargs, [values[number] for number in results], slots))
    return RowGraph(nodes, values[:inputs], [values[number] for number in outputs])


@functools.lru_cache(maxsize=256)
def eager_program(text: str, device: torch.device) -> RowProgram:
    return RowProgram(read(text, device))
