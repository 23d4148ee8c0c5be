"""The ILP's time and memory are those of the simulation, and the search needs no baseline to find a good plan."""

import dataclasses
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard

import autoshard
from autoshard.planner import search
from autoshard.planner.fit.stage import StageFitter
from autoshard.solve.restrictions import baseline_masks, baseline_roles
from autoshard_solver import Infeasible, SolverError, SolverTimeout, solve
from tests.planner.test_memory import Stack, large_plan
from tests.twins import refused

H100 = autoshard.CostModel.preset("h100")


@pytest.fixture(scope="module")
def free():
    return large_plan((2, 8), blocks=8, cost_model=H100)


def solved(plan, baseline, budget, **changes):
    """The ILP's objective and memory for a baseline within the budget, and the simulation of the same choices."""
    options = dataclasses.replace(plan.options, memory_budget=int(budget), budget_given=True, **changes)
    # The ILP prices each op and each collective by itself.
    options = dataclasses.replace(options, prices_fusion=False, passes=tuple(set(options.passes) - {"overlap"}))
    searcher = search.PlanSearch(plan.solver.planner.analysis, options, lambda phase: None)
    problem = searcher.formulation.problem(budget)
    masks = baseline_masks(searcher.space, baseline_roles(searcher.space)[baseline])
    solution = solve(problem, allowed=masks, gap=1e-4)
    memory = solution.usage[-1] + budget - problem.limits[-1].bound  # at the end of forward
    return solution.objective, memory, searcher.fitter(tuple(solution.choices)).fit(int(budget))


@pytest.mark.parametrize("baseline", ["DDP", "FSDP", "HSDP", "FSDP+TP"])
def test_the_objective_is_the_simulated_time(free, baseline):
    objective, _, simulation = solved(free, baseline, 80 * 2**30)
    assert objective == pytest.approx(simulation.step_time, rel=0.15)


@pytest.mark.parametrize("baseline", ["FSDP", "FSDP+TP"])
def test_under_a_tight_budget_so_are_its_time_and_its_memory(free, baseline):
    """With tensor parallelism, what is saved is the gathered copy of a sequence, and not the shard that was made."""
    loose = solved(free, baseline, 80 * 2**30)[2]
    objective, memory, simulation = solved(free, baseline, 0.6 * loose.peak)
    assert simulation.decisions.recomputed
    assert memory == pytest.approx(simulation.peak, rel=0.1)
    assert objective == pytest.approx(simulation.step_time, rel=0.15)


def test_gathering_again_on_a_slow_network_is_priced_in_full():
    class SlowLinks(autoshard.CostModel):
        def collective_time(self, collective):
            return 20 * super().collective_time(collective)

    slow = SlowLinks.preset("h100")
    with torch.device("meta"):
        plan = autoshard.make_plan(Stack(16, 2048), (16,), (torch.empty(64, 2048),), cost_model=slow)
    keeping, _, kept = solved(plan, "FSDP", 80 * 2**30)
    regathering, _, again = solved(plan, "FSDP", 0.4 * kept.peak)
    assert again.step_time > 1.2 * kept.step_time
    assert regathering - keeping == pytest.approx(again.step_time - kept.step_time, rel=0.3)


@pytest.mark.parametrize("share", [1.0, 0.5, 0.35])
def test_the_free_search_is_as_good_as_the_baselines(free, share, monkeypatch):
    budget = int(share * free.peak_memory)
    best = min(other.step_time for other in free.replan(memory_budget=budget).baselines.values() if other.fits)
    monkeypatch.setattr(search, "baseline_roles", lambda mesh: {})
    alone = free.replan(memory_budget=budget)
    assert not alone.baselines and alone.step_time <= 1.05 * best


def test_hiding_the_baselines_changes_nothing(free):
    options = {"memory_budget": free.peak_memory // 2}
    assert free.replan(baselines=False, **options).decisions == free.replan(**options).decisions


def test_the_gap_is_that_of_the_plan_that_won(free, monkeypatch):
    """Where the simulation prefers a baseline that the ILP finds much slower, the gap must say so."""
    fit = StageFitter.fit

    def favouring_tensor_parallelism(self, target, known):
        simulation = fit(self, target, known)
        splits = any(layout[1] != "replicate" for layout in simulation.decisions.used_as)
        return simulation if splits else simulation._replace(optimizer_time=1000.0)

    monkeypatch.setattr(StageFitter, "fit", favouring_tensor_parallelism)
    plan = free.replan()
    assert plan.found_by == "FSDP+TP"
    assert plan.optimality_gap == pytest.approx(1 - free.step_time / plan.step_time, abs=0.15)
    assert plan.optimality_gap > 0.1 > free.optimality_gap


def test_the_time_limit_covers_all_solves(free, monkeypatch):
    clock, limits = [0.0], []

    def slow(problem, time_limit, **rest):
        limits.append(time_limit)
        clock[0] += min(time_limit, 4)
        return solve(problem, time_limit=60, **rest)

    monkeypatch.setattr(search.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(search, "solve", slow)
    plan = free.replan(time_limit=10)
    assert plan.timed_out and clock[0] == 10
    assert ("time_limit",) in [other.misfits for other in plan.baselines.values()]


@pytest.mark.parametrize(
    ("solver", "fault", "message"),
    [
        ("planner.search", SolverError("costs must be finite"), "The ILP solver failed: costs must be finite"),
        ("solve.saving", SolverError("HiGHS stopped"), "The ILP solver failed: HiGHS stopped"),
        ("planner.search", Infeasible("no solution"), "No plan meets the options"),
        ("planner.search", SolverTimeout("out of time"), "Raise time_limit"),
    ],
)
def test_only_a_timeout_of_the_solver_is_reported_as_one(free, solver, fault, message):
    with mock.patch(f"autoshard.{solver}.solve", side_effect=fault), refused(message):
        free.replan(memory_budget=free.peak_memory // 2)


def test_a_baseline_that_does_not_fit_says_why(free):
    assert free.replan(param_fraction=0.1).baselines["DDP"].misfits == ("param_fraction",)
    assert free.replan(constraints={"*.1.weight": (Shard(0), Shard(0))}).baselines["DDP"].misfits == ("constraints",)
    assert free.replan(memory_budget="2GiB").baselines["DDP"].misfits == ("memory_budget",)


def test_what_is_recomputed_is_named_by_captured_values(free):
    """So a plan still holds when an op is lowered to other ops than when the plan was made."""
    plan = free.replan(memory_budget=free.peak_memory // 3)
    analysis = plan.solver.planner.analysis
    redone = [analysis.values[number] for number, _ in plan.decisions.recomputed]
    assert redone and all(value.node is None or not value.node.backward for value in redone)
    assert plan.price(H100).peak_memory == plan.peak_memory


def test_masked_arithmetic_is_no_utilisation():
    class Attention(nn.Linear):
        def forward(self, x, keep=None):
            heads, positions = super().forward(x)[:, None], torch.arange(x.shape[1])
            mask = None if keep is None else (positions[:, None] >= positions) & keep[:, None, None]
            return nn.functional.scaled_dot_product_attention(heads, heads, heads, mask, is_causal=keep is None).sum()

    model, x = Attention(64, 64), torch.ones(2, 4096, 64)
    causal = autoshard.make_plan(model, (2,), (x,), cost_model=H100)
    masked = autoshard.make_plan(model, (2,), (x, torch.ones(2, 4096, dtype=torch.bool)), cost_model=H100)
    assert masked.flops == causal.flops and masked.utilization < causal.utilization
