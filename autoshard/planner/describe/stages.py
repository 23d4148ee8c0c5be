"""Describes a simulated step's times, events and stages, as fields of a plan."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from autoshard._torch.pipelining import BACKWARD, FORWARD, WEIGHT_GRADIENTS
from autoshard.graph.ir import Node
from autoshard.graph.joint import Stage
from autoshard.plan.pipeline import schedule_name
from autoshard.plan.record import SEND, CollectiveCause, PlannedCollective, Span, StagePlan
from autoshard.planner.describe.events import collectives_in, spans_in
from autoshard.planner.describe.repeated_work import common_module
from autoshard.planner.simulate.pipeline import PipelineSimulation
from autoshard.planner.simulate.rank import HoistedSimulation, RankSimulation, adding_time, sending_time
from autoshard.planner.simulate.stage import StageSimulation
from autoshard.planner.simulate.timeline import Timeline
from autoshard.rules.analysis import GraphAnalysis


def timeline_fields(step: PipelineSimulation) -> dict[str, Any]:
    """Return those fields of a `Plan`. Under a pipeline, the times and the events are those of the busiest rank."""
    rank, microbatches = max(step.ranks, key=lambda rank: rank.busy_time), step.decisions.microbatches
    collectives, spans = _RankEvents(step, rank).listed()
    optimizer = rank.stages[0].optimizer_time
    busy = rank.busy_time + step.passes_twice * microbatches * sum(times.compute[0] for times in rank.times)
    exposed = sum(item.repeats * item.exposed for item in collectives)
    times = {
        "compute": busy + step.tied_time - exposed,
        "exposed communication": exposed,
        "hidden communication": sum(item.repeats * (item.time - item.exposed) for item in collectives),
        "optimizer": optimizer,
    }
    fields: dict[str, Any] = {"collectives": collectives, "spans": spans, "times": times}
    fields |= {"microbatches": microbatches, "passes_twice": step.passes_twice}
    if len(step.ranks) > 1:
        times["bubble"] = max(0.0, step.step_time - busy - optimizer - step.tied_time)
        fields["schedule"] = schedule_name(len(step.ranks), len(step.stages), step.decisions.splits_backward)
        fields["stages"] = list(_stages(step))
        fields["shown_rank"] = next(place for place, other in enumerate(step.ranks) if other is rank)
        others: list[PlannedCollective] = []
        for other in step.ranks:
            is_fullest = other is step.fullest
            listed, own = ([], spans) if other is rank else _RankEvents(step, other, with_spans=is_fullest).listed()
            others += listed
            if is_fullest:
                fields["peak_span"] = max(own, key=lambda span: span.memory, default=None)
        fields["other_collectives"] = _merged(others)
    return fields


def _merged(collectives: Iterable[PlannedCollective]) -> list[PlannedCollective]:
    """One entry for all calls that move the same, with their mean exposed time."""
    alike: dict[PlannedCollective, list[PlannedCollective]] = {}
    for item in collectives:
        alike.setdefault(item._replace(start=0.0, exposed=0.0, repeats=0), []).append(item)
    merged = []
    for key, items in alike.items():
        repeats = sum(item.repeats for item in items)
        merged.append(key._replace(exposed=sum(i.repeats * i.exposed for i in items) / repeats, repeats=repeats))
    return merged


class _RankEvents:
    """Lists a rank's prologues, one microbatch's way through its stages with no waits, and all that follows."""

    def __init__(self, step: PipelineSimulation, rank: RankSimulation, with_spans: bool = True) -> None:
        self._step, self._rank, self._with_spans = step, rank, with_spans
        self._collectives: list[PlannedCollective] = []
        self._spans: list[Span] = []
        self._clock = 0.0

    def listed(self) -> tuple[list[PlannedCollective], list[Span]]:
        rank, first = self._rank, self._rank.stages[0]
        for stage, once in zip(rank.stages, rank.prologues, strict=True):
            self._add_once(stage, once, "forward")
        for number in range(len(rank.stages)):
            self._add_pass(number, FORWARD)
        for number in reversed(range(len(rank.stages))):
            for phase in range(BACKWARD, len(first.timelines)):
                self._add_pass(number, phase)
        for stage, once in zip(rank.stages, rank.epilogues, strict=True):
            self._add_once(stage, once, "backward")
        for name, size in self._step.tied.items():
            time, module = first.pricing.between_stages("all_reduce", size), name.rpartition(".")[0]
            self._add_transfer("all_reduce", "backward", time, time, CollectiveCause(module, "", name, True, size), 1)
        if memory := first.usage.optimizer:
            self._spans.append(Span("optimizer", "optimizer", "", False, self._clock, first.optimizer_time, memory))
        return self._collectives, self._spans

    def _add(self, stage: StageSimulation, line: Timeline, name: str, memory: Any, shift: float, repeats: int) -> None:
        found = collectives_in(stage, line, name)
        self._collectives += [item._replace(start=shift + item.start, repeats=repeats) for item in found]
        spans = spans_in(stage, line, name, memory) if self._with_spans else ()
        self._spans += [span._replace(start=shift + span.start, repeats=repeats) for span in spans]
        self._clock = shift + line.end

    def _add_once(self, stage: StageSimulation, once: HoistedSimulation, name: str) -> None:
        memory = once.peak - int(once.scheduled.liveness.in_use.max()) + once.scheduled.liveness.by_op()
        self._add(stage, once.timeline, name, memory, self._clock, 1)

    def _add_pass(self, number: int, phase: int) -> None:
        stage, name = self._rank.stages[number], "forward" if phase == FORWARD else "backward"
        usage, repeats = stage.usage, stage.decisions.microbatches * (1 + (self._step.passes_twice and not phase))
        waiting = self._rank.most_waiting(number, phase) - usage.waiting
        memory = usage.outside[phase] + waiting + usage.passes[phase].by_op()
        shift = self._clock - (stage.timelines[phase - 1].end if phase else 0.0)
        self._add(stage, stage.timelines[phase], name, memory, shift, repeats)
        if phase == len(stage.timelines) - 1 and (time := adding_time(stage)):
            self._spans.append(Span(name, "pointwise", "", False, self._clock, time, int(memory[-1]), repeats))
            self._clock += time
        if phase != WEIGHT_GRADIENTS and (size := sum(value.nbytes for value in stage.program.sent[phase])):
            cut = self._step.cut[next(n for n, other in enumerate(self._step.stages) if other is stage)]
            module = (_modules(cut, stage.analysis) or [""])[-1 if phase == FORWARD else 0]
            cause = CollectiveCause(module, "", "", False, size)
            self._add_transfer(SEND, name, *sending_time(stage, phase), cause, repeats)

    def _add_transfer(
        self, kind: str, name: str, time: float, exposed: float, cause: CollectiveCause, repeats: int
    ) -> None:
        """Add a collective along the pipeline's axis."""
        options = self._step.pricing.options
        assert options.pipeline_axis is not None
        axes = (options.axis_names[options.pipeline_axis],)
        item = PlannedCollective(kind, axes, cause.bytes, 2, name, self._clock, time, exposed, (cause,), repeats)
        self._collectives.append(item)
        self._clock += exposed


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
