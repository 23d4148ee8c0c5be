"""Chooses the cost model for the hardware that this process runs on."""

from __future__ import annotations

import os
import re
import warnings
from typing import Any, NamedTuple

import torch

from autoshard.costs.model import CostModel
from autoshard.costs.presets import host_memory
from autoshard.costs.topology import Topology
from autoshard.errors import AutoshardError, AutoshardWarning

# Each preset's multiprocessor count, by compute capability.
_REFERENCES = {8: ("a100", 108), 9: ("h100", 132), 10: ("b200", 148)}
# Estimates for cards that talk over PCIe: bytes per second in a collective.
_PCIE_BANDWIDTH = 15e9


class _KnownGpu(NamedTuple):
    """Describes a GPU by its shares of the rates of the nearest preset."""

    preset: str
    matrix_flops: float = 1.0
    memory_bandwidth: float = 1.0
    nvlink: float = 1.0


# By a pattern for the device's name; the first match counts. The manual's page on cost models has the figures.
_MODULES = {
    r"a100\b.*\b40gb": _KnownGpu("a100-40gb"),
    r"a100": _KnownGpu("a100"),
    r"a800": _KnownGpu("a100", nvlink=400 / 600),
    r"h100": _KnownGpu("h100"),
    r"h800": _KnownGpu("h100", nvlink=400 / 900),
    r"h200|gh200\b.*\bhbm3e": _KnownGpu("h200"),
    r"gh200": _KnownGpu("h100", memory_bandwidth=4 / 3.35),
    r"b200|b300": _KnownGpu("b200"),
    r"gb200|gb300": _KnownGpu("b200", matrix_flops=2500 / 2250),
    r"l40s": _KnownGpu("l40s"),
    r"rtx 4090(?! d| laptop)": _KnownGpu("rtx4090"),
    r"rtx pro 6000(?!.*max-q)": _KnownGpu("rtx-pro-6000"),
}
_HALF_PRECISIONS = ("bfloat16", "float16", "float8")


def for_device(device_type: str, topology: Topology | None = None, *, warn: bool = True) -> CostModel:
    """The preset for this process's device. An unknown GPU gets a warning and figures scaled from its properties."""
    if device_type == "cpu":
        model = CostModel.preset("cpu")
    elif device_type != "cuda":
        raise AutoshardError(f"There is no cost model for '{device_type}' devices. Use a 'cpu' or 'cuda' mesh.")
    elif not torch.cuda.is_available():
        raise AutoshardError("There is no GPU here to describe. Pass one, as in cost_model=CostModel.preset('h100').")
    else:
        model = _for_gpu(torch.cuda.get_device_properties(torch.cuda.current_device()), warn)
        model.host["memory"] = host_memory()
        if topology is None:
            model.node_size = torch.cuda.device_count()
    if topology is not None and topology.hosts:
        model.node_size = topology.node_size()
    # torchrun knows how many ranks share this node, even where the mesh has only some of them.
    local_ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    if local_ranks.isdecimal() and int(local_ranks) > 0:
        model.node_size = int(local_ranks)
    return model


def _for_gpu(properties: Any, warn: bool) -> CostModel:
    name = properties.name.lower()
    module = next((module for pattern, module in _MODULES.items() if re.search(rf"\b({pattern})\b", name)), None)
    # The presets describe whole SXM modules; the PCIe and NVL cards and MIG slices of the same name are slower.
    if module and not re.search(r"pcie|nvl|mig", name):
        model = CostModel.preset(module.preset, device_memory=properties.total_memory)
        if module != _KnownGpu(module.preset):
            model.name = properties.name
            model.flops = {dtype: model.flops[dtype] * module.matrix_flops for dtype in _HALF_PRECISIONS}
            model.memory_bandwidth *= module.memory_bandwidth
            link = model.intra_node
            link["bandwidth"] = {kind: rate * module.nvlink for kind, rate in link["bandwidth"].items()}
        return model

    # Only the x.0 parts of each generation have the full-size matrix units of the presets.
    full_size = properties.major in _REFERENCES and (properties.minor == 0 or properties.major == 10)
    preset, multiprocessors = _REFERENCES[properties.major if full_size else 8]
    model = CostModel.preset(preset, name=properties.name, device_memory=properties.total_memory)
    scale = properties.multi_processor_count / multiprocessors
    model.flops = {dtype: rate * scale for dtype, rate in model.flops.items()}
    if not full_size:
        model.flops = {dtype: model.flops[dtype] / 2 for dtype in _HALF_PRECISIONS}
    # The clock is in kHz and the bus in bits, with two transfers a cycle.
    bandwidth = 2e3 * getattr(properties, "memory_clock_rate", 0) * getattr(properties, "memory_bus_width", 0) / 8
    model.memory_bandwidth = bandwidth or model.memory_bandwidth * scale
    model.intra_node = {"bandwidth": _PCIE_BANDWIDTH, "scaling": 0.0}
    model.switch_reduction = False
    if warn:
        warnings.warn(
            f"There is no cost model preset for the {properties.name}, so its speed is scaled from '{preset}' and its "
            "links are taken to be PCIe. Plans stay correct, but may not be the fastest. "
            "Measure it with cost_model=autoshard.calibrate(mesh).",
            AutoshardWarning,
            stacklevel=3,
        )
    return model


def for_planning() -> CostModel:
    """The default where there is no mesh to ask: the local kind of GPU, in the preset's nodes.

    How many GPUs this machine has says nothing about the cluster that is planned for.
    """
    if not torch.cuda.is_available():
        return CostModel.preset("h100")
    return _for_gpu(torch.cuda.get_device_properties(torch.cuda.current_device()), warn=True)
