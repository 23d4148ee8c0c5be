"""What the adapters share: parallelizing in DDP's meaning, clipping, and checking what they rely on."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.optim import Optimizer

from autoshard.api import auto_parallelize
from autoshard.errors import AutoshardError, refuse
from autoshard.integrations import command_line
from autoshard.module import ParallelModule
from autoshard.params.module_guards import owner_of
from autoshard.params.optimizer_step import parameters_of
from autoshard.runtime.clip_grad import clip_grad_norm


def require_members(kind: type, names: Sequence[str], package: str, tested: str) -> None:
    """An override of a method that is gone would never be called, and one rank alone might then wait for the others."""
    if missing := [name for name in names if not hasattr(kind, name)]:
        raise AutoshardError(
            f"autoshard relies on {kind.__name__}.{missing[0]}, which this version of {package} does not have. "
            f"Install {package}=={tested}, which it was tested with, or upgrade autoshard."
        )


def check_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    if options is not None and not isinstance(options, Mapping):
        refuse("autoshard_options", options, "a dict of auto_parallelize's options")
    if (options or {}).get("join_batches", False) is not False:
        raise AutoshardError(
            "The frameworks scale the loss for DDP, so join_batches=True would give wrong gradients. Leave it out."
        )
    if (options or {}).get("microbatches", 1) != 1 or (options or {}).get("pipeline_axis") is not None:
        raise AutoshardError(
            "The frameworks call the model and backward themselves, so they cannot use microbatches or pipeline_axis. "
            "Set their own gradient accumulation, or write a loop with model.forward_backward."
        )
    return {**(options or {}), **command_line.OPTIONS}


def parallel_of(module: nn.Module) -> ParallelModule | None:
    """The module itself, or the one that stands for it."""
    if isinstance(module, ParallelModule):
        return module
    owner = owner_of(module)
    return owner if owner is not None and owner._model is module else None


def parallelize(
    model: nn.Module, device: torch.device, options: Mapping[str, Any], accumulates: bool
) -> ParallelModule:
    """A model that an adapter has parallelized before stays as it is."""
    if (parallel := parallel_of(model)) is not None:
        if parallel._runner is None:
            raise AutoshardError(
                "The model is parallelized already, for joined batches, and the framework scales the loss for DDP. "
                "Leave auto_parallelize out, and pass the original model."
            )
        return parallel
    options = {"join_batches": False, "accumulation": accumulates, **options}
    if (mesh := options.pop("mesh", None)) is None:
        _require_world()
        mesh = init_device_mesh(device.type, (dist.get_world_size(),), mesh_dim_names=("dp",))
    command_line.has_parallelized = True
    return auto_parallelize(model, mesh, **options)


def tell_of_optimizers(model: ParallelModule, optimizers: Iterable[Optimizer], options: Mapping[str, Any]) -> None:
    """Have the plans count the optimizers that train the model, unless the user has named one."""
    ours = set(model.parameters())
    training = [item for item in optimizers if not ours.isdisjoint(parameters_of(item))]
    if training and "optimizer" not in options:
        model._engine.use_optimizers(training)


def _require_world() -> None:
    """A script that is run without a launcher is a world of one."""
    if dist.is_initialized():
        return
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise AutoshardError(
            "Several processes were launched, but the framework has not connected them. On CPUs, pass use_cpu=True to "
            "TrainingArguments, or cpu=True to the accelerator."
        )
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)


def clip(
    models: Iterable[ParallelModule], parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """Like torch's `clip_grad_norm_`, for parameters of any of these models, and any others."""
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    chosen = set(listed)
    engines = [m._engine for m in models if any(slot.tensor in chosen for slot in m._engine.weights.parameters)]
    if not engines:
        return nn.utils.clip_grad_norm_(listed, max_norm, norm_type)
    return clip_grad_norm(engines, listed, max_norm, norm_type)
