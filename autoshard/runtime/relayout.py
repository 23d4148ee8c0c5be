"""Decides which call chooses the parameters' layouts, and moves the parameters when a later call chooses others."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Protocol

import torch

from autoshard._torch.storage import has_aliases
from autoshard._torch.tensors import leave_earlier_graphs, local_of
from autoshard.capture.state import Slot
from autoshard.errors import AutoshardError, MemoryBudgetError, show_bytes
from autoshard.graph.layout import Layout
from autoshard.params.optimizer_state import find_unmovable
from autoshard.params.weights import ModelWeights
from autoshard.plan.decisions import Offloaded
from autoshard.planner.planner import Planner
from autoshard.progress import Progress
from autoshard.report.plan import Plan
from autoshard.runtime.execute.dtensors import aliases_in_graphs, drop_padded_copies
from autoshard.runtime.execute.grad_accumulator import GradAccumulator

_WORTH_MOVING = 0.05  # the share of a training step's time that other layouts must save


class LayoutPolicy(Protocol):
    """Solves an engine's plans, and gives the parameters the layouts that those choose."""

    def have_moved(self) -> bool:
        """Whether something else has moved the parameters since this was last asked, which ends all programs."""

    def solve(self, planner: Planner, progress: Progress) -> Plan:
        """The first rank does this alone."""

    def solve_in_place(self, planner: Planner, progress: Progress) -> Plan:
        """The same, for sizes that no call has had yet, and that so must not move the parameters."""

    def is_solved(self, plan: Plan) -> bool:
        """Whether the plan was made here, and is not a stored one."""

    def apply(self, plan: Plan) -> bool:
        """All ranks call this together. True if it ends the earlier programs."""


class LayoutChooser:
    """Lets the first program or a stored plan choose the layouts, and solves later programs around them.

    They are chosen again for a program that does not fit in them, and for the first training program if only
    evaluation came before it.
    """

    def __init__(self, weights: ModelWeights, accumulator: GradAccumulator, stored_plan: Plan | None) -> None:
        self._weights, self._accumulator, self.stored_plan = weights, accumulator, stored_plan
        self._was_moved = False  # for the plan of a twin or a submodule, until the programs have been dropped
        self._family: list[weakref.ref[LayoutChooser]] = [weakref.ref(self)]  # with its twins, which share the list
        self._provisional = stored_plan is None  # until there has been a training program
        self._budget: int | None = None  # the first plan's
        self._abandoned: list[dict[str, Layout]] = []

    def have_moved(self) -> bool:
        was_moved, self._was_moved = self._was_moved, False
        return was_moved

    def solve(self, planner: Planner, progress: Progress) -> Plan:
        """The first rank does this alone."""
        with planner.listing_remedies():
            return self._solve(planner, progress)

    def _solve(self, planner: Planner, progress: Progress) -> Plan:
        if self._weights.layouts is None:
            return planner.solve(progress) if self.stored_plan is None else planner.reuse(self.stored_plan, progress)
        try:
            kept = self.solve_in_place(planner, progress)
        except MemoryBudgetError as error:
            misfit = error
        else:
            return self._or_faster(kept, planner, progress) if self._provisional and kept.training else kept
        try:
            free = planner.solve(progress)
        except MemoryBudgetError as error:
            if self.stored_plan is not None and not planner.options.budget_given:
                error.add_note("Without a memory_budget, every call keeps to that of the plan that was passed.")
            raise
        if state := find_unmovable(self._moved_by(free)):
            misfit.add_note(
                f"Other layouts would fit, but {state} cannot be moved to them. Pass the largest batch as "
                "example_inputs to auto_parallelize."
            )
            raise misfit
        return free

    def solve_in_place(self, planner: Planner, progress: Progress) -> Plan:
        """Around the layouts that the parameters have. What is offloaded stays so."""
        if self._budget is not None:
            planner.keep_budget(self._budget)
        given = planner.options = dataclasses.replace(planner.options, offloaded=self._offloaded())
        if self._weights.layouts is not None:  # and if more has to be, `solve` sees to that
            planner.options = dataclasses.replace(given, only_activations=True)
        try:
            return planner.solve(progress, self._weights.layouts)
        finally:
            planner.options = given

    def _offloaded(self) -> Offloaded:
        """Without what only waits on the host for the first plan."""
        return Offloaded() if self._weights.layouts is None else self._weights.offloaded

    def is_solved(self, plan: Plan) -> bool:
        """Whether it was made here, and is not the stored plan."""
        return self.stored_plan is None or plan.decisions != self.stored_plan.decisions

    def _or_faster(self, kept: Plan, planner: Planner, progress: Progress) -> Plan:
        """The plan that training would have had by itself, if that gains time and the move loses nothing."""
        try:
            free = planner.solve(progress)
        except MemoryBudgetError:
            return kept
        moved = self._moved_by(free)
        if not moved:
            return free
        if free.step_time > (1 - _WORTH_MOVING) * kept.step_time or self._aliased(moved) or find_unmovable(moved):
            return kept
        return free

    def apply(self, plan: Plan) -> bool:
        """Give the parameters the plan's layouts, on all ranks together. True if that ends the earlier programs."""
        weights, layouts, offloaded = self._weights, plan.layouts, plan.decisions.offloaded.lasting
        moved = []
        if weights.layouts is None:
            weights.comm.run_or_raise_on_all(lambda: self._warn_of_budget(plan))  # warnings may have been made errors
            weights.shard(layouts, offloaded)
            self._budget = plan.memory_budget
        elif (moved := self._moved_by(plan)) or offloaded != weights.offloaded:
            self._move(moved, layouts, offloaded)
        for twin in self._twins():
            twin._follow(layouts, offloaded)
        if plan.training:
            self.keep()
        return bool(moved)

    def keep(self) -> None:
        """The model has trained in these layouts, so only a call that does not fit may change them."""
        for member in filter(None, (reference() for reference in self._family)):
            member._provisional = False

    def movable(self, slots: Sequence[Slot]) -> list[Slot]:
        """Those of the parameters that a submodule's plan may give other layouts, as far as this rank knows."""
        if not self._provisional or find_unmovable(slots):
            return []
        aliased = self._aliased(slots)
        return [slot for slot in slots if slot.name not in aliased]

    def move_some(self, layouts: Mapping[str, Layout]) -> None:
        """For a submodule's plan. All ranks call this together."""
        for member in (self, *self._twins()):
            member._follow({**(self._weights.layouts or {}), **layouts}, self._weights.offloaded)

    def join(self, original: LayoutChooser) -> None:
        """For a copy of a model. From now on, whichever of the two changes its layouts takes the other along."""
        self._family, self._provisional, self._budget = original._family, original._provisional, original._budget
        self._family.append(weakref.ref(self))

    def _twins(self) -> list[LayoutChooser]:
        """Those that all ranks still have. One that is garbage may linger on some."""
        if len(self._family) == 1:
            return []
        members = [reference() for reference in self._family]
        alive = map(all, zip(*self._weights.comm.gather([member is not None for member in members]), strict=True))
        return [member for member in itertools.compress(members, alive) if member and member is not self]

    def _follow(self, layouts: dict[str, Layout], offloaded: Offloaded) -> None:
        weights = self._weights
        if moved := weights.moved_by(layouts, offloaded):
            self._move(moved, layouts, offloaded)
            self._was_moved = True
        elif weights.layouts is None or offloaded != weights.offloaded:
            weights.shard(layouts, offloaded)

    def _moved_by(self, plan: Plan) -> list[Slot]:
        return self._weights.moved_by(plan.layouts, plan.decisions.offloaded)

    def _aliased(self, slots: Sequence[Slot]) -> list[str]:
        if not self._weights.dtensors:
            return [slot.name for slot in slots if has_aliases(slot.tensor)]
        return [s.name for s in slots if has_aliases(local_of(s.tensor), aliases_in_graphs(local_of(s.tensor)))]

    def _move(self, moved: Sequence[Slot], layouts: dict[str, Layout], offloaded: Offloaded) -> None:
        weights, comm = self._weights, self._weights.comm
        aliased = [name for names in comm.gather(self._aliased(moved)[:1]) for name in names]
        comm.run_or_raise_on_all(lambda: self._check_move(aliased, layouts))
        self._accumulator.settle()  # a gradient that is right only in the mean over ranks cannot be cut up
        parameters = [slot.tensor for slot in moved]
        torch.autograd.graph.increment_version(parameters)  # so that a backward pass still pending refuses to run
        if weights.dtensors:
            drop_padded_copies(parameters)
        else:
            for parameter in parameters:
                leave_earlier_graphs(parameter)
        self._abandoned += [dict(weights.layouts or {})] * (layouts != weights.layouts)
        weights.shard(layouts, offloaded)

    def _warn_of_budget(self, plan: Plan) -> None:
        stored = self.stored_plan
        if stored is not None and plan.peak_memory > stored.memory_budget and plan.memory_budget == plan.peak_memory:
            self._weights.comm.warn(
                f"The plan was made for a memory_budget of {show_bytes(stored.memory_budget)}, and needs "
                f"{show_bytes(plan.peak_memory)} here. Pass the optimizer and accumulation that it was made for, pass "
                "a larger memory_budget, or plan again."
            )

    def _check_move(self, aliased: Sequence[str], layouts: dict[str, Layout]) -> None:
        if aliased:
            raise AutoshardError(
                f"This call needs other layouts, so {aliased[0]} has to move to new memory. Other tensors share the "
                "old, such as those of an earlier state_dict(), and would no longer follow the parameter. Delete or "
                "clone them, or pass the largest training batch as example_inputs to auto_parallelize."
            )
        if layouts in self._abandoned:
            self._weights.comm.warn(
                "The calls do not all fit the memory_budget in the same layouts, so each change between them moves "
                "the parameters, and plans and compiles anew. Raise memory_budget, or pass fewer rows."
            )
