"""Finds or builds the program for each call, with all ranks in step."""

from __future__ import annotations

import dataclasses
import hashlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autoshard._torch.attention_choice import allowed_kernels
from autoshard._torch.autograd import any_autocast
from autoshard.capture.call import Call, CallReader, show_arguments
from autoshard.capture.state import Slot, find_slots
from autoshard.capture.structure import Structure
from autoshard.capture.trace import Tracer
from autoshard.errors import AutoshardError, MemoryBudgetError
from autoshard.options import Options
from autoshard.planner.planner import Planner
from autoshard.planner.progress import Progress
from autoshard.report.plan import Plan
from autoshard.runtime.accumulation import Deferred
from autoshard.runtime.agreement import Agreement
from autoshard.runtime.compiled import Toolchain
from autoshard.runtime.constants import agreed_constants
from autoshard.runtime.doubts import shared_looking
from autoshard.runtime.dtensors import OwnersDeferred
from autoshard.runtime.flow import FLOW
from autoshard.runtime.layouts import LayoutChooser
from autoshard.runtime.program import Attributes, Program, Signature, describe_graph
from autoshard.runtime.step import Step
from autoshard.runtime.supervisor import Supervisor
from autoshard.runtime.weights import Weights

MOST_PROGRAMS = 32
_MANY_PROGRAMS = 8  # more than this and the shapes probably never settle
_CALL = "a call of the model"
_requires_grad = operator.attrgetter("requires_grad")
_SAME_INPUTS = (
    "Every rank must call the same model with the same shapes, structure and mode. Pad each batch to a common length, "
    "and use drop_last=True so that the last one is not short. A number that is to be summed over the ranks needs "
    "Partial() in input_placements."
)


class Engine:
    """A model's programs, one for each signature that it has been called with."""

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
        self._number = number
        self.weights, self.team, self.options = weights, weights.team, check_options({})
        self.reader = CallReader(weights.model, self.options)
        self.deferred = (OwnersDeferred if weights.dtensors else Deferred)(self.team, check_inputs)
        self._agreement = Agreement(self.team, self.options.batch_axes)
        self.supervisor = Supervisor(weights, self.deferred, self._agreement, check_inputs)
        self.plan: Plan | None = None
        self.latest: Program | None = None
        self.doubts: list[str] = []  # about the inputs, as they have been warned of
        self.checks = check_inputs
        self._check_options, self._tools = check_options, tools
        self._layouts = LayoutChooser(weights, self.deferred, stored_plan)
        self._attributes = Attributes()
        self._programs: list[Program] = []  # the most recently used first
        self._draws: dict[Any, Any] = {}  # how each random op has been split
        self._built, self._changed = 0, ""
        self._notes: list[str] = []  # about the outputs
        self._warned_ops: set[str] = set()

    def place_provisionally(self) -> None:
        """Take the model over before there is a plan."""
        self.weights.place_provisionally()
        self._trust_buffers()

    def _trust_buffers(self) -> None:
        for slot in self.weights.slots[len(self.weights.parameters) :]:
            self._attributes.trust(slot.tensor)

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with FLOW.aside():
            structure, given = self.reader.flatten(args, kwargs)
            parameters, built = self.weights.current_parameters(), self._built
            program = self._program_for(structure, given, parameters)
            if built != self._built:  # under dtensor_params, sharding replaces them
                parameters = self.weights.current_parameters()
            self.supervisor.before_call(program.shared_buffers)
            self.latest, seed = program, 0
            if program.step.random:  # every rank draws, so that ranks which were seeded alike stay so
                seed = self.team.from_first(int(torch.randint(2**62, (), device="cpu")))
            result = program.run(self.weights, self._attributes, parameters, (args, kwargs), given, seed)
            self.supervisor.after_call(trains=bool(program.step.differentiated))
            return result

    def _program_for(self, structure: Structure, given: Sequence[Tensor], parameters: Sequence[Tensor]) -> Program:
        signature = self._signature(structure, given, parameters)
        program = self._find(signature)
        if self.checks and not self._agree(program, given):
            program = None
        if program is None or program.is_new:
            program = self._first_call(program, structure, given)
        return program

    def _find(self, signature: Signature) -> Program | None:
        for position, program in enumerate(self._programs):
            if program.signature == signature:
                if program.settings.unchanged():
                    self._programs.insert(0, self._programs.pop(position))
                    return program
                self._changed = program.settings.changed if position == 0 else self._changed
        return None

    def _agree(self, program: Program | None, given: Sequence[Tensor]) -> bool:
        """Whether all ranks have found the same program. This raises if what it takes to be shared is not."""
        pairs, attributes = [], []
        if program is not None and not program.is_new:
            attributes = program.unchecked_attributes(self._attributes)
            pairs = [(given[index], item) for index, item in program.shared_inputs] + attributes
        claim = program.digest if program else "", self.supervisor.claim()
        claims = self._agreement.meet(claim, _CALL, [item for _, item in pairs], [tensor for tensor, _ in pairs])
        self.supervisor.settle_claims([theirs for _, theirs in claims])
        if any(digest != claim[0] for digest, _ in claims):
            self._agreement.forget()
            return False
        for tensor, _ in attributes:
            self._attributes.trust(tensor)
        return True

    def _first_call(self, program: Program | None, structure: Structure, given: Sequence[Tensor]) -> Program:
        """This may wait for the device, so all that is assumed of the inputs is checked before anything runs."""
        call, differing = self._read(structure, given)
        if program is not None and program.call.arguments != call.arguments:  # the examples suggested another batch
            self._programs.remove(program)
            program = None
        try:
            program = program or self._build(call, given)
        except AutoshardError as error:
            self._note_unjoined(error, call, differing)
            raise
        for index, item in program.shared_inputs:
            self._agreement.require(item, differing[index])
        # Other ranks may have kept the tensor that this one has replaced, so all are compared.
        attributes = program.unchecked_attributes(Attributes())
        if any(self.team.gather(bool(program.unchecked_attributes(self._attributes)))):
            for (tensor, item), axes in zip(
                attributes, self._agreement.survey([t for t, _ in attributes]), strict=True
            ):
                self._agreement.require(item, axes)
                self._attributes.trust(tensor)
        with torch.inference_mode(False), torch.no_grad():
            tracer = Tracer(self.weights.model, self._slots(), call, self.team.device, self.options)
            rows_differ = self._along_batch(differing)
            copies = self.options.data_ranks
            self._doubt(lambda: [*call.doubts, *shared_looking(tracer, given, rows_differ, copies)], self.doubts)
        program.settings.freeze()
        program.is_new = False
        return program

    def _along_batch(self, differing: Sequence[set[int]]) -> list[int]:
        return [index for index, axes in enumerate(differing) if not axes.isdisjoint(self.options.batch_axes)]

    def _note_unjoined(self, error: AutoshardError, call: Call, differing: Sequence[set[int]]) -> None:
        arguments = [call.arguments[index] for index in self._along_batch(differing)]
        if names := [item.name for item in arguments if not (item.rows or item.declared or item.distributed)]:
            error.add_note(f"The ranks differ in {', '.join(names)}, which was not joined. See input_placements.")

    def _doubt(self, find: Callable[[], Sequence[str]], given: list[str]) -> None:
        def warn() -> None:  # warnings may have been made errors
            for doubt in find():
                if doubt not in given:
                    self.team.warn(doubt)
                    given.append(doubt)

        self.team.run_or_raise_on_all(warn, slow=True)

    def _signature(self, structure: Structure, given: Sequence[Tensor], parameters: Sequence[Tensor]) -> Signature:
        kind = self.team.device.type
        return Signature(
            structure,
            [(t.shape, t.dtype, t.requires_grad, type(t) is DTensor and t.placements) for t in given],
            self.weights.model.training,
            torch.is_grad_enabled(),
            any_autocast() and torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
            bytes(map(_requires_grad, parameters)),
            allowed_kernels(self.team.device),
        )

    def _describe(self, structure: Structure, given: Sequence[Tensor]) -> str:
        signature = self._signature(structure, given, self.weights.current_parameters())
        modes = ["train" if signature.training else "eval", *["no_grad"] * (not signature.grad)]
        modes += [f"autocast {signature.autocast}"] * bool(signature.autocast)
        rest = hashlib.sha1(signature.trainable).hexdigest()[:6]
        call = f"{type(self.weights.model).__name__}({', '.join(show_arguments(structure, given))})"
        modes += [f"{sum(signature.trainable)} trainable [{rest}]", f"model {self._number} on the mesh"]
        return ", ".join([call, *modes])

    def _read(self, structure: Structure, given: Sequence[Tensor]) -> tuple[Call, list[set[int]]]:
        """The call as the first rank reads it, and for each tensor the axes along which it differs."""
        team = self.team
        team.require_same("what they call the model with", self._describe(structure, given), _SAME_INPUTS)
        differing = self._agreement.survey(given)
        call = team.run_or_raise_on_all(lambda: self.reader.describe(structure, given, self._along_batch(differing)))
        arguments, doubts = team.from_first((call.arguments, call.doubts))
        return dataclasses.replace(call, arguments=arguments, doubts=doubts), differing

    def prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Build the program for example inputs, whose values may be anything."""
        with FLOW.aside():
            structure, given = self.reader.flatten(args, kwargs)
            self._build(self._read(structure, given)[0], given)

    def _build(self, call: Call, given: Sequence[Tensor]) -> Program:
        """Trace on every rank. Python values that have changed may still give the graph of an earlier program."""
        team, text = self.team, self._describe(call.structure, given)
        signature = self._signature(call.structure, given, self.weights.current_parameters())
        grad, digest = torch.is_grad_enabled(), hashlib.sha1(f"{self._built} {text}".encode()).hexdigest()
        with torch.inference_mode(False), torch.set_grad_enabled(grad), Progress(visible=team.leads) as progress:
            progress("trace")
            slots = team.run_or_raise_on_all(self._slots)
            planner = team.run_or_raise_on_all(lambda: self._trace(slots, call), slow=True)
            team.require_same(
                "the graph that they traced",
                planner.analysis.fingerprint,
                "The model, its hooks, and the mode of each submodule must not depend on the rank. A hook that keeps a "
                "tensor adds an output to the graph, so register it on all ranks.",
            )
            self._doubt(lambda: planner.doubts, self.doubts)
            self._doubt(lambda: planner.notes, self._notes)
            constants = agreed_constants(planner.analysis, team)
            earlier = self._step_like(signature, planner)
            step = earlier or self._new_step(planner, progress, digest)
            planner.captured.settings.freeze()  # initialisation may have set flags
        self._built += 1
        self.latest = Program(signature, call, slots, planner.captured, step, digest, constants, self._agreement)
        self._programs = [self.latest, *self._programs[: MOST_PROGRAMS - 1]]
        team.run_or_raise_on_all(
            lambda: self._warn(None if earlier else step.plan, text)
        )  # warnings may have been made errors
        return self.latest

    def _trace(self, slots: Sequence[Slot], call: Call) -> Planner:
        planner = Planner(self.weights.model, slots, call, self.team.device, self.options, self._check_options)
        for tensor, message in self.weights.aliases:
            if any(slots[index].tensor is tensor for index in planner.captured.fed):
                raise AutoshardError(message)
        return planner

    def _step_like(self, signature: Signature, planner: Planner) -> Step | None:
        alike = [program for program in self._programs if program.signature == signature and program.graph]
        graph = describe_graph(planner.analysis.joint) if alike else None
        found = next((program for program in alike if program.graph == graph), None)
        agreed = len(set(self.team.gather(found and found.digest))) == 1
        return found.step if found and agreed else None

    def _new_step(self, planner: Planner, progress: Progress, digest: str) -> Step:
        """Plan on the first rank, and give the parameters the plan's layouts."""
        team, compared = self.team, digest if self.checks else None
        plan = team.from_first(
            team.run_or_raise_on_all(lambda: self._solve(planner, progress) if team.leads else None, slow=True)
        )
        assert plan is not None
        progress("lower")
        step = Step(planner.analysis, self.options, plan, self._tools, self.deferred, self.supervisor, compared)
        progress("")
        timings = plan.timings | {"lower": progress.timings["lower"]}
        step.plan = planner.adopt(dataclasses.replace(plan, timings=timings))
        taken_over = self.weights.is_taken_over
        if self._layouts.apply(plan):
            self._programs, self.plan = [], None  # they were made for other layouts
            self.supervisor.start_again()  # an optimizer that was right on whole parameters may be wrong on shards
        if not taken_over:
            self._trust_buffers()
        if self.plan is None or (plan.training and not self.plan.training):
            self.plan = step.plan
        self._draws = planner.draws_of(plan) | self._draws
        return step

    def _slots(self) -> list[Slot]:
        """The parameters, and the other tensors that the modules hold now."""
        weights = self.weights
        found = find_slots(weights.model, self.options.ignored_modules)
        now = {(slot.name, id(slot.tensor)) for slot in found if slot.kind == "parameter"}
        if changed := now ^ {(slot.name, id(slot.tensor)) for slot in weights.parameters}:
            raise AutoshardError(
                f"The parameter {min(changed)[0]} was added, removed or replaced after auto_parallelize. Finish "
                "building the model first."
            )
        for slot in found[len(now) :]:
            slot.rows = self._attributes.rows_of(slot)
            if slot.rows is not None:
                sizes = enumerate(slot.shape)
                slot.shape = tuple(n * self.options.data_ranks if dim == slot.rows.dim else n for dim, n in sizes)
        return [*weights.parameters, *found[len(now) :]]

    def _solve(self, planner: Planner, progress: Progress) -> Plan:
        """Random ops are split as in earlier programs, so that one seed gives the same numbers in all."""
        if planner.repeat_draws(self._draws):
            try:
                return self._layouts.solve(planner, progress)
            except MemoryBudgetError:
                planner.repeat_draws({})
                plan = self._layouts.solve(planner, progress)
                self.team.warn(
                    "To fit the memory_budget, this call splits its random ops otherwise than an earlier one, so the "
                    "same seed gives them different numbers. Pass a training batch as example_inputs."
                )
                return plan
        return self._layouts.solve(planner, progress)

    def _warn(self, plan: Plan | None, text: str) -> None:
        if self._built == _MANY_PROGRAMS + 1:
            cause = f", and the latest attribute to change is {self._changed}" if self._changed else ""
            self.team.warn(
                "The inputs or the model's attributes keep changing, and each new signature is planned and compiled "
                f"anew; the latest is {text}{cause}. "
                "Pad batches to a few fixed shapes, and pass changing numbers as tensors."
            )
        if plan is None:
            return
        if self.options.fused and not plan.decisions.fused and self._layouts.is_solved(plan):
            self.team.warn(
                "The plan fits the memory_budget op by op, and leaves no room for Inductor's fused kernels, which may "
                'take a few percent more. Raise memory_budget, or pass backend="eager".'
            )
        if plan.timed_out:
            self.team.warn(
                f"The solver reached its time_limit; the plan is within {plan.optimality_gap:.1%} of the best."
            )
        if new := [item for item in plan.fallbacks if item.op not in self._warned_ops and self.team.size > 1]:
            self._warned_ops.update(item.op for item in new)
            cost = sum(item.time for item in new)
            self.team.warn(
                f"{', '.join(item.op for item in new)} run replicated for lack of a sharding rule, at a predicted cost "
                f"of {1e3 * cost:.3g} ms ({cost / (plan.step_time or 1):.1%} of the step). See autoshard.register_rule."
            )
