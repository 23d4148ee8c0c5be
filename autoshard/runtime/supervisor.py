"""Watches what the training loop does with a model's shards between its calls.

A round lasts from a call that trains to the first call after the weights were stepped. The first two are watched op by
op, and so are two more after each sign of something new. Otherwise a step costs a few passes over the parameters.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from autoshard._torch.autograd import after_backward, hooks_of
from autoshard.capture.state import Slot
from autoshard.errors import AutoshardError
from autoshard.graph.layout import Shard, sharding_axes
from autoshard.params.optimizer_state import parameters_of
from autoshard.params.weights import ModelWeights
from autoshard.runtime import objections
from autoshard.runtime.checks.call_summary import CallSummary, Extremes, Flag
from autoshard.runtime.checks.replica_check import ReplicaChecksums, ReplicaDriftCheck
from autoshard.runtime.checks.shared_inputs import SharedInputCheck
from autoshard.runtime.edits import GradientNotes
from autoshard.runtime.execute.grad_accumulator import GradAccumulator
from autoshard.runtime.flow import FLOW
from autoshard.runtime.marks import Kind, Mark, Source
from autoshard.runtime.optimizer_files import check_loaded, label_state
from autoshard.runtime.regions import meet
from autoshard.runtime.trial_step import TrialStep

_WATCHED_ROUNDS = 2
_MOST_IDLE_CALLS = 16  # with no backward pass, after which the loop is taken to evaluate with gradients on
_GPU_GRADIENT_TOLERANCE = 0.1  # ranks that repeat work in half precision may round it differently all the way
_STEP = "an optimizer's step"


class Supervisor:
    """The ranks agree on which rounds are watched, since they compare what they saw."""

    def __init__(
        self, weights: ModelWeights, accumulator: GradAccumulator, shared_inputs: SharedInputCheck, checks: bool
    ) -> None:
        """Without `checks`, the ranks do not meet on every call."""
        self._weights, self._accumulator, self._shared_inputs, self._checks = (
            weights,
            accumulator,
            shared_inputs,
            checks,
        )
        self._comm, self._audits = weights.comm, ReplicaDriftCheck(weights)
        self._states: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()  # as last checked
        self._foreign: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()  # their sizes
        self._trial: TrialStep | None = None
        self._stepping: Optimizer | None = None  # the outermost one, since one may wrap another
        self._stepped = self._has_closure = self._wants_watch = False
        self._gradients: GradientNotes | None = None  # from this round's latest backward pass
        self._idle_calls: int | None = None  # since that pass, or since the round began
        self._has_read, self._rounds_with_reads = False, 0  # of a reduction over a shard, into Python
        self._warned: set[str] = set()
        self._sources: dict[Slot, Source] | None = None
        self._sharded: list[Tensor] = []  # the parameters of those slots
        self.start_again()
        accumulator.on_reduced = self.on_gradients

    def start_again(self) -> None:
        self._rounds, self._sources = _WATCHED_ROUNDS, None
        self._kinds: set[tuple[type, int]] = set()  # of the optimizers that have been watched
        self._usual: set[str] = set()  # what the loop did while it was watched
        self._hooks_made, self._hooks = RemovableHandle.next_id, 0

    @property
    def _shards(self) -> dict[Slot, Source]:
        if self._sources is None:
            weights, self._sources = self._weights, {}
            for slot in weights.bare_shards():
                layout = weights.layout(slot)
                dims = tuple({placement.dim for placement in layout if isinstance(placement, Shard)})
                others = self._comm.groups.ranks_apart(sharding_axes(layout))
                self._sources[slot] = Source(slot.name, tuple(slot.tensor.shape), dims, others)
            self._sharded = [slot.tensor for slot in self._sources]
        return self._sources

    # The model's calls

    def flags(self) -> int:
        """What this rank tells the others at a call."""
        if self._hooks_made != RemovableHandle.next_id:
            hooks = sum(len(hooks_of(slot.tensor)) for slot in self._weights.parameters)
            self._wants_watch |= hooks > self._hooks
            self._hooks_made, self._hooks = RemovableHandle.next_id, hooks
        stepped = self._stepped and self._weights.has_shards
        return Flag.STEPPED.value * stepped | Flag.WANTS_WATCH.value * self._wants_watch

    def settle_flags(self, summary: CallSummary) -> None:
        self._wants_watch = summary.any_has(Flag.WANTS_WATCH)
        if summary.any_has(Flag.STEPPED) != summary.all_have(Flag.STEPPED):
            self._stepped = False
            raise AutoshardError(
                "The ranks are out of step: only some have stepped their optimizer since the last call, so the shards "
                "no longer belong together. Decide on all ranks alike whether to skip a step, as by the norm that "
                "model.clip_grad_norm_ returns, or use ShardedGradScaler in place of GradScaler."
            )

    def before_call(self, buffers: Sequence[Slot]) -> None:
        """`buffers` are those that the call reads, and takes to be the same on all ranks."""
        if self._stepping is not None and not self._has_closure:
            self._end_step()  # it has failed
        over = self._stepping is None and (self._stepped or (self._gradients is not None and self._is_cleared()))
        watched = self._rounds > 0
        if over:
            self._stepped, self._gradients, self._idle_calls = False, None, None
            self._rounds = max(self._rounds - 1, 0)
            self._rounds_with_reads, self._has_read = self._rounds_with_reads + self._has_read, False
        if self._wants_watch and self._checks:  # without them, the other ranks would not know
            self._wants_watch, self._rounds = False, _WATCHED_ROUNDS
        if self._checks and self._comm.has_others:
            if self._trial is not None:  # from its closure
                with self._taking_back():
                    self._check_weights(self._trial.optimizer)
            elif over and watched and self._shards:  # for what was done to the weights without an optimizer
                self._comm.run_or_raise_on_all(self._check_rebound)
                self._compare_numbers(list(self._shards), [slot.tensor for slot in self._shards], "the weights")
            self._audits.on_call(over, buffers)

    def _check_rebound(self) -> None:
        """Assigning to `.data` is no op, so it shows only afterwards. It is reported once."""
        for slot in self._weights.parameters:
            mark = FLOW.mark_of(slot.tensor)
            if mark is not None and mark.kind > Kind.PART:
                self._watch()
                self.refuse(mark, slot.name)

    def _is_cleared(self) -> bool:
        """Whether a loop without an optimizer has ended its round."""
        return self._rounds > 0 and all(slot.tensor.grad is None for slot in self._weights.parameters)

    def after_call(self, trains: bool) -> None:
        if trains or self._idle_calls is not None:
            self._idle_calls = (self._idle_calls or 0) + 1
        if self._rounds and self._idle_calls is not None and self._idle_calls <= _MOST_IDLE_CALLS:
            self._watch()
        elif self._stepping is None:
            self.stop()

    def stop(self) -> None:
        FLOW.watchers.discard(self)

    def _watch(self) -> None:
        """The parameters' marks start afresh. A gradient keeps the one that it has."""
        for slot, source in self._shards.items():
            FLOW.mark(slot.tensor, Mark(Kind.PART, source, slot.tensor.numel()))
            if slot.tensor.grad is not None and FLOW.mark_of(slot.tensor.grad) is None:
                FLOW.mark(slot.tensor.grad, Mark(Kind.PART, source, slot.tensor.numel()))
        FLOW.has_branched = False
        if self._shards:
            FLOW.watchers.add(self)

    # Backward

    def has_hooks(self) -> bool:
        return any(hooks_of(slot.tensor) for slot in self._weights.parameters)

    def on_backward(self) -> None:
        if self._shards:
            after_backward(self._after_backward)

    def on_gradients(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """They are given by their parameters."""
        for slot, source in self._shards.items() if self in FLOW.watchers else ():
            if (gradient := gradients.get(slot.tensor)) is not None:
                FLOW.mark(gradient, Mark(Kind.PART, source, gradient.numel()))

    def _after_backward(self) -> None:
        self._note_gradients()
        self._idle_calls = 0
        if self in FLOW.watchers:
            self._check_marks(self._weights.parameters)
            self._watch()

    @contextlib.contextmanager
    def own_edit(self) -> Iterator[None]:
        """For our own changes to the gradients, which are not the user's."""
        self._notice_edits()
        yield
        if self._gradients is not None:
            self._note_gradients()

    def _note_gradients(self) -> None:
        # A loop that reads a norm on every step waits for the device already, and may clip by that norm one day.
        by_value = self._rounds_with_reads >= _WATCHED_ROUNDS and "edits" not in self._usual
        self._gradients = GradientNotes(self._sharded, by_value)

    def on_listing(self) -> None:
        """The parameters are being listed. Before a step, that may be to clip them."""
        if self._gradients is None or self._stepped or "listing" in self._usual:
            return
        if self not in FLOW.watchers:
            self._watch()
            FLOW.refresh()
        elif self._rounds:
            self._usual.add("listing")

    # The optimizer

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        if self._stepping is not None and self._stepping is not optimizer:
            return
        if not self._is_ours(optimizer):
            return
        if self._weights.is_unsharded:
            raise AutoshardError("The optimizer's state is for the shards, so it cannot step inside unsharded().")
        self._end_step()
        if self._shared_inputs.is_waiting:
            self._shared_inputs.meet(Extremes(), _STEP)
        if self._accumulator.is_pending:
            with self.own_edit():
                self._accumulator.settle()
        if self._weights.layouts is not None and self._comm.has_others:
            self._check_step(optimizer)
        self._stepping, self._stepped, self._has_closure = optimizer, True, has_closure
        # Fused kernels, and writes through `.data`, leave the version alone, by which backward notices a change.
        foreign = not type(optimizer).__module__.startswith("torch.")
        for group in optimizer.param_groups:
            if foreign or group.get("fused"):
                torch.autograd.graph.increment_version([p for p in group["params"] if p.grad is not None])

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
        if not self._slots_of(optimizer):
            self._foreign[optimizer] = len(stepped)
            return False
        self._states[optimizer] = None
        optimizer.register_state_dict_post_hook(functools.partial(_label, weakref.ref(self._weights)))
        return True

    def _slots_of(self, optimizer: Optimizer) -> list[Slot]:
        stepped = set(parameters_of(optimizer))
        return [slot for slot in self._weights.parameters if slot.tensor in stepped]

    def _check_step(self, optimizer: Optimizer) -> None:
        comm, kind = self._comm, _kind(optimizer)
        is_new, is_loaded = kind not in self._kinds, self._states[optimizer] is not optimizer.state
        if is_new:
            self._rounds = _WATCHED_ROUNDS
        if not self._rounds and not is_loaded:
            self._check_marks(self._weights.parameters if self in FLOW.watchers else ())
            self._notice_edits()
            return
        comm.barrier(_STEP)
        if is_loaded:
            comm.run_or_raise_on_all(lambda: check_loaded(self._weights, optimizer))
            self._states[optimizer] = optimizer.state
        self._notice_edits()
        if not self._rounds:
            return
        slots = self._slots_of(optimizer)
        comm.run_or_raise_on_all(lambda: self._check_marks(slots))
        with_gradients = [slot for slot in slots if slot.tensor.grad is not None]
        sharded = [slot.name for slot in with_gradients if slot in self._shards]
        if sharded and isinstance(optimizer, torch.optim.Adafactor):  # it would divide by an empty shard's size first
            why = f"it takes the norm of this rank's shard of {sharded[0]}"
            raise AutoshardError(objections.needs_whole(type(optimizer).__name__, why, sharded[0]))
        self._compare_numbers(with_gradients, [slot.tensor.grad for slot in with_gradients], "the gradient")
        if is_new:
            dense = {s: grad for s in slots if (grad := s.tensor.grad) is not None and grad.layout == torch.strided}
            census = ReplicaChecksums(self._weights, list(dense), list(dense.values()), _GPU_GRADIENT_TOLERANCE)
            if name := comm.from_first(census.drifted(census.gather())):
                raise AutoshardError(objections.drifted_gradient(name))
        self._watch()
        if any(slot in self._shards for slot in slots):
            self._trial = TrialStep(optimizer, [slot.tensor for slot in slots])
        else:
            self._kinds.add(kind)

    def _notice_edits(self) -> None:
        if self._gradients is None or self._stepped or "edits" in self._usual:
            return
        if not self._gradients.are_outdated():
            return
        if self not in FLOW.watchers:
            self._wants_watch = True
            self._warn(objections.LATE_EDIT, any_rank=True)
        self._usual.add("edits")

    def after_step(self, optimizer: Optimizer) -> None:
        if optimizer is not self._stepping:
            return
        if self._trial is not None:
            with self._taking_back():
                self._judge(self._trial)
        self._end_step()
        if not self._rounds:
            self.stop()

    @contextlib.contextmanager
    def _taking_back(self) -> Iterator[None]:
        try:
            yield
        except AutoshardError:
            self._abort_step()
            raise

    def _abort_step(self) -> None:
        if self._trial is not None:
            self._trial.take_back()
            self._stepped = False
        self._end_step()

    def _check_weights(self, optimizer: Optimizer) -> None:
        slots = self._slots_of(optimizer)
        self._comm.run_or_raise_on_all(lambda: self._check_marks(slots))
        self._compare_numbers(slots, [slot.tensor for slot in slots], "the weights", type(optimizer).__name__)

    def _judge(self, trial: TrialStep) -> None:
        slots = self._slots_of(trial.optimizer)
        name = type(trial.optimizer).__name__
        self._check_weights(trial.optimizer)
        self._kinds.add(_kind(trial.optimizer))
        shard = next(self._shards[slot] for slot in slots if slot in self._shards)
        if FLOW.writes == trial.writes_before and trial.has_changed_weights():
            self._warn(objections.doubt(Mark(Kind.PART, shard), "hides", name))
        for entries in trial.optimizer.state.values():
            for value in entries.values() if isinstance(entries, dict) else ():
                mark = FLOW.mark_of(value) if isinstance(value, Tensor) else None
                if mark is not None and mark.kind > Kind.PART:
                    self._warn(objections.doubt(mark, "keeps", name), key=name)

    def _end_step(self) -> None:
        if self._trial is not None:
            self._trial.end()
        self._trial = self._stepping = None

    def _check_marks(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            for tensor, into in ((slot.tensor, slot.name), (slot.tensor.grad, f"the gradient of {slot.name}")):
                mark = None if tensor is None else FLOW.mark_of(tensor)
                if mark is not None and mark.kind > Kind.PART:
                    self.refuse(mark, into)

    def _compare_numbers(
        self, slots: Sequence[Slot], tensors: Sequence[Any], what: str, optimizer: str | None = None
    ) -> None:
        """Whatever is elementwise uses the same Python numbers on every rank."""
        marks = {slot.name: FLOW.mark_of(tensor) for slot, tensor in zip(slots, tensors, strict=True)}
        own = {name: mark.numbers for name, mark in marks.items() if mark}
        empty = {slot.name for slot in slots if not slot.tensor.numel()}  # as those of other stages are
        everyone = self._comm.gather((own, empty), _STEP)
        for name in dict.fromkeys(name for theirs, _ in everyone for name in theirs):
            if len({theirs.get(name, 0) for theirs, absent in everyone if name not in absent}) > 1:
                raise AutoshardError(objections.different_numbers(name, what, optimizer))

    # What the flow asks

    def owner_of(self, tensor: Tensor) -> tuple[str, bool] | None:
        for slot in self._weights.parameters:
            if meet(slot.tensor, tensor):
                return slot.name, False
            if slot.tensor.grad is not None and meet(slot.tensor.grad, tensor):
                return slot.name, True
        return None

    def refuse(self, mark: Mark, into: str) -> NoReturn:
        optimizer = None if self._stepping is None else type(self._stepping).__name__
        self._abort_step()
        raise AutoshardError(objections.refusal(mark, into, optimizer))

    def doubt(self, mark: Mark, action: str) -> None:
        if mark.kind is Kind.OVERFLOW:
            if mark.source in self._shards.values():
                self._warn(objections.SCALER)
        elif self._trial is not None:
            name = type(self._stepping).__name__
            self._warn(objections.doubt(mark, action, name), key=name)
        elif self._gradients is not None and not self._stepped:
            self._has_read = True

    def _warn(self, message: str, key: str | None = None, any_rank: bool = False) -> None:
        if (key or message) not in self._warned:
            self._warned.add(key or message)
            self._comm.warn(message, any_rank)


def _kind(optimizer: Optimizer) -> tuple[type, int]:
    return type(optimizer), sum(len(group["params"]) for group in optimizer.param_groups)


def _label(weights: weakref.ref[ModelWeights], optimizer: Optimizer, state: dict[str, Any]) -> None:
    if (alive := weights()) is not None:
        label_state(alive, optimizer, state)
