"""Steps torch's Muon on shards, with each matrix orthogonalised on one rank.

The momentum stays sharded. In each round, one all-to-all brings every rank the shards of its own matrices, and a second
one returns the results.
"""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from autoshard._torch import optimizers as torchs
from autoshard._torch.distributed import functional
from autoshard._torch.overrides import local_shards
from autoshard.comm.mesh import MeshContext
from autoshard.costs.optimizers import orthogonalising_flops, round_elements
from autoshard.graph.layout import Layout, is_held_at, local_numel, sharding_axes, within_stage
from autoshard.graph.sizes import Shape
from autoshard.params.redistribute import from_rows, to_rows
from autoshard.params.shard_spec import ShardSpec, by_mesh
from autoshard.params.sharded_tensor import spec_of


def is_distributable(optimizer: Optimizer) -> bool:
    """Whether it is torch's Muon on a parallelized model's matrices.

    Without Nesterov momentum, torch normalises a bfloat16 buffer in place, which only its own step repeats.
    """
    return type(optimizer) is torch.optim.Muon and all(
        spec_of(parameter) and not parameter.is_complex() and (group["nesterov"] or parameter.dtype != torch.bfloat16)
        for group in optimizer.param_groups
        for parameter in group["params"]
    )


@functools.cache
def _holders(layout: Layout, mesh: Shape) -> dict[int, tuple[int, tuple[int, ...]]]:
    """For each rank that holds a shard: the number of the shard, and which of its copies that rank has."""
    axes, found = sharding_axes(within_stage(layout)), {}
    for rank, place in enumerate(itertools.product(*map(range, mesh))):
        if is_held_at(layout, place):
            number = functools.reduce(lambda number, axis: number * mesh[axis] + place[axis], axes, 0)
            found[rank] = number, tuple(at for axis, at in enumerate(place) if axis not in axes)
    return found


class _MuonMatrix(NamedTuple):
    """A Muon matrix is a parameter that has a gradient, with its optimizer's settings."""

    parameter: Tensor
    spec: ShardSpec
    group: Mapping[str, Any]

    @property
    def holders(self) -> dict[int, tuple[int, tuple[int, ...]]]:
        return _holders(self.spec.layout, self.spec.comm.shape)

    @property
    def shard_numel(self) -> int:
        return local_numel(self.spec.shape, within_stage(self.spec.layout), self.spec.comm.shape)

    def sends(self, rank: int, owner: int) -> bool:
        """Of the ranks that hold the same shard, the one sends it that has the same copy as the owner."""
        return rank in self.holders and self.holders[rank][1] == self.holders[owner][1]


def rounds_of(matrices: Sequence[_MuonMatrix], ranks: int) -> Iterator[list[list[_MuonMatrix]]]:
    """Each round's matrices by their owners. The dearest go first, each to the holder with the least work so far."""
    most = round_elements([math.prod(matrix.spec.shape) for matrix in matrices], ranks)
    owned, work, elements = [list[_MuonMatrix]() for _ in range(ranks)], [0] * ranks, [0] * ranks
    for matrix in sorted(matrices, key=lambda matrix: -orthogonalising_flops(matrix.spec.shape)):
        owner = min(matrix.holders, key=work.__getitem__)
        if elements[owner] + math.prod(matrix.spec.shape) > most:
            yield owned
            owned, work, elements = [[] for _ in range(ranks)], [0] * ranks, [0] * ranks
        owned[owner].append(matrix)
        work[owner] += orthogonalising_flops(matrix.spec.shape)
        elements[owner] += math.prod(matrix.spec.shape)
    yield owned


@local_shards()
@torch.no_grad()
def step_muon(optimizer: Optimizer) -> None:
    """All ranks must call this together."""
    matrices = [
        _MuonMatrix(parameter, parameter._shard_spec, group)
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter.grad is not None
    ]
    for positions in by_mesh([matrix.spec for matrix in matrices]):
        together = [matrices[position] for position in positions]
        comm, names = together[0].spec.comm, " ".join(matrix.spec.name for matrix in together)
        comm.barrier(f"Muon's step of {len(together)} matrices [{zlib.crc32(names.encode()):08x}]")
        for owned in rounds_of(together, comm.size):
            _step_round(optimizer, comm, owned)


def _step_round(optimizer: Optimizer, comm: MeshContext, owned: list[list[_MuonMatrix]]) -> None:
    me, ranks, mine = comm.rank, range(comm.size), owned[comm.rank]
    held = [[matrix for matrix in matrices if me in matrix.holders] for matrices in owned]
    updates = [[(matrix, _with_momentum(optimizer, matrix)) for matrix in matrices] for matrices in held]
    sent = [[update for matrix, update in updates[owner] if matrix.sends(me, owner)] for owner in ranks]
    del updates
    expected = [[matrix for matrix in mine if matrix.sends(rank, me)] for rank in ranks]
    shards: dict[int, list[Tensor]] = {id(matrix): [] for matrix in mine}
    for matrix, shard in _exchange(comm, sent, expected):
        shards[id(matrix)].append(shard)
    results = [_orthogonalised(matrix, shards.pop(id(matrix))) for matrix in mine]
    sent = [
        [rows[matrix.holders[rank][0]] for matrix, rows in zip(mine, results, strict=True) if rank in matrix.holders]
        for rank in ranks
    ]
    del results
    for (parameter, spec, group), update in _exchange(comm, sent, held):
        rate: Any = group["lr"].squeeze() if isinstance(group["lr"], Tensor) else group["lr"]
        parameter.mul_(1 - rate * group["weight_decay"])
        parameter.add_(update.view(parameter.shape), alpha=-torchs.muon_rate(rate, group["adjust_lr_fn"], spec.shape))
    for matrix in itertools.chain.from_iterable(owned):  # a checkpoint needs the same keys on all stages
        if not optimizer.state[matrix.parameter]:
            optimizer.state[matrix.parameter]["momentum_buffer"] = torch.zeros_like(matrix.parameter)


def _with_momentum(optimizer: Optimizer, matrix: _MuonMatrix) -> Tensor:
    """Advance the momentum, and return this rank's shard of what is to be orthogonalised."""
    state, gradient, momentum = optimizer.state[matrix.parameter], matrix.parameter.grad, matrix.group["momentum"]
    assert gradient is not None
    if "momentum_buffer" not in state:
        state["momentum_buffer"] = torch.zeros_like(gradient)
    buffer = state["momentum_buffer"].lerp_(gradient, 1 - momentum)
    return (gradient.lerp(buffer, momentum) if matrix.group["nesterov"] else buffer).bfloat16().flatten()


def _orthogonalised(matrix: _MuonMatrix, shards: list[Tensor]) -> Tensor:
    """With each rank's flat shard of the result in a row."""
    spec, group, layout = matrix.spec, matrix.group, within_stage(matrix.spec.layout)
    whole = from_rows(torch.cat(shards), tuple(spec.shape), layout, spec.comm.shape)
    shards.clear()
    result = torchs.orthogonalise(whole, group["ns_coefficients"], group["ns_steps"], group["eps"])
    return to_rows(result, layout, spec.comm.shape)


def _exchange(
    comm: MeshContext, sent: list[list[Tensor]], expected: list[list[_MuonMatrix]]
) -> list[tuple[_MuonMatrix, Tensor]]:
    """One all-to-all. Both lists are by rank, and `sent` is emptied. It returns each expected matrix with its shard."""
    sizes = [2 * sum(part.numel() for part in parts) for parts in sent]  # in bytes, which every backend can send
    data = torch.cat([torch.empty(0, dtype=torch.bfloat16, device=comm.device), *itertools.chain.from_iterable(sent)])
    sent.clear()
    if comm.size > 1:
        arriving = [2 * sum(matrix.shard_numel for matrix in matrices) for matrices in expected]
        started = functional.all_to_all_single(data.view(torch.uint8), arriving, sizes, comm.groups.name(comm.axes))
        data = functional.wait_tensor(started).view(torch.bfloat16)
    matrices = list(itertools.chain.from_iterable(expected))
    return list(zip(matrices, data.split([matrix.shard_numel for matrix in matrices]), strict=True))
