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


def eager_hooks(module: nn.Module, is_part: bool) -> list[Any]:
    """A library's are traced with the whole model. In a part, only torch's are, such as weight_norm's.

    Others may hand tensors to the eager code around the part by ways that no trace sees, as Transformers' do.
    """
    found = []
    for hook in (_unwrapped(hook) for name in HOOKS for hook in getattr(module, name).values()):
        code: Any = hook if inspect.isroutine(hook) else type(hook)
        is_torchs = (code.__module__ or "").partition(".")[0] == "torch"
        if not (is_torchs if is_part else is_installed(code)):
            found.append(hook)
    return found


def refuse_hooks(model: nn.Module, ignored: Collection[nn.Module], is_part: bool) -> None:
    for name, module in model.named_modules():
        if module not in ignored and (hooks := eager_hooks(module, is_part)):
            raise UntraceableError(HOOKED, module=name, source=_line_of(hooks[0]))


def forward_line(module: nn.Module) -> str:
    return _line_of(type(module).forward)


def _unwrapped(hook: Any) -> Any:
    return getattr(hook, "func", hook)


def _line_of(function: Any) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""
