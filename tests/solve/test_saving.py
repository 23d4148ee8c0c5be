"""Solutions of the choice between saving and recomputing are reused only where they are still the best."""

import random

import numpy as np
import pytest

from autoshard.solve import saving
from autoshard.solve.saving import RecomputeClass, SavedClass, SavingSolver, add_saving
from autoshard_solver import Problem, solve


def chain(sizes, times, bound):
    """Each value is computed from the one before, and backward reads every second."""
    tensors = []
    for index, (size, time) in enumerate(zip(sizes, times, strict=True)):
        maker = RecomputeClass(None, np.array([float(time)]), np.zeros(1), steps=4)
        if tensors:
            tensors[-1].readers[maker] = None
        tensors.append(SavedClass(None, np.array([float(size)]), maker, needed=bool(index % 2)))
    problem = Problem()
    limit = problem.add_limit("saved", bound)
    add_saving(problem, tensors, limit, None)
    return problem, limit


def test_a_solution_serves_the_lower_limits_that_it_meets(monkeypatch):
    solved = []

    def counting(problem, **options):
        solved.append(problem.limits[0].bound)
        return solve(problem, **options)

    monkeypatch.setattr(saving, "solve", counting)
    solver = SavingSolver()
    times = [solver.solve(*chain([1000, 400], [1, 3], bound), 10).objective for bound in (290, 200, 199, 300)]
    assert times == pytest.approx([2, 2, 3, 1])
    assert solved == [290, 199, 300]


@pytest.mark.slow
def test_reuse_gives_what_solving_afresh_gives():
    rng, solver = random.Random(0), SavingSolver()
    sizes = [[rng.randint(1, 20) for _ in range(6)] for _ in range(2)]
    times = [[rng.randint(1, 20) for _ in range(6)] for _ in range(2)]
    for _ in range(120):
        problem, limit = chain(rng.choice(sizes), rng.choice(times), rng.uniform(0, 40))
        expected = solve(problem, gap=0).objective
        assert solver.solve(problem, limit, 10).objective == pytest.approx(expected, rel=0.011)
