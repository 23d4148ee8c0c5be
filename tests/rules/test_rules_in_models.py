"""Patterns from real models that must reach the rule table whole, and alike in every process."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autoshard
from tests.twins import Net


def ctc(model, x):
    targets, lengths = x.new_ones(len(x), 2).long(), x.new_full((len(x),), 2).long()
    return F.ctc_loss(model.layer(x).log_softmax(-1).transpose(0, 1), targets, lengths + 2, lengths)


@pytest.mark.parametrize(
    ("layer", "call"),
    [
        (nn.LSTM(8, 8, batch_first=True), lambda model, x: model.layer(x)[0]),
        (nn.Linear(8, 8), lambda model, x: F.adaptive_avg_pool1d(model.layer(x).transpose(1, 2), 1)),
        (nn.Linear(8, 8), ctc),
    ],
    ids=["lstm", "channels-last pooling", "ctc"],
)
def test_nothing_is_left_to_the_fallback(layer, call):
    assert autoshard.make_plan(Net(call, layer=layer), (2,), (torch.randn(2, 4, 8),)).fallbacks == []


def test_a_hook_that_forward_installs_does_not_outlive_the_trace():
    def call(model, x):
        model.layer.register_forward_hook(lambda *args: None)
        return model.layer(x)

    model = Net(call, layer=nn.Linear(8, 8))
    autoshard.make_plan(model, (2,), (torch.randn(2, 8),))
    assert not model.layer._forward_hooks


def test_a_plan_holds_whatever_the_order_in_which_tables_are_made():
    def model(order):
        def call(m, x):
            tables = {kind: getattr(torch.arange(8.0) * len(kind), kind)() for kind in order}
            return m.layer(m.layer(x) * tables["cos"]) + tables["tanh"]

        return Net(call, layer=nn.Linear(8, 8))

    plans = [
        autoshard.make_plan(model(order), (2,), (torch.randn(2, 8),)) for order in (["cos", "tanh"], ["tanh", "cos"])
    ]
    assert plans[0].decisions == plans[1].decisions
