"""Decides whether a call of a block would find in Python all that an earlier call found there.

The objects that the earlier call reached are paired one to one with those that the later would reach by the same steps.
What they share, such as a config or a global, is paired with itself, and must not have changed in between.
"""

from __future__ import annotations

import collections
import functools
import types
import weakref
from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor, nn

from autoshard._torch.inspection import parts_of, spelling
from autoshard._torch.symbols import SYMBOLIC
from autoshard.capture.blocks.inputs import BlockInputs
from autoshard.capture.guards.reads import StateReads, is_installed
from autoshard.capture.guards.sources import CONTAINERS, MISSING, PLAIN, attribute, contents

_SIMPLE = frozenset({type(None), bool, int, str})
_COPIES = (*CONTAINERS, collections.OrderedDict, types.MethodType, functools.partial, types.SimpleNamespace)
_SLICE = ("start", "stop", "step")
Readings = dict[int, tuple[Any, list[tuple[str, Any]]]]  # by the holder's id: the holder, and its keys and values


def readings_of(reads: StateReads) -> Readings:
    readings: Readings = {}
    for location, value in reads.locations.values():
        readings.setdefault(id(location.holder), (location.holder, []))[1].append((location.key, value))
    return readings


class BlockMatcher:
    """Tries to pair the Python state of a call with that of an earlier one, which made `reads` and `readings`."""

    def __init__(self, reads: StateReads, readings: Readings) -> None:
        self.partners: dict[int, Any] = {}  # by the id of the earlier call's object
        self._reads, self._unchecked = reads, dict(readings)
        self._taken: set[int] = set()

    def matches(self, earlier: BlockInputs, later: BlockInputs, tensors: Iterable[Tensor]) -> bool:
        """For inputs with the same key. `tensors` are those that the earlier call saw."""
        modules = list(zip(earlier.modules, later.modules, strict=True))
        for first, second in (*zip(tensors, later.tensors, strict=True), *modules):
            self.partners[id(first)] = second
            self._taken.add(id(second))
        if not all(self._same_state(first, second) for first, second in modules if first is not second):
            return False
        if not all(map(self._same, earlier.others, later.others)):
            return False
        return all(self._same_readings(holder, holder) for holder, _ in list(self._unchecked.values()))

    def _same_readings(self, first: Any, second: Any) -> bool:
        _, readings = self._unchecked.pop(id(first), (None, ()))
        if isinstance(second, dict | type):
            get: Any = vars(second).get if isinstance(second, type) else functools.partial(dict.get, second)
        else:
            get = functools.partial(attribute, second)
        for key, value in readings:
            other = get(key, MISSING)
            if not (value is other and (value is MISSING or type(value) in _SIMPLE)) and not self._same(value, other):
                return False
        return True

    def _same_state(self, first: Any, second: Any) -> bool:
        """Of two objects that are not one."""
        holders = [(first, second), (attribute(first, "__dict__", None), attribute(second, "__dict__", None))]
        if issubclass(type(first), nn.Module):
            holders += zip(parts_of(first)[2:], parts_of(second)[2:], strict=True)
        elif type(first) is types.FunctionType:
            holders += zip(first.__closure__ or (), second.__closure__ or (), strict=True)
        return all(self._same_readings(*pair) for pair in holders if id(pair[0]) in self._unchecked)

    def _same_items(self, first: Collection[Any], second: Collection[Any]) -> bool:
        return len(first) == len(second) and all(map(self._same, first, second))

    def _same(self, first: Any, second: Any) -> bool:
        kind = type(first)
        if id(first) in self.partners:
            return self.partners[id(first)] is second
        if kind is not type(second) or first is MISSING or second is MISSING:
            return first is second
        if kind is collections.OrderedDict and not second:  # hooks, mostly
            return id(first) in self._reads.containers and not self._reads.containers[id(first)].before
        if issubclass(kind, PLAIN):
            return first is second or (repr(first) == repr(second) and bool(first == second))
        if issubclass(kind, SYMBOLIC):
            return spelling(first) == spelling(second)
        if kind is slice:
            return all(self._same(getattr(first, name), getattr(second, name)) for name in _SLICE)
        if issubclass(kind, tuple | frozenset) and not hasattr(first, "__dict__"):
            return self._same_items(contents(first), contents(second))
        if issubclass(kind, Tensor) or id(second) in self._taken:
            return False
        self.partners[id(first)] = second
        self._taken.add(id(second))
        if kind is weakref.ref:
            return self._same(first(), second())
        if issubclass(kind, (*CONTAINERS, tuple)) and not self._same_contents(first, second):
            return False
        return first is second or (self._may_differ(first, second) and self._same_state(first, second))

    def _same_contents(self, first: Any, second: Any) -> bool:
        reached = self._reads.containers.get(id(first))
        before, now = contents(first) if reached is None else reached.before, contents(second)
        if isinstance(before, dict) and not self._same_items(before.values(), now.values()):
            return False
        return self._same_items(before, now)

    def _may_differ(self, first: Any, second: Any) -> bool:
        """Whether two objects of one class show all their state to `StateReads`, so that either can stand for both."""
        kind: Any = type(first)
        if kind is types.FunctionType:
            return (
                first.__code__ is second.__code__
                and first.__globals__ is second.__globals__
                and (
                    self._same(first.__defaults__, second.__defaults__)
                    and self._same(first.__kwdefaults__, second.__kwdefaults__)
                )
            )
        if kind is types.MethodType:
            return self._same(first.__func__, second.__func__)
        if kind in _COPIES:
            return True
        if id(first) not in self._reads.objects or kind.__new__ is not object.__new__:
            return False
        if issubclass(kind, nn.Module):  # one that is not registered, so that nothing has compared its parts
            return not any((*parts_of(first)[1:], *parts_of(second)[1:]))
        return not is_installed(kind)
