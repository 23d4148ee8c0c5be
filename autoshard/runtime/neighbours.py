"""Sends tensors to the neighbouring stages of a pipeline, and shares a stage's results with all the others."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoshard._torch.autograd import labelled
from autoshard.errors import AutoshardError
from autoshard.graph.ir import Value
from autoshard.graph.sizes import concrete_shape
from autoshard.runtime.team import Team

WAIT_LABEL = "autoshard wait for a stage"  # the profiler's name for it


def blank(value: Value) -> Tensor:
    return torch.empty(concrete_shape(value.shape), dtype=value.dtype, device=value.device)


class Message(NamedTuple):
    """Tensors on their way, which must stay alive until then."""

    tensors: list[Tensor]
    works: list[Any]


class Neighbours:
    """The ranks along the pipeline's axis. Bytes travel, so every dtype can."""

    def __init__(self, team: Team, axis: int) -> None:
        self._groups, self._axis, self._place = team.groups, axis, team.coordinate[axis]
        self._group = team.groups.along((axis,))
        self._is_gloo = team.groups.backend == "gloo"
        self._device = torch.device("cpu") if self._is_gloo else team.device  # gloo sends only from the host
        self._sending: dict[bool, Message] = {}

    def _peer(self, step: int) -> int:
        return int((self._place + step) % self._group.size())

    def send(self, tensors: Sequence[Tensor], backward: bool) -> None:
        """It first waits for the one before in that direction, whose receive the schedule has posted earlier."""
        if backward in self._sending:
            self._wait(self._sending.pop(backward))
        flat = [_as_bytes(tensor.to(self._device)) for tensor in tensors if tensor.numel()]
        with self._failing():
            works = [self._group.send([tensor], self._peer(-1 if backward else 1), 0) for tensor in flat]
        self._sending[backward] = Message(flat, works)

    def receive(self, values: Sequence[Value], backward: bool) -> Message:
        tensors = [torch.empty(concrete_shape(value.shape), dtype=value.dtype, device=self._device) for value in values]
        peer = self._peer(1 if backward else -1)
        with self._failing():
            return Message(tensors, [self._group.recv([_as_bytes(t)], peer, 0) for t in tensors if t.numel()])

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
