"""Turns timings into a cost model's figures."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from autoshard.costs.model import CostModel, hops, memory_traffic, network_cards, traffic
from autoshard.costs.work import COLLECTIVE_KINDS, OP_KINDS, Collective, Op

_CACHE_SPEEDUPS = (1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def fit_ops(model: CostModel, timings: Mapping[Op, float]) -> None:
    """Set the roofline of every kind of op. All but the optimizer's ops must have one dtype."""

    def error(cache: tuple[int, float]) -> float:
        trial = copy.deepcopy(model)
        trial.cache_size, trial.cache_speedup = cache
        _fit_kinds(trial, timings)
        return sum(math.log(trial.op_time(op) / seconds) ** 2 for op, seconds in timings.items())

    sizes = (model.cache_size, model.cache_size // 2, model.cache_size * 2)
    model.cache_size, model.cache_speedup = min(itertools.product(sizes, _CACHE_SPEEDUPS), key=error)
    _fit_kinds(model, timings)


def _fit_kinds(model: CostModel, timings: Mapping[Op, float]) -> None:
    rates, bandwidths = {}, {}
    for kind in OP_KINDS:
        ops = [op for op in timings if op.kind == kind]
        model.op_overhead[kind], per_flop, per_byte = _roofline(model, ops, [timings[op] for op in ops])
        if per_flop:
            rates[kind] = 1 / per_flop
        if per_byte:
            bandwidths[kind] = 1 / per_byte

    dtype = next(op.dtype for op in timings if op.kind == "matmul")
    model.flops[dtype] = peak = _peak(model, model.peak_flops(dtype), rates.values())
    model.compute_efficiency = {kind: rate / peak for kind, rate in rates.items()}
    model.memory_bandwidth = peak = _peak(model, model.memory_bandwidth, bandwidths.values())
    model.memory_efficiency = {kind: bandwidth / peak for kind, bandwidth in bandwidths.items()}


def fit_rate(model: CostModel, matmul: Op, seconds: float) -> None:
    """Set the rate of a dtype from one matmul that is bound by arithmetic."""
    model.flops[matmul.dtype] = matmul.flops / seconds / model.compute_efficiency["matmul"]


def fit_axis(model: CostModel, timings: Mapping[Collective, float], override: bool) -> None:
    """Set the link that one mesh axis uses from collectives on it, and with `override` the axis's own figures too."""
    first = next(iter(timings))
    size, (nodes, local) = first.group_size, first.spread(model.node_size)
    model.intra_node = {"protocol_delay": 0.0, "scaling": 0.0}  # the links are measured at this mesh's own sizes
    link = model.intra_node if nodes == 1 else model.inter_node
    delays, bandwidths = {}, {}
    for kind in COLLECTIVE_KINDS:
        samples = [collective for collective in timings if collective.kind == kind]
        sent = traffic(kind, size, model.switch_reduction and nodes == 1)
        terms = np.array([[1.0, sent * collective.bytes] for collective in samples])
        delays[kind], per_byte = _least_squares(terms, [timings[collective] for collective in samples])
        if per_byte:
            bandwidths[kind] = 1 / per_byte
            link["bandwidth"][kind] = bandwidths[kind] / (1 if nodes == 1 else network_cards(kind, size, local))
    # One group size cannot tell the hops from the fixed part, so keep the hop's figure as far as it fits.
    link["hop_latency"] = min(link["hop_latency"], *(delay / hops(kind, size) for kind, delay in delays.items()))
    link["latency"] = {kind: max(0, delay - hops(kind, size) * link["hop_latency"]) for kind, delay in delays.items()}
    if override:
        model.axes[first.axes[0]] = {
            "latency": link["latency"],
            "hop_latency": link["hop_latency"],
            "bandwidth": bandwidths,
        }


def _peak(model: CostModel, stated: float, measured: Iterable[float]) -> float:
    """A GPU's peak is its maker's, unless it was seen to beat that. A CPU's is the best that was measured."""
    return max([stated, *measured]) if model.device_type == "cuda" else max(measured, default=stated)


def _roofline(model: CostModel, ops: Sequence[Op], seconds: Sequence[float]) -> list[float]:
    """Seconds for each op, each FLOP and each byte. A zero means that the timings do not show that term."""
    terms = np.array([[1.0, op.flops, memory_traffic(model, op)] for op in ops])
    kind = ops[0].kind
    per_flop = 1 / (model.peak_flops(ops[0].dtype) * model.compute_efficiency[kind])
    per_byte = 1 / (model.memory_bandwidth * model.memory_efficiency[kind])
    # The shorter of an op's compute and memory time is partly hidden. Taking which is shorter from the present
    # figures keeps the fit linear.
    compute_bound = terms[:, 1] * per_flop > terms[:, 2] * per_byte
    terms[compute_bound, 2] *= 1 - model.memory_overlap
    terms[~compute_bound, 1] *= 1 - model.memory_overlap
    if kind in ("attention", "convolution"):
        # Their traffic grows with their arithmetic, so a fit of both would be noise: keep the figure for bytes.
        seconds = np.maximum(np.array(seconds) - terms[:, 2] * per_byte, np.divide(seconds, 2)).tolist()
        terms[:, 2] = 0
    return _least_squares(terms, seconds)


def _least_squares(terms: np.ndarray, seconds: Sequence[float]) -> list[float]:
    """The weights, none negative, of the columns of `terms` that give `seconds` with the least relative error."""
    relative = terms / np.array(seconds)[:, None]
    scales = relative.max(axis=0)
    present = np.flatnonzero(scales)
    best, best_error = np.zeros(len(scales)), np.inf
    # With three columns at most, trying each subset is exact.
    for count in range(1, len(present) + 1):
        for subset in map(list, itertools.combinations(present, count)):
            weights = np.zeros(len(scales))
            weights[subset] = np.linalg.pinv(relative[:, subset] / scales[subset]).sum(axis=1) / scales[subset]
            error = np.square(relative @ weights - 1).sum()
            if weights.min() >= 0 and error < best_error:
                best, best_error = weights, error
    return [float(weight) for weight in best]
