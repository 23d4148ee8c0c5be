"""One stage's graphs, compiled: a microbatch's two passes, and what runs before the first and after the last."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from torch import Tensor, fx

from autoshard.graph.ir import Value
from autoshard.lower.backward import backward_for
from autoshard.lower.hoisting import Epilogue
from autoshard.lower.local import Graph
from autoshard.lower.split import PartitionedProgram
from autoshard.passes.schedule import schedule_backward, schedule_forward, schedule_once
from autoshard.plan.decisions import Decisions
from autoshard.runtime.execute.compiled_graph import CompiledGraph, Compiler, Toolchain


class HoistedGraph:
    """A prologue or an epilogue graph. These only move and cast tensors, so they are not compiled."""

    def __init__(self, graph: Graph, freed: Sequence[Value], decisions: Decisions, tools: Toolchain) -> None:
        self.graph, tools = graph, dataclasses.replace(tools, backend="eager", user_passes=())
        if graph.nodes:
            self.graph = tools.schedule(partial(schedule_once, graph, freed, mesh=tools.comm.shape), decisions)
        self._compiled = Compiler(tools, {}).graph(self.graph, 0)

    def __call__(self, given: Mapping[Value, Tensor], freed: dict[Value, Tensor] | None = None) -> Sequence[Tensor]:
        """It empties `freed`, so that each of those tensors goes once it has been read."""
        box = [freed.pop(value) if freed and value in freed else given[value] for value in self.graph.inputs]
        return self._compiled(box)

    @classmethod
    def epilogue(cls, epilogue: Epilogue, decisions: Decisions, tools: Toolchain) -> HoistedGraph:
        return cls(epilogue.graph, epilogue.sums, decisions, tools)


class StageGraphs:
    """The ranks of a stage make it, and call each graph, together."""

    def __init__(self, parts: PartitionedProgram, decisions: Decisions, compiler: Compiler) -> None:
        self.parts, self.program, tools = parts, parts.program, compiler.tools
        mesh, expected = tools.comm.shape, [output.expected for output in parts.program.analysis.joint.outputs]
        self.backward = tools.comm.run_or_raise_on_all(lambda: backward_for(parts, expected, mesh), slow=True)
        forward = tools.schedule(partial(schedule_forward, parts, mesh=mesh), decisions)
        backward = tools.schedule(partial(schedule_backward, parts, self.backward, mesh=mesh), decisions)
        self.updated = [index for index, update in enumerate(self.program.updates) if update is not None]
        returned = len(self.program.outputs) + len(self.updated)
        self.passes: tuple[CompiledGraph, CompiledGraph] = (
            compiler.graph(forward, returned),
            compiler.graph(backward, len(backward.outputs) - len(self.program.sent[1])),
        )
        self.prologue = HoistedGraph(self.program.prologue, (), decisions, tools)
        self.epilogue = HoistedGraph.epilogue(self.backward.epilogue, decisions, tools)

    def run(
        self, backward: bool, given: Mapping[Value, Tensor], freed: dict[Value, Tensor]
    ) -> Iterator[dict[int, Tensor]]:
        """Yields the outputs by their positions as they are finished. It empties `freed`."""
        compiled = self.passes[backward]
        box = [freed[value] if value in freed else given[value] for value in compiled.graph.inputs]
        freed.clear()
        return compiled.in_groups(box)

    @functools.cached_property
    def ends(self) -> tuple[int, int, int]:
        """Where the outputs, the updates and the sent values end among forward's results."""
        updates = len(self.program.outputs) + len(self.updated)
        return len(self.program.outputs), updates, updates + len(self.program.sent[0])

    def modules(self) -> tuple[fx.GraphModule, fx.GraphModule]:
        return self.passes[0].module, self.passes[1].module
