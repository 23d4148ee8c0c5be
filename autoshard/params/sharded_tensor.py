"""The tensor type of a parallelized model's parameters, of their gradients, and of what is computed from either.

Its memory is this rank's plain shard, and it has no `__torch_dispatch__`. So compiled graphs, autograd and C++ kernels
see an ordinary tensor at no cost. Only Python sees the whole tensor, through `__torch_function__`, which looks up a
handler for each function. The modules of `autoshard.params.ops` register those. The handlers run under `local_shards`.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from autoshard._torch.checkpoint import default_write_items
from autoshard._torch.overrides import (
    convert_function_inputs,
    is_below_dispatch,
    local_shards,
    register_subclasses,
    whole_tensors,
)
from autoshard._torch.stand_ins import LazyGradient, LazyWeight
from autoshard.errors import AutoshardError
from autoshard.params.shard_spec import ShardSpec

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # takes a function and its arguments
RULES: list[Callable[[Any], Handler | None]] = []  # the first rule that knows a function gives its handler
_handlers: dict[Any, Handler] = {}


class ShardedTensor(Tensor):
    """A tensor that holds one rank's shard, and behaves as the whole tensor under every torch function.

    Elementwise functions need no other rank, and return a `ShardedTensor`. All ranks must call any other function
    together, and each gets one process's result. Plain operands must be the same on all ranks.

    Example::

        weight = model.lm_head.weight
        weight.shape  # the whole shape
        weight.norm()  # the whole norm, by one all-reduce
        weight.to_local()  # this rank's shard
    """

    _shard_spec: ShardSpec

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # which would trace the shard as if it were the whole
            return torch.compiler.disable(_call)(func, args, kwargs or {})
        return _call(func, args, kwargs or {})

    @local_shards()
    def to_local(self) -> Tensor:
        """Return this rank's shard with its padding, as a plain tensor on the same memory, without a gradient."""
        return shard_of(self).detach()

    @local_shards()
    def full_tensor(self) -> Tensor:
        """Return a copy of the whole tensor, through which gradients flow. All ranks must call this together."""
        return _FullTensor.apply(shard_of(self), self._shard_spec)  # type: ignore[no-any-return]

    @local_shards()
    def __repr__(self) -> str:  # type: ignore[override]
        """Printing needs no other rank, so it shows the values only where this rank has them all."""
        spec, shard = self._shard_spec, self.detach()
        held = f"this rank's shard is {shard!r}" if spec.is_sharded else repr(shard)
        return f"{type(self).__name__}(shape={list(spec.shape)}, requires_grad={self.requires_grad}, {held})"

    def __format__(self, form: str) -> str:
        return format(self.full_tensor(), form) if form or not self._shard_spec.shape else repr(self)

    @local_shards()
    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file gets the whole tensor, by way of the host, since pickling keeps all tensors until it ends."""
        whole = self._shard_spec.gather(shard_of(self).detach(), "pickling").cpu()
        if isinstance(self, nn.Parameter):
            return nn.Parameter(whole, self.requires_grad).__reduce_ex__(protocol)
        return whole.requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    @local_shards()
    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = shard_of(self).detach().clone()
        copy = nn.Parameter(copy, False) if isinstance(self, nn.Parameter) else copy
        return memo.setdefault(id(self), with_spec(copy.requires_grad_(self.requires_grad), self._shard_spec))  # type: ignore[no-any-return]

    def set_(self, source: Tensor) -> Tensor:  # type: ignore[override]
        self.data = source
        return self

    def __create_write_items__(self, key: str, tensor: Tensor) -> Any:
        """How torch.distributed.checkpoint writes it. That has one rank write each tensor which is not a DTensor."""
        if self._shard_spec.is_sharded:
            raise AutoshardError(
                f"torch.distributed.checkpoint cannot write {key}, of which this rank holds only a shard. Use "
                "autoshard.save, or pass dtensor_params=True."
            )
        return default_write_items(key, self.to_local())

    def __get_tensor_shard__(self, index: object) -> Tensor:
        return self.to_local()


class ShardedParameter(ShardedTensor, nn.Parameter):
    """A parameter of a parallelized model. It is the model's original object, so earlier optimizers still hold it."""


class _UnreducedGradient(ShardedTensor, LazyGradient):  # type: ignore[misc]
    """A gradient whose reduce-scatter `no_sync` has put off. It has no memory until a function reads it."""

    tolist, numpy, data_ptr = Tensor.tolist, Tensor.numpy, Tensor.data_ptr  # type: ignore[assignment]


class GatheredView(LazyWeight):
    """A view of a `ShardedTensor`, which is gathered whenever an op reads it."""

    def data_ptr(self) -> int:
        raise AutoshardError("A view of a parallelized model's tensor has no address. Use to_local() or full_tensor().")


register_subclasses(ShardedTensor, ShardedParameter)
_TYPED: dict[type, Any] = {Tensor: ShardedTensor, nn.Parameter: ShardedParameter, LazyGradient: _UnreducedGradient}


def _call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (handler := _handlers.get(func)) is None:
        handler = _handlers[func] = next(filter(None, (rule(func) for rule in RULES)))
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs) if is_below_dispatch() else handler(func, args, kwargs)


def with_spec(shard: Tensor, spec: ShardSpec) -> Tensor:
    """Turn this very tensor, which holds a shard, into a `ShardedTensor`."""
    if not isinstance(shard, ShardedTensor):
        shard.__class__ = _TYPED[type(shard)]
    shard._shard_spec = spec  # type: ignore[attr-defined]
    return shard


def spec_of(value: object) -> ShardSpec | None:
    return value._shard_spec if isinstance(value, ShardedTensor) else None


def shard_of(tensor: Tensor) -> Tensor:
    """The tensor to compute on under `local_shards`. If it is a gradient, any reduction that was put off runs first."""
    if "_is_gradient" in vars(tensor):
        tensor._shard_spec.finish_gradient()  # type: ignore[attr-defined]
    return tensor.fetch() if isinstance(tensor, LazyGradient) else tensor


def as_whole(tensor: Tensor) -> Tensor:
    if isinstance(tensor, ShardedTensor):
        return tensor.full_tensor()
    return tensor.clone() if isinstance(tensor, GatheredView) else tensor


def shard_like(spec: ShardSpec, value: Tensor) -> Tensor:
    """A plain shard that lies as `spec` says, given a whole tensor or a `ShardedTensor` under any layout."""
    if (own := spec_of(value)) is None:
        return spec.cut(as_whole(value).detach())
    shard = shard_of(value).detach()
    return shard if own.key == spec.key else spec.cut(own.gather(shard, "changing the layout"))


def tensors_in(args: Any, kwargs: dict[str, Any]) -> Iterator[Tensor]:
    for item in (*args, *kwargs.values()):
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, list | tuple):
            yield from tensors_in(item, {})


def replaced(item: Any, replace: Callable[[Tensor], Any]) -> Any:
    """Arguments or results, with `replace` applied to each tensor in them."""
    if isinstance(item, Tensor):
        return replace(item)
    if isinstance(item, dict):
        return {key: replaced(value, replace) for key, value in item.items()}
    if isinstance(item, list | tuple) and any(isinstance(value, Tensor | list | tuple | dict) for value in item):
        return type(item)([replaced(value, replace) for value in item])
    return item


class _FullTensor(torch.autograd.Function):
    """The all-gather of a shard, whose backward pass averages the ranks' gradients and cuts the result."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, spec: ShardSpec) -> Tensor:
        ctx.spec, whole = spec, spec.gather(shard.detach(), "full_tensor()")
        return whole.clone() if whole.untyped_storage() is shard.untyped_storage() else whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.spec.cut(ctx.spec.mean_gradient(gradient, "full_tensor()")), None


class GradientHook:
    """A tensor's gradient hook, between autograd's plain shards and the user's whole tensors."""

    def __init__(self, owner: Tensor, hook: Callable[[Tensor], Any]) -> None:
        functools.update_wrapper(self, hook)
        self._hook, self._spec = hook, spec_of(owner)
        self._owner = weakref.ref(owner)  # a parameter's layout may change, and an intermediate result may be gone

    @local_shards()
    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        spec = self._spec if (owner := self._owner()) is None else spec_of(owner)
        if gradient is not None and spec is not None:
            gradient = with_spec(gradient.detach(), spec)
        with whole_tensors():
            result = self._hook(gradient)  # type: ignore[arg-type]
        return result if result is None or spec is None else shard_like(spec, result)


def make_sharded(parameter: Tensor, spec: ShardSpec) -> None:
    """Give a parameter that holds a shard its type and its spec. The hooks that it has then see whole tensors."""
    with_spec(parameter, spec)
    convert_function_inputs(as_whole)
    if isinstance(parameter.grad, ShardedTensor):
        with_spec(parameter.grad, spec)
    for key, hook in (hooks := parameter._backward_hooks or {}).items():
        hooks[key] = hook if isinstance(hook, GradientHook) else GradientHook(parameter, hook)
