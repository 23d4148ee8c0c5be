"""Elementwise functions on a `ShardedTensor`, which run on the shards and need no other rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autoshard._torch.overrides import is_faking
from autoshard._torch.stand_ins import LazyWeight
from autoshard.params.ops.gathered import is_torchs, name_of, run_gathered
from autoshard.params.redistribute import whole_of
from autoshard.params.shard_spec import ShardSpec, by_mesh
from autoshard.params.sharded_tensor import (
    Handler,
    ShardedTensor,
    replaced,
    shard_of,
    spec_of,
    tensors_in,
    with_spec,
)

# These keep zeros zero, so they can take the padding along. They read no values from any other operand.
_CONVERSIONS = {
    *("clone", "detach", "contiguous", "to", "type", "type_as", "cpu", "cuda", "pin_memory", "zeros_like"),
    *("float", "double", "half", "bfloat16", "cfloat", "cdouble", "long", "int", "short", "char", "byte", "bool"),
}
# Operators and aliases, and the elementwise functions that lack torch's pointwise tag.
_UNTAGGED = {
    *("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "invert", "pos"),
    *("absolute", "negative", "subtract", "multiply", "divide", "floor_divide", "greater", "less", "not_equal"),
    *("copy", "fill", "zero", "constant", "ones_like", "full_like", "empty_like", "isclose", "masked_fill", "clip"),
}
_TAGGED_BUT_NOT_ELEMENTWISE = {"equal", "max", "min"}  # in some of their overloads
_FUSED_STEPS = {"_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"}


def rule(func: Any) -> Handler | None:
    name = name_of(func)
    if not is_torchs(func):
        return None
    if name == "_amp_foreach_non_finite_check_and_unscale_":
        return _unscale
    if name in _CONVERSIONS:
        return _convert
    if name in _FUSED_STEPS or (name.startswith("_foreach_") and _is_elementwise(name.removeprefix("_foreach"))):
        return _foreach
    return _elementwise if _is_elementwise(name) else None


def _is_elementwise(name: str) -> bool:
    base = name.strip("_")
    if name.startswith(("__r", "__i")) and base[1:] in _UNTAGGED:  # such as __radd__ and __iadd__
        return True
    if base in _UNTAGGED or base in _TAGGED_BUT_NOT_ELEMENTWISE or not hasattr(torch.ops.aten, base):
        return base in _UNTAGGED
    packet = getattr(torch.ops.aten, base)
    tags = {tag for overload in getattr(packet, "overloads", list)() for tag in getattr(packet, overload).tags}
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def _is_in_place(name: str) -> bool:
    return name.startswith("__i") and name[3:-2] in _UNTAGGED if name.endswith("__") else name.endswith("_")


def _convert(func: Any, args: Any, kwargs: Any) -> Any:
    if not args or not isinstance(args[0], ShardedTensor) or is_faking():
        return run_gathered(func, args, kwargs)
    result = func(shard_of(args[0]), *args[1:], **kwargs)
    return with_spec(result, args[0]._shard_spec) if type(result) is Tensor else result


def _shape(tensor: Tensor) -> torch.Size:
    return tensor._shard_spec.shape if isinstance(tensor, ShardedTensor) else tensor.shape


def _result_spec(tensors: Sequence[Tensor], target: Tensor | None) -> ShardSpec | None:
    """How the result lies, or None if it cannot be computed from shards."""
    shapes = {_shape(tensor) for tensor in tensors if _shape(tensor)}
    try:
        shape = torch.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())
    except RuntimeError:  # torch says it best
        return None
    fitting = [spec for spec in map(spec_of, tensors if target is None else [target]) if spec and spec.shape == shape]
    if not fitting or is_faking():
        return None
    spec = max(fitting, key=lambda spec: spec.is_sharded)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        # A plain operand may then be an activation, which differs between ranks and needs a whole gradient.
        return spec if all(own and own.key == spec.key for own in map(spec_of, tensors)) else None
    return spec


def _aligned(spec: ShardSpec, tensor: Tensor) -> Tensor:
    """The part of an operand that lines up with this rank's real elements."""
    if isinstance(tensor, ShardedTensor):
        own = tensor._shard_spec
        if own.key == spec.key:
            return spec.unpadded(shard_of(tensor))
        tensor = own.gather(shard_of(tensor).detach(), "an elementwise op between layouts")
    elif isinstance(tensor, DTensor):
        tensor = whole_of(tensor, spec.comm)
    return spec.select(tensor.fetch() if isinstance(tensor, LazyWeight) else tensor)


def _elementwise(func: Any, args: Any, kwargs: Any) -> Any:
    name, tensors = name_of(func), list(tensors_in(args, kwargs))
    target = tensors[0] if _is_in_place(name) or kwargs.get("inplace") else kwargs.get("out")
    spec = None if name == "where" and len(args) + len(kwargs) == 1 else _result_spec(tensors, target)
    if spec is None or kwargs.get("requires_grad"):
        return run_gathered(func, args, kwargs)
    parts = {key: _aligned(spec, tensor) for key, tensor in {id(tensor): tensor for tensor in tensors}.items()}
    originals = {id(parts[id(tensor)]): tensor for tensor in tensors}
    result = func(*replaced(args, lambda t: parts[id(t)]), **replaced(kwargs, lambda t: parts[id(t)]))
    return replaced(result, lambda t: originals[id(t)] if id(t) in originals else with_spec(spec.padded(t), spec))


def _foreach(func: Any, args: Any, kwargs: Any) -> Any:
    """One call serves all entries of the lists whose operands line up as they are. Each of the rest gets its own."""
    args = tuple(item.tolist() if type(item) is Tensor and item.ndim == 1 else item for item in args)  # of scalars
    lists = [item for item in (*args, *kwargs.values()) if isinstance(item, list | tuple) and item]
    is_fused, count = name_of(func) in _FUSED_STEPS, len(lists[0])
    specs = [_common_spec([item[i] for item in lists if i < len(item)], is_fused) for i in range(count)]
    if any(len(item) != count for item in lists) or (is_fused and None in specs):
        return run_gathered(func, args, kwargs)

    def entries(chosen: Sequence[int]) -> tuple[Any, Any]:
        def pick(item: Any) -> Any:
            return [item[i] for i in chosen] if isinstance(item, list | tuple) and item else item

        return tuple(map(pick, args)), {key: pick(item) for key, item in kwargs.items()}

    results: dict[int, Any] = {}
    if together := [i for i in range(count) if specs[i] is not None]:
        some_args, some_kwargs = replaced(entries(together), shard_of)
        made = func(*some_args, **some_kwargs)
        for i, result in zip(together, () if _is_in_place(name_of(func)) else made, strict=False):
            results[i] = with_spec(result, specs[i])  # type: ignore[arg-type]
    for i in range(count):
        if specs[i] is None:
            results[i] = (_elementwise(func, *entries([i])) or [None])[0]
    return args[0] if _is_in_place(name_of(func)) else tuple(results[i] for i in range(count))


def _common_spec(operands: Sequence[Any], may_be_padded: bool) -> ShardSpec | None:
    """That of the first operand, if all others are scalars or lie as it does."""
    spec = spec_of(operands[0])
    if spec is None or (spec.is_padded and not may_be_padded):
        return None
    for operand in operands[1:]:
        if isinstance(operand, ShardedTensor):
            if operand._shard_spec is not spec and operand._shard_spec.key != spec.key:
                return None
        elif isinstance(operand, Tensor) and (operand.ndim or operand.requires_grad):
            return None
    return spec


def _unscale(func: Any, args: Any, kwargs: Any) -> None:
    """GradScaler's check. Its flag is all-reduced, so that all ranks skip a step if any shard has overflowed."""
    gradients, found_inf, inverse_scale = args
    specs = [spec for spec in map(spec_of, gradients) if spec]
    for device in {spec.comm.device for spec in specs} - {found_inf.device}:
        if device.type == "cuda":  # for offloaded gradients, torch has only begun to copy the scale and the flag
            torch.cuda.current_stream(device).synchronize()
    func([shard_of(gradient) for gradient in gradients], found_inf, inverse_scale)
    for first, *_ in by_mesh(specs):
        specs[first].barrier("GradScaler's check of the gradient")
        found_inf.copy_(specs[first].all_reduce(found_inf, "max"))
