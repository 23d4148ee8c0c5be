"""The solver against brute force, and each shortcut against the whole ILP."""

import functools
import math

import numpy as np
import pytest
from solver_cases import brute_force, check, ladder, recomputation, small

from autoshard_solver import Infeasible, relax, search, solve, solve_fixed
from autoshard_solver.dual import Dual
from autoshard_solver.incumbent import Incumbent
from autoshard_solver.model import flatten
from autoshard_solver.presolve import reduce


@pytest.fixture(params=["direct", "messages"])
def narrow(request, monkeypatch):
    """Make small problems take the paths of large ones."""
    monkeypatch.setattr(search, "FIRST_WIDTH", 1)
    if request.param == "messages":
        monkeypatch.setattr(relax, "DIRECT_PAIRS", -1)


@functools.cache
def case(seed):
    problem = small(seed)
    return problem, *brute_force(problem)


def whole(problem):
    model = flatten(problem)
    return model, reduce(model, np.ones(model.graph.starts[-1], bool))


def assert_truthful(solution, optimum, gap):
    slack = 1e-6 * abs(optimum) + 1e-18
    assert solution.bound - slack <= optimum <= solution.objective + slack
    assert solution.gap <= gap + 1e-6
    assert not solution.timed_out


@pytest.mark.parametrize("seed", range(150))
def test_optimum_or_infeasible(seed, narrow):
    problem, optimum, _ = case(seed)
    if optimum == math.inf:
        with pytest.raises(Infeasible):
            solve(problem, gap=0)
        return
    for gap in 0, 0.3:
        solution = solve(problem, gap=gap)
        check(problem, solution)
        assert_truthful(solution, optimum, gap)


@pytest.mark.parametrize("seed", range(40))
def test_allowed_holds_for_one_solve_even_against_a_hint(seed):
    problem, free, choices = case(seed)
    rng = np.random.default_rng(seed)
    allowed = {index: rng.random(len(node.costs)) < 0.8 for index, node in enumerate(problem.nodes) if index % 2}
    optimum, _ = brute_force(problem, allowed)
    if optimum == math.inf:
        with pytest.raises(Infeasible):
            solve(problem, allowed=allowed)
    else:
        solution = solve(problem, gap=0, allowed=allowed, hints=[choices])
        assert all(keep[solution.choices[node]] for node, keep in allowed.items())
        assert_truthful(solution, optimum, 0)
    if choices is not None:
        assert_truthful(solve(problem, gap=0), free, 0)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("time_limit", [0, 60])
def test_never_worse_than_a_hint(seed, time_limit):
    problem, optimum, choices = case(seed)
    if choices is not None:
        solution = solve(problem, gap=10, time_limit=time_limit, hints=[[0] * len(choices), choices])
        check(problem, solution)
        assert solution.objective == pytest.approx(optimum, rel=1e-6, abs=1e-18)


@pytest.mark.parametrize("seed", range(40))
def test_given_choices_get_their_objective(seed):
    problem, rng = small(seed), np.random.default_rng(seed)
    choices = [int(rng.integers(len(node.costs))) for node in problem.nodes]
    cost, _ = brute_force(problem, {n: np.arange(len(problem.nodes[n].costs)) == i for n, i in enumerate(choices)})
    if cost == math.inf:
        with pytest.raises(Infeasible):
            solve_fixed(problem, choices)
    else:
        solution = solve_fixed(problem, choices)
        assert solution.choices == choices and solution.objective == pytest.approx(cost, rel=1e-6, abs=1e-18)


@pytest.mark.parametrize("seed", range(40))
def test_any_prices_bound_every_solution(seed):
    problem, optimum, choices = case(seed)
    if choices is None:
        return
    model, core = whole(problem)
    graph, dual, rng = model.graph, Dual(model, core), np.random.default_rng(seed)
    taken = Incumbent(problem, model, math.inf).mask(choices)
    paired = np.isin(graph.pair_layouts, graph.link_layout[taken[graph.link_choice]]).all(axis=0)
    for size in 0, 0.01 * abs(optimum), abs(optimum):
        limits = size * rng.normal(size=len(model.bounds)) / (1 + model.bounds)
        costs = dual.price(limits, size * rng.normal(size=len(model.shares.cover_floor)))
        reduced = dual.bound(costs, size * rng.normal(size=len(graph.layout_side)))
        by_choice, by_pair = dual.conditional(reduced)
        assert max(reduced.constant, *by_choice[taken], *by_pair[paired]) <= optimum + 1e-6 * abs(optimum) + 1e-18


@pytest.mark.parametrize(
    "problem",
    [
        ladder(0, 12, 1),
        ladder(1, 6, 2, tightness=0.1),
        ladder(2, 5, 2, noise=1e-3),
        ladder(3, 6, 2, edge_cost=1e-9),
        recomputation(0, 30),
    ],
    ids=["one axis", "tight", "noise", "ties", "no nodes"],
)
def test_cores_agree_with_the_whole_ilp(problem, narrow):
    model, core = whole(problem)
    reference = Incumbent(problem, model, math.inf)
    reference.improve(core, 0.0)
    for gap in 1e-4, 0.02:
        solution = solve(problem, gap=gap)
        check(problem, solution)
        assert_truthful(solution, reference.objective, gap)
    assert solve(problem, gap=gap) == solution
