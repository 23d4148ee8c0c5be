"""A problem as its author states it, and a solution to one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .errors import SolverError


class ProblemNode(NamedTuple):
    """A variable: what each of its choices costs, and uses of each limit."""

    costs: np.ndarray
    usage: dict[int, np.ndarray]


class ProblemEdge(NamedTuple):
    """The costs and resource use of each pair of two nodes' choices, as `Problem.add_edge` describes."""

    u: int
    v: int
    rows: np.ndarray
    columns: np.ndarray
    costs: np.ndarray
    usage: dict[int, np.ndarray]


class Limit(NamedTuple):
    """A bound on total usage, which is soft if it has an overflow cost."""

    name: str
    bound: float
    overflow_cost: float | None


class Share(NamedTuple):
    """A fraction from 0 to 1, as `Problem.add_share` describes."""

    node: int | None
    costs: np.ndarray
    usage: dict[int, np.ndarray]
    steps: int | None


class Cover(NamedTuple):
    """Shares that must sum to at least another share, or to 1."""

    shares: tuple[int, ...]
    at_least: int | None


@dataclass(frozen=True)
class Solution:
    """A choice per node, a fraction per share and a total per limit. No solution costs less than `bound`."""

    choices: list[int]
    shares: list[float]
    objective: float
    bound: float
    timed_out: bool
    usage: list[float]

    @property
    def gap(self) -> float:
        """How far the objective may be from the optimum, as a share of the objective."""
        excess = self.objective - self.bound
        if not excess:
            return 0.0
        return excess / abs(self.objective) if self.objective else math.inf


class Problem:
    """Nodes, edges, limits, shares and covers. Arrays are not copied, so leave them unchanged once added."""

    def __init__(self) -> None:
        self.nodes: list[ProblemNode] = []
        self.edges: list[ProblemEdge] = []
        self.limits: list[Limit] = []
        self.shares: list[Share] = []
        self.covers: list[Cover] = []

    def add_node(self, costs: ArrayLike) -> int:
        """Add a node that takes exactly one of its choices. A cost of inf forbids a choice."""
        self.nodes.append(ProblemNode(_costs(costs, 1), {}))
        return len(self.nodes) - 1

    def add_edge(
        self,
        u: int,
        v: int,
        rows: ArrayLike,
        columns: ArrayLike,
        costs: ArrayLike,
        usage: Mapping[int, ArrayLike] | None = None,
    ) -> None:
        """Charge `costs[rows[i], columns[j]]`, and use `usage[limit]` likewise, when u takes i and v takes j.

        A cost of inf forbids the pair. Edges may be parallel, and u may be v.
        """
        table = _costs(costs, 2)
        row_of, column_of = self._layouts(u, rows, table.shape[0]), self._layouts(v, columns, table.shape[1])
        self.edges.append(ProblemEdge(u, v, row_of, column_of, table, self._usage(usage or {}, table)))

    def add_limit(self, name: str, bound: float, overflow_cost: float | None = None) -> int:
        """Keep total usage at most `bound` or, given `overflow_cost`, charge that much for each unit over."""
        if not bound > -math.inf or not 0 <= (overflow_cost or 0) < math.inf:
            raise SolverError(f"limit {name!r} needs a bound above -inf and a finite overflow cost of at least 0")
        self.limits.append(Limit(name, float(bound), overflow_cost))
        return len(self.limits) - 1

    def add_usage(self, limit: int, node: int, amounts: ArrayLike) -> None:
        """Use `amounts[choice of node]` of a limit, on top of what earlier calls added."""
        _check_index("node", node, len(self.nodes))
        costs, usage = self.nodes[node]
        usage[limit] = self._usage({limit: amounts}, costs)[limit] + usage.get(limit, 0.0)

    def add_share(
        self, node: int | None, costs: ArrayLike, usage: Mapping[int, ArrayLike] | None = None, steps: int | None = None
    ) -> int:
        """Add a fraction in [0, 1] that multiplies `costs` and `usage`, each read at the choice of `node`.

        The arrays have one entry if `node` is None. Given `steps`, the fraction is a multiple of `1 / steps`.
        A cost of inf keeps the fraction at 0 under that choice.
        """
        table = _costs(costs, 1)
        if node is not None:
            _check_index("node", node, len(self.nodes))
        count = 1 if node is None else len(self.nodes[node].costs)
        if len(table) != count:
            raise SolverError(f"a share of node {node} needs {count} costs, not {len(table)}")
        if steps is not None and (steps < 1 or steps != int(steps)):
            raise SolverError(f"steps must be a positive integer or None, not {steps}")
        self.shares.append(Share(node, table, self._usage(usage or {}, table), steps))
        return len(self.shares) - 1

    def add_cover(self, shares: Sequence[int], at_least: int | None = None) -> None:
        """Require that `shares` sum to at least the share `at_least`, or to at least 1 if that is None."""
        for share in shares if at_least is None else (*shares, at_least):
            _check_index("share", share, len(self.shares))
        self.covers.append(Cover(tuple(sorted(shares)), at_least))

    def _layouts(self, node: int, layouts: ArrayLike, count: int) -> np.ndarray:
        _check_index("node", node, len(self.nodes))
        array = np.asarray(layouts)
        shape = self.nodes[node].costs.shape
        if array.shape != shape or array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= count:
            raise SolverError(f"an edge must map each of node {node}'s {shape[0]} choices to an integer below {count}")
        return array.astype(np.intp, copy=False)

    def _usage(self, usage: Mapping[int, ArrayLike], costs: np.ndarray) -> dict[int, np.ndarray]:
        tables = {}
        for limit, amounts in usage.items():
            _check_index("limit", limit, len(self.limits))
            table = np.asarray(amounts, dtype=float)
            if table.shape == costs.shape and not np.isfinite(table).all():
                table = np.where(np.isinf(costs), 0.0, table)  # What is forbidden may use anything.
            if table.shape != costs.shape or not np.isfinite(table).all():
                raise SolverError(f"usage of {self.limits[limit].name!r} must be finite and of shape {costs.shape}")
            tables[limit] = table
        return tables


def evaluate(problem: Problem, choices: Sequence[int], shares: Sequence[float]) -> tuple[float, list[float]]:
    """Return the objective and each limit's usage, summed without rounding error."""
    costs: list[float] = []
    amounts: list[list[float]] = [[] for _ in problem.limits]

    def charge(item: ProblemNode | ProblemEdge | Share, index: int | tuple[int, int], fraction: float = 1.0) -> None:
        costs.append(fraction * item.costs[index])
        for limit, table in item.usage.items():
            amounts[limit].append(fraction * table[index])

    for node, choice in zip(problem.nodes, choices, strict=True):
        charge(node, choice)
    for edge in problem.edges:
        charge(edge, (edge.rows[choices[edge.u]], edge.columns[choices[edge.v]]))
    for share, fraction in zip(problem.shares, shares, strict=True):
        if fraction:
            charge(share, 0 if share.node is None else choices[share.node], fraction)
    usage = [math.fsum(terms) for terms in amounts]
    for limit, total in zip(problem.limits, usage, strict=True):
        costs.append((limit.overflow_cost or 0.0) * max(0.0, total - limit.bound))
    return math.fsum(costs), usage


def _check_index(kind: str, index: int, count: int) -> None:
    if not 0 <= index < count:
        raise SolverError(f"there is no {kind} {index}; the problem has {count}")


def _costs(costs: ArrayLike, dimensions: int) -> np.ndarray:
    table = np.asarray(costs, dtype=float)
    if table.ndim != dimensions or not table.size or not table.min() > -math.inf:
        raise SolverError(f"costs must be a non-empty {dimensions}-D array with no NaN or -inf")
    return table
