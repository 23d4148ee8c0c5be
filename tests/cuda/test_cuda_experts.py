"""Layers of experts on a GPU, which two ranks share over gloo. References run on the CPU."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autoshard.doctor.check import Status, compare
from autoshard.kernels import routing
from autoshard.kernels.mixture import EXPERTS
from autoshard.rules.expert_shares import EXCHANGE
from tests.cuda.test_cuda_ops import gpu_mesh
from tests.kernels.test_experts import language_model
from tests.ranks import launch
from tests.twins import close, forcing, parallelize, picked, rows, step_both

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
COUNT, WIDTH = 4, 64


def exchanges_transformers_experts(_, backend):
    mesh, twin, tokens = gpu_mesh(), language_model("Qwen3Moe"), torch.randint(48, (4, 5))
    with forcing(EXPERTS, (EXCHANGE,)), mock.patch.object(routing, "_LEAST_CHUNK_BYTES", 1):
        model, mine = parallelize(twin, mesh, backend=backend), rows(mesh, tokens).cuda()
        ours, theirs = model(input_ids=mine, labels=mine).loss, twin(input_ids=tokens, labels=tokens).loss
        ours.backward()
    theirs.backward()
    assert picked(model, EXPERTS) == {(EXCHANGE,)}
    close(ours.cpu(), theirs, 1e-4)
    step_both(model, twin, 1e-4)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_transformers_experts_are_recognised_and_exchanged_in_chunks(backend):
    launch(exchanges_transformers_experts, (2,), backend, timeout=400)


class WithIdentityExpert(nn.Module):
    """Rows whose key is past the last expert pass through. Torch's kernel leaves its result for them unset."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(COUNT, WIDTH, WIDTH) / 8)

    def forward(self, x, keys):
        ordered, order = keys.sort()
        offsets = (keys[:, None] == torch.arange(COUNT, device=x.device)).sum(0).cumsum(0).int()
        given, idle = x[order], (ordered >= COUNT)[:, None]
        made = F.silu(F.grouped_mm(given.masked_fill(idle, 0), self.weight, offs=offsets)) * 2
        return torch.where(idle, given, made)[order.argsort()]


def passes_idle_rows_through(_, backend):
    mesh, twin = gpu_mesh(), WithIdentityExpert().bfloat16()
    x, keys = torch.randn(64, WIDTH).bfloat16(), torch.randint(COUNT + 2, (64,))
    model, inputs = parallelize(twin, mesh, backend=backend), (x.cuda(), keys.cuda())
    has_kernel = torch.cuda.get_device_capability()[0] in (9, 10)  # torch's loop reads the offsets on the host
    for mode in ("default", "error" if has_kernel else "default"):
        torch.cuda.set_sync_debug_mode(mode)
        model.zero_grad()
        (ours := model(*inputs)).square().sum().backward()
    torch.cuda.set_sync_debug_mode("default")
    (theirs := twin(x, keys)).square().sum().backward()
    assert picked(model, EXPERTS)
    pairs = {"the output": (ours, theirs), "the gradient": (model.get_parameter("weight").grad, twin.weight.grad)}
    assert (finding := compare(pairs, 2e-2)).status is Status.OK, finding.text


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_rows_without_an_expert_pass_through_and_nothing_waits_for_the_device(backend):
    launch(passes_idle_rows_through, (1,), backend, timeout=400)
