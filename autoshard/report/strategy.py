"""Says in words what a plan does with each mesh axis, and what it recomputes."""

from __future__ import annotations

import math

from autoshard.graph.layout import Layout, Shard
from autoshard.plan.record import PlanRecord, Repeated
from autoshard.report.names import pattern
from autoshard.report.uses import GATHERED, GATHERED_LATE, WeightUse, weight_uses
from autoshard.report.words import clip, show_share, some

_NEGLIGIBLE = 0.005  # of the parameters: norms and biases do not define a strategy
_SHARDED, _REPLICATED, _SPLIT = "fully sharded", "replicated", "tensor parallel"
_SPLIT_IN_FORWARD = "split in forward but gathered in backward"
_BY_EXPERT = {"experts": "expert parallel (all-to-all)", "masked experts": "expert parallel (masked sum)"}
_MOST_REPEATS = 2  # phrases


def _role(stored: Layout, use: WeightUse, axis: int) -> str:
    if use.verbs[axis] == GATHERED:
        return _SHARDED if isinstance(stored[axis], Shard) else _REPLICATED
    if use.verbs[axis] == GATHERED_LATE:
        return _SPLIT_IN_FORWARD
    if use.splits[axis] in _BY_EXPERT:
        return _BY_EXPERT[use.splits[axis]]
    return _SPLIT if isinstance(use.layout[axis], Shard) or use.splits[axis] else _REPLICATED


def _axis_roles(plan: PlanRecord, uses: dict[str, WeightUse], axis: int) -> dict[str, list[str]]:
    """The parameters in each role that matters on this axis, the largest role first."""
    roles: dict[str, list[str]] = {}
    for name, use in uses.items():
        roles.setdefault(_role(plan.parameters[name].layout, use, axis), []).append(name)
    ranked = sorted(roles.items(), key=lambda pair: -_share(plan, pair[1]))
    return {role: names for role, names in ranked if _share(plan, names) > _NEGLIGIBLE}


def _share(plan: PlanRecord, names: list[str]) -> float:
    total = sum(math.prod(item.shape) for item in plan.parameters.values())
    return sum(math.prod(plan.parameters[name].shape) for name in names) / max(total, 1)


def _split_modules(plan: PlanRecord, axis: int, names: list[str]) -> str:
    """Such as "mlp column-then-row", for the modules with the largest products that the axis splits."""
    modules: dict[str, list[str]] = {}
    for name in names:
        if len(plan.parameters[name].shape) > 1:
            path = pattern(name).split(".")
            inner = path[:-2] if "*" in path[:-2] else path[:-1]  # in a block, the module around the layers
            modules.setdefault(next((part for part in reversed(inner) if part != "*"), name), []).append(name)
    starts = {span.module: span.start for span in reversed(plan.spans)}
    phrases = []
    for module, members in sorted(modules.items(), key=lambda pair: -_share(plan, pair[1])):
        in_order = sorted(members, key=lambda name: starts.get(name.rpartition(".")[0], math.inf))
        ways = dict.fromkeys(way for name in in_order for way in plan.parameters[name].splits[axis : axis + 1] if way)
        phrases.append(f"{clip(module, 24)} {'-then-'.join(ways)}".rstrip())
    return some(phrases, 3)


def _axis_phrase(plan: PlanRecord, uses: dict[str, WeightUse], axis: int) -> str:
    roles = _axis_roles(plan, uses, axis)
    phrases = []
    for role, names in roles.items():
        phrase = f"{_share(plan, names):.0%} {role}" if len(roles) > 1 else role
        if role == _SPLIT and (modules := _split_modules(plan, axis, names)):
            phrase += f" ({modules})"
        phrases.append(phrase)
    return ", ".join(phrases) or "absent"


def show_repeated(plan: PlanRecord, item: Repeated) -> str:
    share = show_share(item.time, plan.times["compute"])
    where = f", in {clip(item.module, 40)}" if item.module else ""
    return f"{item.copies} ranks along {' and '.join(item.axes)} repeat the same work ({share} of compute{where})"


def _repetition(plan: PlanRecord) -> list[str]:
    items = sorted(plan.repeated, key=lambda item: -item.time)
    phrases = [show_repeated(plan, item) for item in items[:_MOST_REPEATS]]
    if left := items[_MOST_REPEATS:]:
        share = show_share(sum(item.time for item in left), plan.times["compute"])
        phrases.append(f"ranks repeat other work too ({share} of compute)")
    return phrases


def _recomputation(plan: PlanRecord) -> str:
    total = sum(run.repeats for run in plan.blocks)
    whole, partly = sum(run.recomputed for run in plan.blocks), sum(run.partly_recomputed for run in plan.blocks)
    again = sum(span.time for span in plan.spans if span.recomputed)
    if not again:
        return "nothing recomputed"
    share = f"{again / sum(span.time for span in plan.spans if span.phase == 'forward'):.0%} of forward's compute"
    if whole:
        others = f" and cheap ops in {partly} more" if partly else ""
        return f"{whole} of {total} blocks recomputed{others} ({share})"
    return f"cheap ops recomputed in {partly} of {total} blocks ({share})" if partly else f"{share} recomputed"


def strategy(plan: PlanRecord) -> list[str]:
    uses = weight_uses(plan)
    axes: dict[str, list[str]] = {}
    for axis, name in enumerate(plan.axis_names):
        if plan.mesh_shape[axis] > 1:
            axes.setdefault(_axis_phrase(plan, uses, axis), []).append(name)
    phrases = [f"weights {phrase} on {' and '.join(names)}" for phrase, names in axes.items()] or ["one device"]
    ways = [f"{way} on {name}" for name, way in zip(plan.axis_names, plan.attention, strict=False) if way]
    if not set(plan.attention) <= {"batch", ""}:
        context = " (context parallel)" if "sequence" in plan.attention else ""
        phrases.append(f"attention split by {', '.join(ways)}{context}")
    return [*phrases, *_repetition(plan), _recomputation(plan) if plan.training else "no backward pass"]
