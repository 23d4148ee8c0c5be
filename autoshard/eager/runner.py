"""What a call needs under join_batches=False: the checks that DDP makes, and a fallback to eager parts."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autoshard._torch.overrides import local_shards, whole_tensors
from autoshard._torch.stand_ins import LazyWeight, Placeholder
from autoshard.capture.loss import loss_of, only_loss
from autoshard.capture.tree import flatten, unflatten
from autoshard.comm.mesh import SubmeshContext
from autoshard.comm.store_barrier import SAME_ORDER, UNHARMED
from autoshard.comm.store_channel import SEED_BITS
from autoshard.eager.alone import LoneCalls
from autoshard.eager.buffers import BufferBroadcast
from autoshard.eager.exchange import Exchange, PassSummary
from autoshard.eager.forward_backward import EagerForwardBackward
from autoshard.eager.lazy_weights import is_weights_node
from autoshard.eager.memory import ActivationMeter, EagerBudget, scale_of
from autoshard.eager.methods import MethodCall
from autoshard.eager.parts import Parts, Record
from autoshard.eager.reporting import EagerReport
from autoshard.eager.units import GatherUnits
from autoshard.errors import AutoshardError, UntraceableError
from autoshard.graph.layout import replicated
from autoshard.params.sharded_tensor import as_whole
from autoshard.partition.calls import Arguments, own_microbatches
from autoshard.report.plan import Plan
from autoshard.runtime.checks.call_summary import CallSummary, Extremes, Flag
from autoshard.runtime.checks.shared_inputs import SharedInput, SharedInputCheck
from autoshard.runtime.engine import Engine, Proposal
from autoshard.runtime.execute.autograd_driver import is_programs_node
from autoshard.runtime.program import Program
from autoshard.runtime.relayout import LayoutChooser
from autoshard.runtime.signature import Request


class PerRankRunner:
    """Runs a model whose ranks each compute on their own inputs, as under DDP.

    A call takes the first of three ways that is open. All ranks run one program together. Or, where their calls differ
    in more than sizes, each runs a program of its own for the whole model. Or the model's Python runs eagerly, and the
    largest submodules that can be traced are programs. It takes over the calls of the original modules too, so that
    code which holds those goes on working.
    """

    def __init__(self, engine: Engine, units: GatherUnits, exchange: Exchange, enter: Callable[..., Any]) -> None:
        """`enter` is the entry for a call of the whole model, and takes its `args` and `kwargs`."""
        self._engine, self._units, self._exchange, self._enter = engine, units, exchange, enter
        self._weights, self._comm, self._options = engine.weights, engine.comm, engine.options
        self._model, options = engine.weights.model, engine.options
        self._sharing = SubmeshContext(engine.comm, options.own_axes)  # the ranks that get the same inputs
        self._shared_inputs = SharedInputCheck(self._sharing, options)
        self._passes = EagerForwardBackward(engine, units, exchange)
        self._budget = EagerBudget(units, options, self._comm)
        self.parts = Parts(engine, self._sharing, units, exchange, self._passes, self._budget, lambda: self.plan)
        self._buffers = BufferBroadcast(self._model, options.ignored_modules, self._comm)
        self._report, self._alone = EagerReport(engine, units), LoneCalls(engine, self._sharing)
        self._measuring: tuple[Hashable, Record] | None = None  # a forward pass whose backward has yet to be measured
        self._served: set[int] = set()  # the units that the latest forward pass needed
        self._passes.backward_summary, self._passes.after_backward = self._backward_summary, self._after_backward

    @property
    def plan(self) -> Plan | None:
        """That of the first call that was not one program of all ranks; for training, if there was one."""
        return self._report.plan

    def take_over(self, examples: tuple[Sequence[Any], Mapping[str, Any]] | None) -> None:
        """If planning for the examples fails, the model is left as it was."""
        if examples is not None:
            self._prepare(*examples)
        self._weights.guards.joins = False
        skipped = {inner for module in self._options.ignored_modules for inner in module.modules()}
        for module in self._model.modules():
            if module not in skipped:
                vars(module)["_compiled_call_impl"] = _Route(self, module).call

    def route(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """For any call of one of the original modules."""
        weights = self._weights
        if self.parts.is_unrouted or weights.guards.gathering or weights.is_unsharded:
            return module._call_impl(*args, **kwargs)
        if self._passes.phase:
            return self.parts.call(module, args, kwargs, module._call_impl)
        if module is self._model:
            return self._enter(args, kwargs) if torch.is_grad_enabled() else self._evaluate(args, kwargs)
        if not self._units.inside.get(module):
            return module._call_impl(*args, **kwargs)
        if torch.is_grad_enabled():
            return self.run(module, module._call_impl, args, kwargs)
        with MethodCall(type(module).__name__, weights, self._units, self._exchange).running(False):
            return module._call_impl(*args, **kwargs)

    def _evaluate(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """For a call without gradients. As under DDP, whole weights need the other ranks only for the buffers."""
        if self._weights.has_shards or self._weights.offloaded.parameters:
            return self._enter(args, kwargs)
        with self.parts.unrouted():
            request = self._engine.request(args, kwargs)
            if (run := self._alone.prepare(*self._inputs(request))) is not None:
                if self._buffers.may_be_wanted():
                    self.agree(request, 0)
                    self._buffers.after_call(syncs=False, ran_eagerly=False)
                return self._outputs(run())[0]
        return self._enter(args, kwargs)

    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """For example inputs, on which nothing is run."""
        with self.parts.unrouted():
            cuts = self._options.cuts_steps and torch.is_grad_enabled()
            if cuts:
                args, kwargs = self._microbatches(args, kwargs)[0]
            with self._noting_obstacles():
                self._engine.prepare(self._engine.request(args, kwargs, cuts and not self._options.ignored_modules))
            self._place()

    def agree(self, request: Request, submodule: int | None = None) -> tuple[Proposal, CallSummary]:
        """Like `Engine.agree`, and it broadcasts the buffers. A call that numbers a `submodule` is never traced."""
        self._passes.finish_failed_backward()
        is_blocked = submodule is not None or self.parts.obstacles.blocks(self._model)
        buffers, budget, entry = self._buffers, self._budget, 2 * (submodule or 0) + torch.is_grad_enabled()
        flags = Flag.UNTRACEABLE.value * is_blocked | Flag.MEASURE.value * budget.has_unmeasured
        flags |= Flag.ONLY_TOGETHER.value * self.parts.is_only_together(self._model)
        flags |= Flag.CHANGED_BUFFERS.value * buffers.is_wanted()
        scale = max(scale_of(request.shapes), budget.measured_scale((entry, False))) if is_blocked else 0
        proposal, summary = self._engine.agree(
            request, flags, entry=Extremes.of(entry), buffers=Extremes.of(buffers.forms_hash()), scale=scale
        )
        self._units.options = self._budget.options = self._engine.options  # whose default budget may have shrunk
        if summary.entry.differ:
            raise AutoshardError(
                "The ranks are out of step: they call different submodules, or only some have gradients on. "
                f"{SAME_ORDER} {UNHARMED}"
            )
        if self._weights.is_taken_over and summary.any_has(Flag.CHANGED_BUFFERS):
            buffers.run(forms_differ=summary.buffers.differ)
        return proposal, summary

    def program_for(self, proposal: Proposal, summary: CallSummary) -> Program | None:
        """Return the program that all ranks can run together, if there is one."""
        engine, program = self._engine, None
        if not summary.any_has(Flag.UNTRACEABLE):
            with self._noting_obstacles():
                program = engine.program_for(proposal, summary)
        if program is not None:
            self.parts.latest = None
            self._buffers.after_call(torch.is_grad_enabled() and not engine.accumulator.active, ran_eagerly=False)
        return program

    def fall_back(self, request: Request, summary: CallSummary) -> Any:
        """Run a call of the whole model that no one program of all ranks can serve."""
        is_blocked = summary.any_has(Flag.UNTRACEABLE | Flag.ONLY_TOGETHER) or self.parts.obstacles.blocks(self._model)
        return self._with_exchange(self._model, self._model._call_impl, request, summary, not is_blocked)

    def _microbatches(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Arguments]:
        return self._comm.run_or_raise_on_all(lambda: own_microbatches(args, kwargs, self._options.microbatches or 1))

    def forward_backward(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
        """Where no one program serves all ranks, each microbatch is a call of its own."""
        engine, microbatches = self._engine, self._microbatches(args, kwargs)
        if not self._options.ignored_modules:
            with self.parts.unrouted():
                request = engine.request(*microbatches[0], whole_step=True)
                program = self.program_for(*self.agree(request))
                if program is not None and (len(microbatches) == 1 or self._can_repeat(program)):
                    given = engine.reader.flatten(args, kwargs)[1]
                    return engine.run(program, request._replace(args=args, kwargs=kwargs, given=given))  # type: ignore[no-any-return]
        self._refuse_pipeline()
        losses = []
        for number, microbatch in enumerate(microbatches, 1):
            with engine.accumulator.no_sync(number < len(microbatches)):
                losses.append(loss_of(self._enter(*microbatch)) / len(microbatches))
                losses[-1].backward()
        return torch.stack(losses).detach().sum(0)

    def _can_repeat(self, program: Program) -> bool:
        """Whether its graph, which hands on only what it writes into buffers, can stand for successive calls."""
        if not program.has_effects and all(index < len(program.slots) for index in program.step.updated):
            return True
        if self._options.pipeline_ranks > 1:
            raise AutoshardError(
                "forward sets an attribute or changes an input, which a pipeline cannot do for each microbatch. Write "
                "into a buffer in place and change a clone of the input, or leave out pipeline_axis."
            )
        return False

    def _refuse_pipeline(self) -> None:
        if self._options.pipeline_ranks > 1:
            raise AutoshardError(
                "A pipeline needs one graph that serves all ranks, and their calls differ in more than sizes. Pass "
                "the same kinds of inputs on all, with no size of 0 or 1 on only some, or leave out pipeline_axis."
            )

    def run(
        self, module: nn.Module, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Call a submodule, or a method of the model that stands for its forward. All ranks must do so together."""
        with self.parts.unrouted():
            request = self._engine.request(args, kwargs)
            _, summary = self.agree(request, self.parts.number_of(module))
        return self._with_exchange(module, function, request, summary, False, is_method=module is self._model)

    @contextlib.contextmanager
    def _noting_obstacles(self) -> Iterator[None]:
        try:
            yield
        except UntraceableError as error:
            if self._options.pipeline_ranks > 1:
                error.add_note("A pipeline cannot run any of its model eagerly. Leave out pipeline_axis for that.")
                raise
            self.parts.obstacles.note(self._model, error)

    def _place(self) -> None:
        """The parameters keep the layouts that they have, if a plan has given them any."""
        if self._weights.layouts is None:
            self._refuse_pipeline()
            with torch.inference_mode(False):
                self._engine.layouts.apply(self._report.first_plan(self._passes.refresh()))

    def _with_exchange(
        self,
        module: nn.Module,
        function: Callable[..., Any],
        request: Request,
        summary: CallSummary,
        is_one_program: bool,
        is_method: bool = False,
    ) -> Any:
        """Run a call that is not one program of all ranks. With `is_one_program`, each rank has one of its own."""
        engine, passes, parts, trains = self._engine, self._passes, self.parts, torch.is_grad_enabled()
        self._refuse_pipeline()
        with local_shards():
            self._place()
            engine.shared_inputs.forget()
            engine.step_check.before_call(())
            self._buffers.after_call(trains and not engine.accumulator.active, ran_eagerly=True)
            key = summary.entry.most, is_one_program
            meter = self._share_out_memory(key, request, summary, is_one_program)
            with self._drawing_alike(request), passes.forward(key, self._budget.room):
                parts.begin(meter)
                with meter.running() if meter else contextlib.nullcontext(), whole_tensors():
                    args, kwargs = self._inputs(request)
                    call = parts.call if is_one_program or module is not self._model else parts.run_eagerly
                    result = call(module, args, kwargs, function)
                    if self._options.loss_only and trains and module is self._model and not is_method:
                        result = only_loss(result)
                    result, outputs = self._outputs(result)
                ended = self._finish_forward(key, parts.record, outputs)
            passes.watch(outputs)
            if trains and isinstance(engine.layouts, LayoutChooser):
                engine.layouts.keep()
            self._report.after_forward(request, parts, passes.infos, self._budget, ended.has_news)
            engine.share.peak = max(engine.share.peak, self.plan.peak_memory if self.plan else 0)
            engine.after_forward()
        return result

    def _share_out_memory(
        self, key: Hashable, request: Request, summary: CallSummary, is_one_program: bool
    ) -> ActivationMeter | None:
        """Set the call's budget, and return a meter if its eager code is to be measured."""
        budget, scale = self._budget, summary.scale
        if not is_one_program and not summary.all_have(Flag.UNTRACEABLE):  # some rank did not know to give its own
            scale = self._comm.merge(Extremes.of(scale_of(request.shapes)), "comparing the inputs' sizes").value.most
        budget.accumulates |= summary.any_has(Flag.NO_SYNC)
        is_due = budget.begin(key, self._passes.refresh(), scale, summary.any_has(Flag.MEASURE), not is_one_program)
        return ActivationMeter(self._comm.device) if is_due else None

    def _finish_forward(self, key: Hashable, record: Record, outputs: Sequence[Tensor]) -> PassSummary:
        """A call with gradients counts as measured only once its backward pass has been."""
        measured = None
        if record.meter is not None:
            record.retained = record.meter.live
            if any(tensor.grad_fn is not None for tensor in outputs):
                record.meter.follow_backward(
                    outputs, lambda node: not (is_programs_node(node) or is_weights_node(node))
                )
                self._measuring = key, record
            else:
                measured = self.parts.measurement(record)
        ended = self._exchange.finish(PassSummary(has_news=self.parts.obstacles.has_news, measured=measured))
        self._served = set(self._exchange.served)
        if ended.measured is not None:
            self._budget.learn(key, ended.measured, self._served)
        return ended

    def _backward_summary(self) -> PassSummary:
        return PassSummary(measured=self._measuring and self.parts.measurement(self._measuring[1]))

    def _after_backward(self, ended: PassSummary) -> None:
        self.parts.calls.forget()
        measuring, self._measuring = self._measuring, None
        if measuring is not None and ended.measured is not None:
            self._budget.learn(measuring[0], ended.measured, self._served | self._exchange.served)
            self._report.after_measuring(measuring[1], self._passes.infos, self._budget, ended.measured)
            self._budget.require(ended.measured.peak, "the code that runs eagerly")

    @contextlib.contextmanager
    def _drawing_alike(self, request: Request) -> Iterator[None]:
        """Ranks that share their work must have the same inputs, and get the same from eager code's random ops."""
        if not self._sharing.has_others:
            yield
            return
        own, device = int(torch.randint(2**SEED_BITS, (), device="cpu")), self._comm.device
        shared_inputs, names = self._shared_inputs, self._engine.reader.names(request.signature.structure)
        dense = [i for i, tensor in enumerate(request.given) if tensor.layout == torch.strided and not tensor.is_nested]
        dense, axes = dense if self._engine.checks else [], shared_inputs.shared_axes(replicated(self._comm.shape))
        shared = [SharedInput(f"The input {names[index]}", axes, "") for index in dense]
        seed = shared_inputs.meet(Extremes(), "sharing a seed", shared, [request.given[i] for i in dense], own).seed
        shared_inputs.verify()
        assert seed is not None
        with torch.random.fork_rng([] if device.type == "cpu" else [device]):
            torch.default_generator.manual_seed(seed)
            if device.type != "cpu":
                torch.get_device_module(device).manual_seed(seed)
            yield

    def _inputs(self, request: Request) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """On the mesh's device, and cast as mixed_precision says."""
        policy = self._options.mixed_precision
        dtype = policy.param_dtype if policy is not None and policy.cast_forward_inputs else None
        tensors = [_cast(tensor.to(self._comm.device), dtype) for tensor in request.given]
        if all(new is old for new, old in zip(tensors, request.given, strict=True)):
            return request.args, request.kwargs
        args, kwargs = unflatten(request.signature.structure, tensors)
        return args, kwargs

    def _outputs(self, result: Any) -> tuple[Any, list[Tensor]]:
        """Weights and logits that forward returns get values of their own, since they can be read only in the call."""
        found: list[Tensor] = []
        structure, dtype = flatten(result, found), getattr(self._options.mixed_precision, "output_dtype", None)
        tensors = [_cast(_with_values(tensor), dtype) for tensor in found]
        is_same = all(new is old for new, old in zip(tensors, found, strict=True))
        return result if is_same else unflatten(structure, tensors), tensors


class _Route:
    """Sends a module's calls to the runner. A trace takes the method `call` as code, and so does not look into this."""

    def __init__(self, runner: PerRankRunner, module: nn.Module) -> None:
        self._runner, self._module = runner, module

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._route)(args, kwargs)
        return self._route(args, kwargs)

    def _route(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self._runner.route(self._module, args, kwargs)


def _with_values(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Placeholder):
        return tensor.values()
    return tensor.clone() if isinstance(tensor, LazyWeight) else as_whole(tensor)


def _cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    return tensor.to(dtype) if dtype is not None and tensor.is_floating_point() else tensor
