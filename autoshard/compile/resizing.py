"""Serves every size from as few compilations as the compiler's own assumptions allow."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import sympy
from torch import Tensor, fx

from autoshard._torch.inductor import TensorType
from autoshard.compile.emit import at_assumed_sizes, input_shapes, stride_shapes, symbol_numbers
from autoshard.errors import AutoshardWarning
from autoshard.graph.sizes import Shape, all_hold, concrete, concrete_shape, expression_of, hinted_sizes, symbol

Boxed = Callable[[list[Tensor]], Sequence[Tensor]]
CompileFixed = Callable[[fx.GraphModule, Sequence[Tensor]], Boxed]
# Given the types of the tensors and an example for each symbol, it returns the function and what that assumes.
CompileSymbolic = Callable[
    [fx.GraphModule, Sequence[TensorType], dict[sympy.Symbol, int]], tuple[Boxed, list[sympy.Basic]]
]

_MOST_VERSIONS, _MOST_SIZES = 32, 4096


def with_symbols(function: Boxed, module: fx.GraphModule) -> Boxed:
    """For the function of a symbolic module, one that takes only the tensors and adds the sizes that are assumed."""
    numbers = symbol_numbers(module)

    def run(box: list[Tensor]) -> Sequence[Tensor]:
        box.extend(map(hinted_sizes().__getitem__, numbers))  # type: ignore[arg-type]
        return function(box)

    return run


def guess_strides(shape: Shape, tensor: Tensor) -> Shape:
    """Strides for all sizes that keep the tensor's order in memory. They are a guess, which every call checks."""
    strides = [0] * len(shape)
    extent = 1
    for dim in sorted(range(len(shape)), key=lambda dim: (tensor.stride(dim), tensor.shape[dim], -dim)):
        stride, size = tensor.stride(dim), tensor.shape[dim]
        if size > 1 and not stride:  # expanded
            continue
        gaps, rest = divmod(stride, concrete(extent) or 1)
        strides[dim] = extent * gaps if size > 1 and gaps and not rest else extent
        extent = strides[dim] * shape[dim] or 1
    return tuple(strides)


class _GuardedCode(NamedTuple):
    """Holds one compilation of a graph, with the guards and the strides that it assumes."""

    function: Boxed
    guards: list[sympy.Basic]
    strides: list[Shape]  # per input


class DynamicShapeFunction:
    """Runs a symbolic module on its tensors, at whichever sizes are assumed when it is called.

    It is compiled again for sizes that break a guard. A compiler that cannot take symbols compiles each size apart.
    """

    def __init__(
        self, module: fx.GraphModule, inputs: Sequence[Tensor], fixed: CompileFixed, symbolic: CompileSymbolic | None
    ) -> None:
        self._module, self._fixed, self._symbolic = module, fixed, symbolic
        self._versions: list[_GuardedCode] = []
        self._chosen: dict[tuple[int, ...], tuple[Boxed, list[Shape]]] = {}  # by the symbols' values
        self._choose(inputs)

    def __call__(self, box: list[Tensor]) -> Sequence[Tensor]:
        function, strides = self._chosen.get(hinted_sizes()) or self._choose(box)
        if list(map(Tensor.stride, box)) != strides:
            if not all(map(_can_take, box, strides)):
                function, strides = self._choose(box)
            for index, wanted in enumerate(strides):
                box[index] = _restrided(box[index], wanted)
        return function(box)

    def _choose(self, inputs: Sequence[Tensor]) -> tuple[Boxed, list[Shape]]:
        def serves(version: _GuardedCode) -> bool:
            return all_hold(version.guards) and all(map(_can_take, inputs, map(concrete_shape, version.strides)))

        version = next(filter(serves, self._versions), None)
        if version is None:
            version = self._compile(inputs)
            if len(self._versions) == _MOST_VERSIONS:
                self._chosen.clear()
            self._versions = [version, *self._versions[: _MOST_VERSIONS - 1]]
        if len(self._chosen) == _MOST_SIZES:
            self._chosen.clear()
        self._chosen[hinted_sizes()] = version.function, list(map(concrete_shape, version.strides))
        return self._chosen[hinted_sizes()]

    def _compile(self, inputs: Sequence[Tensor]) -> _GuardedCode:
        examples = {symbol(number): hinted_sizes()[number] for number in symbol_numbers(self._module)}
        if self._symbolic is not None:
            shapes = input_shapes(self._module)
            strides = list(map(guess_strides, stride_shapes(self._module), inputs))
            types = [
                TensorType([*map(expression_of, shape)], [*map(expression_of, steps)], tensor.dtype, tensor.device)
                for shape, steps, tensor in zip(shapes, strides, inputs, strict=True)
            ]
            try:
                function, guards = self._symbolic(self._module, types, examples)
                guards += [name >= 2 for name, value in examples.items() if value >= 2]  # which torch takes for granted
                return _GuardedCode(function, guards, strides)
            except Exception as error:
                self._symbolic, cause = None, f"{type(error).__name__}: {error}".splitlines()[0]
        else:
            cause = ""
        function = self._fixed(at_assumed_sizes(self._module), inputs)
        if cause:
            message = f"Inductor failed on sizes that change ({cause}), so it compiles each size. Pad to a few sizes."
            warnings.warn(message, AutoshardWarning, stacklevel=2)
        guards = [sympy.Eq(name, value) for name, value in examples.items()]
        return _GuardedCode(function, guards, list(map(Tensor.stride, inputs)))


def _lies_as(tensor: Tensor, strides: Shape) -> bool:
    steps = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return not tensor.numel() or all(size == 1 or actual == wanted for size, actual, wanted in steps)


def _can_take(tensor: Tensor, strides: Shape) -> bool:
    """Whether it has those strides, or can be copied into them because they give each element a place of its own."""
    if _lies_as(tensor, strides):
        return True
    extent = 1
    for stride, size in sorted(zip(strides, tensor.shape, strict=True)):
        if size > 1:
            if stride < extent:
                return False
            extent = stride * size
    return True


def _restrided(tensor: Tensor, strides: Shape) -> Tensor:
    return tensor if _lies_as(tensor, strides) else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
