"""Makes programs: with symbols for the sizes that have changed where that works, and with fixed sizes otherwise."""

from __future__ import annotations

import contextlib
import hashlib
import logging
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from autoshard._torch.inductor_cache import finish_warm_up
from autoshard._torch.tracing import paused_gc
from autoshard.capture.call import Call
from autoshard.capture.guards.hooks import forward_line
from autoshard.capture.state import Slot
from autoshard.comm.mesh import MeshContext
from autoshard.errors import AutoshardError, MemoryBudgetError, NotPlannableError, UntraceableError
from autoshard.graph.sizes import hinted_sizes, size_hints
from autoshard.params.weights import ModelWeights
from autoshard.planner.option_checker import OptionChecker
from autoshard.planner.planner import Planner
from autoshard.progress import Progress
from autoshard.report.plan import Plan
from autoshard.rules.analysis import GraphAnalysis
from autoshard.runtime.checks.call_check import AgreedCall, refuse_doubts
from autoshard.runtime.checks.shared_inputs import SharedInputCheck
from autoshard.runtime.dynamic_shapes import ShapeHistory, ShapePattern, reporting_unsupported_sizes
from autoshard.runtime.program import Program, ProgramCache, TensorAttributes
from autoshard.runtime.size_ranges import SizeRanges, describe_graph
from autoshard.runtime.step_builder import PlanOutcome, StepBuilder
from autoshard.runtime.warnings import BuildWarnings

FIXES_A_SIZE = "it turns a size that changes into a Python number, as int() or a loop over it does"


class ProgramBuilder:
    """Traces the model, and puts the programs into the cache. All ranks call each method together."""

    def __init__(
        self,
        weights: ModelWeights,
        check_options: OptionChecker,
        cache: ProgramCache,
        step_builder: StepBuilder,
        shared_inputs: SharedInputCheck,
        attributes: TensorAttributes,
        build_warnings: BuildWarnings,
    ) -> None:
        self.plan: Plan | None = None  # the first for training in the present layouts, or the first of all
        self.traces = 0  # that became programs
        self._weights, self._comm, self._check_options = weights, weights.comm, check_options
        self._options, self._cache, self._step_builder = check_options({}), cache, step_builder
        self._shared_inputs, self._attributes, self._build_warnings = shared_inputs, attributes, build_warnings

    def use_options(self, check_options: OptionChecker) -> None:
        """For the programs from now on."""
        self._check_options, self._options = check_options, check_options({})

    def build(self, agreed: AgreedCall) -> Program:
        """A new program, with a step for the call's sizes."""
        history = self._cache.history(agreed.signature)
        pattern = self._comm.from_first(history.pattern_for(agreed.call, agreed.shapes))
        built = None
        if agreed.others:  # fixed sizes would be of no use
            built = self._build(agreed, pattern, history)
        elif pattern.symbols:
            with self._falling_back(history):
                built = self._build(agreed, pattern, history)
        return self._keep(agreed, history, *(built or self._build(agreed, ShapePattern(agreed.shapes), history)))

    def can_serve(self, agreed: AgreedCall) -> bool:
        """Whether a new trace may be right for the other ranks' shapes too. An earlier one may show that it is not."""
        history = self._cache.history(agreed.signature)
        for shapes in agreed.others:
            history.note(shapes)
        pattern, known = history.pattern_for(agreed.call, agreed.shapes), self._cache.programs
        tried = any(
            program.signature == agreed.signature
            and program.pattern.symbolic_shapes() == pattern.symbolic_shapes()
            and program.sizes_of(agreed.shapes) is not None
            and program.guards.unchanged()
            for program in known
        )
        matches = all(pattern.match(shapes) is not None for shapes in agreed.others)
        return all(self._comm.gather(matches and not tried))

    def extend(self, program: Program, agreed: AgreedCall) -> Program:
        """The program with a step for sizes that it has none for, or if that fails, one for these sizes alone."""
        history, planned = self._cache.history(agreed.signature), None
        if agreed.others:
            with (
                self._build_scope(program.pattern, agreed) as progress,
                size_hints(program.largest_sizes(agreed.calls) or ()),
            ):
                planned = self._step_builder.add_step(program, agreed, progress)
        elif not self._comm.from_first(history.has_given_up):
            with self._falling_back(history), self._build_scope(program.pattern, agreed) as progress:
                planned = self._step_builder.add_step(program, agreed, progress)
        if planned is None:
            return self._keep(agreed, history, *self._build(agreed, ShapePattern(agreed.shapes), history))
        self._adopt_plan(program, planned)
        self._build_warnings.about_plan(planned.plan, planned.lacks_room_to_fuse)
        return program

    @contextlib.contextmanager
    def _falling_back(self, history: ShapeHistory) -> Iterator[None]:
        """Fixed sizes may work where symbols do not, and can be split in more ways. If not, they give the error."""
        try:
            yield
        except MemoryBudgetError:
            pass
        except (UntraceableError, NotPlannableError) as error:
            logging.getLogger("autoshard").info("Sizes that change get a program each.", exc_info=error)
            history.note_failure()
            self._build_warnings.not_symbolic = str(error).splitlines()[0]

    @contextlib.contextmanager
    def _build_scope(self, pattern: ShapePattern, agreed: AgreedCall) -> Iterator[Progress]:
        grad, sizes = torch.is_grad_enabled(), pattern.match(agreed.shapes) or ()
        progress = Progress(visible=self._comm.leads)
        with torch.inference_mode(False), torch.set_grad_enabled(grad), size_hints(sizes), progress, paused_gc():
            yield progress

    def _build(
        self, agreed: AgreedCall, pattern: ShapePattern, history: ShapeHistory
    ) -> tuple[Program, PlanOutcome | None]:
        """Trace on every rank. Python values that have changed may still give the graph of an earlier program."""
        comm, call = self._comm, pattern.generalise(agreed.call, agreed.shapes)
        digest = hashlib.sha1(f"{self.traces} {agreed.text}".encode()).hexdigest()
        with self._build_scope(pattern, agreed) as progress:
            progress("trace")
            slots = comm.run_or_raise_on_all(lambda: self._attributes.slots(self._weights, self._options))
            planner = comm.run_or_raise_on_all(lambda: self._trace(slots, call, agreed.signature.whole_step), slow=True)
            if self._options.own_axes and len(set(comm.gather(planner.analysis.fingerprint))) > 1:
                raise UntraceableError("it does other things on each rank", source=forward_line(self._weights.model))
            comm.require_same(
                "the graph that they traced",
                planner.analysis.fingerprint,
                "The model, its hooks, and the mode of each submodule must not depend on the rank. A hook that keeps a "
                "tensor adds an output to the graph, so register it on all ranks.",
            )
            if pattern.symbols and (coarser := self._coarser(agreed, pattern, history, planner)) != pattern:
                return self._build(agreed, coarser, history)
            history.loops |= planner.captured.loops
            if history.note_guards(pattern, planner.captured.guards) and agreed.others:
                raise UntraceableError(FIXES_A_SIZE, source=forward_line(self._weights.model))
            refuse_doubts(comm, lambda: planner.batch_warnings)
            self._build_warnings.about_outputs(planner.notes)
            constants = agreed_constants(planner.analysis, comm, shared=not self._options.own_axes)
            ranges = self._ranges_like(agreed, pattern, planner) or SizeRanges(planner)
            program = Program(
                agreed.signature, pattern, call, slots, planner.captured, ranges, digest, constants, self._shared_inputs
            )
            planned, taken_over = None, self._weights.is_taken_over
            with size_hints(program.largest_sizes(agreed.calls) or hinted_sizes()):
                if ranges.step_for(hinted_sizes()) is None:
                    planned = self._step_builder.add_step(program, agreed, progress)
            if not taken_over:
                self._attributes.trust_buffers(self._weights)
            planner.captured.settings.freeze()  # initialisation may have set flags
        return program, planned

    def _coarser(
        self, agreed: AgreedCall, pattern: ShapePattern, history: ShapeHistory, planner: Planner
    ) -> ShapePattern:
        """The pattern in the units that the trace has shown. Sizes such as n // 16 then become plain symbols."""
        history.note_units(pattern, planner.captured.guards)
        return self._comm.from_first(history.pattern_for(agreed.call, agreed.shapes))

    @reporting_unsupported_sizes()
    def _trace(self, slots: Sequence[Slot], call: Call, whole_step: bool) -> Planner:
        options = self._options.for_call(whole_step)
        finish_warm_up()
        # A block that reached a guard could not stand for its copies, and each would be traced.
        with self._weights.guards.removed(self._weights.model):
            planner = Planner(self._weights.model, slots, call, self._comm.device, options, self._check_options)
        for tensor, message in self._weights.aliases:
            if any(slots[index].tensor is tensor for index in planner.captured.fed):
                raise AutoshardError(message)
        if not planner.captured.holds():
            raise UntraceableError("What the trace assumes of the sizes cannot be checked.")
        return planner

    def _ranges_like(self, agreed: AgreedCall, pattern: ShapePattern, planner: Planner) -> SizeRanges | None:
        shapes = pattern.symbolic_shapes()
        alike = [
            program
            for program in self._cache.with_relatives()
            if program.signature == agreed.signature and program.pattern.symbolic_shapes() == shapes
        ]
        graph = describe_graph(planner.analysis.joint) if alike else None
        found = next((program for program in alike if graph and program.ranges.graph == graph), None)
        everywhere = len(set(self._comm.gather(found and found.digest))) == 1
        return found.ranges if found and everywhere else None

    def _keep(
        self, agreed: AgreedCall, history: ShapeHistory, program: Program, planned: PlanOutcome | None
    ) -> Program:
        self.traces += 1
        history.note(agreed.shapes)
        self._cache.add(program)
        if planned is not None:
            self._adopt_plan(program, planned)
        if self._options.join_batches:  # otherwise a module that keeps changing ends up running eagerly
            self._build_warnings.about_traces(self.traces, agreed.text, self._cache.changed)
        if planned is not None:
            self._build_warnings.about_plan(planned.plan, planned.lacks_room_to_fuse)
        return program

    def _adopt_plan(self, program: Program, planned: PlanOutcome) -> None:
        if planned.moved:
            self._cache.programs, self.plan = [program], None
        if self.plan is None or _precedence(planned.plan) > _precedence(self.plan):
            self.plan = planned.plan


def _precedence(plan: Plan) -> tuple[bool, bool]:
    """Users are shown the first plan for training, and that of `forward_backward` before a plain call's."""
    return plan.training, bool(plan.decisions.stages)


def agreed_constants(analysis: GraphAnalysis, comm: MeshContext, shared: bool) -> list[Tensor]:
    """The graph's constants, and this rank's coordinates. All ranks ask together, and compare `shared` ones."""
    constants, differing = [], list[str]()
    for item in analysis.joint.inputs:
        if item.tensor is None:
            continue
        own = item.tensor.detach().to(item.value.device)
        if not shared:
            constants.append(own)
            continue
        first = own.clone(memory_format=torch.contiguous_format)
        comm.groups.broadcast(first)
        constants.append(own)
        if not (torch.equal(first, own) or torch.allclose(first, own, rtol=0, atol=0, equal_nan=True)):
            differing += [user.origin.source for user in analysis.users.get(item.value, ())[:1]]
    if places := [place for theirs in (comm.gather(differing) if constants else ()) for place in theirs]:
        raise AutoshardError(
            f"The model uses a tensor at {places[0]} that differs between ranks, and is neither an input nor a buffer. "
            "Register it as a buffer, so that all ranks get the first rank's. If each should have its own, pass it to "
            "forward, or pass join_batches=False."
        )
    return constants + [torch.tensor([place], device=comm.device) for place in comm.coordinate]
