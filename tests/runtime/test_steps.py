"""Training loops beyond forward, backward, step: changing signatures, accumulation, precision and resharding."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Replicate, Shard

from autoshard.runtime import program
from tests.twins import (
    FreeLinks,
    Net,
    Watch,
    close,
    mlp,
    on_ranks,
    parallelize,
    random_costs,
    refused,
    rows,
    step_both,
    train_both,
    verify,
    warned,
    weight,
)


def counted(traces, net):
    """Appends to `traces` whenever it is traced."""
    return Net(lambda m, x: traces.append(1) or m.net(x), net=net)


@contextlib.contextmanager
def saved_tensors():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        yield saved


def data_parallel(twin, mesh, placements, **options):
    """With many rows and small weights, the work stays split by rows however the weights are stored."""
    model = parallelize(twin, mesh, constraints={"*": placements}, cost_model=FreeLinks.preset("cpu"), **options)
    return model, torch.randn(4, 512 * mesh.size(), 8)


@on_ranks(2)
def test_each_signature_gets_one_program_over_the_same_shards(mesh):
    def everything():
        train_both(mesh, model, twin, torch.randn(4, 8))
        train_both(mesh, model, twin, torch.randn(6, 8))
        train_both(mesh, model.eval(), twin.eval(), x)
        for mode in (torch.no_grad, torch.inference_mode):
            with mode(), saved_tensors() as saved:
                y = model(rows(mesh, x))
                close(y, rows(mesh, twin(x)))
            assert not saved and not y.requires_grad
        for net in (model, twin):
            net.train().net[1].eval()
        train_both(mesh, model, twin, x)
        for net in (model, twin):
            net.train().net[0].requires_grad_(True)
        train_both(mesh, model, twin, x)
        for net in (model, twin):
            net.net[0].requires_grad_(False)

    traces, x = [], torch.randn(4, 8)
    twin = counted(traces, nn.Sequential(mlp().requires_grad_(False), nn.BatchNorm1d(8), nn.Linear(8, 8)))
    model = parallelize(twin, mesh, rows(mesh, x), param_fraction=0.5)
    twin.function, memory = lambda m, x: m.net(x), [p.data_ptr() for p in model.parameters()]
    everything()
    traces.clear()
    everything()
    assert not traces and memory == [p.data_ptr() for p in model.parameters()]


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
@on_ranks(2)
def test_training_may_follow_a_first_call_without_gradients(mesh, mode):
    twin, x = Net(lambda m, x: m.net(x) * torch.tensor([1.0, 2.0]).repeat(4), net=mlp()), torch.randn(4, 8)
    model = parallelize(twin, mesh, param_fraction=0.5)
    with getattr(torch, mode)():
        close(model(rows(mesh, x)), rows(mesh, twin(x)))
    train_both(mesh, model, twin, x)
    assert model.plan.training


@on_ranks(2)
def test_the_cache_is_bounded_and_changing_constants_warn_once(mesh):
    traces, x = [], torch.ones(1, 3)
    model = parallelize(Net(lambda m, x, scale: traces.append(1) or x * scale), mesh)
    with mock.patch.object(program, "MOST_PROGRAMS", 4), warned(mesh, "keep changing"):
        for scale in range(3, 13):
            close(model(x, scale), x * scale)
        traces.clear()
        model(x, 9)
        assert not traces
        model(x, 8)
        assert traces


@pytest.mark.parametrize("reshard", [True, False])
@on_ranks(2)
def test_backward_passes_in_any_order_and_more_than_once(mesh, reshard):
    twin, x = mlp(), torch.randn(4, 4, 8)
    model = parallelize(twin, mesh, param_fraction=0.5, reshard_after_forward=reshard)
    for net, batches in ((model, rows(mesh, x, 1)), (twin, x)):
        losses = [net(batch).sin().mean() for batch in batches]  # the last has no backward
        losses[1].backward(retain_graph=True)
        losses[0].backward()
        (losses[1] * 2 + losses[2]).backward()
        with pytest.raises(RuntimeError, match="second time"):
            losses[0].backward()
    step_both(model, twin)


@on_ranks(2)
def test_autograd_grad_works_and_create_graph_is_refused(mesh):
    twin, x = mlp(), torch.randn(4, 8)
    model = parallelize(twin, mesh, constraints={"*": (Shard(0),)})
    with refused("create_graph"):
        model(rows(mesh, x)).sum().backward(create_graph=True)
    ours = torch.autograd.grad(model(rows(mesh, x)).mean(), list(model.parameters()))
    close([grad.full_tensor() for grad in ours], list(torch.autograd.grad(twin(x).mean(), list(twin.parameters()))))
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize(
    ("shape", "placements"), [((2,), (Replicate(),)), ((2,), (Shard(0),)), ((2, 2), (Replicate(), Shard(0)))], ids=str
)
@on_ranks()
def test_no_sync_defers_all_reduces_and_mixes_with_synced_steps(mesh, placements):
    twin = mlp()
    model, batches = data_parallel(twin, mesh, placements)
    for quiet in ([True, True, False], [False, True, False, False], [False]):
        for batch, skips in zip(batches, quiet, strict=False):
            with model.no_sync() if skips else contextlib.nullcontext():
                loss = model(rows(mesh, batch)).sin().mean()
                with Watch() as watch:
                    loss.backward()
            assert ("all_reduce" in watch.kinds) == (not skips and Replicate() in placements)
            twin(batch).sin().mean().backward()
        step_both(model, twin)


@on_ranks(2)
def test_no_sync_settles_parameters_that_the_last_backward_does_not_reach(mesh):
    twin = Net(lambda m, x, name: m.get_submodule(name)(x), a=mlp(), b=mlp())
    model, batches = data_parallel(twin, mesh, (Replicate(),))
    with model.no_sync():
        model(rows(mesh, batches[0]), "a").mean().backward()
        late = model(rows(mesh, batches[1]), "a").mean()
    (late + model(rows(mesh, batches[2]), "b").mean()).backward()
    (twin(batches[0], "a").mean() + twin(batches[1], "a").mean() + twin(batches[2], "b").mean()).backward()
    step_both(model, twin)


@on_ranks(2)
def test_a_failed_backward_does_not_spoil_later_accumulation(mesh):
    def fail(grad):
        raise ValueError

    twin = mlp()
    model, batches = data_parallel(twin, mesh, (Replicate(),))
    with model.no_sync():
        model(rows(mesh, batches[0])).mean().backward()
    x = rows(mesh, batches[1]).requires_grad_()
    x.register_hook(fail)
    with pytest.raises(ValueError):
        model(x).mean().backward()
    model.zero_grad()
    train_both(mesh, model, twin, batches[2], steps=2)


@pytest.mark.parametrize(("shape", "placements"), [((2,), (Shard(0),)), ((2, 2), (Replicate(), Shard(0)))], ids=str)
@on_ranks()
def test_reshard_after_forward_trades_saved_weights_for_gathers(mesh, placements):
    sizes, gathers = {}, {}
    for reshard in (True, False):
        twin = nn.Sequential(nn.Linear(8, 16, bias=False), nn.Tanh(), nn.Linear(16, 8, bias=False))
        model, (x, *_) = data_parallel(twin, mesh, placements, reshard_after_forward=reshard)
        with saved_tensors() as saved:
            loss = model(rows(mesh, x)).sin().mean()
        with Watch() as watch:
            loss.backward()
        twin(x).sin().mean().backward()
        step_both(model, twin)
        sizes[reshard], gathers[reshard] = sum(t.nbytes for t in saved), watch.kinds.count("all_gather")
    assert gathers == {True: 1, False: 0}
    assert sizes[False] - sizes[True] == twin[2].weight.nbytes


@pytest.mark.parametrize("reshard", [True, False])
@on_ranks(2)
def test_a_parameter_changed_before_backward_is_named(mesh, reshard):
    twin, x = mlp(), torch.randn(4, 8)
    model = parallelize(twin, mesh, param_fraction=0.5, reshard_after_forward=reshard)
    loss = model(rows(mesh, x)).sum()
    with torch.no_grad():
        model.get_parameter("2.weight").mul_(1)
    with refused(r"2\.weight was changed"):
        loss.backward()
    train_both(mesh, model, twin, x)


@on_ranks(2)
def test_an_input_changed_before_backward_is_noticed(mesh):
    model, (x, *_) = data_parallel(mlp(), mesh, (Replicate(),))
    loss = model(x).sum()
    x.zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("reduce_dtype", [None, torch.float32], ids=str)
@on_ranks(2)
def test_mixed_precision_gathers_low_and_keeps_master_weights(mesh, reduce_dtype):
    def forward(m, x):
        m.total += x.float().mean()
        return x @ m.w

    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype)
    twin = Net(forward, w=weight(8, 16), total=torch.tensor(1000.123))
    model, (x, *_) = data_parallel(twin, mesh, (Shard(0),), mixed_precision=policy, passes=())
    verify(twin, mesh, x, mixed_precision=policy, param_fraction=0.5)
    model(rows(mesh, x))
    with Watch() as watch:
        (y := model(rows(mesh, x))).sum().backward()
    assert ("all_gather", 2 * 128) in watch.collectives
    assert ("reduce_scatter", (4 if reduce_dtype else 2) * 128) in watch.collectives
    assert (y.dtype, model.w.dtype, model.w.grad.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    close(model.total, twin.total + 2 * x.bfloat16().float().mean(), 1e-7)


@on_ranks(2)
def test_mixed_precision_with_batch_norm_and_an_output_dtype(mesh):
    twin, x = nn.Sequential(mlp(), nn.BatchNorm1d(8)), torch.randn(64, 8)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.float32)
    model = parallelize(twin, mesh, mixed_precision=policy, param_fraction=0.5)
    train_both(mesh, model, twin, x, tolerance=3e-2)


@on_ranks(2)
def test_autocast_around_the_call(mesh):
    twin, x = nn.Sequential(mlp(), nn.LayerNorm(8), nn.Linear(8, 8)), torch.randn(16, 8)
    model = parallelize(twin, mesh, param_fraction=0.5, cost_model=random_costs(1))
    train_both(mesh, model, twin, x)
    with torch.autocast("cpu", torch.bfloat16):
        verify(copy.deepcopy(twin), mesh, x)
        ours, theirs = model(rows(mesh, x)), twin(x)
    close(ours, rows(mesh, theirs), 2e-2)
    for y in (ours, theirs):
        y.float().sin().mean().backward()
    step_both(model, twin, 5e-3)
    assert model(rows(mesh, x)).dtype == torch.float32
