"""Finds an output projection that feeds only a cross-entropy, and replaces both by ops that work in chunks.

The ops between them must be just those that the kernels compute, in backward too. Otherwise the graph stays as it is.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from autoshard.capture.patterns.matching import PatternMismatch, require
from autoshard.graph.builder import GraphBuilder
from autoshard.graph.ir import Node, Value, is_zero, live_nodes, users_of
from autoshard.graph.joint import JointGraph
from autoshard.kernels.logits import BACKWARD, FORWARD
from autoshard.kernels.math_attention import accumulation_dtype

aten = torch.ops.aten
_LEAST_CLASSES = 32
_PRODUCTS = (aten.mm.default, aten.addmm.default)
_COPIES = (aten._to_copy.default, aten.clone.default)
_SCALINGS = (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar)


class LossHead(NamedTuple):
    """A loss head is the forward ops that lead from hidden states to the labels' log-probabilities."""

    product: Node
    chain: list[Node]  # from its result to the logits
    normalized: Value  # their log-softmax
    gather: Node


def _is_copy(node: Node) -> bool:
    source, result = node.operands[0], node.results[0]
    is_float = source.dtype.is_floating_point and result.dtype.is_floating_point and result.dtype.itemsize > 1
    return is_float and source.device == result.device


def _uncopied(value: Value) -> Value:
    while value.node is not None and value.node.target in _COPIES and _is_copy(value.node):
        value = value.node.operands[0]
    return value


def _operands(value: Value, target: Any, *rest: Any) -> list[Value]:
    """Of the op that made the value, which must be that one, with those further arguments."""
    node = _uncopied(value).node
    require(node is not None and node.target is target and not node.kwargs)
    assert node is not None
    require(node.args[len(node.operands) :] == rest)
    return node.operands


def _is_step(node: Node) -> bool:
    """Whether it scales or caps the logits, or only moves their rows."""
    if node.target in _COPIES:
        return _is_copy(node)
    if node.target in _SCALINGS:
        return type(node.args[1]) in (int, float) and bool(node.args[1])
    if node.target in (aten.reshape.default, aten.slice.Tensor, aten.slice_backward.default):
        return node.operands[0].shape[-1:] == node.results[0].shape[-1:]
    return node.target in (aten.tanh.default, aten.tanh_backward.default)


def _head(gather: Node) -> LossHead:
    source = gather.operands[0]
    require(source.ndim == 2 and gather.args[1] in (1, -1) and gather.results[0].shape == (source.shape[0], 1))
    require(type(source.shape[1]) is int and source.shape[1] >= _LEAST_CLASSES)
    shifted, log = _operands(source, aten.sub.Tensor)
    logits, most = _operands(shifted, aten.sub.Tensor)
    dims = most.node.args[1] if most.node is not None and most.node.target is aten.amax.default else None
    require(dims in ([1], [-1]) and _operands(most, aten.amax.default, dims, True) == [logits])
    (powers,) = _operands(*_operands(log, aten.log.default), aten.sum.dim_IntList, dims, True)
    require(_operands(powers, aten.exp.default) == [shifted])
    chain, node = list[Node](), logits.node
    while node is not None and _is_step(node):
        chain.insert(0, node)
        node = node.operands[0].node
    require(node is not None and node.target in _PRODUCTS and node.kwargs.keys() <= {"transposed"})
    assert node is not None
    require(not node.kwargs.get("transposed", [False])[0] and logits.dtype == accumulation_dtype(node.results[0].dtype))
    require(node.target is aten.mm.default or node.operands[0].shape == source.shape[1:])
    require(aten.tanh_backward.default not in [step.target for step in chain])
    return LossHead(node, chain, _uncopied(source), gather)


def find_loss_heads(joint: JointGraph) -> list[LossHead]:
    found = []
    for node in joint.nodes:
        if node.target is aten.gather.default and not node.backward and node.results[0].device == joint.device:
            with contextlib.suppress(PatternMismatch):
                found.append(_head(node))
    return found


def _scales(chain: Sequence[Node]) -> list[float]:
    scales = [1.0]
    for node in chain:
        if node.target in _SCALINGS:
            scales[-1] *= node.args[1] if node.target.overloadpacket is aten.mul else 1 / node.args[1]
        elif node.target in (aten.tanh.default, aten.tanh_backward.default):
            scales.append(1.0)
    return scales


def _moved(builder: GraphBuilder, chain: Sequence[Node], rows: Value) -> Value:
    """What the chain does to the logits' rows, done to those of a matrix of another width."""
    for node in chain:
        like = rows.like((*node.results[0].shape[:-1], rows.shape[-1]))
        if node.target is aten.reshape.default:
            rows = builder.reshape(rows, like.shape)
        elif node.target is aten.slice.Tensor:
            (rows,) = builder.add(node.target, (rows, *node.args[1:]), node.kwargs, [like])
        elif node.target is aten.slice_backward.default:
            (rows,) = builder.add(node.target, (rows, list(like.shape), *node.args[2:]), node.kwargs, [like])
    return rows


class _LossHeadRewrite:
    """Replaces one loss head by the ops that work in chunks. Nothing changes unless the constructor returns."""

    def __init__(self, head: LossHead, joint: JointGraph) -> None:
        self._head, self._users, self._leaving = head, users_of(joint.nodes), set(joint.results())
        self._weight_is_rows = head.product.kwargs.get("transposed", (False, False))[1]
        self._made: dict[Node, tuple[int, bool]] = {}  # which gradient each op makes, and whether transposed
        self._back: list[Node] = []
        if any(node.backward for node in joint.nodes):
            self._match_backward()
        replaced = {head.gather, *self._made}
        rest = live_nodes([node for node in joint.nodes if node not in replaced], self._leaving)
        require(head.product not in rest and not set(self._back).intersection(rest))

    def _reader(self, value: Value, target: Any) -> Node:
        """The one backward op of that kind which reads the value, or a copy of it."""
        found, stack = [], [value]
        while stack:
            for node in self._users.get(stack.pop(), ()):
                if node.target in _COPIES and _is_copy(node):
                    stack.append(node.results[0])
                elif node.target is target and node.backward:
                    found.append(node)
        require(len(found) == 1)
        return found[0]

    def _match_backward(self) -> None:
        head = self._head
        softmax = self._reader(head.normalized, aten.exp.default).results[0]
        spread = self._reader(softmax, aten.mul.Tensor).results[0]
        value = self._reader(spread, aten.sub.Tensor).results[0]
        sparse, subtracted = _operands(value, aten.sub.Tensor)
        require(subtracted is spread)
        total = _operands(spread, aten.mul.Tensor)[-1]
        dims = total.node.args[1] if total.node is not None and total.node.target is aten.sum.dim_IntList else None
        require(dims in ([1], [-1]) and _operands(total, aten.sum.dim_IntList, dims, True) == [sparse])
        self._gradient = self._at_labels(sparse)
        while len(readers := self._users.get(value, [])) == 1 and _is_step(readers[0]):
            self._back.append(readers[0])
            require(readers[0].operands[0] is value)
            value = readers[0].results[0]
        require(value.shape == head.product.results[0].shape and value.dtype == head.product.results[0].dtype)
        require(readers and value not in self._leaving)
        self._require_mirror()
        self._made = {node: self._gradient_of(node, value) for node in readers}

    def _at_labels(self, sparse: Value) -> Value:
        """The column that nll_loss's backward puts at the labels. It is zero where a label is ignored."""
        is_label, column, zero = _operands(sparse, aten.where.self)
        classes, labels = _operands(is_label, aten.eq.Tensor)
        taken, ignored = _operands(self._head.gather.operands[1], aten.masked_fill.Scalar, 0)
        require(taken is labels and classes.ndim == 1 and classes.counts_along == 0 and column.shape == labels.shape)
        require(is_zero(zero))
        require(_operands(column, aten.where.self)[:2] == [ignored, zero])
        return column

    def _require_mirror(self) -> None:
        """A hook or a custom backward could make backward's chain differ from the derivative of forward's."""
        forward, backward = self._head.chain, self._back[::-1]
        tanhs = [node.results[0] for node in forward if node.target is aten.tanh.default]
        require(tanhs == [node.operands[1] for node in backward if node.target is aten.tanh_backward.default])
        require(not {aten.tanh.default, aten.slice.Tensor}.intersection(node.target for node in backward))
        require(math.isclose(math.prod(_scales(forward)), math.prod(_scales(backward)), rel_tol=1e-12))
        require(aten.slice_backward.default not in [node.target for node in forward])
        slices = [node for node in forward if node.target is aten.slice.Tensor]
        undone = [node for node in backward if node.target is aten.slice_backward.default]
        require(len(slices) == len(undone))
        for first, second in zip(slices, undone, strict=True):
            require(first.operands[0].shape == second.results[0].shape)
            require(first.results[0].shape == second.operands[0].shape)
            require(all(first.argument(name) == second.argument(name) for name in ("dim", "start", "step")))

    def _gradient_of(self, node: Node, grad: Value) -> tuple[int, bool]:
        hidden, weight = self._head.product.operands[-2:]
        if node.target is aten.sum.dim_IntList and node.args[1] == [0] and not node.kwargs:
            return 2, False
        require(node.target is aten.mm.default)
        forms: dict[tuple[Any, ...], tuple[int, bool]] = {
            (grad, weight, False, not self._weight_is_rows): (0, False),
            (grad, hidden, True, False): (1, False),
            (hidden, grad, True, False): (1, True),
        }
        require((form := (*node.operands, *node.kwargs.get("transposed", (False, False)))) in forms)
        return forms[form]

    def apply(self, joint: JointGraph, ranks: int) -> list[Node]:
        head, builder = self._head, GraphBuilder(joint.device)
        *bias, hidden, weight = head.product.operands
        builder.origin = head.product.origin
        weight = weight if self._weight_is_rows else builder.permute(weight, [1, 0])
        given = _moved(builder, head.chain, hidden), weight, next(iter(bias), None), head.gather.operands[1]
        scales, column = _scales(head.chain), head.gather.results[0].like(dtype=accumulation_dtype(hidden.dtype))
        parts = math.gcd(weight.shape[0], ranks)
        sums, picked = builder.add(
            FORWARD, (*given, scales, parts), {}, [column.like((column.shape[0], parts)), column.like()], (0, 1)
        )
        lse = sums
        if parts > 1:
            most = builder.op(aten.amax.default, sums, [1], True)
            total = builder.op(aten.exp.default, builder.op(aten.sub.Tensor, sums, most))
            total = builder.op(aten.sum.dim_IntList, total, [1], True)
            lse = builder.op(aten.add.Tensor, builder.op(aten.log.default, total), most)
        if head.gather.results[0].dtype == column.dtype:
            builder.add(aten.sub.Tensor, (picked, lse), {}, head.gather.results)
        else:
            cast = {"dtype": head.gather.results[0].dtype}
            builder.add(aten._to_copy.default, (builder.op(aten.sub.Tensor, picked, lse),), cast, head.gather.results)
        replacements = {head.gather: builder.nodes}
        if self._made:
            builder.nodes, builder.backward = [], True
            self._backward(builder, given, lse, scales)
            replacements |= {node: [] for node in self._made} | {next(iter(self._made)): builder.nodes}
        return live_nodes([new for node in joint.nodes for new in replacements.get(node, [node])], self._leaving)

    def _backward(self, builder: GraphBuilder, given: tuple[Any, ...], lse: Value, scales: list[float]) -> None:
        hidden, weight = given[:2]
        wanted = sorted({which for which, _ in self._made.values()})
        likes = [hidden.like(), weight.like(), weight.like(weight.shape[:1])]
        column = builder.cast(self._gradient, lse.dtype)
        args = *given, lse, column, column, scales, [which in wanted for which in range(3)]
        grads = builder.add(BACKWARD, args, {}, [likes[which] for which in wanted], tuple(range(len(wanted))))
        for node, (which, transposed) in self._made.items():
            grad = grads[wanted.index(which)]
            grad = _moved(builder, self._back, grad) if which == 0 else grad
            grad = builder.permute(grad, [1, 0]) if transposed else grad
            builder.add(aten.reshape.default, (grad, list(node.results[0].shape)), {}, node.results)


def _rewrites(joint: JointGraph) -> Iterator[_LossHeadRewrite]:
    for head in find_loss_heads(joint):
        try:
            yield _LossHeadRewrite(head, joint)
        except PatternMismatch:
            continue


def has_chunks(joint: JointGraph) -> bool:
    return any(node.target is FORWARD for node in joint.nodes)


def can_chunk_logits(joint: JointGraph) -> bool:
    return any(_rewrites(joint))


def chunk_logits(joint: JointGraph, ranks: int) -> JointGraph:
    """This changes the graph. `ranks` is the mesh's size, which bounds the parts of a split vocabulary."""
    for rewrite in _rewrites(joint):
        joint.nodes = rewrite.apply(joint, ranks)
    return joint
