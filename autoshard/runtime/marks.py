"""How a tensor depends on a shard, and what each op makes of that.

Whatever is computed from a shard element by element is right, since it is the same shard of what one process would
compute. Anything else, such as a norm or a slice of its rows, is not.
"""

from __future__ import annotations

import enum
import math
import numbers
import sys
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoshard._torch.ops import About, tensors_in
from autoshard.graph.sizes import Shape


class Kind(enum.IntEnum):
    """A later kind wins where two meet."""

    OVERFLOW = enum.auto()  # whether a GradScaler found an infinity in this rank's shards
    PART = enum.auto()  # elementwise
    SUM = enum.auto()  # linear in sums over a part. As a penalty in the loss, it still gives each element its gradient
    NORM = enum.auto()  # the root of such a sum
    MIXED = enum.auto()


class Source(NamedTuple):
    """A parameter of which this rank holds a shard."""

    name: str
    shape: Shape  # of the shard
    dims: tuple[int, ...]  # those that are sharded
    others: frozenset[int]  # the global ranks that hold other parts


class Mark(NamedTuple):
    """What is known of a tensor and its views."""

    kind: Kind
    source: Source
    numel: int = 0  # of a view that covers the part. 0 where parts were packed together, and may be cut apart again
    cause: str = ""  # the op that made it more than a part
    numbers: int = 0  # a hash of the Python numbers that went into it


Marked = Sequence[tuple[Tensor, Mark]]
_LINEAR = {"add", "sub", "neg", "sum", "mean", "stack", "cat"}
_SUMMING_LOSSES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"}


def _keeps_sharded_dims(tensor: Tensor, source: Source) -> bool:
    return tensor.ndim == len(source.shape) and all(tensor.shape[dim] == source.shape[dim] for dim in source.dims)


def as_viewed(tensor: Tensor, mark: Mark) -> Mark:
    """A view of some of a shard's rows is not those rows of the whole tensor."""
    if mark.kind is not Kind.PART or mark.numel in (0, tensor.numel()) or _keeps_sharded_dims(tensor, mark.source):
        return mark
    return mark._replace(kind=Kind.MIXED, cause="indexing")


def picks_rows(info: About, arguments: Mapping[str, Any], mark: Mark) -> bool:
    """Whether a view takes positions along a sharded dimension."""
    if info.name not in ("slice", "select") or mark.kind is not Kind.PART:
        return False
    tensor = arguments["self"]
    if not _keeps_sharded_dims(tensor, mark.source) or arguments.get("dim", 0) % tensor.ndim not in mark.source.dims:
        return False
    return info.name == "select" or bool(arguments.get("start")) or (arguments.get("end") or sys.maxsize) < sys.maxsize


def cuts_into_chunks(info: About, tensor: Tensor, mark: Mark) -> bool:
    """Chunks of a flattened matrix are a way to save memory, and say nothing about positions."""
    flattened = mark.kind is Kind.PART and tensor.ndim == 1 < len(mark.source.shape)
    return flattened and info.name in ("slice", "split", "split_with_sizes")


def after(info: About, arguments: Mapping[str, Any], marked: Marked) -> Mark | None:
    """The mark of an op's results. `marked` has those of its operands that have one."""
    worst = max((mark for _, mark in marked), key=lambda mark: mark.kind)
    scalars = [item for item in arguments.values() if isinstance(item, numbers.Real) and not isinstance(item, bool)]
    if info.copies or not info.elementwise:  # these are dimensions and the like, and autograd copies as it sees fit
        scalars = []
    history = sum(mark.numbers for _, mark in marked) + (zlib.crc32(repr(scalars).encode()) if scalars else 0)
    worst = worst._replace(numbers=history % 2**61)
    if worst.kind in (Kind.OVERFLOW, Kind.MIXED) and info.name != "mul":
        return worst
    if worst.kind is Kind.PART:
        return _after_parts(info, arguments, marked, worst)
    if info.name == "mul" and any(number == 0 or math.isinf(number) for number in scalars):
        return None  # as in clipping to an infinite norm, which only measures it
    if worst.kind is Kind.OVERFLOW:
        return worst
    kind = _after_reductions(info, arguments, marked)
    return worst._replace(kind=kind or Kind.MIXED)


def _after_parts(info: About, arguments: Mapping[str, Any], marked: Marked, mark: Mark) -> Mark:
    parts = [(tensor, own.source) for tensor, own in marked if own.kind is Kind.PART]
    largest = max(tensors_in(arguments.values()), key=Tensor.numel)
    mixed = mark._replace(kind=Kind.MIXED, cause=info.name)
    if info.elementwise:
        for tensor, source in parts:
            if tensor.numel() != largest.numel() and not all(_keeps_sharded_dims(t, source) for t in (tensor, largest)):
                return mixed._replace(cause="broadcasting")
        return mark._replace(numel=largest.numel() if mark.numel else 0)
    if info.name in ("cat", "stack") or _by_mask(info, arguments):
        return mark._replace(numel=largest.numel() if "put" in info.name else 0)
    if _along_whole_dims(arguments, parts):
        return mark
    order = arguments.get("ord", 2)
    summing = info.name in _SUMMING_LOSSES and arguments.get("reduction") == 2
    if info.name == "sum" or summing or (info.name == "dot" and len(parts) == 2):
        return mixed._replace(kind=Kind.SUM)
    if info.name in ("linalg_vector_norm", "norm") and order in (1, 2):
        return mixed._replace(kind=Kind.SUM if order == 1 else Kind.NORM, cause="norm")
    return mixed


def _by_mask(info: About, arguments: Mapping[str, Any]) -> bool:
    """As in `grad[grad.isnan()] = 0`."""
    indices = arguments.get("indices")
    if info.name not in ("index", "index_put", "_index_put_impl") or len(indices or ()) != 1:
        return False
    return indices[0].dtype == torch.bool and indices[0].shape == arguments["self"].shape  # type: ignore[index]


def _along_whole_dims(arguments: Mapping[str, Any], parts: Sequence[tuple[Tensor, Source]]) -> bool:
    """Whether the op works along dimensions that every rank holds whole, and keeps the others where they are."""
    dims = arguments.get("dim")
    dims = [dims] if isinstance(dims, int) else dims
    if not dims or len(parts) > 1:
        return False
    tensor, source = parts[0]
    if not _keeps_sharded_dims(tensor, source) or not tensor.is_contiguous():
        return False
    return {dim % tensor.ndim for dim in dims}.isdisjoint(source.dims)


def _after_reductions(info: About, arguments: Mapping[str, Any], marked: Marked) -> Kind | None:
    kinds = {mark.kind for _, mark in marked}
    if len(kinds) > 1 or Kind.MIXED in kinds:
        return None
    if info.copies or info.name in ("stack", "cat"):
        return kinds.pop()
    if kinds == {Kind.NORM}:
        if info.name == "linalg_vector_norm" and arguments.get("ord", 2) == 2:
            return Kind.NORM
        squared = info.name == "pow" and isinstance(arguments.get("exponent"), numbers.Real)
        return Kind.SUM if squared and arguments["exponent"] == 2 else None
    if info.name in _LINEAR:
        return Kind.SUM
    if info.name in ("mul", "div") and len(marked) == 1 and (info.name == "mul" or marked[0][0] is arguments["self"]):
        others = [tensor for tensor in tensors_in(arguments.values()) if tensor is not marked[0][0]]
        return None if any(tensor.requires_grad for tensor in others) else Kind.SUM
    return None
