"""Solves the ILP, simulates the solution, and solves again with what that showed until one fits the budget."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from autoshard.errors import AutoshardError, MemoryBudgetError, NotPlannableError
from autoshard.graph.layout import Layout, within_stage
from autoshard.options import Options
from autoshard.plan.record import SEARCH, THREE_DIMENSIONAL, Baseline
from autoshard.planner.decide import decide, peak_as_cut
from autoshard.planner.fit.budget import MemoryBudget
from autoshard.planner.fit.pipeline import PipelineFitter
from autoshard.planner.fit.stage import FitContext
from autoshard.planner.requirements import StorageRequirements
from autoshard.planner.simulate.pipeline import PipelineSimulation, holders_in
from autoshard.rules.analysis import GraphAnalysis
from autoshard.solve.folding import Folding
from autoshard.solve.formulation import Formulation, MemoryCut
from autoshard.solve.pricing import HIDING, Pricing
from autoshard.solve.restrictions import Masks, baseline_masks, baseline_roles
from autoshard.solve.saving import SavingSolver
from autoshard.solve.space import SearchSpace
from autoshard_solver import Infeasible, Problem, Solution, SolverError, SolverTimeout, solve, solve_fixed

GAP = 0.01
MOST_CLASSES = 20_000  # of ops after folding
_ROUNDS = 5
_WORTH_HIDING = 0.1  # of a pass
_GRACE = 20.0  # seconds that a solve gets, however short the time limit, while there is no plan at all
_BASELINE_SECONDS = 10.0  # most are nearly pinned, and take a hundredth of this
_RECOMPUTE_SECONDS = 5.0  # for one solve of what to recompute

Choices = tuple[int, ...]


class SearchResult(NamedTuple):
    """A search result holds the best plan that was found, and what is known of the others."""

    simulation: PipelineSimulation
    folding: Folding
    baselines: dict[str, Baseline]
    found_by: str
    gap: float  # between this plan's objective in the ILP and the bound on all others'
    timed_out: bool
    derived_budget: int

    @property
    def recomputes(self) -> bool:
        """Whether it runs ops again for lack of memory. Fused ones do not count: they are recomputed in any case."""
        rules, is_fused = self.simulation.analysis.rules, self.simulation.pricing.options.prices_fusion
        ops = [node.note for stage in self.simulation.stages for node, _ in stage.backward_ops if not node.backward]
        return not self.derived_budget and any(
            op.flops and op.node and (rules[op.node].heavy or not is_fused) for op in ops
        )

    @property
    def is_cramped(self) -> bool:
        """Whether more memory might make it faster."""
        lines = [line for stage in self.simulation.stages for line in stage.timelines]
        return self.recomputes or any(sum(line.exposed.values()) > _WORTH_HIDING * line.end for line in lines)


class SearchSettings(NamedTuple):
    """Search settings say whether the baselines' figures are reported, and whether all baselines are candidates."""

    baselines: bool = True
    quickly: bool = False  # only the baseline is tried that the mesh is meant for
    only_baseline: str | None = None  # if set, no other is tried, and none if this names no baseline


def prepare(analysis: GraphAnalysis, options: Options) -> tuple[Folding, MemoryBudget, Pricing]:
    """Build the folding, the memory budget and the pricing, which both a search and the replay of a plan need."""
    folding = Folding(analysis, options.fold)
    parameter_bytes = sum(item.value.numel * item.dtype.itemsize for item in analysis.joint.parameters)
    budget = MemoryBudget(options, parameter_bytes, folding.largest_block_bytes())
    return folding, budget, Pricing(options, parameter_bytes, budget.fullest_bucket)


class PlanSearch:
    """A plan search finds the fastest plan for one graph that fits the budget.

    `storage` fixes the parameters' layouts, which must meet the user's constraints. With several microbatches,
    `options` has their count and the graph is that of one.
    """

    def __init__(
        self,
        analysis: GraphAnalysis,
        options: Options,
        report: Callable[[str], None],
        storage: Mapping[str, Layout] | None = None,
    ) -> None:
        self._limits = ["constraints"] if options.constraints else []  # what an error blames beside the budget
        self._holders = None
        if storage is not None:
            self._holders = holders_in(storage, options) if options.pipeline_ranks > 1 else None
            constraints = {name: within_stage(layout) for name, layout in storage.items()}
            options = dataclasses.replace(options, constraints=constraints)
            self._limits = ["the layouts that the parameters have"]
        if options.reshard_after_forward is False:
            self._limits.append("reshard_after_forward=False")
        self._options, self._report = options, report
        report("enumerate")
        folding, self._budget, self._pricing = prepare(analysis, options)
        if (classes := len(set(folding.kind.values()))) > MOST_CLASSES:
            raise NotPlannableError(
                f"The graph has {classes:,} different ops after folding repeated blocks, and the limit is "
                f"{MOST_CLASSES:,}. Shorten loops over time steps, or parallelize parts of the model separately."
            )
        self.space = SearchSpace(analysis, folding, options)
        self.formulation = Formulation(self.space, self._pricing)
        self._formulations = [self.formulation]
        if (options.microbatches or 1) > 1:
            self._formulations.append(Formulation(self.space, self._pricing, once=True))
        self._required = StorageRequirements(self.formulation, self._budget.most_stored)
        self._saving_solver = SavingSolver()
        self._target = self._budget.limit
        self._fitters: dict[Choices, PipelineFitter] = {}
        self._tried: dict[Choices, PipelineSimulation] = {}  # at the present target
        self._baselines: dict[str, Solution | None] = {}
        self._hints: list[list[int]] = []
        self._latest: tuple[Problem, Solution] | None = None  # of the free search for the fastest plan
        self._deadline = time.monotonic() + options.time_limit
        self._timed_out = self._quickly = False

    def run(self, how: SearchSettings) -> SearchResult:
        try:
            return self._run(how)
        except SolverError as error:  # timeouts and infeasible problems are handled where they arise
            raise AutoshardError(
                f"The ILP solver failed: {error}. Check the cost_model for extreme values. If it has none, this is a "
                "bug in autoshard: please report it."
            ) from error

    def _run(self, how: SearchSettings) -> SearchResult:
        self._quickly = how.quickly
        names = list(baseline_roles(self.space))
        if how.quickly:
            splits_weights = "FSDP+TP" in names and len(self._options.mesh) - 1 not in self._options.row_axes
            names = ["FSDP+TP"] if splits_weights else [name for name in names if name in ("FSDP", "FSDP+EP")][-1:]
        if how.only_baseline is not None:
            names = [name for name in names if _shown(name, self._options) == how.only_baseline]
        first = names if how.quickly or how.only_baseline else ["FSDP"]
        for target in self._targets():
            self._target, self._tried = target, {}
            for name in first:  # so that there is a plan when time runs out
                self._try_baseline(name)
            found = [choices for formulation in self._formulations for choices in self._fastest(formulation)]
            for name in names:
                self._try_baseline(name)
            if self._fitting() and (found or self._timed_out or self._target < self._budget.limit):
                break
        else:
            found = self._leanest()
        best = min(self._fitting(), key=lambda choices: (self._tried[choices].step_time, choices not in found))
        same = [name for name, solution in self._baselines.items() if solution and tuple(solution.choices) == best]
        step = self.fitter(best).with_zero_bubble(self._tried[best], self._target)
        return SearchResult(
            step,
            self.space.folding,
            self._compare(names) if how.baselines else {},
            _shown(same[0], self._options) if same and best not in found and step is self._tried[best] else SEARCH,
            self._gap(best),
            self._timed_out,
            self._target if self._target < self._budget.limit else 0,
        )

    def _targets(self) -> list[int]:
        """The peaks to aim for, one after the other."""
        budget = self._budget
        solution = self._baseline("FSDP") if budget.is_derived else None
        if solution is None:
            return [budget.limit]
        fsdp = self.fitter(tuple(solution.choices))
        sizes = {item: item.value.numel * item.dtype.itemsize for item in self.space.analysis.joint.parameters}
        trained = sum(size for item, size in sizes.items() if item.requires_grad) / max(sum(sizes.values()), 1)
        stored = self._required.stored(solution.choices), self._required.least_stored
        derived = budget.derive(fsdp.fsdp_peak, *stored, trained)
        return sorted({derived, budget.limit})

    def _seconds(self) -> float:
        left = self._deadline - time.monotonic()
        return max(left, 0.0 if self._fitting() else _GRACE)

    def _recompute_seconds(self) -> float:
        return min(self._seconds(), _RECOMPUTE_SECONDS)

    def _solve(self, problem: Problem, masks: Masks, most_seconds: float = math.inf) -> Solution | None:
        self._report("solve")
        if not (seconds := self._seconds()):
            self._timed_out = True
            return None
        try:
            solution = solve(problem, time_limit=min(seconds, most_seconds), gap=GAP, hints=self._hints, allowed=masks)
        except Infeasible:
            return None
        except SolverTimeout:
            self._timed_out = True
            return None
        self._timed_out |= solution.timed_out and seconds <= most_seconds
        self._hints.append(solution.choices)
        return solution

    def _problem(
        self, formulation: Formulation, budget: float | None, cuts: list[MemoryCut], lean: bool = False
    ) -> Problem:
        problem = formulation.problem(budget, cuts, lean)
        if self._options.param_fraction is not None:
            formulation.limit_parameters(problem, self._budget.most_stored)
        return problem

    def fitter(self, choices: Choices) -> PipelineFitter:
        if choices not in self._fitters:
            self._fitters[choices] = self._lower(choices, blocks=self._options.fold)
        return self._fitters[choices]

    def _lower(self, choices: Choices, blocks: bool) -> PipelineFitter:
        self._report("simulate")
        shared = FitContext(
            self.space.folding, self._pricing, self._budget, self._saving_solver, self._recompute_seconds
        )
        offloaded_bytes = 0
        if blocks and self._options.offloaded.activations:  # as much as a block's own compute can hide
            rate = 2**30 / self._pricing.collective("offload", (), 2**30)
            offloaded_bytes = 1 + int(HIDING * rate * self.formulation.block_time(choices))
        decisions = decide(self.space, choices, blocks, offloaded_bytes)
        return PipelineFitter(self.space.analysis, decisions, shared, self._holders)

    def _try(self, choices: Choices) -> bool:
        """Fit and simulate these choices, and return whether their peak is within the target."""
        if choices not in self._tried:
            fitter = self.fitter(choices)
            self._report("simulate")
            if self._quickly and self._fitting():
                estimate = fitter.estimate_time(self._target)
                if estimate > (1 - GAP) * self._best_time():  # so its other ranks need not be fitted
                    return estimate < math.inf
            self._tried[choices] = fitter.fit(self._target)
        return self._tried[choices].peak <= self._target

    def _fitting(self) -> list[Choices]:
        return [choices for choices, simulation in self._tried.items() if simulation.peak <= self._target]

    def _best_time(self) -> float:
        return min(self._tried[choices].step_time for choices in self._fitting())

    def _baseline(self, name: str) -> Solution | None:
        roles = baseline_roles(self.space)
        if name in roles and name not in self._baselines:
            masks = baseline_masks(self.space, roles[name])
            solutions = []
            # With microbatches, an expert holds the weights if they fit, and splits the activations to make room.
            for formulation in self._formulations if len(self._formulations) > 1 else ():
                solutions.append(self._solve(formulation.problem(self._budget.limit), masks, _BASELINE_SECONDS))
            best = min(filter(None, solutions), key=lambda solution: solution.objective, default=None)
            self._baselines[name] = best or self._solve(self.formulation.problem(None), masks, _BASELINE_SECONDS)
        return self._baselines.get(name)

    def _try_baseline(self, name: str) -> None:
        solution = self._baseline(name)
        if solution is not None and not self._required.unmet(solution.choices):
            self._try(tuple(solution.choices))

    def _fastest(self, formulation: Formulation) -> list[Choices]:
        """The free search's plan, if it finds one that fits."""
        cuts: list[MemoryCut] = []
        seen = set()
        for _ in range(_ROUNDS):
            binds = cuts or self._target < formulation.most_memory()
            problem = self._problem(formulation, self._target if binds else None, cuts)
            solution = self._solve(problem, self._required.masks)
            if solution is None or (choices := tuple(solution.choices)) in seen:
                break
            seen.add(choices)
            fits = self._try(choices)
            if formulation is self.formulation or (
                fits and choices in self._tried and self._tried[choices].step_time <= self._best_time()
            ):
                self._latest = problem, solution
            if fits:
                return [choices]
            cuts.append(peak_as_cut(self.space, choices, self.fitter(choices).fullest))
        return []

    def _leanest(self) -> list[Choices]:
        """Plans with the least memory. The budget plays no part in finding them, so asking for their peak succeeds."""
        self._hints = []
        cuts: list[MemoryCut] = []
        peaks: dict[Choices, int] = {}
        for _ in range(_ROUNDS - 1):
            problem = self._problem(self.formulation, 0.9 * min(peaks.values(), default=0), cuts, lean=True)
            solution = self._solve(problem, self._required.masks)
            if solution is None or (choices := tuple(solution.choices)) in peaks:
                break
            peaks[choices] = self.fitter(choices).least_peak
            if peaks[choices] <= self._target:
                self._try(choices)
            cuts.append(peak_as_cut(self.space, choices, self.fitter(choices).fullest))
        if not self._fitting():
            self._without_blocks(list(peaks))
        return list(peaks)

    def _without_blocks(self, lean: list[Choices]) -> None:
        """The last resort. A block's call holds all of its weights at once, which one flat graph need not."""
        lean += [tuple(s.choices) for s in self._baselines.values() if s and not self._required.unmet(s.choices)]
        if not lean and self._timed_out:
            raise AutoshardError("No plan was found within the time limit. Raise time_limit, or use fewer mesh axes.")
        if not lean:
            raise NotPlannableError("No plan meets the options. Loosen constraints, param_fraction or dtensor_params.")
        choices = min(lean, key=lambda choices: self.fitter(choices).least_peak)
        fitters = [self.fitter(choices)]
        if self._options.fold and self.space.analysis.blocks.all:
            fitters.append(self._lower(choices, blocks=False))
        fitter = min(fitters, key=lambda fitter: fitter.least_peak)
        simulation = fitter.fit(self._target)
        if simulation.peak > self._target:
            error = MemoryBudgetError(self._target, simulation.peak, simulation.memory(), self._limits)
            error.host_memory, error.leanest = simulation.host_memory, (simulation.decisions, simulation.holders)
            raise error
        self._tried[choices] = simulation

    def _compare(self, names: list[str]) -> dict[str, Baseline]:
        baselines = {}
        for name in names:
            if (solution := self._baselines.get(name)) is None:
                if self._timed_out:
                    baselines[name] = Baseline(0.0, 0, False, ("time_limit",))
                continue
            choices, misfits = tuple(solution.choices), self._required.unmet(solution.choices)
            if choices in self._tried:
                simulation, target = self._tried[choices], self._target
            else:
                simulation, target = self.fitter(choices).fit(self._budget.limit), self._budget.limit
            if simulation.peak > target:
                misfits = ("memory_budget", *misfits)
            baselines[name] = Baseline(simulation.step_time, simulation.peak, not misfits, misfits)
        return {_shown(name, self._options): baseline for name, baseline in baselines.items()}

    def _gap(self, choices: Choices) -> float:
        """Return the relative gap between these choices and the ILP's bound, or 1 if nothing has been proved."""
        if self._latest is None:
            return 1.0
        problem, solution = self._latest
        if choices == tuple(solution.choices):
            return solution.gap
        try:
            objective = solve_fixed(problem, choices).objective
        except (Infeasible, SolverTimeout):
            return 1.0
        return max(0.0, 1 - solution.bound / objective) if objective > 0 else 0.0


def _shown(baseline: str, options: Options) -> str:
    if options.pipeline_ranks == 1:
        return baseline
    return THREE_DIMENSIONAL if baseline == "FSDP+TP" else f"PP+{baseline}"
