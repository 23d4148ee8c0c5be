"""The norm of the whole gradient, from its shards."""

from __future__ import annotations

import functools
import numbers

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autoshard._torch.tensors import local_of, norms_of
from autoshard.errors import AutoshardError, refuse
from autoshard.graph.layout import Shard
from autoshard.runtime.weights import Weights


@torch.no_grad()
def clip_grad_norm(weights: Weights, max_norm: float, norm_type: float | str, error_if_nonfinite: bool) -> Tensor:
    if not (isinstance(max_norm, numbers.Real | Tensor) and max_norm >= 0):
        refuse("max_norm", max_norm, "a number that is not negative")
    if norm_type != "inf" and not (isinstance(norm_type, numbers.Real) and float(norm_type) > 0):
        refuse("norm_type", norm_type, 'a positive number or float("inf")')
    team, order = weights.team, float(norm_type)
    parameters, counted = [], []
    for slot in weights.parameters:
        if (grad := slot.tensor.grad) is None:
            continue
        parameters.append(slot.tensor)
        grad = local_of(grad) if isinstance(grad, DTensor) else grad
        # Of the ranks that hold the same elements, the first counts them.
        places = zip(weights.layout(slot), team.coordinate, strict=True)
        if grad.numel() and all(isinstance(placement, Shard) or not place for placement, place in places):
            counted.append(grad)
    norms = [torch.zeros(1, dtype=torch.float64, device=team.device)]
    for dtype in dict.fromkeys(grad.dtype for grad in counted):
        # Half precision is widened first, or the norm would be rounded once for each shard.
        wide = torch.promote_types(dtype, torch.float32)
        norms.append(torch.stack(norms_of([grad for grad in counted if grad.dtype == dtype], order, wide)).double())
    local = torch.linalg.vector_norm(torch.cat(norms), order)
    # A gather gives every rank the same bits, and keeps a NaN, which an all-reduce of the maximum may not.
    if team.size > 1:
        local = team.groups.all_gather(local.view(1), team.axes)
    total = torch.linalg.vector_norm(local, order)
    total = total.to(functools.reduce(torch.promote_types, {p.dtype.to_real() for p in parameters}, torch.float32))
    if error_if_nonfinite and not total.isfinite():
        raise AutoshardError(f"The gradient's norm is {total.item()}, so it cannot be clipped.")
    torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, total)
    return total
