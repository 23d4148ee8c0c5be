"""One view of a parallelized model and of an ordinary one, for whatever saves or loads it."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from autoshard.capture.state import Slot
from autoshard.comm.object_collectives import ObjectCollectives
from autoshard.errors import AutoshardError, refuse, show_names
from autoshard.graph.sizes import Shape
from autoshard.module import ParallelModule
from autoshard.params.redistribute import empty_dtensor
from autoshard.params.state_dict import entries, shape_of
from autoshard.params.weights import ModelWeights

T = TypeVar("T")


def check_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        refuse("path", path, "a path")
    return Path(os.path.abspath(os.path.expanduser(path)))


class CheckpointTarget:
    """Methods that take `like`, one of the model's tensors, work on anything that lies as it does."""

    def __init__(self, model: nn.Module, activity: str) -> None:
        if not isinstance(model, nn.Module):
            refuse("model", type(model), "an nn.Module")
        self.model: nn.Module = getattr(model, "_orig_mod", model)  # from torch.compile
        self._weights: ModelWeights | None = None
        self._slots: dict[int, Slot] = {}
        self.comm = ObjectCollectives()
        if isinstance(self.model, ParallelModule):
            self._weights = self.model._engine.weights
            self._slots = {id(slot.tensor): slot for slot in self._weights.slots}
            self.comm, state = self._weights.comm, entries(self._weights)[0]
            if self._weights.is_unsharded:
                raise AutoshardError(f"{activity} works on the shards. Call it outside unsharded().")
            self.comm.barrier(activity)
        elif any(isinstance(module, ParallelModule) for module in self.model.modules()):
            raise AutoshardError("Pass the module that auto_parallelize returned, not a module around it.")
        else:
            state = self.model.state_dict(keep_vars=True)
        blank = [key for key, value in state.items() if getattr(value, "is_meta", False)]
        if blank and self._weights is None:
            raise AutoshardError(f"{show_names(blank)}: on meta. Call auto_parallelize or to_empty first.")
        self.versions = dict(getattr(state, "_metadata", {}))  # by which modules tell the forms of their state apart
        self.left_on_meta = set(blank)
        self.state: dict[str, Any] = {key: value for key, value in state.items() if key not in self.left_on_meta}
        self.shapes = {key: self.shape(value) for key, value in self.state.items()}

    def on_first(self, work: Callable[[], T]) -> T:
        """Every rank gets the first one's result, or its error."""
        return self.comm.from_first(self.comm.run_or_raise_on_all(lambda: work() if self.comm.leads else None))  # type: ignore[return-value]

    def shape(self, like: Any) -> Shape | None:
        return shape_of(like, self._slots.get(id(like)))

    def ties(self) -> list[list[str]]:
        """The keys of each tensor."""
        keys: dict[int, list[str]] = {}
        for key, value in self.state.items():
            if isinstance(value, Tensor):
                keys.setdefault(id(value), []).append(key)
        return list(keys.values())

    def is_managed(self, like: Tensor) -> bool:
        return id(like) in self._slots

    def export(self, like: Tensor, tensor: Tensor) -> Tensor:
        slot = self._slots.get(id(like))
        if self._weights and slot and slot.kind == "buffer" and not self._weights.guards.joins:
            tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
            self._weights.comm.groups.broadcast(tensor)  # as under DDP, the first rank's counts
        return self._weights.export(slot, tensor) if self._weights and slot else tensor.detach()

    def blank(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        """Something like what `export` gives, to read into."""
        weights, slot = self._weights, self._slots.get(id(like))
        if weights and slot and slot.kind == "parameter":
            return empty_dtensor(slot.shape, dtype, weights.layout(slot), weights.comm)
        return torch.empty_like(like, dtype=dtype, requires_grad=False)

    def cut(self, like: Tensor, value: Tensor) -> Tensor:
        slot = self._slots.get(id(like))
        return self._weights.cut(slot, value) if self._weights and slot else value
