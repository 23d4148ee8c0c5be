"""The plan as users see it: its record, with the methods that report on it and solve again."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Never

from autoshard.costs import CostModel
from autoshard.errors import AutoshardError, refuse
from autoshard.files import FilePath, write_text
from autoshard.options import DEFAULTS, Constraints, OffloadMode, OptimizerKind, Options, PassList
from autoshard.plan import storage
from autoshard.plan.record import PlanRecord, Replanner
from autoshard.report.diff import diff
from autoshard.report.explain import explain
from autoshard.report.page import frame, page
from autoshard.report.perfetto import trace
from autoshard.report.sheet import TextReport
from autoshard.report.summary import summary
from autoshard.report.sweep import Sweep, sweep

_UNCHANGED: Any = ...  # None cannot mean this, since it lifts a limit


@dataclass(repr=False)
class Plan(PlanRecord):
    """A plan says how a model is sharded on a mesh, and predicts a step's time and memory. Print it for the report.

    `make_plan` returns one, and a parallelized model has one as `model.plan`. For example::

        tight = plan.replan(param_fraction=0.6)
        print(plan.diff(tight), tight.explain("*.weight"), tight.price(autoshard.CostModel.preset("a100")))
        print(plan.sweep("memory_budget", ["20GiB", "40GiB"]))
        tight.save("plan.json")
        autoshard.Plan.load("plan.json").to_html("plan.html")
    """

    # These two live only in the process that solved, and are never stored.
    solver: Replanner[Plan] | None = field(default=None, compare=False)
    options: Options | None = field(default=None, compare=False)

    def _traced(self) -> tuple[Replanner[Plan], Options]:
        if self.solver is None or self.options is None:
            raise AutoshardError("A plan that was loaded from a file has no trace to solve again. Call make_plan.")
        return self.solver, self.options

    def replan(
        self,
        *,
        memory_budget: int | str | None = _UNCHANGED,
        param_fraction: float | None = _UNCHANGED,
        optimizer: OptimizerKind = _UNCHANGED,
        accumulation: bool = _UNCHANGED,
        offload: OffloadMode = _UNCHANGED,
        host_memory_budget: int | str | None = _UNCHANGED,
        microbatches: int | Literal["auto"] = _UNCHANGED,
        constraints: Constraints | None = _UNCHANGED,
        reshard_after_forward: bool | None = _UNCHANGED,
        cost_model: CostModel = _UNCHANGED,
        time_limit: float = _UNCHANGED,
        fold: bool = _UNCHANGED,
        passes: PassList | None = _UNCHANGED,
        dtensor_params: bool = _UNCHANGED,
        baselines: bool = True,
        **others: Never,
    ) -> Plan:
        """Solve again from the same trace, with the given options of `make_plan` changed and the rest as they were.

        `baselines=False` leaves the comparison with textbook strategies out of the report. An option that the trace
        depends on, such as `batch_axes`, raises an AutoshardError.
        """
        changes = {name: value for name, value in locals().items() if name in DEFAULTS and value is not _UNCHANGED}
        solver, _ = self._traced()
        return solver.replan(baselines=baselines, **changes, **others)

    def price(self, cost_model: CostModel) -> Plan:
        """Return this plan with its times under another cost model. Nothing is solved, so it has no baselines."""
        if not isinstance(cost_model, CostModel):
            refuse("cost_model", cost_model, 'a CostModel, such as CostModel.preset("h100")')
        solver, _ = self._traced()
        priced = solver.price(self, cost_model)
        return replace(priced, timings=self.timings, planned_for=self.planned_for or self.hardware)

    def explain(self, name: str, *, seconds: float = 5.0) -> str:
        """Describe the choice for a parameter, a module or a glob, with its collectives and its alternatives.

        Each alternative is solved for. After the first two, none is begun once `seconds` have passed.
        """
        return str(explain(self, name, seconds, self.solver, self.options))

    def diff(self, other: Plan) -> str:
        """Describe what changes from this plan to `other`: the figures, stages, parameters and collectives."""
        if not isinstance(other, Plan):
            refuse("other", other, "a Plan, such as Plan.load(path) returns")
        return str(diff(self, other))

    def sweep(self, field: str, values: Iterable[Any]) -> Sweep[Plan]:
        """Solve again for each value of "memory_budget", or of a cost-model field such as "inter_node.bandwidth"."""
        return sweep(*self._traced(), field, values)

    def to_html(self, path: FilePath) -> None:
        """Write the report as one page that needs no network."""
        write_text(path, "report", page(self))

    def to_perfetto(self, path: FilePath) -> None:
        """Write the predicted timeline as JSON that Perfetto opens."""
        write_text(path, "timeline", trace(self))

    def save(self, path: FilePath) -> None:
        """Write the plan as JSON. A failure leaves an older file as it was."""
        storage.write(path, self)

    @classmethod
    def load(cls, path: FilePath) -> Plan:
        """Read a saved plan. It can be reported on and applied, but has no trace to solve again."""
        return cls(**storage.read(path))

    def __str__(self) -> str:
        return str(self.__rich__())

    def __repr__(self) -> str:
        return f"<Plan for {self.model} on the mesh {self.mesh_shape}; print it for the report>"

    def __rich__(self) -> TextReport:
        return summary(self)

    def _repr_html_(self) -> str:
        return frame(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "solver": None, "options": None}
