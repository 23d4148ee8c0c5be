"""Runs each call of a model: finds its program or has one built, with all ranks in step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autoshard.errors import AutoshardError
from autoshard.graph.sizes import assuming
from autoshard.options import Options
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
from autoshard.runtime.planning import StepMaker
from autoshard.runtime.program import Attributes, Program
from autoshard.runtime.shapes import Shapes
from autoshard.runtime.signature import Signature, signature_of
from autoshard.runtime.supervisor import Supervisor
from autoshard.runtime.weights import Weights


class Engine:
    """Joins the parts of one model's runtime: its cache of programs, their builder, and the checks between ranks."""

    def __init__(
        self,
        weights: Weights,
        check_options: Callable[[Mapping[str, Any]], Options],
        tools: Toolchain,
        stored_plan: Plan | None,
        check_inputs: bool,
        number: int,
    ) -> None:
        """`number` tells the model from others on the mesh, which may look the same."""
        self.weights, self.team, self.options, self.checks = weights, weights.team, check_options({}), check_inputs
        self.deferred = (OwnersDeferred if weights.dtensors else Deferred)(self.team, check_inputs)
        self._agreement = agreement = Agreement(self.team, self.options.batch_axes)
        self.supervisor = Supervisor(weights, self.deferred, agreement, check_inputs)
        self._attributes, notices = Attributes(), Notices(self.team)
        self._calls = CallChecks(weights, self.options, agreement, self.supervisor, self._attributes, notices, number)
        self.reader, self.doubts = self._calls.reader, notices.doubts
        self.cache = ProgramCache()
        layouts = LayoutChooser(weights, self.deferred, stored_plan)
        self.maker = StepMaker(self.options, tools, layouts, self.deferred, self.supervisor, check_inputs)
        self.builder = ProgramBuilder(
            weights, check_options, self.cache, self.maker, agreement, self._attributes, notices
        )
        self.latest: Program | None = None

    @property
    def plan(self) -> Plan | None:
        return self.builder.plan

    def place_provisionally(self) -> None:
        """Take the model over before there is a plan."""
        self.weights.place_provisionally()
        self._attributes.trust_buffers(self.weights)

    def prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Build the program for example inputs, whose values may be anything."""
        with FLOW.aside():
            structure, given = self.reader.flatten(args, kwargs)
            parameters = self.weights.current_parameters()
            signature = signature_of(self.weights.model, self.team.device, structure, given, parameters)
            agreed = self._calls.read(signature, given)
            self._select(self.builder.build(agreed), agreed.shapes)

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with FLOW.aside():
            structure, given = self.reader.flatten(args, kwargs)
            parameters, shapes = self.weights.current_parameters(), tuple([tensor.shape for tensor in given])
            signature = signature_of(self.weights.model, self.team.device, structure, given, parameters)
            program = self.cache.find(signature, shapes)
            if self.checks and not self._calls.agree(program, shapes, given):
                program = None
            if program is None or program.is_new or not self._select(program, shapes):
                program = self._ready(program, signature, given)
                parameters = self.weights.current_parameters()  # under dtensor_params, sharding replaces them
            self.supervisor.before_call(program.shared_buffers)
            seed, trains = 0, bool(program.step.differentiated)
            if program.step.random:  # every rank draws, so that ranks which were seeded alike stay so
                seed = self.team.from_first(int(torch.randint(2**62, (), device="cpu")))
            with assuming(program.sizes):
                result = program.run(self.weights, self._attributes, parameters, (args, kwargs), given, seed)
            self.supervisor.after_call(trains=trains)
            return result

    def _select(self, program: Program, shapes: Shapes) -> bool:
        """Make it the latest, set to its step for these shapes. False if it has none."""
        sizes = program.sizes_of(shapes)
        step = None if sizes is None else program.ranges.step_for(sizes)
        if sizes is None or step is None:
            return False
        self.latest, program.sizes, program.step = program, sizes, step
        return True

    def _ready(self, program: Program | None, signature: Signature, given: Sequence[Tensor]) -> Program:
        """For a call that lacks a program or a step, or is its program's first."""
        agreed = self._calls.read(signature, given)
        if program is not None and program.is_new and not _reads_alike(program, agreed):
            self.cache.programs.remove(program)
            program = None
        try:
            program = program or self.builder.build(agreed)
            if not self._select(program, agreed.shapes):
                program = self.builder.extend(program, agreed)
                self._select(program, agreed.shapes)
        except AutoshardError as error:
            self._calls.note_unjoined(error, agreed)
            raise
        if program.is_new:
            self._calls.check_first(program, agreed, given)
            program.settings.freeze()
            program.is_new = False
        return program


def _reads_alike(program: Program, agreed: AgreedCall) -> bool:
    """Example inputs may have suggested another batch than the real ones do."""
    return program.call.arguments == program.pattern.generalise(agreed.call, agreed.shapes).arguments
