"""Finishes a model's gradients before an optimizer steps, and checks that all ranks have stepped."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from autoshard.capture.state import Slot
from autoshard.errors import AutoshardError
from autoshard.params.optimizer_step import check_own_dtensors, parameters_of
from autoshard.params.weights import ModelWeights
from autoshard.runtime.checks.call_summary import CallSummary, Extremes, Flag
from autoshard.runtime.checks.replica_check import ReplicaDriftCheck
from autoshard.runtime.checks.shared_inputs import SharedInputCheck
from autoshard.runtime.execute.grad_accumulator import GradAccumulator

_STEP = "an optimizer's step"


class StepCheck:
    """The part of a model's runtime that knows of its optimizers' steps."""

    def __init__(
        self, weights: ModelWeights, accumulator: GradAccumulator, shared_inputs: SharedInputCheck, checks: bool
    ) -> None:
        """Without `checks`, the ranks do not meet on every call."""
        self._weights, self._accumulator, self._shared_inputs = weights, accumulator, shared_inputs
        self._replicas = ReplicaDriftCheck(weights) if checks and weights.comm.has_others else None
        self._states: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()  # as last checked
        self._foreign: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()  # their sizes

    def flags(self) -> int:
        """What this rank tells the others at a call."""
        steps = self._weights.steps
        return Flag.STEPPED.value * steps.since_call | Flag.PICKLED_SHARDS.value * self._weights.saves.has_pickled

    def check_flags(self, summary: CallSummary) -> None:
        self._weights.saves.clear()
        if summary.any_has(Flag.PICKLED_SHARDS) != summary.all_have(Flag.PICKLED_SHARDS):
            raise AutoshardError(
                "Only some ranks have saved the model's state_dict() since the last call, so their files lack the "
                "other ranks' shards. Save full_state_dict(rank=0), which all ranks call, or use autoshard.save."
            )
        if summary.any_has(Flag.STEPPED) != summary.all_have(Flag.STEPPED):
            self._weights.steps.since_call = False
            raise AutoshardError(
                "The ranks are out of step: only some have stepped their optimizer since the last call, so the weights "
                "no longer belong together. Decide on all ranks alike whether to skip a step, as by the norm of the "
                "gradient."
            )

    def before_call(self, buffers: Sequence[Slot]) -> None:
        """`buffers` are those that the call reads, and takes to be the same on all ranks."""
        self._weights.steps.note_call()
        if self._weights.unloaded:
            raise AutoshardError(
                f"{min(self._weights.unloaded)} is quantised and was built on meta, so it has no values yet. Call "
                "autoshard.load_pretrained or autoshard.load first."
            )
        if self._replicas is not None:
            self._replicas.on_call(buffers)

    def before_step(self, optimizer: Optimizer) -> None:
        if not self._is_ours(optimizer):
            return
        weights = self._weights
        if weights.is_unsharded:
            raise AutoshardError("The optimizer's state is for the shards, so it cannot step inside unsharded().")
        if weights.has_shards and type(optimizer).__name__ == "ZeroRedundancyOptimizer":
            raise AutoshardError(
                "ZeroRedundancyOptimizer steps each parameter on one rank, but the parameters and their state "
                "are sharded already. Use the optimizer that it wraps. No weight has changed."
            )
        if weights.guards.gathering is not None:
            weights.guards.gathering()
        if self._shared_inputs.is_waiting:
            self._shared_inputs.meet(Extremes(), _STEP)
        if self._accumulator.is_pending:
            self._accumulator.settle()
        if weights.dtensors and self._states[optimizer] is not optimizer.state:
            weights.comm.barrier(_STEP)
            weights.comm.run_or_raise_on_all(lambda: check_own_dtensors(optimizer))
            self._states[optimizer] = optimizer.state
        # Fused kernels, and writes through `.data`, leave the version alone, by which backward notices a change.
        foreign = not type(optimizer).__module__.startswith("torch.")
        for group in optimizer.param_groups:
            if foreign or group.get("fused"):
                torch.autograd.graph.increment_version([p for p in group["params"] if p.grad is not None])

    def note_progress(self, optimizer: Optimizer, is_writing: bool, is_done: bool) -> None:
        if optimizer in self._states:
            steps = self._weights.steps
            steps.is_unfinished = is_writing
            if is_done:
                steps.count, steps.since_call = steps.count + 1, True

    def _is_ours(self, optimizer: Optimizer) -> bool:
        if optimizer in self._states:
            return True
        stepped = parameters_of(optimizer)
        if self._foreign.get(optimizer) == len(stepped):
            return False
        if not {*self._weights.replacements}.isdisjoint(parameter for parameter in stepped if parameter.requires_grad):
            raise AutoshardError(
                "The optimizer holds parameters that dtensor_params=True has replaced. Build it from the parameters() "
                "of the module that auto_parallelize returned."
            )
        if set(stepped).isdisjoint(slot.tensor for slot in self._weights.parameters):
            self._foreign[optimizer] = len(stepped)
            return False
        self._states[optimizer] = None
        return True
