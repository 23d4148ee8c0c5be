"""join_batches=False for models that can be traced: each rank computes on its own inputs, with DDP's results."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import autoshard
from tests.jobs import tiny_llama
from tests.twins import (
    FreeLinks,
    Net,
    beside_ddp,
    close,
    gather,
    mlp,
    on_ranks,
    parallelize,
    place,
    quiet,
    random_costs,
    refused,
    step_both,
    train_like_ddp,
)  # fmt: skip


def tokens(n):
    ids = torch.randint(33, (n, 4 + 3 * n))
    return {"input_ids": ids, "labels": ids}


def vectors(n):
    return {"x": torch.randn(n + 1, 8)}


def stack(blocks=3):
    return Net(lambda s, x: s.net(x), net=nn.Sequential(*(mlp() for _ in range(blocks))))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("shape", [(2,), (3,)])
@on_ranks()
def test_rows_and_lengths_differ_and_one_rank_has_one_row(mesh):
    parallel, ddp = beside_ddp(tiny_llama(num_hidden_layers=2, use_cache=False), mesh)
    with quiet():
        train_like_ddp(mesh, parallel, ddp, tokens)
    assert parallel.plan.eager == [] and not parallel.plan.join_batches


@on_ranks(2)
def test_lengths_that_differ_share_one_program(mesh):
    parallel, ddp = beside_ddp(stack(), mesh)
    train_like_ddp(mesh, parallel, ddp, vectors, steps=4)
    assert parallel._engine.builder.traces == 1
    assert "all_gather" in parallel.graphs()[0].code


@pytest.mark.parametrize("seed", [1, 2, 3])
@on_ranks(2, 2)
def test_the_other_axis_shares_the_work(mesh, seed):
    parallel, ddp = beside_ddp(stack(), mesh, cost_model=random_costs(seed))
    train_like_ddp(mesh, parallel, ddp, vectors)


@on_ranks(2, 2)
def test_tensor_parallelism_is_found_on_the_other_axis(mesh):
    parallel, ddp = beside_ddp(stack(), mesh, cost_model=FreeLinks.preset("cpu"))
    train_like_ddp(mesh, parallel, ddp, vectors)
    alone = autoshard.make_plan(stack(), (1,), (torch.randn(2, 8),), cost_model=FreeLinks.preset("cpu"))
    assert parallel.plan.times["compute"] < 0.9 * alone.times["compute"] * 3 / 2


@on_ranks(2)
def test_rows_interact_within_a_rank_only(mesh):
    def forward(s, x):
        y = s.norm(s.net(x))
        return F.cross_entropy(y @ y.flip(0).T, torch.arange(len(x)))

    parallel, ddp = beside_ddp(Net(forward, net=mlp(), norm=nn.BatchNorm1d(8)), mesh)
    for step in range(3):
        torch.manual_seed(step + 10 * place(mesh))
        x = torch.randn(6, 8)
        for model in (parallel, ddp):
            model(x).backward()
        close(parallel.norm.running_mean, ddp.module.norm.running_mean)
        for model in (parallel, ddp):
            torch.optim.SGD(model.parameters(), 0.1).step()
            model.zero_grad()
    close(parallel.eval()(x), ddp.eval()(x), 1e-4)


@pytest.mark.parametrize("options", [{}, {"param_fraction": 1.0}, {"dtensor_params": True}], ids=str)
@on_ranks(2)
def test_accumulation_and_clipping(mesh, options):
    parallel, ddp = beside_ddp(stack(), mesh, **options)
    torch.manual_seed(place(mesh))
    for index, rows in enumerate((2 + place(mesh), 1 + 3 * place(mesh), 5)):  # the second runs module by module
        x = torch.randn(rows, 8)
        for model in (parallel, ddp):
            with model.no_sync() if index < 2 else contextlib.nullcontext():
                model(x).square().sum().backward()
    close(parallel.clip_grad_norm_(0.5), nn.utils.clip_grad_norm_(ddp.parameters(), 0.5))
    step_both(parallel, ddp.module)


@on_ranks(2)
def test_an_input_gets_its_own_ranks_gradient(mesh):
    parallel, ddp = beside_ddp(stack(), mesh)
    for rows in (2 + place(mesh), 1 + place(mesh)):
        inputs = [torch.randn(rows, 8, requires_grad=True)]
        inputs.append(inputs[0].detach().requires_grad_())
        for model, x in zip((parallel, ddp), inputs, strict=True):
            model(x).sum().backward()
        close(inputs[0].grad, inputs[1].grad)


@on_ranks(2)
def test_ranks_may_pass_other_arguments(mesh):
    model = Net(lambda s, x, y=None, scale=1: s.a(x) * scale + (0 if y is None else s.b(y).sum()), a=mlp(), b=mlp())
    parallel, ddp = beside_ddp(model, mesh)

    def batch(n):
        return {"x": torch.randn(2, 8), "scale": n} | ({"y": torch.randn(3, 8)} if n == 1 else {})

    train_like_ddp(mesh, parallel, ddp, batch)


@on_ranks(2)
def test_a_rank_may_have_no_rows(mesh):
    parallel, ddp = beside_ddp(Net(lambda s, x: s.net(x).sum(), net=mlp()), mesh)
    train_like_ddp(mesh, parallel, ddp, lambda n: {"x": torch.randn(n - 1, 8)})


@on_ranks(2)
def test_ranks_draw_other_dropout_masks(mesh):
    parallel = parallelize(nn.Sequential(mlp(), nn.Dropout()), mesh, join_batches=False, param_fraction=0.6)
    first, second = gather(mesh, parallel(torch.ones(16, 8)) == 0)
    assert 0.3 < (first != second).float().mean() < 0.7


@on_ranks(2)
def test_mixed_precision(mesh):
    parallel, ddp = beside_ddp(stack(), mesh, mixed_precision=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    for rows in (2 + place(mesh), 1 + place(mesh)):
        x = torch.randn(rows, 8)
        output = parallel(x)
        assert output.dtype == torch.bfloat16
        output.float().mean().backward()
        ddp(x).mean().backward()
        step_both(parallel, ddp.module, 2e-3)


@on_ranks(2)
def test_the_budget_chooses_recomputation(mesh):
    model, x = stack(6), torch.randn(512 + 64 * place(mesh), 8)
    free = parallelize(model, mesh, x, join_batches=False).plan.peak_memory
    parallel, ddp = beside_ddp(model, mesh, memory_budget=int(0.7 * free), param_fraction=None)
    train_like_ddp(mesh, parallel, ddp, lambda n: {"x": x}, steps=1)
    assert parallel.plan.peak_memory <= 0.7 * free and any(span.recomputed for span in parallel.plan.spans)


@on_ranks(2)
def test_a_saved_plan_keeps_the_meaning(mesh, tmp_path):
    path = tmp_path / f"{place(mesh)}.json"
    autoshard.make_plan(stack(), (2,), (torch.randn(3, 8),), join_batches=False, param_fraction=0.6).save(path)
    model = stack()
    parallel = parallelize(model, mesh, plan=autoshard.Plan.load(path))
    train_like_ddp(mesh, parallel, beside_ddp(model, mesh)[1], lambda n: {"x": torch.randn(3, 8)})
    assert sum(p.to_local().numel() for p in parallel.parameters()) <= 0.6 * sum(p.numel() for p in model.parameters())


@on_ranks(2)
def test_verify_compares_with_ddp(mesh):
    options = {"join_batches": False, "backend": "eager", "param_fraction": 0.6}
    model = Net(lambda s, x: s.net(x - x.mean(0)).square().mean(), net=mlp())
    x = torch.randn(3 + place(mesh), 8) + place(mesh)
    assert not autoshard.verify(model, mesh, (x,), **options).join_batches

    def spoil(graph):
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
            node.target = torch.ops.aten.sigmoid.default

    with refused("DDP"):
        autoshard.verify(model, mesh, (x,), **options, passes=(spoil,))


@on_ranks(2)
def test_the_option_is_checked(mesh):
    with refused("join_batches"):
        parallelize(stack(), mesh, join_batches="no")
    with refused("models or options"):
        parallelize(stack(), mesh, join_batches=bool(place(mesh)))
