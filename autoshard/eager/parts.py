"""Decides for each call of a module whether it is compiled or runs eagerly, and keeps a record of what ran how."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from autoshard._torch.autograd import is_in_checkpoint
from autoshard.capture.hooks import HOOKED, eager_hooks, forward_line
from autoshard.eager import compiled_part
from autoshard.eager.bundles import Bundles
from autoshard.eager.compiled_part import PartCompiler
from autoshard.eager.passes import Passes
from autoshard.errors import UntraceableError
from autoshard.runtime.engine import Engine
from autoshard.runtime.flow import FLOW
from autoshard.runtime.step import Step


class Obstacle(NamedTuple):
    """Why a module cannot be traced. `module` is the innermost one at fault."""

    module: nn.Module
    source: str
    reason: str

    def stands(self) -> bool:
        return self.reason != HOOKED or bool(eager_hooks(self.module, is_part=True))


class Obstacles:
    """Those that traces have met, by the module that was traced and by the mode."""

    def __init__(self) -> None:
        self._found: dict[tuple[nn.Module, bool, bool], Obstacle] = {}
        self._has_news = False

    def take_news(self) -> bool:
        """Whether any has been found since this was last asked."""
        has_news, self._has_news = self._has_news, False
        return has_news

    def blocks(self, module: nn.Module) -> bool:
        found = self._found.get((module, module.training, torch.is_grad_enabled()))
        return found is not None and found.stands()

    def note(self, module: nn.Module, error: UntraceableError) -> None:
        culprit = dict(module.named_modules()).get(error.module, module)
        obstacle = Obstacle(culprit, error.source or forward_line(culprit), error.reason)
        self._found[module, module.training, torch.is_grad_enabled()] = obstacle
        self._has_news = True

    def innermost(self) -> list[Obstacle]:
        """Each once. One that names no module inside the traced one may be another's, seen from further out."""
        found = list(dict.fromkeys(self._found.values()))

        def is_further_out(outer: Obstacle) -> bool:
            inside = set(outer.module.modules()) - {outer.module}
            alike = [other for other in found if other.module in inside]
            return any(other.source == outer.source or outer.source == forward_line(outer.module) for other in alike)

        return [obstacle for obstacle in found if obstacle.stands() and not is_further_out(obstacle)]


class CompiledCall(NamedTuple):
    """One call of a compiled module."""

    module: nn.Module
    step: Step
    saved_bytes: int
    recomputed: bool


@dataclass
class Record:
    """What one forward pass did."""

    compiled: list[CompiledCall] = field(default_factory=list)
    seconds: dict[nn.Module, float] = field(default_factory=dict)  # in each eager module's own code
    reads: dict[nn.Module, set[int]] = field(default_factory=dict)  # the parameters that this code read
    saved: int = 0
    allowed: float = 0.0  # the compiled calls' shares of the room for what is saved


class Parts:
    """A module is compiled if it can be traced, and has no more weights than the largest bundle."""

    def __init__(self, bundles: Bundles, passes: Passes, compiler: PartCompiler, ignored: Sequence[nn.Module]) -> None:
        self._bundles, self._passes, self._compiler, self._ignored = bundles, passes, compiler, set(ignored)
        self.obstacles, self.record = Obstacles(), Record()
        self.is_unrouted = False
        self._engines: dict[nn.Module, Engine] = {}
        self._shares: dict[nn.Module, float] = {}  # of all weights, for the modules that may be compiled
        self._running: list[nn.Module] = []  # the eager ones, the innermost last
        self._since = 0.0
        passes.on_read = self._on_read

    def begin(self) -> None:
        """At the start of a forward pass."""
        self.record, self._running = Record(), []
        if not self._shares:
            sizes = [form.bytes for form in self._passes.forms]
            largest = self._bundles.largest(self._passes.forms)
            for module, inside in self._bundles.inside.items():
                size = sum(map(sizes.__getitem__, inside))
                if 0 < size <= largest and self._ignored.isdisjoint(module.modules()):
                    self._shares[module] = size / sum(sizes)

    @contextlib.contextmanager
    def unrouted(self) -> Iterator[None]:
        """Inside, modules are called as they are: for a trace, a compiled step, or a loop such as `generate`."""
        before, self.is_unrouted = self.is_unrouted, True
        try:
            with FLOW.aside():
                yield
        finally:
            self.is_unrouted = before

    def call(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], eager: Callable[..., Any]) -> Any:
        self._count_time()
        try:
            if module in self._shares and not self.obstacles.blocks(module):
                with self.unrouted():
                    if run := self._prepare(module, args, kwargs):
                        return run()
            return self.run_eagerly(module, args, kwargs, eager)
        finally:
            self._since = time.perf_counter()

    def run_eagerly(
        self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], eager: Callable[..., Any]
    ) -> Any:
        self._running.append(module)
        self._since = time.perf_counter()
        try:
            return eager(*args, **kwargs)
        finally:
            self._count_time()
            self._running.pop()

    def _prepare(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[], Any] | None:
        if module not in self._engines:
            self._engines[module] = self._compiler.engine_for(module)
        engine = self._engines[module]
        try:
            request = engine.request(args, kwargs)
            program = engine.program_for(request, [request.shapes])
            if program is None:
                raise UntraceableError("its inputs or attributes keep changing, and each change needs a trace")
        except UntraceableError as error:
            self.obstacles.note(module, error)
            return None
        record, saved = self.record, compiled_part.saved_bytes(program)
        recompute = False
        if self._passes.phase == "forward":  # in backward, a checkpoint of the user's is recomputing already
            record.allowed = min(record.allowed + self._shares[module], 1.0)
            is_short = saved and record.saved + saved > record.allowed * self._passes.room.saved
            recompute = bool(is_short) and compiled_part.can_recompute(program) and not is_in_checkpoint()
            record.saved += 0 if recompute or is_in_checkpoint() else saved
            assert isinstance(program.step, Step)
            record.compiled.append(CompiledCall(module, program.step, saved, recompute))
        return lambda: compiled_part.run(engine, program, request, recompute)

    def _count_time(self) -> None:
        if self._running and self._passes.phase == "forward":
            seconds, module = self.record.seconds, self._running[-1]
            seconds[module] = seconds.get(module, 0.0) + time.perf_counter() - self._since

    def _on_read(self, index: int) -> None:
        if self._running and not self.is_unrouted and self._passes.phase == "forward":
            self.record.reads.setdefault(self._running[-1], set()).add(index)
