"""One stage during one call, as the schedule drives it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from autoshard._torch.pipelining import ScheduledStage
from autoshard.comm.p2p import Message, PipelineP2P
from autoshard.graph.sizes import concrete_shape
from autoshard.runtime.execute.compiled_stage import CompiledStage
from autoshard.runtime.execute.hoisted_state import HoistedState
from autoshard.runtime.execute.microbatches import Microbatches


class StageRun(ScheduledStage):
    """`place` has the stage's number, their count, its rank's place and the pipeline's length."""

    def __init__(
        self,
        place: tuple[int, int, int, int],
        stage: CompiledStage,
        outputs: Sequence[int],
        batches: Microbatches,
        p2p: PipelineP2P | None,
    ) -> None:
        super().__init__(*place)
        self.trains = True  # whether backward will follow forward
        self._stage, self._variant, self._program, self._outputs = stage, stage.backward(), stage.program, outputs
        self._batches, self._p2p, self.hoisted = batches, p2p, HoistedState(stage, self._variant)
        self._saved: dict[int, list[Tensor]] = {}
        self._arriving: dict[tuple[bool, int], Message] = {}
        self._leaving: Sequence[Tensor] = ()
        self._tangents = [
            v and torch.full(concrete_shape(v.shape), batches.loss_weight, dtype=v.dtype, device=v.device)
            for v in stage.program.tangents
        ]

    def reduce(self) -> None:
        """Run the epilogue, after the last microbatch."""
        for index, gradient in zip(self._variant.backward.epilogue.targets, self.hoisted.reduce(), strict=True):
            self._batches.add_gradient(index, gradient)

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
        stage, batches = self._stage, self._batches
        tensors = [*batches.of(microbatch, stage.reads), *self.hoisted.weights, *received]
        received.clear()
        kept = [tensors[index] for index in (*stage.kept, *stage.parameters)]
        outputs, updates, self._leaving, saved = stage.run_forward(tensors)
        for position, tensor in zip(self._outputs, outputs, strict=True):
            batches.add_output(position, tensor)
        batches.updates.update(zip(stage.updated, updates, strict=True))
        if self.trains:
            self._saved[microbatch] = [*saved, *kept]

    def backward(self, microbatch: int, received: list[Tensor]) -> None:
        targets, sums, leaving = self._variant.backward.targets, self._variant.backward.epilogue.sums, {}
        tensors = [*self._saved.pop(microbatch), *self._tangents, *received]
        received.clear()
        for group in self._variant.run(tensors):
            while group:
                position, tensor = group.popitem()
                if position < len(targets):
                    self._batches.add_gradient(targets[position], tensor)
                elif position < len(targets) + len(sums):
                    self.hoisted.add(sums[position - len(targets)], tensor)
                else:
                    leaving[position] = tensor
                del tensor
        self._leaving = [leaving[position] for position in sorted(leaving)]
