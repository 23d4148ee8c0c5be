"""Under Inductor, the elementwise ops between the products of a layer of experts are fused, for any number of rows."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from autoshard.compile.emit import CollectiveStyle, to_module
from autoshard.compile.loops import CompileBody
from autoshard.compile.resizing import Boxed
from autoshard.graph.ir import Node
from autoshard.graph.sizes import size_hints, size_of, symbol
from autoshard.kernels import mixture
from autoshard.kernels.row_program import ROWS, RowGraph, RowProgram, fusible_runs, read, with_rows
from autoshard.lower.local import Graph

_library = torch.library.Library("autoshard", "FRAGMENT")
_library.define("compiled_experts" + mixture.SCHEMA)
torch.library.register_fake("autoshard::compiled_experts", mixture.fake_results, lib=_library)
COMPILED_EXPERTS = torch.ops.autoshard.compiled_experts.default


class _FusedRun:
    """Compiles a run of elementwise ops on its first call."""

    def __init__(self, compile_body: CompileBody, run: RowGraph) -> None:
        rows, values = size_of(symbol(0)), [*run.inputs, *(value for node in run.nodes for value in node.results)]
        symbolic, nodes = {value: value.like(with_rows(value.shape, rows)) for value in values}, []
        for node in run.nodes:
            args, kwargs = node.bind(symbolic[value] for value in node.operands)
            results = [symbolic[value] for value in node.results]
            nodes.append(Node(node.target, tuple(with_rows(args, rows)), kwargs, results, node.slots))
        inputs, outputs = ([symbolic[value] for value in some] for some in (run.inputs, run.outputs))
        module = to_module(Graph(inputs, nodes, outputs), {}, (), CollectiveStyle(str, False, False))
        self._compile, self._outputs = functools.partial(compile_body, module), len(outputs)
        self._function: Boxed | None = None

    def __call__(self, rows: int, *tensors: Tensor) -> Sequence[Tensor]:
        with size_hints((rows,)):
            self._function = self._function or self._compile(tensors, self._outputs)
            return self._function(list(tensors))


def implement_compiled_experts(compile_body: CompileBody) -> None:
    """Call this once, with the function that compiles."""

    def as_op(part: Node | RowGraph) -> Node:
        if isinstance(part, Node):
            return part
        return Node(_FusedRun(compile_body, part), (ROWS, *part.inputs), {}, part.outputs)

    @functools.lru_cache(maxsize=256)
    def program(text: str, device: torch.device) -> RowProgram:
        graph = read(text, device)
        return RowProgram(graph._replace(nodes=list(map(as_op, fusible_runs(graph)))))

    _library.impl("compiled_experts", functools.partial(mixture.run_layer, program), "CompositeExplicitAutograd")
