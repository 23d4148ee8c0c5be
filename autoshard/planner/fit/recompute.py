"""Settles what backward recomputes, on the lowered graph, where every size is exact.

Gathering a weight again is recomputing too, so ZeRO-2 and ZeRO-3 are the two ends of this one choice.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from autoshard.graph.blocks import Block
from autoshard.graph.ir import Node, Unit, Value
from autoshard.kernels import ignored
from autoshard.lower.calls import distinct_nodes
from autoshard.lower.local import GRADIENT, WEIGHT, Graph, buffer_bytes, is_call, is_comm, view_bases
from autoshard.lower.lowering import RankProgram
from autoshard.planner.simulate.timeline import is_fusible, time_of, traffic_in
from autoshard.solve.folding import Folding
from autoshard.solve.pricing import HIDING, Pricing
from autoshard.solve.saving import RecomputeClass, SavedClass, SavingSolver, add_saving
from autoshard_solver import Infeasible, Problem, SolverTimeout

_LEAST_TIME = 1e-9  # so that nothing is recomputed for no gain
_FUSED_SHARE = 0.01  # of the cost of saving a fused op's result, for computing it again
_FUSED_SECONDS = 5.0
_MOST_EXTRA_RECOMPUTE = 0.005  # of backward's compute, spent so that all blocks share their compiled code
_Classes = tuple[list[SavedClass], dict[RecomputeClass, list[Unit]]]
RecomputeShares = Mapping[Hashable, float]  # of each class of work, how much is recomputed


class Recomputation(NamedTuple):
    """A recomputation is a set of units to run again in backward, with the time that this is estimated to add."""

    units: frozenset[Unit]
    time: float


@dataclass(eq=False)
class _RecomputeUnit:
    """A recompute unit holds ops that are run again together, in the outer graph or in one that blocks call."""

    key: Hashable  # equal for work that is recomputed by shares
    units: list[Unit]  # one for each copy
    nodes: list[Node]
    possible: bool = False
    forced: bool = False


class RecomputePlanner:
    """A recompute planner finds the cheapest choice between what one lowered program must and may recompute."""

    def __init__(self, program: RankProgram, folding: Folding, pricing: Pricing, solver: SavingSolver) -> None:
        self._solver = solver
        self._program, self._analysis, self._folding, self._pricing = program, program.analysis, folding, pricing
        self._copies: dict[Graph, list[Node]] = {}
        for call in filter(is_call, program.forward):
            self._copies.setdefault(call.target.graph, []).append(call)
        self._owner = view_bases(program.forward)
        self._works = self._outer_works()
        outer = len(self._works)
        for body, calls in self._copies.items():
            self._owner |= view_bases(body.nodes)
            self._works += self._body_works(body, [call.target.block for call in calls])
        self._in_blocks = _units(self._works[outer:])
        if pricing.options.prices_fusion and pricing.options.cost_model.device_type != "cpu" and program.backward:
            self._force_fused()
        self.forced = _units(work for work in self._works if work.forced)
        self.possible = _units(work for work in self._works if work.possible)
        self.weights = _units(work for work in self._works if work.nodes[0].note.stream == WEIGHT)

    def _force_fused(self) -> None:
        """Recompute fused ops wherever that saves fewer bytes, as torch.compile does, since it moves fewer too."""

        def fuses(node: Node) -> bool:
            return not (is_comm(node) or node.note.stream) and is_fusible(node, self._analysis)

        # What another kernel reads in backward would have to be written to memory again.
        backward = [node for node in distinct_nodes(self._program.backward) if not (node.is_view or is_call(node))]
        owner = self._owner | view_bases(list(distinct_nodes(self._program.backward)))
        written = {owner.get(value, value) for node in backward if not fuses(node) for value in node.operands}

        def is_cheap(node: Node) -> bool:
            return fuses(node) and written.isdisjoint(node.results)

        cheap = [replace(w, possible=w.forced or (w.possible and all(map(is_cheap, w.nodes)))) for w in self._works]
        tensors, members = self._classes_of(cheap, lambda node: _FUSED_SHARE * sum(v.nbytes for v in node.results))
        problem = Problem()
        limit = problem.add_limit("saved", 0, overflow_cost=1)
        shares = add_saving(problem, tensors, limit, None)
        with contextlib.suppress(Infeasible, SolverTimeout):
            taken = self._solver.solve(problem, limit, _FUSED_SECONDS).shares if shares else ()
            chosen = {unit for work, share in shares.items() if taken[share] > 0.5 for unit in members[work]}
            for work in self._works:
                work.forced |= work.units[0] in chosen

    def _outer_works(self) -> list[_RecomputeUnit]:
        program, folding, works = self._program, self._folding, []
        reshard = self._pricing.options.reshard_after_forward
        grouped = _by_unit(program.forward)
        flags = self._flags(program.forward, [*program.outputs, *program.sent[0]], folding.segment.get)
        for unit, nodes in grouped.items():
            possible, forced = flags(unit, nodes)
            if nodes[0].note.stream == WEIGHT:
                possible, forced = reshard is not False, reshard is True
            key = folding.value_kind(self._analysis.values[unit[0]]), unit[1], possible, forced
            works.append(_RecomputeUnit(key, [unit], nodes, possible, forced))
        return works

    def _body_works(self, body: Graph, blocks: Sequence[Block]) -> list[_RecomputeUnit]:
        analysis, works = self._analysis, []
        flags = self._flags(body.nodes, body.outputs, lambda node: body)
        for unit, nodes in _by_unit(body.nodes).items():
            _, position = self._program.blocks.of_value[analysis.values[unit[0]]]
            units = [(analysis.number[block.values[position]], unit[1]) for block in blocks]
            works.append(_RecomputeUnit((body, unit), units, nodes, *flags(unit, nodes)))
        return works

    def _flags(
        self, nodes: Sequence[Node], outputs: Iterable[Value], segment_of: Callable[[Node], Hashable]
    ) -> Callable[[Unit, Sequence[Node]], tuple[bool, bool]]:
        """Tells whether a unit may be recomputed, and whether it must be.

        A checkpoint's ops must be, and a segment's may be, apart from those whose results are read outside it.
        """

        def places(node: Node) -> tuple[int, Hashable]:
            whole = node.note.node
            return (0, None) if whole is None else (whole.origin.checkpoint, segment_of(whole))

        owner = view_bases(nodes)
        maker = {value: node for node in nodes if node.note.unit and not node.is_view for value in node.results}
        leave_checkpoint = {node.note.unit for value in outputs if (node := maker.get(owner.get(value, value)))}
        leave_segment = set(leave_checkpoint)
        for reader in nodes:
            if reader.is_view or reader.note.stream == WEIGHT:
                continue
            for value in reader.operands:
                node = maker.get(owner.get(value, value))
                if node is None or (is_call(reader) and node.note.moves is not None):  # a move made for that call
                    continue
                made, read = places(node), places(reader)
                if made[0] != read[0]:
                    leave_checkpoint.add(node.note.unit)
                if made[1] != read[1]:
                    leave_segment.add(node.note.unit)

        def flags(unit: Unit, ops: Sequence[Node]) -> tuple[bool, bool]:
            checkpoint, segment = places(ops[0])
            if any(node.target is ignored.FORWARD for node in ops):
                return False, False
            if checkpoint:
                return (unit not in leave_checkpoint,) * 2
            return segment is not None and unit not in leave_segment, False

        return flags

    def within(self, saved_bytes: float, seconds: float) -> Recomputation | None:
        """The cheapest choice that saves no more than this. The first blocks are the ones that are recomputed.

        Blocks that recompute different ops are compiled separately, so all recompute an op if that is nearly free.
        """
        tensors, members = self._classes
        problem = Problem()
        overlap = problem.add_limit("overlap", self._spare_overlap, overflow_cost=1) if self._pricing.overlap else None
        limit = problem.add_limit("saved", saved_bytes)
        shares = add_saving(problem, tensors, limit, overlap)
        try:
            solution = self._solver.solve(problem, limit, seconds)
        except (Infeasible, SolverTimeout):
            return None
        units, spare = set(self.forced), _MOST_EXTRA_RECOMPUTE * self._backward_time
        for work, share in shares.items():
            count, everything = round(solution.shares[share] * len(members[work])), len(members[work])
            rest = float(work.time[0]) * (1 - count / everything)
            if count and rest <= spare and members[work][0] in self._in_blocks:
                count, spare = everything, spare - rest
            units.update(members[work][:count])
        return Recomputation(frozenset(units), solution.objective)

    def shares(self, units: frozenset[Unit]) -> RecomputeShares:
        chosen, everything = Counter[Hashable](), Counter[Hashable]()
        for work in self._works:
            chosen[work.key] += sum(unit in units for unit in work.units)
            everything[work.key] += len(work.units)
        return {key: count / everything[key] for key, count in chosen.items() if count}

    def like(self, shares: RecomputeShares) -> frozenset[Unit]:
        """The same choice as another stage's of the same graph, or more."""
        members: dict[Hashable, list[Unit]] = {}
        for work in self._works:
            if work.possible and work.key in shares:
                members.setdefault(work.key, []).extend(work.units)
        return self.forced.union(*(units[: math.ceil(shares[key] * len(units))] for key, units in members.items()))

    @functools.cached_property
    def _traffic(self) -> dict[Node, int]:
        passes = (Graph([], nodes, []) for nodes in (self._program.forward, self._program.backward))
        return {
            node: size for graph in passes for node, size in traffic_in(graph, self._analysis, self._pricing).items()
        }

    def _time(self, node: Node) -> float:
        if is_comm(node) and node.note.stream:
            return self._pricing.in_bucket(node.target.kind, node.target.axes, buffer_bytes(node))
        time, cost = time_of(node, self._analysis, self._pricing, self._traffic), node.note.cost
        return time + sum(exposed for _, exposed in (self._pricing.exchanges(cost, time) if cost else ()))

    @functools.cached_property
    def _backward_times(self) -> list[tuple[Node, float]]:
        """Each distinct op of backward, with the time of all its copies."""
        counts = Counter(node.target.graph for node in self._program.backward if is_call(node))
        times = [(node, self._time(node)) for node in self._program.backward if not is_call(node)]
        return times + [(node, count * self._time(node)) for body, count in counts.items() for node in body.nodes]

    @functools.cached_property
    def _backward_time(self) -> float:
        return sum(time for node, time in self._backward_times if not is_comm(node))

    @functools.cached_property
    def _spare_overlap(self) -> float:
        """The communication that backward's compute can hide, beyond the gradients'."""
        taken = sum(time for node, time in self._backward_times if is_comm(node) and node.note.stream == GRADIENT)
        return max(HIDING * self._backward_time - self._pricing.overlap * taken, 0.0)

    @functools.cached_property
    def _classes(self) -> _Classes:
        return self._classes_of(self._works, self._time)

    def _classes_of(self, works: Sequence[_RecomputeUnit], price: Callable[[Node], float]) -> _Classes:
        tensors: dict[Hashable, SavedClass] = {}
        classes: dict[Hashable, RecomputeClass] = {}
        members: dict[RecomputeClass, list[Unit]] = {}
        tensor_of: dict[Value, SavedClass] = {}
        for work in works:
            maker, copies = None, len(work.units)
            if work.possible:
                maker = classes.setdefault(work.key, RecomputeClass(None, np.zeros(1), np.zeros(1), 0, work.forced))
                members.setdefault(maker, []).extend(work.units)
                maker.steps = len(members[maker])
                for node in work.nodes:
                    time = copies * (price(node) + _LEAST_TIME)
                    if not is_comm(node):
                        maker.add(time, hidden=0, hides=HIDING)
                    else:
                        maker.add(time, hidden=self._pricing.overlap if node.note.stream == WEIGHT else 0, hides=0)
            for slot, value in enumerate(value for node in work.nodes for value in node.results):
                tensor_of[value] = tensors.setdefault((work.key, slot), SavedClass(None, np.zeros(1), maker))
                tensor_of[value].bytes += copies * value.nbytes
        for body, calls in self._copies.items():
            for call in calls:
                tensor_of.update(
                    (ours, tensor_of[theirs])
                    for ours, theirs in zip(call.results, body.outputs, strict=True)
                    if theirs in tensor_of
                )
        behind = self._behind(tensor_of)
        for work in works:
            for node in work.nodes if work.possible else ():
                for tensor in (tensor for value in node.operands for tensor in behind(value)):
                    if tensor.maker is not classes[work.key]:
                        tensor.readers[classes[work.key]] = None
        bodies = dict.fromkeys(node.target.graph for node in self._program.backward if is_call(node))
        for node in (*self._program.backward, *(node for body in bodies for node in body.nodes)):
            for value in node.operands:
                for tensor in behind(value):
                    tensor.needed = True
        return list(tensors.values()), members

    def _behind(self, tensor_of: dict[Value, SavedClass]) -> Callable[[Value], Iterable[SavedClass]]:
        """Gives the classes of tensors whose memory a value is in. A block's input may be in one for each call."""
        passed: dict[Value, dict[SavedClass, None]] = {}
        for body, calls in self._copies.items():
            for call in calls:
                for formal, value in zip(body.inputs, call.operands, strict=True):
                    if tensor := tensor_of.get(self._owner.get(value, value)):
                        passed.setdefault(formal, {})[tensor] = None

        def behind(value: Value) -> Iterable[SavedClass]:
            base = self._owner.get(value, value)
            return (tensor_of[base],) if base in tensor_of else passed.get(base, ())

        return behind


def _by_unit(nodes: Iterable[Node]) -> dict[Unit, list[Node]]:
    """The ops that take memory. Views and constants are always made again."""
    grouped: dict[Unit, list[Node]] = {}
    for node in nodes:
        if node.note.unit and not node.is_view and node.target is not torch.ops.aten.full.default:
            grouped.setdefault(node.note.unit, []).append(node)
    return grouped


def _units(works: Iterable[_RecomputeUnit]) -> frozenset[Unit]:
    return frozenset(unit for work in works for unit in work.units)
