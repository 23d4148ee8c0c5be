"""Under Inductor on a GPU, the elementwise passes over each chunk of logits are fused. A CPU's stay in its cache."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autoshard._torch.overrides import whole_tensors
from autoshard.kernels import logits
from autoshard.kernels.math_attention import accumulation_dtype

_library = torch.library.Library("autoshard", "FRAGMENT")
_library.define("compiled_logit_sums" + logits.FORWARD_SCHEMA)
_library.define("compiled_logit_sums_backward" + logits.BACKWARD_SCHEMA)
torch.library.register_fake("autoshard::compiled_logit_sums", logits.forward_fake, lib=_library)
torch.library.register_fake("autoshard::compiled_logit_sums_backward", logits.backward_fake, lib=_library)
COMPILED_LOGITS = {
    logits.FORWARD: torch.ops.autoshard.compiled_logit_sums.default,
    logits.BACKWARD: torch.ops.autoshard.compiled_logit_sums_backward.default,
}


def _scaled(products: Tensor, scales: Sequence[float]) -> tuple[Tensor, Tensor | float]:
    """Return the logits, and their derivative without the scales."""
    scaled: Tensor = products.to(accumulation_dtype(products.dtype)) * scales[0]
    slope: Tensor | float = 1.0
    for scale in scales[1:]:
        scaled, slope = scaled.tanh() * scale, slope * (1 - scaled.tanh().square())
    return scaled, slope


def _sums(products: Tensor, columns: Tensor, scales: Sequence[float]) -> tuple[Tensor, Tensor]:
    return _scaled(products, scales)[0].logsumexp(1, keepdim=True), _scaled(products.gather(1, columns), scales)[0]


def _gradient(
    products: Tensor, columns: Tensor, lse: Tensor, at_label: Tensor, overall: Tensor, scales: Sequence[float]
) -> Tensor:
    scaled, slope = _scaled(products, scales)
    is_label = torch.arange(products.shape[1], device=products.device) == columns
    return products.copy_(((scaled - lse).exp() * overall + torch.where(is_label, at_label, 0)) * slope)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """In the form that the kernels take, in which the products come in a list."""
    compiled = torch.compile(function, dynamic=True)

    @torch.no_grad()
    @whole_tensors()  # the compiler needs the __torch_function__ of its own tensor types
    def run(products: list[Tensor], *rest: Any) -> Any:
        return compiled(products.pop(), *rest)

    return run


def fused_sums(*args: Any) -> tuple[Tensor, Tensor]:
    return logits.logit_sums(*args, chunk_sums=_compiled(_sums))  # type: ignore[misc]


def fused_backward(*args: Any) -> list[Tensor]:
    return logits.logit_sums_backward(*args, chunk_gradient=_compiled(_gradient))  # type: ignore[misc]


_library.impl("compiled_logit_sums", logits.logit_sums, "CompositeExplicitAutograd")
_library.impl("compiled_logit_sums_backward", logits.logit_sums_backward, "CompositeExplicitAutograd")
_library.impl("compiled_logit_sums", fused_sums, "CUDA")
_library.impl("compiled_logit_sums_backward", fused_backward, "CUDA")
