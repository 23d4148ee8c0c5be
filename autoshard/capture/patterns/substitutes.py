"""Functions that a trace calls in place of those that it could not follow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autoshard import kernels as kernels
from autoshard._torch.flex import FlexCall, over_all_indices
from autoshard._torch.tracing import first_order_only
from autoshard.capture.masks.block_masks import MaskBits
from autoshard.capture.patterns.resampling import RESAMPLING_FUNCTIONS
from autoshard.kernels.math_attention import accumulation_dtype


class _GroupedProduct(torch.autograd.Function):
    """Replaces Transformers' grouped matrix product by one whose backward is a single op."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight, offs)
        return torch.ops.transformers.grouped_mm_fallback.default(rows, weight, offs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("a grouped matrix product")
        return *torch.ops.autoshard.grouped_mm_backward.default(*ctx.saved_tensors, grad), None


def _grouped_product(input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    return _GroupedProduct.apply(input, weight, offs)


def substitutes() -> dict[Any, Callable[..., Any]]:
    """By the function that they replace. They depend on which libraries are loaded."""
    table: dict[Any, Callable[..., Any]] = dict(RESAMPLING_FUNCTIONS)
    theirs = torch.ops.transformers
    if hasattr(theirs, "grouped_mm_fallback") and not hasattr(theirs, "grouped_mm_fallback_backward"):
        table |= dict.fromkeys((theirs.grouped_mm_fallback, theirs.grouped_mm_fallback.default), _grouped_product)
    return table


def _listed(blocks: tuple[Tensor, Tensor], call: FlexCall, queries: Tensor, keys: Tensor) -> Tensor:
    """For each query and key, whether their block is among these."""
    counts, columns = blocks
    every = torch.arange((keys.shape[0] + call.block_size[1] - 1) // call.block_size[1], device=keys.device)
    counted = torch.arange(columns.shape[-1], device=keys.device) < counts.unsqueeze(-1)
    table = ((columns.unsqueeze(-1) == every) & counted.unsqueeze(-1)).any(-2)
    return table.index_select(-2, queries // call.block_size[0]).index_select(-1, keys // call.block_size[1])


def _visible(call: FlexCall, indices: list[Tensor]) -> Tensor | None:
    """As the fused kernel has it: unlisted blocks are skipped, and full ones are not masked."""
    visible = None
    if isinstance(call.mask_mod, MaskBits):
        visible = call.mask_mod.for_all(*indices)
    elif call.mask_mod is not None:
        visible = over_all_indices(call.mask_mod)(*indices)
    if call.partial_blocks is not None:
        listed = _listed(call.partial_blocks, call, *indices[2:])
        visible = listed if visible is None else visible & listed
    if visible is not None and call.full_blocks is not None:
        visible = visible | _listed(call.full_blocks, call, *indices[2:])
    return visible


def flex_attention(call: FlexCall) -> tuple[Tensor, Tensor, Tensor]:
    """The dense scores are dropped from the graph again if nothing reads them."""
    q, k, v = call[:3]
    indices = [torch.arange(size, device=q.device) for size in (*q.shape[:3], k.shape[2])]
    visible, group = _visible(call, indices), q.shape[1] // k.shape[1]
    keys, values = (t.repeat_interleave(group, 1) if group > 1 else t for t in (k, v))
    scores = (q.to(accumulation_dtype(q.dtype)) @ keys.to(accumulation_dtype(q.dtype)).mT) * call.scale
    if call.score_mod is not None:
        scores = over_all_indices(call.score_mod, (0,))(scores, *indices).to(scores.dtype)
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    if call.score_mod is None:
        out = F.scaled_dot_product_attention(q, k, v, visible, scale=call.scale, enable_gqa=group > 1)
    else:
        out = torch.ops.aten._safe_softmax.default(scores, -1).to(q.dtype) @ values
    return out, scores.logsumexp(-1), scores.detach().amax(-1)
