"""Describes the options that a plan was made with: as Python to paste, and as the dtypes that follow from them."""

from __future__ import annotations

from collections import Counter

import torch

from autoshard.graph.sizes import concrete
from autoshard.kernels.quantised import DEQUANTISE, LINEAR
from autoshard.kernels.quantised_formats import form_from
from autoshard.options import AUTO, Options
from autoshard.rules.analysis import GraphAnalysis

_LEAST_SHARE = 0.01  # of the weights' bytes, for a dtype to be named


def settings_of(options: Options) -> dict[str, str]:
    """Those that differ from their defaults, apart from the mesh's axes, constraints and what is code or a file."""
    name, policy = options.optimizer.name, options.mixed_precision
    given = {
        "memory_budget": options.budget_given and _size(options.memory_budget),
        "param_fraction": options.param_fraction,
        "optimizer": name != "adamw" and (float(name) if name[0].isdigit() else name),
        "host_memory_budget": options.host_budget_given and _size(options.host_memory_budget),
        "pad_values": dict(options.pad_values),
        **{flag: getattr(options, flag) for flag in ("accumulation", "loss_only", "dtensor_params")},
    }
    settings = {key: repr(value) for key, value in given.items() if value or type(value) is float}
    if options.reshard_after_forward is not None:
        settings["reshard_after_forward"] = repr(options.reshard_after_forward)
    if options.offload != AUTO and (options.offload or options.cost_model.device_type != "cpu"):
        settings["offload"] = repr(options.offload)
    if placements := [f"{key!r}: torch.distributed.tensor.{_show(p)}" for key, p in options.input_placements.items()]:
        settings["input_placements"] = f"{{{', '.join(placements)}}}"
    if policy is not None:
        dtypes = [policy.param_dtype, policy.reduce_dtype, *filter(None, [policy.output_dtype])]
        arguments = [*map(str, dtypes), *["cast_forward_inputs=False"] * (not policy.cast_forward_inputs)]
        settings["mixed_precision"] = f"torch.distributed.fsdp.MixedPrecisionPolicy({', '.join(arguments)})"
    return settings


def _show(placement: object) -> str:
    return f"{type(placement).__name__}({getattr(placement, 'dim', '')})"


def _size(size: int) -> int | str:
    return next((f"{size >> bits}{unit}" for bits, unit in ((30, "GiB"), (20, "MiB")) if not size % 2**bits), size)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _commonest(sizes: Counter[str]) -> str:
    return " and ".join(name for name, size in sizes.most_common() if size >= _LEAST_SHARE * sizes.total())


def show_precision(analysis: GraphAnalysis, options: Options, products: torch.dtype | None) -> str:
    """`products` is the dtype of most of the arithmetic."""
    quantised = {
        value: form_from(node.argument("form")).code
        for node in analysis.joint.nodes
        if node.target in (LINEAR, DEQUANTISE)
        for value in node.operands[-2:]
    }
    trained, frozen = Counter[str](), Counter[str]()
    for item in analysis.joint.parameters:
        sizes = trained if item.requires_grad else frozen
        sizes[quantised.get(item.value) or _name(item.dtype)] += concrete(item.value.numel) * item.dtype.itemsize
    phrases = [f"frozen weights {_commonest(frozen)}"] if frozen else []
    if trained:
        optimizer, dtypes = options.optimizer, _commonest(trained)
        state = dtypes if optimizer.copies else "8-bit" if optimizer.element_bytes < 4 else "float32"
        phrases.append(f"{'trained ' * bool(frozen)}weights and gradients {dtypes}")
        phrases.append(f"optimizer state {state if options.optimizer_state else 'none'}")
    return ", ".join([*phrases, *([f"products {_name(products)}"] if products else [])])
