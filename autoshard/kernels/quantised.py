"""Products with quantised weights. Each is one op, so no graph ever holds the dequantised weight."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autoshard.kernels.quantised_formats import form_from

_library = torch.library.Library("autoshard", "FRAGMENT")
# Multiplies a matrix by the weight's transpose, as a linear layer does, or in backward by the weight itself.
_library.define("quantised_linear(Tensor x, str form, bool backward, Tensor codes, Tensor scales) -> Tensor")
_library.define("dequantise(str form, Tensor codes, Tensor scales) -> Tensor")
LINEAR, DEQUANTISE = torch.ops.autoshard.quantised_linear.default, torch.ops.autoshard.dequantise.default


def _linear(x: Tensor, form: str, backward: bool, codes: Tensor, scales: Tensor) -> Tensor:
    if not x.numel():
        return _fake_linear(x, form, backward).zero_()
    with torch.autocast(x.device.type, enabled=False), torch.no_grad():
        if backward:
            return x @ _dequantise(form, codes, scales).to(x.dtype)
        return form_from(form).linear(x.contiguous(), codes.contiguous(), scales).contiguous()


def _dequantise(form: str, codes: Tensor, scales: Tensor) -> Tensor:
    return form_from(form).dequantise(codes.contiguous(), scales).contiguous()


def _fake_linear(x: Tensor, form: str, backward: bool, *packed: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], form_from(form).columns if backward else form_from(form).rows)


def _fake_weight(form: str, codes: Tensor, scales: Tensor) -> Tensor:
    about = form_from(form)
    return codes.new_empty(about.rows, about.columns, dtype=about.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.form, ctx.is_backward = inputs[1:3]
    ctx.save_for_backward(*inputs[3:])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return LINEAR(grad, ctx.form, not ctx.is_backward, *ctx.saved_tensors), None, None, None, None


_library.impl("quantised_linear", _linear, "CompositeExplicitAutograd")
_library.impl("dequantise", _dequantise, "CompositeExplicitAutograd")
torch.library.register_fake(LINEAR, _fake_linear, lib=_library)
torch.library.register_fake(DEQUANTISE, _fake_weight, lib=_library)
torch.library.register_autograd(LINEAR, _backward, setup_context=_save, lib=_library)
