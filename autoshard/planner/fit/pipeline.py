"""Cuts one set of placements into stages, and fits every rank of the pipeline into the budget."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from autoshard.errors import AutoshardError
from autoshard.graph.ir import Node, Value
from autoshard.graph.joint import Stage
from autoshard.graph.layout import local_numel
from autoshard.lower.lowering import Lowering
from autoshard.partition.balance import StageBalancer
from autoshard.partition.stages import stages_of
from autoshard.plan.decisions import Decisions
from autoshard.plan.pipeline import StageTimes, end_of, simulate_schedule
from autoshard.planner.fit.rank import SPARE, RankFitter
from autoshard.planner.fit.recompute import RecomputeShares
from autoshard.planner.fit.stage import FitContext, StageFitter
from autoshard.planner.simulate.pipeline import Holders, PipelineSimulation, absent_from, holders_of, states_of
from autoshard.planner.simulate.rank import RankSimulation
from autoshard.rules.analysis import GraphAnalysis

_MOST_STAGES = 8  # on one rank
_WORTH_CHANGING = 0.02  # the share of the step that more stages, another cut or another schedule must save
_UNEVEN = 1.05  # the ratio of two ranks' slowness from which the stages are cut again
_RECUTS = 6


class _Partition(NamedTuple):
    """A partition is one way to cut the graph into stages. A rank's are lowered when its fitter is first asked for."""

    stages: list[Stage]
    holders: Holders
    fitter: Callable[[int], RankFitter]


class PipelineFitter:
    """A pipeline fitter turns one solution of the ILP into stages, and fits every rank into the budget.

    A plain call is one microbatch in a single stage. `holders` binds the parameters to their ranks.
    """

    def __init__(
        self, analysis: GraphAnalysis, decisions: Decisions, shared: FitContext, holders: Holders | None
    ) -> None:
        self._analysis, self._shared, self._bound = analysis, shared, holders
        self._decisions = decisions
        self._pricing, self._options = shared.pricing, shared.pricing.options
        self._ranks, self._microbatches = self._options.pipeline_ranks, decisions.microbatches
        self._lowering = Lowering(analysis, self._options, decisions, shared.pricing.flattens)
        self._cut = functools.cache(self._make_cut)
        self._op_times: dict[object, float] = {}

    def _seconds(self, node: Node) -> float:
        analysis, choices = self._analysis, self._lowering.choices
        if (key := (analysis.signature[node], choices.picks[node])) not in self._op_times:
            self._op_times[key] = self._pricing.op(
                node, analysis.rules[node], choices.flops[node], choices.strategy(node)
            )
        return self._op_times[key]

    def _transfer(self, value: Value) -> float:
        numel = local_numel(value.shape, self._lowering.choices.resting(value), self._options.mesh)
        return self._pricing.transfer(numel * value.dtype.itemsize)

    @functools.cached_property
    def _balancer(self) -> StageBalancer:
        pairs = zip(self._analysis.joint.parameters, self._lowering.inputs, strict=False)
        copies = 1 + self._options.optimizer_state
        state = {item.name: int(local.nbytes * (1 + copies * item.requires_grad)) for item, local in pairs}
        return StageBalancer(self._analysis, self._seconds, self._transfer, state)

    @functools.cached_property
    def _even_cuts(self) -> list[tuple[int, ...]]:
        """The partition with the shortest estimated step, then the one with the fewest stages, which holds least."""
        if self._ranks == 1:
            return [(0,)]
        ranks, balancer, found = self._ranks, self._balancer, list[tuple[float, tuple[int, ...]]]()
        for each in range(1, _MOST_STAGES + 1):
            if found and (self._microbatches % ranks or each * ranks > balancer.parts):
                break
            if starts := balancer.cut(each * ranks, [1] * ranks, [math.inf] * ranks, self._bound):
                times = [StageTimes((t / 3, 2 * t / 3), (0, 0)) for t in balancer.times(starts, with_transfers=True)]
                end = end_of(simulate_schedule(times, [0] * ranks, self._microbatches, self._options.whole_step))
                if not found or end < (1 - _WORTH_CHANGING) * found[-1][0]:
                    found.append((end, tuple(starts)))
        if not found:
            raise _out_of_order()
        return list(dict.fromkeys([found[-1][1], found[0][1]]))

    def _make_cut(self, starts: tuple[int, ...], splits_backward: bool) -> _Partition:
        decisions = dataclasses.replace(self._decisions, splits_backward=splits_backward)
        stages = stages_of(self._analysis, starts)
        holders = holders_of(self._analysis, stages, self._ranks)
        if self._bound is not None:
            for number, stage in enumerate(stages):
                names = [item.name for item in stage.reads if item.kind == "parameter"]
                if any(number % self._ranks not in self._bound[name] for name in names):
                    raise _out_of_order()
            holders = {name: self._bound[name] for name in holders}
        known = defaultdict[int, dict[int, RecomputeShares]](dict)

        @functools.cache
        def fitter(rank: int) -> RankFitter:
            programs = [self._lowering.stage(stage) for stage in stages[rank :: self._ranks]]
            programs = [dataclasses.replace(program, splits_backward=splits_backward) for program in programs]
            states = states_of(rank, len(stages), decisions, self._options)
            return RankFitter(programs, states, absent_from(rank, holders), decisions, self._shared, known)

        return _Partition(stages, holders, fitter)

    @property
    def _with_fewest_stages(self) -> list[RankFitter]:
        return list(map(self._cut(self._even_cuts[-1], False).fitter, range(self._ranks)))

    @functools.cached_property
    def least_peak(self) -> int:
        return max(rank.peak(lambda fitter: fitter.leanest) for rank in self._with_fewest_stages)

    @property
    def fsdp_peak(self) -> int:
        return max(rank.peak(lambda fitter: fitter.regathering) for rank in self._with_fewest_stages)

    @property
    def fullest(self) -> StageFitter:
        """The fitter of the stage that needs the most memory."""
        return max((fitter.fullest for fitter in self._with_fewest_stages), key=lambda fitter: fitter.least_peak)

    def estimate_time(self, target: int) -> float:
        """Estimate the step time of `fit` from the first rank alone. It is infinite if that rank does not fit."""
        return min(self._estimate_time(starts, target) for starts in self._worth_trying(target))

    def _estimate_time(self, starts: tuple[int, ...], target: int) -> float:
        first = self._first_rank(starts, target)
        if first.peak > target:
            return math.inf
        turn = sum(sum(times.compute) for times in first.times) / len(first.times)
        return first.busy_time + (self._ranks - 1) * turn + first.stages[0].optimizer_time

    def _first_rank(self, starts: tuple[int, ...], target: int) -> RankSimulation:
        fitter = self._cut(starts, False).fitter(0)
        return fitter.fit(target, _best_policy(fitter, target))

    def _worth_trying(self, target: int) -> list[tuple[int, ...]]:
        """Fewer stages only save memory, so that partition is left out if the first rank has room to spare."""
        first = self._first_rank(self._even_cuts[0], target)
        is_roomy = first.peak <= target and not any(stage.decisions.recomputed for stage in first.stages)
        return self._even_cuts[: 1 if is_roomy else None]

    def fit(self, target: int) -> PipelineSimulation:
        """The fastest step with a peak of at most `target`, or else the leanest."""
        promising = sorted(self._worth_trying(target), key=lambda starts: self._estimate_time(starts, target))
        tried: list[PipelineSimulation] = []
        for starts in dict.fromkeys([*promising, *self._even_cuts]):
            tried += self._balanced(starts, target)
            if fitting := [step for step in tried if step.peak <= target]:
                return min(fitting, key=lambda step: step.step_time)
        return min(tried, key=lambda step: step.peak)

    def with_zero_bubble(self, step: PipelineSimulation, target: int) -> PipelineSimulation:
        """Return the same stages under a zero-bubble schedule if that fits and is faster, and otherwise `step`."""
        is_ours = step.decisions.blocks == self._decisions.blocks
        if self._ranks == 1 or not self._options.whole_step or self._decisions.offloaded_bytes or not is_ours:
            return step
        halved = [own._replace(compute=(own.compute[0], *[own.compute[1] / 2] * 2)) for own in step.times]
        now, at_best = (simulate_schedule(t, [0] * self._ranks, self._microbatches) for t in (step.times, halved))
        if end_of(now) - end_of(at_best) < _WORTH_CHANGING * step.step_time:
            return step
        split = self._fit_cut(tuple(step.starts), target, splits_backward=True)
        return split if split.peak <= target and split.step_time < (1 - _WORTH_CHANGING) * step.step_time else step

    def _balanced(self, starts: tuple[int, ...], target: int) -> list[PipelineSimulation]:
        """That cut, and others with less on a rank that has turned out too full, or slower than was thought."""
        tried, room = [self._fit_cut(starts, target)], [math.inf] * self._ranks
        for _ in range(_RECUTS if self._ranks > 1 else 0):
            step, balancer = tried[-1], self._balancer
            times, sizes = balancer.times(step.starts), balancer.sizes(step.starts)
            slowness, is_full = [], [rank.peak > target for rank in step.ranks]
            for number, rank in enumerate(step.ranks):
                slowness.append(max(rank.busy_time, 1e-12) / max(sum(times[number :: self._ranks]), 1e-12))
                if is_full[number]:
                    room[number] = max(sizes[number :: self._ranks]) - 1
            if all(is_full) or not (any(is_full) or (len(tried) == 1 and max(slowness) > _UNEVEN * min(slowness))):
                break
            again = balancer.cut(len(starts), [s / max(slowness) for s in slowness], room, self._bound)
            if again is None or any(again == list(earlier.starts) for earlier in tried):
                break
            gain = _slowest(balancer.times(again), slowness) / _slowest(times, slowness)
            if not any(is_full) and gain > 1 - _WORTH_CHANGING:
                break
            tried.append(self._fit_cut(tuple(again), target))
        return tried

    def _fit_cut(self, starts: tuple[int, ...], target: int, splits_backward: bool = False) -> PipelineSimulation:
        """Fit all ranks. The first has the most microbatches in flight, so it chooses the hoisting policy for all."""
        stages, holders, fitter = self._cut(starts, splits_backward)
        fitters = list(map(fitter, range(self._ranks)))
        if not all(own.can_fit(target) for own in fitters):
            return PipelineSimulation([own.leanest for own in fitters], stages, starts, holders)
        policy = _best_policy(fitters[0], target)
        return PipelineSimulation([own.fit(target, policy) for own in fitters], stages, starts, holders)


def _slowest(times: Sequence[float], slowness: Sequence[float]) -> float:
    return max(factor * sum(times[rank :: len(slowness)]) for rank, factor in enumerate(slowness))


def _best_policy(fitter: RankFitter, target: int) -> int:
    policies = fitter.policies(target)
    if len(policies) == 1:
        return max(policies[0], SPARE)  # the other ranks may have room to spare
    steps = {policy: fitter.fit(target, policy) for policy in policies}
    return min(steps, key=lambda policy: (steps[policy].peak > target, steps[policy].busy_time))


def _out_of_order() -> AutoshardError:
    return AutoshardError(
        "This call reads the parameters in another order than the stages hold them. Pass such a call as "
        "example_inputs to auto_parallelize, or run it inside `with model.unsharded():`."
    )
