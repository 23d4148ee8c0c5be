"""Checks a plan that was made earlier against the model and the options at hand."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from autoshard.errors import AutoshardError, show_bytes
from autoshard.graph.placements import is_plain
from autoshard.options import PASSES, Options
from autoshard.planner.describe.plan import describe
from autoshard.planner.search import SearchResult, prepare
from autoshard.planner.simulate.pipeline import holders_in, replay
from autoshard.report.plan import Plan
from autoshard.rules.analysis import GraphAnalysis


def follows(plan: Plan, options: Options) -> bool:
    """Whether the plan does what the options ask for."""
    parameters = plan.parameters.values()
    gathers = any(item.layout != item.used_as for item in parameters) and plan.training
    return (
        plan.join_batches == options.join_batches
        and (not plan.host_memory or (bool(options.offload) and plan.host_memory <= options.host_memory_budget))
        and (options.can_load_weights or not plan.decisions.offloaded.parameters)
        and options.passes in (PASSES, tuple(plan.decisions.passes))
        and bool(plan.decisions.stages) == options.is_staged
        and options.microbatches in (None, plan.microbatches)
        and (not gathers or options.reshard_after_forward in (None, any(item.regathered for item in parameters)))
        and (not options.dtensor_params or all(is_plain(item.shape, item.layout, options.mesh) for item in parameters))
    )


def check_fit(plan: Plan, analysis: GraphAnalysis, options: Options, inputs: Sequence[str]) -> None:
    def compare(what: str, planned: object, actual: object) -> None:
        if planned != actual:
            raise AutoshardError(
                f"The plan does not fit: it has {what} {planned}, and here that is {actual}. Plan again."
            )

    compare("the mesh", plan.mesh_shape, options.whole_mesh)
    if plan.stages or options.pipeline_ranks > 1:
        compare(
            "the pipeline on axis",
            plan.axis_names.index(plan.pipeline_axis) if plan.stages else None,
            options.pipeline_axis,
        )
    compare("batch_axes", tuple(map(plan.axis_names.index, plan.batch_axes)), options.row_axes)
    if options.join_batches:  # otherwise, as under the frameworks, any plan can give its layouts
        compare("join_batches", plan.join_batches, options.join_batches)
    actual = {i.name: f"{str(i.dtype).removeprefix('torch.')}{list(i.value.shape)}" for i in analysis.joint.parameters}
    planned = {name: f"{item.dtype}{list(item.shape)}" for name, item in plan.parameters.items()}
    for name in actual | planned:
        compare(f"the parameter {name} as", planned.get(name, "absent"), actual.get(name, "absent"))
    if options.join_batches:  # otherwise inputs of any shape are expected
        compare("the inputs", f"({', '.join(plan.inputs)})", f"({', '.join(inputs)})")
    for name, layout in options.constraints.items():
        compare(f"against constraints, for {name} the layout", plan.parameters[name].layout, layout)
    stored = sum(item.local_bytes for item in plan.parameters.values())
    whole = sum(item.value.numel * item.dtype.itemsize for item in analysis.joint.parameters)
    whole *= options.pipeline_ranks
    if options.param_fraction is not None and stored > options.param_fraction * whole * (1 + 1e-9):
        compare("a param_fraction of", round(stored / whole, 4), options.param_fraction)


def recount_memory(plan: Plan, analysis: GraphAnalysis, options: Options) -> tuple[Plan, bool]:
    """The plan with the memory that its graphs take under these options, and whether these hold more outside them."""
    step = replay(analysis, plan.decisions, prepare(analysis, options)[2], holders_in(plan.layouts, options))
    shown = step.stages[plan.shown_rank]  # the first stage of the rank whose spans the plan has
    planned = plan.decisions.stages[plan.shown_rank] if plan.decisions.stages else plan.decisions
    growth = shown.footprint.beside_graphs + shown.usage.waiting - planned.fixed_bytes
    spans = [
        span._replace(memory=shown.usage.optimizer if span.phase == "optimizer" else span.memory + growth)
        for span in plan.spans
    ]
    stages = [stage._replace(peak_memory=step.ranks[stage.rank].peak) for stage in plan.stages]
    return dataclasses.replace(
        plan,
        peak_memory=step.peak,
        memory=step.memory(),
        stages=stages,
        spans=spans,
        on_host=step.on_host(),
        host_memory=step.host_memory,
    ), growth > 0


def price(plan: Plan, analysis: GraphAnalysis, options: Options) -> Plan:
    """The plan's own decisions under these options' cost model. Nothing is solved, so no gap or baseline is known."""
    if plan.decisions.fingerprint != analysis.fingerprint:
        raise AutoshardError("The plan was made for other ops than the model traces to here. Plan again.")
    folding, _, pricing = prepare(analysis, options)
    step = replay(analysis, plan.decisions, pricing, holders_in(plan.layouts, options))
    found = SearchResult(step, folding, {}, plan.found_by, 1.0, False, plan.derived_budget)
    priced = describe(found, plan.model, plan.inputs, {})
    return dataclasses.replace(priced, recipe=plan.recipe)


def over_budget(needed: int, options: Options) -> AutoshardError:
    origin = "" if options.budget_given else " (the smaller of the plan's own and this device's default)"
    return AutoshardError(
        f"The plan does not fit: it needs {needed} bytes ({show_bytes(needed)}) with an optimizer that keeps "
        f"{options.optimizer_state:.3g} copies of each parameter and accumulation={options.accumulation}, and the "
        f"memory_budget here is {show_bytes(options.memory_budget)}{origin}. Plan again with these options, pass the "
        "optimizer and accumulation that the plan was made for, or pass a larger memory_budget."
    )
