"""Estimates a whole step in milliseconds, to tell which meshes and microbatch counts are worth solving for.

It knows only textbook plans: data parallelism along the batch axes, tensor parallelism along the last of the others,
and experts shared out along the last batch axis. Nothing that it computes is reported.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter
from typing import NamedTuple

import torch

from autoshard.graph.ir import KernelCost, Node
from autoshard.graph.sizes import concrete
from autoshard.kernels.mixture import EXPERTS
from autoshard.options import Options
from autoshard.rules.analysis import GraphAnalysis
from autoshard.rules.expansion import strategy_for
from autoshard.rules.rule import kernel_cost_of
from autoshard.solve.pricing import Pricing, local_op

# Rough figures of a transformer's block.
_MOVES_PER_PRODUCT = 1.4  # under tensor parallelism it has about 10 collectives for its 7 products
_EXPOSED = 0.45  # the share of their time that the overlap pass leaves, with its copies
_POSITION_MOVES = 0.5  # splitting positions moves this much of what tensor parallelism does, and none of it is hidden
_FUSED = 3  # by that factor fusion cuts the traffic of its pointwise ops
_LEAST_SAVED = 0.08  # the share of its products' results that is left when it is recomputed
_MOST_INTERLEAVED = 4


class _WeightKind(NamedTuple):
    """A kind of weight stands for all parameters that take the same memory and communication."""

    numel: int
    stored: torch.dtype
    used: torch.dtype
    trains: bool
    is_expert: bool


class _AxisRoles(NamedTuple):
    """Axis roles say which parallelism the estimate assumes along each axis of a mesh."""

    data: tuple[int, ...]  # those along which weights are shared
    experts: tuple[int, ...]
    tensor: int  # how many ranks split each weight
    microbatches: int


class StepTimeEstimator:
    """An estimator predicts a textbook plan's step time from the totals of a whole call's graph, without solving."""

    def __init__(self, analysis: GraphAnalysis, device_type: str) -> None:
        self._analysis, joint, weights = analysis, analysis.joint, analysis.weights
        computing = [node for node in joint.nodes if analysis.rules[node].kind != "view"]
        examples = {(analysis.signature[node], node.backward): node for node in computing}
        self._ops = Counter(examples[analysis.signature[node], node.backward] for node in computing)
        self._costs = {node: self._cost(node, device_type) for node in self._ops}
        heavy = [node for node in computing if analysis.rules[node].heavy and not node.backward]
        self._saved = sum(value.nbytes for node in heavy for value in node.results)  # the rest is cheap to redo
        products = [node for node in heavy if not weights.keys().isdisjoint(node.operands)]
        self._products, self._width = len(products), statistics.median([*map(self._narrow_side, products)] or [0])
        self._routed = [node.results[0].nbytes for node in products if node.target is EXPERTS]
        self._weights = Counter(
            _WeightKind(
                concrete(i.value.numel), i.dtype, i.value.dtype, bool(i.gradient), i.name in analysis.expert_weights
            )
            for i in joint.parameters
        )
        self._bytes = sum(count * weight.numel * weight.stored.itemsize for weight, count in self._weights.items())
        self.blocks = len(analysis.blocks.all) or max(1, len(products))

    def _cost(self, node: Node, device_type: str) -> KernelCost:
        rule = self._analysis.rules[node]
        whole = strategy_for(node, rule, [None], (1,))
        cost = kernel_cost_of(node, rule, whole, (1,), device_type) if whole else None
        return cost or KernelCost(self._analysis.flops[node])

    def _narrow_side(self, product: Node) -> int:
        given = [value.nbytes for value in product.operands if value not in self._analysis.weights]
        return min(max(given, default=0), product.results[0].nbytes)

    def _time(self, node: Node, pricing: Pricing, parts: int, tensor: int) -> float:
        analysis, rule, cost = self._analysis, self._analysis.rules[node], self._costs[node]
        values = (*node.operands, *node.results)
        shares = [tensor if v in analysis.weights or v in analysis.gradient_only else parts for v in values]
        sizes = [value.nbytes // share for value, share in zip(values, shares, strict=True)]
        if rule.kind == "pointwise":
            sizes = [pricing.fused(size, size // _FUSED) for size in sizes]
        op = local_op(node, rule.kind, cost.flops // max(shares), sizes, rule.gathers_from)
        # Ranks that split the experts' width each move all of their tokens.
        copies = tensor if node.target is EXPERTS else 1
        traffic, fusible = (copies * size // max(shares) for size in (cost.traffic, cost.fusible))
        return pricing.kernel(op, cost._replace(traffic=traffic, fusible=fusible, inner_ops=()))

    def step_time(self, options: Options, microbatches: int) -> float:
        """Return the estimated seconds, or infinity if the step is unlikely to fit the budget."""
        mesh, stages, blocks = options.mesh, options.pipeline_ranks, self.blocks
        pricing, parts = Pricing(options, self._bytes, self._bytes // blocks), microbatches * math.prod(mesh)
        rows = tuple(axis for axis in options.row_axes if mesh[axis] > 1)
        others = tuple(axis for axis, ranks in enumerate(mesh) if ranks > 1 and axis not in rows)
        split = _AxisRoles(rows + others[:-1], (), math.prod(mesh[axis] for axis in others[-1:]), microbatches)
        passes = [0.0, 0.0]
        for node, count in self._ops.items():
            passes[node.backward] += count * self._time(node, pricing, parts, split.tensor)
        work = sum(passes)
        for axis in others:
            share = _POSITION_MOVES if axis != others[-1] else _EXPOSED if pricing.overlap else 1
            move = pricing.collective("all_gather", (axis,), int(self._width * mesh[axis] // parts))
            work += share * _MOVES_PER_PRODUCT * self._products * move
        works = {split: work}
        if self._routed and rows and not others:
            exchanges = [pricing.collective("all_to_all", rows[-1:], int(size // parts)) for size in self._routed]
            works[split._replace(experts=rows[-1:])] = work + 4 * sum(exchanges)
        each = min(_MOST_INTERLEAVED, max(1, blocks // stages)) if not microbatches % stages else 1
        uneven = math.ceil((blocks + 1) / stages) * stages / (blocks + 1) if stages > 1 else 1
        turns = uneven * (microbatches + (stages - 1) / each) / stages
        in_flight = min(microbatches, stages + (stages - 1) / each if each > 1 else stages) / stages
        times = [
            self._with_weights(pricing, split, time, passes[0], in_flight, once)
            for split, time in works.items()
            for once in (False, True)
        ]
        return min(turn * turns + fixed for turn, fixed in times)

    def _with_weights(
        self, pricing: Pricing, split: _AxisRoles, work: float, forward: float, in_flight: float, once: bool
    ) -> tuple[float, float]:
        """The time of one microbatch in all stages, and what a step takes beside that."""
        options, mesh, stages = pricing.options, pricing.mesh, pricing.options.pipeline_ranks
        held = gathers = reductions = 0.0
        for weight, count in self._weights.items():
            apart = split.experts if weight.is_expert else ()
            numel = weight.numel // (split.tensor * math.prod(mesh[axis] for axis in apart))
            axes = tuple(axis for axis in split.data if axis not in apart)
            size, total = (
                numel * weight.used.itemsize,
                weight.trains * numel * options.reduce_dtype(weight.used).itemsize,
            )
            copies = 1 + weight.trains * (options.optimizer_state + (not once))
            held += count * weight.numel * weight.stored.itemsize * copies / math.prod(mesh) / stages
            held += count * (size + total) * (1 / stages if once else 2 / self.blocks)
            work += count * (pricing.addition(size, total) if once or not axes else pricing.copy((size + total) // 2))
            if axes:
                gathers += count * pricing.in_bucket("all_gather", axes, size)
                reductions += count * pricing.in_bucket("reduce_scatter", axes, total)
        saved = self._saved / (split.microbatches * math.prod(mesh))
        room, saved = options.memory_budget - held - 4 * saved / self.blocks, saved * in_flight
        if room < _LEAST_SAVED * saved:
            return math.inf, 0.0
        work += forward * max(0.0, 1 - room / max(saved, 1))
        if once:
            return work, (gathers + reductions) / stages
        exposed = 1 - pricing.overlap
        passes = (forward, gathers), (work - forward, gathers + reductions)
        return sum(max(compute + exposed * traffic, traffic) for compute, traffic in passes), 0.0
