"""Exact reductions: the choices and pairs that can be part of a solution."""

from typing import NamedTuple

import numpy as np

from .model import FlatGraph, Model


class Core(NamedTuple):
    """A part of a model: a mask over its choices, and the sorted indices of some pairs."""

    choices: np.ndarray
    pairs: np.ndarray


def mask(indices: np.ndarray, size: int) -> np.ndarray:
    """Return a mask that is set at `indices`."""
    result = np.zeros(size, bool)
    result[indices] = True
    return result


def least(values: np.ndarray, owners: np.ndarray, size: int) -> np.ndarray:
    """Return the least value of each owner, or inf where it has none."""
    result = np.full(size, np.inf)
    np.minimum.at(result, owners, values)
    return result


def consistent(graph: FlatGraph, core: Core) -> Core | None:
    """Drop pairs that no choice reaches and choices that no pair reaches. Return None if that empties a node."""
    choices, pairs = core.choices.copy(), core.pairs
    while True:
        chosen = mask(graph.link_layout[choices[graph.link_choice]], len(graph.layout_side))
        pairs = pairs[chosen[graph.pair_layouts[0][pairs]] & chosen[graph.pair_layouts[1][pairs]]]
        paired = mask(graph.pair_layouts.take(pairs, axis=1), len(graph.layout_side))
        if paired[chosen].all():
            return Core(choices, pairs) if np.logical_or.reduceat(choices, graph.starts[:-1]).all() else None
        choices[graph.link_choice[~paired[graph.link_layout]]] = False


def reduce(model: Model, choices: np.ndarray) -> Core | None:
    """Return the part of `choices` that is neither forbidden nor over a hard limit alone, or None if infeasible."""
    graph, shares = model.graph, model.shares
    core = consistent(graph, Core(choices & np.isfinite(graph.choice_values[0]), np.arange(graph.pair_values.shape[1])))
    for limit in np.flatnonzero(np.isinf(model.overflow_costs) & np.isfinite(model.bounds)):
        if core is None:
            break
        by_choice = np.where(core.choices, graph.choice_values[1 + limit], np.inf)
        by_pair = graph.pair_values[1 + limit][core.pairs]
        pair_edge = graph.layout_side[graph.pair_layouts[0][core.pairs]] // 2
        node_floor = np.minimum.reduceat(by_choice, graph.starts[:-1])
        edge_floor = least(by_pair, pair_edge, len(graph.side_node) // 2)
        share_floor = least(shares.term_values[1 + limit], shares.term_share, len(shares.steps)).clip(max=0)
        floors = np.concatenate([node_floor, edge_floor, share_floor])
        slack = model.bounds[limit] - floors.sum() + 1e-14 * np.abs(floors).sum()  # Rounding must drop nothing.
        fits = Core(
            by_choice - node_floor[graph.choice_node] <= slack, core.pairs[by_pair - edge_floor[pair_edge] <= slack]
        )
        if len(fits.pairs) < len(core.pairs) or (fits.choices != core.choices).any():
            core = consistent(graph, fits)
    return core


def fold(model: Model, core: Core) -> tuple[np.ndarray, np.ndarray]:
    """Move each edge with one layout left on a side into its other node. Return choice values and the other pairs."""
    graph = model.graph
    ends = graph.pair_layouts.take(core.pairs, axis=1)
    widths = np.bincount(graph.layout_side[mask(ends, len(graph.layout_side))], minlength=len(graph.side_node))
    single = widths[graph.layout_side[ends]] == 1
    folded = single[0] | single[1]
    by_layout = np.zeros((len(graph.choice_values), len(graph.layout_side)))
    by_layout[:, np.where(single[0], ends[1], ends[0])[folded]] = graph.pair_values[:, core.pairs[folded]]
    links = core.choices[graph.link_choice]
    choices, layouts = graph.link_choice[links], graph.link_layout[links]
    extra = np.array([np.bincount(choices, row[layouts], len(core.choices)) for row in by_layout])
    return graph.choice_values + extra, core.pairs[~folded]
