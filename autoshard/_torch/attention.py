"""Torch's fused attention kernels behind one calling convention.

Each is prepared for as `scaled_dot_product_attention` prepares for it. Backward gets tensors that may have been
redistributed since forward, so it restores the strides that the kernel's own output had.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

aten = torch.ops.aten
State = Sequence[Tensor]  # what a kernel's backward draws forward's dropout from
# Where a boolean mask is False, older versions of torch give cuDNN this in place of -inf, which can make it return NaN.
_CUDNN_MASKED = -65504.0 if torch.__version__ < "2.14.0a0" else None


class Sequences(NamedTuple):
    """The boundaries of the sequences in one packed row, for the variable-length attention kernel.

    A sequence's last query is aligned with its last key. Each query sees `left` keys before its own and `right` after
    it, where -1 is no limit.
    """

    query_offsets: Tensor  # int32 on the device: where each sequence starts, and then where the last one ends
    key_offsets: Tensor
    most_queries: int
    most_keys: int
    left: int
    right: int


class AttentionCall(NamedTuple):
    """The arguments of one attention, on one rank."""

    q: Tensor  # all are [batch, heads, positions, width]
    k: Tensor
    v: Tensor
    mask: Tensor | None  # added to the scores
    dropout_p: float
    is_causal: bool
    scale: float
    kernels: str = ""  # the names of those allowed, the preferred first; empty for torch's present settings
    training: bool = True  # whether there is a backward pass
    mask_kind: str = "additive"  # or "boolean" if it was made from such a mask, or "learned" if it needs a gradient
    partial: bool = False  # whether backward gets the output and the log-sum-exp of more keys than these
    sequences: Sequences | None = None  # for `VARLEN`, whose tensors are [tokens, heads, width] and [heads, tokens]


class Kernel(NamedTuple):
    """An attention kernel of torch, with its forward and backward calls."""

    forward: Callable[[AttentionCall], tuple[Tensor, Tensor, State]]  # the output, the log-sum-exp, dropout's state
    backward: Callable[[AttentionCall, Tensor, Tensor, Tensor, State], Sequence[Tensor]]
    state: Callable[[torch.device, int, int], State]  # as forward returns it for a generator's seed and offset


def no_state(device: torch.device, seed: int, offset: int) -> State:
    return ()


def _cpu_forward(c: AttentionCall) -> tuple[Tensor, Tensor, State]:
    op = aten._scaled_dot_product_flash_attention_for_cpu.default
    out, lse = op(c.q, c.k, c.v, 0.0, c.is_causal, attn_mask=c.mask, scale=c.scale)
    return out, lse, ()


def _cpu_backward(c: AttentionCall, grad: Tensor, out: Tensor, lse: Tensor, state: State) -> Sequence[Tensor]:
    op = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    return op(grad, c.q, c.k, c.v, out, lse, 0.0, c.is_causal, attn_mask=c.mask, scale=c.scale)


def _widened(*tensors: Tensor) -> list[Tensor]:
    """With zeros up to a multiple of 8 in each head, which change neither the scores nor the other columns."""
    return [pad(t, (0, -t.shape[-1] % 8)) if t.shape[-1] % 8 else t for t in tensors]


def _flash_forward(c: AttentionCall) -> tuple[Tensor, Tensor, State]:
    op = aten._scaled_dot_product_flash_attention.default
    results = op(*_widened(c.q, c.k, c.v), c.dropout_p, c.is_causal, scale=c.scale)
    return _narrowed(results[0], c.v), results[1], results[6:8]


def _flash_backward(c: AttentionCall, grad: Tensor, out: Tensor, lse: Tensor, state: State) -> Sequence[Tensor]:
    lengths = None, None, c.q.shape[2], c.k.shape[2]
    op = aten._scaled_dot_product_flash_attention_backward.default
    grads = op(*_widened(grad, c.q, c.k, c.v, out), lse, *lengths, c.dropout_p, c.is_causal, *state, scale=c.scale)
    return list(map(_narrowed, grads, (c.q, c.k, c.v)))


def _flash_state(device: torch.device, seed: int, offset: int) -> State:
    pair = torch.full((2,), seed, dtype=torch.int64, device=device)  # filled there, since a copy would synchronise
    pair[1:].fill_(offset)
    return pair.view(torch.uint64), pair.new_empty((), dtype=torch.uint64)


def _varlen_arguments(c: AttentionCall) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that follow the tensors in both passes, and the keywords."""
    assert c.sequences is not None
    query_offsets, key_offsets, most_queries, most_keys, left, right = c.sequences
    # The two lengths need only be upper bounds. The kernel takes a path for decoding if there is at most one query,
    # and replaces either side of a window by `most_keys` if it is wider or unbounded, which more queries would notice.
    most_queries = max(most_queries, 2)
    lengths = query_offsets, key_offsets, most_queries, max(most_keys, most_queries)
    keywords = {"scale": c.scale, "window_size_left": left, "window_size_right": right}
    return (*lengths, c.dropout_p, (left, right) == (-1, 0)), keywords


def _narrowed(tensor: Tensor, like: Tensor) -> Tensor:
    """The inverse of `_widened`."""
    return tensor[..., : like.shape[-1]] if like.shape[-1] % 8 else tensor


def _varlen_forward(c: AttentionCall) -> tuple[Tensor, Tensor, State]:
    """Calls the op behind `varlen_attn`, since that function has no dropout and, in torch 2.11, no grouped queries."""
    rest, keywords = _varlen_arguments(c)
    out, lse, *state, _ = aten._flash_attention_forward.default(*_widened(c.q, c.k, c.v), *rest, False, **keywords)
    return _narrowed(out, c.v), lse, state


def _varlen_backward(c: AttentionCall, grad: Tensor, out: Tensor, lse: Tensor, state: State) -> Sequence[Tensor]:
    rest, keywords = _varlen_arguments(c)
    grads = aten._flash_attention_backward.default(*_widened(grad, c.q, c.k, c.v, out), lse, *rest, *state, **keywords)
    return list(map(_narrowed, grads, (c.q, c.k, c.v)))


def _bias(c: AttentionCall) -> Tensor | None:
    """The mask in the queries' dtype, with a value for every key."""
    if c.mask is None:
        return None
    mask = c.mask
    if mask.dtype != c.q.dtype:  # a finite value must stay finite, or a row of them would count as fully masked
        mask = torch.where(mask.isneginf(), mask, mask.clamp(min=torch.finfo(c.q.dtype).min)).to(c.q.dtype)
    return mask.expand(*mask.shape[:3], c.k.shape[2])


def _efficient_bias(c: AttentionCall) -> Tensor | None:
    if (mask := _bias(c)) is None:
        return None
    keys = c.k.shape[2]
    if mask.stride(3) != 1 or any(stride % 8 for stride in (*mask.stride()[:3], mask.storage_offset())):
        mask = mask.new_zeros((*mask.shape[:3], keys + -keys % 8))[..., :keys].copy_(mask)
    return mask.expand(*c.q.shape[:3], keys)


def _efficient_forward(c: AttentionCall) -> tuple[Tensor, Tensor, State]:
    op = aten._scaled_dot_product_efficient_attention.default
    out, lse, *state = op(c.q, c.k, c.v, _efficient_bias(c), True, c.dropout_p, c.is_causal, scale=c.scale)
    return out, lse[..., : c.q.shape[2]], state


def _efficient_backward(c: AttentionCall, grad: Tensor, out: Tensor, lse: Tensor, state: State) -> Sequence[Tensor]:
    lse = pad(lse, (0, -lse.shape[2] % 32), value=torch.inf)
    out = out.transpose(1, 2).contiguous().transpose(1, 2)
    wanted = [True, True, True, c.mask is not None and c.mask_kind == "learned"]
    op = aten._scaled_dot_product_efficient_attention_backward.default
    tensors = grad, c.q, c.k, c.v, _efficient_bias(c), out, lse
    return op(*tensors, *state, c.dropout_p, wanted, c.is_causal, scale=c.scale)


def _efficient_state(device: torch.device, seed: int, offset: int) -> State:
    return _cudnn_state(torch.device("cpu"), seed, offset)


def _cudnn_bias(c: AttentionCall) -> Tensor | None:
    if (mask := _bias(c)) is None:
        return None
    if c.mask_kind == "boolean" and _CUDNN_MASKED is not None:
        mask = mask.clamp(min=_CUDNN_MASKED)
    if mask.stride(3) != 1 or mask.storage_offset() % 8:
        return mask.clone(memory_format=torch.contiguous_format)
    return mask


def _cudnn_forward(c: AttentionCall) -> tuple[Tensor, Tensor, State]:
    op = aten._scaled_dot_product_cudnn_attention.default
    results = op(c.q, c.k, c.v, _cudnn_bias(c), True, c.dropout_p, c.is_causal, scale=c.scale)
    return results[0], results[1].reshape(c.q.shape[:3]), results[6:8]


def _cudnn_backward(c: AttentionCall, grad: Tensor, out: Tensor, lse: Tensor, state: State) -> Sequence[Tensor]:
    # Torch keeps cuDNN's graphs by the strides of q, k and v, and takes those of the output to follow from them.
    order = sorted(range(3), key=lambda dim: -c.q.stride()[dim])
    inverse = [order.index(dim) for dim in range(3)]
    grad, out = (t.permute(*order, 3).contiguous().permute(*inverse, 3) for t in (grad, out))
    rest = _cudnn_bias(c), None, None, c.q.shape[2], c.k.shape[2], c.dropout_p, c.is_causal
    op = aten._scaled_dot_product_cudnn_attention_backward.default
    return op(grad, c.q, c.k, c.v, out, lse.unsqueeze(-1), *state, *rest, scale=c.scale)


def _cudnn_state(device: torch.device, seed: int, offset: int) -> State:
    return [torch.full((), number, dtype=torch.int64, device=device) for number in (seed, offset)]


FUSED = {
    "cpu": Kernel(_cpu_forward, _cpu_backward, no_state),
    "flash": Kernel(_flash_forward, _flash_backward, _flash_state),
    "efficient": Kernel(_efficient_forward, _efficient_backward, _efficient_state),
    "cudnn": Kernel(_cudnn_forward, _cudnn_backward, _cudnn_state),
}
VARLEN = Kernel(_varlen_forward, _varlen_backward, _flash_state)
