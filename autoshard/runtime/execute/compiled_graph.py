"""One graph on a live mesh. It is compiled on its first call, when the strides of its inputs are known."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, fx

from autoshard._torch.inductor import annotate
from autoshard._torch.overrides import whole_tensors
from autoshard._torch.tracing import paused_gc
from autoshard.comm.mesh import MeshContext
from autoshard.compile.backends import Backend, Boxed, compile_module
from autoshard.compile.emit import CollectiveStyle, at_assumed_sizes, to_module
from autoshard.errors import AutoshardError, show_skipped_pass
from autoshard.graph.blocks import BlockOrder
from autoshard.graph.ir import GroupName, Value
from autoshard.graph.sizes import hinted_sizes
from autoshard.lower.calls import distinct_nodes, inline
from autoshard.lower.local import Graph, is_call, is_comm, is_transfer
from autoshard.lower.lowering import RankProgram
from autoshard.lower.pieces import GraphPiece, structural_key
from autoshard.passes.schedule import ScheduledGraph
from autoshard.plan.decisions import Decisions
from autoshard.progress import Progress
from autoshard.runtime.debug.source import PieceSource
from autoshard.runtime.debug.watch import GraphWatch, is_watching
from autoshard.runtime.execute.piecewise import Fetch, PiecewiseRun, run_piece


@dataclass(frozen=True)
class Toolchain:
    """A toolchain has the ranks, the backend and the user's passes with which graphs are turned into functions."""

    comm: MeshContext
    backend: Backend
    user_passes: Sequence[Callable[[fx.GraphModule], Any]]
    warned: set[int | str] = field(default_factory=set)  # the passes that have failed; the user's by position
    fetch: Fetch | None = None

    def schedule(self, run: Callable[[Decisions], ScheduledGraph], decisions: Decisions) -> Graph:
        """The graph after the built-in passes, without those that fail on any rank."""
        while True:
            scheduled = self.comm.run_or_raise_on_all(functools.partial(run, decisions), slow=True)
            anywhere = {name: error for errors in self.comm.gather(scheduled.failed) for name, error in errors.items()}
            if not anywhere:
                return scheduled.graph
            for name, error in anywhere.items():
                self.skipping(name, name, error)
            decisions = replace(decisions, passes=tuple(name for name in decisions.passes if name not in anywhere))

    def skipping(self, key: int | str, name: object, error: object) -> None:
        if key not in self.warned:
            self.warned.add(key)
            self.comm.run_or_raise_on_all(lambda: self.comm.warn(show_skipped_pass(name, error)))

    def group_names(self, graph: Graph) -> dict[tuple[int, ...], str]:
        """Of the process groups that the graph uses. All ranks must ask together."""
        nodes = list(distinct_nodes(graph.nodes))
        used = {node.target.axes for node in nodes if is_comm(node) and not is_transfer(node)}
        used |= {item.axes for node in nodes for item in node.args if isinstance(item, GroupName)}
        return {axes: self.comm.groups.name(axes) for axes in sorted(used)}


def labels_of(program: RankProgram, axis_names: Sequence[str]) -> dict[Value, str]:
    """The names that a program's inputs have in its modules."""
    names = [*program.names, *(f"rank_{name}" for name in axis_names), "seed"]
    labels = dict(zip(program.given, names, strict=False))
    labels |= {value: value.node.note.parameter for value in program.prologue.outputs if value.node is not None}
    labels |= {value: "received" for values in program.received for value in values}
    return labels | {value: "tangent" for value in program.tangents if value is not None}


class Compiler:
    """Compiles the graphs of one step. Pieces that compute the same, in any of those graphs, share one function."""

    def __init__(self, tools: Toolchain, blocks: BlockOrder | None = None) -> None:
        self.tools, self._blocks = tools, blocks or BlockOrder([])
        self.labels: dict[Value, str] = {}  # the names of the graphs' inputs
        self._numbers: dict[Hashable, int] = {}  # for each structure
        self._number_of: dict[Graph, int] = {}
        self._compiled: dict[Hashable, Boxed] = {}

    def write_whole(self, graph: Graph) -> fx.GraphModule:
        """Return the graph as a module, with each block's ops in place of its call."""
        return self._write(inline(graph, self._blocks), self.tools.backend)

    def _write(self, graph: Graph, backend: Backend) -> fx.GraphModule:
        """The graph's process groups must exist."""
        comm, user_passes = self.tools.comm, self.tools.user_passes
        in_place = backend == "eager" and not user_passes
        # A user's compiler or pass may count on a functional graph, so it gets one wherever that can run.
        is_users = (callable(backend) or bool(user_passes)) and comm.device.type == "cpu"
        style = CollectiveStyle(
            comm.groups.name, in_place, comm.groups.gathers_into_buffer and not is_users, backend == "inductor"
        )
        return to_module(graph, self.labels, comm.shape, style)

    def _backend_for(self, piece: GraphPiece) -> Backend:
        return self.tools.backend if piece.compiled else "eager"

    def source_of(self, piece: GraphPiece) -> PieceSource:
        write = functools.partial(self._write, piece.graph, self._backend_for(piece))
        return PieceSource(piece.graph, piece.call, self._blocks, write)

    def source_of_whole(self, graph: Graph, module: fx.GraphModule) -> PieceSource:
        return PieceSource(inline(graph, self._blocks), None, BlockOrder([]), lambda: module)

    @contextlib.contextmanager
    def compiling(self, source: PieceSource, phase: str) -> Iterator[None]:
        """Report progress. The garbage collector is paused, since compilers make many objects and little garbage."""
        with Progress(self.tools.comm.leads, f"compiling the {phase} pass of {source.module}"), paused_gc():
            yield

    def compile_piece(self, piece: GraphPiece, inputs: Sequence[Tensor], phase: str) -> Boxed:
        """All ranks call this together."""
        graph, backend = piece.graph, self._backend_for(piece)

        def find() -> Boxed:
            if graph not in self._number_of:
                self._number_of[graph] = self._numbers.setdefault(structural_key(graph), len(self._numbers))
            strides = None if backend == "eager" else tuple([tensor.stride() for tensor in inputs])
            if (key := (self._number_of[graph], strides)) not in self._compiled:
                with contextlib.nullcontext() if backend == "eager" else self.compiling(self.source_of(piece), phase):
                    module = self._write(graph, backend)
                    self._compiled[key] = compile_module(module, inputs, backend, len(graph.outputs))
            return self._compiled[key]

        return self.tools.comm.run_or_raise_on_all(find, slow=True) if piece.compiled else find()


class CompiledGraph:
    """A compiled graph is a scheduled graph that is compiled at its first call. All ranks make and call it together.

    It runs piece by piece if it calls blocks or has transfers, unless users' passes need to see all of it.
    """

    def __init__(
        self, graph: Graph, compiler: Compiler, phase: str, visible: int, overwritten: Sequence[int] = ()
    ) -> None:
        """The first `visible` outputs get memory of their own. No output shares that of an `overwritten` input."""
        self.graph, self._compiler, self._phase, tools = graph, compiler, phase, compiler.tools
        self._tools, self._visible, self._overwritten = tools, visible, overwritten
        self.communicates = bool(tools.group_names(graph))
        self._module: fx.GraphModule | None = None
        self._whole: dict[tuple[int, ...], tuple[PieceSource, Boxed]] = {}  # by the sizes, if it is compiled for each
        self._pieces: PiecewiseRun | None = None
        if any(is_call(node) or is_transfer(node) for node in graph.nodes) and not tools.user_passes:
            self._pieces = PiecewiseRun(graph, compiler, tools.fetch, phase)
        self.groups = self._pieces.groups if self._pieces else [list(range(len(graph.outputs)))]

    @property
    def module(self) -> fx.GraphModule:
        """The whole graph, with each block's ops in place of its call, and after users' passes once it has run."""
        if self._module is None:
            self._module = self._compiler.write_whole(self.graph)
        return self._module

    def most_read_at_once(self, values: Collection[Value]) -> int:
        """The most bytes of these inputs that one piece reads."""
        pieces = self._pieces.inputs_by_piece if self._pieces else [self.graph.inputs]
        return max(sum(value.nbytes for value in inputs if value in values) for inputs in pieces)

    def in_groups(self, box: list[Tensor]) -> Iterator[dict[int, Tensor]]:
        """Runs only as far as it takes to yield the next of `groups`, by the outputs' positions."""
        watch = GraphWatch(self._phase) if is_watching() else None
        groups = self._pieces(box, watch) if self._pieces else self._as_one_group(box, watch)
        return groups if watch is None else watch.run_graph(groups)

    def __call__(self, box: list[Tensor]) -> Sequence[Tensor]:
        if self._pieces is None and not is_watching():
            return self._run_whole(box, None)
        outputs: dict[int, Tensor] = {}
        for group in self.in_groups(box):
            outputs |= group
        return list(map(outputs.__getitem__, range(len(outputs))))

    def _as_one_group(self, box: list[Tensor], watch: GraphWatch | None) -> Iterator[dict[int, Tensor]]:
        yield dict(enumerate(self._run_whole(box, watch)))

    def _run_whole(self, box: list[Tensor], watch: GraphWatch | None) -> Sequence[Tensor]:
        if self._tools.fetch is not None:
            box[:] = self._tools.fetch(box)
        if not self.graph.nodes:
            given = dict(zip(self.graph.inputs, box, strict=True))
            return [given[value] for value in self.graph.outputs]
        sizes = hinted_sizes() if self._tools.user_passes else ()  # a pass may rely on the shapes that it sees
        is_new = sizes not in self._whole
        if sizes:  # ranks may differ in them, and compile together
            is_new = any(self._tools.comm.gather(is_new))
        if is_new:
            self._whole[sizes] = self._compile(box)
        return run_piece(*self._whole[sizes], box, self._phase, watch)

    def _compile(self, inputs: Sequence[Tensor]) -> tuple[PieceSource, Boxed]:
        comm = self._tools.comm
        module = comm.run_or_raise_on_all(lambda: self._compiler.write_whole(self.graph), slow=True)
        if self._tools.user_passes:
            module = at_assumed_sizes(module)
        for position, user_pass in enumerate(self._tools.user_passes):
            try:
                module = comm.run_or_raise_on_all(lambda: _apply(user_pass, module, inputs), slow=True)  # noqa: B023
            except AutoshardError as error:
                self._tools.skipping(position, getattr(user_pass, "__name__", user_pass), error)
        source, backend = self._compiler.source_of_whole(self.graph, module), self._tools.backend
        with self._compiler.compiling(source, self._phase):
            compiled = comm.run_or_raise_on_all(
                lambda: compile_module(module, inputs, backend, self._visible, self._overwritten), slow=True
            )
        self._module = module
        return source, compiled


def _apply(
    user_pass: Callable[[fx.GraphModule], Any], module: fx.GraphModule, inputs: Sequence[Tensor]
) -> fx.GraphModule:
    """The pass gets a copy, so that a failure halfway leaves nothing behind."""
    module = fx.GraphModule(module, copy.deepcopy(module.graph))
    annotate(module, inputs)
    returned = whole_tensors()(user_pass)(module)
    module = returned if isinstance(returned, fx.GraphModule) else module
    module.graph.lint()
    module.recompile()
    annotate(module, inputs)
    return module
