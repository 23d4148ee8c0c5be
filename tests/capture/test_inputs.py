"""What is assumed of a call's inputs is checked or declared, and outputs come back as this rank's rows."""

import collections
import dataclasses
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor import Partial, Replicate, Shard

import autoshard
from tests.jobs import tiny_llama
from tests.twins import (
    Net,
    close,
    mlp,
    on_ranks,
    parallelize,
    place,
    quiet,
    random_costs,
    refused,
    rows,
    step_both,
    train_both,
    verify,
    warned,
    weight,
)


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, texts, images, scale=1.0):
        both = self.net(torch.cat([texts, images]))
        texts, images = both[: len(texts)], both[len(texts) :]
        return (texts @ images.T).logsumexp(1).mean() / scale, images


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("shape", [(2,), (3,), (2, 2)], ids=str)
@on_ranks()
def test_declared_inputs_are_joined_or_summed(mesh):
    twin, texts, images = Scores(), torch.randn(2 * mesh.size(), 8), torch.randn(5 * mesh.size(), 8)
    declared = {"images": Shard(0), "scale": Partial()}
    model = parallelize(twin, mesh, input_placements=declared, cost_model=random_costs(1))
    total = sum(range(1, mesh.size() + 1))
    for scale in (torch.tensor(1 + place(mesh)), 1 + place(mesh), 1.0 + place(mesh)):
        with quiet():
            ours, theirs = model(rows(mesh, texts), rows(mesh, images), scale), twin(texts, images, total)
        close(ours, (theirs[0], rows(mesh, theirs[1])))
        for loss, features in (ours, theirs):
            (loss + features.sin().mean()).backward()
        step_both(model, twin)
    examples = (
        rows(mesh, texts),
        rows(mesh, images).requires_grad_(),
        torch.tensor(2.0 + place(mesh), requires_grad=True),
    )
    autoshard.verify(twin, mesh, examples, backend="eager", input_placements=declared)


@pytest.mark.parametrize("late", [False, True])
@on_ranks(2, 2)
def test_shared_inputs_are_checked_on_every_call_before_any_weight_changes(mesh, late):
    twin, x, table = Net(lambda m, x, table: m.net(x) @ table.T, net=mlp()), torch.randn(4, 8), torch.randn(3000, 8)
    model, mine = parallelize(twin, mesh, batch_axes=("dp",)), rows(mesh["dp"], x)
    model._engine.shared_inputs._late = late  # as on a GPU
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    swapped, nudged = table.clone(), table.clone()
    if place(mesh) == 3:
        swapped[[5, 2900]], nudged[1234, 5] = table[[2900, 5]], 9.0
    for message, inputs in [
        ("input table differs", (mine, swapped)),
        ("input table differs", (mine, nudged)),
        (r"input table differs.*input_placements=\{'table': Shard\(0\)\}", (mine, table + mesh.get_local_rank("dp"))),
        (r"input x differs.*'tp'.*batch_axes", (mine + mesh.get_local_rank("tp"), table)),
    ]:
        model(x=mine, table=table * (1 + 1e-7 * place(mesh))).sum().backward()  # rounding is no difference
        optimizer.step()
        with refused(message):
            model(x=inputs[0], table=inputs[1]).sum().backward()
            optimizer.step()
        optimizer.zero_grad()


@on_ranks(2)
def test_a_later_call_sends_no_more_than_one_request_for_its_checks(mesh):
    model = parallelize(Net(lambda m, x, mask, rank: m.net(x) + mask[0], net=mlp()), mesh)
    unused = torch.tensor(place(mesh))
    inputs = torch.randn(2, 8) + place(mesh), torch.full((5, 8), -torch.inf).triu(), unused
    with torch.no_grad():
        for _ in range(3):
            model(*inputs)
        meeting = model._engine.comm._channel.store_barrier
        before = meeting.round
        model(*inputs)
    assert meeting.round == before + 1


@on_ranks(2)
def test_the_order_of_keywords_changes_nothing(mesh):
    twin = Net(lambda m, **inputs: m.net(inputs["x"]) + inputs["table"].sum(0), net=mlp())
    x, table = torch.randn(4, 8), torch.randn(5, 8)
    blanks = {"table": torch.zeros(5, 8), "x": torch.zeros(2, 8)}
    for examples in (None, blanks):
        model = parallelize(twin, mesh, example_kwargs=examples)
        pairs = [("x", rows(mesh, x)), ("table", table)]
        for order in (1, -1, 1 - 2 * place(mesh)):
            close(model(**dict(pairs[::order])), rows(mesh, twin(x=x, table=table)))
    with pytest.warns(autoshard.AutoshardWarning, match="which keyword has the batch"):
        autoshard.make_plan(twin, (2,), example_kwargs=blanks)


def by_hand(m, x):
    x = x.transpose(0, 1)
    return (m.net(x) @ x.mT).softmax(-1) @ x


def scan(m, x):
    state, states = 0, []
    for step in range(len(x)):
        states.append(state := state * m.decay + x[step])
    return torch.stack(states)


SEQUENCE_FIRST = {
    "attention": lambda: Net(lambda m, x: m.net(x, x, x)[0], net=nn.MultiheadAttention(8, 2)),
    "products": lambda: Net(lambda m, x: by_hand(m, x).transpose(0, 1), net=mlp()),
    "lstm": lambda: Net(lambda m, x: m.net(x)[0], net=nn.LSTM(8, 8)),
    "scan": lambda: Net(scan, decay=weight(8)),
}


@pytest.mark.parametrize("name", SEQUENCE_FIRST)
@on_ranks(2)
def test_a_sequence_on_dimension_0_is_noticed_and_can_be_declared(mesh, name):
    twin, x = SEQUENCE_FIRST[name](), torch.randn(3, 4, 8)
    with refused(r"input_placements=\{'args.0': Shard\(1\)"):
        parallelize(twin, mesh, rows(mesh, x, 1))
    with quiet():
        autoshard.verify(twin, mesh, rows(mesh, x, 1), backend="eager", input_placements={"args": Shard(1)})
        close(parallelize(twin, mesh, input_placements={"args.0": Shard(-2)})(rows(mesh, x, 1)), rows(mesh, twin(x), 1))


@on_ranks(2)
def test_rows_that_only_meet_in_a_loss_or_a_loop_raise_no_doubt(mesh):
    def contrastive(m, x):
        return F.cross_entropy(m.net(x) @ x.T, torch.arange(len(x)))

    def one_by_one(m, x):
        return sum(m.net(row).sin().sum() for row in x)

    with quiet():
        for forward in (contrastive, one_by_one):
            twin = Net(forward, net=mlp())
            train_both(mesh, parallelize(twin, mesh), twin, torch.randn(6, 8))
        ids = torch.randint(33, (2, 5))
        extras = {"attention_mask": torch.ones_like(ids), "position_ids": torch.arange(5).expand(2, 5)}
        parallelize(tiny_llama(), mesh)(input_ids=(ids + place(mesh)) % 33, **extras)


@on_ranks(2)
def test_a_shared_input_of_the_batchs_size_is_noticed_and_can_be_declared(mesh):
    twin = Net(lambda m, x, codes: torch.cdist(m.net(x), codes).mean(), net=mlp())
    x, codes = torch.randn(6, 8), torch.randn(3, 8)
    model = parallelize(twin, mesh, torch.zeros(3, 8), torch.zeros(3, 8))
    for _ in range(2):
        with refused(r"input_placements=\{'args.1': Replicate"):
            model(rows(mesh, x), codes)
    with quiet():
        model = parallelize(twin, mesh, input_placements={"args.1": Replicate()})
        close(model(rows(mesh, x), codes), twin(x, codes))
    with refused("gives it as Replicate"):
        model(rows(mesh, x), codes + place(mesh))


@on_ranks(2)
def test_bad_declarations_and_traces_that_one_would_mend(mesh):
    x = torch.randn(2, 8) + place(mesh)
    for declared, message in [
        ([Shard(0)], "must be a dict"),
        ({"images": (Shard(0),)}, "must be one of Shard"),
        ({"images": Partial("max")}, "must be one of Shard"),
        ({"imgaes": Shard(0)}, "Did you mean 'images'"),
        ({"images": Shard(2)}, r"but it is float32\[2, 8\]"),
        ({"scale": Shard(0)}, "holds no tensor"),
    ]:
        with refused(message):
            parallelize(Scores(), mesh, x, x, 2.0, input_placements=declared)
    with refused("Did you mean 'images'"):
        parallelize(Net(lambda m, images: images), mesh, input_placements={"image": Shard(0)})(images=x)
    with refused(r"(?s)runs on this rank's inputs.*args.1 along dimension 0.*input_placements"):
        parallelize(Net(lambda m, x, w: x[:, :2] * w), mesh)(x, torch.ones(2))


def with_labels(make):
    return lambda m, a, b: (m.net(torch.cat([a, b])), make(len(a)))


ORDERS = {
    "comparison": with_labels(lambda n: torch.arange(2 * n) >= n),
    "list": with_labels(lambda n: torch.tensor([1] * n + [0] * n)),
    "fill": with_labels(lambda n: torch.zeros(2 * n).index_fill(0, torch.arange(n), 1)),
    "alone": lambda m, a, b: (torch.cat([a.new_ones(len(a)), a.new_zeros(len(a))]),),
    "index": lambda m, a, b: (m.net(a)[torch.arange(len(a)).repeat(2)],),
    "interleaved": lambda m, a, b: (m.net(a).repeat_interleave(2, 0), torch.tensor([0, 1]).repeat(len(a))),
    "stacked": lambda m, a, b: (torch.stack([a, b]).flatten(0, 1), torch.stack([a, b], 1).flatten(0, 1)),
    "pairs": lambda m, a, b: (m.net(a).view(-1, 2, 8).mean(1),),
    "uniform": lambda m, a, b: (torch.ones(3 * len(a)) * 0.5,),
}


@pytest.mark.parametrize("name", ORDERS)
@on_ranks(2)
def test_an_outputs_rows_are_in_the_order_that_the_model_gives(mesh, name):
    twin, (a, b) = Net(ORDERS[name], net=mlp()), torch.randn(2, 8, 8)
    with quiet():
        close(parallelize(twin, mesh)(rows(mesh, a), rows(mesh, b)), twin(rows(mesh, a), rows(mesh, b)))
    verify(twin, mesh, a, b)


@on_ranks(2)
def test_outputs_whose_rows_cannot_be_told_apart(mesh):
    x = torch.randn(4, 8)
    with refused("The output.*nothing shows which are whose"):
        parallelize(Net(lambda m, a, b: torch.cat([a, b])), mesh, x[:2], x[:3], input_placements={"args": Shard(0)})
    with refused("The output.1.*nothing shows which are whose"):
        parallelize(Net(lambda m, x: (x, torch.arange(2 * len(x)) >= len(x))), mesh, x)
    for forward in (lambda m, x: torch.cat([x, m.queue]), lambda m, x: x[1:] - x[:-1], lambda m, x: x.chunk(2)[0]):
        twin = Net(forward, queue=torch.randn(8, 8))
        with warned(mesh, "every rank gets all of it"):
            close(parallelize(twin, mesh)(rows(mesh, x)), twin(x))


@on_ranks(2)
def test_verify_notices_rows_in_another_order(mesh):
    twin, (a, b) = Net(ORDERS["alone"]), torch.randn(2, 4, 8)
    with (
        mock.patch("autoshard.capture.outputs._BatchDimFinder._block_of", lambda *_, **__: 4),
        refused("order of its rows"),
    ):
        verify(twin, mesh, a, b)


@dataclasses.dataclass
class Notes:
    last: object = None
    count: int = 0


@on_ranks(2)
def test_containers_that_the_caller_passes_are_filled(mesh):
    def forward(m, batch, features, notes):
        batch["hidden"] = m.net(batch.pop("x"))
        features.append(batch["hidden"].tanh())
        notes.last, notes.count = features[0].sum(), notes.count + 1
        return features[-1].mean()

    twin, x = Net(forward, net=mlp()), torch.randn(4, 8)
    model = parallelize(twin, mesh, param_fraction=0.5)
    passed = [(collections.OrderedDict(x=x), [x], Notes()), (collections.OrderedDict(x=rows(mesh, x)), [], Notes())]
    passed[1][1].append(first := rows(mesh, x))
    for net, (batch, features, notes) in zip((twin, model), passed, strict=True):
        (net(batch, features, notes=notes) + batch["hidden"].sin().mean() + features[1].cos().mean()).backward()
        assert list(batch) == ["hidden"] and notes.count == 1
        close(notes.last, x.sum())
    assert features[0] is first
    step_both(model, twin)
    autoshard.verify(twin, mesh, ({"x": first}, [first], Notes()), backend="eager")


@on_ranks(2)
def test_a_key_value_cache_is_filled(mesh):
    import transformers

    twin, ids = tiny_llama().eval(), torch.randint(33, (4, 6))
    model, cache = parallelize(twin, mesh, param_fraction=0.55), transformers.DynamicCache(config=twin.config)
    with torch.no_grad():
        logits = [model(part, past_key_values=cache, use_cache=True).logits for part in rows(mesh, ids).split(4, 1)]
        close(torch.cat(logits, 1), rows(mesh, twin(ids).logits))
    assert cache.get_seq_length() == 6


class SumsGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return collectives.all_reduce(grad, "sum", ctx.group), None


@on_ranks(2)
def test_the_models_own_collectives_are_refused_by_name(mesh):
    group = mesh.get_group()
    for name, call in {
        "all_reduce": lambda y: dist.all_reduce(y.detach(), group=group),
        "all_gather": lambda y: dist.all_gather([torch.empty_like(y) for _ in "ab"], y, group),
        "all_gather_into_tensor": lambda y: collectives.all_gather_tensor(y, 0, group),
        "broadcast": lambda y: dist.broadcast(y.detach(), 0, group),
        "all_gather_object": lambda y: dist.all_gather_object([None, None], 1, group),
        "all_reduce near": lambda y: SumsGradients.apply(y, group),
    }.items():
        twin = Net(lambda m, x, call=call: (y := m.net(x), call(y)), net=mlp())
        with refused(f"The model calls {name.removesuffix('_object')}"):
            parallelize(twin, mesh, torch.ones(2, 8))
