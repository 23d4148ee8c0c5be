"""Foretells which kernels could run an attention on a GPU, where there may be none to ask. Only prices depend on it."""

from __future__ import annotations

from autoshard.costs.work import ATTENTION_KERNELS
from autoshard.graph.ir import Node
from autoshard.graph.sizes import concrete
from autoshard.kernels.mask_dispatch import SHORT
from autoshard.kernels.tiled_attention import as_plain_attention


def able_kernels(node: Node) -> tuple[str, ...]:
    """Those that take the call of our attention op or its backward, and that `sdpa_kernel` allowed if any did."""
    q, k, v, mask = (node.argument(name) for name in ("q", "k", "v", "mask"))
    half, widths = q.dtype.itemsize == 2, (q.shape[3], v.shape[3])
    aligned = not any(width * q.dtype.itemsize % 16 for width in widths)
    learned = mask is not None and node.argument("mask_kind") == "learned"
    sixteenths = (16.0 * node.argument("dropout_p")).is_integer()  # cuDNN has no finer rates
    square = q.shape[2] == k.shape[2] or not node.argument("is_causal")
    able = {
        "cudnn": half and aligned and (max(widths) <= 128 or widths == (192, 128)) and sixteenths and not learned,
        "flash": half and mask is None and widths[0] == widths[1] <= 256 and square,
        "efficient": aligned and q.dtype.itemsize <= 4,
        "math": True,
    }
    kernels = tuple(name for name in ATTENTION_KERNELS if able[name])
    return tuple(name for name in kernels if name in node.argument("kernels").split()) or kernels


def has_varlen_kernel(node: Node) -> bool:
    """Whether a GPU could run this call of attention under a boolean mask on the variable-length kernel."""
    return "flash" in able_kernels(as_plain_attention(node, causal=False))


def expected_calls(node: Node) -> str:
    """How attention under a boolean mask will run at the sizes that are assumed, in the terms of a `MaskPattern`."""
    expects, keys = node.argument("expects"), concrete(node.argument("k").shape[2])
    if expects == "causal" and 0 < node.argument("window") < keys:
        expects = "sequences"
    if expects == "sequences" and not has_varlen_kernel(node):
        expects = "tiles"
    return "dense" if expects == "tiles" and max(concrete(node.argument("q").shape[2]), keys) <= SHORT else expects


def masked_kernels(node: Node) -> tuple[str, ...]:
    """The kernels at which a call of attention under a boolean mask is priced."""
    calls = expected_calls(node)
    if calls == "sequences":
        return ("flash",)
    able = able_kernels(as_plain_attention(node, False, None if calls == "causal" else node.argument("spans")))
    return (tuple(name for name in able if name != "cudnn") or ("efficient",)) if calls == "tiles" else able
