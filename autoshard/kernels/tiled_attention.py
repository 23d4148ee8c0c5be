"""Attention under a boolean mask, on the kernels that the mask's values allow.

The op gets the mask as `mask_spans` describes it, and its spans on the host, so it never waits for the device.
`mask_dispatch` turns those into kernel calls, once for all the layers and both passes that share the mask.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autoshard._torch.attention import AttentionCall
from autoshard._torch.attention_choice import allowed_kernels, takes_sequences
from autoshard.graph.ir import Node, Value
from autoshard.kernels import attention, mask_spans, tiles, varlen_attention
from autoshard.kernels.mask_dispatch import AttentionRegion, dispatch
from autoshard.kernels.math_attention import empty_result, empty_results
from autoshard.kernels.tiles import PartCalls, Tile
from autoshard.kernels.varlen_attention import PackedCall, pack, upload

_library = torch.library.Library("autoshard", "FRAGMENT")
_MASK = "Tensor spans, Tensor[] sources, str program"
# `triangular`, `window` and `expects` are those of a `MaskPattern`, and only guide the planner.
_OPTIONS = (
    'float dropout_p, float scale, bool triangular, *, str kernels="", bool training=True, int window=0, '
    'str expects="tiles"'
)
_library.define(f"tiled_attention(Tensor q, Tensor k, Tensor v, {_MASK}, {_OPTIONS}) -> (Tensor, Tensor)")
_library.define(
    "tiled_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, "
    f"{_MASK}, {_OPTIONS}) -> Tensor[]"
)
FORWARD, BACKWARD = torch.ops.autoshard.tiled_attention.default, torch.ops.autoshard.tiled_attention_backward.default
_ALL = slice(None)
# Under this log-sum-exp all of a query's weights are zero, so it takes no part in a backward call.
_NO_WEIGHT = 1e30


def as_plain_attention(node: Node, causal: bool, mask: Value | None = None) -> Node:
    """A call of either op as one of the plain attention op, for estimates of its time and memory."""
    q, k, v, dropout_p, scale = map(node.argument, ("q", "k", "v", "dropout_p", "scale"))
    hints, results = {name: node.argument(name) for name in ("kernels", "training")}, [r.like() for r in node.results]
    if node.target is FORWARD:
        return Node(attention.FORWARD, (q, k, v, mask, dropout_p, causal, scale), hints, results)
    grad, out, lse = map(node.argument, ("grad", "out", "lse"))
    return Node(attention.BACKWARD, (grad, q, k, v, mask, out, lse, dropout_p, causal, scale, False), hints, results)


class _DeviceDispatch(NamedTuple):
    """Holds a `MaskDispatch` with its arrays on the device."""

    whole: AttentionRegion | None  # in place of `shared`, if that is one call on all queries and keys
    shared: Sequence[AttentionRegion]
    regions: Sequence[AttentionRegion]
    packed: Sequence[PackedCall]
    replaced: Tensor | None
    blank: Tensor | None
    recurs: bool


@functools.lru_cache(maxsize=16)
def _prepare(
    spans: bytes, shape: Sequence[int], rows: int, keys: int, device: torch.device, varlen: bool, dense: bool
) -> _DeviceDispatch:
    found = dispatch(np.frombuffer(spans, np.int32).reshape(shape), rows, keys, device.type, varlen, dense)
    whole, shared, queries = None, found.shared, shape[2]
    if len(shared) == 1 and (len(range(queries)[shared[0].queries]), len(range(keys)[shared[0].keys])) == (
        queries,
        keys,
    ):
        whole, shared = shared[0], ()
    packed = [pack(batch, queries, keys, device) for batch in found.batches]
    replaced, blank = (None if flags is None else upload(flags, device) for flags in (found.replaced, found.blank))
    return _DeviceDispatch(whole, shared, found.regions, packed, replaced, blank, found.recurs)


class _MaskedCall:
    """Holds what masked attention's forward and backward share: the calls, and the kernels that each may use."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, rest: Sequence[Any], hints: dict[str, Any]) -> None:
        spans, self._sources, self._program, dropout_p, scale, _ = rest
        allowed, training = hints.get("kernels") or allowed_kernels(q.device), hints.get("training", True)
        # cuDNN builds a kernel for each new shape, so it is left out where shapes depend on the mask's values.
        others = " ".join(name for name in allowed.split() if name != "cudnn") or "flash efficient"
        varlen = takes_sequences(AttentionCall(q, k, v, None, dropout_p, False, scale, others, training))
        dense = any(mask_spans.is_dense(source.shape) for source in self._sources)
        self.plan = _prepare(spans.numpy().tobytes(), spans.shape, len(q), k.shape[2], q.device, varlen, dense)
        self.calls = PartCalls(q.device, dropout_p, scale)
        self.region_hints = {"kernels": others, "training": training}
        self.shared_hints = {"kernels": allowed if self.plan.recurs else others, "training": training}

    def visible(self, region: AttentionRegion) -> Tensor | None:
        index = region.rows, _ALL, region.queries, region.keys
        return mask_spans.visible(self._sources, self._program, *index) if region.masked else None

    def tiles(self, regions: Sequence[AttentionRegion]) -> Iterator[Tile]:
        for region in regions:
            rows, queries, keys, causal, _ = region
            yield Tile((rows, _ALL, queries), (rows, _ALL, keys), causal, self.visible(region))


def _forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **hints: Any) -> tuple[Tensor, Tensor]:
    own = _MaskedCall(q, k, v, rest, hints)
    plan, calls, results = own.plan, own.calls, None
    if plan.whole:
        results = calls.forward(q, k, v, plan.whole.causal, own.visible(plan.whole), **own.shared_hints)
    if plan.shared:
        results = tiles.forward(q, k, v, own.tiles(plan.shared), calls, **own.shared_hints)
    if plan.packed:
        results = varlen_attention.forward(q, k, v, plan.packed, calls, results)
    if plan.regions or results is None:
        results = tiles.forward(q, k, v, own.tiles(plan.regions), calls, results, **own.region_hints)
    out, lse = results
    if plan.blank is not None and (plan.whole or plan.shared):
        out.masked_fill_(plan.blank.unsqueeze(-1), 0)
        lse.masked_fill_(plan.blank, 0)
    return out, lse


def _backward(*args: Any, **hints: Any) -> list[Tensor]:
    tensors, (_, q, k, v, _, lse) = args[:6], args[:6]
    own = _MaskedCall(q, k, v, args[6:], hints)
    plan, calls, grads = own.plan, own.calls, None
    kept = *tensors[:5], lse if plan.replaced is None else lse.masked_fill(plan.replaced, _NO_WEIGHT)
    if plan.whole:
        grads = calls.backward(kept, plan.whole.causal, own.visible(plan.whole), **own.shared_hints)
    if plan.shared:
        grads = tiles.backward(kept, own.tiles(plan.shared), calls, **own.shared_hints)
    if plan.packed:
        grads = varlen_attention.backward(tensors, plan.packed, calls, grads)
    if plan.regions or grads is None:
        grads = tiles.backward(tensors, own.tiles(plan.regions), calls, grads, **own.region_hints)
    return grads


def _backward_fake(*args: Any, **hints: Any) -> list[Tensor]:
    return [empty_result(tensor, tensor.shape[3]) for tensor in args[1:4]]


_library.impl("tiled_attention", _forward, "CompositeExplicitAutograd")
_library.impl("tiled_attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(
    "autoshard::tiled_attention", lambda q, k, v, *_, **hints: empty_results(q, v), lib=_library
)
torch.library.register_fake("autoshard::tiled_attention_backward", _backward_fake, lib=_library)
