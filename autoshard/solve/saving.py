"""Save or recompute, as shares and covers of an ILP.

What backward reads is either saved, which costs memory, or recomputed, which costs time and needs the op's operands in
turn. A share is the fraction of a class's copies that is treated so: 10 of 32 blocks.
"""

from __future__ import annotations

from collections.abc import Hashable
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
    time: np.ndarray
    steps: int | None = None
    forced: bool = False


def add_saving(
    problem: Problem, tensors: dict[Hashable, SavedClass], limit: int, byte_cost: float = 0.0
) -> dict[RecomputeClass, int]:
    """Add the shares that matter, and return those of the recomputed work."""
    redo: dict[RecomputeClass, int] = {}
    pending = list(tensors.values())
    while wanted := [t for t in pending if t.needed or not redo.keys().isdisjoint(t.readers)]:
        for work in (tensor.maker for tensor in wanted):
            if work is not None and work not in redo:
                redo[work] = problem.add_share(work.variable, work.time, steps=work.steps)
        done = set(wanted)
        pending = [tensor for tensor in pending if tensor not in done]
    unused = set(pending)
    for tensor in tensors.values():
        if tensor in unused:
            continue
        sources = [] if tensor.maker is None else [redo[tensor.maker]]
        if tensor.maker is None or not tensor.maker.forced:
            sources.append(problem.add_share(tensor.variable, byte_cost * tensor.bytes, {limit: tensor.bytes}))
        for demand in [None] if tensor.needed else [redo[work] for work in tensor.readers if work in redo]:
            if demand not in sources:
                problem.add_cover(sources, demand)
    return redo
