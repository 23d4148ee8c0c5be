"""A plan's report as JSON values, for scripts. Times are predicted seconds, and sizes are bytes on one rank."""

from __future__ import annotations

import math
from typing import Any

from autoshard.plan.record import PlanRecord
from autoshard.report.step import microbatch_rows, tokens_per_second
from autoshard.report.strategy import strategy
from autoshard.report.summary import MASK_ADVICE, by_kind, sums
from autoshard.report.words import show_placements

VERSION = 1
_AS_THEY_ARE = (
    "model", "inputs", "hardware", "mesh_shape", "axis_names", "batch_axes", "step_time", "times", "utilization",
    "peak_memory", "memory", "memory_budget", "reserved_memory", "timed_out", "timings", "found_by",
    "derived_budget", "planned_for", "join_batches", "eager_share", "tokens", "microbatches", "passes_twice",
    "pipeline_axis", "schedule", "shown_rank", "host_memory", "on_host", "precision",
)  # fmt: skip


def figures(plan: PlanRecord) -> dict[str, Any]:
    parameters = {alias: item for name, item in plan.parameters.items() for alias in (name, *item.aliases)}
    return {
        "version": VERSION,
        **{name: getattr(plan, name) for name in _AS_THEY_ARE},
        "optimality_gap": plan.optimality_gap if math.isfinite(plan.optimality_gap) else None,  # JSON has no infinity
        "strategy": strategy(plan),
        "tokens_per_second_per_rank": tokens_per_second(plan) if plan.tokens else None,
        "microbatch_rows": microbatch_rows(plan) or None,
        "stages": [item._asdict() for item in plan.stages],
        "baselines": {name: item._asdict() for name, item in plan.baselines.items()},
        "repeated": [item._asdict() for item in plan.repeated],
        "eager": [item._asdict() for item in plan.eager],
        "fallbacks": [item._asdict() for item in plan.fallbacks],
        "dense_masks": [item._asdict() | {"advice": MASK_ADVICE[item.made_from]} for item in plan.dense_masks],
        "collectives": [
            {"kind": kind, "axes": items[0].axes, "phase": phase, **sums(items)}
            for (kind, _, phase), items in by_kind(plan.collectives).items()
        ],
        "placements": {name: show_placements(plan, item) for name, item in parameters.items()},
        "holders": {name: item.holders for name, item in parameters.items() if item.holders},
        "gathered_once": [name for name, item in parameters.items() if item.gathered_once],
        "reduced_once": [name for name, item in parameters.items() if item.reduced_once],
    }
