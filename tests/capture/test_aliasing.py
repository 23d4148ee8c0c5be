"""Tensors that share memory inside a graph must not do so once they leave it, or while a collective reads them."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard

from tests.twins import Net, close, on_ranks, parallelize, rows, step_both, train_both, weight


@pytest.mark.slow
@on_ranks(1)
def test_inductor_keeps_gradients_and_outputs_apart(mesh):
    def forward(m, x):
        h = x @ torch.cat([m.a + m.b, m.c])
        return h[:2].clone(), h[1:3].clone()

    twin, x = Net(forward, a=weight(4, 8), b=weight(4, 8), c=weight(4, 8)), torch.randn(4, 8)
    model, seconds = parallelize(twin, mesh, backend="inductor"), []
    for net in (model, twin) * 2:
        first, second = net(x)
        (first.mul_(2) + second).sum().backward()
        seconds.append(second)
    close(*seconds[2:])
    step_both(model, twin)


@on_ranks(1)
def test_an_output_that_inductor_simplifies_to_a_parameter_or_a_tangent_is_a_copy(mesh):
    twin, x = Net(lambda m, x: (m.a * torch.ones(4, 8), x + m.b), a=weight(4, 8), b=weight(4, 8)), torch.randn(4, 8)
    model, grad = parallelize(twin, mesh, backend="inductor"), torch.ones(4, 8)
    for net in (model, twin) * 2:
        first, second = net(x)
        torch.autograd.backward([first.mul_(2), second], [grad, grad])
    assert grad.eq(1).all()
    step_both(model, twin)


@on_ranks(1)
def test_a_saved_tensor_that_inductor_simplifies_to_a_buffer_keeps_its_value_when_the_buffer_changes(mesh):
    def forward(m, x):
        y = x @ m.a @ (m.scale * torch.ones(8, 8))
        m.scale.add_(1.0)
        return y / 8

    twin = Net(forward, a=weight(8, 8), scale=torch.randn(8, 8))
    train_both(mesh, parallelize(twin, mesh, backend="inductor"), twin, torch.randn(4, 8), steps=2, tolerance=2e-4)


@on_ranks(2)
def test_a_boolean_tensor_stays_boolean_when_inductor_gathers_it(mesh):
    def forward(m, x, ids):
        keep = (ids > 3).flip(0)
        return torch.where(keep & (torch.arange(32) < 24), x * m.a, 0.5), keep

    twin, x, ids = Net(forward, a=weight(32)), torch.randn(4, 32), torch.randint(8, (4, 32))
    model = parallelize(twin, mesh, backend="inductor")
    with torch.no_grad():
        close(model(rows(mesh, x), rows(mesh, ids)), tuple(rows(mesh, tensor) for tensor in twin(x, ids)))
    assert any(item.kind == "all_gather" and item.bytes == ids.numel() for item in model.plan.collectives)


@on_ranks(2)
def test_one_gradient_may_go_to_two_collectives(mesh):
    twin = Net(lambda m, x: x @ (m.a + m.b) / 30, a=weight(512, 512), b=weight(512, 512))
    layouts = {"a": (Shard(0),), "b": (Replicate(),)}
    model = parallelize(twin, mesh, constraints=layouts, passes=("specialize", "reorder"))
    train_both(mesh, model, twin, torch.randn(2048, 512), steps=2)
    assert not any("all_reduce_" in str(node.target) for node in model.graphs()[1].graph.nodes)


class InjectLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.ones(())


@on_ranks(2)
def test_an_injected_gradient_survives_when_the_loss_is_also_returned(mesh):
    def forward(m, x):
        auxiliary = m.router(x).square().mean()
        return InjectLoss.apply(m.expert(x), auxiliary), auxiliary

    twin, x = Net(forward, router=nn.Linear(8, 2), expert=nn.Linear(8, 8)), torch.randn(4, 8)
    model = parallelize(twin, mesh, param_fraction=0.5)
    model(rows(mesh, x))[0].mean().backward()
    twin(x)[0].mean().backward()
    step_both(model, twin)
