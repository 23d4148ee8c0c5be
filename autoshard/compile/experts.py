"""Under Inductor, the elementwise ops between the products of a layer of experts are fused, for any number of rows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from operator import itemgetter

import torch
from torch import Tensor

from autoshard._torch.inductor import fake_tensor
from autoshard.compile.emit import CollectiveStyle, to_module
from autoshard.compile.loops import CompileBody
from autoshard.graph.ir import Node
from autoshard.graph.sizes import size_hints, size_of, symbol
from autoshard.kernels import mixture
from autoshard.kernels.row_program import ROWS, RowGraph, RowProgram, fusible_runs, read, with_rows
from autoshard.lower.local import Graph

_library = torch.library.Library("autoshard", "FRAGMENT")
_library.define("compiled_experts" + mixture.SCHEMA)
torch.library.register_fake("autoshard::compiled_experts", mixture.fake_results, lib=_library)
COMPILED_EXPERTS = torch.ops.autoshard.compiled_experts.default
_TYPICAL_ROWS = 4096  # for which Inductor chooses its block sizes


class _FusedRun:
    """A fused run is a run of elementwise ops, compiled for any number of rows.

    It is compiled before its first rows arrive, since the router decides when that is. So all ranks compile at the
    layer's first call, and none does so later while the others wait in an all-to-all.
    """

    def __init__(self, compile_body: CompileBody, run: RowGraph, device: torch.device) -> None:
        rows, values = size_of(symbol(0)), [*run.inputs, *(value for node in run.nodes for value in node.results)]
        symbolic, nodes = {value: value.like(with_rows(value.shape, rows)) for value in values}, []
        for node in run.nodes:
            args, kwargs = node.bind(symbolic[value] for value in node.operands)
            results = [symbolic[value] for value in node.results]
            nodes.append(Node(node.target, tuple(with_rows(args, rows)), kwargs, results, node.slots))
        inputs, outputs = ([symbolic[value] for value in some] for some in (run.inputs, run.outputs))
        module = to_module(Graph(inputs, nodes, outputs), {}, (), CollectiveStyle(str, False, False))
        examples = [fake_tensor(with_rows(value.shape, _TYPICAL_ROWS), value.dtype, device) for value in run.inputs]
        with size_hints((_TYPICAL_ROWS,)):
            self._function = compile_body(module, examples, len(outputs))
        self._unfused, self._inputs, self._device = RowProgram(run), run.inputs, device

    def __call__(self, rows: int, *tensors: Tensor) -> Sequence[Tensor]:
        """The compiled code takes two rows or more, and the traced types. A chunk has fewer experts than those."""
        expected = [(value.dtype, with_rows(value.shape, rows)) for value in self._inputs]
        if rows < 2 or [(tensor.dtype, list(tensor.shape)) for tensor in tensors] != expected:
            return [made for _, made in sorted(self._unfused.run(list(tensors), rows, self._device), key=itemgetter(0))]
        with size_hints((rows,)):
            return self._function(list(tensors))


def implement_compiled_experts(compile_body: CompileBody) -> None:
    """Call this once, with the function that compiles."""

    def as_op(part: Node | RowGraph, device: torch.device) -> Node:
        if isinstance(part, Node):
            return part
        return Node(_FusedRun(compile_body, part, device), (ROWS, *part.inputs), {}, part.outputs)

    @functools.lru_cache(maxsize=256)
    def program(text: str, device: torch.device) -> RowProgram:
        graph = read(text, device)
        return RowProgram(graph._replace(nodes=[as_op(part, device) for part in fusible_runs(graph)]))

    _library.impl("compiled_experts", functools.partial(mixture.run_layer, program), "CompositeExplicitAutograd")
