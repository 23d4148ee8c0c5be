"""Runs a plan's stages in the order of a pipeline schedule: all microbatches of a call, forward and backward."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autoshard._torch.autograd import has_gradient_hooks, labelled, without_autocast
from autoshard._torch.overrides import whole_tensors
from autoshard._torch.pipelining import (
    BACKWARD,
    FORWARD,
    RECEIVE,
    SEND,
    WEIGHT_GRADIENTS,
    Action,
    actions_with_transfers,
)
from autoshard.comm.mesh import MeshContext
from autoshard.comm.p2p import Message, PipelineP2P, blank
from autoshard.errors import AutoshardError
from autoshard.graph.ir import Value
from autoshard.graph.joint import Input
from autoshard.graph.layout import local_shape
from autoshard.graph.sizes import concrete_shape, size_hints
from autoshard.lower.hoisting import hoist
from autoshard.lower.lowering import Lowering
from autoshard.lower.split import PartitionedProgram, split
from autoshard.options import Options
from autoshard.partition.stages import stages_of
from autoshard.planner.search import prepare
from autoshard.planner.simulate.pipeline import holders_in, replay
from autoshard.report.plan import Plan
from autoshard.rules.analysis import GraphAnalysis
from autoshard.runtime.execute.compiled_graph import Compiler, Toolchain
from autoshard.runtime.execute.compiled_stage import CompiledStage, HoistedState
from autoshard.runtime.execute.dtensors import gradient_for, parameter_of
from autoshard.runtime.execute.microbatches import Microbatches

STEP_LABEL = "autoshard step"  # the profiler's name for all of it
_FAILING_TOGETHER_SECONDS = 5.0


class _StageRun:
    """Runs one stage's microbatches for one call. Each pass empties `received`, and returns what is to be sent on."""

    def __init__(self, stage: CompiledStage, outputs: Sequence[int], batches: Microbatches) -> None:
        """`outputs` are the positions of the stage's outputs among the model's. This gathers the hoisted weights."""
        self._stage, self._variant, self._outputs, self._batches = stage, stage.backward(), outputs, batches
        self._saved: dict[int, list[Tensor]] = {}  # by microbatch, for its next pass
        self.hoisted = HoistedState(stage, self._variant)
        self.hoisted.gather(batches.tensors)
        self._tangents = [
            value
            and torch.full(concrete_shape(value.shape), batches.loss_weight, dtype=value.dtype, device=value.device)
            for value in stage.program.tangents
        ]

    def run(self, phase: int, microbatch: int, received: list[Tensor], trains: bool) -> Sequence[Tensor]:
        if phase == FORWARD:
            return self._forward(microbatch, received, trains)
        if phase == BACKWARD:
            return self._backward(microbatch, received)
        assert self._variant.weight_gradients is not None
        return self._accumulate(self._variant.weight_gradients.run(self._saved.pop(microbatch)))

    def _forward(self, microbatch: int, received: list[Tensor], trains: bool) -> Sequence[Tensor]:
        stage, batches = self._stage, self._batches
        tensors = [*batches.of(microbatch, stage.reads), *self.hoisted.weights, *received]
        received.clear()
        kept = [tensors[index] for index in (*stage.kept, *stage.parameters)]
        outputs, updates, leaving, saved = stage.run_forward(tensors)
        for position, tensor in zip(self._outputs, outputs, strict=True):
            batches.add_output(position, tensor)
        batches.updates.update(zip(stage.updated, updates, strict=True))
        if trains:
            self._saved[microbatch] = [*saved, *kept]
        return leaving

    def _backward(self, microbatch: int, received: list[Tensor]) -> Sequence[Tensor]:
        tensors: list[Any] = [*self._saved.pop(microbatch), *self._tangents, *received]
        received.clear()
        if (later := self._variant.weight_gradients) is None:
            return self._accumulate(self._variant.run(tensors))
        given, sent = [tensors[index] for index in later.given], len(self._stage.program.sent[1])
        results = {position: tensor for group in self._variant.run(tensors) for position, tensor in group.items()}
        ordered = [results[position] for position in range(len(results))]
        self._saved[microbatch] = given + ordered[sent:]
        return ordered[:sent]

    def _accumulate(self, groups: Iterator[dict[int, Tensor]]) -> Sequence[Tensor]:
        """Add up the gradients as a backward graph finishes them, and return its other results."""
        targets, sums, leaving = self._variant.backward.targets, self._variant.backward.epilogue.sums, {}
        for group in groups:
            while group:
                position, tensor = group.popitem()
                if position < len(targets):
                    self._batches.add_gradient(targets[position], tensor)
                elif position < len(targets) + len(sums):
                    self.hoisted.add(sums[position - len(targets)], tensor)
                else:
                    leaving[position] = tensor
                del tensor
        return [leaving[position] for position in sorted(leaving)]

    def reduce(self) -> None:
        """Run the epilogue, after the last microbatch."""
        for index, gradient in zip(self._variant.backward.epilogue.targets, self.hoisted.reduce(), strict=True):
            self._batches.add_gradient(index, gradient)


class ScheduledStep:
    """A scheduled step runs one plan for `forward_backward`, or for any call of a pipeline, on this rank's stages.

    It has the members of a `Step` that a program needs.
    """

    reads_seed = True

    def __init__(
        self, analysis: GraphAnalysis, options: Options, plan: Plan, comm: MeshContext, tools: Toolchain
    ) -> None:
        """`comm` is the whole mesh, and that of `tools` has the ranks of one stage."""
        self.plan, self._analysis, self._options, self._decisions = plan, analysis, options, plan.decisions
        self._comm, self._stage_comm, self._holders = comm, tools.comm, holders_in(plan.layouts, options)
        axis, joint = options.pipeline_axis, analysis.joint
        self._ranks, self._place = options.pipeline_ranks, 0 if axis is None else comm.coordinate[axis]
        interleaved = len(plan.decisions.stages) > self._ranks
        self._p2p = PipelineP2P(comm, axis, interleaved) if axis is not None and self._ranks > 1 else None
        self._is_compiled = tools.backend == "eager" or self._p2p is None  # otherwise only after a first run
        self._stages: dict[int, CompiledStage] = {}
        with size_hints(plan.decisions.sizes):
            parts = comm.run_or_raise_on_all(self._lower, slow=True)
            compiler = Compiler(tools, parts[self._place].program.blocks)

            def schedule() -> None:
                for number, part in parts.items():
                    self._stages[number] = CompiledStage(part, plan.decisions.for_stage(number), compiler, True)
                    self._stages[number].backward()

            comm.run_or_raise_on_all(schedule, slow=True)
        self.stage = self._stages[self._place]  # this rank's first
        self._inputs = self.stage.program.inputs
        own = [(index, item) for index, item in enumerate(joint.inputs) if item.kind != "carried"]
        self.updated = [index for index, item in own if item.update is not None]
        self.differentiated = [index for index, item in own if item.gradient is not None]
        self.random = bool(analysis.draws)

    def _lower(self) -> dict[int, PartitionedProgram]:
        decisions = self._decisions
        self._cut = stages_of(self._analysis, [stage.start for stage in decisions.stages])
        self._check_buffers()
        lowering, parts = Lowering(self._analysis, self._options, decisions), {}
        for number in range(self._place, len(self._cut), self._ranks):
            own = decisions.for_stage(number)
            program = hoist(lowering.stage(self._cut[number]), own.gathered_once, own.reduced_once)
            parts[number] = split(program, own.recomputed)
        return parts

    def _check_buffers(self) -> None:
        """Where each microbatch reads what the one before has left, that has to be in the same stage."""
        if self._analysis.joint.microbatch or self._decisions.microbatches == 1:
            return
        for stage in self._cut:
            for item in stage.reads - stage.updates:
                if item.update is not None:
                    raise AutoshardError(
                        f"One stage changes {item.name} and another reads it, so a microbatch would not see the one "
                        "before. Leave out join_batches=False or the pipeline."
                    )

    def peak_memory(self) -> int:
        """The fullest rank's, at the sizes that are assumed. This needs no other rank."""
        pricing = prepare(self._analysis, self._options)[2]
        return replay(self._analysis, self._decisions, pricing, self._holders).peak

    def _start(self, number: int, batches: Microbatches) -> _StageRun:
        return _StageRun(self._stages[number], sorted(self._cut[number].outputs), batches)

    def __call__(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        joint, trains = self._analysis.joint, self._options.whole_step
        with torch.no_grad(), without_autocast(), labelled(STEP_LABEL):
            if not self._is_compiled:
                self._comm.run_or_raise_on_all(lambda: self._compile(tensors), slow=True)
                self._is_compiled = True
            batches = Microbatches(joint, self._inputs, tensors, self._decisions.microbatches)
            earlier = self._earlier_gradients(tensors) if trains else {}
            batches.gradients.update(earlier)
            runs = {number: self._start(number, batches) for number in self._stages}
            if batches.needed_first:
                self._find_totals(batches, runs)
            self._follow_schedule(runs, trains)
            for run in runs.values():
                run.hoisted.drop()
            for run in runs.values() if trains else ():
                run.reduce()
            outputs = [self._output(position, batches) for position in range(len(joint.outputs))]
            for index in self.updated:
                self._update(index, tensors[index], batches)
            gradients: list[Any] = [
                None if i in earlier else self._gradient(i, tensors[i], batches) for i in self.differentiated
            ]
            leaves = [tensors[index] for index in self.differentiated]
            for number, index in enumerate(self.differentiated) if self._options.dtensor_params else ():
                if index < len(joint.parameters):
                    leaves[number] = parameter_of(leaves[number])
                    gradients[number] = gradient_for(leaves[number], gradients[number])
        if trains:
            token = _Delivery.apply(gradients, *leaves)
            with whole_tensors():  # for hooks, and for whatever made the inputs
                token.backward()
        return outputs

    def _compile(self, tensors: Sequence[Tensor]) -> None:
        """Each stage runs once on noise, so that all compile at the same time and none waits in a receive meanwhile."""
        batches = Microbatches(self._analysis.joint, self._inputs, tensors, self._decisions.microbatches)
        for number, stage in self._stages.items():
            run, received, trains = self._start(number, batches), _received(stage), self._options.whole_step
            try:
                with torch.autograd.set_detect_anomaly(False):  # noise may well give NaNs
                    for phase in range(self._decisions.phases(trains)):
                        run.run(phase, 0, list(map(_noise, received[phase])), trains)
            except (AutoshardError, torch.OutOfMemoryError):
                raise
            except RuntimeError:  # an op cannot take noise, so the rest is compiled when it is needed
                pass
            del run

    def _follow_schedule(self, runs: Mapping[int, _StageRun], trains: bool) -> None:
        """Torch has a loop for this too, but that keeps every tensor that it has sent until the end of the step.

        A stage that has failed goes on to receive, and to send zeros, so that none is left waiting. Then all raise.
        """
        failure: Exception | None = None
        p2p: Any = self._p2p  # without one, the schedule has only passes
        arriving: dict[Action, Message] = {}
        leaving: Sequence[Tensor] = ()
        schedule = actions_with_transfers(
            self._ranks, len(runs), self._decisions.microbatches, self._decisions.phases(trains)
        )
        for kind, action in schedule[self._place]:
            number, phase, microbatch = action
            values, backward = _received(self._stages[number])[phase], phase == BACKWARD
            if kind == RECEIVE:
                arriving[action] = p2p.receive(values, backward)
            elif kind == SEND:
                p2p.send(leaving, backward)
                leaving = ()
            else:
                received = p2p.take(arriving.pop(action), values) if action in arriving else []
                if failure is None:
                    try:
                        leaving = runs[number].run(phase, microbatch, received, trains)
                    except Exception as error:
                        if p2p is None or not self._can_go_on():
                            raise
                        failure = error
                if failure is not None and phase != WEIGHT_GRADIENTS:
                    leaving = [blank(value).zero_() for value in self._stages[number].program.sent[backward]]
        if p2p is not None:
            p2p.finish()
            self._comm.run_or_raise_on_all(functools.partial(_raise_if, failure))

    def _can_go_on(self) -> bool:
        """After an error: whether no other rank of this stage waits for this one in a collective."""
        is_alone = not any(stage.communicates for stage in self._stages.values())
        return is_alone or self._stage_comm.meet_within(_FAILING_TOGETHER_SECONDS, "an error in a stage")

    def _find_totals(self, batches: Microbatches, runs: Mapping[int, _StageRun]) -> None:
        self._follow_schedule(runs, trains=False)
        for item, running, total in batches.needed_first:
            holder = next(number for number, stage in enumerate(self._cut) if item in stage.updates)
            batches.tensors[total] = self._shared(batches.updates.get(running), self._inputs[total], holder)
        batches.updates.clear()

    def _shared(self, tensor: Tensor | None, like: Value, stage: int) -> Tensor:
        """What that stage has made, on every rank."""
        if self._p2p is None:
            assert tensor is not None
            return tensor
        return self._p2p.share(blank(like) if tensor is None else tensor, stage % self._ranks)

    def _output(self, position: int, batches: Microbatches) -> Tensor:
        output, made = self._analysis.joint.outputs[position], batches.outputs.get(position, [None])
        tensor = made[0] if len(made) == 1 else torch.stack(made).mean(0)  # type: ignore[arg-type]
        like = output.value.like(local_shape(output.value.shape, output.layout, self._options.mesh))
        return self._shared(tensor, like, next(n for n, stage in enumerate(self._cut) if position in stage.outputs))

    def _update(self, index: int, tensor: Tensor, batches: Microbatches) -> None:
        item = self._analysis.joint.inputs[index]
        stage = next(number for number, stage in enumerate(self._cut) if item in stage.updates)
        update = self._shared(batches.updates.get(index), self._inputs[index], stage)
        if self._is_here(item):
            tensor.copy_(update)

    def _is_here(self, item: Input) -> bool:
        return item.kind != "parameter" or self._place in self._holders[item.name]

    def _earlier_gradients(self, tensors: Sequence[Tensor]) -> dict[int, Tensor]:
        """Those that can be added to in place, so that they need no second copy."""
        if self._options.dtensor_params or any(has_gradient_hooks(tensors[index]) for index in self.differentiated):
            return {}
        inputs = self._analysis.joint.inputs
        alone = [
            i for i in self.differentiated if inputs[i].kind == "parameter" and len(self._holders[inputs[i].name]) == 1
        ]
        return {index: grad for index in alone if tensors[index].is_leaf and (grad := tensors[index].grad) is not None}

    def _gradient(self, index: int, tensor: Tensor, batches: Microbatches) -> Tensor:
        """A parameter of other stages gets an empty one, so that optimizers keep the same entries on all ranks."""
        item, gradient = self._analysis.joint.inputs[index], batches.take_gradient(index)
        if item.kind != "parameter":
            stage = next(number for number, stage in enumerate(self._cut) if item in stage.gradients)
            return self._shared(gradient, self._inputs[index].like(tensor.shape), stage)
        gradient, holders = torch.zeros_like(tensor) if gradient is None else gradient, self._holders[item.name]
        if self._p2p is not None and len(holders) > 1 and self._place in holders:
            return self._p2p.add_up(gradient, holders)
        return gradient


class _Delivery(torch.autograd.Function):
    """Hands finished gradients to autograd, which runs the hooks and goes on into whatever made the inputs."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor | None], *leaves: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.zeros((), device=leaves[0].device)

    @staticmethod
    def backward(ctx: Any, token: Tensor) -> tuple[Tensor | None, ...]:
        gradients = None, *ctx.gradients
        ctx.gradients.clear()  # autograd copies a gradient that anything else still holds
        return gradients


def _received(stage: CompiledStage) -> tuple[Sequence[Value], ...]:
    """What each pass gets from a neighbouring stage."""
    return *stage.program.received, ()


def _raise_if(failure: Exception | None) -> None:
    if failure is not None:
        raise AutoshardError(
            f"A stage of the pipeline failed, with {type(failure).__name__}: {failure}\nThe parameters are unharmed, "
            "and autoshard.save works. To go on, first clear the gradients."
        ) from failure


def _noise(value: Value) -> Tensor:
    """From a generator of its own, so that the user's is left alone. Integers may be indices, and so are zero."""
    shape = concrete_shape(value.shape)
    if not value.dtype.is_floating_point:
        return torch.zeros(shape, dtype=value.dtype, device=value.device)
    return torch.rand(shape, generator=torch.Generator(value.device), device=value.device).to(value.dtype)
