"""Ops that are traced or run in another way on a GPU. Two ranks share one over gloo."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint

from autoshard._torch import inductor
from autoshard.compile import logits
from tests import stepping
from tests.ranks import launch
from tests.twins import Net, close, parallelize, random_costs, rows, step_both

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def gpu_mesh():
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    return DeviceMesh.from_group(dist.new_group(backend="gloo"), "cuda", mesh_dim_names=("dp",))


def matches_the_cpu(mesh, twin, x, **options):
    model = parallelize(twin, mesh, **options)
    twin = copy.deepcopy(twin)
    ours, theirs = model(rows(mesh, x).cuda()), twin(x)
    close(ours.cpu(), rows(mesh, theirs), 1e-4)
    for each, y in ((model, ours), (twin, theirs)):
        y.sin().mean().backward()
        torch.optim.SGD(each.parameters(), lr=0.5).step()
    close(dict(model.full_state_dict()), dict(twin.state_dict()), 1e-4)
    assert model.plan.fallbacks == []


def first(result):
    return result[0] if isinstance(result, tuple) else result


def recurrent(_):
    mesh = gpu_mesh()
    torch.manual_seed(0)
    for kind in (nn.RNN, nn.LSTM, nn.GRU):
        twin = Net(lambda m, x: m.layer(x)[0], layer=kind(8, 8, batch_first=True, bidirectional=True))
        matches_the_cpu(mesh, twin, torch.randn(4, 2, 8), param_fraction=0.6)
    for kind in (nn.RNNCell, nn.LSTMCell, nn.GRUCell):
        twin = Net(lambda m, x: first(m.layer(x, m.layer(x))), layer=kind(8, 8))
        matches_the_cpu(mesh, twin, torch.randn(4, 8), param_fraction=0.6)


def test_recurrent_layers_and_cells():
    launch(recurrent, (2,), timeout=400)


def on_the_host(_):
    def forward(m, x):
        h = m.first(x)
        host = h.cpu().sin()
        picked = h[torch.arange(len(h)), x.argmax(1).cpu()]
        return m.last((host - host.mean(0)).to(x.device) + picked[:, None]).cpu()

    mesh = gpu_mesh()
    torch.manual_seed(0)
    twin, x = Net(forward, first=nn.Linear(8, 8), last=nn.Linear(8, 8)), torch.randn(4, 8)
    matches_the_cpu(mesh, twin, x, cost_model=random_costs(1))
    matches_the_cpu(mesh, twin, x, param_fraction=0.6)


def test_ops_on_the_host():
    launch(on_the_host, (2,), timeout=400)


def recomputed_dropout(_, backend):
    def forward(m, x):
        def inner(h):
            dropped = F.dropout(h * m.w, 0.25)
            return dropped.square().sum(-1), dropped.detach()

        return checkpoint(inner, x, use_reentrant=False)

    model = parallelize(Net(forward, w=nn.Parameter(torch.ones(1000))), gpu_mesh(), backend=backend)
    x = torch.ones(64, 1000, device="cuda", requires_grad=True)
    total, dropped = model(x)
    total.sum().backward()
    close(x.grad, 2 * dropped.square())  # forward drew it in a reduction, and backward in another kind of kernel
    assert (dropped == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    masks = [None, None]
    dist.all_gather_object(masks, (dropped == 0).cpu())
    assert (masks[0] & masks[1]).float().mean().item() == pytest.approx(0.25**2, abs=0.01)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_dropout_draws_the_same_mask_in_backward(backend):
    launch(recomputed_dropout, (2,), backend, timeout=400)


def a_long_loop(_):
    def forward(m, x):
        h, out = torch.zeros_like(x[:, 0]), torch.zeros_like(x)
        for t in range(1, x.shape[1]):
            out[:, t] = h = (m.inner(h) + x[:, t]).tanh()
        for t in range(2, x.shape[1]):
            out[:, t] = out[:, :t].clone().sin().sum(1) / x.shape[1]
        return out

    mesh = gpu_mesh()
    torch.manual_seed(0)
    twin, x = Net(forward, inner=nn.Linear(8, 8)), torch.randn(4, 32, 8)
    matches_the_cpu(mesh, twin, x, param_fraction=0.6, backend="inductor")


def test_rolled_loops():
    launch(a_long_loop, (2,), timeout=400)


def images_of_many_sizes(_):
    torch.backends.cudnn.allow_tf32 = False
    mesh = gpu_mesh()
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.AvgPool2d(2), nn.ConvTranspose2d(8, 4, 2, 2)
    twin, counts = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(3)), []
    model = parallelize(twin, mesh, param_fraction=0.6, backend="inductor")
    with mock.patch.object(inductor, "_compile", wraps=inductor._compile) as compiled:
        for sides in ((20, 22), (23, 27), (24, 24), (18, 35), (75, 90)):
            x = torch.randn(4, 3, *sides)
            ours, theirs = model(rows(mesh, x).cuda()), twin(x)
            close(ours.cpu(), rows(mesh, theirs), 1e-4)
            for each, y in ((model, ours), (twin, theirs)):
                y.sin().mean().backward()
                torch.optim.SGD(each.parameters(), lr=0.5).step()
                each.zero_grad()
            counts.append(compiled.call_count)
    assert len(set(counts[1:])) == 1, counts


def test_new_image_sizes_need_no_compilation():
    launch(images_of_many_sizes, (2,), timeout=400)


def fused_logits(_):
    mesh, twin = gpu_mesh(), stepping.llama()
    model, losses = parallelize(twin, mesh, loss_only=True, backend="inductor"), []
    with mock.patch.object(logits, "_compiled", wraps=logits._compiled) as compiled:
        for length in (6, 9, 11):
            tokens = torch.randint(stepping.VOCABULARY, (4, length))
            mine = rows(mesh, tokens).cuda()
            ours, theirs = model(input_ids=mine, labels=mine).loss, twin(input_ids=tokens, labels=tokens).loss
            ours.backward()
            theirs.backward()
            losses.append((ours.cpu(), theirs))
    assert {call.args[0] for call in compiled.call_args_list} == {logits._sums, logits._gradient}
    close(*zip(*losses, strict=True), 1e-4)
    step_both(model, twin, 1e-4)


def test_the_chunks_of_logits_are_fused():
    launch(fused_logits, (2,), timeout=400)
