"""`flex_attention` as our attention op under a boolean mask, or as plain ops if it changes the scores."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from autoshard._torch.flex import FlexCall, over_all_indices
from autoshard.capture.masks.block_masks import MaskBits
from autoshard.kernels.math_attention import accumulation_dtype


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
