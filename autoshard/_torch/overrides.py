"""Private switches for tensor subclasses that override `__torch_function__`, and for wrapping an optimizer's step."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch.overrides import handle_torch_function, has_torch_function

_kinds: set[type] = set()
_nontraceable = torch._dynamo.config.nontraceable_tensor_subclasses
_COLLECTIVES = (
    *("send", "recv", "isend", "irecv", "broadcast", "reduce", "gather", "scatter", "reduce_scatter", "all_to_all"),
    *("all_reduce_coalesced", "all_gather_coalesced"),
)
_HOOKED_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__


class _Switch(contextlib.ContextDecorator):
    """A reentrant context manager and decorator around one of torch's thread-local guards."""

    def __init__(self, guard: Callable[[], Any]) -> None:
        self._make = guard

    def _recreate_cm(self) -> _Switch:
        return _Switch(self._make)

    def __enter__(self) -> None:
        self._guard = self._make()
        self._guard.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._guard.__exit__(*error)


def local_shards() -> _Switch:
    """A context in which a `ShardedTensor` is just this rank's plain shard. All of our own code runs in it."""
    return _Switch(torch._C.DisableTorchFunctionSubclass)


def whole_tensors() -> _Switch:
    """A context that undoes `local_shards`, for the user's code that ours calls."""
    return _Switch(torch._C._EnableTorchFunction)  # type: ignore[attr-defined]


def register_subclasses(*kinds: type) -> None:
    """Let torch's optimizers and gradient clipping use their multi-tensor kernels on these, and keep Dynamo off them.

    Dynamo would trace the shape that Python sees, and then guard on that of the memory.
    """
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        importlib.import_module(module)._foreach_supported_types.extend(kinds)
    _kinds.update(kinds)
    _nontraceable.update(kinds)


def call_on_shards(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call foreign code under `local_shards`. The two shapes are then the same, so the code may use torch.compile."""
    _set_traceable(True)
    try:
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)
    finally:
        _set_traceable(False)


@torch.compiler.disable
def _set_traceable(is_traceable: bool) -> None:
    (_nontraceable.difference_update if is_traceable else _nontraceable.update)(_kinds)


# Whether a dispatch mode or a subclass is handling an op, whose other operands already fit the shards.
is_below_dispatch = functools.partial(
    torch._C._dispatch_tls_is_dispatch_key_excluded, torch._C.DispatchKey.PythonTLSSnapshot
)


def is_faking() -> bool:
    """Whether ops now run on fake tensors, as in a trace."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def wrap_steps(kind: type, around: Callable[..., Any]) -> None:
    """Have `around(step, optimizer, ...)` run in place of an optimizer class's step, inside the step's hooks.

    Torch's hooks cannot do this, since the one after the step is not called if the step raises. Nor is it enough to
    replace the method, of which schedulers keep their own reference. So this changes the function that torch's wrapper
    calls. From a hook before the step, that takes effect in the same call.
    """
    for owner in kind.__mro__:
        step: Any = vars(owner).get("step")
        while getattr(step, "hooked", False) and step.__code__ is not _HOOKED_STEP:  # a decorator has copied the flag
            step = step.__wrapped__
        if getattr(step, "hooked", False):
            cell = step.__closure__[step.__code__.co_freevars.index("func")]
            if getattr(cell.cell_contents, "func", None) is not around:
                cell.cell_contents = functools.partial(around, cell.cell_contents)


@functools.cache
def convert_function_inputs(convert: Callable[[Any], Any]) -> None:
    """`autograd.Function.apply` skips `__torch_function__`. From now on it converts our types that need a gradient."""
    original = vars(torch.autograd.Function)["apply"]

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if torch._C._is_torch_function_enabled() and not _kinds.isdisjoint(map(type, args)) and torch.is_grad_enabled():
            args = tuple(convert(x) if type(x) in _kinds and x.requires_grad and not is_faking() else x for x in args)
        return original.__get__(None, cls)(*args, **kwargs)

    torch.autograd.Function.apply = classmethod(apply)  # type: ignore[assignment, method-assign]


def dispatch_all_collectives(kind: type, refuse: Callable[[Any], None]) -> None:
    """Have every function of torch.distributed call `__torch_function__`, as from torch 2.13 on.

    In older versions, `broadcast`, `send` and others work on a subclass's own memory. A caller that has imported one
    by name still does, so torch's check of its arguments then calls `refuse` for each tensor of the class `kind`.
    """
    c10d: Any = torch.distributed.distributed_c10d

    def tensors_in(arguments: Any) -> list[torch.Tensor]:
        listed = [item for given in arguments for item in (given if isinstance(given, list) else [given])]
        return [item for item in listed if isinstance(item, torch.Tensor)]

    def dispatching(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def collective(*args: Any, **kwargs: Any) -> Any:
            if has_torch_function(tensors := tensors_in((*args, *kwargs.values()))):  # also under a mode, as in a trace
                return handle_torch_function(collective, tensors, *args, **kwargs)
            return original(*args, **kwargs)

        return collective

    def checking(original: Callable[..., Any]) -> Callable[..., Any]:
        def check(given: Any, name: str) -> Any:
            for tensor in tensors_in([given]):
                if isinstance(tensor, kind) and torch._C._is_torch_function_enabled():
                    refuse(tensor)
            return original(given, name)

        return check

    originals = {name: inspect.unwrap(getattr(c10d, name)) for name in _COLLECTIVES}
    plain = [name for name, function in originals.items() if "has_torch_function" not in function.__code__.co_names]
    for name in set(plain) - {"isend", "irecv"}:  # P2POp knows those two by their identity
        setattr(torch.distributed, name, dispatching(getattr(c10d, name)))
    for name in ("_check_single_tensor", "_check_tensor_list") if plain else ():
        setattr(c10d, name, checking(getattr(c10d, name)))
