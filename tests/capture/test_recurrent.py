"""The fused cells of a GPU are traced as plain ops, which the CPU can check."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.twins import Net, close, on_ranks, parallelize, random_costs, rows, step_both

aten = torch.ops.aten


def as_on_a_gpu(cell, x, state):
    h, *rest = state if isinstance(state, tuple) else (state,)
    gates = F.linear(x, cell.weight_ih), F.linear(h, cell.weight_hh)
    if rest:
        return aten._thnn_fused_lstm_cell(*gates, *rest, cell.bias_ih, cell.bias_hh)[:2]
    return aten._thnn_fused_gru_cell(*gates, h, cell.bias_ih, cell.bias_hh)[0]


def two_steps(call):
    def forward(m, x):
        state = (x.cos(), x.sin()) if isinstance(m.cell, nn.LSTMCell) else x.cos()
        state = call(m.cell, x * 2, call(m.cell, x, state))
        return torch.cat(state, 1) if isinstance(state, tuple) else state

    return forward


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
@on_ranks(2)
def test_fused_cells_match_the_cells_of_the_cpu(mesh, kind, bias):
    twin, x = Net(two_steps(kind.__call__), cell=kind(8, 8, bias)), torch.randn(4, 8)
    model = parallelize(Net(two_steps(as_on_a_gpu), cell=twin.cell), mesh, cost_model=random_costs(1))
    ours, theirs = model(rows(mesh, x)), twin(x)
    close(ours, rows(mesh, theirs))
    ours.sin().mean().backward()
    theirs.sin().mean().backward()
    step_both(model, twin)
    with torch.inference_mode():
        close(model(rows(mesh, x)), rows(mesh, twin(x)))
    assert model.plan.fallbacks == [] and torch.backends.cudnn.enabled
