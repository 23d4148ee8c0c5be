"""The JSON that the page's scripts read. `assets/common.js` unpacks its rows."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from autoshard.graph.layout import Layout, Shard, padded_shape
from autoshard.plan.record import CollectiveCause, ParameterPlan, PlannedCollective, PlanRecord
from autoshard.report import summary
from autoshard.report.step import RankSchedule, microbatch_window, optimizer_start, schedule, timeline_end
from autoshard.report.uses import WeightUse, weight_uses
from autoshard.report.words import modules_of, pattern, printable, show_layout, show_shape, show_source

_LEAST_REPEAT = 3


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

    def collective(c: PlannedCollective) -> list[Any]:
        about = word(c.phase), word(c.kind), word("+".join(c.axes))
        return [*ns(c.start, c.time, c.exposed), *about, c.bytes, list(map(cause, c.causes)), c.repeats]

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
            [*ns(s.start, s.time), word(s.phase), word(s.kind), word(s.module), int(s.recomputed), s.memory, s.repeats]
            for s in plan.spans
        ],
        "blocks": [[*ns(b.start, b.end - b.start), word(b.phase), word(b.module)] for b in block_spans(plan)],
        "collectives": list(map(collective, plan.collectives)),
        "otherCollectives": list(map(collective, plan.other_collectives)),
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


def schedule_data(plan: PlanRecord) -> dict[str, Any] | None:
    """Times are in nanoseconds."""
    ranks = schedule(plan)
    if not ranks:
        return None
    # In the steady state, the ranks' order comes round when each stage has passed as many microbatches as there
    # are ranks, or a few more where those do not divide the microbatches.
    each = len(plan.stages) // len(ranks)
    distances = sorted(
        {1, 2, 3, *(passes * each * n for passes in (1, 2, 3) for n in range(len(ranks), 2 * len(ranks)))}
    )
    return {
        "microbatches": plan.microbatches,
        "twice": plan.passes_twice,
        "optimizer": _ns(optimizer_start(ranks)),
        "step": _ns(plan.step_time),
        "stages": [[printable(s.first), printable(s.last), *map(_ns, s.compute)] for s in plan.stages],
        "ranks": [_rank(rank, distances) for rank in ranks],
    }


def _ns(seconds: float) -> int:
    return round(1e9 * seconds)


def _rank(rank: RankSchedule, distances: Sequence[int]) -> dict[str, Any]:
    """A kind is a stage, a pass and the wait before it. Each stage takes its microbatches in order."""
    kinds: dict[tuple[int, int, int], int] = {}
    order, clock = [], rank.opening
    for (stage, phase, _), start, time in rank.actions:
        order.append(kinds.setdefault((stage, phase, _ns(start - clock)), len(kinds)))
        clock = start + time
    times = {"opening": _ns(rank.opening), "closing": _ns(rank.closing)}
    return {**times, "kinds": list(kinds), "order": _packed(order, distances)}


def _packed(numbers: Sequence[int], distances: Sequence[int]) -> list[int | tuple[int, int]]:
    """A pair (distance, count) stands for that many numbers, each the same as the one that far before it."""
    packed: list[int | tuple[int, int]] = []
    at = 0
    while at < len(numbers):
        count, distance = max((_repeated(numbers, at, distance), distance) for distance in distances)
        if count >= _LEAST_REPEAT:
            packed.append((distance, count))
            at += count
        else:
            packed.append(numbers[at])
            at += 1
    return packed


def _repeated(numbers: Sequence[int], start: int, distance: int) -> int:
    end = start
    while distance <= end < len(numbers) and numbers[end] == numbers[end - distance]:
        end += 1
    return end - start


@dataclass
class BlockSpan:
    """Says when one block runs in one pass. In backward, that includes its recomputation."""

    module: str
    phase: str
    start: float
    end: float


def block_spans(plan: PlanRecord) -> list[BlockSpan]:
    """In order of time, and without overlap.

    A block's weights are cast and copied while earlier blocks run, so only products, convolutions and attentions
    say whose turn it is. A block's other ops count if they come between those of the blocks before and after it.
    """
    repeated = {pattern(name) for run in plan.blocks for name in _numbered(run.module)[-1:]}
    block_of = {module: _block_of(module, repeated) for module in {span.module for span in plan.spans}}
    turns: list[BlockSpan] = []
    waiting: dict[tuple[str, str], float] = {}  # when each block began, if that is since the last turn's end
    first, last = microbatch_window(plan)
    for span in plan.spans:
        if not first <= span.start < last:
            continue
        block, end = block_of[span.module], span.start + span.time
        if turns and (turns[-1].module, turns[-1].phase) == (block, span.phase):
            if block or span.kind != "pointwise":
                turns[-1].end = end
                waiting.clear()
        elif span.kind == "pointwise":
            waiting.setdefault((block, span.phase), span.start)
        else:
            turns.append(BlockSpan(block, span.phase, waiting.get((block, span.phase), span.start), end))
            waiting.clear()
    return [turn for turn in turns if turn.module]


def _numbered(module: str) -> list[str]:
    """The modules on the way to this one whose names end in a number, the outermost first."""
    parts = module.split(".")
    return [".".join(parts[: index + 1]) for index, part in enumerate(parts) if part.isdecimal()]


def _block_of(module: str, repeated: Collection[str]) -> str:
    """The block that the planner found to repeat, or else the outermost numbered module. Empty outside of any."""
    around = _numbered(module)
    for name in around:
        if pattern(name) in repeated:
            return name
    return around[0] if around else ""
