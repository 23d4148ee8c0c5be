"""What `autoshard plan` was asked for. A saved plan keeps it, so that `autoshard explain` can trace the model again."""

from __future__ import annotations

import argparse
import os
import warnings
from typing import Any, NamedTuple

import torch

from autoshard.capture.tree import flatten, unflatten
from autoshard.cli import factories, hugging_face, tuning
from autoshard.cli.examples import example_for
from autoshard.cli.factories import BuiltModel
from autoshard.costs import CostModel
from autoshard.costs.fields import FIELDS, plain
from autoshard.errors import AutoshardError, AutoshardWarning
from autoshard.report.plan import Plan
from autoshard.units import parse_bytes


class Recipe(NamedTuple):
    """The arguments from which the command line builds a model, its inputs and the options of `make_plan`."""

    source: str  # MODEL, as it was typed
    config: dict[str, Any] | None  # its contents, unless it is a factory
    batch: int | None
    seq: int | None
    dtype: str | None
    attention_mask: bool
    hardware: dict[str, Any]  # the cost model's fields
    memory: int | None
    mixed_precision: str | None
    optimizer: str | float
    loss_only: bool = False
    lora: int | None = None
    lora_targets: list[str] | None = None
    quantize: str | None = None
    float8: bool = False
    offload: bool | None = None
    host_memory: int | None = None
    join_batches: bool = True

    def build(self, like: Plan | None = None) -> BuiltModel:
        """Imports and calls `source` if there is no config. `like` is a plan that was made from this recipe."""
        dtype = getattr(torch, self.dtype) if self.dtype else None
        with torch.device("meta"):
            if self.config is None:
                example = factories.call(self.source, self.batch, self.seq)
            else:
                example = BuiltModel(
                    hugging_face.build(self.config, self.source, dtype, like.model if like else ""), (), {}
                )
            model = example.model.to(dtype) if dtype and self.config is None else example.model
            if example.args or example.kwargs:
                if self.attention_mask and "attention_mask" not in example.kwargs:
                    message = f"{self.source} gives its own inputs, so --attention-mask has no effect."
                    warnings.warn(message, AutoshardWarning, stacklevel=2)
                example = _with_inputs_in(dtype, example) if dtype else example
            else:
                example = example_for(
                    model, self.batch or 1, self.seq, self.attention_mask, like.inputs if like else None
                )
            return example._replace(model=self._tuned(example.model))

    def _tuned(self, model: torch.nn.Module) -> torch.nn.Module:
        model = tuning.add_adapters(model, self.lora, self.lora_targets) if self.lora else model
        if self.quantize:
            tuning.quantise(model, self.quantize)
        if self.float8:
            tuning.convert_to_float8(model)
        return model

    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = {
            "cost_model": CostModel(**self.hardware),
            "memory_budget": self.memory,
            "optimizer": self.optimizer,
            "loss_only": self.loss_only,
            "offload": "auto" if self.offload is None else self.offload,
            "host_memory_budget": self.host_memory,
            "join_batches": self.join_batches,
        }
        if self.mixed_precision:
            from torch.distributed.fsdp import MixedPrecisionPolicy  # slow to import

            options["mixed_precision"] = MixedPrecisionPolicy(getattr(torch, self.mixed_precision), torch.float32)
        return options


def _with_inputs_in(dtype: torch.dtype, example: BuiltModel) -> BuiltModel:
    tensors: list[torch.Tensor] = []
    structure = flatten((example.args, example.kwargs), tensors)
    cast = [t.detach().to(dtype).requires_grad_(t.requires_grad) if t.is_floating_point() else t for t in tensors]
    return BuiltModel(example.model, *unflatten(structure, cast))


def cost_model(given: argparse.Namespace) -> CostModel:
    is_file = os.path.isfile(given.hardware) or given.hardware.lower().endswith(".toml") or os.sep in given.hardware
    costs = CostModel.load(given.hardware) if is_file else CostModel.preset(given.hardware)
    costs.node_size = given.node_size or costs.node_size
    return costs


def from_arguments(given: argparse.Namespace) -> Recipe:
    costs = cost_model(given)
    hardware = {name: plain(getattr(costs, name)) for name in FIELDS}
    memory = None if given.memory is None else parse_bytes("--memory", given.memory)
    host_memory = None if given.host_memory is None else parse_bytes("--host-memory", given.host_memory)
    if given.lora_targets is not None and not given.lora:
        raise AutoshardError("--lora-targets goes with --lora RANK. Pass both.")
    if given.float8 and given.quantize:
        raise AutoshardError("--float8 is for layers that --quantize replaces. Pass one of them.")
    config = None if factories.names_one(given.model) else hugging_face.read_config(given.model)
    same = {name: value for name, value in vars(given).items() if name in Recipe._fields}
    changed: dict[str, Any] = {"hardware": hardware, "memory": memory, "host_memory": host_memory}
    changed["lora_targets"] = (given.lora_targets or "").replace(",", " ").split() or None
    return Recipe(given.model, config, join_batches=not given.no_join_batches, **same | changed)


def from_plan(stored: dict[str, Any], factory: str | None) -> Recipe | None:
    """None if building it would import code that only the file names: a plan is data, and may be a stranger's."""
    if stored.keys() | Recipe._field_defaults.keys() != set(Recipe._fields):
        return None
    recipe = Recipe(**stored)
    if factory is None:
        return None if recipe.config is None else recipe
    if not factories.names_one(factory):
        raise AutoshardError(f"--model must be module:factory, not {factory!r}. A config is kept in the plan itself.")
    return recipe._replace(source=factory, config=None)
