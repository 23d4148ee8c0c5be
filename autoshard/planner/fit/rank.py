"""Fits one rank's stages into a budget, which it shares out between saved tensors and what is held for the step."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence

from autoshard.lower.backward import backward_for
from autoshard.lower.hoisting import hoist
from autoshard.lower.lowering import RankProgram
from autoshard.lower.split import split
from autoshard.plan.decisions import Decisions
from autoshard.planner.fit.hoist import HoistedParams, offers_of, take
from autoshard.planner.fit.recompute import Shares
from autoshard.planner.fit.stage import FitContext, Fitter, RecomputeChoice
from autoshard.planner.simulate.memory import Footprint
from autoshard.planner.simulate.rank import InFlight, RankStep, peak_in_passes, residents_of

# What is held: what takes no memory, also what fits beside all activations, or all that recomputing makes room for.
FREE, SPARE, MOST = POLICIES = range(3)
_ROUNDS = 4


class RankFitter:
    """`states` are the moments of the rank's schedule, and `absent` the parameters that only other ranks hold.

    All ranks of one cut have the same `known`, for `Fitter.fit`.
    """

    def __init__(
        self,
        programs: Sequence[RankProgram],
        states: Sequence[tuple[int, bool, InFlight]],
        absent: Collection[int],
        decisions: Decisions,
        shared: FitContext,
        known: dict[int, Shares],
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
        analysis, parts = programs[0].analysis, [split(program, ()) for program in programs]
        expected = [output.expected for output in analysis.joint.outputs]
        residents = residents_of(programs, [backward_for(p, expected, options.mesh) for p in parts], self._absent)
        saved, fitters = [max(part.saved_bytes, 1) for part in parts], []
        for number, (program, own) in enumerate(zip(programs, held, strict=True)):
            # The other stages are taken to recompute the same share as this one.
            counts = [counts for stage, _, counts in self._states if stage == number]
            waiting = max(sum(n * size for n, size in zip(row, saved, strict=True)) for row in counts)
            beside = residents._replace(in_flight=1 + waiting / saved[number])
            footprint = Footprint(analysis, options, program, decisions.storage, beside)
            chosen = dataclasses.replace(decisions, gathered_once=list(own.gathered), reduced_once=list(own.reduced))
            fitters.append(Fitter(program, footprint, chosen, self._shared))
        return fitters

    def _peak(self, saving: Callable[[Fitter], RecomputeChoice]) -> int:
        """Before the passes, with nothing held that takes memory."""
        usages = [saving(fitter).usage for fitter in self._fitters(self._bare)]
        return peak_in_passes(usages, self._states).bytes

    @property
    def fsdp_peak(self) -> int:
        return max(self._peak(lambda fitter: fitter.regathering), self.fullest.fastest.usage.optimizer)

    @property
    def fullest(self) -> Fitter:
        return max(self._fitters(self._bare), key=lambda fitter: fitter.least_peak)

    def can_fit(self, target: int) -> bool:
        return max(self._peak(lambda fitter: fitter.leanest), self.fullest.fastest.usage.optimizer) <= target

    @functools.cached_property
    def leanest(self) -> RankStep:
        return RankStep([fitter.fit(0) for fitter in self._fitters(self._bare)], self._states)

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
        room = self._room(target, policy)
        for _ in range(_ROUNDS):
            step = self._fit(self._take(room), target)
            if step.peak <= target:
                return step
            if self._take(room) == self._bare:
                return self.leanest
            room = min(room, sum(max(offer.bytes, 0) for offer in self._offers)) - 2 * (step.peak - target)
        return self.fit(target, FREE)

    def _fit_holding(self, held: tuple[HoistedParams, ...], target: int) -> RankStep:
        aim, fitters = target, self._fitters(held)
        step = RankStep([fitter.fit(aim, self._known) for fitter in fitters], self._states)
        for _ in range(_ROUNDS if len(fitters) > 1 else 0):
            if step.in_passes.bytes <= target or aim < min(fitter.least_peak for fitter in fitters):
                break
            aim -= step.in_passes.bytes - target + target // 200
            step = RankStep([fitter.fit(aim, self._known) for fitter in fitters], self._states)
        return step
