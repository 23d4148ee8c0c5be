"""Reductions of a `ShardedTensor`. Each rank reduces its own elements, and an all-reduce combines the results."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autoshard._torch.overrides import is_faking, local_shards, whole_tensors
from autoshard.params.ops.gathered import is_torchs, name_of, run_gathered
from autoshard.params.shard_spec import ShardSpec, by_mesh
from autoshard.params.sharded_tensor import Handler, ShardedTensor, shard_of, spec_of

# The arguments that may follow the tensor, as far as they decide what is reduced.
_SIGNATURES = {
    **dict.fromkeys(("sum", "mean", "amax", "amin", "any", "all", "count_nonzero"), ("dim",)),
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm"), ("ord", "dim")),
    **dict.fromkeys(("std", "var"), ("dim", "unbiased")),
    **dict.fromkeys(("max", "min"), ()),
}
_SYNONYMS = {"axis": "dim", "p": "ord"}
Dims = tuple[int, ...]


def rule(func: Any) -> Handler | None:
    if not is_torchs(func):
        return None
    return _foreach_norm if name_of(func) == "_foreach_norm" else _reduce if name_of(func) in _SIGNATURES else None


def _reduce(func: Any, args: Any, kwargs: Any) -> Any:
    name, spec = name_of(func), spec_of(args[0]) if args else None
    given = dict(zip(_SIGNATURES[name], args[1:], strict=False)) | {_SYNONYMS.get(k, k): v for k, v in kwargs.items()}
    if name in ("std", "var") and isinstance(given.get("dim"), bool):
        given["unbiased"] = given.pop("dim")
    if spec is None or not spec.is_sharded or not spec.shape.numel() or not _can_all_reduce(name, args, given):
        return run_gathered(func, args, kwargs)
    tensor, dim = shard_of(args[0]), given.get("dim")
    like = func(torch.empty(spec.shape, dtype=tensor.dtype, device="meta"), *args[1:], **kwargs)  # checks the arguments
    listed = [dim] if isinstance(dim, int) else dim or range(len(spec.shape))
    dims = tuple(sorted(d % len(spec.shape) for d in listed))
    spec.barrier(f"{name}()")
    part = spec.unpadded(tensor.detach())
    result = _value(name, spec, part.to(given.get("dtype") or part.dtype), dims, given).reshape(like.shape)
    return _Result.apply(tensor, result.to(like.dtype), spec, name, lambda whole: func(whole, *args[1:], **kwargs))


def _can_all_reduce(name: str, args: Any, given: dict[str, Any]) -> bool:
    order, tensor = given.get("ord"), args[0]
    if given.get("out") is not None or given.get("dim") in ((), []) or is_faking() or not tensor._shard_spec.shape:
        return False
    if "norm" in name:  # with an order, torch.linalg.norm of a matrix is not that of its elements
        return order in (None, "fro") or (name != "linalg_norm" and isinstance(order, int | float))
    return not tensor.is_complex() and not (name in ("max", "min") and len(args) + len(given) > 1)


def _value(name: str, spec: ShardSpec, part: Tensor, dims: Dims, given: dict[str, Any]) -> Tensor:
    """The whole reduction of the ranks' parts, in 64 bits, with the reduced dimensions kept."""
    count = math.prod(spec.shape[dim] for dim in dims)
    wide = torch.promote_types(part.dtype, torch.float32)
    total = functools.partial(_combined, spec, part, dims, "sum")
    if "norm" in name:
        order = 2 if given.get("ord") in (None, "fro") else given["ord"]
        norms = functools.partial(torch.linalg.vector_norm, ord=order, dtype=wide)
        if math.isinf(order):
            return _combined(spec, part, dims, "max" if order > 0 else "min", norms)
        return total(lambda x, **how: norms(x, **how).double() ** (order or 1)) ** (1 / (order or 1))
    if name in ("max", "amax", "min", "amin"):
        return _combined(spec, part, dims, name[-3:], getattr(torch, f"a{name[-3:]}"))
    if name in ("any", "all", "count_nonzero"):
        nonzero = total(lambda x, **how: (x != 0).sum(**how))
        return nonzero == count if name == "all" else nonzero > 0 if name == "any" else nonzero
    sums = total(functools.partial(torch.sum, dtype=wide if part.is_floating_point() else torch.int64))
    if name in ("sum", "mean"):
        return sums / count if name == "mean" else sums
    squares = total(lambda x, **how: (x.to(wide) - spec.select(sums / count).to(wide)).square().sum(**how))
    correction = given["correction"] if given.get("correction") is not None else given.get("unbiased", True)
    return (squares / max(count - correction, 0)) ** (0.5 if name == "std" else 1)


def _combined(spec: ShardSpec, part: Tensor, dims: Dims, op: str, reduce: Callable[..., Tensor]) -> Tensor:
    """Reduce this rank's part, put the result in its place among the whole result's entries, and all-reduce those."""
    shape = [1 if dim in dims else size for dim, size in enumerate(spec.shape)]
    is_float = part.is_floating_point() or part.is_complex()
    table = _neutral(shape, op, is_float, part.device)
    if spec.is_first_copy and part.numel():
        places = [
            spec.indices[d] if d in spec.indices and d not in dims else torch.arange(n) for d, n in enumerate(shape)
        ]
        grid = torch.meshgrid([place.to(part.device) for place in places], indexing="ij")
        table[grid] = reduce(part, dim=dims, keepdim=True).to(table.dtype)
    return _all_reduce(spec, table, op)


def _neutral(shape: Sequence[int], op: str, is_float: bool, device: torch.device) -> Tensor:
    """What a rank contributes where it has no elements."""
    highest = math.inf if is_float else torch.iinfo(torch.int64).max
    value = {"sum": 0, "max": -highest, "min": highest}[op]
    return torch.full(shape, value, dtype=torch.float64 if is_float else torch.int64, device=device)


def _all_reduce(spec: ShardSpec, table: Tensor, op: str) -> Tensor:
    """A backend's maximum may drop a NaN, so flags for those travel beside the values."""
    if op == "sum" or not table.is_floating_point():
        return spec.all_reduce(table, op)
    sign = 1 if op == "max" else -1
    values, is_nan = spec.all_reduce(torch.stack([sign * table, table.isnan()]), "max")
    return (sign * values).masked_fill(is_nan > 0, math.nan)


class _Result(torch.autograd.Function):
    """Connects a reduction's value to the shard. Backward differentiates the reduction of the gathered tensor."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, value: Tensor, spec: ShardSpec, name: str, reduce: Any) -> Tensor:
        ctx.spec, ctx.name, ctx.reduce = spec, name, reduce
        ctx.save_for_backward(shard)
        return value.clone()

    @staticmethod
    @local_shards()
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        spec, shard, operation = ctx.spec, ctx.saved_tensors[0].detach(), f"{ctx.name}()"
        gradient = spec.mean_gradient(gradient, operation)
        is_linear = ctx.name in ("sum", "mean")  # whose gradient does not depend on the values
        whole = shard.new_zeros(()).expand(spec.shape) if is_linear else spec.gather(shard, operation)
        with torch.enable_grad():
            whole = whole.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(ctx.reduce(whole), whole, gradient, materialize_grads=True)
        return spec.cut(gradient), None, None, None, None


def _foreach_norm(func: Any, args: Any, kwargs: Any) -> Any:
    """The norms of a list of tensors, as torch's clipping takes them, with one all-reduce for each mesh."""
    given = dict(zip(("self", "ord", "dtype"), args, strict=False)) | kwargs
    tensors, order, dtype = given["self"], given.get("ord", 2), given.get("dtype")
    if order <= 0 or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        with whole_tensors():
            return tuple(torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors)
    op, power = ("max", 1) if math.isinf(order) else ("sum", order)
    shards = [shard_of(tensor) for tensor in tensors]
    sharded = [i for i, t in enumerate(tensors) if isinstance(t, ShardedTensor) and t._shard_spec.is_sharded]
    whole = sorted(set(range(len(tensors))).difference(sharded))
    norms = dict(zip(whole, func([shards[i] for i in whole], order, dtype) if whole else (), strict=True))
    for group in by_mesh([tensors[i]._shard_spec for i in sharded]):
        members = [sharded[position] for position in group]
        first, specs = members[0], {i: tensors[i]._shard_spec for i in members}
        specs[first].barrier(f"the norms of {len(members)} tensors, beginning with that")
        parts = [specs[i].unpadded(shards[i]) for i in members]
        counts = [specs[i].is_first_copy and part.numel() for i, part in zip(members, parts, strict=True)]
        parts = [part if count else part.new_zeros(1) for part, count in zip(parts, counts, strict=True)]
        # Half precision is widened first, or a norm would be rounded once for each shard.
        is_half = all(part.dtype in (torch.float16, torch.bfloat16) for part in parts)
        table = torch.stack(func(parts, order, dtype or (torch.float32 if is_half else None))).double() ** power
        totals = _all_reduce(specs[first], table, op) ** (1 / power)
        by_dtype = {kind: totals.to((dtype or kind).to_real()).unbind() for kind in {part.dtype for part in parts}}
        norms |= {i: by_dtype[shards[i].dtype][position] for position, i in enumerate(members)}
    return tuple(norms[i] for i in range(len(tensors)))
