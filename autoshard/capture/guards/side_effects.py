"""What forward changes besides its result: attributes, the containers that it reaches, and those that it is given.

A trace undoes these changes, and each call of the compiled step makes them again with real tensors.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn

from autoshard._torch.tracing import is_fake
from autoshard.capture.guards.reads import StateReads, is_installed
from autoshard.capture.guards.sources import (
    HOOKS,
    MISSING,
    AccessRoot,
    ComputedValue,
    ObjectSnapshot,
    StateLocation,
    contents,
)
from autoshard.capture.tree import OpaqueLeaf, Structure, flatten, holds_sizes, unflatten, unflatten_in_place
from autoshard.errors import AutoshardError


class Mutation(NamedTuple):
    """A mutation is one assignment that forward made, or the items that it added to a list."""

    target: Any
    label: str
    value: Any  # as traced, and later its structure
    appends: bool = False
    via: StateLocation | None = None  # where the container is found, since the user may put an equal one there

    @property
    def container(self) -> Any:
        if self.via is not None:
            return self.via.get()
        return self.target.holder if isinstance(self.target, StateLocation) else self.target

    def apply(self, value: Any) -> None:
        if isinstance(self.target, StateLocation):
            self.target._replace(holder=self.container).set(value)
            return
        if not self.appends:
            self.container.clear()
        self.container.extend(value)


@dataclass
class SideEffects:
    """Holds the changes to Python state that forward made while traced, and repeats them after each call.

    Their structures number the step's outputs, then `kept`, then the call's tensors.
    """

    writes: list[Mutation] = field(default_factory=list)
    arguments: dict[int | str, Structure] = field(default_factory=dict)  # by position or keyword
    kept: list[Tensor] = field(default_factory=list)  # real tensors

    def __bool__(self) -> bool:
        return bool(self.writes or self.arguments)

    def apply(
        self, outputs: Sequence[Tensor], args: Sequence[Any], kwargs: Mapping[str, Any], given: Sequence[Tensor]
    ) -> None:
        tensors = [*outputs, *self.kept, *given]
        for write in self.writes:
            write.apply(unflatten(write.value, tensors))
        for key, structure in self.arguments.items():
            unflatten_in_place(args[key] if isinstance(key, int) else kwargs[key], structure, tensors)


class MutationFinder:
    """Finds what a run of forward changed in the Python state that it reached, and undoes those changes."""

    def __init__(self, reads: StateReads, parameters: Mapping[int, Tensor]) -> None:
        """`parameters` has the real ones by the ids of the fake ones."""
        self.writes: list[Mutation] = []
        self.stray = reads.rewind()  # what the compiled step will not change
        self.unsteady: set[int] = set()  # the ids of the containers that stay changed, and get no guards
        self._reads, self._parameters = reads, parameters
        modules = [found.item for found in reads.objects.values() if isinstance(found.item, nn.Module)]
        self._structural = {id(vars(m)[name]) for m in modules for name in ("_parameters", "_modules", *HOOKS)}
        self._libraries = {id(vars(module)) for module in modules if is_installed(type(module))}
        containers = [found for found in reads.containers.values() if is_changed(found)]
        self._installs = any(id(found.item) in self._structural for found in containers)
        self._done: set[tuple[int, str]] = set()
        for location, old in self._locations():
            self._undo_assignment(location, old)
        for found in containers:
            if id(found.item) in self._structural:
                _restore(found)
            elif not isinstance(found.item, dict):
                self._sequence(found)
        kept = [pair for key, pair in reads.locations.items() if key not in self._done]
        homes = {id(value): location for location, value in kept if id(value) in reads.containers}
        self.writes = [write._replace(via=homes.get(id(write.container))) for write in self.writes]

    def _locations(self) -> Iterator[tuple[StateLocation, Any]]:
        """Every location that may have been assigned to, with its earlier value."""
        reads = self._reads
        dicts = [found._replace(item=getattr(found.item, "__dict__", {})) for found in reads.objects.values()]
        dicts += [found for found in reads.containers.values() if isinstance(found.item, dict)]
        for holder, before, prefix, root in dicts:
            now = contents(holder) if id(holder) not in self._structural else {}
            for key in (now | before) if id(holder) not in self._structural else ():
                old = before.get(key, MISSING)
                if now.get(key, MISSING) is not old or (id(holder), key) in reads.assigned:
                    yield StateLocation(holder, key, f"{prefix}.{key}".lstrip("."), root), old
        for location, old in reads.locations.values():
            if location.get() is not old and id(location.holder) not in self._structural:
                yield location, old

    def _undo_assignment(self, location: StateLocation, old: Any) -> None:
        key, new = (id(location.holder), location.key), location.get()
        if key in self._done:
            return
        self._done.add(key)
        if new is old and key in self._reads.locations:
            return
        if location.root is AccessRoot.LIBRARY and not has_traced(new):  # its own business, done once by the trace
            return
        was_read = key in self._reads.locations or id(location.holder) in self._reads.containers
        counts = type(new) in (int, float) and type(old) in (int, float) and was_read
        if counts and new != old:  # each step would need a program of its own
            self.stray.append(location.label)
        elif self._installs and not has_traced(new):
            # Hooks and submodules that forward adds are taken away again, so a flag must not say that they are there.
            if id(location.holder) not in self._libraries and new is not old:
                self.stray.append(location.label)
        elif not self._is_bookkeeping(new):
            self.writes.append(Mutation(location, location.label, new))
        location.set(old)

    def _is_bookkeeping(self, value: Any) -> bool:
        """A recurrent module lists its parameters, and weak references to them, anew whenever they are swapped."""
        items = value if type(value) is list else [value]
        return bool(items) and all(isinstance(item, weakref.ref) or id(item) in self._parameters for item in items)

    def _sequence(self, found: ObjectSnapshot) -> None:
        now, before = contents(found.item), found.before
        appends = len(now) > len(before) and all(new is old for new, old in zip(now, before, strict=False))
        items = now[len(before) :] if appends else now
        if isinstance(found.item, list | collections.deque) and has_traced(items):
            if not self._is_bookkeeping(items):
                self.writes.append(Mutation(found.item, found.label, items, appends))
        elif found.root is not AccessRoot.MODEL and not has_traced(items) and found.label not in self._reads.used:
            self.unsteady.add(id(found.item))  # a log of the traces, as `print` would give
            return
        else:
            self.stray.append(found.label)
        _restore(found)


def has_traced(value: Any) -> bool:
    """Whether it holds a fake tensor or a symbolic size."""
    tensors: list[Tensor] = []
    structure = flatten(value, tensors)
    return any(map(is_fake, tensors)) or holds_sizes(structure)


def flatten_written(value: Any, tensors: list[Tensor]) -> Structure:
    """Lists, dicts and whatever holds a traced tensor are made anew on each call. Other objects stay as they are."""
    return flatten(value, tensors) if type(value) in (list, dict) or has_traced(value) else OpaqueLeaf(value, id(value))


def is_changed(found: ObjectSnapshot) -> bool:
    now, before = contents(found.item), found.before
    if isinstance(now, dict):
        now, before = [*now, *now.values()], [*before, *before.values()]
    return len(now) != len(before) or any(new is not old for new, old in zip(now, before, strict=True))


def _restore(found: ObjectSnapshot) -> None:
    found.item.clear()
    if isinstance(found.item, dict | set):
        found.item.update(found.before)
    else:
        found.item.extend(found.before)


def restore(reads: StateReads) -> None:
    """Put back the containers and the variables that the code has changed."""
    for found in filter(is_changed, reads.containers.values()):
        _restore(found)
    for location, old in reads.locations.values():
        if location.key != "__dict__" and location.get() is not old and not isinstance(location.holder, ComputedValue):
            location.set(old)


def take_back_late(reads: StateReads) -> list[str]:
    """Undo what backward left in the locations that forward reached, and name those that got a traced tensor."""
    labels = []
    dicts = [found._replace(item=getattr(found.item, "__dict__", {})) for found in reads.objects.values()]
    for holder, before, label, root in (*dicts, *reads.containers.values()):
        now = contents(holder)
        if isinstance(now, dict):
            for key, value in now.items():
                old = before.get(key, MISSING)
                if value is not old and has_traced(value):
                    StateLocation(holder, key, label, root).set(MISSING if has_traced(old) else old)
                    labels.append(f"{label}.{key}".lstrip("."))
        elif len(now) > len(before) and has_traced(now[len(before) :]):
            _restore(ObjectSnapshot(holder, before, label, root))
            labels.append(label)
    for location, old in reads.locations.values():
        if location.key != "__dict__" and location.get() is not old and has_traced(location.get()):
            location.set(old)
            labels.append(location.label)
    return labels


class EscapedTensor(Tensor):
    """An escaped tensor is a fake one that has outlived its trace. It has no values, so every use is refused."""

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a tensor that left forward while autoshard traced it, and has no values>"

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise AutoshardError(
            "This tensor has no values: it left forward while the model was traced, through a hook or an object that "
            "autoshard cannot follow. Return it from forward, or keep it in an attribute, a list or a dict."
        )

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


def invalidate_escaped(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        tensor.__class__ = EscapedTensor
