"""Lets blocks be copies of one another although each has its own `layer_idx` and its own layer of a Transformers cache.

While a block is watched, it gets a stand-in for its index, which notes what the code learns of it. A copy needs an
index of which all that is true too. The state of the block's own cache layer counts among its inputs and its results.
"""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from autoshard._torch.inspection import parts_of, unwatched, writes_to
from autoshard._torch.symbols import is_changing
from autoshard.capture.guards.reads import StateReads, is_installed
from autoshard.capture.guards.sources import PLAIN
from autoshard.capture.loops.arguments import map_leaves
from autoshard.capture.loops.rolled import LoopError

_INDEX = "layer_idx"
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_CONVERSIONS = {"index": int, "int": int, "float": float, "hash": hash, "repr": repr, "str": str, "format": format}
_CONVERSIONS |= {"bool": bool, "neg": operator.neg, "abs": abs}


class IndexStandInError(Exception):
    """Signals that a block needed a real integer in place of the stand-in, so that tracing starts again with one."""

    def __init__(self, block: nn.Module) -> None:
        self.block = block


class _IndexStandIn:
    """Acts as a block's `layer_idx`, and records in `facts` each function that is applied to it, with the result."""

    def __init__(self, value: int, facts: list[tuple[Callable[[int], Any], Any]]) -> None:
        self._value, self._facts = value, facts

    def _learn(self, question: Callable[[int], Any]) -> Any:
        self._facts.append((question, answer := question(self._value)))
        return answer

    def _reveal(self) -> int:
        return self._learn(int)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reveal(), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return int


def _comparing(compare: Callable[[Any, Any], Any]) -> Callable[[_IndexStandIn, Any], Any]:
    def method(index: _IndexStandIn, other: Any) -> Any:
        if type(other) is int or other is None:
            return index._learn(lambda value: compare(value, other))
        return compare(index._reveal(), other)

    return method


for _name in _COMPARISONS:
    setattr(_IndexStandIn, f"__{_name}__", _comparing(getattr(operator, _name)))
for _name in _ARITHMETIC:
    _apply = getattr(operator, f"__{_name}__")
    setattr(_IndexStandIn, f"__{_name}__", lambda index, other, apply=_apply: apply(index._reveal(), other))
    setattr(_IndexStandIn, f"__r{_name}__", lambda index, other, apply=_apply: apply(other, index._reveal()))
for _name, _apply in _CONVERSIONS.items():
    setattr(_IndexStandIn, f"__{_name}__", lambda index, *rest, apply=_apply: apply(index._reveal(), *rest))


class _LayersStandIn:
    """Acts as a cache's list of layers, and notes whether the block reaches any but its own."""

    def __init__(self, own: LayerCacheAccess) -> None:
        self._own, self._layers = own, own.layers

    def _all(self) -> list[Any]:
        self._own.reaches_others = True
        return self._layers

    def __len__(self) -> int:
        return len(self._layers)

    def __getitem__(self, key: Any) -> Any:
        return self._own.layer if type(key) is _IndexStandIn else self._all()[key]

    def __setitem__(self, key: Any, layer: Any) -> None:
        self._all()[key] = layer

    def __iter__(self) -> Iterator[Any]:
        return iter(self._all())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._all(), name)


def _leaves(item: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(item, found.append)
    return found


def tensors_in(item: Any) -> list[Tensor]:
    return [leaf for leaf in _leaves(item) if isinstance(leaf, Tensor)]


def _versions(tensors: Sequence[Tensor]) -> list[Hashable]:
    with unwatched():
        return list(map(writes_to, tensors))


def _is_data(state: dict[str, Any]) -> bool:
    return all(isinstance(leaf, (*PLAIN, Tensor)) or is_changing(leaf) for leaf in _leaves(state))


def _may_ask_for_type(reads: StateReads) -> bool:
    """Whether the user's code names the built-in `type`, which tells a stand-in from an integer without its notice."""
    homes = [sys.modules.get(namespace.get("__name__", "")) for namespace, name in reads.unbound if name == "type"]
    return any(home is None or not is_installed(home) for home in homes)


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    return map_leaves(state, lambda leaf: leaf)


class LayerCacheAccess:
    """Finds a block call's `layer_idx`, and its layer of the cache among the arguments. Either may be absent."""

    def __init__(self, block: nn.Module, arguments: Sequence[Any], outer: StateReads, stands_in: bool) -> None:
        modules = block.modules() if stands_in else ()
        indices: dict[nn.Module, Any] = {module: parts_of(module)[0].get(_INDEX) for module in modules}
        self._block, self._owners = block, [module for module, index in indices.items() if type(index) is int]
        if len({indices[module] for module in self._owners}) > 1:
            self._owners = []
        self.index: Any = indices[self._owners[0]] if self._owners else None
        self._cache: Any = None
        self.layers: list[Any] = []
        self.layer: Any = None
        kind = getattr(sys.modules.get("transformers.cache_utils"), "DynamicCache", None)
        for cache in arguments if self._owners else ():
            if type(cache) is kind and id(cache) not in outer.objects and self.index in range(len(cache.layers)):
                layer = cache.layers[self.index]
                if type(layer).__module__ == kind.__module__ and _is_data(vars(layer)):
                    self._cache, self.layers, self.layer = cache, cache.layers, layer
        self.state = {} if self.layer is None else _copied(vars(self.layer))  # before the call
        # Equal for the calls that may be copies.
        self.key = tuple(module in self._owners for module in indices), type(self.layer), len(self.layers)
        self.reaches_others = False
        self._facts: list[tuple[Callable[[int], Any], Any]] = []

    def stands_for(self, other: LayerCacheAccess) -> bool:
        """After its call: whether the block would have done the same with the other's index."""
        return all(question(other.index) == answer for question, answer in self._facts)

    def run(self, call: Callable[[], Any], state: dict[str, Any], reads: StateReads) -> Any:
        """Makes the call with stand-ins, and with the layer in that state, which may have other tensors."""
        if self.index is None:
            return call()
        places = [(id(module), _INDEX) for module in self._owners]
        reads.substitutes |= dict.fromkeys(places, _IndexStandIn(self.index, self._facts))
        if self.layer is not None:
            reads.substitutes[id(self._cache), "layers"] = _LayersStandIn(self)
            vars(self.layer).update(_copied(state))
        stand_ins = list(map(weakref.ref, reads.substitutes.values()))
        self._given = tensors_in(state)
        self._versions = _versions(self._given)
        try:
            result = call()
        except Exception as error:
            if reads.substituted and not isinstance(error, LoopError):
                raise IndexStandInError(self._block) from error
            raise
        finally:
            reads.substitutes.clear()
        if any(stand_in() is not None for stand_in in stand_ins):  # the block has kept one
            raise IndexStandInError(self._block)
        if reads.substituted and _may_ask_for_type(reads):
            raise IndexStandInError(self._block)
        return result

    def outcome(self) -> list[Tensor] | None:
        """The layer's tensors after the call, and then copies of those that it changed in place.

        None if the call did more with the cache than a copy can repeat.
        """
        if self.layer is None:
            return []
        self._after = _copied(vars(self.layer))
        self._mutated = [at for at, now in enumerate(_versions(self._given)) if now != self._versions[at]]
        if (
            self.reaches_others
            or not _is_data(self._after)
            or any(self._given[at].requires_grad for at in self._mutated)
        ):
            return None
        tensors = tensors_in(self._after)
        return tensors + [self._given[at].clone() for at in self._mutated]

    def repeat(self, other: LayerCacheAccess, tensors: Sequence[Tensor]) -> None:
        """Leaves the layer of another call as this one left its own. `tensors` correspond to the `outcome`."""
        if self.layer is None:
            return
        supply, given = iter(tensors), tensors_in(other.state)
        vars(other.layer).clear()
        vars(other.layer).update(
            map_leaves(self._after, lambda leaf: next(supply) if isinstance(leaf, Tensor) else leaf)
        )
        for at, tensor in zip(self._mutated, supply, strict=True):
            given[at].copy_(tensor)
