"""Finds out how much memory the leanest plan would need under other options, for the error that nothing fits."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from autoshard.costs.optimizers import optimizer_cost
from autoshard.errors import MemoryBudgetError, show_bytes
from autoshard.options import Options
from autoshard.plan.decisions import Decisions
from autoshard.planner.offloading import candidates_of, offloading
from autoshard.planner.search import prepare
from autoshard.planner.simulate.pipeline import Holders, replay
from autoshard.rules.analysis import GraphAnalysis


def add_remedies(error: MemoryBudgetError, analysis: GraphAnalysis, options: Options) -> None:
    """Only for the changes that need no new trace."""
    (decisions, holders), error.leanest = error.leanest, None
    error.remedies += _remedies(analysis, options, dataclasses.replace(decisions, passes=()), holders)


def _remedies(
    analysis: GraphAnalysis, options: Options, decisions: Decisions, holders: Holders
) -> Iterator[tuple[dict[str, Any], int]]:
    options = dataclasses.replace(options, microbatches=decisions.microbatches)
    for name in ("adamw-fused", "adamw-8bit") if options.optimizer.copies >= 2 else ():
        changed = dataclasses.replace(options, optimizer=optimizer_cost(name, {}))
        yield {"optimizer": name}, replay(analysis, decisions, prepare(analysis, changed)[2], holders).peak
    if options.offload or options.cost_model.device_type != "cpu":
        unlimited = dataclasses.replace(options, host_memory_budget=2**62)
        everything = offloading(options, candidates_of(analysis, unlimited), math.inf, decisions.offloaded.activations)
        if everything != decisions.offloaded:
            decisions = dataclasses.replace(decisions, offloaded=everything)
            step = replay(analysis, decisions, prepare(analysis, options)[2], holders)
            change: dict[str, Any] = {} if options.offload else {"offload": True}
            if step.host_memory > options.host_memory_budget:
                change["host_memory_budget"] = show_bytes(1.02 * step.host_memory).replace(" ", "")
            yield from [(change, step.peak)] if change else ()
