"""Mixtures of experts under every way to split them, and under any routing."""

import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
import transformers.integrations.moe  # for a grouped product in any dtype
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import autoshard
from autoshard._torch import inductor
from autoshard.compile import experts
from autoshard.kernels import routing
from autoshard.kernels.mixture import EXPERTS
from autoshard.rules.expert_shares import EXCHANGE, LOCAL, MASKED, OWN, WIDTH
from tests.late import late_collectives
from tests.twins import (
    Net,
    beside_ddp,
    close,
    forcing,
    on_ranks,
    parallelize,
    picked,
    quiet,
    random_costs,
    rows,
    step_both,
    train_both,
    train_like_ddp,
    weight,
)

COUNT, HIDDEN, TOP = 12, 16, 2
SIZES = {"vocab_size": 48, "hidden_size": HIDDEN, "num_hidden_layers": 2, "num_attention_heads": 2, "use_cache": False}
SIZES |= {"num_key_value_heads": 2, "intermediate_size": 48, "num_experts_per_tok": TOP}
ROUTED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
FAMILIES = {
    "Mixtral": {"num_local_experts": COUNT, **ROUTED},
    "Qwen3Moe": {"num_experts": COUNT, "moe_intermediate_size": 48, **ROUTED},
    "GptOss": {"num_local_experts": COUNT, "head_dim": 8, **ROUTED},
    "DeepseekV3": {"n_routed_experts": COUNT, "moe_intermediate_size": 48, "n_group": 2, "topk_group": 1, **LATENT},
}


def language_model(family):
    fields = SIZES | FAMILIES[family] | ({"first_k_dense_replace": 0} if family == "DeepseekV3" else {})
    config = getattr(transformers, f"{family}Config")(**fields, initializer_range=0.2)
    return transformers.AutoModelForCausalLM.from_config(config)


class Experts(nn.Module):
    """Written by hand, in several spellings. The caller says where each token goes."""

    def __init__(self, spelling="inverse", capacity=None):
        super().__init__()
        self.spelling, self.capacity = spelling, capacity
        self.gate, self.up, self.down = nn.Linear(HIDDEN, TOP), weight(COUNT, HIDDEN, 48), weight(COUNT, 48, HIDDEN)
        self.biases = nn.ParameterList([weight(COUNT, 48), weight(COUNT, HIDDEN)]) if spelling == "biased" else None
        self.up.data /= 4
        self.down.data /= 7

    def forward(self, x, chosen):
        keys, gates = chosen.flatten(), self.gate(x).softmax(-1)
        order = keys.argsort(stable=True)
        counts = (keys.unsqueeze(1) == torch.arange(COUNT, device=x.device)).sum(0)
        offsets = (counts.clamp(max=self.capacity) if self.capacity else counts).cumsum(0).int()
        if self.spelling == "gather":
            index = (order // TOP).unsqueeze(1).expand(-1, HIDDEN)
            y = self.compute(x.gather(0, index), offsets) * gates.flatten()[order].unsqueeze(1)
            return x.scatter_add(0, index, y)
        if self.spelling == "index_add":
            tokens = torch.arange(len(keys), device=x.device).div(TOP, rounding_mode="floor")[order]
            y = self.compute(x.index_select(0, tokens), offsets) * gates.view(-1, 1)[order]
            return torch.zeros_like(x).index_add(0, tokens, y)
        biases = [bias[keys[order]] for bias in self.biases or ()]
        y = self.compute(x.repeat_interleave(TOP, 0)[order], offsets, *biases)
        if self.spelling == "mixing rows":
            y = y.cumsum(0)
        return (y[order.argsort()].view(-1, TOP, HIDDEN) * gates.unsqueeze(-1)).sum(1)

    def compute(self, x, offsets, first=0.0, second=0.0):
        product = torch.ops.transformers.grouped_mm_fallback
        return product(F.gelu(product(x, self.up, offsets) + first), self.down, offsets) + second


def routings(tokens):
    """Even, all to one expert, none to the first ranks' experts, and one rank's tokens all to one."""
    even = torch.randint(COUNT, (tokens, TOP))
    lopsided = even.clone()
    lopsided[: tokens // 2] = 1
    return even, torch.full_like(even, COUNT - 1), even % 2 + COUNT - 2, lopsided


def layers(model):
    return picked(model, EXPERTS)


SPLITS = [
    *[((2,), (factor,)) for factor in (LOCAL, EXCHANGE, MASKED, WIDTH)],
    *[((3,), (factor,)) for factor in (EXCHANGE, MASKED)],
    *[
        ((2, 2), factors)
        for factors in [(LOCAL, EXCHANGE), (EXCHANGE, EXCHANGE), (EXCHANGE, MASKED), (EXCHANGE, WIDTH)]
    ],
    ((2, 2), (MASKED, EXCHANGE)),
]


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize(("shape", "factors"), SPLITS)
@on_ranks()
def test_no_token_is_dropped_under_any_routing(mesh, factors):
    twin, x = (
        Experts(["index_add", "biased", "gather"][max(factors) % 3 or (WIDTH in factors)]),
        torch.randn(7 * mesh.size(), HIDDEN),
    )
    with forcing(EXPERTS, factors), late_collectives():
        model = parallelize(twin, mesh)
        for chosen, chunk_bytes in itertools.product(routings(len(x)), (2**30, 1)):
            with mock.patch.object(routing, "_LEAST_CHUNK_BYTES", chunk_bytes):
                train_both(mesh, model, twin, x, chosen)
    assert layers(model) == {factors}


@on_ranks(2)
def test_a_chunks_rows_travel_while_the_one_before_is_computed(mesh):
    twin, x, events = Experts("index_add"), torch.randn(16, HIDDEN), []

    def recorded(name):
        def method(chunk, rows, real=getattr(routing.DispatchChunk, name)):  # noqa: B008
            events.append((name, chunk.held.start))
            return real(chunk, rows)

        return mock.patch.object(routing.DispatchChunk, name, method)

    with forcing(EXPERTS, (EXCHANGE,)), mock.patch.object(routing, "_LEAST_CHUNK_BYTES", 1):
        model = parallelize(twin, mesh)
        with recorded("start_dispatch"), recorded("start_combine"), recorded("finish_combine"):
            model(x, torch.arange(len(x) * TOP).view(-1, TOP) % COUNT)
    first, second, *_ = sorted({start for _, start in events})
    assert events.index(("start_dispatch", second)) < events.index(("start_combine", first))
    assert events.index(("start_combine", second)) < events.index(("finish_combine", first))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("spelling", ["biased", "gather"])
@on_ranks(2)
def test_inductor_fuses_the_ops_inside_a_layer_once_for_all_counts_of_rows(mesh, spelling):
    twin, x = Experts(spelling), torch.randn(12, HIDDEN)
    spy = mock.patch.object(experts._FusedRun, "__call__", autospec=True, side_effect=experts._FusedRun.__call__)
    with forcing(EXPERTS, (EXCHANGE,)), mock.patch.object(routing, "_LEAST_CHUNK_BYTES", 1), spy as calls:
        model = parallelize(twin, mesh, backend="inductor")
        one_row = torch.zeros(len(x), TOP, dtype=torch.long)
        train_both(mesh, model, twin, x, one_row)  # the second rank gets no rows
        one_row[0, 0] = COUNT - 1
        with mock.patch.object(inductor, "_compile", side_effect=AssertionError("It was compiled again.")):
            for chosen in (one_row, *routings(len(x))):
                train_both(mesh, model, twin, x, chosen)
    assert len({call.args[1] for call in calls.call_args_list}) > 1
    assert all(len(call.args[0]._function._chosen) > 1 for call in calls.call_args_list)  # the compiled code has run


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("factors", [(LOCAL, EXCHANGE), (MASKED, WIDTH)])
@on_ranks(2, 2)
def test_transformers_experts_and_their_balancing_losses(mesh, family, factors):
    twin, tokens = language_model(family), torch.randint(48, (4, 5))
    if family == "GptOss" and WIDTH in factors:  # it interleaves gate and up, which no rule splits
        factors = MASKED, EXCHANGE
    with forcing(EXPERTS, factors):
        model = parallelize(twin, mesh)
        ours = model(input_ids=rows(mesh, tokens), labels=rows(mesh, tokens)).loss
    theirs = twin(input_ids=tokens, labels=tokens).loss
    close(ours, theirs)
    ours.backward()
    theirs.backward()
    step_both(model, twin)
    assert layers(model) == {factors}


@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_masks_for_keys_that_the_router_cannot_give_are_left_out(family):
    """Transformers 5.17 always masks and clamps for keys past the last expert, and later releases do so on request."""
    model, ids = language_model(family), torch.zeros(2, 5, dtype=torch.long)
    for layer in model.model.layers:
        layer.mlp.experts._is_expert_parallel = True
    with quiet():
        plan = autoshard.make_plan(model, (2,), None, {"input_ids": ids, "labels": ids})
    (mixture,) = {node.args[0] for node in plan.solver.planner.analysis.joint.nodes if node.target is EXPERTS}
    assert mixture.stray_keys is None
    assert not any("masked_fill" in str(node.target) for node in (*mixture.forward.nodes, *mixture.backward.nodes))


@pytest.mark.slow
@on_ranks(2)
def test_transformers_experts_stay_split_when_lengths_change(mesh):
    twin = language_model("Qwen3Moe")
    with forcing(EXPERTS, (EXCHANGE,)):
        model = parallelize(twin, mesh)
        for length in (5, 7):
            tokens = torch.randint(48, (4, length))
            close(model(input_ids=rows(mesh, tokens)).logits, rows(mesh, twin(input_ids=tokens).logits))
    assert model._engine.latest.sizes and layers(model._engine.latest.step.plan) == {(EXCHANGE,)}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("backend", ["eager", "inductor"])
@on_ranks(2)
def test_the_number_of_tokens_may_change(mesh, backend):
    twin = Experts("gather")
    with forcing(EXPERTS, (EXCHANGE,)):
        model = parallelize(twin, mesh, backend=backend)
        for tokens in (10, 14, 12, 6):
            train_both(mesh, model, twin, torch.randn(tokens, HIDDEN), routings(tokens)[tokens % 4])
    assert layers(model) == {(EXCHANGE,)}


@pytest.mark.parametrize(("shape", "factors"), [((2,), (OWN,)), ((3,), (OWN,)), ((2, 2), (OWN, MASKED))])
@on_ranks()
def test_ranks_with_their_own_batches_share_out_the_experts(mesh, factors):
    def batch(size):
        return {"x": torch.randn(5 + size, HIDDEN), "chosen": routings(5 + size)[size]}

    with forcing(EXPERTS, factors):
        model, ddp = beside_ddp(Experts("index_add"), mesh)
        train_like_ddp(mesh, model, ddp, batch)
    assert layers(model) == {factors}


@on_ranks(2)
def test_experts_that_other_code_reads_stay_whole_for_ranks_with_their_own_batches(mesh):
    twin = Net(lambda m, x, chosen: m.layer(x, chosen) * m.layer.up.square().mean(), layer=Experts())
    with forcing(EXPERTS, (OWN,)):
        model, ddp = beside_ddp(twin, mesh)
        train_like_ddp(mesh, model, ddp, lambda size: {"x": torch.randn(6, HIDDEN), "chosen": routings(6)[size]})
    assert layers(model) == {(None,)}


@pytest.mark.parametrize(
    ("fields", "cause"), [({"capacity": 3}, "its offsets"), ({"spelling": "mixing rows"}, "aten.cumsum")]
)
def test_a_layer_in_which_the_order_of_rows_matters_stays_as_it_is(fields, cause):
    inputs = torch.randn(8, HIDDEN), routings(8)[0]
    with pytest.warns(autoshard.AutoshardWarning, match=cause):
        assert not picked(autoshard.make_plan(Experts(**fields), (2,), inputs), EXPERTS)
    with quiet():
        assert picked(autoshard.make_plan(Experts(), (2,), inputs), EXPERTS)
        autoshard.make_plan(Experts(**fields), (1,), inputs)  # one rank has no use for expert parallelism


@on_ranks(2)
def test_a_capacity_that_only_a_later_batch_reaches_still_drops_its_tokens(mesh):
    twin = Experts(capacity=40)
    model = parallelize(twin, mesh)
    for tokens in (10, 14, 60):
        train_both(mesh, model, twin, torch.randn(tokens, HIDDEN), routings(tokens)[1])


@on_ranks(2)
def test_random_plans_reach_expert_parallelism(mesh):
    reached = set()
    for seed in (0, 1, 7, 19):
        twin = Experts("index_add")
        model = parallelize(twin, mesh, cost_model=random_costs(seed), param_fraction=0.6, memory_budget="1GiB")
        train_both(mesh, model, twin, torch.randn(12, HIDDEN), routings(12)[seed % 4])
        reached |= layers(model)
    assert (EXCHANGE,) in reached and len(reached) > 1


def test_a_large_model_with_few_tokens_is_expert_parallel_and_the_report_says_so():
    sizes = {"hidden_size": 2048, "num_hidden_layers": 4, "num_experts": 128, "moe_intermediate_size": 768}
    with torch.device("meta"):
        model, ids = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes)), torch.zeros(1, 1024).long()
    options = {
        "cost_model": autoshard.CostModel.preset("h100"),
        "mixed_precision": MixedPrecisionPolicy(torch.bfloat16),
    }
    plan = autoshard.make_plan(model, (2, 8), None, {"input_ids": ids, "labels": ids}, loss_only=True, **options)
    assert "expert parallel (all-to-all)" in str(plan)
    assert plan.step_time <= plan.baselines["FSDP+EP"].step_time < plan.baselines["FSDP"].step_time
    exchanges = [item for item in plan.collectives if item.kind == "all_to_all" and item.bytes > 2**22]
    assert len(exchanges) == 4 * 4 and {cause.module[-7:] for c in exchanges for cause in c.causes} == {"experts"}


def small_qwen():
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_experts": 128, "moe_intermediate_size": 32}
    with torch.device("meta"):
        return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**SIZES | sizes))


@pytest.mark.parametrize(
    ("preset", "dtype", "loops"),
    [("h100", torch.bfloat16, False), ("h100", torch.float16, True), ("a100", torch.bfloat16, True)],
)
def test_experts_are_priced_as_a_loop_where_torch_has_no_grouped_kernel(preset, dtype, loops):
    launch, ids = 1.0, torch.zeros(1, 256, dtype=torch.long)  # a second for each product, so that the time counts them
    costs = autoshard.CostModel.preset(preset, op_overhead={"matmul": launch})
    plan = autoshard.make_plan(small_qwen().to(dtype), (1,), None, {"input_ids": ids, "labels": ids}, cost_model=costs)
    assert 0 < plan.step_time - loops * 128 * 6 * launch < 32  # two grouped products in forward, and four in backward


def test_a_grouped_product_outside_a_layer_is_priced_as_a_loop_too():
    costs = autoshard.CostModel.preset("h100", op_overhead={"matmul": 1.0})
    inputs = torch.randn(8, HIDDEN), routings(8)[0]
    plan = autoshard.make_plan(Experts(capacity=3), (1,), inputs, cost_model=costs)
    assert 0 < plan.step_time - COUNT * 6 < COUNT


def test_float32_experts_under_autocast_draw_a_warning_until_they_get_mixed_precision():
    ids = torch.zeros(1, 8, dtype=torch.long)
    plan = functools.partial(autoshard.make_plan, small_qwen(), (1,), None, {"input_ids": ids, "labels": ids})
    with quiet():
        plan()
    with torch.autocast("cpu", torch.bfloat16):
        with pytest.warns(autoshard.AutoshardWarning, match="layers.0.mlp.experts compute in float32.*mixed_precision"):
            plan()
        with quiet():
            plan(mixed_precision=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
