"""Estimates a whole step in a millisecond, to tell which meshes and microbatch counts are worth solving for.

It knows only textbook plans: data parallelism along the batch axes, tensor parallelism along the others, and experts
shared out along the last. Nothing that it computes is reported.
"""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections import Counter

from autoshard.graph.ir import Node
from autoshard.graph.sizes import concrete
from autoshard.kernels.mixture import EXPERTS
from autoshard.options import Options
from autoshard.rules.analysis import GraphAnalysis
from autoshard.solve.pricing import Pricing, local_op

_MOVES_PER_PRODUCT = 1.4  # under tensor parallelism a block has about 10 collectives for its 7 products
_LEAST_SAVED = 0.04  # the share of the saved tensors that is left when all blocks are recomputed
_MOST_INTERLEAVED = 4


class Estimator:
    """The totals of a whole call's graph."""

    def __init__(self, analysis: GraphAnalysis) -> None:
        self._analysis, joint, weights = analysis, analysis.joint, analysis.weights
        computing = [node for node in joint.nodes if analysis.rules[node].kind != "view"]
        examples = {(analysis.signature[node], node.backward): node for node in computing}
        self._ops = Counter(examples[analysis.signature[node], node.backward] for node in computing)
        saved = {analysis.base(value) for node in computing if node.backward for value in node.operands}
        self._saved = sum(v.nbytes for v in saved if v.node is not None and not v.node.backward and v not in weights)
        products = [n for n in computing if analysis.rules[n].heavy and not n.backward]
        products = [node for node in products if not weights.keys().isdisjoint(node.operands)]
        widths = [min(max(v.nbytes for v in n.operands if v not in weights), n.results[0].nbytes) for n in products if not weights.keys() >= set(n.operands)]
        self._products, self._width = len(widths), statistics.median(widths or [0])
        self._routed = [n.args[0].per_token * self._width for n in products if n.target is EXPERTS]
        self.blocks = len(analysis.blocks.all) or max(1, len(products))

    def _time(self, node: Node, pricing: Pricing, parts: int, tensor: int) -> float:
        analysis, rule = self._analysis, self._analysis.rules[node]
        is_weight = [v in analysis.weights or v in analysis.gradient_only for v in (*node.operands, *node.results)]
        sizes = [
            value.nbytes // (tensor if flag else parts)
            for value, flag in zip((*node.operands, *node.results), is_weight, strict=True)
        ]
        flops = analysis.flops[node] // (tensor if all(is_weight) else parts)
        return pricing.prices.op(local_op(node, rule.kind, flops, sizes, rule.gathers_from))

    def step_time(self, options: Options, microbatches: int) -> float:
        """Infinite if it is unlikely to fit."""
        mesh, stages, blocks = options.mesh, options.pipeline_ranks, self.blocks
        pricing = Pricing(dataclasses.replace(options, microbatches=microbatches), 0, 0)
        data = tuple(axis for axis in options.row_axes if mesh[axis] > 1)
        others = tuple(axis for axis, ranks in enumerate(mesh) if ranks > 1 and axis not in data)
        tensor, parts = math.prod(mesh[axis] for axis in others[-1:]), microbatches * math.prod(mesh)
        data += others[:-1]  # an axis of positions shares weights as one of rows does
        passes = [0.0, 0.0]
        for node, count in self._ops.items():
            passes[node.backward] += count * self._time(node, pricing, parts, tensor)
        work = sum(passes)
        for axis in others:
            size = int(self._width * tensor // parts)
            share = 1 if axis == others[-1] else 1 / 4
            work += share * _MOVES_PER_PRODUCT * self._products * pricing.collective("all_gather", (axis,), size)
        experts = data[-1:] if self._routed and tensor == 1 else ()
        exchanges = sum(4 * pricing.collective("all_to_all", experts, int(size // parts)) for size in self._routed)
        times = [
            self._with_weights(pricing, work + exchanges * bool(shared), passes[0], data, shared, tensor, once)
            for once in (False, True)
            for shared in {(), experts}
        ]
        each = min(_MOST_INTERLEAVED, max(1, blocks // stages)) if not microbatches % stages else 1
        uneven = math.ceil((blocks + 1) / stages) * stages / (blocks + 1) if stages > 1 else 1
        return min(turn * uneven * (microbatches + (stages - 1) / each) / stages + fixed for turn, fixed in times)

    def _with_weights(
        self,
        pricing: Pricing,
        work: float,
        forward: float,
        data: tuple[int, ...],
        experts: tuple[int, ...],
        tensor: int,
        once: bool,
    ) -> tuple[float, float]:
        """The time of one microbatch in all stages, and what a step takes beside that."""
        analysis, options, mesh = self._analysis, pricing.options, pricing.mesh
        stages, microbatches = options.pipeline_ranks, options.microbatches or 1
        state = held = gathers = reductions = additions = 0.0
        groups: Counter[tuple[int, ...]] = Counter()
        sums: Counter[tuple[int, ...]] = Counter()
        for item in analysis.joint.parameters:
            apart = experts if item.name in analysis.expert_weights else ()
            numel = concrete(item.value.numel) // (tensor * math.prod(mesh[axis] for axis in apart))
            axes, trains = tuple(axis for axis in data if axis not in apart), item.gradient is not None
            copies = 1 + trains * (options.optimizer_state + (not once or not axes))
            state += concrete(item.value.numel) * item.dtype.itemsize * copies / math.prod(mesh)
            groups[axes] += numel * item.value.dtype.itemsize
            sums[axes] += trains * numel * options.reduce_dtype(item.value.dtype).itemsize
        for axes, size in groups.items():
            gathers += self.blocks * pricing.collective("all_gather", axes, size // self.blocks)
            reductions += self.blocks * pricing.collective("reduce_scatter", axes, sums[axes] // self.blocks)
            additions += pricing.addition(size, sums[axes]) if once else pricing.copy(sums[axes])
            held += (size + sums[axes] * bool(axes)) / stages if once else 2 * (size + sums[axes]) / self.blocks
        saved = self._saved / (microbatches * math.prod(mesh))
        room = options.memory_budget - state / stages - held - 2 * saved / self.blocks
        saved *= min(microbatches, stages) / stages
        if room < _LEAST_SAVED * saved:
            return math.inf, 0.0
        work += additions + forward * max(0.0, 1 - room / max(saved, 1)) ** 2  # the cheapest ops are redone first
        if once:
            return work, (gathers + reductions) / stages
        traffic = 2 * gathers + reductions
        return max(work + (1 - pricing.overlap) * traffic, traffic), 0.0
