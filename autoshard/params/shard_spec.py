"""Where a shard lies in its whole tensor, and the conversions and collectives between the two."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from autoshard._torch.distributed import functional
from autoshard._torch.tracing import first_order_only
from autoshard.comm.mesh import MeshContext
from autoshard.graph.layout import Layout, OnStages, Shard, digits, is_held_at, local_shape, sharding_axes
from autoshard.graph.sizes import Shape
from autoshard.params.redistribute import join_shards, pad


class ShardSpec:
    """The whole shape and the layout of a `ShardedTensor`. Its methods take and return plain tensors.

    A shard may end in padding along each sharded dimension. `unpadded` is the view of it that holds real elements.
    """

    def __init__(self, name: str, shape: Shape, layout: Layout, comm: MeshContext, is_dtensor: bool = False) -> None:
        """`name` is that of the parameter from which the tensor comes, for error messages."""
        self.is_dtensor = is_dtensor  # whether users get a DTensor in its place, under dtensor_params=True
        self.name, self.shape, self.layout, self.comm = name, torch.Size(shape), layout, comm
        self.is_sharded = bool(sharding_axes(layout))
        self.is_held = is_held_at(layout, comm.coordinate)  # false on the pipeline stages that have no part of it
        self.local_shape = local_shape(shape, layout, comm.shape) if self.is_held else (0, *shape[1:])
        self.key = shape, layout, tuple(comm.groups.everyone), comm.shape  # equal for shards that line up
        # Runs the reduction that no_sync has put off, if this is a parameter's gradient and there is one.
        self.finish_gradient: Callable[[], None] = lambda: None
        self.is_offloaded = self.offloads_state = (
            False  # whether the shards, or an optimizer's for them, are on the host
        )

    @property
    def device(self) -> torch.device:
        """Where the shards live."""
        return torch.device("cpu") if self.is_offloaded else self.comm.device

    @functools.cached_property
    def of_state(self) -> ShardSpec:
        """That of an optimizer's state for this parameter."""
        spec = copy.copy(self)
        spec.is_offloaded |= self.offloads_state
        return spec

    @functools.cached_property
    def is_first_copy(self) -> bool:
        """Whether this is the first of the ranks that hold these elements, and so the one to count them."""
        return all(
            isinstance(placement, Shard) or place == (placement.ranks[0] if isinstance(placement, OnStages) else 0)
            for placement, place in zip(self.layout, self.comm.coordinate, strict=True)
        )

    @functools.cached_property
    def indices(self) -> dict[int, Tensor]:
        """For each sharded dimension, the positions in the whole tensor of this rank's elements."""
        found = {}
        for dim in {placement.dim for placement in self.layout if isinstance(placement, Shard)}:
            with torch.inference_mode(False):
                positions = torch.arange(self.shape[dim], device="cpu")
                for block, axis in digits(self.layout, dim):
                    positions = positions[positions // block % self.comm.shape[axis] == self.comm.coordinate[axis]]
            found[dim] = positions
        return found

    @functools.cached_property
    def _unpadded_shape(self) -> Shape:
        sizes = enumerate(self.local_shape)
        return tuple(len(self.indices[dim]) if dim in self.indices and self.is_held else size for dim, size in sizes)

    @functools.cached_property
    def is_padded(self) -> bool:
        return self._unpadded_shape != self.local_shape

    def unpadded(self, shard: Tensor) -> Tensor:
        return shard[tuple(map(slice, self._unpadded_shape))] if self.is_padded else shard

    def padded(self, part: Tensor) -> Tensor:
        return pad(part, self.local_shape)

    def select(self, operand: Tensor) -> Tensor:
        """The part of a whole tensor, or of one that broadcasts to it, which lines up with the unpadded shard."""
        if not self.is_held:
            return operand.new_empty(self.local_shape) if operand.ndim else operand
        for dim, positions in self.indices.items():
            own = dim - len(self.shape) + operand.ndim
            if own >= 0 and operand.shape[own] == self.shape[dim]:
                operand = operand.index_select(own, positions.to(operand.device))
        return operand

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's shard of a whole tensor. That of a replicated tensor is the tensor itself."""
        return self.padded(self.select(whole)) if self.is_held else whole.new_empty(self.local_shape)

    def barrier(self, operation: str) -> None:
        """Raise on all ranks unless all are about to do this, since a collective of one rank alone would hang."""
        self.comm.barrier(f"{operation} of {self.name}")

    def gather(self, shard: Tensor, operation: str) -> Tensor:
        """The whole tensor, on the shard's device. That of a replicated tensor shares the shard's memory."""
        if not self.is_sharded:
            return shard
        if shard.is_meta:
            return shard.new_empty(self.shape)
        self.barrier(operation)
        staged = shard.resolve_conj().resolve_neg().to(self.comm.device)
        return join_shards(staged, tuple(self.shape), self.layout, self.comm).to(shard.device)

    def all_reduce(self, tensor: Tensor, op: str = "sum") -> Tensor:
        """The reduction over all ranks of the mesh, as a new tensor. A barrier must come first."""
        if not self.comm.has_others:
            return tensor.clone()
        staged = tensor.resolve_conj().to(self.comm.device).contiguous()
        staged = torch.view_as_real(staged) if tensor.is_complex() else staged
        total = functional.wait_tensor(functional.all_reduce(staged, op, self.comm.groups.name(self.comm.axes)))
        return (torch.view_as_complex(total) if tensor.is_complex() else total).to(tensor.device)

    def mean_gradient(self, gradient: Tensor, operation: str) -> Tensor:
        """Average a whole gradient over the ranks, since the loss that counts is the mean of theirs."""
        first_order_only(f"{operation} of {self.name}")
        self.barrier(f"the backward pass of {operation}")
        return self.all_reduce(gradient.to_dense() / (self.comm.size if self.comm.has_others else 1))


def by_mesh(specs: Sequence[ShardSpec]) -> list[list[int]]:
    """The positions of the specs that lie on each mesh, so that one collective can serve each group."""
    groups: dict[object, list[int]] = {}
    for position, spec in enumerate(specs):
        groups.setdefault(spec.key[2:], []).append(position)
    return list(groups.values())
