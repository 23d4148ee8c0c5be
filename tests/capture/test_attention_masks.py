"""Masks that are causal leave the graph, others stay and are reported, and repeated KV heads are not kept."""

import dataclasses
import json
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

import autoshard
from autoshard._torch.tracing import fake_mode
from autoshard.capture.convert import GraphConverter
from autoshard.capture.masks import constants
from autoshard.capture.masks.constants import constant_subgraph
from autoshard.capture.masks.dropping import is_causal
from autoshard.capture.symbolic import SizeSymbols
from autoshard.kernels.attention import BACKWARD, FORWARD
from autoshard.report.figures import figures
from autoshard.report.page import page
from tests.jobs import tiny_llama
from tests.twins import Net, on_ranks, parallelize, random_costs, train_both, verify, weight

LEAST = torch.finfo(torch.float32).min
H100 = autoshard.CostModel.preset("h100")


def additive(mask):
    return mask if mask.is_floating_point() else torch.where(mask, 0.0, -torch.inf)


def verdict(build, *sizes):
    module = make_fx(torch.func.functionalize(lambda: additive(build(*sizes))[None, None]), tracing_mode="fake")()
    mask = GraphConverter(module, [], SizeSymbols(fake_mode(), []), {}).value(module.graph.output_node().args[0])
    needed = constant_subgraph(mask)
    return needed and is_causal(needed, mask)


def rows(n):
    return torch.arange(n)[:, None]


CAUSAL = {
    "tril": lambda n: torch.ones(n, n, dtype=torch.bool).tril(),
    "not triu": lambda n: torch.ones(n, n).triu(1) == 0,
    "transposed": lambda n: torch.ones(n, n).triu().T.bool(),
    "sliced": lambda n: torch.ones(2 * n, 2 * n, dtype=torch.bool).tril()[:n, :n],
    "positions": lambda n: torch.arange(n) <= rows(n),
    "distance": lambda n: rows(n) - torch.arange(n) >= 0,
    "wide window": lambda n: (torch.arange(n) <= rows(n)) & (torch.arange(n) > rows(n) - n),
    "torch's": nn.Transformer.generate_square_subsequent_mask,
    "filled": lambda n: torch.full((n, n), LEAST).masked_fill(torch.arange(n) < rows(n) + 1, 0).bfloat16(),
    "scaled": lambda n: (1 - torch.ones(n, n).tril()) * -1e9,
}


@pytest.mark.parametrize("name", CAUSAL)
@pytest.mark.parametrize("length", [2, 2**20])
def test_a_causal_mask_is_known_at_any_length(name, length):
    assert verdict(CAUSAL[name], length) is True


def random_mask(seed):
    """A function of the two lengths that builds a causal mask in some way, most often with a slip."""
    draw = random.Random(seed)

    def pick(right, *wrong):
        return draw.choice(wrong) if draw.random() < 0.2 else right

    def build(n, m):
        draw.seed(seed)
        i, j = rows(n), torch.arange(m)
        i = pick(i, i + 1, i - 1, i * 2, i // 2, i.flip(0), i.clamp(max=n - 2), i % 3, i + m - n, i.int(), i.float())
        j = pick(j, j + 1, j // 2 * 2, j.flip(0), j.clamp(max=m - 2), j * (j != 1), j.to(torch.uint8) - 1, j + 2**40)
        ones = torch.ones(n, m, dtype=torch.bool)
        mask = draw.choice([
            lambda: pick(torch.le, torch.lt, torch.ge, torch.ne, torch.eq)(j, i),
            lambda: torch.sub(i, j, alpha=pick(1, 2)) + pick(0, 1, -1) > pick(-1, 0, -2),
            lambda: (j < i) | (pick(torch.eq, torch.ne, torch.ge)(j, i)),
            lambda: ones.tril(pick(0, 1, -1, 2)),
            lambda: ~ones.triu(pick(1, 0, 2, -1)),
            lambda: pick(torch.triu, torch.tril)(ones.T, pick(0, 1)).T,
            lambda: torch.ones(n + 1, m + 1).tril()[pick(slice(n), slice(1, None)), pick(slice(m), slice(1, None))] > 0,
            lambda: torch.ones(2 * n, m).tril()[pick(slice(n), slice(0, None, 2))] > 0,
            lambda: pick(ones.tril(), ones.T.tril().reshape(n, m), ones.tril().flip(0), ones.tril().roll(1, 1)),
        ])()  # fmt: skip
        starts = (torch.arange(max(n, m)) == pick(0, 1, 2)).cumsum(0)
        mask = mask & draw.choice([ones, j > i - pick(n, n - 1, 2), starts[:n, None] == starts[:m]])
        mask = mask | pick(~ones, j == 1, i == 0, (i == 0) & (j == m - 1))
        if draw.random() < 0.5:
            return mask
        return torch.where(mask, pick(0.0, 1.0, LEAST), pick(draw.choice([LEAST, -torch.inf]), -10.0, 0.0, torch.nan))

    return build


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("may_build", [False, True])
def test_a_mask_that_is_nearly_causal_is_never_taken_for_causal(may_build, monkeypatch):
    found = []
    for seed in range(150 * may_build, 150 * may_build + 150):
        n, m = random.Random(seed).choice([(2, 2), (3, 3), (6, 6), (4, 7), (7, 4)])
        if not may_build:
            monkeypatch.setattr(constants, "_MOST_ELEMENTS", max(n, m))
        mask, later = additive(random_mask(seed)(n, m)), torch.ones(n, m, dtype=torch.bool).triu(1)
        causal = bool((mask[later] <= LEAST).all() and (mask[~later] == 0).all())
        truth = True if causal else None if mask.any() else False
        found.append(verdict(random_mask(seed), n, m))
        assert found[-1] is truth or (found[-1] is None and not may_build), seed
    assert found.count(True) > 20 and found.count(None) > 20


def attentions(plan):
    joint = plan.solver.planner.analysis.joint
    return [node for node in joint.nodes if node.target in (FORWARD, BACKWARD)]


def plan_llama(length, dense_mask=False):
    with torch.device("meta"):
        model = tiny_llama(hidden_size=64, num_attention_heads=4, num_key_value_heads=2, use_cache=False).bfloat16()
        tokens = torch.zeros(2, length, dtype=torch.int64)
        mask = torch.empty(2, 1, length, length, dtype=torch.bool) if dense_mask else None
    kwargs = {"input_ids": tokens, "labels": tokens, "attention_mask": mask}
    return autoshard.make_plan(model, (2,), (), kwargs, cost_model=H100)


def test_a_long_llama_has_no_mask_and_keeps_its_kv_heads():
    plan = plan_llama(2**17)
    calls = [(n.argument("mask"), n.argument("is_causal"), n.argument("k").shape[1]) for n in attentions(plan)]
    assert calls == [(None, True, 2)] * 2
    assert not plan.dense_masks and "Dense" not in str(plan)


def test_a_dense_mask_is_reported_with_its_cost(tmp_path):
    plan = plan_llama(2**14, dense_mask=True)
    (mask,) = plan.dense_masks
    assert (mask.shape, mask.made_from, mask.calls, mask.bytes) == ((4, 1, 2**14, 2**14), "argument", 1, 2**29)
    assert mask.time == pytest.approx(sum(span.time for span in plan.spans if span.kind == "attention"))
    unmasked = sum(span.time for span in plan_llama(2**14).spans if span.kind == "attention")
    assert mask.causal_time == pytest.approx(unmasked, rel=1e-3) and unmasked < mask.time
    for text in (str(plan), page(plan), json.dumps(figures(plan))):
        assert "build it in forward" in text
    plan.save(tmp_path / "plan.json")
    assert autoshard.Plan.load(tmp_path / "plan.json") == plan


def test_the_report_shows_what_cuda_and_nccl_take():
    plan = autoshard.make_plan(nn.Linear(4, 4), (2,), torch.empty(2, 4), cost_model=H100)
    assert figures(plan)["reserved_memory"] == 1.5 * 2**30
    assert all("CUDA and NCCL take about 1.50 GiB" in text for text in (str(plan), page(plan)))
    assert "NCCL" not in str(dataclasses.replace(plan, reserved_memory=0))


def test_kernels_have_their_own_prices():
    def seconds(costs=H100, **options):
        net = Net(lambda m, x: F.scaled_dot_product_attention(x * m.w, x, x, **options), w=weight(64)).bfloat16()
        x = torch.empty(1, 8, 8192, 64, dtype=torch.bfloat16, device="meta")
        plan = autoshard.make_plan(net, (1,), x, cost_model=costs)
        return sum(span.time for span in plan.spans if span.kind == "attention")

    cudnn, flash = seconds(), seconds(dropout_p=0.1)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        efficient, alike = seconds(), seconds(autoshard.CostModel.preset("h100", attention_speed=1))
    assert alike == cudnn < flash < efficient


def test_another_default_device_does_not_reach_the_evaluation():
    def forward(m, x):
        return F.scaled_dot_product_attention(x * m.w, x, x, torch.ones(5, 5, device=x.device).cumsum(0).tril() > 0)

    with torch.device("meta"):
        plan = autoshard.make_plan(Net(forward, w=weight(4)), (2,), torch.empty(2, 1, 5, 4))
    assert [node.argument("is_causal") for node in attentions(plan)] == [True, True]


def repeating(kv_heads, use):
    def forward(m, x):
        q, k, v = (layer(x).unflatten(-1, (-1, 4)).transpose(1, 2) for layer in (m.q, m.k, m.v))
        k, v = (t.repeat_interleave(4 // kv_heads, 1) for t in (k, v.detach() if use == "frozen" else v))
        if use == "cast":
            q, k, v = q.double(), k.double(), v.double()
        mask = m.bias if use == "bias" else CAUSAL["positions"](6)
        out = F.scaled_dot_product_attention(q, k, k if use == "same" else v, mask).float()
        return out + k if use == "shared" else out

    widths = {"q": 16, "k": 4 * kv_heads, "v": 4 * kv_heads}
    return Net(forward, bias=weight(4, 6, 6), **{name: nn.Linear(8, width) for name, width in widths.items()})


@pytest.mark.parametrize(
    ("kv_heads", "use", "kept"),
    [(2, "", 2), (1, "", 1), (2, "cast", 2), (2, "bias", 2), (2, "frozen", 2), (2, "shared", 4), (2, "same", 4)],
)
@on_ranks(2)
def test_repeated_kv_heads_give_the_same_gradients(mesh, kv_heads, use, kept):
    twin = repeating(kv_heads, use)
    model = parallelize(twin, mesh, cost_model=random_costs(len(use) + kv_heads))
    train_both(mesh, model, twin, torch.randn(4, 6, 8))
    assert [node.argument("k").shape[1] for node in attentions(model.plan)] == [kept, kept]


@on_ranks(2)
def test_a_grouped_llama_matches_one_process(mesh):
    model = tiny_llama(num_attention_heads=4, num_key_value_heads=2, use_cache=False)
    verify(model, mesh, torch.randint(33, (4, 6)), cost_model=random_costs(1))
