"""One graph on a live mesh. It is compiled on its first call, when the strides of its inputs are known."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, fx

from autoshard._torch.inductor import annotate
from autoshard.compile.backends import Backend, Boxed, compile_module
from autoshard.compile.emit import Style, to_module
from autoshard.errors import AutoshardError, show_skipped_pass
from autoshard.graph.ir import Value
from autoshard.lower.local import Graph, is_comm
from autoshard.plan.decisions import Decisions
from autoshard.runtime.team import Team
from autoshard.schedule.passes import Scheduled


@dataclass(frozen=True)
class Toolchain:
    team: Team
    backend: Backend
    user_passes: Sequence[Callable[[fx.GraphModule], Any]]
    warned: set[int | str] = field(default_factory=set)  # the passes that have failed; the user's by position

    def schedule(self, run: Callable[[Decisions], Scheduled], decisions: Decisions) -> Graph:
        """The graph after the built-in passes, without those that fail on any rank."""
        while True:
            graph, failed = self.team.run_or_raise_on_all(functools.partial(run, decisions), slow=True)
            anywhere = {name: error for errors in self.team.gather(failed) for name, error in errors.items()}
            if not anywhere:
                return graph
            for name, error in anywhere.items():
                self.skipping(name, name, error)
            decisions = replace(decisions, passes=tuple(name for name in decisions.passes if name not in anywhere))

    def skipping(self, key: int | str, name: object, error: object) -> None:
        if key not in self.warned:
            self.warned.add(key)
            self.team.run_or_raise_on_all(lambda: self.team.warn(show_skipped_pass(name, error)))


class CompiledGraph:
    """A scheduled graph and, from its first call on, the compiled function. All ranks make and call it together."""

    def __init__(
        self, graph: Graph, names: dict[Value, str], visible: int, tools: Toolchain, overwritten: Sequence[int] = ()
    ) -> None:
        self._tools, self._visible, self._overwritten = tools, visible, overwritten
        team = tools.team
        groups = {axes: team.group_name(axes) for axes in sorted({n.target.axes for n in graph.nodes if is_comm(n)})}
        self.communicates = bool(groups)
        in_place = tools.backend == "eager" and not tools.user_passes
        style = Style(groups.__getitem__, in_place, team.gathers_into_buffer, tools.backend == "inductor")
        self.module = team.run_or_raise_on_all(lambda: to_module(graph, names, team.shape, style), slow=True)
        self._compiled: Boxed | None = None

    def __call__(self, box: list[Tensor]) -> Sequence[Tensor]:
        if self._compiled is None:
            self._compiled = self._compile(box)
        return self._compiled(box)

    def _compile(self, inputs: Sequence[Tensor]) -> Boxed:
        team, module = self._tools.team, self.module
        for position, user_pass in enumerate(self._tools.user_passes):
            try:
                module = team.run_or_raise_on_all(lambda: _apply(user_pass, module, inputs), slow=True)  # noqa: B023
            except AutoshardError as error:
                self._tools.skipping(position, getattr(user_pass, "__name__", user_pass), error)
        compiled = team.run_or_raise_on_all(
            lambda: compile_module(module, inputs, self._tools.backend, self._visible, self._overwritten), slow=True
        )
        self.module = module
        return compiled


def _apply(
    user_pass: Callable[[fx.GraphModule], Any], module: fx.GraphModule, inputs: Sequence[Tensor]
) -> fx.GraphModule:
    """The pass gets a copy, so that a failure halfway leaves nothing behind."""
    module = fx.GraphModule(module, copy.deepcopy(module.graph))
    annotate(module, inputs)
    returned = user_pass(module)
    module = returned if isinstance(returned, fx.GraphModule) else module
    module.graph.lint()
    module.recompile()
    annotate(module, inputs)
    return module
