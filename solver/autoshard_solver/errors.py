"""The ways in which a solve ends without a solution."""


class SolverError(Exception):
    """The problem is malformed, or the solver found no solution."""


class Infeasible(SolverError):
    """No solution exists."""


class SolverTimeout(SolverError):
    """The time ran out before any solution was found."""
