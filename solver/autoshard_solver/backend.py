"""PuLP and HiGHS: the only module that knows either."""

import importlib
import math
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import highspy
import numpy as np

from .errors import SolverError, SolverTimeout
from .program import SparseProgram

# PuLP keeps the errors of the solvers that it cannot import, and with them every frame that led here, so the caller's
# model could never be freed. Another thread has no such frames.
with ThreadPoolExecutor(1) as _thread:
    _thread.submit(importlib.import_module, "pulp").result()
import pulp

_Status = highspy.HighsModelStatus
_PULP_3 = not hasattr(pulp.LpAffineExpression, "from_list")
_OBJECTIVE_SIZE = 1e4  # The objective is scaled to about this, well above the tolerances of HiGHS.
_PROBING = 1 << 15  # This presolve rule takes seconds here, finds little, and runs past the time limit.
_OPTIONS = {"mip_heuristic_run_feasibility_jump": False, "mip_detect_symmetry": False, "presolve_rule_off": _PROBING}
# With so few columns, plain branching is done sooner than restarts, strong branching and sub-MIP heuristics are.
_SMALL = 300
_SMALL_OPTIONS = {
    "mip_allow_restart": False,
    "mip_pscost_minreliable": 0,
    "mip_heuristic_run_rins": False,
    "mip_heuristic_run_rens": False,
    "mip_heuristic_run_root_reduced_cost": False,
}


class Optimum(NamedTuple):
    """The optimum of a linear relaxation. `duals` ends with a 0, so that the row -1 has no price."""

    objective: float
    values: np.ndarray
    duals: np.ndarray


class Outcome(NamedTuple):
    """The best point found, if any, and a lower bound on the objective (inf if the program is infeasible)."""

    values: np.ndarray | None
    bound: float


def time_left(deadline: float) -> float:
    """Return the seconds until `deadline`, or raise SolverTimeout if there are none."""
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        raise SolverTimeout("no solution was found in time; raise the time limit")
    return seconds


class _Highs(pulp.HiGHS):
    """PuLP's HiGHS interface, with a deadline and a starting point."""

    def __init__(self, deadline: float, start: dict[int, float], **options: Any) -> None:
        super().__init__(msg=False, output_flag=False, **options)
        self.deadline, self.start = deadline, start

    def callSolver(self, lp: Any, **_: Any) -> None:
        highs = lp.solverModel
        if self.start:
            columns, values = np.array(list(self.start), np.int32), np.array(list(self.start.values()), float)
            highs.setSolution(len(columns), columns, values)
        highs.setOptionValue("time_limit", time_left(self.deadline))
        highs.setOptionValue("threads", 1)
        if highs.run() == highspy.HighsStatus.kError and highs.getModelStatus() == _Status.kNotset:
            # HiGHS refuses a thread count other than that of a pool which the caller has already started.
            highs.setOptionValue("threads", 0)
            highs.run()


def _sum(terms: Iterable[tuple[Any, float]]) -> Any:
    return pulp.LpAffineExpression(terms) if _PULP_3 else pulp.LpAffineExpression.from_list(list(terms))


def _state(program: SparseProgram, scale: float, deadline: float, relaxed: bool = False) -> Any:
    """Build the program in PuLP. Names sort in column order, which is the order that PuLP 3 hands over."""
    lp = pulp.LpProblem("autoshard", pulp.LpMinimize)
    variables = []
    for index, (ceiling, integer) in enumerate(zip(program.ceilings.tolist(), program.integer.tolist(), strict=True)):
        time_left(deadline)
        kind = pulp.LpInteger if integer and not relaxed else pulp.LpContinuous
        variables.append(lp.add_variable(f"v{index:08}", 0, None if ceiling == math.inf else ceiling, kind))
    # The offset is the cost of a variable held at 1: PuLP 3 hands over no constant, and the relative gap needs it.
    variables.append(lp.add_variable("w", 1, 1, pulp.LpContinuous))
    lp += _sum(zip(variables, (np.append(program.costs, program.offset) * scale).tolist(), strict=True))
    starts, columns, values = (part.tolist() for part in program.matrix())
    terms = list(zip(map(variables.__getitem__, columns), values, strict=True))
    for start, end, lower, upper in zip(
        starts, starts[1:], program.lower.tolist(), program.upper.tolist(), strict=False
    ):
        time_left(deadline)
        total = _sum(terms[start:end] or [(variables[-1], 0.0)])
        lp += total == lower if lower == upper else total >= lower if upper == math.inf else total <= upper
    return lp


def solve_integer(
    program: SparseProgram, size: float, gap: float, target: float, deadline: float, start: dict[int, float]
) -> Outcome:
    """Solve a program whose objective is about `size`, until it is within `gap` or down to `target`.

    `start` has the values of some columns in a known solution.
    """
    scale = _OBJECTIVE_SIZE / size
    lp = _state(program, scale, deadline)
    options = {**_OPTIONS, "presolve": "on" if program.presolve else "off", "objective_target": target * scale}
    if len(program.costs) <= _SMALL:
        options |= _SMALL_OPTIONS
    lp.solve(_Highs(deadline, start, gapRel=gap, gapAbs=0.0, **options))
    highs = lp.solverModel
    status, info = highs.getModelStatus(), highs.getInfo()
    if status in (_Status.kInfeasible, _Status.kUnboundedOrInfeasible):
        return Outcome(None, math.inf)
    if status not in (_Status.kOptimal, _Status.kObjectiveTarget, _Status.kTimeLimit):
        raise SolverError(f"HiGHS stopped with the status {highs.modelStatusToString(status)!r}")
    found = info.primal_solution_status == highspy.SolutionStatus.kSolutionStatusFeasible
    values = np.array(highs.getSolution().col_value) if found else None
    if program.integer.any():
        return Outcome(values, info.mip_dual_bound / scale)
    return Outcome(values, info.objective_function_value / scale if status == _Status.kOptimal else -math.inf)


def solve_linear(program: SparseProgram, size: float, deadline: float) -> Optimum | None:
    """Solve the linear relaxation of a program whose objective is about `size`. Return None if that fails."""
    scale = _OBJECTIVE_SIZE / size
    lp = _state(program, scale, deadline, relaxed=True)
    lp.solve(_Highs(deadline, {}))
    if lp.solverModel.getModelStatus() != _Status.kOptimal:
        return None
    solution = lp.solverModel.getSolution()
    point = np.array(solution.col_value)[:-1]
    return Optimum(program.offset + program.costs @ point, point, np.append(solution.row_dual, 0.0) / scale)
