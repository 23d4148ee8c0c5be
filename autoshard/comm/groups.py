"""The process groups along a mesh's axes, and the few collectives that run outside a step's graphs."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from autoshard._torch import distributed


class Groups:
    """The process groups of this rank. Each is made when first asked for, which all its ranks must do together."""

    def __init__(self, mesh: DeviceMesh, grid: torch.Tensor, coordinate: tuple[int, ...], device: torch.device) -> None:
        """`grid` has the global ranks of the mesh, or of a part of it, and `coordinate` is this rank's place in it."""
        self._mesh, self._grid, self._coordinate, self._device = mesh, grid, coordinate, device
        self._axes = tuple(range(mesh.ndim))
        self.everyone = self._members(self._axes)  # the global ranks, in row-major mesh order
        self.backend = distributed.backend_of(mesh.get_group(0), device)
        # Gloo's coalesced all-gather, which the plain functional one calls, takes CPU tensors only. With several in
        # flight, it also corrupts the heap now and then (torch 2.13).
        self.gathers_into_buffer = self.backend == "gloo"
        self._apart: dict[tuple[int, ...], frozenset[int]] = {}
        self._groups: dict[tuple[int, ...], Any] = {}

    def _members(self, axes: Sequence[int]) -> list[int]:
        index = tuple(slice(None) if axis in axes else place for axis, place in enumerate(self._coordinate))
        return self._grid[index].flatten().tolist()

    def ranks_apart(self, axes: Sequence[int]) -> frozenset[int]:
        """The global ranks that lie elsewhere than this one along some of the axes."""
        key = tuple(axes)
        if key not in self._apart:
            alike = self._members([axis for axis in self._axes if axis not in axes])
            self._apart[key] = frozenset(self.everyone).difference(alike)
        return self._apart[key]

    def along(self, axes: tuple[int, ...]) -> Any:
        """The ranks that differ from this one only along `axes`, in row-major order."""
        if axes not in self._groups:
            members, device = self._members(axes), self._device
            known: list[Any] = [self._mesh.get_group(axis) for axis in axes]
            world = dist.group.WORLD
            if distributed.serves(world, device) and distributed.backend_of(world, device) == self.backend:
                known.append(world)
            matches = [group for group in known if dist.get_process_group_ranks(group) == members]
            if matches:
                self._groups[axes] = matches[0]
            else:
                self._groups[axes] = distributed.private_group(members, self.backend, "data", self.timeout)
        return self._groups[axes]

    def among(self, axis: int, places: Sequence[int]) -> Any:
        """Those at some places along the axis. Only they need to ask."""
        members = self._members((axis,))
        if len(places) == len(members):
            return self.along((axis,))
        return distributed.private_group([members[place] for place in places], self.backend, "data", self.timeout)

    def link(self, axis: int, sender: int, receiver: int, purpose: str) -> Any:
        """A group of two for sends from one place along the axis to another, in which the sender is rank 0.

        Both ranks must ask together. It is connected on return, since NCCL would otherwise do that in the first send,
        and block the host until the receiver has come.
        """
        members = self._members((axis,))
        pair, purpose = [members[sender], members[receiver]], f"{purpose}_{self.name((axis,))}"

        def connect() -> Any:
            group = distributed.private_group(pair, self.backend, purpose, self.timeout)
            byte = torch.zeros(1, dtype=torch.uint8, device=self.transfer_device)
            (group.send([byte], 1, 0) if group.rank() == 0 else group.recv([byte], 0, 0)).wait()
            return group

        return distributed.once_per_world(distributed.name_for(f"link_{purpose}", pair), connect)

    @property
    def transfer_device(self) -> torch.device:
        """Where a tensor must lie to be sent or received. Gloo sends only from the host."""
        return torch.device("cpu") if self.backend == "gloo" else self._device

    @property
    def timeout(self) -> datetime.timedelta:
        return distributed.users_timeout(self._mesh.get_group(0), self._device)

    def broadcast_along(self, axis: int, place: int, tensor: torch.Tensor) -> torch.Tensor:
        """That of the rank at this place on the axis. The others' may be overwritten."""
        staged = tensor.contiguous().to(self._device)
        if staged.numel():
            self.along((axis,)).broadcast(staged.view(-1).view(torch.uint8), place).wait()
        return staged.to(tensor.device)

    def name(self, axes: tuple[int, ...]) -> str:
        """The name by which functional collectives know that group."""
        return str(self.along(axes).group_name)

    def all_gather(self, part: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
        """The flat parts of that group's ranks, one after another."""
        group = self.along(axes)
        whole = part.new_empty(group.size() * part.numel())
        started = distributed.functional.all_gather_into_tensor_out(part, group.size(), group.group_name, out=whole)
        return distributed.functional.wait_tensor(started)  # type: ignore[no-any-return]

    def maxima(self, numbers: Sequence[int]) -> list[int]:
        """Each position's greatest number on any rank. Under NCCL, this waits for the device."""
        if not self.has_others:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.int64, device="cpu" if self.backend == "gloo" else self._device)
        started = distributed.functional.all_reduce_(tensor, "max", self.name(self._axes))
        return distributed.functional.wait_tensor(started).tolist()  # type: ignore[no-any-return]

    @property
    def has_others(self) -> bool:
        """Whether there are other processes, which a fake process group lacks."""
        return len(self.everyone) > 1 and self.backend != "fake"

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Overwrite a contiguous tensor, on any device, with the first rank's."""
        if self.has_others and tensor.numel():
            data = tensor.view(-1).view(torch.uint8)
            staged = data.to(self._device)
            self.along(self._axes).broadcast(staged, 0).wait()
            if staged is not data and any(self._coordinate):
                data.copy_(staged)
