"""Runs a graph piece by piece, and frees each tensor after the last piece that reads it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from autoshard.compile.backends import Boxed
from autoshard.kernels import transfers
from autoshard.lower.local import LOAD, Graph
from autoshard.lower.pieces import GraphPiece, cut_into_pieces
from autoshard.passes.memory import hand_over_points
from autoshard.runtime.debug.failures import explain
from autoshard.runtime.debug.source import PieceSource
from autoshard.runtime.debug.watch import GraphWatch

# Gives values to inputs that only stand for some, such as weights that are gathered when they are read.
Fetch = Callable[[list[Tensor]], list[Tensor]]


class PieceCompiler(Protocol):
    """Turns pieces into functions, and knows where their ops come from."""

    def source_of(self, piece: GraphPiece) -> PieceSource: ...

    def compile_piece(self, piece: GraphPiece, inputs: Sequence[Tensor], phase: str) -> Boxed: ...


@dataclass(slots=True)
class _PieceCall:
    """A piece call is one piece of the graph, with the slots that hold its tensors."""

    piece: GraphPiece
    source: PieceSource
    inputs: list[int]
    outputs: list[int]
    last_reads: list[int]  # the inputs that nothing needs afterwards
    unread: list[int]  # the same for its outputs
    finished: list[tuple[int, int]]  # the whole graph's outputs that can be handed over after it, with their slots
    function: Boxed | None = None


class PiecewiseRun:
    """Runs a graph that calls blocks. Each piece is compiled when it first runs. All ranks call it together."""

    def __init__(self, graph: Graph, compiler: PieceCompiler, fetch: Fetch | None, phase: str) -> None:
        self._compiler, self._fetch, self._phase, pieces = compiler, fetch, phase, cut_into_pieces(graph)
        self.inputs_by_piece = [piece.inputs for piece in pieces]
        loads = [node for node in graph.nodes if node.target is LOAD and node.note.parameter]
        self._loads_onto = loads[0].results[0].device if loads else None
        values = dict.fromkeys([*graph.inputs, *(value for piece in pieces for value in piece.outputs)])
        slot = {value: index for index, value in enumerate(values)}
        self._spare = [None] * (len(slot) - len(graph.inputs))
        last = {value: index for index, piece in enumerate(pieces) for value in piece.inputs}
        last |= dict.fromkeys(graph.outputs, len(pieces))
        self._calls = [
            _PieceCall(
                piece,
                compiler.source_of(piece),
                inputs=[slot[value] for value in piece.inputs],
                outputs=[slot[value] for value in piece.outputs],
                last_reads=[slot[value] for value in piece.inputs if last[value] == index],
                unread=[slot[value] for value in piece.outputs if value not in last],
                finished=[],
            )
            for index, piece in enumerate(pieces)
        ]
        before = {piece.end: call for piece, call in zip(pieces, self._calls, strict=True)}
        points = hand_over_points(graph)
        for number, value in enumerate(graph.outputs):
            call = before[points[value]] if value in points else self._calls[-1]
            call.finished.append((number, slot[value]))
        # The outputs by their positions, in the groups in which they are handed over.
        self.groups = [[number for number, _ in call.finished] for call in self._calls if call.finished]

    def __call__(self, box: list[Tensor], watch: GraphWatch | None) -> Iterator[dict[int, Tensor]]:
        """Yields each group of outputs as it is finished, and keeps none of them."""
        tensors: list[Any] = box + self._spare
        box.clear()
        for call in self._calls:
            self._run(call, tensors, watch)
            if call is self._calls[-1] and self._loads_onto is not None:  # the user may change those weights next
                transfers.finish_loads(self._loads_onto)
            if call.finished:
                yield _take(call.finished, tensors)

    def _run(self, call: _PieceCall, tensors: list[Any], watch: GraphWatch | None) -> None:
        inputs = [tensors[slot] for slot in call.inputs]
        for slot in call.last_reads:
            tensors[slot] = None
        if self._fetch is not None:
            inputs = self._fetch(inputs)
        if call.function is None:
            call.function = self._compiler.compile_piece(call.piece, inputs, self._phase)
        results = run_piece(call.source, call.function, inputs, self._phase, watch)
        for slot, tensor in zip(call.outputs, results, strict=True):
            tensors[slot] = tensor
        for slot in call.unread:
            tensors[slot] = None


def run_piece(
    source: PieceSource, function: Boxed, inputs: list[Tensor], phase: str, watch: GraphWatch | None
) -> Sequence[Tensor]:
    try:
        return function(inputs) if watch is None else watch.run_piece(source, function, inputs)
    except Exception as error:
        explain(error, source, phase)
        raise


def _take(finished: Sequence[tuple[int, int]], tensors: list[Any]) -> dict[int, Tensor]:
    taken = {number: tensors[slot] for number, slot in finished}
    for _, slot in finished:
        tensors[slot] = None
    return taken
