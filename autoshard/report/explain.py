"""Why a parameter or a module lies as it does: the choice, the collectives that it causes, and the alternatives."""

from __future__ import annotations

import fnmatch
import glob
import math
import numbers
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from autoshard.errors import AutoshardError, MemoryBudgetError, refuse, show_bytes, suggestion
from autoshard.graph.layout import Layout, Shard, chunked
from autoshard.graph.placements import to_torch
from autoshard.options import Options
from autoshard.plan.record import CollectiveCause, PlanRecord, Replanner
from autoshard.report.parameter_table import parameter_table
from autoshard.report.sheet import Note, Section, Table, TextReport
from autoshard.report.stage_table import stage_table
from autoshard.report.step import is_cut, show_microbatches
from autoshard.report.strategy import show_repeated
from autoshard.report.summary import calls_header, collectives_title
from autoshard.report.uses import weight_uses
from autoshard.report.words import (
    is_within,
    modules_of,
    show_change,
    show_numbers,
    show_placements,
    show_rank,
    show_source,
    show_time,
    some,
)

_LEAST_PRICED = 2
_STAGE_ROWS = 8
_NO_TRACE = "a saved plan has no trace, so use make_plan or `autoshard explain`"


def explain(
    plan: PlanRecord,
    name: str,
    seconds: float,
    solver: Replanner[PlanRecord] | None,
    options: Options | None,
    hint: str = _NO_TRACE,
) -> TextReport:
    """`hint` says how to get the alternatives, if the plan has no trace to price them with."""
    if not (isinstance(seconds, numbers.Real) and seconds >= 0):
        refuse("seconds", seconds, "a number of seconds, 0 or more")
    parameters, modules = resolve(plan, name)
    chosen, matches = set(parameters), set(modules)
    holders = {place for name in parameters for place in plan.parameters[name].holders}
    elsewhere = set() if plan.shown_rank in holders else holders
    caused = _caused(plan, elsewhere, lambda c: c.parameter in chosen if c.parameter else c.module in matches)
    notes = _step_notes(plan, holders) + _notes(plan, parameters, matches, options)
    sections = [parameter_table(plan, parameters), notes, stage_table(plan, _STAGE_ROWS, holders), caused]
    if parameters and _free_axes(plan):
        if solver is None or options is None:
            sections.append([Note("Alternatives", f"not priced; {hint}")])
        else:
            sections.append(_priced(plan, parameters, seconds, solver, options))
    return TextReport(name or plan.model, sections)


def resolve(plan: PlanRecord, name: str) -> tuple[list[str], list[str]]:
    """The parameters that a name or a glob stands for, and the modules that it stands for or that hold them."""
    if not isinstance(name, str):
        refuse("The name", name, "a parameter's or a module's, as a string")
    first = {alias: own for own, item in plan.parameters.items() for alias in (own, *item.aliases)}
    modules = modules_of(plan)
    known = [*first, *modules]
    roots = [name] if name in known else [other for other in known if fnmatch.fnmatchcase(other, name)]
    if not roots:
        ending = [other for other in known if other.endswith(f".{name}")]
        hint = suggestion(name, ending or known) or f" Names look like {some(ending or first, 2)}."
        raise AutoshardError(f"The plan has no parameter or module {name!r}.{hint}")
    inside = dict.fromkeys(other for other in known if any(is_within(other, root) for root in roots))
    owners = [other.rpartition(".")[0] for other in inside if other in first]
    parameters = dict.fromkeys(first[other] for other in inside if other in first)
    return list(parameters), [module for module in modules if module in inside or module in owners]


def _step_notes(plan: PlanRecord, holders: set[int]) -> list[Note]:
    notes = [Note("Step", show_microbatches(plan))] if is_cut(plan) else []
    if holders:
        notes.append(Note("Pipeline", f"held on {plan.pipeline_axis}={show_numbers(holders)}, under {plan.schedule}"))
    return notes


def _notes(plan: PlanRecord, parameters: list[str], modules: set[str], options: Options | None) -> list[Note]:
    times: dict[str, float] = {}
    for span in plan.spans:
        if span.module in modules and span.phase != "optimizer" and span.repeats >= plan.microbatches:
            phase = "recomputation" if span.recomputed else span.phase
            times[phase] = times.get(phase, 0.0) + span.time
    compute = ", ".join(f"{phase} {show_time(t)}" for phase, t in times.items()) + ", predicted"
    if plan.microbatches > 1:
        compute += " for one microbatch"
    if plan.stages:
        compute += f" on {show_rank(plan)}"
    notes = [Note("Compute", compute)] if times else []
    uses = weight_uses(plan)
    for item in plan.repeated:
        if any(module and is_within(module, item.module) for module in modules):
            notes.append(Note("Repeated", show_repeated(plan, item)))
    for axis, axis_name in enumerate(plan.axis_names):
        ways = {uses[name].splits[axis] for name in parameters} - {""}
        if ways:
            notes.append(Note("Products", f"split by {' and by '.join(sorted(ways))} on {axis_name}"))
    if aliases := [
        alias
        for name in parameters
        for alias in (name, *plan.parameters[name].aliases)
        if plan.parameters[name].aliases
    ]:
        notes.append(Note("Tied", some(aliases, 4)))
    if pinned := [name for name in parameters if options and name in options.constraints]:
        notes.append(Note("Constrained", f"{some(pinned, 2)}; the alternatives lift that constraint"))
    return notes


def _caused(plan: PlanRecord, elsewhere: set[int], is_ours: Callable[[CollectiveCause], bool]) -> Section:
    """A bucket's time is shared among its tensors by their bytes. The sums are over the whole step.

    `elsewhere` has the places along the pipeline's axis to describe, if the busiest is not among them.
    """
    if elsewhere and not plan.other_collectives:
        return [Note("Collectives", f"not listed; this file has only those of its busiest rank, {show_rank(plan)}")]
    sums: dict[tuple[str, ...], Counter[str]] = {}
    for index, item in enumerate(plan.other_collectives if elsewhere else plan.collectives):
        whole = sum(cause.bytes for cause in item.causes) or 1
        for cause in filter(is_ours, item.causes):
            what = "activations" if not cause.parameter else "gradients" if cause.gradient else "weights"
            key = item.kind, "+".join(item.axes), item.phase, what, show_source(cause.source)
            total, share = sums.setdefault(key, Counter()), item.repeats * cause.bytes / whole
            total["bytes"] += item.repeats * cause.bytes
            total.update(time=share * item.time, exposed=share * item.exposed)  # type: ignore[call-overload]
            if total["last"] != index + 1:
                total["calls"] += item.repeats
            total["last"] = index + 1
    rows = [
        [*key[:4], str(t["calls"]), show_bytes(t["bytes"]), show_time(t["time"]), show_time(t["exposed"]), key[4]]
        for key, t in sums.items()
    ]
    title = f"Collectives on {plan.pipeline_axis}={show_numbers(elsewhere)}" if elsewhere else collectives_title(plan)
    header = [title, "axis", "phase", "moves", calls_header(plan), "bytes", "predicted", "exposed", "source"]
    return Table(header, "<<<<>>>><", rows) if rows else [Note(title, "none")]


def _free_axes(plan: PlanRecord) -> list[int]:
    """Those on which a parameter can be placed. Along a pipeline's, it follows its stage."""
    pairs = enumerate(zip(plan.axis_names, plan.mesh_shape, strict=True))
    return [axis for axis, (name, size) in pairs if size > 1 and name != plan.pipeline_axis]


def _alternatives(plan: PlanRecord, parameters: list[str]) -> Iterator[dict[str, Layout]]:
    """Everything replicated, and then each other placement on one axis at a time."""
    items = {name: plan.parameters[name] for name in parameters}
    current = {name: item.layout for name, item in items.items()}
    axes = _free_axes(plan)
    dims = [None, *range(min(2, max(len(item.shape) for item in items.values())))]
    seen = [current]
    for change in [dict.fromkeys(axes), *({axis: dim} for dim in dims for axis in reversed(axes))]:
        layouts = {}
        for name, item in items.items():
            wanted = [p.dim if isinstance(p, Shard) else None for p in item.layout]
            for axis, dim in change.items():
                wanted[axis] = dim if dim is None or dim < len(item.shape) else wanted[axis]
            layouts[name] = chunked(item.shape, wanted, plan.mesh_shape)
        if layouts not in seen:
            seen.append(layouts)
            yield layouts


def _priced(
    plan: PlanRecord, parameters: list[str], seconds: float, solver: Replanner[PlanRecord], options: Options
) -> Section:
    deadline = time.monotonic() + seconds
    own = options.constraints
    items, mesh = plan.parameters, plan.mesh_shape
    largest_first = sorted(parameters, key=lambda name: -math.prod(items[name].shape))

    axes = [axis for axis, name in enumerate(plan.axis_names) if name != plan.pipeline_axis]

    def label(layouts: dict[str, Layout]) -> str:
        placements = (show_placements(plan, items[name], layouts[name]) for name in largest_first)
        return some((f"({', '.join(words[axis] for axis in axes)})" for words in placements), 2)

    def solved(layouts: Mapping[str, Layout]) -> PlanRecord:
        """With these layouts fixed, and within the budget that the plan was made for."""
        constraints = {glob.escape(name): to_torch(items[name].shape, layout, mesh) for name, layout in layouts.items()}
        budget = {} if options.memory_budget == plan.memory_budget else {"memory_budget": plan.memory_budget}
        return solver.replan(constraints=constraints, baselines=False, **budget)

    base, remark = plan, ""
    if (hardware := options.cost_model.name) != plan.hardware:  # a saved plan, applied under other costs
        remark = f" All are priced for {hardware}, and the plan was made for {plan.hardware}."
        try:
            base = solved({name: item.layout for name, item in items.items()})
        except AutoshardError as error:
            return [Note("Alternatives", f"not priced for {hardware}; {error}")]
    chosen = label({name: items[name].layout for name in parameters})
    rows = [[f"{chosen}, chosen", show_time(base.step_time), "", show_bytes(base.peak_memory), ""]]
    alternatives = list(_alternatives(plan, parameters))
    for count, layouts in enumerate(alternatives):
        if count >= _LEAST_PRICED and time.monotonic() > deadline:
            break
        rows.append([label(layouts), *_outcome(plan, solved, {**own, **layouts}, parameters, base.step_time)])
    footer = f"Each is the best plan with that placement, the rest solved around it.{remark}"
    if left := len(alternatives) + 1 - len(rows):
        footer += f" {left} more need more than seconds={seconds:g}."
    names = ", ".join(plan.axis_names[axis] for axis in axes)
    header = [f"Alternatives ({names})", "predicted step", "change", "peak memory", ""]
    return Table(header, "<>>><", rows, footer)


def _outcome(
    plan: PlanRecord,
    solved: Callable[[Mapping[str, Layout]], PlanRecord],
    layouts: Mapping[str, Layout],
    parameters: list[str],
    step_time: float,
) -> list[str]:
    try:
        other = solved(layouts)
    except MemoryBudgetError as error:
        return ["", "", show_bytes(error.smallest), "over the memory budget"]
    except AutoshardError as error:
        return ["", "", "", f"not possible: {str(error).partition('. ')[0]}"]
    remarks = ", ".join(_side_effects(plan, other, parameters))
    return [show_time(other.step_time), show_change(other.step_time, step_time), show_bytes(other.peak_memory), remarks]


def _side_effects(plan: PlanRecord, other: PlanRecord, parameters: list[str]) -> Iterator[str]:
    moved = sum(item.layout != other.parameters[n].layout for n, item in plan.parameters.items() if n not in parameters)
    if moved:
        yield "1 other parameter moves" if moved == 1 else f"{moved} other parameters move"
    if other.microbatches != plan.microbatches:
        yield f"with microbatches={other.microbatches}"
    if [(s.first, s.last) for s in other.stages] != [(s.first, s.last) for s in plan.stages]:
        yield "the stages change"
