"""Without a GPU, the calls of the CUDA kernels can still be checked against their schemas and shape functions."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import autoshard
from autoshard._torch import attention, attention_choice
from autoshard._torch.attention import FUSED, AttentionCall
from autoshard.kernels import attention as ops
from tests.twins import Net, on_ranks, parallelize, train_both


def meta_call(mask_shape=None, dropout=0.0, width=32, **hints):
    q, k, v = (torch.empty(2, n, 4, width, dtype=torch.bfloat16, device="meta").transpose(1, 2) for n in (50, 70, 70))
    return AttentionCall(q, k, v, mask_shape and torch.empty(mask_shape, device="meta"), dropout, False, 0.2, **hints)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("flash", meta_call()),
        ("flash", meta_call(dropout=0.5, width=20)),
        ("cudnn", meta_call()),
        ("cudnn", meta_call((2, 1, 50, 70), 0.5, mask_kind="boolean")),
        ("efficient", meta_call((2, 1, 1, 70), mask_kind="learned")),
        ("efficient", meta_call((1, 1, 50, 1), 0.5)),
    ],
)
def test_cuda_kernels_agree_on_shapes(name, call):
    kernel = FUSED[name]
    out, lse, returned = kernel.forward(call)
    assert (out.shape, lse.shape, lse.dtype) == (call.q.shape, (2, 4, 50), torch.float32)
    state = kernel.state(out.device, 1, 0)
    assert [(t.shape, t.dtype) for t in state] == [(t.shape, t.dtype) for t in returned]
    wanted = [call.q.shape, call.k.shape, call.v.shape]
    if call.mask_kind == "learned":
        wanted.append((2, 4, 50, 70))
    assert [grad.shape for grad in kernel.backward(call, out, out, lse, state)[: len(wanted)]] == wanted


def test_a_bias_is_aligned_and_keeps_what_is_finite():
    q = torch.empty(1, 2, 3, 8, dtype=torch.bfloat16)
    mask = torch.tensor([1.0, torch.finfo(torch.float32).min, -torch.inf]).view(1, 1, 1, 3)
    bias = attention._efficient_bias(AttentionCall(q, q, q, mask, 0.0, False, 1.0))
    assert bias[0, 1, 2].tolist() == [1.0, torch.finfo(q.dtype).min, -torch.inf]
    assert bias.shape == (1, 2, 3, 3) and not any(stride % 8 for stride in bias.stride()[:3])


@pytest.mark.parametrize("name", ["flash", "efficient", "cudnn"])
def test_a_state_of_dropout_that_differs_is_noticed(name):
    ours, same, *others = (FUSED[name].state(torch.device("cpu"), *n) for n in ((-5, 4), (-5, 4), (-5, 8), (6, 4)))
    assert ops._same_state(ours, same) and not any(ops._same_state(ours, other) for other in (*others, ()))


def test_the_gpu_is_asked_with_the_real_call_and_gets_repeated_heads_before_math(monkeypatch):
    def without_groups(q, k, v, mask, dropout, causal, enable_gqa):
        assert q.requires_grad and mask.requires_grad and mask.dtype == q.dtype and dropout == 0.5
        able = torch.backends.cuda.mem_efficient_sdp_enabled() and not enable_gqa
        return (SDPBackend.EFFICIENT_ATTENTION if able else SDPBackend.MATH).value

    monkeypatch.setattr(torch, "_fused_sdp_choice", without_groups)
    call = meta_call((2, 1, 50, 70), 0.5, mask_kind="learned")
    grouped, before = call._replace(k=call.k[:, :2], v=call.v[:, :2]), attention_choice.allowed_kernels()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        assert attention_choice._choose_on_gpu(call, ["efficient"]) == ("efficient", True)
        assert attention_choice._choose_on_gpu(grouped, ["efficient"]) == ("efficient", False)
        assert attention_choice._choose_on_gpu(grouped, ["flash", "math"]) == ("math", False)
        with pytest.warns(autoshard.AutoshardWarning, match="so the efficient kernel runs"):
            attention_choice._choose_on_gpu(call, ["flash"])
    assert attention_choice.allowed_kernels() == before


def attending(context):
    def forward(m, x):
        with context():
            return F.scaled_dot_product_attention(*m.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4))

    return Net(forward, qkv=nn.Linear(8, 24))


def only_math():
    return sdpa_kernel(SDPBackend.MATH)


@on_ranks(2)
def test_sdpa_kernel_holds_for_both_passes_inside_and_outside_forward(mesh):
    def fused_calls(model, context):
        with torch.profiler.profile() as profile:
            with context():
                out = model(x[:2])
            out.sum().backward()
        model.zero_grad()
        return sum(event.count for event in profile.key_averages() if "flash_attention" in event.key)

    x, twin = torch.randn(4, 6, 8), attending(only_math)
    inside, plain = parallelize(twin, mesh), parallelize(attending(contextlib.nullcontext), mesh)
    assert fused_calls(inside, contextlib.nullcontext) == 0
    assert [fused_calls(plain, c) for c in (contextlib.nullcontext, only_math, contextlib.nullcontext)] == [2, 0, 2]
    assert inside.plan.decisions.fingerprint == plain.plan.decisions.fingerprint
    train_both(mesh, inside, twin, x)
