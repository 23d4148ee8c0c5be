"""Remembers which modules could not be traced, and why."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import nn

from autoshard.capture.guards.hooks import forward_line, hooks_in
from autoshard.errors import UntraceableError


class Obstacle(NamedTuple):
    """A reason why a module cannot be traced. `module` is the innermost one at fault."""

    module: nn.Module
    source: str
    reason: str  # empty if the module could be traced, and runs eagerly only to save memory
    hooks: tuple[int, ...]  # the handles of the hooks inside that module, any of which may be the cause


class Obstacles:
    """A record of the obstacles that traces have met, by module and by grad mode."""

    def __init__(self) -> None:
        self._found: dict[tuple[nn.Module, bool, bool], Obstacle] = {}
        self.has_news = False  # whether any has been found that has yet to be reported

    def blocks(self, module: nn.Module) -> bool:
        """Once a hook that was there has been removed, the module is traced again."""
        key = module, module.training, torch.is_grad_enabled()
        found = self._found.get(key)
        if found is not None and found.hooks and not set(found.hooks) <= set(hooks_in(found.module)):
            del self._found[key]
            return False
        return found is not None

    def note(self, module: nn.Module, error: UntraceableError) -> None:
        culprit = dict(module.named_modules()).get(error.module, module)
        obstacle = Obstacle(culprit, error.source or forward_line(culprit), error.reason, hooks_in(culprit))
        self._found[module, module.training, torch.is_grad_enabled()] = obstacle
        self.has_news = True

    def avoid(self, module: nn.Module) -> None:
        """Have its own code run eagerly, and its submodules compiled, without a warning."""
        self._found[module, module.training, torch.is_grad_enabled()] = Obstacle(module, "", "", ())

    def innermost(self) -> list[Obstacle]:
        """Each once. One that names no module inside the traced one may be another's, seen from further out."""
        found = [obstacle for obstacle in dict.fromkeys(self._found.values()) if obstacle.reason]

        def is_further_out(outer: Obstacle) -> bool:
            inside = set(outer.module.modules()) - {outer.module}
            alike = [other for other in found if other.module in inside]
            return any(other.source == outer.source or outer.source == forward_line(outer.module) for other in alike)

        return [obstacle for obstacle in found if not is_further_out(obstacle)]
