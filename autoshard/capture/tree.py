"""Takes the tensors out of nested arguments or results, and puts others back in their place.

A tensor left inside some object would be traced as a constant, so every object that holds one is opened.
"""

from __future__ import annotations

import collections
import copy
import enum
import functools
import hashlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from autoshard._torch import pytree
from autoshard._torch.symbols import SYMBOLIC, is_changing
from autoshard.capture.masks.block_masks import as_input

Structure = tuple[Any, ...]  # hashable; its first element says what it is

_PLAIN = (type(None), bool, int, str, bytes, torch.dtype, torch.device, torch.Size, range, enum.Enum)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType, torch.nn.Module)


class _KeyedValue:
    """Wraps any object in a structure, so that it is hashed and compared by `key`."""

    def __init__(self, value: Any, key: Any) -> None:
        self.value, self.key = value, key

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _KeyedValue) and self.key == other.key

    def __repr__(self) -> str:
        """The same in every process, for comparing ranks."""
        return self.key if isinstance(self.key, str) else f"<{type(self.value).__name__}>"


class _SymbolicValue(_KeyedValue):
    """Wraps a symbolic size, or a number that was computed from one or from a tensor's values."""


def holds_sizes(structure: Structure) -> bool:
    """Whether any of it is symbolic, and so has no one value."""
    return any(type(leaf[1]) is _SymbolicValue for _, leaf in paths(structure, ""))


def opaque_leaf(item: Any) -> Structure:
    """An object as it is, unopened."""
    return ("held", _KeyedValue(item, id(item)))


def flatten(item: Any, tensors: list[Tensor], path: tuple[int, ...] = (), inputs: bool = False) -> Structure:
    """Append the tensors in `item` to `tensors`, and return the rest of it.

    Among the `inputs` of a call, each `BlockMask` is replaced by an equal one that holds no function of the user's.
    """
    kind = type(item)
    if isinstance(item, Tensor):
        tensors.append(item)
        return ("tensor", len(tensors) - 1)
    if isinstance(item, SYMBOLIC) or (kind is torch.Size and any(isinstance(size, SYMBOLIC) for size in item)):
        return ("held", _SymbolicValue(item, repr(item)))
    if isinstance(item, _PLAIN):
        return ("constant", kind, item)
    if kind is tuple or kind is list:
        return ("sequence", kind, tuple([flatten(child, tensors, path, inputs) for child in item]))
    if kind is dict:
        return ("dict", tuple(item), tuple([flatten(child, tensors, path, inputs) for child in item.values()]))
    if isinstance(item, float | complex | np.generic | slice | set | frozenset):
        if isinstance(item, slice) and any(map(is_changing, (item.start, item.stop, item.step))):
            return ("held", _SymbolicValue(item, repr(item)))
        return ("held", _KeyedValue(item, repr(sorted(map(repr, item)) if isinstance(item, set | frozenset) else item)))
    if isinstance(item, np.ndarray):
        return (
            "held",
            _KeyedValue(item, f"array({item.dtype}{item.shape} {hashlib.sha1(item.tobytes()).hexdigest()[:8]})"),
        )
    if id(item) in path or isinstance(item, _CODE):
        return ("held", _KeyedValue(item, item if isinstance(item, _CODE) else id(item)))
    path += (id(item),)
    if inputs and isinstance(item, BlockMask):
        kind = type(item := as_input(item))
    if pytree.is_registered(kind):
        children, context = pytree.split(item)
        return ("registered", kind, flatten(children, tensors, path, inputs), _KeyedValue(context, repr(context)))
    if isinstance(item, tuple):
        return ("sequence", kind, tuple([flatten(child, tensors, path, inputs) for child in item]))
    state = _attributes(item)
    contents = dict(item) if isinstance(item, dict) else list(item) if isinstance(item, list) else None
    if not state and contents is None:
        return ("held", _KeyedValue(item, kind if hasattr(item, "__dict__") else id(item)))
    return ("object", kind, flatten(state, tensors, path, inputs), flatten(contents, tensors, path, inputs))


def _attributes(item: Any) -> dict[str, Any]:
    names = [name for base in type(item).__mro__ for name in vars(base).get("__slots__", ())]
    slots = {name: getattr(item, name) for name in names if not name.startswith("__") and hasattr(item, name)}
    return slots | getattr(item, "__dict__", {})


def unflatten(structure: Structure, tensors: Sequence[Any]) -> Any:
    tag, head = structure[:2]
    if tag == "tensor":
        return tensors[head]
    if tag == "constant":
        return structure[2]
    if tag == "held":
        return copy.copy(head.value) if isinstance(head.value, set | np.ndarray) else head.value
    if tag == "dict":
        return {key: unflatten(child, tensors) for key, child in zip(head, structure[2], strict=True)}
    if tag == "sequence":
        children = [unflatten(child, tensors) for child in structure[2]]
        return head(*children) if hasattr(head, "_fields") else head(children)
    if tag == "registered":
        return pytree.join(head, unflatten(structure[2], tensors), structure[3].value)
    item = head.__new__(head)
    for name, value in unflatten(structure[2], tensors).items():
        object.__setattr__(item, name, value)
    contents = unflatten(structure[3], tensors)
    if isinstance(item, dict):
        for key, value in contents.items():  # Transformers' outputs refuse `update`
            item[key] = value
    elif contents:
        item.extend(contents)
    return item


def unflatten_in_place(item: Any, structure: Structure, tensors: Sequence[Any]) -> Any:
    """What `unflatten` gives, made by changing `item` and the objects inside it wherever they are of the right type."""
    tag, head = structure[:2]
    if tag == "dict" and isinstance(item, dict):
        items = {
            key: unflatten_in_place(item.get(key), part, tensors) for key, part in zip(head, structure[2], strict=True)
        }
        item.clear()
        item.update(items)
    elif tag == "sequence" and isinstance(item, list | tuple):
        olds = [*item, *[None] * len(structure[2])]
        children = [unflatten_in_place(old, part, tensors) for old, part in zip(olds, structure[2], strict=False)]
        if head is not list or not isinstance(item, list):
            return head(*children) if hasattr(head, "_fields") else head(children)
        item[:] = children
    elif tag == "object" and type(item) is head:
        state = unflatten_in_place(_attributes(item), structure[2], tensors)
        for name in _attributes(item).keys() - state.keys():
            object.__delattr__(item, name)
        for name, value in state.items():
            object.__setattr__(item, name, value)
        unflatten_in_place(item, structure[3], tensors)
    elif tag == "registered" and type(item) is head:
        new = pytree.join(head, unflatten_in_place(pytree.split(item)[0], structure[2], tensors), structure[3].value)
        if isinstance(item, tuple):
            return new
        if isinstance(item, dict):
            base: Any = collections.OrderedDict if isinstance(item, collections.OrderedDict) else dict
            base.clear(item)
            for key, value in new.items():
                item[key] = value
        elif isinstance(item, collections.deque):
            item.clear()
            item.extend(new)
        for name, value in _attributes(new).items():
            object.__setattr__(item, name, value)
    elif tag == "held" and isinstance(item, set) and isinstance(head.value, set):
        item.clear()
        item.update(head.value)
    elif tag == "held" and isinstance(item, np.ndarray) and item.shape == getattr(head.value, "shape", None):
        if not np.array_equal(item, head.value):
            item[...] = head.value
    else:
        return unflatten(structure, tensors)
    return item


def paths(structure: Structure, name: str) -> Iterator[tuple[str, Structure]]:
    """Each tensor or other leaf, named by the keys, attributes and positions that lead to it, joined by dots."""
    tag, head = structure[:2]
    keys: Sequence[Any]
    if tag == "dict":
        keys, children = head, structure[2]
    elif tag == "sequence":
        keys, children = getattr(head, "_fields", range(len(structure[2]))), structure[2]
    elif tag == "registered":
        children = structure[2][2]
        keys = pytree.child_names(structure[3].value, len(children))
    elif tag == "object":
        yield from paths(structure[2], name)
        yield from paths(structure[3], name) if structure[3][0] != "constant" else ()
        return
    else:
        yield name, structure
        return
    for key, child in zip(keys, children, strict=True):
        yield from paths(child, f"{name}.{key}")


def renumbered(structure: Structure, number: Callable[[int], int]) -> Structure:
    """The structure with other numbers for its tensors."""
    tag = structure[0]
    if tag == "tensor":
        return ("tensor", number(structure[1]))
    if tag in ("dict", "sequence"):
        return (*structure[:2], tuple(renumbered(child, number) for child in structure[2]))
    if tag == "registered":
        return (*structure[:2], renumbered(structure[2], number), structure[3])
    if tag == "object":
        return (*structure[:2], renumbered(structure[2], number), renumbered(structure[3], number))
    return structure


def show(structure: Structure, tensors: Sequence[str]) -> str:
    """Text for people, the same in every process."""
    tag, head = structure[:2]
    child = functools.partial(show, tensors=tensors)
    if tag == "tensor":
        return tensors[head]
    if tag in ("constant", "held"):
        return repr(structure[-1])
    if tag == "dict":
        return "{" + ", ".join(f"{key}={child(part)}" for key, part in zip(head, structure[2], strict=True)) + "}"
    if tag == "sequence":
        return "(" + ", ".join(map(child, structure[2])) + ")"
    return head.__name__ + child(structure[2]) + (child(structure[3]) if tag == "object" else "")


def without(structure: Structure, unwanted: Any) -> Structure:
    """The structure with None in place of each object whose class satisfies `unwanted`."""
    tag = structure[0]
    if tag in ("object", "registered") and unwanted(structure[1]):
        return ("constant", type(None), None)
    if tag in ("dict", "sequence"):
        return (*structure[:2], tuple(without(child, unwanted) for child in structure[2]))
    if tag in ("object", "registered"):
        return (*structure[:2], without(structure[2], unwanted), *structure[3:])
    return structure
