"""Save or recompute, as shares and covers of an ILP.

What backward reads is either saved, which costs memory, or recomputed, which costs time and needs the op's operands in
turn. A share is the fraction of a class's copies that is treated so: 10 of 32 blocks.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from autoshard_solver import Problem


@dataclass(eq=False)
class SavedClass:
    """A class of forward values that own their memory."""

    variable: int | None
    bytes: np.ndarray  # of all copies, per choice of the variable
    maker: RecomputeClass | None = None  # None if it cannot be recomputed
    needed: bool = False  # by backward itself
    readers: dict[RecomputeClass, None] = field(default_factory=dict)


@dataclass(eq=False)
class RecomputeClass:
    """A class of forward ops that can be recomputed."""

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
