"""Layouts that a later call chooses again, and stored plans under other options."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import autoshard
from tests.twins import close, on_ranks, parallelize, refused, rows, step_both, train_both, warned

WIDTH, LAYERS = 64, 8
WEIGHTS = LAYERS * (WIDTH + 1) * WIDTH * 4
SHORT, LONG = 8, 512  # rows per rank


class DearGathers(autoshard.CostModel):
    """Plans replicate every parameter that the budget allows."""

    def op_time(self, op):
        return 1e-9 * op.flops

    def collective_time(self, collective):
        return 1e-9 if collective.kind == "all_reduce" else 1.0


class DearSteps(DearGathers):
    """Evaluation wants replicas, and training shards, since the optimizer's step is dearer than any gather."""

    def op_time(self, op):
        return float(op.flops) if op.kind == "optimizer" else super().op_time(op)


def stack(width=WIDTH):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(LAYERS)))


def options(costs=DearGathers, **more):
    return {"cost_model": costs.preset("cpu"), **more}


def batch(mesh, count, width=WIDTH):
    return torch.randn(count * mesh.size(), width)


def replicated(model):
    return all(placement == (Replicate(),) for placement in model.plan.placements.values())


def too_tight_for_replicas(mesh, twin, **more):
    """Options under which a short batch trains with replicas, and a long one only with shards."""
    x = torch.empty(LONG, twin[0][0].in_features)
    replicas = {name: (Replicate(),) for name, _ in twin.named_parameters()} | more.get("constraints", {})
    with pytest.raises(autoshard.MemoryBudgetError) as caught:
        autoshard.make_plan(twin, (mesh.size(),), x, **options(memory_budget=1, constraints=replicas))
    return options(memory_budget=int(0.99 * caught.value.smallest), **more)


@pytest.mark.parametrize("shape", [(2,), (4,)])
@on_ranks()
def test_training_fits_after_an_evaluation_that_chose_replicas(mesh):
    twin, x, budget = stack(), batch(mesh, SHORT), int(3.5 * WEIGHTS)
    model = parallelize(twin, mesh, **options(memory_budget=budget))
    with torch.no_grad():
        close(model(rows(mesh, x)), rows(mesh, twin(x)))
    assert replicated(model) and model.plan.memory["optimizer state"] == 2 * WEIGHTS
    train_both(mesh, model, twin, x, steps=2)
    assert model.plan.training and model.plan.peak_memory <= budget and not replicated(model)
    with torch.no_grad():
        close(model(rows(mesh, x)), rows(mesh, twin(x)))


@pytest.mark.parametrize("dtensors", [False, True])
@pytest.mark.parametrize("held", [False, True])
@on_ranks(2)
def test_training_gets_its_own_layouts_unless_a_state_dict_would_go_stale(mesh, held, dtensors):
    twin, x, given = stack(), batch(mesh, SHORT), options(DearSteps, dtensor_params=dtensors)
    model = parallelize(twin, mesh, **given)
    with torch.no_grad():
        model(rows(mesh, x))
    assert replicated(model)
    state = model.state_dict() if held else None
    train_both(mesh, model, twin, x)
    if held:
        close({key: value.full_tensor() for key, value in state.items()}, dict(twin.state_dict()))
    else:
        assert not replicated(model)
        assert model.plan.placements == parallelize(twin, mesh, rows(mesh, x), **given).plan.placements


@pytest.mark.parametrize("dtensors", [False, True])
@on_ranks(2)
def test_a_long_batch_moves_optimizer_state_and_gradients_that_no_sync_put_off(mesh, dtensors):
    twin, short, long = stack(63), batch(mesh, SHORT, 63), batch(mesh, LONG, 63)
    model = parallelize(twin, mesh, rows(mesh, short), **too_tight_for_replicas(mesh, twin, dtensor_params=dtensors))
    ours, theirs = (torch.optim.SGD(net.parameters(), lr=0.5, momentum=0.9) for net in (model, twin))
    assert replicated(model)
    for second in (short, long, short):
        with model.no_sync():
            loss = model(rows(mesh, short)).sin().mean()  # it stays alive, and so does its graph
            loss.backward()
        model(rows(mesh, second)).sin().mean().backward()
        (twin(short).sin().mean() + twin(second).sin().mean()).backward()
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
        close(dict(model.full_state_dict()), dict(twin.state_dict()))
    assert not replicated(model)


@pytest.mark.parametrize("dtensors", [False, True])
@on_ranks(2)
def test_a_backward_pass_from_before_the_move_is_refused_and_can_be_run_again(mesh, dtensors):
    twin, short, long = stack(), batch(mesh, SHORT), batch(mesh, LONG)
    model = parallelize(twin, mesh, **too_tight_for_replicas(mesh, twin, dtensor_params=dtensors))
    pending = model(rows(mesh, short)).sum()
    model(rows(mesh, long))
    with refused("changed between forward and backward"):
        pending.backward()
    (model(rows(mesh, short)).mean() + model(rows(mesh, long)).mean()).backward()
    (twin(short).mean() + twin(long).mean()).backward()
    step_both(model, twin)


@on_ranks(2)
def test_a_move_is_refused_while_any_rank_holds_a_state_dict(mesh):
    twin, short, long = stack(), batch(mesh, SHORT), batch(mesh, LONG)
    given = too_tight_for_replicas(mesh, twin)
    model = parallelize(twin, mesh, rows(mesh, short), **given)
    state = model.state_dict()
    if mesh.get_local_rank() == 0:
        state.clear()
    with refused("no longer follow"):
        model(rows(mesh, long))
    state.clear()
    train_both(mesh, model, twin, long)


@pytest.mark.parametrize("name", ["Adafactor", "Muon"])
@on_ranks(2)
def test_optimizers_that_need_whole_tensors_go_on_after_a_move(mesh, name):
    twin = stack()
    model = parallelize(twin, mesh, **too_tight_for_replicas(mesh, twin))
    optimizers = [getattr(torch.optim, name)([p for p in net.parameters() if p.ndim == 2]) for net in (model, twin)]
    for whole in (batch(mesh, SHORT), batch(mesh, LONG)):
        for net, given, optimizer in zip((model, twin), (rows(mesh, whole), whole), optimizers, strict=True):
            net(given).sin().mean().backward()
            optimizer.step()
            net.zero_grad()
    assert not replicated(model)
    close(dict(model.full_state_dict()), dict(twin.state_dict()), 2e-4)


@on_ranks(2)
def test_a_call_that_fits_in_no_layouts_blames_no_constraints_and_changes_nothing(mesh):
    twin, short, huge = stack(), batch(mesh, SHORT), batch(mesh, 8 * LONG)
    model = parallelize(twin, mesh, rows(mesh, short), **too_tight_for_replicas(mesh, twin))
    with pytest.raises(autoshard.MemoryBudgetError, match=r"cannot be met\. The smallest") as caught:
        model(rows(mesh, huge))
    train_both(mesh, model, twin, short)
    assert replicated(model)
    model = parallelize(twin, mesh, rows(mesh, short), **options(memory_budget=caught.value.smallest))
    train_both(mesh, model, twin, huge)


@on_ranks(2)
def test_constraints_hold_when_layouts_are_chosen_again(mesh):
    twin, short, long = stack(), batch(mesh, SHORT), batch(mesh, LONG)
    pinned = {"0.0.weight": (Replicate(),), "1.0.weight": (Shard(1),)}
    model = parallelize(twin, mesh, rows(mesh, short), **too_tight_for_replicas(mesh, twin, constraints=pinned))
    before = model.plan.placements
    train_both(mesh, model, twin, long)
    assert model.plan.placements != before and pinned.items() <= model.plan.placements.items()


@on_ranks(2)
def test_a_stored_plan_is_counted_with_todays_optimizer_accumulation_and_budget(mesh):
    twin, x, budget = stack(), batch(mesh, SHORT), int(2.5 * WEIGHTS)
    mine = rows(mesh, x)
    plan = autoshard.make_plan(twin, (2,), mine, **options(optimizer="sgd", memory_budget=budget))
    same = parallelize(twin, mesh, mine, plan=plan, optimizer="sgd", memory_budget=budget).plan
    assert (same.peak_memory, same.memory, same.spans) == (plan.peak_memory, plan.memory, plan.spans)
    for change in ({"optimizer": "adamw"}, {"optimizer": "sgd", "accumulation": True}):
        with refused("The plan does not fit: it needs"):
            parallelize(twin, mesh, mine, plan=plan, memory_budget=budget, **change)
    small = autoshard.CostModel.preset("cpu", device_memory=2 * WEIGHTS)
    with refused("The plan does not fit: it needs.*default"):
        parallelize(twin, mesh, mine, plan=plan, optimizer="sgd", cost_model=small)
    with warned(mesh, "The plan was made for a memory_budget"):
        model = parallelize(twin, mesh, mine, plan=plan)
    assert model.plan.memory["optimizer state"] == 2 * WEIGHTS
    assert 4 * WEIGHTS < model.plan.peak_memory <= model.plan.memory_budget
    train_both(mesh, model, twin, x)


@on_ranks(2)
def test_later_calls_keep_a_stored_plans_budget(mesh):
    twin, short, long = stack(), batch(mesh, SHORT), batch(mesh, LONG)
    given = too_tight_for_replicas(mesh, twin)
    plan = autoshard.make_plan(twin, (2,), rows(mesh, short), **given)
    model = parallelize(twin, mesh, rows(mesh, short), plan=plan, **options())
    train_both(mesh, model, twin, long)
    assert model.plan.peak_memory <= model.plan.memory_budget == given["memory_budget"]
    with refused("that of the plan that was passed"):
        model(rows(mesh, batch(mesh, 8 * LONG)))
