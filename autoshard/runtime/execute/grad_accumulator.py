"""Gradient accumulation under `no_sync`: the reductions that it puts off, and the weights that it keeps gathered."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from autoshard._torch.autograd import copy_all, without_autocast
from autoshard._torch.distributed import functional
from autoshard._torch.overrides import local_shards
from autoshard._torch.stand_ins import LazyGradient
from autoshard.comm.mesh import MeshContext

WHOLE_MODEL = "the whole model"  # the owner of what a program for the whole model holds
_BUCKET_BYTES = 2**25


class HeldWeights(Protocol):
    """Held weights stay gathered from one call to the next."""

    def is_stale(self, parameters: Sequence[Tensor]) -> bool:
        """Whether this rank's shards, which are now those of `parameters`, have changed since they were gathered."""

    def drop(self) -> None: ...


class GradientSums(Protocol):
    """Gradient sums are added up on each rank, and reduce-scattered once at the end."""

    @property
    def parameters(self) -> Sequence[Tensor]: ...

    def reduce(self) -> Sequence[Tensor]:
        """Return this rank's shard of each parameter's gradient. All ranks call this together."""


class GradAccumulator:
    """Holds one model's state between the calls of an accumulation loop, and finishes the gradients at its end.

    An all-reduce that is put off leaves this rank's own gradient in `.grad`, and its mesh axes in `axes`. A
    reduce-scatter leaves whole gradients in `sums`, and in `.grad` a placeholder that reduces them when it is read.

    Weights and sums belong to an owner: the whole model's programs, or, in a call with eager parts, one submodule's
    programs or the eager code. Each kind of call has a memory plan of its own, so only one kind holds any at a time.
    """

    def __init__(self, comm: MeshContext, check: bool, number: int) -> None:
        """`number` tells the model from others on the mesh."""
        self.active = False  # inside `no_sync`
        self.is_everywhere = True  # whether all ranks were alike in `active` at the latest call
        self.axes: dict[Tensor, tuple[int, ...]] = {}
        self.weights: dict[Hashable, HeldWeights] = {}
        self.sums: dict[Hashable, GradientSums] = {}
        self.positions: dict[Hashable, Sequence[int]] = {}  # of a submodule's parameters among the model's
        self._pending: dict[Tensor, _PendingGradient] = {}
        self.number, self._comm, self._check = number, comm, check
        self._reducing = f"the gradient reduction of model {number} that no_sync put off, which reading a .grad needs"

    @contextlib.contextmanager
    def no_sync(self, active: bool = True) -> Iterator[None]:
        before, self.active = self.active, self.active or active
        try:
            yield
        finally:
            self.active = before

    @property
    def is_pending(self) -> bool:
        return bool(self.axes or self.sums or self.weights)

    @property
    def is_accumulating(self) -> bool:
        """Whether this call is one of several whose gradients are added up, on all ranks."""
        return (self.active and self.is_everywhere) or bool(self.weights)

    def has_stale_weights(self, parameters: Sequence[Tensor], owner: Hashable = WHOLE_MODEL) -> bool:
        """Given the owner's parameters. For the whole model, this covers what its submodules and eager code hold."""
        if owner != WHOLE_MODEL:
            return owner in self.weights and self.weights[owner].is_stale(parameters)
        return any(
            held.is_stale([parameters[index] for index in self.positions.get(other, range(len(parameters)))])
            for other, held in self.weights.items()
        )

    def drop_weights(self) -> None:
        """Their owners gather them again at their next call."""
        for held in self.weights.values():
            held.drop()

    def hold_weights(self, owner: Hashable, held: HeldWeights | None) -> None:
        """Say what the owner holds from now on. What would be in its way is released first, by all ranks together."""
        for other, theirs in self.weights.items():
            if theirs is not held if other == owner else WHOLE_MODEL in (other, owner):
                self.release()
                break
        if held is not None:
            self.weights[owner] = held

    def hold_sums(self, owner: Hashable, sums: GradientSums) -> None:
        self.sums[owner] = sums
        for parameter in sums.parameters:
            if parameter not in self._pending:
                self._pending[parameter] = _PendingGradient(parameter, self.reduce)

    @property
    def was_cleared(self) -> bool:
        """Whether a placeholder was taken off its parameter. The user may still hold it, so it is still reduced."""
        return any(pending.was_cleared for pending in self._pending.values())

    @local_shards()
    @torch.no_grad()
    def release(self, in_step: bool = False) -> None:
        """Give up all the memory that is held between calls."""
        while self.weights:
            self.weights.popitem()[1].drop()
        self.reduce(in_step)

    @local_shards()
    @torch.inference_mode(False)
    @torch.no_grad()
    def reduce(self, in_step: bool = False) -> None:
        """Run the reduce-scatters. Unless the ranks are `in_step`, one that reads a gradient may be here alone."""
        if not self.sums:
            return
        if not in_step:
            self._comm.barrier(self._reducing)
        pending, self._pending = self._pending, {}
        with without_autocast():
            while self.sums:
                sums = self.sums.pop(next(iter(self.sums)))
                for parameter, gradient in zip(sums.parameters, sums.reduce(), strict=True):
                    pending[parameter].receive(gradient)
        for item in pending.values():
            item.finish()

    def finish_gradients(self) -> None:
        """For the user's code, which is about to read a gradient."""
        if self.axes or self.sums:
            self.settle()

    def add(self, parameter: Tensor, axes: tuple[int, ...]) -> None:
        """Note that the parameter's gradient has yet to be averaged over these mesh axes."""
        self.axes[parameter] = tuple(sorted({*axes, *self.axes.get(parameter, ())}))

    @local_shards()
    @torch.no_grad()
    def settle(self, in_step: bool = False) -> None:
        """Finish all gradients. `in_step` says that the ranks have just met, as at the start of this backward pass."""
        self.release(in_step)
        if self.axes and self._check and not in_step:
            self._comm.barrier(self._reducing)
        pending, self.axes = self.axes, {}
        buckets: dict[tuple[tuple[int, ...], Hashable], list[list[Tensor]]] = {}
        for parameter, axes in pending.items():
            if (grad := parameter.grad) is not None:
                lists = buckets.setdefault((axes, (grad.dtype, grad.device)), [[]])
                if lists[-1] and sum(t.nbytes for t in lists[-1]) + grad.nbytes > _BUCKET_BYTES:
                    lists.append([])
                lists[-1].append(grad)
        for (axes, _), lists in buckets.items():
            for grads in lists:
                flat = (
                    torch.cat([grad.reshape(-1) for grad in grads])
                    .to(self._comm.device)
                    .div_(math.prod(self._comm.shape[a] for a in axes))
                )
                functional.wait_tensor(functional.all_reduce_(flat, "sum", self._comm.groups.name(axes)))
                parts = flat.split([grad.numel() for grad in grads])
                copy_all(grads, [part.view(grad.shape) for part, grad in zip(parts, grads, strict=True)])


class _PendingGradient:
    """Backs a parameter's placeholder `.grad`. Reading that has the gradients reduced, with the other ranks."""

    def __init__(self, parameter: Tensor, reduce: Callable[[], None]) -> None:
        self.parameter, self.earlier, self._reduce = parameter, parameter.grad, reduce
        like = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
        self.stand_in: Tensor | None = LazyGradient(self, like, parameter.device)
        parameter.grad = self.stand_in

    @property
    def was_cleared(self) -> bool:
        return self.parameter.grad is not self.stand_in

    def receive(self, gradient: Tensor) -> None:
        self.earlier = gradient.contiguous() if self.earlier is None else self.earlier.add_(gradient)

    def finish(self) -> None:
        """Put the gradient in the placeholder's place, unless the user has cleared that."""
        if not self.was_cleared:
            self.parameter.grad = self.earlier
        self.stand_in = None

    @local_shards()
    def add(self, term: Tensor, alpha: float) -> None:
        if self.earlier is None:
            self.earlier = torch.zeros_like(self.parameter)
        self.earlier.add_(term, alpha=alpha)

    def read(self) -> Tensor:
        if self.stand_in is not None:
            self._reduce()
        assert self.earlier is not None
        return self.earlier

    def before_write(self, is_recorded: bool) -> None:
        """Reading it comes first, and does all that is needed."""

    def after_write(self, whole: Tensor) -> None:
        """It is the gradient itself that was written to."""

    def attribute(self, name: str) -> Any:
        raise AttributeError(name)
