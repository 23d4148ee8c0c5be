"""What happens to each weight between storage and use. Where the collectives move it, they have the last word."""

from __future__ import annotations

from typing import NamedTuple

from autoshard.graph.layout import REPLICATE, Layout, Placement, Shard
from autoshard.plan.record import ParameterPlan, PlanRecord

GATHERED, GATHERED_LATE, RESHARDED, SLICED = "gathered", "gathered in backward", "resharded", "sliced"
_Moves = set[tuple[str, str, str]]  # the kind, axis and phase of each collective that moves a weight


class WeightUse(NamedTuple):
    """How one weight is used, with an entry for each mesh axis."""

    verbs: tuple[str, ...]  # empty where it is used as stored
    layout: Layout  # in which forward reads it
    splits: tuple[str, ...]  # "column" or "row" where its products are tensor parallel
    twice: bool  # whether backward repeats forward's gather

    def show(self, axis_names: tuple[str, ...]) -> str:
        axes: dict[str, list[str]] = {}
        for name, verb in zip(axis_names, self.verbs, strict=True):
            if verb:
                axes.setdefault(verb, []).append(name)
        text = ", ".join(f"{verb} on {'+'.join(names)}" for verb, names in axes.items()) or "as stored"
        return f"{text}, twice" if self.twice else text


def weight_uses(plan: PlanRecord) -> dict[str, WeightUse]:
    moves: dict[str, _Moves] = {}
    for item in plan.collectives:
        for cause in item.causes:
            if cause.parameter and not cause.gradient:
                moves.setdefault(cause.parameter, set()).update((item.kind, axis, item.phase) for axis in item.axes)
    return {name: _use(item, plan.axis_names, moves.get(name, set())) for name, item in plan.parameters.items()}


def _use(item: ParameterPlan, axis_names: tuple[str, ...], moves: _Moves) -> WeightUse:
    verbs = tuple(_verb(*row, moves) for row in zip(axis_names, item.layout, item.used_as, strict=True))
    layout = tuple(REPLICATE if verb == GATHERED else used for verb, used in zip(verbs, item.used_as, strict=True))
    ways = item.splits or ("",) * len(verbs)
    splits = tuple("" if verb in (GATHERED, GATHERED_LATE) else way for verb, way in zip(verbs, ways, strict=True))
    twice = item.regathered and (GATHERED in verbs or RESHARDED in verbs) and GATHERED_LATE not in verbs
    return WeightUse(verbs, layout, splits, twice)


def _verb(axis: str, stored: Placement, used: Placement, moves: _Moves) -> str:
    if ("all_gather", axis, "forward") in moves or (isinstance(stored, Shard) and not isinstance(used, Shard)):
        return GATHERED
    if ("all_gather", axis, "backward") in moves:
        return GATHERED_LATE
    if stored != used and not isinstance(stored, Shard):
        return SLICED
    if stored != used or any(move[:2] == ("all_to_all", axis) for move in moves):
        return RESHARDED
    return ""
