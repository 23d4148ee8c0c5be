"""Pipelines on real ranks, beside one process."""

import collections
import copy
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

import autoshard
from autoshard._torch import distributed
from tests.ranks import launch
from tests.stepping import MODELS, batch, forced_schedule, gpt2, llama, own_rows, train_both, with_pipeline
from tests.twins import (
    FreeLinks,
    Net,
    close,
    gather,
    held_share,
    mlp,
    on_ranks,
    parallelize,
    random_costs,
    refused,
    step_both,
)

EVEN = {"pipeline_axis": "pp", "microbatches": 4, "cost_model": FreeLinks.preset("cpu")}


def cases(*quick):
    """Every model on every mesh, with the quick ones first."""
    return list(dict.fromkeys([*quick, *((name, shape) for name in MODELS for shape in [(2,), (2, 2), (4,)])]))


def match_one_process(mesh, name, backend):
    mesh = with_pipeline(mesh)
    for zero_bubble in (True, False):
        twin, sharded = MODELS[name](), {"param_fraction": 0.3} if mesh.ndim > 1 else {}
        parallel = parallelize(twin, mesh, backend=backend, **EVEN, **sharded)
        with forced_schedule(zero_bubble):
            train_both(mesh, parallel, twin, [batch(0), batch(1)])
        plan = parallel.plan
        assert plan.microbatches == 4 and {stage.rank for stage in plan.stages} == set(range(mesh.size(0)))
        assert plan.passes_twice == (name == "mixtral") and ("zero-bubble" in plan.schedule) == zero_bubble
        assert 0 < held_share(parallel) < 0.7


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("name", "shape"), cases(("gpt2", (2, 2)), ("llama", (2,)), ("t5", (4,)), ("mixtral", (2,))))
@on_ranks()
def test_stages_match_one_process(mesh, name):
    match_one_process(mesh, name, "eager")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "shape"), cases(("gpt2", (2,))))
@on_ranks()
def test_stages_match_one_process_under_inductor(mesh, name):
    match_one_process(mesh, name, "inductor")


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("name", "seed"), [(name, seed) for seed in (1, 2, 3) for name in MODELS])
@on_ranks(2, 2)
def test_random_plans_with_the_pipeline_on_the_inner_axis(mesh, name, seed):
    mesh, twin = with_pipeline(mesh, axis=1), MODELS[name]()
    parallel = parallelize(twin, mesh, pipeline_axis="pp", microbatches=2, cost_model=random_costs(seed))
    with forced_schedule(zero_bubble=seed != 2):
        train_both(mesh, parallel, twin, [batch(0)])


class Skips(nn.Module):
    """The first block's result skips to the end, every block adds to the loss, and the input needs a gradient."""

    def __init__(self, blocks=8, dropout=0.0):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(mlp(), nn.Dropout(dropout)) for _ in range(blocks))
        self.scale, self.unused = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.ones(3))
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x, y):
        first, penalty = None, 0
        for block in self.blocks:
            x = x + block(x)
            first, penalty = x if first is None else first, penalty + x.square().mean()
        self.level.mul_(0.5).add_(first.detach().mean())
        return F.mse_loss(self.scale * x + first, y) + 0.01 * penalty


def pairs(seed, rows=8, length=3):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(rows, length, 8, generator=generator) for name in "xy"}


@pytest.mark.parametrize(
    ("shape", "microbatches", "schedule"), [((2,), 2, "interleaved zero-bubble 1F1B"), ((4,), 1, "zero-bubble 1F1B")]
)
@on_ranks()
def test_values_that_skip_stages(mesh, microbatches, schedule):
    mesh, twin = with_pipeline(mesh), Skips()
    parallel = parallelize(twin, mesh, **EVEN | {"microbatches": microbatches})
    whole = pairs(0)
    ours, theirs = (whole["x"].clone().requires_grad_() for _ in range(2))
    for _ in range(2):  # the second adds to the gradients of the first
        loss = twin(theirs, whole["y"])
        loss.backward()
        close(parallel.forward_backward(ours, whole["y"]), loss.detach())
    close(ours.grad, theirs.grad)
    close(parallel.clip_grad_norm_(0.1), nn.utils.clip_grad_norm_(twin.parameters(), 0.1))
    step_both(parallel, twin)
    assert parallel.plan.schedule == schedule


@pytest.mark.parametrize("shape", [(2,), (3,)])
@on_ranks()
def test_each_link_carries_one_kind_of_transfer_and_is_connected_beforehand(mesh):
    """NCCL may run all of a group's transfers in order, so a receive must never share a group with a send."""
    mesh, twin, used = with_pipeline(mesh), Skips(2 * mesh.size()), collections.defaultdict(set)
    whole = pairs(0, rows=2 * mesh.size())
    parallel = parallelize(twin, mesh, *whole.values(), **EVEN | {"microbatches": mesh.size()})

    def recorded(name):
        def transfer(group, tensors, peer, tag, real=getattr(dist.ProcessGroup, name)):  # noqa: B008
            used[group].add((name, peer))
            return real(group, tensors, peer, tag)

        return mock.patch.object(dist.ProcessGroup, name, transfer)

    with recorded("send"), recorded("recv"), mock.patch.object(distributed, "_new_group", side_effect=AssertionError):
        train_both(mesh, parallel, twin, [whole])
    assert parallel.plan.schedule.startswith("interleaved")
    assert sorted(map(list, used.values())) == [[("recv", 0)]] * 2 + [[("send", 1)]] * 2


def test_the_links_are_counted_in_the_reserve():
    costs, inputs = autoshard.CostModel.preset("h100"), tuple(pairs(0).values())
    flat = autoshard.make_plan(Skips(2), {"pp": 2, "dp": 2, "tp": 2}, inputs, cost_model=costs)
    staged = autoshard.make_plan(Skips(2), {"pp": 2, "dp": 2, "tp": 2}, inputs, cost_model=costs, pipeline_axis="pp")
    assert staged.reserved_memory - flat.reserved_memory == 2 * 2**30
    assert staged.memory_budget + staged.reserved_memory <= 0.96 * costs.device_memory


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2,), (4,)])
@on_ranks()
def test_frozen_stages_and_changing_sizes(mesh):
    mesh, twin = with_pipeline(mesh), llama()
    for module in (twin.model.embed_tokens, *twin.model.layers[:2]):
        module.requires_grad_(False)
    parallel = parallelize(twin, mesh, **EVEN)
    train_both(mesh, parallel, twin, [batch(length, length=length) for length in (12, 9, 14, 7)])
    assert parallel._engine.builder.traces == 2
    train_both(mesh, parallel, twin, [batch(0, rows=3)])


@on_ranks(2)
def test_a_partly_frozen_model_evaluates_and_thaws(mesh):
    mesh, twin = with_pipeline(mesh), Skips(4)
    twin.blocks[:3].requires_grad_(False)
    parallel = parallelize(twin, mesh, **EVEN)
    for _ in range(2):
        parallel.forward_backward(**pairs(0))
        twin(**pairs(0)).backward()
        step_both(parallel, twin)
        with torch.no_grad():
            close(parallel(**pairs(1)), twin(**pairs(1)))
        parallel.requires_grad_(True)
        twin.requires_grad_(True)


@on_ranks(2)
def test_backward_uses_the_masks_that_forward_drew(mesh):
    """With the seed fixed the loss is a smooth function, whose slope the gradient must be."""
    mesh, model = with_pipeline(mesh), Skips(4, dropout=0.4).double()
    parallel = parallelize(model, mesh, **EVEN)
    x, y = (tensor.double()[:1].expand(8, -1, -1).clone() for tensor in pairs(0).values())

    def loss(x):
        torch.manual_seed(1)
        return parallel.forward_backward(x, y)

    direction = torch.randn_like(x)
    assert loss(x.requires_grad_()) == loss(x.detach()) != parallel.forward_backward(x.detach(), y)
    slope = (loss(x.detach() + 1e-6 * direction) - loss(x.detach() - 1e-6 * direction)) / 2e-6
    close((x.grad * direction).sum(), slope, 1e-7)
    assert len({tuple(row.flatten().tolist()) for row in x.grad}) == 8  # equal rows, and masks of their own


@pytest.mark.slow
@on_ranks(2, 2)
def test_evaluation_generation_and_whole_parameters(mesh):
    mesh, twin = with_pipeline(mesh), gpt2().eval()
    parallel, whole = parallelize(twin, mesh, param_fraction=0.3, **EVEN), batch(0)
    mine = own_rows(mesh, whole)
    for _ in range(2):  # before and after training has chosen the stages
        with torch.no_grad():
            ours, theirs = parallel(**mine), twin(**whole)
        close(ours.loss, theirs.loss)
        close(ours.logits, own_rows(mesh, {"logits": theirs.logits})["logits"])
        train_both(mesh, parallel, twin, [whole])
    prompt = {"input_ids": mine["input_ids"][:1, :3], "max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(parallel.generate(**prompt), twin.generate(**prompt))
    with parallel.unsharded(), torch.no_grad():
        for model in (parallel, twin):
            model.transformer.wte.weight.mul_(0.5)
    parallel.load_state_dict(parallel.state_dict())
    train_both(mesh, copy.deepcopy(parallel), twin, [whole])
    with refused("forward_backward"):
        parallel(**mine)


def trained(mesh, model, optimizer, seeds):
    for seed in seeds:
        model.forward_backward(**own_rows(mesh, batch(seed)))
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.slow
@on_ranks(2, 2)
def test_checkpoints_move_between_plans(mesh, tmp_path):
    """From meta and pretrained files, through a pipeline on each axis and none, to one process."""
    twin = gpt2().double()
    if not mesh.get_rank():
        save_file({key: value.clone() for key, value in twin.state_dict().items()}, tmp_path / "model.safetensors")
    gather(mesh, torch.zeros(1))
    plans = [(with_pipeline(mesh), EVEN), (mesh, {"param_fraction": 0.3}), (with_pipeline(mesh, 1), EVEN)]
    for step, (own, options) in enumerate(plans):
        with torch.device("meta"):
            model = gpt2().double()
        examples = None if step else own_rows(own, batch(0))
        model = autoshard.auto_parallelize(model, own, None, examples, backend="eager", **options)
        assert all(value.isfinite().all() and value.shape for value in model.full_state_dict().values())
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
        if step:
            autoshard.load(tmp_path / str(step), model, optimizer)
        else:
            autoshard.load_pretrained(model, tmp_path)
        trained(own, model, optimizer, [2 * step, 2 * step + 1])
        autoshard.save(tmp_path / str(step + 1), model, optimizer)
    optimizer, loaded = torch.optim.AdamW(twin.parameters(), lr=0.01, eps=1e-4), gpt2().double()
    for seed in range(6):
        twin(**batch(seed)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    autoshard.load(tmp_path / "3", loaded)
    close(loaded.state_dict(), twin.state_dict(), 1e-5)


@pytest.mark.slow
@on_ranks(2, 2)
def test_a_stored_plan_is_applied_as_it_is(mesh, tmp_path):
    mesh, twin = with_pipeline(mesh), llama()
    mine = own_rows(mesh, batch(0))
    plan = autoshard.make_plan(twin, {"pp": 2, "dp": 2}, None, mine, param_fraction=0.3, **EVEN)
    plan.save(path := tmp_path / f"{mesh.get_rank()}.json")
    parallel = parallelize(twin, mesh, plan=autoshard.Plan.load(path))
    train_both(mesh, parallel, twin, [batch(0)])
    assert parallel.plan.decisions == plan.decisions
    assert parallel.plan.stages == plan.stages
    assert plan.price(FreeLinks.preset("cpu")).step_time == pytest.approx(plan.step_time)


@on_ranks(2, 2)
def test_each_rank_on_its_own_gets_the_mean_over_microbatches(mesh):
    mesh = with_pipeline(mesh)
    layers = [layer for _ in range(4) for layer in (nn.Linear(8, 8), nn.BatchNorm1d(8))]
    twin = Net(lambda m, x: m.layers(x).sin().mean(), layers=nn.Sequential(*layers))
    parallel = parallelize(twin, mesh, join_batches=False, **EVEN | {"microbatches": 2})
    rows = [torch.randn(8, 8), torch.randn(12, 8)]
    twins = [twin, copy.deepcopy(twin)]
    losses = [sum(model(part) for part in x.chunk(2)) / 2 for model, x in zip(twins, rows, strict=True)]
    (sum(losses) / 2).backward()
    for first, second in zip(*(model.parameters() for model in twins), strict=True):
        first.grad += second.grad
    place = mesh.get_local_rank("dp")
    close(parallel.forward_backward(rows[place]), losses[place].detach())
    close(dict(parallel.named_buffers()), dict(twins[place].named_buffers()))
    with parallel.unsharded():
        close([p.grad for p in parallel.parameters()], [p.grad for p in twin.parameters()])


@on_ranks(2)
def test_mistakes_are_refused_on_all_stages(mesh):
    mesh, twin = with_pipeline(mesh), Skips(4)
    for options, text in [
        ({"batch_axes": ("pp",)}, "pass the same rows"),
        ({"pipeline_axis": "stage"}, "unknown axis"),
        ({"dtensor_params": True}, "Leave out dtensor_params"),
    ]:
        with refused(text):
            parallelize(twin, mesh, **EVEN | options)
    with refused("cannot run ignored_modules"):
        autoshard.auto_parallelize(twin, mesh, ignored_modules=[twin.blocks[0]], **EVEN)
    parallel = parallelize(twin, mesh, **EVEN)
    with refused("differs between ranks along the mesh axis 'pp'"):
        parallel.forward_backward(**pairs(mesh.get_rank()))
    parallel.forward_backward(**pairs(0))


@pytest.mark.parametrize("name", ["Adafactor", "Muon"])
@on_ranks(2)
def test_an_optimizer_that_needs_whole_tensors_steps_all_stages(mesh, name):
    mesh, twin = with_pipeline(mesh), Skips(4)
    parallel = parallelize(twin, mesh, **EVEN)
    parallel.forward_backward(**pairs(0))
    twin(**pairs(0)).backward()
    for model in (parallel, twin):
        getattr(torch.optim, name)([p for p in model.parameters() if p.ndim == 2]).step()
    close(dict(parallel.full_state_dict()), dict(twin.state_dict()), 2e-4)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("options", [EVEN, {"microbatches": 2}, EVEN | {"join_batches": False}])
@on_ranks(2)
def test_verify(mesh, options):
    mesh = with_pipeline(mesh) if "pipeline_axis" in options else mesh
    plan = autoshard.verify(gpt2(), mesh, None, own_rows(mesh, batch(0)), backend="eager", **options)
    assert plan.microbatches == options["microbatches"]


def lose_a_stage(mesh, hangs):
    mesh = with_pipeline(mesh)
    parallel = parallelize(Skips(4), mesh, **EVEN)
    parallel.forward_backward(**pairs(0))
    if mesh.get_rank():
        stage = parallel._engine.latest.step._stages[1]
        stage.run_forward = lambda *args: (time.sleep(6 * hangs), os._exit(1))
    start = time.monotonic()
    with refused("lost another stage"):
        parallel.forward_backward(**pairs(1))
    return time.monotonic() - start


@pytest.mark.slow
@pytest.mark.parametrize("hangs", [True, False])
def test_a_rank_that_dies_or_hangs_fails_the_others(hangs):
    assert launch(lose_a_stage, (2,), hangs, group_timeout=3, may_die=[1])[0] < 5.5


def in_three_dimensions(mesh, backend):
    mesh = DeviceMesh("cpu", mesh.mesh, mesh_dim_names=("pp", "dp", "tp"))
    twin = llama(intermediate_size=1024)  # so wide that moving its activations costs less than gathering its weights
    by_column, by_row = (Shard(1), Shard(0)), (Shard(0), Shard(1))
    split = {"*.gate_proj.weight": by_column, "*.up_proj.weight": by_column, "*.down_proj.weight": by_row}
    parallel = parallelize(twin, mesh, backend=backend, **EVEN, batch_axes=("dp",), constraints=split)
    for step in range(3):
        whole = batch(step)
        own = {name: tensor.chunk(2)[mesh.get_local_rank("dp")] for name, tensor in whole.items()}
        loss = twin(**whole).loss
        loss.backward()
        close(parallel.forward_backward(**own), loss.detach())
        step_both(parallel, twin)
    assert {stage.rank for stage in parallel.plan.stages} == {0, 1}
    assert {("dp",), ("tp",)} <= {collective.axes for collective in parallel.plan.collectives}
    assert "tensor parallel (mlp column-then-row" in str(parallel.plan), str(parallel.plan)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_pipeline_data_and_tensor_parallelism_together_on_eight_ranks(backend):
    launch(in_three_dimensions, (2, 2, 2), backend, timeout=600)
