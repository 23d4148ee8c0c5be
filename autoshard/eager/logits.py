"""Under `loss_only`, lets eager code compute a cross-entropy without whole logits, as a program does.

The output projection returns a tensor that has no values yet. It follows the casts, scalings and moves of rows that
lead to the loss, which is then computed in chunks. Any other use computes the whole logits after all.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autoshard._torch.autograd import without_autocast
from autoshard._torch.overrides import local_shards
from autoshard._torch.stand_ins import LazyWeight, Placeholder, fetch_all, with_values
from autoshard.kernels.logits import logit_sums, logit_sums_backward
from autoshard.kernels.math_attention import accumulation_dtype

_METADATA = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda", "requires_grad")),
}
_CASTS = {Tensor.float, Tensor.double, Tensor.to, Tensor.type_as, Tensor.contiguous}
_RESHAPES = {Tensor.view, Tensor.reshape, torch.reshape, Tensor.flatten, torch.flatten}
_PRODUCTS = {Tensor.mul, torch.mul, Tensor.__mul__, Tensor.__rmul__}
_QUOTIENTS = {Tensor.div, torch.div, Tensor.__truediv__}
_CROSS_ENTROPY = inspect.signature(F.cross_entropy)


class HeadWeight(LazyWeight):
    """The lazy weight of an output projection, whose product with the hidden states is put off."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        hidden: Any
        weight: Any
        with local_shards():
            if func is F.linear and not kwargs:
                hidden, weight, bias = (*args, None)[:3]
            elif func in (Tensor.matmul, torch.matmul, Tensor.__matmul__) and not kwargs and args[1].ndim == 2:
                hidden, weight, bias = args[0], args[1].T, None
            else:
                hidden = weight = bias = None
            is_head = type(weight) is cls and weight.shape == weight.whole_shape and weight.is_contiguous()
            if is_head and type(hidden) is Tensor and hidden.ndim > 1 and torch.is_grad_enabled():
                return _project(hidden, weight, bias)
        if any(issubclass(kind, LazyLogits) for kind in types):
            return NotImplemented
        with local_shards():
            return func(*args, **(kwargs or {}))


class _Factors(NamedTuple):
    """Logits as `kernels.logits` takes them. `hidden` has their shape, but for the last dimension."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    scales: tuple[float, ...]


def _project(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    device = hidden.device.type
    if torch.is_autocast_enabled(device) and hidden.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    if hidden.dtype != weight.dtype or hidden.shape[-1] != weight.shape[1]:
        return F.linear(hidden, weight, bias)  # which raises
    hidden = hidden.clone()  # the model may change its own in place before the product is computed
    compute = functools.partial(F.linear, hidden, weight, bias)
    like = torch.empty((*hidden.shape[:-1], len(weight)), dtype=hidden.dtype, device="meta")
    return _make(_LogitsRecipe(compute, _Factors(hidden, weight, bias, (1.0,)), [False]), like)


class _LogitsRecipe:
    """The computation of lazy logits in full. `family` says whether any of the same projection have been computed."""

    def __init__(self, compute: Callable[[], Tensor], factors: _Factors, family: list[bool]) -> None:
        self._compute, self.factors, self.family = compute, factors, family

    @functools.cached_property
    def value(self) -> Tensor:
        self.family[0] = True
        with local_shards(), without_autocast(), torch.enable_grad():
            return self._compute()


class LazyLogits(Placeholder):
    """Logits that have not been computed."""

    recipe: _LogitsRecipe

    def values(self) -> Tensor:
        return self.recipe.value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with local_shards():
            if func in _METADATA:
                return func(*args, **kwargs)
            if args and type(args[0]) is cls and not args[0].recipe.family[0] and torch.is_grad_enabled():
                result = _loss(*args, **kwargs) if func is F.cross_entropy else _follow(func, args, kwargs)
                if result is not None:
                    return result
        args, kwargs = with_values(cls, (args, kwargs))
        return func(*args, **kwargs)


class _Lazy(torch.autograd.Function):
    """Gives lazy logits a gradient, for code that hands them to an autograd Function or to a compiled module."""

    @staticmethod
    def forward(ctx: Any, recipe: _LogitsRecipe, like: Tensor, *factors: Tensor | None) -> Tensor:
        ctx.recipe = recipe
        logits = LazyLogits(like, recipe.factors.hidden.device)
        logits.recipe = recipe
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, scales = ctx.recipe.factors
        leaves: Any = [None if t is None else t.detach().requires_grad_() for t in (hidden, *fetch_all([weight, bias]))]
        with torch.enable_grad():
            logits = F.linear(*leaves).to(grad.dtype) * scales[0]
            for scale in scales[1:]:
                logits = logits.tanh() * scale
        given = [leaf for leaf in leaves if leaf is not None]
        return None, None, *(*torch.autograd.grad(logits, given, grad), None)[:3]


def _make(recipe: _LogitsRecipe, like: Tensor) -> Tensor:
    return _Lazy.apply(recipe, like, *recipe.factors[:3])  # type: ignore[no-any-return]


def _follow(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """The lazy result of an op that the chunked loss can take into account. None for any other."""
    logits, rest = args[0], args[1:]
    factors: _Factors = logits.recipe.factors
    hidden, scales, like = factors.hidden, factors.scales, torch.empty(logits.shape, dtype=logits.dtype, device="meta")
    if any(isinstance(item, Tensor) for item in (*rest, *kwargs.values())) and func is not Tensor.__getitem__:
        return None
    if func in _CASTS:
        probe = func(torch.empty(0, dtype=logits.dtype, device=logits.device), *rest, **kwargs)
        if probe.device != logits.device or probe.dtype not in (logits.dtype, accumulation_dtype(hidden.dtype)):
            return None
        like = like.to(probe.dtype)
    elif func in _RESHAPES:
        like = func(like, *rest, **kwargs)
        if like.ndim < 2 or like.shape[-1] != logits.shape[-1] or like.dtype != logits.dtype:
            return None
        hidden = hidden.reshape(*like.shape[:-1], hidden.shape[-1])
    elif func is Tensor.__getitem__ and _takes_whole_rows(rest[0], logits.ndim):
        hidden = hidden[rest[0]]
        like = like.new_empty((*hidden.shape[:-1], like.shape[-1]))
    elif (func in _PRODUCTS or func in _QUOTIENTS) and not kwargs and type(rest[0]) in (int, float) and rest[0]:
        scales = *scales[:-1], scales[-1] * rest[0] if func in _PRODUCTS else scales[-1] / rest[0]
    elif func in (torch.tanh, Tensor.tanh):
        scales = *scales, 1.0
    else:
        return None
    source = logits.recipe
    changed = factors._replace(hidden=hidden, scales=scales)
    return _make(_LogitsRecipe(lambda: func(source.value, *rest, **kwargs), changed, source.family), like)


def _takes_whole_rows(index: Any, ndim: int) -> bool:
    """Whether an index leaves the last dimension as it is."""
    items = index if type(index) is tuple else (index,)
    if not all(item is ... or type(item) in (int, slice, Tensor) for item in items):
        return False
    taken = sum(item.ndim if type(item) is Tensor and item.dtype == torch.bool else item is not ... for item in items)
    if taken < ndim and not any(item is ... for item in items[:-1]):
        return True
    return type(items[-1]) is slice and items[-1] == slice(None)


def _loss(*args: Any, **kwargs: Any) -> Tensor | None:
    """`F.cross_entropy` in chunks, or None if its options need the whole logits."""
    bound = _CROSS_ENTROPY.bind(*args, **kwargs)
    bound.apply_defaults()
    logits, labels, weight, size_average, ignore_index, reduce, reduction, smoothing = bound.args
    is_plain = weight is None and size_average is None and reduce is None and not smoothing
    if not is_plain or logits.ndim != 2 or type(labels) is not Tensor or labels.shape != logits.shape[:1]:
        return None
    if labels.dtype != torch.int64 or not len(labels) or reduction not in ("mean", "sum", "none"):
        return None
    counted, (hidden, weight, bias, scales) = labels != ignore_index, logits.recipe.factors
    losses = _ChunkedLoss.apply(hidden, weight, bias, labels.where(counted, 0)[:, None], scales).where(counted, 0)
    loss = losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / counted.sum()
    return loss if torch.is_autocast_enabled(logits.device.type) else loss.to(logits.dtype)  # type: ignore[no-any-return]


class _ChunkedLoss(torch.autograd.Function):
    """The cross-entropy of each row, computed in chunks. A lazy weight is gathered again in backward."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, labels: Tensor, scales: Sequence[float]) -> Tensor:
        with without_autocast():
            whole_weight, whole_bias = fetch_all([weight, bias])
            lse, picked = logit_sums(hidden, whole_weight, whole_bias, labels, scales, 1)
        ctx.save_for_backward(hidden, weight, bias, labels, lse)
        ctx.scales = scales
        return (lse - picked).squeeze(1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight, bias, labels, lse), wanted = ctx.saved_tensors, ctx.needs_input_grad[:3]
        column = -grad[:, None].to(lse.dtype)
        with without_autocast():
            weight, bias = fetch_all([weight, bias])
            gradients = iter(logit_sums_backward(hidden, weight, bias, labels, lse, column, column, ctx.scales, wanted))
        return *(next(gradients) if flag else None for flag in wanted), None, None
