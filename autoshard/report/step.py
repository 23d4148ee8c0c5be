"""The figures of a whole step: its microbatches, its bubble, its tokens per second and its pipeline schedule."""

from __future__ import annotations

import math
from typing import NamedTuple

from autoshard.plan.pipeline import StageTimes, TimedAction, end_of, simulate_schedule
from autoshard.plan.record import PlanRecord
from autoshard.report.words import plural, show_rank, show_time


def is_cut(plan: PlanRecord) -> bool:
    """Whether the step has several microbatches or stages."""
    return plan.microbatches > 1 or bool(plan.stages)


def device_type(plan: PlanRecord) -> str:
    """Older plans did not record it."""
    return plan.decisions.device_type or ("cpu" if plan.hardware == "cpu" else "cuda")


def microbatch_rows(plan: PlanRecord) -> int:
    """On one rank, or 0 if the inputs do not tell."""
    return plan.rows // plan.microbatches


def tokens_per_second(plan: PlanRecord) -> float:
    """For each rank of the whole mesh."""
    if not plan.step_time:
        return 0.0
    return plan.tokens / plan.step_time / math.prod(plan.mesh_shape)


def show_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def show_throughput(plan: PlanRecord) -> str:
    """Empty for a model that takes no tokens."""
    if not plan.tokens:
        return ""
    device = "rank" if device_type(plan) == "cpu" else "GPU"
    return f"{show_rate(tokens_per_second(plan))} tokens/s per {device} predicted"


def show_microbatches(plan: PlanRecord) -> str:
    text = "1 microbatch" if plan.microbatches == 1 else f"{plan.microbatches:,} microbatches"
    if rows := microbatch_rows(plan):
        text += f" of {plural(rows, 'row')} per rank"
    if plan.tokens:
        text += f", {plan.tokens:,} tokens in the global batch"
    if plan.passes_twice:
        text += "; all go forward once more at first, for sums over the whole batch"
    return text


def show_bubble(plan: PlanRecord) -> str:
    bubble = plan.times.get("bubble", 0.0)
    share = bubble / plan.step_time if plan.step_time else 0.0
    return f"bubble {show_time(bubble)} ({share:.1%} of the step) on the busiest rank, {show_rank(plan)}"


def show_extent(plan: PlanRecord) -> str:
    """What the plan's spans and collectives cover. Empty if that is the whole step."""
    if not is_cut(plan):
        return ""
    text = "the only microbatch" if plan.microbatches == 1 else f"one microbatch of {plan.microbatches:,}"
    if plan.stages:
        text += f" on the busiest rank, {show_rank(plan)}"
    return text


def microbatch_window(plan: PlanRecord) -> tuple[float, float]:
    """Where on the timeline the microbatch lies, between what runs once a step."""
    if plan.microbatches == 1:
        return 0.0, math.inf
    spans = [(span.start, span.start + span.time) for span in plan.spans if span.repeats > 1]
    spans += [(item.start, item.start + item.exposed) for item in plan.collectives if item.repeats > 1]
    return min((start for start, _ in spans), default=0.0), max((end for _, end in spans), default=math.inf)


def timeline_end(plan: PlanRecord) -> float:
    """When the last span or collective ends."""
    if not is_cut(plan):
        return plan.step_time
    spans = [span.start + span.time for span in plan.spans]
    return max(spans + [item.start + item.time for item in plan.collectives], default=plan.step_time)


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
        ready = [end_of(first_round)] * len(ranks)
    played = simulate_schedule(times, ready, plan.microbatches, trains=plan.training)
    return [RankSchedule(openings[rank], first_round[rank] + played[rank], closings[rank]) for rank in ranks]


def optimizer_start(ranks: list[RankSchedule]) -> float:
    """When all have reduced their gradients. Those of weights that several ranks hold are then summed first."""
    return max(rank.last_pass_end + rank.closing for rank in ranks)
