"""From a model and one call's inputs to a `Plan`."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from autoshard._torch.tracing import paused_gc
from autoshard.capture.call import Call
from autoshard.capture.outputs import place_outputs
from autoshard.capture.sequence import sequence_doubts
from autoshard.capture.state import Slot
from autoshard.capture.trace import Tracer
from autoshard.costs import CostModel
from autoshard.errors import AutoshardError, MemoryBudgetError
from autoshard.graph.ir import Node
from autoshard.graph.layout import Layout
from autoshard.options import Options
from autoshard.planner import stored
from autoshard.planner.describe import describe
from autoshard.planner.progress import Progress
from autoshard.planner.search import Search, SearchResult
from autoshard.planner.stored import check_fit, follows, over_budget, recount
from autoshard.report.plan import Plan
from autoshard.rules.analysis import GraphAnalysis

_TRACED_WITH = (
    "batch_axes",
    "input_placements",
    "mixed_precision",
    "ignored_modules",
)  # options that the trace depends on


def _twice(length: int, name: str) -> int:
    return 2 * length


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
            self.captured = tracer.capture()
            joint = self.captured.joint
            self.analysis = GraphAnalysis(joint)
            rules = self.analysis.rules
            joint.outputs, self.notes = place_outputs(joint, rules, options, lambda: tracer.output_shapes(_twice) or ())
            arguments = [item.value for item in joint.inputs if item.kind == "argument"]
            guessed = {value: item.name for value, item in zip(arguments, call.arguments, strict=True) if item.guessed}
            self.doubts = sequence_doubts(joint, rules, guessed, options.data_ranks)

    def _draw_keys(self) -> dict[Node, Any]:
        forward = [(node, number) for node, number in self.analysis.draws.items() if not node.backward]
        return {node: (number, str(node.target), repr((node.operands, node.results))) for node, number in forward}

    def draws_of(self, plan: Plan) -> dict[Any, Any]:
        """How the plan splits each random op, by a key that is the same with and without gradients."""
        keys, nodes = self._draw_keys(), self.analysis.joint.nodes
        return {keys[node]: picks for node, picks in zip(nodes, plan.decisions.picks, strict=True) if node in keys}

    def repeat_draws(self, draws: Mapping[Any, Any]) -> bool:
        """Split the random ops as `draws_of` an earlier plan says. False if it has none of them."""
        self.analysis.pinned = {node: draws[key] for node, key in self._draw_keys().items() if key in draws}
        return bool(self.analysis.pinned)

    def solve(self, progress: Progress, storage: Mapping[str, Layout] | None = None) -> Plan:
        """`storage` fixes the parameters' layouts, for a model that is sharded already."""
        with paused_gc():
            found = self._search(progress, storage)
            plan = describe(found, self._name, self._inputs, progress.timings)
        self.failed_passes = found.simulation.failed_passes
        progress("")
        return self.adopt(plan)

    def _search(self, progress: Progress, storage: Mapping[str, Layout] | None) -> SearchResult:
        """A budget that leaves no room for fused kernels still gets its plan, and the user a warning."""
        try:
            return Search(self.analysis, self.options, progress, storage).run(with_baselines=storage is None)
        except MemoryBudgetError:
            if self.options.fused:
                options = dataclasses.replace(self.options, fused=False)
                with contextlib.suppress(MemoryBudgetError):
                    return Search(self.analysis, options, progress, storage).run(with_baselines=storage is None)
            raise

    def adopt(self, plan: Plan) -> Plan:
        """The same plan, able to solve again from this trace."""
        return dataclasses.replace(plan, solver=Replanning(self, {}), options=self.options)

    def replan(self, changes: Mapping[str, Any], baselines: bool) -> Plan:
        """Solve with these changes to the user's options."""
        for name in changes.keys() & _TRACED_WITH:
            raise AutoshardError(f"Changing {name} needs a new trace. Call make_plan.")
        with Progress() as progress, paused_gc():
            found = Search(self.analysis, self._recheck(changes), progress).run(baselines)
            plan = describe(found, self._name, self._inputs, progress.timings)
        return dataclasses.replace(plan, solver=Replanning(self, changes))

    def price(self, plan: Plan, changes: Mapping[str, Any]) -> Plan:
        """The plan's own decisions, with their times under the changed options."""
        options = self._recheck(changes)
        with paused_gc():
            priced = stored.price(plan, self.analysis, options)
        return dataclasses.replace(priced, solver=Replanning(self, changes), options=options)

    def keep_budget(self, budget: int) -> None:
        """Solve within an earlier plan's budget, unless the user gave one or this device's default is smaller."""
        if not self.options.budget_given:
            self.options = dataclasses.replace(self.options, memory_budget=min(budget, self.options.memory_budget))

    def reuse(self, plan: Plan, progress: Progress) -> Plan:
        """A stored plan, for this trace, with the memory that it takes under these options.

        Another torch version or device may trace the same model to other ops. The parameters then keep their planned
        layouts, and the rest is solved around them. The same holds if the options ask for what the plan does not do,
        and if only the scratch space of this device's kernels or optimizer takes the plan over the budget.
        """
        options = self.options
        check_fit(plan, self.analysis, options, self._inputs)
        self.keep_budget(plan.memory_budget)
        if plan.decisions.fingerprint == self.analysis.fingerprint and follows(plan, options):
            progress("simulate")
            with paused_gc():
                here, holds_more = recount(plan, self.analysis, options)
            if here.peak_memory <= options.memory_budget:
                budget = max(self.options.memory_budget, here.peak_memory)
                return self.adopt(dataclasses.replace(here, memory_budget=budget))
            if holds_more or plan.peak_memory > options.memory_budget:
                raise over_budget(here.peak_memory, self.options)
        try:
            return self.solve(progress, {name: item.layout for name, item in plan.parameters.items()})
        except MemoryBudgetError as error:
            raise over_budget(error.smallest, self.options) from None


@dataclasses.dataclass(frozen=True)
class Replanning:
    """A plan's `Replanner`: the planner that holds the trace, and the changes to its options that gave the plan."""

    planner: Planner
    changes: Mapping[str, Any]

    def replan(self, *, baselines: bool = True, **options: Any) -> Plan:
        return self.planner.replan({**self.changes, **options}, baselines)

    def price(self, plan: Plan, cost_model: CostModel) -> Plan:
        return self.planner.price(plan, {**self.changes, "cost_model": cost_model})
