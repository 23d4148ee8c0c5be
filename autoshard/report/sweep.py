"""Solves again for several values of one cost-model field, and shows where the plan changes."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from autoshard.costs import CostModel
from autoshard.errors import MemoryBudgetError, refuse, show_bytes
from autoshard.options import Options
from autoshard.plan.record import PlanRecord, Replanner
from autoshard.report.diff import moved
from autoshard.report.names import fold
from autoshard.report.sheet import Report, Sheet, Table
from autoshard.report.strategy import strategy
from autoshard.report.words import plural, show_time, some

_Solved = TypeVar("_Solved", bound=PlanRecord)


@dataclass(frozen=True, repr=False)
class Sweep(Report, Generic[_Solved]):
    """A plan for each value of one setting. Print it for a table."""

    field: str
    values: list[Any]
    plans: list[_Solved | None]  # None where the memory budget cannot be met

    def __rich__(self) -> Sheet:
        rows = []
        for value, (before, plan) in zip(self.values, itertools.pairwise([None, *self.plans]), strict=True):
            figures = ["", "", "over the memory budget"]
            if plan is not None:
                figures = [show_time(plan.step_time), show_bytes(plan.peak_memory), _change(before, plan)]
            rows.append([f"{value:g}" if isinstance(value, float) else str(value), *figures])
        return Sheet(
            f"Sweep of {self.field}", [Table(["Value", "predicted step", "peak memory", "plan"], "<>><", rows)]
        )


def _change(before: PlanRecord | None, plan: PlanRecord) -> str:
    words = "; ".join(strategy(plan))
    if before is None:
        return words
    if strategy(before) != strategy(plan):
        return f"changes: {words}"
    if changes := moved(before, plan):
        return f"changes in {plural(len(changes), 'parameter')}: {some(fold(changes, plan.parameters), 2)}"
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
        refuse("field", field, 'a cost-model field, such as "inter_node.bandwidth"')
    if isinstance(values, str) or not isinstance(values, Iterable) or not (values := list(values)):
        refuse("values", values, "a list of values for the field")
    base = options.cost_model
    plans: list[_Solved | None] = []
    for model in [_with_field(base, field, value) for value in values]:  # all are checked before any is solved
        try:
            plans.append(solver.replan(cost_model=model, baselines=False))
        except MemoryBudgetError:
            plans.append(None)
    return Sweep(field, values, plans)
