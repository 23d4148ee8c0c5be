"""A problem as flat arrays, so that each later step is a few numpy calls whatever the size of the graph.

Choices, layouts (the rows and columns of all edges), pairs and terms are each numbered across the whole problem.
A `values` array has the cost in row 0, and the usage of limit k in row k + 1.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from .problem import Cover, Problem, ProblemEdge, ProblemNode, Share


@dataclass(frozen=True)
class FlatGraph:
    """The nodes and edges. Edge e has the sides 2e and 2e + 1; a link joins a choice to its layout on one side."""

    starts: np.ndarray  # The first choice of each node, then the number of choices.
    choice_node: np.ndarray
    choice_values: np.ndarray
    side_node: np.ndarray
    layout_side: np.ndarray
    link_choice: np.ndarray
    link_layout: np.ndarray
    pair_layouts: np.ndarray  # Of shape (2, pairs). Forbidden pairs are left out.
    pair_values: np.ndarray


@dataclass(frozen=True)
class Shares:
    """The shares and covers. Choices that a node's shares cannot tell apart are a group.

    A term is one share under one group. A cover among shares of a single node is local: it holds within each group,
    which gives a much tighter relaxation. It has a helper share, the demand, which stands in for it in other covers.
    """

    steps: np.ndarray  # Per share; 0 if continuous.
    choice_group: np.ndarray
    group_node: np.ndarray
    term_share: np.ndarray
    term_group: np.ndarray
    term_values: np.ndarray
    term_links: np.ndarray  # Rows: term, a choice in its group.
    cover_floor: np.ndarray
    cover_fills: np.ndarray  # Whether the cover just holds one share at 1.
    cover_entries: np.ndarray  # Rows: cover, term, coefficient.
    local_demand: np.ndarray  # Per local cover and group, the demand's term.
    local_supply: np.ndarray  # Rows: index into local_demand, term.


@dataclass(frozen=True)
class Model:
    """A problem as flat arrays. It has one more node, of one choice, which owns the shares that have none."""

    graph: FlatGraph
    shares: Shares
    bounds: np.ndarray
    overflow_costs: np.ndarray  # inf for a hard limit.


def flatten(problem: Problem) -> Model:
    """Flatten a problem, merging parallel edges and folding self-edges into their nodes."""
    graph = _graph(problem)
    bounds = np.array([limit.bound for limit in problem.limits])
    overflow = np.array([np.inf if limit.overflow_cost is None else limit.overflow_cost for limit in problem.limits])
    return Model(graph, _shares(problem, graph.starts), bounds, overflow)


def join(parts: Iterable[np.ndarray | Sequence[int]]) -> np.ndarray:
    """Concatenate index arrays, of which there may be none."""
    return np.concatenate([np.zeros(0, np.intp), *parts]).astype(np.intp, copy=False)


def _offsets(sizes: Sequence[int]) -> np.ndarray:
    return np.cumsum([0, *sizes])


def _values(items: Sequence[ProblemNode | ProblemEdge | Share], limits: int) -> np.ndarray:
    starts = _offsets([item.costs.size for item in items]).tolist()
    values = np.zeros((1 + limits, starts[-1]))
    for item, start, end in zip(items, starts, starts[1:], strict=False):
        values[0, start:end] = item.costs.ravel()
        for limit, table in item.usage.items():
            values[1 + limit, start:end] = table.ravel()
    return values


def _merge(first: ProblemEdge, second: ProblemEdge) -> ProblemEdge | None:
    """Return one edge for two parallel ones, unless it would be much larger than both."""
    _, row_choice, rows = np.unique(first.rows * len(second.costs) + second.rows, True, True)
    _, column_choice, columns = np.unique(first.columns * second.costs.shape[1] + second.columns, True, True)
    if len(row_choice) * len(column_choice) > 2 * (first.costs.size + second.costs.size):
        return None
    costs = np.zeros((len(row_choice), len(column_choice)))
    usage: dict[int, np.ndarray] = {}
    for edge in first, second:
        index = edge.rows[row_choice, None], edge.columns[column_choice]
        costs += edge.costs[index]
        for limit, table in edge.usage.items():
            usage[limit] = table[index] + usage.get(limit, 0.0)
    return ProblemEdge(first.u, first.v, rows, columns, costs, usage)


def _merged_edges(problem: Problem) -> list[ProblemEdge]:
    between: dict[tuple[int, int], list[ProblemEdge]] = defaultdict(list)
    for edge in problem.edges:
        if edge.u == edge.v:
            continue
        if edge.u > edge.v:
            usage = {limit: table.T for limit, table in edge.usage.items()}
            edge = ProblemEdge(edge.v, edge.u, edge.columns, edge.rows, edge.costs.T, usage)
        parallel = between[edge.u, edge.v]
        for index, other in enumerate(parallel):
            if merged := _merge(other, edge):
                parallel[index] = merged
                break
        else:
            parallel.append(edge)
    return [edge for parallel in between.values() for edge in parallel]


def _graph(problem: Problem) -> FlatGraph:
    nodes = [*problem.nodes, ProblemNode(np.zeros(1), {})]
    starts = _offsets([len(node.costs) for node in nodes])
    choice_values = _values(nodes, len(problem.limits))
    for edge in problem.edges:
        if edge.u == edge.v:
            for limit, table in (-1, edge.costs), *edge.usage.items():
                choice_values[1 + limit, starts[edge.u] : starts[edge.u + 1]] += table[edge.rows, edge.columns]

    edges = _merged_edges(problem)
    side_node = join((edge.u, edge.v) for edge in edges)
    side_sizes = join(edge.costs.shape for edge in edges)
    first_layout = _offsets(side_sizes.tolist())
    maps = [layouts for edge in edges for layouts in (edge.rows, edge.columns)]
    edge_sizes = side_sizes[::2] * side_sizes[1::2]
    pair_edge = np.repeat(np.arange(len(edges)), edge_sizes)
    pair_values = _values(edges, len(problem.limits))
    cell = np.arange(len(pair_edge)) - _offsets(edge_sizes.tolist())[pair_edge]
    row, column = np.divmod(cell, side_sizes[1::2][pair_edge])
    pair_layouts = np.stack([first_layout[2 * pair_edge] + row, first_layout[2 * pair_edge + 1] + column])
    finite = np.isfinite(pair_values[0])
    return FlatGraph(
        starts=starts,
        choice_node=np.repeat(np.arange(len(nodes)), np.diff(starts)),
        choice_values=choice_values,
        side_node=side_node,
        layout_side=np.repeat(np.arange(len(side_node)), side_sizes),
        link_choice=join(np.arange(starts[node], starts[node + 1]) for node in side_node),
        link_layout=join(first + layouts for first, layouts in zip(first_layout, maps, strict=False)),
        pair_layouts=pair_layouts.compress(finite, axis=1),
        pair_values=pair_values.compress(finite, axis=1),
    )


def _localize(problem: Problem) -> tuple[list[Share], list[Cover], dict[tuple[int, ...], int]]:
    """Return the shares and covers with demands put in, and the demand of each local cover. No two overlap."""
    shares, covers = list(problem.shares), []
    demands: dict[tuple[int, ...], int] = {}
    taken: set[int] = set()
    for members, at_least in dict.fromkeys(problem.covers):
        owners = {shares[member].node for member in members}
        if len(owners) == 1 and None not in owners and len(set(members) - taken) == len(members) > 1:
            taken.update(members)
            demands[members] = len(shares)
            shares.append(Share(owners.pop(), np.zeros_like(shares[members[0]].costs), {}, None))
        covers.append(Cover((demands[members],) if members in demands else members, at_least))
    return shares, covers, demands


def _shares(problem: Problem, starts: np.ndarray) -> Shares:
    shares, covers, demands = _localize(problem)
    owners = [len(problem.nodes) if share.node is None else share.node for share in shares]
    values = _values(shares, len(problem.limits))
    first_value = _offsets([len(share.costs) for share in shares])
    owned = defaultdict(list)
    for share, node in enumerate(owners):
        owned[node].append(values[:, first_value[share] : first_value[share + 1]])

    choice_group: list[int] = []
    group_node: list[int] = []
    samples = []  # Per node, one choice of each group.
    for node, count in enumerate(np.diff(starts).tolist()):
        keys = [column.tobytes() for column in np.concatenate(owned[node]).T] if node in owned else [b""] * count
        sample = {key: choice for choice, key in enumerate(keys)}
        group = {key: len(group_node) + index for index, key in enumerate(sample)}
        choice_group += [group[key] for key in keys]
        group_node += [node] * len(sample)
        samples.append(np.array(list(sample.values())))

    counts = [len(samples[node]) for node in owners]
    first_term = _offsets(counts).tolist()
    terms = [range(start, end) for start, end in pairwise(first_term)]
    term_choice = join(samples[node] for node in owners)
    term_share = np.repeat(np.arange(len(shares)), counts)
    groups, first_group = np.array(choice_group), np.searchsorted(group_node, owners)
    link_choice = join(np.arange(starts[node], starts[node + 1]) for node in owners)
    link_term = groups[link_choice] + np.repeat(first_term[:-1] - first_group, np.diff(first_value))
    entries: dict[tuple[int, int], int] = defaultdict(int)
    for index, (members, at_least) in enumerate(covers):
        for term in (term for member in members for term in terms[member]):
            entries[index, term] += 1
        for term in () if at_least is None else terms[at_least]:
            entries[index, term] -= 1
    local_demand: list[int] = []
    supply = []
    for members, demand in demands.items():
        supply += [row for member in members for row in enumerate(terms[member], len(local_demand))]
        local_demand += terms[demand]
    return Shares(
        steps=np.array([share.steps or 0 for share in shares], np.intp),
        choice_group=groups,
        group_node=np.array(group_node),
        term_share=term_share,
        term_group=groups[starts[join([owners])][term_share] + term_choice],
        term_values=values[:, first_value[term_share] + term_choice],
        term_links=np.stack([link_term.astype(np.intp), link_choice]),
        cover_floor=np.array([float(cover.at_least is None) for cover in covers]),
        cover_fills=np.array([cover.at_least is None and len(cover.shares) == 1 for cover in covers], bool),
        cover_entries=np.array([(*key, count) for key, count in entries.items()], np.intp).reshape(-1, 3).T,
        local_demand=np.array(local_demand, np.intp),
        local_supply=np.array(supply, np.intp).reshape(-1, 2).T,
    )
