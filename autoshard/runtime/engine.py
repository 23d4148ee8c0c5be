"""Runs each call of a model as one program: finds it or has it built, with all ranks in step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autoshard.errors import AutoshardError
from autoshard.graph.sizes import assuming
from autoshard.planner.budget import can_replicate
from autoshard.planner.option_checker import OptionChecker
from autoshard.report.plan import Plan
from autoshard.runtime.accumulation import Deferred
from autoshard.runtime.agreement import Agreement
from autoshard.runtime.building import ProgramBuilder
from autoshard.runtime.cache import ProgramCache
from autoshard.runtime.checks import AgreedCall, CallChecks
from autoshard.runtime.compiled import Toolchain
from autoshard.runtime.dtensors import OwnersDeferred
from autoshard.runtime.flow import FLOW
from autoshard.runtime.layouts import LayoutChooser
from autoshard.runtime.notices import Notices
from autoshard.runtime.padding import Padder
from autoshard.runtime.planning import StepMaker
from autoshard.runtime.program import Attributes, Program
from autoshard.runtime.shapes import Shapes
from autoshard.runtime.signature import Request, signature_of
from autoshard.runtime.step import Step
from autoshard.runtime.supervisor import Supervisor
from autoshard.runtime.weights import Weights

_MOST_TRACES = 16  # under join_batches=False, after which calls that have no program get none
_SEEDS = 2**62


class Engine:
    """Joins the parts of one model's runtime: its cache of programs, their builder, and the checks between ranks."""

    def __init__(
        self,
        weights: Weights,
        check_options: OptionChecker,
        tools: Toolchain,
        stored_plan: Plan | None,
        check_inputs: bool,
        number: int,
        relatives: list[ProgramCache] | None = None,
    ) -> None:
        """`number` tells the model from others on the mesh, which may look the same."""
        self.weights, self.team, self.options, self.checks = weights, weights.team, check_options({}), check_inputs
        self.tools = tools
        self.deferred = (OwnersDeferred if weights.dtensors else Deferred)(self.team, check_inputs, number)
        self._agreement = agreement = Agreement(self.team, self.options)
        self.supervisor = Supervisor(weights, self.deferred, agreement, check_inputs and not self.options.is_part)
        self._attributes, notices = Attributes(), Notices(self.team)
        self.calls = CallChecks(weights, self.options, agreement, self.supervisor, self._attributes, notices, number)
        self.reader, self.doubts = self.calls.reader, notices.doubts
        self.cache = ProgramCache(relatives)
        self.layouts = LayoutChooser(weights, self.deferred, stored_plan)
        self.maker = StepMaker(
            self.options, self.team, tools, self.layouts, self.deferred, self.supervisor, check_inputs
        )
        self.builder = ProgramBuilder(
            weights, check_options, self.cache, self.maker, agreement, self._attributes, notices
        )
        self._padder = Padder(weights.model, self.options, self.calls, self.team)
        self.latest: Program | None = None

    @property
    def plan(self) -> Plan | None:
        return self.builder.plan

    def place_provisionally(self) -> None:
        """Take the model over before there is a plan. A framework's model may be too large to be whole meanwhile."""
        tensors = [slot.tensor for slot in self.weights.parameters]
        sizes = sum(t.nbytes for t in tensors), sum(t.nbytes for t in tensors if t.requires_grad)
        is_large = not self.options.join_batches and not can_replicate(self.options, *sizes)
        self.weights.place_provisionally(self.team.from_first(is_large))
        self._attributes.trust_buffers(self.weights)

    def request(self, args: Sequence[Any], kwargs: Mapping[str, Any], whole_step: bool = False) -> Request:
        if self.layouts.was_moved:  # by a twin's plan
            self.layouts.was_moved, self.cache.programs, self.builder.plan, self.latest = False, [], None, None
            self.supervisor.start_again()
        structure, given = self.reader.flatten(args, kwargs)
        parameters = self.weights.current_parameters()
        signature = signature_of(self.weights.model, self.team.device, structure, given, parameters)
        if whole_step:
            signature = signature._replace(whole_step=True)
        elif self.options.pipeline_ranks > 1 and signature.grad:
            raise AutoshardError(
                "The backward pass of a pipeline runs together with its forward pass. Train with "
                "model.forward_backward(...), and call the model itself under torch.no_grad()."
            )
        return Request(args, kwargs, given, signature, tuple([() if t.is_nested else tuple(t.shape) for t in given]))

    def prepare(self, request: Request, calls: Sequence[Shapes] | None = None) -> None:
        """Build the program for example inputs, whose values may be anything."""
        if calls is None:
            request = self.padded(request)[0]
        agreed = self.calls.read(request, calls or [request.shapes])
        if not agreed.others or self.builder.can_serve(agreed):
            self._select(self.builder.build(agreed), request.shapes, agreed.calls)

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any], whole_step: bool = False) -> Any:
        """For joined batches."""
        with FLOW.aside():
            own = self.request(args, kwargs, whole_step)
            request, is_padded = self.padded(own)
            program = self.program_for(request, [request.shapes])
            assert program is not None
            if not is_padded:
                return self.run(program, request)
            return self.run(program, request, self._padder.cutter(program, own, request))

    def padded(self, request: Request) -> tuple[Request, bool]:
        """With the largest sizes that any rank has, and whether that changes any rank's."""
        calls = self._padder.shapes_to_pad(request)
        if calls is None:
            return request, False
        padded = self.request(*self._padder.pad(request, calls), request.signature.whole_step)
        if self.cache.find(padded.signature, [padded.shapes]) is None:  # so that the sizes that differ are symbols
            for shapes in calls:
                self.cache.history(padded.signature).note(shapes)
        return padded, True

    def program_for(self, request: Request, calls: Sequence[Shapes]) -> Program | None:
        """One that serves all ranks' shapes, set to its step for them. Only joined batches always get one."""
        program = self.cache.find(request.signature, calls)
        if not self.checks and not self.options.own_axes:
            self.deferred.meet_readers("a call of the model")
        elif not self.calls.agree(program, calls, request.given):
            program = None
        if program is None or program.is_new or not self._select(program, request.shapes, calls):
            return self._ready(program, request, calls)
        return program

    def run(
        self, program: Program, request: Request, finish: Callable[[Sequence[Tensor]], Sequence[Tensor]] | None = None
    ) -> Any:
        """For the program that `program_for` has just given."""
        self.supervisor.before_call(program.shared_buffers if self.options.join_batches else ())
        if request.signature.whole_step:
            self.deferred.settle()
        seed, trains = self._seed() if program.step.random else 0, bool(program.step.differentiated)
        parameters, passed = self.weights.current_parameters(), (request.args, request.kwargs)
        with assuming(program.sizes):
            result = program.run(self.weights, self._attributes, parameters, passed, request.given, seed, finish)
        self.supervisor.after_call(trains=trains)
        return result

    def _seed(self) -> int:
        """Every rank draws, so that ranks which were seeded alike stay so."""
        seed = self.team.from_first(int(torch.randint(_SEEDS, (), device="cpu")))
        place = tuple(self.team.coordinate[axis] for axis in self.options.own_axes)
        return hash((seed, *place)) % _SEEDS if place else seed

    def _select(self, program: Program, shapes: Shapes, calls: Sequence[Shapes]) -> bool:
        """Make it the latest, set to its step for all the calls and to this rank's sizes. False if it has no step."""
        largest = program.largest_sizes(calls)
        step = None if largest is None else program.ranges.step_for(largest)
        if step is None:
            return False
        if isinstance(step, Step) and step.differentiated and self.deferred.is_accumulating:
            with assuming(largest or ()):
                step = step.accumulating()
        self.latest, program.sizes, program.step = program, program.sizes_of(shapes) or (), step
        return True

    def _ready(self, program: Program | None, request: Request, calls: Sequence[Shapes]) -> Program | None:
        """For a call that lacks a program or a step, or is its program's first."""
        if program is None and not self.options.join_batches and self.builder.traces >= _MOST_TRACES:
            return None
        agreed = self.calls.read(request, calls)
        if program is not None and program.is_new and not _reads_alike(program, agreed):
            self.cache.programs.remove(program)
            program = None
        if program is None and agreed.others and not self.builder.can_serve(agreed):
            return None
        try:
            program = program or self.builder.build(agreed)
            if program.largest_sizes(calls) is None:
                return None
            if not self._select(program, request.shapes, calls):
                program = self.builder.extend(program, agreed)
                self._select(program, request.shapes, calls)
        except AutoshardError as error:
            self.calls.note_unjoined(error, agreed)
            raise
        if program.is_new:
            self.calls.check_first(program, agreed, request.given)
            program.settings.freeze()
            program.is_new = False
        return program


def _reads_alike(program: Program, agreed: AgreedCall) -> bool:
    """Example inputs may have suggested another batch than the real ones do."""
    return program.call.arguments == program.pattern.generalise(agreed.call, agreed.shapes).arguments
