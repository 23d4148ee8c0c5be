"""The two things that have a price: an op on one rank, and a collective on a group of ranks."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

OP_KINDS = ("matmul", "attention", "convolution", "pointwise", "optimizer", "other")
ATTENTION_KERNELS = ("cudnn", "flash", "efficient", "math")
COLLECTIVE_KINDS = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")


@dataclass(frozen=True)
class Op:
    """Describes one op as one rank runs it, for a cost model to price.

    `target` is a torch op overload, or a name such as "optimizer_step". `bytes` counts what is read plus what is
    written. `kind` is one of `OP_KINDS`; "pointwise" covers all that a compiler can fuse: elementwise ops,
    reductions, norms and copies. For attention, `kernels` are those of `ATTENTION_KERNELS` that a GPU could run it
    with. `launches` is more than 1 for grouped products that run expert by expert.
    """

    target: Any
    flops: int
    bytes: int
    dtype: torch.dtype = torch.float32
    kind: str = "other"
    kernels: tuple[str, ...] = ()
    launches: int = 1

    def __repr__(self) -> str:
        # A plain function's text holds its address, which differs between processes.
        target = str(self.target)
        if " at 0x" in target:
            target = getattr(self.target, "__qualname__", type(self.target).__qualname__)
        return f"Op(target={target}, flops={self.flops}, bytes={self.bytes}, dtype={self.dtype}, kind={self.kind!r})"


@dataclass(frozen=True)
class Collective:
    """Describes one collective over the mesh axes named in `axes`, for a cost model to price.

    `kind` is one of `COLLECTIVE_KINDS`. `bytes` is the whole buffer, as nccl-tests counts it: the gathered output,
    the input before it is scattered, or one rank's all-to-all input. `dims` are the indices of `axes` in `mesh_shape`;
    without the two, the group is taken to be consecutive ranks. On a running mesh, `nodes` has each rank's node, in
    row-major mesh order; without it, the ranks fill the nodes in that order.
    """

    kind: str
    bytes: int
    group_size: int
    axes: tuple[str, ...]
    mesh_shape: tuple[int, ...] = ()
    dims: tuple[int, ...] = ()
    nodes: tuple[int, ...] = field(default=(), repr=False)

    def spread(self, node_size: int) -> tuple[int, int]:
        """The number of nodes that the first rank's group spans, and the fewest ranks that it has on one of them."""
        shape, dims = (self.mesh_shape, self.dims) if self.mesh_shape and self.dims else ((self.group_size,), (0,))
        strides = {dim: math.prod(shape[dim + 1 :]) for dim in dims}
        offsets = [range(0, shape[dim] * stride, stride) for dim, stride in strides.items()]
        members = map(sum, itertools.product(*offsets))
        ranks_by_node = Counter(self.nodes[rank] if self.nodes else rank // node_size for rank in members)
        return len(ranks_by_node), min(ranks_by_node.values())
