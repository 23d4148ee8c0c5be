"""Tries a solution of the ILP on a simulated rank: lowers it, fits it into the budget, schedules it and times it."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from autoshard.graph.ir import Node
from autoshard.graph.sizes import assumed
from autoshard.lower.local import WEIGHT, buffer_bytes, is_comm
from autoshard.lower.lowering import lower
from autoshard.lower.split import backward_for, split
from autoshard.plan.decisions import Decisions
from autoshard.planner.footprint import Footprint
from autoshard.planner.recompute import Recomputer
from autoshard.planner.timeline import Timeline, simulate
from autoshard.planner.usage import Usage
from autoshard.schedule.passes import schedule_backward, schedule_forward
from autoshard.solve.pricing import BLOCKS_IN_FLIGHT, Pricing
from autoshard.solve.space import Space

_FITTING_ROUNDS = 6


class _Plain(NamedTuple):
    """A step before the passes that recomputes `base` and, with it in `recomputed`, every weight."""

    base: set[int]
    recomputed: set[int]
    usage: Usage


def decide(space: Space, choices: Sequence[int]) -> Decisions:
    joint, strategies_of = space.analysis.joint, space.strategies_of
    position = {node: index for index, node in enumerate(joint.nodes)}
    entries = {value: index for index, value in enumerate(space.analysis.entries())}
    return Decisions(
        fingerprint=space.analysis.fingerprint,
        picks=[
            strategies_of[n].strategies[choices[strategies_of[n].variable]].picks if n in strategies_of else ()
            for n in joint.nodes
        ],
        storage=[space.stored[item].storage.at(choices) for item in joint.parameters],
        used_as=[space.stored[item].use.at(choices) for item in joint.parameters],
        shared_layouts=[
            (*((position[v.node], v.node.results.index(v)) if v.node else (-1, entries[v])), shared_layout.at(choices))
            for v, shared_layout in space.shared_layouts.items()
        ],
        passes=space.options.passes,
        sizes=assumed(),
        gloo=space.options.gloo,
        device_type=space.options.cost_model.device_type,
        fused=space.options.fused,
    )


class Trial:
    def __init__(self, space: Space, pricing: Pricing, choices: Sequence[int]) -> None:
        self.space, self.pricing, self.choices = space, pricing, choices
        self.options, self.analysis = options, analysis = space.options, space.analysis
        self.decisions = decide(space, choices)
        self.failed_passes: dict[str, str] = {}
        self.program = lower(analysis, options, self.decisions, pricing.flattens)
        self._recomputer = Recomputer(self.program, analysis, space.folding, pricing)
        self.footprint = Footprint(analysis, options, self.program, self.decisions.storage)
        self.decisions.fixed_bytes = self.footprint.fixed_bytes

    def _plain(self, recomputed: Collection[int]) -> Usage:
        parts = split(self.program, recomputed)
        backward = backward_for(parts, [output.expected for output in self.analysis.joint.outputs], self.space.mesh)
        return self.footprint.usage(parts, backward, (parts.forward, backward.graph))

    @functools.cached_property
    def leanest(self) -> tuple[set[int], Usage]:
        """With everything recomputed that can be, unless that makes it worse."""
        both = [
            (self._recomputer.possible, self._plain(self._recomputer.possible)),
            (self._recomputer.forced, self._fastest),
        ]
        return min(both[::-1], key=lambda pair: pair[1].peak)

    @functools.cached_property
    def _fastest(self) -> Usage:
        return self._plain(self._recomputer.forced)

    def fit(self, budget: int, goal: int | None) -> bool:
        """Choose what is recomputed, and run the passes. If it cannot fit, it is left as small as it can be.

        `goal` is a peak that is wanted but not required.
        """
        recomputer = self._recomputer
        kinds = {node.target[:2] for node in (*self.program.forward, *self.program.backward) if is_comm(node)}
        self.decisions.links = [self.pricing.link(*kind) for kind in sorted(kinds)]
        starts = (
            self._sparing_starts(budget, goal) if self.pricing.sparing else [(recomputer.forced, self._fastest, budget)]
        )
        fitting = [start for start in starts if start[1].peak <= budget]
        if not fitting:
            recomputed, usage = self._shrink(budget, starts[0][1]) if self.leanest[1].peak <= budget else self.leanest
            fitting = [(recomputed, usage, max(budget, usage.peak))]
        outcomes = [self._schedule(*start) for start in fitting]
        self.decisions, self.usage, self.timelines = min(outcomes, key=lambda outcome: outcome[2][1].end)
        stepped = self.footprint.trained if self.usage.backward.targets else []
        self.optimizer_time = sum(self.pricing.optimizer_step(value.numel, value.dtype) for value in stepped)
        self.step_time = self.timelines[1].end + self.optimizer_time
        return self.usage.peak <= budget

    def _schedule(
        self, recomputed: set[int], plain: Usage, cap: int
    ) -> tuple[Decisions, Usage, tuple[Timeline, Timeline]]:
        decisions = dataclasses.replace(self.decisions, recomputed=sorted(recomputed), memory_cap=cap)
        first = schedule_forward(plain.parts, decisions, self.space.mesh)
        second = schedule_backward(plain.parts, plain.backward, decisions, self.space.mesh)
        graphs = first.graph, second.graph
        self.failed_passes |= first.failed | second.failed
        forward = simulate(graphs[0], self.analysis, self.pricing)
        timelines = forward, simulate(graphs[1], self.analysis, self.pricing, forward.end)
        return decisions, self.footprint.usage(plain.parts, plain.backward, graphs), timelines

    def sparing_peak(self) -> int:
        """The peak if all weights are gathered again, with as many in flight as under FSDP."""
        return self._only_regathering.usage.peak + self._allowance()

    @functools.cached_property
    def _only_regathering(self) -> _Plain:
        return self._regathering(self._recomputer.forced)

    def _regathering(self, base: set[int]) -> _Plain:
        recomputed = base | (self._recomputer.weights & self._recomputer.possible)
        return _Plain(base, recomputed, self._plain(recomputed))

    def _sparing_starts(self, budget: int, goal: int | None) -> list[tuple[set[int], Usage, int]]:
        """What to recompute, its memory and the cap, if weights are kept only where that does not raise the peak."""
        recomputer, allowance = self._recomputer, self._allowance()
        # Where gathers are small, recomputing activations can pay, by making room for larger buckets.
        small = 2 * self._bucketable_bytes() > sum(map(buffer_bytes, self._gathers()))
        plains = [self._only_regathering]
        over = goal is not None and plains[0].usage.peak > goal
        extras = [recomputer.cheap, recomputer.local] if small else [recomputer.cheap] * over
        extras += [recomputer.cheap | recomputer.moves] * (over and bool(recomputer.moves))
        plains += [self._regathering(recomputer.forced | extra) for extra in extras]
        if goal is not None and (under := [plain for plain in plains if plain.usage.peak <= goal]):
            plains, budget = under, min(budget, goal)
        starts = []
        for base, recomputed, usage in plains:
            cap = min(budget, usage.peak + allowance)
            starts.append((*(self._keep_last_weights(base, usage, cap) if recomputed != base else (base, usage)), cap))
        return starts

    def _bucketable_bytes(self) -> int:
        sizes = [(buffer_bytes(node), self.pricing.link(*node.target[:2])) for node in self._gathers()]
        return sum(size for size, link in sizes if size <= link.member_bytes and "bucket" in self.options.passes)

    def _gathers(self) -> list[Node]:
        return [node for node in self.program.forward if is_comm(node) and node.note.stream == WEIGHT]

    def _allowance(self) -> int:
        """What FSDP has in flight, less what this plan has spent on storing more than an even share."""
        blocks: Counter[object] = Counter()
        for node in self._gathers():
            blocks[self.space.folding.place.get(node.note.node)] += buffer_bytes(node)
        even = sum(i.value.numel * i.dtype.itemsize for i in self.analysis.joint.parameters) / math.prod(
            self.space.mesh
        )
        spent = (self.footprint.fixed["parameters"] - even) * (2 + self.options.optimizer_state)
        return int(max(0, BLOCKS_IN_FLIGHT * max(blocks.values(), default=0) - spent))

    def _keep_last_weights(self, base: set[int], plain: Usage, cap: int) -> tuple[set[int], Usage]:
        """Keep the weights that backward needs first, as far as that leaves room for a bucket where it begins."""
        groups = self._recomputer.gathers()
        bucket = max((link.bucket_bytes for link in self.decisions.links), default=0)
        most = cap - min(self._bucketable_bytes(), bucket, cap - int(plain.curves[0].max()))

        @functools.cache
        def regathering(count: int) -> tuple[set[int], Usage]:
            recomputed = base.union(*groups[:count])
            return recomputed, self._plain(recomputed) if count < len(groups) else plain

        def fits(count: int) -> bool:
            usage = regathering(count)[1]
            return usage.peak <= cap and usage.curves[0].max() <= most

        return regathering(bisect.bisect_left(range(len(groups)), True, key=fits))

    def _shrink(self, budget: int, usage: Usage) -> tuple[set[int], Usage]:
        """Search for the most that can be saved for backward, between too much and the leanest choice."""
        best = self.leanest
        low, high = best[1].saved_bytes, self._fastest.saved_bytes
        allowed = usage.saved_bytes - (usage.peak - budget)
        for _ in range(_FITTING_ROUNDS):
            allowed = allowed if low < allowed < high else (low + high) // 2
            recomputed = self._recomputer.within(allowed)
            if recomputed is None:
                low = allowed
                continue
            usage = self._plain(recomputed)
            if usage.peak > budget:
                high = min(allowed, usage.saved_bytes)
                allowed = high - (usage.peak - budget)
                continue
            best, low = (recomputed, usage), allowed
            if budget - usage.peak < 0.01 * budget:
                break
            allowed += budget - usage.peak
        return best
