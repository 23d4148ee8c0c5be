"""Composite ops whose traced form would otherwise depend on the device, or be slow to get."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from autoshard import kernels as kernels
from autoshard._torch.attention_choice import allowed_kernels
from autoshard._torch.tracing import first_order_only
from autoshard.capture.patterns.linear import linear
from autoshard.capture.patterns.resampling import RESAMPLING_OPS
from autoshard.rules.rewrites.common import widen

aten = torch.ops.aten


class _Attention(torch.autograd.Function):
    """Calls our attention op and its backward, which both get the hints that choose their kernel."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Any, hints: Any) -> Tensor:
        out, lse = torch.ops.autoshard.attention.default(q, k, v, mask, *options, **hints)
        ctx.save_for_backward(q, k, v, mask, out, lse)
        ctx.options, ctx.hints = options, hints
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("scaled_dot_product_attention")
        backward = torch.ops.autoshard.attention_backward.default
        grads = backward(grad, *ctx.saved_tensors, *ctx.options, ctx.needs_input_grad[3], **ctx.hints)
        return (*grads, *[None] * (6 - len(grads)))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(f"query, key and value have different dtypes: {query.dtype}, {key.dtype}, {value.dtype}")
    tensors = [query, key, value]
    own = 3 if enable_gqa else 2  # trailing dimensions that do not broadcast
    lead = (*torch.broadcast_shapes(*(t.shape[:-own] for t in tensors)), *query.shape[-own:-2])

    def four_dimensions(tensor: Tensor, heads: int) -> Tensor:
        shape = (*lead[:-1], heads, *tensor.shape[-2:])
        if tuple(tensor.shape) == shape and len(shape) == 4:
            return tensor
        return tensor.expand(shape).reshape(math.prod(lead[:-1]), *shape[-3:])

    heads = lead[-1] if lead else 1
    query, key, value = (four_dimensions(t, t.shape[-3] if enable_gqa else heads) for t in tensors)
    training = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (*tensors, attn_mask))
    hints = {"kernels": allowed_kernels(), "training": training}
    if attn_mask is not None:
        if training and attn_mask.requires_grad:
            hints["mask_kind"] = "learned"
        if attn_mask.dtype == torch.bool:
            hints["mask_kind"] = "boolean"
            attn_mask = torch.where(attn_mask, query.new_zeros(()), query.new_full((), -torch.inf))
        attn_mask = attn_mask[(None,) * (max(4, len(lead) + 2) - attn_mask.ndim)]
        if attn_mask.ndim > 4:
            attn_mask = four_dimensions(attn_mask, attn_mask.shape[-3])
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    out = _Attention.apply(query, key, value, attn_mask, (float(dropout_p), bool(is_causal), float(scale)), hints)
    return out if len(lead) == 2 else out.reshape(*lead, *out.shape[-2:])


def _dropout(tensor: Tensor, p: float, train: bool) -> Tensor:
    return aten.native_dropout.default(tensor, p, True)[0] if train and p else tensor


def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    normed = wide * (wide.pow(2).mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return (normed if weight is None else normed * weight).to(x.dtype)


class _CtcLoss(torch.autograd.Function):
    """Calls our CTC op, which computes the gradient along with the losses."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        losses, gradient = torch.ops.autoshard.ctc_loss.default(*args)
        ctx.save_for_backward(gradient)
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("ctc_loss")
        return ctx.saved_tensors[0] * grad.unsqueeze(-1), *[None] * 5


def _ctc_loss(
    x: Tensor, targets: Tensor, frames: Any, labels: Any, blank: int = 0, reduction: int = 1, zero_inf: bool = False
) -> Tensor:
    frames, labels = (torch.as_tensor(lengths, device=x.device).reshape(-1) for lengths in (frames, labels))
    losses = _CtcLoss.apply(x if x.ndim == 3 else x.unsqueeze(1), targets.to(x.device), frames, labels, blank, zero_inf)
    if reduction:
        return (losses / labels.clamp(min=1)).mean() if reduction == 1 else losses.sum()
    return losses if x.ndim == 3 else losses[0]


COMPOSITES: dict[Any, Any] = {
    aten.ctc_loss.IntList: _ctc_loss,
    aten.ctc_loss.Tensor: _ctc_loss,
    aten.scaled_dot_product_attention.default: _attention,
    aten.dropout.default: _dropout,
    aten.linear.default: linear,
    aten.rms_norm.default: _rms_norm,
    **RESAMPLING_OPS,
}


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return widen(gates) if bias is None else widen(gates) + widen(bias)


def _lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cy = forget.sigmoid() * widen(cx) + admit.sigmoid() * candidate.tanh()
    hy = emit.sigmoid() * cy.tanh()
    return hy.to(cx.dtype), cy.to(cx.dtype), cx.new_empty(0)


def _gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_update, input_new = _biased(input_gates, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    hy = new + (input_update + hidden_update).sigmoid() * (widen(hx) - new)
    return hy.to(hx.dtype), hx.new_empty(0)


CELLS: dict[Any, Any] = {aten._thnn_fused_lstm_cell.default: _lstm_cell, aten._thnn_fused_gru_cell.default: _gru_cell}
