"""A long Python loop becomes one op in each pass, and the results are still those of one process."""

import copy
import random
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import autoshard
from autoshard.capture.blocks.template import BlockTemplate
from autoshard.kernels.loop import LOOP
from tests.capture.test_block_tracing import check_against_eager, trace
from tests.twins import (
    FreeLinks,
    Net,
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
    weight,
)

STEPS, WIDTH = 28, 4
ROLLED, UNROLLED = {}, {}


def rolled(function):
    ROLLED[function.__name__] = function


def unrolled(function):
    UNROLLED[function.__name__] = function


def zeros(x):
    return x.new_zeros(x.shape[0], x.shape[2])


@rolled
def recurrence(m, x):
    h, states = zeros(x), []
    for t in range(x.shape[1]):
        h = torch.tanh(m.inner(h) + x[:, t])
        states.append(h)
    return torch.stack(states, 1)


@rolled
def forward_substitution(m, x):
    system = (x @ x.mT).tril(-1) / STEPS
    for i in range(1, STEPS):
        row, corner = system[..., i, :i].clone(), system[..., :i, :i].clone()
        system[..., i, :i] = row + (row.unsqueeze(-1) * corner).sum(-2)
    return system @ x


@rolled
def buffer_that_is_its_own_state(m, x):
    out = x.clone()
    for t in range(1, STEPS):
        out[:, t] += (out[:, t - 1] * 1).sin() * m.gate.sigmoid()
    return out


@rolled
def unbound_and_reversed(m, x):
    h, states = zeros(x), []
    for step, gate in zip(reversed(x.unbind(1)), x.sigmoid().split(1, dim=1), strict=True):
        h = h * gate[:, 0] + step
        states.insert(0, h[:, None])
    return torch.cat(states, dim=-2)


@rolled
def two_loops_in_a_row(m, x):
    h, first, second = zeros(x), [], []
    for t in range(STEPS):
        first.append(h := h * 0.5 + x.select(1, t))
    for item in first:
        second.append(h := (h * item).sin())
    return torch.stack(second, -2) + first[7][:, None] + sum(second)[:, None]


@rolled
def sums_in_place_with_the_index(m, x):
    total, previous = zeros(x), x[:, 0] * 1
    for t in range(STEPS):
        current = x.transpose(0, 1)[t] * 1
        total += (current - previous).square() / (t + 1)
        previous = current
    return total[:, None] + x


@rolled
def states_that_swap(m, x):
    a, b = x[:, 0] * 1, x[:, 1] * 1
    for t in range(STEPS):
        a, b = b.cos(), torch.where(a > 0, a, 0.0) * 0.5 + x[:, -1 - t] * torch.tensor(0.5)
    return (a * b)[:, None] + x


@rolled
def cell(m, x):
    h, out = zeros(x), torch.empty_like(x)
    for t, step in enumerate(x.transpose(0, 1)):
        out[:, t, :] = h = m.cell(step, h)
    return out


@rolled
def heads_and_a_short_inner_loop(m, x):
    state, outputs = x.new_zeros(x.shape[0], 2, 2, 2), []
    heads = x.unflatten(-1, (2, 2))
    for t in range(STEPS):
        key = heads[:, t, :, :, None]
        for _ in range(3):
            state = (state + key @ key.mT).tanh()
        outputs.append((state @ key).flatten(1))
    return torch.stack(outputs, 1)


@rolled
def unused_chain_and_no_grad(m, x):
    h, other = zeros(x), zeros(x)
    for t in range(STEPS):
        other = m.inner(other + x[:, t])  # its weights must get no gradient, not even zeros
        with torch.no_grad():
            scale = h.abs().amax(-1, keepdim=True) + 1
        h = h / scale + x[:, t]
    return h[:, None] + x


@rolled
def checkpointed_steps(m, x):
    h = zeros(x)
    for t in range(STEPS):
        h = checkpoint(lambda h, step: (h @ m.inner.weight.T + step).tanh(), h, x[:, t], use_reentrant=False)
    return h[:, None] + x


@rolled
def overlapping_reads_and_shrinking_slices(m, x):
    out = torch.zeros_like(x)
    for t in range(STEPS - 1):
        out[:, t] = x[:, t : t + 2].sum(1) * x[:, t:].sin().sum(1) + x.mean(1)
    return out


class Tripled(torch.autograd.Function):
    """Passes its first input on, and gives the second a gradient without reading it."""

    @staticmethod
    def forward(ctx, x, other):
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad, 3 * grad


@rolled
def buffer_into_a_custom_function(m, x):
    out = x * 2
    for t in range(STEPS):
        out[:, t] = x[:, t].sin()
    return Tripled.apply(x, out)


tripled = Tripled.apply  # which no patch of the class reaches


@unrolled
def buffer_into_a_bound_function(m, x):
    out = x * 2
    for t in range(STEPS):
        out[:, t] = x[:, t].sin()
    return tripled(x, out)


@unrolled
def state_into_a_bound_function(m, x):
    h = zeros(x)
    for t in range(STEPS):
        h = (h + x[:, t]).sin()
    return tripled(x[:, 0] * 2, h)


class Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        h = zeros(x)
        for t in range(STEPS):
            h = h + x[:, t]
        return h

    @staticmethod
    def backward(ctx, grad):
        return grad[:, None].expand(-1, STEPS, -1)


@unrolled
def loop_inside_a_bound_function(m, x, scan=Scan.apply):
    return scan(x)


@unrolled
def custom_function_inside(m, x):
    h = zeros(x)
    for t in range(STEPS):
        h = Tripled.apply(h.sin(), x[:, t].cos()) + x[:, t]
    return h[:, None] * 0.1 + x


@unrolled
def a_state_for_each_layer(m, x):
    states = [(zeros(x), torch.ones(WIDTH), x[:, 0].clone()) for _ in range(STEPS)]
    states[20][0].copy_(x[:, 1])
    return (states[20][0] * states[21][1] + states[22][2].mul_(2) + states[23][2])[:, None] + x


@unrolled
def rows_interact(m, x):
    h = zeros(x)
    for t in range(STEPS):
        h = (h + x[:, t]).tanh()
        h = h - h.mean(0)
    return h[:, None] + x


@unrolled
def list_of_views_that_change_later(m, x):
    x, seen = x.clone(), []
    for t in range(STEPS):
        seen.append(x[:, t].unsqueeze(1))
    x.mul_(2)
    return torch.cat(seen, 1)


@unrolled
def state_changes_after_it_is_kept(m, x):
    h, states = zeros(x), []
    for t in range(STEPS):
        h += x[:, t]
        h = h * 0.5
        states.append(h)
    return torch.stack(states, 1)


@unrolled
def writes_what_it_reads_whole(m, x):
    out = x.clone()
    for t in range(STEPS):
        out[:, t] = x[:, t] * 2
        out[:, t] = out.mean(1)
    return out


@unrolled
def two_views_of_one_buffer(m, x):
    out = x.clone()
    shifted = out[:, 1:]
    for t in range(STEPS - 1):
        shifted[:, t] = out[:, t] * 0.5 + x[:, t]
    return out


@unrolled
def floats_and_indices_that_are_not_linear(m, x):
    h = zeros(x)
    for t in range(STEPS):
        h = h + x[:, t] * 0.9**t
    for t in range(STEPS):
        h = h.sin() + x[:, t * t % STEPS]
    return h[:, None] + x


def with_a_hook_on_a_state(m, x):
    h, states = zeros(x), []
    for t in range(STEPS):
        states.append(h := (h + x[:, t]).sin())
    states[20].register_hook(lambda grad: grad / 2)
    return torch.stack(states, 1)


def with_a_hook_on_a_step(m, x):
    h, steps = zeros(x), x.unbind(1)
    for step in steps:
        h = (h + step).sin()
    steps[22].register_hook(lambda grad: grad * 5)
    return h


def looping(function):
    members = {"inner": nn.Linear(WIDTH, WIDTH), "gate": weight(WIDTH), "cell": nn.GRUCell(WIDTH, WIDTH)}
    return Net(lambda m, x: function(m, m.first(x)), first=nn.Linear(WIDTH, WIDTH), **members).double()


def batch(steps=STEPS, count=4):
    return torch.randn(count, steps, WIDTH, dtype=torch.float64)


def graph_of(model_or_plan):
    return getattr(model_or_plan, "plan", model_or_plan).solver.planner.analysis.joint.nodes


def count_loops(model_or_plan):
    return sum(node.target is LOOP for node in graph_of(model_or_plan))


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", ROLLED)
@on_ranks(2)
def test_loops_are_rolled_and_split_by_rows(mesh, name):
    twin = looping(ROLLED[name])
    with quiet():
        model = parallelize(twin, mesh, cost_model=FreeLinks.preset("cpu"), param_fraction=0.6)
        train_both(mesh, model, twin, batch(), tolerance=1e-10)
    assert count_loops(model) and len(graph_of(model)) < 400
    assert (None,) not in picked(model, LOOP)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", UNROLLED)
@on_ranks(2)
def test_what_is_no_plain_loop_is_traced_call_by_call(mesh, name):
    twin = looping(UNROLLED[name])
    model = parallelize(twin, mesh, param_fraction=0.6)
    train_both(mesh, model, twin, batch(), tolerance=1e-10)
    assert count_loops(model) == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ROLLED)
@on_ranks(2, 2)
def test_loops_under_any_plan_and_without_gradients(mesh, name):
    twin, x = looping(ROLLED[name]), batch()
    model = parallelize(twin, mesh, cost_model=random_costs(len(name)))
    train_both(mesh, model, twin, x, tolerance=1e-10)
    with torch.inference_mode():
        close(model(rows(mesh, x)), rows(mesh, twin(x)), 1e-10)


@pytest.mark.parametrize("function", [with_a_hook_on_a_state, with_a_hook_on_a_step])
def test_a_hook_that_is_added_after_a_loop_sees_the_gradient_from_inside_it(function):
    model, x = looping(function), batch()
    check_against_eager(trace(model, x).joint, model, x)


@pytest.mark.parametrize("training", [True, False])
@on_ranks(2)
def test_batch_norm_in_a_loop_keeps_its_running_statistics(mesh, training):
    def forward(m, x):
        h = zeros(x)
        for t in range(STEPS):
            h = m.norm(h / 2 + x[:, t])
        return h

    twin, x = Net(forward, norm=nn.BatchNorm1d(WIDTH)).double().train(training), batch()
    model = parallelize(twin, mesh, join_batches=False)
    close(model(x), twin(x), 1e-10)
    close(dict(model.full_state_dict()), dict(twin.state_dict()), 1e-10)
    assert bool(count_loops(model)) != training


@pytest.mark.slow
@on_ranks(2, 2)
def test_a_loop_is_split_by_rows_and_by_heads(mesh):
    twin = looping(ROLLED["heads_and_a_short_inner_loop"])
    with forcing(LOOP, (0, 1)):
        model = parallelize(twin, mesh, batch_axes=("dp",))
        x = batch()
        ours, theirs = model(x.chunk(2)[mesh.get_local_rank(0)]), twin(x)
    assert picked(model, LOOP) == {(0, 1)}
    close(ours, theirs.chunk(2)[mesh.get_local_rank(0)], 1e-10)
    ours.sin().mean().backward()
    theirs.sin().mean().backward()
    step_both(model, twin, 1e-10)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("join_batches", [True, False])
@pytest.mark.parametrize("name", ["recurrence", "forward_substitution", "heads_and_a_short_inner_loop", "cell"])
@on_ranks(2)
def test_a_loop_serves_batches_of_any_size(mesh, name, join_batches):
    twin = looping(ROLLED[name])
    model = parallelize(twin, mesh, param_fraction=0.6, join_batches=join_batches)
    for count in (4, 6, 10):
        train_both(mesh, model, twin, batch(count=count), tolerance=1e-10)
    assert model._engine.builder.traces == 2
    assert sum(node.target is LOOP for node in model._engine.latest.ranges.planner.analysis.joint.nodes) == 2


@pytest.mark.slow
@on_ranks(2)
def test_a_loop_over_chunks_serves_all_lengths_with_as_many(mesh):
    def forward(m, x):
        h, parts = zeros(x), []
        for start in range(0, x.shape[1], 8):
            parts.append((x[:, start : start + 8] + h[:, None]).tanh())
            h = parts[-1].mean(1)
        return torch.cat(parts, 1)

    twin = looping(forward)
    model = parallelize(twin, mesh, param_fraction=0.6)
    for length in (238, 235, 236, 237):
        train_both(mesh, model, twin, batch(length), tolerance=1e-10)
    assert model._engine.builder.traces == 2
    assert sum(node.target is LOOP for node in model._engine.latest.ranges.planner.analysis.joint.nodes) == 2


@on_ranks(2)
def test_a_loop_in_microbatches(mesh):
    twin, x = looping(lambda m, x: ROLLED["recurrence"](m, x).square().mean()), batch(count=8)
    model = parallelize(twin, mesh, param_fraction=0.6, microbatches=2)
    loss, expected = model.forward_backward(rows(mesh, x)), twin(x)
    close(loss, expected, 1e-10)
    expected.backward()
    step_both(model, twin, 1e-10)
    assert count_loops(model) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["recurrence", "forward_substitution", "sums_in_place_with_the_index", "states_that_swap"]
)
@on_ranks(2)
def test_loops_under_inductor(mesh, name):
    twin = looping(ROLLED[name])
    with quiet():
        model = parallelize(twin, mesh, param_fraction=0.6, backend="inductor")
        train_both(mesh, model, twin, batch(), steps=2, tolerance=1e-10)
    assert count_loops(model) == 2


@on_ranks(2)
def test_a_loop_under_autocast_leaves_its_state_on_the_module(mesh):
    def forward(m, x):
        h = zeros(x)
        with torch.autocast("cpu", torch.bfloat16):
            for t in range(STEPS):
                h = (m.inner(h).float() * 0.5 + x[:, t]).tanh()
        m.state = h
        return h

    twin, x = looping(forward).float(), batch().float()
    model = parallelize(twin, mesh)
    train_both(mesh, model, twin, x, tolerance=5e-3)
    close(model.state, rows(mesh, twin.state), 1e-5)
    assert count_loops(model) == 2


def test_the_graph_does_not_grow_with_the_length_and_the_price_does():
    model, costs = looping(ROLLED["recurrence"]), autoshard.CostModel.preset("h100")
    short, long = (autoshard.make_plan(model, (2,), (batch(steps),), cost_model=costs) for steps in (100, 1000))
    assert len(graph_of(short)) == len(graph_of(long))
    assert 7 < long.step_time / short.step_time < 11


def test_blocks_that_return_a_loops_result_are_traced_once():
    def forward(m, x):
        h = zeros(x)
        for t in range(STEPS):
            h = m.second(m.first(h) + x[:, t]).tanh()
        return x.sin(), h

    def stack(m, x):
        x, total = m.embed(x), 0
        for block in m.blocks:
            x, h = block(x)
            total = total + h
        return total.sum() + x.sum()

    blocks = nn.ModuleList(Net(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 4)) for _ in range(30))
    model = Net(stack, embed=nn.Linear(4, 4), blocks=blocks).double()
    with mock.patch.object(BlockTemplate, "run", autospec=True, side_effect=BlockTemplate.run) as traced:
        plan = autoshard.make_plan(model, (2,), (batch(),), cost_model=autoshard.CostModel.preset("cpu"))
    assert (traced.call_count, count_loops(plan)) == (2, 2 * 30)  # one block, in both runs of forward


def hybrid(kind, **fields):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3}
    if kind.startswith("Qwen"):
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "linear_num_key_heads": 2}
        sizes |= {"linear_num_value_heads": 4, "linear_key_head_dim": 4, "linear_value_head_dim": 4}
        sizes |= {"layer_types": ["linear_attention", "linear_attention", "full_attention"]}
    config = getattr(transformers, f"{kind}Config")(**sizes | fields)
    return Net(
        lambda m, ids: m.lm(input_ids=ids, labels=ids).loss, lm=transformers.AutoModelForCausalLM.from_config(config)
    )


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
XLSTM = {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2, "num_blocks": 3, "chunk_size": 2, "mode": "train"}
HYBRIDS = {
    "Mamba": ({"state_size": 4}, 32, 1),
    "Qwen3_5Text": ({}, 1700, 2),
    "Qwen3_5MoeText": (EXPERTS | {"use_cache": False}, 1664, 2),
    "Qwen3Next": (EXPERTS, 70, 1),
    "xLSTM": (XLSTM | {"use_cache": False, "autocast_kernel_dtype": "float32"}, 64, 1),
    "Rwkv": ({"attention_hidden_size": 16, "use_cache": False}, 32, 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", HYBRIDS)
@on_ranks(2, 2)
def test_models_with_linear_attention_match_one_process(mesh, kind):
    fields, length, loops = HYBRIDS[kind]
    twin = hybrid(kind, **fields)
    model = parallelize(twin, mesh, cost_model=FreeLinks.preset("cpu"), param_fraction=0.3)
    train_both(mesh, model, twin, torch.randint(32, (4, length)))
    found = [node for node in graph_of(model) if node.target is LOOP]
    assert len({node.args[0] for node in found}) == 2 * loops and len(found) >= 4 * loops
    assert not any(None in picks for picks in picked(model, LOOP))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Mamba", "Qwen3_5Text"])
@on_ranks(2)
def test_the_cache_that_inference_returns_has_each_layers_state(mesh, kind):
    twin, ids = hybrid(kind, **HYBRIDS[kind][0]).lm.eval(), torch.randint(32, (4, 32))
    with torch.no_grad():
        ours, theirs = parallelize(twin, mesh)(rows(mesh, ids), use_cache=True), twin(ids, use_cache=True)
    close(ours.logits, rows(mesh, theirs.logits))
    name = "cache_params" if kind == "Mamba" else "past_key_values"
    for mine, whole in zip(ours[name].layers[:2], theirs[name].layers[:2], strict=True):
        close(mine.conv_states[0], rows(mesh, whole.conv_states[0]))
        close(mine.recurrent_states[0], rows(mesh, whole.recurrent_states[0]))
        close(getattr(mine, "cumulative_length_linear", 0), getattr(whole, "cumulative_length_linear", 0))


def random_loop(seed):
    """The source of a loop that reads, writes, aliases and keeps tensors in every way, rollable or not."""
    rng = random.Random(seed)

    def window():
        return (
            rng.choice(["x", "x", "out", "out", "alias"])
            + f"[:, {rng.choice(['t', 't', 't', 't - 1', 't + 1', '-t', '3'])}]"
        )

    def operand():
        return rng.choice([window(), window(), "a", "b", "a", "b", "m.gate.expand_as(a)", "(x[:, :t].sum(1) / STEPS)"])

    def statement():
        value = rng.choice(["({} + {}).sin()", "{} * 0.5 - {} * 0.25", "m.inner({} + 0).tanh() - {}.detach() / 4"])
        value, name = value.format(operand(), operand()), rng.choice("ab")
        return rng.choice(
            [
                *[f"{name} = {value}"] * 4,
                f"{name} = {rng.choice(['a', 'b', 'out[:, t]', 'x[:, t] + 0'])}",
                f"{name} += {value}",
                f"out[:, t] = {value}",
                f"out[:, t] += {value}",
                f"out[:, t + 1, :2] = {name}[:, 2:] + 1",
                f"kept.append({rng.choice(['a', 'b', 'a[:]', value, window()])})",
            ]
        )

    return "\n    ".join(
        [
            "def loop(m, x):",
            "a, b, out, kept = x[:, 0] + 1, zeros(x), x * 0.5, []",
            "alias = out[:]",
            "for t in range(1, STEPS - 1):",
            *("    " + statement() for _ in range(rng.randint(2, 5))),
            rng.choice(["pass", "pass", "a += 1", "out += 1", "kept and kept[5].add_(1)"]),
            "return out + (a + b + (torch.stack(kept).sin().mean(0) if kept else 0))[:, None]",
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 40, 4))
@on_ranks(2)
def test_random_loops(mesh, first):
    for seed in range(first, first + 4):
        exec(source := random_loop(seed), scope := dict(globals()))
        twin = looping(scope["loop"])
        try:
            copy.deepcopy(twin)(batch()).sum().backward()
        except RuntimeError:  # it changes a tensor that autograd needs
            continue
        try:
            train_both(mesh, parallelize(twin, mesh, cost_model=random_costs(seed)), twin, batch(), tolerance=1e-9)
        except Exception as error:
            raise AssertionError(source) from error
