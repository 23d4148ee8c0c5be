"""Says in words what a plan does with each mesh axis, what it does once a step, and what it recomputes."""

from __future__ import annotations

import math

from autoshard.graph.layout import Shard
from autoshard.plan.record import ParameterPlan, PlanRecord, RepeatedWork
from autoshard.report.uses import GATHERED, GATHERED_LATE, WeightUse, weight_uses
from autoshard.report.words import clip, pattern, show_rank, show_share, some

_NEGLIGIBLE = 0.005  # of the parameters: norms and biases do not define a strategy
_SHARDED, _REPLICATED, _SPLIT = "fully sharded", "replicated", "tensor parallel"
_ZERO_1, _ZERO_2, _ZERO_3 = "sharded as ZeRO-1", "sharded as ZeRO-2", "fully sharded (FSDP/ZeRO-3)"
_FROZEN = "sharded and frozen"
_SPLIT_IN_FORWARD = "split in forward but gathered in backward"
_BY_EXPERT = {"experts": "expert parallel (all-to-all)", "masked experts": "expert parallel (masked sum)"}
_MOST_REPEATS = 2  # phrases


def _sharding(plan: PlanRecord, item: ParameterPlan) -> str:
    """Of a weight that is stored in pieces and gathered for use."""
    if plan.microbatches == 1:
        return _SHARDED
    if not item.gathered_once:
        return _ZERO_3
    if not item.trainable:
        return _FROZEN
    return _ZERO_1 if item.reduced_once else _ZERO_2


def _role(plan: PlanRecord, item: ParameterPlan, use: WeightUse, axis: int) -> str:
    if use.verbs[axis] == GATHERED:
        return _sharding(plan, item) if isinstance(item.layout[axis], Shard) else _REPLICATED
    if use.verbs[axis] == GATHERED_LATE:
        return _SPLIT_IN_FORWARD
    if use.splits[axis] in _BY_EXPERT:
        return _BY_EXPERT[use.splits[axis]]
    return _SPLIT if isinstance(use.layout[axis], Shard) or use.splits[axis] else _REPLICATED


def _axis_roles(plan: PlanRecord, uses: dict[str, WeightUse], axis: int) -> dict[str, list[str]]:
    """The parameters in each role that matters on this axis, the largest role first."""
    roles: dict[str, list[str]] = {}
    for name, use in uses.items():
        roles.setdefault(_role(plan, plan.parameters[name], use, axis), []).append(name)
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


def _cutting(plan: PlanRecord) -> list[str]:
    phrases = []
    if plan.stages:
        phrases.append(f"pipeline of {len(plan.stages)} stages on {plan.pipeline_axis} ({plan.schedule})")
    if plan.microbatches > 1:
        phrases.append(f"{plan.microbatches:,} microbatches")
    return [", ".join(phrases)] if phrases else []


def _reduced(plan: PlanRecord, uses: dict[str, WeightUse]) -> list[str]:
    """The parameters whose gradients are summed across ranks."""
    within = [item for item in plan.collectives if item.group_size > 1 and item.axes != (plan.pipeline_axis,)]
    seen = {cause.parameter for item in within for cause in item.causes if cause.gradient}
    axes = [axis for axis, name in enumerate(plan.axis_names) if name in plan.batch_axes and plan.mesh_shape[axis] > 1]
    names = []
    for name, item in plan.parameters.items():
        if name in seen or item.reduced_once:
            names.append(name)
        elif plan.stages and plan.shown_rank not in item.holders and item.trainable:
            # The plan lacks its rank's collectives. It needs a sum if ranks with other rows use it whole.
            use = uses[name]
            if any(not use.splits[axis] and not isinstance(use.layout[axis], Shard) for axis in axes):
                names.append(name)
    return names


def _how_often(plan: PlanRecord, noun: str, verb: str, names: list[str], once: list[str]) -> str:
    share = _share(plan, once) / (_share(plan, names) or 1)
    if share < _NEGLIGIBLE:
        return f"{noun} {verb} for each microbatch"
    if share > 1 - _NEGLIGIBLE:
        return f"{noun} {verb} once a step"
    return f"{share:.0%} of {noun} {verb} once a step and the rest for each microbatch"


def _once_a_step(plan: PlanRecord, uses: dict[str, WeightUse]) -> list[str]:
    if plan.microbatches == 1:
        return []
    phrases, items = [], plan.parameters
    gathered, reduced = [name for name, use in uses.items() if GATHERED in use.verbs], _reduced(plan, uses)
    if _share(plan, gathered) > _NEGLIGIBLE:
        once = [name for name in gathered if items[name].gathered_once]
        phrases.append(_how_often(plan, "weights", "gathered", gathered, once))
    if reduced:
        once = [name for name in reduced if items[name].reduced_once]
        phrases.append(_how_often(plan, "gradients", "reduced", reduced, once))
    return [", ".join(phrases)] if phrases else []


def show_repeated(plan: PlanRecord, item: RepeatedWork) -> str:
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
    again = sum(span.repeats * span.time for span in plan.spans if span.recomputed)
    if not again and not (plan.stages and whole + partly):
        return "nothing recomputed"
    forward = sum(span.repeats * span.time for span in plan.spans if span.phase == "forward")
    share = f"{again / (forward or 1):.0%} of forward's compute"
    if plan.stages:
        share += f" on {show_rank(plan)}"
    if whole:
        others = f" and cheap ops in {partly} more" if partly else ""
        return f"{whole} of {total} blocks recomputed{others} ({share})"
    return f"cheap ops recomputed in {partly} of {total} blocks ({share})" if partly else f"{share} recomputed"


def strategy(plan: PlanRecord) -> list[str]:
    uses = weight_uses(plan)
    axes: dict[str, list[str]] = {}
    for axis, name in enumerate(plan.axis_names):
        if plan.mesh_shape[axis] > 1 and name != plan.pipeline_axis:
            axes.setdefault(_axis_phrase(plan, uses, axis), []).append(name)
    phrases = [f"weights {phrase} on {' and '.join(names)}" for phrase, names in axes.items()]
    if not phrases and not plan.stages:
        phrases = ["one device"]
    phrases = [*_cutting(plan), *phrases, *_once_a_step(plan, uses)]
    ways = [f"{way} on {name}" for name, way in zip(plan.axis_names, plan.attention, strict=False) if way]
    if not set(plan.attention) <= {"batch", ""}:
        context = " (context parallel)" if "sequence" in plan.attention else ""
        phrases.append(f"attention split by {', '.join(ways)}{context}")
    return [*phrases, *_repetition(plan), _recomputation(plan) if plan.training else "no backward pass"]
