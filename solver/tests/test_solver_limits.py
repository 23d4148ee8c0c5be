"""Hard limits, time limits, bad input, and what the package leaves alone."""

import itertools
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import highspy
import numpy as np
import pytest
from solver_cases import check, ladder

import autoshard_solver
from autoshard_solver import Infeasible, Problem, SolverError, SolverTimeout, solve


def run_python(code, folder):
    environment = {**os.environ, "PYTHONPATH": str(Path(autoshard_solver.__file__).parents[1])}
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True, timeout=60)
    return done.returncode, done.stdout, done.stderr


SOLVE = """
import sys, autoshard_solver as solver
problem = solver.Problem()
limit = problem.add_limit("memory", 3)
for _ in range(2):
    problem.add_usage(limit, problem.add_node([0, 1]), [2, 0])
assert solver.solve(problem).objective == 1
"""


def test_is_silent_writes_nothing_and_imports_no_torch(tmp_path):
    assert run_python(SOLVE + "assert 'torch' not in sys.modules", tmp_path) == (0, b"", b"")
    assert not list(tmp_path.iterdir())


def test_works_after_the_caller_has_run_highs_on_more_threads(tmp_path):
    code = "import highspy; h = highspy.Highs(); h.silent(); h.setOptionValue('threads', 2); h.addVar(0, 1); h.run()"
    assert run_python(code + SOLVE, tmp_path) == (0, b"", b"")


@pytest.mark.parametrize(("spare", "kept"), [(0, 4), (-1, 3)])
def test_a_limit_holds_to_the_byte(spare, kept):
    problem = Problem()
    limit = problem.add_limit("memory", 1e12 + spare)
    for index in range(8):
        problem.add_usage(limit, problem.add_node([0, 1 + index]), [2.5e11, 0])
    solution = solve(problem, gap=0)
    check(problem, solution)
    assert solution.choices == [1] * (8 - kept) + [0] * kept


@pytest.mark.parametrize("seed", range(20))
def test_continuous_shares_fill_a_limit_without_passing_it(seed):
    rng = np.random.default_rng(seed)
    problem = Problem()
    limit = problem.add_limit("memory", rng.uniform(1e11, 2e11))
    for _ in range(20):
        node = problem.add_node(rng.random(2) * 1e-9)
        save = problem.add_share(node, [0, 0], {limit: rng.uniform(1e10, 1e11, 2)})
        problem.add_cover([save, problem.add_share(node, rng.random(2))])
    solution = solve(problem)
    check(problem, solution)
    assert solution.usage[0] == pytest.approx(problem.limits[0].bound, rel=1e-8)


def test_tiny_costs_count_beside_huge_ones():
    problem = Problem()
    limit = problem.add_limit("memory", 3)
    for index in range(6):
        problem.add_usage(limit, problem.add_node([1e3, 1e3, 1e3, 1e-9 * (6 - index), 0]), [0, 0, 0, 0, 1])
    assert solve(problem, gap=0).choices == [4, 4, 4, 3, 3, 3]


def test_a_large_problem_is_proved_infeasible():
    with pytest.raises(Infeasible):
        solve(ladder(0, 20, 2, tightness=-0.01))


def test_a_failure_of_highs_loses_no_solution(monkeypatch):
    problem = Problem()
    problem.add_node([2, 1])
    monkeypatch.setattr(highspy.Highs, "getModelStatus", lambda _: highspy.HighsModelStatus.kSolveError)
    solution = solve(problem, hints=[[0]])
    assert (solution.choices, solution.bound) == ([0], 1)
    with pytest.raises(SolverError, match="HiGHS stopped"):
        solve(problem)


def test_an_empty_problem_and_an_endless_limit():
    problem = Problem()
    assert solve(problem) == autoshard_solver.Solution([], [], 0.0, 0.0, False, [])
    problem.add_usage(problem.add_limit("memory", math.inf), problem.add_node([2, 1]), [0, 1e12])
    assert solve(problem).choices == [1]


def test_stopping_at_any_point_gives_a_truthful_answer(monkeypatch):
    problem = ladder(1, 16, 2)
    counter = itertools.count()
    monkeypatch.setattr(time, "monotonic", lambda: 0.0 * next(counter))
    optimum = solve(problem, gap=1e-6).objective
    outcomes, total = set(), next(counter)
    for readings in *range(0, total, total // 8), total - 3:
        # A clock that jumps past the deadline at a given reading.
        clock = itertools.chain(itertools.repeat(0.0, 1 + readings), itertools.repeat(100.0))
        monkeypatch.setattr(time, "monotonic", clock.__next__)
        try:
            solution = solve(problem, gap=1e-6)
        except SolverTimeout:
            outcomes.add("nothing")
            continue
        check(problem, solution)
        assert solution.bound <= optimum * (1 + 1e-9)
        assert solution.timed_out or solution.gap <= 2e-6
        outcomes.add("stopped" if solution.timed_out else "finished")
        if not solution.timed_out:
            break
    assert outcomes >= {"nothing", "stopped"}


@pytest.mark.parametrize(
    "misuse",
    [
        lambda p: p.add_node([]),
        lambda p: p.add_node([math.nan]),
        lambda p: p.add_node([[1.0]]),
        lambda p: p.add_edge(0, 1, [0, 0], [0, 0], [[1]]),
        lambda p: p.add_edge(0, 0, [0, 1], [0, 0], [[1]]),
        lambda p: p.add_edge(0, 0, [0], [0, 0], [[1]]),
        lambda p: p.add_limit("memory", math.nan),
        lambda p: p.add_limit("overlap", 0, -1),
        lambda p: p.add_usage(1, 0, [1, 1]),
        lambda p: p.add_usage(0, 0, [1, math.inf]),
        lambda p: p.add_share(None, [1, 1]),
        lambda p: p.add_share(0, [1, 1], steps=0),
        lambda p: p.add_cover([0]),
        lambda p: solve(p, hints=[[2]]),
        lambda p: solve(p, allowed={0: [True]}),
        lambda p: solve(p, gap=-1),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(misuse):
    problem = Problem()
    problem.add_node([2, 1])
    problem.add_limit("memory", 1)
    with pytest.raises(SolverError):
        misuse(problem)
    assert solve(problem) == autoshard_solver.Solution([1], [], 1.0, 1.0, False, [0.0])
