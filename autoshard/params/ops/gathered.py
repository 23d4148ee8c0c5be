"""The default handler: a function runs on the gathered tensors, and what it writes goes back into the shards."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from autoshard._torch.autograd import without_autocast
from autoshard._torch.overrides import is_faking, local_shards, whole_tensors
from autoshard.errors import AutoshardError
from autoshard.params.sharded_tensor import (
    GatheredView,
    Handler,
    ShardedTensor,
    replaced,
    shard_of,
    spec_of,
    tensors_in,
)


def name_of(func: Any) -> str:
    """The name of a function or a method, or that of the attribute which it gets or sets."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", None) or func.__self__.fget.__name__ if name in _ACCESS else name


_ACCESS = ("__get__", "__set__", "__delete__")


def is_torchs(func: Any) -> bool:
    """Whether its name can be trusted to say what it does, as that of a user's op cannot."""
    module = getattr(func, "__module__", None) or "torch"
    return module.partition(".")[0] == "torch" and not module.startswith("torch._ops")


def rule(func: Any) -> Handler:
    is_collective = (getattr(func, "__module__", None) or "").startswith("torch.distributed")
    return _users_collective if is_collective else run_gathered


def refuse_in_trace(tensor: ShardedTensor) -> None:
    if is_faking() and tensor._shard_spec.is_sharded:
        raise AutoshardError(
            f"forward reads a tensor that comes from {tensor._shard_spec.name} of a parallelized model, and is not one "
            "of its own parameters. Pass it to forward as an input, or keep its full_tensor()."
        )


def run_gathered(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Each `ShardedTensor` is replaced by a lazy tensor of the whole shape, which is gathered when an op reads it.

    A view of that is lazy too, so it follows later changes of the shards, and a write to it reaches them.
    """
    originals: dict[int, Tensor] = {}
    lazy: dict[int, Tensor] = {}
    # An offloaded tensor goes to the device for an op that reads it beside tensors that are there.
    devices = {item.device for item in (*args, *kwargs.values()) if isinstance(item, Tensor)}
    only_reads = not (name_of(func).endswith("_") or name_of(func) in ("data", "grad") or "out" in kwargs)

    def swap(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, ShardedTensor):
            return tensor
        refuse_in_trace(tensor)
        if is_faking():
            return tensor
        if id(tensor) not in lazy:
            source = stack.enter_context(ShardSource(tensor, name_of(func)).caching())
            lazy[id(tensor)] = _GatherOnRead.apply(source.shard, source)
            originals[id(lazy[id(tensor)])] = tensor
        is_away = only_reads and tensor._shard_spec.is_offloaded and tensor._shard_spec.comm.device in devices
        return lazy[id(tensor)].to(tensor._shard_spec.comm.device) if is_away else lazy[id(tensor)]

    with contextlib.ExitStack() as stack:
        args, kwargs = replaced((args, kwargs), swap)
        with contextlib.nullcontext() if is_faking() else whole_tensors():  # for other subclasses among the operands
            result = func(*args, **kwargs)
    return replaced(result, lambda tensor: originals.get(id(tensor), tensor))


class ShardSource:
    """The source of a lazy tensor's values, which are those of a `ShardedTensor`."""

    @local_shards()
    def __init__(self, tensor: ShardedTensor, operation: str) -> None:
        self.shard, self.spec, self.operation = shard_of(tensor), tensor._shard_spec, f"{operation}()"
        self._owner, self.memory = tensor, (self.shard.untyped_storage(), self.spec.key)
        self._cache: list[Tensor] | None = None

    @contextlib.contextmanager
    def caching(self) -> Iterator[ShardSource]:
        """Inside, the tensor is gathered at most once, however many ops one function consists of."""
        self._cache = []
        try:
            yield self
        finally:
            self._cache = None

    @local_shards()
    def read(self) -> Tensor:
        if self._cache:
            return self._cache[0]
        if (spec := spec_of(self._owner)) is None:  # inside unsharded()
            return self._owner.detach()
        self.spec = spec
        with without_autocast():
            whole = spec.gather(self.shard.detach(), self.operation).contiguous()
        if self._cache is not None:
            self._cache.append(whole)
        return whole

    def before_write(self, is_recorded: bool) -> None:
        if is_recorded and "_is_data" not in vars(self._owner):
            raise AutoshardError(
                f"An in-place op on {self.spec.name}, or on a view of it, cannot be differentiated. Run it under "
                "torch.no_grad(), or on the result of full_tensor()."
            )

    @local_shards()
    @torch.no_grad()
    def after_write(self, whole: Tensor) -> None:
        """The first rank's values count, so that a random fill is one tensor's even if the ranks' seeds differ."""
        if isinstance(self._owner, ShardedTensor):
            self.spec.barrier(f"writing by {self.operation} to a part or all")
            self.spec.comm.groups.broadcast(whole)
            self.shard.copy_(self.spec.cut(whole))
            torch.autograd.graph.increment_version(self.shard)  # which an op below the dispatcher does not do

    def attribute(self, name: str) -> Any:
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")


class _GatherOnRead(torch.autograd.Function):
    """Makes the lazy whole tensor. Its backward pass averages the ranks' gradients and cuts the result."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, source: ShardSource) -> Tensor:
        ctx.spec, ctx.operation = source.spec, source.operation
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward(shard)
        return GatheredView(source, torch.empty(source.spec.shape, dtype=shard.dtype, device="meta"), shard.device)

    @staticmethod
    @local_shards()
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        _ = ctx.saved_tensors  # which raises if the shard has changed, since backward's ops have gathered it anew
        return ctx.spec.cut(ctx.spec.mean_gradient(gradient, ctx.operation)), None


@torch.no_grad()
def _users_collective(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A function of torch.distributed runs on whole tensors, as under DDP, and each rank keeps its part of them."""
    tensors = {id(t): t for t in tensors_in(args, kwargs) if isinstance(t, ShardedTensor)}
    operation = f"torch.distributed.{name_of(func)}()"
    wholes = {key: t._shard_spec.gather(shard_of(t).detach(), operation) for key, t in tensors.items()}
    args, kwargs = replaced((args, kwargs), lambda tensor: wholes.get(id(tensor), tensor))
    result = func(*args, **kwargs)
    for key, tensor in tensors.items():
        if tensor._shard_spec.is_sharded:
            if hasattr(result, "wait"):
                result.wait()
            shard_of(tensor).data.copy_(tensor._shard_spec.cut(wholes[key]))
    return result


def refuse_shard_in_collective(tensor: ShardedTensor) -> None:
    if tensor._shard_spec.is_sharded:
        raise AutoshardError(
            f"In this version of torch, that collective would see only one rank's shard of {tensor._shard_spec.name}. "
            "Call it through the module, as in torch.distributed.broadcast(...), or pass full_tensor()."
        )
