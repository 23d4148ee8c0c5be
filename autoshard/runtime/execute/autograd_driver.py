"""Puts a forward pass that has run already into autograd's graph, and runs the backward graph when autograd asks.

Autograd takes a node's gradients only when the node returns. So where they are added to earlier ones, or hooks wait for
them, the backward graph is spread over a chain of nodes, each of which runs it as far as its own gradients.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import operator
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from autoshard._torch.autograd import (
    accumulates_all,
    after_backward,
    has_gradient_hooks,
    keeps_graph,
    take_saved,
    version_of,
    without_autocast,
)
from autoshard._torch.overrides import local_shards
from autoshard.capture.guards.guard_set import GuardSet
from autoshard.errors import AutoshardError
from autoshard.graph.sizes import hinted_sizes, size_hints
from autoshard.runtime.checks.call_summary import BackwardSummary
from autoshard.runtime.execute.compiled_stage import BackwardVariant
from autoshard.runtime.execute.dtensors import gradient_for, parameter_of
from autoshard.runtime.execute.grad_accumulator import WHOLE_MODEL
from autoshard.runtime.execute.ignored import IgnoredModuleCall

# The profiler's names for the first node of the chain, and for the others.
BACKWARD_LABEL, RESUMED_LABEL = "_FirstNodeBackward", "_NextNodeBackward"


class PartCall(Protocol):
    """A part call is a call of a submodule's program from eager code."""

    recompute: bool  # whether it keeps only its inputs, and runs forward again in backward
    is_collective: bool  # whether all ranks run it together

    def agree(self, summary: BackwardSummary) -> BackwardSummary:
        """Merge the summary with those of the other ranks, as the backward pass begins."""

    def recorded(self, outputs: Sequence[Tensor]) -> None:
        """Is told of the outputs, once autograd knows them."""


class ForwardPass(NamedTuple):
    """A forward pass is what a `Step` has just been given and has made."""

    step: Any
    ignored: IgnoredModuleCall | None
    tensors: list[Tensor]
    outputs: list[Tensor]
    saved: Sequence[Tensor]
    part: PartCall | None
    guards: GuardSet | None  # on the Python values that backward reads


def record(ran: ForwardPass) -> Sequence[Tensor]:
    """The outputs, as autograd knows them."""
    step, leaves = ran.step, list(ran.tensors)
    if step.options.dtensor_params:
        leaves[: step.parameter_count] = map(parameter_of, leaves[: step.parameter_count])
    groups = step.gradient_groups
    if len(groups) > 1 and not (
        step.options.accumulation
        or _has_gradient(step, leaves)
        or any(map(has_gradient_hooks, leaves[: step.parameter_count]))
    ):
        groups = [step.differentiated]
    backward, token = _BackwardPass(ran), None
    for group in reversed(groups[1:]):
        token = _NextNode.apply(backward, group, token, *map(leaves.__getitem__, group))
    outputs = _FirstNode.apply((ran, backward), groups[0], token, *map(leaves.__getitem__, groups[0]))
    if ran.part is not None:
        ran.part.recorded(outputs)
    return outputs


@local_shards()
def run_for_others(node: Any, summary: BackwardSummary) -> dict[Tensor, Tensor]:
    """Run a call's backward graph on a rank whose own loss does not reach it, and return the parameters' gradients.

    `node` is the `grad_fn` of the call's outputs.
    """
    backward: _BackwardPass = node.shared
    step = backward.step
    backward.begin(node, [None] * step.outputs, step.outputs_in(summary), bool(summary.defers.most))
    pairs = zip(step.stage.parameters, backward.take(step.stage.parameters, to_the_end=True), strict=True)
    backward.drop()
    return {backward.parameter(index): gradient for index, gradient in pairs if gradient is not None}


def is_programs_node(node: Any) -> bool:
    return getattr(node, "_forward_cls", None) in (_FirstNode, _NextNode)


def _has_gradient(step: Any, leaves: Sequence[Tensor]) -> bool:
    """Whether the parameters that backward finishes first still have gradients from an earlier pass."""
    return any(leaves[index].is_leaf and leaves[index].grad is not None for index in step.gradient_groups[0])


class _BackwardPass:
    """Runs one call's backward graph, for the nodes of its chain. A retained graph starts it again."""

    def __init__(self, ran: ForwardPass) -> None:
        self.step = step = ran.step
        self._ignored = ran.ignored  # the backward graph finds it only as long as it is alive
        self._deferring, self._sizes = step.accumulator.active, hinted_sizes()
        self._part, self.recomputes = ran.part, ran.part is not None and ran.part.recompute
        self._guards = ran.guards
        self._parameters = {index: ran.tensors[index] for index in step.stage.parameters}
        self._versions = list(map(version_of, self._parameters.values()))
        self._running: Iterator[dict[int, Tensor]] = iter(())
        self._forward_context = self._context = contextvars.copy_context()
        self._unfinished: set[int] = set()
        self._finished: dict[int, Tensor] = {}
        self._variant: BackwardVariant  # from `begin` on

    def parameter(self, index: int) -> Tensor:
        shard = self._parameters[index]
        return parameter_of(shard) if self.step.options.dtensor_params else shard

    def _settles(self) -> bool:
        """Once some gradients are deferred, the last pass's join them, and one reduction at its end settles all."""
        return self.step.accumulator.is_pending and not (self._deferring and self.step.accumulator.active)

    def start(self, ctx: Any, grads: Sequence[Tensor | None]) -> None:
        step = self.step
        self._check()
        defer = (self._deferring and step.accumulator.active) or self._settles()
        # torch.autograd.grad and hooks get each gradient as it is made, so it must be finished by then.
        parameters = map(self.parameter, self._parameters) if step.options.dtensor_params else self._parameters.values()
        has_hooks = any(map(has_gradient_hooks, parameters))
        defer = defer and accumulates_all() and not has_hooks
        with size_hints(self._sizes):
            may_fail = has_hooks or step.has_input_gradients or torch.is_anomaly_enabled()
            present = step.agree(grads, defer, self._settles(), self._part, may_fail)
        self.begin(ctx, grads, present, defer)

    def begin(self, ctx: Any, grads: Sequence[Tensor | None], present: tuple[bool, ...], defer: bool) -> None:
        """For ranks that have agreed on the outputs that have gradients, and on whether to put off the reductions."""
        step, accumulator, settles = self.step, self.step.accumulator, self._settles()
        with size_hints(self._sizes):
            tangents = step.tangents(grads, present)
            self._variant = variant = step.stage.backward(tuple([t is not None for t in tangents]), defer)
            backward = variant.backward
            if backward.epilogue.sums:
                step.hold_sums(variant, self._parameters)
            elif step.owner in accumulator.sums:
                accumulator.reduce()
            saved: Sequence[Tensor] = take_saved(ctx)
            if self.recomputes:
                given = self._parameters | dict(zip(step.stage.reads, saved, strict=True))
                kept = [given[index] for index in step.stage.kept]
                with without_autocast():
                    saved = [*self._forward_context.copy().run(step.stage.run_forward, given.copy())[-1], *kept]
        self._running = variant.run([*saved, *self._parameters.values(), *tangents])
        self._unfinished, self._finished = set(backward.targets), {}
        # A GPU's backward runs on another thread, and torch keeps the user's compiler settings in the context.
        self._context = self._forward_context.copy()
        for index, axes in backward.deferred.items():
            accumulator.add(self._parameters[index], axes)
        if settles and step.owner == WHOLE_MODEL:  # among eager code, the whole model's backward pass sees to it
            after_backward(functools.partial(accumulator.settle, in_step=True))
        ctx.is_spent = not keeps_graph()

    def _check(self) -> None:
        if torch.is_grad_enabled():
            raise AutoshardError("create_graph=True is not supported: the compiled backward cannot be differentiated.")
        if self._guards is not None and not self._guards.unchanged():
            remedy = "" if not self.step.options.join_batches else " Or pass join_batches=False, to run it eagerly."
            raise AutoshardError(
                f"{self._guards.changed} was changed after forward, and a hook or a custom backward reads it. The "
                f"compiled backward pass has the earlier value. Set it before forward.{remedy}"
            )
        if (versions := list(map(version_of, self._parameters.values()))) != self._versions:
            changed = self.step.stage.parameters[list(map(operator.ne, versions, self._versions)).index(True)]
            raise AutoshardError(
                f"The parameter {self.step.stage.program.names[changed]} was changed between forward and backward, so "
                "its gradient would be wrong. Call backward before the optimizer's step, or run forward again."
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
                    gradients[position] = gradient_for(self.parameter(index), gradient)
        return gradients

    def _run(self, until: Sequence[int] | None) -> None:
        step, targets, sums = self.step, self._variant.backward.targets, self._variant.backward.epilogue.sums
        with without_autocast(), size_hints(self._sizes):
            for group in self._running:
                for output in [output for output in group if output >= len(targets)]:
                    if step.hoisted.variant is not self._variant:  # the sums were reduced meanwhile
                        step.hold_sums(self._variant, self._parameters)
                    step.hoisted.add(sums[output - len(targets)], group.pop(output))
                finished = {targets[output]: gradient for output, gradient in group.items()}
                self._finished |= finished
                self._unfinished -= finished.keys()
                if until is not None and self._unfinished.isdisjoint(until):
                    return

    def drain(self) -> None:
        """After a hook has raised, run the rest of the graph, since the other ranks wait in its collectives."""
        with contextlib.suppress(Exception), local_shards(), torch.no_grad():
            if self._unfinished:
                self.take((), to_the_end=True)
        self.drop()

    def drop(self) -> None:
        """Let go of whatever autograd has not asked for."""
        self._running, self._unfinished, self._finished = iter(()), set(), {}


class _FirstNode(torch.autograd.Function):
    """Makes the model's outputs, and starts the backward graph. `token` leads to the next node, if there is one."""

    @staticmethod
    def forward(
        ctx: Any, passes: tuple[ForwardPass, _BackwardPass], group: list[int], token: Tensor | None, *leaves: Tensor
    ) -> tuple[Tensor, ...]:
        (step, _, tensors, outputs, saved, *_), ctx.shared = passes
        ctx.group, ctx.is_last = group, token is None
        if ctx.shared.recomputes:  # it keeps the inputs in place of the activations
            ctx.save_for_backward(*[tensors[index] for index in step.stage.reads])
        else:
            ctx.save_for_backward(*saved, *[tensors[index] for index in step.stage.kept])
        ctx.mark_non_differentiable(*[outputs[index] for index in step.constant_outputs])
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        with local_shards():
            ctx.shared.start(ctx, grads)
            if ctx.is_last:
                return None, None, None, *ctx.shared.take(ctx.group, to_the_end=True)
            after_backward(end := functools.partial(ctx.shared.drop))
            weakref.finalize(end, ctx.shared.drain).atexit = False  # if backward fails, autograd drops its callbacks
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
        with local_shards():
            return None, None, None if ctx.is_last else token, *ctx.shared.take(ctx.group, to_the_end=ctx.is_last)
