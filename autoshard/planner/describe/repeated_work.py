"""Finds the work that a simulated step does more than once: recomputed, or repeated by several ranks."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from autoshard.graph.ir import Node
from autoshard.lower.calls import in_copy
from autoshard.lower.local import WEIGHT, is_call
from autoshard.plan.record import Blocks, Fallback, RepeatedWork
from autoshard.planner.simulate.stage import StageSimulation
from autoshard.solve.folding import Folding


def _timed(stages: Sequence[StageSimulation]) -> Iterator[tuple[Node, Node, float]]:
    """Each local op that serves a captured one, with that op and its time in a step."""
    for stage in stages:
        for timeline in stage.timelines:
            for (node, call), time in zip(timeline.ops, timeline.time, strict=True):
                if node.note.node is not None:
                    yield node, in_copy(node.note.node, call, stage.program.blocks), time * stage.turns


def common_module(modules: Iterable[str]) -> str:
    """The innermost module that holds them all."""
    columns = zip(*(module.split(".") for module in modules), strict=False)
    return ".".join(parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, columns))


def blocks_of(stages: Sequence[StageSimulation], folding: Folding) -> list[Blocks]:
    """The runs of ops that repeat. A first or last block that differs a little is part of its run."""
    step = stages[0]
    rules, runs = step.analysis.rules, [[list[Node]() for _ in range(repeats)] for repeats in folding.repeats]
    for node, (run, number) in folding.segment.items():
        if run >= 0:
            runs[run][number].append(node)
    again = {
        in_copy(node.note.node, call, step.program.blocks)
        for stage in stages
        for node, call in stage.backward_ops
        if not node.backward and node.note.node and node.note.flops is not None and node.note.stream != WEIGHT
    }
    calls = [node.target for stage in stages for node in stage.usage.parts.forward.nodes if is_call(node)]
    graph_of = {call.block: call.graph for call in calls}
    homes, found = step.program.blocks.of_node, []
    for copies in runs:
        graphs = {graph_of[homes[n][0]] for nodes in copies for n in nodes if rules[n].heavy and n in homes}
        whole = sum(any(rules[node].heavy for node in again.intersection(nodes)) for nodes in copies)
        partly = sum(not again.isdisjoint(nodes) for nodes in copies) - whole
        name = common_module(node.origin.module for node in copies[0] if rules[node].heavy)
        found.append(Blocks(name, len(copies), whole, partly, len(graphs)))
    return found


def fallbacks_of(stages: Sequence[StageSimulation]) -> list[Fallback]:
    analysis = stages[0].analysis
    if not any(rule.fallback for rule in analysis.rules.values()):
        return []
    times: dict[Node, float] = {}
    for _, whole, time in _timed(stages):
        if analysis.rules[whole].fallback:
            times[whole] = times.get(whole, 0.0) + time
    found: dict[str, Fallback] = {}
    for node, time in times.items():
        name = str(node.target)
        seen = found.get(name, Fallback(name, 0, 0.0, 0, node.origin.module, node.origin.source))
        found[name] = seen._replace(
            calls=seen.calls + 1, time=seen.time + time, flops=seen.flops + analysis.flops[node]
        )
    return sorted(found.values(), key=lambda item: -item.time)


def repeated_work(stages: Sequence[StageSimulation]) -> list[RepeatedWork]:
    """The costliest first."""
    step = stages[0]
    analysis, options = step.analysis, step.pricing.options
    idle: dict[Node, tuple[int, ...]] = {}
    for node, picks in zip(analysis.joint.nodes, step.decisions.picks, strict=True):
        if analysis.rules[node].heavy:
            unsplit = [axis for axis, pick in enumerate(picks) if not (pick and pick[1])]
            axes = tuple(axis for axis in unsplit if options.mesh[axis] > 1 and axis not in options.own_axes)
            if axes:
                idle[node] = axes
    times: dict[tuple[int, ...], Counter[str]] = {}
    for node, whole, time in _timed(stages) if idle else ():
        if time and whole in idle and node.note.flops is not None:
            times.setdefault(idle[whole], Counter())[whole.origin.module] += time  # type: ignore[assignment]
    found = [
        RepeatedWork(
            tuple(options.axis_names[axis] for axis in axes),
            math.prod(options.mesh[axis] for axis in axes),
            sum(by_module.values()),
            common_module(by_module) or by_module.most_common(1)[0][0],
        )
        for axes, by_module in times.items()
    ]
    return sorted(found, key=lambda item: -item.time)
