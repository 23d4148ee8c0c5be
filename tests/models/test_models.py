"""Features of real models: checkpointing, custom autograd, randomness, experts, Hugging Face and peft."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

import autoshard
from tests.twins import (
    FreeLinks,
    Net,
    Watch,
    close,
    gather,
    mlp,
    on_ranks,
    parallelize,
    place,
    random_costs,
    rows,
    step_both,
    train_both,
    verify,
    warned,
    weight,
)


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_checkpointing_replays_its_dropout(mesh, reentrant):
    def forward(m, x):
        def inner(h):
            dropped = F.dropout(h.exp(), 0.5)
            return m.last(dropped.sin()), dropped.detach()

        return checkpoint(inner, m.first(x), use_reentrant=reentrant)

    twin, x = Net(forward, first=nn.Linear(8, 32), last=nn.Linear(32, 8)), torch.randn(4, 8)
    model = parallelize(twin, mesh, param_fraction=0.5)
    y, dropped = model(rows(mesh, x))
    y.sin().mean().backward()
    kept = gather(mesh, dropped).flatten(0, 1) != 0
    assert 0.3 < kept.float().mean() < 0.7
    twin.last((twin.first(x).exp() * kept * 2).sin()).sin().mean().backward()
    step_both(model, twin)
    assert any(span.recomputed for span in model.plan.spans)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x.round() * scale, x.sum()

    @staticmethod
    def backward(ctx, grad, total):
        x, scale = ctx.saved_tensors
        return -grad.clamp(-0.01, 0.01) * scale + total, (grad * x).sum(0)


class WithAuxiliaryLoss(torch.autograd.Function):
    """Sends a gradient that does not come from the incoming one, as mixture-of-experts code does."""

    @staticmethod
    def forward(ctx, x, loss):
        ctx.save_for_backward(loss)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.ones_like(ctx.saved_tensors[0])


@pytest.mark.parametrize("seed", [1, 2])
@on_ranks(2)
def test_autograd_functions_and_tensor_hooks_see_the_global_gradient(mesh, seed):
    def forward(m, x):
        y = m.net(x)
        if y.requires_grad:
            y.register_hook(lambda grad: grad / grad.norm() - grad.mean(0))
        return WithAuxiliaryLoss.apply(Reversed.apply(3 * y, m.scale)[0], m.other(x).square().mean())

    twin = Net(forward, net=mlp(), other=mlp(), scale=weight(8))
    model = parallelize(twin, mesh, param_fraction=0.5, cost_model=random_costs(seed))
    train_both(mesh, model, twin, torch.randn(6, 8))


@on_ranks(2)
def test_hooks_on_modules_and_parameters_take_effect(mesh):
    twin = mlp()
    twin[0].register_forward_hook(lambda module, args, result: 2 * result)
    twin[2].register_forward_pre_hook(lambda module, args: args[0] + 1)
    twin[2].register_full_backward_hook(lambda module, grads, _: (3 * grads[0],))
    model = parallelize(twin, mesh, param_fraction=0.5)
    for net in (model, twin):
        net.get_parameter("0.weight").register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    train_both(mesh, model, twin, torch.randn(4, 8))


@on_ranks(2)
def test_weight_and_spectral_norm(mesh):
    twin = mlp()
    nn.utils.parametrizations.weight_norm(twin[0])
    nn.utils.parametrizations.spectral_norm(twin[2])
    train_both(mesh, parallelize(twin, mesh, param_fraction=0.55), twin, torch.randn(4, 8), steps=2)


@pytest.mark.parametrize("alike", [True, False])
@on_ranks(2, 2)
def test_shards_and_steps_draw_apart_and_replicas_alike(mesh, alike):
    def forward(m, x):
        return F.dropout(x * m.w, 0.5), F.dropout(x * m.w, 0.5), torch.randn(64) * m.w

    def run():
        torch.manual_seed(5 if alike else 5 + place(mesh))
        return [[gather(mesh, y) for y in model(torch.ones(2, 64))] for _ in range(2)]

    model = parallelize(Net(forward, w=nn.Parameter(torch.ones(64))), mesh, torch.ones(2, 64), batch_axes=("dp",))
    first, second = steps = run()
    for dropped in (*first[:2], *second[:2]):
        assert torch.equal(dropped[0], dropped[1]) and torch.equal(dropped[2], dropped[3])
    masks = torch.cat([dropped[::2] for dropped in (*first[:2], *second[:2])]).view(-1, 32)
    assert len(masks.unique(dim=0)) == len(masks) and 0.4 < (masks == 0).float().mean() < 0.6
    assert len(first[2].unique(dim=0)) == 1 and len(torch.cat([first[2][0], second[2][0]]).unique()) == 128
    close(run(), steps)


@pytest.mark.parametrize("seed", [1, 2, 3])
@on_ranks(2)
def test_attention_dropout_has_the_gradient_of_its_own_mask(mesh, seed):
    def forward(m, x):
        q, k, v = (m.q(x) * m.w).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return F.dropout(F.scaled_dot_product_attention(q, k, v, dropout_p=0.4), 0.2).sin().sum()

    def loss(x):
        torch.manual_seed(1)
        return model(x)

    twin = Net(forward, q=nn.Linear(8, 24), w=weight(24)).double()
    x, direction = (rows(mesh, t) for t in torch.randn(2, 4, 6, 8, dtype=torch.float64))
    model = parallelize(twin, mesh, x.requires_grad_(), cost_model=random_costs(seed))
    loss(x).backward()
    slope = (loss(x + 1e-6 * direction) - loss(x - 1e-6 * direction)) / 2e-6
    close(gather(mesh, (x.grad * direction).sum()).mean(), slope, 1e-6)
    assert model(x) != model(x)


@on_ranks(2)
def test_mixture_of_experts(mesh):
    def forward(m, x):
        scores = m.router(x).softmax(-1)
        shares, chosen = scores.topk(2)
        gates = torch.zeros_like(scores).scatter(1, chosen, shares)
        y = torch.einsum("te,teh,ehd->td", gates, torch.einsum("td,edh->teh", x, m.up).tanh(), m.down)
        return y, (F.one_hot(chosen, 4).float().mean((0, 1)) * scores.mean(0)).sum()

    twin = Net(forward, router=nn.Linear(8, 4), up=weight(4, 8, 16), down=weight(4, 16, 8))
    experts = {"up": (Shard(0),), "down": (Shard(0),)}
    assert not verify(twin, mesh, torch.randn(6, 8), constraints=experts, cost_model=random_costs(1)).fallbacks


@torch.library.custom_op("test_models::running_total", mutates_args=())
def running_total(x: torch.Tensor, backwards: bool) -> torch.Tensor:
    return x.flip(0).cumsum(0).flip(0) if backwards else x.cumsum(0)


running_total.register_fake(lambda x, backwards: torch.empty_like(x))
running_total.register_autograd(lambda ctx, grad: (running_total(grad, True), None))


@on_ranks(2)
def test_an_op_without_a_rule_runs_whole_and_warns_once(mesh):
    twin = Net(lambda m, x: running_total(running_total(m.net(x), False), False), net=mlp())
    with warned(mesh, "running_total"):
        model = parallelize(twin, mesh, param_fraction=0.5)
        train_both(mesh, model, twin, torch.randn(4, 8))
        train_both(mesh, model, twin, torch.randn(6, 8))
    assert ["running_total" in item.op for item in model.plan.fallbacks] == [True]


@on_ranks(2)
def test_no_rank_holds_whole_logits_under_vocabulary_parallelism(mesh):
    def forward(m, ids):
        return F.cross_entropy(m.head(m.table(ids[:-1])), ids[1:], ignore_index=3)

    twin = Net(forward, table=nn.Embedding(202, 9), head=nn.Linear(9, 202))
    options = {"batch_axes": (), "cost_model": FreeLinks.preset("cpu"), "constraints": {"*": (Shard(0),)}}
    model, ids = parallelize(twin, mesh, **options), torch.tensor([0, 3, 100, 101, 201, 3, 7, 150])
    model(ids)
    with Watch() as watch:
        model(ids).backward()
    assert (7, 101) in watch.shapes and max(shape.numel() for shape in watch.shapes) < 7 * 202
    twin(ids).backward()
    step_both(model, twin)


def fused_block(m, x):
    q, k, v = (t.unflatten(-1, (4, -1)).transpose(1, 2) for t in m.qkv(x).chunk(3, -1))
    x = x + m.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
    gate, up = m.gate_up(x).chunk(2, -1)
    return m.down(F.silu(gate) * up)


@on_ranks(2)
def test_fused_weights_are_tensor_parallel_without_a_gather(mesh):
    sizes = {"qkv": (64, 192), "out": (64, 64), "gate_up": (64, 256), "down": (128, 64)}
    twin = Net(fused_block, **{name: nn.Linear(*size, bias=False) for name, size in sizes.items()})
    options = {"batch_axes": (), "param_fraction": 0.5, "cost_model": FreeLinks.preset("cpu"), "passes": ()}
    plan = verify(twin, mesh, torch.randn(1, 3, 64), **options)
    assert plan.collectives and max(item.bytes for item in plan.collectives) <= 3 * 64 * 4
    assert plan.placements["out.weight"] == plan.placements["down.weight"] == (Shard(1),)


@pytest.mark.parametrize("attends", [False, True])
@on_ranks(2)
def test_a_long_sequence_is_split_by_position(mesh, attends):
    def forward(m, x):
        y = m.net(m.norm(x))
        if attends:  # with one head, only the queries can be split
            y = F.scaled_dot_product_attention(*[y[:, None]] * 3, attn_mask=m.mask)
        return y.square().mean()

    twin = Net(forward, norm=nn.LayerNorm(5), net=mlp(5, 7), mask=torch.rand(64, 64) < 0.7)
    model, x = parallelize(twin, mesh, batch_axes=(), cost_model=FreeLinks.preset("cpu")), torch.randn(3, 64, 5)
    model(x)
    with Watch() as watch:
        model(x).backward()
    assert (3 * 32, 7) in watch.shapes and (3 * 64, 7) not in watch.shapes
    assert not attends or ((3, 1, 32) in watch.shapes and (3, 1, 64) not in watch.shapes)  # the log-sum-exp
    twin(x).backward()
    step_both(model, twin)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=31, n_embd=16, n_layer=1, n_head=2, n_positions=8, bos_token_id=0, eos_token_id=0)
    ids = torch.randint(31, (4, 6))
    mask = torch.arange(6) < torch.tensor([[2], [3], [6], [5]])
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    return GPT2LMHeadModel(config), batch


@on_ranks(2)
def test_a_hugging_face_model_with_cache_and_dropout_on(mesh):
    twin, batch = gpt2()
    model, mine = parallelize(twin, mesh, param_fraction=0.55), {key: rows(mesh, t) for key, t in batch.items()}
    first, second = model(**mine), model(**mine)
    first.loss.backward()
    assert first.loss != second.loss and len(gather(mesh, first.loss).unique()) == 1
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())
    with torch.no_grad():
        ours, theirs = model.eval()(**mine), twin.eval()(**batch)
    assert type(ours) is type(first) is type(theirs) and model.config.use_cache
    close((ours.loss, ours.logits), (theirs.loss, rows(mesh, theirs.logits)))
    close(ours.past_key_values.layers[0].keys, rows(mesh, theirs.past_key_values.layers[0].keys))


@on_ranks(2)
def test_lora_through_peft(mesh):
    from peft import LoraConfig, get_peft_model

    base, batch = gpt2()
    config = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    mine = {key: rows(mesh, tensor) for key, tensor in batch.items()}
    plan = autoshard.verify(get_peft_model(base, config).eval(), mesh, None, mine, backend="eager", param_fraction=0.55)
    assert ["lora" in name for name, item in plan.parameters.items() if item.trainable] == [True, True]


@on_ranks(2)
def test_forward_may_take_gradients_of_its_own(mesh):
    def forward(m, x):
        score = m.net(x := x.detach().requires_grad_())
        (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
        return score.mean() + (slope.norm(dim=1) - 1).square().mean()

    verify(Net(forward, net=mlp()), mesh, torch.randn(4, 8), param_fraction=0.5)
