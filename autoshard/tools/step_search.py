"""Plans a global batch on the meshes that are likely to be fastest, with pipelines and microbatches, from one trace."""

from __future__ import annotations

import dataclasses
import math
import statistics
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autoshard.api import trace_for_planning, warn_of
from autoshard.capture.call import flatten_call, show_arguments
from autoshard.capture.tree import unflatten
from autoshard.errors import AutoshardError, MemoryBudgetError
from autoshard.partition.microbatch import counts_for
from autoshard.plan.record import THREE_DIMENSIONAL, Baseline
from autoshard.planner.progress import Progress
from autoshard.report.plan import Plan

_CLOSE = 1.12  # meshes whose estimates are within this factor of the best are planned
_MOST_PLANNED = 4
_PATIENCE = 1.5  # times `time_limit`, by which the last plan should be finished
_REFINED = 3  # so many of the best meshes are planned with the next smaller and larger counts of microbatches too
_MOST_POSITION_RANKS = 16


class Degrees(NamedTuple):
    """A mesh, by how many ranks it has along each kind of axis. Rows differ along dp and ep."""

    pp: int
    dp: int
    cp: int = 1
    tp: int = 1
    ep: int = 1

    @property
    def mesh(self) -> dict[str, int]:
        return {name: ranks for name, ranks in self._asdict().items() if ranks > 1 or name == "dp"}

    @property
    def options(self) -> dict[str, Any]:
        axes = tuple(name for name in self.mesh if name in ("dp", "ep"))
        return {"batch_axes": axes, "pipeline_axis": "pp" if self.pp > 1 else None}


class Attempt(NamedTuple):
    """A mesh that was planned."""

    degrees: Degrees
    rows: int  # per rank
    plan: Plan | None
    refusal: AutoshardError | None


def _divisors(number: int, most: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, most) + 1) if not number % divisor]


def with_rows(tensor: Tensor, given: int, rows: int) -> Tensor:
    if tensor.shape[:1] != (given,) or rows == given:
        return tensor
    return torch.empty(rows, *tensor.shape[1:], dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad)


class StepSearch:
    """The examples have `given` rows. Estimates choose the meshes to plan, as many as there is time for."""

    def __init__(
        self,
        model: nn.Module,
        devices: int,
        examples: tuple[Any, Any],
        given: int,
        total: int,
        options: Mapping[str, Any],
    ) -> None:
        self._start, self._devices, self._given, self._total = time.monotonic(), devices, given, total
        self._structure, self._tensors = flatten_call(*examples)
        self._durations: list[float] = []
        self._node_size = options["cost_model"].node_size
        args, kwargs = unflatten(self._structure, self._with_rows(total))
        with Progress() as progress:
            whole_call = {**options, "batch_axes": ()}
            self._traced = trace_for_planning(model, (devices,), args, kwargs, whole_call, progress, whole_step=True)
            progress("")
        self._trace_time = progress.timings["trace"]

    def _with_rows(self, rows: int) -> list[Tensor]:
        return [with_rows(tensor, self._given, rows) for tensor in self._tensors]

    def _meshes(self) -> Iterator[Degrees]:
        """Tensor parallelism stays within a node. Positions are split only if the batch has a second dimension."""
        devices, graphs = self._devices, self._traced.graphs
        has_positions = any(tensor.ndim > 1 for tensor in self._tensors)
        inside = [
            n for n in _divisors(devices, self._node_size) if devices <= self._node_size or not self._node_size % n
        ]
        for pp in _divisors(devices, graphs.estimator.blocks):
            for tp in (ranks for ranks in inside if not devices // pp % ranks):
                for cp in _divisors(devices // pp // tp, _MOST_POSITION_RANKS if has_positions and tp > 1 else 1):
                    yield Degrees(pp, devices // pp // tp // cp, cp, tp)
                if graphs.whole[0].expert_weights and 1 < tp < devices // pp:
                    yield Degrees(pp, devices // pp // tp, ep=tp)

    def _rows(self, degrees: Degrees) -> int:
        return self._total // (degrees.dp * degrees.ep)

    def _estimates(self) -> dict[Degrees, list[tuple[float, int]]]:
        """For each mesh whose ranks can share the batch out, the time at each count of microbatches, the least first.

        An axis for experts is left out where it gains nothing, unless it fills a node.
        """
        graphs, found = self._traced.graphs, dict[Degrees, list[tuple[float, int]]]()
        for degrees in self._meshes():
            if self._total % (degrees.dp * degrees.ep):
                continue
            options = self._traced.options_on(degrees.mesh, degrees.options)
            counts = counts_for(self._rows(degrees), options)
            if options.microbatches is None and not graphs.can_be_cut:
                counts = [1]
            times = sorted(((graphs.estimator.step_time(options, n), n) for n in counts), key=lambda t: (t[0], -t[1]))
            flat = found.get(Degrees(degrees.pp, degrees.dp * degrees.ep), [(math.inf, 0)])
            if degrees.ep in (1, self._node_size) or times[0][0] < flat[0][0]:
                found[degrees] = times
        return found

    def _shortlist(self, estimates: Mapping[Degrees, float]) -> tuple[list[Degrees], list[Degrees]]:
        """The meshes that are always planned, and those that are if there is time."""
        ranked = sorted(estimates, key=lambda d: (estimates[d], -d.pp * d.tp * d.cp, -d.tp))
        fitting = [degrees for degrees in ranked if estimates[degrees] < math.inf]
        close = [degrees for degrees in fitting if estimates[degrees] <= _CLOSE * estimates[ranked[0]]]
        # An expert would fill a node with tensor parallelism, and take as few stages as fit.
        experts = [degrees for degrees in fitting if degrees.pp > 1 and degrees.tp > 1 and degrees.cp == 1]
        expert = sorted(experts, key=lambda d: (-d.tp, estimates[d]))[:1]
        each_kind = [next((d for d in fitting if (d.pp > 1) == kind), ranked[0]) for kind in (False, True)]
        return list(dict.fromkeys([ranked[0], *expert])), [*close[1:2], *each_kind, *close, *ranked]

    def run(self) -> list[Attempt]:
        by_count = self._estimates()
        estimates = {degrees: times[0][0] for degrees, times in by_count.items()}
        if not estimates:
            least = self._devices // math.gcd(self._devices, self._node_size)
            raise AutoshardError(
                f"A global batch of {self._total} cannot be shared out over {self._devices} devices in nodes of "
                f"{self._node_size}, with any pipeline. Use a multiple of {least}."
            )
        always, others = self._shortlist(estimates)
        attempts = {degrees: self._attempt(degrees, by_count[degrees][0][1]) for degrees in always}
        for degrees in others:
            planned = [estimates[item.degrees] for item in attempts.values() if item.plan]
            is_hopeless = bool(planned) and estimates[degrees] > _CLOSE * min(planned) and degrees not in others[:3]
            if len(attempts) == _MOST_PLANNED or (planned and not self._has_time()):
                break
            if degrees not in attempts and not is_hopeless:
                attempts[degrees] = self._attempt(degrees, by_count[degrees][0][1])
        for best in sorted(attempts.values(), key=_step_time)[:_REFINED]:
            times, degrees = by_count[best.degrees], best.degrees
            counts = sorted(count for _, count in times)
            position = counts.index(times[0][1])
            beside = [(t, count) for t, count in times[1:] if abs(counts.index(count) - position) == 1]
            for estimate, count in beside:
                if attempts[degrees].plan is None or (estimate <= _CLOSE * times[0][0] and self._has_time()):
                    attempts[degrees] = min(attempts[degrees], self._attempt(degrees, count), key=_step_time)
        warn_of(self._traced)
        return _with_expert_baseline(list(attempts.values()), always[-1])

    def _has_time(self) -> bool:
        """For one more plan."""
        end = time.monotonic() + statistics.mean(self._durations)
        return end - self._start < _PATIENCE * self._traced.options.time_limit

    def _attempt(self, degrees: Degrees, microbatches: int) -> Attempt:
        start = time.monotonic()
        attempt = self._plan(degrees, microbatches)
        self._durations.append(time.monotonic() - start)
        return attempt

    def _plan(self, degrees: Degrees, microbatches: int) -> Attempt:
        rows = self._rows(degrees)
        inputs = tuple(show_arguments(self._structure, self._with_rows(rows)))
        planner = self._traced.on_mesh(degrees.mesh, degrees.options | {"microbatches": microbatches}, inputs)
        try:
            with Progress() as progress:
                plan = planner.adopt(planner.solve(progress, quickly=True))
        except MemoryBudgetError as error:
            return Attempt(degrees, rows, None, error)
        except AutoshardError as error:
            if not self._traced.graphs.can_be_cut:
                raise  # the model is at fault, not the mesh
            return Attempt(degrees, rows, None, error)
        return Attempt(
            degrees, rows, dataclasses.replace(plan, timings={"trace": self._trace_time} | plan.timings), None
        )


def _step_time(attempt: Attempt) -> float:
    return math.inf if attempt.plan is None else attempt.plan.step_time


def _with_expert_baseline(attempts: list[Attempt], expert: Degrees) -> list[Attempt]:
    """Every plan is compared with the one that an expert would write, on whatever mesh that is."""
    plan = next(attempt.plan for attempt in attempts if attempt.degrees == expert)
    if plan is None or THREE_DIMENSIONAL not in plan.baselines:
        return attempts
    extra: dict[str, Baseline] = {
        f"3D (PP {expert.pp}, DP {expert.dp}, TP {expert.tp})": plan.baselines[THREE_DIMENSIONAL]
    }
    return [
        attempt._replace(plan=dataclasses.replace(attempt.plan, baselines=attempt.plan.baselines | extra))
        if attempt.plan is not None and attempt.degrees != expert
        else attempt
        for attempt in attempts
    ]
