"""Fits one rank's stages into a budget, which it shares out between saved tensors and what is held for the step."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from autoshard.lower.hoisting import hoist
from autoshard.lower.lowering import RankProgram
from autoshard.plan.decisions import Decisions
from autoshard.planner.fit.hoist import HoistedParams, hoist_within, offers_of, take
from autoshard.planner.fit.recompute import Shares
from autoshard.planner.fit.stage import FitContext, Fitter, RecomputeChoice
from autoshard.planner.simulate.rank import RankStep, States, footprints_of, peak_in_passes

# What is held: what takes no memory, also what fits beside all activations, or all that recomputing makes room for.
FREE, SPARE, MOST = POLICIES = range(3)
_ROUNDS = 4


class RankFitter:
    """`states` are the moments of the rank's schedule, and `absent` the parameters that only other ranks hold.

    All ranks of one cut have the same `known`, which has what `Fitter.fit` needs for each target.
    """

    def __init__(
        self,
        programs: Sequence[RankProgram],
        states: States,
        absent: Collection[int],
        decisions: Decisions,
        shared: FitContext,
        known: defaultdict[int, dict[int, Shares]],
    ) -> None:
        self._known = known
        self._programs, self._states, self._absent, self._shared = programs, states, absent, shared
        self._decisions, options = decisions, shared.pricing.options
        self._offers = offers_of(programs, options) if decisions.microbatches > 1 else []
        self._fitters = functools.cache(self._make_fitters)
        self._fit = functools.cache(self._fit_holding)
        self._bare = self._take(0)

    def _take(self, room: float) -> tuple[HoistedParams, ...]:
        return take(self._offers, room, len(self._programs))

    def _make_fitters(self, held: tuple[HoistedParams, ...]) -> list[Fitter]:
        decisions, options = self._decisions, self._shared.pricing.options
        programs = [hoist(program, *own) for program, own in zip(self._programs, held, strict=True)]
        footprints, fitters = footprints_of(programs, self._states, self._absent, decisions, options), []
        for program, footprint, own in zip(programs, footprints, held, strict=True):
            chosen = dataclasses.replace(decisions, gathered_once=list(own.gathered), reduced_once=list(own.reduced))
            fitters.append(Fitter(program, footprint, chosen, self._shared))
        return fitters

    def _peak(self, saving: Callable[[Fitter], RecomputeChoice]) -> int:
        """Before the passes, with nothing held that takes memory."""
        usages = [saving(fitter).usage for fitter in self._fitters(self._bare)]
        return peak_in_passes(usages, self._states).bytes

    def peak(self, saving: Callable[[Fitter], RecomputeChoice]) -> int:
        """The same, with the optimizer's step."""
        return max(self._peak(saving), saving(self._fitters(self._bare)[0]).usage.optimizer)

    @property
    def fullest(self) -> Fitter:
        return max(self._fitters(self._bare), key=lambda fitter: fitter.least_peak)

    def can_fit(self, target: int) -> bool:
        return self.peak(lambda fitter: fitter.fastest) <= target or self.peak(lambda fitter: fitter.leanest) <= target

    @functools.cached_property
    def leanest(self) -> RankStep:
        return RankStep([fitter.fit(0, {}) for fitter in self._fitters(self._bare)], self._states)

    def _room(self, target: int, policy: int) -> float:
        if policy == FREE or not any(offer.bytes > 0 for offer in self._offers):
            return 0
        base = self._peak(lambda fitter: fitter.regathering if policy == SPARE else fitter.leanest)
        # Weights that are all held need no room in which to arrive.
        if base + sum(max(offer.bytes, 0) for offer in self._offers) <= target:
            return target - base
        return target - base - self._shared.budget.in_flight

    def policies(self, target: int) -> list[int]:
        """Those that hold different things."""
        return list({self._take(self._room(target, policy)): policy for policy in reversed(POLICIES)}.values())

    def fit(self, target: int, policy: int) -> RankStep:
        """With a peak of at most `target`, or else the leanest."""
        if not self.can_fit(target):
            return self.leanest
        room, stages = self._room(target, policy), len(self._programs)
        held = hoist_within(self._offers, room, stages, lambda held: self._fit(held, target).peak - target)
        step = self._fit(held, target)
        return step if step.peak <= target else self.leanest

    def _fit_holding(self, held: tuple[HoistedParams, ...], target: int) -> RankStep:
        aim, fitters = target, self._fitters(held)
        step = RankStep([fitter.fit(aim, self._known[target]) for fitter in fitters], self._states)
        for _ in range(_ROUNDS if len(fitters) > 1 else 0):
            if step.in_passes.bytes <= target or aim < min(fitter.least_peak for fitter in fitters):
                break
            aim -= step.in_passes.bytes - target + target // 200
            step = RankStep([fitter.fit(aim, self._known[target]) for fitter in fitters], self._states)
        return step
