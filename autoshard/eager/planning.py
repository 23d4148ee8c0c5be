"""Chooses the layouts for a model that runs module by module, and writes up as a `Plan` what a call of it did."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

from torch import nn

from autoshard.eager.bundles import Bundles, Form
from autoshard.eager.parts import Obstacle, Record
from autoshard.errors import AutoshardError, MemoryBudgetError
from autoshard.graph.layout import Layout, chunked, local_numel, replicated, sharding_axes
from autoshard.graph.placements import is_plain
from autoshard.graph.sizes import Shape
from autoshard.options import Options
from autoshard.plan.decisions import Decisions
from autoshard.plan.record import BY_PARTS, Cause, EagerPart, ParameterPlan, PlannedCollective, Span
from autoshard.planner.budget import can_replicate, eager_room
from autoshard.report.plan import Plan
from autoshard.runtime.weights import Weights, spread
from autoshard.solve.pricing import Pricing


def choose_layouts(forms: Sequence[Form], options: Options) -> dict[str, Layout]:
    """All weights stay whole if there is ample room. Otherwise each is sharded as FSDP would, unless constrained."""
    sizes = [math.prod(form.slot.shape) * form.parameter.dtype.itemsize for form in forms]
    trained = sum(size for size, form in zip(sizes, forms, strict=True) if form.parameter.requires_grad)
    is_whole, mesh = can_replicate(options, sum(sizes), trained), options.mesh
    layouts = {form.slot.name: replicated(mesh) if is_whole else _sharded(form.slot.shape, mesh) for form in forms}
    layouts |= options.constraints
    stored = sum(_stored(form, layouts[form.slot.name], mesh) for form in forms)
    if options.param_fraction is not None and stored > options.param_fraction * sum(sizes) * (1 + 1e-12):
        raise AutoshardError(
            f"param_fraction={options.param_fraction:g} cannot be met on the mesh {mesh}: a rank must store at least "
            f"{stored / sum(sizes) + 5e-5:.4f} of the parameters. Raise it, shard more, or use more ranks."
        )
    return layouts


def _sharded(shape: Shape, mesh: Shape) -> Layout:
    """By rows, which need no copy when they are gathered, unless another way stores less."""
    by_rows, other = chunked(shape, [0 if shape else None] * len(mesh), mesh), spread(shape, mesh)
    is_as_small = local_numel(shape, by_rows, mesh) <= 1.01 * local_numel(shape, other, mesh)
    return by_rows if is_as_small and is_plain(shape, by_rows, mesh) else other


def _stored(form: Form, layout: Layout, mesh: Shape) -> int:
    return local_numel(form.slot.shape, layout, mesh) * form.parameter.dtype.itemsize


def plan_for(
    name: str, forms: Sequence[Form], bundles: Bundles, layouts: Mapping[str, Layout], options: Options
) -> Plan:
    """As far as it is known before the model has run. This raises if the weights alone exceed the budget."""
    mesh = options.mesh
    stored = [_stored(form, layouts[form.slot.name], mesh) for form in forms]
    trained = sum(size for size, form in zip(stored, forms, strict=True) if form.parameter.requires_grad)
    gathered = sum(form.bytes for form in forms if sharding_axes(layouts[form.slot.name]))
    room = eager_room(options, sum(stored), trained, gathered, bundles.largest(forms))
    memory = {
        "parameters": sum(stored),
        "optimizer state": room.fixed - sum(stored) - trained,
        "gradients": trained,
        "gathered weights": room.training,
        "temporaries": room.gradients,
    }
    if sum(memory.values()) > options.memory_budget:
        raise MemoryBudgetError(options.memory_budget, sum(memory.values()), memory, ["the code that runs eagerly"])
    parameters = {
        form.slot.name: ParameterPlan(
            form.slot.shape, str(form.parameter.dtype).removeprefix("torch."), form.parameter.requires_grad,
            tuple(form.slot.names[1:]), layouts[form.slot.name], replicated(mesh), room.training < gathered, size,
        )
        for form, size in zip(forms, stored, strict=True)
    }  # fmt: skip
    plan = Plan(
        model=name, inputs=(), training=False, mesh_shape=mesh, axis_names=options.axis_names,
        batch_axes=tuple(options.axis_names[axis] for axis in options.row_axes), hardware=options.cost_model.name,
        parameters=parameters, collectives=[], spans=[], step_time=0.0, times={"compute": 0.0}, flops=0,
        utilization=0.0, peak_memory=sum(memory.values()), memory=memory, memory_budget=options.memory_budget,
        attention=(), blocks=[], fallbacks=[], baselines={}, optimality_gap=1.0, timed_out=False, timings={},
        decisions=Decisions("", [], [item.layout for item in parameters.values()], [], []), found_by=BY_PARTS,
        join_batches=False,
    )  # fmt: skip
    return plan


class _SerialTimeline:
    """One thing after another, so its times are those without overlap."""

    def __init__(self, plan: Plan, forms: Sequence[Form], options: Options) -> None:
        self.spans: list[Span] = []
        self.collectives: list[PlannedCollective] = []
        self.clock, self.memory = 0.0, plan.peak_memory
        self.pricing, self._plan, self._forms = Pricing(options, sum(f.bytes for f in forms), 0), plan, forms

    def compute(self, phase: str, module: str, time: float, again: bool = False, kind: str = "matmul") -> None:
        self.spans.append(Span(phase, kind, module, again, self.clock, time, self.memory))
        self.clock += time

    def move(self, phase: str, module: str, indices: Sequence[int], gradients: bool) -> None:
        plan, moved = self._plan, dict[tuple[str, tuple[int, ...]], list[Cause]]()
        for form in (self._forms[index] for index in indices):
            axes = tuple(sharding_axes(plan.parameters[form.slot.name].layout))
            others = tuple(axis for axis, ranks in enumerate(plan.mesh_shape) if ranks > 1 and axis not in axes)
            steps = [("reduce_scatter", axes), ("all_reduce", others)] if gradients else [("all_gather", axes)]
            for step in steps if form.parameter.requires_grad or not gradients else ():
                if step[1]:
                    moved.setdefault(step, []).append(Cause(module, "", form.slot.name, gradients, form.bytes))
        for (kind, axes), causes in moved.items():
            size, names = sum(cause.bytes for cause in causes), tuple(plan.axis_names[axis] for axis in axes)
            time, ranks = self.pricing.collective(kind, axes, size), math.prod(plan.mesh_shape[a] for a in axes)
            self.collectives.append(
                PlannedCollective(kind, names, size, ranks, phase, self.clock, time, time, tuple(causes))
            )
            self.clock += time


def with_record(
    plan: Plan, record: Record, weights: Weights, forms: Sequence[Form], bundles: Bundles, options: Options
) -> Plan:
    """With the times that the compiled modules' own plans predict, and the memory that they keep."""
    names = {module: name for name, module in weights.model.named_modules()}
    line = _SerialTimeline(plan, forms, options)
    eagerly = sorted(set[int]().union(*record.reads.values()))
    line.move("forward", "", eagerly, gradients=False)
    for module, step, saved, recomputed in record.compiled:
        line.move("forward", names[module], bundles.inside[module], gradients=False)
        line.memory += 0 if recomputed else saved
        line.compute("forward", names[module], _time(step.plan, "forward"))
    working = max(
        (call.step.plan.memory.get("temporaries", 0) + call.saved_bytes for call in record.compiled), default=0
    )
    regathers = any(item.regathered for item in plan.parameters.values())
    for module, step, saved, recomputed in reversed(record.compiled) if plan.training else ():
        line.move("backward", names[module], bundles.inside[module] * regathers, gradients=False)
        if recomputed:
            line.compute("backward", names[module], _time(step.plan, "forward"), again=True)
        line.compute("backward", names[module], _time(step.plan, "backward"))
        line.memory -= 0 if recomputed else saved
        line.move("backward", names[module], bundles.inside[module], gradients=True)
    optimizer = 0.0
    if plan.training:
        line.move("backward", "", eagerly, gradients=True)
        for form in forms:
            numel = plan.parameters[form.slot.name].local_bytes // form.parameter.dtype.itemsize
            optimizer += line.pricing.optimizer_step(numel, form.parameter.dtype) * form.parameter.requires_grad
        line.compute("optimizer", "", optimizer, kind="optimizer")
    exposed = sum(item.time for item in line.collectives)
    memory = plan.memory | {"activations": record.saved, "temporaries": plan.memory["temporaries"] + working}
    plans = [call.step.plan for call in record.compiled]
    busy = sum(item.utilization * item.step_time for item in plans)
    return dataclasses.replace(
        plan,
        collectives=line.collectives,
        spans=line.spans,
        step_time=line.clock,
        times={
            "compute": line.clock - exposed - optimizer,
            "exposed communication": exposed,
            "hidden communication": 0.0,
            "optimizer": optimizer,
        },
        flops=sum(item.flops for item in plans) * options.own_ranks,
        utilization=busy / line.clock if line.clock else 0.0,
        peak_memory=sum(memory.values()),
        memory=memory,
        timings={"parts": sum(sum(item.timings.values()) for item in {id(p): p for p in plans}.values())},
        eager_share=sum(forms[index].bytes for index in eagerly) / max(sum(form.bytes for form in forms), 1),
    )


def _time(plan: Plan, phase: str) -> float:
    computing = sum(span.time for span in plan.spans if span.phase == phase)
    return computing + sum(item.exposed for item in plan.collectives if item.phase == phase)


def eager_parts(
    obstacles: Sequence[Obstacle], record: Record, model: nn.Module, forms: Sequence[Form]
) -> list[EagerPart]:
    """Modules that stop at the same line are one entry."""
    names = {module: name for name, module in model.named_modules()}
    alike: dict[tuple[str, str], dict[nn.Module, None]] = {}
    for module, source, reason in obstacles:
        alike.setdefault((source, reason), {})[module] = None
    parts = []
    for (source, reason), modules in alike.items():
        read = set[int]().union(*(record.reads.get(module, ()) for module in modules))
        size, time = sum(forms[index].bytes for index in read), sum(record.seconds.get(m, 0.0) for m in modules)
        parts.append(EagerPart(names.get(next(iter(modules)), ""), len(modules), source, reason, size, time))
    return parts
