"""Among eager code, the largest submodules that can be traced are planned programs, and the budget holds."""

import contextlib
import gc
import random
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import autoshard
from autoshard.eager import logits
from autoshard.kernels.mixture import EXPERTS
from autoshard.rules.expert_shares import OWN
from tests.jobs import tiny_llama
from tests.kernels.test_experts import language_model
from tests.twins import Net, Watch, beside_ddp, close, forcing, mlp, on_ranks, place, quiet, step_both, train_like_ddp

SHARDED = {"param_fraction": None, "constraints": {"*": (Shard(0),)}}


def tokens(n, rows=2):
    ids = torch.randint(33, (rows, 4 + 3 * n))
    return {"input_ids": ids, "labels": ids}


def with_an_eager_head(lm):
    """It scores only some of the tokens, as TRL's heads do on a GPU."""

    def forward(s, input_ids, labels):
        chosen = labels % 3 > 0
        return F.cross_entropy(s.lm.lm_head(s.lm.model(input_ids).last_hidden_state[chosen]), labels[chosen])

    return Net(forward, lm=lm)


def llama(**changes):
    return tiny_llama(**{"num_hidden_layers": 3, "use_cache": False, **changes})


def count_calls(module):
    """How often the module's Python runs, in a way that a trace neither sees nor minds."""
    calls, forward = [], module.forward
    module.forward = lambda *args, **kwargs: calls.append(0) or forward(*args, **kwargs)
    return calls


@pytest.mark.parametrize(
    "options",
    [{}, {"backend": "inductor"}, {"dtensor_params": True}, {"param_fraction": None}, {"loss_only": True}],
    ids=str,
)
@pytest.mark.quick_cases(2)
@on_ranks(2)
def test_the_decoder_under_an_eager_head_is_one_program(mesh, options):
    parallel, ddp = beside_ddp(with_an_eager_head(llama(tie_word_embeddings=True)), mesh, **options)
    train_like_ddp(mesh, parallel, ddp, tokens, steps=3, tolerance=1e-4)
    (part,) = parallel.plan.eager
    assert part.module == "" and [(b.module, b.repeats) for b in parallel.plan.blocks] == [("lm.model.layers.0", 3)]
    assert list(parallel._runner.parts._collective) == [parallel.lm.model]
    assert parallel._runner.parts._collective[parallel.lm.model].builder.traces == 1
    assert "attention" in parallel.graphs()[0].code
    if "param_fraction" not in options:
        stored = [sum(p.untyped_storage().nbytes() for p in m.parameters()) for m in (parallel, ddp)]
        assert options.get("dtensor_params") or stored[0] <= 0.75 * stored[1]


@pytest.mark.slow
@on_ranks(2, 2)
def test_the_other_axis_shares_a_submodules_work(mesh):
    parallel, ddp = beside_ddp(with_an_eager_head(llama()), mesh)
    train_like_ddp(mesh, parallel, ddp, tokens, steps=3, tolerance=1e-4)
    with pytest.raises(autoshard.AutoshardError, match="input_ids differs"):
        parallel(**{key: value % 30 + mesh.get_local_rank(1) for key, value in tokens(1).items()})


@pytest.mark.parametrize("obstacle", ["head", "between the layers"])
@pytest.mark.quick_cases(1)
@on_ranks(2)
def test_experts_stay_parallel(mesh, obstacle):
    lm = language_model("Mixtral")
    lm.config.output_router_logits = False
    if obstacle != "head":
        lm.model.norm.register_forward_hook(lambda module, args, out: out * (out.sum().item() != 0))
    parallel, ddp = beside_ddp(with_an_eager_head(lm) if obstacle == "head" else lm, mesh)
    with forcing(EXPERTS, [OWN]):
        train_like_ddp(mesh, parallel, ddp, tokens, steps=3, tolerance=1e-4)
    experts = [item for name, item in parallel.plan.parameters.items() if ".experts." in name]
    assert len(experts) == 4 and all(item.splits == ("experts",) for item in experts)


def in_each_block(lm):
    lm.model.norm.register_forward_hook(lambda module, args, out: out * (out.sum().item() != 0))
    return lm


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("make", [with_an_eager_head, in_each_block])
@pytest.mark.parametrize("sharded", [True, False])
@on_ranks(2)
def test_no_sync_moves_nothing_between_the_first_and_the_last_call(mesh, make, sharded):
    options = SHARDED if sharded else {"param_fraction": None}
    parallel, ddp = beside_ddp(make(llama(tie_word_embeddings=True)), mesh, **options)
    for step in range(3):
        for number in range(3):
            torch.manual_seed(100 * step + 10 * number + place(mesh))
            batch = tokens(1)
            for model in (ddp, parallel):
                with model.no_sync() if number < 2 else contextlib.nullcontext(), Watch() as watch:
                    output = model(**batch)
                    getattr(output, "loss", output).backward()
            assert step == 0 or number != 1 or watch.collectives == []
        step_both(parallel, ddp.module, 1e-4)


@pytest.mark.slow
@on_ranks(2)
def test_weights_that_no_sync_holds_for_eager_code_are_never_stale(mesh):
    parallel, ddp = beside_ddp(with_an_eager_head(llama(tie_word_embeddings=True)), mesh, **SHARDED)
    for edit in (None, lambda m: [p.data.mul_(0.9) for p in m.parameters()], lambda m: m.zero_grad()):
        for number in range(3):
            torch.manual_seed(10 * number + place(mesh))
            batch = tokens(1)
            for model in (ddp, parallel):
                with model.no_sync() if number < 2 else contextlib.nullcontext():
                    model(**batch).backward()
                if edit and number == 0:
                    edit(model)
        step_both(parallel, ddp.module, 1e-4)


def stacks(forward):
    stack = lambda depth: nn.Sequential(*(mlp() for _ in range(depth)))  # noqa: E731
    return Net(forward, a=Net(lambda s, x: s.net(x), net=stack(3)), b=stack(4), head=nn.Linear(8, 8))


DIVERGING = {
    "one rank skips it": lambda s, x, n: s.head(s.b(s.a(x) if n == 1 else x)),
    "one rank drops its result": lambda s, x, n: s.head((s.a(x), s.b(x))[n % 2]),
    "the order differs": lambda s, x, n: s.a(s.b(x)) if n == 1 else s.b(s.a(x)),
    "one rank has a single row": lambda s, x, n: s.head(s.b(s.a(x[: 1 if n == 1 else 3]))),
    "one rank calls it twice": lambda s, x, n: s.a(s.a(x)) if n == 2 else s.a(x),
    "one rank uses no weight": lambda s, x, n: x.clone().requires_grad_() * 2 if n == 3 else s.head(s.a(x)),
}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", DIVERGING)
@on_ranks(2)
def test_ranks_that_depart_from_the_recorded_order(mesh, name):
    parallel, ddp = beside_ddp(stacks(lambda s, x, n: DIVERGING[name](s, x, int(n))), mesh)
    for step, choices in enumerate([(0, 0), (0, 0), (1, 2), (2, 3), (0, 0), (3, 1), (1, 1), (1, 2), (0, 0)]):
        torch.manual_seed(10 * step + place(mesh))
        x, n = torch.randn(3, 8), torch.tensor(choices[place(mesh)])
        outputs = parallel(x, n), ddp.module(x, n)
        close(*outputs)
        for output in outputs:
            output.sin().mean().backward()
        average_by_hand(mesh, ddp.module)
        step_both(parallel, ddp.module, 1e-4)


def average_by_hand(mesh, model):
    for parameter in model.parameters():
        used = torch.tensor(float(parameter.grad is not None))
        total = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for tensor in (used, total):
            torch.distributed.all_reduce(tensor, group=mesh.get_group())
        parameter.grad = total / mesh.size() if used else None


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@on_ranks(3)
def test_random_paths_through_the_modules(mesh, seed):
    def forward(s, x, path):
        for choice in path.tolist():
            x = [s.a, s.b, s.head, s.b[1], lambda y: y @ s.b[2][0].weight[:8]][choice](x).tanh()
        return x

    parallel, ddp = beside_ddp(stacks(forward), mesh, param_fraction=0.5)
    usual = random.Random(seed).choices(range(5), k=4)
    for step in range(8):
        own = random.Random(f"{seed} {step} {place(mesh)}")
        path = torch.tensor(usual if own.random() < 0.7 else own.choices(range(5), k=own.randint(1, 5)))
        x = torch.randn(own.randint(2, 4), 8)
        for syncs in (False, True):
            with contextlib.nullcontext() if syncs else parallel.no_sync():
                parallel(x, path).sum().backward()
            ddp.module(x, path).sum().backward()
        average_by_hand(mesh, ddp.module)
        step_both(parallel, ddp.module, 2e-4)


@pytest.mark.parametrize("how", ["inputs", "grad", "hooks"])
@on_ranks(2)
def test_autograd_gets_the_parameters_gradients(mesh, how):
    parallel, ddp = beside_ddp(stacks(lambda s, x: s.head(s.a(x) * x.max().item()) @ s.a.net[0][0].weight.T), mesh)
    for model in (parallel, ddp.module) if how == "hooks" else ():
        for parameter in model.parameters():
            parameter.register_hook(lambda gradient: 2 * gradient)
    for step in range(2):
        torch.manual_seed(10 * step + place(mesh))
        x = torch.randn(3, 8)
        ddp.module(x).sum().backward()
        average_by_hand(mesh, ddp.module)
        loss, parameters = parallel(x).sum(), list(parallel.parameters())
        if how == "grad":
            for parameter, found in zip(
                parameters, torch.autograd.grad(loss, parameters, allow_unused=True), strict=True
            ):
                assert parameter.grad is None
                parameter.grad = found
        else:
            loss.backward(inputs=parameters if how == "inputs" else None)
        step_both(parallel, ddp.module, 1e-4)


@pytest.mark.parametrize("odd", [(1, 7), (2, 1), (1, 1)])
@pytest.mark.quick_cases(1)
@on_ranks(2)
def test_a_size_of_one_on_one_rank_runs_no_python(mesh, odd):
    twin = Net(lambda s, ids: s.lm(ids).logits.squeeze(), lm=llama())
    parallel, ddp = beside_ddp(twin, mesh)
    calls = count_calls(parallel.lm)
    for step in range(4):
        ids = torch.randint(33, odd if place(mesh) and step % 2 else (2, 7))
        calls.clear()
        with quiet():
            outputs = parallel(ids), ddp(ids)
        assert step < 2 or not calls
        close(*outputs)
        for output in outputs:
            output.sin().mean().backward()
        step_both(parallel, ddp.module)
    assert parallel.plan.eager == []


@on_ranks(2)
def test_len_and_a_loop_over_chunks_need_no_trace_for_each_size(mesh):
    def forward(s, x):
        return sum(s.net(x[start : start + 16]).sum() for start in range(0, len(x), 16)) / len(x)

    parallel, ddp = beside_ddp(Net(forward, net=mlp()), mesh)
    with quiet():
        train_like_ddp(mesh, parallel, ddp, lambda n: {"x": torch.randn(18 + 2 * n, 8)}, steps=3)
    assert parallel._engine.builder.traces == 1 and "len" not in globals()
    train_like_ddp(mesh, parallel, ddp, lambda n: {"x": torch.randn(2 + 16 * n, 8)}, steps=3)


class LiveBytes(TorchDispatchMode):
    def __init__(self, tensors):
        super().__init__()
        self.storages, self.peak = weakref.WeakValueDictionary(), 0
        self.note(tensors)

    def note(self, tensors):
        for tensor in tree_leaves(tensors):
            is_dense = isinstance(tensor, torch.Tensor) and not tensor.is_meta
            if is_dense and not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
                self.storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
        self.peak = max(self.peak, sum(storage.nbytes() for storage in list(self.storages.values())))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.note([args, result])
        return result


def steady_peak(model, batch):
    for _ in range(2):
        model(**batch).loss.backward()
    gc.collect()
    with LiveBytes([[p, p.grad] for p in model.parameters()]) as live:
        model(**batch).loss.backward()
    return live.peak


def large_llama(**changes):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False, **sizes | changes))


def branching(lm):
    return Net(lambda s, **batch: s.lm(**batch) if batch["labels"].sum() > 0 else None, lm=lm)


@pytest.mark.parametrize("make", [in_each_block, branching, None])
@on_ranks(2)
def test_loss_only_needs_no_whole_logits_in_any_mode(mesh, make):
    """Without an obstacle, one rank has a single row."""
    lm, ids = large_llama(vocab_size=4096), torch.randint(4096, (4 if make or not place(mesh) else 1, 128))
    budget, batch = 6 * 2**20, {"input_ids": ids, "labels": ids}
    assert budget < 4 * 128 * 4096 * 4
    options = {"loss_only": True, "memory_budget": budget, "optimizer": "sgd"}
    parallel, ddp = beside_ddp(make(lm) if make else lm, mesh, **options)
    assert steady_peak(parallel, batch) <= budget
    parallel.zero_grad()
    train_like_ddp(mesh, parallel, ddp, lambda n: batch, steps=1, tolerance=1e-4)


HEADS = {
    "shifted": lambda z, y: F.cross_entropy(z[..., :-1, :].contiguous().view(-1, 40).float(), y[:, 1:].flatten()),
    "capped": lambda z, y: F.cross_entropy((3 * torch.tanh(z / 3)).flatten(0, 1), y.flatten(), reduction="sum"),
    "masked": lambda z, y: F.cross_entropy(z[y > 9], y[y > 9], reduction="none", ignore_index=11).square().mean(),
    "smoothed": lambda z, y: F.cross_entropy(z.flatten(0, 1), y.flatten(), label_smoothing=0.1),
    "read too": lambda z, y: F.cross_entropy(z.flatten(0, 1), y.flatten()) + z.logsumexp(-1).mean() + z[..., 0].sum(),
    "changed": lambda z, y: [flat := z.view(-1, 40), z.mul_(2), F.cross_entropy(flat, y.flatten())][-1],
    "in a Function": lambda z, y: torch.utils.checkpoint.checkpoint(torch.sin, z * 2, use_reentrant=True).mean(),
}


@pytest.mark.parametrize("name", HEADS)
@on_ranks(2)
def test_lazy_logits_give_the_same_for_any_use(mesh, name):
    def forward(s, x, y):
        return HEADS[name](s.head(s.net(x) * (x.sum().item() != 0)), y)

    parallel, ddp = beside_ddp(Net(forward, net=mlp(), head=nn.Linear(8, 40)), mesh, loss_only=True)
    for step in range(2):
        torch.manual_seed(step + 10 * place(mesh))
        x, y = torch.randn(2, 9, 8), torch.randint(40, (2, 9))
        with mock.patch.object(logits, "logit_sums", wraps=logits.logit_sums) as in_chunks:
            ours = parallel(x, y)
        ours.backward()
        close(ours, theirs := ddp.module(x, y))
        theirs.backward()
        average_by_hand(mesh, ddp.module)
        step_both(parallel, ddp.module, 1e-4)
    assert in_chunks.called == (name in ("shifted", "capped", "masked", "read too"))


def wasteful(s, **batch):
    """Its eager code takes about as much memory as the decoder's activations."""
    hidden = s.lm.model(batch["input_ids"]).last_hidden_state
    wide = hidden.repeat(1, 1, 24) * (hidden.sum().item() != 0)
    return type(s.result)(loss=wide.sin().mean())


@pytest.mark.parametrize("obstacle", ["head", "in each block"])
@pytest.mark.quick_cases(1)
@on_ranks(2)
def test_the_budget_counts_what_eager_code_keeps(mesh, obstacle):
    import transformers

    def make():
        lm = large_llama(vocab_size=16, num_hidden_layers=6)
        return Net(
            wasteful,
            lm=lm if obstacle == "head" else in_each_block(lm),
            result=transformers.modeling_outputs.CausalLMOutput(),
        )

    batch, options = {"input_ids": torch.randint(16, (16, 32))}, {"optimizer": "sgd", **SHARDED}
    free = steady_peak(beside_ddp(make(), mesh, **options)[0], batch)
    parallel = beside_ddp(make(), mesh, memory_budget=int(0.8 * free), **options)[0]
    peak = steady_peak(parallel, batch)
    assert peak <= 0.8 * free and parallel.plan.peak_memory >= 0.9 * peak
    with pytest.raises(autoshard.MemoryBudgetError, match="eagerly"):
        steady_peak(beside_ddp(make(), mesh, memory_budget=int(0.25 * free), **options)[0], batch)
