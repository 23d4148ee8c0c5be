"""flex_attention, beside the same attention written out. Torch has no backward for it on a CPU."""

import copy
import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import BlockMask, and_masks, create_block_mask, flex_attention

import autoshard
from autoshard.capture.trace import Tracer
from tests.attention_calls import HostReads, kernel_calls, kinds, varlen_on_cpu
from tests.twins import FreeLinks, Net, close, on_ranks, parallelize, place, quiet, refused, rows, step_both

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


@pytest.mark.quick_cases(1)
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


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(32, 96)

    def forward(self, x, mask):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        if isinstance(mask, BlockMask):
            return x + flex_attention(q, k, v, block_mask=mask).transpose(1, 2).flatten(2)
        return x + ((q @ k.mT / 4).masked_fill(~mask, -torch.inf).softmax(-1) @ v).transpose(1, 2).flatten(2)


class Stack(nn.Module):
    """Takes a `BlockMask`, or for the twin the same mask as a tensor."""

    def __init__(self, layers=2):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(layers))

    def forward(self, x, mask):
        for layer in self.layers:
            x = layer(x, mask)
        return x.sin().mean()


def causal(b, h, q, k):
    return q >= k


def same_document(ids, b, h, q, k):
    return (ids[b, q] == ids[b, k]) & (q >= k)


def same_global_document(b, h, q, k):
    return same_document(GLOBAL["ids"], b, h, q, k)


class Documents:
    def __init__(self, ids):
        self.flat, self.length = ids.flatten(), ids.shape[1]

    def mask_mod(self, b, h, q, k):
        return (self.flat[b * self.length + q] == self.flat[b * self.length + k]) & (q >= k)


GLOBAL = {}
WAYS = [  # to give a mask_mod the documents of this step
    lambda ids: and_masks(causal, lambda b, h, q, k: ids[b][q] == ids[b][k]),
    lambda ids: functools.partial(same_document, ids),
    lambda ids: GLOBAL.update(ids=ids) or same_global_document,
    lambda ids: and_masks(Documents(ids).mask_mod),
]


def packed(count, length=LENGTH):
    """Inputs, their documents, and the mask of those as a tensor."""
    ids = (torch.rand(count, length) < 0.1).cumsum(1)
    return torch.randn(count, length, 32), ids, (ids[:, :, None] == ids[:, None]).tril().unsqueeze(1)


def block_mask(mask_mod, count, length=LENGTH, heads=None):
    return create_block_mask(mask_mod, count, heads, length, length, "cpu", BLOCK_SIZE=8)


def step(mesh, model, twin, x, mask, dense, joined=True, microbatches=False):
    own = rows(mesh, x)
    loss = model.forward_backward(own, mask) if microbatches else model(own, mask)
    if not microbatches:
        loss.backward()
    close(loss, twin(x, dense) if joined else twin(own, rows(mesh, dense)))
    twin(x, dense).backward()
    step_both(model, twin)


def traces(model):
    return model._engine.builder.traces


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("joined", "microbatches", "backend"),
    [(True, 1, "eager"), (False, 2, "eager"), (False, 1, "eager"), (True, 2, "eager"), (True, 1, "inductor")],
)
@on_ranks(2)
def test_a_new_block_mask_on_each_step_is_traced_once(mesh, joined, microbatches, backend):
    twin = Stack()
    model = parallelize(twin, mesh, join_batches=joined, microbatches=microbatches, param_fraction=0.5, backend=backend)
    with quiet():
        for way in WAYS:
            x, ids, dense = packed(4)
            step(mesh, model, twin, x, block_mask(way(rows(mesh, ids)), 2), dense, joined, microbatches > 1)
        for width in (3, 11):  # another function altogether
            dense = torch.ones(4, 1, LENGTH, LENGTH, dtype=torch.bool).tril().triu(1 - width)
            mask = block_mask(lambda b, h, q, k, width=width: (q >= k) & (q - k < width), 2)
            step(mesh, model, twin, x, mask, dense, joined, microbatches > 1)
    assert traces(model) == 1


@pytest.mark.slow
@pytest.mark.parametrize("joined", [True, False])
@on_ranks(2)
def test_one_packed_row_on_each_rank_whose_length_changes(mesh, joined):
    twin = Stack()
    model = parallelize(twin, mesh, join_batches=joined)
    for length in (40, 27, 33, 50):
        x, ids, dense = packed(2, length)
        own = ids[place(mesh)]
        mask = block_mask(lambda b, h, q, k, own=own: (own[q] == own[k]) & (q >= k), None, length)
        with varlen_on_cpu(), kernel_calls() as calls, HostReads() as reads:
            step(mesh, model, twin, x, mask, dense, joined)
    assert traces(model) == 2 and kinds(calls) == ["varlen"] * 2 and reads.count == 1


@on_ranks(2)
def test_a_mask_for_all_rows_and_one_that_lacks_its_heads(mesh):
    twin, x = Stack(1), torch.randn(4, LENGTH, 32)
    model, widths, ones = parallelize(twin, mesh), torch.tensor([4, 15]), torch.ones(LENGTH, LENGTH, dtype=torch.bool)

    def by_head(b, h, q, k):
        return (q >= k) & (q - k < widths[h])

    with refused("depends on the head.*create_block_mask as H"):
        model(rows(mesh, x), block_mask(by_head, None))
    dense = torch.stack([ones.tril().triu(1 - width) for width in widths.tolist()])
    step(mesh, model, twin, x, block_mask(by_head, None, heads=2), dense)


@pytest.mark.slow
@on_ranks(2)
def test_eager_code_passes_a_block_mask_on_to_a_planned_submodule(mesh):
    twin = Net(lambda m, x, mask: m.stack(x, mask) * (1 + x.isfinite().all().item()), stack=Stack())
    model, counts = parallelize(twin, mesh, join_batches=False, param_fraction=0.5), []
    for way in WAYS:
        x, ids, dense = packed(4)
        with mock.patch.object(Tracer, "capture", autospec=True, side_effect=Tracer.capture) as capture:
            step(mesh, model, twin, x, block_mask(way(rows(mesh, ids)), 2), dense, joined=False)
        counts.append(capture.call_count)
    assert model.plan.eager and counts[0] and not any(counts[1:])


def test_a_mask_that_forward_makes_is_never_built_whole():
    def forward(x, ids):
        mask = create_block_mask(functools.partial(same_document, ids), len(ids), None, *ids.shape[1:] * 2, x.device)
        return Stack.forward(model, x, mask)

    with torch.device("meta"):
        model, x, ids = Stack(1), torch.empty(1, 4096, 32), torch.empty(1, 4096, dtype=torch.int64)
    model.forward = forward
    assert not autoshard.make_plan(model, (1,), (x, ids)).dense_masks
