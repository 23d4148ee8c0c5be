"""An optimizer's state by parameter name, so that it does not depend on the mesh or the plan."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from autoshard._torch.overrides import whole_tensors
from autoshard.capture.tree import flatten
from autoshard.checkpoint.target import blank_like
from autoshard.errors import AutoshardError, show_names
from autoshard.graph.sizes import Shape
from autoshard.params.export import empty_dtensor, from_any, parameter_spec, shape_of, to_dtensor
from autoshard.params.optimizer_state import convert_optimizer_state, state_specs
from autoshard.params.optimizer_step import is_per_element, parameters_of
from autoshard.params.sharded_tensor import spec_of


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


class OptimizerState:
    """An optimizer's state in the form of a checkpoint.

    Dense tensors go under `{prefix}{parameter}.{key}`, and everything else into a description.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer, prefix: str) -> None:
        self._optimizer, self._prefix = optimizer, prefix
        known, listed = {id(p): name for name, p in model.named_parameters()}, parameters_of(optimizer)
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
            state_specs(self._optimizer, self._parameters[name], state)  # for its refusal, before any collective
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
            if _is_dense(value) and parameter_spec(self._parameters[self._names[index]])
        ]

    def export(self) -> dict[str, Tensor]:
        """All ranks must ask together."""
        return {
            f"{self._prefix}{self._names[index]}.{key}": _reduced(value)
            for index, state in convert_optimizer_state(self._optimizer, self._packed, to_dtensor)["state"].items()
            for key, value in state.items()
            if _is_dense(value)
        }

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
        blanks: dict[str, Tensor] = {}
        for name, keys in saved["tensors"].items():
            parameter, shapes = self._parameters[name], {key: stored[f"{self._prefix}{name}.{key}"] for key in keys}
            state = {key: torch.empty(shape, dtype=dtype, device="meta") for key, (shape, dtype) in shapes.items()}
            state_specs(self._optimizer, parameter, state)  # for its refusal
            blanks |= {f"{self._prefix}{name}.{key}": _blank(parameter, key, value) for key, value in state.items()}
        return blanks

    def restore(self, saved: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        """Takes its own out of `tensors`. All ranks must call this together."""
        packed: dict[str, Any] = {"state": {}}
        # A tied weight may be listed twice, and torch then knows it by one index.
        for index in dict.fromkeys(index for group in self._packed["param_groups"] for index in group["params"]):
            if (name := self._names[index]) in saved["values"]:
                packed["state"][index] = saved["values"][name] | {
                    key: tensors.pop(f"{self._prefix}{name}.{key}") for key in saved["tensors"][name]
                }
        packed["param_groups"] = [
            # How the step is computed belongs to this machine, and the names to this optimizer's order.
            theirs | {key: ours[key] for key in ours.keys() & {"params", "param_names", "foreach", "fused"}}
            for theirs, ours in zip(saved["groups"], self._packed["param_groups"], strict=True)
        ]
        with whole_tensors():
            self._optimizer.load_state_dict(convert_optimizer_state(self._optimizer, packed, from_any))


def _reduced(value: Tensor) -> Tensor:
    if not isinstance(value, DTensor):
        return value
    return value.redistribute(placements=[Replicate() if p.is_partial() else p for p in value.placements])


def _blank(parameter: Tensor, key: str, stored: Tensor) -> Tensor:
    if is_per_element(key, stored, shape_of(parameter)):
        spec = parameter_spec(parameter)
        return empty_dtensor(spec.of_state, stored.dtype) if spec else blank_like(parameter, stored.dtype)
    blank = torch.empty_like(stored, device="cpu")
    return DTensor.from_local(blank, parameter.device_mesh) if isinstance(parameter, DTensor) and blank.ndim else blank
