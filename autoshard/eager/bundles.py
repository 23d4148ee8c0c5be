"""Groups the parameters into the bundles that are gathered together, and says how much memory those may take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from autoshard.capture.levels import choose_blocks
from autoshard.capture.state import Slot
from autoshard.graph.layout import local_numel, sharding_axes, within_stage
from autoshard.options import Options
from autoshard.planner.budget import EagerRoom, eager_room
from autoshard.runtime.weights import Weights


class Bundles:
    """Each repeated block is one, and so are the other modules' own parameters. They are in the model's order."""

    def __init__(self, weights: Weights, options: Options) -> None:
        self._weights, self._options = weights, options
        number = {id(slot.tensor): index for index, slot in enumerate(weights.parameters)}
        blocks = set(choose_blocks(weights.model, set(options.ignored_modules)).repeated)
        self.members: list[list[int]] = []  # positions among the parameters
        self.inside: dict[nn.Module, list[int]] = {}  # the same, for each module with its children
        taken: set[int] = set()
        for module in weights.model.modules():
            self.inside[module] = [number[id(p)] for p in module.parameters() if id(p) in number]
            own = [number[id(p)] for p in module.parameters(recurse=False) if id(p) in number]
            if new := [index for index in (self.inside[module] if module in blocks else own) if index not in taken]:
                self.members.append(new)
                taken.update(new)
        self.of = {index: bundle for bundle, members in enumerate(self.members) for index in members}

    def forms(self, dtype: torch.dtype | None) -> list[Form]:
        """For parameters that are used in that dtype, if they are floating-point ones."""
        found = []
        for slot in self._weights.parameters:
            used = (slot.tensor.is_floating_point() and dtype) or slot.tensor.dtype
            is_sharded = bool(sharding_axes(self._weights.layout(slot)))
            found.append(Form(slot, slot.tensor, used, is_sharded, math.prod(slot.shape) * used.itemsize))
        return found

    def room(self, forms: list[Form]) -> EagerRoom:
        """Under the present layouts."""
        weights, stored, trained = self._weights, 0, 0
        for slot, *_ in forms:
            size = local_numel(slot.shape, weights.layout(slot), weights.team.shape) * slot.tensor.dtype.itemsize
            if (layout := weights.layout(slot)) != within_stage(layout):  # on average, since all ranks must agree
                size //= self._options.pipeline_ranks
            stored, trained = stored + size, trained + size * slot.tensor.requires_grad
        gathered = sum(form.bytes for form in forms if form.is_sharded)
        return eager_room(self._options, stored, trained, gathered, self.largest(forms))

    def largest(self, forms: Sequence[Form]) -> int:
        return max((sum(forms[index].bytes for index in members) for members in self.members), default=0)


class Form(NamedTuple):
    """A parameter as eager code reads it."""

    slot: Slot
    parameter: torch.Tensor  # also while another tensor has its place
    dtype: torch.dtype
    is_sharded: bool
    bytes: int  # whole
