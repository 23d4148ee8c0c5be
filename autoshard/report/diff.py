"""What differs between two plans."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from autoshard.errors import show_bytes
from autoshard.plan.record import SEARCH, PlanRecord
from autoshard.report.sheet import Note, Section, Table, TextReport
from autoshard.report.stage_table import show_modules
from autoshard.report.step import show_microbatches, show_rate, tokens_per_second
from autoshard.report.strategy import strategy
from autoshard.report.summary import by_kind, totals
from autoshard.report.uses import WeightUse, weight_uses
from autoshard.report.words import fold, show_change, show_layout, show_mesh, show_rank, show_shape, show_time


def diff(first: PlanRecord, second: PlanRecord) -> TextReport:
    notes = [
        Note("" if index else label, f"{side}: {text}")
        for (label, a), b in zip(_setting(first).items(), _setting(second).values(), strict=True)
        if a != b
        for index, (side, text) in enumerate((("A", a), ("B", b)))
    ]
    times = [{"step time": plan.step_time, **plan.times} for plan in (first, second)]
    memory = [{"peak memory": plan.peak_memory, **plan.memory} for plan in (first, second)]
    rows = _figures(times[0], times[1], show_time) + _figures(memory[0], memory[1], show_bytes)
    if first.tokens and second.tokens:
        rates = [{"tokens/s per rank": tokens_per_second(plan)} for plan in (first, second)]
        rows += _figures(rates[0], rates[1], show_rate)
    figures = Table(["Predicted", "A", "B", "change"], "<>>>", rows)
    tables = [figures, _stages(first, second), _parameters(first, second), _collectives(first, second)]
    return TextReport("From plan A to plan B", [notes, *tables])


def _setting(plan: PlanRecord) -> dict[str, str]:
    return {
        "Model": plan.model,
        "Inputs": ", ".join(plan.inputs),
        "Mesh": show_mesh(plan),
        "Batch axes": ", ".join(plan.batch_axes) or "none",
        "Microbatches": show_microbatches(plan) if plan.microbatches > 1 else "1 microbatch",
        "Hardware": plan.hardware,
        "Budget": show_bytes(plan.memory_budget),
        "Strategy": "; ".join(strategy(plan)),
        "Found by": "the search" if plan.found_by == SEARCH else f"the {plan.found_by} baseline",
    }


def _figures(a: Mapping[str, float], b: Mapping[str, float], show: Callable[[float], str]) -> list[list[str]]:
    """The first entry is the total of the others."""
    pairs = {kind: (a.get(kind, 0), b.get(kind, 0)) for kind in {**a, **b}}
    return [
        [f"  {kind}" if index else kind, show(old), show(new), show_change(new, old)]
        for index, (kind, (old, new)) in enumerate(pairs.items())
        if old or new
    ]


def _stages(first: PlanRecord, second: PlanRecord) -> Section:
    def cells(plan: PlanRecord, number: int) -> list[str]:
        if number >= len(plan.stages):
            return ["absent", "", ""]
        stage = plan.stages[number]
        where = f"{show_modules(stage.first, stage.last)} on {plan.pipeline_axis}={stage.rank}"
        return [where, show_time(sum(stage.compute)), show_bytes(stage.peak_memory)]

    sides = [(cells(first, n), cells(second, n)) for n in range(max(len(first.stages), len(second.stages)))]
    rows = [[str(number), *old, *new] for number, (old, new) in enumerate(sides) if old != new]
    if not rows:
        return [Note("Stages", "no difference")] if sides else []
    header = ["Stages", "A", "per microbatch", "rank's peak", "B", "per microbatch", "rank's peak"]
    return Table(header, "<<>><>>", rows)


def moved(first: PlanRecord, second: PlanRecord) -> dict[str, tuple[str, str]]:
    """Each parameter that is stored or used differently, and how in each plan."""

    def state(plan: PlanRecord, use: WeightUse | None, name: str, with_shape: bool) -> str:
        if use is None:
            return "absent"
        item = plan.parameters[name]
        text = f"{show_layout(plan, item)} {use.show(plan.axis_names)}"
        return f"{item.dtype} {show_shape(item.shape)} {text}" if with_shape else text

    found, sides = {}, [(plan, weight_uses(plan)) for plan in (first, second)]
    for name in first.parameters | second.parameters:
        tensors = {plan.parameters[name][:2] for plan in (first, second) if name in plan.parameters}
        a, b = (state(plan, uses.get(name), name, len(tensors) > 1) for plan, uses in sides)
        if a != b:
            found[name] = a, b
    return found


def _parameters(first: PlanRecord, second: PlanRecord) -> Section:
    changes = moved(first, second)
    groups = fold(changes, first.parameters | second.parameters)
    rows = [[label, *changes[names[0]]] for label, names in groups.items()]
    return Table(["Parameters", "A", "B"], "<<<", rows) if rows else [Note("Parameters", "no difference")]


def _collectives(first: PlanRecord, second: PlanRecord) -> Section:
    a, b = by_kind(first.collectives), by_kind(second.collectives)
    sides = {key: [totals(groups.get(key, []))[:3] for groups in (a, b)] for key in a | b}
    rows = [[*key, *old, *new] for key, (old, new) in sides.items() if old != new]
    header = ["Collectives", "axis", "phase", "A calls", "bytes", "time", "B calls", "bytes", "time"]
    shown = [f"{side}'s are those on {show_rank(plan)}" for side, plan in (("A", first), ("B", second)) if plan.stages]
    return Table(header, "<<<>>>>>>", rows, ", and ".join(shown)) if rows else [Note("Collectives", "no difference")]
