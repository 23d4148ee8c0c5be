"""One plan's forward graph and the variants of its backward graph, ready to run."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, fx

from autoshard._torch.autograd import copy_all, labelled, without_autocast
from autoshard.comm.store_barrier import SAME_ORDER, UNHARMED
from autoshard.errors import AutoshardError
from autoshard.graph.ir import Value
from autoshard.graph.sizes import concrete_shape, hinted_sizes, size_hints
from autoshard.lower.backward import BackwardGraph, backward_for
from autoshard.lower.hoisting import hoist
from autoshard.lower.local import Graph, free_values, is_call
from autoshard.lower.lowering import lower
from autoshard.lower.split import split
from autoshard.options import Options
from autoshard.passes.schedule import schedule_backward, schedule_forward
from autoshard.planner.fit.hoist import hoist_for_no_sync
from autoshard.planner.simulate.memory import Footprint
from autoshard.planner.simulate.rank import residents_of
from autoshard.report.plan import Plan
from autoshard.rules.analysis import GraphAnalysis
from autoshard.runtime.checks.call_summary import BackwardSummary, Extremes, stable_hash
from autoshard.runtime.checks.shared_inputs import SharedInputCheck
from autoshard.runtime.execute.autograd_driver import ForwardPass, PartCall, record
from autoshard.runtime.execute.compiled_graph import CompiledGraph, Compiler, Toolchain, labels_of
from autoshard.runtime.execute.grad_accumulator import GradAccumulator
from autoshard.runtime.execute.hoisted_state import GatheredWeights, UnreducedGradients
from autoshard.runtime.execute.ignored import IgnoredModuleCall
from autoshard.runtime.execute.stage_graphs import HoistedGraph

FORWARD_LABEL = "autoshard forward"  # the profiler's name for the graph


class BackwardVariant(NamedTuple):
    """One variant of the backward graph."""

    backward: BackwardGraph
    compiled: CompiledGraph
    feeds: list[int]  # its inputs, as positions among the saved tensors, the parameters and the tangents
    epilogue: HoistedGraph


class StepContext(NamedTuple):
    """The parts of a model's runtime that its steps use."""

    tools: Toolchain
    accumulator: GradAccumulator
    shared_inputs: SharedInputCheck
    owner: Hashable  # under which the accumulator holds their weights and gradients; None if it may hold none


class Step:
    """A call's tensors are numbered: the model's slots, arguments, links, constants, the coordinates, the seed, and
    then the weights that stay gathered between calls.
    """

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
        self._tools, self._decisions, self._digest, self._budget = tools, plan.decisions, digest, plan.memory_budget
        comm, joint, decisions = tools.comm, analysis.joint, plan.decisions
        once = decisions.gathered_once, decisions.reduced_once
        with size_hints(decisions.sizes):
            self._parts = parts = comm.run_or_raise_on_all(
                lambda: split(hoist(lower(analysis, options, decisions), *once), decisions.recomputed), slow=True
            )
            graph = tools.schedule(partial(schedule_forward, parts, mesh=comm.shape), decisions)
            self._gathered = GatheredWeights(HoistedGraph(parts.program.prologue, (), decisions, tools), once[0])
        program, given = parts.program, parts.program.given
        number = {value: index for index, value in enumerate(given)}
        self.names, self.parameter_count, self.device = program.names, len(joint.parameters), comm.device
        self._compiler = compiler or Compiler(tools, {}, program.blocks)
        self._compiler.labels.update(labels_of(program, comm.axis_names))
        self.outputs = len(program.outputs)
        self.feeds = [number[value] for value in graph.inputs]
        self.updated = [index for index, update in enumerate(program.updates) if update is not None]
        overwritten = [position for position, index in enumerate(self.feeds) if index in self.updated]
        self.forward = self._compiler.graph(graph, self.outputs, overwritten)
        self.differentiated = [index for index, gradient in enumerate(program.gradients) if gradient is not None]
        self.constant_outputs = [index for index, tangent in enumerate(program.tangents) if tangent is None]
        later = [
            number[value] for value in free_values(parts.backward, filter(None, parts.gradients)) if value in number
        ]
        self.reads_seed = number[program.seed] in (*self.feeds, *later)
        self.random = self.reads_seed and bool(analysis.draws)
        used = {*self.feeds, *later, *self.differentiated, *decisions.gathered_once}
        self.parameters = sorted(index for index in used if index < self.parameter_count)
        self.kept = [index for index in later if index >= self.parameter_count]
        pool = [*parts.saved, *(given[index] for index in (*self.kept, *self.parameters)), *program.tangents]
        self._pool: dict[Value | None, int] = {value: index for index, value in enumerate(pool)}
        self._links = [index for index, item in enumerate(joint.inputs) if item.kind == "link"]
        self._ignored = joint.ignored, options.data_ranks, comm.device
        # What a call keeps in place of its activations if its forward pass is to run again in backward.
        self.kept_to_recompute = sorted(index for index in {*self.feeds, *later} if index >= self.parameter_count)
        self.can_recompute, self.planned_sizes = not self.updated and not self._links, decisions.sizes
        self._expected = tuple(output.expected for output in joint.outputs)
        self.context = contextvars.Context()  # the latest caller's
        self._several_tangents = self.outputs - len(self.constant_outputs) > 1
        self._backwards: dict[tuple[tuple[bool, ...], bool], BackwardVariant] = {}
        self._expected_backward: tuple[BackwardGraph, Graph] | None = None
        self.gradient_groups = self._gradient_groups()
        self._fits: dict[tuple[int, ...], bool] = {}  # whether `_holding` keeps to the budget, by the sizes

    def _gradient_groups(self) -> list[list[int]]:
        """The inputs that get gradients, in the groups in which the usual backward pass finishes those."""
        if not any(map(is_call, self._parts.backward)):
            return [self.differentiated]
        backward, compiled, *_ = self.backward_variant()
        early = [[backward.targets[output] for output in group] for group in compiled.groups[:-1]]
        return [*early, sorted(set(self.differentiated).difference(*early))]

    def accumulating(self) -> Step:
        """The step for calls under `no_sync`, at the sizes that are assumed. All ranks must ask together."""
        if self._holding is None:
            return self
        if hinted_sizes() not in self._fits:
            self._fits[hinted_sizes()] = self._holding.peak_memory() <= self._target
        return self._holding if self._fits[hinted_sizes()] else self

    @property
    def _target(self) -> int:
        return min(self.plan.derived_budget or self._budget, self._budget)

    def set_budget(self, budget: int) -> None:
        """For a submodule's step, whose share of the memory changes. All ranks must call this together."""
        if budget != self._budget:
            self._budget, self._fits = budget, {}
            vars(self).pop("_holding", None)

    @functools.cached_property
    def _holding(self) -> Step | None:
        """A twin that gathers and reduces once for many calls, as far as the memory that is left allows."""
        if self.owner is None:
            return None
        options = dataclasses.replace(self.options, accumulation=True)
        with size_hints(self._decisions.sizes):
            decisions = self._tools.comm.run_or_raise_on_all(
                lambda: hoist_for_no_sync(self._parts, self._decisions, options, self._target), slow=True
            )
        if decisions is None:
            return None
        plan, analysis = dataclasses.replace(self.plan, decisions=decisions), self._parts.program.analysis
        digest = self._digest and f"{self._digest} holding"
        step = Step(analysis, options, plan, self._runtime, digest, self._compiler)
        step.plan = self.plan
        return step

    def _with_gathered(self, tensors: list[Tensor]) -> list[Tensor]:
        """Whatever another step holds goes first."""
        program, holds = self._parts.program, bool(self._decisions.gathered_once or self._decisions.reduced_once)
        self.accumulator.hold_weights(self.owner, self._gathered if holds else None)
        if not holds or not program.prologue.outputs:
            return tensors
        weights = self._gathered.get(dict(zip(program.given, tensors, strict=False)), tensors)
        return [*tensors, *([] if self.reads_seed else tensors[:1]), *weights]

    def unreduced(self, stage: BackwardVariant, parameters: Mapping[int, Tensor]) -> UnreducedGradients:
        """Where that backward graph's terms go."""
        accumulator, epilogue = self.accumulator, stage.backward.epilogue
        accumulator.hold_weights(self.owner, self._gathered)  # other calls may have come between this one's two passes
        sums = accumulator.sums.get(self.owner)
        if not isinstance(sums, UnreducedGradients) or sums.epilogue is not epilogue or accumulator.was_cleared:
            if sums is not None or accumulator.was_cleared:
                accumulator.reduce()
            places = [torch.tensor([place], device=self.device) for place in self._tools.comm.coordinate]
            given = dict(zip(self._parts.program.coordinates, places, strict=True))
            accumulator.hold_sums(self.owner, sums := UnreducedGradients(epilogue, stage.epilogue, given, parameters))
        return sums

    def modules(self) -> tuple[fx.GraphModule, fx.GraphModule]:
        return self.forward.module, self.backward_variant().compiled.module

    def __call__(self, tensors: list[Tensor], part: PartCall | None = None) -> Sequence[Tensor]:
        self.context = contextvars.copy_context()
        visit = IgnoredModuleCall(*self._ignored) if self._links else None
        if visit:
            tensors[self._links[0] : self._links[0]] = visit.inputs
        with torch.no_grad(), without_autocast(), labelled(FORWARD_LABEL):
            tensors = self._with_gathered(tensors)
            results = self.forward([tensors[index] for index in self.feeds])
            end = self.outputs + len(self.updated)
            if self.updated:
                copy_all([tensors[index] for index in self.updated], list(results[self.outputs : end]))
            outputs = [tensor.detach() for tensor in results[: self.outputs]]
        if not self.differentiated:
            return outputs
        # Autograd's records come second: a device is busy meanwhile, and backward finds them still in the cache.
        return record(ForwardPass(self, visit, tensors, outputs, results[end:], part))

    def recompute(self, tensors: Mapping[int, Tensor]) -> Sequence[Tensor]:
        """Run forward again, and return what it saves for backward."""
        with without_autocast():
            return self.forward([tensors[index] for index in self.feeds])[self.outputs + len(self.updated) :]

    def backward_variant(self, present: tuple[bool, ...] | None = None, defer: bool = False) -> BackwardVariant:
        key = (self._expected if present is None else present), defer
        if key not in self._backwards:
            tools, parts, mesh = self._tools, self._parts, self.options.mesh
            with size_hints(self._decisions.sizes):
                backward = tools.comm.run_or_raise_on_all(
                    lambda: backward_for(parts, key[0], mesh, defer, closes=defer), slow=True
                )
                graph = tools.schedule(partial(schedule_backward, parts, backward, mesh=mesh), self._decisions)
                epilogue = HoistedGraph.epilogue(backward.epilogue, self._decisions, tools)
            compiled, feeds = self._compiler.graph(graph, len(graph.outputs)), [self._pool[v] for v in graph.inputs]
            self._backwards[key] = BackwardVariant(backward, compiled, feeds, epilogue)
        return self._backwards[key]

    def saved_bytes(self) -> int:
        """What forward keeps for backward, at the sizes that are assumed."""
        return self._parts.saved_bytes

    def weights_read_at_once(self) -> int:
        """The most bytes of weights that one piece of forward reads."""
        return self.forward.most_read_at_once(set(self._parts.program.given[: self.parameter_count]))

    def peak_memory(self) -> int:
        """The predicted peak at the sizes that are assumed. This needs no other rank."""
        parts, decisions, mesh = self._parts, self._decisions, self.options.mesh
        if self._expected_backward is None:
            with size_hints(decisions.sizes):
                backward = backward_for(parts, self._expected, mesh)
                self._expected_backward = backward, schedule_backward(parts, backward, decisions, mesh).graph
        backward, graph = self._expected_backward
        residents = residents_of([parts.program], [backward], ())
        footprint = Footprint(parts.program.analysis, self.options, parts.program, decisions.storage, residents)
        return footprint.usage(parts, backward, (self.forward.graph, graph)).peak

    def agree(
        self, grads: Sequence[Tensor | None], defer: bool, settles: bool, part: PartCall | None
    ) -> tuple[bool, ...]:
        """Which outputs get a gradient on any rank. Ranks meet only if they communicate, or one may be reading."""
        wanted = self._parts.program.tangents
        here = tuple([grad is not None and value is not None for grad, value in zip(grads, wanted, strict=True)])
        known = self._backwards.get((here, defer))
        is_shared = part is not None and part.is_collective
        is_alone = known and not known.compiled.communicates and not self._several_tangents
        is_alone = is_alone and not (settles or self.accumulator.weights or self.accumulator.sums)
        if not is_shared and (self._digest is None or is_alone):
            if (
                self.accumulator.weights or self.accumulator.sums
            ):  # so that a rank that reads a .grad alone gets an error
                self._tools.comm.barrier("backward")
            return here
        call = stable_hash((self._digest, () if self.options.own_axes else hinted_sizes()))
        bits = sum(flag << position for position, flag in enumerate(here))
        summary = BackwardSummary(Extremes.of(call), Extremes.of(int(defer)), Extremes.of(int(settles)), bits)
        if part is not None and is_shared:
            summary = part.agree(summary)
        else:
            summary = self._runtime.shared_inputs.meet(summary, "backward").value
            self._tools.comm.set_landmark((self.accumulator.number, defer and not settles))
        return self.outputs_in(summary)

    def outputs_in(self, summary: BackwardSummary) -> tuple[bool, ...]:
        """Those that get a gradient. This raises unless the ranks run the same backward pass."""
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
        for grad, value, anywhere in zip(grads, self._parts.program.tangents, present, strict=True):
            if value is None or not anywhere:
                tangents.append(None)
            elif grad is None:
                tangents.append(torch.zeros(concrete_shape(value.shape), dtype=value.dtype, device=value.device))
            else:
                tangents.append(grad.contiguous())
        return tangents
