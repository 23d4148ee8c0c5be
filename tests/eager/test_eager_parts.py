"""Under join_batches=False, what cannot be traced runs eagerly, and the rest is compiled."""

import random
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn
from torch import nn
from torch.utils.checkpoint import checkpoint

import autoshard
from tests.jobs import tiny_llama
from tests.twins import (
    Net,
    beside_ddp,
    close,
    mlp,
    on_ranks,
    parallelize,
    place,
    random_costs,
    refused,
    step_both,
    train_like_ddp,
    warned,
    weight,
)  # fmt: skip


class Experts(nn.Module):
    """A rank skips those that none of its rows chose."""

    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(8, 6), nn.ModuleList(mlp() for _ in range(6))

    def forward(self, x):
        weights, chosen = self.gate(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            (rows,) = torch.where(chosen == index)
            if len(rows):
                out = out.index_add(0, rows, expert(x[rows]) * weights[rows, None])
        return out


def between(middle):
    return Net(lambda s, x: s.net(x), net=nn.Sequential(mlp(), middle, mlp()))


def vectors(n):
    return {"x": 3 * torch.randn(n + 1, 8)}


OBSTACLES = {
    "branch": lambda s, x: s.a(x) if x.sum() > 0 else s.b(x),
    "order": lambda s, x: s.a(s.b(x)) if len(x) % 2 and x.abs().sum() > 0 else s.b(s.a(x)),
    "nonzero": lambda s, x: x + s.a(x[(x[:, 0] > 0).nonzero()[:, 0]]).sum() * s.w[0],
    "tolist": lambda s, x: s.a(x) @ s.w.T[:, torch.rand(8, generator=torch.Generator()).argsort().tolist()],
    "while": lambda s, x: _repeat(s.a, x, int(x.abs().sum()) % 3) + s.w[0],
    "checkpoint": lambda s, x: checkpoint(lambda y: s.a(y @ s.w * y.max().item()), x, use_reentrant=False),
    "reentrant": lambda s, x: checkpoint(lambda y: s.a(y * y.max().item()), x, use_reentrant=True),
    "random": lambda s, x: s.a(x) * random.Random(len(x)).random() * float(s.w.detach().norm()),
}


def _repeat(module, x, times):
    for _ in range(times):
        x = module(x)
    return x


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("name", [name for name in OBSTACLES if name != "reentrant"])
@on_ranks(2)
def test_an_obstacle(mesh, name):
    parallel, ddp = beside_ddp(between(Net(OBSTACLES[name], a=mlp(), b=mlp(), w=weight(8, 8))), mesh)
    with warned(mesh, "runs eagerly"):
        train_like_ddp(mesh, parallel, ddp, vectors, tolerance=1e-4)
    assert {part.module for part in parallel.plan.eager} == {"net.1"}


@on_ranks(2)
def test_a_reentrant_checkpoint_around_an_obstacle(mesh):
    model = between(Net(OBSTACLES["reentrant"], a=mlp()))
    parallel = beside_ddp(model, mesh)[0]
    ddp = nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group())
    train_like_ddp(mesh, parallel, ddp, vectors)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("shape", [(2,), (3,), (2, 2)])
@on_ranks()
def test_ranks_skip_other_experts(mesh):
    parallel, ddp = beside_ddp(between(Experts()), mesh, cost_model=random_costs(1))
    train_like_ddp(mesh, parallel, ddp, vectors)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "options", [{"dtensor_params": True}, {"reshard_after_forward": True}, {"param_fraction": None}], ids=str
)
@on_ranks(2)
def test_other_options(mesh, options):
    train_like_ddp(mesh, *beside_ddp(between(Experts()), mesh, **options), vectors)


@on_ranks(2)
def test_the_smallest_part_is_named_once_and_the_rest_is_compiled(mesh):
    graphs = []
    parallel, ddp = beside_ddp(between(Experts()), mesh, backend=lambda graph, inputs: graphs.append(graph) or graph)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train_like_ddp(mesh, parallel, ddp, vectors)
    (part,) = parallel.plan.eager
    assert part.module == "net.1" and "test_eager_parts.py:" in part.source and part.time > 0
    assert parallel.plan.eager_share == 0 and any("tanh" in graph.code for graph in graphs)
    messages = [str(item.message) for item in caught if item.category is autoshard.AutoshardWarning]
    assert len(messages) == (not place(mesh)) and all("net.1" in text and part.source in text for text in messages)
    assert "net.1" in str(parallel.plan) and part.source.rpartition("/")[2] in str(parallel.plan)
    with refused("module by module"):
        parallel.graphs()


@on_ranks(2)
def test_a_plan_with_eager_parts_is_saved_shown_and_applied(mesh, tmp_path):
    model, path = between(Experts()), tmp_path / f"{place(mesh)}.json"
    parallel, ddp = beside_ddp(model, mesh)
    train_like_ddp(mesh, parallel, ddp, vectors, steps=1)
    parallel.plan.save(path)
    loaded = autoshard.Plan.load(path)
    assert loaded.eager == parallel.plan.eager and "net.1" in loaded.explain("net.1.gate.weight").__str__()
    loaded.to_html(path.with_suffix(".html"))
    assert "net.1" in path.with_suffix(".html").read_text()
    again, ddp = beside_ddp(model, mesh, plan=loaded, param_fraction=None)
    train_like_ddp(mesh, again, ddp, vectors, steps=1)
    assert again.plan.placements == loaded.placements


@on_ranks(2)
def test_the_models_own_collectives(mesh):
    group = mesh.get_group()

    def forward(s, x):
        total = x.detach().sum()
        dist.all_reduce(total, group=group)
        mine = s.left(x) if dist.get_rank() else s.left(s.extra(x))
        return mine @ s.right(torch.distributed.nn.all_reduce(mine, group=group)).T + total

    parallel, ddp = beside_ddp(Net(forward, left=mlp(), right=mlp(), extra=mlp()), mesh)
    train_like_ddp(mesh, parallel, ddp, lambda n: {"x": torch.randn(3, 8)})


@on_ranks(2)
def test_a_hook_runs_on_every_call(mesh):
    parallel, ddp = beside_ddp(between(mlp()), mesh)
    kept = [], []
    for model, seen in zip((parallel, ddp.module), kept, strict=True):
        model.net[1][0].register_forward_hook(lambda module, args, out, seen=seen: seen.append(out.mean().item()))
        model.net[2].register_full_backward_hook(lambda module, ins, outs, seen=seen: seen.append(ins[0].sum().item()))
    train_like_ddp(mesh, parallel, ddp, vectors)
    assert len(kept[0]) == 6
    close(*map(torch.tensor, kept))


@on_ranks(2)
def test_layerdrop_by_pythons_generator(mesh):
    def forward(s, x):
        for layer in s.layers:
            x = layer(x) if random.random() < 0.7 else x
        return s.head(x)

    parallel, ddp = beside_ddp(Net(forward, layers=nn.ModuleList(mlp() for _ in range(4)), head=mlp()), mesh)
    for step in range(3):
        x = torch.randn(3, 8)
        for model in (parallel, ddp):
            random.seed(step + 10 * place(mesh))
            model(x).sum().backward()
        step_both(parallel, ddp.module, 1e-4)


@on_ranks(2)
def test_a_buffer_that_one_rank_has_tied_to_another(mesh):
    def forward(s, x):
        if x.sum() > 0:
            s.scale = s.first_scale
        return s.a(x) * s.scale * s.first_scale + s.shift

    model = Net(forward, a=mlp(), scale=torch.full((8,), 2.0), first_scale=torch.ones(8), shift=torch.ones(8))
    parallel, x = beside_ddp(model, mesh)[0], torch.full((2, 8), place(mesh) - 0.5)
    for _ in range(2):
        output = parallel(x)
        close(output, model(x))
        output.sum().backward()
        parallel.shift += place(mesh)  # which the first rank's replaces


@on_ranks(2)
def test_parameters_that_are_frozen_for_a_call_between_forward_and_backward(mesh):
    parallel, ddp = beside_ddp(between(Experts()), mesh)
    x = vectors(1 + place(mesh))["x"]
    for model, inner in ((parallel, parallel), (ddp, ddp.module)):
        loss = model(x).sum()
        with torch.no_grad():
            inner.requires_grad_(False)(x)
        inner.requires_grad_(True)
        loss.backward()
    step_both(parallel, ddp.module, 1e-4)


@on_ranks(2)
def test_a_part_that_returns_numbers_from_a_tensors_values(mesh):
    gate = Net(lambda s, x: (s.a(x), (x > 0).sum(1).tolist()), a=mlp())
    parallel, ddp = beside_ddp(between(Net(lambda s, x: (y := s.gate(x))[0] * max(1, *y[1]), gate=gate)), mesh)
    train_like_ddp(mesh, parallel, ddp, vectors, steps=2, tolerance=1e-4)


@on_ranks(2)
def test_the_states_that_transformers_collects_through_hooks(mesh):
    def forward(s, ids):
        states = s.llama(ids[:, : int(ids.max()) + 2], output_hidden_states=True).hidden_states
        return sum(state * weight for weight, state in enumerate(states, 1))

    parallel, ddp = beside_ddp(Net(forward, llama=tiny_llama(num_hidden_layers=2, use_cache=False).model), mesh)
    train_like_ddp(mesh, parallel, ddp, lambda n: {"ids": torch.full((2, 6), 2)}, steps=2, tolerance=1e-4)


@on_ranks(2)
def test_submodules_can_be_called_on_all_ranks(mesh):
    model = between(mlp())
    parallel, x = beside_ddp(model, mesh)[0], torch.randn(2 + place(mesh), 8)
    parallel(x)
    close(parallel.net[1](x), model.net[1](x))
    with torch.no_grad():
        close(parallel.net[2](x), model.net[2](x))


@on_ranks(2)
def test_a_rank_that_fails_takes_the_others_along_and_training_goes_on(mesh):
    def forward(s, x):
        if x.isnan().any():
            raise ValueError("bad sample")
        return s.a(x)

    parallel, ddp = beside_ddp(between(Net(forward, a=mlp())), mesh)
    train_like_ddp(mesh, parallel, ddp, vectors, steps=1)
    with pytest.raises(ValueError if place(mesh) else autoshard.AutoshardError, match="bad sample"):
        parallel(torch.full((2, 8), torch.nan if place(mesh) else 0.0))
    train_like_ddp(mesh, parallel, ddp, vectors, steps=1)


@on_ranks(2)
def test_a_tight_budget_regathers_and_recomputes(mesh):
    blocks = nn.Sequential(*(mlp(32, 64) for _ in range(12)))
    model = Net(lambda s, x: s.net(x * x.max().item()), net=blocks)
    whole = sum(p.nbytes for p in model.parameters())
    parallel, ddp = beside_ddp(model, mesh, memory_budget=2 * whole, optimizer="sgd")
    train_like_ddp(mesh, parallel, ddp, lambda n: {"x": torch.randn(60 + n, 32)}, steps=2, tolerance=1e-4)
    plan = parallel.plan
    assert plan.memory["gathered weights"] < whole / 2 and any(span.recomputed for span in plan.spans)
    with pytest.raises(autoshard.MemoryBudgetError):
        beside_ddp(model, mesh, memory_budget=whole // 2, optimizer="sgd")[0](torch.randn(2, 32))


@on_ranks(2)
def test_joined_batches_offer_the_option(mesh):
    with refused("(?s)if len.rows.*join_batches=False"):
        parallelize(between(Experts()), mesh)(torch.randn(2, 8))
