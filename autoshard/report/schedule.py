"""A pipeline's predicted schedule over the whole step, played again from the times of its stages."""

from __future__ import annotations

from typing import NamedTuple

from autoshard.plan.pipeline import StageTimes, TimedAction, simulate_schedule
from autoshard.plan.record import PlanRecord


class RankSchedule(NamedTuple):
    """Holds one pipeline rank's predicted step, up to the optimizer."""

    opening: float  # the time of its gathers, which begin the step
    actions: list[TimedAction]  # under `passes_twice`, each forward is there twice
    closing: float  # the time of its reductions, which follow the last action

    @property
    def last_pass_end(self) -> float:
        return self.actions[-1].start + self.actions[-1].time


def schedule(plan: PlanRecord) -> list[RankSchedule]:
    """For each place along the pipeline's axis. Empty without a pipeline."""
    if not plan.stages:
        return []
    ranks = range(1 + max(stage.rank for stage in plan.stages))
    openings = [sum(stage.opening for stage in plan.stages if stage.rank == rank) for rank in ranks]
    closings = [sum(stage.closing for stage in plan.stages if stage.rank == rank) for rank in ranks]
    times = [StageTimes(stage.compute, stage.transfer) for stage in plan.stages]
    ready, first_round = openings, [list[TimedAction]() for _ in ranks]
    if plan.passes_twice:
        first_round = simulate_schedule(times, ready, plan.microbatches, trains=False)
        ready = [max(row[-1].start + row[-1].time for row in first_round)] * len(ranks)
    played = simulate_schedule(times, ready, plan.microbatches, trains=plan.training)
    return [RankSchedule(openings[rank], first_round[rank] + played[rank], closings[rank]) for rank in ranks]


def optimizer_start(ranks: list[RankSchedule]) -> float:
    """When all have reduced their gradients. Those of weights that several ranks hold are then summed first."""
    return max(rank.last_pass_end + rank.closing for rank in ranks)
