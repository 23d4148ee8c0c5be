"""The warnings that building a program can give. Each is given once, by all ranks together."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from autoshard.comm.object_collectives import ObjectCollectives
from autoshard.report.plan import Plan

_MANY_TRACES = 8  # more than this and the calls probably never settle


class BuildWarnings:
    """Gives each warning about a build once. If warnings have been made errors, it raises on every rank."""

    def __init__(self, comm: ObjectCollectives) -> None:
        self._comm = comm
        self.not_symbolic = ""  # why sizes that change could not be made symbolic, if they could not
        self._notes: list[str] = []
        self._ops: set[str] = set()

    def about_outputs(self, notes: Sequence[str]) -> None:
        self._once(lambda: notes, self._notes)

    def _once(self, find: Callable[[], Sequence[str]], given: list[str]) -> None:
        def warn() -> None:
            for message in find():
                if message not in given:
                    self._comm.warn(message)
                    given.append(message)

        self._comm.run_or_raise_on_all(warn, slow=True)

    def about_traces(self, count: int, call: str, attribute: str) -> None:
        if count != _MANY_TRACES + 1:
            return
        message = (
            "The inputs or the model's attributes keep changing, and each new signature is planned and compiled anew; "
            f"the latest is {call}"
        )
        if attribute:
            message += f", and the latest attribute to change is {attribute}"
        message += ". Pad batches to a few fixed shapes, and pass changing numbers as tensors."
        if self.not_symbolic:
            message += f" One program cannot serve all sizes: {self.not_symbolic}"
        self._comm.run_or_raise_on_all(lambda: self._comm.warn(message))

    def about_plan(self, plan: Plan, lacks_room_to_fuse: bool) -> None:
        messages = []
        if lacks_room_to_fuse:
            messages.append(
                "The plan fits the memory_budget op by op, and leaves no room for Inductor's fused kernels, which may "
                'take a few percent more. Raise memory_budget, or pass backend="eager".'
            )
        if plan.timed_out:
            messages.append(
                f"The solver reached its time_limit; the plan is within {plan.optimality_gap:.1%} of the best."
            )
        if new := [item for item in plan.fallbacks if item.op not in self._ops and self._comm.size > 1]:
            self._ops.update(item.op for item in new)
            cost = sum(item.time for item in new)
            messages.append(
                f"{', '.join(item.op for item in new)} run replicated for lack of a sharding rule, at a predicted cost "
                f"of {1e3 * cost:.3g} ms ({cost / (plan.step_time or 1):.1%} of the step). See autoshard.register_rule."
            )
        self._once(lambda: messages, [])
