"""The output projection and cross-entropy, for one chunk of the vocabulary at a time, so that no whole logits exist.

Backward computes each chunk again. The logits are `hidden @ weight.T + bias` times the first of `scales`, and then for
each further one the tanh of that, times it. That covers a temperature and a soft cap.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from autoshard.kernels.math_attention import accumulation_dtype

_library = torch.library.Library("autoshard", "FRAGMENT")
_GIVEN = "Tensor hidden, Tensor weight, Tensor? bias, Tensor labels"
# Returns `parts` columns whose log-sum-exp is that of the logits, and the labels' logits. Labels are a column.
FORWARD_SCHEMA = f"({_GIVEN}, float[] scales, int parts) -> (Tensor, Tensor)"
_library.define("logit_sums" + FORWARD_SCHEMA)
# The logits' gradient is `at_label` at each row's label, less `overall` times the softmax.
_GRADIENTS = "Tensor lse, Tensor at_label, Tensor overall, float[] scales, bool[] wanted"
BACKWARD_SCHEMA = f"({_GIVEN}, {_GRADIENTS}) -> Tensor[]"
_library.define("logit_sums_backward" + BACKWARD_SCHEMA)
FORWARD, BACKWARD = torch.ops.autoshard.logit_sums.default, torch.ops.autoshard.logit_sums_backward.default
# Logits in a chunk. A CPU's stay in its cache, and a GPU's are enough to keep the products efficient.
_CPU_LOGITS, _GPU_LOGITS = 2**19, 2**27
_LEAST_WIDTH, _LEAST_CHUNKS, _ALIGNMENT = 512, 4, 8


def chunk_width(rows: int, classes: int, device_type: str) -> int:
    room = (_CPU_LOGITS if device_type == "cpu" else _GPU_LOGITS) // max(rows, 1)
    width = min(max(room, _LEAST_WIDTH), math.ceil(classes / _LEAST_CHUNKS))
    return width + -width % _ALIGNMENT


def _chunks(hidden: Tensor, weight: Tensor, labels: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each chunk's classes, the labels as columns of it, and which of them really are in it."""
    width = chunk_width(len(hidden), len(weight), hidden.device.type)
    for start in range(0, len(weight), width):
        columns = labels - start
        inside = columns.clamp(0, min(width, len(weight) - start) - 1)
        yield slice(start, start + width), inside, inside == columns


def _products(hidden: Tensor, weight: Tensor, bias: Tensor | None, classes: slice) -> Tensor:
    return linear(hidden, weight[classes], None if bias is None else bias[classes])


def _scaled(logits: Tensor, scales: Sequence[float], tanhs: list[Tensor]) -> Tensor:
    """They are widened only if they are scaled. Otherwise the caller's first op on them does that as it goes."""
    if list(scales) != [1]:
        logits = logits.to(accumulation_dtype(logits.dtype)).mul_(scales[0])
    for scale in scales[1:]:
        tanhs.append(logits.tanh_())
        logits = logits * scale
    return logits


def _powers(logits: Tensor, shift: Tensor) -> Tensor:
    """In the shift's dtype, and in place if that is the logits'."""
    return (logits.sub_(shift) if logits.dtype == shift.dtype else logits - shift).exp_()


def _chunk_sums(products: list[Tensor], columns: Tensor, scales: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Return a chunk's log-sum-exp, and its logits at those columns. This empties the list of one tensor."""
    logits = _scaled(products.pop(), scales, [])
    picked, wide = logits.gather(1, columns), accumulation_dtype(logits.dtype)
    most = logits.amax(1, keepdim=True).to(wide).clamp_(min=torch.finfo(wide).min)
    return _powers(logits, most).sum(1, keepdim=True).log_().add_(most), picked


def _chunk_gradient(
    products: list[Tensor], columns: Tensor, lse: Tensor, at_label: Tensor, overall: Tensor, scales: Sequence[float]
) -> Tensor:
    """Return the gradient of a chunk's products. This empties the list of one tensor."""
    dtype, tanhs = products[0].dtype, list[Tensor]()
    grad = _powers(_scaled(products.pop(), scales, tanhs), lse)
    entries = grad.gather(1, columns) * overall + at_label  # these cancel, so they are not rounded yet
    while tanhs:
        entries.mul_(tanhs[-1].square_().neg_().add_(1).gather(1, columns))
        grad.mul_(tanhs.pop())
    grad = torch.mul(grad, overall, out=grad if grad.dtype == dtype else torch.empty_like(grad, dtype=dtype))
    return grad.scatter_(1, columns, entries.to(dtype))


def logit_sums(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    scales: Sequence[float],
    parts: int,
    chunk_sums: Callable[..., tuple[Tensor, Tensor]] = _chunk_sums,
) -> tuple[Tensor, Tensor]:
    known = ((labels >= 0) & (labels < len(weight))).all()
    torch.ops.aten._assert_async.msg(known, "A label is outside the vocabulary, and is not ignore_index.")
    picked = hidden.new_zeros((len(hidden), 1), dtype=accumulation_dtype(hidden.dtype))
    lse = torch.full_like(picked, -torch.inf)
    for classes, columns, here in _chunks(hidden, weight, labels):
        own_lse, own_picked = chunk_sums([_products(hidden, weight, bias, classes)], columns, scales)
        lse, picked = torch.logaddexp(lse, own_lse), torch.where(here, own_picked, picked)
    return pad(lse, (0, parts - 1), value=-torch.inf), picked


def logit_sums_backward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    lse: Tensor,
    at_label: Tensor,
    overall: Tensor,
    scales: Sequence[float],
    wanted: Sequence[bool],
    chunk_gradient: Callable[..., Tensor] = _chunk_gradient,
) -> list[Tensor]:
    d_hidden = hidden.new_zeros(hidden.shape if wanted[0] else 0, dtype=lse.dtype)
    d_weight, d_bias = weight.new_empty(weight.shape if wanted[1] else 0), weight.new_empty(len(weight))
    at_label, overall = at_label * math.prod(scales), overall * -math.prod(scales)
    for classes, columns, here in _chunks(hidden, weight, labels):
        products = [_products(hidden, weight, bias, classes)]
        grad = chunk_gradient(products, columns, lse, torch.where(here, at_label, 0), overall, scales)
        if wanted[0] and d_hidden.dtype == grad.dtype:
            d_hidden.addmm_(grad, weight[classes])
        elif wanted[0]:
            d_hidden.add_(grad @ weight[classes])
        if wanted[1]:
            torch.mm(grad.T, hidden, out=d_weight[classes])
        if wanted[2]:
            torch.sum(grad, 0, out=d_bias[classes])
        del grad
    return [grad for grad, flag in zip((d_hidden.to(hidden.dtype), d_weight, d_bias), wanted, strict=True) if flag]


def forward_fake(hidden: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(
        hidden.new_empty((hidden.shape[0], width), dtype=accumulation_dtype(hidden.dtype)) for width in (rest[-1], 1)
    )


def backward_fake(hidden: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    shapes = hidden.shape, weight.shape, weight.shape[:1]
    return [hidden.new_empty(shape) for shape, flag in zip(shapes, rest[-1], strict=True) if flag]


_library.impl("logit_sums", logit_sums, "CompositeExplicitAutograd")
_library.impl("logit_sums_backward", logit_sums_backward, "CompositeExplicitAutograd")
torch.library.register_fake("autoshard::logit_sums", forward_fake, lib=_library)
torch.library.register_fake("autoshard::logit_sums_backward", backward_fake, lib=_library)
