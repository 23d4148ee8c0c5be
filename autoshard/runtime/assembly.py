"""Puts a model's engine together, for a new model or for a copy of one."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from autoshard.capture.state import find_slots
from autoshard.comm.mesh import SubmeshContext
from autoshard.compile.backends import Backend
from autoshard.costs.topology import Topology
from autoshard.errors import AutoshardError
from autoshard.params.weights import ModelWeights
from autoshard.planner.option_checker import OptionChecker
from autoshard.report.plan import Plan
from autoshard.runtime.engine import Engine
from autoshard.runtime.execute.compiled_graph import Toolchain
from autoshard.runtime.execute.dtensors import DTensorGradAccumulator
from autoshard.runtime.execute.grad_accumulator import GradAccumulator
from autoshard.runtime.relayout import LayoutChooser


class EngineSetup(NamedTuple):
    """An engine's setup is what the user has asked for, and where it runs."""

    options: Mapping[str, Any]
    backend: Backend
    plan: Plan | None
    check_inputs: bool
    topology: Topology


def make_engine(weights: ModelWeights, setup: EngineSetup, number: int) -> Engine:
    comm = weights.comm
    check = OptionChecker(setup.options, comm.shape, comm.axis_names, weights.slots, setup.backend, setup.topology)
    options = check({})
    if options.pipeline_axis is not None and options.pipeline_ranks > 1:
        comm = SubmeshContext(comm, (options.pipeline_axis,))
    tools = Toolchain(comm, setup.backend, options.user_passes)
    accumulator = (DTensorGradAccumulator if weights.dtensors else GradAccumulator)(
        weights.comm, setup.check_inputs, number
    )
    weights.finish_gradients = accumulator.finish_gradients
    layouts = LayoutChooser(weights, accumulator, setup.plan)
    return Engine(weights, check, tools, layouts, accumulator, setup.check_inputs)


def copy_engine(engine: Engine, setup: EngineSetup, memo: dict[int, Any]) -> Engine:
    """For a deep copy of the model, whose parameters are copies of this rank's shards."""
    original, comm = engine.weights, engine.comm
    if original.is_unsharded:
        raise AutoshardError("Inside unsharded(), build a new model and load this one's state_dict() into it.")
    comm.barrier("copy.deepcopy of the model")

    def duplicate() -> Any:
        with original.guards.removed(original.model):
            return copy.deepcopy((original.model, engine.options.ignored_modules), memo)

    model, ignored = comm.run_or_raise_on_all(duplicate)
    slots = find_slots(model, ignored)
    for slot, theirs in zip(slots, original.parameters, strict=False):
        slot.shape = theirs.shape
    weights = ModelWeights(model, slots, comm, None, original.dtensors)
    weights.take_after(original)
    options = {**setup.options, "ignored_modules": ignored}
    twin = make_engine(weights, setup._replace(options=options), comm.number_model())
    assert isinstance(twin.layouts, LayoutChooser) and isinstance(engine.layouts, LayoutChooser)
    twin.layouts.join(engine.layouts)
    return twin
