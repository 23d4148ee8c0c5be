"""Memory budgets, recomputation, baselines and folding."""

import copy
import itertools
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import autoshard
from autoshard.planner import search
from tests.twins import Net, on_ranks, parallelize, rows, train_both


class Stack(nn.Module):
    def __init__(self, blocks=8, width=64, checkpointed=False):
        super().__init__()
        self.checkpointed = checkpointed
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(blocks)
        )

    def forward(self, x):
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x))
        return x.square().mean()


def large_plan(mesh=(2, 4), blocks=16, **options):
    with torch.device("meta"):
        model = Stack(blocks, 2048, options.pop("checkpointed", False))
        return autoshard.make_plan(model, mesh, (torch.empty(8192, 2048),), **options)


@pytest.fixture(scope="module")
def free():
    return large_plan()


def test_budgets_hold_and_more_memory_is_never_slower(free):
    plans = [free.replan(memory_budget=int(share * free.peak_memory)) for share in (0.25, 0.35, 0.45, 0.6, 0.8)]
    for plan in plans:
        assert sum(plan.memory.values()) == plan.peak_memory <= plan.memory_budget
    for tight, loose in itertools.pairwise([*plans, free]):
        assert loose.step_time <= tight.step_time
    assert free.blocks[0][1:4] == (16, 0, 0)
    assert any(0 < plan.blocks[0].recomputed < 16 for plan in plans)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("offload", [False, "auto"])
def test_a_refusal_names_the_smallest_budget_and_that_one_works(free, offload):
    words = "offloaded" if offload else "optimizer state"
    with pytest.raises(autoshard.MemoryBudgetError, match=rf"smallest that can is \d+ bytes.*{words}") as caught:
        free.replan(memory_budget="1MiB", offload=offload)
    smallest = caught.value.smallest
    assert free.replan(memory_budget=smallest, offload=offload).peak_memory <= smallest
    with pytest.raises(autoshard.MemoryBudgetError):
        free.replan(memory_budget=int(0.97 * smallest), offload=offload)
    with pytest.raises(autoshard.MemoryBudgetError, match="together with constraints"):
        free.replan(memory_budget=smallest, offload=False, constraints={"*": (Replicate(), Replicate())})


def test_the_optimizer_and_accumulation_count(free):
    pinned = {"constraints": {"*": (Replicate(), Replicate())}, "baselines": False}
    adamw, sgd = free.replan(**pinned), free.replan(optimizer=torch.optim.SGD, **pinned)
    assert adamw.memory["optimizer state"] == 2 * adamw.memory["parameters"]
    assert sgd.memory["optimizer state"] == 0
    held = free.replan(optimizer="sgd", accumulation=True, **pinned)
    assert held.peak_memory == sgd.peak_memory + sgd.memory["parameters"]


def test_the_users_checkpoints_are_honoured(free):
    plan = large_plan(checkpointed=True)
    assert plan.blocks[0].recomputed == 16
    assert plan.memory["activations"] < free.memory["activations"] / 3


def test_baselines_are_priced_and_judged(free):
    assert list(free.baselines) == ["DDP", "FSDP", "HSDP", "FSDP+TP"]
    fits = {name: baseline.fits for name, baseline in free.replan(param_fraction=0.13).baselines.items()}
    assert fits == {"DDP": False, "FSDP": True, "HSDP": False, "FSDP+TP": True}


def test_the_problem_does_not_grow_with_depth_and_folding_costs_little(monkeypatch):
    sizes, solve = [], search.solve
    monkeypatch.setattr(
        search, "solve", lambda problem, **rest: sizes.append(len(problem.nodes)) or solve(problem, **rest)
    )
    shallow = large_plan((4,), blocks=4, param_fraction=0.3)
    large_plan((4,), blocks=12, param_fraction=0.3)
    assert len(set(sizes)) == 1
    assert shallow.step_time <= 1.03 * shallow.replan(fold=False).step_time
    assert sizes[-1] > sizes[0]


def test_out_of_time_the_best_plan_so_far_is_returned(free):
    plan = free.replan(time_limit=1e-6, memory_budget=free.peak_memory // 2)
    assert plan.timed_out
    assert plan.peak_memory <= plan.memory_budget


def test_a_graph_past_the_limit_is_refused(free, monkeypatch):
    monkeypatch.setattr(search, "MOST_CLASSES", 10)
    with pytest.raises(autoshard.AutoshardError, match="the limit is 10"):
        free.replan()


class Peak(TorchDispatchMode):
    def __init__(self, tensors):
        super().__init__()
        self.alive, self.bytes = weakref.WeakSet(t.untyped_storage() for t in tensors), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        made = [getattr(t, "_local_tensor", t) for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
        self.alive.update(tensor.untyped_storage() for tensor in made)
        self.bytes = max(self.bytes, sum(storage.nbytes() for storage in list(self.alive)))
        return result


def within_budget(mesh):
    original, rows = Stack(6), torch.randn(256, 64) + mesh.get_rank()
    budget = int(
        0.55 * autoshard.auto_parallelize(copy.deepcopy(original), mesh, (rows,), backend="eager").plan.peak_memory
    )
    autoshard.verify(original, mesh, (rows,), backend="eager", memory_budget=budget)
    model = autoshard.auto_parallelize(original, mesh, (rows,), backend="eager", memory_budget=budget)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        with Peak([rows, *model.parameters(), *tree_leaves(list(optimizer.state.values()))]) as peak:
            model(rows).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert model.plan.decisions.recomputed
    assert 0.9 * model.plan.peak_memory <= peak.bytes <= budget


def test_the_measured_peak_is_as_predicted_and_gradients_stay_exact(ranks):
    ranks.run(within_budget, (2,))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("blocks", "width", "rows"), [(24, 64, 16), (48, 32, 16), (8, 256, 256)])
def test_a_param_fraction_alone_keeps_the_peak_near_fsdps(blocks, width, rows):
    with torch.device("meta"):
        model, x = Stack(blocks, width), torch.empty(rows, width)
    plan = autoshard.make_plan(model, (2,), (x,), param_fraction=0.55, cost_model=autoshard.CostModel.preset("cpu"))
    in_flight = 2 * sum(p.nbytes for p in model.blocks[0].parameters())
    fsdp = plan.replan(passes=(), reshard_after_forward=True).baselines["FSDP"]
    assert (
        plan.peak_memory <= fsdp.peak_memory + in_flight < plan.replan(param_fraction=None).baselines["DDP"].peak_memory
    )


def test_make_plan_warns_once_of_a_pass_that_fails():
    failing = mock.patch("autoshard.passes.schedule.prefetch", side_effect=ValueError("no"))
    with failing, pytest.warns(autoshard.AutoshardWarning, match="The pass reorder failed") as caught:
        large_plan(blocks=2)
    assert len(caught) == 1


def allocated_peak(step):
    """Beyond what is there before."""
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profiler:
        step()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


@on_ranks(1)
def test_the_budget_counts_the_scratch_memory_of_attention_with_dropout(mesh):
    import transformers

    config = transformers.GPT2Config(n_embd=32, n_head=8, n_layer=2, n_positions=512, vocab_size=64, use_cache=False)
    twin, ids = transformers.GPT2LMHeadModel(config).train(), torch.randint(64, (2, 512))
    model = parallelize(twin, mesh, example_kwargs={"input_ids": ids, "labels": ids}, optimizer="sgd")
    model(input_ids=ids, labels=ids).loss.backward()
    model.zero_grad()
    peak = allocated_peak(lambda: model(input_ids=ids, labels=ids).loss.backward()) + model.plan.memory["parameters"]
    assert 0.8 * model.plan.peak_memory < peak <= model.plan.peak_memory < 2 * 8 * 512 * 512 * 4


def test_the_budget_counts_the_padded_copies_of_dtensor_parameters():
    options = {"constraints": {"weight": (Shard(0),), "bias": (Replicate(),)}, "dtensor_params": True}
    plan = autoshard.make_plan(nn.Linear(64, 33), (2,), torch.ones(2, 64), **options)
    assert plan.memory["padded copies"] == 17 * 64 * 4


def test_a_budget_leaves_room_for_fused_kernels_where_it_can():
    def plan(budget, backend):
        model = Stack()
        for block in model.blocks:
            block[2] = Net(lambda _, x: x.sin() * x.cos() * x.exp())
        return autoshard.make_plan(
            model, (2,), torch.ones(512, 64), memory_budget=budget, backend=backend, offload=False
        )

    smallest = {}
    for backend in ("eager", "inductor"):
        with pytest.raises(autoshard.MemoryBudgetError) as caught:
            plan(1, backend)
        smallest[backend] = caught.value.smallest
    assert smallest["eager"] < smallest["inductor"]
    assert plan(smallest["inductor"], "inductor").decisions.fused
    assert plan(smallest["eager"], "inductor").peak_memory <= smallest["eager"]


@on_ranks(2)
def test_a_gpus_compiler_recomputes_fused_ops_even_with_ample_memory(mesh):
    def block():
        return Net(
            lambda s, x: x + s.down((s.up(x).sin() * 2).cos().tanh()), up=nn.Linear(8, 64), down=nn.Linear(64, 8)
        )

    twin, x = nn.Sequential(block(), block(), block()), torch.randn(512, 8)
    options = {"cost_model": autoshard.CostModel.preset("h100"), "constraints": {"*": (Shard(0),)}}
    eager, fused = (parallelize(twin, mesh, rows(mesh, x), backend=name, **options) for name in ("eager", "inductor"))
    assert fused.plan.memory["activations"] < 0.8 * eager.plan.memory["activations"]
    train_both(mesh, fused, twin, x)


def test_the_hosts_launches_bound_a_small_step():
    def step_time(count, launch_time):
        costs = autoshard.CostModel.preset("h100", launch_time=launch_time)
        with torch.device("meta"):
            model, x = Stack(4, 1024), torch.ones(count, 1024)
        return autoshard.make_plan(model, (1,), x, cost_model=costs, backend="eager", optimizer="sgd").step_time

    assert step_time(8, 1e-4) > 3 * step_time(8, 0)
    assert step_time(2**16, 1e-4) == pytest.approx(step_time(2**16, 0), rel=0.01)
