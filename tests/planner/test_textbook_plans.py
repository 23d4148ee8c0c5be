"""The plans that people write by hand come out of the search, with the collectives that the textbooks count."""

import collections

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import autoshard
from autoshard.passes import overlap
from autoshard.planner import search


@pytest.fixture(autouse=True)
def no_baselines(monkeypatch):
    """They are candidates too, and would hide a poor search."""
    monkeypatch.setattr(search, "baseline_roles", lambda mesh: {})


def plan_mlp(width, rows, mesh, blocks=2, **options):
    """Returns the plan, and how often each (phase, kind, axes) of collective occurs."""
    with torch.device("meta"):
        layers = [
            (nn.Linear(width, 4 * width, False), nn.ReLU(), nn.Linear(4 * width, width, False)) for _ in range(blocks)
        ]
        model, x = nn.Sequential(*(nn.Sequential(*block) for block in layers)), torch.empty(rows, width)
    plan = autoshard.make_plan(model, mesh, (x,), passes=(), cost_model=autoshard.CostModel.preset("h100"), **options)
    return plan, collections.Counter((item.phase, item.kind, *item.axes) for item in plan.collectives)


def test_ddp_for_a_large_batch_and_small_weights():
    plan, counts = plan_mlp(128, 65536, (8,))
    assert set(plan.placements.values()) == {(Replicate(),)}
    assert counts == {("backward", "all_reduce", "dp"): 4}


def test_fsdp_when_little_may_be_stored():
    plan, counts = plan_mlp(128, 65536, (8,), param_fraction=1 / 8, reshard_after_forward=True)
    assert all(placement.is_shard() for (placement,) in plan.placements.values())
    # The first weight is not needed in backward, since the input wants no gradient.
    assert counts == {
        ("forward", "all_gather", "dp"): 4,
        ("backward", "all_gather", "dp"): 3,
        ("backward", "reduce_scatter", "dp"): 4,
    }


def test_hybrid_sharding_when_a_node_can_hold_the_weights():
    constraints = {"*": (Replicate(), Shard(0))}
    _, counts = plan_mlp(128, 65536, (2, 8), constraints=constraints, reshard_after_forward=False)
    assert counts == {
        ("forward", "all_gather", "tp"): 4,
        ("backward", "reduce_scatter", "tp"): 4,
        ("backward", "all_reduce", "dp"): 4,
    }


def test_column_then_row_for_large_weights_and_few_rows():
    plan, counts = plan_mlp(8192, 16, (8,), batch_axes=())
    assert list(plan.placements.values()) == [(Shard(0),), (Shard(1),)] * 2
    assert counts == {("forward", "all_reduce", "dp"): 2, ("backward", "all_reduce", "dp"): 1}


def test_a_weights_second_hop_does_not_queue_behind_the_next_blocks_weights(monkeypatch):
    def waiting():
        options = {"param_fraction": 1 / 256, "reshard_after_forward": True}
        with torch.device("meta"):
            model = nn.Sequential(*(nn.Sequential(nn.Linear(8192, 28672), nn.Linear(28672, 8192)) for _ in range(6)))
            x = torch.empty(1, 8192, 8192, dtype=torch.bfloat16)
        plan = autoshard.make_plan(model.bfloat16(), (32, 8), (x,), passes=("reorder",), **options)
        return plan.times["exposed communication"]

    prompt = waiting()
    monkeypatch.setattr(overlap._WaitSinker, "continue_gathers", lambda self: None)
    assert prompt < 0.9 * waiting(), (prompt, waiting())
