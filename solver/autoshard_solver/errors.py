"""The ways in which a solve ends without a solution."""


class SolverError(Exception):
    """The problem is malformed, or the solver found no solution."""


class Infeasible(SolverError):
    """The error for a problem that has no solution."""


class SolverTimeout(SolverError):
    """The time ran out before any solution was found."""
