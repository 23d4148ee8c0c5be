"""Predicts when each op of a scheduled graph runs, with one stream for compute and one for each link."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from autoshard.costs import Op
from autoshard.graph.ir import Node, Value
from autoshard.graph.sizes import concrete
from autoshard.lower.calls import called_graphs, distinct_nodes, walk
from autoshard.lower.local import WAIT, BlockCall, CollectiveOp, Graph, buffer_bytes, is_call, is_comm, view_bases
from autoshard.rules.analysis import GraphAnalysis
from autoshard.solve.pricing import Pricing, host_time, local_op

# Estimates of the host's work, in launches of one kernel.
_COLLECTIVE_LAUNCHES, _VIEW_LAUNCHES, _FUSED_LAUNCHES = 6, 0.4, 0.25


class TimedCollective(NamedTuple):
    """A timed collective has its predicted start and duration."""

    position: int  # of its op
    kind: str
    axes: tuple[int, ...]
    bytes: int
    start: float
    time: float
    exposed: float  # with its wait for those queued ahead of it


class Timeline(NamedTuple):
    """A timeline has the predicted start and duration of each op of one pass. The lists follow `ops`."""

    ops: list[tuple[Node, BlockCall | None]]  # with those of each call in its place
    start: list[float]
    time: list[float]
    exposed: dict[int, float]  # for each collective, by its position
    end: float
    exchanges: list[TimedCollective]  # the collectives that kernels run themselves


def op_of(node: Node, analysis: GraphAnalysis) -> Op:
    """A local op as the cost model sees it. It must be neither a view nor a collective."""
    sizes = [value.nbytes for value in (*node.operands, *node.results)]
    if node.note.flops is None:
        return local_op(
            node, "pointwise", concrete(node.results[0].numel), sizes, 0 if "index" in str(node.target) else None
        )
    assert node.note.node is not None
    whole, rule = node.note.node, analysis.rules[node.note.node]
    same = node.target is whole.target
    return local_op(whole, rule.kind, node.note.flops, sizes, rule.gathers_from if same else None)


def is_fusible(node: Node, analysis: GraphAnalysis) -> bool:
    if node.note.flops is None or node.note.node is None:
        return "index" not in str(node.target)
    rule = analysis.rules[node.note.node]
    return rule.kind == "pointwise" and rule.gathers_from is None


def traffic_in(graph: Graph, analysis: GraphAnalysis, pricing: Pricing) -> dict[Node, int]:
    """For the ops that are priced as fused, also in the graphs that it calls: the bytes that each moves."""
    traffic: dict[Node, int] = {}
    for part in (graph, *called_graphs(graph.nodes)) if pricing.options.prices_fusion else ():
        traffic |= fused_traffic(part.nodes, part.outputs, lambda node: is_fusible(node, analysis))
    return traffic


def time_of(node: Node, analysis: GraphAnalysis, pricing: Pricing, traffic: Mapping[Node, int]) -> float:
    if is_comm(node):
        return pricing.collective(node.target.kind, node.target.axes, buffer_bytes(node))
    if node.is_view:
        return 0.0
    device = analysis.joint.device
    elsewhere = sum([value.nbytes for value in (*node.operands, *node.results) if value.device != device])
    op = op_of(node, analysis)
    if op.kind == "attention" and node.results[0].device == device:
        elsewhere = 0  # the host reads a mask's spans while the device is still busy
    if node in traffic:
        op = dataclasses.replace(op, bytes=pricing.fused(op.bytes, traffic[node]))
    return pricing.kernel(op, node.note.cost) + host_time(elsewhere)


def simulate(graph: Graph, analysis: GraphAnalysis, pricing: Pricing, clock: float = 0.0) -> Timeline:
    overlap, ops = pricing.options.cost_model.overlap, walk(graph)
    traffic = traffic_in(graph, analysis, pricing)
    seconds = {
        node: time_of(node, analysis, pricing, traffic) for node in distinct_nodes(graph.nodes) if not is_call(node)
    }
    times = [seconds[node] for node, _ in ops]
    launches = _launches(seconds, traffic, pricing.options.cost_model.launch_time)
    inside = {}  # an op's own collectives: those before its products, and those after
    for node, time in seconds.items():
        if node.note.cost_at is not None and (cost := node.note.cost) and cost.exchanges:
            priced = list(zip(cost.exchanges, pricing.exchanges(cost, time), strict=True))
            inside[node] = priced[: len(priced) - cost.returning], priced[len(priced) - cost.returning :]
    host = clock  # when the host has launched all ops so far
    starts: list[float] = []
    exposed: dict[int, float] = {}
    running: dict[Value, tuple[int, float]] = {}
    exchanges = []
    free: dict[int | str, float] = collections.defaultdict(float)  # by mesh axis, and by direction of a transfer

    def exchange(position: int, collectives: Iterable[tuple[Any, tuple[float, float]]]) -> None:
        nonlocal clock
        for (kind, axes, size), (taken, waited) in collectives:
            start = max(clock, *(free[axis] for axis in axes))
            exchanges.append(TimedCollective(position, kind, axes, size, start, taken, start + waited - clock))
            clock = start + waited

    for position, ((node, _), time) in enumerate(zip(ops, times, strict=True)):
        host += launches[node]
        if type(node.target) is CollectiveOp:
            links = node.target.axes or (node.target.kind,)
            starts.append(max(clock, *(free[link] for link in links)))
            free.update(dict.fromkeys(links, starts[-1] + time))
            running[node.results[0]] = position, starts[-1] + time
            exposed[position] = (1 - overlap) * time
            clock += exposed[position]
            continue
        if own := inside.get(node):
            exchange(position, own[0])
        starts.append(clock)
        if time:  # a kernel's time includes the device's wait for its launch
            times[position] = time = max(time, host - clock)
        clock += time
        if own:  # the experts' results go back after their products
            exchange(position, own[1])
        if node.target is WAIT:
            collective, end = running.pop(node.operands[0])
            exposed[collective] += max(0.0, end - clock)
            clock = max(clock, end)
    return Timeline(ops, starts, times, exposed, clock, exchanges)


def _launches(seconds: Mapping[Node, float], traffic: Mapping[Node, int], launch_time: float) -> dict[Node, float]:
    """The host's time for each op. Fused ops share a launch, and a compiled view needs none."""

    def count(node: Node) -> float:
        if type(node.target) is CollectiveOp:
            return _COLLECTIVE_LAUNCHES
        if node.is_view:
            return 0 if traffic else _VIEW_LAUNCHES
        return _FUSED_LAUNCHES if node in traffic else 1

    return {node: launch_time * count(node) for node in seconds}


def fused_traffic(
    nodes: Sequence[Node], outputs: Iterable[Value], is_fusible: Callable[[Node], bool]
) -> dict[Node, int]:
    """The bytes that each fusible op reads and writes, if each run of them between other ops is one kernel.

    A run reads each of its inputs once, and writes what is needed after it. A reduction needs a loop of its own, and so
    reads its operand in any case. A compiler may also fuse across the other ops, which this leaves out.
    """
    owner = view_bases(nodes)
    computing = [node for node in nodes if not node.is_view or is_comm(node) or node.target is WAIT]
    last_read = {owner.get(v, v): position for position, node in enumerate(computing) for v in node.operands}
    last_read |= {owner.get(value, value): len(computing) for value in outputs}

    def fuses(position: int) -> bool:
        node = computing[position]
        return not (node.is_view or is_comm(node) or is_call(node) or node.note.stream) and is_fusible(node)

    traffic = {}
    for is_run, group in itertools.groupby(range(len(computing)), fuses):
        run, loaded = list(group), set[Value]()
        for node in map(computing.__getitem__, run if is_run else ()):
            size, largest = 0, max(value.nbytes // value.dtype.itemsize for value in node.results)
            for value in node.operands:
                base = owner.get(value, value)
                if base not in loaded or value.nbytes // value.dtype.itemsize > largest:
                    size += min(value.nbytes, base.nbytes)
                loaded.add(base)
            loaded.update(node.results)
            traffic[node] = size + sum(value.nbytes for value in node.results if last_read.get(value, 0) > run[-1])
    return traffic
