"""Finds the attention masks that stay in a step's graphs, and what they cost."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import torch

from autoshard.capture.masks.bands import ORDERINGS
from autoshard.costs.attention import able_kernels
from autoshard.graph.ir import Node, Value
from autoshard.graph.sizes import concrete_shape
from autoshard.kernels import tiled_attention
from autoshard.kernels.attention import BACKWARD, FORWARD, without_mask
from autoshard.kernels.mask_spans import is_dense
from autoshard.plan.record import DenseMask
from autoshard.planner.simulate.stage import StageSimulation
from autoshard.planner.simulate.timeline import op_of
from autoshard.rules.analysis import GraphAnalysis

aten = torch.ops.aten
_ORIGINS = ("parameter", "argument", "buffer")  # a mask counts as made from the first that it depends on
_TILED = (tiled_attention.FORWARD, tiled_attention.BACKWARD)


def _dense_mask(node: Node) -> Value | None:
    """The mask of an attention, if it has a value for every query and key."""
    if node.target in _TILED:
        masks = node.argument("sources")
    else:
        masks = [node.argument("mask")] if node.target in (FORWARD, BACKWARD) else []
    return next((mask for mask in masks if mask is not None and is_dense(mask.shape)), None)


def _is_causal(node: Node) -> bool:
    return node.target not in _TILED and node.argument("is_causal")


def _made_causal(node: Node) -> Node:
    if node.target in _TILED:
        return tiled_attention.as_plain_attention(node, causal=True)
    return Node(node.target, *without_mask(node, causal=True), [])


def useful_flops(nodes: Sequence[Node], analysis: GraphAnalysis) -> int:
    """The arithmetic of these ops, without the half of an attention's that a triangular mask throws away."""
    triangular: dict[Value, bool] = {}
    total, flops = 0, analysis.flops
    for node in nodes:
        mask = _dense_mask(node)
        if mask is not None and mask not in triangular:
            triangular[mask] = _is_triangular(mask)
        total += flops[node] // 2 if mask is not None and triangular[mask] and not _is_causal(node) else flops[node]
    return total


def _is_triangular(mask: Value) -> bool:
    """Whether it is made by cutting a triangle, or by ordering the positions of the queries and the keys."""
    stack, seen = [mask], {mask}
    while stack:
        node = stack.pop().node
        if node is None or node.results[0].shape[-2:] != mask.shape[-2:]:
            continue
        family = getattr(node.target, "overloadpacket", None)
        if family in (aten.tril, aten.triu):
            return True
        if family in ORDERINGS and len(node.operands) == 2 and not node.operands[0].dtype.is_floating_point:
            return True
        stack += set(node.operands) - seen
        seen.update(node.operands)
    return False


def dense_masks(stages: Sequence[StageSimulation]) -> list[DenseMask]:
    """The costliest first. A mask that is the same for all queries or all keys is not dense."""
    step, calls = stages[0], [call for stage in stages for call in _masked_calls(stage)]
    analysis = step.analysis
    if not calls:
        return []
    reached = {kind: analysis.downstream(i.value for i in analysis.joint.inputs if i.kind == kind) for kind in _ORIGINS}
    found: dict[object, DenseMask] = {}
    for local, mask, time, forward in calls:
        whole = local.note.node
        assert whole is not None
        made_from = next((kind for kind in _ORIGINS if mask in reached[kind]), "")
        size = local.operands[whole.operands.index(mask) - len(whole.operands)].nbytes  # a seed may come before them
        op = op_of(local, analysis)
        flops = op.flops if _is_causal(whole) else op.flops // 2
        kernels = able_kernels(_made_causal(whole))
        causal = dataclasses.replace(op, flops=flops, bytes=op.bytes - size, kernels=kernels)
        first = DenseMask(
            concrete_shape(mask.shape), made_from, 0, 0, 0.0, 0.0, whole.origin.module, whole.origin.source
        )
        seen = found.get((mask.shape, made_from), first)
        found[mask.shape, made_from] = seen._replace(
            calls=seen.calls + forward,
            bytes=max(seen.bytes, size),
            time=seen.time + step.turns * time,
            causal_time=seen.causal_time + step.turns * step.pricing.kernel(causal, None),
        )
    return sorted(found.values(), key=lambda item: -item.time)


def _masked_calls(step: StageSimulation) -> Iterator[tuple[Node, Value, float, bool]]:
    """Each local attention with a dense mask: the op, the whole mask, its time, and whether it is in forward."""
    for phase, timeline in enumerate(step.timelines):
        for (local, _), time in zip(timeline.ops, timeline.time, strict=True):
            if local.note.flops is not None and local.note.node and (mask := _dense_mask(local.note.node)):
                yield local, mask, time, not phase
