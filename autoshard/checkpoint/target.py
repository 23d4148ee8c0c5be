"""One view of a parallelized model and of an ordinary one, for whatever saves or loads it."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autoshard.checkpoint.background import wait_for_save
from autoshard.comm.object_collectives import ObjectCollectives
from autoshard.errors import AutoshardError, refuse, show_names
from autoshard.module import ParallelModule
from autoshard.params.export import convert_state, empty_dtensor, parameter_spec, shape_of, to_dtensor
from autoshard.params.shard_spec import ShardSpec
from autoshard.params.sharded_tensor import spec_of
from autoshard.params.state_dict import entries


def check_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        refuse("path", path, "a path")
    return Path(os.path.abspath(os.path.expanduser(path)))


def blank_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Something to read a stored tensor into, given one of the model's that lies alike."""
    spec = parameter_spec(tensor)
    return empty_dtensor(spec, dtype) if spec else torch.empty_like(tensor, dtype=dtype, requires_grad=False)


class CheckpointTarget:
    """The state of a model that is being saved or loaded, and the ranks that take part."""

    def __init__(self, model: nn.Module, activity: str, saves: bool = False) -> None:
        if not isinstance(model, nn.Module):
            refuse("model", type(model), "an nn.Module")
        self.model: nn.Module = getattr(model, "_orig_mod", model)  # from torch.compile
        self.comm = ObjectCollectives()
        wait_for_save()
        self.specs: dict[str, ShardSpec] = {}
        if isinstance(self.model, ParallelModule):
            weights = self.model._engine.weights
            self.comm, (state, self.specs) = weights.comm, entries(weights)
            if weights.is_unsharded:
                raise AutoshardError(f"{activity} works on the shards. Call it outside unsharded().")
            weights.steps.require_same(self.comm, activity) if saves else self.comm.barrier(activity)
        elif any(isinstance(module, ParallelModule) for module in self.model.modules()):
            raise AutoshardError("Pass the module that auto_parallelize returned, not a module around it.")
        elif any(spec.is_sharded for spec in map(spec_of, self.model.parameters()) if spec):
            raise AutoshardError("Pass the module that auto_parallelize returned, not one of the original modules.")
        else:
            state = self.model.state_dict(keep_vars=True)
        blank = [key for key, value in state.items() if getattr(value, "is_meta", False)]
        if blank and not isinstance(self.model, ParallelModule):
            raise AutoshardError(f"{show_names(blank)}: on meta. Call auto_parallelize or to_empty first.")
        self.versions = dict(getattr(state, "_metadata", {}))  # by which modules tell the forms of their state apart
        self.left_on_meta = set(blank)
        self.state: dict[str, Any] = {key: value for key, value in state.items() if key not in self.left_on_meta}
        self.shapes = {key: shape_of(value) for key, value in self.state.items()}

    def note_loaded(self, keys: Collection[str]) -> None:
        if isinstance(self.model, ParallelModule):
            self.model._engine.weights.note_loaded(keys)

    def ties(self) -> list[list[str]]:
        """The keys of each tensor."""
        keys: dict[int, list[str]] = {}
        for key, value in self.state.items():
            if isinstance(value, Tensor):
                keys.setdefault(id(value), []).append(key)
        return list(keys.values())

    def export(self) -> dict[str, Tensor]:
        """The tensors to store. All ranks must ask together."""
        tensors = {key: value for key, value in self.state.items() if isinstance(value, Tensor)}
        convert_state(tensors, self.specs, self._export)
        return {key: tensor.detach() for key, tensor in tensors.items()}

    def _export(self, tensor: Tensor, spec: ShardSpec) -> Tensor:
        if isinstance(self.model, ParallelModule) and self.model._runner and not parameter_spec(tensor):
            tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
            spec.comm.groups.broadcast(tensor)  # as under DDP, the first rank's buffers count
        return to_dtensor(tensor, spec)
