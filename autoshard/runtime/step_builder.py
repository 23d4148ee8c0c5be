"""Plans a trace on the first rank, lowers it on all, and gives the parameters the plan's layouts."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch

from autoshard._torch.inductor_cache import start_warm_up
from autoshard.capture.call import show_arguments
from autoshard.comm.mesh import MeshContext
from autoshard.errors import MemoryBudgetError
from autoshard.graph.sizes import hinted_sizes, size_hints
from autoshard.options import Options
from autoshard.planner.planner import Planner
from autoshard.progress import Progress
from autoshard.report.plan import Plan
from autoshard.rules.analysis import GraphAnalysis
from autoshard.runtime.checks.call_check import AgreedCall
from autoshard.runtime.checks.call_summary import Sizes
from autoshard.runtime.dynamic_shapes import reporting_unsupported_sizes
from autoshard.runtime.execute.schedule_driver import ScheduledStep
from autoshard.runtime.execute.step import Step, StepContext
from autoshard.runtime.program import Program
from autoshard.runtime.relayout import LayoutPolicy
from autoshard.runtime.rng import DrawSplits
from autoshard.runtime.size_ranges import rounded_up


class PlanOutcome(NamedTuple):
    """A plan outcome is a new plan, with what it has changed."""

    plan: Plan  # as users get it
    moved: bool  # whether the parameters have other layouts now, which ends all earlier steps
    lacks_room_to_fuse: bool


class StepBuilder:
    """Plans and compiles a program's steps, on all ranks together. With `compares`, those check each backward pass."""

    def __init__(
        self, options: Options, comm: MeshContext, context: StepContext, layouts: LayoutPolicy, compares: bool
    ) -> None:
        self.plans = self.steps = 0  # how many have been made
        self.splits_differ = False  # whether some plan splits its random ops otherwise than an earlier one
        self._options, self._comm, self._layouts = options, comm, layouts
        self._context, self._compares = context, compares
        self._draws = DrawSplits(options.mesh)

    def add_step(self, program: Program, agreed: AgreedCall, progress: Progress) -> PlanOutcome:
        """Give the program a step that serves the sizes which are assumed, and if it can, larger ones."""
        if self._context.tools.backend == "inductor":
            start_warm_up(self._comm.device.type)
        planned = self._add(program, agreed, rounded_up(hinted_sizes(), program.holds), progress)
        if self._comm.run_or_raise_on_all(lambda: program.ranges.step_for(hinted_sizes()) is None, slow=True):
            return self._add(program, agreed, [], progress)  # it takes less memory at larger sizes
        return planned

    def _add(self, program: Program, agreed: AgreedCall, larger: Sequence[Sizes], progress: Progress) -> PlanOutcome:
        comm, ranges, planner = self._comm, program.ranges, program.ranges.planner
        plan = comm.on_first(lambda: self._solve(program, agreed, larger, progress), slow=True)
        if program.is_random:
            self.splits_differ = comm.from_first(self.splits_differ)
        decisions, budget = plan.decisions, plan.memory_budget
        progress("lower")
        earlier = comm.run_or_raise_on_all(lambda: ranges.step_like(decisions, budget), slow=True)
        digest = f"{program.digest} {self.steps}" if self._compares else None
        with size_hints(decisions.sizes):
            analysis = comm.run_or_raise_on_all(lambda: planner.analysis_for(decisions), slow=True)
            step = earlier or self._step(analysis, planner.options, plan, digest)
        progress("")
        published = planner.adopt(
            dataclasses.replace(plan, timings=plan.timings | {"lower": progress.timings["lower"]})
        )
        if earlier is None:
            step.plan = published
        roomy = comm.run_or_raise_on_all(lambda: ranges.roomy_sizes(step, decisions, budget), slow=True)
        if moved := self._layouts.apply(plan):
            ranges.clear()
        ranges.add(step, decisions, budget, roomy)
        self._draws.note(agreed.signature, analysis, decisions)
        self.plans, self.steps = self.plans + 1, self.steps + (earlier is None)
        return PlanOutcome(
            published, moved, self._options.fused and not decisions.fused and self._layouts.is_solved(plan)
        )

    def _step(self, analysis: GraphAnalysis, options: Options, plan: Plan, digest: str | None) -> Step | ScheduledStep:
        if options.is_staged:
            options = dataclasses.replace(options, microbatches=plan.microbatches)
            return ScheduledStep(analysis, options, plan, self._comm, self._context.tools)
        return Step(analysis, options, plan, self._context, digest)

    @reporting_unsupported_sizes()
    def _solve(self, program: Program, agreed: AgreedCall, larger: Sequence[Sizes], progress: Progress) -> Plan:
        """Only the call's own sizes may move the parameters, or be refused."""
        planner = program.ranges.planner
        for analysis in planner.graphs.whole:
            analysis.pinned = self._draws.pins(agreed.signature, analysis)
        for sizes in larger:
            with contextlib.suppress(MemoryBudgetError), size_hints(sizes):
                plan = self._layouts.solve_in_place(planner, progress)
                if plan.decisions.fused == self._options.fused:
                    return dataclasses.replace(plan, inputs=_show_inputs(agreed, program.pattern.at(sizes)))
        return dataclasses.replace(self._solve_exactly(planner, progress), inputs=agreed.call.parts)

    def _solve_exactly(self, planner: Planner, progress: Progress) -> Plan:
        try:
            return self._layouts.solve(planner, progress)
        except MemoryBudgetError:
            if not planner.analysis.pinned:
                raise
        for analysis in planner.graphs.whole:
            analysis.pinned = {}
        plan, self.splits_differ = self._layouts.solve(planner, progress), True
        return plan


def _show_inputs(agreed: AgreedCall, shapes: Sequence[Sequence[int]]) -> tuple[str, ...]:
    blanks = [
        torch.empty(shape, dtype=item.dtype, device="meta", requires_grad=item.requires_grad)
        for item, shape in zip(agreed.call.arguments, shapes, strict=True)
    ]
    return tuple(show_arguments(agreed.call.structure, blanks))
