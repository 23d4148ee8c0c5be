"""Counts a rank's memory over one step: what is there throughout, and what the graphs add to it."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from autoshard.costs.optimizers import chunk_bytes, round_elements, window_bytes
from autoshard.graph.ir import Node, Value
from autoshard.graph.layout import padded_shape
from autoshard.lower.backward import BackwardGraph
from autoshard.lower.calls import distinct_nodes
from autoshard.lower.local import GRADIENT, LOAD, WEIGHT, Graph, is_call
from autoshard.lower.lowering import RankProgram
from autoshard.lower.split import PartitionedProgram
from autoshard.options import Options
from autoshard.passes.memory import Liveness, MemoryAssumptions
from autoshard.passes.schedule import held_by_user
from autoshard.plan.decisions import Decisions
from autoshard.rules.analysis import GraphAnalysis

_MUON_BYTES = 10  # for each element of a round: what has arrived, and an iteration's operands and results, in bfloat16
_SCALAR_BYTES, _SPARE_SCALARS = 8, 64  # each parameter has a step count; the rest are coordinates, seeds and the like


class LiveTensor(NamedTuple):
    """A live tensor is one that is in memory at the peak."""

    value: Value
    maker: Node | None
    lasting: bool  # whether it lasts from one pass to the next


class MemoryUsage(NamedTuple):
    """A memory usage has one stage's bytes in use through forward, backward and the optimizer's step."""

    parts: PartitionedProgram
    backward: BackwardGraph
    passes: tuple[Liveness, ...]  # forward, and then those of `backward`
    outside: tuple[int, ...]  # the bytes that are held beside each graph
    optimizer: int
    waiting: int  # the part of `outside` that other microbatches have saved

    def peak_of(self, phase: int) -> int:
        return self.outside[phase] + int(self.passes[phase].in_use.max())

    @property
    def peak(self) -> int:
        return max(self.peak_of(self.peak_phase), self.optimizer)

    @property
    def saved_bytes(self) -> int:
        return self.parts.saved_bytes

    @property
    def peak_phase(self) -> int:
        """Which graph holds the most."""
        return max(range(len(self.passes)), key=self.peak_of)

    def at_peak(self) -> tuple[list[LiveTensor], int]:
        """The graphs' tensors when they hold the most, and the scratch memory of the op that runs then."""
        liveness, maker = self.passes[self.peak_phase], dict[Value, Node]()
        for nodes in (self.parts.forward.nodes, *(own.graph.nodes for own in self.passes[: self.peak_phase + 1])):
            maker.update((value, node) for node in distinct_nodes(nodes) for value in node.results)
            for call in filter(is_call, nodes):
                maker.update(zip(call.results, map(maker.__getitem__, call.target.graph.outputs), strict=True))
        saved = set(self.parts.saved_owners.values()) if self.peak_phase else set()
        saved.update(liveness.freed.values() if self.peak_phase > 1 else ())
        alive, scratch = liveness.at(int(liveness.in_use.argmax()))
        return [LiveTensor(value, maker.get(value), returned or value in saved) for value, returned in alive], scratch


class ResidentMemory(NamedTuple):
    """Resident memory is what a rank holds through a step of several microbatches or stages, beside one pass."""

    absent: Collection[int]  # the parameters that lie on other stages, by their positions
    reduced_once: Collection[int]  # those whose gradients are summed in `between`, and not in their shards
    between: Mapping[str, int]  # by kind, what lasts from the first microbatch to the last
    in_flight: float = 1.0  # how many times the stage's saved tensors are waiting for backward
    put_off: float = 0.0  # how many other microbatches' worth of its tensors are waiting for the weight gradients


class Footprint:
    """A footprint counts the memory of one lowered program, under the options' optimizer, accumulation and device."""

    def __init__(
        self,
        analysis: GraphAnalysis,
        options: Options,
        program: RankProgram,
        decisions: Decisions,
        residents: ResidentMemory,
    ) -> None:
        self._options, self._program, device_type = options, program, options.cost_model.device_type
        self.counting = MemoryAssumptions(device_type, options.fused, options.frees_gradients)
        stored = list(zip(analysis.joint.inputs, program.inputs, strict=True))
        stored = [pair for index, pair in enumerate(stored) if index not in residents.absent]
        on_host, state_on_host = set(decisions.offloaded.parameters), set(decisions.offloaded.state)
        self.steps = {
            local: options.optimizer.step(i.name, i.value.shape, i.dtype, i.name in on_host, i.name in state_on_host)
            for i, local in stored
            if analysis.trains(i)
        }
        offloaded = {local for item, local in stored if item.kind == "parameter" and item.name in on_host}
        self.trained = [local for local in self.steps if local not in offloaded]  # whose gradients are on the device
        gradients = sum(local.nbytes for local in self.trained)
        if not options.accumulation:
            late = [program.inputs[index] for index in residents.reduced_once]
            gradients -= sum(local.nbytes for local in late if local not in offloaded)
        state = [(int(step.state * local.nbytes), step.streamed) for local, step in self.steps.items()]
        self.on_host = {
            "parameters": sum(local.nbytes for local in offloaded),
            "optimizer state": sum(size for size, streamed in state if streamed),
            "gradients": self.pinned_bytes(offloaded & self.steps.keys()),
        }
        self.in_flight, self._put_off, self._between = residents.in_flight, residents.put_off, residents.between
        self.fixed = {
            "parameters": sum(v.nbytes for item, v in stored if item.kind == "parameter" and v not in offloaded),
            "optimizer state": sum(size for size, streamed in state if not streamed),
            "gradients": gradients if options.accumulation or options.whole_step else 0,
            "buffers and inputs": sum(local.nbytes for item, local in stored if item.kind != "parameter"),
        }
        self.fixed["buffers and inputs"] += _SCALAR_BYTES * (len(self.steps) + _SPARE_SCALARS)
        if microbatch := analysis.joint.microbatch:  # the caller has all rows, and gets all their gradients
            pieces = [(1 + item.requires_grad) * local.nbytes for item, local in stored if item in microbatch.pieces]
            self.fixed["buffers and inputs"] += microbatch.count * sum(pieces)
        self._trimmed_gradients = 0
        if options.dtensor_params:  # a DTensor's short shard is padded for the graphs, and its gradient trimmed
            for (item, local), layout in zip(stored, decisions.storage, strict=False):
                if padded_shape(item.value.shape, layout, options.mesh) != item.value.shape:
                    self.fixed["padded copies"] = self.fixed.get("padded copies", 0) + local.nbytes
                    self._trimmed_gradients += local.nbytes if item.gradient is not None else 0
        self.fixed_bytes = sum(self.fixed.values()) + sum(self._between.values())
        self.beside_graphs = self.fixed_bytes + self._trimmed_gradients  # which the passes cannot spend
        self.is_streamed = any(step.streamed for step in self.steps.values())
        self.optimizer_scratch = self._optimizer_scratch()

    def _optimizer_scratch(self) -> int:
        """On a GPU torch steps all parameters at once, with one scratch copy, and on a CPU one at a time, with two."""
        sizes = [local.nbytes for local, step in self.steps.items() if step.state and not step.matrix]
        largest, chunk = max(sizes, default=0), chunk_bytes(local.nbytes for local in self.steps)
        if self._options.optimizer.is_fused:
            scratch = 0
        elif self.counting.device_type == "cpu":
            scratch = 2 * largest
        else:
            scratch = min(sum(sizes), max(largest, chunk)) if self.is_streamed else sum(sizes)
        if matrices := [math.prod(step.matrix) for step in self.steps.values() if step.matrix]:
            scratch = max(scratch, _MUON_BYTES * round_elements(matrices, math.prod(self._options.mesh)))
        streamed = {local: step.streamed for local, step in self.steps.items() if step.streamed}
        window = window_bytes(chunk, [local.nbytes for local in streamed])
        return scratch + int(window * max(streamed.values(), default=0))

    def pinned_bytes(self, values: Iterable[Value]) -> int:
        """What they take in torch's pool of pinned memory, which rounds each up to a power of two."""
        sizes = [value.nbytes for value in values if value.nbytes]
        return sum(sizes if self.counting.device_type == "cpu" else (1 << (size - 1).bit_length() for size in sizes))

    def usage(self, parts: PartitionedProgram, backward: BackwardGraph, graphs: Sequence[Graph] = ()) -> MemoryUsage:
        """`graphs` take the place of the passes' own, after the graph passes."""
        plain = (parts.forward, parts.freed[0]), *backward.passes
        pairs = zip(graphs or [graph for graph, _ in plain], plain, strict=True)
        return self.usage_of(parts, backward, tuple(Liveness(graph, own[1], self.counting) for graph, own in pairs))

    def usage_of(self, parts: PartitionedProgram, backward: BackwardGraph, passes: tuple[Liveness, ...]) -> MemoryUsage:
        """For graphs that have been counted already. A stored plan's passes may have counted for other options."""
        if passes[0].assumptions != self.counting:
            return self.usage(parts, backward, [own.graph for own in passes])
        waiting = int((self.in_flight - 1) * parts.saved_bytes) if self.in_flight > 1 else 0
        waiting += int(self._put_off * backward.held_bytes)
        fixed = self.fixed_bytes + waiting
        outside = fixed, *[fixed + held_by_user(parts, backward) + self._trimmed_gradients] * len(backward.passes)
        optimizer = sum(self.in_optimizer().values()) if backward.targets or self._options.whole_step else 0
        return MemoryUsage(parts, backward, passes, outside, optimizer, waiting)

    def in_optimizer(self) -> dict[str, int]:
        return self.fixed | {
            "gradients": sum(value.nbytes for value in self.trained),
            "activations": sum(value.nbytes for value in self._program.outputs),
            "gathered weights": 0,
            "temporaries": self.optimizer_scratch,
        }

    def throughout(self) -> dict[str, int]:
        """What is there beside every graph."""
        kinds = self.fixed | {"activations": 0, "gathered weights": 0, "temporaries": 0}
        return kinds | {kind: kinds.get(kind, 0) + size for kind, size in self._between.items()}

    def in_passes(self, usage: MemoryUsage) -> dict[str, int]:
        (alive, scratch), kinds = usage.at_peak(), self.throughout()
        kinds["activations"] += usage.waiting
        kinds["temporaries"] += scratch
        if usage.peak_phase:
            kinds["activations"] += held_by_user(usage.parts, usage.backward)
            kinds["temporaries"] += self._trimmed_gradients
        for value, maker, lasting in alive:
            stream = maker.note.stream if maker else ""
            if maker is not None and maker.target is LOAD and not maker.note.parameter:
                kinds["activations"] += value.nbytes
            elif stream == WEIGHT:
                kinds["gathered weights"] += value.nbytes
            elif not lasting:
                kinds["temporaries"] += value.nbytes
            else:
                kinds["gradients" if stream == GRADIENT else "activations"] += value.nbytes
        return kinds
