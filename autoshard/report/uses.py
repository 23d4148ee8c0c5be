"""What happens to each weight between storage and use. Where the collectives move it, they have the last word."""

from __future__ import annotations

from typing import NamedTuple

from autoshard.graph.layout import REPLICATE, Layout, Placement, Shard
from autoshard.plan.record import ParameterPlan, PlanRecord
from autoshard.report.words import pattern

GATHERED, GATHERED_LATE, RESHARDED, SLICED = "gathered", "gathered in backward", "resharded", "sliced"
REDUCED = "reduced"
_Moves = set[tuple[str, str, str]]  # the kind, axis and phase of each collective that moves a weight


class WeightUse(NamedTuple):
    """Describes how one weight is used, with an entry for each mesh axis."""

    verbs: tuple[str, ...]  # empty where it is used as stored
    layout: Layout  # in which forward reads it
    splits: tuple[str, ...]  # "column" or "row" where its products are tensor parallel
    twice: bool  # whether backward repeats forward's gather
    once: tuple[str, ...] = ()  # which of "gathered" and "reduced" happen once for several microbatches

    def show(self, axis_names: tuple[str, ...]) -> str:
        axes: dict[str, list[str]] = {}
        for name, verb in zip(axis_names, self.verbs, strict=True):
            if verb:
                axes.setdefault(verb, []).append(name)
        text = ", ".join(f"{verb} on {'+'.join(names)}" for verb, names in axes.items()) or "as stored"
        if self.twice:
            text += ", twice"
        if self.once:
            text += f"; {' and '.join(self.once)} once a step"
        return text


def weight_uses(plan: PlanRecord) -> dict[str, WeightUse]:
    moves: dict[str, _Moves] = {}
    for item in plan.collectives:
        for cause in item.causes:
            if cause.parameter and not cause.gradient:
                moves.setdefault(cause.parameter, set()).update((item.kind, axis, item.phase) for axis in item.axes)
    if plan.stages:
        moves |= _moves_elsewhere(plan, moves)
    return {name: _use(plan, item, moves.get(name, set())) for name, item in plan.parameters.items()}


def _moves_elsewhere(plan: PlanRecord, moves: dict[str, _Moves]) -> dict[str, _Moves]:
    """The plan has one rank's collectives. Another's weight moves as the same one does in a block of that rank."""
    kinds = {name: (pattern(name), item.layout, item.used_as, item.splits) for name, item in plan.parameters.items()}
    known = {kinds[name]: moved for name, moved in moves.items() if name in kinds}
    elsewhere = [name for name, item in plan.parameters.items() if plan.shown_rank not in item.holders]
    return {name: known.get(kinds[name], set()) for name in elsewhere}


def _use(plan: PlanRecord, item: ParameterPlan, moves: _Moves) -> WeightUse:
    verbs = tuple(_verb(*row, moves) for row in zip(plan.axis_names, item.layout, item.used_as, strict=True))
    layout = tuple(REPLICATE if verb == GATHERED else used for verb, used in zip(verbs, item.used_as, strict=True))
    ways = item.splits or ("",) * len(verbs)
    splits = tuple("" if verb in (GATHERED, GATHERED_LATE) else way for verb, way in zip(verbs, ways, strict=True))
    twice = item.regathered and (GATHERED in verbs or RESHARDED in verbs) and GATHERED_LATE not in verbs
    once = []
    if plan.microbatches > 1 and item.gathered_once:
        once.append(GATHERED)
    if plan.microbatches > 1 and item.reduced_once:
        once.append(REDUCED)
    return WeightUse(verbs, layout, splits, twice, tuple(once))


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
