"""Finds the Python state that a trace reads, starting from the model and following whatever it reaches.

Attributes are seen as they are read. Globals, closures and the attributes of classes and modules cannot be, so every
one that the code mentions counts.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import inspect
import io
import os
import pickle
import random
import site
import sys
import sysconfig
import threading
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

import numpy as np
from torch import Tensor, nn

from autoshard._torch.symbols import SYMBOLIC
from autoshard._torch.tracing import GLOBAL_HOOKS
from autoshard.capture.guards.sources import (
    CONTAINERS,
    HOOKS,
    MISSING,
    PLAIN,
    AccessRoot,
    ComputedValue,
    ObjectSnapshot,
    StateLocation,
    attribute,
    bytecode_reads,
    contents,
)
from autoshard.capture.provenance import is_users
from autoshard.errors import RUN_EAGERLY, UntraceableError

TENSORS = ("_parameters", "_buffers")
_TORCHS_OWN = {*vars(nn.Module()), *dir(nn.Module)} - {"training", "forward", "_modules", *HOOKS}
_DATA_MODULES = ("types", "argparse", "collections", "configparser")  # the standard library's other objects are tools
_OPERATORS = (
    "call getattr getitem contains len iter next bool float int index add radd sub rsub mul rmul truediv rtruediv"
)
_CALLED_UNNAMED = ("forward", "backward", "setup_context", *(f"__{name}__" for name in _OPERATORS.split()))
_ADVANCING = (np.ndarray, np.random.Generator, np.random.RandomState, random.Random)
_INSTALLED = tuple(
    folder + os.sep for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
)


def is_installed(kind: Any) -> bool:
    """Whether a class or a module comes with Python or with an installed package."""
    module = kind if isinstance(kind, types.ModuleType) else sys.modules.get(kind.__module__)
    if module is None or vars(module)["__name__"] == "__main__":
        return False
    file = vars(module).get("__file__")
    if file is None:
        return vars(module).get("__spec__") is not None
    return file.startswith(_INSTALLED) or not is_users(file)


class StateReads:
    """Records the Python state that is read in one run of forward, or in one call of a block."""

    def __init__(
        self, model: nn.Module, stand_ins: Mapping[int, Tensor], names: Iterable[str] = _CALLED_UNNAMED
    ) -> None:
        """`stand_ins` has the real tensors by the ids of the fake ones. Methods with these `names` count as called."""
        self.locations: dict[tuple[int, str], tuple[StateLocation, Any]] = {}  # read before being set, with the value
        self.assigned: dict[tuple[int, str], None] = {}  # by the id of the object's dict
        self.objects: dict[int, ObjectSnapshot] = {}
        self.containers: dict[int, ObjectSnapshot] = {}
        self.appended: set[str] = set()  # names of lists that the code appends to
        self.used: set[str] = set()  # names that it does anything else with
        self._advancing: list[tuple[str, Any, bytes]] = []  # arrays and generators, with their states
        self._model, self._stand_ins = model, stand_ins
        self.seen: dict[int, Any] = {}  # all that was reached, but for tensors and plain values
        self.asked: dict[tuple[int, str], None] = {}  # the attributes that were read, by the object's id, in order
        self.substitutes: dict[tuple[int, str], Any] = {}  # what a block gets in place of some attributes, unrecorded
        self.substituted: set[tuple[int, str]] = set()  # those of them that it has read
        self.unbound: list[tuple[dict[str, Any], str]] = []  # names that code mentions and its module lacks
        self.pried = 0  # counts the look-ups of attributes that the user may have given a parameter
        self.probed: set[str] = set()  # the attributes that it has looked for on other tensors
        self._followed: set[type] = set()  # installed classes whose attributes count
        self._inner: StateReads | None = None  # of the block that is being called
        self._outer = self
        self._names = set(names)
        self._namespaces: list[tuple[Any, AccessRoot]] = []  # classes and modules
        self._watched: dict[type, bool] = {}  # whether a class's instances report their reads
        self._files = {type(module).__module__ for module in model.modules()}
        self._patches = contextlib.ExitStack()
        self._thread: int | None = None  # the tracing one, except while it is busy in here

    @contextlib.contextmanager
    def recording(self, tensor_class: type, passed: Iterable[Any]) -> Iterator[None]:
        """`passed` has the functions, modules and the like among the call's arguments."""
        with self._patches:
            for name, module in self._model.named_modules():
                self._visit(module, name, AccessRoot.MODEL)
            for item in passed:
                self._visit(item, type(item).__name__, AccessRoot.OUTSIDE)
            for holder, key in GLOBAL_HOOKS:
                self._note(StateLocation(holder, key, "the hooks of all modules", AccessRoot.OUTSIDE))

            def spy(tensor: Tensor, name: str) -> Any:
                return self._tensor_attribute(tensor, name, sys._getframe(1))

            self._patches.enter_context(mock.patch.object(tensor_class, "__getattr__", spy, create=True))
            self._thread = threading.get_ident()
            try:
                yield
            finally:
                self._thread = None

    @contextlib.contextmanager
    def inside(self, block: nn.Module, passed: Iterable[Any]) -> Iterator[StateReads]:
        """Also records, from scratch, what one call of a block reads."""
        with self._busy():
            inner = StateReads(block, {})
            inner._outer, inner._files = self, self._files
            for item in (*block.modules(), *passed):
                inner._visit(item, "", AccessRoot.MODEL)
        self._inner = inner
        try:
            yield inner
        finally:
            self._inner = None

    def repeat(self, inner: StateReads, partners: Mapping[int, Any]) -> None:
        """Record what a block read as if a copy had, which has `partners` in place of some objects, by their ids."""
        with self._busy():
            for key, name in (*inner.asked, *inner.substituted):
                owner = partners.get(key)
                if id(owner) in self.objects and (id(owner), name) not in self.asked:
                    self._read(owner, name)

    def reread(self, homes: Iterable[tuple[dict[str, Any], str]]) -> None:
        """For locations that held stand-ins while they were read."""
        for holder, name in homes:
            if (id(holder), name) in self.locations:
                self.locations[id(holder), name] = self.locations[id(holder), name][0], holder[name]

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        thread, self._thread = self._thread, None
        try:
            yield
        finally:
            self._thread = thread

    def _tensor_attribute(self, fake: Tensor, name: str, caller: types.FrameType) -> Any:
        """A fake tensor lacks the attributes that the user gave the real one."""
        real = self._stand_ins.get(id(fake))
        if real is None and is_users(caller.f_code.co_filename):
            self.probed.add(name)
        if real is not None and not name.startswith("__") and is_users(caller.f_code.co_filename):
            label = f"the attribute {name} of a parameter or buffer"
            location = StateLocation(vars(real), name, label, AccessRoot.MODEL)
            self.pried += 1
            with self._busy():
                self._note(location)
            if name in vars(real):
                return vars(real)[name]
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")

    def _note(self, location: StateLocation) -> None:
        key = id(location.holder), location.key
        if key not in self.locations and key not in self.assigned:
            self.locations[key] = location, (value := location.get())
            self._visit(value, location.label, location.root)

    def _visit(self, item: Any, label: str, root: AccessRoot) -> None:
        if type(item) in weakref.ProxyTypes:
            with contextlib.suppress(ReferenceError):
                self._visit(getattr(item.__repr__, "__self__", None), label, root)
            return
        if item is MISSING or isinstance(item, (*PLAIN, Tensor, *SYMBOLIC)) or id(item) in self.seen:
            return
        self.seen[id(item)] = item
        if self._opaque(item, label, root):
            return
        if isinstance(item, (*CONTAINERS, tuple, frozenset)):
            before = contents(item)
            if isinstance(item, CONTAINERS):
                self.containers[id(item)] = ObjectSnapshot(item, before, label, root)
            for inner in before.values() if isinstance(before, dict) else before:
                self._visit(inner, label, root)
        if isinstance(item, type | types.ModuleType):
            self._namespace(item, root)
        elif isinstance(item, types.FunctionType):
            self._function(item)
        elif isinstance(item, types.MethodType):
            self._note(StateLocation(item, "__self__", label, root))
            self._visit(item.__func__, label, root)
        elif isinstance(item, types.BuiltinMethodType):
            if isinstance(item.__self__, (*CONTAINERS, *_ADVANCING, Iterator)):
                self._note(StateLocation(item, "__self__", label, root))
        elif isinstance(item, functools.partial):
            for name in ("func", "args", "keywords"):
                self._note(StateLocation(item, name, label, root))
        elif isinstance(item, staticmethod | classmethod | property | functools.cached_property):
            for name in ("__func__", "fget", "func"):
                self._visit(getattr(item, name, None), label, root)
        elif _holds_data(type(item)) or isinstance(item, nn.Module):
            self._object(item, label, root)
        elif inspect.getattr_static(item, "__wrapped__", None) is not None:
            self._visit(item.__wrapped__, label, root)

    def _opaque(self, item: Any, label: str, root: AccessRoot) -> bool:
        """Deal with the object if it keeps its state out of sight."""
        if isinstance(item, weakref.ref):
            self._visit(item(), label, root)
        elif isinstance(item, threading.local):
            self._note(StateLocation(ComputedValue(lambda: vars(item)), "value", label, root))
        elif isinstance(item, contextvars.ContextVar):
            self._note(StateLocation(ComputedValue(lambda: item.get(MISSING)), "value", label, AccessRoot.LIBRARY))
        elif isinstance(item, _ADVANCING) and not isinstance(item, random.SystemRandom):
            self._advancing.append((label, item, _state_of(item)))
        elif isinstance(item, Iterator) and not isinstance(item, io.IOBase) and not _holds_data(type(item)):
            if root is not AccessRoot.LIBRARY:  # at once, since a trace could not put back what it takes
                raise refuse_change(f"may advance the iterator {label}")
        else:
            return False
        return True

    def rewind(self) -> list[str]:
        """Put back the arrays and the generators that the code has changed, and name them."""
        changed = [entry for entry in self._advancing if entry[2] != _state_of(entry[1])]
        for _, item, state in changed:
            _set_state(item, state)
        return [label for label, _, _ in changed]

    def follow(self, kind: type) -> None:
        """Treat a class and the functions in its file as the user's own, even if it is installed."""
        self._followed.add(kind)
        self._files.add(kind.__module__)

    def follows(self, function: Any) -> bool:
        """Whether it is the user's, or lies in the file of one of the model's classes."""
        module = sys.modules.get(getattr(function, "__globals__", {}).get("__name__", ""))
        return module is None or not is_installed(module) or vars(module)["__name__"] in self._files

    def _function(self, function: types.FunctionType) -> None:
        code, ours = function.__code__, self.follows(function)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._note(StateLocation(cell, "cell_contents", name, AccessRoot.OUTSIDE if ours else AccessRoot.LIBRARY))
        if not ours or not (is_users(code.co_filename) or code.co_filename.startswith("<")):
            return
        names, variables, imports, appended, used = bytecode_reads(code)
        self.appended |= appended
        self.used |= used
        for name in sorted(imports):
            self._visit(sys.modules.get(name), name, AccessRoot.OUTSIDE)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._note(StateLocation(function, name, f"a default of {function.__name__}", AccessRoot.OUTSIDE))
        for name in sorted(variables & function.__globals__.keys()):
            self._note(StateLocation(function.__globals__, name, name, AccessRoot.OUTSIDE))
        self.unbound += [(function.__globals__, name) for name in variables - function.__globals__.keys()]
        for name in sorted(names & vars(function).keys()):
            self._note(StateLocation(vars(function), name, f"{function.__name__}.{name}", AccessRoot.OUTSIDE))
        if new := set(names - self._names):
            self._names |= new
            for namespace, root in list(self._namespaces):
                self._look_up(namespace, new, root)

    def _namespace(self, namespace: Any, root: AccessRoot) -> None:
        if isinstance(namespace, type):
            for base in namespace.__bases__:
                self._visit(base, "", root)
        if not is_installed(namespace) or namespace in self._followed:
            self._namespaces.append((namespace, root))
            self._look_up(namespace, self._names, root)

    def _look_up(self, namespace: Any, names: set[str], root: AccessRoot) -> None:
        holder = namespace if isinstance(namespace, type) else vars(namespace)
        for name in sorted(names & vars(namespace).keys() - {"__init__", "__dict__"}):
            if name not in ("__getattribute__", "__setattr__"):
                self._note(StateLocation(holder, name, f"{namespace.__name__}.{name}", root))

    def _object(self, item: Any, label: str, root: AccessRoot) -> None:
        kind, state = type(item), attribute(item, "__dict__", {})
        is_tool = is_installed(kind) and kind.__module__ not in _DATA_MODULES and not isinstance(item, nn.Module)
        root = AccessRoot.LIBRARY if is_tool and root is AccessRoot.OUTSIDE else root
        self.objects[id(item)] = ObjectSnapshot(item, dict(state), label, root)
        if isinstance(item, nn.Module):
            for name in (*TENSORS, "_modules", *HOOKS):
                self.containers[id(state[name])] = ObjectSnapshot(state[name], contents(state[name]), label, root)
        self._visit(kind, label, root)
        watched = self._outer._watched
        if kind not in watched:
            watched[kind] = self._outer._watch(kind)
        if not watched[kind]:
            self._read_all(item)

    def _watch(self, kind: type) -> bool:
        get, assign = kind.__getattribute__, kind.__setattr__

        def get_spy(owner: Any, name: str) -> Any:
            if (id(owner), name) not in self.asked and self._is_followed(owner, self):
                with self._busy():
                    self._read(owner, name)
            if (inner := self._inner) is not None and self._is_followed(owner, inner):
                if (id(owner), name) in inner.substitutes:
                    inner.substituted.add((id(owner), name))
                    return inner.substitutes[id(owner), name]
                if (id(owner), name) not in inner.asked:
                    with self._busy():
                        inner._read(owner, name)
            return get(owner, name)  # type: ignore[call-arg]

        def assign_spy(owner: Any, name: str, value: Any) -> None:
            for reads in (self, self._inner):
                if reads is not None and self._is_followed(owner, reads):
                    with self._busy():
                        reads._assign(owner, name)
            assign(owner, name, value)  # type: ignore[call-arg]

        try:
            self._patches.enter_context(mock.patch.object(kind, "__getattribute__", get_spy))
            self._patches.enter_context(mock.patch.object(kind, "__setattr__", assign_spy))
        except (TypeError, AttributeError):  # a built-in class
            return False
        return True

    def _is_followed(self, owner: Any, reads: StateReads) -> bool:
        return self._thread == threading.get_ident() and id(owner) in reads.objects

    def _assign(self, owner: Any, name: str) -> None:
        state = attribute(owner, "__dict__", None)
        if isinstance(_class_attribute(type(owner), name), types.MemberDescriptorType):
            self._read(owner, name)  # a slot, which only a location can restore
        elif state is not None:
            buffers = state.get("_buffers", ()) if isinstance(owner, nn.Module) else ()
            self.assigned[id(buffers if name in buffers else state), name] = None

    def _read_all(self, owner: Any) -> None:
        """For an object that does not say what is read. An attribute that is added later counts too."""
        _, _, label, root = self.objects[id(owner)]
        if attribute(owner, "__dict__", None) is not None:
            self._note(StateLocation(owner, "__dict__", label, root))

    def _read(self, owner: Any, name: str) -> None:
        self.asked[id(owner), name] = None
        _, _, prefix, root = self.objects[id(owner)]
        label, state = f"{prefix}.{name}".lstrip("."), attribute(owner, "__dict__", {})
        if isinstance(owner, nn.Module):
            if name in _TORCHS_OWN or name in state["_parameters"]:
                return
            for store in ("_modules", "_buffers"):
                if name in state[store]:
                    return self._note(StateLocation(state[store], name, label, root))
        elif name == "__dict__":
            return self._read_all(owner)
        if name.startswith("__"):
            return
        renames = state.get("attribute_map") or _class_attribute(type(owner), "attribute_map")
        if isinstance(renames, dict) and name in renames:  # as Hugging Face's configs do, out of our sight
            self._note(StateLocation(state, renames[name], label, root))
        self._note(StateLocation(state, name, label, root))
        for kind in type(owner).__mro__ if name not in state else ():
            found = vars(kind).get(name, MISSING)
            if isinstance(found, types.MemberDescriptorType):
                self._note(StateLocation(owner, name, label, root))
            elif found is not MISSING or not is_installed(kind):
                self._note(StateLocation(kind, name, f"{kind.__name__}.{name}", root))
            if found is not MISSING:
                break


def _class_attribute(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return None


def _state_of(item: Any) -> bytes:
    return item.tobytes() if isinstance(item, np.ndarray) else pickle.dumps(item)


def _set_state(item: Any, state: bytes) -> None:
    if isinstance(item, np.ndarray):
        item[...] = item if item.dtype.hasobject else np.frombuffer(state, item.dtype).reshape(item.shape)
    elif isinstance(item, np.random.Generator):
        item.bit_generator.state = pickle.loads(state).bit_generator.state
    elif isinstance(item, random.Random):
        item.setstate(pickle.loads(state).getstate())
    else:
        item.set_state(pickle.loads(state).get_state())


def refuse_change(deed: str, source: str = "") -> UntraceableError:
    message = (
        f"forward {deed}, which a compiled step would not repeat. Keep that state in a registered buffer, or pass it "
        f"to forward as a tensor. {RUN_EAGERLY}"
    )
    return UntraceableError(message, f"it {deed}", source=source)


def _holds_data(kind: type) -> bool:
    package = kind.__module__.partition(".")[0]
    if package == "autoshard" or kind is collections.OrderedDict:
        return False
    return kind.__module__ in _DATA_MODULES or package not in sys.stdlib_module_names
