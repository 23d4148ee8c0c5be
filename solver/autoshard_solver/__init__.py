"""An ILP over choices, pairwise costs and resource limits. `search` states the formulation."""

from .errors import Infeasible, SolverError, SolverTimeout
from .problem import Problem, Solution
from .search import solve, solve_fixed

__all__ = ["Infeasible", "Problem", "Solution", "SolverError", "SolverTimeout", "solve", "solve_fixed"]
