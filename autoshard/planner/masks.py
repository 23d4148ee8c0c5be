"""Finds the attention masks that stay in a trial's graphs, and what they cost."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from autoshard.costs.attention import able_kernels
from autoshard.graph.ir import Node, Value
from autoshard.graph.sizes import concrete_shape
from autoshard.kernels.attention import BACKWARD, FORWARD, without_mask
from autoshard.plan.record import DenseMask
from autoshard.planner.timeline import op_of
from autoshard.planner.trial import Trial

_ORIGINS = ("parameter", "argument", "buffer")  # a mask counts as made from the first that it depends on


def dense_masks(trial: Trial) -> list[DenseMask]:
    """The costliest first. A mask that is the same for all queries or all keys is not dense."""
    analysis, calls = trial.analysis, list(_masked_calls(trial))
    if not calls:
        return []
    reached = {kind: analysis.downstream(i.value for i in analysis.joint.inputs if i.kind == kind) for kind in _ORIGINS}
    found: dict[object, DenseMask] = {}
    for local, mask, time, forward in calls:
        whole = local.note.node
        made_from = next((kind for kind in _ORIGINS if mask in reached[kind]), "")
        size = local.operands[whole.operands.index(mask) - len(whole.operands)].nbytes  # a seed may come before them
        op = op_of(local, analysis)
        flops = op.flops if whole.argument("is_causal") else op.flops // 2
        kernels = able_kernels(Node(whole.target, *without_mask(whole, causal=True), []))
        causal = dataclasses.replace(op, flops=flops, bytes=op.bytes - size, kernels=kernels)
        first = DenseMask(
            concrete_shape(mask.shape), made_from, 0, 0, 0.0, 0.0, whole.origin.module, whole.origin.source
        )
        seen = found.get((mask.shape, made_from), first)
        found[mask.shape, made_from] = seen._replace(
            calls=seen.calls + forward,
            bytes=max(seen.bytes, size),
            time=seen.time + time,
            causal_time=seen.causal_time + trial.pricing.prices.op(causal),
        )
    return sorted(found.values(), key=lambda item: -item.time)


def _masked_calls(trial: Trial) -> Iterator[tuple[Node, Value, float, bool]]:
    """Each local attention with a dense mask: the op, the whole mask, its time, and whether it is in forward."""
    for forward, graph, timeline in zip((True, False), trial.usage.graphs, trial.timelines, strict=True):
        for local, time in zip(graph.nodes, timeline.time, strict=True):
            if local.note.flops is not None and local.note.node.target in (FORWARD, BACKWARD):
                mask = local.note.node.argument("mask")
                if mask is not None and min(mask.shape[2:]) > 1:
                    yield local, mask, time, forward
