"""Tree-reweighted message passing (Kolmogorov's TRW-S), on nodes and edges without limits.

A message moves cost between an edge and one of its nodes: it is added to each choice of a layout, and taken from
each pair of that layout. No solution's cost changes, so the sum of each node's and edge's least cost is a lower
bound, whatever the messages. A sweep visits the nodes in order and raises that bound.
"""

from itertools import pairwise
from typing import NamedTuple

import networkx as nx
import numpy as np

from .model import FlatGraph
from .presolve import Core, mask

_BLOCKED = 1e100  # Finite, so that rounding can go on past a dead end.


class _Runs(NamedTuple):
    """Items sorted by owner: where each owner's run starts, and the owners."""

    items: np.ndarray
    starts: np.ndarray
    owners: np.ndarray


class _Level(NamedTuple):
    """Nodes that share no edge, and so are updated at once."""

    choices: _Runs  # By node.
    arriving: _Runs  # Pairs of the edges from earlier levels, by their layout here.
    sources: np.ndarray  # The other layout of each such pair.
    leaving: _Runs  # Choices, by their layout on the edges to later levels.
    weights: np.ndarray  # The part of its node's cost that each such layout passes on.
    link_choice: np.ndarray  # Counted within the level.
    link_layout: np.ndarray


def _runs(items: np.ndarray, owners: np.ndarray, owner_level: np.ndarray, levels: int) -> list[_Runs]:
    """Sort items by owner, and split them by their owner's level."""
    order = np.argsort(owner_level[owners] * len(owner_level) + owners, kind="stable")
    items, owners = items[order], owners[order]
    starts = np.flatnonzero(np.diff(owners, prepend=-1))
    cuts = np.searchsorted(owner_level[owners[starts]], np.arange(levels + 1)).tolist()
    ends = np.append(starts, len(items))
    return [_Runs(items[ends[a] : ends[b]], starts[a:b] - ends[a], owners[starts[a:b]]) for a, b in pairwise(cuts)]


def network(graph: FlatGraph, pairs: np.ndarray) -> nx.Graph:
    """Return the nodes, joined where they have pairs. Each edge's `index` is that of one edge of the model."""
    result = nx.empty_graph(len(graph.starts) - 1)
    edges = np.flatnonzero(mask(graph.layout_side[graph.pair_layouts[0][pairs]], len(graph.side_node))) // 2
    ends = graph.side_node.reshape(-1, 2)[edges].tolist()
    result.add_edges_from((u, v, {"index": edge}) for edge, (u, v) in zip(edges.tolist(), ends, strict=True))
    return result


class Sweeper:
    """Sweeps over a consistent core, forwards and backwards in turn."""

    def __init__(self, graph: FlatGraph, core: Core) -> None:
        self._graph, self._core = graph, core
        joined = network(graph, core.pairs)
        node_level = np.full(len(joined), -1)
        for node in nx.utils.cuthill_mckee_ordering(joined):
            node_level[node] = 1 + max((node_level[other] for other in joined[node]), default=-1)
        self._directions = [self._levels(node_level), self._levels(node_level.max() - node_level)]

    def sweep(self, choice_costs: np.ndarray, pair_costs: np.ndarray, messages: np.ndarray, rounds: int) -> None:
        """Improve `messages` in place, by `rounds` sweeps each way. `pair_costs` lists the core's pairs only."""
        steps = [
            (level, choice_costs[level.choices.items], pair_costs[level.arriving.items])
            for levels in self._directions
            for level in levels
        ]
        for level, own, arriving in steps * rounds:
            beliefs = own + _gather(level, messages, arriving - messages[level.sources])
            leaving = level.leaving
            messages[leaving.owners] -= level.weights * np.minimum.reduceat(beliefs[leaving.items], leaving.starts)

    def round(self, choice_costs: np.ndarray, pair_costs: np.ndarray, messages: np.ndarray) -> np.ndarray:
        """Return a mask of one choice per node, each the best given those before it. It may use a forbidden pair."""
        taken, blocked = np.zeros(len(choice_costs), bool), np.full(len(messages), _BLOCKED)
        messages = messages.copy()
        for level in self._directions[0]:
            choices = level.choices.items
            arriving = pair_costs[level.arriving.items] + blocked[level.sources]
            scores = choice_costs[choices] + _gather(level, messages, arriving)
            taken[choices[np.lexsort((scores, self._graph.choice_node[choices]))[level.choices.starts]]] = True
            blocked[level.link_layout[taken[choices][level.link_choice]]] = 0.0
        return taken

    def _levels(self, node_level: np.ndarray) -> list[_Level]:
        graph, (choices, pairs), count = self._graph, self._core, int(node_level.max()) + 1
        ends = graph.pair_layouts.take(pairs, axis=1)
        paired = mask(ends, len(graph.layout_side))
        side_level = node_level[graph.side_node]
        layout_level = side_level[graph.layout_side]
        leaves = side_level < side_level[np.arange(len(side_level)) ^ 1]
        sides = mask(graph.layout_side[paired], len(side_level))
        degrees = [np.bincount(graph.side_node[sides & way], minlength=len(node_level)) for way in (leaves, ~leaves)]
        weights = 1 / np.maximum(*degrees).clip(min=1)[graph.side_node[graph.layout_side]]

        live = np.flatnonzero(choices)
        by_node = _runs(live, graph.choice_node[live], node_level, count)
        position = np.zeros(len(choices), np.intp)
        for run in by_node:
            position[run.items] = np.arange(len(run.items))
        sources, targets = np.where(leaves[graph.layout_side[ends[0]]], ends, ends[::-1])
        links = np.flatnonzero(choices[graph.link_choice] & paired[graph.link_layout])
        link_choice, link_layout = position[graph.link_choice], graph.link_layout
        out = links[leaves[graph.layout_side[link_layout[links]]]]
        parts = zip(
            by_node,
            _runs(np.arange(len(pairs)), targets, layout_level, count),
            _runs(link_choice[out], link_layout[out], layout_level, count),
            _runs(links, link_layout[links], layout_level, count),
            strict=True,
        )
        return [
            _Level(own, into, sources[into.items], on, weights[on.owners], link_choice[by.items], link_layout[by.items])
            for own, into, on, by in parts
        ]


def _gather(level: _Level, messages: np.ndarray, arriving: np.ndarray) -> np.ndarray:
    """Set each arriving message to its layout's least pair. Return the sum of messages for each choice."""
    messages[level.arriving.owners] = np.minimum.reduceat(arriving, level.arriving.starts)
    return np.bincount(level.link_choice, messages[level.link_layout], len(level.choices.items))
