"""Offloading changes no value, even if copies finish as late as a stream's may."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn

import autoshard
from autoshard.kernels import transfers
from tests.twins import Net, close, mlp, on_ranks, parallelize, refused, rows, step_both

ROOM = {"offload": True, "host_memory_budget": "1GiB"}


@contextlib.contextmanager
def late_copies():
    """A target holds NaN, and its source is not read, until the copy is waited for. It yields the bytes copied."""
    copied = []

    def start_copy(target, source):
        with torch.no_grad():
            target.data.fill_(torch.nan if target.is_floating_point() else 1)
        copied.append(source.nbytes)
        return lambda on_host: target.data.copy_(source.data)

    with mock.patch.object(transfers, "start_copy", start_copy):
        yield copied


def stack(branches=False):
    def forward(s, x):
        x = x if not branches or x.abs().max() < 1e9 else -x
        for block in s.blocks:
            x = x + block(x)
        return x

    model = Net(forward, blocks=nn.ModuleList(mlp(32, 128) for _ in range(6)))
    model.blocks[2][0].requires_grad_(False)
    return model


def leanest(model, mesh, x, **options):
    with pytest.raises(autoshard.MemoryBudgetError) as caught:
        parallelize(model, mesh, rows(mesh, x), memory_budget=1, **ROOM, **options)
    return parallelize(model, mesh, rows(mesh, x), memory_budget=caught.value.smallest, **ROOM, **options)


class Normalised(torch.optim.Optimizer):
    """Not elementwise."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            closure and closure()
        for p in self.param_groups[0]["params"]:
            mean = self.state[p].setdefault("mean", torch.zeros_like(p)).lerp_(p.grad, 0.5)
            p -= self.param_groups[0]["lr"] * mean / mean.norm()


OPTIMIZERS = {
    "adamw": lambda ps: torch.optim.AdamW(ps, 0.01, eps=1e-3),
    "the user's own": Normalised,
    "fused": lambda ps: torch.optim.AdamW(ps, 0.01, eps=1e-3, fused=True),
    "momentum": lambda ps: torch.optim.SGD(ps, 0.1, momentum=0.9, foreach=True),
}


def trainer(model, name):
    optimizer = OPTIMIZERS[name]([p for p in model.parameters() if p.requires_grad])
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

    def step(*batches):
        for index, x in enumerate(batches):
            is_early = index < len(batches) - 1 and hasattr(model, "no_sync")
            with model.no_sync() if is_early else contextlib.nullcontext():
                model(x).sin().mean().backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        return norm

    return optimizer, step


def train_alike(mesh, parallel, twin, name, x):
    (optimizer, ours), (_, theirs) = trainer(parallel, name), trainer(twin, name)
    with late_copies() as copied:
        for count in (1, 2, 1):
            batches = [torch.randn_like(x) for _ in range(count)]
            close(ours(*(rows(mesh, x) for x in batches)), theirs(*batches))
    close(parallel.full_state_dict(), dict(twin.state_dict()))
    assert copied
    return optimizer, ours


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", OPTIMIZERS)
@on_ranks(2)
def test_all_is_offloaded_under_the_smallest_budget(mesh, name):
    twin, x = stack(), torch.randn(256, 32)
    parallel = leanest(twin, mesh, x, accumulation=True)
    offloaded = parallel.plan.decisions.offloaded
    assert offloaded.parameters and offloaded.state and parallel.plan.host_memory
    train_alike(mesh, parallel, twin, name, x)


@on_ranks(2)
def test_saved_activations_are_offloaded(mesh):
    twin, x = stack(), torch.randn(4096, 32)
    parallel = leanest(twin, mesh, x, accumulation=True)
    assert parallel.plan.on_host["activations"]
    train_alike(mesh, parallel, twin, "momentum", x)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"backend": "inductor"}, {"join_batches": False}])
@on_ranks(2)
def test_with_other_options(mesh, options):
    twin, x = stack(), torch.randn(64, 32)
    train_alike(mesh, leanest(twin, mesh, x, accumulation=True, **options), twin, "adamw", x)


@on_ranks(2)
def test_with_microbatches(mesh):
    twin, x = Net(lambda s, x: s.net(x).sin().mean(), net=stack()), torch.randn(512, 32)
    parallel = leanest(twin, mesh, x, microbatches=2)
    with late_copies() as copied:
        close(parallel.forward_backward(rows(mesh, x)), loss := twin(x))
    loss.backward()
    step_both(parallel, twin)
    assert copied


@on_ranks(2)
def test_with_eager_parts(mesh):
    twin, x = stack(branches=True), torch.randn(4, 32)
    parallel = parallelize(twin, mesh, join_batches=False, memory_budget=440_000, **ROOM)
    train_alike(mesh, parallel, twin, "adamw", x)
    assert parallel.plan.eager and parallel.plan.host_memory


@pytest.mark.slow
@on_ranks(2)
def test_a_checkpoint_resumes_under_a_plan_that_offloads(mesh, tmp_path):
    twin, x = stack(), torch.randn(8, 32)
    first = parallelize(twin, mesh, param_fraction=0.6)
    (saved, one), second = trainer(first, "adamw"), leanest(stack(), mesh, x)
    one(rows(mesh, x))
    autoshard.save(tmp_path / "run", first, saved)
    loaded, other = trainer(second, "adamw")
    autoshard.load(tmp_path / "run", second, loaded)
    with late_copies():
        close(other(rows(mesh, x)), one(rows(mesh, x)))
    close(second.full_state_dict(), first.full_state_dict())
    close(copy.deepcopy(second)(rows(mesh, x)), first(rows(mesh, x)))


def test_auto_offloads_only_what_does_not_fit_and_keeps_to_the_hosts_budget():
    model, x = stack(), torch.randn(4, 32)
    roomy = autoshard.make_plan(model, (1,), x)
    assert not roomy.host_memory
    with pytest.raises(autoshard.MemoryBudgetError, match="offload=True") as caught:
        autoshard.make_plan(model, (1,), x, memory_budget=roomy.peak_memory // 2, offload=False)
    some = autoshard.make_plan(model, (1,), x, memory_budget=caught.value.smallest * 9 // 10)
    more = autoshard.make_plan(model, (1,), x, memory_budget=roomy.peak_memory // 2)
    assert 0 < some.host_memory < more.host_memory and roomy.step_time < some.step_time < more.step_time
    with refused("host_memory_budget="):
        autoshard.make_plan(model, (1,), x, memory_budget=roomy.peak_memory // 2, host_memory_budget="20KiB")
