"""The user's options as they were given, so that a plan can be solved again with some of them changed."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from autoshard.capture.state import Slot
from autoshard.costs.optimizers import OptimizerCost, optimizer_cost
from autoshard.costs.topology import Topology
from autoshard.graph.sizes import Shape
from autoshard.options import DEFAULTS, Options, check_options


class OptionChecker:
    """An option checker keeps the options as the user gave them, and validates them with some of them changed.

    Without a `backend`, prices are for the default one.
    """

    def __init__(
        self,
        given: Mapping[str, Any],
        mesh: Shape,
        names: tuple[str, ...],
        slots: Sequence[Slot],
        backend: object,
        topology: Topology | None = None,
        **fields: Any,
    ) -> None:
        """`fields` are set in the checked options as they are."""
        self._fields = fields
        self._given, self._mesh, self._names, self._backend, self._topology = given, mesh, names, backend, topology
        parameters = [slot for slot in slots if slot.kind == "parameter"]
        self._parameters = [(slot.names, slot.shape) for slot in parameters]
        self._ids = {id(slot.tensor): slot.name for slot in parameters}
        self._trained = [(s.name, s.shape, s.tensor.dtype) for s in parameters if s.tensor.requires_grad]

    def __call__(self, changes: Mapping[str, Any]) -> Options:
        given = {**self._given, **changes}
        given["optimizer"] = self.optimizer_cost(given.get("optimizer", DEFAULTS["optimizer"]))
        options = check_options(given, self._mesh, self._names, self._parameters, self._trained, self._topology)
        return dataclasses.replace(
            options,
            fused=self._backend == "inductor" and options.budget_given,
            prices_fusion=self._backend in ("inductor", None) and options.cost_model.fusion > 0,
            **{name: value for name, value in self._fields.items() if name not in changes},
        )

    def optimizer_cost(self, optimizer: Any) -> OptimizerCost:
        return optimizer_cost(optimizer, self._ids)

    def changed(self, given: Mapping[str, Any], **fields: Any) -> OptionChecker:
        other = copy.copy(self)
        other._given, other._fields = {**self._given, **given}, self._fields | fields
        return other

    def for_submodule(self, slots: Sequence[Slot], changes: Mapping[str, Any], **fields: Any) -> OptionChecker:
        given = {**self._given, **changes}
        return OptionChecker(given, self._mesh, self._names, slots, self._backend, self._topology, **fields)

    def on_mesh(self, mesh: Mapping[str, int], changes: Mapping[str, Any]) -> OptionChecker:
        other = copy.copy(self)
        other._given, (other._mesh, other._names) = {**self._given, **changes}, (tuple(mesh.values()), tuple(mesh))
        return other
