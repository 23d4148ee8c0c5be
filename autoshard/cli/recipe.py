"""What `autoshard plan` was asked for. A saved plan keeps it, so that `autoshard explain` can trace the model again."""

from __future__ import annotations

import argparse
import os
import warnings
from typing import Any, NamedTuple

import torch

from autoshard.capture.tree import flatten, unflatten
from autoshard.cli import factories, hugging_face
from autoshard.cli.examples import example_for
from autoshard.cli.factories import BuiltModel
from autoshard.costs import CostModel
from autoshard.costs.fields import FIELDS, plain
from autoshard.errors import AutoshardError, AutoshardWarning
from autoshard.options import parse_bytes
from autoshard.report.plan import Plan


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
    optimizer: str
    loss_only: bool = False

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
                return _with_inputs_in(dtype, example) if dtype else example
            return example_for(model, self.batch or 1, self.seq, self.attention_mask, like.inputs if like else None)

    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = {
            "cost_model": CostModel(**self.hardware),
            "memory_budget": self.memory,
            "optimizer": self.optimizer,
            "loss_only": self.loss_only,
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
    config = None if factories.names_one(given.model) else hugging_face.read_config(given.model)
    shape = given.batch, given.seq, given.dtype, given.attention_mask
    return Recipe(
        given.model, config, *shape, hardware, memory, given.mixed_precision, given.optimizer, given.loss_only
    )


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
