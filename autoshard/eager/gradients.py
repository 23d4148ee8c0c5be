"""Averages the whole gradients that eager code and one rank's own programs make, and delivers the shards."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from autoshard.eager import transfers
from autoshard.eager.transfers import internal_ops
from autoshard.eager.units import ParamInfo
from autoshard.options import Options
from autoshard.params.weights import ModelWeights
from autoshard.planner.fit.budget import EagerRoom
from autoshard.runtime.execute.dtensors import gradient_for
from autoshard.runtime.execute.grad_accumulator import GradAccumulator

EAGER_CODE = "eager code"  # its name as an owner in the accumulator


class WholeGradients:
    """Gradients of sharded weights that are added up over the calls under `no_sync`, by the parameters' positions."""

    def __init__(self, weights: ModelWeights, infos: Sequence[ParamInfo], bucket: int) -> None:
        self._weights, self._infos, self._bucket = weights, infos, bucket
        self.sums: dict[int, Tensor] = {}

    @property
    def parameters(self) -> list[Tensor]:
        return [self._infos[index].parameter for index in self.sums]

    def reduce(self) -> list[Tensor]:
        order, shards, bucket = list(self.sums), dict[int, Tensor](), dict[int, Tensor]()
        with internal_ops():
            for index in order:
                bucket[index] = self.sums.pop(index)
                if not self.sums or sum(gradient.nbytes for gradient in bucket.values()) > self._bucket:
                    shards |= transfers.average(self._weights, bucket)()
            return [
                shards.pop(index).to(self._infos[index].parameter.device, self._infos[index].parameter.dtype)
                for index in order
            ]


class GradientReducer:
    """Serves one backward pass. All ranks call `enqueue`, `launch` and `finish` together."""

    def __init__(
        self,
        weights: ModelWeights,
        options: Options,
        accumulator: GradAccumulator,
        infos: Sequence[ParamInfo],
        room: EagerRoom,
        defers: bool,
        is_direct: bool,
    ) -> None:
        """If it `is_direct`, it adds to `.grad` itself. Otherwise autograd is to get the gradients from `take`."""
        self._weights, self._options, self._accumulator, self._infos = weights, options, accumulator, infos
        self._room, self._defers, self._is_direct = room, defers, is_direct
        self._offered: dict[int, Tensor] = {}  # this rank's, until it is their turn
        self._queued: dict[int, Tensor] = {}  # for the next bucket
        self._reducing: transfers.Finish | None = None
        self._finished: dict[int, Tensor] = {}
        self._unreduced: dict[int, Tensor] = {}  # new sums that `no_sync` is to hold
        self._replicas: set[int] = set()  # whose all-reduce it puts off
        self._served: set[int] = set()
        self._made: set[int] = set()  # those of the served that this rank has had a gradient for

    @property
    def missing(self) -> tuple[int, ...]:
        """The parameters for which this rank has sent only zeros."""
        return tuple(sorted(self._served - self._made))

    def offer(self, gradients: Mapping[int, Tensor]) -> None:
        with internal_ops():
            for index, gradient in gradients.items():
                self._offered[index] = gradient.to_dense().to(self._options.reduce_dtype(gradient.dtype))

    def enqueue(self, indices: Sequence[int]) -> None:
        """A rank that has no gradient for one of these, or none yet, sends zeros."""
        self._served.update(indices)
        self._made.update(self._offered.keys() & indices)
        with internal_ops():
            for index in indices:
                info, gradient = self._infos[index], self._offered.pop(index, None)
                if gradient is None:
                    dtype = self._options.reduce_dtype(info.dtype)
                    gradient = torch.zeros(info.slot.shape, dtype=dtype, device=self._weights.comm.device)
                if not (self._defers and self._put_off(index, gradient)):
                    _add(self._queued, index, gradient)

    def _put_off(self, index: int, gradient: Tensor) -> bool:
        """Autograd may have given the same tensor to others, so what is kept and added to is a copy."""
        if not self._infos[index].is_sharded:
            self._replicas.add(index)
            self._receive(index, gradient.clone(memory_format=torch.contiguous_format))
            return True
        held = self._accumulator.sums.get(EAGER_CODE)
        sums = held.sums if isinstance(held, WholeGradients) else {}
        if (total := sums.get(index, self._unreduced.get(index))) is not None:
            total.add_(gradient)
            return True
        taken = sum(total.nbytes for total in (*sums.values(), *self._unreduced.values()))
        if taken + gradient.nbytes > self._room.held_gradients:
            return False
        self._unreduced[index] = gradient.clone()
        return True

    def is_full(self, limit: int) -> bool:
        return sum(gradient.nbytes for gradient in self._queued.values()) > limit

    def launch(self) -> None:
        """Start averaging what is queued, once the bucket before it has been delivered."""
        with internal_ops():
            self.wait()
            if self._queued:
                self._reducing = transfers.average(self._weights, self._queued)

    def wait(self) -> None:
        finish, self._reducing = self._reducing, None
        with internal_ops():
            for index, shard in (finish() if finish else {}).items():
                self._receive(index, shard)

    def _receive(self, index: int, shard: Tensor) -> None:
        """One that may turn out to be nobody's gradient waits until the end."""
        parameter = self._infos[index].parameter
        shard = shard.to(parameter.device, parameter.dtype)
        _add(self._finished, index, gradient_for(parameter, shard) if self._weights.dtensors else shard)
        if self._is_direct and index in self._made:
            self._accumulate(index)

    def receive_from_program(self, index: int, gradient: Tensor) -> None:
        """For a gradient that a submodule's program has reduced, and that autograd on this rank knows nothing of."""
        self._made.add(index)
        with internal_ops():
            _add(self._finished, index, gradient)

    def _accumulate(self, index: int) -> None:
        parameter, gradient = self._infos[index].parameter, self._finished.pop(index)
        if parameter.grad is None:
            parameter.grad = gradient
        else:
            parameter.grad.add_(gradient)

    def finish(self, unused: Collection[int]) -> None:
        """Wait for all reductions. The `unused` parameters had a gradient on no rank, and get none."""
        self.launch()
        self.wait()
        for index in unused:
            self._finished.pop(index, None)
            self._unreduced.pop(index, None)
        with internal_ops():
            for index in list(self._finished) if self._is_direct else ():
                self._accumulate(index)
            for index in sorted(self._replicas.difference(unused)):
                self._accumulator.add(self._infos[index].parameter, self._weights.comm.axes)
            if self._unreduced:
                held = self._accumulator.sums.get(EAGER_CODE)
                if not isinstance(held, WholeGradients):
                    held = WholeGradients(self._weights, self._infos, self._room.bucket)
                held.sums |= self._unreduced
                self._accumulator.hold_sums(EAGER_CODE, held)
        self._served, self._made, self._replicas, self._unreduced = set(), set(), set(), {}

    def take(self, index: int) -> Tensor | None:
        return self._finished.pop(index, None)

    def take_all(self) -> dict[Tensor, Tensor]:
        finished, self._finished = self._finished, {}
        return {self._infos[index].parameter: gradient for index, gradient in finished.items()}


def _add(totals: dict[int, Tensor], index: int, term: Tensor) -> None:
    totals[index] = totals[index] + term if index in totals else term
