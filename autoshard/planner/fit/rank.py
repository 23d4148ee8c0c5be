"""Fits one rank's stages into a budget, which it shares out between saved tensors and what is held for the step."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from autoshard.lower.hoisting import hoist
from autoshard.lower.lowering import RankProgram
from autoshard.plan.decisions import Decisions
from autoshard.planner.fit.hoist import HoistedParams, hoist_candidates, hoist_within, take
from autoshard.planner.fit.recompute import RecomputeShares
from autoshard.planner.fit.stage import FitContext, RecomputeChoice, StageFitter
from autoshard.planner.simulate.rank import RankSimulation, ScheduleStates, footprints_of, peak_in_passes

# Hoisting policies: what takes no memory, also what fits beside all activations, or all that recomputing has room for.
FREE, SPARE, MOST = POLICIES = range(3)
_ROUNDS = 4


class RankFitter:
    """A rank fitter shares one rank's memory out between saved activations and hoisted weights and gradients.

    `states` are those of the rank's schedule, and `absent` the parameters that only other ranks hold. All ranks of one
    partition share `known`, which has what `StageFitter.fit` needs for each target.
    """

    def __init__(
        self,
        programs: Sequence[RankProgram],
        states: ScheduleStates,
        absent: Collection[int],
        decisions: Decisions,
        shared: FitContext,
        known: defaultdict[int, dict[int, RecomputeShares]],
    ) -> None:
        self._known = known
        self._programs, self._states, self._absent, self._shared = programs, states, absent, shared
        self._decisions, options = decisions, shared.pricing.options
        self._candidates = hoist_candidates(programs, options) if decisions.microbatches > 1 else []
        self._fitters = functools.cache(self._make_fitters)
        self._fit = functools.cache(self._fit_holding)
        self._bare = self._take(0)

    def _take(self, room: float) -> tuple[HoistedParams, ...]:
        return take(self._candidates, room, len(self._programs))

    def _make_fitters(self, held: tuple[HoistedParams, ...]) -> list[StageFitter]:
        decisions, options = self._decisions, self._shared.pricing.options
        programs = [hoist(program, *own) for program, own in zip(self._programs, held, strict=True)]
        footprints, fitters = footprints_of(programs, self._states, self._absent, decisions, options), []
        for program, footprint, own in zip(programs, footprints, held, strict=True):
            chosen = dataclasses.replace(decisions, gathered_once=list(own.gathered), reduced_once=list(own.reduced))
            fitters.append(StageFitter(program, footprint, chosen, self._shared))
        return fitters

    def _peak(self, choice: Callable[[StageFitter], RecomputeChoice]) -> int:
        """Return the peak of forward and backward before the graph passes, with nothing hoisted that takes memory."""
        usages = [choice(fitter).usage for fitter in self._fitters(self._bare)]
        return peak_in_passes(usages, self._states).bytes

    def peak(self, choice: Callable[[StageFitter], RecomputeChoice]) -> int:
        """Return the peak before the graph passes, including the optimizer's step, if each stage makes that choice."""
        return max(self._peak(choice), choice(self._fitters(self._bare)[0]).usage.optimizer)

    @property
    def fullest(self) -> StageFitter:
        return max(self._fitters(self._bare), key=lambda fitter: fitter.least_peak)

    def can_fit(self, target: int) -> bool:
        return self.peak(lambda fitter: fitter.fastest) <= target or self.peak(lambda fitter: fitter.leanest) <= target

    @functools.cached_property
    def leanest(self) -> RankSimulation:
        return RankSimulation([fitter.fit(0, {}) for fitter in self._fitters(self._bare)], self._states)

    def _room(self, target: int, policy: int) -> float:
        if policy == FREE or not any(candidate.bytes > 0 for candidate in self._candidates):
            return 0
        base = self._peak(lambda fitter: fitter.regathering if policy == SPARE else fitter.leanest)
        # Weights that are all held need no room in which to arrive.
        if base + sum(max(candidate.bytes, 0) for candidate in self._candidates) <= target:
            return target - base
        return target - base - self._shared.budget.in_flight

    def policies(self, target: int) -> list[int]:
        """List the hoisting policies that lead to different choices at this target."""
        return list({self._take(self._room(target, policy)): policy for policy in reversed(POLICIES)}.values())

    def fit(self, target: int, policy: int) -> RankSimulation:
        """Return a step with a peak of at most `target`, or else the one with the least memory."""
        if not self.can_fit(target):
            return self.leanest
        room, stages = self._room(target, policy), len(self._programs)
        held = hoist_within(self._candidates, room, stages, lambda held: self._fit(held, target).peak - target)
        step = self._fit(held, target)
        return step if step.peak <= target else self.leanest

    def _fit_holding(self, held: tuple[HoistedParams, ...], target: int) -> RankSimulation:
        aim, fitters = target, self._fitters(held)
        step = RankSimulation([fitter.fit(aim, self._known[target]) for fitter in fitters], self._states)
        for _ in range(_ROUNDS if len(fitters) > 1 else 0):
            if step.in_passes.bytes <= target or aim < min(fitter.least_peak for fitter in fitters):
                break
            aim -= step.in_passes.bytes - target + target // 200
            step = RankSimulation([fitter.fit(aim, self._known[target]) for fitter in fitters], self._states)
        return step
