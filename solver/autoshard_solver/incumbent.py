"""The best solution so far, and the ILP solves that improve it."""

import math

import numpy as np

from .backend import solve_integer
from .model import Model
from .presolve import Core, consistent, mask
from .problem import Problem, Solution, evaluate
from .program import StatedCore, formulate

_MARGINS = (0.0, 1e-9, 1e-6, 1e-4, 1e-2, 1.0)  # In the units of a scaled row, whose size is 1,000.


class Incumbent:
    """Holds the best solution found whose hard limits hold exactly."""

    def __init__(self, problem: Problem, model: Model, deadline: float) -> None:
        self.problem, self.model, self.deadline = problem, model, deadline
        self.solution: Solution | None = None

    @property
    def objective(self) -> float:
        """The cost of the best solution, or inf while there is none."""
        return self.solution.objective if self.solution else math.inf

    def mask(self, choices: list[int]) -> np.ndarray:
        """Return a choice per node of the problem as a mask over the model's choices."""
        starts = self.model.graph.starts
        return mask(starts[:-1] + np.array([*choices, 0]), starts[-1])

    def offer(self, choices: list[int], shares: list[float]) -> np.ndarray:
        """Keep a point that meets the covers, if it is feasible and better. Return the hard limits that it breaks."""
        objective, usage = evaluate(self.problem, choices, shares)
        broken = (np.array(usage) > self.model.bounds) & np.isinf(self.model.overflow_costs)
        if objective < self.objective and not broken.any():
            self.solution = Solution(choices, shares, objective, -math.inf, False, usage)
        return broken

    def take_hint(self, choices: list[int], within: Core, until: float) -> None:
        """Offer these choices with the best shares for them, under a deadline of their own."""
        deadline, self.deadline = self.deadline, until
        try:
            self._complete(choices, within, 0.0)
        finally:
            self.deadline = deadline

    def improve(self, core: Core, gap: float, target: float = -math.inf) -> float:
        """Solve the ILP over a core, to `gap` or down to `target`. Return a lower bound for the core."""
        form = formulate(self.model, core)
        program = form.program
        size = abs(self.objective if self.solution else 0.0) or program.typical_size()
        upper, bound = program.upper.copy(), None
        slips = np.zeros(len(form.limit_rows), int)
        while slips.max(initial=0) < len(_MARGINS):
            # HiGHS lets a row slip by its tolerance. Pull such a limit in; only the first bound is then valid.
            tight = slips > 0
            program.upper[form.limit_rows[tight]] = upper[form.limit_rows[tight]] - np.take(_MARGINS, slips[tight])
            outcome = solve_integer(program, size, gap, target, self.deadline, self._start(form, core))
            if not tight.any():
                bound = outcome.bound
            if outcome.values is None:
                break
            choices, shares = self._decode(form, core, outcome.values)
            broken = self.offer(choices, shares)
            if not broken.any():
                if not 0 < abs(self.objective) < 1e-3 * size:
                    break
                size = abs(self.objective)  # The costs that matter were scaled to near the tolerance.
            elif shares and (form.choice_columns >= 0).any():
                self._complete(choices, core, gap)
                if self.objective <= (program.offset + program.costs @ outcome.values[:-1]) + 1e-6 * size:
                    break
            slips += broken
        return -math.inf if bound is None else bound

    def _complete(self, choices: list[int], within: Core, gap: float) -> None:
        """Offer these choices with the best shares for them."""
        if not self.problem.shares and not self.problem.covers:
            if within.choices[self.mask(choices)].all():
                self.offer(choices, [])
        elif core := consistent(self.model.graph, Core(self.mask(choices) & within.choices, within.pairs)):
            self.improve(core, gap)

    def _start(self, form: StatedCore, core: Core) -> dict[int, float]:
        """Return the integer columns of the best solution, if it lies in the core."""
        if not self.solution or not core.choices[taken := self.mask(self.solution.choices)].all():
            return {}
        steps = np.round(self.solution.shares * self.model.shares.steps[: len(self.solution.shares)])
        start = dict(zip(form.choice_columns.tolist(), taken.tolist(), strict=True))
        start.update(zip(form.step_columns.tolist(), steps.tolist(), strict=False))
        start.pop(-1, None)
        return start

    def _decode(self, form: StatedCore, core: Core, values: np.ndarray) -> tuple[list[int], list[float]]:
        graph, shares = self.model.graph, self.model.shares
        taken = np.flatnonzero(np.where(form.choice_columns >= 0, values[form.choice_columns] > 0.5, core.choices))
        live = (form.term_columns >= 0) & mask(shares.choice_group[taken], len(shares.group_node))[shares.term_group]
        fractions = np.bincount(shares.term_share[live], values[form.term_columns[live]], len(shares.steps))
        grid = np.maximum(shares.steps, 1)
        nearest = np.round(fractions * grid) / grid
        fractions = np.where((shares.steps > 0) | (abs(fractions - nearest) < 1e-13), nearest, fractions).clip(0, 1)
        return (taken - graph.starts[:-1])[:-1].tolist(), (fractions[: len(self.problem.shares)] + 0.0).tolist()
