"""The table of parameters, with those of repeated blocks folded into one row."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from autoshard.errors import show_bytes
from autoshard.plan.record import ParameterPlan, PlanRecord
from autoshard.report.sheet import Section, Table
from autoshard.report.uses import WeightUse, weight_uses
from autoshard.report.words import clip, fold, plural, show_layout, show_numbers, show_placements, show_shape, some

_NAME_WIDTH = 64


def parameter_table(plan: PlanRecord, names: Sequence[str], most: int | None = None) -> Section:
    """At most that many rows: those that take the most memory, in the model's order."""
    items, uses = plan.parameters, weight_uses(plan)
    groups = fold({name: _kind(items[name], uses[name]) for name in names}, items)
    sizes = {label: sum(items[name].local_bytes for name in members) for label, members in groups.items()}
    shown = set(sorted(groups, key=lambda label: -sizes[label])[:most])
    rows = [_row(plan, label, groups[label], uses) for label in groups if label in shown]
    left = [items[name] for label in groups if label not in shown for name in groups[label]]
    header = ["Parameters", "count", "shape", *plan.axis_names, "per rank x count", "used"]
    align = f"<>>{'<' * len(plan.mesh_shape)}><"
    if plan.microbatches > 1 and any(uses[name].once for name in names):
        header, align = [*header, "once a step"], f"{align}<"
    return Table(header, align, [row[: len(header)] for row in rows], _footer(plan, left)) if rows else []


def _kind(item: ParameterPlan, use: WeightUse) -> Hashable:
    """Blocks share a row though they lie on different stages, and though only some are gathered again or once."""
    holders = item.holders if len(item.holders) > 1 else ()
    plain = item._replace(aliases=(), regathered=False, splits=(), gathered_once=False, reduced_once=False)
    return plain._replace(holders=holders), use.verbs


def _row(plan: PlanRecord, label: str, members: Sequence[str], uses: Mapping[str, WeightUse]) -> list[str]:
    items = [plan.parameters[name] for name in members]
    item, again = items[0], sum(uses[name].twice for name in members)
    use = uses[members[0]]._replace(twice=again == len(members), once=()).show(plan.axis_names)
    if 0 < again < len(members):
        use += f", {again} twice"
    name = clip(label, _NAME_WIDTH)
    if item.aliases:
        name += " (tied)"
    if not item.trainable:
        name += " (frozen)"
    placements = show_placements(plan, item)
    if any(other.holders != item.holders for other in items):
        places = show_numbers({place for other in items for place in other.holders})
        placements[plan.axis_names.index(plan.pipeline_axis)] = f"on one of {places}"
    size = show_bytes(sum(other.local_bytes for other in items))
    once = _once([uses[name] for name in members])
    return [name, str(len(members)), show_shape(item.shape), *placements, size, use, once]


def _once(uses: Sequence[WeightUse]) -> str:
    """Such as "12 gathered, reduced", with a count where it does not hold for all."""
    phrases = []
    for verb in sorted({verb for use in uses for verb in use.once}):
        count = sum(verb in use.once for use in uses)
        phrases.append(verb if count == len(uses) else f"{count} {verb}")
    return ", ".join(phrases)


def _footer(plan: PlanRecord, left: Sequence[ParameterPlan]) -> str:
    if not left:
        return ""
    text = f"... and {plural(len(left), 'smaller parameter')}, {show_bytes(sum(item.local_bytes for item in left))}"
    if plan.stages:
        return f"{text} per rank over all stages; see plan.parameters"
    return f"{text} per rank, as {some((show_layout(plan, item) for item in left), 2)}; see plan.placements"
