"""Our attention op on a GPU, against `scaled_dot_product_attention`: the same kernel, and the same numbers.

Under a boolean mask the kernels are our own choice, and the reference is the formula in float64.
"""

import contextlib
import itertools
import random
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import autoshard
from autoshard._torch.attention_choice import allowed_kernels
from autoshard.capture.patterns.composites import COMPOSITES
from autoshard.kernels import mask_dispatch, mask_spans, tiled_attention
from tests.attention_calls import kernel_calls, kinds
from tests.kernels.test_mask_dispatch import (
    NAMED,
    both_passes,
    distance,
    documents,
    formula,
    operands,
    random_mask,
    real,
)
from tests.twins import Net

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ours = COMPOSITES[torch.ops.aten.scaled_dot_product_attention.default]
FLASH, EFFICIENT, CUDNN = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION


def tensors(mask, dtype=torch.bfloat16, width=32, kv_heads=4):
    torch.manual_seed(0)
    made = [torch.randn(2, 50, n, width, device="cuda", dtype=dtype).transpose(1, 2) for n in (4, kv_heads, kv_heads)]
    made = [tensor.requires_grad_() for tensor in made]
    if mask == "boolean":  # the first rows are fully masked, as under left padding
        made.append(torch.ones(2, 1, 50, 50, device="cuda", dtype=torch.bool).tril(-3))
    elif mask:
        made.append(torch.randn(1, 4, 50, 50, device="cuda", dtype=dtype, requires_grad=mask == "learned"))
    return made


def run(function, inputs, context=contextlib.nullcontext, **options):
    """The output and the gradients, and the fused kernels that ran. Both passes are seeded alike, as in a step."""
    allowed_kernels(inputs[0].device)
    grad = torch.randn(inputs[0].shape, device="cuda", generator=torch.Generator("cuda").manual_seed(2))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.manual_seed(1)
        with context():
            out = function(*inputs, **options)
        torch.manual_seed(1)
        grads = torch.autograd.grad(out, [t for t in inputs if t.requires_grad], grad.to(out.dtype))
    events = [
        e for e in profile.key_averages() if e.key.startswith("aten::_scaled_dot_product") and "math" not in e.key
    ]
    return [out, *grads], {event.key: event.count for event in events}


def assert_near(got, wanted):
    for mine, theirs in zip(got, wanted, strict=True):
        assert mine.shape == theirs.shape
        assert (mine - theirs).abs().max() <= (1e-3 if mine.dtype == torch.float32 else 0.03) * theirs.abs().max()


CASES = [
    *itertools.product([None, EFFICIENT], [None, "boolean", "additive", "learned"], [torch.bfloat16], [32]),
    *itertools.product([FLASH], [None], [torch.bfloat16], [32, 20]),
    *itertools.product([CUDNN], [None, "boolean", "additive"], [torch.bfloat16], [32]),
    (None, "additive", torch.float32, 32),
]


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize(("backend", "mask", "dtype", "width"), CASES)
def test_the_kernel_and_its_results_are_torchs(backend, mask, dtype, width, dropout):
    context = contextlib.nullcontext if backend is None else lambda: sdpa_kernel(backend)
    inputs, options = tensors(mask, dtype, width), {"dropout_p": dropout, "is_causal": mask is None}
    wanted, their_kernels = run(F.scaled_dot_product_attention, inputs, context, **options)
    got, our_kernels = run(ours, inputs, context, **options)
    assert our_kernels == their_kernels and list(our_kernels.values()) == [1, 1]  # so forward ran only once
    assert_near(got, wanted)


@pytest.mark.parametrize("backend", [FLASH, EFFICIENT, CUDNN])
def test_grouped_queries_run_under_each_kernel(backend):
    inputs = tensors(None, kv_heads=2)
    wanted, _ = run(F.scaled_dot_product_attention, inputs, lambda: sdpa_kernel(SDPBackend.MATH), enable_gqa=True)
    got, kernels = run(ours, inputs, lambda: sdpa_kernel(backend), enable_gqa=True)
    assert len(kernels) == 2 and all(backend.name.lower() in name for name in kernels)
    assert_near(got, wanted)


def test_a_float32_mask_goes_with_half_precision():
    q, k, v, mask = tensors("additive")
    assert_near(run(ours, [q, k, v, mask.float()])[0], run(F.scaled_dot_product_attention, [q, k, v, mask])[0])


def check_masked(mask, rows=None, dtype=torch.bfloat16, scale_keys=1, **options):
    """Compares with the formula, and returns the kernel calls."""
    q, k, v = operands(rows or len(mask), *mask.shape[2:], **{"width": 64, **options})
    given = [tensor.to("cuda", dtype) for tensor in (q, k * scale_keys, v, torch.randn_like(q))]
    with kernel_calls() as calls:
        got = both_passes(*given[:3], mask.cuda(), given[3])
    exact = [tensor.double() for tensor in given]
    tolerance = 1e-3 if dtype == torch.float32 else 0.03
    for mine, theirs in zip(got, formula(*exact[:3], mask.cuda(), exact[3]), strict=True):
        assert (mine - theirs).abs().max() <= tolerance * max(theirs.abs().max(), 1)
    return calls


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", NAMED)
def test_each_kind_of_mask_takes_its_kernels(name, dtype):
    mask, *expected = NAMED[name]
    assert kinds(check_masked(mask, max(len(mask), 2), dtype)) == expected[dtype == torch.float32]


LONG = 700  # several of a kernel's blocks, and not a whole number of them
APART, PADDING = distance(LONG), real((LONG,), (300,), (2,), length=LONG)
PACKED = documents((1, 330, 1, 1, 367), (LONG,), (129, 571))
LONG_MASKS = {
    "left padding": (APART >= 0) & PADDING.flip(3),
    "documents": (APART >= 0) & PACKED,
    "documents in a window": (APART >= 0) & (APART < 200) & PACKED,
    "a padded window": (APART >= 0) & (APART < 200) & PADDING,
    "a padded window on both sides": (APART.abs() < 150) & PADDING,
    "cross attention": PADDING.expand(-1, 1, 333, -1),
    "a share of the documents": ((APART >= 0) & PACKED)[:, :, torch.arange(LONG) // 175 % 2 == 1],
}


@pytest.mark.parametrize("name", LONG_MASKS)
def test_the_variable_length_kernel_on_long_rows(name):
    for dtype, width in ((torch.bfloat16, 128), (torch.float16, 20)):
        assert set(kinds(check_masked(LONG_MASKS[name], dtype=dtype, width=width))) == {"varlen"}


@pytest.mark.parametrize("backend", [FLASH, EFFICIENT, CUDNN])
def test_each_kernel_leaves_padded_queries_out_of_its_backward_pass(backend):
    """Padded keys get huge scores, which would overflow if a padded query took part."""
    with sdpa_kernel(backend):
        first, *_ = check_masked((APART >= 0) & PADDING, scale_keys=torch.where(PADDING.mT, 1, 100))
        check_masked(((APART >= 0) & PADDING)[:, :, LONG // 2 :])  # the second of two ranks' queries
    assert first.kind == "causal" and first.kernel in backend.name.lower()


def test_right_padding_runs_on_the_kernel_that_torch_picks():
    q, k, v = (tensor.to("cuda", torch.bfloat16).requires_grad_() for tensor in operands(3, LONG, LONG, width=64))
    _, theirs = run(F.scaled_dot_product_attention, [q, k, v], is_causal=True, enable_gqa=True)
    causal, padded = check_masked((APART >= 0) & PADDING)
    assert all(causal.kernel in name for name in theirs) and padded.kind == "varlen"


def test_masked_tiles(monkeypatch):
    monkeypatch.setattr(mask_spans, "is_dense", lambda shape: False)  # as if the mask were made from vectors
    monkeypatch.setattr(mask_dispatch, "tile_shape", lambda device_type: (256, 256))
    tiled_attention._prepare.cache_clear()
    calls = check_masked((APART >= 0) & (APART % 3 != 1) & PADDING.flip(3))
    assert len(calls) > 3 and {call.kernel for call in calls} == {"efficient"}


def test_random_masks_give_the_formula():
    with sdpa_kernel([FLASH, EFFICIENT]):  # cuDNN would build a kernel for each shape
        for seed in range(150):
            check_masked(*random_mask(random.Random(seed)), heads_first=seed % 3 == 0)


@pytest.mark.parametrize("name", ["right padding", "documents", "window", "holes"])
def test_backward_drops_the_weights_that_forward_dropped(name):
    mask = NAMED[name][0].cuda()
    q, k, _ = (0.3 * tensor.to("cuda", torch.bfloat16) for tensor in operands(len(mask), 24, 24, width=24))
    v, grad = torch.eye(24).to(k).expand_as(k).contiguous(), torch.randn_like(q)  # the output is then the weights
    got = both_passes(q, k, v, mask, grad, dropout=0.25)
    kept = got[0] != 0
    assert kept[mask.expand_as(kept)].double().mean().item() == pytest.approx(0.75, abs=0.06)
    assert_near(got, formula(q.double(), k.double(), v.double(), mask, grad.double(), kept.double() / 0.75))


@pytest.fixture(scope="module")
def alone():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield DeviceMesh.from_group(dist.group.WORLD, "cuda")
    dist.destroy_process_group()


def three_layers(attend):
    def forward(m, x, mask):
        for layer in m.layers:
            x = x + attend(layer(x).unflatten(-1, (2, 64)).transpose(1, 2), mask).transpose(1, 2).flatten(2)
        return x

    return Net(forward, layers=nn.ModuleList(nn.Linear(128, 128) for _ in range(3))).to("cuda", torch.bfloat16)


def padded(q, mask):
    causal = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).tril()
    return F.scaled_dot_product_attention(q, q, q, causal & mask)


@pytest.mark.parametrize(("flex", "backend"), [(False, "eager"), (False, "inductor"), (True, "eager")])
def test_a_step_waits_for_the_device_once(alone, flex, backend):
    twin = three_layers(padded)
    model = three_layers((lambda q, mask: flex_attention(q, q, q, block_mask=mask)) if flex else padded)
    model.load_state_dict(twin.state_dict())
    model = autoshard.auto_parallelize(model, alone, backend=backend)
    for shorter in (30, 99):
        x, keys = torch.randn(2, 200, 128).to("cuda", torch.bfloat16), real((200,), (shorter,), length=200).cuda()
        mask, own = keys, keys[:, 0, 0]
        if flex:
            mask = create_block_mask(lambda b, h, i, j, own=own: (i >= j) & own[b, j], 2, None, 200, 200)
        with warnings.catch_warnings(record=True) as caught, kernel_calls() as calls:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                out = model(x, mask)
                out.backward(x)
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(item.message) for item in caught) == 1
    assert kinds(calls) == ["causal", "varlen"] * 3
    assert_near([out], [twin(x, keys)])
