"""Counts a rank's memory over one step: what is there throughout, and what the graphs add to it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from autoshard.graph.ir import Node, Value
from autoshard.graph.layout import Layout, padded_shape
from autoshard.lower.backward import BackwardGraph
from autoshard.lower.calls import distinct_nodes
from autoshard.lower.local import GRADIENT, WEIGHT, Graph, is_call
from autoshard.lower.lowering import RankProgram
from autoshard.lower.split import PartitionedProgram
from autoshard.options import Options
from autoshard.passes.memory import Liveness, MemoryAssumptions
from autoshard.passes.schedule import held_by_user
from autoshard.rules.analysis import GraphAnalysis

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
    passes: tuple[Liveness, Liveness]
    outside: tuple[int, int]  # the bytes that are held beside each graph
    optimizer: int
    waiting: int  # the part of `outside` that other microbatches have saved

    @property
    def graphs(self) -> tuple[Graph, Graph]:
        return self.passes[0].graph, self.passes[1].graph

    def peak_of(self, phase: int) -> int:
        return self.outside[phase] + int(self.passes[phase].in_use.max())

    @property
    def peak(self) -> int:
        return max(self.peak_of(0), self.peak_of(1), self.optimizer)

    @property
    def saved_bytes(self) -> int:
        return self.parts.saved_bytes

    @property
    def peak_phase(self) -> int:
        """Which graph holds the most."""
        return int(self.peak_of(1) > self.peak_of(0))

    def at_peak(self) -> tuple[list[LiveTensor], int]:
        """The graphs' tensors when they hold the most, and the scratch memory of the op that runs then."""
        liveness, maker = self.passes[self.peak_phase], dict[Value, Node]()
        for nodes in (self.parts.forward.nodes, liveness.graph.nodes):
            maker.update((value, node) for node in distinct_nodes(nodes) for value in node.results)
            for call in filter(is_call, nodes):
                maker.update(zip(call.results, map(maker.__getitem__, call.target.graph.outputs), strict=True))
        saved = set(self.parts.saved_owners.values()) if self.peak_phase else set()
        alive, scratch = liveness.at(int(liveness.in_use.argmax()))
        return [LiveTensor(value, maker.get(value), returned or value in saved) for value, returned in alive], scratch


class ResidentMemory(NamedTuple):
    """Resident memory is what a rank holds through a step of several microbatches or stages, beside one pass."""

    absent: Collection[int]  # the parameters that lie on other stages, by their positions
    reduced_once: Collection[int]  # those whose gradients are summed in `between`, and not in their shards
    between: Mapping[str, int]  # by kind, what lasts from the first microbatch to the last
    in_flight: float = 1.0  # how many times the stage's saved tensors are waiting for backward


class Footprint:
    """A footprint counts the memory of one lowered program, under the options' optimizer, accumulation and device."""

    def __init__(
        self,
        analysis: GraphAnalysis,
        options: Options,
        program: RankProgram,
        storage: Sequence[Layout],
        residents: ResidentMemory,
    ) -> None:
        self._options, self._program, device_type = options, program, options.cost_model.device_type
        self.counting = MemoryAssumptions(device_type, options.fused, options.frees_gradients)
        stored = list(zip(analysis.joint.inputs, program.inputs, strict=True))
        stored = [pair for index, pair in enumerate(stored) if index not in residents.absent]
        self.trained = [local for item, local in stored if analysis.trains(item)]
        gradients = trained = sum(local.nbytes for local in self.trained)
        if not options.accumulation:
            gradients -= sum(program.inputs[index].nbytes for index in residents.reduced_once)
        self.in_flight, self._between = residents.in_flight, residents.between
        self.fixed = {
            "parameters": sum(local.nbytes for item, local in stored if item.kind == "parameter"),
            "optimizer state": int(options.optimizer_state * trained),
            "gradients": gradients if options.accumulation or options.whole_step else 0,
            "buffers and inputs": sum(local.nbytes for item, local in stored if item.kind != "parameter"),
        }
        self.fixed["buffers and inputs"] += _SCALAR_BYTES * (len(self.trained) + _SPARE_SCALARS)
        if microbatch := analysis.joint.microbatch:  # the caller has all rows, and gets all their gradients
            pieces = [(1 + item.requires_grad) * local.nbytes for item, local in stored if item in microbatch.pieces]
            self.fixed["buffers and inputs"] += microbatch.count * sum(pieces)
        self._trimmed_gradients = 0
        if options.dtensor_params:  # a DTensor's short shard is padded for the graphs, and its gradient trimmed
            for (item, local), layout in zip(stored, storage, strict=False):
                if padded_shape(item.value.shape, layout, options.mesh) != item.value.shape:
                    self.fixed["padded copies"] = self.fixed.get("padded copies", 0) + local.nbytes
                    self._trimmed_gradients += local.nbytes if item.gradient is not None else 0
        self.fixed_bytes = sum(self.fixed.values()) + sum(self._between.values())
        self.beside_graphs = self.fixed_bytes + self._trimmed_gradients  # which the passes cannot spend
        # On a GPU torch steps all parameters at once, with one scratch copy; on a CPU one at a time, with two.
        scratch = trained if device_type != "cpu" else 2 * max((v.nbytes for v in self.trained), default=0)
        self.optimizer_scratch = scratch if options.optimizer_state else 0

    def usage(self, parts: PartitionedProgram, backward: BackwardGraph, graphs: tuple[Graph, Graph]) -> MemoryUsage:
        freed = parts.freed
        passes = Liveness(graphs[0], freed[0], self.counting), Liveness(graphs[1], freed[1], self.counting)
        return self.usage_of(parts, backward, passes)

    def usage_of(
        self, parts: PartitionedProgram, backward: BackwardGraph, passes: tuple[Liveness, Liveness]
    ) -> MemoryUsage:
        """For graphs that have been counted already. A stored plan's passes may have counted for other options."""
        if passes[0].assumptions != self.counting:
            return self.usage(parts, backward, (passes[0].graph, passes[1].graph))
        waiting = int((self.in_flight - 1) * parts.saved_bytes) if self.in_flight > 1 else 0
        fixed = self.fixed_bytes + waiting
        outside = fixed, fixed + held_by_user(parts, backward) + self._trimmed_gradients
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
            if stream == WEIGHT:
                kinds["gathered weights"] += value.nbytes
            elif not lasting:
                kinds["temporaries"] += value.nbytes
            else:
                kinds["gradients" if stream == GRADIENT else "activations"] += value.nbytes
        return kinds
