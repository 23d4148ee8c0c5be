"""Groups the parameters into the units that are gathered together, and says how much memory those may take."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import nn

from autoshard.capture.blocks.select import choose_blocks
from autoshard.capture.state import Slot
from autoshard.graph.layout import local_numel, sharding_axes, within_stage
from autoshard.options import Options
from autoshard.params.weights import ModelWeights
from autoshard.plan.decisions import Offloaded
from autoshard.planner.fit.budget import EagerRoom, eager_room

_LEAST_CLASSES, _MOST_TAPS = 32, 7
_dtype = operator.attrgetter("dtype")


class GatherUnits:
    """Each repeated block is one, and so are the other modules' own parameters. They are in the model's order."""

    def __init__(self, weights: ModelWeights, options: Options) -> None:
        self._weights, self.options = weights, options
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
        self.of = {index: unit for unit, members in enumerate(self.members) for index in members}
        self._sizes = [math.prod(slot.shape) for slot in weights.parameters]
        # An output projection is taken to be a matrix outside the blocks that widens to the most rows.
        in_blocks = {index for block in blocks for index in self.inside[block]}
        matrices = {i: slot.shape for i, slot in enumerate(weights.parameters) if len(slot.shape) == 2}
        widening = {i: rows for i, (rows, columns) in matrices.items() if rows > columns and i not in in_blocks}
        self.heads = [index for index, rows in widening.items() if rows >= max(_LEAST_CLASSES, *widening.values())]
        self.head_width = widening[self.heads[0]] if self.heads else 0
        # Each with the layouts and the stored dtypes that it is for.
        self._infos: dict[torch.dtype | None, tuple[list[ParamInfo], object, list[torch.dtype]]] = {}

    def is_block(self, indices: Sequence[int]) -> bool:
        """Whether these parameters are all gathered together."""
        return len({self.of[index] for index in indices}) == 1

    def may_hold_experts(self, indices: Sequence[int]) -> bool:
        """Whether there are stacked matrices among them, as opposed to a convolution's few taps."""
        shapes = [self._weights.parameters[index].shape for index in indices]
        return any(len(shape) == 3 and shape[0] > 1 and min(shape[1:]) > _MOST_TAPS for shape in shapes)

    def share_of(self, indices: Sequence[int]) -> float:
        return sum(map(self._sizes.__getitem__, indices)) / max(sum(self._sizes), 1)

    def infos(self, dtype: torch.dtype | None) -> list[ParamInfo]:
        """For parameters that are used in that dtype, if they are floating-point ones.

        It returns the same list for as long as the parameters and their layouts stay the same.
        """
        weights = self._weights
        parameters = [slot.tensor for slot in weights.parameters]
        infos, layouts, dtypes = self._infos.get(dtype, ([], None, []))
        is_same = all(map(operator.is_, parameters, (info.parameter for info in infos)))
        if infos and layouts is weights.placed and is_same and dtypes == list(map(_dtype, parameters)):
            return infos
        infos = []
        for slot, parameter in zip(weights.parameters, parameters, strict=True):
            used, layout = (parameter.is_floating_point() and dtype) or parameter.dtype, weights.layout(slot)
            stored = local_numel(slot.shape, layout, weights.comm.shape) * parameter.dtype.itemsize
            if layout != within_stage(layout):  # on average, since all ranks must agree
                stored //= self.options.pipeline_ranks
            whole = math.prod(slot.shape) * used.itemsize
            info = ParamInfo(slot, parameter, used, bool(sharding_axes(layout)), whole, stored)
            infos.append(info.under(weights.offloaded))
        self._infos[dtype] = infos, weights.placed, list(map(_dtype, parameters))
        return infos

    def fixed_bytes(self, infos: Iterable[ParamInfo]) -> int:
        """What these parameters take on a rank's device, with their gradients and the optimizer's state."""
        return sum(sum(info.memory(self.options, on_host=False).values()) for info in infos)

    def room(
        self,
        infos: Sequence[ParamInfo],
        trains: bool,
        activations: int | None = None,
        used: Collection[int] | None = None,
        accumulates: bool = False,
    ) -> EagerRoom:
        """The budget's shares, if eager code reads only the `used` units. See `eager_room`."""
        units = [[infos[i] for i in self.members[b]] for b in (range(len(self.members)) if used is None else used)]
        sharded = [info for unit in units for info in unit if info.is_sharded]
        largest = max((sum(info.bytes for info in unit) for unit in units), default=0)
        gradients = None
        if trains and any(info.parameter.requires_grad for unit in units for info in unit):
            trained = [info for info in sharded if info.parameter.requires_grad]
            gradients = sum(f.bytes // f.dtype.itemsize * self.options.reduce_dtype(f.dtype).itemsize for f in trained)
        gathered = sum(info.bytes for info in sharded)
        return eager_room(self.options, self.fixed_bytes(infos), gathered, largest, gradients, activations, accumulates)


class ParamInfo(NamedTuple):
    """A parameter as eager code reads it."""

    slot: Slot
    parameter: torch.Tensor  # also while another tensor has its place
    dtype: torch.dtype
    is_sharded: bool
    bytes: int  # whole
    stored: int  # the bytes of this rank's shard
    is_offloaded: bool = False
    offloads_state: bool = False

    def under(self, offloaded: Offloaded) -> ParamInfo:
        is_offloaded = self.slot.name in offloaded.parameters
        return self._replace(
            is_offloaded=is_offloaded, offloads_state=is_offloaded or self.slot.name in offloaded.state
        )

    def memory(self, options: Options, on_host: bool) -> dict[str, int]:
        """What it takes on the host or on the device, by kind."""
        trained = self.stored * self.parameter.requires_grad
        state = int(trained * options.optimizer.state(self.slot.name, self.slot.shape, self.parameter.dtype))
        return {
            "parameters": self.stored * (self.is_offloaded == on_host),
            "optimizer state": state * (self.offloads_state == on_host),
            "gradients": trained * (self.is_offloaded == on_host),
        }
