"""Lists of views of one tensor, such as `unbind` gives and a loop collects, without an op for each of them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from autoshard.capture.loops.arguments import ALL
from autoshard.capture.loops.tape import LazyView

JOINS = (torch.stack, torch.cat, torch.concat, torch.concatenate)
CUTS = (Tensor.unbind, torch.unbind, Tensor.split, torch.split, Tensor.chunk, torch.chunk)


def keys_of_cut(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[tuple[Any, ...]]:
    """The key of each view that one of the CUTS gives. Empty unless it cuts a fixed size into equal parts."""
    unbinds = func.__name__ == "unbind"
    *amount, dim = numbers = [*args[1:], *kwargs.values(), 0][: 2 - unbinds]
    if not args or kwargs.keys() - {"dim"} or len(args) < 2 - unbinds or any(type(n) is not int for n in numbers):
        return []
    shape = args[0].shape
    if not -len(shape) <= dim < len(shape) or type(size := shape[dim]) is not int or min([size, *amount]) < 1:
        return []
    before = (ALL,) * (dim % len(shape))
    if unbinds:
        return [(*before, index) for index in range(size)]
    length = amount[0] if func.__name__ == "split" else -(-size // amount[0])
    return [(*before, slice(start, min(start + length, size))) for start in range(0, size, length)]


def runs_of(views: Sequence[LazyView | None]) -> Iterator[tuple[int, int]]:
    """Cuts a list into runs of neighbouring layers of one tensor, rising or falling. Any other item is a run of one."""

    def step(first: LazyView | None, second: LazyView | None) -> int:
        if first is None or second is None or first.source is not second.source or first.mode != second.mode:
            return 0
        if type(first.key[-1]) is not int or type(second.key[-1]) is not int or len(first.key) != len(second.key):
            return 0
        return second.key[-1] - first.key[-1]

    steps, start = list(itertools.starmap(step, itertools.pairwise(views))), 0
    while start < len(views):
        end = start + 1
        while end < len(views) and abs(steps[start]) == 1 and steps[end - 1] == steps[start]:
            end += 1
        yield start, end
        start = end


def _layers(first: LazyView, last: LazyView) -> Tensor:
    """A run of layers as one tensor, stacked along its first dimension."""
    low, high = sorted((first.key[-1], last.key[-1]))
    with first.mode.restored():
        stacked = first.source.narrow(len(first.key) - 1, low, high + 1 - low).movedim(len(first.key) - 1, 0)
        return stacked if first.key[-1] == low else stacked.flip(0)


def join(func: Any, views: Sequence[Any], single: Callable[[int], Tensor], dim: int) -> Tensor:
    """One of the JOINS on a list, given its lazy views. `single` gives an item that is in no run, by its position."""
    parts = [
        (_layers(views[start], views[end - 1]), True) if end - start > 1 else (single(start), False)
        for start, end in runs_of(views)
    ]
    if func is torch.stack:
        pieces = [tensor.movedim(0, dim) if is_run else tensor.unsqueeze(dim) for tensor, is_run in parts]
    else:
        dim += next(tensor.ndim - 1 for tensor, is_run in parts if is_run) if dim < 0 else 0
        pieces = [tensor.movedim(0, dim).flatten(dim, dim + 1) if is_run else tensor for tensor, is_run in parts]
    return torch.cat(pieces, dim).contiguous()
