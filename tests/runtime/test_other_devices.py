"""Ops off the mesh's device are split too, and their tensors never enter a collective.

A trace tells "cpu:0" from "cpu", so it stands here for the host beside a mesh of GPUs.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autoshard
from autoshard.lower.local import is_comm
from tests.twins import Net, Watch, on_ranks, parallelize, random_costs, rows, train_both

HOST, MESH = torch.device("cpu", 0), torch.device("cpu")


def by_rows(m, x):
    h = m.first(x).to(HOST)
    return m.last((h.sin().cumsum(1) + torch.arange(len(h), device=HOST)[:, None]).to(MESH))


def across_rows(m, x):
    h = m.first(x).to(HOST)
    return m.last((h.flip(0) - h.mean(0) + h.square().mean()).to(MESH))


def with_weights(m, x):
    h = F.linear(x.to(HOST), m.first.weight.to(HOST), m.first.bias.to(HOST))
    return m.last(F.embedding((x[:, 0] > 0).long().to(HOST), m.first.weight.T.to(HOST)).add(h).to(MESH))


def returned(m, x):
    return m.last(m.first(x)).to(HOST).tanh()


def loss(m, x):
    return F.cross_entropy(m.last(m.first(x)).to(HOST), x.argmax(1).to(HOST))


MODELS = {each.__name__: each for each in (by_rows, across_rows, with_weights, returned, loss)}


def net(forward):
    return Net(forward, first=nn.Linear(8, 12), last=nn.Linear(12, 8))


@pytest.mark.quick_cases(5)
@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("name", MODELS)
@on_ranks(2, 2)
def test_any_plan_matches_and_sends_only_from_the_meshs_device(mesh, name, seed):
    twin = net(MODELS[name])
    model = parallelize(twin, mesh, **({"cost_model": random_costs(seed)} if seed else {"param_fraction": 0.3}))
    train_both(mesh, model, twin, torch.randn(8, 8))
    program = model._engine.latest.step.stage.program
    nodes = [*program.forward, *program.backward]
    assert any(value.device == HOST for node in nodes for value in node.results)
    assert all(node.operands[0].device == MESH for node in nodes if is_comm(node))
    for node in nodes:
        assert len({value.device for value in node.operands if value.ndim}) <= 1, node


@on_ranks(2)
def test_each_rank_works_on_its_own_rows(mesh):
    """On a GPU, a batch this small would be cheaper to gather than the gradients are to reduce."""
    x = rows(mesh, torch.randn(4000, 8))
    model = parallelize(net(by_rows), mesh, x, cost_model=autoshard.CostModel.preset("h100"))
    with Watch() as watch:
        model(x).sum().backward()
    assert (2000, 12) in watch.shapes and (4000, 12) not in watch.shapes
