"""Traced with the decompositions, a function and its gradients keep their values, and every op left has a rule."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from autoshard.rules import decompositions
from autoshard.rules.registry import rule_function
from autoshard.rules.rewrites.common import REWRITES
from tests.rule_samples import aten, f, ints

LABELS = torch.tensor([1, -100, 4, 2, 2, -100])
TOKENS, OFFSETS = torch.tensor([1, 2, 2, 0, 4, 3, 2, 1]), torch.tensor([0, 3, 3, 4, 8])
NORMALISED = {aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.t, aten.transpose, aten.detach}
NORMALISED |= {aten.alias, aten.scalar_tensor, aten.lift_fresh_copy, aten.new_full, aten.full_like, aten.fill}
NORMALISED |= {aten.zeros, aten.zeros_like, aten.new_zeros, aten.ones_like, aten.new_ones, aten.empty, aten.new_empty}


def batch_norm(training, affine=True):
    def run(x, weight, bias):
        stats = torch.full_like(bias, 0.3).detach(), torch.full_like(bias, 2.0).detach()
        parameters = (weight, bias) if affine else (None, None)
        return aten._native_batch_norm_legit_functional(x, *parameters, *stats, training, 0.1, 1e-5)

    return lambda *args: (lambda out: (out[0], *out[3:]))(run(*args)), f(6, 4, 3) + 100, f(4), f(4)


def bag(mode, offsets=OFFSETS[:-1], **options):
    return lambda table: F.embedding_bag(TOKENS, table, offsets, mode=mode, **options), f(5, 3)


def cross_entropy(x, labels, weighted=False, **options):
    weight = f(5).abs().to(x.dtype) if weighted else None
    return lambda logits: F.cross_entropy(logits, labels, weight, **options), x


STATS, MASK = (f(4), f(4).abs()), f(3, 5)
CUDA_ATTENTION = {"flash": (), "efficient": (None, True), "cudnn": (None, True)}
CASES = {
    **{
        f"cross entropy {reduction} {weighted}": cross_entropy(f(6, 5), LABELS, weighted, reduction=reduction)
        for reduction in ("none", "mean", "sum")
        for weighted in (False, True)
    },
    "cross entropy ignoring a class": cross_entropy(f(6, 5), LABELS.abs() % 5, ignore_index=2),
    "cross entropy ignoring all": cross_entropy(f(2, 5), torch.tensor([-100, -100])),
    "cross entropy smoothed": cross_entropy(f(6, 5), LABELS, True, label_smoothing=0.1),
    "cross entropy of one row": cross_entropy(f(5), torch.tensor(3), True, reduction="none"),
    "cross entropy of images": cross_entropy(f(2, 5, 3, 1), LABELS.reshape(2, 3, 1), True, reduction="none"),
    "cross entropy of sequences": cross_entropy(f(2, 5, 3), LABELS.reshape(2, 3)),
    "cross entropy in bfloat16": cross_entropy(f(6, 5).bfloat16(), LABELS),
    "batch norm": batch_norm(True),
    "batch norm without weights": batch_norm(True, affine=False),
    "batch norm frozen": batch_norm(False),
    "batch norm in eval": (
        lambda x, w: aten._native_batch_norm_legit_no_training(x, w, w, *STATS, 0.1, 1e-5)[0],
        f(6, 4),
        f(4),
    ),
    "batch norm without buffers": (
        lambda x, w: aten._native_batch_norm_legit(x, w, w, True, 0.1, 1e-5)[0],
        f(6, 4),
        f(4),
    ),
    "embedding by frequency": (lambda table: F.embedding(TOKENS, table, 1, scale_grad_by_freq=True), f(5, 3)),
    **{f"bag {mode} {pad}": bag(mode, padding_idx=pad) for mode in ("sum", "mean", "max") for pad in (None, 0, 2)},
    "bag with the last offset": bag("mean", OFFSETS, include_last_offset=True),
    "bag with weights": (
        lambda table, w: F.embedding_bag(TOKENS, table, OFFSETS[:-1], mode="sum", per_sample_weights=w, padding_idx=1),
        f(5, 3),
        f(8),
    ),
    "bag frozen": (lambda table, x: x * F.embedding_bag(TOKENS, table.detach(), OFFSETS[:-1]), f(5, 3), f(3)),
    "moments": (
        lambda x: (x.var(), x.std(0), *torch.var_mean(x, 1, correction=0), *torch.std_mean(x, 0, keepdim=True)),
        f(6, 4),
    ),
    "logsumexp": (lambda x: (x.logsumexp(1), (x - torch.inf).detach().logsumexp(0, True)), f(6, 4)),
    "norms": (lambda x: [torch.linalg.vector_norm(x, p, 1) for p in (0, 1, 2, 3, -1, torch.inf, -torch.inf)], f(6, 4)),
    "any and all": (lambda x: x * (x > 0).any() + (x > 0).all() + (x > -9).all() + x.any(), f(6, 4)),
    "addbmm": (lambda *args: torch.addbmm(*args, beta=2, alpha=3), f(4), f(2, 3, 5), f(2, 5, 4)),
    "dropout of nothing and of all": (lambda x: [torch.native_dropout(x, p, True)[0] for p in (0.0, 1.0)], f(6, 4)),
    "normal": (lambda x: x + torch.normal(3.0, 0.0, (4,), dtype=x.dtype), f(4)),
    **{
        loss.__name__: (lambda x, y, loss=loss: loss(x.sigmoid(), y.sigmoid().detach()), f(6, 4), f(6, 4))
        for loss in (
            *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.soft_margin_loss),
            *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.cosine_similarity),
        )
    },
    "attention": (lambda *qkv: F.scaled_dot_product_attention(*qkv, MASK), f(2, 2, 3, 4), f(2, 2, 5, 4), f(2, 2, 5, 4)),
    "glu and logsigmoid": (lambda x: F.logsigmoid(F.glu(x)), f(6, 4)),
    "addmv and addr": (lambda m, v: torch.addr(m, torch.addmv(m[:, 0], m, v), v), f(6, 4), f(4)),
    "diag_embed and trace": (lambda x: torch.diag_embed(x)[0].trace(), f(6, 4)),
}


def with_gradients(function):
    def run(*inputs):
        outputs = function(*inputs)
        outputs = [outputs] if torch.is_tensor(outputs) else list(outputs)
        loss = sum(output.sin().sum() for output in outputs)
        return outputs, [grad for grad in torch.autograd.grad(loss, inputs, allow_unused=True) if grad is not None]

    return run


def traced(function, *inputs, table=None):
    return make_fx(function, decompositions() if table is None else table)(*inputs)


def ops_in(module):
    return {node.target for node in module.graph.nodes if hasattr(node.target, "overloadpacket")}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_kept(name):
    function, *inputs = CASES[name]
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    module = traced(with_gradients(function), *inputs)
    loose = {"atol": 1e-2, "rtol": 2e-2} if inputs[0].dtype == torch.bfloat16 else {}
    torch.testing.assert_close(module(*inputs), with_gradients(function)(*inputs), equal_nan=True, **loose)
    left = {op for op in ops_in(module) if not op._schema.is_mutable and op.overloadpacket not in NORMALISED}
    assert not [op for op in left if not rule_function(op)]


def test_every_rewrite_has_a_case():
    seen = set()
    for function, *inputs in CASES.values():
        seen |= ops_in(traced(with_gradients(function), *(t.clone().requires_grad_() for t in inputs), table={}))
    cuda = tuple(f"aten._scaled_dot_product_{kernel}_attention" for kernel in CUDA_ATTENTION)
    assert not [op for op in set(REWRITES) - seen if not str(op).startswith(cuda)]


@pytest.mark.parametrize("kernel", CUDA_ATTENTION)
def test_cuda_attention_kernels_become_our_op(kernel):
    """Traced on meta tensors, the graph is free of the kernel and so runs on the CPU."""
    op = getattr(aten, f"_scaled_dot_product_{kernel}_attention")
    inputs = [f(2, 2, 8, 8).requires_grad_() for _ in range(3)]
    function = with_gradients(lambda *qkv: op(*qkv, *CUDA_ATTENTION[kernel], 0.0, True, scale=0.3)[0])
    module = traced(function, *(tensor.detach().to("meta").requires_grad_() for tensor in inputs))
    expected = with_gradients(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, scale=0.3))(*inputs)
    torch.testing.assert_close(module(*inputs), expected)


def test_dropout_keeps_its_rate_and_the_mean():
    module = traced(lambda x: torch.native_dropout(x, 0.25, True), torch.ones(20_000))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        output, kept = module(torch.ones(20_000))
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.01)
    torch.testing.assert_close(output, kept / 0.75)


def test_a_mean_loss_in_float16_counts_more_tokens_than_float16_can():
    logits, labels = torch.zeros(70_000, 2, dtype=torch.float16, requires_grad=True), ints(2, 70_000)

    def step(x):
        loss = F.cross_entropy(x, labels)
        return loss, *torch.autograd.grad(loss * 1024, x)

    loss, grad = traced(step, logits)(logits)
    assert loss.item() == pytest.approx(0.693, abs=1e-3)
    assert grad.abs().min().item() == pytest.approx(0.5 * 1024 / 70_000, rel=1e-2)


def test_torch_decompositions_that_call_primitives_are_not_used():
    module = traced(lambda x: aten.diagonal_copy(x).sum() + aten.rot90(x) + aten.channel_shuffle(x[None], 2), f(4, 4))
    assert {op.namespace for op in ops_in(module)} == {"aten"}
    assert aten.rot90.default not in ops_in(module)
