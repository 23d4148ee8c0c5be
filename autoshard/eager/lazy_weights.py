"""The tensors that take the parameters' places while eager code runs, and their nodes in autograd's graph.

A lazy weight has the whole parameter's shape, and is gathered when an op reads it. The trained weights of a unit are
the outputs of one autograd node, which so gets all their whole gradients at once, and has them reduced. Behind all such
nodes lies one that has the real parameters as its inputs. It runs last, and is how `torch.autograd.grad`,
`backward(inputs=...)` and the parameters' hooks get the reduced gradients.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from autoshard._torch.autograd import run_when_ready
from autoshard._torch.stand_ins import LazyWeight, as_parameter
from autoshard.eager.logits import HeadWeight
from autoshard.eager.units import ParamInfo
from autoshard.errors import AutoshardError


class WeightsOwner(Protocol):
    """The pass that lazy weights belong to. Parameters are given by their positions."""

    infos: list[ParamInfo]

    def read(self, index: int) -> Tensor: ...

    def write(self, index: int, whole: Tensor) -> None: ...

    def set_trainable(self, index: int, mode: bool) -> Tensor: ...

    def on_gradients(self, indices: tuple[int, ...], gradients: Mapping[int, Tensor]) -> None: ...

    def reduced_gradients(self, infos: Sequence[ParamInfo], indices: Sequence[int]) -> list[Tensor | None]: ...


class LazyWeights:
    """Makes one model's lazy weights. They do not keep their owner alive."""

    def __init__(self, owner: WeightsOwner, device: torch.device, heads: Sequence[int]) -> None:
        """`heads` are the output projections, whose logits are to be computed only if they are needed whole."""
        self._owner: Any = weakref.proxy(owner)
        self._device, self._heads = device, set(heads)
        self._parts: dict[int, tuple[_ParameterSource, Tensor]] = {}

    def make(self, units: Sequence[Sequence[int]]) -> dict[int, LazyWeight]:
        """New ones for the parameters of these units."""
        infos, made = self._owner.infos, dict[int, LazyWeight]()
        groups = [tuple([index for index in members if infos[index].parameter.requires_grad]) for members in units]
        trained = [index for group in groups for index in group]
        with torch.inference_mode(False), torch.enable_grad():
            if trained:
                token = _Parameters.apply(self._owner, infos, trained, *[infos[index].parameter for index in trained])
            for group in filter(None, groups):
                weights = _UnitNode.apply(self, group, token)
                run_when_ready(weights[0].grad_fn)
                made.update(zip(group, weights, strict=True))
            made |= {index: self._new(index) for members in units for index in members if index not in made}
        return {index: as_parameter(weight) for index, weight in made.items()}

    def _new(self, index: int) -> LazyWeight:
        if index not in self._parts:
            info = self._owner.infos[index]
            self._parts[index] = (
                _ParameterSource(self._owner, index),
                torch.empty(info.slot.shape, dtype=info.dtype, device="meta"),
            )
        return (HeadWeight if index in self._heads else LazyWeight)(*self._parts[index], self._device)


class _Parameters(torch.autograd.Function):
    """The node whose inputs are the real parameters. Its output only orders it after the units' nodes."""

    @staticmethod
    def forward(
        ctx: Any, owner: WeightsOwner, infos: Sequence[ParamInfo], indices: Sequence[int], *parameters: Tensor
    ) -> Tensor:
        ctx.owner, ctx.infos, ctx.indices = owner, infos, indices
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=parameters[0].device)

    @staticmethod
    def backward(ctx: Any, token: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.owner.reduced_gradients(ctx.infos, ctx.indices)


class _UnitNode(torch.autograd.Function):
    """The node whose outputs are the lazy weights of one unit's trained parameters."""

    @staticmethod
    def forward(ctx: Any, maker: LazyWeights, indices: tuple[int, ...], token: Tensor) -> tuple[Tensor, ...]:
        ctx.owner, ctx.indices = maker._owner, indices
        ctx.set_materialize_grads(False)
        return tuple(map(maker._new, indices))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, None, None]:
        if gradients := {index: grad for index, grad in zip(ctx.indices, grads, strict=True) if grad is not None}:
            ctx.owner.on_gradients(ctx.indices, gradients)
        return None, None, None


def is_weights_node(node: Any) -> bool:
    return getattr(node, "_forward_cls", None) in (_Parameters, _UnitNode)


class _ParameterSource:
    """The provider of the values of one parameter's lazy weights."""

    def __init__(self, owner: WeightsOwner, index: int) -> None:
        self._owner, self._index = owner, index

    def read(self) -> Tensor:
        return self._owner.read(self._index)

    def before_write(self, is_recorded: bool) -> None:
        slot, parameter, dtype, *_ = self._owner.infos[self._index]
        if dtype != parameter.dtype:
            raise AutoshardError(
                f"forward changes {slot.name} in place, which under mixed_precision would round its master copy. "
                "Make that change outside forward."
            )

    def after_write(self, whole: Tensor) -> None:
        self._owner.write(self._index, whole)

    def set_trainable(self, mode: bool) -> Tensor:
        return self._owner.set_trainable(self._index, mode)

    def attribute(self, name: str) -> Any:
        own = vars(self._owner.infos[self._index].parameter)
        if name not in own:
            raise AttributeError(f"'Parameter' object has no attribute {name!r}")
        return own[name]
