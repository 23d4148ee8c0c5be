"""Calls an ignored module from inside a graph: eagerly, on this rank's rows, with an autograd graph of its own."""

from __future__ import annotations

import json
import weakref
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from autoshard.errors import AutoshardError
from autoshard.graph.ir import Value

_library = torch.library.Library("autoshard", "FRAGMENT")
# `handle` is on the CPU and names the runner. `anchor` needs a gradient, so that backward reaches the module even when
# its inputs need none. `rows` tells the sharding rule where the batch is, and `results` gives shapes and dtypes.
_ARGUMENTS = "int site, Tensor[] tensors, str rows, str results"
_library.define(f"ignored(Tensor handle, Tensor anchor, {_ARGUMENTS}) -> Tensor[]")
_library.define(f"ignored_backward(Tensor handle, Tensor anchor, {_ARGUMENTS}) -> Tensor[]")
FORWARD, BACKWARD = torch.ops.autoshard.ignored.default, torch.ops.autoshard.ignored_backward.default


class IgnoredModuleRunner(Protocol):
    """Runs the ignored modules for one call of the model."""

    def forward(self, site: int, tensors: Sequence[Tensor]) -> Sequence[Tensor]: ...

    def backward(self, site: int, grads: Sequence[Tensor]) -> Sequence[Tensor | None]: ...


runners: weakref.WeakValueDictionary[int, IgnoredModuleRunner] = weakref.WeakValueDictionary()  # in flight, by handle


def describe(results: Sequence[Tensor | Value]) -> str:
    return json.dumps([[list(item.shape), str(item.dtype).removeprefix("torch.")] for item in results])


def _empty(
    handle: Tensor, anchor: Tensor, site: int, tensors: Sequence[Tensor], rows: str, results: str
) -> list[Tensor]:
    return [anchor.new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in json.loads(results)]


def _fill(buffers: list[Tensor], tensors: Sequence[Tensor | None]) -> list[Tensor]:
    if [t.shape for t in buffers] != [(b if t is None else t).shape for b, t in zip(buffers, tensors, strict=True)]:
        raise AutoshardError("An ignored module returned other shapes than when it was traced. Pad them to fixed ones.")
    return [b.zero_() if t is None else b.copy_(t.detach()) for b, t in zip(buffers, tensors, strict=True)]


def _forward(handle: Tensor, anchor: Tensor, site: int, tensors: Sequence[Tensor], *rest: str) -> list[Tensor]:
    return _fill(_empty(handle, anchor, site, tensors, *rest), runners[int(handle)].forward(site, tensors))


def _backward(handle: Tensor, anchor: Tensor, site: int, grads: Sequence[Tensor], *rest: str) -> list[Tensor]:
    return _fill(_empty(handle, anchor, site, grads, *rest), [None, *runners[int(handle)].backward(site, grads)])


for _name, _function in (("ignored", _forward), ("ignored_backward", _backward)):
    _library.impl(_name, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"autoshard::{_name}", _empty, lib=_library)
