"""`forward_backward` in microbatches, and what is gathered and reduced only once a step."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Partial, Replicate, Shard

import autoshard
from tests.late import late_collectives
from tests.stepping import MODELS, batch, llama, own_rows, train_both
from tests.twins import Net, Watch, close, mlp, on_ranks, parallelize, random_costs, refused, rows, step_both, weight

SHARDED = {"param_fraction": 0.6, "memory_budget": "1GiB"}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(("name", "seed"), [(name, seed) for seed in (1, 2, 3) for name in MODELS])
@on_ranks(2, 2)
def test_random_plans_match_one_process(mesh, name, seed):
    twin = MODELS[name](2)
    parallel = parallelize(twin, mesh, microbatches=2, cost_model=random_costs(seed), param_fraction=0.6)
    train_both(mesh, parallel, twin, [batch(0)])
    assert parallel.plan.microbatches == 2


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.01, 0.01)


def preference(m, x, y):
    chosen, rejected = m.net(x).sum(-1).chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


EXACT = {
    "masked mean": lambda m, x, y: (m.net(x).square() * (y > 0) / (y > 0).sum()).sum(),
    "root of a mean": lambda m, x, y: F.mse_loss(m.net(x), y).sqrt(),
    "whitened targets": lambda m, x, y: (m.net(x) * (y - y.mean(0)) / y.std()).mean(),
    "weight decay": lambda m, x, y: m.net(x + m.bias).square().mean() * m.bias[0].exp() + m.bias.square().sum(),
    "covariance": lambda m, x, y: ((h := m.net(x)).T @ h / len(x) - torch.eye(8)).square().sum(),
    "weighted by row": lambda m, x, y: (m.net(x).sum(-1) * torch.arange(len(x))).mean(),
    "shared query": lambda m, x, y: (m.net(m.bias.expand(len(x), 8)) * x).square().sum(),
    "pairs": preference,
    "largest weight": lambda m, x, y: (m.net(x) * m.bias.max(0).values).square().mean(),
}
REFUSED = {
    "norm": (lambda m, x, y: m.norm(m.net(x)).sin().mean(), "interact in norm"),
    "contrastive": (
        lambda m, x, y: F.cross_entropy(m.net(x) @ m.net(y).T, torch.arange(len(x))),
        "interact in forward",
    ),
    "centred": (lambda m, x, y: ((h := m.net(x)) - h.mean(0).detach()).sin().mean(), "interact"),
    "clipped gradient": (lambda m, x, y: m.net(x + Clipped.apply(m.bias)).square().sum(), "clamp.* in backward"),
    "left rows": (lambda m, x, y: (setattr(m, "seen", m.net(x)), m.seen.mean())[1], "a value for each row"),
    "no loss": (lambda m, x, y: m.net(x), "a loss of one element"),
}


def net(loss):
    return Net(loss, net=mlp(), bias=weight(8), norm=nn.BatchNorm1d(8))


def pairs(seed=0, count=16):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(count, 8, generator=generator) for name in "xy"}


@on_ranks(2)
def test_losses_of_the_whole_call(mesh):
    for name, loss in EXACT.items():
        twin = net(loss)
        parallel = parallelize(twin, mesh, microbatches=4, **SHARDED)
        train_both(mesh, parallel, twin, [pairs()])
        assert parallel.plan.passes_twice == (name in ("root of a mean", "weight decay", "covariance")), name


@on_ranks(2)
def test_rows_that_interact_are_refused_by_name(mesh):
    for loss, text in REFUSED.values():
        parallel = parallelize(net(loss), mesh, microbatches=2)
        with refused(text):
            parallel.forward_backward(**own_rows(mesh, pairs()))
    for count in (1, "auto"):
        twin = net(REFUSED["norm"][0])
        train_both(mesh, parallelize(twin, mesh, microbatches=count), twin, [pairs()])
    for count in (0, 1.5, True, "many"):
        with refused("microbatches"):
            parallelize(twin, mesh, microbatches=count)


@pytest.mark.parametrize("traceable", [True, False])
@pytest.mark.filterwarnings("ignore::autoshard.AutoshardWarning")
@on_ranks(2)
def test_without_joining_it_is_accumulation_by_hand(mesh, traceable):
    def loss(m, x, y):
        return m.norm(m.net(x)).sin().mean() * (1 if traceable or x.sum() > -1e9 else 2)

    twin = net(loss)
    parallel, by_hand = (parallelize(twin, mesh, join_batches=False, microbatches=n, **SHARDED) for n in (4, 1))
    x, y = pairs(mesh.get_rank()).values()
    losses = [by_hand(*part) / 4 for part in zip(x.chunk(4), y.chunk(4), strict=True)]
    sum(losses).backward()
    close(parallel.forward_backward(x, y), sum(losses).detach())
    with parallel.unsharded(), by_hand.unsharded():
        close([p.grad for p in parallel.parameters()], [p.grad for p in by_hand.parameters()])
    with refused("cannot be cut into 4"):
        parallel.forward_backward(x[: 8 + mesh.get_rank()], y[: 8 + mesh.get_rank()])


@on_ranks(2)
def test_inputs_of_every_kind(mesh):
    """The rows are on dimension 1, a count is summed over the ranks, and their number has no factor of 4."""
    twin = Net(lambda m, x, count: m.net(x).square().sum() / count, net=mlp())
    placements = {"x": Shard(1), "count": Partial()}
    parallel = parallelize(twin, mesh, microbatches=4, input_placements=placements, dtensor_params=True, **SHARDED)
    whole, seen = torch.randn(5, 12, 8, requires_grad=True), []
    parallel.net[0].bias.register_post_accumulate_grad_hook(seen.append)
    mine = rows(mesh, whole.detach(), 1).requires_grad_()
    (loss := twin(whole, 7)).backward()
    close(parallel.forward_backward(x=mine, count=3 + mesh.get_rank()), loss.detach())
    close(mine.grad, 2 * rows(mesh, whole.grad, 1))
    assert parallel.plan.microbatches == 6 and len(seen) == 1
    step_both(parallel, twin)


@on_ranks(2)
def test_lengths_that_differ_between_ranks(mesh):
    twin, whole = llama(2), batch(0)
    whole["attention_mask"][4:, 9:], whole["labels"][4:, 9:] = 0, -100
    parallel = parallelize(twin, mesh, microbatches=2)
    mine = {key: value[:, : 12 - 3 * mesh.get_rank()] for key, value in own_rows(mesh, whole).items()}
    (loss := twin(**whole).loss).backward()
    close(parallel.forward_backward(**mine), loss.detach())
    step_both(parallel, twin)


def stack(width=64, layers=4):
    return Net(lambda m, x, y: F.mse_loss(m.net(x), y), net=nn.Sequential(*(mlp(8, width) for _ in range(layers))))


def traffic(watch):
    return sum(size for _, size in watch.collectives)


LIKE_FSDP = {"join_batches": False, "constraints": {"*": (Shard(0),)}}


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@on_ranks(2)
def test_weights_move_once_a_step_if_there_is_room(mesh, backend):
    twin, policy = stack(), MixedPrecisionPolicy(torch.float64, torch.float64)
    parallel = parallelize(twin, mesh, microbatches=4, backend=backend, mixed_precision=policy, **LIKE_FSDP)
    whole = pairs()
    with late_collectives() if backend == "eager" else contextlib.nullcontext():
        for _ in range(2):
            with Watch() as watch:
                parallel.forward_backward(**own_rows(mesh, whole))
            twin(**whole).backward()
            step_both(parallel, twin)
    assert all(item.gathered_once and item.reduced_once for item in parallel.plan.parameters.values())
    assert traffic(watch) == 2 * 8 * sum(p.numel() for p in twin.parameters())
    assert traffic(watch) == sum(item.bytes * item.repeats for item in parallel.plan.collectives)


def test_the_budget_decides_what_is_held():
    with torch.device("meta"):
        twin, examples = stack(2**16, 16), (torch.empty(16, 8), torch.empty(16, 8))
    roomy = autoshard.make_plan(twin, (8,), examples, microbatches=8, **LIKE_FSDP)
    plans = [roomy, *(roomy.replan(memory_budget=int(share * roomy.peak_memory)) for share in (0.7, 0.4))]
    held = [sum(item.gathered_once + item.reduced_once for item in plan.parameters.values()) for plan in plans]
    assert 2 * len(roomy.parameters) == held[0] > held[1] > held[2]
    assert plans[0].step_time < plans[1].step_time < plans[2].step_time
    assert all(plan.peak_memory <= plan.memory_budget for plan in plans)
    for plan in plans:
        assert sum(plan.memory.values()) == plan.peak_memory
        assert sum(plan.times.values()) - plan.times["hidden communication"] == pytest.approx(plan.step_time)


def test_auto_takes_more_microbatches_where_that_beats_recomputation():
    with torch.device("meta"):
        twin, examples = stack(1024, 8), (torch.empty(64, 512, 8), torch.empty(64, 512, 8))
    roomy = autoshard.make_plan(
        twin, (2,), examples, microbatches="auto", cost_model=autoshard.CostModel.preset("h100")
    )
    tight = roomy.replan(memory_budget=roomy.peak_memory // 8)
    assert roomy.microbatches == 1 and 4 <= tight.microbatches <= 16
    assert tight.peak_memory <= tight.memory_budget
    assert tight.step_time == min(tight.replan(microbatches=count).step_time for count in (4, 8, 16))


def accumulate(mesh, parallel, twin, seeds, between=lambda model: None, syncs=True):
    """Returns the bytes of the collectives."""
    watch = Watch()
    for seed in seeds:
        with watch, parallel.no_sync() if seed != seeds[-1] or not syncs else contextlib.nullcontext():
            parallel(**own_rows(mesh, pairs(seed))).backward()
        twin(**pairs(seed)).backward()
        if seed == seeds[0]:
            between(parallel)
            between(twin)
    return traffic(watch)


@on_ranks(2)
def test_no_sync_gathers_and_reduces_once(mesh):
    twin = stack()
    parallel, size = parallelize(twin, mesh, **LIKE_FSDP), sum(p.nbytes for p in twin.parameters())
    for _ in range(3):
        assert accumulate(mesh, parallel, twin, range(4)) == 2 * size
        step_both(parallel, twin)
    assert not parallel._engine.accumulator.is_pending
    tight = parallelize(twin, mesh, memory_budget=parallel.plan.peak_memory, **LIKE_FSDP)
    assert accumulate(mesh, tight, twin, range(4)) > 2 * size
    step_both(tight, twin)


def shrink_through_data(model):
    for parameter in model.parameters():
        parameter.data.mul_(0.5)


def halve_gradients(model):
    for parameter in model.parameters():
        parameter.grad.mul_(0.5)


def replace_gradients(model):
    for parameter in model.parameters():
        parameter.grad.data = torch.zeros_like(parameter)


def put_gradients_aside(model):
    kept = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    for parameter, gradient in zip(model.parameters(), kept, strict=True):
        parameter.grad = 0.3 * gradient


@torch.no_grad()
def evaluate(model):
    model(torch.ones(4, 8), torch.ones(4, 8))


@on_ranks(2)
def test_nothing_that_no_sync_holds_is_ever_stale(mesh):
    twin = stack()
    parallel = parallelize(twin, mesh, **LIKE_FSDP)
    edits = [
        shrink_through_data,
        halve_gradients,
        replace_gradients,
        put_gradients_aside,
        evaluate,
        lambda model: model.zero_grad(),
        lambda model: model.zero_grad(set_to_none=False),
        lambda model: setattr(model.net[1][0].weight, "grad", None),
        lambda model: torch.optim.SGD(model.parameters(), lr=0.1).step(),
        lambda model: model.load_state_dict(
            {k: 2 * v for k, v in getattr(model, "full_state_dict", model.state_dict)().items()}
        ),
    ]
    for edit in edits:
        for syncs in (True, False):
            accumulate(mesh, parallel, twin, range(3), edit, syncs)
            step_both(parallel, twin)
            parallel.load_state_dict(state := stack().state_dict())
            twin.load_state_dict(state)


@pytest.mark.parametrize("checks", [True, False])
@on_ranks(2)
def test_all_ranks_may_read_a_gradient_that_waits(mesh, checks):
    twin = stack()
    parallel = parallelize(twin, mesh, check_inputs=checks, **LIKE_FSDP)
    weight, whole = parallel.net[1][0].weight, twin.net[1][0].weight

    def read():
        assert parallel._engine.accumulator.sums
        close(weight.grad.full_tensor(), whole.grad)

    def microbatch(seed, before_backward=lambda: None):
        with parallel.no_sync():
            loss = parallel(**own_rows(mesh, pairs(seed)))
            before_backward()
            loss.backward()
        twin(**pairs(seed)).backward()

    def infer():
        with torch.inference_mode():
            evaluate(parallel)

    def clip():
        close(parallel.clip_grad_norm_(0.01), nn.utils.clip_grad_norm_(twin.parameters(), 0.01))

    for then in (lambda: microbatch(2), lambda: accumulate(mesh, parallel, twin, [2]), infer, clip, lambda: None):
        microbatch(0)
        microbatch(1, before_backward=read)
        read()
        then()
        step_both(parallel, twin)


@on_ranks(2)
def test_reading_with_joined_batches_and_no_checks(mesh):
    twin = Net(lambda m, x, y: F.mse_loss(m.net(x + 1e-30 * torch.rand_like(x)), y), net=stack().net)
    parallel = parallelize(twin, mesh, check_inputs=False, constraints=LIKE_FSDP["constraints"])
    for seed in range(3):
        whole = pairs(seed, 4096)  # so many rows that the weights move, and not the activations
        with parallel.no_sync():
            parallel(**own_rows(mesh, whole)).backward()
        twin(**whole).backward()
        assert parallel._engine.accumulator.sums
        close(parallel.net[1][0].weight.grad.full_tensor(), twin.net[1][0].weight.grad)
    step_both(parallel, twin)


@on_ranks(2, 2)
def test_reading_where_shards_have_replicas(mesh):
    twin = stack()
    parallel = parallelize(twin, mesh, join_batches=False, constraints={"*": (Replicate(), Shard(0))})

    def read(model):
        if model is parallel:
            assert parallel._engine.accumulator.sums
        model.net[1][0].weight.grad.clone()

    for syncs in (True, False):
        accumulate(mesh, parallel, twin, range(3), read, syncs)
        step_both(parallel, twin)


@on_ranks(2)
def test_stock_clipping_of_gradients_that_wait(mesh):
    twin = stack()
    parallel = parallelize(twin, mesh, **LIKE_FSDP)
    accumulate(mesh, parallel, twin, range(2), syncs=False)
    close(*(nn.utils.clip_grad_norm_(model.parameters(), 0.01) for model in (parallel, twin)))
    step_both(parallel, twin)


@on_ranks(2)
def test_no_sync_sees_writes_through_numpy(mesh):
    twin = stack()
    parallel = parallelize(twin, mesh, **LIKE_FSDP)
    accumulate(mesh, parallel, twin, [0])
    arrays = {
        parallel: [p.to_local().numpy() for p in parallel.parameters()],
        twin: [p.detach().numpy() for p in twin.parameters()],
    }
    accumulate(mesh, parallel, twin, range(3), lambda model: [a.__imul__(0.5) for a in arrays[model]])
    step_both(parallel, twin)


@on_ranks(2)
def test_no_sync_with_a_term_on_the_parameters(mesh):
    twin = Net(lambda m, x: m.net(x).sin().mean(), net=nn.Sequential(*(mlp(512, 1024) for _ in range(6))))
    parallel, x = parallelize(twin, mesh, **LIKE_FSDP), torch.randn(16, 512)
    for syncs in (False, False, True) * 2:  # the first step is watched, and the second is not
        with contextlib.nullcontext() if syncs else parallel.no_sync():
            for model, inputs in ((parallel, rows(mesh, x)), (twin, x)):
                (model(inputs) + 1e-3 * sum(p.square().sum() for p in model.parameters())).backward()
        if syncs:
            step_both(parallel, twin)


@on_ranks(2)
def test_counts_in_integers(mesh):
    def count(m, x, y):
        m.counts.index_add_(0, m.net(x).argmax(1), torch.ones(len(x), dtype=torch.long))
        return F.mse_loss(m.net(x), y)

    twin = Net(count, net=mlp(), counts=torch.arange(8))
    parallel = parallelize(twin, mesh, microbatches=4)
    twin(**pairs()).backward()
    parallel.forward_backward(**own_rows(mesh, pairs()))
    assert torch.equal(parallel.counts, twin.counts)
    step_both(parallel, twin)


def rebinds(m, x):
    m.level = 0.5 * m.level + x.mean()
    return (m.net(x) + m.level).square().mean()


@on_ranks(2)
def test_each_rank_on_its_own_has_the_effects_of_successive_calls(mesh):
    for forward in (rebinds, lambda m, x: m.net(x.mul_(2)).square().mean()):
        twin, ours = Net(forward, net=mlp(), level=torch.zeros(())), torch.randn(8, 8)
        parallel, theirs = parallelize(twin, mesh, join_batches=False, microbatches=2), ours.clone()
        parts = [part.clone() for part in theirs.chunk(2)]
        loss = sum(map(twin, parts)) / 2
        loss.backward()
        close(parallel.forward_backward(ours), loss.detach())
        close([ours, parallel.level], [torch.cat(parts), twin.level])
        step_both(parallel, twin)


@on_ranks(2)
def test_hooks_that_would_never_run_are_refused(mesh):
    parallel = parallelize(net(preference), mesh, microbatches=2)
    parallel.register_forward_hook(lambda module, args, loss: 2 * loss)
    with refused("on the original model"):
        parallel.forward_backward(**pairs())


@pytest.mark.parametrize("options", [{"microbatches": "auto"}, {"microbatches": 2, "join_batches": False}])
@on_ranks(2)
def test_ignored_modules(mesh, options):
    twin = Net(lambda m, x: m.net(m.table(x)).square().mean(), net=mlp(), table=nn.Linear(8, 8).requires_grad_(False))
    model, x = copy.deepcopy(twin), torch.randn(8, 8)
    parallel = autoshard.auto_parallelize(model, mesh, backend="eager", ignored_modules=[model.table], **options)
    close(parallel.forward_backward(x), twin(x).detach())
