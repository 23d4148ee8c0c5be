"""The report that `str(plan)` gives."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence

from autoshard.errors import show_bytes
from autoshard.plan.record import BY_PARTS, SEARCH, Baseline, PlannedCollective, PlanRecord
from autoshard.report.names import fold
from autoshard.report.sheet import Note, Section, Sheet, Table
from autoshard.report.strategy import strategy
from autoshard.report.uses import weight_uses
from autoshard.report.words import (
    clip,
    plural,
    show_change,
    show_layout,
    show_mesh,
    show_placements,
    show_shape,
    show_source,
    show_time,
    some,
)

MOST_LINES = 60
_NOTE_WIDTH = 100
_NAME_WIDTH = 64
_COLLECTIVE_ROWS = 12
_FALLBACK_ROWS = 3
_MASK_ROWS = 2
_EAGER_ROWS = 8
_WORTH_SAVING = 0.05  # of the peak
MASK_ADVICE = {
    "argument": "made from an input: a causal model needs no attention_mask or position_ids for right-padded rows",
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


def summary(plan: PlanRecord) -> Sheet:
    notes = [line for note in overview(plan) for line in _wrapped(note)]
    rest: list[Section] = [collective_table(plan.collectives, _COLLECTIVE_ROWS), baseline_table(plan)]
    rest += [eager_table(plan, _EAGER_ROWS), mask_table(plan, _MASK_ROWS), fallback_table(plan, _FALLBACK_ROWS)]
    taken = len(list(Sheet("", [notes, *rest]).lines())) + 3  # and the parameters' gap, header and footer
    return Sheet(title(plan), [notes, parameter_table(plan, list(plan.parameters), MOST_LINES - taken), *rest])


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
    return f"{clip(some(plan.inputs, 4), 150)} per rank; {rows}"


def overview(plan: PlanRecord) -> list[Note]:
    memory = sorted(plan.memory.items(), key=lambda pair: -pair[1])
    return [
        Note("Inputs", inputs(plan)),
        *(Note("" if index else "Strategy", phrase) for index, phrase in enumerate(strategy(plan))),
        Note("Step time", f"{show_time(plan.step_time)} predicted, at {plan.utilization:.1%} utilisation"),
        Note("", ", ".join(f"{kind} {show_time(time)}" for kind, time in plan.times.items())),
        Note("Memory", f"{show_bytes(plan.peak_memory)} predicted peak, {budget(plan)}"),
        Note("", ", ".join(f"{kind} {show_bytes(size)}" for kind, size in memory if size)),
        *_logits(plan),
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


def _logits(plan: PlanRecord) -> list[Note]:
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


def parameter_table(plan: PlanRecord, names: Sequence[str], most: int | None = None) -> Section:
    """At most that many rows: those that take the most memory, in the model's order."""
    items = plan.parameters
    uses = weight_uses(plan)
    kinds = {name: (items[name]._replace(aliases=(), regathered=False, splits=()), uses[name].verbs) for name in names}
    groups = fold(kinds, items)
    sizes = {label: sum(items[name].local_bytes for name in members) for label, members in groups.items()}
    shown = set(sorted(groups, key=lambda label: -sizes[label])[:most])
    rows = []
    for label in filter(shown.__contains__, groups):
        members = groups[label]
        item, again = items[members[0]], sum(uses[name].twice for name in members)
        use = uses[members[0]]._replace(twice=again == len(members)).show(plan.axis_names)
        if 0 < again < len(members):
            use += f", {again} twice"
        name = clip(label, _NAME_WIDTH)
        if item.aliases:
            name += " (tied)"
        if not item.trainable:
            name += " (frozen)"
        placements = show_placements(item.shape, item.layout, plan.mesh_shape)
        rows.append([name, str(len(members)), show_shape(item.shape), *placements, show_bytes(sizes[label]), use])
    hidden = [label for label in groups if label not in shown]
    left = [items[name] for label in hidden for name in groups[label]]
    layouts = (show_layout(item.shape, item.layout, plan.mesh_shape) for item in left)
    footer = (
        f"... and {plural(len(left), 'smaller parameter')}, {show_bytes(sum(map(sizes.__getitem__, hidden)))} "
        f"per rank, as {some(layouts, 2)}; see plan.placements"
    )
    header = ["Parameters", "count", "shape", *plan.axis_names, "per rank", "used"]
    return Table(header, f"<>>{'<' * len(plan.mesh_shape)}><", rows, footer if left else "") if rows else []


def totals(collectives: Sequence[PlannedCollective]) -> list[str]:
    """Calls, bytes, time and exposed time."""
    return [
        str(len(collectives)),
        show_bytes(sum(item.bytes for item in collectives)),
        show_time(sum(item.time for item in collectives)),
        show_time(sum(item.exposed for item in collectives)),
    ]


def by_kind(collectives: Iterable[PlannedCollective]) -> dict[tuple[str, str, str], list[PlannedCollective]]:
    """By kind, axes and phase, in order of axes and then of time."""
    groups: dict[tuple[str, str, str], list[PlannedCollective]] = {}
    for item in sorted(collectives, key=lambda item: (item.axes, item.phase != "forward", item.kind)):
        groups.setdefault((item.kind, "+".join(item.axes), item.phase), []).append(item)
    return groups


def tracks(plan: PlanRecord) -> list[tuple[str, ...]]:
    """The groups of axes that communicate, in the mesh's order. The collectives of one group never overlap."""
    groups = {item.axes for item in plan.collectives}
    return sorted(groups, key=lambda axes: (len(axes), [plan.axis_names.index(axis) for axis in axes]))


def collective_table(collectives: Sequence[PlannedCollective], most: int | None = None) -> Section:
    if not collectives:
        return [Note("Collectives", "none")]
    groups = by_kind(collectives)
    shown = set(sorted(groups, key=lambda key: -sum(item.time for item in groups[key]))[:most])
    rows = [[*key, *totals(items)] for key, items in groups.items() if key in shown]
    if left := [item for key, items in groups.items() if key not in shown for item in items]:
        rows.append(["others", "", "", *totals(left)])
    return Table(["Collectives", "axis", "phase", "calls", "bytes", "predicted", "exposed"], "<<<>>>>", rows)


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
