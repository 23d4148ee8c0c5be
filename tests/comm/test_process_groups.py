"""What autoshard asks of process groups, and what it learns from where their ranks run."""

import datetime
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from autoshard import CostModel
from autoshard._torch.distributed import private_group
from autoshard.comm.mesh import MeshContext
from autoshard.costs import hardware
from autoshard.costs.reserve import default_budget
from autoshard.costs.topology import Topology
from tests.ranks import launch
from tests.twins import mlp, on_ranks, parallelize, place, train_both

FAKE_WORLD = """
import sys
import torch, torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
import autoshard

dist.init_process_group("fake", store=FakeStore(), rank=int(sys.argv[1]), world_size=16)
mesh = dist.init_device_mesh("cpu", (2, 2, 4), mesh_dim_names=("a", "b", "c"))
with torch.device("meta"):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64, bias=False), torch.nn.Dropout())
model = autoshard.auto_parallelize(model, mesh, torch.ones(4, 64), backend="eager", param_fraction=1 / 16)
model(torch.ones(4, 64)).sum().backward()
model.clip_grad_norm_(1.0)
assert model.get_parameter("0.weight").grad.to_local().numel() == 64 * 64 // 16
dist.destroy_process_group()
"""


def test_any_rank_of_a_fake_world_plans_and_steps_alone():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", FAKE_WORLD, "5"], env=environment, check=True, timeout=300)


def with_a_private_group_on_one_rank(mesh):
    private = private_group([0], "gloo", "test", dist.default_pg_timeout) if dist.get_rank() == 0 else None
    later = dist.new_group([0, 1], datetime.timedelta(seconds=20), use_local_synchronization=True)
    dist.all_reduce(total := torch.ones(1), group=later)
    assert total == 2
    assert dist.distributed_c10d._world.pg_config_info  # the profiler reads this, which needs torch's tables to agree

    shared, closed = private_group([1, 0], "gloo", "test", dist.default_pg_timeout), []
    assert dist.get_process_group_ranks(shared) == [1, 0]
    with mock.patch.object(dist.ProcessGroup, "shutdown", lambda group: closed.append(group)):
        dist.destroy_process_group(later)
        assert closed == [later]
        dist.destroy_process_group()
    assert all(closed.count(group) == 1 for group in (private, shared) if group is not None)


def test_private_groups_leave_later_groups_alone_and_end_with_the_world():
    launch(with_a_private_group_on_one_rank, (2,))


@pytest.mark.slow
def in_a_world_without_cpus(mesh, folder):
    rank = dist.get_rank()
    dist.destroy_process_group()
    dist.init_process_group("cuda:gloo", store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2)
    mesh, twin = DeviceMesh.from_group(dist.new_group(backend="gloo"), "cpu"), mlp()
    train_both(mesh, parallelize(twin, mesh, param_fraction=0.5), twin, torch.randn(4, 8))


@pytest.mark.slow
def test_a_cpu_mesh_works_in_a_world_that_serves_only_gpus(tmp_path):
    launch(in_a_world_without_cpus, (2,), tmp_path)


def test_ranks_share_a_gpu_only_if_its_uuid_is_the_same():
    own = Topology.of((0, 1, 2, 3), [("host", f"uuid {rank}") for rank in range(4)], "nccl")
    shared = Topology.of((0, 1, 2, 3), [("host", f"uuid {rank // 2}") for rank in range(4)], "gloo")
    assert (own.ranks_per_device, shared.ranks_per_device) == (1, 2)
    h100 = CostModel.preset("h100")
    assert default_budget(h100, (4,), 1) == 2 * default_budget(h100, (4,), 2) == 0.9 * h100.device_memory


@pytest.mark.parametrize(
    ("preset", "name", "reported_gib"),
    [
        ("a100", "NVIDIA A100-SXM4-80GB", 79.14),
        ("h100", "NVIDIA H100 80GB HBM3", 79.11),
        ("h200", "NVIDIA H200", 139.72),
        ("b200", "NVIDIA B200", 178.35),
    ],
)
def test_a_presets_budget_fits_the_real_card(preset, name, reported_gib):
    live = hardware._for_gpu(gpu(name, int(reported_gib * 2**30)), warn=True)
    planned, allowed = (default_budget(costs, (8,), 1) for costs in (CostModel.preset(preset), live))
    assert 0.999 * allowed < planned <= allowed


def test_a_strided_mesh_spans_the_nodes_that_its_ranks_are_on():
    h100 = CostModel.preset("h100")
    seen = Topology.of((0, 8), [("first", "a"), ("second", "b")], "nccl")
    assumed = Topology((0, 8), hosts=(), ranks_per_device=1, backend="fake")
    assert seen.nodes(h100) == assumed.nodes(h100) == (0, 1)
    assert seen.nodes(CostModel.preset("b200", node_size=72)) == (0, 0)


@on_ranks(2, 2)
def test_collectives_between_hosts_are_priced_on_the_network(mesh):
    def seconds(host):
        with mock.patch("socket.gethostname", lambda: host):
            assert len(set(MeshContext(mesh, "a test").topology().hosts)) == 1 + (host != "one")
            twin = mlp()
            model = parallelize(twin, mesh, param_fraction=0.25, cost_model=costs, passes=())
        train_both(mesh, model, twin, torch.randn(4096, 8))
        return {axes: max(c.time for c in model.plan.collectives if c.axes == axes) for axes in [("dp",), ("tp",)]}

    costs = CostModel.preset("cpu", inter_node={"latency": 1.0})
    assert max(seconds("one").values()) < 0.1
    strided = seconds(f"host {place(mesh) % 2}")  # neighbours along tp are on different hosts
    assert strided["dp",] < 0.1 and strided["tp",] >= 1


def gpu(name, memory=2**36):
    return SimpleNamespace(name=name, major=9, minor=0, multi_processor_count=132, total_memory=memory)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["NVIDIA GB200", "NVIDIA GH200 480GB", "NVIDIA B300 SXM6 AC", "NVIDIA H800"])
def test_modules_with_nvlink_are_not_priced_as_pcie(name):
    assert hardware._for_gpu(gpu(name), warn=True).intra_node["bandwidth"]["all_gather"] > 100e9


def test_the_small_a100_has_its_own_bandwidth():
    assert hardware._for_gpu(gpu("NVIDIA A100-SXM4-40GB"), warn=True).memory_bandwidth == pytest.approx(1.555e12)


def test_the_gpus_of_the_planning_machine_do_not_set_the_node_size(monkeypatch):
    for name, value in {"is_available": True, "current_device": 0, "device_count": 1}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu("NVIDIA H100 80GB HBM3"))
    assert hardware.for_planning().node_size == 8
