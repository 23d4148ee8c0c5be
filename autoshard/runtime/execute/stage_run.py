"""One stage during one call, as the schedule drives it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from autoshard._torch.pipelining import ScheduledStage
from autoshard.comm.p2p import Message, PipelineP2P
from autoshard.graph.ir import Value
from autoshard.graph.sizes import concrete_shape
from autoshard.runtime.execute.microbatches import MicrobatchInputs, add_to
from autoshard.runtime.execute.stage_graphs import StageGraphs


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
        graphs: StageGraphs,
        outputs: Sequence[int],
        feeds: MicrobatchInputs,
        results: StageResults,
        p2p: PipelineP2P | None,
    ) -> None:
        super().__init__(*place)
        self.trains = True  # whether backward will follow forward
        self._graphs, self._program, self._outputs = graphs, graphs.program, outputs
        self._feeds, self._results, self._p2p = feeds, results, p2p
        self._given: dict[Value, Tensor] = {}
        self._saved: dict[int, dict[Value, Tensor]] = {}
        self._arriving: dict[tuple[bool, int], Message] = {}
        self._leaving: list[Tensor] = []
        read = {value for compiled in graphs.passes for value in compiled.graph.inputs}
        self._reads = [index for index, value in enumerate(self._program.inputs) if value in read]

    def open(self) -> None:
        """Before the first microbatch."""
        program, feeds = self._program, self._feeds
        self._given = dict(zip(program.coordinates, feeds.coordinates, strict=True))
        self.read_feeds()
        self._given.update(zip(program.prologue.outputs, self._graphs.prologue(self._given), strict=True))
        for value in filter(None, program.tangents):
            shape = concrete_shape(value.shape)
            self._given[value] = torch.full(shape, feeds.loss_weight, dtype=value.dtype, device=value.device)

    def read_feeds(self) -> None:
        self._given.update(zip(self._program.inputs, self._feeds.tensors, strict=True))

    def drop_weights(self) -> None:
        for value in self._program.prologue.outputs:
            del self._given[value]

    def close(self) -> None:
        """After the last microbatch."""
        epilogue, gradients = self._graphs.backward.epilogue, self._results.gradients
        sums = {value: gradients.pop(value) for value in epilogue.sums}
        for index, gradient in zip(epilogue.targets, self._graphs.epilogue(self._given, sums), strict=True):
            add_to(gradients, index, gradient, gradient.dtype)

    def receive(self, backward: bool, microbatch: int) -> None:
        assert self._p2p is not None
        self._arriving[backward, microbatch] = self._p2p.receive(self._program.received[backward], backward)

    def send(self, backward: bool, microbatch: int) -> None:
        assert self._p2p is not None
        leaving, self._leaving = self._leaving, []
        self._p2p.send(leaving, backward)

    def run(self, backward: bool, microbatch: int) -> None:
        received, values = {}, self._program.received[backward]
        if self._p2p is not None and (backward, microbatch) in self._arriving:
            message = self._arriving.pop((backward, microbatch))
            received = dict(zip(values, self._p2p.take(message, values), strict=True))
            del message
        if backward:
            self.backward(microbatch, received)
        else:
            self.forward(microbatch, received)

    def forward(self, microbatch: int, received: dict[Value, Tensor]) -> None:
        program, graphs, feeds = self._program, self._graphs, self._feeds
        own = {program.inputs[index]: tensor for index, tensor in feeds.changing(microbatch, self._reads).items()}
        own[program.seed] = feeds.seed(microbatch)
        received |= own
        made = {
            position: tensor for group in graphs.run(False, self._given, received) for position, tensor in group.items()
        }
        results, (outputs, updates, sent) = [made[position] for position in range(len(made))], graphs.ends
        for position, tensor in zip(self._outputs, results[:outputs], strict=True):
            earlier = self._results.outputs.get(position, []) if feeds.loss_weight < 1 and not position else []
            self._results.outputs[position] = [*earlier, tensor]
        feeds.updates.update(zip(graphs.updated, results[outputs:updates], strict=True))
        self._leaving = results[updates:sent]
        if self.trains:
            self._saved[microbatch] = own | dict(zip(graphs.parts.saved, results[sent:], strict=True))

    def backward(self, microbatch: int, received: dict[Value, Tensor]) -> None:
        backward, results, leaving = self._graphs.backward, self._results, {}
        totals: list[Value | int] = [*backward.targets, *backward.epilogue.sums]
        received |= self._saved.pop(microbatch)
        for group in self._graphs.run(True, self._given, received):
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
