"""AOTAutograd, fake tensors, and the switches that a trace needs. Every switch is put back afterwards."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.utils.checkpoint
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _compiling_state_context
from torch._functorch._aot_autograd import descriptors
from torch._functorch.aot_autograd import aot_export_joint_with_descriptors
from torch._subclasses import fake_tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

from autoshard._torch.deferring import MetadataTensor
from autoshard._torch.symbols import remembered_arithmetic, unguarded_pooling, whole_chunks

DATA_DEPENDENT = (
    GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)


GLOBAL_HOOKS = [
    (vars(torch.nn.modules.module), f"_global_{kind}_hooks")
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
]


def fake_mode() -> Any:
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)


def mode_of(fakes: Sequence[Tensor]) -> Any:
    return torch._guards.detect_fake_mode(fakes) or fake_mode()


def first_order_only(what: str) -> None:
    """Call this in a backward that has no derivative, which would otherwise count as zero."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"{what} cannot be differentiated twice, so it cannot be inside create_graph=True")


def assume_within(number: Any, low: int, high: int) -> None:
    """Lets the trace decide comparisons of a number that was read from a tensor, and lies strictly between the two."""
    torch._check(number > low)
    torch._check(number < high)


def share_memory(first: Tensor, second: Tensor) -> bool:
    return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, MetadataTensor) or fake_tensor.is_fake(tensor)


def made_in(mode: Any) -> list[Tensor]:
    """The fake tensors that are alive, if the collector has been paused since the mode was made."""
    kinds = (fake_tensor.FakeTensor, FunctionalTensor)
    young = [item for item in gc.get_objects(0) if type(item) in kinds]
    return [tensor for tensor in young if fake_tensor.maybe_get_fake_mode(tensor) is mode]


class Traced(NamedTuple):
    """The joint graph that AOTAutograd traced. Keys are positions among the function's inputs or outputs."""

    module: fx.GraphModule
    inputs: list[fx.Node]
    outputs: dict[int, fx.Node]
    tangents: dict[int, fx.Node]  # by output
    gradients: dict[int, fx.Node]  # by input
    updates: dict[int, fx.Node]  # by input
    zeros: list[fx.Node]  # tangents of inputs that were changed in place, which nothing sends back


class _Function(torch.nn.Module):
    """AOTAutograd exports only modules."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def trace_joint(
    function: Callable[..., Any],
    fakes: Sequence[Tensor],
    decompositions: dict[Any, Any],
    check: Callable[[fx.Graph], None],
) -> Traced:
    """`check` sees the graph first, and may raise."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(fx.traceback.preserve_node_meta())
        # Only the nodes and their fake values are read, so neither Python code nor a second copy of the shapes is made.
        stack.enter_context(_use_lazy_graph_module(True))
        stack.enter_context(mock.patch.object(proxy_tensor, "_extract_tensor_metadata", lambda tensor: None))
        stack.enter_context(torch._functorch.config.patch(backward_pass_autocast="off"))  # as in eager mode
        module = aot_export_joint_with_descriptors(
            stack, _Function(function), tuple(fakes), decompositions=decompositions
        ).graph_module
    check(module.graph)
    traced = Traced(module, [], {}, {}, {}, {}, [])
    for node in module.graph.find_nodes(op="placeholder"):
        about = node.meta["desc"]
        if isinstance(about, descriptors.PlainAOTInput):
            traced.inputs.append(node)
        elif isinstance(about, descriptors.TangentAOTInput) and isinstance(about.output, descriptors.PlainAOTOutput):
            traced.tangents[about.output.idx] = node
        elif isinstance(getattr(about, "output", None), descriptors.InputMutationAOTOutput):
            traced.zeros.append(node)
        else:
            raise NotImplementedError(f"the traced graph needs an input of the kind {about}")
    (end,) = module.graph.find_nodes(op="output")
    for about, node in zip(end.meta["desc"], end.args[0], strict=True):
        if node is None:
            continue
        if isinstance(about, descriptors.PlainAOTOutput):
            traced.outputs[about.idx] = node
        elif isinstance(about, descriptors.GradAOTOutput):
            traced.gradients[about.grad_of.idx] = node  # type: ignore[attr-defined]
        elif isinstance(about, descriptors.InputMutationAOTOutput):
            traced.updates[about.mutated_input.idx] = node  # type: ignore[attr-defined]
        else:
            raise NotImplementedError(f"the traced graph has an output of the kind {about}")
    return traced


def is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


@contextlib.contextmanager
def tracing_state(
    composites: Mapping[Any, Callable[..., Any]], checkpoint: Callable[[], contextlib.AbstractContextManager[Any]]
) -> Iterator[None]:
    """Tell libraries that they are being traced, and replace composite ops and torch's checkpointing.

    A checkpointed function runs as any other, inside `checkpoint()`, and the planner does the recomputing.
    """

    def around(*args: Any, **kwargs: Any) -> Iterator[None]:
        with checkpoint():
            yield

    def reentrant(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        with checkpoint():
            return function(*args)

    with contextlib.ExitStack() as stack:
        stack.enter_context(_compiling_state_context())
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # for functions that the model has compiled
        stack.enter_context(paused_gc())
        stack.enter_context(remembered_arithmetic())
        stack.enter_context(whole_chunks())
        stack.enter_context(unguarded_pooling())
        stack.enter_context(mock.patch.object(torch.distributions.Distribution, "_validate_args", False))
        # With oneDNN or cuDNN on, an RNN becomes one op with an opaque workspace, which cannot be sharded.
        stack.callback(torch._C._set_cudnn_enabled, torch._C._get_cudnn_enabled())
        torch._C._set_cudnn_enabled(False)
        stack.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
        torch._C._set_mkldnn_enabled(False)
        stack.enter_context(torch.backends.nnpack.flags(enabled=False))  # whose choice goes by the batch's size
        stack.enter_context(mock.patch.object(logging.getLogger(fake_tensor.__name__), "disabled", True))
        for name in vars(torch.utils.checkpoint):
            if name.startswith("_checkpoint_without_reentrant_generator"):  # torch 2.14 adds one that ends in _impl
                stack.enter_context(mock.patch.object(torch.utils.checkpoint, name, around))
        stack.enter_context(mock.patch.object(torch.utils.checkpoint.CheckpointFunction, "apply", reentrant))
        keys = torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Autograd
        for op, replacement in composites.items():
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(op.py_kernels, dict.fromkeys(keys, replacement)))
            op._dispatch_cache.clear()
        op = torch.ops.aten._upsample_bicubic2d_aa_backward.default  # whose own shape function takes no symbols
        shapes = {torch._C.DispatchKey.Meta: lambda grad, output_size, size, *rest, **keywords: grad.new_empty(size)}
        stack.callback(op._dispatch_cache.clear)
        stack.enter_context(mock.patch.dict(op.py_kernels, shapes))
        op._dispatch_cache.clear()
        yield


def python_dispatcher() -> contextlib.AbstractContextManager[Any]:
    """Makes the replaced composite ops take effect outside AOTAutograd."""
    return enable_python_dispatcher()


@contextlib.contextmanager
def paused_gc() -> Iterator[None]:
    """Graph building allocates many objects that all stay alive, so the collector would only waste time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def wrapped_calls(modules: Iterable[torch.nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calling one of the modules calls `wrapper(module, call, ...)`, where `call` runs its hooks and its forward."""
    with contextlib.ExitStack() as stack:
        for module in modules:
            call = functools.partial(wrapper, module, module._compiled_call_impl or module._call_impl)
            stack.enter_context(mock.patch.object(module, "_compiled_call_impl", call))
        yield


@contextlib.contextmanager
def replaced_calls(modules: Iterable[torch.nn.Module], replacement: Callable[..., Any]) -> Iterator[None]:
    """Calling one of the modules calls `replacement(module, ...)`, and none of its hooks."""
    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(
                mock.patch.object(module, "_compiled_call_impl", functools.partial(replacement, module))
            )
        yield
