"""Describes a simulated step's times, events and stages, as fields of a plan."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from autoshard.graph.ir import Node
from autoshard.graph.joint import Stage
from autoshard.plan.pipeline import schedule_name
from autoshard.plan.record import PlannedCollective, Span, StagePlan
from autoshard.planner.describe.events import collectives_in, spans_in
from autoshard.planner.describe.repeated_work import common_module
from autoshard.planner.simulate.pipeline import PipelineSimulation
from autoshard.planner.simulate.rank import HoistedSimulation, RankSimulation
from autoshard.planner.simulate.stage import StageSimulation
from autoshard.rules.analysis import GraphAnalysis


def timeline_fields(step: PipelineSimulation) -> dict[str, Any]:
    """Return those fields of a `Plan`. Under a pipeline, the times and the events are those of the busiest rank."""
    rank, microbatches = max(step.ranks, key=lambda rank: rank.busy_time), step.decisions.microbatches
    collectives, spans = _events(rank, microbatches, step.passes_twice)
    optimizer = rank.stages[0].optimizer_time
    busy = rank.busy_time + step.passes_twice * microbatches * sum(times.compute[0] for times in rank.times)
    exposed = sum(item.repeats * item.exposed for item in collectives)
    times = {
        "compute": busy - exposed,
        "exposed communication": exposed,
        "hidden communication": sum(item.repeats * (item.time - item.exposed) for item in collectives),
        "optimizer": optimizer,
    }
    fields: dict[str, Any] = {"collectives": collectives, "spans": spans, "times": times}
    fields |= {"microbatches": microbatches, "passes_twice": step.passes_twice}
    if len(step.ranks) > 1:
        sending = (microbatches * sum(rank.sending_times)) + step.tied_time
        times["compute"] -= sending - step.tied_time
        times["exposed communication"] += sending
        times["bubble"] = max(0.0, step.step_time - busy - optimizer - step.tied_time)
        fields["schedule"] = schedule_name(len(step.ranks), len(step.stages))
        fields["stages"] = list(_stages(step))
        fields["shown_rank"] = next(place for place, other in enumerate(step.ranks) if other is rank)
    return fields


def _events(rank: RankSimulation, microbatches: int, passes_twice: bool) -> tuple[list[PlannedCollective], list[Span]]:
    """List the prologues, one microbatch's way through the rank's stages with no waits, and the epilogues."""
    collectives: list[PlannedCollective] = []
    spans: list[Span] = []
    clock = 0.0

    def add_once(stage: StageSimulation, once: HoistedSimulation, phase: str) -> float:
        memory = once.peak - int(once.scheduled.liveness.in_use.max()) + once.scheduled.liveness.by_op()
        collectives.extend(c._replace(start=clock + c.start) for c in collectives_in(stage, once.timeline, phase))
        spans.extend(s._replace(start=clock + s.start) for s in spans_in(stage, once.timeline, phase, memory))
        return once.timeline.end

    for stage, once in zip(rank.stages, rank.prologues, strict=True):
        clock += add_once(stage, once, "forward")
    for backward, phase in enumerate(("forward", "backward")):
        repeats = microbatches * (1 + (passes_twice and not backward))
        for number in range(len(rank.stages))[:: -1 if backward else 1]:
            stage = rank.stages[number]
            usage, timeline, shift = stage.usage, stage.timelines[backward], clock - backward * stage.timelines[0].end
            waiting = rank.most_waiting(number, bool(backward)) - usage.waiting
            memory = usage.outside[backward] + waiting + usage.passes[backward].by_op()
            found = collectives_in(stage, timeline, phase)
            collectives += [item._replace(start=shift + item.start, repeats=repeats) for item in found]
            spans += [
                span._replace(start=shift + span.start, repeats=repeats)
                for span in spans_in(stage, timeline, phase, memory)
            ]
            clock = shift + timeline.end
    for stage, once in zip(rank.stages, rank.epilogues, strict=True):
        clock += add_once(stage, once, "backward")
    if (first := rank.stages[0]).usage.optimizer:
        spans.append(Span("optimizer", "optimizer", "", False, clock, first.optimizer_time, first.usage.optimizer))
    return collectives, spans


def _stages(step: PipelineSimulation) -> Iterator[StagePlan]:
    ranks, rules = len(step.ranks), step.analysis.rules
    for number, (stage, simulation, times) in enumerate(zip(step.cut, step.stages, step.times, strict=True)):
        rank, modules = step.ranks[number % ranks], _modules(stage, step.analysis) or [""]
        pairs = zip(step.analysis.joint.parameters, simulation.program.inputs, strict=False)
        yield StagePlan(
            rank=number % ranks,
            first=modules[0],
            last=modules[-1],
            blocks=len({node.origin.block for node in stage.nodes if rules[node].heavy and not node.backward} - {0}),
            parameter_bytes=sum(local.nbytes for item, local in pairs if item in stage.reads),
            compute=times.compute,
            transfer=times.transfer,
            opening=rank.prologues[number // ranks].timeline.end,
            closing=rank.epilogues[number // ranks].timeline.end,
            peak_memory=rank.peak,
        )


def _modules(stage: Stage, analysis: GraphAnalysis) -> list[str]:
    """Those of the stage's blocks, and of its other ops that read weights, in order."""

    def name(node: Node) -> str:
        if node not in analysis.blocks.of_node:
            return node.origin.module
        return common_module(
            inner.origin.module for inner in analysis.blocks.of_node[node][0].nodes if analysis.rules[inner].heavy
        )

    weights = analysis.weights.keys()
    readers = [
        node
        for node in stage.nodes
        if not (node.backward or node.results[0] in weights or weights.isdisjoint(node.operands))
    ]
    readers.sort(key=lambda node: analysis.number[node.results[0]])
    return [name(node) for node in readers[:1] + readers[-1:]]
