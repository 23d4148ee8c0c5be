"""One rank's time and memory over a step of several microbatches, in the stages that it holds."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from autoshard._torch.pipelining import BACKWARD, FORWARD, WEIGHT_GRADIENTS, Action
from autoshard.graph.ir import Value
from autoshard.lower.backward import BackwardGraph, backward_for
from autoshard.lower.lowering import RankProgram
from autoshard.lower.split import split
from autoshard.options import Options
from autoshard.passes.schedule import ScheduledGraph, schedule_once
from autoshard.plan.decisions import Decisions
from autoshard.plan.pipeline import StageTimes
from autoshard.planner.simulate.memory import Footprint, MemoryUsage, ResidentMemory
from autoshard.planner.simulate.stage import StageSimulation
from autoshard.planner.simulate.timeline import Timeline, simulate


class ScheduleState(NamedTuple):
    """A schedule state is a pass that a rank runs, with the other microbatches in each of its stages at that time."""

    stage: int  # among the rank's
    phase: int
    saved: tuple[int, ...]  # how many wait for backward
    put_off: tuple[int, ...]  # how many wait for their weight gradients


ScheduleStates = Sequence[ScheduleState]


def _total(counts: Sequence[int], sizes: Sequence[int]) -> int:
    return sum(map(operator.mul, counts, sizes))


def _bytes(values: Sequence[Value]) -> int:
    return sum(value.nbytes for value in values)


def residents_of(
    programs: Sequence[RankProgram], backwards: Sequence[BackwardGraph], absent: Collection[int]
) -> ResidentMemory:
    """Count what stays beside one rank's stages. In each direction, one message may be going out and one coming in."""
    between = {
        "gathered weights": sum(_bytes(program.prologue.outputs) for program in programs),
        "gradients": sum(backward.epilogue.bytes for backward in backwards),
    }
    for backward in (False, True):
        size = max(_bytes(p.sent[backward]) for p in programs) + max(_bytes(p.received[backward]) for p in programs)
        if size:
            between["pipeline buffers"] = between.get("pipeline buffers", 0) + size
    late = {index for backward in backwards for index in backward.epilogue.targets}
    return ResidentMemory(absent, late.difference(*(backward.targets for backward in backwards)), between)


def single_stage_footprint(
    program: RankProgram, backward: BackwardGraph, decisions: Decisions, options: Options
) -> Footprint:
    """Return the memory model of a plain call, which is one microbatch in one stage."""
    return Footprint(program.analysis, options, program, decisions, residents_of([program], [backward], ()))


def footprints_of(
    programs: Sequence[RankProgram],
    states: ScheduleStates,
    absent: Collection[int],
    decisions: Decisions,
    options: Options,
) -> list[Footprint]:
    """Return the memory model of each of a rank's stages, which counts what the rank holds beside that stage's pass."""
    analysis, in_flight, backwards = programs[0].analysis, [1.0] * len(programs), []
    put_off = [0.0] * len(programs)
    # Splitting takes time, and only a pipeline or a reduction after the last microbatch needs its result.
    if options.pipeline_ranks > 1 or any(program.reduced_once for program in programs):
        parts, expected = [split(p, ()) for p in programs], [output.expected for output in analysis.joint.outputs]
        backwards = [backward_for(part, expected, options.mesh) for part in parts]
        saved = [max(part.saved_bytes, 1) for part in parts]
        held = [max(backward.held_bytes, 1) for backward in backwards]
        for state in states:  # the other stages are taken to recompute the same share as this one
            stage = state.stage
            in_flight[stage] = max(in_flight[stage], 1 + _total(state.saved, saved) / saved[stage])
            put_off[stage] = max(put_off[stage], _total(state.put_off, held) / held[stage])
    residents = residents_of(programs, backwards, absent)
    return [
        Footprint(analysis, options, program, decisions, residents._replace(in_flight=copies, put_off=others))
        for program, copies, others in zip(programs, in_flight, put_off, strict=True)
    ]


def schedule_states(order: Sequence[Action], ranks: int) -> ScheduleStates:
    """Return the distinct states in which a rank runs the passes of its schedule."""
    stages, last = 1 + max(action.stage for action in order) // ranks, max(action.phase for action in order)
    waiting = {phase: [0] * stages for phase in (BACKWARD, WEIGHT_GRADIENTS)}  # for each pass, by stage
    found: dict[ScheduleState, None] = {}
    for stage, phase, _ in order:
        if phase != FORWARD:
            waiting[phase][stage // ranks] -= 1
        found[ScheduleState(stage // ranks, phase, tuple(waiting[BACKWARD]), tuple(waiting[WEIGHT_GRADIENTS]))] = None
        if phase != last:
            waiting[phase + 1][stage // ranks] += 1
    return list(found)


class PassPeak(NamedTuple):
    """A pass peak is the memory of a rank during its fullest forward or backward pass."""

    bytes: int
    stage: int  # among the rank's
    waiting: int  # what other microbatches have saved by then


def peak_in_passes(usages: Sequence[MemoryUsage], states: ScheduleStates) -> PassPeak:
    saved, held = [usage.saved_bytes for usage in usages], [usage.backward.held_bytes for usage in usages]
    alone = [[usage.peak_of(phase) - usage.waiting for phase in range(len(usage.passes))] for usage in usages]
    peaks = []
    for state in states:
        waiting = _total(state.saved, saved) + _total(state.put_off, held)
        peaks.append(PassPeak(alone[state.stage][state.phase] + waiting, state.stage, waiting))
    return max(peaks)


class HoistedSimulation(NamedTuple):
    """A hoisted simulation has the time and the memory of a stage's prologue or epilogue, which runs once a step."""

    scheduled: ScheduledGraph
    timeline: Timeline
    peak: int


@dataclasses.dataclass
class RankSimulation:
    """A rank simulation puts one microbatch's simulations in a rank's stages together into that rank's whole step."""

    stages: list[StageSimulation]
    states: ScheduleStates

    @functools.cached_property
    def prologues(self) -> list[HoistedSimulation]:
        """Each stage's prologue. While one runs, the later ones' weights and all gradients are not there yet."""
        found, later = [], sum(_bytes(stage.program.prologue.outputs) for stage in self.stages)
        for stage in self.stages:
            graph = stage.program.prologue
            scheduled = schedule_once(graph, (), stage.decisions, stage.pricing.mesh)
            found.append(self._once(stage, scheduled, -later - self._sums))
            later -= _bytes(graph.outputs)
        return found

    @functools.cached_property
    def epilogues(self) -> list[HoistedSimulation]:
        """Each stage's epilogue. By then the gathered weights have been dropped."""
        found, change = [], -sum(_bytes(stage.program.prologue.outputs) for stage in self.stages)
        for stage in self.stages:
            epilogue = stage.usage.backward.epilogue
            scheduled = schedule_once(epilogue.graph, epilogue.sums, stage.decisions, stage.pricing.mesh)
            found.append(self._once(stage, scheduled, change - epilogue.bytes))
            change += _bytes(epilogue.graph.outputs) - epilogue.bytes
        return found

    @property
    def _sums(self) -> int:
        return sum(stage.usage.backward.epilogue.bytes for stage in self.stages)

    def _once(self, stage: StageSimulation, scheduled: ScheduledGraph, change: int) -> HoistedSimulation:
        peak = stage.footprint.fixed_bytes + change + int(scheduled.liveness.in_use.max())
        return HoistedSimulation(scheduled, simulate(scheduled.graph, stage.analysis, stage.pricing), peak)

    @functools.cached_property
    def in_passes(self) -> PassPeak:
        return peak_in_passes([stage.usage for stage in self.stages], self.states)

    def most_waiting(self, stage: int, phase: int) -> int:
        """What other microbatches have saved while that pass runs, at most."""
        states = [state for state in self.states if state[:2] == (stage, phase)]
        return peak_in_passes([own.usage for own in self.stages], states).waiting if states else 0

    @property
    def peak(self) -> int:
        others = [once.peak for once in (*self.prologues, *self.epilogues)]
        return max(self.in_passes.bytes, self.stages[0].usage.optimizer, *others)

    def memory(self) -> dict[str, int]:
        """Return the bytes at the peak, by kind."""
        stage = self.stages[self.in_passes.stage]
        if self.peak == stage.usage.optimizer:
            return stage.footprint.in_optimizer()
        kinds = Counter(stage.footprint.throughout())
        if self.peak == self.in_passes.bytes:
            kinds = Counter(stage.footprint.in_passes(stage.usage))
            kinds["activations"] += self.in_passes.waiting - stage.usage.waiting
        return dict(kinds) | {"temporaries": kinds["temporaries"] + self.peak - kinds.total()}

    def on_host(self) -> dict[str, int]:
        """Return the most bytes that it has offloaded, by kind."""
        sizes = [stage.footprint.pinned_bytes(stage.usage.parts.offloaded) for stage in self.stages]
        saved = [sizes[state.stage] + _total(state.saved, sizes) for state in self.states]
        return self.stages[0].footprint.on_host | {"activations": max(saved)}

    @property
    def prologue_time(self) -> float:
        return sum(once.timeline.end for once in self.prologues)

    @property
    def epilogue_time(self) -> float:
        return sum(once.timeline.end for once in self.epilogues)

    @functools.cached_property
    def times(self) -> list[StageTimes]:
        return list(map(_stage_times, self.stages))

    @property
    def busy_time(self) -> float:
        """The seconds that the rank works in the whole step, without the optimizer."""
        microbatches = self.stages[0].decisions.microbatches
        return self.prologue_time + microbatches * sum(sum(times.compute) for times in self.times) + self.epilogue_time


def adding_time(stage: StageSimulation) -> float:
    """Return the mean time to accumulate a microbatch's gradients. The first one's are kept as they are."""
    backward, count = stage.usage.backward, stage.decisions.microbatches
    totals = [*backward.graph.outputs[: len(backward.targets)], *backward.epilogue.sums]
    time = sum(stage.pricing.addition(a.nbytes, b.nbytes) for a, b in zip(backward.graph.outputs, totals, strict=False))
    return time * (count - 1) / count


def sending_time(stage: StageSimulation, phase: int) -> tuple[float, float]:
    """Return the seconds to send on a pass's results, and the part of them that the stage cannot compute in."""
    time = sum(stage.pricing.transfer(value.nbytes) for value in stage.program.sent[phase])
    return time, (1 - stage.pricing.options.cost_model.overlap) * time


def _stage_times(stage: StageSimulation) -> StageTimes:
    ends = [0.0, *(timeline.end for timeline in stage.timelines)]
    compute, hidden = [end - start for start, end in itertools.pairwise(ends)], []
    compute[-1] += adding_time(stage)
    for phase in (FORWARD, BACKWARD):
        time, exposed = sending_time(stage, phase)
        compute[phase] += exposed
        hidden.append(time - exposed)
    return StageTimes(tuple(compute), (hidden[0], hidden[1]))
