"""The linear relaxation, solved by column generation.

An LP over a few choices prices the limits and covers. Message passing over all choices then gives a lower bound at
those prices, and the choices that the next LP should add.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .backend import solve_linear, time_left
from .dual import Costs, Dual
from .messages import Sweeper
from .presolve import Core, consistent, mask
from .program import formulate

DIRECT_PAIRS = 6000  # Up to this many pairs, one LP over all of them is quicker.
_ROUNDS = 40
_PATIENCE = 3  # Rounds in a row that may make little progress.
_BURSTS = 8  # Per round, at most.
_SWEEPS = 5  # Per burst, each way.


class Relaxation(NamedTuple):
    """The best bound so far (from `Dual.bound`), the choices that the last LP used, and if it met the hard limits."""

    reduced: Costs
    used: np.ndarray
    fits: bool


class _Master(NamedTuple):
    """The optimum of one LP over a few choices, with its prices."""

    objective: float
    overflows: bool
    used: np.ndarray
    limit_prices: np.ndarray
    cover_prices: np.ndarray
    messages: np.ndarray


def _master(dual: Dual, core: Core | None, penalties: np.ndarray, size: float, deadline: float) -> _Master | None:
    """Solve the LP over a core, with the hard limits made soft at `penalties` so that it always has prices."""
    if core is None:
        return None
    hard = np.isinf(dual.model.overflow_costs)
    form = formulate(replace(dual.model, overflow_costs=np.where(hard, penalties, dual.model.overflow_costs)), core)
    optimum = solve_linear(form.program, size or form.program.typical_size(), deadline)
    if optimum is None:
        return None
    objective, values, duals = optimum
    overflows = bool((values[len(values) - len(hard) :][hard] > 1e-6).any())
    used = core.choices & (np.append(values, 1.0)[form.choice_columns] > 1e-6)
    limit_prices = -duals[form.limit_rows] * form.limit_scales
    return _Master(objective, overflows, used, limit_prices, duals[form.cover_rows], duals[form.layout_rows])


def _promising(dual: Dual, reduced: Costs, known: np.ndarray, per_node: int) -> np.ndarray:
    """Return the new choices with the lowest bounds. A fractional optimum needs some that no rounding takes."""
    bounds = np.where(known, np.inf, dual.conditional(reduced)[0])
    lowest = np.argsort(bounds, kind="stable")[: per_node * len(dual.model.graph.starts)]
    return mask(lowest, len(known)) & np.isfinite(bounds)


def _magnitudes(dual: Dual) -> tuple[float, np.ndarray]:
    """Return a cost that no solution exceeds, and a typical amount of each limit."""
    model, extent = dual.model, dual.extent()
    soft = np.isfinite(model.overflow_costs)
    ceiling = extent[0] + model.overflow_costs[soft] @ (extent[1:] - model.bounds)[soft].clip(min=0)
    amounts = np.maximum(np.where(np.isfinite(model.bounds), abs(model.bounds), 0.0), 1e-3 * extent[1:])
    return ceiling, np.where(amounts > 0, amounts, 1.0)


def relax(dual: Dual, core: Core, seeds: np.ndarray, tolerance: float, deadline: float) -> Iterator[Relaxation]:
    """Yield better relaxations, until one is within `tolerance` of its LP or the bound stalls.

    `seeds` are choices to start from. A bound of inf proves that the core is infeasible.
    """
    model = dual.model
    ceiling, amounts = _magnitudes(dual)
    prices = np.zeros(len(model.bounds))
    costs = dual.price(prices, np.zeros(len(model.shares.cover_floor)))
    messages = np.zeros(len(model.graph.layout_side))
    best = dual.bound(costs, messages)
    sweeper = Sweeper(model.graph, dual.core) if len(dual.core.pairs) > DIRECT_PAIRS else None
    tried = kept = used = seeds & core.choices if sweeper else core.choices
    yield Relaxation(best, used, False)

    # `goal` is the last LP's objective and `size` its magnitude. Going over a hard limit by its typical amount
    # costs `pressure * size`, which rises until the LP stays within the limits.
    goal, size, pressure, stalls, spread = math.inf, 0.0, 4.0, 0, math.inf
    for _ in range(_ROUNDS):
        if sweeper:
            previous = -math.inf
            for _ in range(_BURSTS):
                time_left(deadline)
                sweeper.sweep(costs.choices, costs.pairs, messages, _SWEEPS)
                reduced = dual.bound(costs, messages)
                best = max(best, reduced, key=lambda bound: bound.constant)
                missing = goal - reduced.constant
                if missing <= tolerance * size or reduced.constant - previous <= 0.05 * missing:
                    break
                previous = reduced.constant
            kept = kept | used | sweeper.round(costs.choices, costs.pairs, messages)
            tried = kept | _promising(dual, reduced, kept, 2**stalls) if goal < math.inf else kept
        size = size or abs(best.constant)
        penalties = pressure * (size or 1e-3 * ceiling or 1.0) / amounts
        master = _master(dual, consistent(model.graph, Core(tried, core.pairs)), penalties, size, deadline)
        if master is None:
            return
        if abs(master.limit_prices - prices) @ amounts > size:
            messages[:] = 0.0  # Messages made for very different prices are worse than none.
        goal, prices, used = master.objective, master.limit_prices, master.used
        costs = dual.price(prices, master.cover_prices)
        if not sweeper:
            best = max(best, dual.bound(costs, master.messages), key=lambda bound: bound.constant)
        if best.constant > 1.001 * ceiling + 1e-9 * (prices @ amounts):
            yield Relaxation(best._replace(constant=math.inf), used, False)
            return
        yield Relaxation(best, used, not master.overflows)

        size = size if master.overflows else abs(goal)
        stalls = stalls + 1 if goal - best.constant > 0.9 * spread else 0
        spread = goal - best.constant
        if not sweeper or stalls == _PATIENCE or spread <= (0.05 if master.overflows else tolerance) * abs(goal):
            if not master.overflows or pressure > 1e9:
                return
            size, pressure, stalls, spread = max(size, abs(goal)), 16 * pressure, 0, math.inf
