"""Where Python keeps a value, which of those places a function's code mentions, and how to read and set them."""

from __future__ import annotations

import collections
import dis
import enum
import functools
import itertools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

MISSING: Any = object()
PLAIN = (type(None), bool, int, float, complex, str, bytes, range, enum.Enum, np.generic, torch.dtype, torch.device)
CONTAINERS = (dict, list, set, collections.deque)
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_ADDING = ("append", "extend")


class AccessRoot(enum.Enum):
    """Says where the path begins by which forward gets to an object."""

    MODEL = enum.auto()  # through the model's attributes
    OUTSIDE = enum.auto()  # through a global, a closure or an argument
    LIBRARY = enum.auto()  # so too, and then into an installed package's object, such as a logger


class StateLocation(NamedTuple):
    """A location is where Python keeps one value: a dict's entry, a class's attribute, a closure's cell or a slot."""

    holder: Any
    key: str
    label: str
    root: AccessRoot

    @property
    def getter(self) -> Callable[[str, Any], Any]:
        if isinstance(self.holder, dict):
            return functools.partial(dict.get, self.holder)
        if isinstance(self.holder, type):
            return vars(self.holder).get
        return functools.partial(attribute, self.holder)

    def get(self) -> Any:
        return self.getter(self.key, MISSING)

    def set(self, value: Any) -> None:
        if isinstance(self.holder, dict):
            if value is MISSING:
                self.holder.pop(self.key, None)
            else:
                self.holder[self.key] = value
            return
        base: Any = type if isinstance(self.holder, type) else object
        if value is not MISSING:
            base.__setattr__(self.holder, self.key, value)
        elif self.get() is not MISSING:
            base.__delattr__(self.holder, self.key)


def attribute(owner: object, name: str, default: Any) -> Any:
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):  # the latter for an empty cell
        return default


class ObjectSnapshot(NamedTuple):
    """Pairs an object or a container with a shallow copy of what it held before forward could change it."""

    item: Any
    before: Any
    label: str
    root: AccessRoot


class ComputedValue:
    """Exposes a function's result as the attribute `value`, so that a `StateLocation` can refer to it."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read

    @property
    def value(self) -> Any:
        return self._read()

    @value.setter
    def value(self, value: Any) -> None:
        """It cannot be set."""


def contents(container: Any) -> Any:
    """A shallow copy, made without the methods of a subclass."""
    if isinstance(container, dict):
        return dict(dict.items(container))
    base: Any = next(kind for kind in (list, set, collections.deque, tuple, frozenset) if isinstance(container, kind))
    return list(base.__iter__(container))


class BytecodeReads(NamedTuple):
    """Lists the names that a function's bytecode uses, with those of the functions nested in it."""

    names: frozenset[str]  # all of them, with the strings that could be one
    variables: frozenset[str]  # the global ones
    imports: frozenset[str]
    appended: frozenset[str]  # loaded in order to append to them
    used: frozenset[str]  # loaded for anything else


@functools.lru_cache(maxsize=4096)
def bytecode_reads(code: types.CodeType) -> BytecodeReads:
    strings = {item for item in code.co_consts if isinstance(item, str) and item.isidentifier()}
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    loads = [
        (step.argval, following.opname.startswith(("LOAD_ATTR", "LOAD_METHOD")) and following.argval in _ADDING)
        for step, following in itertools.pairwise(steps)
        if step.opname in ("LOAD_ATTR", "LOAD_DEREF", "LOAD_GLOBAL")
    ]
    found = BytecodeReads(
        frozenset({*code.co_names, *strings}),
        frozenset(step.argval for step in steps if step.opname.endswith("_GLOBAL")),
        frozenset(step.argval for step in steps if step.opname == "IMPORT_NAME"),
        frozenset(name for name, appends in loads if appends),
        frozenset(strings.union(name for name, appends in loads if not appends)),
    )
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            found = BytecodeReads(*map(frozenset.union, found, bytecode_reads(inner)))
    return found
