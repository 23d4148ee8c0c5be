"""Muon orthogonalises each matrix once, on one rank."""

from unittest import mock

import pytest
import torch
from torch import nn

import autoshard
from autoshard._torch import optimizers
from tests.twins import Watch, close, gather, mlp, on_ranks, parallelize, random_costs, rows


def matrices(model):
    return [p for p in model.parameters() if p.ndim == 2]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(("shape", "seed"), [((2,), 0), ((2, 2), 1), ((2,), 3), ((2, 2), 2), ((3,), 1)])
@on_ranks()
def test_it_gives_torchs_step_under_any_layout(mesh, seed):
    twin = nn.Sequential(mlp(8, 12), mlp(8, 7), mlp(8, 12), mlp(8, 20))
    x = torch.randn(2 * mesh.size(), 8)
    parallel = parallelize(twin, mesh, rows(mesh, x), cost_model=random_costs(seed), param_fraction=0.7)
    ours, theirs = (torch.optim.Muon(matrices(model), 0.02) for model in (parallel, twin))
    for _ in range(2):
        for mine, other in zip(matrices(parallel), matrices(twin), strict=True):
            other.grad = torch.randn_like(other)
            mine.grad = other.grad.clone()
        with mock.patch.object(optimizers, "orthogonalise", wraps=optimizers.orthogonalise) as spy, Watch() as watch:
            ours.step()
        theirs.step()
    close(parallel.full_state_dict(), dict(twin.state_dict()), 1e-6)
    counts = gather(mesh, torch.tensor([spy.call_count]))
    assert counts.sum() == 8 and counts.min() > 0
    assert {kind for kind, _ in watch.collectives} == {"all_to_all"}


def test_the_plan_counts_each_optimizer_as_it_is():
    with torch.device("meta"):
        model, x = nn.Sequential(*[mlp(4096, 16384) for _ in range(2)]), torch.randn(8, 4096)
    built = torch.optim.Muon(matrices(model))
    plans = {
        name: autoshard.make_plan(model, (8,), x, optimizer=given, param_fraction=0.13)
        for name, given in (*((n, n) for n in ("adamw", "adamw-fused", "adamw-8bit", "muon")), ("built", built))
    }
    state = {name: plan.memory["optimizer state"] / plan.memory["parameters"] for name, plan in plans.items()}
    wanted = {"adamw": 2, "adamw-fused": 2, "adamw-8bit": 0.51, "muon": 1, "built": 1}
    assert state == pytest.approx(wanted, abs=0.01)
    assert plans["adamw-fused"].step_time < plans["adamw"].step_time < plans["muon"].step_time
    assert plans["adamw-fused"].peak_memory < plans["adamw"].peak_memory
