"""The module that auto_parallelize returns: clipping, DTensor parameters, optimizers, and its guards."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import DTensor, Shard

import autoshard
from autoshard import AutoshardError
from tests.jobs import assert_same, batch, build, tiny_llama, train, wrap


def _clipping(mesh, dtensors):
    model, reference = wrap(build(), mesh, dtensor_params=dtensors), build()
    ours, theirs = (torch.optim.SGD(m.parameters(), lr=1.0) for m in (model, reference))
    norms = [model.clip_grad_norm_(1.0).item()]
    for step, order in enumerate([2.0, float("inf"), 1, 3.5]):
        with model.no_sync():  # which leaves reductions for the clipping to finish
            model(batch(step, mesh)).backward()
        reference(batch(step)).backward()
        norm = model.clip_grad_norm_(0.05, order)
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(reference.parameters(), 0.05, order))
        norms.append(norm.item())
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
    assert_same(model, reference)
    with pytest.raises(AutoshardError, match="norm_type"):
        model.clip_grad_norm_(1.0, 0)
    model(batch(0, mesh)).backward()
    if mesh.get_rank() == 1 and not dtensors:
        model.embed.weight.grad.to_local()[0] = torch.nan
    assert dtensors or model.clip_grad_norm_(1.0, float("inf")).isnan()
    return norms


@pytest.mark.parametrize(("shape", "dtensors"), [((2, 2), False), ((2,), True)])
def test_clipping_counts_each_element_once(ranks, shape, dtensors):
    first, *others = ranks.run(_clipping, shape, dtensors)
    assert first[0] == 0 and all(norms == first for norms in others)


def _dtensor_params(mesh, folder):
    def optimizers(model):
        rest = [p for name, p in model.named_parameters() if name != "qkv.weight"]
        return torch.optim.AdamW(rest, lr=0.01, foreach=True), torch.optim.Muon([model.qkv.weight], lr=0.01)

    reference, model = build(), build()
    ours, theirs = optimizers(model), optimizers(reference)
    stale = list(model.parameters())
    model = wrap(model, mesh, planned=False, dtensor_params=True)
    with pytest.raises(AutoshardError, match="has replaced"):
        torch.optim.SGD(stale).step()
    for step in range(2):
        with model.no_sync():
            model(batch(step, mesh)).backward()
        model(batch(step + 9, mesh)).backward()
        (reference(batch(step)) + reference(batch(step + 9))).backward()
        assert model.unused.grad is None and model.frozen.grad is None
        norms = [nn.utils.clip_grad_norm_(m.parameters(), 0.1) for m in (model, reference)]
        # Muon works in bfloat16, so only the first step is exact.
        torch.testing.assert_close(norms[0].full_tensor(), norms[1], rtol=1e-2 if step else 1e-9, atol=0)
        for optimizer in (*ours, *theirs):
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model.full_state_dict(), reference.state_dict(), rtol=0, atol=1e-3)
    assert all(isinstance(p, DTensor) and isinstance(p, nn.Parameter) for p in model.parameters())
    assert [p.shape for p in model.parameters()] == [p.shape for p in reference.parameters()]

    group = mesh.get_group(0) if mesh.ndim == 1 else None
    dcp.save(dict(enumerate(get_state_dict(model, ours))), checkpoint_id=folder, process_group=group)
    moment, weights = ours[0].state[model.embed.weight]["exp_avg"].full_tensor(), model.full_state_dict()
    train(model, ours[0], [3], mesh)
    state = dict(enumerate(get_state_dict(model, ours)))
    dcp.load(state, checkpoint_id=folder, process_group=group)
    lenient = StateDictOptions(strict=False)  # the unused parameter has no optimizer state
    set_state_dict(model, ours, model_state_dict=state[0], optim_state_dict=state[1], options=lenient)
    assert torch.equal(ours[0].state[model.embed.weight]["exp_avg"].full_tensor(), moment)
    torch.testing.assert_close(model.full_state_dict(), weights, rtol=0, atol=0)


def test_dtensor_params_serve_torchs_own_tools(ranks, tmp_path):
    ranks.run(_dtensor_params, (2, 2), tmp_path)


def _changed(mesh, dtensors):
    model, reference = wrap(build(), mesh, dtensor_params=dtensors), build()
    ours, theirs = (torch.optim.AdamW(m.parameters(), fused=True) for m in (model, reference))
    assert train(model, ours, range(2), mesh) == pytest.approx(train(reference, theirs, range(2)))
    assert_same(model, reference)
    for optimizer in (ours, torch.optim.SGD(model.parameters(), lr=0.1)):
        model(batch(0, mesh)).backward()
        loss = model(batch(0, mesh))
        optimizer.step()
        with pytest.raises(AutoshardError, match="changed between forward and backward"):
            loss.backward()


@pytest.mark.parametrize("dtensors", [False, True])
def test_a_fused_step_between_forward_and_backward_is_noticed(ranks, dtensors):
    ranks.run(_changed, (2,), dtensors)


def _optimizers(mesh):
    model, reference = wrap(build(), mesh, planned=False), build()
    ours, theirs = (torch.optim.Adagrad(m.parameters(), lr=0.1) for m in (model, reference))
    train(model, ours, range(2), mesh)
    train(reference, theirs, range(2))
    assert_same(model, reference)

    for scaler in (torch.amp.GradScaler("cpu"), ShardedGradScaler("cpu", process_group=mesh.get_group())):
        model = wrap(build(), mesh)
        optimizer, before = torch.optim.SGD(model.parameters(), lr=0.1), model.qkv.bias.clone()
        scaler.scale(model(batch(0, mesh))).backward()
        if mesh.get_rank() == 1:
            model.embed.weight.grad.to_local()[0] = torch.inf
        scaler.step(optimizer)
        assert torch.equal(before, model.qkv.bias)


def test_an_optimizer_with_initial_state_and_both_scalers(ranks):
    ranks.run(_optimizers, (2,))


def _guards(mesh):
    original = build()
    model, tokens = wrap(original, mesh), batch(0, mesh)
    for action, cause in [
        (lambda: original(tokens), "called directly"),
        (lambda: model.to("meta"), "cannot be moved"),
        (lambda: model.to_empty(device="cpu"), "cannot be moved"),
        (lambda: copy.deepcopy(original), "cannot be pickled"),
        (lambda: pickle.dumps(model), "cannot be pickled"),
        (lambda: wrap(original, mesh), "already"),
    ]:
        with pytest.raises(AutoshardError, match=cause):
            action()
    assert model.to("cpu").to("cpu:0").double() is model
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    expected = build()(batch(0))
    torch.testing.assert_close(model.eval()(tokens), expected)
    compiled = torch.compile(model.train(), backend="eager")
    for _ in range(2):
        loss = compiled(tokens)
        loss.backward()
        torch.testing.assert_close(loss, expected)
    assert torch.equal(model.embed(tokens), build().embed(tokens))


def test_what_the_original_modules_refuse(ranks):
    ranks.run(_guards, (2,))


def _failures(mesh):
    model = build(seed=mesh.get_rank())
    for options in ({"memory_budget": 10}, {"param_fractoin": 1}, {"param_init_fn": 3}):
        with pytest.raises(AutoshardError):
            wrap(model, mesh, **options)
    reference = build(seed=mesh.get_rank())
    torch.testing.assert_close(copy.deepcopy(model).state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert model(batch(0)) == reference(batch(0))


def test_a_failure_leaves_the_model_as_it_was(ranks):
    ranks.run(_failures, (2,))


def _hugging_face(mesh, folder):
    reference = tiny_llama(tie_word_embeddings=True)
    tokens = torch.arange(8).view(2, 4)
    model = autoshard.auto_parallelize(
        copy.deepcopy(reference), mesh, (tokens,), backend="eager", constraints={"*": (Shard(0),)}
    )
    assert model.num_parameters() == reference.num_parameters()
    assert model.get_input_embeddings() is model.model.embed_tokens
    with pytest.raises(AutoshardError, match="Resize a model before auto_parallelize"):
        model.resize_token_embeddings(40)
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(model(tokens, labels=tokens).loss, reference(tokens, labels=tokens).loss)
    state = model.full_state_dict(rank=0)
    assert bool(state) == (mesh.get_rank() == 0)
    if state:
        model.save_pretrained(folder / "export", state_dict=state)
        torch.testing.assert_close(
            type(reference).from_pretrained(folder / "export").state_dict(), reference.state_dict()
        )


def test_hugging_face_methods(ranks, tmp_path):
    ranks.run(_hugging_face, (2,), tmp_path)
