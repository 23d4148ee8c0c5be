"""The compiled program for one signature, and the autograd.Function that joins its two graphs."""

from __future__ import annotations

import contextvars
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoshard._torch.autograd import (
    accumulates_all,
    after_backward,
    copy_all,
    keeps_graph,
    labelled,
    take_saved,
    version_of,
    without_autocast,
)
from autoshard.errors import AutoshardError
from autoshard.graph.ir import Value
from autoshard.graph.sizes import assumed, assuming, concrete_shape
from autoshard.lower.local import reads
from autoshard.lower.lowering import lower
from autoshard.lower.split import Backward, backward_for, split
from autoshard.options import Options
from autoshard.planner.footprint import Footprint
from autoshard.report.plan import Plan
from autoshard.rules.analysis import GraphAnalysis
from autoshard.runtime.accumulation import Deferred
from autoshard.runtime.compiled import CompiledGraph, Toolchain
from autoshard.runtime.eager_call import EagerCall
from autoshard.runtime.flow import FLOW
from autoshard.runtime.rendezvous import SAME_ORDER, UNHARMED
from autoshard.runtime.supervisor import Supervisor
from autoshard.schedule.passes import schedule_backward, schedule_forward

FORWARD_LABEL, BACKWARD_LABEL = "autoshard forward", "_RunBackward"  # the profiler's names for the two graphs


class Step:
    """A call's tensors are numbered: the model's slots, arguments, links, constants, the coordinates, then the seed."""

    def __init__(
        self,
        analysis: GraphAnalysis,
        options: Options,
        plan: Plan,
        tools: Toolchain,
        deferred: Deferred,
        supervisor: Supervisor,
        digest: str | None,
    ) -> None:
        """`digest` names the program when ranks compare their backward passes. Without it they do not compare."""
        self.plan, self.deferred, self._tools = plan, deferred, tools
        self.supervisor = supervisor
        team, joint = tools.team, analysis.joint
        self._decisions = decisions = plan.decisions
        with assuming(decisions.sizes):
            self._parts = parts = team.run_or_raise_on_all(
                lambda: split(lower(analysis, options, decisions), decisions.recomputed), slow=True
            )
            graph = tools.schedule(partial(schedule_forward, parts, mesh=team.shape), decisions)
        self._analysis, self._options, self._forward_graph = analysis, options, graph
        program = parts.program
        given = [*program.inputs, *program.coordinates, program.seed]
        number = {value: index for index, value in enumerate(given)}
        self.names = program.names
        self._labels = dict(
            zip(given, [*program.names, *(f"rank_{name}" for name in team.axis_names), "seed"], strict=True)
        )
        self._labels |= {value: "tangent" for value in program.tangents if value is not None}
        self.outputs = len(program.outputs)
        self.feeds = [number[value] for value in graph.inputs]
        self.updated = [index for index, update in enumerate(program.updates) if update is not None]
        overwritten = [position for position, index in enumerate(self.feeds) if index in self.updated]
        self.forward = CompiledGraph(graph, self._labels, self.outputs, tools, overwritten)
        self.differentiated = [index for index, gradient in enumerate(program.gradients) if gradient is not None]
        self.constant_outputs = [index for index, tangent in enumerate(program.tangents) if tangent is None]
        later = [number[value] for value in reads(parts.backward, filter(None, parts.gradients)) if value in number]
        self.random = number[program.seed] in (*self.feeds, *later)
        self.parameters = sorted(
            {index for index in (*self.feeds, *later, *self.differentiated) if index < len(joint.parameters)}
        )
        self.kept = [index for index in later if index >= len(joint.parameters)]
        # What a backward graph can pick from, in the order in which `_Run` lines it up.
        pool = [*parts.saved, *(given[index] for index in (*self.kept, *self.parameters)), *program.tangents]
        self._pool: dict[Value | None, int] = {value: index for index, value in enumerate(pool)}
        self._links = [index for index, item in enumerate(joint.inputs) if item.kind == "link"]
        self._ignored = joint.ignored, options.data_ranks, team.device
        self._expected = tuple(output.expected for output in joint.outputs)
        self._digest = digest
        self.context = contextvars.Context()  # the latest caller's
        self._several_tangents = self.outputs - len(self.constant_outputs) > 1
        self._backwards: dict[tuple[tuple[bool, ...], bool], tuple[Backward, CompiledGraph, list[int]]] = {}

    def __call__(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        self.context = contextvars.copy_context()
        visit = EagerCall(*self._ignored) if self._links else None
        if visit:
            tensors[self._links[0] : self._links[0]] = visit.inputs
        with torch.no_grad(), without_autocast(), labelled(FORWARD_LABEL):
            results = self.forward([tensors[index] for index in self.feeds])
            end = self.outputs + len(self.updated)
            if self.updated:
                copy_all([tensors[index] for index in self.updated], list(results[self.outputs : end]))
            outputs = [tensor.detach() for tensor in results[: self.outputs]]
        if not self.differentiated:
            return outputs
        # Autograd's records come second: a device is busy meanwhile, and backward finds them still in the cache.
        ran = _Ran(self, visit, tensors, outputs, results[end:])
        return _Run.apply(ran, *map(tensors.__getitem__, self.differentiated))

    def backward_stage(
        self, present: tuple[bool, ...] | None = None, defer: bool = False
    ) -> tuple[Backward, CompiledGraph, list[int]]:
        key = (self._expected if present is None else present), defer
        if key not in self._backwards:
            team = self._tools.team
            with assuming(self._decisions.sizes):
                backward = team.run_or_raise_on_all(
                    lambda: backward_for(self._parts, key[0], team.shape, defer), slow=True
                )
                run = partial(schedule_backward, self._parts, backward, mesh=team.shape)
                graph = self._tools.schedule(run, self._decisions)
            stage = CompiledGraph(graph, self._labels, len(graph.outputs), self._tools)
            self._backwards[key] = backward, stage, [self._pool[value] for value in graph.inputs]
        return self._backwards[key]

    def peak_memory(self) -> int:
        """The predicted peak at the sizes that are assumed. This needs no other rank."""
        parts, mesh = self._parts, self._options.mesh
        with assuming(self._decisions.sizes):
            backward = backward_for(parts, self._expected, mesh)
            graphs = self._forward_graph, schedule_backward(parts, backward, self._decisions, mesh).graph
        footprint = Footprint(self._analysis, self._options, parts.program, self._decisions.storage)
        return footprint.usage(parts, backward, graphs).peak

    def _agree(self, here: tuple[bool, ...], defer: bool) -> Sequence[bool]:
        """Which outputs get a gradient on any rank. A backward pass that needs no other rank waits for none."""
        known = self._backwards.get((here, defer))
        if self._digest is None or (known and not known[1].communicates and not self._several_tangents):
            return here
        everyone = set(self._tools.team.gather((self._digest, defer, here), "backward"))
        if len({digest for digest, _, _ in everyone}) > 1:
            raise AutoshardError(
                f"The ranks are out of step: they run backward for different calls of a model. {SAME_ORDER} {UNHARMED}"
            )
        if len({deferring for _, deferring, _ in everyone}) > 1:
            raise AutoshardError(
                f"The ranks are out of step: only some of them run backward under no_sync. {SAME_ORDER} {UNHARMED}"
            )
        return [any(column) for column in zip(*(flags for _, _, flags in everyone), strict=True)]

    def tangents(self, grads: Sequence[Tensor | None], defer: bool) -> list[Tensor | None]:
        """A rank whose loss ignores an output that another rank's loss uses sends back zeros for it."""
        wanted = self._parts.program.tangents
        here = tuple([grad is not None and value is not None for grad, value in zip(grads, wanted, strict=True)])
        anywhere = self._agree(here, defer)
        return [
            grad.contiguous() if grad is not None and mine else
            _zeros(value) if value and someone else None
            for grad, value, mine, someone in zip(grads, wanted, here, anywhere, strict=True)
        ]  # fmt: skip


def _zeros(value: Value) -> Tensor:
    return torch.zeros(concrete_shape(value.shape), dtype=value.dtype, device=value.device)


def _at_sizes(sizes: Sequence[int], stage: CompiledGraph, box: list[Tensor]) -> Sequence[Tensor]:
    with assuming(sizes):
        return stage(box)


class _Ran(NamedTuple):
    """A finished forward pass."""

    step: Step
    visit: EagerCall | None
    tensors: list[Tensor]
    outputs: list[Tensor]
    saved: Sequence[Tensor]


class _Run(torch.autograd.Function):
    """Puts a forward pass that has run already into autograd's graph."""

    @staticmethod
    def forward(ctx: Any, ran: _Ran, *differentiated: Tensor) -> tuple[Tensor, ...]:
        step, visit, tensors, outputs, saved = ran
        ctx.step, ctx.visit, ctx.deferring = step, visit, step.deferred.active
        ctx.sizes = assumed()
        ctx.parameters = [tensors[index] for index in step.parameters]
        ctx.versions = list(map(version_of, ctx.parameters))
        ctx.save_for_backward(*saved, *[tensors[index] for index in step.kept])
        ctx.mark_non_differentiable(*[outputs[index] for index in step.constant_outputs])
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        with FLOW.aside(), assuming(ctx.sizes):
            return _Run._backward(ctx, grads)

    @staticmethod
    def _backward(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        step, parameters = ctx.step, ctx.parameters
        if torch.is_grad_enabled():
            raise AutoshardError("create_graph=True is not supported: the compiled backward cannot be differentiated.")
        if (versions := list(map(version_of, parameters))) != ctx.versions:
            changed = step.parameters[list(map(operator.ne, versions, ctx.versions)).index(True)]
            raise AutoshardError(
                f"The parameter {step.names[changed]} was changed between forward and backward, so its gradient "
                "would be wrong. Call backward before the optimizer's step, or run forward again."
            )
        deferring = ctx.deferring and step.deferred.active
        # Once some gradients are deferred, these join them, and one reduction at the end settles all.
        settles = bool(step.deferred.axes) and not deferring
        # torch.autograd.grad and hooks get each gradient as it is made, so it must be finished by then.
        defer = (deferring or settles) and accumulates_all() and not step.supervisor.has_hooks()
        tangents = step.tangents(grads, defer)
        backward, stage, feeds = step.backward_stage(tuple([t is not None for t in tangents]), defer)
        pool = [*take_saved(ctx), *parameters, *tangents]
        box = list(map(pool.__getitem__, feeds))
        del pool
        with without_autocast():
            # A GPU's backward runs on another thread, and torch keeps the user's compiler settings in the context.
            results = step.context.copy().run(_at_sizes, ctx.sizes, stage, box)
        if defer:
            by_number = dict(zip(step.parameters, parameters, strict=True))
            for index, axes in backward.deferred.items():
                step.deferred.add(by_number[index], axes)
        if settles:
            after_backward(step.deferred.settle)
        step.supervisor.on_gradients(backward.targets, results)
        ctx.is_spent = not keeps_graph()
        gradients = dict(zip(backward.targets, results, strict=True))
        return None, *map(gradients.get, step.differentiated)
