"""Adds the user's module and line to an error that a compiled graph has raised, and advice if memory ran out."""

from __future__ import annotations

import traceback

import torch

from autoshard._torch.generated_code import is_generated
from autoshard.errors import AutoshardError, show_bytes
from autoshard.graph.ir import Node
from autoshard.report.plan import Plan
from autoshard.runtime.debug.source import PieceSource, current_call

_MOST_PLACES = 3
_HOST_OUT_OF_MEMORY = ("DefaultCPUAllocator", "std::bad_alloc")
_LOWER_BUDGET = 0.9  # of the predicted peak


def explain(error: Exception, source: PieceSource, phase: str) -> None:
    """Extend the message in place. The error keeps its type, so that code which catches it still does."""
    if isinstance(error, AutoshardError):
        return
    is_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
    is_memory |= any(sign in str(error) for sign in _HOST_OUT_OF_MEMORY)
    places = dict.fromkeys(map(source.describe, _suspects(error, source, is_memory)))
    lines = [
        f"autoshard: this happened in the {phase} pass of {' or '.join([*places][:_MOST_PLACES]) or source.module}."
    ]
    if is_memory:
        call = current_call.get()
        lines.append(_memory_advice(call.model_plan() if call else None))
    elif "CUDA error" in str(error):
        lines.append("CUDA reports errors late, so the cause may be an earlier op. Set CUDA_LAUNCH_BLOCKING=1.")
    if len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = ("\n".join([error.args[0], *lines]),)
    else:
        error.add_note("\n".join(lines))


def _suspects(error: Exception, source: PieceSource, is_memory: bool) -> list[Node]:
    """The ops of the line that failed. Among those of a fused kernel, only one that reads indices can fail."""
    lines = [entry for entry in traceback.walk_tb(error.__traceback__) if is_generated(entry[0])]
    ops = next(filter(None, (source.ops_at(*entry) for entry in lines)), [])
    indexing = [op for op in ops if not op.is_view and _reads_indices(op)]
    return indexing if indexing and not is_memory else ops[-1:]


def _reads_indices(op: Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(op.target, "tags", ())
    return not is_pointwise and any(value.dtype in (torch.int32, torch.int64) for value in op.operands)


def _memory_advice(plan: Plan | None) -> str:
    if plan is None:
        return (
            "The model has eager parts, so its memory is unknown until its first call has been measured. Pass a lower "
            "memory_budget, so that it shards and recomputes more, or pass fewer rows."
        )
    kinds = sorted(plan.memory.items(), key=lambda pair: -pair[1])
    parts = ", ".join(f"{kind} {show_bytes(size)}" for kind, size in kinds if size)
    lower = show_bytes(_LOWER_BUDGET * plan.peak_memory).replace(" ", "")
    return (
        f"The plan predicts a peak of {show_bytes(plan.peak_memory)} ({parts}), within a memory_budget of "
        f"{show_bytes(plan.memory_budget)}. It does not count other processes, or tensors that your own code keeps. "
        f'Pass a lower budget, such as memory_budget="{lower}", so that it shards, recomputes or offloads more. Or '
        "pass fewer rows, and check that the optimizer option names the optimizer that you use."
    )
