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
from autoshard.graph.sizes import Size, map_sizes
from autoshard.kernels.seeded import describe, parse

ROWS = 1_000_003  # stands for the number of rows in the ops' shapes. It is a prime, so no split takes it for a width


class RowOp(NamedTuple):
    """Describes one op of a `RowProgram`. Tensors are numbered, the program's inputs first."""

    call: Node
    operands: list[int]
    results: list[int]
    freed: list[int]  # after it


class RowProgram(NamedTuple):
    """A row program is a few ops, parsed from text, that run on any number of rows."""

    steps: list[RowOp]
    inputs: int
    outputs: list[int]

    def run(self, tensors: list[Any], rows: int, device: torch.device) -> Iterator[tuple[int, Tensor]]:
        """Gives each output with its position, as soon as it is made. It empties the list, to free the inputs early."""
        alive = dict(enumerate(tensors))
        tensors.clear()
        yield from ((at, alive[self.outputs[at]]) for at in self._among(range(self.inputs)))
        for call, operands, results, freed in self.steps:
            args, kwargs = map_sizes(call.bind(alive[number] for number in operands), lambda _: rows)
            made = call.target(*args, **(kwargs | {"device": device} if "device" in kwargs else kwargs))
            alive.update(zip(results, [made] if isinstance(made, Tensor) else made, strict=True))
            del args, kwargs, made
            yield from ((at, alive[self.outputs[at]]) for at in self._among(results))
            for number in freed:
                del alive[number]

    def order(self) -> list[int]:
        """The positions that `run` gives."""
        return [
            at
            for numbers in (range(self.inputs), *(step.results for step in self.steps))
            for at in self._among(numbers)
        ]

    def _among(self, numbers: Sequence[int]) -> list[int]:
        return [position for position, number in enumerate(self.outputs) if number in numbers]


def _with_placeholder(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [_with_placeholder(element) for element in item]
    return Size(1, ()) if type(item) is int and item == ROWS else item


def write(nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]) -> str:
    """The text names no device."""
    number, steps = {value: index for index, value in enumerate(inputs)}, []
    unused = itertools.count(len(inputs))  # an input may be listed twice, and is then read from its last place
    for node in live_nodes(nodes, outputs):
        kwargs = {key: None if key == "device" else item for key, item in node.kwargs.items()}
        call = describe(Node(node.target, tuple(_with_placeholder(node.args)), kwargs, []))
        operands = [number[value] for value in node.operands]
        number.update(zip(node.results, unused, strict=False))
        steps.append([call, operands, [number[value] for value in node.results]])
    return json.dumps([steps, len(inputs), [number[value] for value in outputs]])


@functools.lru_cache(maxsize=256)
def read(text: str) -> RowProgram:
    steps, inputs, outputs = json.loads(text)
    last = {number: index for index, (_, *numbers) in enumerate(steps) for some in numbers for number in some}
    parsed = [
        RowOp(parse(call), operands, results, [number for number, end in last.items() if end == index])
        for index, (call, operands, results) in enumerate(steps)
    ]
    return RowProgram(parsed, inputs, outputs)
