"""generate() and other methods, unsharded(), and copies of a sharded model."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import autoshard
from tests import jobs
from tests.twins import (
    Net,
    beside_ddp,
    close,
    mlp,
    on_ranks,
    parallelize,
    place,
    refused,
    step_both,
    train_both,
    train_like_ddp,
)

both_meanings = pytest.mark.parametrize("join_batches", [True, False])


def sharded_llama(mesh, layers=2, **options):
    twin, ids = jobs.tiny_llama(num_hidden_layers=layers, pad_token_id=0), torch.ones(2, 4, dtype=torch.int64)
    return parallelize(twin, mesh, ids, **{"param_fraction": 0.6, **options}), twin


def prompt(mesh):
    generator = torch.Generator().manual_seed(place(mesh))
    return torch.randint(3, 33, (1 + place(mesh), 3 + 2 * place(mesh)), generator=generator)


@pytest.mark.quick_cases(2)
@both_meanings
@pytest.mark.parametrize("shape", [(2,), (2, 2)])
@on_ranks()
def test_generate_with_other_prompts_and_stopping_points(mesh, join_batches):
    parallel, twin = sharded_llama(mesh, join_batches=join_batches)
    for options in ({}, {"num_beams": 2}, {"do_sample": True}):
        results = []
        for model in (parallel, twin):
            torch.manual_seed(place(mesh))
            results.append(model.generate(prompt(mesh), max_new_tokens=1 + 3 * place(mesh), **options))
        assert torch.equal(*results)


@on_ranks(2)
def test_generate_never_holds_a_model_that_exceeds_the_budget(mesh):
    whole = sum(p.nbytes for p in jobs.tiny_llama(num_hidden_layers=12).parameters())
    twin, ids = jobs.tiny_llama(num_hidden_layers=12, pad_token_id=0).requires_grad_(False), torch.ones(1, 2).long()
    with torch.no_grad():
        parallel = parallelize(twin, mesh, ids, memory_budget=int(0.9 * whole))
    stored, held, cache = sum(p.to_local().nbytes for p in parallel.parameters()), [], parallel._exchange.cache

    def watch(input_ids, scores):
        held.append(sum(map(cache._size, cache._gathered)))
        return scores

    options = {"max_new_tokens": 2 + place(mesh), "min_new_tokens": 2, "logits_processor": [watch]}
    assert torch.equal(parallel.generate(prompt(mesh), **options), twin.generate(prompt(mesh), **options))
    assert 0 < max(held) <= 0.9 * whole - stored and not cache._gathered


@on_ranks(2)
def test_generate_between_training_steps_under_inductor(mesh):
    twin = jobs.tiny_llama(pad_token_id=0)
    parallel, ddp = beside_ddp(twin, mesh, backend="inductor")
    for _ in range(2):
        ids = torch.randint(33, (2, 6))
        train_like_ddp(mesh, parallel, ddp, lambda n: {"input_ids": ids, "labels": ids}, steps=1, tolerance=1e-4)  # noqa: B023
        options = {"max_new_tokens": 3 + place(mesh), "min_new_tokens": 3}
        assert torch.equal(parallel.generate(prompt(mesh), **options), ddp.module.generate(prompt(mesh), **options))


@on_ranks(2)
def test_generate_through_lora_and_an_encoder(mesh):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    t5 = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=33, decoder_start_token_id=0, **sizes)
    )
    twin = peft.get_peft_model(t5, peft.LoraConfig("SEQ_2_SEQ_LM", r=2, init_lora_weights=False))
    parallel, ids = parallelize(twin, mesh, param_fraction=0.6), torch.ones(2, 4, dtype=torch.int64)
    parallel(input_ids=ids, labels=ids).loss.backward()
    options = {"input_ids": prompt(mesh), "max_new_tokens": 2 + place(mesh)}
    assert torch.equal(parallel.generate(**options), twin.generate(**options))


@on_ranks(2)
def test_a_failure_in_one_ranks_generate_reaches_all(mesh):
    parallel, twin = sharded_llama(mesh)
    with pytest.raises(ValueError if place(mesh) else autoshard.AutoshardError, match="no_such_option"):
        parallel.generate(prompt(mesh), max_new_tokens=2, **{"no_such_option": 1} if place(mesh) else {})
    assert torch.equal(*(model.generate(prompt(mesh), max_new_tokens=2) for model in (parallel, twin)))


@pytest.mark.parametrize("dtensors", [False, True])
@on_ranks(2)
def test_a_method_of_your_own(mesh, dtensors):
    parallel, x = jobs.wrap(jobs.build(), mesh, dtensor_params=dtensors), torch.randn(1 + place(mesh), 8).double()
    with torch.no_grad():
        close(parallel.project(x), jobs.build().project(x))
    if dtensors:
        with refused("uses it with gradients on"):
            parallel.project(x)
        return
    twin = jobs.build()
    for model in (parallel, twin):
        model.project(torch.ones(2, 8).double()).sin().mean().backward()
    step_both(parallel, twin)


@pytest.mark.parametrize("dtensors", [False, True])
@pytest.mark.parametrize("shape", [(2,), (2, 2)])
@on_ranks()
def test_unsharded_shows_whole_tensors_and_keeps_the_first_ranks_edits(mesh, dtensors):
    parallel, twin = jobs.wrap(jobs.build(), mesh, dtensor_params=dtensors), jobs.build()
    optimizers = [torch.optim.Adam(model.parameters(), 0.01) for model in (parallel, twin)]
    parallel(jobs.batch(0, mesh)).backward()
    twin(jobs.batch(0)).backward()
    with parallel.unsharded():
        for ours, theirs in zip(parallel.parameters(), twin.parameters(), strict=True):
            close((ours, ours.grad), (theirs, theirs.grad))
        if place(mesh) == 1:
            close(parallel.qkv(torch.ones(8).double()), twin.qkv(torch.ones(8).double()))
        with torch.no_grad():
            parallel.qkv.weight[1] += 1 + place(mesh)
    with torch.no_grad():
        twin.qkv.weight[1] += 1
    jobs.train(parallel, optimizers[0], range(2), mesh)
    jobs.train(twin, optimizers[1], range(2))
    jobs.assert_same(parallel, twin)


@on_ranks(2)
def test_merging_lora_weights(mesh):
    twin = peft.get_peft_model(jobs.tiny_llama(use_cache=False), peft.LoraConfig(r=2, init_lora_weights=False))
    parallel, ids = parallelize(twin, mesh, param_fraction=0.6), torch.arange(8).view(2, 4)
    close(parallel(input_ids=ids).logits, twin(input_ids=ids).logits)
    with parallel.unsharded():
        parallel.merge_adapter()
    twin.merge_adapter()
    close(dict(parallel.full_state_dict()), dict(twin.state_dict()))
    close(parallel(input_ids=ids).logits, twin(input_ids=ids).logits)


@on_ranks(2)
def test_a_failure_inside_unsharded_keeps_no_edit(mesh):
    parallel = jobs.wrap(jobs.build(), mesh)
    with pytest.raises(KeyError if place(mesh) else autoshard.AutoshardError, match="oops"), parallel.unsharded():
        nn.init.zeros_(parallel.qkv.weight)
        if place(mesh):
            raise KeyError("oops")
    with refused("cannot step inside"), parallel.unsharded():
        torch.optim.SGD(parallel.parameters()).step()
    jobs.assert_same(parallel, jobs.build())


@both_meanings
@on_ranks(2)
def test_a_copy_trains_by_itself(mesh, join_batches):
    twin, x = Net(lambda s, x: s.net(x), net=mlp()), torch.randn(4, 8)
    parallel = parallelize(twin, mesh, x[:2], param_fraction=0.6, join_batches=join_batches)
    other, others_twin = copy.deepcopy(parallel), copy.deepcopy(twin)
    train_both(mesh, other, others_twin, x, steps=2)
    train_both(mesh, parallel, twin, x)
    assert other.plan.placements == parallel.plan.placements


@both_meanings
@pytest.mark.parametrize("planned", [True, False])
@pytest.mark.parametrize("is_exponential", [False, True])
@on_ranks(2)
def test_averaged_model(mesh, join_batches, planned, is_exponential):
    options = {"multi_avg_fn": get_ema_multi_avg_fn(0.5)} if is_exponential else {}
    twin, x = Net(lambda s, x: s.net(x), net=mlp()), torch.randn(4, 8)
    parallel = parallelize(twin, mesh, *[x[:2]] * planned, param_fraction=0.6, join_batches=join_batches)
    ours, theirs = AveragedModel(parallel, **options), AveragedModel(twin, **options)
    for _ in range(3):
        train_both(mesh, parallel, twin, x)
        ours.update_parameters(parallel)
        theirs.update_parameters(twin)
    with torch.no_grad():
        close(ours(x), theirs(x))
    close(dict(ours.module.full_state_dict()), dict(theirs.module.state_dict()))
