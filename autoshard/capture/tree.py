"""Takes the tensors out of nested arguments or results, and puts others back in their place.

A tensor left inside some object would be traced as a constant, so every object that holds one is opened.
"""

from __future__ import annotations

import collections
import copy
import enum
import hashlib
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from autoshard._torch import pytree
from autoshard._torch.symbols import SYMBOLIC, is_changing
from autoshard.capture.masks.block_masks import as_input

_PLAIN = (type(None), bool, int, str, bytes, torch.dtype, torch.device, torch.Size, range, enum.Enum)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType, torch.nn.Module)


class TensorLeaf(NamedTuple):
    """Stands for the tensor at `position` among those that were taken out."""

    position: int


class ConstantLeaf(NamedTuple):
    """Holds a plain value, with its type so that 1 and True differ."""

    kind: type
    value: Any


class OpaqueLeaf:
    """Holds any object unopened, and is hashed and compared by `key`."""

    def __init__(self, value: Any, key: Any) -> None:
        self.value, self.key = value, key

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpaqueLeaf) and self.key == other.key

    def __repr__(self) -> str:
        """The same in every process, for comparing ranks."""
        return self.key if isinstance(self.key, str) else f"<{type(self.value).__name__}>"


class _SymbolicLeaf(OpaqueLeaf):
    """Holds a symbolic size, or a number that was computed from one or from a tensor's values."""


class Container(NamedTuple):
    """Describes an opened object. The two children of the form "object" are its attributes and its items."""

    form: Literal["sequence", "dict", "registered", "object"]
    kind: Any
    children: tuple[Structure, ...]
    context: Any = None  # a dict's keys, or torch's context for a registered type, as an OpaqueLeaf


Leaf = TensorLeaf | ConstantLeaf | OpaqueLeaf
Structure = Leaf | Container  # a nested value without its tensors; hashable
NONE = ConstantLeaf(type(None), None)


def holds_sizes(structure: Structure) -> bool:
    """Whether any of it is symbolic, and so has no one value."""
    return any(type(leaf) is _SymbolicLeaf for _, leaf in paths(structure, ""))


def flatten(item: Any, tensors: list[Tensor], path: tuple[int, ...] = (), inputs: bool = False) -> Structure:
    """Append the tensors in `item` to `tensors`, and return the rest of it.

    Among the `inputs` of a call, each `BlockMask` is replaced by an equal one that holds no function of the user's.
    """
    kind = type(item)
    if isinstance(item, Tensor):
        tensors.append(item)
        return TensorLeaf(len(tensors) - 1)
    if isinstance(item, SYMBOLIC) or (kind is torch.Size and any(isinstance(size, SYMBOLIC) for size in item)):
        return _SymbolicLeaf(item, repr(item))
    if isinstance(item, _PLAIN):
        return ConstantLeaf(kind, item)
    if kind is tuple or kind is list:
        return Container("sequence", kind, _flatten_each(item, tensors, path, inputs))
    if kind is dict:
        return Container("dict", kind, _flatten_each(item.values(), tensors, path, inputs), tuple(item))
    if isinstance(item, float | complex | np.generic | slice | set | frozenset):
        if isinstance(item, slice) and any(map(is_changing, (item.start, item.stop, item.step))):
            return _SymbolicLeaf(item, repr(item))
        return OpaqueLeaf(item, repr(sorted(map(repr, item)) if isinstance(item, set | frozenset) else item))
    if isinstance(item, np.ndarray):
        return OpaqueLeaf(item, f"array({item.dtype}{item.shape} {hashlib.sha1(item.tobytes()).hexdigest()[:8]})")
    if id(item) in path or isinstance(item, _CODE):
        return OpaqueLeaf(item, item if isinstance(item, _CODE) else id(item))
    path += (id(item),)
    if inputs and isinstance(item, BlockMask):
        kind = type(item := as_input(item))
    if pytree.is_registered(kind):
        items, context = pytree.split(item)
        children = _flatten_each(items, tensors, path, inputs)
        return Container("registered", kind, children, OpaqueLeaf(context, repr(context)))
    if isinstance(item, tuple):
        return Container("sequence", kind, _flatten_each(item, tensors, path, inputs))
    state = _attributes(item)
    contents = dict(item) if isinstance(item, dict) else list(item) if isinstance(item, list) else None
    if not state and contents is None:
        return OpaqueLeaf(item, kind if hasattr(item, "__dict__") else id(item))
    return Container("object", kind, _flatten_each((state, contents), tensors, path, inputs))


def _flatten_each(items: Any, tensors: list[Tensor], path: tuple[int, ...], inputs: bool) -> tuple[Structure, ...]:
    return tuple([flatten(item, tensors, path, inputs) for item in items])


def _attributes(item: Any) -> dict[str, Any]:
    names = [name for base in type(item).__mro__ for name in vars(base).get("__slots__", ())]
    slots = {name: getattr(item, name) for name in names if not name.startswith("__") and hasattr(item, name)}
    return slots | getattr(item, "__dict__", {})


def unflatten(structure: Structure, tensors: Sequence[Any]) -> Any:
    if isinstance(structure, TensorLeaf):
        return tensors[structure.position]
    if isinstance(structure, Container):
        return _build(structure, [unflatten(child, tensors) for child in structure.children])
    return copy.copy(structure.value) if isinstance(structure.value, set | np.ndarray) else structure.value


def _build(container: Container, children: list[Any]) -> Any:
    form, kind, _, context = container
    if form == "dict":
        return dict(zip(context, children, strict=True))
    if form == "sequence":
        return kind(*children) if hasattr(kind, "_fields") else kind(children)
    if form == "registered":
        return pytree.join(kind, children, context.value)
    item, (state, contents) = kind.__new__(kind), children
    for name, value in state.items():
        object.__setattr__(item, name, value)
    if isinstance(item, dict):
        for key, value in contents.items():  # Transformers' outputs refuse `update`
            item[key] = value
    elif contents:
        item.extend(contents)
    return item


def unflatten_in_place(item: Any, structure: Structure, tensors: Sequence[Any]) -> Any:
    """What `unflatten` gives, made by changing `item` and the objects inside it wherever they are of the right type."""
    if not isinstance(structure, Container):
        new = unflatten(structure, tensors)
        if isinstance(item, set) and isinstance(new, set):
            item.clear()
            item.update(new)
        elif isinstance(item, np.ndarray) and isinstance(new, np.ndarray | np.generic) and item.shape == new.shape:
            if not np.array_equal(item, new):
                item[...] = new
        else:
            return new
        return item
    form, kind, children, context = structure

    def rebuilt(olds: Iterable[Any]) -> Any:
        pairs = zip(itertools.chain(olds, itertools.repeat(None)), children, strict=False)
        return _build(structure, [unflatten_in_place(old, child, tensors) for old, child in pairs])

    if form == "dict" and isinstance(item, dict):
        new = rebuilt(map(item.get, context))
        item.clear()
        item.update(new)
    elif form == "sequence" and isinstance(item, list | tuple):
        new = rebuilt(item)
        if kind is not list or not isinstance(item, list):
            return new
        item[:] = new
    elif form == "object" and type(item) is kind:
        state = unflatten_in_place(_attributes(item), children[0], tensors)
        for name in _attributes(item).keys() - state.keys():
            object.__delattr__(item, name)
        for name, value in state.items():
            object.__setattr__(item, name, value)
        unflatten_in_place(item, children[1], tensors)
    elif form == "registered" and type(item) is kind:
        new = rebuilt(pytree.split(item)[0])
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
    else:
        return unflatten(structure, tensors)
    return item


def paths(structure: Structure, name: str) -> Iterator[tuple[str, Leaf]]:
    """Each tensor or other leaf, named by the keys, attributes and positions that lead to it, joined by dots."""
    if not isinstance(structure, Container):
        yield name, structure
        return
    form, kind, children, context = structure
    keys = context if form == "dict" else getattr(kind, "_fields", range(len(children)))
    if form == "registered":
        keys = pytree.child_names(context.value, len(children))
    for position, child in enumerate(children):
        if form != "object":
            yield from paths(child, f"{name}.{keys[position]}")
        elif child != NONE:
            yield from paths(child, name)


def renumbered(structure: Structure, number: Callable[[int], int]) -> Structure:
    """The structure with other numbers for its tensors."""
    if isinstance(structure, Container):
        return structure._replace(children=tuple(renumbered(child, number) for child in structure.children))
    return TensorLeaf(number(structure.position)) if isinstance(structure, TensorLeaf) else structure


def show(structure: Structure, tensors: Sequence[str]) -> str:
    """Text for people, the same in every process."""
    if isinstance(structure, TensorLeaf):
        return tensors[structure.position]
    if not isinstance(structure, Container):
        return repr(structure.value if isinstance(structure, ConstantLeaf) else structure)
    form, kind, children, context = structure
    parts = [show(child, tensors) for child in children]
    if form == "dict":
        return "{" + ", ".join(f"{key}={part}" for key, part in zip(context, parts, strict=True)) + "}"
    text = "".join(parts) if form == "object" else f"({', '.join(parts)})"
    return text if form == "sequence" else kind.__name__ + text


def without(structure: Structure, unwanted: Callable[[type], bool]) -> Structure:
    """The structure with None in place of each object whose class satisfies `unwanted`."""
    if not isinstance(structure, Container):
        return structure
    if structure.form in ("object", "registered") and unwanted(structure.kind):
        return NONE
    return structure._replace(children=tuple(without(child, unwanted) for child in structure.children))
