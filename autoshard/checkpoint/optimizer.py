"""An optimizer's state by parameter name, so that it does not depend on the mesh or the plan."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from autoshard._torch.overrides import whole_tensors
from autoshard.capture.tree import flatten
from autoshard.checkpoint.target import CheckpointTarget
from autoshard.errors import AutoshardError, show_names
from autoshard.graph.sizes import Shape
from autoshard.params.optimizer_step import (
    refuse_if_sharded,
    require_whole_state,
    steps_on_shards,
)
from autoshard.params.sharded_tensor import (
    spec_of,
)


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


class OptimizerState:
    """Dense tensors go under `{prefix}{parameter}.{key}`, and everything else into a description."""

    def __init__(self, subject: CheckpointTarget, optimizer: Optimizer, prefix: str) -> None:
        self._subject, self._optimizer, self._prefix = subject, optimizer, prefix
        known = {id(parameter): name for name, parameter in subject.model.named_parameters()}
        listed = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if not any(id(parameter) in known for parameter in listed):
            raise AutoshardError("The optimizer holds none of the model's parameters. Pass the one that trains it.")
        self._names = [known.get(id(parameter), f"#{index}") for index, parameter in enumerate(listed)]
        self._parameters = dict(zip(self._names, listed, strict=True))
        self._packed = optimizer.state_dict()
        self._groups = [[self._names[index] for index in group["params"]] for group in self._packed["param_groups"]]

    def describe(self) -> dict[str, Any]:
        values: dict[str, dict[str, Any]] = {}
        tensors: dict[str, list[str]] = {}
        for index, state in self._packed["state"].items():
            name = self._names[index]
            values[name] = {key: value for key, value in state.items() if not _is_dense(value)}
            tensors[name] = [key for key in state if key not in values[name]]
            self._require_portable(name, values[name])
            require_whole_state(self._optimizer, self._parameters[name])
        groups = zip(self._packed["param_groups"], self._groups, strict=True)
        return {
            "class": type(self._optimizer).__name__,
            "groups": [{**group, "params": names} for group, names in groups],
            "values": values,
            "tensors": tensors,
        }

    def _require_portable(self, name: str, values: dict[str, Any]) -> None:
        """Tensors inside lists and the like are stored as they are, and cannot be cut for another plan."""
        for key, value in values.items():
            inside: list[Tensor] = []
            flatten(value, inside)
            if any(spec.is_sharded for spec in map(spec_of, inside) if spec):
                raise AutoshardError(
                    f"The optimizer's {key!r} for {name} is a {type(value).__name__} with tensors that cannot be "
                    "fitted to shards. Keep each dense tensor under a key of its own."
                )

    def common_keys(self) -> list[str]:
        """Those of the tensors that every rank must have, in the order of `export`."""
        return [
            f"{self._prefix}{self._names[index]}.{key}"
            for index, state in sorted(self._packed["state"].items())
            for key, value in state.items()
            if _is_dense(value) and self._subject.is_managed(self._parameters[self._names[index]])
        ]

    def export(self) -> dict[str, Tensor]:
        """All ranks must ask together."""
        tensors: dict[str, Tensor] = {}
        for index, state in sorted(self._packed["state"].items()):
            name = self._names[index]
            like = self._parameters[name]
            for key, value in state.items():
                if isinstance(value, DTensor):
                    settled = [Replicate() if p.is_partial() else p for p in value.placements]
                    tensors[f"{self._prefix}{name}.{key}"] = value.redistribute(placements=settled)
                elif _is_dense(value):
                    is_sharded = (spec := spec_of(like)) and spec.is_sharded
                    alike = spec_of(value) or (value.ndim and value.shape == like.shape and not is_sharded)
                    tensors[f"{self._prefix}{name}.{key}"] = self._subject.export(like, value) if alike else value
        return tensors

    def blanks(self, saved: dict[str, Any], stored: Mapping[str, tuple[Shape, torch.dtype]]) -> dict[str, Tensor]:
        """Tensors to read the state into, if it is for an optimizer like this one."""
        kind = type(self._optimizer).__name__
        if saved["class"] != kind:
            raise AutoshardError(f"The checkpoint has the state of {saved['class']}, and the optimizer is {kind}.")
        theirs = {(name, number) for number, group in enumerate(saved["groups"]) for name in group["params"]}
        ours = {(name, number) for number, names in enumerate(self._groups) for name in names}
        if theirs != ours or len(saved["groups"]) != len(self._groups):
            names = sorted({name for name, _ in theirs ^ ours})
            raise AutoshardError(
                f"The optimizer's parameter groups differ from the checkpoint's in {show_names(names) or 'number'}. "
                "Build it as it was built then, or load without it."
            )
        blanks = {}
        for name, keys in saved["tensors"].items():
            for key in keys:
                shape, dtype = stored[label := f"{self._prefix}{name}.{key}"]
                if shape and shape == self._subject.shape(self._parameters[name]):
                    blanks[label] = self._subject.blank(self._parameters[name], dtype)
                else:
                    if shape and steps_on_shards(self._optimizer):
                        refuse_if_sharded(self._parameters[name], key)
                    blanks[label] = torch.empty(shape, dtype=dtype, device="cpu")
        return blanks

    def restore(self, saved: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        """Takes its own out of `tensors`. All ranks must call this together."""
        state = {}
        # A tied weight may be listed twice, and torch then knows it by one index.
        for index in dict.fromkeys(index for group in self._packed["param_groups"] for index in group["params"]):
            if (name := self._names[index]) in saved["values"]:
                state[index] = saved["values"][name] | {
                    key: self._place(self._parameters[name], key, tensors.pop(f"{self._prefix}{name}.{key}"))
                    for key in saved["tensors"][name]
                }
        groups = [
            # How the step is computed belongs to this machine, and the names to this optimizer's order.
            theirs | {key: ours[key] for key in ours.keys() & {"params", "param_names", "foreach", "fused"}}
            for theirs, ours in zip(saved["groups"], self._packed["param_groups"], strict=True)
        ]
        with whole_tensors():
            self._optimizer.load_state_dict({"state": state, "param_groups": groups})

    def _place(self, like: Tensor, key: str, value: Tensor) -> Tensor:
        if not value.ndim and (like.ndim or key in ("step", "mu_product", "eta", "mu")):
            return value  # a counter, also beside a scalar parameter
        if value.shape == self._subject.shape(like):
            return self._subject.cut(like, value)
        return DTensor.from_local(value, like.device_mesh) if isinstance(like, DTensor) else value
