"""Attention under a boolean mask calls the kernels that the mask's values allow, and gives the formula's result."""

import random

import pytest
import torch

from autoshard.graph.ir import Value
from autoshard.kernels import mask_dispatch, mask_spans, row_program, tiled_attention
from tests.attention_calls import kernel_calls, kinds, varlen_on_cpu

LENGTH = 24
_MASK = Value((1, 1, 1, 1), torch.bool, torch.device("cpu"))
WHOLE = row_program.write(row_program.RowGraph([], [_MASK], [_MASK]))  # the program of a mask that is its own source


def operands(rows, queries, keys, heads=(4, 2), width=8, heads_first=False):
    made = [
        torch.randn(rows, n, h, width).double() for n, h in ((queries, heads[0]), (keys, heads[1]), (keys, heads[1]))
    ]
    return [t.transpose(1, 2).contiguous() if heads_first else t.transpose(1, 2) for t in made]


def both_passes(q, k, v, mask, grad, dropout=0.0):
    """The output and the three gradients. Both passes are seeded alike, as in a step."""
    spans = mask_spans.SPANS([mask], WHOLE, q.shape[2], k.shape[2])
    rest = *mask_spans.READ([spans]), [mask], WHOLE, dropout, 0.3, False
    with torch.random.fork_rng():
        torch.manual_seed(1)
        out, lse = tiled_attention.FORWARD(q, k, v, *rest)
        torch.manual_seed(1)
        results = [out, *tiled_attention.BACKWARD(grad, q, k, v, out, lse, *rest)]
    for result, like in zip(results, (q, q, k, v), strict=True):  # as the ops' fake forms promise
        wanted = tiled_attention.empty_result(like, like.shape[3]).stride()
        assert all(size == 1 or a == b for size, a, b in zip(like.shape, result.stride(), wanted, strict=True))
    return results


def formula(q, k, v, mask, grad, factors=1):
    q, k, v = leaves = [tensor.clone().requires_grad_() for tensor in (q, k, v)]
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    weights = (0.3 * q @ k.mT).masked_fill(~mask, -1e30).softmax(-1) * mask
    out = (weights * factors) @ v
    return [out, *torch.autograd.grad(out, leaves, grad)]


def check(mask, rows=None, **options):
    """Compares with the formula, and returns the kernel calls."""
    q, k, v = operands(rows or len(mask), *mask.shape[2:], **options)
    grad = torch.randn_like(q)
    with kernel_calls() as calls:
        ours = both_passes(q, k, v, mask, grad)
    torch.testing.assert_close(ours, formula(q, k, v, mask, grad))
    return calls


def distance(length=LENGTH):
    return (torch.arange(length)[:, None] - torch.arange(length))[None, None]


def real(*ranges, length=LENGTH):
    """The keys that are no padding, from a range for each row."""
    return torch.tensor([[key in range(*own) for key in range(length)] for own in ranges])[:, None, None]


def documents(*rows):
    ids = torch.stack([torch.arange(len(row)).repeat_interleave(torch.tensor(row)) for row in rows])
    return (ids[:, :, None] == ids[:, None])[:, None]


CAUSAL, ALL = distance() >= 0, distance() < LENGTH
RIGHT = real((24,), (9,), (1,))
PACKED = documents((5, 1, 18), (24,), (1, 12, 11))
NAMED = {  # the mask, and its calls with the variable-length kernel and without
    "ones": (CAUSAL & real((24,), (24,)), ["causal"], ["causal"]),
    "right padding": (CAUSAL & RIGHT, ["causal", "varlen"], ["causal", "plain", "plain"]),
    "all rows padded": (CAUSAL & real((7,), (7,)), ["causal", "varlen"], ["causal", "plain"]),
    "padded queries see nothing": (CAUSAL & RIGHT & RIGHT.mT, ["causal"], ["causal"]),
    "an empty row": (CAUSAL & real((24,), (0,)), ["causal"], ["causal"]),
    "no key at all": (CAUSAL & real((0,), (0,)), ["causal"], ["causal"]),
    "left padding": (CAUSAL & real((24,), (9, 24), (23, 24)), ["varlen"], ["masked"]),
    "documents": (CAUSAL & PACKED, ["varlen"], ["masked"]),
    "window": (CAUSAL & (distance() < 5) & real((24,), (24,)), ["varlen"], ["masked"]),
    "documents in a window": (CAUSAL & (distance() < 8) & PACKED, ["varlen"], ["masked"]),
    "window on both sides": (distance().abs() < 5, ["varlen"], ["masked"]),
    "bidirectional ones": (ALL & real((24,), (24,)), ["plain"], ["plain"]),
    "bidirectional padding": (ALL & RIGHT, ["varlen"], ["masked"]),
    "cross attention": ((ALL & RIGHT)[:, :, :7], ["varlen"], ["masked"]),
    "after a cache": (CAUSAL[:, :, 10:], ["plain", "causal"], ["plain", "causal"]),
    "holes": (CAUSAL & (distance() % 3 != 1), ["masked"], ["masked"]),
}


@pytest.mark.parametrize("varlen", [True, False])
@pytest.mark.parametrize("name", NAMED)
def test_each_kind_of_mask_takes_its_kernels(name, varlen):
    mask, *expected = NAMED[name]
    with varlen_on_cpu(varlen):
        assert kinds(check(mask, max(len(mask), 2))) == expected[not varlen]


def test_right_padding_computes_only_the_padded_queries_again():
    with varlen_on_cpu():
        whole, again = check(CAUSAL & RIGHT)
    assert (whole.rows, whole.queries, whole.keys) == (3, 24, 24)
    assert (again.queries, again.keys) == (15 + 23, 9 + 1)


def test_padded_keys_with_huge_scores_do_not_reach_the_gradients():
    mask, (q, k, v) = CAUSAL & RIGHT, operands(3, LENGTH, LENGTH)
    k = torch.where(RIGHT.mT, k, 1e4 * k)
    grad = torch.randn_like(q)
    ours = both_passes(q.float(), k.float(), v.float(), mask, grad.float())
    torch.testing.assert_close([t.double() for t in ours], formula(q, k, v, mask, grad), atol=1e-4, rtol=1e-4)


def test_long_documents_need_no_mask_without_the_variable_length_kernel():
    assert kinds(check((distance(400) >= 0) & documents((150, 250), (400,)), heads=(1, 1))) == ["causal"] * 3


def test_many_short_documents_are_shared_among_calls():
    """The kernel pads each sequence, so one call for all would take far more memory than the plan counts."""
    with varlen_on_cpu():
        assert kinds(check((distance(200) >= 0) & documents((2,) * 100), heads=(1, 1))) == ["varlen"] * 2


def random_mask(draw):
    """Masks of the usual kinds, joined at random, and sometimes cut to a rank's share of the queries or spoiled."""
    rows, length = draw.randint(1, 3), draw.choice([2, 3, 8, 17, 32])
    apart, positions = distance(length), torch.arange(length)

    def some_range():
        ends = sorted(draw.randint(0, length) for _ in range(2))
        return draw.choice([(length,), (ends[1],), (ends[1],), (ends[0], length), ends])

    def labels():
        starts = torch.tensor([[draw.random() < rate for _ in positions] for _ in range(rows)])
        return starts.cumsum(1)[:, None, :, None]

    mask, rate = (apart >= draw.choice([0, 0, 0, 0, 1, -2, -length])).repeat(rows, 1, 1, 1), draw.choice([0.1, 0.6])
    padding, ids = real(*(some_range() for _ in range(rows)), length=length), labels()
    for chance, term in (
        (0.6, padding),
        (0.2, padding.mT),
        (0.3, ids == ids.mT),
        (0.3, apart <= draw.randint(0, length)),
        (0.05, apart < torch.tensor([2, 3, 5, 50]).view(1, 4, 1, 1)),
    ):
        mask = mask & term if draw.random() < chance else mask
    for chance, term in ((0.1, positions < draw.randint(1, 3)), (0.1, apart == 0), (0.05, ids >= ids.mT)):
        mask = mask | term if draw.random() < chance else mask
    if draw.random() < 0.1:
        mask[-1, 0, draw.randrange(length), draw.randrange(length)] ^= True
    if length >= 8 and draw.random() < 0.3:
        mask = mask[:, :, positions // draw.choice([1, 2, 4]) % 2 == draw.randrange(2)]
    elif length >= 8 and draw.random() < 0.1:
        mask = mask[..., : length // 2]
    return mask[:1] if draw.random() < 0.1 else mask, rows


@pytest.mark.parametrize("varlen", [True, False])
@pytest.mark.parametrize("tiled", [False, True])
def test_random_masks_give_the_formula(varlen, tiled, monkeypatch):
    if tiled:  # as if they were long, and made from vectors
        monkeypatch.setattr(mask_dispatch, "SHORT", 0)
        monkeypatch.setattr(mask_dispatch, "_ALIGNMENT", 2)
        monkeypatch.setattr(mask_spans, "is_dense", lambda shape: False)
        for module in (mask_spans, mask_dispatch):
            monkeypatch.setattr(module, "tile_shape", lambda device_type: (8, 12))
    seen = set()
    try:
        with varlen_on_cpu(varlen):
            for seed in range(1000 * tiled, 1000 * tiled + 150):
                draw = random.Random(seed)
                torch.manual_seed(seed)
                options = {"heads": (4, draw.choice([1, 2, 4])), "width": draw.choice([8, 6])}
                seen.update(kinds(check(*random_mask(draw), **options, heads_first=draw.random() < 0.3)))
    finally:
        tiled_attention._prepare.cache_clear()
    assert seen == {"causal", "plain", "masked", *["varlen"] * varlen}


@pytest.mark.parametrize("varlen", [True, False])
@pytest.mark.parametrize("name", ["right padding", "documents", "after a cache", "holes"])
def test_backward_drops_the_weights_that_forward_dropped(name, varlen):
    mask = NAMED[name][0]
    q, k, _ = operands(len(mask), *mask.shape[2:], width=LENGTH)
    v = torch.eye(LENGTH).double().expand_as(k).contiguous()  # the output is then the weights themselves
    grad = torch.randn_like(q)
    with varlen_on_cpu(varlen):
        ours = both_passes(q, k, v, mask, grad, dropout=0.25)
    kept = ours[0] != 0
    assert kept[mask.expand_as(kept)].double().mean() == pytest.approx(0.75, abs=0.05)
    torch.testing.assert_close(ours, formula(q, k, v, mask, grad, kept.double() / 0.75))
