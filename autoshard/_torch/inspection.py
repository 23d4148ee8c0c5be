"""Looking at the tensors and the modes of a trace in progress, without adding an op or a guard to it."""

from __future__ import annotations

import graphlib
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from autoshard._torch.attention_choice import allowed_kernels
from autoshard._torch.symbols import SYMBOLIC, example_of

unwatched = torch._C.DisableTorchFunction  # a context in which no function mode sees the calls
# The ops by which `record_function` opens and closes a profiler span.
SPAN_EDGES = (torch.ops.profiler._record_function_enter_new, torch.ops.profiler._record_function_exit)
_WRAPPERS_OWN = {"elem", "_inference_mode_base"}
# Whoever calls these hooks into autograd, or sees more of a tensor than its values and its shape.
PRYING = {
    *(torch.autograd.grad, torch.autograd.backward, Tensor.backward, Tensor.register_hook, Tensor.retain_grad),
    *(Tensor.register_post_accumulate_grad_hook, Tensor.requires_grad_, Tensor.detach_, Tensor.data_ptr),
    *(getattr(Tensor, name).__get__ for name in ("grad_fn", "grad", "is_leaf", "_base", "_version")),
    *(getattr(Tensor, name).__set__ for name in ("data", "grad", "requires_grad")),
}


def is_recording() -> bool:
    """False in the run by which AOTAutograd only learns what a function returns and changes."""
    return get_proxy_mode() is not None


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it belongs to the trace, is dense, and carries nothing of the user's."""
    if type(tensor) is FunctionalTensor:
        return vars(tensor).keys() <= _WRAPPERS_OWN and tensor.layout == torch.strided
    return type(tensor) is FakeTensor and tensor.layout == torch.strided


def spelling(number: Any) -> Hashable:
    """Equal for numbers that are equal at all sizes."""
    return number.node.expr if isinstance(number, SYMBOLIC) else number


def storage_of(tensor: Tensor) -> int:
    """The same for all views of one tensor."""
    return torch._C._storage_address(tensor.elem if type(tensor) is FunctionalTensor else tensor)  # type: ignore[attr-defined]


def writes_to(tensor: Tensor) -> Hashable:
    """Changes whenever the tensor is written to, also through `.data` or a view."""
    version = 0 if tensor.is_inference() else tensor._version
    if type(tensor) is not FunctionalTensor:
        return version
    return version, torch._functionalize_mutation_counter(tensor.elem)  # type: ignore[attr-defined]


def has_function_mode() -> bool:
    return torch._C._is_torch_function_mode_enabled()


def modes() -> Hashable:
    """Changes whenever a function mode or a dispatch mode is entered."""
    return tuple(map(id, torch.overrides._get_current_function_mode_stack())), torch._C._len_torch_dispatch_stack()


def switches(device: torch.device) -> Hashable:
    """The settings of this thread and of torch that change which ops a call makes."""
    autocast = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", device.type)]
    return (
        *(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype(), *autocast),
        *(allowed_kernels(), torch.are_deterministic_algorithms_enabled()),
        *(torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()),
    )


def parts_of(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The dicts of its attributes, parameters, buffers and children. No `__getattribute__` of its class runs."""
    state = object.__getattribute__(module, "__dict__")
    return state, state["_parameters"], state["_buffers"], state["_modules"]


def sources_of(result: Tensor, inputs: Sequence[Tensor]) -> tuple[set[int], Collection[Any]] | None:
    """The inputs to which autograd leads from the result, and the contexts of the Python functions on the way.

    None if it also leads to another tensor.
    """
    leaves = {id(tensor): index for index, tensor in enumerate(inputs)}
    edges = {(tensor.grad_fn, tensor.output_nr): index for index, tensor in enumerate(inputs) if tensor.grad_fn}
    if result.requires_grad and result.grad_fn is None:
        return None
    found, seen, stack = set(), set(), [(result.grad_fn, result.output_nr)]
    while stack:
        node, _ = edge = stack.pop()
        if edge in edges:
            found.add(edges[edge])
        elif isinstance(node, torch._C._functions.AccumulateGrad):  # type: ignore[attr-defined]
            if id(node.variable) not in leaves:
                return None
            found.add(leaves[id(node.variable)])
        elif node is not None and node not in seen:
            seen.add(node)
            stack += node.next_functions
    return found, [node for node in seen if isinstance(node, torch.autograd.function.BackwardCFunction)]


def python_nodes(results: Sequence[Tensor]) -> list[Any]:
    """The contexts of the autograd.Functions that lead to any of the results."""
    seen, stack = dict[Any, None](), [result.grad_fn for result in results]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen[node] = None
            stack += [following for following, _ in node.next_functions]
    return [node for node in seen if isinstance(node, torch.autograd.function.BackwardCFunction)]


class OutputSources(NamedTuple):
    """The outputs, by position, from which an output was computed with no other one in between."""

    position: int
    sources: tuple[int, ...]
    is_same: bool = False  # whether it is the very tensor of its one source


def note_relations(results: Sequence[Tensor], relations: Sequence[OutputSources]) -> None:
    """Tell `related_outputs` which results of one custom Function stand for tensors that are computed from others."""
    for position, sources, _ in relations:
        vars(results[position].grad_fn).setdefault("inner_sources", {})[position] = sources


def related_outputs(outputs: Sequence[Tensor]) -> list[OutputSources]:
    """An entry for each output that has sources or is one. An output's sources come before it."""
    own = {position: (t.grad_fn, t.output_nr) for position, t in enumerate(outputs) if t.grad_fn is not None}
    if len(own) < 2:
        return []
    first = {edge: position for position, edge in reversed(own.items())}
    nearest: dict[Any, frozenset[int]] = {}
    stack: list[Any] = list(first)
    while stack:
        node, number = stack[-1]
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        edges += [(node, source) for source in getattr(node, "inner_sources", {}).get(number, ())]
        inner = [edge for edge in edges if edge not in first]
        if missing := [edge for edge in inner if edge not in nearest]:
            stack += missing
        else:
            direct = frozenset(first[edge] for edge in edges if edge in first)
            nearest[stack.pop()] = direct.union(*map(nearest.__getitem__, inner))
    sources = {position: nearest[edge] for edge, position in first.items() if nearest[edge]}
    order = graphlib.TopologicalSorter(sources).static_order()
    found = [OutputSources(position, tuple(sorted(sources.get(position, ())))) for position in order]
    return found + [OutputSources(n, (first[edge],), True) for n, edge in own.items() if first[edge] != n]


def function_of(context: Any) -> type:
    """The autograd.Function that a context belongs to."""
    return context._forward_cls


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """Its dimensions, the outermost in memory first. Empty if they lie in their own order, or that is not known."""
    if tensor.layout != torch.strided:
        return ()
    strides = list(map(example_of, tensor.stride()))
    if not all(type(stride) is int and stride for stride in strides):
        return ()
    order = sorted(range(tensor.ndim), key=lambda dim: -strides[dim])
    return () if order == sorted(order) else tuple(order)


def generator_position(generator: torch.Generator) -> bytes:
    """The start of a CPU generator's state, which has its seed and its position. This also works while tracing."""
    with unwatched(), torch.utils._python_dispatch._disable_current_modes():
        return generator.get_state().numpy().tobytes()[:24]
