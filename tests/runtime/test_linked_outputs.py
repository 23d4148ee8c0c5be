"""Gradients with respect to outputs are whole or refused."""

import pytest
import torch

from tests.twins import Net, close, mlp, on_ranks, parallelize, refused, rows, step_both


def features():
    return Net(lambda s, x: (s.b(hidden := s.a(x)), hidden, s.c(x)), a=mlp(), b=mlp(), c=mlp())


def loss_of(outputs):
    return sum(tensor.sin().mean() for tensor in outputs)


@pytest.mark.parametrize("joins", [True, False])
@on_ranks(2)
def test_a_gradient_that_lacks_a_part_cannot_be_read(mesh, joins):
    parallel, x = parallelize(features(), mesh, param_fraction=0.6, join_batches=joins), torch.randn(2, 8)
    outputs = parallel(x)
    with refused("gradient of the output.1"):
        torch.autograd.grad(loss_of(outputs), outputs[1])[0].sum()
    outputs = parallel(x)
    outputs[1].register_hook(lambda grad: 2 * grad)
    with refused("gradient of the output.1"):
        outputs[0].sum().backward()
    outputs = parallel(x)
    outputs[1].retain_grad()
    with refused("gradient of the output.1"):
        loss_of(outputs).backward()
        outputs[1].grad.sum()


@on_ranks(2)
def test_the_gradients_that_are_whole_can_be_read_and_changed(mesh):
    twin, x, found = features(), torch.randn(4, 8), []
    parallel = parallelize(twin, mesh, param_fraction=0.6)
    for model, given in ((parallel, rows(mesh, x)), (twin, x)):
        outputs = model(given)
        found += torch.autograd.grad(outputs[1].sin().sum() + outputs[2].sum(), outputs[1])
        outputs = model(given)
        outputs[0].register_hook(lambda grad: 3 * grad)
        outputs[2].retain_grad()
        loss_of(outputs).backward()
        found.append(outputs[2].grad * len(given))
    close(found[:2], [rows(mesh, tensor) for tensor in found[2:]])
    step_both(parallel, twin)


@on_ranks(2)
def test_the_remedy_gives_the_whole_gradient(mesh):
    twin, x, found = Net(lambda s, x, z: (s.b(h := s.a(x) + z), h), a=mlp(), b=mlp()), torch.randn(4, 8), []
    for model, given in ((parallelize(twin, mesh, param_fraction=0.6), rows(mesh, x)), (twin, x)):
        zeros = torch.zeros_like(given, requires_grad=True)
        found += torch.autograd.grad(sum(tensor.sin().sum() for tensor in model(given, zeros)), zeros)
    close(found[0], rows(mesh, found[1]))


@on_ranks(2)
def test_outputs_of_blocks_that_are_traced_once_are_linked(mesh):
    def forward(s, x):
        hiddens = []
        for block in s.blocks:
            x, hidden = block(x)
            hiddens.append(hidden)
        return x, hiddens

    blocks = [Net(lambda s, x: (x + s.b(hidden := s.a(x)), hidden), a=mlp(), b=mlp()) for _ in range(4)]
    parallel = parallelize(Net(forward, blocks=torch.nn.ModuleList(blocks)), mesh)
    for index in range(4):
        result, hiddens = parallel(torch.randn(2, 8))
        hiddens[index].register_hook(lambda grad: 2 * grad)
        with refused("gradient of the output"):
            result.sum().backward()
