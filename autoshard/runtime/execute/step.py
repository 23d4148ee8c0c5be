"""Runs a plan's one stage under autograd: forward at the call, and backward when the user asks for it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autoshard._torch.autograd import after_backward, copy_all, labelled, without_autocast
from autoshard.capture.guards.guard_set import GuardSet
from autoshard.comm.store_barrier import SAME_ORDER, UNHARMED
from autoshard.errors import AutoshardError
from autoshard.graph.sizes import concrete_shape, hinted_sizes, size_hints
from autoshard.lower.backward import BackwardGraph, backward_for
from autoshard.lower.hoisting import hoist
from autoshard.lower.local import Graph, is_call
from autoshard.lower.lowering import lower
from autoshard.lower.split import split
from autoshard.options import Options
from autoshard.passes.schedule import schedule_backward
from autoshard.planner.fit.hoist import hoist_for_no_sync
from autoshard.planner.simulate.rank import single_stage_footprint
from autoshard.report.plan import Plan
from autoshard.rules.analysis import GraphAnalysis
from autoshard.runtime.checks.call_summary import BackwardSummary, Extremes, stable_hash
from autoshard.runtime.checks.shared_inputs import SharedInputCheck
from autoshard.runtime.execute.autograd_driver import ForwardPass, PartCall, record
from autoshard.runtime.execute.compiled_graph import Compiler, Toolchain
from autoshard.runtime.execute.compiled_stage import BackwardVariant, CompiledStage, HoistedState
from autoshard.runtime.execute.grad_accumulator import GradAccumulator
from autoshard.runtime.execute.ignored import IgnoredModuleCall

FORWARD_LABEL = "autoshard forward"  # the profiler's name for the graph


class StepContext(NamedTuple):
    """A step context has the parts of a model's runtime that its steps use."""

    tools: Toolchain
    accumulator: GradAccumulator
    shared_inputs: SharedInputCheck
    owner: Hashable  # under which the accumulator holds their weights and gradients; None if it may hold none


class Step:
    """A step runs one plan for a plain call, as a single stage that autograd drives."""

    def __init__(
        self,
        analysis: GraphAnalysis,
        options: Options,
        plan: Plan,
        context: StepContext,
        digest: str | None,
        compiler: Compiler | None = None,
    ) -> None:
        """`digest` names the program when ranks compare their backward passes. Without it they do not compare."""
        self.plan, self.options, self._runtime, tools = plan, options, context, context.tools
        self.accumulator, self.owner = context.accumulator, context.owner
        self._comm, self._digest, self._budget = tools.comm, digest, plan.memory_budget
        joint, decisions = analysis.joint, plan.decisions
        once = decisions.gathered_once, decisions.reduced_once
        with size_hints(decisions.sizes):
            parts = tools.comm.run_or_raise_on_all(
                lambda: split(hoist(lower(analysis, options, decisions), *once), decisions.recomputed), slow=True
            )
        program, compiler = parts.program, compiler or Compiler(tools, parts.program.blocks)
        self.stage = stage = CompiledStage(parts, decisions, compiler, is_scheduled=False)
        self.hoisted, self._hoists = HoistedState(stage), any(once)
        self.updated, self.differentiated = stage.updated, stage.differentiated
        self.parameter_count, self.device, self.outputs = len(joint.parameters), tools.comm.device, len(program.outputs)
        self.has_input_gradients = any(index >= self.parameter_count for index in self.differentiated)
        self.constant_outputs = [index for index, tangent in enumerate(program.tangents) if tangent is None]
        self.reads_seed = stage.position[program.seed] in stage.reads
        self.random = self.reads_seed and bool(analysis.draws)
        self._links = [index for index, item in enumerate(joint.inputs) if item.kind == "link"]
        self._ignored = joint.ignored, options.data_ranks, self.device
        self.can_recompute, self.planned_sizes = not self.updated and not self._links, decisions.sizes
        self._several_tangents = self.outputs - len(self.constant_outputs) > 1
        self._expected_backward: tuple[BackwardGraph, Graph] | None = None
        self.gradient_groups = self._gradient_groups()
        self._fits: dict[tuple[int, ...], bool] = {}  # whether `_no_sync_step` keeps to the budget, by the sizes

    def _gradient_groups(self) -> list[list[int]]:
        """The inputs that get gradients, in the groups in which the usual backward pass finishes those."""
        if not any(map(is_call, self.stage.parts.backward)):
            return [self.differentiated]
        backward, compiled, *_ = self.stage.backward()
        early = [[backward.targets[output] for output in group] for group in compiled.groups[:-1]]
        return [*early, sorted(set(self.differentiated).difference(*early))]

    def accumulating(self) -> Step:
        """The step for calls under `no_sync`, at the sizes that are assumed. All ranks must ask together."""
        if self._no_sync_step is None:
            return self
        if hinted_sizes() not in self._fits:
            self._fits[hinted_sizes()] = self._no_sync_step.peak_memory() <= self._target
        return self._no_sync_step if self._fits[hinted_sizes()] else self

    @property
    def _target(self) -> int:
        return min(self.plan.derived_budget or self._budget, self._budget)

    def set_budget(self, budget: int) -> None:
        """For a submodule's step, whose share of the memory changes. All ranks must call this together."""
        if budget != self._budget:
            self._budget, self._fits = budget, {}
            vars(self).pop("_no_sync_step", None)

    @functools.cached_property
    def _no_sync_step(self) -> Step | None:
        """A twin that gathers and reduces once for many calls, as far as the memory that is left allows."""
        if self.owner is None:
            return None
        options, stage = dataclasses.replace(self.options, accumulation=True), self.stage
        with size_hints(stage.decisions.sizes):
            decisions = self._comm.run_or_raise_on_all(
                lambda: hoist_for_no_sync(stage.parts, stage.decisions, options, self._target), slow=True
            )
        if decisions is None:
            return None
        plan, digest = dataclasses.replace(self.plan, decisions=decisions), self._digest and f"{self._digest} holding"
        step = Step(stage.program.analysis, options, plan, self._runtime, digest, stage.compiler)
        step.plan = self.plan
        return step

    def hold_sums(self, variant: BackwardVariant, parameters: Mapping[int, Tensor]) -> None:
        """Get `hoisted` ready for that backward graph's terms. Sums that are in their way are reduced first."""
        accumulator, hoisted = self.accumulator, self.hoisted
        accumulator.hold_weights(self.owner, hoisted)  # other calls may have come between this one's two passes
        if hoisted.variant is not variant or accumulator.was_cleared:
            if self.owner in accumulator.sums or accumulator.was_cleared:
                accumulator.reduce()
            hoisted.variant, hoisted.parameters = variant, [parameters[i] for i in variant.backward.epilogue.targets]
            accumulator.hold_sums(self.owner, hoisted)

    def __call__(self, tensors: list[Tensor], part: PartCall | None, guards: GuardSet | None) -> Sequence[Tensor]:
        """`tensors` are the stage's up to the seed, without the links to ignored modules."""
        ignored = IgnoredModuleCall(*self._ignored) if self._links else None
        if ignored:
            tensors[self._links[0] : self._links[0]] = ignored.inputs
        with torch.no_grad(), without_autocast(), labelled(FORWARD_LABEL):
            self.accumulator.hold_weights(self.owner, self.hoisted if self._hoists else None)
            if self._hoists:
                self.hoisted.gather_once(tensors)
                unread_seed = [] if self.reads_seed else tensors[:1]  # any tensor can keep its place
                tensors = [*tensors, *unread_seed, *self.hoisted.weights]
            results, updates, _, saved = self.stage.run_forward(tensors.copy())
            if updates:
                copy_all([tensors[index] for index in self.updated], list(updates))
            outputs = [tensor.detach() for tensor in results]
        if not self.differentiated:
            return outputs
        # Autograd's records come second: a device is busy meanwhile, and backward finds them still in the cache.
        return record(ForwardPass(self, ignored, tensors, outputs, saved, part, guards))

    def saved_bytes(self) -> int:
        """What forward keeps for backward, at the sizes that are assumed."""
        return self.stage.parts.saved_bytes

    def weights_read_at_once(self) -> int:
        """The most bytes of weights that one piece of forward reads."""
        return self.stage.forward.most_read_at_once(set(self.stage.program.inputs[: self.parameter_count]))

    def peak_memory(self) -> int:
        """The predicted peak at the sizes that are assumed. This needs no other rank."""
        parts, decisions, mesh = self.stage.parts, self.stage.decisions, self.options.mesh
        if self._expected_backward is None:
            with size_hints(decisions.sizes):
                backward = backward_for(parts, self.stage.expected, mesh)
                self._expected_backward = backward, schedule_backward(parts, backward, decisions, mesh).graph
        backward, graph = self._expected_backward
        footprint = single_stage_footprint(parts.program, backward, decisions, self.options)
        return footprint.usage(parts, backward, (self.stage.forward.graph, graph)).peak

    def agree(
        self, grads: Sequence[Tensor | None], defer: bool, settles: bool, part: PartCall | None, may_fail: bool
    ) -> tuple[bool, ...]:
        """Return which outputs get a gradient on any rank. The ranks skip the barrier if none depends on another.

        `may_fail` says that the user's code runs later in this backward pass. The ranks then meet at its end too, so
        that none steps its optimizer if that code has raised on another.
        """
        wanted = self.stage.program.tangents
        here = tuple([grad is not None and value is not None for grad, value in zip(grads, wanted, strict=True)])
        known = self.stage.variants.get((here, defer))
        is_shared = part is not None and part.is_collective
        holds = self.accumulator.weights or self.accumulator.sums
        is_alone = known and not (known.compiled.communicates or self._several_tangents or settles or holds)
        if not is_shared and (self._digest is None or is_alone):
            if holds:  # so that a rank that reads a .grad alone gets an error
                self._comm.barrier("backward")
            return here
        call = stable_hash((self._digest, () if self.options.own_axes else hinted_sizes()))
        bits = sum(flag << position for position, flag in enumerate(here))
        summary = BackwardSummary(Extremes.of(call), Extremes.of(int(defer)), Extremes.of(int(settles)), bits)
        if part is not None and is_shared:
            summary = part.agree(summary)
        else:
            summary = self._runtime.shared_inputs.meet(summary._replace(may_fail=may_fail), "backward").value
            landmark = self.accumulator.number, defer and not settles
            if summary.may_fail:
                after_backward(functools.partial(self._meet_at_end, landmark))
            else:
                self._comm.set_landmark(landmark)
        return self.outputs_in(summary)

    def _meet_at_end(self, landmark: Hashable) -> None:
        self._comm.barrier("the end of backward")
        self._comm.set_landmark(landmark)

    def outputs_in(self, summary: BackwardSummary) -> tuple[bool, ...]:
        """Return which outputs get a gradient. This raises unless the ranks run the same backward pass."""
        if summary.call.differ:
            raise AutoshardError(
                f"The ranks are out of step: they run backward for different calls of a model. {SAME_ORDER} {UNHARMED}"
            )
        if summary.defers.differ or summary.settles.differ:
            raise AutoshardError(
                f"The ranks are out of step: only some of them run backward under no_sync. {SAME_ORDER} {UNHARMED}"
            )
        return tuple([bool(summary.outputs >> position & 1) for position in range(self.outputs)])

    def tangents(self, grads: Sequence[Tensor | None], present: Sequence[bool]) -> list[Tensor | None]:
        """A rank whose loss ignores an output that another rank's loss uses sends back zeros for it."""
        tangents: list[Tensor | None] = []
        for grad, value, anywhere in zip(grads, self.stage.program.tangents, present, strict=True):
            if value is None or not anywhere:
                tangents.append(None)
            elif grad is None:
                tangents.append(torch.zeros(concrete_shape(value.shape), dtype=value.dtype, device=value.device))
            else:
                tangents.append(grad.contiguous())
        return tangents
