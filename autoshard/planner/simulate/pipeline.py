"""A whole step of several microbatches or stages, put together from its ranks' simulations."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence

from autoshard._torch.pipelining import actions
from autoshard.graph.layout import Layout, OnStages
from autoshard.graph.stage import Stage
from autoshard.lower.backward import backward_for
from autoshard.lower.hoisting import hoist
from autoshard.lower.lowering import Lowering
from autoshard.lower.split import split
from autoshard.options import Options
from autoshard.partition.stages import stages_of
from autoshard.plan.decisions import Decisions
from autoshard.plan.pipeline import StageTimes, play
from autoshard.planner.simulate.memory import Footprint
from autoshard.planner.simulate.rank import InFlight, RankStep, moments, residents_of
from autoshard.planner.simulate.stage import Simulation, run_passes, unscheduled
from autoshard.rules.analysis import GraphAnalysis
from autoshard.solve.pricing import Pricing

Holders = Mapping[str, Sequence[int]]  # for each parameter, its places along the pipeline's axis


def holders_of(analysis: GraphAnalysis, stages: Sequence[Stage], ranks: int) -> Holders:
    """A parameter that no stage reads stays on all, for later calls. So does a scalar, which cannot be empty."""
    holders = {}
    for item in analysis.joint.parameters:
        places = {number % ranks for number, stage in enumerate(stages) if item in stage.reads}
        holders[item.name] = tuple(sorted(places if places and item.value.ndim else range(ranks)))
    return holders


def holders_in(layouts: Mapping[str, Layout], options: Options) -> Holders:
    everywhere = OnStages(tuple(range(options.pipeline_ranks)))
    return {
        name: next((placement for placement in layout if isinstance(placement, OnStages)), everywhere).ranks
        for name, layout in layouts.items()
    }


def absent_from(rank: int, holders: Holders) -> Collection[int]:
    return {index for index, places in enumerate(holders.values()) if rank not in places}


def states_of(rank: int, stages: int, microbatches: int, options: Options) -> list[tuple[int, bool, InFlight]]:
    ranks = options.pipeline_ranks
    return moments(actions(ranks, stages // ranks, microbatches, options.whole_step)[rank], ranks)


@dataclasses.dataclass
class StagedSimulation:
    """It has the members of a `Simulation` that a search needs."""

    ranks: list[RankStep]  # along the pipeline's axis
    cut: Sequence[Stage]
    starts: Sequence[int]
    holders: Holders

    @functools.cached_property
    def stages(self) -> list[Simulation]:
        return [stage for row in zip(*(rank.stages for rank in self.ranks), strict=True) for stage in row]

    @property
    def analysis(self) -> GraphAnalysis:
        return self.stages[0].analysis

    @property
    def pricing(self) -> Pricing:
        return self.stages[0].pricing

    @functools.cached_property
    def decisions(self) -> Decisions:
        each = [stage.decisions for stage in self.stages]
        return dataclasses.replace(
            each[0],
            flattened=list(dict.fromkeys(key for own in each for key in own.flattened)),
            links=sorted({link for own in each for link in own.links}),
            recomputed=[],
            gathered_once=[],
            reduced_once=[],
            stages=[own.as_stage(start) for own, start in zip(each, self.starts, strict=True)],
        )

    @property
    def failed_passes(self) -> dict[str, str]:
        return {name: error for stage in self.stages for name, error in stage.failed_passes.items()}

    @property
    def fullest(self) -> RankStep:
        return max(self.ranks, key=lambda rank: rank.peak)

    @property
    def peak(self) -> int:
        return self.fullest.peak

    def memory(self) -> dict[str, int]:
        return self.fullest.memory()

    @property
    def times(self) -> list[StageTimes]:
        return [times for row in zip(*(rank.times for rank in self.ranks), strict=True) for times in row]

    @property
    def passes_twice(self) -> bool:
        """Whether all microbatches first go forward, for sums over the batch that the gradients depend on."""
        microbatch = self.analysis.joint.microbatch
        return microbatch is not None and any(pair.total is not None for pair in microbatch.sums)

    @functools.cached_property
    def tied_time(self) -> float:
        """For adding up the gradients of the weights that several ranks hold."""
        pairs = zip(self.analysis.joint.parameters, self.stages[0].program.inputs, strict=False)
        tied = [local for item, local in pairs if item.gradient is not None and len(self.holders[item.name]) > 1]
        return sum(self.pricing.between_stages("all_reduce", local.nbytes) for local in tied)

    @functools.cached_property
    def step_time(self) -> float:
        microbatches, trains = self.stages[0].decisions.microbatches, self.pricing.options.whole_step
        ready = [rank.opening_time for rank in self.ranks]
        if self.passes_twice:
            ready = [max(row[-1].start + row[-1].time for row in play(self.times, ready, microbatches, False))] * len(
                ready
            )
        ends = [row[-1].start + row[-1].time for row in play(self.times, ready, microbatches, trains)]
        reduced = max(end + rank.closing_time for end, rank in zip(ends, self.ranks, strict=True))
        return reduced + self.tied_time + max(rank.stages[0].optimizer_time for rank in self.ranks)


def replay_staged(
    analysis: GraphAnalysis, decisions: Decisions, pricing: Pricing, holders: Holders
) -> StagedSimulation:
    """For decisions that are complete."""
    options, starts = pricing.options, [stage.start for stage in decisions.stages]
    cut, lowering = stages_of(analysis, starts), Lowering(analysis, options, decisions)
    expected, ranks = [output.expected for output in analysis.joint.outputs], []
    for rank in range(options.pipeline_ranks):
        numbers = range(rank, len(cut), options.pipeline_ranks)
        each = [decisions.for_stage(number) for number in numbers]
        programs = [
            hoist(lowering.stage(cut[number]), own.gathered_once, own.reduced_once)
            for number, own in zip(numbers, each, strict=True)
        ]
        backwards = [backward_for(split(program, ()), expected, options.mesh) for program in programs]
        residents, stages = residents_of(programs, backwards, absent_from(rank, holders)), []
        for program, own in zip(programs, each, strict=True):
            footprint = Footprint(analysis, options, program, decisions.storage, residents)
            stages.append(run_passes(unscheduled(program, footprint, own.recomputed, pricing), footprint, own, pricing))
        ranks.append(RankStep(stages, states_of(rank, len(cut), decisions.microbatches, options)))
    return StagedSimulation(ranks, cut, starts, holders)
