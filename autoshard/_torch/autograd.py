"""Small private pieces of autograd and autocast on the path of a step."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

version_of = operator.attrgetter("_version")
any_autocast = torch._C._is_any_autocast_enabled
labelled = torch._C._profiler._RecordFunctionFast  # a span for the profiler, nearly free while that is off
is_profiling = torch._C._autograd._profiler_enabled
copy_all = torch._foreach_copy_
_NOTHING = contextlib.nullcontext()


def take_saved(ctx: Any) -> tuple[torch.Tensor, ...]:
    """The saved tensors, which the context then lets go of unless the graph is retained."""
    saved = ctx.saved_tensors
    ctx.maybe_clear_saved_tensors()
    return saved


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisableAutocast() if any_autocast() else _NOTHING


def after_backward(callback: Any) -> None:
    """Run the callback when the current backward pass has accumulated every gradient."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_id() -> int:
    """A number for the current backward pass. A reentrant checkpoint starts one of its own inside another."""
    return torch._C._current_graph_task_id()


def run_when_ready(node: Any) -> None:
    """Have autograd run the node before all others that are ready, as it does a leaf's accumulation."""
    node._set_sequence_nr(2**63 - 1)


@contextlib.contextmanager
def hooks_skip_none(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Autograd calls a tensor's hooks with None where a Function has returned that for it. Inside, it does not."""

    def unless_none(hook: Callable[..., Any], gradient: torch.Tensor | None) -> Any:
        return None if gradient is None else hook(gradient)

    tables = [(table, dict(table)) for tensor in tensors if (table := tensor._backward_hooks)]
    for table, hooks in tables:
        table.update({key: functools.partial(unless_none, hook) for key, hook in hooks.items()})
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update({key: hook for key, hook in hooks.items() if key in table})


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_in_checkpoint() -> bool:
    """Or under any other hooks that take the tensors which autograd saves."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def keeps_graph() -> bool:
    """Whether the current backward pass was asked to retain the graph."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def dispatch_state() -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """Makes contexts that bring back autograd and autocast as they are now, for use inside an op."""
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    return lambda: torch._C._ForceDispatchKeyGuard(*keys)


def accumulates_all() -> bool:
    """False in a backward pass that was given its inputs, as by torch.autograd.grad."""
    return torch.autograd._is_checkpoint_valid()


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def backward_count() -> int:
    """How many backward passes this process has begun. It finds out by running one more, of a single scalar."""
    found: list[int] = []
    with torch.inference_mode(False), torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        scalar = torch.empty((), device="cpu", requires_grad=True)
        scalar.register_hook(lambda gradient: found.append(backward_id()))
        torch.autograd.Variable._execution_engine.run_backward(
            (scalar,), (scalar.detach(),), False, False, (), True, True
        )
    return found[0]
