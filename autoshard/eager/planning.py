"""Chooses the layouts for a model with eager parts, and writes up as a `Plan` what a call of it did."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping, Sequence

from torch import nn

from autoshard.eager.parts import CompiledCall, Record
from autoshard.eager.units import GatherUnits, ParamInfo
from autoshard.errors import AutoshardError, MemoryBudgetError
from autoshard.graph.layout import Layout, chunked, local_numel, replicated, sharding_axes
from autoshard.graph.placements import is_plain
from autoshard.graph.sizes import Shape
from autoshard.options import Options
from autoshard.params.weights import spread
from autoshard.plan.decisions import Decisions, Offloaded
from autoshard.plan.record import BY_PARTS, CollectiveCause, ParameterPlan, PlannedCollective, Span
from autoshard.planner.describe.settings import settings_of
from autoshard.planner.fit.budget import EagerRoom, can_replicate
from autoshard.report.plan import Plan
from autoshard.solve.pricing import Pricing

_LEAST_SPARE = 0.15  # of the budget


def choose_layouts(infos: Sequence[ParamInfo], options: Options) -> dict[str, Layout]:
    """All weights stay whole if there is ample room. Otherwise each is sharded as FSDP would, unless constrained."""
    sizes = [math.prod(info.slot.shape) * info.parameter.dtype.itemsize for info in infos]
    trained = sum(size for size, info in zip(sizes, infos, strict=True) if info.parameter.requires_grad)
    is_whole, mesh = can_replicate(options, sum(sizes), trained), options.mesh
    layouts = {info.slot.name: replicated(mesh) if is_whole else _sharded(info.slot.shape, mesh) for info in infos}
    layouts |= options.constraints
    stored = sum(_stored(info, layouts[info.slot.name], mesh) for info in infos)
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


def _stored(info: ParamInfo, layout: Layout, mesh: Shape) -> int:
    return local_numel(info.slot.shape, layout, mesh) * info.parameter.dtype.itemsize


def in_layout(info: ParamInfo, layout: Layout, mesh: Shape) -> ParamInfo:
    return info._replace(is_sharded=bool(sharding_axes(layout)), stored=_stored(info, layout, mesh))


def choose_offloading(infos: Sequence[ParamInfo], room: EagerRoom, options: Options) -> Offloaded:
    """If the weights leave next to nothing for activations: all optimizer state, and frozen weights until they do."""
    lacking, free = _LEAST_SPARE * options.memory_budget - room.spare, options.host_memory_budget
    if lacking <= 0 or not (options.offload and options.can_load_weights):
        return Offloaded()
    state, parameters = list[str](), list[str]()
    for info in sorted(infos, key=lambda info: not info.parameter.requires_grad):
        is_trained = info.parameter.requires_grad
        size = info.memory(options, on_host=False)["optimizer state" if is_trained else "parameters"]
        may_move = (
            info is not infos[0] and lacking > -_LEAST_SPARE * options.memory_budget
        )  # the first tells the device
        if size <= free and (is_trained or may_move):
            (state if is_trained else parameters).append(info.slot.name)
            lacking, free = lacking - size, free - size
    return Offloaded(tuple(sorted(parameters)), tuple(sorted(state)))


def _by_kind(infos: Sequence[ParamInfo], options: Options, on_host: bool) -> dict[str, int]:
    kinds: Counter[str] = Counter()
    for info in infos:
        kinds.update(info.memory(options, on_host))
    return dict(kinds)


def require_fit(plan: Plan, room: EagerRoom) -> None:
    """Raise if the weights alone exceed the budget."""
    if room.spare < 0:
        memory = plan.memory | {"gathered weights": room.least_weights}
        raise MemoryBudgetError(plan.memory_budget, sum(memory.values()), memory, ["the code that runs eagerly"])


def plan_for(
    name: str, infos: Sequence[ParamInfo], layouts: Mapping[str, Layout], room: EagerRoom, options: Options
) -> Plan:
    """As far as it is known before the model has run."""
    mesh, stored = options.mesh, [info.stored for info in infos]
    memory, on_host = _by_kind(infos, options, False), _by_kind(infos, options, True)
    memory["gradients"] = memory.get("gradients", 0) + room.held_gradients
    memory |= {"gathered weights": room.weights, "temporaries": room.gradients}
    offloaded = Offloaded(
        tuple(sorted(info.slot.name for info in infos if info.is_offloaded)),
        tuple(sorted(info.slot.name for info in infos if info.offloads_state)),
    )
    parameters = {
        info.slot.name: ParameterPlan(
            info.slot.shape, str(info.parameter.dtype).removeprefix("torch."), info.parameter.requires_grad,
            tuple(info.slot.names[1:]), layouts[info.slot.name], replicated(mesh), not room.keeps_weights, size,
        )
        for info, size in zip(infos, stored, strict=True)
    }  # fmt: skip
    plan = Plan(
        model=name, inputs=(), training=False, mesh_shape=mesh, axis_names=options.axis_names,
        batch_axes=tuple(options.axis_names[axis] for axis in options.row_axes), hardware=options.cost_model.name,
        parameters=parameters, collectives=[], spans=[], step_time=0.0, times={"compute": 0.0}, flops=0,
        utilization=0.0, peak_memory=sum(memory.values()), memory=memory, memory_budget=options.memory_budget,
        attention=(), blocks=[], fallbacks=[], baselines={}, optimality_gap=1.0, timed_out=False, timings={},
        decisions=Decisions("", [], [item.layout for item in parameters.values()], [], [], offloaded=offloaded),
        found_by=BY_PARTS, join_batches=False, on_host=on_host, host_memory=sum(on_host.values()),
        settings=settings_of(options),
    )  # fmt: skip
    return plan


class _SerialTimeline:
    """A timeline in which nothing overlaps."""

    def __init__(self, plan: Plan, infos: Sequence[ParamInfo], options: Options) -> None:
        self.spans: list[Span] = []
        self.collectives: list[PlannedCollective] = []
        self.clock, self.memory = 0.0, plan.peak_memory
        self.pricing, self._plan, self._infos = Pricing(options, sum(f.bytes for f in infos), 0), plan, infos

    def compute(self, phase: str, module: str, time: float, again: bool = False, kind: str = "matmul") -> None:
        self.spans.append(Span(phase, kind, module, again, self.clock, time, self.memory))
        self.clock += time

    def run(self, call: CompiledCall, phase: str, name: str, indices: Sequence[int]) -> None:
        """One pass of a compiled module. A local program's weights move outside it."""
        plan, is_backward = call.step.plan, phase == "backward"
        if not call.is_collective and (not is_backward or any(p.regathered for p in self._plan.parameters.values())):
            self.move(phase, name, indices, gradients=False)
        if is_backward and call.recomputed:
            self.compute(phase, name, _time(plan, "forward"), again=True)
        if not is_backward and not call.recomputed:
            self.memory += call.saved
        if call.is_collective:
            self._insert(plan, phase, name)
        else:
            self.compute(phase, name, _time(plan, phase))
        if is_backward:
            self.memory -= 0 if call.recomputed else call.saved
            self.move(phase, name, () if call.is_collective else indices, gradients=True)

    def _insert(self, plan: Plan, phase: str, prefix: str) -> None:
        """A pass of a submodule's own timeline."""
        spans = [span for span in plan.spans if span.phase == phase]
        collectives = [item for item in plan.collectives if item.phase == phase]
        shift = self.clock - min([span.start for span in spans] + [item.start for item in collectives], default=0.0)
        self.spans += [
            s._replace(module=_within(prefix, s.module), start=s.start + shift, memory=self.memory) for s in spans
        ]
        for item in collectives:
            causes = tuple(
                cause._replace(
                    module=_within(prefix, cause.module), parameter=cause.parameter and f"{prefix}.{cause.parameter}"
                )
                for cause in item.causes
            )
            self.collectives.append(item._replace(start=item.start + shift, causes=causes))
        self.clock += _time(plan, phase)

    def move(self, phase: str, module: str, indices: Sequence[int], gradients: bool) -> None:
        plan, moved = self._plan, dict[tuple[str, tuple[int, ...]], list[CollectiveCause]]()
        for info in (self._infos[index] for index in indices):
            axes = tuple(sharding_axes(plan.parameters[info.slot.name].layout))
            others = tuple(axis for axis, ranks in enumerate(plan.mesh_shape) if ranks > 1 and axis not in axes)
            steps = [("reduce_scatter", axes), ("all_reduce", others)] if gradients else [("all_gather", axes)]
            for step in steps if info.parameter.requires_grad or not gradients else ():
                if step[1]:
                    moved.setdefault(step, []).append(
                        CollectiveCause(module, "", info.slot.name, gradients, info.bytes)
                    )
        for (kind, axes), causes in moved.items():
            size, names = sum(cause.bytes for cause in causes), tuple(plan.axis_names[axis] for axis in axes)
            time, ranks = self.pricing.collective(kind, axes, size), math.prod(plan.mesh_shape[a] for a in axes)
            self.collectives.append(
                PlannedCollective(kind, names, size, ranks, phase, self.clock, time, time, tuple(causes))
            )
            self.clock += time


def with_record(
    plan: Plan,
    record: Record,
    eager: int,
    model: nn.Module,
    infos: Sequence[ParamInfo],
    units: GatherUnits,
    options: Options,
) -> Plan:
    """With what the compiled modules' own plans predict, and with the `eager` bytes that the code around them took."""
    names = {module: name for name, module in model.named_modules()}
    line = _SerialTimeline(plan, infos, options)
    eagerly = sorted(set[int]().union(*record.reads.values()))
    line.move("forward", "", eagerly, gradients=False)
    for call in record.compiled:
        line.run(call, "forward", names[call.module], units.inside[call.module])
    for call in reversed(record.compiled) if plan.training else ():
        line.run(call, "backward", names[call.module], units.inside[call.module])
    optimizer = 0.0
    if plan.training:
        line.move("backward", "", eagerly, gradients=True)
        for info in infos:
            numel = plan.parameters[info.slot.name].local_bytes // info.parameter.dtype.itemsize
            about = info.slot.name, info.slot.shape, info.parameter.dtype, info.is_offloaded, info.offloads_state
            optimizer += (
                line.pricing.optimizer_step(numel, options.optimizer.step(*about)) * info.parameter.requires_grad
            )
        line.compute("optimizer", "", optimizer, kind="optimizer")
    exposed, hidden = sum(c.exposed for c in line.collectives), sum(c.time - c.exposed for c in line.collectives)
    working = max((call.working for call in record.compiled if call.is_block), default=0)
    activations = (
        record.saved + max(eager, working) + sum(call.working for call in record.compiled if not call.is_block)
    )
    memory = plan.memory | {"activations": activations}
    together = {names[call.module]: call.step.plan for call in record.compiled if call.is_collective}
    parameters = dict(plan.parameters)
    for prefix, inner in together.items():
        for name, item in inner.parameters.items():
            if (outer := parameters.get(f"{prefix}.{name}")) is not None:
                parameters[f"{prefix}.{name}"] = item._replace(aliases=outer.aliases)
    plans = [call.step.plan for call in record.compiled]
    busy = sum(item.utilization * item.step_time for item in plans)
    return dataclasses.replace(
        plan,
        parameters=parameters,
        blocks=[
            b._replace(module=_within(prefix, b.module)) for prefix, inner in together.items() for b in inner.blocks
        ],
        attention=next((inner.attention for inner in together.values() if any(inner.attention)), ()),
        collectives=line.collectives,
        spans=line.spans,
        step_time=line.clock,
        times={
            "compute": line.clock - exposed - optimizer,
            "exposed communication": exposed,
            "hidden communication": hidden,
            "optimizer": optimizer,
        },
        flops=sum(c.step.plan.flops * (1 if c.is_collective else options.own_ranks) for c in record.compiled),
        utilization=busy / line.clock if line.clock else 0.0,
        peak_memory=sum(memory.values()),
        memory=memory,
        timings={"parts": sum(sum(item.timings.values()) for item in {id(p): p for p in plans}.values())},
        eager_share=sum(infos[index].bytes for index in eagerly) / max(sum(info.bytes for info in infos), 1),
    )


def _time(plan: Plan, phase: str) -> float:
    computing = sum(span.time for span in plan.spans if span.phase == phase)
    return computing + sum(item.exposed for item in plan.collectives if item.phase == phase)


def _within(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if name else prefix
