"""Says in words what a plan does with each mesh axis, and what it recomputes."""

from __future__ import annotations

import math

from autoshard.graph.layout import Shard
from autoshard.plan.record import PlanRecord
from autoshard.report.names import pattern
from autoshard.report.words import clip, some

_NEGLIGIBLE = 0.005  # of the parameters: norms and biases do not define a strategy
_SHARDED, _REPLICATED, _SPLIT = "fully sharded", "replicated", "tensor parallel"


def _axis_roles(plan: PlanRecord, axis: int) -> dict[str, list[str]]:
    """The parameters in each role that matters on this axis, the largest role first."""
    roles: dict[str, list[str]] = {}
    for name, item in plan.parameters.items():
        split = isinstance(item.used_as[axis], Shard) or bool(item.splits and item.splits[axis])
        role = _SPLIT if split else _SHARDED if isinstance(item.layout[axis], Shard) else _REPLICATED
        roles.setdefault(role, []).append(name)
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


def _axis_phrase(plan: PlanRecord, axis: int) -> str:
    roles = _axis_roles(plan, axis)
    phrases = []
    for role, names in roles.items():
        share = f"{_share(plan, names):.0%} " * (len(roles) > 1)
        modules = _split_modules(plan, axis, names) if role == _SPLIT else ""
        phrases.append(share + role + f" ({modules})" * bool(modules))
    return ", ".join(phrases) or "absent"


def _recomputation(plan: PlanRecord) -> str:
    total = sum(run.repeats for run in plan.blocks)
    whole, partly = sum(run.recomputed for run in plan.blocks), sum(run.partly_recomputed for run in plan.blocks)
    again = sum(span.time for span in plan.spans if span.recomputed)
    if not again:
        return "nothing recomputed"
    share = f"{again / sum(span.time for span in plan.spans if span.phase == 'forward'):.0%} of forward's compute"
    if whole:
        return f"{whole} of {total} blocks recomputed{f' and cheap ops in {partly} more' * bool(partly)} ({share})"
    return f"cheap ops recomputed in {partly} of {total} blocks ({share})" if partly else f"{share} recomputed"


def strategy(plan: PlanRecord) -> list[str]:
    axes: dict[str, list[str]] = {}
    for axis, name in enumerate(plan.axis_names):
        if plan.mesh_shape[axis] > 1:
            axes.setdefault(_axis_phrase(plan, axis), []).append(name)
    phrases = [f"weights {phrase} on {' and '.join(names)}" for phrase, names in axes.items()] or ["one device"]
    ways = [f"{way} on {name}" for name, way in zip(plan.axis_names, plan.attention, strict=False) if way]
    if not set(plan.attention) <= {"batch", ""}:
        phrases.append(f"attention split by {', '.join(ways)}")
    return [*phrases, _recomputation(plan) if plan.training else "no backward pass"]
