"""Puts a forward pass that has run already into autograd's graph, and runs the backward graph when autograd asks.

Autograd takes a node's gradients only when the node returns. So where they are added to earlier ones, or hooks wait for
them, the backward graph is spread over a chain of nodes, each of which runs it as far as its own gradients.
"""

from __future__ import annotations

import contextvars
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoshard._torch.autograd import (
    accumulates_all,
    after_backward,
    keeps_graph,
    take_saved,
    version_of,
    without_autocast,
)
from autoshard.errors import AutoshardError
from autoshard.graph.sizes import assumed, assuming
from autoshard.runtime.dtensors import gradient_for, parameter_of
from autoshard.runtime.eager_call import EagerCall
from autoshard.runtime.flow import FLOW

# The profiler's names for the first node of the chain, and for the others.
BACKWARD_LABEL, RESUMED_LABEL = "_FirstNodeBackward", "_NextNodeBackward"


class ForwardPass(NamedTuple):
    """A finished forward pass of a `Step`."""

    step: Any
    visit: EagerCall | None
    tensors: list[Tensor]
    outputs: list[Tensor]
    saved: Sequence[Tensor]


def record(ran: ForwardPass) -> Sequence[Tensor]:
    """The outputs, as autograd knows them."""
    step, leaves = ran.step, list(ran.tensors)
    if step.options.dtensor_params:
        leaves[: step.parameter_count] = map(parameter_of, leaves[: step.parameter_count])
    groups = step.gradient_groups
    if len(groups) > 1 and not (
        step.options.accumulation or _has_gradient(step, leaves) or step.supervisor.has_hooks()
    ):
        groups = [step.differentiated]
    backward, token = _BackwardPass(ran), None
    for group in reversed(groups[1:]):
        token = _NextNode.apply(backward, group, token, *map(leaves.__getitem__, group))
    return _FirstNode.apply((ran, backward), groups[0], token, *map(leaves.__getitem__, groups[0]))


def _has_gradient(step: Any, leaves: Sequence[Tensor]) -> bool:
    """Whether the parameters that backward finishes first still have gradients from an earlier pass."""
    return any(leaves[index].is_leaf and leaves[index].grad is not None for index in step.gradient_groups[0])


class _BackwardPass:
    """What the nodes of one chain share. A retained graph starts it again."""

    def __init__(self, ran: ForwardPass) -> None:
        self.step = step = ran.step
        self._visit, self._deferring, self._sizes = ran.visit, step.deferred.active, assumed()
        self._parameters = {index: ran.tensors[index] for index in step.parameters}
        self._versions = list(map(version_of, self._parameters.values()))
        self._running: Iterator[dict[int, Tensor]] = iter(())
        self._context = contextvars.Context()
        self._targets: Sequence[int] = ()
        self._unfinished: set[int] = set()
        self._finished: dict[int, Tensor] = {}
        self._stage: Any = None
        self._unreduced: Any = None  # takes the results that follow the targets' gradients

    def start(self, ctx: Any, grads: Sequence[Tensor | None]) -> None:
        step = self.step
        self._check()
        deferring = self._deferring and step.deferred.active
        # Once some gradients are deferred, these join them, and one reduction at the end settles all.
        settles = step.deferred.is_pending and not deferring
        # torch.autograd.grad and hooks get each gradient as it is made, so it must be finished by then.
        defer = (deferring or settles) and accumulates_all() and not step.supervisor.has_hooks()
        with assuming(self._sizes):
            tangents = step.tangents(grads, defer)
            self._stage = stage = step.backward_stage(tuple([t is not None for t in tangents]), defer)
            backward, compiled, feeds, _ = stage
            if backward.closing.sums:
                self._unreduced = step.unreduced(stage, self._parameters)
            else:
                step.deferred.reduce()
        pool = [*take_saved(ctx), *self._parameters.values(), *tangents]
        self._running = compiled.in_groups(step.fetch(list(map(pool.__getitem__, feeds))))
        self._targets, self._unfinished, self._finished = backward.targets, set(backward.targets), {}
        # A GPU's backward runs on another thread, and torch keeps the user's compiler settings in the context.
        self._context = step.context.copy()
        for index, axes in backward.deferred.items():
            step.deferred.add(self._parameters[index], axes)
        if settles:
            after_backward(step.deferred.settle)
        step.supervisor.on_backward()
        ctx.is_spent = not keeps_graph()

    def _check(self) -> None:
        if torch.is_grad_enabled():
            raise AutoshardError("create_graph=True is not supported: the compiled backward cannot be differentiated.")
        if (versions := list(map(version_of, self._parameters.values()))) != self._versions:
            changed = self.step.parameters[list(map(operator.ne, versions, self._versions)).index(True)]
            raise AutoshardError(
                f"The parameter {self.step.names[changed]} was changed between forward and backward, so its gradient "
                "would be wrong. Call backward before the optimizer's step, or run forward again."
            )

    def take(self, inputs: Sequence[int], to_the_end: bool) -> list[Tensor | None]:
        """The gradients of these inputs, which are then no longer kept here."""
        if to_the_end or not self._unfinished.isdisjoint(inputs):
            try:
                self._context.run(self._run, None if to_the_end else inputs)
            except BaseException:
                self.drop()
                raise
        gradients = [self._finished.pop(index, None) for index in inputs]
        if self.step.options.dtensor_params:
            for position, (index, gradient) in enumerate(zip(inputs, gradients, strict=True)):
                if gradient is not None and index in self._parameters:
                    gradients[position] = gradient_for(parameter_of(self._parameters[index]), gradient)
        return gradients

    def _run(self, until: Sequence[int] | None) -> None:
        with without_autocast(), assuming(self._sizes):
            for group in self._running:
                for output in [output for output in group if output >= len(self._targets)]:
                    if self.step.deferred.unreduced is not self._unreduced:  # another node has had it reduced
                        self._unreduced = self.step.unreduced(self._stage, self._parameters)
                    self._unreduced.add(output - len(self._targets), group.pop(output))
                finished = {self._targets[output]: gradient for output, gradient in group.items()}
                self.step.supervisor.on_gradients(finished)
                self._finished |= finished
                self._unfinished -= finished.keys()
                if until is not None and self._unfinished.isdisjoint(until):
                    return

    def drop(self) -> None:
        """Let go of whatever autograd has not asked for."""
        self._running, self._unfinished, self._finished = iter(()), set(), {}


class _FirstNode(torch.autograd.Function):
    """The maker of the model's outputs. `token` leads to the next node, if there is one."""

    @staticmethod
    def forward(
        ctx: Any, passes: tuple[ForwardPass, _BackwardPass], group: list[int], token: Tensor | None, *leaves: Tensor
    ) -> tuple[Tensor, ...]:
        (step, _, tensors, outputs, saved), ctx.shared = passes
        ctx.group, ctx.is_last = group, token is None
        ctx.save_for_backward(*saved, *[tensors[index] for index in step.kept])
        ctx.mark_non_differentiable(*[outputs[index] for index in step.constant_outputs])
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        with FLOW.aside():
            ctx.shared.start(ctx, grads)
            if ctx.is_last:
                return None, None, None, *ctx.shared.take(ctx.group, to_the_end=True)
            after_backward(ctx.shared.drop)
            # torch.autograd.grad skips the nodes whose gradients it does not want, but all collectives must run.
            gradients = ctx.shared.take(ctx.group, to_the_end=not accumulates_all())
            return None, None, torch.empty(0, device=ctx.shared.step.device), *gradients


class _NextNode(torch.autograd.Function):
    """Goes on with the backward graph. Its only result is the token that the node before it takes."""

    @staticmethod
    def forward(ctx: Any, shared: _BackwardPass, group: list[int], token: Tensor | None, *leaves: Tensor) -> Tensor:
        ctx.shared, ctx.group, ctx.is_last = shared, group, token is None
        return torch.empty(0, device=shared.step.device)

    @staticmethod
    def backward(ctx: Any, token: Tensor) -> tuple[Tensor | None, ...]:
        with FLOW.aside():
            return None, None, None if ctx.is_last else token, *ctx.shared.take(ctx.group, to_the_end=ctx.is_last)
