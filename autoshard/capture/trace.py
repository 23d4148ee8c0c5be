"""Runs the model on fake tensors."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import sympy
import torch
from torch import Tensor, fx, nn

from autoshard._torch import tracing
from autoshard._torch.flex import flex_replaced
from autoshard._torch.inspection import OutputSources, is_recording, memory_order, related_outputs, writes_to
from autoshard._torch.overrides import whole_tensors
from autoshard._torch.stand_ins import LazyWeight
from autoshard.capture.batch import rows_layout
from autoshard.capture.blocks.calls import BlockCalls
from autoshard.capture.blocks.select import BlockSelection, choose_blocks
from autoshard.capture.blocks.template import python_random_state, set_python_random_state
from autoshard.capture.call import Argument, Call
from autoshard.capture.convert import GraphConverter
from autoshard.capture.guards.backward_reads import BackwardReads
from autoshard.capture.guards.forward_run import ForwardRun
from autoshard.capture.guards.guard_set import GuardSet
from autoshard.capture.guards.hooks import forward_line, watched_hooks
from autoshard.capture.guards.reads import refuse_change
from autoshard.capture.guards.side_effects import SideEffects, invalidate_escaped, take_back_late
from autoshard.capture.ignored import IgnoredModules
from autoshard.capture.loops.lowering import check_batch_passes, lower_loops
from autoshard.capture.loss import ReturnsLogits, loss_of, only_loss
from autoshard.capture.masks.dropping import DroppedMask, simplify_masks
from autoshard.capture.masks.order import settled_order
from autoshard.capture.masks.programs import carry_masks_as_programs
from autoshard.capture.moe.rewrite import fuse_experts
from autoshard.capture.patterns.composites import CELLS, COMPOSITES
from autoshard.capture.patterns.cross_entropy import chunk_logits
from autoshard.capture.patterns.grouped_query import keep_grouped
from autoshard.capture.patterns.substitutes import flex_attention
from autoshard.capture.provenance import OpWatcher, at_user_line, collective_behind, collective_name, origin_of, refusal
from autoshard.capture.size_builtins import SizeBuiltins
from autoshard.capture.state import Slot, needs_gradient
from autoshard.capture.symbolic import SizeSymbols
from autoshard.capture.tree import flatten, unflatten, without
from autoshard.errors import RUN_EAGERLY, AutoshardError, UntraceableError
from autoshard.graph.ir import Node, Origin, Value, live_nodes
from autoshard.graph.joint import Input, JointGraph, Output
from autoshard.graph.layout import replicated
from autoshard.graph.sizes import Shape, all_hold
from autoshard.kernels.seeded import is_random
from autoshard.options import Options
from autoshard.rules import decompositions


def _is_kv_cache(kind: type) -> bool:
    return kind.__module__.startswith("transformers.") and "Cache" in kind.__name__


class TraceResult(NamedTuple):
    """Holds a traced joint graph, with the guards under which it is valid and the side effects to repeat."""

    joint: JointGraph
    settings: GuardSet
    effects: SideEffects
    fed: list[int]  # the slots other than parameters that the graph reads or changes
    read: list[int]  # the arguments that it reads
    guards: list[sympy.Basic]  # what the graph takes for granted of the symbols, besides that each is at least 2
    masks: list[DroppedMask]
    memory_orders: list[tuple[int, ...]]  # of the outputs, as eager mode leaves them
    loops: bool  # whether forward goes through a symbolic size in chunks
    relations: list[OutputSources]
    probed: set[str]  # the attributes that forward has looked for on tensors, and not found

    def holds(self) -> bool:
        """Whether the graph is right at the sizes now assumed."""
        return all_hold(self.guards) and all(mask.holds() for mask in self.masks)


class Tracer:
    """Traces the model as a function of flat tensors: its slots, the call's arguments, then what tracing needs."""

    def __init__(
        self, model: nn.Module, slots: Sequence[Slot], call: Call, device: torch.device, options: Options
    ) -> None:
        self.model, self.slots, self.call, self.device, self._options = model, slots, call, device, options
        precision = options.mixed_precision
        self._param_dtype = getattr(precision, "param_dtype", None)
        self._input_dtype = self._param_dtype if getattr(precision, "cast_forward_inputs", False) else None
        self._output_dtype = getattr(precision, "output_dtype", None)
        self._ignored = IgnoredModules(model, options.ignored_modules, device, self._param_dtype)
        self._alone = math.prod(options.whole_mesh) == 1 and options.join_batches
        self._watcher = OpWatcher(model, self._alone, device, options.fold)
        levels = choose_blocks(model, self._ignored.names) if options.fold else BlockSelection([], [])
        self._blocks = BlockCalls(levels, slots, self._watcher, device)
        self._training = torch.is_grad_enabled()
        self._loss_only = options.loss_only and self._training
        self._builtins = SizeBuiltins()
        self._latest: ForwardRun | None = None
        self._memory_orders: list[tuple[int, ...]] = []  # of the latest run's outputs
        self._relations: list[OutputSources] = []
        self._backward: BackwardReads | None = None
        self._until_traced = contextlib.ExitStack()
        self._floats: set[float] = set()  # that the runs before the recorded one have passed to ops

    def _fakes(self, scale: Callable[[int, str], int], symbols: SizeSymbols) -> list[Tensor]:
        """`scale` gives the length of a batched dimension, from its joined length and the tensor's name."""

        def make(item: Slot | Argument, dtype: torch.dtype, requires_grad: bool) -> Tensor:
            shape = list(item.shape)
            if item.rows is not None:
                shape[item.rows.dim] = scale(shape[item.rows.dim], item.name)
            shape = symbols.to_torch(shape)
            return torch.empty(shape, dtype=dtype, device=self.device, requires_grad=requires_grad and self._training)

        fakes: list[Tensor] = []
        for slot in self.slots:
            cast = slot.kind == "parameter" and slot.tensor.is_floating_point() and self._param_dtype
            fakes.append(make(slot, cast or slot.tensor.dtype, needs_gradient(slot.tensor)))
            if slot.kind == "parameter":
                fakes[-1] = nn.Parameter(fakes[-1], fakes[-1].requires_grad)
        fakes += [make(item, item.dtype, item.requires_grad) for item in self.call.arguments]
        return fakes + self._ignored.inputs() + symbols.carrier()

    def _run(self, *flat: Tensor) -> tuple[Tensor, ...]:
        end = len(self.slots) + len(self.call.arguments)
        state, given = flat[: len(self.slots)], flat[len(self.slots) : end]
        given = tuple(_cast(t.clone() if t.requires_grad else t, self._input_dtype) for t in given)
        self._watcher.start({id(slot.tensor): tensor for slot, tensor in zip(self.slots, state, strict=True)})
        run = self._latest = ForwardRun(self.model, self.slots, state, self.call, given)
        writes = [writes_to(tensor) for tensor in given if tensor.requires_grad]
        with self._ignored.hidden(flat[end : end + self._ignored.links]), self._blocks.intercepted(run.reads):
            result = run.forward(self._watcher)
        if not self._options.join_batches and writes != [writes_to(t) for t in given if t.requires_grad]:
            raise UntraceableError("it changes an input in place that needs a gradient")
        if self._training and not self._options.is_part:
            found: list[Tensor] = []
            result = unflatten(without(flatten(result, found), _is_kv_cache), found)
        if self._options.whole_step:
            result = loss_of(result)
        elif self._loss_only and not self._options.is_part:
            result = only_loss(result)
        outputs = run.collect(result)
        if self._options.is_part:
            self._check_part(outputs)
        if self._options.whole_step:  # no gradient can come back for what is left on the modules
            outputs[run.returned :] = [tensor.detach() for tensor in outputs[run.returned :]]
        outputs[: run.returned] = [_cast(tensor, self._output_dtype) for tensor in outputs[: run.returned]]
        self._memory_orders = [memory_order(tensor) for tensor in outputs]
        if not is_recording():
            self._floats |= self._watcher.floats
        elif self._training:
            self._relations = related_outputs(outputs)
            backward = BackwardReads(self.model, run.reads, self._watcher.hooks, outputs)
            if backward.runs_python or self._watcher.pried:
                self._backward = backward
                self._until_traced.enter_context(backward.recording())
        # Copies keep AOTAutograd from treating outputs as aliases. They are dropped again from the graph.
        return tuple(tensor.clone() for tensor in outputs)

    def _check_part(self, outputs: Sequence[Tensor]) -> None:
        """For a submodule among eager code."""
        widths = [tensor.shape[-1] for tensor in outputs if tensor.ndim > 1]
        if self._loss_only and self._options.head_width in [width for width in widths if type(width) is int]:
            raise ReturnsLogits("It returns logits.")
        others = [tensor for key, tensor in self._watcher.real.items() if key not in self._watcher.stand_ins]
        if any(isinstance(tensor, nn.Parameter | LazyWeight) for tensor in others):
            raise UntraceableError("it uses a parameter of another module", source=forward_line(self.model))

    @contextlib.contextmanager
    def _tracing(self, scale: Callable[[int, str], int]) -> Iterator[tuple[list[Tensor], SizeSymbols]]:
        """Gives fake inputs. Afterwards no tensor that was made from them can be mistaken for a real one."""
        with (
            whole_tensors(),
            tracing.tracing_state(COMPOSITES | CELLS, self._watcher.checkpoint),
            flex_replaced(flex_attention),
        ):
            with tracing.fake_mode() as mode:
                symbols = SizeSymbols(
                    mode, [slot.shape for slot in self.slots] + [item.shape for item in self.call.arguments]
                )
                fakes = self._fakes(scale, symbols)
            try:
                yield fakes, symbols
            finally:
                invalidate_escaped(tracing.made_in(mode))

    def output_shapes(self, scale: Callable[[int, str], int]) -> list[Shape] | None:
        """The shapes of the outputs for a batch of another size, or None if the model does not run on that."""
        with (
            contextlib.suppress(Exception),
            self._tracing(scale) as (fakes, symbols),
            tracing.mode_of(fakes),
            tracing.python_dispatcher(),
        ):
            return [symbols.shape(tensor) for tensor in self._run(*fakes)]
        return None

    def _check_graph(self, graph: fx.Graph) -> None:
        """For the collectives that forward's own calls did not show, such as those of a custom backward."""
        origin = Origin()
        for node in () if self._alone else graph.nodes:
            origin = origin_of(node) or origin
            for op in (node.target, *node.args[1:2]):  # an op with effects is an argument of its node
                if callable(op) and (name := collective_name(op)):
                    raise refusal(name, f"near {origin.source or origin.module}", origin.module, origin.source)

    def _explain(self, error: Exception) -> UntraceableError:
        where = self._watcher.origin_of_error(error)[:2]
        if isinstance(error, UntraceableError):
            error.module = error.module or where[0]
            return error
        if isinstance(error, AutoshardError):
            return UntraceableError(str(error), str(error).partition(". ")[0], *where)
        if name := collective_behind(error):
            return refusal(name, at_user_line(error).strip(), *where)
        if isinstance(error, tracing.DATA_DEPENDENT):
            message = (
                f"The model has data-dependent control flow{at_user_line(error)}. One graph cannot follow a branch on "
                "a tensor's values: use torch.where, or decide outside the model. A layer that is skipped at random, "
                f"as with layerdrop, needs a probability of 0. {RUN_EAGERLY}"
            )
            return UntraceableError(message, "Python reads a tensor's values", *where)
        copies = self._options.data_ranks
        remedy = f"Check that the model runs in one process on the inputs ({', '.join(self.call.parts)})."
        if copies > 1 and self.output_shapes(lambda length, name: length // copies) is not None:
            remedy = (
                f"It runs on this rank's inputs ({', '.join(self.call.parts)}), and fails once the ranks' rows are "
                f"joined, which was done for {self.call.show_joined()}. If that is wrong, say how each input lies in "
                "input_placements: Shard(dim) to join it, or Replicate() if it is the same on all ranks. Take sizes "
                "from the inputs' shapes, since the batch is larger."
            )
        cause = f"{type(error).__name__}: {error}"
        message = f"Tracing the model failed{at_user_line(error)}, with {cause}\n{remedy} {RUN_EAGERLY}"
        return UntraceableError(message, f"tracing fails with {cause.splitlines()[0]}", *where)

    def capture(self) -> TraceResult:
        """Every output is marked replicated, until the batch has been followed."""
        while True:
            try:
                return self._capture()
            except Exception as error:
                if self._builtins.must_retry:
                    continue
                if isinstance(error, ReturnsLogits) or not self._blocks.retry(error):
                    explained = self._explain(error)
                    raise explained from (error.__cause__ if isinstance(error, AutoshardError) else error)

    def _capture(self) -> TraceResult:
        draws, self._backward, self._floats = python_random_state(), None, set()
        hooks: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if not self._options.join_batches:
            hooks = watched_hooks(self.model, self._ignored.names, self._options.is_part)
        with self._tracing(lambda length, name: length) as (fakes, symbols):
            try:
                with self._builtins.installed(), hooks, self._until_traced:
                    traced = tracing.trace_joint(self._run, fakes, decompositions(), self._check_graph)
            finally:
                escaped = take_back_late(self._latest.reads) if self._latest else []
                has_drawn = draws != python_random_state()
                if has_drawn:  # eager code will draw the same again
                    set_python_random_state(draws)
            if self._builtins.must_retry:  # the model has caught the error
                raise RuntimeError
            loops = lower_loops(self._watcher.loops.rolled, symbols)
            graph = GraphConverter(traced.module, traced.zeros, symbols, self._blocks.copies, loops)
            run = self._latest
            assert run is not None
            self._check_effects(run, escaped, has_drawn)
            nodes, masks = simplify_masks(graph.nodes)
            joint = self._joint(traced, graph, nodes, run, symbols)
            _check_inputs(joint, self.slots)
            check_batch_passes(joint, loops, self._options.data_ranks)
            self._ignored.place_rows(joint, self._options.data_ranks)
            guards = symbols.guards()
        used = {value for node in joint.nodes for value in node.operands}.union(joint.results())
        fed = [
            i for i, item in enumerate(joint.inputs) if item.kind == "buffer" and (item.value in used or item.update)
        ]
        arguments = [item for item in joint.inputs if item.kind == "argument"]
        read = [index for index, item in enumerate(arguments) if item.value in used]
        guard_set = run.settings(fed, self._watcher)
        guard_set.of_backward = self._backward and self._backward.guards()
        about = self._memory_orders, self._builtins.loops, self._relations, run.reads.probed
        return TraceResult(joint, guard_set, run.effects, fed, read, guards, masks, *about)

    def _check_effects(self, run: ForwardRun, escaped: Sequence[str], has_drawn: bool) -> None:
        """Refuse what Python did in the trace, and would not do in a step."""
        source = forward_line(self.model)
        if escaped := [*escaped, *(self._backward.changed if self._backward else ())]:
            message = (
                f"A backward hook or a custom backward changes {escaped[0]}, but Python does not run in the compiled "
                "backward pass. To read an activation's gradient, pass in a tensor of zeros that requires grad, add it "
                f"to the activation, and read its grad. {RUN_EAGERLY}"
            )
            raise UntraceableError(message, f"backward changes {escaped[0]}")
        if stray := sorted(set(run.stray))[:3]:
            raise refuse_change(f"changes {', '.join(stray)}", source)
        has_drawn |= self._backward is not None and self._backward.outside.has_drawn
        for has_happened, deed in (
            (has_drawn or run.outside.has_drawn, "draws random numbers from Python's or NumPy's generator"),
            (run.outside.has_seeded, "sets the state of torch's random generator"),
            (not self._watcher.floats <= self._floats, "computes with a Python number that changes, such as the time"),
        ):
            if has_happened:
                remedy = f"Do that outside forward, and pass in a tensor. {RUN_EAGERLY}"
                message = f"forward {deed}, which a compiled step would not repeat. {remedy}"
                raise UntraceableError(message, f"it {deed}", source=source)
        if origin := self._watcher.retains:
            message = f"forward calls retain_grad at {origin.source}, which a compiled step cannot. {RUN_EAGERLY}"
            raise UntraceableError(message, "it calls retain_grad", *origin[:2])
        if self._backward and (label := self._backward.first_among(run.shared_containers())):
            message = (
                f"A hook or a custom backward reads {label}, which is made anew for each call and may change after "
                f"forward. Take the values out of it in forward. {RUN_EAGERLY}"
            )
            raise UntraceableError(message, f"its backward reads {label}, which may change", source=source)
        if not self._options.join_batches and self._backward and (label := self._backward.variable()):
            raise UntraceableError(f"its backward reads {label}, which may change after forward", source=source)

    def _joint(
        self, traced: tracing.Traced, graph: GraphConverter, nodes: list[Node], run: ForwardRun, symbols: SizeSymbols
    ) -> JointGraph:
        def optional(node: fx.Node | None) -> Value | None:
            return None if node is None else graph.value(node)

        whole = replicated(self._options.mesh)
        inputs = self._inputs([graph.value(node) for node in traced.inputs])
        for index, item in enumerate(inputs):
            item.layout, item.rows = symbols.settled((item.layout, item.rows))
            item.gradient, item.update = optional(traced.gradients.get(index)), optional(traced.updates.get(index))
        outputs = [
            Output(_uncopied(graph.value(node)), whole, optional(traced.tangents.get(index)), name=run.names[index])
            for index, node in sorted(traced.outputs.items())
        ]
        returned, left = outputs[: run.returned], outputs[run.returned :]
        for output in (*(_losses(returned) or returned), *_losses(left)):
            output.expected = output.tangent is not None
        for value, tensor in graph.constants.items():
            inputs.append(Input("constant", "a constant", value, whole, value.dtype, tensor=tensor))
        joint = JointGraph(nodes, inputs, outputs, self.device, run.structure)
        joint.nodes = live_nodes(joint.nodes, joint.results())
        used = {value for node in joint.nodes for value in node.operands}.union(joint.results())
        joint.inputs = [item for item in inputs if item.kind != "constant" or item.value in used]
        joint.nodes = keep_grouped(joint)
        carry_masks_as_programs(joint, self._options.is_part)
        fuse_experts(joint, across_own=self._options.own_ranks > 1)
        if self._loss_only:
            chunk_logits(joint, math.prod(self._options.whole_mesh))
        joint.nodes = settled_order(joint)
        for node in joint.nodes:
            if node.target is torch.ops.autoshard.attention_backward.default and is_random(node.argument("lse").node):
                joint.twins[node] = node.argument("lse").node
        return joint

    def _inputs(self, values: list[Value]) -> list[Input]:
        mesh, inputs = self._options.mesh, []
        for slot, value in zip(self.slots, values, strict=False):
            layout = rows_layout(slot.rows, mesh, self._options.batch_axes) if slot.rows else replicated(mesh)
            about = slot.tensor.dtype, needs_gradient(slot.tensor), tuple(slot.names[1:])
            inputs.append(Input(slot.kind, slot.name, value, layout, *about, slot.rows, slot.rows is not None))
        for index, (item, value) in enumerate(zip(self.call.arguments, values[len(inputs) :], strict=False)):
            inputs.append(Input("argument", f"input {index}", value, item.layout, item.dtype, item.requires_grad))
            inputs[-1].rows, inputs[-1].own_rows = item.rows, item.layout != replicated(mesh) and not item.distributed
        links = values[len(inputs) : len(inputs) + self._ignored.links]
        return inputs + [Input("link", "ignored", value, replicated(mesh), value.dtype) for value in links]


def _losses(outputs: Sequence[Output]) -> list[Output]:
    return [output for output in outputs if output.tangent is not None and output.value.numel == 1]


def _cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    return tensor.to(dtype) if dtype is not None and tensor.is_floating_point() else tensor


def _uncopied(value: Value) -> Value:
    while value.node is not None and value.node.target is torch.ops.aten.clone.default:
        value = value.node.operands[0]
    return value


def _check_inputs(joint: JointGraph, slots: Sequence[Slot]) -> None:
    """Refuse what would otherwise train with a gradient missing or out of step between ranks."""
    for item in joint.inputs:
        hidden = item.tensor is not None and (item.tensor.requires_grad or tracing.is_fake(item.tensor))
        if hidden and (user := next((node for node in joint.nodes if item.value in node.operands), None)):
            raise AutoshardError(
                f"The model uses a {item.value} tensor that needs a gradient at {user.origin.source}, but it is "
                "neither an input nor a parameter that is being sharded. Register it as an nn.Parameter or pass it to "
                "forward; if it belongs to an ignored module, use it only by calling that module."
            )
    for slot, item in zip(slots, joint.inputs, strict=False):
        if item.update is not None and item.value.dtype != item.dtype:
            raise AutoshardError(
                f"forward changes {slot.name} in place, which under mixed_precision would round its master copy. "
                "Make that change outside forward."
            )
        shares = (other for other in slots if other is not slot and tracing.share_memory(other.tensor, slot.tensor))
        if item.update is not None and slot.kind == "buffer" and (other := next(shares, None)):
            raise AutoshardError(f"forward changes {slot.name}, which shares memory with {other.name}. Clone one.")
        if slot.kind == "buffer" and item.gradient is not None and slot.tensor.is_leaf:
            raise AutoshardError(f"{slot.name} needs a gradient but is not a parameter. Make it an nn.Parameter.")
