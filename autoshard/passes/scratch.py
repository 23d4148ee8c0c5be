"""Bounds the memory that our own kernels use while they run, beside their operands and results."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from autoshard.costs.attention import able_kernels, has_varlen_kernel
from autoshard.graph.ir import Node
from autoshard.graph.joint import GraphResizer
from autoshard.graph.sizes import concrete
from autoshard.kernels import attention, ignored, mask_dispatch, mask_spans, tiled_attention
from autoshard.kernels.math_attention import accumulation_dtype, chunk_shape

_HEAD_ALIGNMENT = 8  # elements, to which heads and masks are padded for a GPU's fused kernels


def scratch_bytes(node: Node, device_type: str) -> int:
    """For an op of a rank's graph, on a mesh of that kind of device."""
    whole, stated = node.note.node, node.note.cost.scratch if node.note.cost else 0
    if whole is None or node.note.flops is None or whole.target not in _KERNELS:
        return stated
    operands = node.operands[len(node.operands) - len(whole.operands) :]  # a seed may come before them
    local = whole.copy(operands, [value.like() for value in node.results])
    return stated + _KERNELS[whole.target](GraphResizer(concrete).node(local), device_type)


def _result_bytes(node: Node, device_type: str) -> int:
    """For a kernel that makes its results, and then copies them into the strides that it promised."""
    return sum(value.nbytes for value in node.results)


def _is_learned(node: Node) -> bool:
    asked = node.target is attention.BACKWARD and node.argument("mask_grad")
    return node.argument("mask") is not None and (asked or node.argument("mask_kind") == "learned")


def _attention(node: Node, device_type: str) -> int:
    q, k, v = (node.argument(name) for name in "qkv")
    allowed = node.argument("kernels").split()
    if device_type == "cpu":
        alike = q.shape[3] == v.shape[3] and k.shape[1] == v.shape[1]
        wanted = "flash" in allowed or "math" not in allowed
        if alike and wanted and not node.argument("dropout_p") and not _is_learned(node):
            return _result_bytes(node, device_type)
    elif fused := [name for name in able_kernels(node) if name != "math"]:
        return _fused_on_gpu(node, fused)
    return _math_attention(node, device_type)


def _repeated_heads(node: Node) -> int:
    """The elements of k and v with a head for each query head, if they do not have that already."""
    q, k, v = (node.argument(name) for name in "qkv")
    return sum(t.numel // t.shape[1] * q.shape[1] for t in (k, v) if 0 < t.shape[1] != q.shape[1])


def _fused_on_gpu(node: Node, kernels: list[str]) -> int:
    q, mask, backward = node.argument("q"), node.argument("mask"), node.target is attention.BACKWARD
    keys = node.argument("k").shape[2]
    elements = 2 * q.numel if backward else 0  # the output and its gradient, in the strides that the kernel wants
    if kernels == ["efficient"]:
        elements += _repeated_heads(node) * (2 if backward else 1)
    if padding := -q.shape[3] % _HEAD_ALIGNMENT:
        heads = [value for value in (*node.operands, *node.results) if value.ndim == 4 and value is not mask]
        elements += sum(value.numel // value.shape[3] * (value.shape[3] + padding) for value in heads if value.numel)
    if mask is not None:  # cast, and then aligned or clamped
        elements += 2 * mask.shape[0] * mask.shape[1] * mask.shape[2] * (keys + _HEAD_ALIGNMENT)
    if backward and _is_learned(node):
        elements += q.shape[0] * q.shape[1] * q.shape[2] * (keys + _HEAD_ALIGNMENT)
    return elements * q.dtype.itemsize + _result_bytes(node, "cuda")


def _math_attention(node: Node, device_type: str) -> int:
    q, k, v = (node.argument(name) for name in "qkv")
    keys, width, size = k.shape[2], max(q.shape[3], v.shape[3]), accumulation_dtype(q.dtype).itemsize
    rows, heads, queries = chunk_shape(q.shape, keys, device_type)
    # A chunk holds up to three matrices of scores, and two copies each of its queries and its keys.
    chunk = rows * heads * (3 * queries * keys + 2 * (queries + keys) * width + 4 * queries)
    total = chunk * size + _repeated_heads(node) * q.dtype.itemsize
    if node.target is attention.BACKWARD:
        # Gradients are summed in the wide dtype for each query head, and then brought into their own form.
        if repeated := _repeated_heads(node):
            total += (repeated + k.numel + v.numel) * size
        elif size != q.dtype.itemsize:
            total += (k.numel + v.numel) * size
        if _is_learned(node):
            total += node.argument("mask").numel * size
    return total


def _masked_attention(node: Node, device_type: str) -> int:
    """The most that any of its ways to run takes, since the mask's values choose among them."""
    q, k, v, spans = map(node.argument, ("q", "k", "v", "spans"))
    (rows, heads, queries, _), keys, backward = spans.shape, k.shape[2], node.target is tiled_attention.BACKWARD
    widening, keys_bytes = accumulation_dtype(q.dtype).itemsize // q.dtype.itemsize, k.nbytes + v.nbytes
    is_dense = any(mask_spans.is_dense(source.shape) for source in node.argument("sources"))
    height, width = mask_spans.tile_shape(device_type)
    is_whole = is_dense or max(queries, keys) <= mask_dispatch.SHORT
    built = (rows, heads, queries, keys) if is_whole else (1, heads, min(queries, height), min(keys, width))
    kernel = _attention(tiled_attention.as_plain_attention(node, False, q.like(built)), device_type)
    # Tiles are summed or merged in the wide dtype.
    merged = widening * (q.nbytes + keys_bytes) * (widening > 1) if backward else 2 * widening * q.nbytes
    most = kernel + merged + math.prod(built) * (2 + q.dtype.itemsize if is_dense else mask_spans.BYTES_PER_ENTRY)
    if device_type == "cpu" or not has_varlen_kernel(node):
        return most
    if not backward:  # gathered operands, and their result
        return max(most, 2 * q.nbytes + keys_bytes)
    # Besides gathered operands and their gradients, the kernel holds those of k and v for each query head, and that of
    # q in the wide dtype and with padding for each sequence.
    tokens = q.shape[0] * queries
    padding = mask_dispatch.SEQUENCE_PADDING * min(tokens, mask_dispatch.most_sequences(tokens))
    held = _repeated_heads(node) * q.dtype.itemsize + widening * q.nbytes * (tokens + padding) // tokens
    return max(most, 4 * q.nbytes + (2 + widening) * keys_bytes + held)


def _ctc_loss(node: Node, device_type: str) -> int:
    """Two tables of alignments, and contiguous copies of the operands and the gradient."""
    log_probs, targets = node.operands[:2]
    steps, samples, _ = log_probs.shape
    longest = targets.shape[-1]  # of joined targets, one sample may have all
    tables = 2 * samples * steps * (2 * longest + 1) * log_probs.dtype.itemsize
    return tables + sum(value.nbytes for value in (*node.operands, *node.results))


def _dropout_mask(node: Node, device_type: str) -> int:
    """On a CPU, torch draws 32-bit integers first."""
    return node.results[0].numel * torch.int32.itemsize if device_type == "cpu" else 0


_KERNELS: dict[Any, Callable[[Node, str], int]] = {
    attention.FORWARD: _attention,
    attention.BACKWARD: _attention,
    tiled_attention.FORWARD: _masked_attention,
    tiled_attention.BACKWARD: _masked_attention,
    ignored.FORWARD: _result_bytes,
    ignored.BACKWARD: _result_bytes,
    torch.ops.autoshard.ctc_loss.default: _ctc_loss,
    torch.ops.autoshard.dropout_mask.default: _dropout_mask,
}
