"""`loss_only`, and the output projection and cross-entropy in chunks."""

import collections

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import autoshard
from autoshard.compile.logits import fused_backward, fused_sums
from autoshard.kernels import logits
from tests.jobs import tiny_llama
from tests.late import late_collectives
from tests.twins import (
    Net,
    close,
    forcing,
    mlp,
    on_ranks,
    parallelize,
    picked,
    random_costs,
    refused,
    rows,
    train_both,
)

CLASSES, BY_ROW, BY_CLASS = 60, 0, 1


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def entropy(scores, labels, **options):
    return F.cross_entropy(scores.reshape(-1, CLASSES), labels.reshape(-1), **options)


CHUNKED = {
    "plain": lambda m, h, y: entropy(m.head(h), y),
    "shifted": lambda m, h, y: entropy(m.head(h)[:, :-1], y[:, 1:], reduction="sum") / 30,
    "capped": lambda m, h, y: entropy((m.head(h) / 0.7).tanh() * 3, y),
    "tied": lambda m, h, y: entropy(h @ m.table.weight.T * 0.3, y, weight=torch.linspace(1, 2, CLASSES)),
    "by token": lambda m, h, y: entropy(h @ m.columns, y, reduction="none").square().mean() / 10,
    "frozen head": lambda m, h, y: entropy(h @ m.columns.detach(), y),
}
WHOLE = {
    "smoothed": lambda m, h, y: entropy(m.head(h), y, label_smoothing=0.1),
    "read twice": lambda m, h, y: entropy(z := m.head(h), y) + z.logsumexp(-1).square().mean() / 10,
    "custom backward": lambda m, h, y: entropy(Doubled.apply(m.head(h)), y),
}


def classifier(loss):
    members = {"table": nn.Embedding(CLASSES, 8), "head": nn.Linear(8, CLASSES), "body": mlp()}
    return Net(lambda m, x, y: loss(m, m.body(m.table(x)), y), columns=nn.Parameter(torch.randn(8, CLASSES)), **members)


def batch(mesh, length=5):
    x, y = torch.randint(CLASSES, (2, 2 * mesh.size(), length))
    return x, y.masked_fill(torch.rand(y.shape) < 0.3, -100)


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("name", CHUNKED)
@pytest.mark.parametrize(("shape", "factors"), [((3,), (BY_CLASS,)), ((2, 2), (BY_ROW, BY_CLASS))])
@on_ranks()
def test_chunks_compose_with_the_split_of_the_vocabulary(mesh, name, factors):
    twin = classifier(CHUNKED[name])
    with forcing(logits.FORWARD, factors), forcing(logits.BACKWARD, factors), late_collectives():
        model = parallelize(twin, mesh, loss_only=True)
        train_both(mesh, model, twin, *batch(mesh))
    assert picked(model, logits.FORWARD) == picked(model, logits.BACKWARD) == {factors}


@pytest.mark.parametrize("name", WHOLE)
@on_ranks(2)
def test_any_other_use_of_the_logits_keeps_them(mesh, name):
    twin = classifier(WHOLE[name])
    model = parallelize(twin, mesh, loss_only=True)
    train_both(mesh, model, twin, *batch(mesh))
    assert not picked(model, logits.FORWARD)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(("seed", "backend"), [(0, "eager"), (1, "eager"), (2, "eager"), (3, "inductor")])
@on_ranks(2)
def test_random_plans_and_changing_lengths(mesh, seed, backend):
    twin = classifier(CHUNKED["shifted"])
    model = parallelize(twin, mesh, loss_only=True, cost_model=random_costs(seed), backend=backend)
    for length in (5, 7, 6):
        train_both(mesh, model, twin, *batch(mesh, length))
        assert picked(model, logits.FORWARD)


@on_ranks(2)
def test_a_language_model_returns_only_its_loss_unless_gradients_are_off(mesh):
    twin, tokens = tiny_llama(), torch.randint(33, (4, 7))
    model, mine = (
        parallelize(twin, mesh, loss_only=True),
        {"input_ids": rows(mesh, tokens), "labels": rows(mesh, tokens)},
    )
    ours, theirs = model(**mine), twin(input_ids=tokens, labels=tokens)
    assert ours.logits is None and picked(model, logits.FORWARD)
    close(ours.loss, theirs.loss)
    with torch.no_grad():
        close(model(**mine).logits, rows(mesh, theirs.logits))
    with refused("must return a loss.*Pass labels"):
        model(input_ids=mine["input_ids"])
    precision = MixedPrecisionPolicy(torch.bfloat16)
    autoshard.verify(twin, mesh, None, mine, loss_only=True, backend="eager", mixed_precision=precision)


@on_ranks(2)
def test_the_planner_takes_chunks_where_whole_logits_do_not_fit(mesh):
    twin, (x, y) = classifier(CHUNKED["plain"]), batch(mesh, 500)
    examples = rows(mesh, x), rows(mesh, y)
    assert not picked(autoshard.make_plan(twin, (2,), examples), logits.FORWARD)
    with pytest.raises(autoshard.MemoryBudgetError) as caught:
        parallelize(twin, mesh, *examples, memory_budget=1)
    model = parallelize(twin, mesh, *examples, memory_budget=caught.value.smallest)
    again = parallelize(twin, mesh, *examples, plan=model.plan)
    assert picked(model, logits.FORWARD) and again.plan.decisions == model.plan.decisions
    train_both(mesh, again, twin, x, y)


Named = collections.namedtuple("Named", "scores loss")


@pytest.mark.parametrize("traceable", [True, False])
@on_ranks(2)
def test_the_loss_is_a_field_a_key_or_the_first(mesh, traceable):
    for pack, unpack in [(lambda a, b: Named(b, a), reversed), (lambda a, b: {"loss": a, "y": b}, dict.values)]:

        def forward(m, x, pack=pack):
            y = m.body(x) if traceable or x.sum() < 1e9 else None
            return pack(y.sum(), y)

        model = parallelize(Net(forward, body=mlp()), mesh, loss_only=True, join_batches=False)
        loss, other = unpack(model(torch.randn(3, 8)))
        assert loss.requires_grad and other is None
    model = parallelize(Net(lambda m, x: (m.body(x).sum(), [x + 1]), body=mlp()), mesh, loss_only=True)
    assert model(torch.randn(3, 8))[1] == [None]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("dtype", "scales"), [(torch.bfloat16, [0.5, 3.0]), (torch.float32, [1.0])])
def test_the_fused_chunks_of_a_gpu_give_the_results_of_the_plain_ones(dtype, scales):
    torch.manual_seed(0)
    given = torch.randn(6, 8, dtype=dtype), torch.randn(50, 8, dtype=dtype), torch.randn(50, dtype=dtype)
    given += (torch.randint(50, (6, 1)),)
    lse, _ = sums = logits.FORWARD(*given, scales, 1)
    torch.testing.assert_close(fused_sums(*given, scales, 1), sums)
    given += lse, torch.randn(6, 1), torch.randn(6, 1), scales, [True] * 3
    torch.testing.assert_close(fused_backward(*given), logits.BACKWARD(*given))


def test_a_label_outside_the_vocabulary_is_an_error():
    with pytest.raises(RuntimeError, match="outside the vocabulary"):
        logits.FORWARD(torch.randn(2, 4), torch.randn(40, 4), None, torch.tensor([[3], [40]]), [1.0], 1)


def test_the_plan_holds_no_logits_and_the_report_says_what_they_cost():
    with torch.device("meta"):
        model, tokens = tiny_llama(), torch.zeros(4, 8192, dtype=torch.long)
        model.resize_token_embeddings(32000, mean_resizing=False)
    batch, size = {"input_ids": tokens, "labels": tokens}, 4 * tokens.numel() * 32000
    whole, chunked = (autoshard.make_plan(model, (2,), None, batch, loss_only=flag) for flag in (False, True))
    assert chunked.peak_memory < size / 4 and "would save" not in str(chunked)
    assert "loss_only=True" in str(whole)
    assert whole.logits_memory == pytest.approx(whole.peak_memory - chunked.peak_memory, rel=0.1)


def wide_vocabulary_plan(mesh, length, **options):
    sizes = {"hidden_size": 1024, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 8}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32000, use_cache=False, **sizes))
        tokens = torch.zeros(4, length, dtype=torch.long)
    options["cost_model"] = autoshard.CostModel.preset("h100")
    return autoshard.make_plan(model, mesh, None, {"input_ids": tokens, "labels": tokens}, **options)


def test_a_plan_for_gpus_counts_their_chunks_although_it_is_traced_on_a_cpu():
    plan = wide_vocabulary_plan((1,), 2048, loss_only=True)
    held = max(span.memory for span in plan.spans if span.module == "lm_head" and span.phase == "forward")
    before = max(span.memory for span in plan.spans if span.module == "model.norm" and span.phase == "forward")
    assert held - before > 0.5 * 4 * 8192 * logits.chunk_width(8192, 32000, "cuda")


@pytest.mark.parametrize("mesh", [{"dp": 2}, {"pp": 2}])
def test_a_microbatched_step_chunks_its_logits_only_where_that_pays(mesh):
    options = {"microbatches": 2, "pipeline_axis": "pp" if "pp" in mesh else None, "offload": False}
    roomy = wide_vocabulary_plan(mesh, 8192, **options)
    assert not roomy.chunked_logits and "loss_only=True would save" in str(roomy)
    tight = wide_vocabulary_plan(mesh, 8192, memory_budget=int(0.7 * roomy.peak_memory), **options)
    assert tight.chunked_logits and "computed in chunks" in str(tight)
