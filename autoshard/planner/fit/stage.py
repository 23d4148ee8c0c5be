"""Fits one stage into a budget, by sharing the memory out between saved activations and the graph passes."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from autoshard.graph.ir import Unit
from autoshard.lower.calls import distinct_nodes
from autoshard.lower.local import LOAD, OFFLOAD, WEIGHT, buffer_bytes, is_call, is_comm
from autoshard.lower.lowering import RankProgram
from autoshard.passes.chunks import is_worth_hiding
from autoshard.plan.decisions import Decisions
from autoshard.planner.fit.budget import MemoryBudget
from autoshard.planner.fit.recompute import RecomputePlanner, RecomputeShares
from autoshard.planner.simulate.memory import Footprint, MemoryUsage
from autoshard.planner.simulate.stage import StageSimulation, run_passes, unscheduled
from autoshard.solve.folding import Folding
from autoshard.solve.pricing import Pricing
from autoshard.solve.saving import SavingSolver

_ROUNDS = 6  # of the search for how much can be saved
_CLOSE = 0.01  # a share of the budget, or of the step, that is not worth another try
_OVERLAPPING = 3  # times the largest collective of activations
_FULL_ENOUGH = 0.85
_GROWTH = 4  # of the room for buckets, from one try to the next


class RecomputeChoice(NamedTuple):
    """A recompute choice is a set of units that backward runs again, with its memory before the graph passes."""

    recomputed: frozenset[Unit]
    usage: MemoryUsage

    @property
    def saved_bytes(self) -> int:
        """On the device and on the host."""
        return self.usage.saved_bytes + sum(value.nbytes for value in self.usage.parts.offloaded)


class FitContext(NamedTuple):
    """A fit context holds what all fitters of one search share. `seconds` tells how long the next solve may take."""

    folding: Folding
    pricing: Pricing
    budget: MemoryBudget
    solver: SavingSolver
    seconds: Callable[[], float]


class StageFitter:
    """A stage fitter chooses one lowered stage's activation checkpointing, and its room for prefetches and buckets."""

    def __init__(self, program: RankProgram, footprint: Footprint, decisions: Decisions, shared: FitContext) -> None:
        folding, pricing, self._budget, solver, self._seconds = shared
        self._pricing = pricing
        self._program, self.footprint = program, footprint
        self._recomputer = RecomputePlanner(program, folding, pricing, solver)
        ops = list(distinct_nodes([*program.prologue.nodes, *program.forward, *program.backward]))
        targets = [node.target for node in ops if is_comm(node)] + [LOAD, OFFLOAD] * bool(program.offloaded_bytes)
        kinds = sorted({target[:2] for target in targets})
        self._decisions = dataclasses.replace(
            decisions,
            flattened=program.flattened,
            links=[pricing.bucket_policy(*kind) for kind in kinds],
        )
        self._gathers = [node for node in program.forward if is_comm(node) and node.note.stream == WEIGHT]
        links = {policy[:2]: policy for policy in self._decisions.links}
        hidden = [buffer_bytes(node) for node in ops if is_worth_hiding(node, links) and "overlap" in decisions.passes]
        # For prefetching and buckets, and for activations that are kept while others travel.
        self._room = (self._budget.in_flight if self._gathers else 0) + _OVERLAPPING * max(hidden, default=0)
        self._room += 2 * program.offloaded_bytes
        self._estimates: dict[frozenset[Unit], float] = {}  # of the time that each choice adds
        self._choice = functools.cache(self._count)

    def _count(self, recomputed: frozenset[Unit]) -> RecomputeChoice:
        return RecomputeChoice(recomputed, unscheduled(self._program, self.footprint, recomputed, self._pricing))

    @property
    def fastest(self) -> RecomputeChoice:
        return self._choice(self._recomputer.forced)

    @property
    def leanest(self) -> RecomputeChoice:
        """The choice that recomputes all that it can, unless that takes more memory."""
        return min(self.fastest, self._choice(self._recomputer.possible), key=lambda choice: choice.usage.peak)

    @property
    def regathering(self) -> RecomputeChoice:
        """The choice that gathers the weights again in backward as FSDP does, unless the user has said not to."""
        recomputer = self._recomputer
        return self._choice(recomputer.forced | (recomputer.weights & recomputer.possible))

    @property
    def least_peak(self) -> int:
        return self.leanest.usage.peak

    def fit(self, target: int, known: dict[int, RecomputeShares]) -> StageSimulation:
        """The fastest step with a peak of at most `target`, or else the leanest.

        `known` has what other stages of the graph recompute, by their numbers of blocks. That spares a search if it
        about fills the target here too.
        """
        blocks = sum(map(is_call, self._program.forward))
        if blocks in known and self.fastest.usage.peak > target:
            choice = self._choice(self._recomputer.like(known[blocks]))
            if _FULL_ENOUGH * target <= choice.usage.peak <= target - self._room:
                return self._simulate(choice, target)
        simulation = self._fit(target)
        if blocks and simulation.peak <= target:
            known[blocks] = self._recomputer.shares(frozenset(simulation.decisions.recomputed))
        return simulation

    def _fit(self, target: int) -> StageSimulation:
        room = self._room
        enough = sum(map(buffer_bytes, self._gathers)) if self._wants_buckets() else room
        if self.fastest.usage.peak + max(room, enough) <= target:
            return self._simulate(self.fastest, target)
        most_room = target - self.leanest.usage.peak
        if most_room < 0:
            return self._simulate(self.leanest, target)
        room = min(room, most_room)
        choice = self._under(target - room)
        best = self._simulate(choice, target)
        if room and self._gain(choice, room) > _CLOSE * best.step_time:
            tight = self._simulate(self._under(target), target)
            if tight.step_time < best.step_time:
                return tight
        while 0 < room < min(enough, most_room) and self._waits_for_weights(best):
            room = min(_GROWTH * max(room, target - choice.usage.peak), enough, most_room)
            choice = self._under(target - room)
            roomy = self._simulate(choice, target)
            if roomy.step_time >= best.step_time:
                break
            best = roomy
        return best

    def _wants_buckets(self) -> bool:
        """Whether most of what is gathered is small enough to go in buckets, which grow with the room for them."""
        small = 0
        for node in self._gathers if "bucket" in self._decisions.passes else ():
            if buffer_bytes(node) <= self._pricing.bucket_policy(*node.target[:2]).member_bytes:
                small += buffer_bytes(node)
        return 2 * small > sum(map(buffer_bytes, self._gathers))

    @staticmethod
    def _waits_for_weights(simulation: StageSimulation) -> bool:
        waits = sum(
            time for line in simulation.timelines for at, time in line.exposed.items() if line.ops[at][0].note.stream
        )
        return waits > 2 * _CLOSE * simulation.step_time

    def _gain(self, choice: RecomputeChoice, room: int) -> float:
        """The recomputation that saving so many more bytes is estimated to spare."""
        if choice.recomputed == self._recomputer.forced:
            return 0.0
        saved = choice.saved_bytes
        more = self._recomputer.within(saved + room / self.footprint.in_flight, self._seconds())
        less = self._estimates.get(choice.recomputed)
        if less is None:  # the leanest choice, which recomputes even what gains nothing
            return math.inf
        return less - more.time if more else 0.0

    def _simulate(self, choice: RecomputeChoice, target: int) -> StageSimulation:
        ordered = sorted(choice.recomputed, key=lambda unit: (unit[0], repr(unit[1])))
        cap = self._budget.cap(target, choice.usage.peak)
        fixed = self.footprint.beside_graphs + choice.usage.waiting
        decisions = dataclasses.replace(self._decisions, recomputed=ordered, memory_cap=cap, fixed_bytes=fixed)
        return run_passes(choice.usage, self.footprint, decisions, self._pricing)

    def _under(self, peak: int) -> RecomputeChoice:
        """Search for the most that can be saved for backward, between too much and the leanest choice."""
        usage, best = self.fastest.usage, self.leanest
        if usage.peak <= peak:
            return self.fastest
        low, high = best.saved_bytes, self.fastest.saved_bytes
        copies = self.footprint.in_flight
        allowed = high - int((usage.peak - peak + int(_CLOSE * peak / 2)) / copies)
        for _ in range(_ROUNDS):
            if not low < allowed < high:
                allowed = (low + high) // 2
            found = self._recomputer.within(allowed, self._seconds())
            if found is None:
                low = allowed
                continue
            choice, self._estimates[found.units] = self._choice(found.units), found.time
            if choice.usage.peak > peak:
                high = min(allowed, choice.saved_bytes)
                allowed = high - math.ceil((choice.usage.peak - peak) / copies)
                continue
            best, low = choice, allowed
            if peak - choice.usage.peak < _CLOSE * peak:
                break
            allowed += int((peak - choice.usage.peak) / copies)
        return best
