"""The steps that take a tensor from one layout to another. Pricing and lowering both follow these routes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from autoshard.graph.layout import (
    MAX,
    MIN,
    PENDING,
    REPLICATE,
    SUM,
    Layout,
    Placement,
    Shard,
    expose_digits,
    is_valid,
    local_numel,
    padded_shape,
    replace,
)
from autoshard.graph.sizes import Shape

COLLECTIVES = ("reduce_scatter", "all_to_all", "all_reduce", "all_gather")
# Steps that shrink the tensor go first, so that later ones move less.
_ORDER = ("slice", *COLLECTIVES, "mask")


class RedistributeStep(NamedTuple):
    """Describes one step from one layout to the next, which is a collective or a local op.

    The local kinds are "slice", "mask" (make a pending sum) and "resize" (pad or trim to `shape`).
    """

    kind: str
    axes: tuple[int, ...]
    shape: Shape
    before: Layout
    after: Layout

    def numel(self, mesh: Shape) -> int:
        """The elements of the whole buffer, as collective benchmarks count them."""
        return max(local_numel(self.shape, self.before, mesh), local_numel(self.shape, self.after, mesh))

    def reorders(self, mesh: Shape) -> int:
        """How many copies a collective needs, since the ranks' parts do not follow one another in the tensor."""
        sides = {"all_gather": [self.before], "reduce_scatter": [self.after], "all_to_all": [self.before, self.after]}
        count = 0
        for layout in sides.get(self.kind, ()):
            sizes, dims = expose_digits(self.shape, layout, mesh, self.axes)
            count += dims != [dim for dim, size in enumerate(sizes) if size != 1][: len(dims)]
        return count

    def group_size(self, mesh: Shape) -> int:
        return math.prod(mesh[axis] for axis in self.axes)


# Says whether the last step should replace the first two.
Merge = Callable[[RedistributeStep, RedistributeStep, RedistributeStep], bool]


def route(
    shape: Shape, source: Layout, target: Layout, mesh: Shape, merge: Merge | None = None
) -> list[RedistributeStep]:
    """`merge` decides where like collectives on several axes become one on the flattened group."""
    if source == target:
        return []
    steps: list[RedistributeStep] = []
    if (padded := padded_shape(shape, source, mesh)) != shape:
        whole = _without_padded(shape, padded, source, replicated_as=source)
        steps += [*_walk(padded, source, whole, mesh, merge), RedistributeStep("resize", (), shape, whole, whole)]
        source = whole
    if (padded := padded_shape(shape, target, mesh)) != shape:
        whole = _without_padded(shape, padded, target, replicated_as=source)
        steps += [*_walk(shape, source, whole, mesh, merge), RedistributeStep("resize", (), padded, whole, whole)]
        source, shape = whole, padded
    return steps + _walk(shape, source, target, mesh, merge)


def _without_padded(shape: Shape, padded: Shape, layout: Layout, replicated_as: Layout) -> Layout:
    """`layout` with the padded dimensions whole. Pending sums wait, to be scattered after the padding."""
    return tuple(
        (other if other in PENDING else REPLICATE) if isinstance(p, Shard) and padded[p.dim] != shape[p.dim] else p
        for p, other in zip(layout, replicated_as, strict=True)
    )


def _next_move(now: Placement, goal: Placement) -> tuple[str, Placement]:
    if isinstance(now, Shard):
        return ("all_to_all", goal) if isinstance(goal, Shard) else ("all_gather", REPLICATE)
    if now == REPLICATE:
        return ("slice" if isinstance(goal, Shard) else "mask"), goal
    if now == SUM and isinstance(goal, Shard):
        return "reduce_scatter", goal
    return "all_reduce", REPLICATE


def _walk(shape: Shape, layout: Layout, target: Layout, mesh: Shape, merge: Merge | None) -> list[RedistributeStep]:
    steps: list[RedistributeStep] = []
    while layout != target:
        moves = [_hop_on(axis, goal, shape, layout, mesh) for axis, goal in enumerate(target) if layout[axis] != goal]
        step = min(filter(None, moves))[1]
        layout = step.after
        if steps and (joined := _join(steps[-1], step, merge)):
            steps[-1] = joined
        else:
            steps.append(step)
    return steps


@functools.lru_cache(2**16)
def _hop_on(
    axis: int, goal: Placement, shape: Shape, layout: Layout, mesh: Shape
) -> tuple[tuple[int, int], RedistributeStep] | None:
    """The next step on one axis, if it can be taken now, after its rank among the other axes' steps."""
    kind, reached = _next_move(layout[axis], goal)
    step = RedistributeStep(kind, (axis,), shape, layout, replace(layout, axis, reached))
    if not _is_possible(step, mesh):
        if kind != "all_to_all":
            return None
        # The new digit is taken: gather now, and slice when it is free.
        step = RedistributeStep("all_gather", (axis,), shape, layout, replace(layout, axis, REPLICATE))
    # Later axes have the faster links, so they get the large buffers: first when shrinking, last when growing.
    return (_ORDER.index(step.kind), axis if step.kind == "all_gather" else -axis), step


def _is_possible(step: RedistributeStep, mesh: Shape) -> bool:
    (axis,) = step.axes
    if step.kind == "mask":
        return MAX not in step.before and MIN not in step.before
    if step.kind == "all_to_all":  # both digits must exist at once
        return is_valid(step.shape, (*step.before, step.after[axis]), (*mesh, mesh[axis]))
    return is_valid(step.shape, step.after, mesh)


def _join(first: RedistributeStep, second: RedistributeStep, merge: Merge | None) -> RedistributeStep | None:
    if first.kind != second.kind or first.kind == "all_to_all":
        return None
    joined = RedistributeStep(
        first.kind, tuple(sorted(first.axes + second.axes)), first.shape, first.before, second.after
    )
    if first.kind not in COLLECTIVES:
        return joined
    same_reduction = first.kind != "all_reduce" or len({first.before[axis] for axis in joined.axes}) == 1
    return joined if same_reduction and merge is not None and merge(first, second, joined) else None
