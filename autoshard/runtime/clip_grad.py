"""The norm of the whole gradient, from its shards."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autoshard._torch.distributed import all_gather_and_forget
from autoshard._torch.overrides import local_shards
from autoshard._torch.tensors import local_of, norms_of
from autoshard.errors import AutoshardError, refuse
from autoshard.runtime.engine import Engine

_CLIPPING = "clip_grad_norm_"


@local_shards()
@torch.no_grad()
def clip_grad_norm(
    engines: Sequence[Engine],
    parameters: Sequence[Tensor] | None,
    max_norm: float,
    norm_type: float | str,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Clip the parameters together, or all of the models'. Those that no engine manages must be whole."""
    if not (isinstance(max_norm, numbers.Real | Tensor) and max_norm >= 0):
        refuse("max_norm", max_norm, "a number that is not negative")
    if norm_type != "inf" and not (isinstance(norm_type, numbers.Real) and float(norm_type) > 0):
        refuse("norm_type", norm_type, 'a positive number or float("inf")')
    order, managed = float(norm_type), [slot.tensor for engine in engines for slot in engine.weights.parameters]
    for engine in engines:
        engine.accumulator.settle()
    clipped = dict.fromkeys(p for p in (managed if parameters is None else parameters) if p.grad is not None)
    tables = [_norms_by_rank(engine, clipped, order) for engine in engines]
    norms = [table[:, 0] for table in tables]
    others = clipped.keys() - set(managed)
    norms += _norms([p.grad for p in clipped if p in others and p.grad is not None], order, tables[0].device)
    total = torch.linalg.vector_norm(torch.cat(norms), order)
    total = total.to(functools.reduce(torch.promote_types, {p.dtype.to_real() for p in clipped}, torch.float32))
    if error_if_nonfinite and not total.isfinite():
        raise AutoshardError(f"The gradient's norm is {total.item()}, so it cannot be clipped.")
    # A GPU learns only at the next barrier that a rank was absent. Like that rank, it does not clip meanwhile.
    absent = torch.cat([table[:, 1] for table in tables]).any()
    torch.nn.utils.clip_grads_with_norm_(list(clipped), max_norm, total.masked_fill(absent, 0))
    return total.masked_fill(absent, torch.nan)


def _norms_by_rank(engine: Engine, among: Collection[Tensor], order: float) -> Tensor:
    """A row for each rank, with the norm of its shards, and with 1 if it is absent because it does not clip."""
    weights, comm, counted = engine.weights, engine.comm, []
    if engine.checks and comm.has_others:
        comm.meet_unless_predicted(_CLIPPING, functools.partial(_be_absent, comm.groups.name(comm.axes), comm.device))
    for slot in weights.parameters:
        if slot.tensor not in among or (grad := slot.tensor.grad) is None:
            continue
        grad = local_of(grad) if isinstance(grad, DTensor) else grad
        if grad.numel() and weights.specs[slot].is_first_copy:
            counted.append(grad)
    norms = [torch.zeros(1, dtype=torch.float64, device=comm.device), *_norms(counted, order, comm.device)]
    row = torch.stack([torch.linalg.vector_norm(torch.cat(norms), order), norms[0][0]])
    # A gather gives every rank the same bits, and keeps a NaN, which an all-reduce of the maximum may not.
    table = (comm.groups.all_gather(row, comm.axes) if comm.size > 1 else row).view(-1, 2)
    if comm.device.type == "cpu" and comm.has_others and table[:, 1].any():
        comm.barrier(_CLIPPING)  # which raises, and says where the others are
    return table


def _be_absent(group: str, device: torch.device) -> None:
    """Join the gather of the norms without waiting for it, since the others may be slow to come."""
    all_gather_and_forget(torch.ones(2, dtype=torch.float64, device=device), group)


def _norms(gradients: Sequence[Tensor], order: float, device: torch.device) -> list[Tensor]:
    """Half precision is widened first, or the norm would be rounded once for each shard."""
    norms = []
    for dtype, home in dict.fromkeys((grad.dtype, grad.device) for grad in gradients):
        alike = [grad for grad in gradients if (grad.dtype, grad.device) == (dtype, home)]
        norms.append(
            torch.stack(norms_of(alike, order, torch.promote_types(dtype, torch.float32))).to(device, torch.float64)
        )
    return norms
