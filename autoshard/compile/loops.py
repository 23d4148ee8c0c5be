"""Under Inductor, the body of a loop is compiled too: once, for all its iterations and all sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from autoshard.compile.emit import CollectiveStyle, symbol_numbers, to_module
from autoshard.compile.resizing import Boxed
from autoshard.graph.sizes import size_hints, size_of, sizes_in, symbol, symbols_of
from autoshard.kernels.loop import LoopRunner, decode, fake_results
from autoshard.lower.local import Graph

_library = torch.library.Library("autoshard", "FRAGMENT")
_library.define("compiled_loop(str text, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
torch.library.register_fake("autoshard::compiled_loop", fake_results, lib=_library)
COMPILED_LOOP = torch.ops.autoshard.compiled_loop.default

CompileBody = Callable[[fx.GraphModule, Sequence[Tensor], int], Boxed]  # also given the number of outputs


class _CompiledBody:
    """Compiles a loop's body on its first call. Its first symbol is the counter, and the rest are the op's `sizes`."""

    def __init__(self, compile_body: CompileBody, text: str, symbols: int, device: torch.device) -> None:
        loop = decode(text, [size_of(symbol(1 + number)) for number in range(symbols)], device, 0)
        reads, made = [access.value for access in loop.reads], {v for node in loop.nodes for v in node.results}
        outputs = list(dict.fromkeys(access.value for access in loop.writes if access.value in made))
        self._module = to_module(Graph(reads, loop.nodes, outputs), {}, (), CollectiveStyle(str, False, False))
        for node, value in zip(self._module.graph.find_nodes(op="placeholder"), reads, strict=False):
            node.meta["window_dims"] = [dim for dim, size in enumerate(value.shape) if 0 in symbols_of(sizes_in(size))]
        self._written = [[*reads, *outputs].index(access.value) for access in loop.writes]
        self._compile = functools.partial(compile_body, self._module)
        self._outputs, self._counts = len(outputs), 0 in symbol_numbers(self._module)
        self._function: Boxed | None = None if outputs else lambda box: ()

    def __call__(self, sizes: tuple[int, ...], counter: int, reads: list[Tensor]) -> list[Tensor]:
        with size_hints((counter if self._counts else 0, *sizes)):
            self._function = self._function or self._compile(reads, self._outputs)
            tensors = [*reads, *self._function(list(reads))]
        return [tensors[index] for index in self._written]


def implement_compiled_loops(compile_body: CompileBody) -> None:
    """Call this once, with the function that compiles."""
    body_of = functools.lru_cache(maxsize=256)(functools.partial(_CompiledBody, compile_body))

    @functools.lru_cache(maxsize=256)
    def runner(text: str, sizes: tuple[int, ...], device: torch.device) -> LoopRunner:
        return LoopRunner(decode(text, sizes, device, 0), functools.partial(body_of(text, len(sizes), device), sizes))

    def run(text: str, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        return runner(text, tuple(sizes), tensors[0].device)(tensors)

    _library.impl("compiled_loop", run, "CompositeExplicitAutograd")
