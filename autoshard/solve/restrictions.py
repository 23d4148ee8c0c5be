"""Masks over the ILP's choices: for the user's constraints, and for the hand-written plans that serve as baselines."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from autoshard.graph.layout import REPLICATE, Shard, local_numel
from autoshard.graph.placements import is_plain
from autoshard.kernels.mixture import EXPERTS
from autoshard.rules.expert_shares import EXCHANGE, OWN
from autoshard.solve.space import ParameterClass, SearchSpace

Masks = dict[int, np.ndarray]


def user_masks(space: SearchSpace) -> Masks:
    masks = {}
    for item, stored in space.stored.items():
        if item is stored.items[0]:
            required, plain_only = space.options.constraints.get(item.name), space.options.dtensor_params
            allowed = [
                required in (None, layout) and (not plain_only or is_plain(item.value.shape, layout, space.mesh))
                for layout in stored.storage.layouts
            ]
            masks[stored.storage.variable] = np.array(allowed)[stored.storage.index]
    return masks


def baseline_roles(space: SearchSpace) -> dict[str, dict[int, str]]:
    """What each axis does in each baseline.

    It may "replicate" or "shard" the parameters for data parallelism, be "tensor" parallel, or shard all but the
    "experts", which it shares out.
    """
    mesh = space.mesh
    axes = [axis for axis, size in enumerate(mesh) if size > 1]
    sharded = dict.fromkeys(axes, "shard")
    roles = {"DDP": dict.fromkeys(axes, "replicate"), "FSDP": sharded}
    if len(axes) > 1:
        roles |= {"HSDP": sharded | {axes[0]: "replicate"}, "FSDP+TP": sharded | {axes[-1]: "tensor"}}
    elif axes and (space.options.pipeline_ranks > 1 or axes[0] not in space.options.row_axes):
        roles["FSDP+TP"] = {axes[0]: "tensor"}
    if axes and space.analysis.expert_weights:
        roles["FSDP+EP"] = sharded | {axes[-1]: "experts"}
    return roles


def baseline_masks(space: SearchSpace, roles: dict[int, str]) -> Masks:
    """What a baseline leaves open, such as sequence parallelism, the ILP settles in its favour."""
    masks = {}
    for table in space.deciding:
        node = table.node
        weights = [index for index, value in enumerate(node.operands) if value in space.analysis.weights]
        wishes = []
        for axis, role in roles.items():
            split = [any(isinstance(s.operands[i][axis], Shard) for i in weights) for s in table.strategies]
            if role == "experts" and node.target is EXPERTS:
                wishes.append([(s.picks[axis] or (None,))[0] in (EXCHANGE, OWN) for s in table.strategies])
            elif role == "tensor":
                wishes += [split] * space.analysis.rules[node].heavy
            else:
                picks = [s.picks[axis] for s in table.strategies]
                wishes.append(
                    [pick is not None and space.candidates.splits_batch(node, axis, pick[0]) for pick in picks]
                )
                wishes.append([not flag for flag in split])
        masks[table.variable] = _grant(wishes, len(table.strategies))
    for stored in dict.fromkeys(space.stored.values()):
        masks[stored.use.variable] = _parameter_mask(space, stored, roles)
    return masks


def _parameter_mask(space: SearchSpace, stored: ParameterClass, roles: dict[int, str]) -> np.ndarray:
    storages = [stored.storage.layouts[index] for index in stored.storage.index]
    uses = [stored.use.layouts[index] for index in stored.use.index]
    wishes = []
    for axis, role in roles.items():
        if role == "experts" and stored.items[0].name in space.analysis.expert_weights:
            wishes.append([isinstance(p := use[axis], Shard) and p.dim == 0 for use in uses])
        elif role == "tensor":
            wishes.append([a[axis] == b[axis] for a, b in zip(storages, uses, strict=True)])
        else:
            wishes.append([use[axis] == REPLICATE for use in uses])
            wishes.append([isinstance(storage[axis], Shard) == (role != "replicate") for storage in storages])
    if "tensor" in roles.values() and stored.items[0].value.ndim > 1:
        sizes = [local_numel(stored.items[0].value.shape, storage, space.mesh) for storage in storages]
        wishes.append([size == min(sizes) for size in sizes])
    return _grant(wishes, len(uses))


def _grant(wishes: Sequence[Sequence[bool]], size: int) -> np.ndarray:
    """The choices that meet each wish in turn, skipping a wish that none of those left can meet."""
    mask = np.ones(size, bool)
    for wish in wishes:
        if (narrower := mask & wish).any():
            mask = narrower
    return mask
