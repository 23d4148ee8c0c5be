"""Runs the calls of a model under join_batches=False: as one program where all ranks can, and else module by module."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autoshard._torch.stand_ins import LazyWeight
from autoshard.capture.call import show_arguments
from autoshard.capture.loss import loss_of, only_loss
from autoshard.capture.structure import flatten, unflatten
from autoshard.cut.calls import Arguments, own_microbatches
from autoshard.eager import planning
from autoshard.eager.buffers import BufferBroadcast
from autoshard.eager.bundles import Bundles
from autoshard.eager.compiled_part import PartCompiler
from autoshard.eager.exchange import Exchange
from autoshard.eager.methods import MethodCall
from autoshard.eager.parts import Parts
from autoshard.eager.passes import Passes
from autoshard.errors import AutoshardError, UntraceableError, show_bytes
from autoshard.plan.record import EagerPart
from autoshard.report.plan import Plan
from autoshard.report.words import show_time
from autoshard.runtime.engine import Engine
from autoshard.runtime.flow import FLOW
from autoshard.runtime.program import Program
from autoshard.runtime.shapes import Shapes
from autoshard.runtime.signature import Request
from autoshard.runtime.team import Subteam


class Apart:
    """It takes over the calls of the original modules too, so that code which holds those goes on working."""

    def __init__(self, engine: Engine, bundles: Bundles, exchange: Exchange) -> None:
        self._engine, self._bundles, self._exchange = engine, bundles, exchange
        self._weights, self._team, self._options = engine.weights, engine.team, engine.options
        self._model, options = engine.weights.model, engine.options
        self._sharing = Subteam(engine.team, options.own_axes)  # the ranks that get the same inputs
        self._passes = Passes(engine, bundles, exchange)
        compiler = PartCompiler(self._sharing, options, engine.tools, engine.checks)
        self.parts = Parts(bundles, self._passes, compiler, options.ignored_modules)
        self._buffers = BufferBroadcast(self._model, options.ignored_modules, self._team)
        self.plan: Plan | None = None  # of the first call that ran module by module; for training, if there was one
        self._warned: set[tuple[str, str]] = set()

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
            return self(args, kwargs)
        if not self._bundles.inside.get(module):
            return module._call_impl(*args, **kwargs)
        if torch.is_grad_enabled():
            return self.run(module, module._call_impl, args, kwargs)
        with MethodCall(type(module).__name__, weights, self._bundles, self._exchange, gathers=True).running(False):
            return module._call_impl(*args, **kwargs)

    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """For example inputs, on which nothing is run."""
        with self.parts.unrouted():
            cuts = self._options.cuts_steps and torch.is_grad_enabled()
            if cuts:
                args, kwargs = self._microbatches(args, kwargs)[0]
            request = self._engine.request(args, kwargs, cuts and not self._options.ignored_modules)
            calls, _ = self._engine.calls.compare_shapes(request)
            with self._noting_obstacles():
                if calls is not None:
                    self._engine.prepare(request, calls)
            if self._weights.layouts is None:
                self.plan = self._place()

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with self.parts.unrouted():
            request = self._engine.request(args, kwargs)
            if (program := self._program_for(request)) is not None:
                return self._engine.run(program, request)
        return self._by_modules(self._model, self._forward, request, compiles=False)

    def _program_for(self, request: Request) -> Program | None:
        engine, calls, program = self._engine, self._meet(request, whole=True), None
        with self._noting_obstacles():
            if calls is not None:
                program = engine.program_for(request, calls)
        if program is not None:
            self._buffers.after_call(torch.is_grad_enabled() and not engine.deferred.active, ran_eagerly=False)
        return program

    def _microbatches(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Arguments]:
        return self._team.run_or_raise_on_all(lambda: own_microbatches(args, kwargs, self._options.microbatches or 1))

    def forward_backward(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
        """Where no one program serves all ranks, each microbatch is a call of its own."""
        engine, microbatches = self._engine, self._microbatches(args, kwargs)
        if not self._options.ignored_modules:
            with self.parts.unrouted(), FLOW.aside():
                request = engine.request(*microbatches[0], whole_step=True)
                program = self._program_for(request)
                if program is not None and (len(microbatches) == 1 or self._can_repeat(program)):
                    given = engine.reader.flatten(args, kwargs)[1]
                    return engine.run(program, request._replace(args=args, kwargs=kwargs, given=given))  # type: ignore[no-any-return]
        self._refuse_pipeline()
        losses = []
        for number, microbatch in enumerate(microbatches, 1):
            with engine.deferred.no_sync(number < len(microbatches)):
                losses.append(loss_of(self(*microbatch)) / len(microbatches))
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

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        result = self._model._call_impl(*args, **kwargs)
        return only_loss(result) if self._options.loss_only and torch.is_grad_enabled() else result

    def run(
        self, module: nn.Module, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Call a submodule, or a method of the model that stands for its forward. All ranks must do so together."""
        with self.parts.unrouted():
            request = self._engine.request(args, kwargs)
            self._meet(request, whole=False)
        return self._by_modules(module, function, request, compiles=module is not self._model)

    def _meet(self, request: Request, whole: bool) -> list[Shapes] | None:
        """All ranks' shapes, if they are to look for one program."""
        claim = whole and not self.parts.obstacles.blocks(self._model), self._buffers.is_wanted()
        calls, claims = self._engine.calls.compare_shapes(request, claim)
        if self._weights.is_taken_over and any(wanted for _, wanted in claims):
            self._buffers.run()
        return calls if all(traceable for traceable, _ in claims) else None

    @contextlib.contextmanager
    def _noting_obstacles(self) -> Iterator[None]:
        try:
            yield
        except UntraceableError as error:
            if self._options.pipeline_ranks > 1:
                error.add_note("A pipeline cannot run any of its model eagerly. Leave out pipeline_axis for that.")
                raise
            self.parts.obstacles.note(self._model, error)

    def _place(self) -> Plan:
        """The parameters keep the layouts that they have, if a plan has given them any."""
        self._refuse_pipeline()
        weights, stored = self._weights, self._engine.layouts.stored_plan
        forms = self._bundles.forms(getattr(self._options.mixed_precision, "param_dtype", None))
        layouts = weights.layouts
        if layouts is None and stored is not None:
            shapes = {slot.name: slot.shape for slot in weights.parameters}
            planned = {name: tuple(item.shape) for name, item in stored.parameters.items()}
            if (tuple(stored.mesh_shape), planned) != (self._team.shape, shapes):
                raise AutoshardError("The plan does not fit: it has another mesh or other parameters. Plan again.")
            layouts = {name: item.layout for name, item in stored.parameters.items()}
        layouts = layouts or planning.choose_layouts(forms, self._options)
        plan = planning.plan_for(type(self._model).__name__, forms, self._bundles, layouts, self._options)
        if weights.layouts is None:
            with torch.inference_mode(False):
                self._engine.layouts.apply(plan)
            self._engine.supervisor.start_again()
        return plan

    def _by_modules(self, module: nn.Module, function: Callable[..., Any], request: Request, compiles: bool) -> Any:
        engine, passes, trains = self._engine, self._passes, torch.is_grad_enabled()
        with FLOW.aside():
            is_news = self.plan is None or not self.plan.inputs or (trains and not self.plan.training)
            plan = self._place() if is_news else None
            engine.supervisor.before_call(())
            self._buffers.after_call(trains and not engine.deferred.active, ran_eagerly=True)
            with self._drawing_alike(), passes.forward():
                self.parts.begin()
                args, kwargs = self._inputs(request)
                call = self.parts.call if compiles else self.parts.run_eagerly
                result, outputs = self._outputs(call(module, args, kwargs, function))
            engine.supervisor.after_call(trains=passes.watch(outputs) or trains)
            self._report(plan, request)
        return result

    @contextlib.contextmanager
    def _drawing_alike(self) -> Iterator[None]:
        """Ranks that share their work must get the same from eager code's random ops."""
        if not self._sharing.has_others:
            yield
            return
        seed, device = self._sharing.from_first(int(torch.randint(2**62, (), device="cpu"))), self._team.device
        with torch.random.fork_rng([] if device.type == "cpu" else [device]):
            torch.default_generator.manual_seed(seed)
            if device.type != "cpu":
                torch.get_device_module(device).manual_seed(seed)
            yield

    def _inputs(self, request: Request) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """On the mesh's device, and cast as mixed_precision says."""
        policy = self._options.mixed_precision
        dtype = policy.param_dtype if policy is not None and policy.cast_forward_inputs else None
        tensors = [_cast(tensor.to(self._team.device), dtype) for tensor in request.given]
        if all(new is old for new, old in zip(tensors, request.given, strict=True)):
            return request.args, request.kwargs
        args, kwargs = unflatten(request.signature.structure, tensors)
        return args, kwargs

    def _outputs(self, result: Any) -> tuple[Any, list[Tensor]]:
        """A weight that forward returns is copied, since it has values only during the call."""
        found: list[Tensor] = []
        structure, dtype = flatten(result, found), getattr(self._options.mixed_precision, "output_dtype", None)
        tensors = [_cast(tensor.clone() if type(tensor) is LazyWeight else tensor, dtype) for tensor in found]
        is_same = all(new is old for new, old in zip(tensors, found, strict=True))
        return result if is_same else unflatten(structure, tensors), tensors

    def _report(self, plan: Plan | None, request: Request) -> None:
        """Update the plan, and warn once of the eager parts that are new to any rank."""
        record, forms = self.parts.record, self._passes.forms
        if plan is not None:
            inputs = tuple(show_arguments(request.signature.structure, request.given)) or ("no inputs",)
            eager = self.plan.eager if self.plan else []
            plan = dataclasses.replace(plan, inputs=inputs, training=torch.is_grad_enabled(), eager=eager)
            self.plan = planning.with_record(plan, record, self._weights, forms, self._bundles, self._options)
        own = []
        if self.parts.obstacles.take_news():
            own = planning.eager_parts(self.parts.obstacles.innermost(), record, self._model, forms)
        new = {part[2:4]: part for parts in reversed(self._team.gather(own, "a call of the model")) for part in parts}
        new = {key: part for key, part in new.items() if key not in self._warned}
        if new and self.plan is not None:
            self._warned.update(new)
            self.plan.eager.extend(new.values())
            self._team.run_or_raise_on_all(lambda: self._team.warn(_warning(list(new.values()))))


class _Route:
    """Its `call` takes the place of a module's compiled call. A trace takes a method as code, and does not open it."""

    def __init__(self, apart: Apart, module: nn.Module) -> None:
        self._apart, self._module = apart, module

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._route)(args, kwargs)
        return self._route(args, kwargs)

    def _route(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self._apart.route(self._module, args, kwargs)


def _cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    return tensor.to(dtype) if dtype is not None and tensor.is_floating_point() else tensor


def _warning(parts: Sequence[EagerPart]) -> str:
    lines = [
        f"\n  {part.module or 'the outermost forward'}{f' and {part.copies - 1} like it' if part.copies > 1 else ''}, "
        f"at {part.source}: {part.reason}. It read {show_bytes(part.parameter_bytes)} of weights, and took "
        f"{show_time(part.time)} of this forward pass"
        for part in parts
    ]
    return (
        "Some of the model cannot be traced, and runs eagerly with its weights gathered for the call:"
        f"{''.join(lines)}\nThe modules around it run their own Python too, and compile what they call."
    )
