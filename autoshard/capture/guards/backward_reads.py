"""Finds the Python state that backward reads, in a tensor's hook, a module's hook or a custom autograd.Function.

A graph has those values built in. So they are guarded at each call, and once more when its backward pass begins.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from autoshard._torch.inspection import function_of, python_nodes
from autoshard.capture.guards.guard_set import GuardSet
from autoshard.capture.guards.outside import OutsideReads
from autoshard.capture.guards.reads import TENSORS, StateReads, is_installed
from autoshard.capture.guards.side_effects import MutationFinder, has_traced
from autoshard.capture.guards.sources import CONTAINERS, HOOKS, PLAIN, AccessRoot, StateLocation


class BackwardReads:
    """Records what the backward pass of one trace reads and changes."""

    def __init__(self, model: nn.Module, forward: StateReads, hooks: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        """`hooks` are those that forward has put on tensors."""
        self._forward, self._reads = forward, StateReads(model, {}, names=())
        tables = [getattr(module, name) for module in model.modules() for name in HOOKS if "backward" in name]
        self._roots = [*hooks, *(hook for table in tables for hook in table.values())]
        self._roots += [type(hook).__call__ for hook in self._roots]
        for context in python_nodes(outputs):
            kind: Any = function_of(context)
            if kind.__module__.partition(".")[0] not in ("torch", "autoshard"):
                self._reads.follow(kind)
                self._roots += [kind, kind.backward, *vars(context).values()]
        self.outside = OutsideReads()
        self.changed: list[str] = []  # what backward has written to, which has been undone

    @property
    def runs_python(self) -> bool:
        return bool(self._roots)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        try:
            with self._reads.recording(type("Unused", (), {}), self._roots), self.outside.watching():
                yield
        finally:
            changes = MutationFinder(self._reads, {})
            self.changed = [write.label for write in changes.writes] + changes.stray

    def _locations(self) -> list[StateLocation]:
        """Those that outlast the call. A hook's closure or a Function's context is made anew by each forward pass."""
        forward, reads = self._forward, self._reads
        found = [
            location
            for key, (location, _) in reads.locations.items()
            if key in forward.locations or isinstance(location.holder, dict | type) or key[0] in forward.objects
        ]
        modules = [vars(entry.item) for entry in reads.objects.values() if isinstance(entry.item, nn.Module)]
        structural = {id(state[name]) for state in modules for name in (*TENSORS, "_modules", *HOOKS)}
        found += [
            StateLocation({"value": entry.item}, "value", forward.containers[key].label, entry.root)
            for key, entry in reads.containers.items()
            if key in forward.containers and key not in structural and entry.item
        ]
        found = [place for place in found if place.root is not AccessRoot.LIBRARY and not place.key.endswith(HOOKS)]
        return [place for place in found if not (_is_data(place.get()) and has_traced(place.get()))]

    def guards(self) -> GuardSet:
        locations = self._locations()
        tensors = [value for value in map(StateLocation.get, locations) if isinstance(value, Tensor)]
        return GuardSet(locations, (), {id(tensor): tensor for tensor in tensors}, ())

    def first_among(self, containers: Collection[int]) -> str:
        """Name one of these containers, given by their ids, if backward reads any."""
        return next((entry.label for key, entry in self._reads.containers.items() if key in containers), "")

    def variable(self) -> str:
        """Name a value that the user may well change between forward and backward, if there is one."""
        return next((place.label for place in self._locations() if _is_data(place.get()) and not _is_fixed(place)), "")


def _is_data(value: Any) -> bool:
    return isinstance(value, (*PLAIN, *CONTAINERS, tuple, Tensor, np.ndarray))


def _is_fixed(location: StateLocation) -> bool:
    """Whether it is a function's own detail, a global constant by its name, or a global of an installed package."""
    holder, key = location.holder, location.key
    if not isinstance(holder, dict | type) and key in ("args", "keywords", "__defaults__", "__kwdefaults__"):
        return True
    if not (isinstance(holder, dict) and "__builtins__" in holder):
        return False
    module = sys.modules.get(holder.get("__name__", ""))
    return (not key.islower() and isinstance(location.get(), PLAIN)) or (module is not None and is_installed(module))
