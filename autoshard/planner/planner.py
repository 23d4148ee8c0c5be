"""From a model and one call's inputs to a `Plan`."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from autoshard._torch.tracing import paused_gc
from autoshard.capture.call import Call
from autoshard.capture.outputs import place_outputs
from autoshard.capture.patterns.cross_entropy import has_chunks
from autoshard.capture.sequence import sequence_doubts
from autoshard.capture.state import Slot
from autoshard.capture.trace import Tracer
from autoshard.costs import CostModel
from autoshard.errors import AutoshardError, MemoryBudgetError
from autoshard.graph.layout import Layout
from autoshard.graph.sizes import concrete, map_sizes, size_hints
from autoshard.options import Options
from autoshard.plan.decisions import Decisions
from autoshard.plan.record import SEARCH
from autoshard.planner import saved_plan
from autoshard.planner.describe.expert_warnings import expert_warnings
from autoshard.planner.describe.plan import describe
from autoshard.planner.offloading import OffloadSearch
from autoshard.planner.option_checker import OptionChecker
from autoshard.planner.plan_cache import Solved, solve_cached
from autoshard.planner.remedies import add_remedies
from autoshard.planner.saved_plan import check_fit, follows, over_budget, recount_memory
from autoshard.planner.search import PlanSearch, SearchResult, SearchSettings
from autoshard.planner.variants import GraphVariants
from autoshard.progress import Progress
from autoshard.report.plan import Plan
from autoshard.rules.analysis import GraphAnalysis

_TRACED_WITH = (
    "batch_axes",
    "join_batches",
    "loss_only",
    "input_placements",
    "mixed_precision",
    "ignored_modules",
    "pipeline_axis",
)  # options that the trace depends on


def _twice(length: int, name: str) -> int:
    return 2 * length


class Planner:
    """A planner traces the model once, and can then solve for a plan under any options.

    `recheck` turns changes to the user's options into checked ones.
    """

    def __init__(
        self,
        model: nn.Module,
        slots: Sequence[Slot],
        call: Call,
        device: torch.device,
        options: Options,
        recheck: OptionChecker,
    ) -> None:
        self.options, self._recheck, self.call = options, recheck, call
        self.failed_passes: dict[str, str] = {}  # in the latest solve, with their errors
        self._name, self._inputs = type(model).__name__, call.parts
        with paused_gc():
            tracer = Tracer(model, slots, call, device, options)
            self.captured = tracer.capture()
            joint = self.captured.joint
            self.analysis = GraphAnalysis(joint)
            rules = self.analysis.rules
            joint.outputs, self.notes = place_outputs(joint, rules, options, lambda: tracer.output_shapes(_twice) or ())
            self.notes += expert_warnings(self.analysis, options)
            arguments = [item.value for item in joint.inputs if item.kind == "argument"]
            guessed = {value: item.name for value, item in zip(arguments, call.arguments, strict=True) if item.guessed}
            self.batch_warnings = sequence_doubts(joint, rules, guessed, options.data_ranks)
            self.graphs = GraphVariants(self.analysis, options, self._name)

    def options_on(self, mesh: Mapping[str, int], changes: Mapping[str, Any]) -> Options:
        return self._recheck.on_mesh(mesh, changes)({}).for_call(self.options.whole_step)

    def on_mesh(self, mesh: Mapping[str, int], changes: Mapping[str, Any], inputs: tuple[str, ...]) -> Planner:
        """Return a planner for the same global batch on another mesh of as many ranks. `inputs` are one rank's there.

        The model must return only a loss, or else each rank must have as many rows there as in the trace.
        """
        other = copy.copy(self)
        other._recheck, other.options = self._recheck.on_mesh(mesh, changes), self.options_on(mesh, changes)
        other.graphs, other._inputs = self.graphs.on_mesh(other.options), inputs
        other.analysis = other.graphs.whole[0]
        return other

    def analysis_for(self, decisions: Decisions) -> GraphAnalysis:
        return self.graphs.find(decisions)

    def solve(self, progress: Progress, storage: Mapping[str, Layout] | None = None, quickly: bool = False) -> Plan:
        """Search for the best plan. `storage` fixes the parameters' layouts, for a model that is sharded already.

        A search among many meshes solves `quickly`: with the one baseline that the mesh is meant for, and without
        trying a second graph. Where sizes change, the plan is for those that are assumed, and its decisions hold their
        symbols.
        """
        how = SearchSettings(storage is None, quickly)

        def search() -> Solved:
            found = OffloadSearch(self.analysis, self.options, lambda o: self._search(o, progress, storage, how)).run()
            return describe(found, self._name, self._inputs, progress.timings), found.simulation.failed_passes

        with paused_gc():
            request = self._name, self._inputs, storage, how
            plan, self.failed_passes = solve_cached(search, self.graphs.whole, self.options, request, progress)
        progress("")
        return plan

    @contextlib.contextmanager
    def listing_remedies(self) -> Iterator[None]:
        """Inside, the error that nothing fits gets the changes to the options that would help."""
        try:
            yield
        except MemoryBudgetError as error:
            if error.leanest is not None:
                add_remedies(error, self.analysis_for(error.leanest[0]), self.options)
            raise

    def _search(
        self, options: Options, progress: Progress, storage: Mapping[str, Layout] | None, how: SearchSettings
    ) -> SearchResult:
        """A budget that leaves no room for fused kernels still gets its plan, and the user a warning."""
        try:
            return self._best(options, progress, storage, how)
        except MemoryBudgetError:
            if options.fused:
                options = dataclasses.replace(options, fused=False)
                with contextlib.suppress(MemoryBudgetError):
                    return self._best(options, progress, storage, how)
            raise

    def _best(
        self, options: Options, progress: Progress, storage: Mapping[str, Layout] | None, how: SearchSettings
    ) -> SearchResult:
        """Return the best plan over the likeliest counts of microbatches, and try others only if those do not fit."""
        found, errors, start = list[SearchResult](), list[MemoryBudgetError](), time.monotonic()
        for count, is_likely in self.graphs.counts(options):
            if found and (not is_likely or time.monotonic() - start > options.time_limit / 2):
                break
            try:
                found.append(self._best_at(dataclasses.replace(options, microbatches=count), progress, storage, how))
            except MemoryBudgetError as error:
                errors.append(error)
        if not found:
            raise min(errors, key=lambda error: error.smallest)
        return min(found, key=lambda result: result.simulation.step_time)

    def _best_at(
        self, options: Options, progress: Progress, storage: Mapping[str, Layout] | None, how: SearchSettings
    ) -> SearchResult:
        """Search at one count. Chunked logits repeat a product and save memory, which may save recomputation.

        So chunks are tried after a plan that recomputes, and whole logits after one that does not. The baselines are
        simulated once, on the first graph that fits.
        """
        found, errors = list[SearchResult](), []
        for analysis in self.graphs.under(options):
            try:
                search = PlanSearch(analysis, options, progress, storage)
                if found:
                    again = search.run(SearchSettings(baselines=False, only_baseline=found[0].found_by))
                    found.append(again._replace(baselines=found[0].baselines, found_by=SEARCH))
                else:
                    found.append(search.run(how))
            except MemoryBudgetError as error:
                errors.append(error)
                continue
            except AutoshardError:  # such as a timeout, which must not cost the plan that has been found
                if not found:
                    raise
            if how.quickly or found[-1].recomputes == has_chunks(analysis.joint):
                break
        if not found:
            raise min(errors, key=lambda error: error.smallest)
        return min(found, key=lambda result: result.simulation.step_time)

    def adopt(self, plan: Plan) -> Plan:
        """The plan as users get it: with numbers for all sizes, and able to solve again from this trace."""
        return self._published(dataclasses.replace(plan, options=self.options), {})

    def _published(self, plan: Plan, changes: Mapping[str, Any]) -> Plan:
        solver = TraceReplanner(self, changes, plan.decisions, plan.inputs)
        return dataclasses.replace(plan, decisions=_in_numbers(plan.decisions), solver=solver)

    def replan(self, changes: Mapping[str, Any], baselines: bool, inputs: tuple[str, ...]) -> Plan:
        """Solve with these changes to the user's options."""
        for name in changes.keys() & _TRACED_WITH:
            raise AutoshardError(f"Changing {name} needs a new trace. Call make_plan.")
        options = self._changed(changes)
        if "microbatches" in changes and not (options.whole_step and options.join_batches):
            raise AutoshardError("Changing microbatches needs a new trace here. Call make_plan.")
        with Progress() as progress, paused_gc():
            how = SearchSettings(baselines)
            found = OffloadSearch(self.analysis, options, lambda o: self._best(o, progress, None, how)).run()
            plan = describe(found, self._name, inputs, progress.timings)
        return self._published(plan, changes)

    def _changed(self, changes: Mapping[str, Any]) -> Options:
        return self._recheck(changes).for_call(self.options.whole_step)

    def price(self, plan: Plan, changes: Mapping[str, Any]) -> Plan:
        """The plan's own decisions, with their times under the changed options."""
        options = dataclasses.replace(self._changed(changes), microbatches=plan.microbatches)
        with paused_gc():
            priced = saved_plan.price(plan, self.analysis_for(plan.decisions), options)
        return self._published(dataclasses.replace(priced, options=options), changes)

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
        if options.microbatches is not None:
            options = dataclasses.replace(options, microbatches=self.graphs.counts(options)[0][0])
        analysis = self.analysis_for(plan.decisions) if follows(plan, options) else self.analysis
        self.keep_budget(plan.memory_budget)
        if plan.decisions.fingerprint == analysis.fingerprint and follows(plan, options):
            progress("simulate")
            with paused_gc():
                here, holds_more = recount_memory(
                    plan, analysis, dataclasses.replace(options, microbatches=plan.microbatches)
                )
            if here.peak_memory <= options.memory_budget:
                budget = max(self.options.memory_budget, here.peak_memory)
                return dataclasses.replace(here, memory_budget=budget)
            if holds_more or plan.peak_memory > options.memory_budget:
                raise over_budget(here.peak_memory, self.options)
        try:
            return self.solve(progress, plan.layouts)
        except MemoryBudgetError as error:
            raise over_budget(error.smallest, self.options) from None


@dataclasses.dataclass(frozen=True)
class TraceReplanner:
    """A trace replanner lets a plan solve again, from the planner's trace and the plan's changes to the options."""

    planner: Planner
    changes: Mapping[str, Any]
    decisions: Decisions  # the plan's, with the trace's symbols still in them
    inputs: tuple[str, ...]

    def replan(self, *, baselines: bool = True, **options: Any) -> Plan:
        with size_hints(self.decisions.sizes):
            return self.planner.replan({**self.changes, **options}, baselines, self.inputs)

    def price(self, plan: Plan, cost_model: CostModel) -> Plan:
        if self.decisions.sizes:
            plan = dataclasses.replace(plan, decisions=self.decisions)
        with size_hints(self.decisions.sizes):
            return self.planner.price(plan, {**self.changes, "cost_model": cost_model})


def _in_numbers(decisions: Decisions) -> Decisions:
    """Replace symbolic sizes by numbers. The fingerprint stays, so a model that gets these keeps only the layouts."""
    if not decisions.sizes:
        return decisions
    with size_hints(decisions.sizes):
        return dataclasses.replace(decisions, **map_sizes(vars(decisions), concrete) | {"sizes": ()})
