"""Makes a function of a module. Each takes its inputs as a list and empties it, so that it can free them as it goes."""

from __future__ import annotations

import copy
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from autoshard._torch import inductor
from autoshard._torch.overrides import whole_tensors
from autoshard.cache.code import compile_cached
from autoshard.compile.dropout import fuse_masks
from autoshard.compile.experts import COMPILED_EXPERTS, implement_compiled_experts
from autoshard.compile.images import SidesAsSymbols, needs_rewriting
from autoshard.compile.logits import COMPILED_LOGITS
from autoshard.compile.loops import COMPILED_LOOP, implement_compiled_loops
from autoshard.compile.resizing import Boxed as Boxed
from autoshard.compile.resizing import DynamicShapeFunction, with_symbols
from autoshard.errors import AutoshardError, AutoshardWarning
from autoshard.graph.sizes import hinted_sizes, size_hints
from autoshard.kernels.loop import LOOP
from autoshard.kernels.mixture import EXPERTS

Backend = str | Callable[..., Any]
_COMPILED_INSIDE = {LOOP: COMPILED_LOOP, EXPERTS: COMPILED_EXPERTS} | COMPILED_LOGITS  # ops that run other ops


def check_backend(backend: object, device: torch.device) -> Backend:
    if not callable(backend) and backend not in ("inductor", "eager"):
        raise AutoshardError(f'backend must be "inductor", "eager" or a function of (gm, inputs), not {backend!r}.')
    if backend == "inductor" and (missing := inductor.missing_compiler(device)):
        message = f'Inductor needs {missing}, so the graphs run eagerly. Install one, or pass backend="eager".'
        warnings.warn(message, AutoshardWarning, stacklevel=2)
        return "eager"
    return backend  # type: ignore[return-value]


class _BoxedCode(fx.graph.CodeGen):
    """Writes a `forward` that takes a list and empties it."""

    def gen_fn_def(self, free_vars: list[str], maybe_return_annotation: str, **options: Any) -> str:
        names = [name for name in free_vars if name != "self"]
        return f"def forward(self, box):\n    [{', '.join(names)}] = box; box.clear()"


class _UnaliasedOutputs:
    """Wraps a compiled graph, and copies the outputs that share memory with others or with inputs in every call."""

    def __init__(self, compiled: Boxed, visible: int, overwritten: Sequence[int]) -> None:
        self._compiled, self._visible, self._overwritten = compiled, visible, overwritten
        self._copied: set[int] | None = None

    def __call__(self, box: list[Tensor]) -> Sequence[Tensor]:
        if self._copied is None:
            given = weakref.WeakSet(tensor.untyped_storage() for tensor in box)  # so that the graph can still free them
            changing = weakref.WeakSet(box[index].untyped_storage() for index in self._overwritten)
            results = self._compiled(box)
            shared = overlapping(results) | {i for i, t in enumerate(results) if t.untyped_storage() in given}
            self._copied = {index for index in shared if index < self._visible}
            self._copied |= {i for i, t in enumerate(results) if t.untyped_storage() in changing}
        else:
            results = self._compiled(box)
        return [t.clone() if i in self._copied else t for i, t in enumerate(results)] if self._copied else results


def overlapping(tensors: Sequence[Tensor]) -> set[int]:
    """The positions of the tensors whose stretch of memory meets another's."""
    spans = []
    for index, tensor in enumerate(tensors):
        if tensor.numel():
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            spans.append((tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize, index))
    found, reach, reacher = set(), 0, 0
    for start, end, index in sorted(spans):
        if start < reach:
            found |= {index, reacher}
        if end > reach:
            reach, reacher = end, index
    return found


def compile_module(
    module: fx.GraphModule, inputs: Sequence[Tensor], backend: Backend, visible: int, overwritten: Sequence[int] = ()
) -> Boxed:
    """Users see the first `visible` outputs. The inputs at the positions `overwritten` change after each call.

    The function of a symbolic module runs at the sizes that are assumed. A user's backend has no way to say what it
    has assumed of them, so it gets a module of fixed sizes for each.
    """

    def fixed(module: fx.GraphModule, inputs: Sequence[Tensor]) -> Boxed:
        return _compile_fixed(module, [tensor.detach() for tensor in inputs], backend, visible, overwritten)

    def symbolic(
        module: fx.GraphModule, types: Sequence[inductor.TensorType], examples: dict[sympy.Symbol, int]
    ) -> tuple[Boxed, list[sympy.Basic]]:
        compiled, guards = inductor.compile_symbolic(
            _for_inductor(module), types, examples, visible, compile_cached, has_images
        )
        return _UnaliasedOutputs(with_symbols(compiled, module), visible, overwritten), guards

    has_images = backend == "inductor" and needs_rewriting(module)
    if not hinted_sizes():  # otherwise even a module of fixed sizes may get views whose strides change
        return fixed(SidesAsSymbols(module).module if has_images else module, inputs)
    if backend == "eager":
        return with_symbols(fixed(module, inputs), module)
    if not has_images:
        return DynamicShapeFunction(module, inputs, fixed, symbolic if backend == "inductor" else None)
    sides = SidesAsSymbols(module)
    with size_hints(sides.sizes()):
        resizable = DynamicShapeFunction(sides.module, inputs, fixed, symbolic)

    def run(box: list[Tensor]) -> Sequence[Tensor]:
        with size_hints(sides.sizes()):
            return resizable(box)

    return run


def _for_inductor(module: fx.GraphModule) -> fx.GraphModule:
    module = fuse_masks(module)
    if not any(node.target in _COMPILED_INSIDE for node in module.graph.nodes):
        return module
    graph = copy.deepcopy(module.graph)
    for node in [node for node in graph.nodes if node.target in _COMPILED_INSIDE]:
        with graph.inserting_before(node):
            node.replace_all_uses_with(graph.call_function(_COMPILED_INSIDE[node.target], node.args, node.kwargs))
        graph.erase_node(node)
    return fx.GraphModule(module, graph)


@whole_tensors()  # compilers need the __torch_function__ of their own tensor types
def _compile_fixed(
    module: fx.GraphModule, inputs: Sequence[Tensor], backend: Backend, visible: int, overwritten: Sequence[int]
) -> Boxed:
    if backend == "inductor":
        boxed = inductor.compile_boxed(_for_inductor(module), inputs, visible, compile_cached)
        return _UnaliasedOutputs(boxed, visible, overwritten)
    if callable(backend):
        inductor.annotate(module, inputs)
        compiled = backend(module, inputs)
        if not callable(compiled):
            raise AutoshardError(f"The backend must return a function, but returned {compiled!r}.")
        if getattr(compiled, "_boxed_call", False):
            return _UnaliasedOutputs(compiled, visible, overwritten)
        if getattr(compiled, "__self__", compiled) is not module:
            return _UnaliasedOutputs(lambda box: compiled(*box), visible, overwritten)
    graph = copy.deepcopy(module.graph)
    graph.set_codegen(_BoxedCode())
    return fx.GraphModule(module, graph).forward


def _compile_inside(module: fx.GraphModule, inputs: Sequence[Tensor], outputs: int) -> Boxed:
    return compile_module(module, inputs, "inductor", outputs)


implement_compiled_loops(_compile_inside)
implement_compiled_experts(_compile_inside)
