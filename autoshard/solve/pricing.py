"""Puts the cost model's prices on strategies and routes."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

import torch

from autoshard.costs import Collective, CostCache, Op
from autoshard.costs.attention import able_kernels, masked_kernels
from autoshard.costs.model import MATRIX_KINDS
from autoshard.costs.optimizers import ParameterStep, orthogonalising_flops
from autoshard.graph.ir import KernelCost, Node
from autoshard.graph.layout import Layout, local_numel
from autoshard.graph.route import COLLECTIVES, RedistributeStep, route
from autoshard.graph.sizes import Shape
from autoshard.kernels import attention, tiled_attention
from autoshard.options import Options
from autoshard.plan.decisions import BucketPolicy
from autoshard.rules.emit_context import Strategy
from autoshard.rules.flops import split_flops
from autoshard.rules.rule import Rule, kernel_cost_of

aten = torch.ops.aten
HIDING = 0.9  # the share of compute that can hide communication; below 1, or idle work would be free
LEAST_LAUNCHES = 2.75  # outside a CUDA graph, even the shortest collectives follow each other by so many launches
_MOST_OVERLAP = 0.95  # hidden communication still has a price, so that there is as little of it as possible
_LATENCY_SHARE = 0.1  # of a full bucket's time
_CHUNK_LATENCY = 0.4  # and of a chunk's
_SMALLEST_BUCKET, _LARGEST_BUCKET = 2**20, 2**28
_ROUTING_LAUNCHES, _CHUNK_LAUNCHES = 15, 12  # the ops in `routing.rounds` after its wait for the device, roughly
_SMALLEST_MEMBER = 2**16
_BYTES_PER_SECOND = 5e9  # of one core, or of a copy from pageable memory


def compute_dtype(node: Node) -> torch.dtype:
    return next((v.dtype for v in (*node.operands, *node.results) if v.dtype.is_floating_point), torch.float32)


def local_op(node: Node, kind: str, flops: int, sizes: Sequence[int], gathers_from: int | None) -> Op:
    """`sizes` are the local bytes of the operands, then of the results."""
    moved = sum(sizes)
    if gathers_from is not None:
        moved -= max(0, sizes[gathers_from] - sizes[-1])
    kernels = able_kernels(node) if node.target in (attention.FORWARD, attention.BACKWARD) else ()
    if node.target in (tiled_attention.FORWARD, tiled_attention.BACKWARD):
        kernels = masked_kernels(node)
    return Op(node.target, flops, moved, compute_dtype(node), kind, kernels)


class Pricing:
    """Gives the seconds of ops, routes and buckets on one mesh. No bucket is expected to exceed `fullest_bucket`."""

    def __init__(self, options: Options, parameter_bytes: int, fullest_bucket: int) -> None:
        self.options, self.mesh = options, options.mesh
        self.prices = CostCache(options.cost_model)
        self.overlap = min(options.cost_model.overlap, _MOST_OVERLAP)
        self._parameter_bytes, self._fullest_bucket = parameter_bytes, fullest_bucket
        self.collective = functools.cache(self._collective)
        self.in_bucket = functools.cache(self._in_bucket)
        self.bucket_policy = functools.cache(self._bucket_policy)
        self.optimizer_step = functools.cache(self._optimizer_step)
        self.move = functools.cache(self._move)
        self._step = functools.cache(self._hop_time)
        self.copy = functools.cache(self._copy)
        self.between_stages = functools.cache(self._between_stages)
        self.addition = functools.cache(self._addition)

    def op(self, node: Node, rule: Rule, flops: int, strategy: Strategy) -> float:
        if rule.kind == "view":
            return 0.0
        tensors = zip((*node.operands, *node.results), (*strategy.operands, *strategy.results), strict=True)
        sizes = [local_numel(value.shape, layout, self.mesh) * value.dtype.itemsize for value, layout in tensors]
        cost = kernel_cost_of(node, rule, strategy, self.mesh, self.options.cost_model.device_type)
        cost = cost or KernelCost(split_flops(flops, strategy, self.mesh))
        time = self.kernel(local_op(node, rule.kind, cost.flops, sizes, rule.gathers_from), cost)
        return time + sum(exposed for _, exposed in self.exchanges(cost, time))

    def exchanges(self, cost: KernelCost, compute: float) -> list[tuple[float, float]]:
        """Return the time of each of a kernel's own collectives, and the part that its `compute` does not hide."""
        first, count = [self.collective(*exchange) for exchange in cost.exchanges[:1]], cost.chunks
        rest = [count * self.collective(kind, axes, size // count) for kind, axes, size in cost.exchanges[1:]]
        hidden = self.overlap * (count - 1) / count * min(1.0, compute / (sum(rest) or 1))
        return [(time, time) for time in first] + [(time, (1 - hidden) * time) for time in rest]

    def kernel(self, op: Op, cost: KernelCost | None) -> float:
        """The time of an op with its own pointwise steps, and with its loop over the experts if it needs one."""
        if cost is None:
            return self._sustained(op)
        if cost.inner_ops:
            return sum(inner.times * self._sustained(local_op(*inner[:5])) for inner in cost.inner_ops)
        if cost.expert_products and not (cost.has_grouped_kernel and self.options.cost_model.grouped_kernel):
            op = dataclasses.replace(op, launches=cost.expert_products)
        traffic = self.fused(cost.traffic, cost.traffic - cost.fusible)
        idle = cost.waits * (_ROUTING_LAUNCHES + _CHUNK_LAUNCHES * cost.chunks) * self.options.cost_model.launch_time
        return self._sustained(op) + (self.copy(traffic // 2) if traffic else 0.0) + idle

    def fused(self, apart: int, together: int) -> int:
        """Return the bytes that elementwise ops are priced with, given what they move one by one and as one kernel."""
        return apart - int(self.options.prices_fusion * self.options.cost_model.fusion * (apart - together))

    def _sustained(self, op: Op) -> float:
        """An op's time in a long run, where the matrix units draw so much power that the clock drops."""
        if op.kind not in MATRIX_KINDS:
            return self.prices.op(op)
        at_once = self.prices.op(dataclasses.replace(op, launches=1))  # launching takes no longer for that
        return self.prices.op(op) + at_once * (1 / self.options.cost_model.sustained - 1)

    def _optimizer_step(self, numel: int, step: ParameterStep) -> float:
        """For a shard. It reads the parameter, its gradient and the state, and writes the parameter and the state."""
        size, is_fused = numel * step.dtype.itemsize, self.options.optimizer.is_fused and not step.matrix
        work = int(numel * (2 + 5 * step.state)), int(size * (3 + 2 * step.state)), step.dtype
        time = self.prices.op(Op("optimizer_step", *work, "pointwise" if is_fused else "optimizer"))
        if step.streamed:  # the way back overlaps with the next chunk's way in
            time += (2 - self.overlap) * self.collective("load", (), int(size * step.streamed))
        return time + (self._orthogonalising(numel, step.matrix) if step.matrix else 0.0)

    def _orthogonalising(self, numel: int, matrix: Shape) -> float:
        """A rank's share of Muon's products for one matrix, and of the two exchanges of its shards."""
        axes, ranks = tuple(axis for axis, size in enumerate(self.mesh) if size > 1), math.prod(self.mesh)
        products = Op(aten.mm.default, orthogonalising_flops(matrix), 60 * math.prod(matrix), torch.bfloat16, "matmul")
        time = self.prices.op(dataclasses.replace(products, launches=15)) / ranks
        return time + (2 * self.collective("all_to_all", axes, 2 * numel * ranks) / ranks if axes else 0.0)

    def _copy(self, size: int) -> float:
        return self.prices.op(Op(aten.clone.default, 0, 2 * size, torch.float32, "pointwise"))

    def _collective(self, kind: str, axes: tuple[int, ...], size: int) -> float:
        if kind in ("load", "offload"):
            return self.options.cost_model.transfer_time(size, self.options.ranks_per_host)
        names = tuple(self.options.axis_names[axis] for axis in axes)
        group = math.prod(self.mesh[axis] for axis in axes)
        collective = Collective(kind, size, group, names, self.options.whole_mesh, axes, self.options.nodes)
        least = LEAST_LAUNCHES * self.options.cost_model.launch_time if group > 1 else 0.0
        return max(self.prices.collective(collective), least)

    def _between_stages(self, kind: str, size: int) -> float:
        """A collective of two neighbours along the pipeline's axis."""
        options, axis = self.options, self.options.pipeline_axis
        if axis is None or not size:
            return 0.0
        pair = tuple(2 if other == axis else ranks for other, ranks in enumerate(options.whole_mesh))
        spans_nodes = math.prod(options.whole_mesh[axis:]) > options.cost_model.node_size and not options.nodes
        if spans_nodes and math.prod(pair[axis:]) <= options.cost_model.node_size:  # the slowest pair sets the pace
            pair = (*pair[: axis + 1], options.cost_model.node_size)
        names = (options.axis_names[axis],)
        return self.prices.collective(Collective(kind, size, 2, names, pair, (axis,), options.nodes))

    def transfer(self, size: int) -> float:
        """Sending so many bytes to the next stage, which each half of an all-to-all of two ranks does."""
        return self.between_stages("all_to_all", 2 * size)

    def _addition(self, term: int, total: int) -> float:
        """Adding a microbatch's gradient to the earlier ones, by their bytes."""
        return self.prices.op(Op(aten.add.Tensor, 0, term + 2 * total, torch.float32, "pointwise"))

    def _bucket_policy(self, kind: str, axes: tuple[int, ...]) -> BucketPolicy:
        latency = self.collective(kind, axes, 1024)
        bucket = _SMALLEST_BUCKET
        while bucket < _LARGEST_BUCKET and latency > _LATENCY_SHARE * self.collective(kind, axes, bucket):
            bucket *= 2
        if self.options.cost_model.overlap:  # a model that fits in one bucket would leave nothing to overlap with
            bucket = min(bucket, max(self._parameter_bytes // 4, bucket // 8))
        member = _SMALLEST_MEMBER
        while member < bucket // 2 and self.copy(2 * member) < latency:
            member *= 2
        flops = 2 * 4096**3
        rate = flops / max(self.prices.op(Op(aten.mm.default, flops, 6 * 4096**2, torch.bfloat16, "matmul")), 1e-12)
        chunk = 1
        while chunk < _LARGEST_BUCKET and latency > _CHUNK_LATENCY * self.collective(kind, axes, chunk):
            chunk *= 2
        flops_per_byte = rate * self.collective(kind, axes, bucket) / bucket
        if not axes:  # transfers need no buckets, since the host only queues them
            return BucketPolicy(kind, axes, 0, 0, flops_per_byte)
        return BucketPolicy(kind, axes, bucket, member, flops_per_byte, chunk if self.overlap else 0)

    def _hop_time(self, step: RedistributeStep, itemsize: int, bucketed: bool) -> float:
        if step.kind not in COLLECTIVES:
            return self.copy(local_numel(step.shape, step.after, self.mesh) * itemsize)
        size = step.numel(self.mesh) * itemsize
        time = (self.in_bucket if bucketed else self.collective)(step.kind, step.axes, size)
        return time + step.reorders(self.mesh) * self.copy(size)

    def _in_bucket(self, kind: str, axes: tuple[int, ...], size: int) -> float:
        """The time of a weight's or a gradient's collective, or its share of its bucket's."""
        if "bucket" not in self.options.passes or size > self.bucket_policy(kind, axes).member_bytes:
            return self.collective(kind, axes, size)
        bucket = max(size, min(self.bucket_policy(kind, axes).bucket_bytes, self._fullest_bucket), 1)
        return (self.collective(kind, axes, bucket) + self.copy(bucket)) * size / bucket

    def flattens(
        self, first: RedistributeStep, second: RedistributeStep, joined: RedistributeStep, itemsize: int
    ) -> bool:
        if "flatten" not in self.options.passes:
            return False
        apart = self._step(first, itemsize, False) + self._step(second, itemsize, False)
        return self._step(joined, itemsize, False) <= apart

    def _move(self, shape: Shape, itemsize: int, source: Layout, target: Layout, bucketed: bool) -> tuple[float, bool]:
        """The time of a redistribution, and whether it gathers."""
        steps = route(shape, source, target, self.mesh, functools.partial(self.flattens, itemsize=itemsize))
        gathers = any(step.kind in ("all_gather", "all_to_all") for step in steps)
        return sum(self._step(step, itemsize, bucketed) for step in steps), gathers


def host_time(size: int) -> float:
    """The extra time to read or write so many bytes there."""
    return size / _BYTES_PER_SECOND
