"""In whole models, masks reach the right kernels with one read by the host, and are priced as those kernels."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask

import autoshard
from autoshard.costs.attention import masked_kernels
from autoshard.kernels import tiled_attention
from tests.attention_calls import HostReads, kernel_calls, kinds, varlen_on_cpu
from tests.jobs import tiny_llama
from tests.twins import FreeLinks, Net, close, forcing, on_ranks, parallelize, picked, rows, step_both, warned, weight

H100 = autoshard.CostModel.preset("h100", memory_overlap=1.0)  # so that attention is priced by its arithmetic alone


def padded(lengths, length=None):
    """The labels of padding count too, so that the loss reads what padded queries give."""
    mask = (torch.arange(length or max(lengths)) < torch.tensor(lengths)[:, None]).long()
    tokens = torch.randint(33, mask.shape)
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens}


def train(mesh, model, twin, batch, whole_step=False):
    """Takes a step beside the twin. Returns the kinds of the kernel calls, and how often the host read masks."""
    own = {name: tensor if mesh is None else rows(mesh, tensor) for name, tensor in batch.items()}
    with kernel_calls() as calls, HostReads() as reads:
        loss = model.forward_backward(**own) if whole_step else model(**own).loss
        if not whole_step:
            loss.backward()
    whole = twin(**batch).loss
    close(loss, whole if model.plan.join_batches else twin(**own).loss)
    whole.backward()
    step_both(model, twin)
    return kinds(calls), reads.count


def llama(layers=3):
    return tiny_llama(num_hidden_layers=layers, num_attention_heads=4, num_key_value_heads=2, use_cache=False)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("joined", "recomputes", "backend"),
    [(False, True, "eager"), (True, False, "eager"), (True, True, "inductor"), (False, False, "inductor")],
)
@on_ranks(2)
def test_padding_runs_as_causal_attention_with_one_read(mesh, joined, recomputes, backend):
    twin, calls = llama().train(), 6 if recomputes else 3
    if recomputes:
        twin.gradient_checkpointing_enable({"use_reentrant": False})
        twin.disable_input_require_grads()
    model = parallelize(twin, mesh, join_batches=joined, param_fraction=0.5, backend=backend)
    with varlen_on_cpu():
        for length in (12, 9):  # the second makes the length symbolic
            train(mesh, model, twin, padded([length, 3, 5, length]))
        assert train(mesh, model, twin, padded([10, 4, 7, 2])) == (["causal", "varlen"] * calls, 1)
        assert train(mesh, model, twin, padded([11] * 4)) == (["causal"] * calls, 1)
    assert train(mesh, model, twin, padded([10, 4, 7, 10])) == (["causal", "plain"] * calls, 1)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("factor", "split"), [(2, "sequence"), (1, "head")])
@on_ranks(2)
def test_padding_under_context_and_tensor_parallelism(mesh, factor, split):
    twin = llama(2)
    model = parallelize(twin, mesh, batch_axes=(), cost_model=FreeLinks.preset("cpu"))
    with varlen_on_cpu(), forcing(tiled_attention.FORWARD, [factor]):
        train(None, model, twin, padded([16, 5, 11]))
        calls, reads = train(None, model, twin, padded([3, 16, 12]))
    assert model.plan.attention == (split,) and reads == 1
    assert "causal" in calls and "masked" not in calls


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("joined", "pipeline"), [(True, False), (False, False), (True, True)])
@on_ranks(2)
def test_each_microbatch_is_read_once(mesh, joined, pipeline):
    a_block_on_each_stage = {"pipeline_axis": "dp", "cost_model": FreeLinks.preset("cpu")}
    twin, options = llama(2), a_block_on_each_stage if pipeline else {}
    model = parallelize(twin, mesh, microbatches=2, join_batches=joined, **options)
    batch = padded([9, 3, 5, 2, 4, 8, 7, 1])
    train(None if pipeline else mesh, model, twin, batch, whole_step=True)
    calls, reads = train(None if pipeline else mesh, model, twin, batch, whole_step=True)
    assert reads == 2 and "causal" in calls and "masked" not in calls


@on_ranks(2)
def test_layers_that_eager_code_calls_do_not_each_read_its_mask(mesh):
    def forward(m, x, real):
        mask = torch.ones(6, 6, dtype=torch.bool).tril() & real[:, None, None]
        for layer in m.layers[: 1 + real.any().item()]:
            x = layer(x, mask)
        return x

    def attend(m, x, mask):
        return F.scaled_dot_product_attention(m.linear(x), x, x, mask)

    twin = Net(forward, layers=nn.ModuleList(Net(attend, linear=nn.Linear(8, 8)) for _ in range(2)))
    model, inputs = parallelize(twin, mesh, join_batches=False), (torch.randn(2, 1, 6, 8), torch.rand(2, 6) < 0.7)
    with warned(mesh, "eagerly"), HostReads() as reads:
        close(model(*inputs), twin(*inputs))
    assert model.plan.eager and reads.count == 0


@pytest.mark.slow
@on_ranks(2)
def test_transformers_takes_a_block_mask(mesh):
    twin = tiny_llama(
        hidden_size=32, num_hidden_layers=3, num_attention_heads=2, num_key_value_heads=1, use_cache=False
    )
    flex = copy.deepcopy(twin)
    flex.set_attn_implementation("flex_attention")
    model = parallelize(flex, mesh)
    for _ in range(2):
        tokens, ids = torch.randint(33, (4, 20)), (torch.rand(4, 20) < 0.2).cumsum(1)
        own = rows(mesh, ids)
        mask = create_block_mask(
            lambda b, h, i, j, own=own: (i >= j) & (own[b, i] == own[b, j]), 2, None, 20, 20, "cpu"
        )
        ours = model(input_ids=rows(mesh, tokens), labels=rows(mesh, tokens), attention_mask=mask).loss
        dense = (ids[:, :, None] == ids[:, None]).tril().unsqueeze(1)
        theirs = twin(input_ids=tokens, labels=tokens, attention_mask=dense).loss
        close(ours, theirs)
        ours.backward()
        theirs.backward()
        step_both(model, twin)
    assert model._engine.builder.traces == 1


def windowed():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 33, "num_hidden_layers": 4, "use_cache": False}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    layers = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}
    return transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**sizes, **heads, **layers))


@on_ranks(2)
def test_two_masks_are_read_together(mesh):
    twin = windowed()
    model = parallelize(twin, mesh)
    with varlen_on_cpu():
        assert train(mesh, model, twin, padded([12] * 4)) == (["causal"] * 2 + ["varlen"] * 2, 1)
        assert train(mesh, model, twin, padded([12, 5, 2, 9]))[1] == 1


@pytest.mark.slow
@on_ranks(2)
def test_a_mask_that_depends_on_no_input_is_read_once_for_each_length(mesh):
    twin = windowed()
    model, reads = parallelize(twin, mesh), []
    for length in (12, 12, 9, 10, 9):
        tokens = torch.randint(33, (2, length))
        reads.append(train(mesh, model, twin, {"input_ids": tokens, "labels": tokens})[1])
    assert reads == [1, 0, 1, 1, 0]


@on_ranks(2)
def test_dropout_under_a_mask_is_the_same_in_both_passes(mesh):
    def forward(m, x, v, real):
        mask = torch.ones(16, 16, dtype=torch.bool).tril() & real[:, None, None]
        return F.scaled_dot_product_attention(x * m.w, x, v, mask, dropout_p=0.5)

    model, x = parallelize(Net(forward, w=weight(16)), mesh), torch.randn(2, 1, 16, 16)
    v, real = torch.eye(16).repeat(2, 1, 1, 1).requires_grad_(), padded([16, 6])["attention_mask"].bool()
    with kernel_calls() as calls:
        weights = model(x, v, real)  # since v is the identity
    grad = torch.randn_like(weights)
    weights.backward(grad)
    close(v.grad, weights.detach().mT @ grad)
    assert kinds(calls) == ["causal", "plain"] and picked(model, tiled_attention.BACKWARD)
    assert 0.35 < (weights[1, 0, 6:, :6] == 0).float().mean() < 0.65 and not torch.equal(weights, model(x, v, real))


def apart(ids):
    positions = torch.arange(ids.shape[1], device=ids.device)
    return positions[:, None] - positions


def priced(mask, length=4096, dtype=torch.bfloat16):
    """The kernels at which attention is priced, and its predicted time."""

    def forward(m, x, ids):
        return F.scaled_dot_product_attention(x * m.w, x, x, mask and mask(ids), is_causal=mask is None)

    with torch.device("meta"):
        inputs = torch.empty(8, 32, length, 128, dtype=dtype), torch.empty(8, length, dtype=torch.int64)
    plan = autoshard.make_plan(
        Net(forward, w=nn.Parameter(torch.ones(128, dtype=dtype))), (1,), inputs, cost_model=H100
    )
    nodes = [node for node in plan.solver.planner.analysis.joint.nodes if node.target is tiled_attention.FORWARD]
    return nodes and masked_kernels(nodes[0])[0], sum(span.time for span in plan.spans if span.kind == "attention")


def padding(ids):
    return (ids > 0)[:, None, None]


PRICES = {  # the kernel, and the time over that of is_causal=True on cuDNN, from the preset's speeds
    "padding": (lambda ids: (apart(ids) >= 0) & padding(ids), "cudnn", 1),
    "tril": (lambda ids: torch.ones(4096, 4096).tril().bool() & padding(ids), "cudnn", 1),
    "hidden keys": (lambda ids: ~((apart(ids) < 0) | ~padding(ids)), "cudnn", 1),
    "wide window": (lambda ids: (apart(ids) >= 0) & (apart(ids) < 5000) & padding(ids), "cudnn", 1),
    "documents": (lambda ids: ((apart(ids) >= 0) & (ids[:, :, None] == ids[:, None]))[:, None], "flash", 1 / 0.6),
    "window": (lambda ids: (apart(ids) >= 0) & (apart(ids) < 1024), "flash", 7 / 16 / 0.6),
    "both sides": (lambda ids: apart(ids).abs() < 512, "flash", 1 / 2 / 0.6),
    "bidirectional": (lambda ids: padding(ids).expand(-1, 1, 4096, -1), "flash", 2 / 0.6),
}


@pytest.mark.parametrize("name", PRICES)
def test_the_price_is_that_of_the_kernel_that_runs(name):
    mask, kernel, ratio = PRICES[name]
    assert priced(mask) == (kernel, pytest.approx(ratio * priced(None)[1], rel=0.05))


def test_a_mask_with_holes_is_priced_on_the_memory_efficient_kernel():
    kernel, time = priced(lambda ids: (apart(ids) >= 0) & (apart(ids) % 2 == 0))
    assert kernel == "efficient" and time > priced(None)[1] / 0.35


def test_the_windows_of_transformers_are_found():
    with torch.device("meta"):
        model, tokens = windowed(), torch.zeros(2, 64, dtype=torch.int64)
    for given, expects in (("attention_mask", "causal"), ("position_ids", "sequences")):
        plan = autoshard.make_plan(model, (2,), (), {"input_ids": tokens, "labels": tokens, given: tokens})
        nodes = [node for node in plan.solver.planner.analysis.joint.nodes if node.target is tiled_attention.FORWARD]
        found = [(node.argument("window"), node.argument("expects"), node.argument("triangular")) for node in nodes]
        assert found == [(0, expects, True)] * 2 + [(4, expects, True)] * 2
