"""The JSON that the page's scripts read. `assets/common.js` unpacks its rows."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from autoshard.graph.layout import Layout, Shard, padded_shape
from autoshard.plan.record import CollectiveCause, ParameterPlan, PlanRecord
from autoshard.report import summary
from autoshard.report.block_spans import block_spans
from autoshard.report.names import modules_of
from autoshard.report.page_schedule import schedule_data
from autoshard.report.step import timeline_end
from autoshard.report.uses import WeightUse, weight_uses
from autoshard.report.words import printable, show_layout, show_shape, show_source


def page_data(plan: PlanRecord) -> dict[str, Any]:
    """Rows of numbers, which refer to one table of strings and one of tensors. Times are in nanoseconds."""
    strings: dict[Hashable, int] = {}
    tensors: dict[tuple[ParameterPlan, WeightUse], int] = {}
    uses = weight_uses(plan)

    def word(text: str) -> int:
        return strings.setdefault(printable(text), len(strings))

    def ns(*seconds: float) -> list[int]:
        return [round(1e9 * value) for value in seconds]

    def cause(item: CollectiveCause) -> list[int]:
        return [word(item.parameter or item.module), word(_moved(item)), word(show_source(item.source)), item.bytes]

    return {
        "mesh": plan.mesh_shape,
        "axes": plan.axis_names,
        "end": ns(timeline_end(plan))[0],
        "microbatches": plan.microbatches,
        "pipeline": plan.axis_names.index(plan.pipeline_axis) if plan.stages else None,
        "shownRank": plan.shown_rank,
        "schedule": schedule_data(plan),
        "budget": plan.memory_budget,
        "peak": plan.stages[plan.shown_rank].peak_memory if plan.stages else plan.peak_memory,
        "model": plan.model,
        "modules": [word(name) for name in modules_of(plan)],
        "parameters": [
            [word(alias), word(name), tensors.setdefault((item._replace(aliases=()), uses[name]), len(tensors))]
            for name, item in plan.parameters.items()
            for alias in (name, *item.aliases)
        ],
        "spans": [
            [*ns(s.start, s.time), word(s.phase), word(s.kind), word(s.module), int(s.recomputed), s.memory]
            for s in plan.spans
        ],
        "blocks": [[*ns(b.start, b.end - b.start), word(b.phase), word(b.module)] for b in block_spans(plan)],
        "collectives": [
            [
                *ns(c.start, c.time, c.exposed), word(c.phase), word(c.kind), word("+".join(c.axes)), c.bytes,
                [cause(item) for item in c.causes], c.repeats,
            ]
            for c in plan.collectives
        ],
        "tracks": [word("+".join(axes)) for axes in summary.tracks(plan)],
        "tensors": [_tensor(plan, item, use) for item, use in tensors],
        "strings": list(strings),
    }  # fmt: skip


def _moved(cause: CollectiveCause) -> str:
    if not cause.parameter:
        return "activations"
    return "gradients" if cause.gradient else "weights"


def _tensor(plan: PlanRecord, item: ParameterPlan, use: WeightUse) -> dict[str, Any]:
    def picture(layout: Layout) -> dict[str, Any]:
        return {
            "text": show_layout(plan, item, layout),
            "shape": padded_shape(item.shape, layout, plan.mesh_shape),
            "shards": [p if isinstance(p, Shard) else None for p in layout],
            "holders": item.holders,
        }

    splits = [f"by {way} on {axis}" for way, axis in zip(use.splits, plan.axis_names, strict=True) if way]
    return {
        "text": f"{item.dtype} {show_shape(item.shape)}" + ("" if item.trainable else ", frozen"),
        "bytes": item.local_bytes,
        "use": use._replace(once=()).show(plan.axis_names),
        "moved": any(use.verbs),
        "once": " and ".join(use.once),
        "splits": " and ".join(splits),
        "stored": picture(item.layout),
        "used": picture(use.layout),
    }
