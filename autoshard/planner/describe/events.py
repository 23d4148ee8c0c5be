"""Lists a simulated step's collectives and its stretches of computing, as reports show them."""

from __future__ import annotations

import math

import numpy as np

from autoshard.graph.blocks import BlockOrder
from autoshard.graph.ir import Node
from autoshard.lower.calls import in_copy
from autoshard.lower.local import GRADIENT, WEIGHT, BlockCall, buffer_bytes, is_comm
from autoshard.plan.record import HOST_LINKS, CollectiveCause, PlannedCollective, Span
from autoshard.planner.simulate.stage import StageSimulation
from autoshard.planner.simulate.timeline import TimedCollective, Timeline


def collectives_in(step: StageSimulation, timeline: Timeline, phase: str) -> list[PlannedCollective]:
    options, collectives, events = step.pricing.options, [], list(timeline.exchanges)
    for position, exposed in timeline.exposed.items():
        node, start, time = timeline.ops[position][0], timeline.start[position], timeline.time[position]
        events.append(
            TimedCollective(position, node.target.kind, node.target.axes, buffer_bytes(node), start, time, exposed)
        )
    for position, kind, axes, size, start, time, exposed in sorted(events, key=lambda event: event.position):
        node, call = timeline.ops[position]
        if is_comm(node):
            causes = tuple(_cause(member, call, step.program.blocks) for member in node.note.members or [node])
        else:
            origin = in_copy(node.note.node or node, call, step.program.blocks).origin
            causes = (CollectiveCause(origin.module, origin.source, "", False, size),)
        names, ranks = tuple(options.axis_names[a] for a in axes), math.prod(options.mesh[a] for a in axes)
        names = names or (HOST_LINKS[kind],)
        collectives.append(PlannedCollective(kind, names, size, ranks, phase, start, time, exposed, causes))
    return _blame_queues(collectives)


def _cause(node: Node, call: BlockCall | None, blocks: BlockOrder) -> CollectiveCause:
    """A reduction is caused by the op that left the sum pending, and any other move by the op that needs it."""
    maker, culprit = node.note.moves.node if node.note.moves else None, node.note.node
    if maker is not None and (culprit is None or ("reduce" in node.target.kind and not node.note.parameter)):
        culprit = maker
    origin = node.origin if culprit is None else in_copy(culprit, call, blocks).origin
    return CollectiveCause(
        origin.module,
        origin.source,
        node.note.parameter,
        node.note.stream == GRADIENT and bool(node.note.parameter),
        buffer_bytes(node),
    )


def _blame_queues(collectives: list[PlannedCollective]) -> list[PlannedCollective]:
    """A wait that lasts longer than its collective is for those queued ahead of it, so they get the excess."""
    excess, blamed = 0.0, []
    for item in reversed(collectives):
        blamed.append(item._replace(exposed=min(item.time, item.exposed + excess)))
        excess += item.exposed - blamed[-1].exposed
    return blamed[::-1]


def spans_in(step: StageSimulation, timeline: Timeline, phase: str, in_use: np.ndarray) -> list[Span]:
    """`in_use` has the memory during each op."""
    blocks, rules = step.program.blocks, step.analysis.rules
    rows: list[list] = []  # the fields of each span
    before = 0  # the most memory until the first span
    for (node, call), start, time, memory in zip(
        timeline.ops, timeline.start, timeline.time, in_use.tolist(), strict=False
    ):
        if not (is_comm(node) or node.is_view):
            whole = node.note.node
            kind = "pointwise" if whole is None or node.note.flops is None else rules[whole].kind
            origin = in_copy(whole, call, blocks).origin if call and whole else node.origin
            again = phase == "backward" and not node.backward and node.note.stream != WEIGHT
            about = [phase, kind, origin.module, again]
            if rows and rows[-1][:4] == about and math.isclose(rows[-1][4] + rows[-1][5], start):
                rows[-1][5] += time
            else:
                rows.append([*about, start, time, 0 if rows else before])
        if rows:
            rows[-1][6] = max(rows[-1][6], memory)
        else:
            before = max(before, memory)
    return [Span(*row) for row in rows]
