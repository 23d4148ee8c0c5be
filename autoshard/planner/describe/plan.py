"""Writes up the result of a search as a `Plan`, in the user's names."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable

import torch

from autoshard.capture.patterns.cross_entropy import find_loss_heads, has_chunks
from autoshard.costs.reserve import outside_allocator
from autoshard.graph.ir import Node
from autoshard.graph.layout import PENDING, REPLICATE, Layout
from autoshard.graph.sizes import concrete
from autoshard.kernels.mixture import EXPERTS
from autoshard.lower.local import GRADIENT, WEIGHT, Graph, is_comm
from autoshard.plan.decisions import Picks
from autoshard.plan.record import ParameterPlan
from autoshard.planner.describe.masks import dense_masks, useful_flops
from autoshard.planner.describe.repeated_work import blocks_of, fallbacks_of, repeated_work
from autoshard.planner.describe.settings import settings_of, show_precision
from autoshard.planner.describe.stages import timeline_fields
from autoshard.planner.search import SearchResult
from autoshard.planner.simulate.pipeline import PipelineSimulation
from autoshard.planner.simulate.stage import StageSimulation
from autoshard.report.plan import Plan
from autoshard.rules.expansion import strategy_for
from autoshard.rules.rule import ChunkedDim, Dim, Factor
from autoshard.solve.pricing import compute_dtype

_QUERY_DIMS = {0: "batch", 1: "head", 2: "sequence"}


def describe(found: SearchResult, model: str, inputs: tuple[str, ...], timings: dict[str, float]) -> Plan:
    step = found.simulation
    options, analysis = step.pricing.options, step.analysis
    heavy = [
        n for n in analysis.joint.nodes if analysis.rules[n].heavy and n.results[0] not in analysis.unused_output_grads
    ]
    by_dtype: dict[torch.dtype, list[Node]] = {}
    for node in heavy:
        by_dtype.setdefault(compute_dtype(node), []).append(node)
    copies = options.own_ranks * step.decisions.microbatches
    flops = {dtype: copies * useful_flops(nodes, analysis) for dtype, nodes in by_dtype.items()}
    at_peak = sum(count / options.cost_model.peak_flops(dtype) for dtype, count in flops.items())
    return Plan(
        model=model,
        inputs=inputs,
        training=any(stage.usage.backward.graph.outputs for stage in step.stages),
        mesh_shape=options.whole_mesh,
        pipeline_axis="" if options.pipeline_axis is None else options.axis_names[options.pipeline_axis],
        tokens=_tokens(step),
        rows=_rows(step),
        axis_names=options.axis_names,
        batch_axes=tuple(options.axis_names[axis] for axis in options.row_axes),
        join_batches=options.join_batches,
        hardware=options.cost_model.name,
        parameters=_parameters(step),
        step_time=step.step_time,
        **timeline_fields(step),
        flops=sum(flops.values()),
        utilization=at_peak / math.prod(options.whole_mesh) / step.step_time if step.step_time else 0.0,
        host_memory=step.host_memory,
        on_host=step.on_host(),
        precision=show_precision(analysis, options, max(flops, key=flops.__getitem__, default=None)),
        settings=settings_of(options),
        peak_memory=step.peak,
        memory=step.memory(),
        memory_budget=options.memory_budget,
        attention=_attention(step),
        blocks=blocks_of(step.stages, found.folding),
        fallbacks=fallbacks_of(step.stages),
        dense_masks=dense_masks(step.stages),
        repeated=repeated_work(step.stages),
        logits_memory=0 if options.loss_only else _logits_memory(step),
        chunked_logits=has_chunks(analysis.joint),
        reserved_memory=outside_allocator(options.cost_model, options.whole_mesh, options.pipeline_ranks),
        baselines=found.baselines,
        found_by=found.found_by,
        optimality_gap=found.gap,
        timed_out=found.timed_out,
        derived_budget=found.derived_budget,
        timings=timings,
        decisions=step.decisions,
        options=options,
    )


def _rows(step: PipelineSimulation) -> int:
    arguments = [item for item in step.analysis.joint.inputs if item.kind == "argument" and item.value.ndim]
    lengths = [item.rows.block for item in arguments if item.rows is not None]
    if not step.pricing.options.join_batches:
        lengths = [item.value.shape[0] for item in arguments[:1]]
    return min(map(concrete, lengths), default=0) * step.decisions.microbatches


def _tokens(step: PipelineSimulation) -> int:
    for item in step.analysis.joint.inputs:
        if item.kind == "argument" and item.value.ndim > 1 and item.dtype in (torch.int32, torch.int64):
            return concrete(item.value.numel) * step.pricing.options.own_ranks * step.decisions.microbatches
    return 0


def _logits_memory(step: PipelineSimulation) -> int:
    """The most that logits hold at any stage's peak."""
    heads = find_loss_heads(step.analysis.joint)
    sizes = {(v.numel, v.shape[-1:]) for head in heads for v in (head.product.results[0], head.normalized)}
    return max(_held_at_peak(stage, sizes) for stage in step.stages) if sizes else 0


def _held_at_peak(step: StageSimulation, sizes: Container[object]) -> int:
    """The bytes of the tensors with one of those element counts and widths, and of the op's scratch memory."""
    analysis, usage = step.analysis, step.usage
    trains = usage.backward.targets or usage.backward.epilogue.targets
    if not trains or usage.peak <= usage.optimizer:
        return 0
    alive, scratch = usage.at_peak()
    pairs = [(maker.note.moves or maker.note.node.results[0], v) for v, maker, _ in alive if maker and maker.note.node]
    if usage.peak_phase and not step.pricing.options.is_staged:  # the caller still has those that forward returned
        pairs += zip((output.value for output in analysis.joint.outputs), step.program.outputs, strict=True)
    held = sum(local.nbytes for whole, local in pairs if (whole.numel, whole.shape[-1:]) in sizes)
    return held and held + scratch


def _communicating(graphs: Iterable[Graph], stream: str) -> set[str]:
    """The parameters whose weights or gradients have a collective in those graphs."""
    return {
        n.note.parameter
        for graph in graphs
        for n in graph.nodes
        if is_comm(n) and n.target.axes and n.note.stream == stream
    }


def _parameters(step: PipelineSimulation) -> dict[str, ParameterPlan]:
    analysis, decisions, stages = step.analysis, step.decisions, step.stages
    again = _communicating((stage.usage.backward.graph for stage in stages), WEIGHT)
    gathered_once = _communicating((stage.program.prologue for stage in stages), WEIGHT)
    reduced_once = _communicating((stage.usage.backward.epilogue.graph for stage in stages), GRADIENT)
    holders = step.holders if len(step.ranks) > 1 else {}
    readers: dict[str, tuple[Node, int, Picks]] = {}  # each weight's first product, with its place among the operands
    for node, picks in zip(analysis.joint.nodes, decisions.picks, strict=True):
        for index, value in enumerate(node.operands if analysis.rules[node].heavy and not node.backward else ()):
            if value in analysis.weights:
                readers.setdefault(analysis.weights[value], (node, index, picks))
    known: dict[object, tuple[Layout, tuple[str, ...]]] = {}
    parameters = {}
    for item, local, layout, use in zip(
        analysis.joint.parameters, stages[0].program.inputs, decisions.storage, decisions.used_as, strict=False
    ):
        splits: tuple[str, ...] = ()
        if item.name in readers:
            node, index, picks = readers[item.name]
            if (key := (analysis.signature[node], index, picks)) not in known:
                known[key] = _reading(step, node, index, picks)
            read, splits = known[key]
            if _is_unviewed(node, index):
                use = read
            else:  # a view's dimensions are not the parameter's, but what it has whole the parameter has too
                use = tuple(REPLICATE if theirs == REPLICATE else ours for ours, theirs in zip(use, read, strict=True))
        dtype = str(item.dtype).removeprefix("torch.")
        parameters[item.name] = ParameterPlan(
            item.value.shape, dtype, item.requires_grad, item.aliases, layout, use, item.name in again, local.nbytes,
            splits if any(splits) else (), item.name in gathered_once, item.name in reduced_once,
            tuple(holders.get(item.name, ())),
        )  # fmt: skip
    return parameters


def _is_unviewed(node: Node, index: int) -> bool:
    """Whether that operand is a parameter or a cast of one."""
    value = node.operands[index]
    while value.node is not None and value.node.target is torch.ops.aten._to_copy.default:
        value = value.node.operands[0]
    return value.node is None


def _reading(step: PipelineSimulation, node: Node, index: int, picks: Picks) -> tuple[Layout, tuple[str, ...]]:
    """The layout in which a product reads its weight, and how each axis splits the product along with it."""
    rule = step.analysis.rules[node]
    strategy = strategy_for(node, rule, picks, step.pricing.mesh)
    assert strategy is not None
    return strategy.operands[index], tuple(_split(node, rule.factors[pick[0]], index) if pick else "" for pick in picks)


def _split(node: Node, factor: Factor, operand: int) -> str:
    if isinstance(factor.operands[operand], ChunkedDim):
        return "masked experts" if factor.results[0] in PENDING else "experts"
    if not isinstance(factor.operands[operand], Dim):
        return ""
    if node.target is EXPERTS:
        return "width"
    return "row" if factor.results[0] in PENDING else "column"


def _attention(step: PipelineSimulation) -> tuple[str, ...]:
    analysis = step.analysis
    pairs = zip(analysis.joint.nodes, step.decisions.picks, strict=True)
    found = [(node, picks) for node, picks in pairs if analysis.rules[node].kind == "attention" and not node.backward]
    if not found:
        return ()
    node, picks = max(found, key=lambda pair: analysis.flops[pair[0]])
    queries = [analysis.rules[node].factors[pick[0]].operands[0] if pick else None for pick in picks]
    return tuple(_QUERY_DIMS.get(role.dim, "") if isinstance(role, Dim) else "" for role in queries)
