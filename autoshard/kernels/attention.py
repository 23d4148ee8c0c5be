"""Attention as one op on every device, so that a plan made on a laptop holds on the cluster.

The kernel is chosen when the op runs, from the shards that it gets. All kernels agree on the shape of the saved
log-sum-exp, because the backward op may be sharded differently from the forward op. With dropout the two are sharded
alike and seeded alike, so backward finds in the generator the state from which forward drew its mask.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autoshard._torch.attention import FUSED, AttentionCall, Kernel, State
from autoshard._torch.attention_choice import choose
from autoshard.graph.ir import Node
from autoshard.kernels.math_attention import MATH, empty_result, empty_results, result_strides

_library = torch.library.Library("autoshard", "FRAGMENT")
_OPTIONS = "float dropout_p, bool is_causal, float scale"
# Keywords only guide the choice of a kernel, as `AttentionCall` describes. A plan holds whatever they are.
_HINTS = '*, str kernels="", bool training=True, str mask_kind="additive"'
_library.define(f"attention(Tensor q, Tensor k, Tensor v, Tensor? mask, {_OPTIONS}, {_HINTS}) -> (Tensor, Tensor)")
_library.define(
    "attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor out, Tensor lse, "
    f"{_OPTIONS}, bool mask_grad, {_HINTS}) -> Tensor[]"
)
FORWARD, BACKWARD = torch.ops.autoshard.attention.default, torch.ops.autoshard.attention_backward.default
_state_is_known: dict[Kernel, bool] = {}  # whether the kernel's first dropout returned what `Kernel.state` foretold


def without_mask(node: Node, causal: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments and keywords of a call of either op, with no mask, and made causal if asked."""
    args, (mask, is_causal) = list(node.args), (3, 5) if node.target is FORWARD else (4, 8)
    args[mask], args[is_causal] = None, args[is_causal] or causal
    return tuple(args), {name: hint for name, hint in node.kwargs.items() if name != "mask_kind"}


def aligned_for_kernel(tensor: Tensor) -> Tensor:
    """Fused kernels read each head's row at once, and on a GPU from an address that is a multiple of 16."""
    strides, shape, itemsize = tensor.stride(), tensor.shape, tensor.itemsize
    fits = strides[-1] == 1
    if fits and tensor.is_cuda and not shape[-1] * itemsize % 16:
        steps = [stride for size, stride in zip(shape, strides[:-1], strict=False) if size > 1]
        fits = all(steps) and not math.gcd(*steps, tensor.storage_offset()) * itemsize % 16
    return tensor if fits else tensor.clone(memory_format=torch.contiguous_format)


def _prepare(call: AttentionCall) -> tuple[Kernel, AttentionCall]:
    choice = choose(call)
    q, k, v = call[:3] if choice.kernel == "math" else map(aligned_for_kernel, (call.q, call.k, call.v))
    if not choice.grouped:
        k, v = (t if t.shape[1] == q.shape[1] else t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    return FUSED.get(choice.kernel, MATH), call._replace(q=q, k=k, v=v)


def default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@functools.cache
def _unused_state(kernel: Kernel, device: torch.device) -> State:
    return kernel.state(device, 0, 0)


def _next_state(kernel: Kernel, call: AttentionCall) -> State:
    """The state of dropout that the kernel's forward would return if it ran now."""
    if not (call.dropout_p and call.q.is_cuda):
        return _unused_state(kernel, call.q.device)
    generator = default_generator(call.q.device)
    signed_seed = (generator.initial_seed() + 2**63) % 2**64 - 2**63
    return kernel.state(call.q.device, signed_seed, generator.get_offset())


def _same_state(foretold: State, returned: State) -> bool:
    forms = [[(t.shape, t.dtype, t.device) for t in state] for state in (foretold, returned)]
    if forms[0] != forms[1]:
        return False
    pairs = list(zip(foretold, returned, strict=True))
    if pairs and foretold[0].numel() == 2:  # the first tensor holds both numbers, and the second is never written
        pairs = pairs[:1]
    return not any((ours.view(torch.int64) != theirs.view(torch.int64)).any() for ours, theirs in pairs)


def conform(tensor: Tensor, like: Tensor) -> Tensor:
    """Gives a kernel's result the heads, the dtype and the strides that the ops promise for that operand."""
    if tensor.shape[1] != like.shape[1]:
        tensor = tensor.unflatten(1, (like.shape[1], -1)).sum(2)
    if tensor.dtype == like.dtype and tensor.stride() == result_strides(like, tensor.shape[3]):
        return tensor
    return empty_result(like, tensor.shape[3]).copy_(tensor)


def run_forward(kernel: Kernel, call: AttentionCall) -> tuple[Tensor, Tensor]:
    """The output and its log-sum-exp, as the kernel lays them out."""
    foretold = _next_state(kernel, call) if call.dropout_p and kernel not in _state_is_known else None
    out, lse, state = kernel.forward(call)
    if foretold is not None:  # this waits for the device, once in a process
        _state_is_known[kernel] = _same_state(foretold, state)
    return out, lse


def run_backward(kernel: Kernel, call: AttentionCall, grad: Tensor, out: Tensor, lse: Tensor) -> Sequence[Tensor]:
    """The gradients, as the kernel lays them out. With dropout, the generator must be as it was before forward."""
    if call.dropout_p and kernel is not MATH and not _state_is_known.get(kernel):
        state = kernel.forward(call)[2]  # a torch that keeps its state otherwise costs time, not correctness
    else:
        state = _next_state(kernel, call)
    if kernel is not MATH:
        grad, out = (aligned_for_kernel(t if all(t.stride()) else t.contiguous()) for t in (grad, out))
        lse = lse.clone(memory_format=torch.contiguous_format) if lse.storage_offset() else lse.contiguous()
    return kernel.backward(call, grad, out, lse, state)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any, **hints: Any) -> tuple[Tensor, Tensor]:
    out, lse = run_forward(*_prepare(AttentionCall(q, k, v, mask, *rest, **hints)))
    return conform(out, q), lse.contiguous()


def attend_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    lse: Tensor,
    *rest: Any,
    **hints: Any,
) -> list[Tensor]:
    *options, mask_grad = rest
    call = AttentionCall(q, k, v, mask, *options, **hints)
    grads = run_backward(*_prepare(call._replace(mask_kind="learned") if mask_grad else call), grad, out, lse)
    results = [conform(tensor, like) for tensor, like in zip(grads, (q, k, v), strict=False)]
    if mask_grad and mask is not None:
        results.append(grads[3].sum_to_size(mask.shape).to(mask.dtype).contiguous())
    return results


def _forward_fake(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **hints: Any) -> tuple[Tensor, Tensor]:
    return empty_results(q, v)


def _backward_fake(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, *rest: Any, **hints: Any
) -> list[Tensor]:
    return [empty_result(t, t.shape[3]) for t in (q, k, v)] + ([mask.new_empty(mask.shape)] if rest[-1] else [])


_library.impl("attention", attend, "CompositeExplicitAutograd")
_library.impl("attention_backward", attend_backward, "CompositeExplicitAutograd")
torch.library.register_fake("autoshard::attention", _forward_fake, lib=_library)
torch.library.register_fake("autoshard::attention_backward", _backward_fake, lib=_library)
