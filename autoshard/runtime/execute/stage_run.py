"""One stage during one call, as the schedule drives it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from autoshard._torch.pipelining import ScheduledStage
from autoshard.comm.p2p import Message, PipelineP2P
from autoshard.graph.ir import Value
from autoshard.graph.sizes import concrete_shape
from autoshard.runtime.execute.compiled_stage import CompiledStage
from autoshard.runtime.execute.microbatches import MicrobatchInputs, add_to


class StageResults:
    """What the stages of one rank have made so far. Gradients go by their inputs' positions."""

    def __init__(self) -> None:
        self.gradients: dict[Value | int, Tensor] = {}  # and the sums that epilogue graphs read, by their values
        self.pieces: dict[int, list[Tensor]] = {}  # of the gradients of inputs that are cut
        self.outputs: dict[int, list[Tensor]] = {}  # by position: the latest, or for a mean each microbatch's


class StageRun(ScheduledStage):
    """`place` has the stage's number, their count, its rank's place and the pipeline's length."""

    def __init__(
        self,
        place: tuple[int, int, int, int],
        stage: CompiledStage,
        outputs: Sequence[int],
        feeds: MicrobatchInputs,
        results: StageResults,
        p2p: PipelineP2P | None,
    ) -> None:
        super().__init__(*place)
        self.trains = True  # whether backward will follow forward
        self._stage, self._variant, self._program, self._outputs = stage, stage.backward(), stage.program, outputs
        self._feeds, self._results, self._p2p = feeds, results, p2p
        self._weights: Sequence[Tensor] = ()
        self._saved: dict[int, list[Tensor]] = {}
        self._arriving: dict[tuple[bool, int], Message] = {}
        self._leaving: Sequence[Tensor] = ()
        self._tangents = [
            v and torch.full(concrete_shape(v.shape), feeds.loss_weight, dtype=v.dtype, device=v.device)
            for v in stage.program.tangents
        ]

    def open(self) -> None:
        """Before the first microbatch."""
        stage, tensors = self._stage, [*self._feeds.tensors, *self._feeds.coordinates]
        self._weights = stage.prologue([tensors[stage.position[value]] for value in stage.prologue.graph.inputs])

    def drop_weights(self) -> None:
        self._weights = ()

    def close(self) -> None:
        """After the last microbatch."""
        (backward, _, _, epilogue), gradients = self._variant, self._results.gradients
        given = dict(zip(self._program.coordinates, self._feeds.coordinates, strict=True))
        box = [given[value] if value in given else gradients.pop(value) for value in epilogue.graph.inputs]
        for index, gradient in zip(backward.epilogue.targets, epilogue(box), strict=True):
            add_to(gradients, index, gradient, gradient.dtype)

    def receive(self, backward: bool, microbatch: int) -> None:
        assert self._p2p is not None
        self._arriving[backward, microbatch] = self._p2p.receive(self._program.received[backward], backward)

    def send(self, backward: bool, microbatch: int) -> None:
        assert self._p2p is not None
        leaving, self._leaving = self._leaving, ()
        self._p2p.send(leaving, backward)

    def run(self, backward: bool, microbatch: int) -> None:
        received, values = [], self._program.received[backward]
        if self._p2p is not None and (backward, microbatch) in self._arriving:
            message = self._arriving.pop((backward, microbatch))
            received = self._p2p.take(message, values)
            del message
        if backward:
            self.backward(microbatch, received)
        else:
            self.forward(microbatch, received)

    def forward(self, microbatch: int, received: list[Tensor]) -> None:
        stage, feeds = self._stage, self._feeds
        tensors = [*feeds.of(microbatch, stage.reads), *self._weights, *received]
        received.clear()
        kept = [tensors[index] for index in (*stage.kept, *stage.parameters)]
        outputs, updates, self._leaving, saved = stage.run_forward(tensors)
        for position, tensor in zip(self._outputs, outputs, strict=True):
            earlier = self._results.outputs.get(position, []) if feeds.loss_weight < 1 and not position else []
            self._results.outputs[position] = [*earlier, tensor]
        feeds.updates.update(zip(stage.updated, updates, strict=True))
        if self.trains:
            self._saved[microbatch] = [*saved, *kept]

    def backward(self, microbatch: int, received: list[Tensor]) -> None:
        backward, results, leaving = self._variant.backward, self._results, {}
        totals: list[Value | int] = [*backward.targets, *backward.epilogue.sums]
        tensors = [*self._saved.pop(microbatch), *self._tangents, *received]
        received.clear()
        for group in self._variant.run(tensors):
            while group:
                position, tensor = group.popitem()
                if position >= len(totals):
                    leaving[position] = tensor
                elif isinstance(key := totals[position], int) and key in self._feeds.pieces:
                    results.pieces.setdefault(key, []).append(tensor)
                else:
                    add_to(results.gradients, key, tensor, key.dtype if isinstance(key, Value) else tensor.dtype)
                del tensor
        self._leaving = [leaving[position] for position in sorted(leaving)]
