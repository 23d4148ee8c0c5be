"""Evaluates a value that depends on no input, leaving out its repeats and keeping matrices as their structure."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from autoshard.capture.masks.bands import StructuredTensor, build, compress, is_elementwise, run_on_cpu, structure
from autoshard.graph.ir import Node, Value
from autoshard.graph.joint import GraphResizer
from autoshard.graph.sizes import concrete
from autoshard.kernels.seeded import is_random

aten = torch.ops.aten
_MOST_ELEMENTS = 2**28  # of any tensor that is built
_VIEWS = (aten.expand.default, aten.slice.Tensor, aten.select.int, aten.permute.default)


def constant_subgraph(wanted: Value) -> list[Node] | None:
    """The ops that make the value, in order, if it is a constant."""
    needed: dict[Node, None] = {}
    stack = [wanted.node]
    while stack:
        node = stack[-1]
        if node is None or not is_repeatable(node) or any(value.node is None for value in node.operands):
            return None
        if missing := [value.node for value in node.operands if value.node not in needed]:
            stack += missing
        else:
            needed[node] = None
            stack.pop()
    return list(needed)


def evaluate(needed: Sequence[Node], wanted: Value) -> StructuredTensor | None:
    """The value at the assumed sizes, if it is cheap to find. Call this with the CPU as the default device."""
    fixed = GraphResizer(concrete)
    try:
        return _forms([fixed.node(node) for node in needed]).get(fixed.value(wanted))
    except (RuntimeError, IndexError):  # an op that the CPU lacks, or that cannot take an operand without its repeats
        return None


def is_repeatable(node: Node) -> bool:
    """Whether the op gives here what it will give in a step. Strides here are not those of a step."""
    is_torchs = getattr(node.target, "namespace", "") == "aten"
    return is_torchs and not is_random(node) and "as_strided" not in str(node.target)


def _forms(needed: Sequence[Node]) -> dict[Value, StructuredTensor]:
    """The nodes' results, up to the first that is too large."""
    forms: dict[Value, StructuredTensor] = {}
    for node in needed:
        operands = [forms[value] for value in node.operands]
        if (form := structure(node, operands)) is not None:
            forms[node.results[0]] = form
            continue
        tensors = []
        for value, operand in zip(node.operands, operands, strict=True):
            if not isinstance(operand, Tensor) and math.prod(value.shape[-2:]) > _MOST_ELEMENTS:
                return forms
            tensors.append(build(operand, value.shape).to(value.dtype).expand(value.shape))
        if (made := _run(node, tensors)) is None:
            return forms
        for value, tensor in zip(node.results, made, strict=False):
            forms[value] = tensor.expand(value.shape)
    return forms


def _run(node: Node, operands: list[Tensor]) -> Sequence[Tensor] | None:
    """Results that broadcast to the node's own, unless they are too large."""
    result = node.results[0]
    if node.target is aten.full.default:
        return [torch.full((), node.args[1], dtype=result.dtype)]
    elements = max(value.numel for value in (*node.operands, *node.results))
    if node.target in _VIEWS or (node.target is aten.reshape.default and _sizes(result) == _sizes(node.operands[0])):
        elements = 0
    elif is_elementwise(node):
        operands = [compress(operand) for operand in operands]
        elements = torch.broadcast_shapes(*(operand.shape for operand in operands)).numel()
    elif node.target in (aten.cat.default, aten.cumsum.default) and all(t.ndim == result.ndim > 0 for t in operands):
        for dim in range(result.ndim):
            repeated = result.shape[dim] > 1 and all(compress(t).shape[dim] == 1 for t in operands)
            if repeated and dim != node.argument("dim") % result.ndim:
                operands, elements = [t.narrow(dim, 0, 1) for t in operands], elements // result.shape[dim]
    elif node.target is aten.index.Tensor and _picks_elements(node):
        source = compress(operands[0])
        indices = [compress(i if size > 1 else i * 0) for i, size in zip(operands[1:], source.shape, strict=True)]
        operands, elements = [source, *indices], torch.broadcast_shapes(*(i.shape for i in indices)).numel()
    if "transposed" in node.kwargs or elements > _MOST_ELEMENTS:
        return None
    made = run_on_cpu(node, operands)
    return [made] if node.slots is None else made


def _sizes(value: Value) -> list[int]:
    return [size for size in value.shape if size != 1]


def _picks_elements(node: Node) -> bool:
    """Whether an index op has a tensor of integers for every dimension."""
    source, *indices = node.operands
    return len(indices) == source.ndim and all(index.dtype == torch.int64 for index in indices)
