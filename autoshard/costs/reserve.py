"""The part of a device's memory that tensors cannot have, and so the default memory budget."""

from __future__ import annotations

from collections.abc import Sequence

from autoshard.costs.model import CostModel

# Estimates. These two lie outside torch's allocator, so neither the plan's peak nor torch's statistics show them.
_CUDA_CONTEXT_BYTES = 2**30  # with the kernels that it loads and the libraries' handles
_COMMUNICATOR_BYTES = 2**29  # NCCL's buffers for one process group
_PIPELINE_LINKS = 4  # groups of two: to and from each of a stage's two neighbours
_FRAGMENTATION = 0.04  # of the device
_HOST_SHARE = 0.7  # of a node's memory. The rest is for the processes, their data loaders and the page cache
_LEAST_RESERVE = 0.1  # of the device


def outside_allocator(costs: CostModel, mesh: Sequence[int], pipeline_ranks: int = 1) -> int:
    """The bytes that CUDA and NCCL take on one rank, if it gets every process group that a plan could ask for."""
    if costs.device_type != "cuda":
        return 0
    groups = 2 ** sum(size > 1 for size in mesh) - 1  # one for each set of the mesh's axes
    if pipeline_ranks > 1:
        groups += _PIPELINE_LINKS
    if pipeline_ranks > 2:
        groups += 1  # of the stages that share a tied weight
    return _CUDA_CONTEXT_BYTES + groups * _COMMUNICATOR_BYTES


def default_budget(costs: CostModel, mesh: Sequence[int], ranks_per_device: int, pipeline_ranks: int = 1) -> float:
    """A rank's share of its device, less a tenth or what CUDA, NCCL and fragmentation take, but at least half of it."""
    share = costs.device_memory / ranks_per_device
    left = (1 - _FRAGMENTATION) * share - outside_allocator(costs, mesh, pipeline_ranks)
    return max(min(left, (1 - _LEAST_RESERVE) * share), share / 2)


def default_host_budget(costs: CostModel, ranks_per_host: int) -> float:
    """The bytes that one rank may offload."""
    return float(_HOST_SHARE * costs.host["memory"] / ranks_per_host)
