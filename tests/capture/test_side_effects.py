"""What forward does besides returning tensors is repeated on every step, or the user is told that it is not."""

import pytest
import torch
from torch import nn

from tests.twins import (
    Net,
    close,
    gather,
    mlp,
    on_ranks,
    parallelize,
    random_costs,
    refused,
    train_both,
    weight,
)


def clamps_a_parameter(m, x):
    m.w.data.clamp_(-0.3, 0.3)
    return m.net(x) * m.w


def assigns_data(m, x):
    m.w.data = m.w.data.clamp(-0.3, 0.3)
    m.seen.data = 0.9 * m.seen + x.mean(0)
    y = m.net(x) * m.w
    y.data = y.data.sign()
    return y * m.seen


def averages_a_teacher(m, x):
    with torch.no_grad():
        for teacher, student in zip(m.teacher.parameters(), m.net.parameters(), strict=True):
            teacher.lerp_(student, 0.3)
    return m.net(x) - m.teacher(x)


@pytest.mark.parametrize("forward", [clamps_a_parameter, assigns_data, averages_a_teacher])
@on_ranks(2)
def test_forward_may_edit_parameters(mesh, forward):
    twin = Net(forward, net=mlp(), teacher=mlp().requires_grad_(False), w=weight(8), seen=torch.ones(8))
    model = parallelize(twin, mesh, param_fraction=0.5, cost_model=random_costs(1), reshard_after_forward=True)
    train_both(mesh, model, twin, torch.randn(4, 8), steps=3)


@on_ranks(2)
def test_attributes_and_hooks_that_change_between_steps_take_effect(mesh):
    twin, x = (
        Net(lambda m, x: m.net(x) / m.temperature + m.shift, net=mlp(), temperature=1.0, shift=torch.ones(8)),
        torch.randn(4, 8),
    )
    model = parallelize(twin, mesh, param_fraction=0.5)
    for change in (
        lambda net: None,
        lambda net: setattr(net, "temperature", 2.0),
        lambda net: setattr(net, "shift", torch.zeros(8)),
        lambda net: net.net[0].register_forward_hook(lambda module, args, result: 2 * result),
    ):
        change(model)
        change(twin)
        train_both(mesh, model, twin, x)


@on_ranks(2)
def test_aliased_buffers_and_generators_are_refused(mesh):
    base, generator, x = torch.zeros(2, 8), torch.Generator(), torch.ones(2, 8)
    with refused("whole|row"):
        parallelize(Net(lambda m, x: x + m.whole.add_(1)[0] + m.row, whole=base, row=base[0]), mesh, x)
    with refused("[gG]enerator"):
        parallelize(Net(lambda m, x: x + torch.randn(8, generator=generator)), mesh, x)


@on_ranks(2)
def test_distributions_sample_apart_on_each_rank(mesh):
    twin = Net(lambda m, x: torch.distributions.Normal(m.mean(x), 1.0).rsample(), mean=nn.Linear(8, 8))
    model = parallelize(twin, mesh)
    samples = model(torch.ones(2, 8))
    samples.mean().backward()
    assert len(gather(mesh, samples).unique()) == 32 and model.mean.bias.grad.eq(1 / 8).all()


@on_ranks(2)
def test_defaults_functions_and_submodules_that_are_swapped_take_effect(mesh):
    twin = Net(lambda m, x: m.act(m.net(x)) * getattr(m, "scale", 1.0), net=mlp(), act=torch.relu, cache=torch.ones(1))
    model, x = parallelize(twin, mesh, param_fraction=0.5), torch.randn(4, 8)
    for change in (
        lambda net: None,
        lambda net: setattr(net, "scale", 2.0),
        lambda net: setattr(net, "act", torch.tanh),
        lambda net: net.net.__setitem__(1, nn.ReLU()),
        lambda net: net.net.append(nn.Sigmoid()),
    ):
        change(model)
        change(twin)
        train_both(mesh, model, twin, x)
    model.cache = twin.cache = None
    train_both(mesh, model, twin, x)
    model.net[2] = nn.Linear(16, 3)
    with refused(r"net\.2\.bias was added, removed or replaced"):
        model(x)


@on_ranks(2)
def test_assigning_data_is_refused_where_a_copy_would_differ(mesh):
    def swaps_and_restores(m, x):
        kept = m.w.data
        m.w.data = kept.sign()
        y = x * m.w
        m.w.data = kept
        return y

    def overwrites_what_autograd_saved(m, x):
        y = (x * m.w).sigmoid()
        y.data = y.data.round()
        return y

    for forward, message in (
        (swaps_and_restores, "assigning .data twice"),
        (overwrites_what_autograd_saved, "inplace"),
    ):
        with refused(message):
            parallelize(Net(forward, w=weight(8)), mesh, torch.randn(2, 8))


@pytest.mark.parametrize("key", ["0.weight", "renamed"])
@on_ranks(2)
def test_a_state_dict_hook_that_converts_a_parameter(mesh, key):
    def halve(module, state, prefix, metadata):
        state[key] = state.pop("0.weight").half()

    twin = mlp()
    twin.register_state_dict_post_hook(halve)
    model = parallelize(twin, mesh, torch.ones(2, 8), param_fraction=0.5)
    close(dict(model.full_state_dict()), dict(twin.state_dict()))
