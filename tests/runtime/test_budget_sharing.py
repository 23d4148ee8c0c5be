"""The budget holds with gradients from earlier calls, and with other models on the device."""

import gc
import weakref
from unittest import mock

import torch
from torch import nn

import autoshard
from autoshard.runtime import device_share
from tests.twins import close, mlp, on_ranks, parallelize, rows, step_both


def stack():
    return nn.Sequential(*[mlp(64, 128) for _ in range(4)])


@on_ranks(2)
def test_accumulating_by_hand_plans_for_the_earlier_gradients(mesh):
    twin, x = stack(), torch.randn(1024, 64)
    options = {"optimizer": "sgd", "param_fraction": 0.55}
    budget = parallelize(twin, mesh, rows(mesh, x), **options).plan.peak_memory
    for _ in range(2):  # until it has no room for more gradients
        budget = parallelize(twin, mesh, rows(mesh, x), memory_budget=budget, **options).plan.peak_memory + 4096
    told = parallelize(twin, mesh, rows(mesh, x), memory_budget=budget, accumulation=True, **options).plan
    parallel = parallelize(twin, mesh, rows(mesh, x), memory_budget=budget, **options)
    before = parallel.plan
    for _ in range(3):
        parallel(rows(mesh, x)).sin().mean().backward()
        twin(x).sin().mean().backward()
    assert parallel.plan is not before and parallel.plan.memory["gradients"] > before.memory["gradients"]
    assert parallel.plan.peak_memory <= budget and parallel.plan.memory == told.memory
    step_both(parallel, twin)


@on_ranks(2)
@mock.patch.object(device_share, "_shares", weakref.WeakSet())  # without the models of earlier tests
def test_two_models_share_the_default_budget(mesh):
    twin, x = stack(), torch.randn(1024, 64)
    alone = parallelize(twin, mesh, rows(mesh, x)).plan.peak_memory
    costs = autoshard.CostModel.preset("cpu", device_memory=int(2 * 1.7 * alone / 0.9))  # for two ranks
    gc.collect()
    models = [parallelize(twin, mesh, cost_model=costs) for _ in range(2)]
    for model in models * 2:
        close(output := model(rows(mesh, x)), rows(mesh, twin(x)))
        output.sum().backward()
        model.zero_grad()
    assert sum(model.plan.peak_memory for model in models) <= 1.7 * alone
