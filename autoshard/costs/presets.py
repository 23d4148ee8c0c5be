"""The figures of known hardware. docs/cost-models.md gives the address of each source."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from autoshard.costs.fields import unknown_name
from autoshard.costs.work import OP_KINDS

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
            "bandwidth": {"all_gather": 0.75e9, "reduce_scatter": 0.77e9, "all_reduce": 0.9e9, "all_to_all": 1.05e9},
        },
        # Estimates: TCP over 10 Gb/s Ethernet, shared by a few ranks.
        "inter_node": {"latency": 1500e-6, "hop_latency": 150e-6, "bandwidth": 0.3e9},
        "axes": {},
        "host": {"memory": host_memory(), "latency": 10e-6, "link_bandwidth": 5e9, "bandwidth": 320e9},
    }


def _gpu(
    gib: float, memory_bandwidth: float, tflops: dict[str, float], nvlink: float, switch_reduction: bool, nic: float
) -> dict[str, Any]:
    """A node of 8 SXM GPUs with a switch between them, and one network card for each."""
    # Bandwidth as a share of NVLink's two-way rate, fitted to nccl-tests on 4 H100 and, for an all-reduce without
    # reduction in the switch, on 8 A100. All-to-all is an estimate.
    shares = {
        "all_gather": 0.35,
        "reduce_scatter": 0.35,
        "all_reduce": 0.328 if switch_reduction else 0.387,
        "all_to_all": 0.33,
    }
    return {
        "device_type": "cuda",
        "device_memory": int(gib * GIB),
        "node_size": 8,
        "memory_bandwidth": memory_bandwidth,
        "switch_reduction": switch_reduction,
        "grouped_kernel": tflops is not _AMPERE,  # torch has it for compute capabilities 9 and 10
        "flops": {dtype: rate * 1e12 for dtype, rate in tflops.items()},
        # Estimates, down to the links.
        "overlap": 0.9,
        "memory_overlap": 1.0,
        "cache_size": 32 * 2**20,
        "cache_speedup": 1.0,
        "op_overhead": {
            "matmul": 6e-6,
            "attention": 12e-6,
            "convolution": 12e-6,
            "pointwise": 3e-6,
            "optimizer": 10e-6,
            "other": 6e-6,
        },
        "compute_efficiency": {
            "matmul": 0.65,
            "attention": 0.35,
            "convolution": 0.45,
            "pointwise": 0.5,
            "optimizer": 0.5,
            "other": 0.25,
        },
        "memory_efficiency": {
            "matmul": 0.8,
            "attention": 0.7,
            "convolution": 0.7,
            "pointwise": 0.85,
            "optimizer": 0.35,
            "other": 0.5,
        },
        "attention_speed": _AMPERE_KERNELS if tflops is _AMPERE else _LATER_KERNELS,
        # Latency plus hops is fitted to nccl-tests at 1 KiB on 4 H100; the split between the two is an estimate.
        "intra_node": {
            "latency": {"all_gather": 19e-6, "reduce_scatter": 18e-6, "all_reduce": 19e-6, "all_to_all": 19e-6},
            "hop_latency": 1e-6,
            "bandwidth": {kind: share * nvlink for kind, share in shares.items()},
        },
        # nccl-tests reach 47 GB/s on a 400 Gb/s card. The latencies are estimates.
        "inter_node": {"latency": 30e-6, "hop_latency": 5e-6, "bandwidth": nic * 47 / 400},
        "axes": {},
        "host": _host(1024 if tflops is _AMPERE else 2048, _PCIE4 if tflops is _AMPERE else _PCIE5),
    }


def _host(gib: float, link: float) -> dict[str, float]:
    """Estimates for a server of 8 GPUs, in which each pair shares a PCIe switch."""
    return {"memory": int(gib * GIB), "latency": 10e-6, "link_bandwidth": link, "bandwidth": 4 * link}


def _card(gib: float, memory_bandwidth: float, tflops: dict[str, float], link: float, peers: float) -> dict[str, Any]:
    """PCIe cards without NVLink. `link` is the rate to the host, and `peers` that of a collective among the cards."""
    figures = _gpu(gib, memory_bandwidth, tflops, 0.0, switch_reduction=False, nic=100e9)
    figures["intra_node"]["bandwidth"] = peers
    return figures | {"grouped_kernel": False, "attention_speed": _AMPERE_KERNELS, "host": _host(512, link)}


def _with_efficiency(figures: dict[str, Any], matmul: float, attention: float) -> dict[str, Any]:
    figures["compute_efficiency"] |= {"matmul": matmul, "attention": attention}
    return figures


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
_LATER_KERNELS = {"cudnn": 1.0, "flash": 0.7, "efficient": 0.35, "math": 0.03}

# The memory is the least that torch reports on each kind of card. With more, a plan that fills a preset's budget
# would be refused on the real device.
_PRESETS = {
    "cpu": _cpu,
    "a100": lambda: _gpu(79.1, 2.039e12, _AMPERE, nvlink=600e9, switch_reduction=False, nic=200e9),
    "h100": lambda: _gpu(79.1, 3.35e12, _HOPPER, nvlink=900e9, switch_reduction=True, nic=400e9),
    "h200": lambda: _gpu(139.7, 4.8e12, _HOPPER, nvlink=900e9, switch_reduction=True, nic=400e9),
    "b200": lambda: _gpu(178.3, 8e12, _BLACKWELL, nvlink=1800e9, switch_reduction=True, nic=400e9),
    "a100-40gb": lambda: _gpu(39.3, 1.555e12, _AMPERE, nvlink=600e9, switch_reduction=False, nic=200e9),
    "l40s": lambda: _with_efficiency(_card(44.3, 0.864e12, _L40S, _PCIE4, 19.6e9), 0.61, 0.45),
    "rtx4090": lambda: _with_efficiency(_card(23.5, 1.008e12, _RTX_4090, _PCIE4, 10e9), 0.9, 0.75),
    "rtx-pro-6000": lambda: _with_efficiency(_card(94.9, 1.597e12, _RTX_PRO, _PCIE5, 23.5e9), 0.77, 0.51),
}


def preset_figures(name: str) -> dict[str, Any]:
    """Every field of the named preset."""
    key = str(name).lower()
    if key not in _PRESETS:
        raise unknown_name("cost model preset", name, _PRESETS)
    return {"name": key, **_PRESETS[key]()}
