"""The compiled graphs of one pipeline stage. A model without a pipeline is a single stage.

Two drivers run a stage. `Step` runs forward at once, and backward when autograd asks. `ScheduledStep` runs both for
each microbatch, in the order of a pipeline schedule.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, fx

from autoshard._torch.storage import WriteWatch
from autoshard.comm.p2p import blank
from autoshard.graph.ir import Value
from autoshard.graph.sizes import size_hints
from autoshard.lower.backward import BackwardGraph, backward_for
from autoshard.lower.local import Graph, free_values
from autoshard.lower.split import PartitionedProgram
from autoshard.passes.schedule import schedule_backward, schedule_forward, schedule_once
from autoshard.plan.decisions import Decisions
from autoshard.runtime.execute.compiled_graph import CompiledGraph, Compiler, labels_of
from autoshard.runtime.execute.dtensors import stored_in


class WeightGradients(NamedTuple):
    """Holds the compiled graph of the weight gradients that a zero-bubble schedule puts off."""

    compiled: CompiledGraph
    given: list[int]  # the inputs that the first pass does not return, as positions among the tensors that it takes
    feeds: list[int]  # all inputs, as positions among those and what the first pass returns beyond what is sent

    def run(self, tensors: list[Tensor]) -> Iterator[dict[int, Tensor]]:
        """Like `BackwardVariant.run`."""
        return self.compiled.in_groups(_take(tensors, self.feeds))


class BackwardVariant(NamedTuple):
    """A backward variant is the backward graph for one set of outputs that got a gradient, with its epilogue."""

    backward: BackwardGraph
    compiled: CompiledGraph  # of the first pass
    feeds: list[int]  # its inputs, as positions among the tensors that `run` takes
    epilogue: CompiledGraph
    weight_gradients: WeightGradients | None  # the second pass, under a zero-bubble schedule

    def run(self, tensors: list[Any]) -> Iterator[dict[int, Tensor]]:
        """Yield the results by their positions, in groups as they are finished. This empties `tensors`.

        They are what forward has saved, the stage's `kept` and `parameters`, the tangents, and what it has received.
        """
        return self.compiled.in_groups(_take(tensors, self.feeds))


class CompiledStage:
    """A compiled stage has a forward graph, the variants of its backward graph, and a prologue that gathers weights.

    A call's tensors are numbered: the graph's inputs, which begin with the parameters, then the coordinates, the seed,
    the prologue's weights, and what the stage receives. The ranks of a stage make it, and run each graph, together.
    """

    def __init__(self, parts: PartitionedProgram, decisions: Decisions, compiler: Compiler, is_scheduled: bool) -> None:
        """`is_scheduled` says that a schedule drives it, and not autograd."""
        program, tools, joint = parts.program, compiler.tools, parts.program.analysis.joint
        self.parts, self.program, self.decisions, self.compiler = parts, program, decisions, compiler
        self._is_scheduled, self.expected = is_scheduled, tuple(output.expected for output in joint.outputs)
        with size_hints(decisions.sizes):
            graph = tools.schedule(partial(schedule_forward, parts, mesh=tools.comm.shape), decisions)
            self.prologue = self._hoisted(program.prologue, (), "forward")
        given, count = [*program.given, *program.received[0]], len(joint.parameters)
        self.position = position = {value: index for index, value in enumerate(given)}
        self._feeds = [position[value] for value in graph.inputs]
        self.updated = [index for index, update in enumerate(program.updates) if update is not None]
        self.differentiated = [index for index, gradient in enumerate(program.gradients) if gradient is not None]
        compiler.labels.update(labels_of(program, tools.comm.axis_names))
        if is_scheduled:  # the next microbatch reads the updates, and the inputs are overwritten only at the end
            self.forward = CompiledGraph(graph, compiler, "forward", len(program.outputs) + len(self.updated))
        else:
            overwritten = [number for number, index in enumerate(self._feeds) if index in self.updated]
            self.forward = CompiledGraph(graph, compiler, "forward", len(program.outputs), overwritten)
        read_later = free_values(parts.backward, [*filter(None, parts.gradients), *program.sent[1]])
        later = [position[value] for value in read_later if value in position]
        used = {*self._feeds, *later, *self.differentiated, *decisions.gathered_once}
        self.parameters = sorted(index for index in used if index < count)
        # Of the other tensors, those that either pass reads, and those that backward reads.
        self.reads = sorted(index for index in {*self._feeds, *later} if index >= count)
        self.kept = [index for index in later if index >= count]
        pool = [*parts.saved, *(given[i] for i in (*self.kept, *self.parameters)), *program.tangents]
        self._pool: dict[Value | None, int] = {v: index for index, v in enumerate([*pool, *program.received[1]])}
        self.variants: dict[tuple[tuple[bool, ...], bool], BackwardVariant] = {}

    def run_forward(self, tensors: list[Tensor] | dict[int, Tensor]) -> tuple[Sequence[Tensor], ...]:
        """Return the outputs, the `updated` inputs' new values, what is sent on, and what is saved for backward.

        This empties `tensors`, so that each is freed after its last use.
        """
        results, outputs = self.forward(_take(tensors, self._feeds)), len(self.program.outputs)
        updates = outputs + len(self.updated)
        sent = updates + len(self.program.sent[0])
        return results[:outputs], results[outputs:updates], results[updates:sent], results[sent:]

    def backward(self, present: tuple[bool, ...] | None = None, defer: bool = False) -> BackwardVariant:
        """Return the variant for the outputs that got a gradient, by default the usual ones. It is made on demand.

        With `defer`, as under `no_sync`, it leaves its all-reduces for later, and its reduce-scatters to the epilogue.
        """
        key = (self.expected if present is None else present), defer
        if key not in self.variants:
            tools, parts = self.compiler.tools, self.parts
            mesh, has_epilogue = tools.comm.shape, defer or self._is_scheduled
            with size_hints(self.decisions.sizes):
                backward = tools.comm.run_or_raise_on_all(
                    lambda: backward_for(parts, key[0], mesh, defer, has_epilogue), slow=True
                )
                graph, *later = (
                    tools.schedule(partial(schedule_backward, parts, backward, mesh=mesh, number=n), self.decisions)
                    for n in range(len(backward.passes))
                )
                epilogue = self._hoisted(backward.epilogue.graph, backward.epilogue.sums, "backward")
            sent = len(self.program.sent[1])
            compiled = CompiledGraph(graph, self.compiler, "backward", 0 if later else len(graph.outputs) - sent)
            second = self._weight_gradients(later[0], graph.outputs[sent:]) if later else None
            feeds = [self._pool[value] for value in graph.inputs]
            self.variants[key] = BackwardVariant(backward, compiled, feeds, epilogue, second)
        return self.variants[key]

    def _weight_gradients(self, graph: Graph, held: Sequence[Value]) -> WeightGradients:
        given = [value for value in graph.inputs if value not in held]
        position = {value: index for index, value in enumerate([*given, *held])}
        compiled = CompiledGraph(graph, self.compiler, "backward", len(graph.outputs))
        return WeightGradients(compiled, [self._pool[v] for v in given], [position[v] for v in graph.inputs])

    def _hoisted(self, graph: Graph, freed: Sequence[Value], phase: str) -> CompiledGraph:
        """A prologue or an epilogue only moves and casts tensors, so it runs eagerly."""
        tools = dataclasses.replace(self.compiler.tools, backend="eager", user_passes=())
        if graph.nodes:
            graph = tools.schedule(partial(schedule_once, graph, freed, mesh=tools.comm.shape), self.decisions)
        return CompiledGraph(graph, Compiler(tools), phase, 0)

    @property
    def communicates(self) -> bool:
        """Whether a microbatch's passes have any collective."""
        variant = self.backward()
        graphs = [self.forward, variant.compiled, *(own.compiled for own in [variant.weight_gradients] if own)]
        return any(graph.communicates for graph in graphs)

    def modules(self) -> tuple[fx.GraphModule, fx.GraphModule]:
        return self.forward.module, self.backward().compiled.module


def _take(tensors: list[Any] | dict[int, Tensor], positions: Sequence[int]) -> list[Tensor]:
    taken = list(map(tensors.__getitem__, positions))
    tensors.clear()
    return taken


class HoistedState:
    """Holds the weights that a stage's prologue has gathered, and the gradient sums that its epilogue will reduce.

    `forward_backward` has one for the microbatches of a call. Under `no_sync`, the model's `GradAccumulator` keeps one
    from call to call. The stage's ranks gather and reduce together.
    """

    def __init__(self, stage: CompiledStage, variant: BackwardVariant | None = None) -> None:
        self.weights: Sequence[Tensor] = ()
        self.variant = variant  # the backward graph whose terms are being added up, until they are reduced
        self.parameters: Sequence[Tensor] = ()  # under no_sync, those that get the epilogue's gradients
        self._stage = stage
        self._coordinates: dict[Value, Tensor] = {}
        self._sums: dict[Value, Tensor] = {}
        self._watch: WriteWatch | None = None

    def gather(self, tensors: Sequence[Tensor]) -> None:
        """Run the prologue, given a call's tensors up to the coordinates."""
        stage, position = self._stage, self._stage.position
        self._coordinates = {value: tensors[position[value]] for value in stage.program.coordinates}
        self.weights = stage.prologue([tensors[position[value]] for value in stage.prologue.graph.inputs])

    def gather_once(self, tensors: Sequence[Tensor]) -> None:
        """Gather unless an earlier call has. The user's code runs between calls, so the shards are watched."""
        if self._watch is None:
            self.gather(tensors)
            self._watch = WriteWatch(self._shards(tensors))

    def _shards(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        return [stored_in(parameters[index]) for index in self._stage.decisions.gathered_once]

    def is_stale(self, parameters: Sequence[Tensor]) -> bool:
        return self._watch is not None and self._watch.has_changed(self._shards(parameters))

    def drop(self) -> None:
        """Free the weights. The sums stay."""
        if self._watch is not None:
            self._watch.end()
        self._watch, self.weights = None, ()

    def add(self, value: Value, term: Tensor) -> None:
        """Add a term to one of the epilogue's sums. The first term becomes the sum."""
        if value in self._sums:
            self._sums[value].add_(term)
        else:
            self._sums[value] = term.to(value.dtype)

    def reduce(self) -> Sequence[Tensor]:
        """Run the epilogue, which frees each sum once it has read it. A sum that got no term is zero."""
        assert self.variant is not None
        epilogue, given = self.variant.epilogue, self._coordinates | self._sums
        self.variant, self._sums = None, {}
        return epilogue([given.pop(v) if v in given else blank(v).zero_() for v in epilogue.graph.inputs])
