"""Measures a cost model on a live mesh."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from autoshard.costs.fit import fit_axis, fit_ops, fit_rate
from autoshard.costs.hardware import for_device
from autoshard.costs.model import CostModel
from autoshard.costs.probes import MicrobenchmarkSuite
from autoshard.costs.topology import Topology
from autoshard.costs.work import COLLECTIVE_KINDS, Collective

_ROUNDS = 7
_SECONDS_PER_READING = 0.02
# A step runs each op a few times among many others, so a long, hot loop would flatter a CPU. A GPU needs a full queue.
_OP_REPEATS = {"cpu": 8, "cuda": 30}
# Gloo stalls for milliseconds now and then. A step pays for the stalls, so a reading must be long enough to see them.
_COLLECTIVE_REPEATS = 50
_LEAST_SHARE = 0.2
_LARGE_BLOCK = 31 * 2**20
_BUFFER_BYTES = {"cpu": (2**10, 2**16, 2**20, 2**23), "cuda": (2**10, 2**20, 2**24, 2**28)}
_ELEMENTS = {"cpu": 2**18, "cuda": 2**25}  # of a typical activation

Sender = Callable[[str, int, int], Callable[[], object]]  # a kind, a mesh axis and a buffer's floats, to a collective
# Takes a function and its inputs, and returns a compiled call.
Compiler = Callable[[Callable[..., Any], Sequence[Tensor]], Callable[[], object]]


def measure(mesh: DeviceMesh, topology: Topology, sender: Sender, compiler: Compiler | None) -> CostModel:
    """Time ops and collectives on their own. Every rank calls this, and gets the same model."""
    model = for_device(mesh.device_type, topology, warn=False)
    model.name = f"{model.name} (calibrated)"
    clock = _Clock(mesh)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(mesh.device_type, enabled=False):
        _measure_ops(model, clock)
        _measure_collectives(model, clock, mesh, topology.nodes(model), sender)
        _measure_overlap(model, clock)
        if compiler is not None:
            _measure_fusion(model, clock, compiler)
    shared = [model]
    for group in clock.groups:
        dist.broadcast_object_list(shared, group=group, group_src=0, device=clock.device)
    return shared[0]


class _Clock:
    """Times work that all ranks do at once, as in a training step. Every rank gets the same readings."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.groups = mesh.get_all_groups()
        on_gpu = mesh.device_type == "cuda"
        self.device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")

    def seconds(self, runs: Sequence[Callable[[], object]], most_repeats: int) -> list[float]:
        """Each run's time: the median over rounds that take turns, so that one disturbance spoils none of them."""
        once = [1] * len(runs)
        self._round(runs, once)
        trial = self._round(runs, once)
        repeats = [min(most_repeats, 1 + int(_SECONDS_PER_READING / seconds)) for seconds in trial]
        rounds = [self._round(runs, repeats) for _ in range(_ROUNDS)]
        return [statistics.median(readings) for readings in zip(*rounds, strict=True)]

    def _round(self, runs: Sequence[Callable[[], object]], repeats: Sequence[int]) -> list[float]:
        """Each run's mean time over its repeats and over the ranks."""
        readings = []
        for run, count in zip(runs, repeats, strict=True):
            start = time.perf_counter()
            for _ in range(count):
                run()
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            readings.append((time.perf_counter() - start) / count)
        means = torch.tensor(readings, dtype=torch.float64, device=self.device)
        for group in self.groups:
            dist.all_reduce(means, group=group)
            means /= group.size()
        return means.tolist()


def _measure_ops(model: CostModel, clock: _Clock) -> None:
    probes, repeats = MicrobenchmarkSuite(clock.device), _OP_REPEATS[clock.device.type]
    usual = torch.bfloat16 if clock.device.type == "cuda" else torch.float32
    # Until glibc has freed a large block it returns memory to the system at once, and each op pays page faults.
    # A training job is past that state after its first step.
    torch.empty(_LARGE_BLOCK, dtype=torch.uint8, device="cpu")
    suite = probes.suite(usual)
    seconds = clock.seconds([probe.run for probe in suite], repeats)
    fit_ops(model, {probe.op: total / probe.count for probe, total in zip(suite, seconds, strict=True)})

    for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
        if dtype == usual:
            continue
        # Rates differ a hundredfold between dtypes, so grow the product only until it takes a while.
        for side in (128, 256, 512, 1024, 2048, 4096):
            probe = probes.linear(side, side, side, dtype)
            (total,) = clock.seconds([probe.run], repeats)
            if total > _SECONDS_PER_READING / 4:
                break
        fit_rate(model, probe.op, total / probe.count)
    if clock.device.type == "cpu":
        model.flops["float8"] = model.flops["float16"]  # A CPU emulates both.


def _measure_collectives(
    model: CostModel, clock: _Clock, mesh: DeviceMesh, nodes: tuple[int, ...], sender: Sender
) -> None:
    shape = tuple(mesh.shape)
    dims = [dim for dim, size in enumerate(shape) if size > 1]
    for dim in dims:
        size, axes = shape[dim], tuple((mesh.mesh_dim_names or ())[dim : dim + 1])
        runs = {}
        for nbytes in _BUFFER_BYTES[mesh.device_type]:
            floats = size * (1 + nbytes // (4 * size))
            for kind in COLLECTIVE_KINDS:
                runs[Collective(kind, 4 * floats, size, axes, shape, (dim,), nodes)] = sender(kind, dim, floats)
        timings = dict(zip(runs, clock.seconds(list(runs.values()), _COLLECTIVE_REPEATS), strict=True))
        # A lone axis within a node is fully described by its link.
        shares_link = len(dims) > 1 or len(set(nodes)) > 1
        fit_axis(model, timings, override=bool(axes) and shares_link)


def _measure_overlap(model: CostModel, clock: _Clock) -> None:
    """Time an all-reduce along the innermost axis, products that take twice as long, and both at once."""
    if not (groups := [group for group in clock.groups if group.size() > 1]):
        return
    on_gpu = clock.device.type == "cuda"
    buffer = torch.zeros(_BUFFER_BYTES[clock.device.type][-1] // 4, device=clock.device)
    matrix = buffer.new_zeros([4096 if on_gpu else 256] * 2, dtype=torch.bfloat16 if on_gpu else torch.float32)

    def run(reduces: bool, products: int) -> None:
        work = dist.all_reduce(buffer, group=groups[-1], async_op=True) if reduces else None
        for _ in range(products):
            torch.mm(matrix, matrix)
        if work is not None:
            work.wait()

    sending, product = clock.seconds([lambda: run(True, 0), lambda: run(False, 1)], _COLLECTIVE_REPEATS)
    count = 1 + int(2 * sending / product)
    runs = [functools.partial(run, *case) for case in ((True, 0), (False, count), (True, count))]
    sending, computing, both = clock.seconds(runs, _COLLECTIVE_REPEATS)
    model.overlap = _as_share(1 - (both - computing) / sending)


def _gated(x: Tensor, gate: Tensor) -> Tensor:
    """A run of elementwise ops as a transformer has them: a norm, an activation and a residual."""
    normed = x * (x * x).mean(-1, keepdim=True).add(1e-6).rsqrt()
    return normed * torch.nn.functional.silu(gate) + x


def _measure_fusion(model: CostModel, clock: _Clock, compiler: Compiler) -> None:
    """Time those ops one by one and compiled, beside one op that moves as much as their fused kernel must."""
    x, gate = torch.ones(2, _ELEMENTS[clock.device.type] // 1024, 1024, device=clock.device).unbind()
    runs = [lambda: _gated(x, gate), compiler(_gated, (x, gate)), lambda: x + gate]
    apart, compiled, least = clock.seconds(runs, _OP_REPEATS[clock.device.type])
    model.fusion = _as_share((apart - compiled) / max(apart - least, 1e-9))


def _as_share(measured: float) -> float:
    """A small share is within the noise, and would only make the planner do work that gains nothing."""
    return min(round(measured, 2), 1.0) if measured >= _LEAST_SHARE else 0.0
