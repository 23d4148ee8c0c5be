"""The ranks of a mesh, and where they run."""

from __future__ import annotations

import contextlib
import functools
import itertools
import socket
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from autoshard._torch import distributed
from autoshard.comm.groups import Groups
from autoshard.comm.object_collectives import ObjectCollectives
from autoshard.comm.store_channel import StoreChannel
from autoshard.costs.topology import Topology
from autoshard.errors import AutoshardError
from autoshard.options import check_mesh


class MeshContext(ObjectCollectives):
    """This rank's view of a mesh. Ranks are numbered in row-major mesh order.

    All ranks make it together, at the start of `activity`. Tensors travel through `groups`, and small objects and
    errors through the methods of `ObjectCollectives`.
    """

    def __init__(self, mesh: DeviceMesh, activity: str, pipeline_axis: Any = None) -> None:
        if not isinstance(mesh, DeviceMesh):
            raise AutoshardError(f"mesh must be a torch DeviceMesh, such as init_device_mesh returns, not {mesh!r}.")
        self.mesh = mesh
        self.shape, self.axis_names = check_mesh(tuple(mesh.shape), mesh.mesh_dim_names, pipeline_axis)
        coordinate = mesh.get_coordinate()
        if coordinate is None:
            raise AutoshardError(f"Rank {dist.get_rank()} is not in the mesh. Make this call on its ranks only.")
        self.coordinate = tuple(coordinate)
        self.device = torch.device("cpu")
        if mesh.device_type != "cpu":
            self.device = torch.device(mesh.device_type, torch.accelerator.current_device_index())
        self.axes = tuple(range(len(self.shape)))
        self.groups = Groups(mesh, mesh.mesh, self.coordinate, self.device)
        everyone = self.groups.everyone
        rank, size = everyone.index(dist.get_rank()), len(everyone)
        # Meshes over groups of their own get channels of their own, so that threads can use them side by side.
        shared = [group.group_name for group in mesh.get_all_groups() if group.size() == size]
        self._name = distributed.name_for("mesh", [everyone, shared])
        channel = self._open_channel(rank, size) if self.groups.has_others else None
        super().__init__(rank, size, channel)
        self.barrier(activity)
        if channel is not None and not channel.hosts:
            channel.connect(activity)

    def _open_channel(self, rank: int, size: int) -> StoreChannel:
        timeout = functools.partial(_timeout_seconds, weakref.ref(self.mesh.get_group(0)), self.device)
        return _channel_named(self._name, rank, size, timeout)

    def for_thread(self, activity: str) -> ObjectCollectives:
        """Return collectives that another thread can use beside these, even once the process group is destroyed.

        All ranks must ask together.
        """
        if self._channel is None:
            return ObjectCollectives(self.rank, self.size)
        seconds = self._channel.store_barrier.timeout()
        channel = _channel_named(f"{self._name} {activity}", self.rank, self.size, lambda: seconds)
        channel.store_barrier.neighbours = self._channel.store_barrier.neighbours
        return ObjectCollectives(self.rank, self.size, channel)

    def number_model(self) -> int:
        """1 for the first model on this mesh, and so on. All ranks must call this."""
        if self._channel is not None:
            self._channel.forget_differences()
        return self.from_first(next(distributed.once_per_world(f"{self._name} models", lambda: itertools.count(1))))

    def topology(self) -> Topology:
        """All ranks must ask together."""
        ranks = tuple(self.groups.everyone)
        if self._channel is None:
            return Topology(ranks, hosts=(), ranks_per_device=1, backend=self.groups.backend)
        # A GPU's index says nothing where each rank is shown only its own, as under Slurm.
        gpu = str(torch.cuda.get_device_properties(self.device).uuid) if self.device.type == "cuda" else ""
        places = self.gather((socket.gethostname(), gpu))
        return Topology.of(ranks, places, self.groups.backend)


class SubmeshContext(MeshContext):
    """The ranks of a mesh that have this rank's place on some axes. Its mesh has those axes with a size of 1."""

    def __init__(self, comm: MeshContext, axes: tuple[int, ...]) -> None:
        self._comm, self.mesh, self.device = comm, comm.mesh, comm.device
        self.axes, self.axis_names = comm.axes, comm.axis_names
        index = tuple(slice(at, at + 1) if axis in axes else slice(None) for axis, at in enumerate(comm.coordinate))
        grid = comm.mesh.mesh[index]
        self.shape = tuple(grid.shape)
        self.coordinate = tuple(0 if axis in axes else at for axis, at in enumerate(comm.coordinate))
        self.groups = Groups(self.mesh, grid, self.coordinate, self.device)
        everyone = self.groups.everyone
        rank, size = everyone.index(dist.get_rank()), len(everyone)
        self._name = distributed.name_for("part", [everyone, comm._name])
        ObjectCollectives.__init__(self, rank, size, self._open_channel(rank, size) if self.groups.has_others else None)

    def busy(self) -> contextlib.AbstractContextManager[Any]:
        both = contextlib.ExitStack()
        both.enter_context(self._comm.busy())
        both.enter_context(super().busy())
        return both

    def warn(self, message: str, any_rank: bool = False) -> None:
        self._comm.warn(message, any_rank)


def _channel_named(name: str, rank: int, size: int, timeout: Callable[[], float]) -> StoreChannel:
    """Return the world's one channel of that name, which waits for `timeout()` seconds from now on."""
    store = distributed.store_for(name)
    channel: StoreChannel = distributed.once_per_world(name, lambda: StoreChannel(store, rank, size, timeout))
    channel.store_barrier.timeout = timeout
    return channel


def _timeout_seconds(group: weakref.ref[Any], device: torch.device) -> float:
    """Read anew for every long wait, since it can be changed. The reference is weak so that the world can be freed."""
    return distributed.users_timeout(group(), device).total_seconds()
