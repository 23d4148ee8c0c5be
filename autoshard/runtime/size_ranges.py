"""The steps that have been planned from one trace, and the sizes that each of them serves."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from autoshard.graph.ir import freeze
from autoshard.graph.joint import JointGraph
from autoshard.graph.sizes import never_shrinks, size_hints, sizes_in
from autoshard.plan.decisions import Decisions
from autoshard.planner.planner import Planner
from autoshard.runtime.checks.call_summary import Sizes
from autoshard.runtime.execute.schedule_driver import ScheduledStep
from autoshard.runtime.execute.step import Step

REACH = 4  # a plan serves sizes up to this many times its own, as far as the budget allows
MOST_SIZES = 4096  # that are remembered, so that each is checked once
_MOST_RETIRED = 3
_ROUNDINGS = (2.0, 1.5, 1.25)
_ROOMY = 0.9  # of the budget; the rest covers kernels' scratch memory, which need not grow steadily with the sizes


def rounded_up(sizes: Sizes, holds: Callable[[], bool]) -> list[Sizes]:
    """Larger sizes to plan for, the largest first: at most the next powers of two, and within the trace's guards."""
    found = []
    for factor in _ROUNDINGS:
        larger = sizes
        for number, size in enumerate(sizes):
            wanted = (*larger[:number], min(int(factor * size), 1 << (size - 1).bit_length()), *larger[number + 1 :])
            with size_hints(wanted):
                larger = wanted if holds() else larger
        if larger != sizes and larger not in found:
            found.append(larger)
    return found


def describe_graph(joint: JointGraph) -> str | None:
    """Equal for traces that one step can serve. None if the graph holds code, which cannot be compared."""
    if joint.ignored or any(isinstance(item, nn.Module) for node in joint.nodes for item in node.args):
        return None
    values = [item.value for item in joint.inputs] + [output.tangent for output in joint.outputs]
    values += [value for node in joint.nodes for value in node.results]
    number = {value: index for index, value in enumerate(values)}.get
    parts: list[Any] = [
        (node.target, freeze(node.args, number), freeze(node.kwargs, number), node.results, node.origin.checkpoint)
        for node in joint.nodes
    ]
    parts += [(item.kind, item.value, item.dtype, item.layout, item.own_rows) for item in joint.inputs]
    parts += [(output.layout, output.expected, output.tangent) for output in joint.outputs]
    return hashlib.sha1(repr((parts, list(map(number, joint.results())))).encode()).hexdigest()


class _Range(NamedTuple):
    """A range is a step, with the decisions and the budget that say which sizes it serves."""

    step: Step | ScheduledStep
    decisions: Decisions
    budget: int
    roomy: Sizes | None  # up to these sizes it is known to fit


class SizeRanges:
    """Finds a trace's step for some sizes. All ranks have the same ranges, and so pick alike without a barrier."""

    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self._ranges: list[_Range] = []
        self._retired: list[_Range] = []  # under another budget; a new plan may come to the same decisions
        self._chosen: dict[Sizes, Step | ScheduledStep] = {}
        values = [*planner.analysis.entries(), *(v for node in planner.analysis.joint.nodes for v in node.results)]
        self._grows = all(map(never_shrinks, set(sizes_in(list({value.shape for value in values})))))

    @functools.cached_property
    def graph(self) -> str | None:
        return describe_graph(self.planner.analysis.joint)

    def step_for(self, sizes: Sizes) -> Step | ScheduledStep | None:
        """The earliest that serves them."""
        if sizes not in self._chosen:
            step = next((item.step for item in self._ranges if _serves(item, sizes)), None)
            if step is None:
                return None
            if len(self._chosen) == MOST_SIZES:
                self._chosen.clear()
            self._chosen[sizes] = step
        return self._chosen[sizes]

    def step_like(self, decisions: Decisions, budget: int) -> Step | ScheduledStep | None:
        """One that does what these decisions say, and is within the budget at their sizes."""
        for item in (*self._ranges, *self._retired):
            if _apart_from_sizes(decisions, item.decisions) == item.decisions:
                with size_hints(decisions.sizes):
                    if item.step.peak_memory() <= budget:
                        return item.step
        return None

    def roomy_sizes(self, step: Step | ScheduledStep, decisions: Decisions, budget: int) -> Sizes | None:
        """Sizes up to which the step fits the budget, so that smaller ones need no check of their own."""
        for scale in (REACH, REACH // 2, 1) if decisions.sizes and self._grows else ():
            sizes = tuple(scale * size for size in decisions.sizes)
            with size_hints(sizes):
                if step.peak_memory() <= _ROOMY * budget:
                    return sizes
        return None

    def add(self, step: Step | ScheduledStep, decisions: Decisions, budget: int, roomy: Sizes | None) -> None:
        if isinstance(step, Step):
            step.set_budget(budget)
        self._ranges.append(_Range(step, decisions, budget, roomy))

    def set_budget(self, budget: int) -> None:
        """For a submodule's trace. Steps that exceed the new budget, or would gain from it, are retired."""
        items, self._ranges, self._chosen = self._ranges, [], {}
        for item in items:
            if item.budget == budget:
                self._ranges.append(item)
                continue
            with size_hints(item.decisions.sizes):
                peak = item.step.peak_memory()
            was_cramped = peak > _ROOMY * item.step.plan.memory_budget
            if peak > budget or (was_cramped and _ROOMY * budget > item.step.plan.memory_budget):
                self._retired = [*self._retired[-_MOST_RETIRED:], item]
            else:
                self.add(item.step, item.decisions, budget, self.roomy_sizes(item.step, item.decisions, budget))

    def clear(self) -> None:
        self._ranges, self._retired, self._chosen = [], [], {}


def _serves(item: _Range, sizes: Sizes) -> bool:
    if sizes == item.decisions.sizes or (item.roomy is not None and _within(sizes, item.roomy)):
        return True
    if not _within(sizes, [REACH * size for size in item.decisions.sizes]):
        return False
    with size_hints(sizes):
        return item.step.peak_memory() <= item.budget


def _within(sizes: Sizes, limits: Sequence[int]) -> bool:
    return all(size <= limit for size, limit in zip(sizes, limits, strict=True))


def _apart_from_sizes(decisions: Decisions, other: Decisions) -> Decisions:
    """With the other's values in the fields that only count bytes or elements."""
    names = ("sizes", "memory_cap", "fixed_bytes", "flattened", "links")
    return dataclasses.replace(decisions, **{name: getattr(other, name) for name in names})
