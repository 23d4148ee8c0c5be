"""Padding, packed documents and windows, carried as structure."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import autoshard
from autoshard.kernels import tiled_attention, tiles
from tests.jobs import tiny_llama
from tests.twins import FreeLinks, Net, close, on_ranks, parallelize, picked, random_costs, rows, step_both, train_both

LENGTH = 700


def ordered(ids):
    positions = torch.arange(ids.shape[1])
    return positions[:, None] - positions


MASKS = {  # `ids` numbers each token's document, and is 0 for padding
    "padding": lambda ids: torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).tril() & (ids > 0)[:, None, None],
    "documents": lambda ids: ((ids[:, :, None] == ids[:, None]) & (ordered(ids) >= 0)).unsqueeze(1),
    "window": lambda ids: ordered(ids).abs() < 150,
    "strided": lambda ids: (ordered(ids).T % 3 == 0) & (ids > 0)[:, None, :, None],
    "by head": lambda ids: (ordered(ids) >= 0) & (ordered(ids) < torch.tensor([9, 400]).view(1, 2, 1, 1)),
}


def attending(mask, value_width=8):
    def forward(m, x, ids):
        q = m.q(x).unflatten(-1, (2, 8)).transpose(1, 2)
        y = F.scaled_dot_product_attention(q, m.k(x)[:, None], m.v(x)[:, None], mask(ids), enable_gqa=True)
        return y.transpose(1, 2).flatten(2)

    return Net(forward, q=nn.Linear(8, 16), k=nn.Linear(8, 8), v=nn.Linear(8, value_width))


def batch(count, length=LENGTH):
    """The first row is padded on the left, and the others on the right."""
    ids = 1 + (torch.rand(count, length) < 0.003).cumsum(1)
    ids[0, : length // 2], ids[1:, -length // 5 :] = 0, 0
    return torch.randn(count, length, 8), ids


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", MASKS)
@on_ranks(2)
def test_masks_give_the_dense_result_under_random_plans(mesh, name):
    for seed, width in ((0, 8), (1, 4)):
        twin = attending(MASKS[name], width)
        model = parallelize(twin, mesh, cost_model=random_costs(seed))
        train_both(mesh, model, twin, *batch(4))
        assert picked(model, tiled_attention.FORWARD) and not model.plan.dense_masks


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(("shape", "backend"), [((3,), "eager"), ((2, 2), "eager"), ((3,), "inductor")])
@on_ranks()
def test_packed_documents_split_by_position(mesh, backend):
    twin, (x, ids) = attending(MASKS["documents"]), batch(1, 1440)
    model = parallelize(twin, mesh, batch_axes=(), cost_model=FreeLinks.preset("cpu"), backend=backend)
    ours, theirs = model(x, ids), twin(x, ids)
    close(ours, theirs)
    ours.sin().mean().backward()
    theirs.sin().mean().backward()
    step_both(model, twin)
    assert "sequence" in model.plan.attention


@on_ranks(2)
def test_lengths_that_change_and_tiles_that_are_skipped(mesh):
    twin = attending(MASKS["window"])
    model = parallelize(twin, mesh)
    for length in (20, 30, 25, 600):
        train_both(mesh, model, twin, *batch(2, length))
    with mock.patch.object(tiles, "attend", wraps=tiles.attend) as attend:
        model(*batch(1, 4096))
    assert 0 < sum(call.args[0].shape[2] * call.args[1].shape[2] for call in attend.call_args_list) < 4096**2 / 5


@pytest.mark.parametrize("given", ["attention_mask", "position_ids"])
@on_ranks(2)
def test_transformers_padding_and_packing(mesh, given):
    twin, tokens = tiny_llama(use_cache=False), torch.randint(33, (2, LENGTH))
    extra = batch(2)[1].clamp(max=1) if given == "attention_mask" else torch.arange(LENGTH).expand(2, -1) % 300
    whole, model = {"input_ids": tokens, "labels": tokens, given: extra}, parallelize(twin, mesh)
    ours, theirs = model(**{name: rows(mesh, tensor) for name, tensor in whole.items()}).loss, twin(**whole).loss
    close(ours, theirs)
    ours.backward()
    theirs.backward()
    step_both(model, twin)
    assert picked(model, tiled_attention.FORWARD)


def test_memory_is_linear_in_the_length():
    config = transformers.MistralConfig(hidden_size=256, intermediate_size=512, num_hidden_layers=2, vocab_size=256)
    peaks = []
    for length in (2**16, 2**17):
        with torch.device("meta"):
            model, ids = transformers.MistralForCausalLM(config), torch.zeros(1, length, dtype=torch.long)
        peaks.append(
            autoshard.make_plan(model, (2,), None, {"input_ids": ids, "attention_mask": ids, "labels": ids}).peak_memory
        )
    assert peaks[1] < 2 * peaks[0]
