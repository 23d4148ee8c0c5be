"""Patterns that other sharding tools have got wrong, each against one process."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import autoshard
from tests.twins import (
    FreeLinks,
    Net,
    Watch,
    close,
    mlp,
    on_ranks,
    parallelize,
    random_costs,
    rows,
    train_both,
    verify,
    weight,
)

SPLIT_WORK = {"batch_axes": (), "cost_model": FreeLinks.preset("cpu")}


@pytest.mark.parametrize("shape", [(2,), (4,)], ids=str)
@on_ranks()
def test_mean_and_flatten_of_five_rows(mesh):
    def forward(m, x):
        y = m.w * x
        return y.mean(), y.mean(0), y.flatten().cumsum(0), y.var(0)

    twin = Net(forward, w=weight(5, 4))
    verify(twin, mesh, torch.randn(5, 4), constraints={"w": (Shard(0),)}, batch_axes=(), cost_model=random_costs(1))


@pytest.mark.parametrize("seed", [1, 2])
@on_ranks(2)
def test_losses_divide_by_the_global_total(mesh, seed):
    def forward(m, x, labels):
        logits = m.net(x)
        return [
            F.cross_entropy(logits, labels),
            F.cross_entropy(logits, labels, weight=m.classes),
            F.cross_entropy(logits, labels, weight=m.classes, label_smoothing=0.2),
        ]

    labels = torch.tensor([3, *[-100] * 7, 0, 1, 2, 7, 7, 5, 6, -100])  # one on a rank, and seven on the other
    twin = Net(forward, net=mlp(), classes=torch.rand(8) + torch.arange(8))
    verify(twin, mesh, torch.randn(16, 8), labels, cost_model=random_costs(seed))


@on_ranks(2)
def test_a_rank_may_have_no_labelled_token(mesh):
    twin = Net(lambda m, x, labels: F.cross_entropy(m.net(x), labels), net=mlp())
    verify(twin, mesh, torch.randn(4, 8), torch.tensor([-100, -100, 1, 2]), param_fraction=0.5)


@on_ranks(2)
def test_pending_sums_take_a_bias_once_and_are_reduced_before_a_clamp(mesh):
    def forward(m, x):
        y = x @ m.w
        return y + 1, y + m.bias, (x @ m.v).clamp_(-1, 1), F.pad(y, (1, 1), value=2.0), 1 / (y + 50), y * y, y.long()

    twin = Net(forward, w=weight(64, 3), v=weight(64, 3), bias=weight(3))
    plan = verify(twin, mesh, torch.randn(3, 64), constraints={"[wv]": (Shard(0),)}, **SPLIT_WORK)
    assert "all_reduce" in [item.kind for item in plan.collectives]


@on_ranks(2)
def test_a_view_of_a_tensor_sharded_in_the_middle_keeps_the_order(mesh):
    twin = Net(lambda m, x: (x * m.scale).view(4, 12) @ m.w, scale=weight(2, 6, 4), w=weight(12, 3))
    x = distribute_tensor(torch.randn(2, 6, 4), mesh, (Shard(1),))
    autoshard.verify(twin, mesh, (x,), backend="eager", constraints={"scale": (Shard(1),)}, **SPLIT_WORK)


def grouped_attention(m, x):
    parts = m.qkv(x).split([32, 8, 8], -1)
    q, k, v = (part.unflatten(-1, (-1, 4)).transpose(1, 2) for part in parts)
    y = F.scaled_dot_product_attention(m.norm(q), k, v, is_causal=True, enable_gqa=True)
    return m.out(y.transpose(1, 2).flatten(2)).sin().mean()


@pytest.mark.parametrize("shape", [(2,), (4,)], ids=str)
@on_ranks()
def test_uneven_fused_projection_with_two_kv_heads_and_a_shared_norm(mesh):
    twin = Net(grouped_attention, qkv=nn.Linear(16, 48), norm=nn.RMSNorm(4), out=nn.Linear(32, 16))
    model = parallelize(twin, mesh, constraints={"norm.weight": (Replicate(),)}, param_fraction=0.6, **SPLIT_WORK)
    x = torch.randn(1, 7, 16)
    for net in (model, twin):
        net(x).backward()
        torch.optim.SGD(net.parameters(), lr=1).step()
    close(dict(model.full_state_dict()), dict(twin.state_dict()))


@pytest.mark.parametrize("size", [8, 11])
@on_ranks(2)
def test_only_the_global_padding_row_has_no_gradient(mesh, size):
    twin = nn.Embedding(size, 5, padding_idx=1)
    nn.init.normal_(twin.weight)
    model = parallelize(twin, mesh, constraints={"weight": (Shard(0),)}, cost_model=random_costs(1))
    train_both(mesh, model, twin, torch.arange(2 * size).remainder(size).view(2, size))


@on_ranks(2)
def test_a_tied_weight_counts_its_gradient_once(mesh):
    twin = Net(lambda m, ids: m.head(m.table(ids).tanh()), table=nn.Embedding(11, 8), head=nn.Linear(8, 11))
    twin.head.weight = twin.table.weight
    verify(twin, mesh, torch.randint(11, (4, 3)), constraints={"head.weight": (Shard(0),)})


@on_ranks(2)
def test_forward_without_backward_leaves_nothing_behind(mesh):
    twin = Net(lambda m, x: (m.unused(x), m.net(x))[1], net=mlp(), unused=mlp())
    model, x = parallelize(twin, mesh, param_fraction=0.5, reshard_after_forward=False), torch.randn(2, 8)
    model(x)
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(weakref.ref(t)) or t, lambda t: t)
    with Watch() as watch, hooks:
        for _ in range(3):
            model(x.clone())
    gc.collect()
    assert watch.waits == len(watch.collectives) > 0
    assert saved and not any(reference() is not None for reference in saved)


@pytest.mark.parametrize("seed", [1, 3])
@on_ranks(2)
def test_collectives_do_not_depend_on_strides(mesh, seed):
    def forward(m, x):
        y = m.second(m.first(x).contiguous(memory_format=torch.channels_last).tanh())
        return y.permute(0, 2, 3, 1) @ m.w, y.mean(0).mT

    twin = Net(forward, first=nn.Conv2d(2, 4, 3), second=nn.Conv2d(4, 6, 2), w=nn.Parameter(torch.randn(4, 6).T))
    x = torch.randn(4, 2, 7, 7).contiguous(memory_format=torch.channels_last)
    verify(twin.to(memory_format=torch.channels_last), mesh, x, param_fraction=0.5, cost_model=random_costs(seed))


def collectives_in_order(mesh, warm):
    if warm and mesh.get_local_rank():
        autoshard.make_plan(mlp(), (2,), (torch.randn(2, 8),))
    torch.manual_seed(0)
    twin = Net(lambda m, x: sum(net(x) for net in m.nets), nets=nn.ModuleList(mlp() for _ in range(3)))
    model, x = parallelize(twin, mesh, param_fraction=0.75, passes=()), torch.randn(4, 8)
    train_both(mesh, model, twin, x)
    with Watch() as watch:
        model(rows(mesh, x)).sum().backward()
    return watch.collectives, hash("autoshard")


def test_ranks_with_other_hash_seeds_and_warmth_run_one_order_of_collectives(ranks):
    (first, first_hash), (second, second_hash) = ranks.run(collectives_in_order, (2,), warm=True)
    assert first == second and first
    if first_hash == second_hash:
        pytest.skip("PYTHONHASHSEED is set, so the ranks hash alike.")


@pytest.mark.parametrize("dtype", [torch.int16, torch.uint32, torch.float8_e4m3fn, torch.complex64], ids=str)
@on_ranks(2)
def test_weights_of_dtypes_that_backends_do_not_know_are_gathered(mesh, dtype):
    frozen = nn.Parameter(torch.randint(9, (8, 8)).to(dtype), requires_grad=False)
    twin = Net(lambda m, x: ((x * m.w).to(torch.cfloat) @ m.frozen.to(torch.cfloat)).abs(), w=weight(8), frozen=frozen)
    options = {"constraints": {"frozen": (Shard(0),)}, "cost_model": FreeLinks.preset("cpu")}
    plan = verify(twin, mesh, torch.randn(512, 8), **options)
    assert "frozen" in [cause.parameter for item in plan.collectives for cause in item.causes]
