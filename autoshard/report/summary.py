"""The report that `str(plan)` gives."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from autoshard.errors import show_bytes
from autoshard.plan.record import BY_PARTS, HOST_LINKS, SEARCH, Baseline, PlannedCollective, PlanRecord
from autoshard.report.parameter_table import parameter_table
from autoshard.report.sheet import CodeBlock, Note, Section, Table, TextReport
from autoshard.report.stage_table import stage_table
from autoshard.report.step import is_cut, show_bubble, show_microbatches, show_throughput
from autoshard.report.strategy import strategy
from autoshard.report.usage_lines import lines_to_paste
from autoshard.report.words import (
    clip,
    plural,
    show_change,
    show_mesh,
    show_rank,
    show_shape,
    show_source,
    show_time,
    some,
)

MOST_LINES = 60
_NOTE_WIDTH = 100
_NAME_WIDTH = 64
_PARAMETER_ROWS = 5  # that other tables give way to, where stages and microbatches take room
_WORTH_SAVING = 0.05  # of the peak
MASK_ADVICE = {
    "argument": "made from an input: build it in forward as booleans, from vectors such as a 2-D attention_mask",
    "buffer": "made from a buffer, whose contents may change: if it is causal, pass is_causal=True instead",
    "parameter": "made from a parameter: a learned bias has to stay",
    "": "constant, but not found to be causal: if it is, pass is_causal=True instead",
}
_MISFITS = {
    "param_fraction": "stores more than param_fraction",
    "constraints": "breaks the constraints",
    "dtensor_params": "needs layouts that dtensor_params rules out",
    "time_limit": "not solved within time_limit",
}


class _RowLimits(NamedTuple):
    """Says how many rows each table may have. With none, a table is only named."""

    stages: int
    collectives: int
    eager: int
    masks: int
    fallbacks: int


_LIMITS = [  # tried in turn, until the report is short enough
    _RowLimits(8, 12, 8, 2, 3),
    _RowLimits(8, 7, 8, 2, 3),
    _RowLimits(6, 7, 4, 2, 3),
    _RowLimits(4, 5, 4, 1, 2),
    _RowLimits(3, 3, 2, 1, 1),
    _RowLimits(3, 3, 0, 0, 0),
    _RowLimits(1, 1, 0, 0, 0),
]


def summary(plan: PlanRecord) -> TextReport:
    notes = [line for note in overview(plan) for line in _wrapped(note)]
    wanted = min(len(plan.parameters), _PARAMETER_ROWS if is_cut(plan) else 1)
    for limits in _LIMITS:
        before: list[Section] = [notes, stage_table(plan, limits.stages)]
        after = [
            collective_table(plan, limits.collectives),
            baseline_table(plan),
            *_warnings(plan, limits),
            usage(plan),
        ]
        taken = len(list(TextReport("", before + after).lines())) + 3  # and the parameters' gap, header and footer
        if MOST_LINES - taken >= wanted:
            break
    parameters = parameter_table(plan, list(plan.parameters), max(0, MOST_LINES - taken))
    return TextReport(title(plan), [*before, parameters, *after])


def _warnings(plan: PlanRecord, limits: _RowLimits) -> list[Section]:
    if limits.eager:
        return [eager_table(plan, limits.eager), mask_table(plan, limits.masks), fallback_table(plan, limits.fallbacks)]
    counts = {
        "eager": plural(len(plan.eager), "eager part"),
        "dense_masks": plural(len(plan.dense_masks), "dense attention mask"),
        "fallbacks": plural(len(plan.fallbacks), "fallback op"),
    }
    named = [f"{count} in plan.{field}" for field, count in counts.items() if getattr(plan, field)]
    return [[Note("Also", ", ".join(named))]] if named else []


def usage(plan: PlanRecord) -> Section:
    return CodeBlock("To apply it", lines_to_paste(plan))


def _wrapped(note: Note) -> list[Note]:
    """On two lines if it is long, broken between phrases and not within a shape."""
    cut = max((match.end() for match in re.finditer(r"[,;](?= \D)", note.text[:_NOTE_WIDTH])), default=0)
    if len(note.text) <= _NOTE_WIDTH or not cut:
        return [note]
    return [Note(note.label, note.text[:cut]), Note("", note.text[cut + 1 :])]


def title(plan: PlanRecord) -> str:
    return f"Plan for {plan.model} on {math.prod(plan.mesh_shape)} x {plan.hardware}, mesh {show_mesh(plan)}"


def inputs(plan: PlanRecord) -> str:
    rows = f"rows differ along {', '.join(plan.batch_axes)}" if plan.batch_axes else "the same rows on all ranks"
    if plan.batch_axes and not plan.join_batches:
        rows = f"each rank along {', '.join(plan.batch_axes)} computes on its own"
    each = "per rank and microbatch" if plan.microbatches > 1 and not plan.join_batches else "per rank"
    return f"{clip(some(plan.inputs, 4), 150)} {each}; {rows}"


def overview(plan: PlanRecord) -> list[Note]:
    memory = sorted(plan.memory.items(), key=lambda pair: -pair[1])
    step = f"{show_time(plan.step_time)} predicted, at {plan.utilization:.1%} utilisation"
    if throughput := show_throughput(plan):
        step += f"; {throughput}"
    fullest = " on the fullest rank" if plan.stages else ""
    return [
        Note("Inputs", inputs(plan)),
        *([Note("", show_microbatches(plan))] if is_cut(plan) else []),
        *(Note("" if index else "Strategy", phrase) for index, phrase in enumerate(strategy(plan))),
        Note("Step time", step),
        Note("", ", ".join(f"{kind} {show_time(time)}" for kind, time in plan.times.items() if kind != "bubble")),
        *([Note("", show_bubble(plan))] if plan.stages else []),
        Note("Memory", f"{show_bytes(plan.peak_memory)} predicted peak{fullest}, {budget(plan)}"),
        Note("", ", ".join(f"{kind} {show_bytes(size)}" for kind, size in memory if size)),
        *logits_note(plan),
        *offloading_note(plan),
        *([Note("Precision", plan.precision)] if plan.precision else []),
        *_compilation(plan),
        Note("Solver", f"{solver_status(plan)}; planned in {show_time(sum(plan.timings.values()))}"),
    ]


def budget(plan: PlanRecord) -> str:
    """What follows the peak."""
    text = f"{'over' if plan.peak_memory > plan.memory_budget else 'of'} a {show_bytes(plan.memory_budget)} budget"
    if plan.derived_budget:
        text += f"; param_fraction alone aims for {show_bytes(plan.derived_budget)}"
    if plan.reserved_memory:
        text += f"; CUDA and NCCL take about {show_bytes(plan.reserved_memory)} more"
    return text


def offloading_note(plan: PlanRecord) -> list[Note]:
    kinds = ", ".join(f"{kind} {show_bytes(size)}" for kind, size in plan.on_host.items() if size)
    return [Note("Offloaded", f"{show_bytes(plan.host_memory)} of host memory a rank: {kinds}")] if kinds else []


def logits_note(plan: PlanRecord) -> list[Note]:
    if plan.chunked_logits and "loss_only" not in plan.settings:
        return [Note("", "The loss is computed in chunks of the vocabulary, as loss_only=True would do")]
    if plan.logits_memory < _WORTH_SAVING * plan.peak_memory or not plan.logits_memory:
        return []
    return [Note("", f"loss_only=True would save up to {show_bytes(plan.logits_memory)} of logits")]


def _compilation(plan: PlanRecord) -> list[Note]:
    runs = [run for run in plan.blocks if run.compiled]
    if not runs:
        return []
    blocks, graphs = sum(run.repeats for run in runs), sum(run.compiled for run in runs)
    return [Note("Blocks", f"{plural(blocks, 'repeated block')}, compiled as {plural(graphs, 'graph')}")]


def solver_status(plan: PlanRecord) -> str:
    if plan.found_by == BY_PARTS:
        return "each compiled module was solved by itself; the predictions leave eager code out"
    if plan.planned_for:
        return f"solved for {plan.planned_for}, and only priced under this cost model"
    text = f"optimality gap {plan.optimality_gap:.2%}" if plan.optimality_gap < 1 else "no bound on the gap"
    if plan.found_by != SEARCH:
        text = f"the {plan.found_by} baseline was the best plan found; {text}"
    if plan.timed_out:
        text += "; stopped at its time limit, so a larger time_limit may find a faster plan"
    return text


def sums(collectives: Sequence[PlannedCollective]) -> dict[str, float]:
    """Over the whole step."""
    fields = ("bytes", "time", "exposed")
    calls = {"calls": sum(item.repeats for item in collectives)}
    return calls | {field: sum(item.repeats * getattr(item, field) for item in collectives) for field in fields}


def totals(collectives: Sequence[PlannedCollective]) -> list[str]:
    """Calls, bytes, time and exposed time."""
    total = sums(collectives)
    return [str(total["calls"]), show_bytes(int(total["bytes"])), show_time(total["time"]), show_time(total["exposed"])]


def by_kind(collectives: Iterable[PlannedCollective]) -> dict[tuple[str, str, str], list[PlannedCollective]]:
    """By kind, axes and phase, in order of axes and then of time."""
    groups: dict[tuple[str, str, str], list[PlannedCollective]] = {}
    for item in sorted(collectives, key=lambda item: (item.axes, item.phase != "forward", item.kind)):
        groups.setdefault((item.kind, "+".join(item.axes), item.phase), []).append(item)
    return groups


def tracks(plan: PlanRecord) -> list[tuple[str, ...]]:
    """The groups of axes that communicate, in the mesh's order. The collectives of one group never overlap."""
    groups = {item.axes for item in plan.collectives}
    order = [*plan.axis_names, *HOST_LINKS.values()]
    return sorted(groups, key=lambda axes: (len(axes), [order.index(axis) for axis in axes]))


def collectives_title(plan: PlanRecord) -> str:
    return f"Collectives on {show_rank(plan)}" if plan.stages else "Collectives"


def calls_header(plan: PlanRecord) -> str:
    return "calls a step" if plan.microbatches > 1 else "calls"


def collective_table(plan: PlanRecord, most: int | None = None) -> Section:
    if not plan.collectives:
        return [Note("Collectives", "none")]
    groups = by_kind(plan.collectives)
    shown = set(sorted(groups, key=lambda key: -sums(groups[key])["time"])[:most])
    rows = [[*key, *totals(items)] for key, items in groups.items() if key in shown]
    if left := [item for key, items in groups.items() if key not in shown for item in items]:
        rows.append(["others", "", "", *totals(left)])
    header = [collectives_title(plan), "axis", "phase", calls_header(plan), "bytes", "predicted", "exposed"]
    return Table(header, "<<<>>>>", rows)


def comparison(plan: PlanRecord) -> dict[str, Baseline]:
    """The plan itself, and then its baselines."""
    fits = plan.peak_memory <= plan.memory_budget
    own = Baseline(plan.step_time, plan.peak_memory, fits, () if fits else ("memory_budget",))
    return {"this plan": own, **plan.baselines}


def why_unfit(plan: PlanRecord, item: Baseline) -> str:
    """Empty for a baseline that fits."""
    excess, limit = item.peak_memory - plan.memory_budget, "the budget"
    if excess <= 0 and plan.derived_budget and "memory_budget" in item.misfits:
        excess, limit = item.peak_memory - plan.derived_budget, "the peak that param_fraction aims for"
    words = _MISFITS | {"memory_budget": f"{show_bytes(excess)} over {limit}" if excess > 0 else f"over {limit}"}
    if item.fits:
        return ""
    if item.misfits:
        return ", ".join(words.get(reason, reason) for reason in item.misfits)
    # Plans of format 1 kept no reasons.
    return words["memory_budget"] if excess > 0 else "breaks param_fraction or the constraints"


def baseline_cells(plan: PlanRecord, item: Baseline) -> list[str]:
    """Its step time, the change from the plan's, and its peak. One that was not solved has none."""
    if not item.step_time:
        return ["", "", ""]
    return [show_time(item.step_time), show_change(item.step_time, plan.step_time), show_bytes(item.peak_memory)]


def baseline_table(plan: PlanRecord) -> Section:
    if not plan.baselines:
        return []
    rows = [
        [name, *baseline_cells(plan, item), "yes" if item.fits else f"no: {why_unfit(plan, item)}"]
        for name, item in comparison(plan).items()
    ]
    rows[0][2] = ""
    return Table(["Baselines", "predicted step", "change", "peak memory", "fits"], "<>>><", rows)


def eager_table(plan: PlanRecord, most: int | None = None) -> Section:
    rows = [
        [clip(item.module or "forward", _NAME_WIDTH), str(item.copies), show_source(item.source),
         show_bytes(item.parameter_bytes), show_time(item.time), clip(item.reason, _NAME_WIDTH)]
        for item in plan.eager[:most]
    ]  # fmt: skip
    footer = f"Eager code reads {plan.eager_share:.1%} of the weights"
    if left := len(plan.eager) - len(rows):
        footer += f"; plan.eager has {left} more"
    header = ["Eager parts", "count", "source", "weights", "measured in forward", "cause"]
    return Table(header, "<><>><", rows, footer) if rows else []


def mask_table(plan: PlanRecord, most: int | None = None) -> Section:
    if not plan.dense_masks:
        return []
    rows = [
        [show_shape(item.shape), show_bytes(item.bytes), str(item.calls), show_time(item.time),
         show_time(item.causal_time), clip(item.module, _NAME_WIDTH)]
        for item in plan.dense_masks[:most]
    ]  # fmt: skip
    if left := plan.dense_masks[len(rows) :]:
        time, causal = sum(item.time for item in left), sum(item.causal_time for item in left)
        calls = sum(item.calls for item in left)
        rows.append([plural(len(left), "other"), "", str(calls), show_time(time), show_time(causal), ""])
    header = ["Dense attention masks", "per rank", "calls", "predicted", "if causal", "module"]
    subject = "It" if len(rows) == 1 else "The first"
    return Table(header, "<>>>><", rows, f"{subject} is {MASK_ADVICE[plan.dense_masks[0].made_from]}")


def fallback_table(plan: PlanRecord, most: int | None = None) -> Section:
    rows = [
        [item.op, str(item.calls), show_time(item.time), clip(item.module, _NAME_WIDTH), show_source(item.source)]
        for item in plan.fallbacks[:most]
    ]
    if left := plan.fallbacks[len(rows) :]:
        calls, time = sum(item.calls for item in left), sum(item.time for item in left)
        rows.append([plural(len(left), "other op"), str(calls), show_time(time), "", ""])
    header = ["Fallback ops (no rule, so run whole)", "calls", "predicted", "module", "source"]
    return Table(header, "<>><<", rows) if rows else []
