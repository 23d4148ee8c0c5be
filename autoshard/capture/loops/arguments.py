"""Takes the arguments of a torch call apart, and gives the keys of basic indexing one spelling."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor

from autoshard._torch.symbols import example_of, is_changing

GET, SET = Tensor.__getitem__, Tensor.__setitem__
ALL = slice(None)
_CONSTANTS = {bool, str, NoneType, EllipsisType, torch.dtype, torch.device, torch.layout, torch.memory_format}
_SEQUENCES = {tuple, list, torch.Size}
_NO_TENSORS = {*_CONSTANTS, *_SEQUENCES, slice, dict, float}  # isinstance is slow for tensors
_LEAF, _ALL = "leaf", "all"


def take_apart(item: Any, leaves: list[Any], tensors: type) -> Hashable:
    """The nesting and the constants of some arguments. Integers and instances of `tensors` are appended to `leaves`.

    Raises TypeError for an argument of any other kind.
    """
    kind = type(item)
    if kind is slice and item.start is item.stop is item.step is None:
        return _ALL
    if (
        kind is int
        or (kind not in _NO_TENSORS and isinstance(item, tensors))
        or (kind is torch.SymInt and is_changing(item))
    ):
        leaves.append(item)
        return _LEAF
    if kind in _SEQUENCES:
        return list if kind is list else tuple, *[take_apart(element, leaves, tensors) for element in item]
    if kind is slice:
        return slice, *[take_apart(element, leaves, tensors) for element in (item.start, item.stop, item.step)]
    if kind is dict:
        return dict, *[(key, take_apart(element, leaves, tensors)) for key, element in item.items()]
    if kind is float:
        return float, item.hex()  # so that 0.0 and -0.0 differ
    if kind not in _CONSTANTS:
        raise TypeError(f"{kind.__name__} is neither a tensor, a number nor a constant of torch's")
    return kind.__name__, item


def put_together(template: Any, leaves: Iterator[Any]) -> Any:
    """The inverse of `take_apart`."""
    if template is _LEAF:
        return next(leaves)
    if template is _ALL:
        return ALL
    kind, *parts = template
    if kind is dict:
        return {key: put_together(part, leaves) for key, part in parts}
    if kind in (list, tuple, slice):
        items = [put_together(part, leaves) for part in parts]
        return slice(*items) if kind is slice else kind(items)
    return float.fromhex(parts[0]) if kind is float else parts[0]


def map_leaves(item: Any, change: Callable[[Any], Any]) -> Any:
    """Plain tuples, lists, dicts and slices, with everything else in them changed."""
    kind = type(item)
    if kind is tuple or kind is list:
        return kind([map_leaves(element, change) for element in item])
    if kind is dict:
        return {key: map_leaves(element, change) for key, element in item.items()}
    return slice(*map_leaves((item.start, item.stop, item.step), change)) if kind is slice else change(item)


def as_indexing(func: Any, args: Sequence[Any], kwargs: dict[str, Any], shape: Sequence[Any]) -> tuple[Any, ...] | None:
    """The key with which the call reads or writes a tensor of that shape, or None unless that is basic indexing.

    The key has no ellipsis, and its integers and the ends of its slices are within bounds and not negative. So the
    keys of a loop's iterations differ linearly.
    """
    name = getattr(func, "__name__", "")
    if func is GET or func is SET:
        key = args[1] if type(args[1]) is tuple else (args[1],)
    elif name in ("select", "narrow") and not kwargs and shape and all(type(item) is int for item in args[1:]):
        dim, start, *length = args[1:]
        if not -len(shape) <= dim < len(shape) or (length and not 0 <= start <= start + length[0] <= shape[dim]):
            return None
        key = (*[ALL] * (dim % len(shape)), slice(start, start + length[0]) if length else start)
    else:
        return None
    if not all(item is None or item is ... or type(item) in (int, slice) for item in key):
        return None
    skipped = len(shape) - sum(item is not None and item is not ... for item in key)
    if skipped < 0 or sum(item is ... for item in key) > 1:
        return None
    sizes, result = iter(shape), []
    for item in key:
        for entry in [ALL] * skipped if item is ... else [item]:
            result.append(None if entry is None else _within(entry, next(sizes)))
    return None if any(entry is NotImplemented for entry in result) else tuple(result)


def _within(entry: Any, size: Any) -> Any:
    """NotImplemented if its ends depend on a size that changes. Comparing with one adds a guard, as indexing would."""
    if type(entry) is int:
        if entry < 0 and type(size) is int:
            entry += size
        return entry if 0 <= entry < size else NotImplemented
    ends = entry.start, entry.stop
    if entry.step is not None or not all(end is None or type(end) is int for end in ends):
        return NotImplemented
    if ends == (None, None):
        return ALL
    fits = ends[1] is not None and 0 <= (ends[0] or 0) <= ends[1] <= example_of(size) and ends[1] <= size
    if not fits and type(size) is not int:
        return NotImplemented
    start, stop, _ = entry.indices(ends[1] if fits else size)
    return slice(start, max(start, stop))


def at_origin(key: tuple[Any, ...]) -> tuple[Any, ...]:
    """A key from `as_indexing` that gives a view of the same shape and strides, but at the start of each dimension."""
    return tuple(
        0 if type(entry) is int else entry if entry is None or entry is ALL else slice(0, entry.stop - entry.start)
        for entry in key
    )
