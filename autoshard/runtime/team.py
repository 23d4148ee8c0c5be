"""The ranks of a mesh: their groups for tensors, and a side channel on the CPU for agreeing on things."""

from __future__ import annotations

import datetime
import itertools
import os
import pickle
import socket
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from autoshard._torch import distributed
from autoshard.errors import AutoshardError, AutoshardWarning
from autoshard.options import check_mesh
from autoshard.transport.host import Host

T = TypeVar("T")
_PATIENCE = datetime.timedelta(hours=2)  # for another rank to plan or compile; a rank that dies is noticed at once


class Team:
    def __init__(self, mesh: DeviceMesh) -> None:
        if not isinstance(mesh, DeviceMesh):
            raise AutoshardError(f"mesh must be a torch DeviceMesh, such as init_device_mesh returns, not {mesh!r}.")
        self.mesh = mesh
        self.shape, self.axis_names = check_mesh(tuple(mesh.shape), mesh.mesh_dim_names)
        coordinate = mesh.get_coordinate()
        if coordinate is None:
            raise AutoshardError(f"Rank {dist.get_rank()} is not in the mesh. Make this call on its ranks only.")
        self.coordinate = tuple(coordinate)
        self.device = torch.device("cpu")
        if mesh.device_type != "cpu":
            self.device = torch.device(mesh.device_type, torch.accelerator.current_device_index())
        self._grid = mesh.mesh
        self.axes = tuple(range(len(self.shape)))
        everyone = self._members(self.axes)
        self.rank, self.size = everyone.index(dist.get_rank()), len(everyone)  # in row-major mesh order
        self.backend = distributed.backend_of(mesh.get_group(0), self.device)
        self.timeout = distributed.timeout_of(mesh.get_group(0), self.device)
        self._groups: dict[tuple[int, ...], Any] = {}
        self._control = distributed.private_group(everyone, "gloo", "control", _PATIENCE) if self.size > 1 else None
        self._name = distributed.name_for("mesh", [everyone, *(group.group_name for group in mesh.get_all_groups())])
        self._host: Host | None = None

    def connect(self) -> None:
        """Set up the fastest transport for a step's collectives. All ranks must call this."""
        if self.backend == "gloo" and self.device.type == "cpu":
            seconds = self.timeout.total_seconds()
            self._host = Host.join(self._name, self._members(self.axes), dist.get_rank(), self.gather, seconds)

    def number_model(self) -> int:
        """1 for the first model on this mesh, and so on. All ranks must call this."""
        return self.from_first(next(distributed.once_per_world(f"{self._name} models", lambda: itertools.count(1))))

    @property
    def steps_on_gloo(self) -> bool:
        return self.backend == "gloo" and self._host is None

    def _members(self, axes: Sequence[int]) -> list[int]:
        index = tuple(slice(None) if axis in axes else place for axis, place in enumerate(self.coordinate))
        return self._grid[index].flatten().tolist()

    def group(self, axes: tuple[int, ...]) -> Any:
        """The ranks that differ from this one only along `axes`, in row-major order. All of them must ask together."""
        if axes not in self._groups:
            members = self._members(axes)
            known: list[Any] = [self.mesh.get_group(axis) for axis in axes]
            if distributed.backend_of(dist.group.WORLD, self.device) == self.backend:
                known.append(dist.group.WORLD)
            matches = [group for group in known if dist.get_process_group_ranks(group) == members]
            self._groups[axes] = (
                matches[0] if matches else distributed.private_group(members, self.backend, "data", self.timeout)
            )
        return self._groups[axes]

    def step_group(self, axes: tuple[int, ...]) -> str:
        """The name of the group over which a step's functional collectives go."""
        group = self.group(axes)
        return self._host.group_name(self._members(axes), group) if self._host else group.group_name

    def ranks_per_device(self) -> int:
        """The most ranks of this mesh that share one device's memory."""
        identity = (
            socket.gethostname(),
            str(self.device),
            self.device.type != "cpu" and os.getenv("CUDA_VISIBLE_DEVICES"),
        )
        places = self.gather(identity)
        return max(map(places.count, places))

    def start_max(self, numbers: Sequence[int]) -> Callable[[], list[int]]:
        """Begin taking the largest of each number over all ranks. Call the result to wait for them.

        This runs on every step. Each round doubles the ranks heard from, where gloo's own ring takes two hops a rank.
        """
        if self._host:
            largest = self._host.largest(numbers)
            return lambda: largest

        def post(known: Sequence[int], distance: int) -> Callable[[], list[int]]:
            if self._control is None or distance >= self.size:
                return lambda: list(known)
            mine = torch.tensor(known, dtype=torch.int64, device="cpu")
            theirs = torch.empty_like(mine)
            receive = self._control.recv([theirs], (self.rank - distance) % self.size, distance)
            send = self._control.send([mine], (self.rank + distance) % self.size, distance)

            def finish() -> list[int]:
                receive.wait(self.timeout)
                send.wait(self.timeout)
                return post(list(map(max, known, theirs.tolist())), 2 * distance)()

            return finish

        return post(numbers, 1)

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Overwrite a contiguous tensor with the first rank's."""
        if self.size > 1 and tensor.numel():
            group: Any = self._control if tensor.device.type == "cpu" else self.group(self.axes)
            group.broadcast(tensor.view(-1).view(torch.uint8), 0).wait()

    def from_first(self, item: T) -> T:
        """The first rank's object."""
        data = torch.frombuffer(bytearray(pickle.dumps(item)), dtype=torch.uint8)
        length = torch.tensor([len(data)], device="cpu")
        self.broadcast(length)
        data = data.new_empty(int(length)) if self.rank else data
        self.broadcast(data)
        return pickle.loads(data.numpy().tobytes()) if self.rank else item

    def gather(self, item: T) -> list[T]:
        """Every rank's object."""
        if self._control is None:
            return [item]
        data = torch.frombuffer(bytearray(pickle.dumps(item)), dtype=torch.uint8)
        longest = torch.tensor([len(data)], device="cpu")
        self._control.allreduce(longest, dist.ReduceOp.MAX).wait()
        rows = list(data.new_empty(self.size, int(longest)))
        self._control.allgather([rows], [torch.nn.functional.pad(data, (0, int(longest) - len(data)))]).wait()
        return [pickle.loads(row.numpy().tobytes()) for row in rows]

    def together(self, work: Callable[[], T]) -> T:
        """Do local work on every rank. If it fails on any, raise an AutoshardError on all."""
        failure = error = None
        try:
            result = work()
        except Exception as caught:
            error = caught
            failure = (
                caught if isinstance(caught, AutoshardError) else AutoshardError(f"{type(caught).__name__}: {caught}")
            )
        failures = self.gather(failure)
        for rank, first in enumerate(failures):
            if first is not None:
                first = failure if rank == self.rank and failure else first
                if None in failures:
                    first.add_note(f"This happened on rank {rank} of the mesh.")
                raise first from (first.__cause__ if first is error else error)
        return result

    def require_same(self, what: str, text: str, remedy: str) -> None:
        holders: dict[str, list[int]] = {}
        for rank, other in enumerate(self.gather(text)):
            holders.setdefault(other, []).append(rank)
        if len(holders) > 1:
            lines = [
                f"\n  rank {', '.join(map(str, ranks[:8]))}: {other}" for other, ranks in list(holders.items())[:4]
            ]
            raise AutoshardError(f"The ranks differ in {what}:{''.join(lines)}\n{remedy}")

    def warn(self, message: str) -> None:
        """Once for the whole mesh."""
        if self.rank == 0:
            warnings.warn(message, AutoshardWarning, stacklevel=2)
