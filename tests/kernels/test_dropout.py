"""Dropout writes nothing but its mask, and Inductor draws that inside its kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from tests.twins import Net, close, gather, on_ranks, parallelize, place


class Draws(TorchDispatchMode):
    """Records the dtypes that seeded ops return."""

    def __init__(self):
        super().__init__()
        self.dtypes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.autoshard.seeded.default:
            self.dtypes += [tensor.dtype for tensor in result]
        return result


def twice(m, x):
    def inner(h):
        first, second = F.dropout(h * m.w, 0.25), F.dropout(h * m.w, 0.5)
        return (first.square() + second.square()).sum(-1), first.detach(), second.detach()

    return checkpoint(inner, x, use_reentrant=False)


@on_ranks(2)
def test_eager_dropout_draws_only_its_mask(mesh):
    model = parallelize(Net(twice, w=nn.Parameter(torch.ones(64))), mesh, torch.ones(2, 64))
    with Draws() as draws:
        model(torch.ones(2, 64))
    assert draws.dtypes == [torch.bool] * 2


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("backend", ["eager", "inductor"])
@on_ranks(2, 2)
def test_masks_repeat_in_backward_and_on_replicas_and_nowhere_else(mesh, backend):
    def step():
        x = torch.ones(8, 250, requires_grad=True)
        total, *dropped = model(x)
        total.sum().backward()
        close(x.grad, 2 * (dropped[0].square() + dropped[1].square()))
        return torch.stack([gather(mesh, each) != 0 for each in dropped])

    def run():
        torch.manual_seed(5 + place(mesh))
        return torch.stack([step(), step()])

    model = parallelize(Net(twice, w=nn.Parameter(torch.ones(250))), mesh, batch_axes=("dp",), backend=backend)
    masks, code = run_and_get_code(run)  # by step, site and rank
    assert any(span.recomputed for span in model.plan.spans)
    assert torch.equal(masks[:, :, ::2], masks[:, :, 1::2]) and torch.equal(masks, run())
    masks = masks[:, :, ::2].float()
    assert masks.mean((0, 2, 3, 4)).tolist() == pytest.approx([0.75, 0.5], abs=0.03)
    assert (torch.corrcoef(masks.reshape(16, -1)) - torch.eye(16)).abs().max() < 0.15
    if backend == "inductor":
        assert len(code) == 2 and all("randint64" in text and "seeded.default(" not in text for text in code)
