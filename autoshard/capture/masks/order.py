"""Puts the ops that prepare masks and position tables in an order that does not depend on how the model listed them.

Models often make one table for each entry of a `set`, whose order differs from process to process.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from autoshard.graph.ir import Node, Value
from autoshard.graph.joint import JointGraph


def settled_order(joint: JointGraph) -> list[Node]:
    """Each run of forward ops that depend on no parameter is sorted by when its results are first read."""
    learned = {item.value for item in joint.parameters}
    fixed = set()
    for node in joint.nodes:
        if node.backward or not learned.isdisjoint(node.operands):
            learned.update(node.results)
            fixed.add(node)
    clock = itertools.count()  # runs from the end of the graph, so the first read has the highest time
    read_at: dict[Value | None, int] = {value: next(clock) for value in joint.results()}
    backwards: list[Node] = []
    for stays, group in itertools.groupby(reversed(joint.nodes), fixed.__contains__):
        run = list(group)
        if not stays:
            run.sort(key=lambda node: max(read_at.get(result, -1) for result in node.results))
            run = list(_operands_first(run))[::-1]
        for node in run:
            read_at.update(zip(reversed(node.operands), clock, strict=False))
        backwards += run
    return backwards[::-1]


def _operands_first(run: Sequence[Node]) -> Iterator[Node]:
    """The nodes from last to first, each after those of the run that it reads."""
    waiting, stack = set(run), list(run)
    while stack:
        node = stack[-1]
        needed = [value.node for value in node.operands if value.node is not None and value.node in waiting]
        if needed:
            stack += reversed(needed)
        elif stack.pop() in waiting:
            waiting.remove(node)
            yield node
