"""Runs a set of decisions on a simulated rank, for its time and its memory."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from autoshard.graph.ir import Node, Unit
from autoshard.graph.sizes import concrete
from autoshard.lower.backward import backward_for
from autoshard.lower.local import BlockCall
from autoshard.lower.lowering import RankProgram
from autoshard.lower.split import split
from autoshard.passes.schedule import held_by_user, schedule
from autoshard.plan.decisions import Decisions
from autoshard.planner.simulate.memory import Footprint, MemoryUsage
from autoshard.planner.simulate.timeline import Timeline, simulate
from autoshard.rules.analysis import GraphAnalysis
from autoshard.solve.pricing import Pricing


class StageSimulation(NamedTuple):
    """A stage simulation has the time and the memory of one microbatch in one stage, after the graph passes."""

    decisions: Decisions
    pricing: Pricing
    footprint: Footprint
    usage: MemoryUsage
    timelines: tuple[Timeline, ...]  # of the passes, one after the other
    optimizer_time: float
    failed_passes: dict[str, str]  # with their errors

    @property
    def program(self) -> RankProgram:
        return self.usage.parts.program

    @property
    def analysis(self) -> GraphAnalysis:
        return self.program.analysis

    @property
    def step_time(self) -> float:
        return self.timelines[-1].end + self.optimizer_time

    @property
    def backward_ops(self) -> list[tuple[Node, BlockCall | None]]:
        return [op for timeline in self.timelines[1:] for op in timeline.ops]

    @property
    def peak(self) -> int:
        return self.usage.peak

    @property
    def turns(self) -> float:
        """How often a rank runs it in a step, on average."""
        return self.decisions.microbatches / self.pricing.options.pipeline_ranks


def unscheduled(
    program: RankProgram, footprint: Footprint, recomputed: Iterable[Unit], pricing: Pricing
) -> MemoryUsage:
    """Count the memory before the graph passes, which only add to it."""
    parts = split(program, recomputed)
    backward = backward_for(parts, [output.expected for output in program.analysis.joint.outputs], pricing.mesh)
    return footprint.usage(parts, backward)


def run_passes(plain: MemoryUsage, footprint: Footprint, decisions: Decisions, pricing: Pricing) -> StageSimulation:
    parts, backward, analysis = plain.parts, plain.backward, plain.parts.program.analysis
    held = 0, *[held_by_user(parts, backward)] * len(backward.passes)
    passes = [schedule(own, size, decisions, pricing.mesh) for own, size in zip(plain.passes, held, strict=True)]
    timelines: list[Timeline] = []
    for own in passes:
        timelines.append(simulate(own.graph, analysis, pricing, timelines[-1].end if timelines else 0.0))
    stepped = footprint.steps if backward.targets or pricing.options.whole_step else {}
    return StageSimulation(
        decisions,
        pricing,
        footprint,
        footprint.usage_of(parts, backward, tuple(own.liveness for own in passes)),
        tuple(timelines),
        sum(pricing.optimizer_step(concrete(value.numel), step) for value, step in stepped.items()),
        {name: error for own in passes for name, error in own.failed.items()},
    )
