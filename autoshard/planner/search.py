"""Solves the ILP, tries the solution, and solves again with what the trial showed until one fits the budget."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from autoshard.errors import AutoshardError, MemoryBudgetError
from autoshard.graph.layout import Layout
from autoshard.options import Options
from autoshard.plan.record import Baseline
from autoshard.planner.feedback import peak_as_cut
from autoshard.planner.trial import Trial
from autoshard.rules.analysis import GraphAnalysis
from autoshard.solve.folding import Folding
from autoshard.solve.formulation import Formulation, MemoryCut
from autoshard.solve.pricing import Pricing
from autoshard.solve.restrictions import Masks, baseline_masks, baseline_roles, user_masks
from autoshard.solve.space import Space
from autoshard_solver import Infeasible, Problem, Solution, SolverTimeout, solve

GAP = 0.01
MOST_CLASSES = 20_000  # of ops after folding
_ROUNDS = 5
_NEARLY_EVEN = 1.25  # a param_fraction up to this many even shares only leaves room for padding and small tensors
_BASELINE_SECONDS = 20.0  # they are nearly pinned, and must give a plan to fall back on however short the time limit


class Found(NamedTuple):
    trial: Trial
    baselines: dict[str, Baseline]
    gap: float
    timed_out: bool


class Search:
    """One search for a plan. `storage` fixes the parameters' layouts, which must meet the user's constraints."""

    def __init__(
        self,
        analysis: GraphAnalysis,
        options: Options,
        report: Callable[[str], None],
        storage: Mapping[str, Layout] | None = None,
    ) -> None:
        self._limits = ["constraints"] if options.constraints else []  # what an error blames beside the budget
        if storage is not None:
            options = dataclasses.replace(options, constraints=storage)
            self._limits = ["the layouts that the parameters have"]
        if options.reshard_after_forward is False:
            self._limits.append("reshard_after_forward=False")
        self._options, self._report = options, report
        report("enumerate")
        folding = Folding(analysis, options.fold)
        if (classes := len(set(folding.kind.values()))) > MOST_CLASSES:
            raise AutoshardError(
                f"The graph has {classes:,} different ops after folding repeated blocks, and the limit is "
                f"{MOST_CLASSES:,}. Shorten loops over time steps, or parallelize parts of the model separately."
            )
        self._space = Space(analysis, folding, options)
        self._parameter_bytes = sum(item.value.numel * item.dtype.itemsize for item in analysis.joint.parameters)
        self._pricing = Pricing(options, self._parameter_bytes, folding.largest_block_bytes())
        self._formulation = Formulation(self._space, self._pricing)
        self._masks = user_masks(self._space)
        self._check_storage()
        self._trials: dict[tuple[int, ...], tuple[Trial, bool]] = {}
        self._hints: list[list[int]] = []
        self._seconds_left = options.time_limit
        self._timed_out = False
        self._goal: int | None = None

    def _check_storage(self) -> None:
        sizes = {stored: self._formulation.stored_bytes(stored) for stored in self._formulation.parameters}
        for stored in sizes:
            if not self._masks[stored.use.variable].any():
                raise AutoshardError(
                    f"dtensor_params=True conflicts with the placement required of {stored.items[0].name}, which "
                    "Shard and Replicate cannot express. Change the constraints or the plan, or drop dtensor_params."
                )
        least = sum(size[self._masks[stored.use.variable]].min() for stored, size in sizes.items())
        if least > self._most_stored():
            free = sum(size.min() for size in sizes.values()) <= self._most_stored()
            cause = "constraints" if self._options.constraints else "dtensor_params"
            raise AutoshardError(
                f"param_fraction={self._options.param_fraction:g} "
                + (f"conflicts with {cause}" if free else f"cannot be met on the mesh {self._options.mesh}")
                + f": a rank must store at least {least / self._parameter_bytes + 5e-5:.4f} of the parameters. "
                + ("Raise it, or shard more." if free else "Raise it, or use more ranks.")
            )

    def _most_stored(self) -> float:
        fraction = self._options.param_fraction
        return float("inf") if fraction is None else fraction * self._parameter_bytes * (1 + 1e-12)

    def _problem(self, budget: float | None, cuts: list[MemoryCut], lean: bool = False) -> Problem:
        problem = self._formulation.problem(budget, cuts, lean)
        if self._options.param_fraction is not None:
            self._formulation.limit_parameters(problem, self._most_stored())
        return problem

    def _solve(self, problem: Problem, masks: Masks, least_seconds: float = 0.0) -> Solution | None:
        self._report("solve")
        seconds, began = max(self._seconds_left, least_seconds, 1e-6), time.monotonic()
        try:
            solution = solve(problem, time_limit=seconds, gap=GAP, hints=self._hints, allowed=masks)
        except Infeasible:
            return None
        except SolverTimeout:
            self._timed_out = True
            return None
        finally:
            self._seconds_left -= time.monotonic() - began
        self._timed_out |= solution.timed_out
        self._hints.append(solution.choices)
        return solution

    def _try(self, solution: Solution) -> tuple[Trial, bool]:
        """The trial, and whether it meets every limit."""
        if (key := tuple(solution.choices)) not in self._trials:
            self._report("simulate")
            trial = Trial(self._space, self._pricing, key)
            allowed = all(mask[key[variable]] for variable, mask in self._masks.items())
            fits = (
                trial.fit(self._options.memory_budget, self._goal)
                and trial.footprint.fixed["parameters"] <= self._most_stored()
            )
            self._trials[key] = trial, fits and allowed
        return self._trials[key]

    def run(self, with_baselines: bool = True) -> Found:
        budget = self._options.memory_budget
        baselines = {}
        for name, roles in baseline_roles(self._options.mesh).items():
            sets_goal = name == "FSDP" and self._options.fraction_alone
            if not (with_baselines or sets_goal):
                continue
            masks = baseline_masks(self._space, roles)
            if solution := self._solve(self._formulation.problem(None), masks, _BASELINE_SECONDS):
                trial, fits = self._try(solution)
                if with_baselines:
                    baselines[name] = Baseline(trial.step_time, trial.usage.peak, fits)
                if sets_goal:
                    self._goal = trial.sparing_peak() + self._granted(trial)
        cuts: list[MemoryCut] = []
        chosen, gap = [], 1.0
        for _ in range(_ROUNDS):
            problem = self._problem(budget if cuts or budget < self._formulation.most_memory() else None, cuts)
            if not (solution := self._solve(problem, self._masks, 0 if self._fitting() else _BASELINE_SECONDS)):
                break
            (trial, fits), gap = self._try(solution), solution.gap
            if fits:
                chosen.append(trial)
                break
            cuts.append(peak_as_cut(trial))
        if not chosen and not (self._timed_out and self._fitting()):
            smallest, gap = self._leanest()
            if not self._fitting():
                raise self._refusal(smallest)
        return Found(min(chosen + self._fitting(), key=lambda trial: trial.step_time), baselines, gap, self._timed_out)

    def _granted(self, fsdp: Trial) -> int:
        """The bytes beyond FSDP's that a loose `param_fraction` asks for, with their gradients and optimizer state."""
        extra = min(self._most_stored(), self._parameter_bytes) - _NEARLY_EVEN * fsdp.footprint.fixed["parameters"]
        return int(max(0, extra) * (2 + self._options.optimizer_state))

    def _fitting(self) -> list[Trial]:
        return [trial for trial, fits in self._trials.values() if fits]

    def _leanest(self) -> tuple[Trial, float]:
        """The plan with the least memory. The budget plays no part in finding it, so asking for its peak succeeds."""
        self._hints = []
        cuts: list[MemoryCut] = []
        found: list[tuple[Trial, float]] = []
        for _ in range(_ROUNDS - 1):
            goal = 0.9 * min((trial.leanest[1].peak for trial, _ in found), default=0)
            solution = self._solve(self._problem(goal, cuts, lean=True), self._masks, _BASELINE_SECONDS)
            if solution is None:
                break
            trial = self._try(solution)[0]
            if any(trial is earlier for earlier, _ in found):
                break
            found.append((trial, solution.gap))
            cuts.append(peak_as_cut(trial))
        if not found:
            raise AutoshardError("No plan was found within the time limit. Raise time_limit, or use fewer mesh axes.")
        return min(found, key=lambda pair: pair[0].leanest[1].peak)

    def _refusal(self, smallest: Trial) -> MemoryBudgetError:
        allowed = [
            trial
            for key, (trial, _) in self._trials.items()
            if all(mask[key[v]] for v, mask in self._masks.items())
            and trial.footprint.fixed["parameters"] <= self._most_stored()
        ]
        smallest = min([smallest, *allowed], key=lambda trial: trial.usage.peak)
        memory = smallest.footprint.by_kind(smallest.usage)
        return MemoryBudgetError(self._options.memory_budget, smallest.usage.peak, memory, self._limits)
