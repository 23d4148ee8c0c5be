"""Finds the user's own hooks on modules. Under join_batches=False they run eagerly, on every call, as under DDP."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from typing import Any

from torch import nn

from autoshard.capture.places import HOOKS
from autoshard.capture.reads import is_installed
from autoshard.errors import UntraceableError

HOOKED = "it has a hook"


def users_hooks(module: nn.Module) -> list[Any]:
    """Those of libraries, such as weight_norm's, are part of the model and are traced with it."""
    hooks = [_unwrapped(hook) for name in HOOKS for hook in getattr(module, name).values()]
    return [hook for hook in hooks if not is_installed(hook if inspect.isroutine(hook) else type(hook))]


def refuse_hooks(model: nn.Module, ignored: Collection[nn.Module]) -> None:
    for name, module in model.named_modules():
        if module not in ignored and (hooks := users_hooks(module)):
            raise UntraceableError(HOOKED, module=name, source=_line_of(hooks[0]))


def forward_line(module: nn.Module) -> str:
    return _line_of(type(module).forward)


def _unwrapped(hook: Any) -> Any:
    return getattr(hook, "func", hook)


def _line_of(function: Any) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""
