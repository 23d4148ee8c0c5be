"""Settles what backward recomputes, on the lowered graph, where every size is exact.

Gathering a weight again is recomputing too, so ZeRO-2 and ZeRO-3 are the two ends of this one choice.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

import numpy as np
import torch

from autoshard.graph.ir import Node, Value
from autoshard.kernels import ignored
from autoshard.lower.local import WEIGHT, is_comm, is_view, owners
from autoshard.lower.lowering import Program
from autoshard.planner.timeline import time_of
from autoshard.rules.analysis import GraphAnalysis
from autoshard.solve.folding import Folding, Place
from autoshard.solve.pricing import Pricing
from autoshard.solve.saving import RecomputeClass, SavedClass, add_saving
from autoshard_solver import Problem, SolverError, solve

_SECONDS = 5.0  # for one solve


class Recomputer:
    """Ops are named by their position in the program's forward graph."""

    def __init__(self, program: Program, analysis: GraphAnalysis, folding: Folding, pricing: Pricing) -> None:
        self._program, self._analysis, self._folding, self._pricing = program, analysis, folding, pricing
        self._owner = owners(program.forward)
        self._nodes = {
            index: node
            for index, node in enumerate(program.forward)
            if not is_view(node) and node.target is not torch.ops.aten.full.default
        }
        maker = {value: index for index, node in self._nodes.items() for value in node.results}
        self.weights = {index for index, node in self._nodes.items() if node.note.stream == WEIGHT}
        leaves_region = {maker.get(self._owner.get(value, value)) for value in program.outputs}
        leaves_segment = set(leaves_region)
        for node in self._nodes.values():
            for index in (maker.get(self._owner.get(value, value)) for value in node.operands):
                if index is not None and _region(self._nodes[index]) != _region(node):
                    leaves_region.add(index)
                if index is not None and self._place(self._nodes[index]) != self._place(node):
                    leaves_segment.add(index)
        once = {index for index, node in self._nodes.items() if node.target is ignored.FORWARD}
        others = {index: node for index, node in self._nodes.items() if index not in self.weights and index not in once}
        self.forced = {index for index, node in others.items() if _region(node) and index not in leaves_region}
        free = {index for index, node in others.items() if self._place(node) and not _region(node)}
        self.possible = self.forced | (free - leaves_segment)
        computed = {index: others[index].note for index in self.possible if others[index].note.moves is None}
        self.local = {index for index in self.possible if not is_comm(others[index])}
        self.moves = self.possible - computed.keys()
        self.cheap = {index for index, note in computed.items() if analysis.rules[note.node].kind == "pointwise"}
        reshard = pricing.options.reshard_after_forward
        self.forced |= self.weights if reshard else set()
        self.possible |= self.weights if reshard is not False else set()

    def _place(self, node: Node) -> Place | None:
        return self._folding.place.get(node.note.node)

    def gathers(self) -> list[set[int]]:
        """The weight ops, by parameter, in order of first use."""
        groups: dict[str, set[int]] = {}
        for index in sorted(self.weights):
            groups.setdefault(self._nodes[index].note.parameter, set()).add(index)
        return list(groups.values())

    def within(self, saved_bytes: float) -> set[int] | None:
        """The cheapest choice that saves no more than this. The first blocks of a run are the ones recomputed."""
        tensors, copies = self._classes()
        problem = Problem()
        shares = add_saving(problem, tensors, problem.add_limit("saved", saved_bytes))
        try:
            solution = solve(problem, time_limit=_SECONDS, gap=0.01)
        except SolverError:
            return None
        return self.forced | {
            index
            for work, share in shares.items()
            for index, block in copies[work]
            if block < round(solution.shares[share] * (work.steps or 1))
        }

    def _classes(self) -> tuple[dict[Hashable, SavedClass], dict[RecomputeClass, list[tuple[int, int]]]]:
        tensors: dict[Hashable, SavedClass] = {}
        works: dict[Hashable, RecomputeClass] = {}
        copies: dict[RecomputeClass, list[tuple[int, int]]] = {}
        tensor_of: dict[Value, SavedClass] = {}
        seen: Counter[Hashable] = Counter()
        overlap = min(self._pricing.options.cost_model.overlap, 0.95)
        for index, node in self._nodes.items():
            whole, place = node.note.node, self._place(node)
            run = place.run if place else -1
            seen[whole, node.target, node.results[0].shape] += 1
            key = (
                self._folding.kind.get(whole) if run >= 0 else index,
                (run, node.target, node.results[0].shape, seen[whole, node.target, node.results[0].shape]),
                (index in self.possible, index in self.forced),
            )
            work = None
            if index in self.possible:
                steps = self._folding.repeats[run] if run >= 0 else 1
                work = works.setdefault(key, RecomputeClass(None, np.zeros(1), steps, index in self.forced))
                hidden = overlap if is_comm(node) and index in self.weights else 0
                work.time += (1 - hidden) * time_of(node, self._analysis, self._pricing) + 1e-9
                copies.setdefault(work, []).append((index, place.segment if place and run >= 0 else 0))
                for value in node.operands:
                    if read := tensor_of.get(self._owner.get(value, value)):
                        read.readers[work] = None
            for slot, value in enumerate(node.results):
                tensor_of[value] = tensors.setdefault((key, slot), SavedClass(None, np.zeros(1), work))
                tensor_of[value].bytes += value.nbytes
        for node in self._program.backward:
            for value in node.operands:
                if read := tensor_of.get(self._owner.get(value, value)):
                    read.needed = True
        return tensors, copies


def _region(node: Node) -> int:
    return node.note.node.origin.checkpoint if node.note.node else 0
