"""The Python values that a trace has read, such as `training` or a dropout rate.

They are part of the graph, so a program serves only as long as they stay the same.
"""

from __future__ import annotations

import collections
import hashlib
import itertools
import operator
import types
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from autoshard._torch.autograd import version_of
from autoshard.capture.guards.sources import CONTAINERS, HOOKS, MISSING, PLAIN, StateLocation, contents
from autoshard.capture.state import needs_gradient


class _ByIdentity:
    """Wraps an object to compare by its identity, and keeps it alive so that no other can take that."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and self.item is other.item


class GuardSet:
    """Checks on every call that the Python values which a trace read are unchanged, as Dynamo's guards do."""

    def __init__(
        self,
        locations: Iterable[StateLocation],
        fed: Collection[tuple[int, str]],
        pinned: Mapping[int, Any],
        looked_into: Iterable[Tensor],
    ) -> None:
        """A tensor in one of the `fed` locations is an input of the graph. The program holds the `pinned`
        tensors and containers, by id, and depends on the values that those `looked_into` have now.
        """
        self._locations = list(locations)
        self._pinned = [{} if (id(location.holder), location.key) in fed else pinned for location in self._locations]
        self._getters = [location.getter for location in self._locations]
        self._keys = [location.key for location in self._locations]
        self._looked_into = [tensor for tensor in looked_into if not tensor.is_inference()]
        self.changed = ""  # what the latest check found changed
        self.of_backward: GuardSet | None = None  # on the values that backward reads, which must hold then too
        self.freeze()

    def _values(self) -> list[Any]:
        return list(map(operator.call, self._getters, self._keys, itertools.repeat(MISSING)))

    def freeze(self) -> None:
        """Take the present values as those of the trace."""
        values = self._values()
        self._described = list(itertools.starmap(self._describe_at, enumerate(values)))
        self._versions = list(map(version_of, self._looked_into))
        self._sort(values)
        if self.of_backward is not None:
            self.of_backward.freeze()

    def _describe_at(self, index: int, value: Any) -> Any:
        is_hooks = self._keys[index] in HOOKS  # their keys only number the handles
        return _describe(list(value.values()) if is_hooks else value, self._pinned[index])

    def _sort(self, values: list[Any]) -> None:
        """Most values cannot change, or hold only such values, so identities tell all. The rest are described."""
        self._is_steady = [_is_flat(value) or not _can_change(value) for value in values]
        self._steady = list(itertools.compress(values, self._is_steady))
        self._others = [index for index, steady in enumerate(self._is_steady) if not steady]
        flat = list({id(value): value for value in values if _is_flat(value)}.values())
        self._empty = [container for container in flat if not container]
        self._views = [container for container in flat if container]
        self._views += [container.values() for container in self._views if isinstance(container, dict)]
        self._lengths, self._items = list(map(len, self._views)), list(itertools.chain(*self._views))

    def _is_untouched(self, values: list[Any]) -> bool:
        return (
            all(map(operator.is_, itertools.compress(values, self._is_steady), self._steady))
            and not any(self._empty)
            and list(map(len, self._views)) == self._lengths
            and all(map(operator.is_, itertools.chain(*self._views), self._items))
        )

    def unchanged(self) -> bool:
        if self.of_backward is not None and not self.of_backward.unchanged():
            self.changed = self.of_backward.changed
            return False
        values = self._values()
        untouched = self._is_untouched(values)
        for index in self._others if untouched else range(len(values)):
            if self._describe_at(index, values[index]) != self._described[index]:
                self.changed = self._locations[index].label
                return False
        if not untouched:  # something was replaced by its equal
            self._sort(values)
        return list(map(version_of, self._looked_into)) == self._versions


def _is_flat(value: Any) -> bool:
    if type(value) not in (*CONTAINERS, collections.OrderedDict):
        return False
    return not any(map(_can_change, value.values() if isinstance(value, dict) else value))


def _can_change(value: Any) -> bool:
    if type(value) in weakref.ProxyTypes:
        return False
    if isinstance(value, tuple):
        return any(map(_can_change, value))
    return isinstance(value, (*CONTAINERS, Tensor, np.ndarray))


def _describe(value: Any, pinned: Mapping[int, Any], path: tuple[int, ...] = ()) -> Any:
    """Equal for values that give the same graph. Other objects' attributes have places of their own."""
    kind = type(value)
    if kind in (int, str, bool):
        return kind, value
    if kind in weakref.ProxyTypes:
        return _ByIdentity(value)
    if kind is types.FunctionType:  # a lambda may be made anew for every call
        held = value.__code__, value.__globals__, *(value.__closure__ or ()), *(value.__defaults__ or ())
        return list(map(_ByIdentity, (*held, *(value.__kwdefaults__ or {}).values(), *vars(value).values())))
    if isinstance(value, Tensor):
        return value.shape, value.dtype, needs_gradient(value), id(value) in pinned and id(value)
    if isinstance(value, PLAIN):
        return kind, repr(value) if isinstance(value, float | complex | np.generic) else value
    if isinstance(value, np.ndarray):
        return value.shape, str(value.dtype), hashlib.sha1(value.tobytes()).digest()
    if isinstance(value, types.MethodType):
        return _ByIdentity(value.__self__), _ByIdentity(value.__func__)
    if not isinstance(value, (*CONTAINERS, tuple)) or id(value) in path:
        return _ByIdentity(value)
    path += (id(value),)
    items = contents(value)
    has_attributes = kind.__module__ not in ("builtins", "collections") and not isinstance(value, tuple)
    identity = _ByIdentity(value) if has_attributes or id(value) in pinned else kind
    if isinstance(items, dict):
        return identity, list(items), [_describe(item, pinned, path) for item in items.values()]
    return identity, [_describe(item, pinned, path) for item in items]
