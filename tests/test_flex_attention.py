"""flex_attention, beside the same attention written out. Torch has no backward for it on a CPU."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from twins import FreeLinks, close, on_ranks, parallelize, rows, step_both

LENGTH = 40
compiled = torch.compile(flex_attention)


def window(b, h, q, k):
    return (q >= k) & (q - k < 20)


class Attention(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.flex = kind, True
        self.q, self.k, self.v = nn.Linear(8, 64), nn.Linear(8, 32), nn.Linear(8, 32)
        self.slopes = nn.Parameter(torch.rand(4) / 10)
        self.window = create_block_mask(window, None, None, LENGTH, LENGTH, "cpu", BLOCK_SIZE=8)

    def forward(self, x, ids):
        q, k, v = (layer(x).unflatten(-1, (-1, 16)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return (self.fused if self.flex else self.plain)(q, k, v, ids).transpose(1, 2)

    def fused(self, q, k, v, ids):
        if self.kind == "documents":
            mask = create_block_mask(lambda b, h, i, j: ids[b][i] == ids[b, j], len(ids), None, LENGTH, LENGTH, "cpu")
            return flex_attention(q, k, v, block_mask=mask, enable_gqa=True)
        score_mod = (lambda s, b, h, i, j: s + self.slopes[h] * (j - i)) if self.kind == "alibi" else None
        return compiled(q, k, v, score_mod, self.window, enable_gqa=True)

    def plain(self, q, k, v, ids):
        i, j = torch.arange(LENGTH)[:, None], torch.arange(LENGTH)
        scores = q @ k.repeat_interleave(2, 1).mT / 4
        if self.kind == "alibi":
            scores = scores + self.slopes.view(4, 1, 1) * (j - i)
        visible = (ids[:, :, None] == ids[:, None]).unsqueeze(1) if self.kind == "documents" else window(0, 0, i, j)
        return scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v.repeat_interleave(2, 1)


@pytest.mark.parametrize("kind", ["window", "documents", "alibi"])
@on_ranks(2, 2)
def test_it_splits_by_batch_and_head(mesh, kind):
    fused, x, ids = Attention(kind), torch.randn(2, LENGTH, 8), torch.randint(3, (2, LENGTH))
    twin = copy.deepcopy(fused)
    twin.flex = False
    model = parallelize(fused, mesh, batch_axes=("dp",), cost_model=FreeLinks.preset("cpu"))
    ours, theirs = model(rows(mesh["dp"], x), rows(mesh["dp"], ids)), twin(x, ids)
    close(ours, rows(mesh["dp"], theirs))
    ours.sin().mean().backward()
    theirs.sin().mean().backward()
    step_both(model, twin)
    assert not model.plan.repeated and (kind == "alibi" or model.plan.attention == ("batch", "head"))
