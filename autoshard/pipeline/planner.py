"""From a model and one call's inputs to a `Plan`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from autoshard._torch.tracing import paused_gc
from autoshard.capture.batch import place_outputs
from autoshard.capture.call import Call
from autoshard.capture.state import Slot
from autoshard.capture.trace import Tracer
from autoshard.errors import AutoshardError
from autoshard.graph.layout import Layout
from autoshard.graph.placements import is_plain
from autoshard.options import PASSES, Options
from autoshard.pipeline.describe import describe
from autoshard.pipeline.progress import Progress
from autoshard.pipeline.search import Search
from autoshard.plan.plan import Plan
from autoshard.solve.facts import Facts

_TRACED_WITH = ("batch_axes", "mixed_precision", "ignored_modules")  # options that the trace depends on


class Planner:
    """Traces once, and can then solve under any options.

    `recheck` turns changes to the user's options into checked ones.
    """

    def __init__(
        self,
        model: nn.Module,
        slots: Sequence[Slot],
        call: Call,
        device: torch.device,
        options: Options,
        recheck: Callable[[Mapping[str, Any]], Options],
    ) -> None:
        self.options, self._recheck = options, recheck
        self.failed_passes: dict[str, str] = {}  # in the latest solve, with their errors
        self._name, self._inputs = type(model).__name__, call.parts
        with paused_gc():
            tracer = Tracer(model, slots, call, device, options)
            joint = tracer.joint()
            self.facts, self.settings = Facts(joint), tracer.settings
            place_outputs(joint, self.facts.rules, call, options.mesh, options.batch_axes, tracer.output_shapes)

    def solve(self, progress: Progress, storage: Mapping[str, Layout] | None = None) -> Plan:
        """`storage` fixes the parameters' layouts, for a model that is sharded already."""
        options = self.options if storage is None else dataclasses.replace(self.options, constraints=storage)
        with paused_gc():
            found = Search(self.facts, options, progress).run(with_baselines=storage is None)
            plan = describe(found, self._name, self._inputs, progress.timings)
        self.failed_passes = found.trial.failed_passes
        progress("")
        return self.adopt(plan)

    def adopt(self, plan: Plan) -> Plan:
        """The same plan, able to solve again from this trace."""
        return dataclasses.replace(plan, solver=functools.partial(self._replan, {}), options=self.options)

    def _replan(self, earlier: Mapping[str, Any], /, *, baselines: bool = True, **changes: Any) -> Plan:
        for name in changes.keys() & _TRACED_WITH:
            raise AutoshardError(f"Changing {name} needs a new trace. Call make_plan.")
        changes = {**earlier, **changes}
        with Progress() as progress, paused_gc():
            found = Search(self.facts, self._recheck(changes), progress).run(baselines)
            plan = describe(found, self._name, self._inputs, progress.timings)
        return dataclasses.replace(plan, solver=functools.partial(self._replan, changes))

    def reuse(self, plan: Plan, progress: Progress) -> Plan:
        """A stored plan, for this trace.

        Another torch version or device may trace the same model to other ops. The parameters then keep their planned
        layouts, and the rest is solved around them. The same holds if the options ask for what the plan does not do.
        """
        check_fit(plan, self.facts, self.options, self._inputs)
        if plan.decisions.fingerprint == self.facts.fingerprint and _follows(plan, self.options):
            return self.adopt(plan)
        if not self.options.budget_given:
            self.options = dataclasses.replace(self.options, memory_budget=plan.memory_budget)
        return self.solve(progress, {name: item.layout for name, item in plan.parameters.items()})


def _follows(plan: Plan, options: Options) -> bool:
    parameters = plan.parameters.values()
    gathers = any(item.layout != item.used_as for item in parameters) and plan.training
    return (
        options.passes in (PASSES, tuple(plan.decisions.passes))
        and (not gathers or options.reshard_after_forward in (None, any(item.regathered for item in parameters)))
        and (not options.dtensor_params or all(is_plain(item.shape, item.layout, options.mesh) for item in parameters))
    )


def check_fit(plan: Plan, facts: Facts, options: Options, inputs: Sequence[str]) -> None:
    def compare(what: str, planned: object, actual: object) -> None:
        if planned != actual:
            raise AutoshardError(
                f"The plan does not fit: it has {what} {planned}, and here that is {actual}. Plan again."
            )

    compare("the mesh", plan.mesh_shape, options.mesh)
    compare("batch_axes", tuple(map(plan.axis_names.index, plan.batch_axes)), options.batch_axes)
    actual = {i.name: f"{str(i.dtype).removeprefix('torch.')}{list(i.value.shape)}" for i in facts.joint.parameters}
    planned = {name: f"{item.dtype}{list(item.shape)}" for name, item in plan.parameters.items()}
    for name in actual | planned:
        compare(f"the parameter {name} as", planned.get(name, "absent"), actual.get(name, "absent"))
    compare("the inputs", f"({', '.join(plan.inputs)})", f"({', '.join(inputs)})")
    for name, layout in options.constraints.items():
        compare(f"against constraints, for {name} the layout", plan.parameters[name].layout, layout)
    stored = sum(item.local_bytes for item in plan.parameters.values())
    whole = sum(item.value.numel * item.dtype.itemsize for item in facts.joint.parameters)
    if options.param_fraction is not None and stored > options.param_fraction * whole * (1 + 1e-9):
        compare("a param_fraction of", round(stored / whole, 4), options.param_fraction)
    if options.budget_given and plan.peak_memory > options.memory_budget:
        compare("a memory_budget of at least", plan.peak_memory, options.memory_budget)
