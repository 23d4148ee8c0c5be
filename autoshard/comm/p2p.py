"""Sends tensors to the neighbouring stages of a pipeline, and shares a stage's results with all the others."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoshard._torch.autograd import labelled
from autoshard.comm.mesh import MeshContext
from autoshard.errors import AutoshardError
from autoshard.graph.ir import Value
from autoshard.graph.sizes import concrete_shape

WAIT_LABEL = "autoshard wait for a stage"  # the profiler's name for it
_SENDER, _RECEIVER = 0, 1  # their ranks in the group of a link


def blank(value: Value) -> Tensor:
    return torch.empty(concrete_shape(value.shape), dtype=value.dtype, device=value.device)


class Message(NamedTuple):
    """Tensors on their way, which must stay alive until then."""

    tensors: list[Tensor]
    works: list[Any]


class PipelineP2P:
    """This rank's connections to the stages before and after its own. Tensors travel as bytes, so every dtype can.

    Each direction of each edge between two stages has a process group of its own. NCCL runs all the transfers of one
    group on one stream if `init_process_group` was given a `device_id`. On a shared group, a receive that is posted
    early would then hold up the sends behind it.

    All ranks along the axis must construct this together. In an `interleaved` pipeline, the last rank's stages are
    followed by stages on the first.
    """

    def __init__(self, comm: MeshContext, axis: int, interleaved: bool) -> None:
        self._groups, self._axis, self._place = comm.groups, axis, comm.coordinate[axis]
        self._is_gloo = comm.groups.backend == "gloo"
        self._device = comm.groups.transfer_device
        # These three have an entry for forward (False) and one for backward (True).
        self._sending: dict[bool, Message] = {}
        self._outgoing: dict[bool, Any] = {}
        self._incoming: dict[bool, Any] = {}
        with self._failing():
            self._connect(comm.shape[axis], interleaved)

    def _connect(self, ranks: int, interleaved: bool) -> None:
        """Connecting blocks both ends, so all ranks take the edges in one order, in which half can connect at once."""
        for earlier in sorted(range(ranks if interleaved else ranks - 1), key=lambda place: place % 2):
            later = (earlier + 1) % ranks
            for backward, sender, receiver in ((False, earlier, later), (True, later, earlier)):
                if self._place in (sender, receiver):
                    links = self._outgoing if self._place == sender else self._incoming
                    purpose = "gradients" if backward else "activations"
                    links[backward] = self._groups.link(self._axis, sender, receiver, purpose)

    def send(self, tensors: Sequence[Tensor], backward: bool) -> None:
        """It first waits for the one before in that direction, whose receive the schedule has posted earlier."""
        if backward in self._sending:
            self._wait(self._sending.pop(backward))
        flat = [_as_bytes(tensor.to(self._device)) for tensor in tensors if tensor.numel()]
        with self._failing():
            works = [self._outgoing[backward].send([tensor], _RECEIVER, 0) for tensor in flat]
        self._sending[backward] = Message(flat, works)

    def receive(self, values: Sequence[Value], backward: bool) -> Message:
        tensors = [torch.empty(concrete_shape(value.shape), dtype=value.dtype, device=self._device) for value in values]
        with self._failing():
            works = [self._incoming[backward].recv([_as_bytes(t)], _SENDER, 0) for t in tensors if t.numel()]
        return Message(tensors, works)

    def take(self, message: Message, values: Sequence[Value]) -> list[Tensor]:
        self._wait(message)
        return [tensor.to(value.device) for tensor, value in zip(message.tensors, values, strict=True)]

    def finish(self) -> None:
        while self._sending:
            self._wait(self._sending.popitem()[1])

    def _wait(self, message: Message) -> None:
        # Gloo's sends ignore a timeout that was set after the group was made. NCCL would block the host on one.
        timeout = [self._groups.timeout] if self._is_gloo else []
        with self._failing():
            for work in message.works:
                work.wait(*timeout)

    def share(self, tensor: Tensor, holder: int) -> Tensor:
        """That of the rank at the place `holder`. The others pass one to receive it in."""
        with self._failing():
            return self._groups.broadcast_along(self._axis, holder, tensor)

    def add_up(self, tensor: Tensor, holders: Sequence[int]) -> Tensor:
        """Over the ranks at those places, which all call this."""
        with self._failing():
            self._groups.among(self._axis, holders).allreduce([tensor := tensor.contiguous()]).wait()
        return tensor

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            with labelled(WAIT_LABEL):
                yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise AutoshardError(
                f"Rank {self._place} of the pipeline lost another stage, which has died, failed or taken longer than "
                f"the process group's timeout. That rank's own error has the cause. Restart the job. ({error})"
            ) from error


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)
