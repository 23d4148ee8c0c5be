"""What keeps a call of a block from standing for others: effects, and whatever it may read out of our sight."""

from __future__ import annotations

import contextvars
import functools
import logging
import re
import threading
import types
import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from autoshard._torch.inspection import function_of
from autoshard._torch.symbols import is_changing
from autoshard.capture.guards.reads import StateReads, is_installed
from autoshard.capture.guards.side_effects import is_changed
from autoshard.capture.guards.sources import CONTAINERS, MISSING, PLAIN, attribute, contents
from autoshard.capture.loops.rolled import RolledLoop
from autoshard.capture.tree import Container, OpaqueLeaf, Structure, flatten

# Code that mentions one of these can tell copies apart without reading an attribute, or has an effect of its own.
_BUILTINS = {"id", "hash", "vars", "dir", "globals", "eval", "exec", "print", "open", "breakpoint"}
_UNDERSTOOD = (
    *(*CONTAINERS, tuple, frozenset, slice, type, types.ModuleType, types.FunctionType, types.MethodType),
    *(functools.partial, functools.cached_property, staticmethod, classmethod, property, weakref.ref),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(threading.local, contextvars.ContextVar, logging.Logger, re.Pattern, types.EllipsisType),
)


def impurity(reads: StateReads) -> str:
    """Says what the call did, or may have done, that a copy could not repeat. Empty if nothing."""
    if reads.assigned or any(map(is_changed, reads.containers.values())):
        return "assigns an attribute or changes a container"
    for item, before, _, _ in reads.objects.values():
        now = attribute(item, "__dict__", {})
        if len(now) != len(before) or any(before.get(key, MISSING) is not value for key, value in now.items()):
            return "assigns an attribute"
    if any(location.get() is not old for location, old in reads.locations.values()):
        return "assigns a variable"
    if any(name in _BUILTINS or name in namespace for namespace, name in reads.unbound) or "__dict__" in reads.used:
        return "may tell its copies apart, print, or make a global variable"
    for item in reads.seen.values():
        if not _is_understood(item, reads):
            return f"reaches a {type(item).__name__}"
    return ""


def _is_understood(item: Any, reads: StateReads) -> bool:
    """Whether all that the object holds is followed, or has no bearing on the graph."""
    kind = type(item)
    if id(item) in reads.objects or kind is object or issubclass(kind, _UNDERSTOOD) or kind.__module__ == "typing":
        return True
    if kind is types.BuiltinFunctionType:
        return item.__self__ is None or isinstance(item.__self__, (types.ModuleType, type, *CONTAINERS))
    if hasattr(item, "cache_info"):  # on a hit, what the function reads would be missed
        return not reads.follows(item.__wrapped__)
    return False


def is_plain_result(result: Any, shared: Collection[int]) -> bool:
    """Whether it is only tensors and constants, in containers that it made. `shared` has the ids of others."""
    if id(result) in shared:
        return False
    if type(result) in (tuple, list, dict):
        return all(is_plain_result(item, shared) for item in (result.values() if type(result) is dict else result))
    return _is_plain(flatten(result, []))


def _is_plain(structure: Structure) -> bool:
    if isinstance(structure, OpaqueLeaf):
        return isinstance(structure.value, float | torch.Size) or is_changing(structure.value)
    if isinstance(structure, Container):
        return structure.form != "object" and all(map(_is_plain, structure.children))
    return True


def is_plain_function(context: Any) -> bool:
    """Whether an autograd.Function's backward goes by its context alone. What backward reads is not recorded."""
    return is_installed(function_of(context)) and _is_data(vars(context))


def _is_data(item: Any) -> bool:
    if isinstance(item, dict):
        return all(map(_is_data, item.values()))
    if isinstance(item, tuple | list):
        return all(map(_is_data, contents(item)))
    return isinstance(item, (*PLAIN, Tensor, RolledLoop)) or is_changing(item)
