"""The harness itself: a failure that it swallowed would pass every other test."""

import os

import pytest
import torch
import torch.distributed as dist

from tests.ranks import RankError, launch


def sum_of_ranks(mesh, scale=1):
    total = torch.tensor(dist.get_rank() * scale)
    for group in mesh.get_all_groups():
        dist.all_reduce(total, group=group)
    return mesh.mesh_dim_names, total.item()


def process_id(mesh):
    return os.getpid()


def fail_on(mesh, failing):
    if dist.get_rank() in failing:
        raise KeyError("on purpose")
    dist.barrier(mesh.get_group())


def outlive_a_peer(mesh):
    if dist.get_rank() == 1:
        os._exit(3)
    with pytest.raises(RuntimeError):
        dist.barrier(mesh.get_group())
    return "survived"


def wait_alone(mesh):
    if dist.get_rank() == 0:
        dist.barrier(mesh.get_group())


@pytest.mark.slow
def test_meshes_of_every_size_share_the_pool(ranks):
    assert ranks.run(sum_of_ranks, (2,), scale=10) == [(("dp",), 10)] * 2
    assert ranks.run(sum_of_ranks, (2, 2)) == [(("dp", "tp"), 6)] * 4
    assert ranks.run(sum_of_ranks, (1, 2, 1)) == [(("dp", "cp", "tp"), 1)] * 2


def test_only_a_one_sided_failure_restarts_the_pool(ranks):
    before = ranks.run(process_id, (2,))
    with pytest.raises(KeyError, match="in fail_on"):
        ranks.run(fail_on, (2,), (0, 1))
    assert ranks.run(process_id, (2,)) == before
    with pytest.raises(KeyError, match="On rank 1"):
        ranks.run(fail_on, (2,), (1,))
    assert ranks.run(process_id, (2,)) != before


def test_a_rank_may_be_allowed_to_die():
    assert launch(outlive_a_peer, (2,), group_timeout=20, may_die=(1,)) == ["survived", None]


def test_a_hang_shows_where_the_rank_waits():
    with pytest.raises(RankError, match=r"(?s)did not finish.*in wait_alone"):
        launch(wait_alone, (2,), timeout=3)
