"""Puts a model's engine together, for a new model or for a copy of one."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from autoshard.capture.state import find_slots
from autoshard.compile.backends import Backend
from autoshard.costs.topology import Topology
from autoshard.errors import AutoshardError
from autoshard.planner.option_checker import OptionChecker
from autoshard.report.plan import Plan
from autoshard.runtime.accumulation import GradAccumulator
from autoshard.runtime.compiled import Toolchain
from autoshard.runtime.dtensors import OwnersAccumulator
from autoshard.runtime.engine import Engine
from autoshard.runtime.layouts import LayoutChooser
from autoshard.runtime.team import Subteam
from autoshard.runtime.weights import Weights


class EngineSetup(NamedTuple):
    """What the user has asked for, and where it runs."""

    options: Mapping[str, Any]
    backend: Backend
    plan: Plan | None
    check_inputs: bool
    topology: Topology


def make_engine(weights: Weights, setup: EngineSetup, number: int) -> Engine:
    team = weights.team
    check = OptionChecker(setup.options, team.shape, team.axis_names, weights.slots, setup.backend, setup.topology)
    options = check({})
    if options.pipeline_axis is not None and options.pipeline_ranks > 1:
        team = Subteam(team, (options.pipeline_axis,))
    tools = Toolchain(team, setup.backend, options.user_passes)
    accumulator = (OwnersAccumulator if weights.dtensors else GradAccumulator)(weights.team, setup.check_inputs, number)
    layouts = LayoutChooser(weights, accumulator, setup.plan)
    return Engine(weights, check, tools, layouts, accumulator, setup.check_inputs)


def copy_engine(engine: Engine, setup: EngineSetup, memo: dict[int, Any]) -> Engine:
    """For a deep copy of the model, whose parameters are copies of this rank's shards."""
    original, team = engine.weights, engine.team
    if original.is_unsharded:
        raise AutoshardError("Inside unsharded(), build a new model and load this one's state_dict() into it.")
    team.meet("copy.deepcopy of the model")

    def duplicate() -> Any:
        with original.guards.removed(original.model):
            return copy.deepcopy((original.model, engine.options.ignored_modules), memo)

    model, ignored = team.run_or_raise_on_all(duplicate)
    slots = find_slots(model, ignored)
    for slot, theirs in zip(slots, original.parameters, strict=False):
        slot.shape = theirs.shape
    weights = Weights(model, slots, team, None, original.dtensors)
    weights.take_after(original)
    options = {**setup.options, "ignored_modules": ignored}
    twin = make_engine(weights, setup._replace(options=options), team.number_model())
    assert isinstance(twin.layouts, LayoutChooser) and isinstance(engine.layouts, LayoutChooser)
    twin.layouts.join(engine.layouts)
    return twin
