"""Runs a graph piece by piece. Pieces that compute the same share one compiled function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from autoshard.comm.mesh import MeshContext
from autoshard.compile.backends import Backend, Boxed, compile_module
from autoshard.lower.local import Graph
from autoshard.lower.pieces import GraphPiece, cut_into_pieces, structural_key
from autoshard.passes.memory import hand_over_points

# Gives values to inputs that only stand for some, such as weights that are gathered when they are read.
Fetch = Callable[[list[Tensor]], list[Tensor]]


class Functions:
    """One step's compiled pieces, which its forward graph and all variants of its backward graph share."""

    def __init__(self, comm: MeshContext, backend: Backend, write: Callable[[Graph, Backend], fx.GraphModule]) -> None:
        self.comm, self._backend, self._write = comm, backend, write
        self._numbers: dict[Hashable, int] = {}  # for each structure
        self._number_of: dict[Graph, int] = {}
        self._compiled: dict[Hashable, Boxed] = {}

    def get(self, piece: GraphPiece, inputs: Sequence[Tensor]) -> Boxed:
        graph, backend = piece.graph, self._backend if piece.compiled else "eager"
        if graph not in self._number_of:
            self._number_of[graph] = self._numbers.setdefault(structural_key(graph), len(self._numbers))
        strides = None if backend == "eager" else tuple([tensor.stride() for tensor in inputs])
        if (key := (self._number_of[graph], strides)) not in self._compiled:
            self._compiled[key] = compile_module(self._write(graph, backend), inputs, backend, len(graph.outputs))
        return self._compiled[key]


@dataclass(slots=True)
class _Turn:
    """A piece, with the slots of its tensors."""

    piece: GraphPiece
    inputs: list[int]
    outputs: list[int]
    last_reads: list[int]  # the inputs that nothing needs afterwards
    unread: list[int]  # the same for its outputs
    finished: list[tuple[int, int]]  # the whole graph's outputs that can be handed over after it, with their slots
    function: Boxed | None = None


class PiecewiseRun:
    """A graph that calls blocks. All ranks call it together."""

    def __init__(self, graph: Graph, functions: Functions, fetch: Fetch | None) -> None:
        self._functions, self._fetch, pieces = functions, fetch, cut_into_pieces(graph)
        self.inputs_by_piece = [piece.inputs for piece in pieces]
        values = dict.fromkeys([*graph.inputs, *(value for piece in pieces for value in piece.outputs)])
        slot = {value: index for index, value in enumerate(values)}
        self._spare = [None] * (len(slot) - len(graph.inputs))
        last = {value: index for index, piece in enumerate(pieces) for value in piece.inputs}
        last |= dict.fromkeys(graph.outputs, len(pieces))
        self._stages = [
            _Turn(
                piece,
                inputs=[slot[value] for value in piece.inputs],
                outputs=[slot[value] for value in piece.outputs],
                last_reads=[slot[value] for value in piece.inputs if last[value] == index],
                unread=[slot[value] for value in piece.outputs if value not in last],
                finished=[],
            )
            for index, piece in enumerate(pieces)
        ]
        before = {piece.end: stage for piece, stage in zip(pieces, self._stages, strict=True)}
        points = hand_over_points(graph)
        for number, value in enumerate(graph.outputs):
            stage = before[points[value]] if value in points else self._stages[-1]
            stage.finished.append((number, slot[value]))
        # The outputs by their positions, in the groups in which they are handed over.
        self.groups = [[number for number, _ in stage.finished] for stage in self._stages if stage.finished]

    def __call__(self, box: list[Tensor]) -> Iterator[dict[int, Tensor]]:
        """Yields each group of outputs as it is finished, and keeps none of them."""
        tensors: list[Any] = box + self._spare
        box.clear()
        for stage in self._stages:
            self._run(stage, tensors)
            if stage.finished:
                yield _take(stage.finished, tensors)

    def _run(self, stage: _Turn, tensors: list[Any]) -> None:
        inputs = [tensors[slot] for slot in stage.inputs]
        for slot in stage.last_reads:
            tensors[slot] = None
        if self._fetch is not None:
            inputs = self._fetch(inputs)
        if stage.function is None:
            find = functools.partial(self._functions.get, stage.piece, inputs)
            comm = self._functions.comm
            stage.function = comm.run_or_raise_on_all(find, slow=True) if stage.piece.compiled else find()
        for slot, tensor in zip(stage.outputs, stage.function(inputs), strict=True):
            tensors[slot] = tensor
        for slot in stage.unread:
            tensors[slot] = None


def _take(finished: Sequence[tuple[int, int]], tensors: list[Any]) -> dict[int, Tensor]:
    taken = {number: tensors[slot] for number, slot in finished}
    for _, slot in finished:
        tensors[slot] = None
    return taken
