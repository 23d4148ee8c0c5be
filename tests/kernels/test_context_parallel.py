"""Causal attention, split by position."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autoshard
from autoshard.kernels import attention
from tests.late import late_collectives
from tests.twins import FreeLinks, close, on_ranks, parallelize, picked, random_costs, step_both


class Attention(nn.Module):
    def __init__(self, heads=1, width=8, value_width=8):
        super().__init__()
        self.heads, self.q = heads, nn.Linear(8, heads * width)
        self.k, self.v, self.out = nn.Linear(8, width), nn.Linear(8, value_width), nn.Linear(heads * value_width, 8)

    def forward(self, x):
        q = self.q(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        y = F.scaled_dot_product_attention(q, self.k(x)[:, None], self.v(x)[:, None], is_causal=True, enable_gqa=True)
        return x + self.out(y.transpose(1, 2).flatten(2))


def train(model, twin, length):
    x = torch.randn(1, length, 8)
    ours, theirs = model(x), twin(x)
    close(ours, theirs)
    ours.sin().mean().backward()
    theirs.sin().mean().backward()
    step_both(model, twin)


def shared(twin, mesh, **options):
    return parallelize(twin, mesh, batch_axes=(), **{"cost_model": FreeLinks.preset("cpu"), **options})


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    ("shape", "backend"), [((2,), "eager"), ((3,), "eager"), ((2, 2), "eager"), ((2,), "inductor")]
)
@on_ranks()
def test_positions_are_split_in_turns_where_heads_run_out(mesh, backend):
    twin = nn.Sequential(Attention(), Attention())
    with late_collectives():
        model = shared(twin, mesh, backend=backend)
        train(model, twin, 48)
    assert model.plan.attention == ("sequence",) * mesh.ndim and "context parallel" in str(model.plan)
    blocks = [pick[1] for picks in picked(model, attention.FORWARD, blocks=True) for pick in picks]
    assert min(blocks) * mesh.size() == 24


@on_ranks(2)
def test_it_draws_no_random_number(mesh):
    model, x = shared(Attention(), mesh), torch.randn(1, 8, 8)
    model(x)
    before = torch.get_rng_state()
    model(x)
    assert model.plan.attention == ("sequence",) and torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("fields", [{"heads": 3}, {"heads": 3, "value_width": 4}])
@on_ranks(2)
def test_grouped_queries_and_the_kernel_of_plain_ops(mesh, fields):
    twin = Attention(**fields)
    model = shared(twin, mesh)
    train(model, twin, 16)
    assert model.plan.attention == ("sequence",)


@pytest.mark.parametrize("shape", [(2,), (3,)])
@on_ranks()
def test_lengths_that_change_and_do_not_divide(mesh):
    twin = Attention()
    model = shared(twin, mesh)
    for length in (12, 13, 11, 7, 4, 14):
        train(model, twin, length)
        assert model.plan.attention == ("sequence",)


@pytest.mark.slow
@on_ranks(2, 2)
def test_random_plans_reach_it(mesh):
    reached = set()
    for seed in range(6):
        twin = Attention(heads=2)
        model = shared(twin, mesh, cost_model=random_costs(seed))
        train(model, twin, 16)
        reached.add(model.plan.attention)
    assert any("sequence" in ways for ways in reached)


def test_a_long_sequence_is_balanced_within_a_tenth():
    with torch.device("meta"):
        model, x = Attention(width=128, value_width=128).bfloat16(), torch.empty(1, 2**17, 8, dtype=torch.bfloat16)
    one, eight = (
        autoshard.make_plan(model, (n,), x, batch_axes=(), cost_model=FreeLinks.preset("h100")) for n in (1, 8)
    )
    assert 1 < 8 * eight.times["compute"] / one.times["compute"] < 1.1
