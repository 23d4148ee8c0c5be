"""Keeps the plan that users see for a model with eager parts, and warns of those parts."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import nn

from autoshard.capture.call import show_arguments
from autoshard.eager import planning
from autoshard.eager.memory import EagerBudget, Measurement
from autoshard.eager.obstacles import Obstacle
from autoshard.eager.parts import Parts, Record
from autoshard.eager.units import GatherUnits, ParamInfo
from autoshard.errors import AutoshardError, show_bytes
from autoshard.options import Options
from autoshard.plan.decisions import Offloaded
from autoshard.plan.record import EagerPart
from autoshard.report.plan import Plan
from autoshard.report.words import show_time
from autoshard.runtime.engine import Engine
from autoshard.runtime.relayout import LayoutChooser
from autoshard.runtime.signature import Request


class EagerReport:
    """The keeper of the plan and the warnings for eager parts. All ranks call each method together."""

    def __init__(self, engine: Engine, units: GatherUnits) -> None:
        self._engine, self._units, self._weights = engine, units, engine.weights
        self.plan: Plan | None = None
        self._described: Record | None = None  # the forward pass that it describes
        self._warned: set[tuple[str, str]] = set()

    @property
    def _options(self) -> Options:
        return self._engine.options

    def first_plan(self, infos: Sequence[ParamInfo]) -> Plan:
        """Choose layouts for parameters that have none yet, or take those of the plan that the user has passed."""
        assert isinstance(self._engine.layouts, LayoutChooser)
        stored = self._engine.layouts.stored_plan
        if stored is None:
            layouts = planning.choose_layouts(infos, self._options)
        else:
            shapes = {info.slot.name: info.slot.shape for info in infos}
            planned = {name: tuple(item.shape) for name, item in stored.parameters.items()}
            if (tuple(stored.mesh_shape), planned) != (self._engine.comm.shape, shapes):
                raise AutoshardError("The plan does not fit: it has another mesh or other parameters. Plan again.")
            layouts = {name: item.layout for name, item in stored.parameters.items()}
        infos = [planning.in_layout(info, layouts[info.slot.name], self._options.mesh) for info in infos]
        infos = [info.under(Offloaded()) for info in infos]
        offloaded = planning.choose_offloading(infos, self._units.room(infos, trains=True), self._options)
        offloaded = self._engine.comm.from_first(offloaded)
        infos = [info.under(offloaded) for info in infos]
        room = self._units.room(infos, trains=True)
        self.plan = planning.plan_for(type(self._weights.model).__name__, infos, layouts, room, self._options)
        planning.require_fit(self.plan, room)
        return self.plan

    def after_forward(
        self, request: Request, parts: Parts, infos: Sequence[ParamInfo], budget: EagerBudget, has_news: bool
    ) -> None:
        """`has_news` says that some rank has met code that cannot be traced."""
        trains, is_first = torch.is_grad_enabled(), self.plan is None or not self.plan.inputs
        if self.plan is None or is_first or (trains and not self.plan.training) or (has_news and not self.plan.eager):
            inputs = tuple(show_arguments(request.signature.structure, request.given)) or ("no inputs",)
            self._describe(parts.record, infos, budget, budget.peak or 0, inputs, trains)
        if has_news:
            self._warn(_eager_parts(parts.obstacles.innermost(), parts.record, self._weights.model, infos))
            parts.obstacles.has_news = False

    def after_measuring(
        self, record: Record, infos: Sequence[ParamInfo], budget: EagerBudget, measured: Measurement
    ) -> None:
        if self.plan is not None and record is self._described:
            self._describe(record, infos, budget, measured.peak, self.plan.inputs, True)

    def _describe(
        self,
        record: Record,
        infos: Sequence[ParamInfo],
        budget: EagerBudget,
        eager: int,
        inputs: tuple[str, ...],
        trains: bool,
    ) -> None:
        assert self._weights.layouts is not None
        model, room = self._weights.model, budget.room
        plan = planning.plan_for(type(model).__name__, infos, self._weights.layouts, room, self._options)
        plan = dataclasses.replace(plan, inputs=inputs, training=trains, eager=self.plan.eager if self.plan else [])
        self.plan = planning.with_record(plan, record, eager, model, infos, self._units, self._options)
        self._described = record

    def _warn(self, own: list[EagerPart]) -> None:
        """Once for each line."""
        comm = self._engine.comm
        new = {part[2:4]: part for parts in reversed(comm.gather(own, "a call of the model")) for part in parts}
        new = {key: part for key, part in new.items() if key not in self._warned}
        if new and self.plan is not None:
            self._warned.update(new)
            self.plan.eager.extend(new.values())
            comm.run_or_raise_on_all(lambda: comm.warn(_warning(list(new.values()))))


def _eager_parts(
    obstacles: Sequence[Obstacle], record: Record, model: nn.Module, infos: Sequence[ParamInfo]
) -> list[EagerPart]:
    """Modules that stop at the same line are one entry."""
    names = {module: name for name, module in model.named_modules()}
    alike: dict[tuple[str, str], dict[nn.Module, None]] = {}
    for module, source, reason, _ in obstacles:
        alike.setdefault((source, reason), {})[module] = None
    parts = []
    for (source, reason), modules in alike.items():
        read = set[int]().union(*(record.reads.get(module, ()) for module in modules))
        size, time = sum(infos[index].bytes for index in read), sum(record.seconds.get(m, 0.0) for m in modules)
        parts.append(EagerPart(names.get(next(iter(modules)), ""), len(modules), source, reason, size, time))
    return parts


def _warning(parts: Sequence[EagerPart]) -> str:
    lines = [
        f"\n  {part.module or 'the outermost forward'}{f' and {part.copies - 1} like it' if part.copies > 1 else ''}, "
        f"at {part.source}: {part.reason}. It read {show_bytes(part.parameter_bytes)} of weights, and took "
        f"{show_time(part.time)} of this forward pass"
        for part in parts
    ]
    return (
        "Some of the model cannot be traced, and runs eagerly with its weights gathered for the call:"
        f"{''.join(lines)}\nThe modules around it run their own Python too, and compile what they call."
    )
