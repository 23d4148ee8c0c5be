"""Compiles one finished graph with Inductor, without Dynamo or AOTAutograd around it, and uses its random ops."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import sympy
import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from autoshard._torch.generated_code import annotating_cpp_kernels
from autoshard._torch.inductor_cache import finish_warm_up
from autoshard._torch.inductor_gather import ALL_GATHER, register_all_gather
from autoshard._torch.symbols import SymbolicSizes, example_of, unguarded_pooling
from autoshard.errors import AutoshardError

Compiled = Callable[[list[Any]], Any]  # it takes a list and empties it
# A cache wraps the function that runs Inductor in this.
# It also gets a description of the graph, and the example values of its symbols.
CacheHook = Callable[[Callable[[], Compiled], str, Sequence[int]], Compiled]

# The plan has fixed the order of ops and the memory that it takes.
_SETTINGS = {"reorder_for_locality": False, "reorder_for_peak_memory": False, "reorder_for_compute_comm_overlap": False}
_SETTINGS["fallback_random"] = False  # dropout's masks are drawn by ops that Inductor has no fallback for


class TensorType(NamedTuple):
    """An input of a graph whose sizes change."""

    shape: Sequence[sympy.Expr]
    strides: Sequence[sympy.Expr]
    dtype: torch.dtype
    device: torch.device


def _fakes(tensors: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)
    with mode:
        return mode, [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in tensors]


def annotate(module: fx.GraphModule, inputs: Sequence[Tensor]) -> None:
    """Put a fake tensor in each node's `meta["val"]`."""
    mode, fakes = _fakes(inputs)
    FakeTensorProp(module, mode).propagate_dont_convert_inputs(*fakes)


def missing_compiler(device: torch.device) -> str | None:
    """What Inductor lacks to compile for the device, if anything."""
    from torch._inductor import cpp_builder, exc
    from torch.utils._triton import has_triton

    if device.type != "cpu":
        return None if has_triton() else "Triton"
    try:
        cpp_builder.get_cpp_compiler()
    except (exc.InvalidCxxCompiler, OSError, RuntimeError):
        return "a C++ compiler"
    return None


def _leave_packing_to_aten(module: fx.GraphModule) -> None:
    """Copies into and out of buckets all differ in their offsets, so each would cost a run of the C++ compiler."""
    aten = torch.ops.aten

    def through_views(node: Any) -> Any:
        while node.target is operator.getitem or getattr(node.target, "is_view", False):
            node = node.args[0]
        return node

    for node in module.graph.nodes:
        copy = None
        if node.target is aten.clone.default and "wait_tensor" in str(through_views(node.args[0]).target):
            copy = node
        elif node.target is ALL_GATHER or getattr(node.target, "namespace", "") == "_c10d_functional":
            source = through_views(node.all_input_nodes[0])
            copy = source if source.target is aten.cat.default else None
        if copy is not None and copy.meta["val"].device.type == "cpu":
            copy.meta["should_fallback"] = True


def _realize_biases(module: fx.GraphModule) -> None:
    """Torch 2.11 cannot lower a convolution whose bias is a view of a computed tensor, as a gathered one is."""
    from torch._inductor.inductor_prims import force_stride_order

    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default):
        if (bias := node.args[2]) is not None and bias.op != "placeholder":
            with module.graph.inserting_before(node):
                realized = module.graph.call_function(force_stride_order, (bias, [1]))
            realized.meta["val"] = force_stride_order(bias.meta["val"], [1])
            node.update_arg(2, realized)


def _run_joint_passes(module: fx.GraphModule, device: torch.device) -> fx.GraphModule:
    """What `torch.compile` does before it splits a graph: it pads matrix products, folds constants and fuses draws."""
    from torch._inductor import compile_fx, config

    # Padding is chosen by timing products of random tensors, while the step's activations fill the device.
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            return compile_fx._recursive_joint_graph_passes(module, input_device=device)
        except torch.OutOfMemoryError:
            pass
        with config.patch(shape_padding=False):
            return compile_fx._recursive_joint_graph_passes(module, input_device=device)


def fake_tensor(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an example input that takes no memory."""
    with FakeTensorMode():
        return torch.empty(shape, dtype=dtype, device=device)


def _uncached(run_inductor: Callable[[], Compiled], description: str, examples: Sequence[int]) -> Compiled:
    return run_inductor()


def compile_boxed(
    module: fx.GraphModule, inputs: Sequence[Tensor], visible: int, cache_hook: CacheHook = _uncached
) -> Compiled:
    """The first `visible` outputs keep the strides that eager mode gives."""
    from torch._inductor.exc import InductorError

    try:
        return _compile(module, *_fakes(inputs), visible, _SETTINGS, cache_hook)
    except InductorError as error:
        remedy = 'Pass backend="eager" to run the same plan without it, or try a newer torch.'
        raise AutoshardError(f"Inductor could not compile a graph. {remedy} Its error was:\n{error}") from error


def compile_symbolic(
    module: fx.GraphModule,
    types: Sequence[TensorType],
    examples: Mapping[sympy.Symbol, int],
    visible: int,
    cache_hook: CacheHook,
    long_sums: bool = False,
) -> tuple[Compiled, list[sympy.Basic]]:
    """As `compile_boxed`, for a module that takes the symbols' values after its tensors. Also returns the guards.

    With `long_sums`, each sum over a size that changes is compiled as a long one, whatever the example's length.
    """
    mode, _ = _fakes(())
    sizes = SymbolicSizes(mode, examples)
    with mode:
        fakes = [
            torch.empty_strided([*map(sizes.number, shape)], [*map(sizes.number, strides)], dtype=dtype, device=device)
            for shape, strides, dtype, device in types
        ]
    # Or a loop that is short in the example would run on one thread at every size.
    settings = _SETTINGS | {"cpp.dynamic_threads": True} if torch.get_num_threads() > 1 else _SETTINGS
    with unguarded_pooling():
        compiled = _compile(module, mode, [*fakes, *sizes.numbers.values()], visible, settings, cache_hook, long_sums)
    return compiled, sizes.guards()


def _all_sums_long() -> contextlib.AbstractContextManager[Any]:
    """On a CPU, Inductor adds up over 4,096 floats pairwise, and so compiles again when any sum passes that length."""
    from torch._inductor.codegen.cpp import CppKernel

    decide = CppKernel.need_use_acc_helper

    def is_long(kernel: Any, reduction: str, dtype: torch.dtype, *rest: Any, **keywords: Any) -> bool:
        lengths = kernel.call_ranges[kernel.reduction_depth :]
        changes = reduction == "sum" and dtype == torch.float32 and bool(sympy.Mul(*lengths).free_symbols)
        return changes or decide(kernel, reduction, dtype, *rest, **keywords)

    return mock.patch.object(CppKernel, "need_use_acc_helper", is_long)


def _compile(
    module: fx.GraphModule,
    mode: Any,
    fakes: Sequence[Any],
    visible: int,
    settings: dict[str, bool],
    cache_hook: CacheHook,
    long_sums: bool = False,
) -> Compiled:
    from torch._dynamo.utils import get_metrics_context
    from torch._inductor import compile_fx, config
    from torch._inductor.decomposition import select_decomp_table
    from torch.fx.experimental.proxy_tensor import make_fx

    with torch.no_grad(), config.patch(settings), torch._guards.tracing(torch._guards.TracingContext(mode)):
        # Each node remembers which of the module's it came from, and Inductor writes that name above its kernel.
        with mode, enable_python_dispatcher(), fx.traceback.preserve_node_meta():
            traced = make_fx(fx.Interpreter(module).run, {**select_decomp_table(), **register_all_gather()})(*fakes)
        traced.graph.eliminate_dead_code()
        devices = [fake.device for fake in fakes if isinstance(fake, Tensor)]
        device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
        with compile_fx.V.set_fake_mode(mode), get_metrics_context():
            traced = _run_joint_passes(traced, device)
            _leave_packing_to_aten(traced)
            if torch.__version__ < "2.13":
                _realize_biases(traced)
            traced.recompile()
            traced.graph.find_nodes(op="output")[0].meta["user_visible_output_idxs"] = list(range(visible))
            # Inductor's own cache key leaves these out, and so would miss a change to a custom op's fake kernel.
            results = [_describe(node.meta.get("val")) for node in traced.graph.nodes]
            description = repr((traced.code, results, visible, long_sums, device))
            examples = [example_of(fake) for fake in fakes if not isinstance(fake, Tensor)]
            finish_warm_up()
            with annotating_cpp_kernels(), _all_sums_long() if long_sums else contextlib.nullcontext():
                return cache_hook(functools.partial(compile_fx.compile_fx_inner, traced, fakes), description, examples)


def _describe(example: Any) -> Any:
    if isinstance(example, Tensor):
        return tuple(example.shape), example.stride(), example.dtype
    return list(map(_describe, example)) if isinstance(example, list | tuple) else None


def add_integers(graph: fx.Graph, keys: fx.Node, index: int, size: Sequence[int], limit: int) -> fx.Node:
    """Uniform integers below `limit`, each a function of `keys[index]` and of its own position only.

    Inductor's floats are not that: from torch 2.13 on they also depend on the shape of the Triton kernel, so a backward
    that drew them again would get others.
    """
    from torch._inductor import inductor_prims

    key = graph.call_function(inductor_prims.lookup_seed, (keys, index))
    return graph.call_function(inductor_prims.randint, (0, limit, list(size), key))
