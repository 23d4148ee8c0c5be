"""Chooses the cost model for the hardware that this process runs on."""

from __future__ import annotations

import os
import re
import warnings
from typing import Any

import torch

from autoshard.costs.model import CostModel
from autoshard.costs.presets import GLOO_LOOPBACK
from autoshard.errors import AutoshardError, AutoshardWarning

# Each preset's multiprocessor count, by compute capability.
_REFERENCES = {8: ("a100", 108), 9: ("h100", 132), 10: ("b200", 148)}
# Estimates for cards that talk over PCIe: bytes per second in a collective.
_PCIE_BANDWIDTH = 15e9


def for_device(device_type: str, *, gloo: bool = False, warn: bool = True) -> CostModel:
    """The preset for this process's device. An unknown GPU gets a warning and figures scaled from its properties."""
    if device_type == "cpu":
        model = CostModel.preset("cpu")
        if gloo:
            model.intra_node = GLOO_LOOPBACK
    elif device_type != "cuda":
        raise AutoshardError(f"There is no cost model for '{device_type}' devices. Use a 'cpu' or 'cuda' mesh.")
    elif not torch.cuda.is_available():
        raise AutoshardError("There is no GPU here to describe. Pass one, as in cost_model=CostModel.preset('h100').")
    else:
        model = _for_gpu(torch.cuda.get_device_properties(torch.cuda.current_device()), warn)
        model.node_size = torch.cuda.device_count()
    # torchrun knows how many ranks share this node, even where each rank sees only its own GPU.
    local_ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    if local_ranks.isdecimal() and int(local_ranks) > 0:
        model.node_size = int(local_ranks)
    return model


def _for_gpu(properties: Any, warn: bool) -> CostModel:
    known = re.search(r"\b(a100|h100|h200|b200)\b", properties.name.lower())
    # The presets describe whole SXM modules; the PCIe and NVL cards and MIG slices of the same name are slower.
    if known and not re.search(r"pcie|nvl|mig", properties.name.lower()):
        return CostModel.preset(known[1], device_memory=properties.total_memory)

    # Only the x.0 parts of each generation have the full-size matrix units of the presets.
    full_size = properties.major in _REFERENCES and (properties.minor == 0 or properties.major == 10)
    preset, multiprocessors = _REFERENCES[properties.major if full_size else 8]
    model = CostModel.preset(preset, name=properties.name, device_memory=properties.total_memory)
    scale = properties.multi_processor_count / multiprocessors
    model.flops = {dtype: rate * scale for dtype, rate in model.flops.items()}
    if not full_size:
        model.flops = {dtype: model.flops[dtype] / 2 for dtype in ("bfloat16", "float16", "float8")}
    # The clock is in kHz and the bus in bits, with two transfers a cycle.
    bandwidth = 2e3 * getattr(properties, "memory_clock_rate", 0) * getattr(properties, "memory_bus_width", 0) / 8
    model.memory_bandwidth = bandwidth or model.memory_bandwidth * scale
    model.intra_node["bandwidth"] = _PCIE_BANDWIDTH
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
    """The default where there is no mesh to ask."""
    return for_device("cuda") if torch.cuda.is_available() else CostModel.preset("h100")
