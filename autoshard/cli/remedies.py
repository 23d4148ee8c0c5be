"""Adds the command's own options to the error that nothing fits."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from autoshard.cli.recipe import Recipe
from autoshard.errors import AutoshardError, MemoryBudgetError
from autoshard.report.plan import Plan

_RANK = 16  # of the adapters that are suggested


def add_remedies(error: MemoryBudgetError, recipe: Recipe, plan: Callable[[Recipe], Plan]) -> None:
    """Each change to the model or its inputs is planned, until one that keeps more of the job as it was fits."""
    error.remedies = [(item if isinstance(item, str) else _as_flags(item), peak) for item, peak in error.remedies]
    for flags, changes in _changes(recipe):
        if "--lora" in flags and any(peak <= error.budget for _, peak in error.remedies):
            return
        with contextlib.suppress(AutoshardError):
            try:
                error.remedies.append((flags, plan(recipe._replace(**changes)).peak_memory))
            except MemoryBudgetError as other:
                error.remedies.append((flags, other.smallest))


def _as_flags(change: Mapping[str, Any]) -> str:
    flags = {"offload": "--offload", "optimizer": "--optimizer {}", "host_memory_budget": "--host-memory {}"}
    return " ".join(flags[name].format(value) for name, value in change.items())


def _changes(recipe: Recipe) -> Iterator[tuple[str, dict[str, Any]]]:
    if not recipe.loss_only and recipe.config is not None:
        yield "--loss-only", {"loss_only": True}
    if (recipe.batch or 1) > 1:
        yield "--batch 1", {"batch": 1}
    if recipe.config is None or recipe.float8:
        return
    if not recipe.lora:
        yield f"--lora {_RANK}", {"lora": _RANK}
    if not recipe.quantize:
        yield (
            f"--lora {_RANK} " * (not recipe.lora) + "--quantize nf4",
            {"lora": recipe.lora or _RANK, "quantize": "nf4"},
        )
