"""The fused cells that LSTMCell and GRUCell call on a GPU, in plain ops. The fused ones keep an opaque workspace."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autoshard.rules.rewrites.common import widen

aten = torch.ops.aten


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return widen(gates) if bias is None else widen(gates) + widen(bias)


def _lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cy = forget.sigmoid() * widen(cx) + admit.sigmoid() * candidate.tanh()
    hy = emit.sigmoid() * cy.tanh()
    return hy.to(cx.dtype), cy.to(cx.dtype), cx.new_empty(0)


def _gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_update, input_new = _biased(input_gates, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    hy = new + (input_update + hidden_update).sigmoid() * (widen(hx) - new)
    return hy.to(hx.dtype), hx.new_empty(0)


CELLS: dict[Any, Any] = {aten._thnn_fused_lstm_cell.default: _lstm_cell, aten._thnn_fused_gru_cell.default: _gru_cell}
