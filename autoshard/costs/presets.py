"""The figures of known hardware. docs/reference/cost-models.md gives the address of each source."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

from autoshard.costs.fields import unknown_name
from autoshard.costs.work import COLLECTIVE_KINDS, OP_KINDS

GIB = 2**30
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_memory() -> int:
    """The host's memory in bytes, or its control group's limit if that is lower."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _CGROUP_LIMITS:
        try:
            limits.append(int(Path(path).read_text()))
        except (OSError, ValueError):  # No such control group, or "max".
            continue
    return min(limits)


def _cpu() -> dict[str, Any]:
    """One rank with one thread, rounded from measurements on two gloo ranks of an AMD EPYC."""
    return {
        "device_type": "cpu",
        "device_memory": host_memory(),
        "node_size": 64,  # Estimate: the ranks of a CPU job usually share one host.
        "overlap": 0.0,  # Gloo's threads take their time from the cores that compute.
        "sustained": 1.0,
        "fusion": 0.0,  # It depends on the caches and the compiler, so only calibration sets it.
        "launch_time": 0.0,  # The host runs the ops itself, so it is part of their overhead.
        "memory_bandwidth": 10e9,
        "memory_overlap": 0.0,
        "cache_size": 2 * 2**20,
        "cache_speedup": 1.5,
        "switch_reduction": False,
        "grouped_kernel": False,
        "flops": {"float64": 29e9, "float32": 78e9, "bfloat16": 2.7e9, "float16": 2.3e9, "float8": 2.3e9},
        "op_overhead": {
            "matmul": 30e-6,
            "attention": 120e-6,
            "convolution": 280e-6,
            "pointwise": 11e-6,
            "optimizer": 70e-6,
            "other": 12e-6,
        },
        "compute_efficiency": dict.fromkeys(OP_KINDS, 1.0) | {"attention": 0.26, "convolution": 0.77},
        "memory_efficiency": dict.fromkeys(OP_KINDS, 1.0) | {"matmul": 0.47, "optimizer": 0.66},
        "attention_speed": 1.0,  # The kernels are those of a GPU.
        "intra_node": {
            "latency": {"all_gather": 500e-6, "reduce_scatter": 370e-6, "all_reduce": 1200e-6, "all_to_all": 350e-6},
            "hop_latency": 100e-6,
            "protocol_delay": 0.0,
            "scaling": 0.0,
            "bandwidth": {"all_gather": 0.75e9, "reduce_scatter": 0.77e9, "all_reduce": 0.9e9, "all_to_all": 1.05e9},
        },
        # Estimates: TCP over 10 Gb/s Ethernet, shared by a few ranks.
        "inter_node": {"latency": 1500e-6, "hop_latency": 150e-6, "bandwidth": 0.3e9},
        "axes": {},
        "host": {"memory": host_memory(), "latency": 10e-6, "link_bandwidth": 5e9, "bandwidth": 320e9},
    }


class _Fit(NamedTuple):
    """A fit has the figures of one GPU that benchmarks/kernel_fit.py finds, in microseconds and GB/s."""

    memory_overlap: float
    matmul: tuple[float, float, float]  # the overhead, and the shares of the compute peak and of the memory's
    attention: tuple[float, float, float]
    link: tuple[float, float, float]  # hop_latency, protocol_delay and scaling
    latency: tuple[float, ...]  # in the order of COLLECTIVE_KINDS
    bandwidth: tuple[float, ...]


# fmt: off
_FITS = {
    "a100": _Fit(0.32, (5.5, 0.897, 0.743), (31.2, 0.573, 0.351),
        (0.84, 23.3, 0.134), (10.0, 9.6, 11.6, 10.5), (187, 204, 219, 196)),
    "h100": _Fit(0.52, (3.1, 0.909, 1.0), (18.4, 0.560, 0.293),
        (0.82, 14.1, 0.122), (5.2, 5.0, 6.3, 6.4), (311, 329, 308, 324)),
    "h200": _Fit(0.53, (3.2, 0.882, 1.0), (16.1, 0.579, 0.181),
        (1.03, 13.2, 0.127), (4.9, 4.4, 5.6, 5.6), (320, 333, 315, 336)),
    "b200": _Fit(0.38, (2.6, 0.791, 1.0), (18.1, 0.495, 0.195),
        (1.28, 11.9, 0.241), (8.3, 8.1, 10.4, 8.0), (633, 623, 606, 555)),
    "l40s": _Fit(0.63, (2.3, 0.671, 1.0), (6.6, 0.501, 0.393),
        (0.98, 12.1, -1.97), (5.5, 4.5, 4.3, 6.6), (1.24, 1.27, 1.34, 1.27)),
    "rtx-pro-6000": _Fit(0.40, (3.0, 0.853, 1.0), (15.0, 0.565, 0.487),
        (1.64, 14.4, -0.32), (4.2, 4.1, 4.1, 4.6), (20.8, 20.5, 22.7, 18.1)),
}
# fmt: on
# An estimate. It is the L40S's chip with half its rate of products, which it comes nearer to, and no peer copies.
_FITS["rtx4090"] = _FITS["l40s"]._replace(
    matmul=(2.3, 0.97, 1.0), attention=(6.6, 0.85, 0.393), link=(1.64, 14.4, -0.32), bandwidth=(6.0,) * 4
)


def _gpu(fit: str, gib: float, memory_bandwidth: float, tflops: dict[str, float], nic: float) -> dict[str, Any]:
    """A node of 8 GPUs with one network card for each."""
    fitted, is_recent = _FITS[fit], tflops in (_HOPPER, _BLACKWELL)
    overhead, compute, memory = (
        {"matmul": matmul, "attention": attention}
        for matmul, attention in zip(fitted.matmul, fitted.attention, strict=True)
    )
    to_host = _PCIE5 if is_recent or tflops is _RTX_PRO else _PCIE4
    return {
        "device_type": "cuda",
        "device_memory": int(gib * GIB),
        "node_size": 8,
        "memory_bandwidth": memory_bandwidth,
        "switch_reduction": is_recent,
        "grouped_kernel": is_recent,  # torch has it for compute capabilities 9 and 10
        "flops": {dtype: rate * 1e12 for dtype, rate in tflops.items()},
        "memory_overlap": fitted.memory_overlap,
        "intra_node": {
            "latency": {kind: 1e-6 * time for kind, time in zip(COLLECTIVE_KINDS, fitted.latency, strict=True)},
            "hop_latency": 1e-6 * fitted.link[0],
            "protocol_delay": 1e-6 * fitted.link[1],
            "scaling": fitted.link[2],
            "bandwidth": {kind: 1e9 * rate for kind, rate in zip(COLLECTIVE_KINDS, fitted.bandwidth, strict=True)},
        },
        # The rest are estimates, but for what comes from the fit.
        "overlap": 0.9,
        "fusion": 1.0,
        "sustained": 0.85 if is_recent else 0.97,  # these GPUs reach their power limit, and lower their clocks
        "launch_time": 8e-6,
        "cache_size": 32 * 2**20,
        "cache_speedup": 1.0,
        "op_overhead": {"convolution": 12e-6, "pointwise": 3e-6, "optimizer": 10e-6, "other": 6e-6}
        | {kind: 1e-6 * time for kind, time in overhead.items()},
        "compute_efficiency": {"convolution": 0.5, "pointwise": 0.5, "optimizer": 0.5, "other": 0.25, **compute},
        "memory_efficiency": {"convolution": 0.7, "pointwise": 0.85, "optimizer": 0.35, "other": 0.5, **memory},
        "attention_speed": _LATER_KERNELS if is_recent else _AMPERE_KERNELS,
        # nccl-tests reach 47 GB/s on a 400 Gb/s card.
        "inter_node": {"latency": 30e-6, "hop_latency": 5e-6, "bandwidth": nic * 47 / 400},
        "axes": {},
        # Each pair of GPUs shares a PCIe switch.
        "host": {
            "memory": (2048 if is_recent else 1024 if tflops is _AMPERE else 512) * GIB,
            "latency": 10e-6,
            "link_bandwidth": to_host,
            "bandwidth": 4 * to_host,
        },
    }


# Dense rates. The float32 rate is without TF32, which torch leaves off for matmuls. The A100 has no float8 unit.
_AMPERE = {"float64": 19.5, "float32": 19.5, "bfloat16": 312.0, "float16": 312.0, "float8": 312.0}
_HOPPER = {"float64": 67.0, "float32": 67.0, "bfloat16": 989.0, "float16": 989.0, "float8": 1979.0}
_BLACKWELL = {"float64": 37.0, "float32": 75.0, "bfloat16": 2250.0, "float16": 2250.0, "float8": 4500.0}
_L40S = {"float64": 1.4, "float32": 91.6, "bfloat16": 362.0, "float16": 362.0, "float8": 733.0}
_RTX_4090 = {"float64": 1.3, "float32": 82.6, "bfloat16": 165.2, "float16": 165.2, "float8": 330.3}
_RTX_PRO = {"float64": 1.9, "float32": 120.0, "bfloat16": 503.8, "float16": 503.8, "float8": 1007.6}
_PCIE4, _PCIE5 = 24e9, 48e9  # estimates of pinned copies over 16 lanes, in each direction

# Estimates. On an A100 torch does not use cuDNN, and gives what only that could take to the efficient kernel.
_AMPERE_KERNELS = {"cudnn": 0.55, "flash": 1.0, "efficient": 0.55, "math": 0.05}
_LATER_KERNELS = {"cudnn": 1.0, "flash": 0.6, "efficient": 0.3, "math": 0.025}

# The memory is the least that torch reports on each kind of card. With more, a plan that fills a preset's budget
# would be refused on the real device.
_PRESETS = {
    "cpu": _cpu,
    "a100": lambda: _gpu("a100", 79.1, 2.039e12, _AMPERE, nic=200e9),
    "a100-40gb": lambda: _gpu("a100", 39.3, 1.555e12, _AMPERE, nic=200e9),
    "h100": lambda: _gpu("h100", 79.1, 3.35e12, _HOPPER, nic=400e9),
    "h200": lambda: _gpu("h200", 139.7, 4.8e12, _HOPPER, nic=400e9),
    "b200": lambda: _gpu("b200", 178.3, 8e12, _BLACKWELL, nic=400e9),
    "l40s": lambda: _gpu("l40s", 44.3, 0.864e12, _L40S, nic=100e9),
    "rtx4090": lambda: _gpu("rtx4090", 23.5, 1.008e12, _RTX_4090, nic=100e9),
    "rtx-pro-6000": lambda: _gpu("rtx-pro-6000", 94.9, 1.597e12, _RTX_PRO, nic=100e9),
}


def preset_figures(name: str) -> dict[str, Any]:
    """Every field of the named preset."""
    key = str(name).lower()
    if key not in _PRESETS:
        raise unknown_name("cost model preset", name, _PRESETS)
    return {"name": key, **_PRESETS[key]()}
