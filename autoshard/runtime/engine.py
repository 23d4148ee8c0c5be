"""Runs each call of a model as one program: finds it or has it built, with all ranks in step."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoshard._torch.autograd import backward_count
from autoshard.cache.code import current_cache
from autoshard.capture.guards.hooks import forward_line
from autoshard.comm.store_channel import SEED_BITS
from autoshard.errors import AutoshardError, MemoryBudgetError, OutOfStepError, UntraceableError
from autoshard.graph.sizes import size_hints
from autoshard.params.sharded_tensor import as_whole
from autoshard.params.weights import ModelWeights
from autoshard.planner.fit.budget import can_replicate
from autoshard.planner.option_checker import OptionChecker
from autoshard.report.plan import Plan
from autoshard.runtime.builder import FIXES_A_SIZE, ProgramBuilder
from autoshard.runtime.checks.call_check import AgreedCall, CallChecks
from autoshard.runtime.checks.call_summary import CallSummary, Flag, Sizes
from autoshard.runtime.checks.shared_inputs import SharedInputCheck
from autoshard.runtime.checks.step_check import StepCheck
from autoshard.runtime.debug.source import RunningCall, current_call
from autoshard.runtime.device_share import DeviceShare
from autoshard.runtime.dynamic_shapes import Shapes
from autoshard.runtime.execute.autograd_driver import PartCall
from autoshard.runtime.execute.compiled_graph import Toolchain
from autoshard.runtime.execute.grad_accumulator import WHOLE_MODEL, GradAccumulator
from autoshard.runtime.execute.step import Step, StepContext
from autoshard.runtime.padding import Padder
from autoshard.runtime.program import Program, ProgramCache, TensorAttributes
from autoshard.runtime.relayout import LayoutPolicy
from autoshard.runtime.signature import Request, signature_of
from autoshard.runtime.size_ranges import REACH
from autoshard.runtime.step_builder import StepBuilder
from autoshard.runtime.warnings import BuildWarnings

# Under join_batches=False, the traces after which a module runs eagerly: in all, and for sizes that cannot be symbolic.
_MOST_TRACES, _MOST_FIXED = 16, 4
_REMEMBERED_SEEDS = 1024


class Proposal(NamedTuple):
    """A proposal is one rank's call, with the programs that it could run, before the ranks have agreed on one."""

    request: Request
    candidates: list[Program]
    summary: CallSummary


class Engine:
    """Joins the parts of one model's runtime: its cache of programs, their builder, and the checks between ranks.

    A submodule that is compiled among eager code has an engine too. It shares the model's accumulator, and whoever
    calls it merges the ranks' summaries.
    """

    def __init__(
        self,
        weights: ModelWeights,
        check_options: OptionChecker,
        tools: Toolchain,
        layouts: LayoutPolicy,
        accumulator: GradAccumulator,
        check_inputs: bool,
        owner: Hashable = WHOLE_MODEL,
        relatives: list[ProgramCache] | None = None,
    ) -> None:
        """`owner` is its name in the accumulator. `relatives` are the caches of modules that may share its steps."""
        self.weights, self.comm, self.options, self.checks = weights, weights.comm, check_options({}), check_inputs
        self.check_options, self.tools, self.layouts, self.accumulator = check_options, tools, layouts, accumulator
        self._owner, self._is_model = owner, owner == WHOLE_MODEL
        self.shared_inputs = shared_inputs = SharedInputCheck(self.comm, self.options)
        if self._is_model:
            self.step_check = StepCheck(weights, accumulator, shared_inputs, check_inputs)
            self.share = DeviceShare(weights, self.options)
        self._attributes, build_warnings = TensorAttributes(), BuildWarnings(self.comm)
        self.calls = CallChecks(weights, self.options, shared_inputs, self._attributes, accumulator.number)
        self.reader = self.calls.reader
        self.cache = ProgramCache(relatives)
        context = StepContext(tools, accumulator, shared_inputs, owner)
        self.step_builder = StepBuilder(self.options, self.comm, context, layouts, check_inputs)
        self.builder = ProgramBuilder(
            weights, check_options, self.cache, self.step_builder, shared_inputs, self._attributes, build_warnings
        )
        self.padder = Padder(weights.model, self.options, self.calls)
        self._first_ranks_seed: int | None = None  # for the next run, if it came with the ranks' summaries
        self._seeds: dict[int, str] = {}  # the latest, each with the digest of the program that first had it
        self._backward_count: int | None = None  # at the end of the latest call with gradients
        self.latest: Program | None = None
        # For a submodule's engine: its name in the whole model, and that model's plan.
        self.module_name = ""
        self.model_plan: Callable[[], Plan | None] | None = None
        self.while_building: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

    @property
    def plan(self) -> Plan | None:
        return self.builder.plan

    def place_provisionally(self) -> None:
        """Take the model over before there is a plan. A framework's model may be too large to be whole meanwhile."""
        tensors = [slot.tensor for slot in self.weights.parameters]
        sizes = sum(t.nbytes for t in tensors), sum(t.nbytes for t in tensors if t.requires_grad)
        is_large = not self.options.join_batches and not can_replicate(self.options, *sizes)
        room = self.options.memory_budget / 2 if self.options.offload and self.options.can_load_weights else math.inf
        self.weights.place_provisionally(*self.comm.from_first((is_large, room)))
        self._attributes.trust_buffers(self.weights)

    def request(self, args: Sequence[Any], kwargs: Mapping[str, Any], whole_step: bool = False) -> Request:
        if self.layouts.have_moved():
            self._drop_programs()
        structure, given = self.reader.flatten(args, kwargs)
        given = list(map(as_whole, given))
        parameters = self.weights.current_parameters()
        signature = signature_of(self.weights.model, self.comm.device, structure, given, parameters)
        if whole_step:
            signature = signature._replace(whole_step=True)
        elif self.options.pipeline_ranks > 1 and signature.grad:
            raise AutoshardError(
                "The backward pass of a pipeline runs together with its forward pass. Train with "
                "model.forward_backward(...), and call the model itself under torch.no_grad()."
            )
        return Request(args, kwargs, given, signature, tuple([() if t.is_nested else tuple(t.shape) for t in given]))

    def _drop_programs(self) -> None:
        self.cache.programs, self.builder.plan, self.latest = [], None, None

    def propose(self, request: Request, flags: int = 0, any_size: bool = False) -> Proposal:
        """Find the programs that this rank could run. This needs no other rank."""
        is_blocked, accumulator = flags & Flag.UNTRACEABLE.value, self.accumulator
        candidates = (
            [] if is_blocked else self.cache.candidates(request.signature, None if any_size else request.shapes)
        )
        if accumulator.weights and accumulator.has_stale_weights(self.weights.current_parameters(), self._owner):
            flags |= Flag.STALE_WEIGHTS.value
        flags |= Flag.SPLIT.value * any(program.was_split for program in candidates)
        if self._is_model:
            flags |= self.step_check.flags() | Flag.NO_SYNC.value * accumulator.active | self._memory_flags(candidates)
        return Proposal(request, candidates, self.calls.summarize(request, candidates, flags, not is_blocked))

    def _memory_flags(self, candidates: Sequence[Program]) -> int:
        """Say whether the plans have to make room for another model, or for the gradients of earlier calls."""
        flags, options = Flag.LESS_ROOM.value * self.share.has_shrunk(self.options.memory_budget), self.options
        if candidates and candidates[0].signature.grad and not options.accumulation:
            reach = REACH if any(program.pattern.symbols for program in candidates) else 1
            stored = self.plan.memory.get("parameters", 0) if self.plan else 0
            if reach * self.share.peak + stored > min(
                options.memory_budget, self.plan.memory_budget if self.plan else 0
            ):
                has_gradients = any(slot.tensor.grad is not None for slot in self.weights.parameters)
                flags |= Flag.HAS_GRADIENTS.value * has_gradients
        return flags

    def _make_room(self, summary: CallSummary) -> bool:
        """Change the options as the flags ask, on all ranks together. True if that ends the programs."""
        changes: dict[str, Any] = {"accumulation": True} if summary.any_has(Flag.HAS_GRADIENTS) else {}
        if summary.any_has(Flag.LESS_ROOM):
            changes["memory_budget"] = min(self.options.memory_budget, *self.comm.gather(self.share.budget()))
        self._change_options(**changes)
        has_symbols = any(program.pattern.symbols for program in self.cache.programs)
        if "accumulation" in changes or self.share.peak * (REACH if has_symbols else 1) > self.options.memory_budget:
            self._drop_programs()
            self.share.peak = min(self.share.peak, 1)  # until the next plan
            return True
        return False

    def use_optimizers(self, optimizers: Sequence[Any]) -> None:
        """Make the plans from now on for these optimizers."""
        self.check_options = self.check_options.changed({"optimizer": self.check_options.optimizer_cost(optimizers)})
        self.options = self.check_options({})
        self.builder.use_options(self.check_options)

    def _change_options(self, **changes: Any) -> None:
        self.options = dataclasses.replace(self.options, **changes)
        self.check_options = self.check_options.changed({}, **changes)
        self.builder.use_options(self.check_options)

    def agree(self, own: Request, flags: int = 0, **fields: Any) -> tuple[Proposal, CallSummary]:
        """Compare the ranks' calls of the whole model, and pad this rank's inputs if they are joined and too short.

        It returns the proposal, whose request is a new one after padding, and the ranks' merged summary. `flags` and
        `fields` go into this rank's summary.
        """
        joins, can_pad = self.options.join_batches, self.padder.can_pad(own)
        proposal = self.propose(own, flags, any_size=can_pad)
        if fields:
            proposal = proposal._replace(summary=proposal.summary._replace(**fields))
        meets = self.checks or can_pad or self.accumulator.weights or not joins
        summary = self._meet(proposal) if meets else proposal.summary
        if summary.any_has(Flag.LESS_ROOM | Flag.HAS_GRADIENTS) and self._make_room(summary):
            proposal = proposal._replace(candidates=[])
        shapes = summary.shapes
        if not joins or (shapes is not None and shapes[0] == shapes[1]):
            return proposal, summary
        if shapes is None or not can_pad or (arguments := self.padder.pad(own, *shapes)) is None:
            return proposal._replace(candidates=[]), summary  # so that `_build_missing` says how the calls differ
        proposal = proposal._replace(candidates=[p for p in proposal.candidates if self.padder.may_use(p, *shapes)])
        if all(program.sizes_of(shapes[1]) is None for program in proposal.candidates):
            for extreme in shapes:  # so that the sizes that differ become symbols
                self.cache.history(own.signature).note(extreme)
        return proposal._replace(request=self.request(*arguments, own.signature.whole_step)), summary

    def _meet(self, proposal: Proposal) -> CallSummary:
        """Pass the call's barrier, and return the ranks' merged summary."""
        request, candidates, summary = proposal
        likely = next((p for p in candidates if p.sizes_of(request.shapes) is not None), next(iter(candidates), None))
        seed = _next_seed() if self._shares_seed and any(program.is_random for program in candidates) else None
        try:
            merged = self.calls.meet(summary, likely, request.given, seed)
        except OutOfStepError as error:
            # If this rank has caught an error in backward, it is the others' backward passes that fail now. Were this
            # call to fail too, it would lose one batch more than they do.
            has_begun = self._backward_count is not None and backward_count() > self._backward_count + 1
            if not (has_begun and any("backward" in activity for activity in error.activities)):
                raise
            merged = self.calls.meet(summary, likely, request.given, seed)
        summary, self._first_ranks_seed = merged.value, merged.seed
        self.accumulator.is_everywhere = summary.any_has(Flag.NO_SYNC) == summary.all_have(Flag.NO_SYNC)
        if summary.any_has(Flag.STALE_WEIGHTS):
            self.accumulator.drop_weights()
        self.step_check.check_flags(summary)
        return summary

    def prepare(self, request: Request) -> None:
        """Build the program for example inputs, whose values may be anything, if one can serve all ranks."""
        (request, _, _), summary = self.agree(request)
        if summary.kind.differ:
            return
        agreed = self.calls.read(request, self.calls.distinct_shapes(request))
        if not agreed.others or self.builder.can_serve(agreed):
            program = self._build(agreed)
            self._select(program, request.shapes, program.largest_sizes(agreed.calls))

    def program_for(self, proposal: Proposal, summary: CallSummary) -> Program | None:
        """Return a program for all ranks, set to its step for their sizes. Only joined batches always get one."""
        request = proposal.request
        if summary.any_has(Flag.STALE_WEIGHTS) and not self._is_model:
            self.accumulator.drop_weights()
        program, sizes = self._choose(proposal, summary)
        if program is not None and not program.is_new:
            if self._is_model and self.checks:
                self.calls.verify(program, summary, request.given)
            if self._select(program, request.shapes, sizes):
                return program
        else:
            self.shared_inputs.forget()
        if summary.kind.differ or (program is None and summary.any_has(Flag.SPLIT)):
            return None
        with self.while_building():
            program = self._build_missing(program, request)
        for other in self.cache.programs if program is None else ():
            other.was_split |= other.signature == request.signature and bool(other.pattern.symbols)
        return program

    def _choose(self, proposal: Proposal, summary: CallSummary) -> tuple[Program | None, Sizes]:
        """The fastest program that all ranks have, and the largest values of its symbols."""
        common, shapes = dict(summary.programs), proposal.request.shapes
        for program in proposal.candidates:
            sizes = program.sizes_of(shapes) if self.options.join_batches else common.get(program.digest)
            if sizes is not None and program.digest in common:
                return program, sizes
        return None, ()

    def run(
        self,
        program: Program,
        request: Request,
        finish: Callable[[Sequence[Tensor]], Sequence[Tensor]] | None = None,
        part: PartCall | None = None,
    ) -> Any:
        """Run the program that `program_for` has just returned."""
        if self._is_model:
            self.step_check.before_call(program.shared_buffers if self.options.join_batches else ())
        if request.signature.whole_step:
            self.accumulator.settle()
        seed = self._seed() if program.step.random else 0
        self._first_ranks_seed = None
        if program.step.random:
            self._require_same_draws(program, seed)
        cache = current_cache.set(self.options.cache)
        call = current_call.set(RunningCall(self.module_name, self.model_plan or _constant(program.step.plan)))
        try:
            with size_hints(program.sizes):
                result = program.run(self.weights, self._attributes, request, seed, finish, part)
        finally:
            current_cache.reset(cache)
            current_call.reset(call)
        if self._is_model:
            self.after_forward()
        return result

    def after_forward(self) -> None:
        if self.comm.has_others and torch.is_grad_enabled():
            self._backward_count = backward_count()

    def _require_same_draws(self, program: Program, seed: int) -> None:
        """Gradient caching repeats a call with the generator restored, and relies on the same dropout."""
        if self._seeds.setdefault(seed, program.digest) != program.digest and self.step_builder.splits_differ:
            raise AutoshardError(
                "This call has an earlier one's seed, but would draw other numbers, since it had to split its random "
                "ops differently to fit the memory_budget. Pass a training batch as example_inputs."
            )
        if len(self._seeds) > _REMEMBERED_SEEDS:
            del self._seeds[next(iter(self._seeds))]

    @property
    def _shares_seed(self) -> bool:
        """Eager code around a submodule has seeded the ranks that share their work alike."""
        return self._is_model and self.comm.has_others

    def _seed(self) -> int:
        """Every rank draws, so that ranks which were seeded alike stay so."""
        seed = int(torch.randint(2**SEED_BITS, (), device="cpu"))
        if self._shares_seed:
            seed = self.comm.from_first(seed) if self._first_ranks_seed is None else self._first_ranks_seed
        place = tuple(self.comm.coordinate[axis] for axis in self.options.own_axes)
        return hash((seed, *place)) % 2**62 if place else seed

    def _select(self, program: Program, shapes: Shapes, largest: Sizes | None) -> bool:
        """Make it the latest, set to its step for the largest sizes and to this rank's own. False if it has no step."""
        step, sizes = None if largest is None else program.ranges.step_for(largest), program.sizes_of(shapes)
        if step is None or sizes is None:
            return False
        if isinstance(step, Step) and step.differentiated and self.accumulator.is_accumulating:
            with size_hints(largest or ()):
                step = step.accumulating()
        self.cache.use(program)
        if self._is_model:
            self.share.peak = max(self.share.peak, step.plan.peak_memory)
        self.latest, program.sizes, program.step = program, sizes, step
        return True

    def _build(self, agreed: AgreedCall) -> Program:
        try:
            return self.builder.build(agreed)
        except MemoryBudgetError as error:
            if not (self._is_model and self.share.may_take(error.smallest)):
                raise
            self._change_options(memory_budget=error.smallest)
        return self.builder.build(agreed)

    def _build_missing(self, program: Program | None, request: Request) -> Program | None:
        """For a call that lacks a program or a step, or is its program's first."""
        if program is None and not self.options.join_batches:
            self._refuse_endless_traces(request)
        calls = self.calls.distinct_shapes(request)
        agreed = self.calls.read(request, calls)
        if program is not None and program.is_new and not _reads_alike(program, agreed):
            self.cache.programs.remove(program)
            program = None
        if program is None and agreed.others and not self.builder.can_serve(agreed):
            self._refuse_endless_traces(request, sizes_differ=True)
            return None
        try:
            program = program or self._build(agreed)
            largest = program.largest_sizes(calls)
            if largest is not None and program.ranges.step_for(largest) is None:
                program = self.builder.extend(program, agreed)
        except AutoshardError as error:
            self.calls.note_unjoined(error, agreed)
            raise
        if program.is_new:
            self.calls.check_first(program, agreed, request.given)
            program.guards.freeze()
            program.is_new = False
        largest = program.sizes_of(request.shapes)
        if agreed.others:  # the calls are only a sample of the ranks'
            summary = self.calls.summarize(request, [] if largest is None else [program], 0, True)
            largest = dict(self.comm.merge(summary, "choosing a program").value.programs).get(program.digest)
        if self._select(program, request.shapes, largest):
            return program
        self._refuse_endless_traces(request, sizes_differ=True)
        return None

    def _refuse_endless_traces(self, request: Request, sizes_differ: bool = False) -> None:
        """Under join_batches=False, a module that would need a program for nearly every call runs eagerly instead."""
        self.comm.run_or_raise_on_all(lambda: self._require_few_traces(request, sizes_differ))

    def _require_few_traces(self, request: Request, sizes_differ: bool) -> None:
        history, model = self.cache.history(request.signature), self.weights.model
        fixed = sum(program.signature == request.signature for program in self.cache.programs)
        if history.fixes_a_size and (sizes_differ or fixed >= _MOST_FIXED):
            raise UntraceableError(FIXES_A_SIZE, source=forward_line(model))
        if self.builder.traces >= _MOST_TRACES or self.cache.keeps_changing:
            what = self.cache.changed or "its inputs"
            raise UntraceableError(f"each change of {what} needs a new trace", source=forward_line(model))


def _constant(plan: Plan) -> Callable[[], Plan]:
    return lambda: plan


def _next_seed() -> int:
    """What `Engine._seed` will draw. The generator is left as it is, since the call may not need a seed after all."""
    return int(torch.randint(2**SEED_BITS, (), device="cpu", generator=torch.default_generator.clone_state()))


def _reads_alike(program: Program, agreed: AgreedCall) -> bool:
    """Example inputs may have suggested another batch than the real ones do."""
    return program.call.arguments == program.pattern.generalise(agreed.call, agreed.shapes).arguments
