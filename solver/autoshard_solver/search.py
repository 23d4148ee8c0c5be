"""The formulation, and the search that solves it.

    x[n, i]     binary      node n takes choice i
    y[e, r, c]  in [0, 1]   edge e joins layout r to layout c
    z[s, i]     in [0, 1]   share s, if its node takes choice i; the share is f[s] = sum_i z[s, i]
    o[k]        >= 0        the overflow of soft limit k; 0 for a hard one

    minimise    costs . (x, y, z) + overflow_costs . o
    such that   sum_i x[n, i] = 1                                       for each node
                sum_c y[e, r, c] = sum of x[u, i] over rows[i] = r      for each row of an edge (u, v)
                sum_r y[e, r, c] = sum of x[v, j] over columns[j] = c   for each column
                z[s, i] <= x[node of s, i], and steps * f[s] is whole   for each share
                sum of f[s] over its shares >= f[at_least], or 1        for each cover
                usage[k] . (x, y, z) - o[k] <= bound[k]                 for each limit


A large problem has far more variables than its optimum needs, so HiGHS sees only a core of them:

1. `presolve` drops what is forbidden, or alone breaks a hard limit.
2. `relax` finds a lower bound, and the few choices that the linear relaxation uses. The ILP over those is often
   within the gap already.
3. Otherwise `dual` bounds the solutions that use each choice and pair, and the core grows in that order. The
   optimum is at least the lesser of the core's own bound and that of the best thing left out, so the gap is certified.
"""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from .backend import time_left
from .dual import Dual
from .errors import Infeasible, SolverError, SolverTimeout
from .incumbent import Incumbent
from .model import Model, flatten
from .presolve import Core, consistent, reduce
from .problem import Problem, Solution
from .relax import relax

FIRST_WIDTH = 2000  # The number of choices and pairs that the core first grows by.
_GROWTH = 4
_HINT_SECONDS = 0.5  # Hints get this long in all, even under a shorter time limit.
_PRECISION = 1e-9  # A smaller relative gap is rounding error.


def solve(
    problem: Problem,
    *,
    time_limit: float = 60,
    gap: float = 0.01,
    hints: Sequence[Sequence[int]] = (),
    allowed: Mapping[int, ArrayLike] | None = None,
) -> Solution:
    """Return a solution within the relative `gap` of the optimum, or the best one found in `time_limit` seconds.

    Each hint has a choice per node; the result is no worse than any that is feasible. `allowed` masks the choices
    of some nodes, for this solve only. Raises Infeasible if there is no solution, and SolverTimeout if none was found.
    """
    deadline = time.monotonic() + time_limit
    if not (gap >= 0 and time_limit >= 0):
        raise SolverError(f"gap and time_limit must be at least 0, not {gap} and {time_limit}")
    counts = [len(node.costs) for node in problem.nodes]
    for hint in hints:
        _check_choices(problem, hint)
    model = flatten(problem)
    choices = np.ones(model.graph.starts[-1], bool)
    for node, keep in (allowed or {}).items():
        if not 0 <= node < len(counts) or np.shape(keep) != (counts[node],):
            raise SolverError(f"allowed[{node}] must be a mask over the choices of an existing node")
        choices[model.graph.starts[node] : model.graph.starts[node + 1]] = keep

    search = _BoundedSearch(problem, model, gap, deadline)
    search.run(choices, hints)
    solution = search.best.solution
    if solution is None:
        time_left(deadline)
        if search.failure:
            raise search.failure
        raise Infeasible("no solution meets the hard limits with the choices that are allowed")
    bound = min(float(search.bound), solution.objective)
    return replace(solution, bound=bound, timed_out=search.timed_out or time.monotonic() >= deadline)


def solve_fixed(problem: Problem, choices: Sequence[int], *, time_limit: float = 60) -> Solution:
    """Return these choices with the best shares for them, and so their objective and their usage of each limit.

    Raises Infeasible if they are forbidden, or break a hard limit whatever the shares.
    """
    _check_choices(problem, choices)
    allowed = {node: np.arange(len(problem.nodes[node].costs)) == choice for node, choice in enumerate(choices)}
    return solve(problem, time_limit=time_limit, gap=0, allowed=allowed)


def _check_choices(problem: Problem, choices: Sequence[int]) -> None:
    counts = [len(node.costs) for node in problem.nodes]
    if len(choices) != len(counts) or not all(0 <= i < count for i, count in zip(choices, counts, strict=True)):
        raise SolverError(f"there must be a valid choice for each of the {len(counts)} nodes")


class _BoundedSearch:
    """The state of one solve, in which `best` falls and `bound` rises until they are within the gap."""

    def __init__(self, problem: Problem, model: Model, gap: float, deadline: float) -> None:
        self.model, self.gap, self.deadline = model, max(gap, _PRECISION), deadline
        self.best = Incumbent(problem, model, deadline)
        self.bound = -math.inf
        self.timed_out = False
        self.failure: SolverError | None = None

    def run(self, choices: np.ndarray, hints: Sequence[Sequence[int]] = ()) -> None:
        """Search among `choices`, until done or out of time."""
        core = reduce(self.model, choices)
        if core is None:
            return
        try:
            self._close_gap(core, hints)
        except SolverTimeout:
            self.timed_out = True
        except SolverError as error:  # HiGHS gave up. What has been found and proved so far still holds.
            self.failure = error

    def _close_gap(self, core: Core, hints: Sequence[Sequence[int]]) -> None:
        seeds = np.zeros_like(core.choices)
        hint_deadline = max(self.deadline, time.monotonic() + _HINT_SECONDS)
        for hint in hints:
            self.best.take_hint([int(choice) for choice in hint], core, hint_deadline)
            seeds |= self.best.mask(list(hint))
        for part, outside in self._cores(core, seeds):
            # A part that cannot certify the gap by its own bound is only there to find a good solution.
            last = outside >= self._needed()
            target = self.bound + self.gap * abs(self.bound) / (1 + self.gap) if self.gap < math.inf else math.inf
            inside = self.best.improve(part, self.gap if last else self.gap / 4, target) if part else math.inf
            self.bound = max(self.bound, min(inside, outside))
            if last or self.bound >= self._needed():
                return

    def _needed(self) -> float:
        """Return the lower bound that would prove the best solution good enough."""
        objective = self.best.objective
        return objective - self.gap * abs(objective) if 0 < abs(objective) < math.inf else objective

    def _cores(self, core: Core, seeds: np.ndarray) -> Iterator[tuple[Core | None, float]]:
        """Yield growing parts of a core, each with a lower bound on the solutions outside it."""
        graph, dual = self.model.graph, Dual(self.model, core)
        halfway = (time.monotonic() + self.deadline) / 2
        for relaxation in relax(dual, core, seeds, min(self.gap, 0.1) / 4, self.deadline):
            self.bound = relaxation.reduced.constant
            if relaxation.fits and time.monotonic() > halfway:
                self.timed_out = True  # A solution matters more than a better bound.
                break
        if self.bound == math.inf:
            return
        yield consistent(graph, Core(relaxation.used, core.pairs)), self.bound

        by_choice, by_pair = dual.conditional(relaxation.reduced)
        ranked = np.sort(np.concatenate([by_choice[core.choices], by_pair[dual.core.pairs]]))
        width = FIRST_WIDTH
        while True:
            count = int(np.searchsorted(ranked, self._needed()))
            count = count if count <= 2 * width else width
            outside = ranked[count] if count < len(ranked) else math.inf
            # Known good choices stay, with all the pairs among them.
            kept = relaxation.used | (self.best.mask(self.best.solution.choices) if self.best.solution else False)
            known = consistent(graph, Core(kept, core.pairs))
            pairs = core.pairs[by_pair[core.pairs] < outside]
            choices = kept | (by_choice < outside)
            yield consistent(graph, Core(choices, np.union1d(pairs, known.pairs) if known else pairs)), outside
            width *= _GROWTH
