"""Decides how each call of a module runs: as a program of all ranks, as one of this rank alone, or as plain Python.

Modules are tried from the outside in, so the largest that can be traced is compiled. One that spans several blocks, or
holds experts, is planned for all ranks if they call it together. A single block gains nothing from that, since the
exchange prefetches weights across blocks, and ranks may skip it.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autoshard._torch.autograd import is_in_checkpoint
from autoshard._torch.overrides import local_shards, whole_tensors
from autoshard._torch.stand_ins import LazyWeight, Placeholder
from autoshard.capture.loss import ReturnsLogits
from autoshard.capture.tree import flatten, unflatten
from autoshard.comm.mesh import MeshContext
from autoshard.eager.coordinator import Need
from autoshard.eager.exchange import Exchange
from autoshard.eager.forward_backward import FORWARD, EagerForwardBackward
from autoshard.eager.memory import ActivationMeter, EagerBudget, Measurement
from autoshard.eager.obstacles import Obstacles
from autoshard.eager.part_calls import CollectiveCalls, LocalCall
from autoshard.eager.submodule import ShardLayouts, SubmoduleEngines, as_in_eager_mode, set_budget
from autoshard.eager.units import GatherUnits
from autoshard.errors import UntraceableError
from autoshard.graph.sizes import size_hints
from autoshard.report.plan import Plan
from autoshard.runtime.checks.call_summary import Flag
from autoshard.runtime.engine import Engine
from autoshard.runtime.execute.autograd_driver import PartCall
from autoshard.runtime.execute.step import Step
from autoshard.runtime.program import Program
from autoshard.runtime.relayout import LayoutChooser
from autoshard.runtime.signature import Request

Run = Callable[[], Any]


class CompiledCall(NamedTuple):
    """A record of one call of a compiled submodule. Sizes are in bytes."""

    module: nn.Module
    step: Step
    is_collective: bool
    is_block: bool
    saved: int  # for backward, unless it is recomputed
    working: int  # what it takes at its own peak, beside its parameters with their gradients and state
    recomputed: bool


@dataclass
class Record:
    """A record of which modules ran eagerly in one forward pass, and which ran compiled."""

    meter: ActivationMeter | None = None  # if it is measured
    compiled: list[CompiledCall] = field(default_factory=list)
    seconds: dict[nn.Module, float] = field(default_factory=dict)  # in each eager module's own code
    reads: dict[nn.Module, set[int]] = field(default_factory=dict)  # the parameters that this code read
    saved: int = 0  # by single blocks
    allowed: float = 0.0  # their shares of the room for programs
    retained: int = 0  # what the meter showed at its end


class _ModuleInfo(NamedTuple):
    """The facts about a submodule that are known before it is traced."""

    number: int
    inside: list[int]  # its parameters
    is_block: bool  # whether its weights are gathered all at once
    may_be_local: bool


class Parts:
    """Runs the calls of a model's modules during a pass of eager code, and keeps a record of what ran how."""

    def __init__(
        self,
        engine: Engine,
        sharing: MeshContext,
        units: GatherUnits,
        exchange: Exchange,
        passes: EagerForwardBackward,
        budget: EagerBudget,
        model_plan: Callable[[], Plan | None],
    ) -> None:
        self._model_plan = model_plan
        self._engine, self._units, self._exchange = engine, units, exchange
        self._passes, self._budget = passes, budget
        self._engines = SubmoduleEngines(engine, sharing, units.head_width)
        self.calls = CollectiveCalls(engine.comm, exchange, passes)
        self.obstacles, self.record, self.is_unrouted = Obstacles(), Record(), False
        self.latest: Program | None = None  # of the collective programs in the latest call, the one with most weights
        ignored = set(engine.options.ignored_modules)
        self._modules = {
            module: _ModuleInfo(number, inside, units.is_block(inside), ignored.isdisjoint(module.modules()))
            for number, (module, inside) in enumerate(units.inside.items())
            if inside
        }
        self._names = {module: name for name, module in engine.weights.model.named_modules()}
        self._collective: dict[nn.Module, Engine] = {}
        self._local: dict[nn.Module, Engine] = {}
        has_peers = engine.options.own_ranks > 1
        self._for_all = {
            module
            for module, about in self._modules.items()
            if not about.is_block or (has_peers and units.may_hold_experts(about.inside))
        } - {engine.weights.model}
        self._only_together: set[tuple[nn.Module, bool]] = set()
        self._planned: set[int] = set()  # the parameters that collective programs have trained in their layouts
        self._running: list[nn.Module] = []  # the eager ones, the innermost last
        self._since = 0.0
        passes.on_read = self._on_read

    def number_of(self, module: nn.Module) -> int:
        return self._modules[module].number if module in self._modules else -1

    def begin(self, meter: ActivationMeter | None) -> None:
        """At the start of a forward pass."""
        self.record, self._running, self.latest = Record(meter), [], None
        self.calls.forget()

    @contextlib.contextmanager
    def unrouted(self, is_users_code: bool = False) -> Iterator[None]:
        """Inside, modules are called as they are: for a trace, a compiled step, or a loop such as `generate`."""
        before, self.is_unrouted = self.is_unrouted, True
        try:
            with whole_tensors() if is_users_code else local_shards():
                yield
        finally:
            self.is_unrouted = before

    def call(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], eager: Callable[..., Any]) -> Any:
        self._count_time()
        try:
            if module in self._modules and not self.obstacles.blocks(module):
                meter = self.record.meter
                arguments, has_weights = _with_values(args, kwargs)
                with meter.paused() if meter else contextlib.nullcontext(), self.unrouted():
                    run = self._prepare(module, *arguments, has_weights)
                    result = run() if run else None
                if run is not None:
                    if meter is not None:
                        flatten(result, outputs := list[Tensor]())
                        meter.count(outputs)
                    return result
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

    def _prepare(
        self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], has_weights: bool
    ) -> Run | None:
        """A checkpoint of the user's may run a module again on some ranks only, so what is inside one stays local."""
        about = self._modules[module]
        is_together = self._passes.phase == FORWARD and not is_in_checkpoint() and not has_weights
        try:
            is_wanted = module in self._for_all and not self._exchange.coordinator.is_contested(about.number)
            if is_together and is_wanted and (run := self._prepare_collective(module, args, kwargs)):
                return run
            return self._prepare_local(module, args, kwargs) if about.may_be_local else None
        except ReturnsLogits:
            self.obstacles.avoid(module)
        except UntraceableError as error:
            self.obstacles.note(module, error)
        return None

    # Programs of all ranks

    def _prepare_collective(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Run | None:
        about, coordinator, passes = self._modules[module], self._exchange.coordinator, self._passes
        if module not in self._collective:
            with passes.suspended():
                self._collective[module] = self._engines.collective(module, about.is_block, self._parameters)
            self._collective[module].while_building = functools.partial(self._building, module)
            self._name_engine(self._collective[module], module)
        engine = self._collective[module]
        request = engine.request(args, kwargs)
        proposal = engine.propose(request, Flag.RECOMPUTE.value * self._lacks_room(module, engine.latest))
        agreed = self._exchange.ask_to_run(Need.FORWARD, about.number, about.number, proposal.summary)
        if not agreed.is_unanimous:
            return None
        fixed = self._units.fixed_bytes(passes.infos[index] for index in about.inside)
        set_budget(engine, fixed + self._allowance(module))
        with coordinator.outside_the_recording():
            program = engine.program_for(proposal, agreed.payload)
        if program is not None and about.is_block and not _exchanges_tokens(program):
            self._for_all.discard(module)
            program = None
        if program is None:
            coordinator.branch("local")
            return None
        if not about.is_block:
            self._require_room(module, program, fixed)
        if self.latest is None or len(program.slots) > len(self.latest.slots):
            self.latest = program
        recompute = self._note(module, program, True, fixed, agreed.payload.any_has(Flag.RECOMPUTE))
        part = self.calls.new(about.number, recompute)

        def run() -> Any:
            with local_shards(), coordinator.outside_the_recording():
                return _run(engine, program, request, part)

        return run

    def _name_engine(self, engine: Engine, module: nn.Module) -> None:
        """Give a submodule's engine what its error messages need of the whole model."""
        engine.module_name, engine.model_plan = self._names[module], self._model_plan

    def _parameters(self) -> list[Tensor]:
        return [info.parameter for info in self._passes.infos]

    @contextlib.contextmanager
    def _building(self, module: nn.Module) -> Iterator[None]:
        """A first plan for training chooses the layouts, of those parameters that nothing else relies on yet."""
        about, engine, layouts = self._modules[module], self._engine, self._collective[module].layouts
        assert isinstance(layouts, ShardLayouts) and isinstance(engine.layouts, LayoutChooser)
        with self._passes.suspended():
            if torch.is_grad_enabled() and not about.is_block and not self._planned.issuperset(about.inside):
                unread = set(about.inside) - self._planned - self._passes.read_so_far
                movable = engine.layouts.movable([engine.weights.parameters[index] for index in sorted(unread)])
                layouts.free = set.intersection(*map(set, engine.comm.gather([slot.name for slot in movable])))
            try:
                yield
            finally:
                layouts.free = set()
        if torch.is_grad_enabled():
            self._planned.update(about.inside)
        self._passes.read_so_far.update(about.inside)

    def _require_room(self, module: nn.Module, program: Program, fixed: int) -> None:
        """For a plan that could not keep to its share of the memory."""
        plan = program.step.plan
        if plan.peak_memory > fixed + self._allowance(module):
            self._budget.require(self._needs(program, plan.peak_memory - fixed), "the code that runs eagerly")

    def _needs(self, program: Program, working: int) -> int:
        """The free memory that the whole call needs with this program in it."""
        assert isinstance(program.step, Step)
        with size_hints(program.step.planned_sizes):
            saved = program.step.saved_bytes() if program.step.differentiated else 0
        return max(working + self._budget.retained, saved + (self._budget.peak or 0))

    # Programs of this rank alone

    def is_only_together(self, module: nn.Module) -> bool:
        """Whether this rank has failed to make a program of its own for it."""
        return (module, torch.is_grad_enabled()) in self._only_together

    def _prepare_local(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Run | None:
        about, infos = self._modules[module], self._passes.infos
        if self.is_only_together(module):
            return None
        if module not in self._local:
            self._local[module] = self._engines.local(module, about.is_block)
            self._name_engine(self._local[module], module)
        engine = self._local[module]
        # Its plan counts whole weights and gradients, of which the exchange holds only a few at a time.
        fixed = sum(infos[index].bytes * (1 + infos[index].parameter.requires_grad) for index in about.inside)
        if not about.is_block:
            set_budget(engine, fixed + self._allowance(module))
        request = engine.request(args, kwargs)
        proposal = engine.propose(request)
        try:
            program = engine.program_for(proposal, proposal.summary)
        except UntraceableError:
            together = self._engine if module is self._engine.weights.model else self._collective.get(module)
            if together is None or not together.cache.programs:
                raise
            program = None  # only this odd call cannot be traced, which must not cost the usual ones their programs
        if program is None or not (about.is_block or self._fits_alone(program, fixed)):
            self._only_together.add((module, torch.is_grad_enabled()))
            return None
        recompute = False
        if self._passes.phase == FORWARD:  # in backward, a checkpoint of the user's is recomputing already
            recompute = self._note(module, program, False, fixed, self._lacks_room(module, program))
        return lambda: _run(engine, program, request, LocalCall(recompute))

    def _fits_alone(self, program: Program, fixed: int) -> bool:
        """Otherwise its submodules are compiled, which need fewer weights at once and can be recomputed whole."""
        step, room = program.step, self._budget.room
        assert isinstance(step, Step)
        weights = max(0, 2 * step.weights_read_at_once() - room.weights - room.gradients)
        return self._needs(program, step.plan.peak_memory - fixed + weights) <= room.spare

    # Memory

    def _share(self, module: nn.Module) -> float:
        about = self._modules[module]
        return self._budget.share_of(about.number, self._units.share_of(about.inside))

    def _allowance(self, module: nn.Module) -> int:
        """What its program may take beside its parameters. A block keeps to its share by being recomputed whole."""
        room = self._budget.room
        return max(room.spare, 0) if self._modules[module].is_block else int(self._share(module) * room.programs)

    def _lacks_room(self, module: nn.Module, program: Program | None) -> bool:
        """Whether a block's call, if it is like that program's latest, must not keep its activations."""
        if not self._modules[module].is_block or not torch.is_grad_enabled() or is_in_checkpoint():
            return False
        if program is None:
            return True
        allowed = min(self.record.allowed + self._share(module), 1.0) * self._budget.room.programs
        return self.record.saved + _saved_bytes(program) > allowed

    def _note(self, module: nn.Module, program: Program, is_collective: bool, fixed: int, lacks_room: bool) -> bool:
        """Record a call, and say whether it is to be recomputed."""
        record, step, saved, is_block = self.record, program.step, _saved_bytes(program), self._modules[module].is_block
        assert isinstance(step, Step)
        recompute = lacks_room and bool(saved) and not program.has_effects and step.can_recompute
        working = step.plan.memory.get("temporaries", 0) + saved
        if not is_block:
            working = max(step.plan.peak_memory - fixed, 0)
        elif saved and not is_in_checkpoint():
            record.allowed = min(record.allowed + self._share(module), 1.0)
            record.saved += 0 if recompute else saved
        record.compiled.append(CompiledCall(module, step, is_collective, is_block, saved, working, recompute))
        return recompute

    def measurement(self, record: Record) -> Measurement | None:
        """What a pass has taken so far, if it is measured."""
        if record.meter is None:
            return None
        usage: dict[int, int] = {}
        for call in record.compiled:
            number = self._modules[call.module].number
            usage[number] = usage.get(number, 0) + (call.saved if call.is_block else max(call.working, call.saved, 1))
        working = max((call.working for call in record.compiled if call.is_block), default=0)
        return Measurement(record.meter.peak + working, record.retained, tuple(sorted(usage.items())))

    def _count_time(self) -> None:
        if self._running and self._passes.phase == FORWARD:
            seconds, module = self.record.seconds, self._running[-1]
            seconds[module] = seconds.get(module, 0.0) + time.perf_counter() - self._since

    def _on_read(self, index: int) -> None:
        if self._running and not self.is_unrouted and self._passes.phase == FORWARD:
            self.record.reads.setdefault(self._running[-1], set()).add(index)


def _run(engine: Engine, program: Program, request: Request, part: PartCall) -> Any:
    return engine.run(program, request, functools.partial(as_in_eager_mode, program.memory_orders), part)


def _saved_bytes(program: Program) -> int:
    """What its latest call keeps for backward."""
    assert isinstance(program.step, Step)
    with size_hints(program.sizes):
        return program.step.saved_bytes() if program.step.differentiated else 0


def _exchanges_tokens(program: Program) -> bool:
    """Whether its plan has expert parallelism."""
    return any("experts" in item.splits for item in program.step.plan.parameters.values())


def _with_values(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[tuple[Any, Any], bool]:
    """The arguments with any lazy logits computed, and whether a lazy weight is among them."""
    tensors: list[Tensor] = []
    structure = flatten((args, kwargs), tensors)
    has_weights = any(isinstance(tensor, LazyWeight) for tensor in tensors)
    if not any(isinstance(tensor, Placeholder) for tensor in tensors):
        return (args, kwargs), has_weights
    return unflatten(structure, [t.values() if isinstance(t, Placeholder) else t for t in tensors]), has_weights
