"""Branches on a uniform draw are followed where they can go only one way, and refused elsewhere."""

import pytest
import torch
from torch import nn

import autoshard
from tests.twins import Net, mlp, on_ranks, parallelize, refused, train_both


def skipping(skips):
    def forward(m, x):
        return m.first(x) if skips(m) else m.second(m.first(x))

    return Net(forward, first=mlp(), second=mlp(), chance=0.0)


def plan(skips):
    return autoshard.make_plan(skipping(skips), (2,), (torch.randn(2, 8),))


def shifted(through):
    def skips(m):
        draw = torch.rand([])
        through(draw).sub_(0.5)
        return draw < 0

    return skips


CERTAIN = {
    "below 0": (lambda m: torch.rand([]) < 0.0, False),
    "at most 0": (lambda m: torch.le(torch.rand(1), 0), False),
    "above 0": (lambda m: torch.rand([]) > 0, True),
    "below 1": (lambda m: torch.rand_like(torch.ones(1)).lt(1).item(), True),
    "reflected": (lambda m: m.chance > torch.rand([]), False),
    "at least 1.5": (lambda m: torch.rand([]) >= 1.5, False),
    "a number below 0": (lambda m: torch.rand(1).item() < 0.0, False),
    "a number below 1": (lambda m: torch.rand(1).item() < 1.0, True),
}
UNCERTAIN = {
    "a chance": lambda m: torch.rand([]) < 0.1,
    "a number": lambda m: torch.rand([]).item() < 0.1,
    "normal": lambda m: torch.randn([]) < 0,
    "a tensor as the limit": lambda m: torch.rand([]) < torch.rand([]),
    "changed": shifted(lambda draw: draw),
    "changed through a view": shifted(lambda draw: draw.view(1)),
    "changed through data": shifted(lambda draw: draw.data),
    "the outcome changed": lambda m: (torch.rand([]) < 0).logical_not_(),
}


@pytest.mark.parametrize("name", CERTAIN)
def test_a_certain_branch_gives_the_graph_of_its_outcome(name):
    skips, outcome = CERTAIN[name]
    assert plan(skips).decisions.fingerprint == plan(lambda m: outcome).decisions.fingerprint


@pytest.mark.parametrize("name", UNCERTAIN)
def test_any_other_branch_is_refused(name):
    with refused(r"data-dependent control flow at .*test_layerdrop.py.*layerdrop"):
        plan(UNCERTAIN[name])


@on_ranks(2)
def test_a_new_probability_is_traced_again(mesh):
    twin = nn.Sequential(skipping(lambda m: torch.rand([]) < m.chance))
    model = parallelize(twin, mesh, param_fraction=0.55)
    train_both(mesh, model, twin, torch.randn(4, 8))
    for each in (*model.modules(), *twin.modules()):
        each.chance = 1.0
    train_both(mesh, model, twin, torch.randn(4, 8))
