"""The sockets between CPU ranks on one host: right sums, no hangs, and gloo wherever they cannot serve."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import autoshard
from autoshard.runtime.team import Team
from ranks import launch
from twins import close, gather, mlp, on_ranks, parallelize, place, refused, rows, step_both, train_both

functional = torch.ops._c10d_functional
REDUCTIONS = {"sum": lambda t: t.sum(0, dtype=t.dtype), "max": lambda t: t.amax(0), "min": lambda t: t.amin(0)}


def connected(mesh):
    team = Team(mesh)
    team.connect()
    return team


def on_sockets(model):
    groups = {node.args[-1] for node in model.graphs()[0].graph.nodes if "all_gather" in str(node.target)}
    (answer,) = {"sockets" in name for name in groups}
    return answer


def sharded(twin, mesh):
    return parallelize(twin, mesh, rows(mesh, torch.ones(4, 8)), param_fraction=0.5)


@pytest.mark.parametrize("shape", [(2,), (3,), (2, 2)], ids=str)
@on_ranks()
def test_every_collective_on_every_group(mesh):
    team = connected(mesh)
    assert not team.steps_on_gloo
    cases = [(dtype, 5) for dtype in (torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.bool)]
    cases += [(torch.float32, part) for part in (0, 1, 300_001)]  # the last outgrows the scratch and the sockets
    for axes in sorted({(0,), (mesh.ndim - 1,), team.axes}):
        members, name = team._members(axes), team.step_group(axes)
        size, me = len(members), members.index(torch.distributed.get_rank())
        for dtype, part in cases:
            everyone = torch.randint(7, (mesh.size(), size, part)).to(dtype)[members]
            mine = everyone[me].flatten()
            assert torch.equal(functional.all_gather_into_tensor(mine, size, name), everyone.flatten())
            swapped = functional.all_to_all_single(mine, [part] * size, [part] * size, name)
            assert torch.equal(swapped, everyone[:, me].flatten())
            for op, reduce in REDUCTIONS.items():
                assert torch.equal(functional.reduce_scatter_tensor(mine, op, size, name), reduce(everyone)[me])
                assert torch.equal(functional.all_reduce(mine[1:], op, name), reduce(everyone).flatten()[1:])
            assert torch.equal(mine, everyone[me].flatten())


@pytest.mark.parametrize("count", [100, 100_003])
@on_ranks(4)
def test_an_all_reduce_gives_every_rank_the_same_bits(mesh, count):
    everyone = torch.randn(4, count) * 10.0 ** torch.randint(-4, 4, (4, count))
    total = functional.all_reduce(everyone[place(mesh)], "sum", connected(mesh).step_group((0,)))
    assert (gather(mesh, total) == total).all()
    close(total, everyone.sum(0), 1e-3)


@on_ranks(2)
def test_what_the_sockets_lack_goes_to_gloo(mesh):
    name, mine = connected(mesh).step_group((0,)), torch.full((2,), 3.0 + place(mesh))
    assert functional.wait_tensor(functional.all_reduce(mine, "product", name)).tolist() == [12, 12]
    assert functional.wait_tensor(functional.reduce_scatter_tensor(mine, "product", 2, name)).tolist() == [12]
    assert functional.wait_tensor(functional.broadcast(mine, 1, name)).tolist() == [4, 4]


@on_ranks(2)
def test_a_skipped_backward_stops_both_ranks_and_loses_nothing(mesh):
    twin, x = mlp(), torch.randn(4096, 8)
    model = sharded(twin, mesh)
    train_both(mesh, model, twin, x)
    loss = model(rows(mesh, x)).sum()
    with refused("out of step|exited or failed"):
        model(rows(mesh, x)) if place(mesh) else loss.backward()
    with refused("earlier error"):
        model(rows(mesh, x))
    close(dict(model.full_state_dict()), dict(twin.state_dict()))
    train_both(mesh, sharded(twin, mesh), twin, x)


@pytest.mark.parametrize("cause", ["asked", "no folder", "another host"])
@on_ranks(2)
def test_all_ranks_use_gloo_if_one_must(mesh, cause):
    obstacle = {
        "asked": mock.patch.dict(os.environ, AUTOSHARD_CPU_TRANSPORT="gloo"),
        "no folder": mock.patch.object(tempfile, "tempdir", "/no/such/folder"),
        "another host": mock.patch("socket.socket.connect", side_effect=FileNotFoundError),
    }[cause]
    team = connected(mesh)
    with refused("out of step|exited or failed"):  # so that the ranks have to meet again
        team.start_max([0] * (1 + place(mesh)))
    twin = mlp()
    with obstacle if place(mesh) else mock.patch.dict({}):
        model = sharded(twin, mesh)
    train_both(mesh, model, twin, torch.randn(4, 8))
    assert not on_sockets(model) and on_sockets(sharded(twin, mesh))


@on_ranks(2)
def test_an_unknown_transport_is_refused_on_every_rank(mesh):
    with mock.patch.dict(os.environ, {"AUTOSHARD_CPU_TRANSPORT": "tcp"} if place(mesh) else {}), refused("not 'tcp'"):
        parallelize(mlp(), mesh)


def two_threads(mesh):
    """Each rank starts the threads in another order."""

    def train(index):
        time.sleep(0.3 * ((index + place(mesh)) % 2))
        models[index](rows(mesh, x)).sin().mean().backward()

    twins, x = [mlp(), mlp()], torch.randn(4, 8)
    meshes = [DeviceMesh.from_group(torch.distributed.new_group(), "cpu") for _ in twins]
    models = [sharded(twin, own) for twin, own in zip(twins, meshes, strict=True)]
    for model, twin in zip(models, twins, strict=True):
        train_both(mesh, model, twin, x)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(train, range(2)))
    for model, twin in zip(models, twins, strict=True):
        twin(x).sin().mean().backward()
        step_both(model, twin)


def test_meshes_of_their_own_groups_may_be_used_from_two_threads():
    launch(two_threads, (2,))


@on_ranks(2)
def test_models_that_look_the_same_are_told_apart(mesh):
    twins, x = [mlp(), mlp()], torch.randn(4, 8)
    models = [sharded(twin, mesh) for twin in twins]
    with refused(r"model \d+ on the mesh"):
        models[place(mesh)](rows(mesh, x))
    train_both(mesh, models[0], twins[0], x)


RESTART = """
import gc, sys, weakref
import torch, torch.distributed as dist, torch._dynamo
from torch.distributed.device_mesh import init_device_mesh
import autoshard

def job(model):
    model = autoshard.auto_parallelize(model, init_device_mesh("cpu", (2,)), backend="eager", param_fraction=0.5)
    model(torch.ones(2, 8)).sum().backward()
    return weakref.ref(model.weight), weakref.ref(dist.group.WORLD)

for turn in "ab":
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}{turn}", rank=int(sys.argv[2]), world_size=2)
    held = job(torch.nn.Linear(8, 8))
    dist.destroy_process_group()
    gc.collect(), gc.collect()
    assert [reference() for reference in held] == [None, None]
"""


def test_the_first_model_and_its_world_can_be_freed(tmp_path):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    jobs = [subprocess.Popen([sys.executable, "-c", RESTART, tmp_path / "store", rank], env=env) for rank in "01"]
    try:
        assert [job.wait(120) for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.kill()


def desert(mesh, how):
    model = autoshard.auto_parallelize(nn.Linear(8, 8), mesh, torch.ones(2, 8), backend="eager")
    if place(mesh):
        return time.sleep(5) if how == "stalls" else os._exit(0)
    with refused("Timed out after 3 s" if how == "stalls" else "Rank 1 of the mesh has exited"):
        model(torch.ones(2, 8))
    return "told"


@pytest.mark.parametrize("how", ["stalls", "dies"])
def test_a_rank_that_does_not_come_is_named(how):
    assert launch(desert, (2,), how, group_timeout=3, may_die=[1]) == ["told", None]
