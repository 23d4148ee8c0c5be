"""The runtime on CUDA. Two ranks share one GPU over gloo, and NCCL runs on as many GPUs as there are, up to two.

References run on the CPU, and values are compared last, so that a wrong value hides no crash.
"""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import autoshard
from autoshard._torch.distributed import functional, private_group
from autoshard.doctor import strategies
from autoshard.doctor.check import Status
from tests import jobs, stepping
from tests.ranks import Ranks, launch
from tests.twins import step_both

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
POLICY = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
TIMEOUT = 400


@pytest.fixture(scope="module")
def pair():
    with contextlib.closing(Ranks(2)) as pool:
        yield pool


def shape_for(group_backend):
    return (min(2, torch.cuda.device_count()) if group_backend == "nccl" else 2,)


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(101, 64), nn.RMSNorm(64), nn.Linear(64, 101)
        self.conv = nn.Sequential(nn.Conv1d(64, 64, 3, padding=1, bias=False), nn.BatchNorm1d(64))
        layer = nn.TransformerEncoderLayer(64, 4, 128, dropout, "gelu", batch_first=True)
        self.layers = nn.Sequential(layer, copy.deepcopy(layer))

    def forward(self, tokens):
        hidden = self.layers(self.conv(self.embed(tokens).mT).mT)
        return F.cross_entropy(self.head(self.norm(hidden)).flatten(0, 1).float(), tokens.flatten())


def gpu_mesh(backend):
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    torch.backends.cudnn.allow_tf32 = False
    return DeviceMesh.from_group(dist.new_group(backend=backend), "cuda", mesh_dim_names=("dp",))


def matches_one_process(cpu_mesh, group_backend, backend):
    mesh = gpu_mesh(group_backend)
    reference, tokens = Net(), torch.randint(101, (2 * mesh.size(), 16))
    mine = tokens.chunk(mesh.size())[dist.get_rank()]
    plan = autoshard.make_plan(reference, mesh.shape, (mine,), param_fraction=min(1, 1.2 / mesh.size()))
    model = autoshard.auto_parallelize(copy.deepcopy(reference), mesh, (mine,), plan=plan, backend=backend)
    assert model.plan.placements == plan.placements
    for trained, rows in ((reference, tokens), (model, mine)):
        optimizer = torch.optim.SGD(trained.parameters(), lr=0.1)
        for _ in range(3):
            trained(rows).backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model.full_state_dict(), reference.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("group_backend", ["nccl", "gloo"])
def test_a_plan_made_on_the_cpu_trains_on_the_gpu(group_backend, backend):
    launch(matches_one_process, shape_for(group_backend), group_backend, backend, timeout=TIMEOUT)


class Branching(Net):
    def forward(self, tokens):
        return super().forward(tokens) * (2 if tokens.sum() > 0 else 1)


def runs_module_by_module(cpu_mesh, group_backend, backend):
    """With eager code on each rank's own lengths, a method, and unsharded()."""
    mesh = gpu_mesh(group_backend)
    reference = Branching().eval()
    batches = [[torch.randint(101, (2, 8 + step + 3 * rank)) for rank in range(mesh.size())] for step in range(3)]
    options = {"join_batches": False, "param_fraction": min(1, 1.2 / mesh.size()), "backend": backend}
    model = autoshard.auto_parallelize(copy.deepcopy(reference), mesh, **options)
    for step in batches:
        model(step[dist.get_rank()]).backward()
        (sum(map(reference, step)) / mesh.size()).backward()
    with torch.no_grad():
        assert model.head(torch.ones(64, device="cuda")).shape == (101,)
    with model.unsharded():
        gradients = [parameter.grad.cpu() for parameter in model.parameters()]
    torch.testing.assert_close(gradients, [p.grad for p in reference.parameters()], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("group_backend", "backend"), [("nccl", "inductor"), ("gloo", "eager")])
def test_eager_parts(group_backend, backend):
    launch(runs_module_by_module, shape_for(group_backend), group_backend, backend, timeout=TIMEOUT)


def follows_the_seed(cpu_mesh, backend):
    mesh, tokens = gpu_mesh("gloo"), torch.randint(101, (2, 16))
    model = autoshard.auto_parallelize(Net(0.1), mesh, backend=backend, mixed_precision=POLICY, param_fraction=0.6)
    losses = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        loss = model(tokens)
        loss.backward()
        losses.append(loss.item())
    assert all(p.grad.dtype == torch.float32 for p in model.parameters())
    assert losses[0] == losses[2] != losses[1]
    assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_dropout_in_mixed_precision_follows_the_seed(pair, backend):
    pair.run(follows_the_seed, (2,), backend, timeout=TIMEOUT)


def saves_and_loads(cpu_mesh, folder, dtensor_params):
    mesh = gpu_mesh("gloo")
    reference = jobs.build()
    first, second = (jobs.wrap(jobs.build(seed), mesh, dtensor_params=dtensor_params) for seed in (0, 1))
    optimizers = {m: torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in (reference, first, second)}
    jobs.train(first, optimizers[first], range(2), mesh)
    autoshard.save(folder, first, optimizers[first], extra={"step": 2})
    assert autoshard.load(folder, second, optimizers[second]) == {"step": 2}
    jobs.train(second, optimizers[second], range(2, 4), mesh)
    first.load_state_dict(second.state_dict())
    first(jobs.batch(4, mesh)).backward()
    norm, state, on_first = first.clip_grad_norm_(0.1), first.full_state_dict(), first.full_state_dict(rank=0)
    assert all(parameter.is_cuda for parameter in second.parameters())

    jobs.train(reference, optimizers[reference], range(4))
    reference(jobs.batch(4)).backward()
    torch.testing.assert_close(norm.cpu(), nn.utils.clip_grad_norm_(reference.parameters(), 0.1))
    torch.testing.assert_close(state, reference.state_dict())
    if dist.get_rank() == 0:
        torch.testing.assert_close(on_first, reference.state_dict())


@pytest.mark.parametrize("dtensor_params", [False, True])
def test_gloo_gathers_saves_and_loads_cuda_tensors(pair, tmp_path, dtensor_params):
    pair.run(saves_and_loads, (2,), tmp_path / "checkpoint", dtensor_params, timeout=TIMEOUT)


def never_waits(cpu_mesh, group_backend, backend):
    if group_backend == "fake":  # gloo waits for the device itself, and one NCCL rank has nothing to gather
        dist.destroy_process_group()
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
        mesh = dist.init_device_mesh("cuda", (4,))
    else:
        mesh = gpu_mesh(group_backend)
    tokens, losses = torch.randint(101, (2, 16)).cuda(), []
    for dtype, policy in ((torch.bfloat16, None), (torch.float32, POLICY)):
        options = {"mixed_precision": policy, "param_fraction": min(1, 1.2 / mesh.size()), "accumulation": True}
        model = autoshard.auto_parallelize(Net(0.1).to(dtype), mesh, backend=backend, **options)
        optimizer = torch.optim.AdamW(model.parameters())
        losses.append(model(tokens).detach())  # before a fake reduction has reached the weights
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            with model.no_sync():
                model(tokens).backward()
            model(tokens).backward()
            norm = model.clip_grad_norm_(1.0)
            optimizer.step()
            optimizer.zero_grad()
        with pytest.raises(RuntimeError, match="synchronizing"):
            norm.item()
        torch.cuda.set_sync_debug_mode("default")
    assert all(loss.item() > 0 for loss in losses)


@pytest.mark.parametrize(("group_backend", "backend"), [("fake", "eager"), ("fake", "inductor"), ("nccl", "eager")])
def test_a_warm_step_and_clipping_never_wait_for_the_device(group_backend, backend):
    shape = shape_for("nccl") if group_backend == "nccl" else (1,)
    launch(never_waits, shape, group_backend, backend, timeout=TIMEOUT)


class Shifts(nn.Module):
    def forward(self, x, shift):
        return x + shift


def checks_late(cpu_mesh):
    model = autoshard.auto_parallelize(Shifts(), gpu_mesh("gloo"), backend="eager")
    x, shift = torch.ones(2, 8, device="cuda"), torch.ones(8, device="cuda")
    model(x, shift)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            model(x, shift)
        model(x, shift + dist.get_rank())
        with pytest.raises(autoshard.AutoshardError, match="shift differs between ranks in the latest call"):
            model(x, shift)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_shared_inputs_are_compared_one_call_late_and_without_waiting(pair):
    pair.run(checks_late, (2,), timeout=TIMEOUT)


def shuts_down(cpu_mesh, group_backend):
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    group = private_group(range(cpu_mesh.size()), group_backend, "test", dist.default_pg_timeout)
    summed = functional.wait_tensor(functional.all_reduce(torch.ones(3, device="cuda"), "sum", group.group_name))
    values, shutdown, closed = summed.tolist(), dist.ProcessGroup.shutdown, []

    def record(self):
        closed.append(self)
        shutdown(self)

    with mock.patch.object(dist.ProcessGroup, "shutdown", record):
        dist.destroy_process_group()
    assert group in closed
    assert values == [len(cpu_mesh.mesh)] * 3


@pytest.mark.parametrize("group_backend", ["nccl", "gloo"])
def test_private_groups_work_and_are_shut_down_with_the_world(group_backend):
    launch(shuts_down, shape_for(group_backend), group_backend, timeout=TIMEOUT)


def passes(cpu_mesh, check):
    gpu_mesh("gloo")
    finding = getattr(strategies, check)(torch.device("cuda", torch.cuda.current_device()))
    assert finding.status <= Status.OK, finding.text


@pytest.mark.parametrize("check", ["check_experts", "check_long"])
def test_experts_and_long_sequences(pair, check):
    pair.run(passes, (2,), check, timeout=TIMEOUT)


def steps_match_one_process(cpu_mesh, group_backend, backend, options):
    flat = gpu_mesh(group_backend)
    mesh = DeviceMesh.from_group(
        flat.get_group(), "cuda", mesh_dim_names=("pp" if "pipeline_axis" in options else "dp",)
    )
    twin, whole = stepping.gpt2(), stepping.batch(0)
    parallel = autoshard.auto_parallelize(copy.deepcopy(twin), mesh, backend=backend, microbatches=2, **options)
    mine = {key: value.cuda() for key, value in stepping.own_rows(mesh, whole).items()}
    with stepping.forced_schedule(zero_bubble=True):
        ours, theirs = parallel.forward_backward(**mine), twin(**whole).loss
    theirs.backward()
    if "pipeline_axis" in options:
        parallel.forward_backward(**mine)
    else:
        with parallel.no_sync():
            parallel(**mine).loss.backward()
    twin(**whole).loss.backward()
    step_both(parallel, twin, 1e-3)
    torch.testing.assert_close(ours.cpu(), theirs.detach(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("options", [{"pipeline_axis": "pp"}, {"constraints": {"*": (Shard(0),)}}])
@pytest.mark.parametrize(("group_backend", "backend"), [("gloo", "eager"), ("nccl", "inductor")])
def test_microbatches_and_pipelines_match_one_process(pair, group_backend, backend, options):
    if group_backend == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    pair.run(steps_match_one_process, (2,), group_backend, backend, options, timeout=TIMEOUT)
