"""Solves again for several memory budgets or values of one cost-model field, and shows where the plan changes."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from autoshard.costs import CostModel
from autoshard.errors import MemoryBudgetError, refuse, show_bytes
from autoshard.options import Options
from autoshard.plan.record import PlanRecord, Replanner
from autoshard.report.diff import moved
from autoshard.report.sheet import Report, Table, TextReport
from autoshard.report.strategy import strategy
from autoshard.report.words import fold, plural, show_time, some
from autoshard.units import parse_bytes

_BUDGET = "memory_budget"
_Solved = TypeVar("_Solved", bound=PlanRecord)


@dataclass(frozen=True, repr=False)
class Sweep(Report, Generic[_Solved]):
    """A sweep holds a plan for each value of one setting. Print it for a table."""

    field: str
    values: list[Any]
    plans: list[_Solved | None]  # None where the memory budget cannot be met
    smallest: list[int | None]  # there, the least budget that can

    def __rich__(self) -> TextReport:
        rows, before = [], None
        for value, plan, smallest in zip(self.values, self.plans, self.smallest, strict=True):
            if plan is None:
                figures = [
                    "",
                    "",
                    f"over the memory budget: the smallest that can be met is {show_bytes(smallest or 0)}",
                ]
            else:
                figures = [show_time(plan.step_time), show_bytes(plan.peak_memory), _change(before, plan)]
            rows.append([self._show(value), *figures])
            before = plan
        table = Table(["Value", "predicted step", "peak memory", "plan"], "<>><", rows)
        return TextReport(f"Sweep of {self.field}", [table])

    def _show(self, value: Any) -> str:
        if self.field == _BUDGET:
            return show_bytes(parse_bytes(_BUDGET, value))
        return f"{value:g}" if isinstance(value, float) else str(value)


def _without_shares(plan: PlanRecord) -> list[str]:
    """Shares of time move with the cost model even where the plan stays the same."""
    return [re.sub(r"(under )?\d+% of", "", phrase) for phrase in strategy(plan)]


def _change(before: PlanRecord | None, plan: PlanRecord) -> str:
    words = "; ".join(strategy(plan))
    if before is None:
        return words
    if _without_shares(before) != _without_shares(plan):
        return f"changes: {words}"
    if changes := moved(before, plan):
        return f"changes in {plural(len(changes), 'parameter')}: {some(fold(changes, plan.parameters), 2)}"
    if [stage.start for stage in before.decisions.stages] != [stage.start for stage in plan.decisions.stages]:
        return "changes in where the stages begin"
    return "same" if before.decisions.picks == plan.decisions.picks else "changes in how activations are split"


def _with_field(model: CostModel, field: str, value: Any) -> CostModel:
    first, *keys = field.split(".")
    for key in reversed(keys):
        value = {key: value}
    model = copy.deepcopy(model)
    setattr(model, first, value)
    return model


def sweep(solver: Replanner[_Solved], options: Options, field: str, values: Iterable[Any]) -> Sweep[_Solved]:
    if not isinstance(field, str):
        refuse("field", field, '"memory_budget" or a cost-model field, such as "inter_node.bandwidth"')
    if isinstance(values, str) or not isinstance(values, Iterable) or not (values := list(values)):
        refuse("values", values, "a list of values for the field")
    changes: list[dict[str, Any]]  # all are checked before any is solved
    if field == _BUDGET:
        changes = [{_BUDGET: parse_bytes(_BUDGET, value)} for value in values]
    else:
        changes = [{"cost_model": _with_field(options.cost_model, field, value)} for value in values]
    plans: list[_Solved | None] = []
    smallest: list[int | None] = []
    for change in changes:
        try:
            plans.append(solver.replan(**change, baselines=False))
            smallest.append(None)
        except MemoryBudgetError as error:
            plans.append(None)
            smallest.append(error.smallest)
    return Sweep(field, values, plans, smallest)
