"""Decides which of the user's module hooks a trace may take in, under join_batches=False.

Under DDP a hook runs on every call, and in a program only its tensor ops and its assignments do. So a hook is traced
only if it does nothing else. One that prints, logs, reads the clock or counts in Python makes its module run eagerly.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import Tensor, nn

from autoshard._torch.tracing import GLOBAL_HOOKS
from autoshard.capture.guards.reads import StateReads, is_installed
from autoshard.capture.guards.side_effects import has_traced, is_changed, restore
from autoshard.capture.guards.sources import CONTAINERS, HOOKS, bytecode_reads, contents
from autoshard.errors import UntraceableError

# What a traced hook may call, beside the user's own functions, which are watched in turn.
_PURE_PACKAGES = {"torch", "autoshard", "math", "_operator", "operator", "functools", "contextlib", "typing", "abc"}
_PURE_PACKAGES |= {"_abc", "builtins", "collections", "_collections", "dataclasses", "enum", "itertools", "einops"}
_IMPURE_NAMES = {"print", "open", "input", "breakpoint", "exec", "eval", "id", "save", "__repr__", "__format__"}
_IMPURE_NAMES |= {"register_hook", "retain_grad"}
_IMPURE_MODULES = ("torch.utils.tensorboard", "torch.distributed", "torch.cuda", "torch.serialization")
_PURE_OWNERS = (Tensor, *CONTAINERS, tuple, str, int, float)
_ACCESSORS = ("__getitem__", "__setitem__", "__getattr__", "__getattribute__", "__contains__", "__len__", "__iter__")


def hooks_in(module: nn.Module) -> tuple[int, ...]:
    """The handles of the user's own hooks on the module and its submodules."""
    tables = [getattr(inner, name) for inner in module.modules() for name in HOOKS]
    return tuple(key for table in tables for key, hook in table.items() if not is_installed(_code_of(hook)))


@contextlib.contextmanager
def watched_hooks(model: nn.Module, ignored: Collection[nn.Module], is_part: bool) -> Iterator[None]:
    """Inside, a hook that a program could not stand for raises. A library's hooks are trusted with the whole model."""
    tables = [(table, "") for holder, key in GLOBAL_HOOKS if (table := holder[key])]
    for name, module in model.named_modules():
        tables += [(getattr(module, key), name) for key in HOOKS if module not in ignored]
    wrappers: dict[int, Any] = {}  # one for each hook, so that blocks with the same hook stay copies of each other
    replaced = []
    for table, name in tables:
        for key, hook in table.items():
            watch: Any = _run_hook
            if is_installed(_code_of(hook)):
                if not is_part or _is_self_contained(hook):
                    continue
                watch = _run_collecting_hook if _collector_of(hook) else None
            if watch is None:
                raise UntraceableError("it has a hook that may keep state", module=name, source=_line_of(hook))
            extra = [_collector_of(hook).get()] if watch is _run_collecting_hook else []
            replaced.append((table, key, hook, wrappers.setdefault(id(hook), functools.partial(watch, hook, *extra))))
    try:
        for table, key, _, wrapper in replaced:
            table[key] = wrapper
        yield
    finally:
        for table, key, hook, _ in replaced:
            if key in table:
                table[key] = hook


def _code_of(hook: Any) -> Any:
    hook = getattr(hook, "func", hook)
    return hook if inspect.isroutine(hook) else type(hook)


def _is_self_contained(hook: Any) -> bool:
    """Whether a library's hook is torch's, such as weight_norm's, or can reach nothing but its arguments."""
    if (_code_of(hook).__module__ or "").partition(".")[0] == "torch":
        return True
    if not isinstance(hook, types.FunctionType) or hook.__closure__:
        return False
    reached = [hook.__globals__[name] for name in bytecode_reads(hook.__code__).variables & hook.__globals__.keys()]
    return all(isinstance(item, type) or item is sys.modules["torch"] for item in reached)


def _collector_of(hook: Any) -> Any:
    """The context variable in which Transformers' hooks collect hidden states and attentions, for such a hook."""
    return getattr(hook, "__globals__", {}).get("_active_collector")


def _run_collecting_hook(hook: Callable[..., Any], outer: Any, *args: Any, **kwargs: Any) -> Any:
    """The traced module must have set the collector itself, or the tensors would go to the eager code around it."""
    if _collector_of(hook).get() is outer:
        raise UntraceableError("it has a hook that hands tensors to the code around it", source=_line_of(hook))
    return hook(*args, **kwargs)


def _run_hook(hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """If the hook cannot be traced, its changes are undone, since it will run again eagerly."""
    reads = StateReads(nn.Module(), {})
    try:
        with reads.recording(type("Unused", (), {}), [hook, args[0]]), _refusing_side_effects(hook):
            result = hook(*args, **kwargs)
        if label := _counted_in(reads):
            raise UntraceableError(f"it has a hook that counts or logs in {label}", source=_line_of(hook))
    except Exception:
        restore(reads)
        raise
    return result


def _counted_in(reads: StateReads) -> str:
    """A Python number or a container that has changed in a way that a program would not repeat."""
    for found in filter(is_changed, reads.containers.values()):
        now, before = contents(found.item), found.before
        if isinstance(now, dict):
            if any(type(value) in (int, float) and value != before.get(key) for key, value in now.items()):
                return found.label
        elif not has_traced([item for item in now if not any(item is old for old in before)]):
            return found.label
    changed = [
        location for location, old in reads.locations.values() if type(old) in (int, float) and location.get() != old
    ]
    return changed[0].label if changed else ""


@contextlib.contextmanager
def _refusing_side_effects(hook: Any) -> Iterator[None]:
    """Inside, a call from the user's code to anything that may have an effect of its own raises before it runs."""
    watched, refused, earlier = {sys._getframe(2)}, list[Exception](), sys.getprofile()

    def profile(frame: types.FrameType, event: str, function: Any) -> None:
        if event == "call" and frame.f_back in watched:
            module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
            if module not in sys.modules or not is_installed(sys.modules[module]):
                watched.add(frame)
                return
            is_pure = name in _ACCESSORS or _is_pure(module, name)
        elif event == "c_call" and frame in watched:
            owner, name = getattr(function, "__self__", None), function.__name__
            module = function.__module__ or (owner if isinstance(owner, type) else type(owner)).__module__
            is_pure = _is_pure("builtins" if isinstance(owner, _PURE_OWNERS) else module, name)
        else:
            return
        if not is_pure:
            refused.append(UntraceableError(f"it has a hook that calls {name}", source=_line_of(hook)))
            raise refused[0]

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(earlier if callable(earlier) else None)
        if hasattr(earlier, "enable"):  # cProfile's
            earlier.enable()  # type: ignore[union-attr]
    if refused:  # the hook has caught the error
        raise refused[0]


def _is_pure(module: str, name: str) -> bool:
    is_known = module.partition(".")[0] in _PURE_PACKAGES and not module.startswith(_IMPURE_MODULES)
    return is_known and name not in _IMPURE_NAMES


def forward_line(module: nn.Module) -> str:
    return _line_of(type(module).forward)


def _line_of(function: Any) -> str:
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""
