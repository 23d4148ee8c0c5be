"""Puts a whole step together from the simulations of its ranks."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence

from autoshard._torch.pipelining import actions
from autoshard.graph.joint import Stage
from autoshard.graph.layout import Layout, OnStages
from autoshard.lower.hoisting import hoist
from autoshard.lower.lowering import Lowering
from autoshard.options import Options
from autoshard.partition.stages import stages_of
from autoshard.plan.decisions import Decisions
from autoshard.plan.pipeline import StageTimes, end_of, simulate_schedule
from autoshard.planner.simulate.rank import RankSimulation, ScheduleStates, footprints_of, schedule_states
from autoshard.planner.simulate.stage import StageSimulation, run_passes, unscheduled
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


def _has_backward(options: Options) -> bool:
    """Backward follows a plain call too, except in a pipeline, where such a call can only evaluate."""
    return options.whole_step or options.pipeline_ranks == 1


def states_of(rank: int, stages: int, decisions: Decisions, options: Options) -> ScheduleStates:
    ranks, phases = options.pipeline_ranks, decisions.phases(_has_backward(options))
    return schedule_states(actions(ranks, stages // ranks, decisions.microbatches, phases)[rank], ranks)


@dataclasses.dataclass
class PipelineSimulation:
    """A pipeline simulation is one step on all ranks. A plain call is one microbatch in a single stage."""

    ranks: list[RankSimulation]  # along the pipeline's axis
    cut: Sequence[Stage]
    starts: Sequence[int]
    holders: Holders

    @functools.cached_property
    def stages(self) -> list[StageSimulation]:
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
        if not self.pricing.options.is_staged:  # a plain call's decisions list no stages
            return each[0]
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
    def fullest(self) -> RankSimulation:
        return max(self.ranks, key=lambda rank: rank.peak)

    @property
    def peak(self) -> int:
        return self.fullest.peak

    def memory(self) -> dict[str, int]:
        return self.fullest.memory()

    def on_host(self) -> dict[str, int]:
        """By kind, for the rank that offloads the most."""
        return max((rank.on_host() for rank in self.ranks), key=lambda kinds: sum(kinds.values()))

    @property
    def host_memory(self) -> int:
        return sum(self.on_host().values())

    @property
    def times(self) -> list[StageTimes]:
        return [times for row in zip(*(rank.times for rank in self.ranks), strict=True) for times in row]

    @property
    def passes_twice(self) -> bool:
        """Whether all microbatches first go forward, for sums over the batch that the gradients depend on."""
        microbatch = self.analysis.joint.microbatch
        return microbatch is not None and any(pair.total is not None for pair in microbatch.sums)

    @functools.cached_property
    def tied(self) -> dict[str, int]:
        """The bytes of each trained weight that several ranks hold, and whose gradients they add up once a step."""
        pairs = zip(self.analysis.joint.parameters, self.stages[0].program.inputs, strict=False)
        return {i.name: local.nbytes for i, local in pairs if i.gradient is not None and len(self.holders[i.name]) > 1}

    @property
    def tied_time(self) -> float:
        return sum(self.pricing.between_stages("all_reduce", size) for size in self.tied.values())

    @functools.cached_property
    def step_time(self) -> float:
        microbatches, trains = self.stages[0].decisions.microbatches, _has_backward(self.pricing.options)
        ready = [rank.prologue_time for rank in self.ranks]
        if self.passes_twice:
            ready = [end_of(simulate_schedule(self.times, ready, microbatches, False))] * len(ready)
        ends = [row[-1].start + row[-1].time for row in simulate_schedule(self.times, ready, microbatches, trains)]
        reduced = max(end + rank.epilogue_time for end, rank in zip(ends, self.ranks, strict=True))
        return reduced + self.tied_time + max(rank.stages[0].optimizer_time for rank in self.ranks)


def replay(analysis: GraphAnalysis, decisions: Decisions, pricing: Pricing, holders: Holders) -> PipelineSimulation:
    """Simulate a finished plan's decisions again, under this pricing and at the sizes that are assumed."""
    options, starts = pricing.options, [stage.start for stage in decisions.stages] or [0]
    each = [decisions.for_stage(number) for number in range(len(decisions.stages))] or [decisions]
    cut, lowering, ranks = stages_of(analysis, starts), Lowering(analysis, options, decisions), []
    for rank in range(options.pipeline_ranks):
        pairs = list(zip(cut, each, strict=True))[rank :: options.pipeline_ranks]
        programs = [hoist(lowering.stage(stage), own.gathered_once, own.reduced_once) for stage, own in pairs]
        states = states_of(rank, len(cut), decisions, options)
        footprints = footprints_of(programs, states, absent_from(rank, holders), decisions, options)
        stages = [
            run_passes(unscheduled(program, footprint, own.recomputed, pricing), footprint, own, pricing)
            for program, footprint, (_, own) in zip(programs, footprints, pairs, strict=True)
        ]
        ranks.append(RankSimulation(stages, states))
    return PipelineSimulation(ranks, cut, starts, holders)
