"""Writes up the chosen trial as a `Plan`, in the user's names."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import torch

from autoshard.costs.reserve import outside_allocator
from autoshard.graph.ir import Node
from autoshard.graph.layout import PENDING
from autoshard.lower.local import GRADIENT, WEIGHT, buffer_bytes, is_comm, is_view
from autoshard.plan.record import Blocks, Cause, Fallback, ParameterPlan, PlannedCollective, Span
from autoshard.planner.masks import dense_masks
from autoshard.planner.search import Found
from autoshard.planner.trial import Trial
from autoshard.report.plan import Plan
from autoshard.rules.rule import Dim
from autoshard.solve.folding import Place

_PHASES = ("forward", "backward")
_QUERY_DIMS = {0: "batch", 1: "head", 2: "sequence"}


def describe(found: Found, model: str, inputs: tuple[str, ...], timings: dict[str, float]) -> Plan:
    trial = found.trial
    options, analysis = trial.options, trial.analysis
    collectives = _blame_queues(list(_collectives(trial)))
    exposed = sum(item.exposed for item in collectives)
    heavy = [
        n for n in analysis.joint.nodes if analysis.rules[n].heavy and n.results[0] not in analysis.unused_output_grads
    ]
    flops = sum(analysis.flops[node] for node in heavy)
    dtype = max(heavy, key=analysis.flops.__getitem__).results[0].dtype if heavy else torch.float32
    capacity = options.cost_model.peak_flops(dtype) * math.prod(options.mesh) * trial.step_time
    return Plan(
        model=model,
        inputs=inputs,
        training=bool(trial.usage.backward.targets),
        mesh_shape=options.mesh,
        axis_names=options.axis_names,
        batch_axes=tuple(options.axis_names[axis] for axis in options.batch_axes),
        hardware=options.cost_model.name,
        parameters=_parameters(trial),
        collectives=collectives,
        spans=_spans(trial),
        step_time=trial.step_time,
        times={
            "compute": trial.step_time - exposed - trial.optimizer_time,
            "exposed communication": exposed,
            "hidden communication": max(0.0, sum(item.time for item in collectives) - exposed),
            "optimizer": trial.optimizer_time,
        },
        flops=flops,
        utilization=flops / capacity if capacity else 0.0,
        peak_memory=trial.usage.peak,
        memory=trial.footprint.by_kind(trial.usage),
        memory_budget=options.memory_budget,
        attention=_attention(trial),
        blocks=_blocks(trial),
        fallbacks=_fallbacks(trial),
        dense_masks=dense_masks(trial),
        reserved_memory=outside_allocator(options.cost_model, options.mesh),
        baselines=found.baselines,
        optimality_gap=found.gap,
        timed_out=found.timed_out,
        timings=timings,
        decisions=trial.decisions,
        options=options,
    )


def _parameters(trial: Trial) -> dict[str, ParameterPlan]:
    gathers = [node for node in trial.usage.backward.graph.nodes if is_comm(node) and node.note.stream == WEIGHT]
    again = {node.note.parameter for node in gathers}
    splits = _splits(trial)
    rows = zip(
        trial.analysis.joint.parameters,
        trial.program.inputs,
        trial.decisions.storage,
        trial.decisions.used_as,
        strict=False,
    )
    return {
        item.name: ParameterPlan(
            item.value.shape, str(item.dtype).removeprefix("torch."), item.requires_grad, item.aliases,
            layout, use, item.name in again, local.nbytes, splits.get(item.name, ()),
        )
        for item, local, layout, use in rows
    }  # fmt: skip


def _splits(trial: Trial) -> dict[str, tuple[str, ...]]:
    """How each axis splits a product along with its weight: by "row" if that leaves a sum, else by "column"."""
    analysis, splits = trial.analysis, {}
    for node, picks in zip(analysis.joint.nodes, trial.decisions.picks, strict=True):
        rule = analysis.rules[node]
        for index, value in enumerate(node.operands if rule.heavy and not node.backward else ()):
            factors = [rule.factors[pick[0]] if pick else None for pick in picks]
            ways = tuple(
                ("row" if f.results[0] in PENDING else "column") if f and isinstance(f.operands[index], Dim) else ""
                for f in factors
            )
            if value in analysis.weights and any(ways):
                splits[analysis.weights[value]] = ways
    return splits


def _attention(trial: Trial) -> tuple[str, ...]:
    analysis = trial.analysis
    pairs = zip(analysis.joint.nodes, trial.decisions.picks, strict=True)
    found = [(node, picks) for node, picks in pairs if analysis.rules[node].kind == "attention" and not node.backward]
    if not found:
        return ()
    node, picks = max(found, key=lambda pair: analysis.flops[pair[0]])
    queries = [analysis.rules[node].factors[pick[0]].operands[0] if pick else None for pick in picks]
    return tuple(_QUERY_DIMS.get(role.dim, "") if isinstance(role, Dim) else "" for role in queries)


def _cause(node: Node) -> Cause:
    """A reduction is caused by the op that left the sum pending, and any other move by the op that needs it."""
    maker, reader = node.note.moves and node.note.moves.node, node.note.node
    reduces = "reduce" in node.target.kind and not node.note.parameter
    origin = ((maker if reduces else None) or reader or maker or node).origin
    return Cause(origin.module, origin.source, node.note.parameter, node.note.stream == GRADIENT, buffer_bytes(node))


def _collectives(trial: Trial) -> Iterator[PlannedCollective]:
    options = trial.options
    for phase, graph, timeline in zip(_PHASES, trial.usage.graphs, trial.timelines, strict=True):
        for node, start, time in zip(graph.nodes, timeline.start, timeline.time, strict=True):
            if is_comm(node):
                axes = node.target.axes
                yield PlannedCollective(
                    node.target.kind, tuple(options.axis_names[axis] for axis in axes), buffer_bytes(node),
                    math.prod(options.mesh[axis] for axis in axes), phase, start, time, timeline.exposed[node],
                    tuple(map(_cause, node.note.members or [node])),
                )  # fmt: skip


def _blame_queues(collectives: list[PlannedCollective]) -> list[PlannedCollective]:
    """A wait that lasts longer than its collective is for those queued ahead of it, so they get the excess."""
    excess, blamed = 0.0, []
    for item in reversed(collectives):
        blamed.append(item._replace(exposed=min(item.time, item.exposed + excess)))
        excess += item.exposed - blamed[-1].exposed
    return blamed[::-1]


def _spans(trial: Trial) -> list[Span]:
    spans: list[Span] = []
    usage = trial.usage
    for phase, graph, timeline, curve in zip(_PHASES, usage.graphs, trial.timelines, usage.curves, strict=True):
        for node, start, time, memory in zip(graph.nodes, timeline.start, timeline.time, curve.tolist(), strict=False):
            last = spans[-1] if spans else None
            if is_comm(node) or is_view(node):
                spans[-1:] = [last._replace(memory=max(last.memory, memory))] if last else []
                continue
            kind = "pointwise" if node.note.flops is None else trial.analysis.rules[node.note.node].kind
            again = phase == "backward" and not node.backward and node.note.stream != WEIGHT
            span = Span(phase, kind, node.origin.module, again, start, time, memory)
            if last and last[:4] == span[:4] and math.isclose(last.start + last.time, start):
                spans[-1] = last._replace(time=last.time + time, memory=max(last.memory, memory))
            else:
                spans.append(span)
    if usage.backward.targets:
        spans.append(
            Span("optimizer", "optimizer", "", False, trial.timelines[1].end, trial.optimizer_time, usage.optimizer)
        )
    return spans


def _blocks(trial: Trial) -> list[Blocks]:
    folding, rules = trial.space.folding, trial.analysis.rules
    heavy: dict[Place | None, bool] = {}
    for node in trial.usage.backward.graph.nodes:
        if not node.backward and node.note.flops is not None and node.note.stream != WEIGHT:
            place = folding.place.get(node.note.node)
            heavy[place] = heavy.get(place, False) or rules[node.note.node].heavy
    blocks = []
    for run, repeats in enumerate(folding.repeats):
        modules = [
            n.origin.module.split(".") for n, place in folding.place.items() if place == (run, 0) and rules[n].heavy
        ]
        states = [heavy.get(Place(run, index)) for index in range(repeats)]
        shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*modules, strict=False))
        name = ".".join(parts[0] for parts in shared)
        blocks.append(Blocks(name, repeats, states.count(True), states.count(False)))
    return blocks


def _fallbacks(trial: Trial) -> list[Fallback]:
    analysis = trial.analysis
    times: dict[Node, float] = {}
    for graph, timeline in zip(trial.usage.graphs, trial.timelines, strict=True):
        for node, time in zip(graph.nodes, timeline.time, strict=True):
            if node.note.node is not None and analysis.rules[node.note.node].fallback:
                times[node.note.node] = times.get(node.note.node, 0.0) + time
    found: dict[str, Fallback] = {}
    for node, time in times.items():
        name = str(node.target)
        seen = found.get(name, Fallback(name, 0, 0.0, 0, node.origin.module, node.origin.source))
        found[name] = seen._replace(
            calls=seen.calls + 1, time=seen.time + time, flops=seen.flops + analysis.flops[node]
        )
    return sorted(found.values(), key=lambda item: -item.time)
