"""The ILP over a core of a model, as a sparse matrix."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from .model import Model, join
from .presolve import Core, fold, mask

_PRESOLVE_PAIRS = 1000
_ROW_SIZE = 1e3  # A limit's row is scaled to this, well above the tolerances of HiGHS.


class SparseProgram:
    """Minimise `offset + costs @ x` over `0 <= x <= ceilings`, with each row between its `lower` and `upper`."""

    def __init__(self) -> None:
        self.offset = 0.0
        self.presolve = True  # Whether the presolve of HiGHS is likely to pay.
        self.costs, self.ceilings, self.lower, self.upper = (np.zeros(0) for _ in range(4))
        self.integer = np.zeros(0, bool)
        self._entries: list[tuple[np.ndarray, ...]] = []

    def add_columns(self, costs: np.ndarray, ceilings: ArrayLike = 1.0, integer: bool = False) -> np.ndarray:
        """Add variables and return their indices."""
        self.costs = np.append(self.costs, costs)
        self.ceilings = np.append(self.ceilings, np.broadcast_to(ceilings, len(costs)))
        self.integer = np.append(self.integer, np.full(len(costs), integer))
        return np.arange(len(self.costs) - len(costs), len(self.costs))

    def add_rows(self, wanted: np.ndarray, lower: ArrayLike, upper: ArrayLike) -> np.ndarray:
        """Add a row wherever `wanted` is set. Return each one's index, and -1 elsewhere."""
        rows = _spread(len(self.lower) + np.arange(wanted.sum()), wanted)
        self.lower = np.append(self.lower, np.broadcast_to(lower, len(wanted))[wanted])
        self.upper = np.append(self.upper, np.broadcast_to(upper, len(wanted))[wanted])
        return rows

    def put(self, rows: ArrayLike, columns: ArrayLike, values: ArrayLike) -> None:
        """Set coefficients, skipping those whose row or column is -1."""
        row, column, value = np.broadcast_arrays(rows, columns, values)
        keep = (row >= 0) & (column >= 0) & (value != 0)
        self._entries.append((row[keep], column[keep], value[keep]))

    def typical_size(self) -> float:
        """Guess the magnitude of the objective."""
        costs = np.abs(self.costs[self.costs != 0])
        return abs(self.offset) + (float(np.median(costs)) if len(costs) else 0.0) or 1.0

    def matrix(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the coefficients by row: where each row starts, the columns and the values."""
        rows, columns, values = (np.concatenate(part) for part in zip(*self._entries, strict=True))
        order = np.argsort(rows, kind="stable")
        return np.searchsorted(rows[order], np.arange(len(self.lower) + 1)), columns[order], values[order]


@dataclass(frozen=True)
class StatedCore:
    """A program, and the column or row of each part of the model in it (-1 if it has none)."""

    program: SparseProgram
    choice_columns: np.ndarray
    term_columns: np.ndarray
    step_columns: np.ndarray
    layout_rows: np.ndarray
    cover_rows: np.ndarray
    limit_rows: np.ndarray
    limit_scales: np.ndarray


def _spread(indices: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    result = np.full(len(wanted), -1)
    result[wanted] = indices
    return result


def formulate(model: Model, core: Core) -> StatedCore:
    """State the ILP over a consistent core. Fixed nodes and the edges that touch them get no variables."""
    graph, shares, program = model.graph, model.shares, SparseProgram()
    choice_values, pairs = fold(model, core)
    floors = np.minimum.reduceat(np.where(core.choices, choice_values, np.inf), graph.starts[:-1], axis=1)
    program.offset = floors[0].sum()

    undecided = np.bincount(graph.choice_node[core.choices]) > 1
    free = core.choices & undecided[graph.choice_node]
    choice_values = choice_values[:, free] - floors[:, graph.choice_node[free]]
    x = _spread(program.add_columns(choice_values[0], integer=True), free)
    program.put(program.add_rows(undecided, 1, 1)[graph.choice_node], x, 1.0)

    ends, pair_values = graph.pair_layouts.take(pairs, axis=1), graph.pair_values.take(pairs, axis=1)
    program.presolve = len(pairs) <= _PRESOLVE_PAIRS
    y = program.add_columns(pair_values[0], np.inf)
    layout_rows = program.add_rows(mask(ends, len(graph.layout_side)), 0, 0)
    program.put(layout_rows[ends], y, 1.0)
    program.put(layout_rows[graph.link_layout], x[graph.link_choice], -1.0)

    groups = mask(shares.choice_group[core.choices], len(shares.group_node))
    terms = groups[shares.term_group] & np.isfinite(shares.term_values[0])
    z = _spread(program.add_columns(shares.term_values[0, terms]), terms)
    split = np.bincount(shares.group_node[groups]) > 1
    term_rows = program.add_rows(terms & split[shares.group_node[shares.term_group]], -np.inf, 0)
    program.put(term_rows, z, 1.0)
    program.put(term_rows[shares.term_links[0]], x[shares.term_links[1]], -1.0)

    stepped = shares.steps > 0
    steps = _spread(program.add_columns(np.zeros(stepped.sum()), shares.steps[stepped], integer=True), stepped)
    step_rows = program.add_rows(stepped, 0, 0)
    program.put(step_rows, steps, -1.0)
    program.put(step_rows[shares.term_share], z, shares.steps[shares.term_share])

    cover, term, coefficient = shares.cover_entries
    cover_rows = program.add_rows(np.ones(len(shares.cover_floor), bool), shares.cover_floor, np.inf)
    program.put(cover_rows[cover], z[term], coefficient)
    local_rows = program.add_rows(terms[shares.local_demand], 0, np.inf)
    program.put(local_rows, z[shares.local_demand], -1.0)
    program.put(local_rows[shares.local_supply[0]], z[shares.local_supply[1]], 1.0)

    usage = np.concatenate([choice_values[1:], pair_values[1:], shares.term_values[1:, terms]], axis=1)
    limited, soft = np.isfinite(model.bounds), np.isfinite(model.overflow_costs)
    room = np.where(limited, model.bounds - floors[1:].sum(axis=1), 0.0)
    sizes = np.maximum(np.abs(room), np.abs(usage).max(axis=1, initial=0.0))
    sizes = np.maximum(sizes, 1e-4 * np.abs(floors[1:]).sum(axis=1))  # Keeps rounding in `room` below tolerance.
    scales = _ROW_SIZE / np.where(sizes > 0, sizes, 1.0)
    limit_rows = program.add_rows(limited, -np.inf, room * scales)
    program.put(limit_rows[:, None], join([x[free], y, z[terms]]), usage * scales[:, None])
    program.put(limit_rows[soft], program.add_columns((model.overflow_costs / scales)[soft], np.inf), -1.0)
    return StatedCore(program, x, z, steps, layout_rows, cover_rows, limit_rows, scales)
