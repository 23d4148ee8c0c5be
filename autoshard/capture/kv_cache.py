"""The one effect that a block may have and still be traced once: it fills its own layer of a Transformers cache.

`cache.update(keys, values, self.layer_idx)` depends on the index only for which layer it fills. If the index is read
for nothing else, copies may differ in it, and what the layer then holds counts among the block's results.
"""

from __future__ import annotations

import dis
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from autoshard.capture.places import PLAIN, attribute
from autoshard.capture.reads import Reads

_INDEX, _STORED = "layer_idx", ("keys", "values")
_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_ONLY_PUSHING = ("LOAD_FAST", "LOAD_CONST", "KW_NAMES", "PRECALL", "EXTENDED_ARG")  # how the instructions' names start


class Fill(NamedTuple):
    """One call that filled an empty layer."""

    cache: Any
    owner: Any  # the module that has the index
    layer: Any
    before: dict[str, Any]  # the layer's attributes
    after: dict[str, Any]

    @property
    def tensors(self) -> list[Tensor]:
        return [self.after[name] for name in _STORED]

    @property
    def index_place(self) -> tuple[int, str]:
        return id(attribute(self.owner, "__dict__", None)), _INDEX

    def layer_of(self, partners: Mapping[int, Any]) -> Any:
        """The layer that a copy would fill, if that is as this one was. Otherwise None."""
        owner = attribute(partners.get(id(self.owner), self.owner), "__dict__", {})
        if partners.get(id(self.cache)) is not self.cache:
            return None
        layer = _empty_layer(self.cache, owner.get(_INDEX))
        if type(layer) is not type(self.layer) or _settings(vars(layer)) != _settings(self.before):
            return None
        return layer

    def repeat(self, layer: Any, tensors: Sequence[Tensor]) -> None:
        """Leave a layer as the call did, but with these keys and values."""
        stored = dict(zip(_STORED, tensors, strict=True))
        for name, value in self.after.items():
            if name in stored:
                setattr(layer, name, stored[name])
            elif value is not self.before.get(name):  # a window's length is moved to the keys' device
                setattr(layer, name, getattr(layer, name).to(value.device) if isinstance(value, Tensor) else value)


def watch_fills(arguments: Sequence[Any], reads: Reads) -> list[Fill]:
    """Keeps the block's first fill out of `reads`, and puts it into the list instead."""
    kind = getattr(sys.modules.get("transformers.cache_utils"), "DynamicCache", None)
    fills: list[Fill] = []

    def update(cache: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        readers = reads.readers[_INDEX]
        with reads.paused():
            index: Any = inspect.signature(original).bind(*args, **kwargs).arguments.get(_INDEX)
            layer = None if fills or len(readers) != 1 else _empty_layer(cache, index)
            numbers = [item for item in (*args, *kwargs.values()) if type(item) is int]
            if layer is not None and len(numbers) == 1 and _was_passed(*readers[0], index, sys._getframe(1)):
                before = dict(vars(layer))
                result = original(*args, **kwargs)
                fills.append(Fill(cache, readers.pop()[0], layer, before, dict(vars(layer))))
                return result
        return original(*args, **kwargs)

    for cache in arguments:
        if type(cache) is kind and "update" not in attribute(cache, "__dict__", {}):
            reads.readers[_INDEX] = []
            reads.wrappers[id(cache), "update"] = functools.partial(update, cache)
    return fills


def is_alone(fill: Fill, reads: Reads) -> bool:
    """Whether the block did nothing else with the cache or the index."""
    asked = {name for owner, name in reads.asked if owner == id(fill.cache)}
    return not reads.readers[_INDEX] and asked <= {"update", "__class__"}


def _was_passed(owner: Any, frame: FrameType, offset: int, index: int, caller: FrameType) -> bool:
    """Whether the attribute that was loaded at that offset went straight into the call that is now being made."""
    if frame is not caller or attribute(owner, "__dict__", {}).get(_INDEX) is not index:
        return False
    steps = [step.opname for step in dis.get_instructions(frame.f_code) if offset <= step.offset <= frame.f_lasti]
    if len(steps) < 2 or steps[0] != "LOAD_ATTR" or not steps[-1].startswith("CALL"):
        return False
    return all(name.startswith(_ONLY_PUSHING) for name in steps[1:-1])


def _empty_layer(cache: Any, index: Any) -> Any:
    if type(index) is not int or getattr(cache, "offloading", True) or not 0 <= index < len(cache.layers):
        return None
    layer = cache.layers[index]
    is_stock = type(layer).__module__ == type(cache).__module__ and type(layer).__name__ in _LAYERS
    return layer if is_stock and layer.keys is None else None


def _settings(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value if isinstance(value, PLAIN) else type(value) for name, value in state.items()}
