"""Ranks that wait for each other: they stay in step or say where each one is, and never wait for ever."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

import autoshard
from autoshard.comm.mesh import MeshContext
from autoshard.comm.store_channel import StoreChannel
from tests.ranks import launch
from tests.twins import close, mlp, on_ranks, parallelize, place, refused, rows, step_both, train_both

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def sharded(twin, mesh, **options):
    return parallelize(twin, mesh, rows(mesh, torch.ones(4, 8)), param_fraction=0.5, **options)


def on_threads(size, body, server=None):
    """Run `body(channel, rank)` for each rank of one TCPStore, which is what torchrun gives a job."""
    server = server or dist.TCPStore("127.0.0.1", 0, is_master=True)

    def run(rank):
        return body(StoreChannel(dist.TCPStore("127.0.0.1", server.port), rank, size, lambda: 30.0), rank)

    with mock.patch.object(dist, "get_rank", lambda: 1), ThreadPoolExecutor(size) as threads:
        return list(threads.map(run, range(size))), server


def test_objects_of_any_size_pass_between_ranks():
    def body(channel, rank):
        for size in (0, 10, 9_000_000, 1):
            items = [bytes([other]) * size for other in range(3)]
            assert channel.gather(items[rank], "gather") == items
            assert channel.to_first(items[rank], "collect") == ([] if rank else items)
            assert channel.from_first(items[2 - rank], "tell") == items[2]
            assert channel.scatter(() if rank else items, "share") == items[rank]

    on_threads(3, body)


def test_ranks_of_uneven_speed_never_mix_up_rounds_and_the_store_does_not_grow():
    def body(channel, rank):
        for turn in range(rounds):
            time.sleep(0.002 * (turn % 5 == rank))
            items = [turn + (turn % 3 == 0 and other == turn % 5) for other in range(5)]
            assert channel.gather(items[rank], "a step") == items

    keys = []
    for rounds in (12, 120):  # noqa: B007
        keys.append(on_threads(5, body)[1].num_keys())
    assert keys[1] <= keys[0] + 1  # a rank that waits long makes the heartbeat's key


def test_a_restarted_job_is_not_disturbed_by_what_the_last_one_left_in_the_store():
    def dies_in_a_round(channel, rank):
        if rank:
            channel.store_barrier._store.add("round/0", 1)

    _, server = on_threads(3, dies_in_a_round)
    for rank in (0, 2):  # jobs in which the other ranks died before they joined
        with refused("Timed out .* to use the mesh"):
            StoreChannel(server, rank, 3, lambda: 0.05)
    assert on_threads(3, lambda channel, rank: channel.gather(rank, "a step"), server)[0] == [[0, 1, 2]] * 3


@on_ranks(2)
def test_ranks_that_disagree_on_no_sync_are_told(mesh):
    twin, x = mlp(), torch.randn(4096, 8)
    model = parallelize(twin, mesh, constraints={"0.weight": (Shard(0),)})
    train_both(mesh, model, twin, x)
    with refused("out of step.*no_sync"), model.no_sync() if place(mesh) else contextlib.nullcontext():
        model(rows(mesh, x)).sum().backward()
    train_both(mesh, model, twin, x)


@on_ranks(2)
def test_a_skipped_backward_stops_both_ranks_and_training_can_go_on(mesh):
    twin, x = mlp(), torch.randn(4096, 8)
    model = sharded(twin, mesh)
    train_both(mesh, model, twin, x)
    loss = model(rows(mesh, x)).sum()
    with refused("out of step: rank 0 is in backward at .*, and rank 1 is in a call of the model"):
        model(rows(mesh, x)) if place(mesh) else loss.backward()
    train_both(mesh, model, twin, x)


@pytest.mark.parametrize("call", ["clip", "gather", "save"])
@on_ranks(2)
def test_a_call_that_only_one_rank_makes_is_named(mesh, call, tmp_path):
    twin, x = mlp(), torch.randn(4, 8)
    model = sharded(twin, mesh)
    calls = {
        "clip": (lambda: model.clip_grad_norm_(1.0), "clip_grad_norm_"),
        "gather": (model.full_state_dict, "state dict"),
        "save": (lambda: autoshard.save(tmp_path / "checkpoint", model), "autoshard.save"),
    }
    function, name = calls[call]
    with refused(f"out of step: rank 0 is in .*{name}"):
        model(rows(mesh, x)) if place(mesh) else function()
    train_both(mesh, model, twin, x)


@on_ranks(2)
def test_backward_passes_of_different_calls_are_told_apart(mesh):
    twin, x = mlp(), torch.randn(4096, 8)
    model = sharded(twin, mesh)
    losses = [model(rows(mesh, x)).sum(), model(rows(mesh, x[:2048])).sum()]
    with refused("backward for different calls"):
        losses[place(mesh)].backward()


@on_ranks(2)
def test_ctrl_c_ends_a_wait_and_the_ranks_can_still_meet(mesh):
    twin, x = mlp(), torch.randn(4, 8)
    model = sharded(twin, mesh)
    if place(mesh) == 0:
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            model(rows(mesh, x))
        signal.signal(signal.SIGINT, previous)
    dist.barrier(mesh.get_group())
    train_both(mesh, model, twin, x)


@on_ranks(2)
def test_a_stored_plan_for_the_socket_transport_applies(mesh):
    twin, x = mlp(), torch.randn(1024, 8)
    plan = autoshard.Plan.load(Path(__file__).parents[1] / "data" / "plan-v1-sockets.json")
    model = parallelize(twin, mesh, plan=plan)
    train_both(mesh, model, twin, x)
    assert model.plan.placements == plan.placements


@on_ranks(2, 2)
def test_no_process_group_is_made_to_keep_ranks_in_step(mesh):
    with mock.patch("autoshard._torch.distributed._new_group", side_effect=AssertionError):
        comm = MeshContext(mesh, "a test")
        assert comm.gather(comm.rank) == [0, 1, 2, 3]
        twin = mlp()
        train_both(mesh, sharded(twin, mesh), twin, torch.randn(4, 8))


def two_threads(mesh):
    """Each rank starts the threads in another order."""

    def train(index):
        time.sleep(0.3 * ((index + place(mesh)) % 2))
        models[index](rows(mesh, x)).sin().mean().backward()

    twins, x = [mlp(), mlp()], torch.randn(4, 8)
    meshes = [DeviceMesh.from_group(dist.new_group(), "cpu") for _ in twins]
    models = [sharded(twin, own) for twin, own in zip(twins, meshes, strict=True)]
    for model, twin in zip(models, twins, strict=True):
        train_both(mesh, model, twin, x)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(train, range(2)))
    for model, twin in zip(models, twins, strict=True):
        twin(x).sin().mean().backward()
        step_both(model, twin)


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_first_model_and_its_world_can_be_freed(tmp_path):
    env = os.environ | LOOPBACK
    jobs = [subprocess.Popen([sys.executable, "-c", RESTART, tmp_path / "store", rank], env=env) for rank in "01"]
    try:
        assert [job.wait(120) for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.kill()


def desert(mesh):
    def slow_backend(module, inputs):
        time.sleep(5 * place(mesh))
        return module

    model = autoshard.auto_parallelize(nn.Linear(8, 8), mesh, backend=slow_backend)
    with torch.no_grad():
        model(x := torch.ones(2, 8))  # compiling may outlast the timeout
        if place(mesh):
            time.sleep(5)
        else:
            with refused("Timed out after 3 s in a call of the model at .*, waiting for rank 1"):
                model(x)
        close(model.full_state_dict()["weight"].shape, (8, 8))
        if place(mesh):
            os._exit(0)
        with refused("Rank 1 of the mesh has exited"):
            model(x)
    return "told"


def test_only_compiling_outlasts_the_timeout_and_a_rank_that_stalls_or_dies_is_named():
    assert launch(desert, (2,), group_timeout=3, may_die=[1]) == ["told", None]
