"""Save or recompute, as shares and covers of an ILP.

What backward reads is either saved, which costs memory, or recomputed, which costs time and needs the op's operands in
turn. A share is the fraction of a class's copies that is treated so: 10 of 32 blocks.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from autoshard_solver import Problem, Solution, solve

_GAP = 0.01


@dataclass(eq=False)
class SavedClass:
    """Represents, in the ILP, a class of forward values that own their memory and may be saved for backward."""

    variable: int | None
    bytes: np.ndarray  # of all copies, per choice of the variable
    maker: RecomputeClass | None = None  # None if it cannot be recomputed
    needed: bool = False  # by backward itself
    readers: dict[RecomputeClass, None] = field(default_factory=dict)


@dataclass(eq=False)
class RecomputeClass:
    """Represents, in the ILP, a class of forward ops that can be recomputed."""

    variable: int | None
    time: np.ndarray  # that it adds to the step in any case
    overlap: np.ndarray  # the communication that it asks backward's compute to hide, less what it can hide itself
    steps: int | None = None
    forced: bool = False

    def add(self, time: np.ndarray | float, hidden: float, hides: float) -> None:
        """More work. The share `hidden` of it can overlap with compute, and it can hide the share `hides`."""
        self.time += (1 - hidden) * time
        self.overlap += (hidden - hides) * time


def add_saving(
    problem: Problem, tensors: Sequence[SavedClass], limit: int, overlap: int | None
) -> dict[RecomputeClass, int]:
    """Add the shares that matter, and return those of the recomputed work.

    What is saved counts against `limit`, and weights that are gathered again against `overlap`.
    """
    redo: dict[RecomputeClass, int] = {}
    pending = list(tensors)
    while wanted := [t for t in pending if t.needed or not redo.keys().isdisjoint(t.readers)]:
        for work in (tensor.maker for tensor in wanted):
            if work is not None and work not in redo:
                usage = {} if overlap is None else {overlap: work.overlap}
                redo[work] = problem.add_share(work.variable, work.time, usage, work.steps)
        done = set(wanted)
        pending = [tensor for tensor in pending if tensor not in done]
    unused = set(pending)
    for tensor in tensors:
        if tensor in unused:
            continue
        sources = [] if tensor.maker is None else [redo[tensor.maker]]
        if tensor.maker is None or not tensor.maker.forced:
            sources.append(problem.add_share(tensor.variable, 0 * tensor.bytes, {limit: tensor.bytes}))
        for demand in [None] if tensor.needed else [redo[work] for work in tensor.readers if work in redo]:
            if demand not in sources:
                problem.add_cover(sources, demand)
    return redo


class SavingSolver:
    """Solves problems of `add_saving` alone, which the stages and ranks of a pipeline pose again and again.

    The best solution under one limit is also the best under every lower one that it meets.
    """

    def __init__(self) -> None:
        self._solved: dict[Hashable, list[tuple[float, float, Solution]]] = {}  # with the range of limits

    def solve(self, problem: Problem, limit: int, seconds: float) -> Solution:
        bound, solved = problem.limits[limit].bound, self._solved.setdefault(_all_but(problem, limit), [])
        for least, most, solution in solved:
            if least <= bound <= most:
                return solution
        solution = solve(problem, time_limit=seconds, gap=_GAP)
        if not solution.timed_out:
            solved.append((min(_least_usage(problem, limit, solution.shares), bound), bound, solution))
        return solution


def _all_but(problem: Problem, limit: int) -> Hashable:
    """What identifies a problem, apart from the bound of that limit."""
    shares = tuple(
        (share.costs.item(), share.steps, *((index, used.item()) for index, used in share.usage.items()))
        for share in problem.shares
    )
    return shares, tuple(problem.covers), (*problem.limits[:limit], *problem.limits[limit + 1 :])


def _least_usage(problem: Problem, limit: int, shares: Sequence[float]) -> float:
    """Saving costs no time, so a solution may save more than its covers ask for."""
    needed: dict[int, float] = {}
    for cover in problem.covers:
        saving = [share for share in cover.shares if limit in problem.shares[share].usage]
        demand = 1.0 if cover.at_least is None else shares[cover.at_least]
        lacking = demand - sum(shares[share] for share in cover.shares if share not in saving)
        for share in saving:
            needed[share] = max(needed.get(share, 0.0), lacking)
    return sum(part * problem.shares[share].usage[limit].item() for share, part in needed.items())
