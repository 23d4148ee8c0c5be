"""What a steady step asks of the key-value store, and that ranks which are out of step still get an error."""

import contextlib
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard

import autoshard
from autoshard.runtime.checks.call_summary import Extremes
from tests.comm.test_waiting import on_threads
from tests.twins import Net, beside_ddp, close, gather, mlp, on_ranks, parallelize, place, refused, rows, step_both


class CountingStore:
    """Counts the requests that change the store, and the bytes that come back."""

    def __init__(self, store):
        self.store, self.writes, self.largest_reply = store, 0, 0

    def __getattr__(self, name):
        def request(*args):
            reply = getattr(self.store, name)(*args)
            self.writes += name in ("set", "append") or (name == "add" and args[1] != 0)
            self.writes += name == "compare_set" and args[1] != "-" and reply == args[2]
            size = sum(map(len, reply)) if isinstance(reply, list) else len(reply) if isinstance(reply, bytes) else 0
            self.largest_reply = max(self.largest_reply, size)
            return reply

        return request


@contextlib.contextmanager
def counting(channel):
    counter = channel._store = channel.store_barrier._store = CountingStore(channel._store)
    try:
        yield counter
    finally:
        channel._store = channel.store_barrier._store = counter.store


def writes_per_step(mesh, model, run, first=9):
    """The mean over the ranks and three steps. The replicas are compared after 1, 2, 4, 8 and so on calls."""
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(number):
        run(number)
        model.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()

    for number in range(first):
        step(number)
    with counting(model._engine.comm._channel) as counter:
        for number in range(first, first + 3):
            step(number)
    return gather(mesh, torch.tensor(counter.writes / 3)).mean().item()


def stack(blocks=3, between=nn.Identity):
    return nn.Sequential(*(Net(lambda s, x: s.after(s.net(x)), net=mlp(), after=between()) for _ in range(blocks)))


def own_length(mesh, number):
    return torch.randn(2, 3 + (number + place(mesh)) % 3, 8)


@pytest.mark.parametrize("joins", [True, False])
@on_ranks(2)
def test_equal_shapes_cost_two_writes_even_with_dropout_and_other_seeds(mesh, joins):
    model = parallelize(stack(between=nn.Dropout), mesh, join_batches=joins, param_fraction=0.6)
    torch.manual_seed(place(mesh))
    assert writes_per_step(mesh, model, lambda number: model(torch.randn(4, 8)).mean().backward()) <= 2


@pytest.mark.parametrize("options", [{"pad_values": {"input": 0}}, {"join_batches": False}], ids=["padded", "own"])
@pytest.mark.parametrize("shape", [(2,), (3,)])
@pytest.mark.quick_cases(2)
@on_ranks()
def test_lengths_that_differ_cost_three(mesh, options):
    model = parallelize(stack(), mesh, param_fraction=0.6, **options)
    assert writes_per_step(mesh, model, lambda number: model(own_length(mesh, number)).mean().backward()) <= 3


@on_ranks(2)
def test_accumulation_costs_two_writes_for_each_call(mesh):
    model = parallelize(stack(), mesh, join_batches=False, constraints={"*": (Shard(0),)})

    def run(number):
        for is_last in (False, False, True):
            with contextlib.nullcontext() if is_last else model.no_sync():
                model(torch.randn(4, 8)).mean().backward()

    assert writes_per_step(mesh, model, run, first=6) <= 2 * 3


def reads_a_value():
    return Net(lambda s, x: x * (1 + (x.sum().item() > 0)))


EAGER = {
    "around": lambda: Net(lambda s, x: s.head(s.end(s.net(x))), net=stack(12), end=reads_a_value(), head=mlp()),
    "in each block": lambda: stack(12, reads_a_value),
    "between stacks": lambda: nn.Sequential(*(m for size in (2, 3, 4, 5) for m in (stack(size), reads_a_value()))),
    "skipping": lambda: Net(
        lambda s, x: sum(block(x) for n, block in enumerate(s.net) if (n + int(x.shape[1] + 0 * x.sum())) % 3),
        net=stack(12),
    ),
}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", EAGER)
@on_ranks(2)
def test_eager_parts_cost_six_whatever_the_depth(mesh, name):
    model, ddp = beside_ddp(EAGER[name](), mesh)
    writes = writes_per_step(mesh, model, lambda number: model(own_length(mesh, number)).mean().backward())
    assert writes <= 6, writes
    ddp.module.load_state_dict(model.full_state_dict())
    x = own_length(mesh, 0)
    for each in (model, ddp):
        each(x).mean().backward()
    step_both(model, ddp.module, 1e-4)


class Lengths(NamedTuple):
    longest: int

    def merged(self, other):
        return Lengths(max(self.longest, other.longest))


def test_merging_gives_the_same_on_all_ranks_and_its_replies_do_not_grow():
    def body(channel, rank):
        with counting(channel) as counter:
            for turn in range(12):
                own = turn if turn % 5 == 4 else (7 * rank + turn) % size
                merged = channel.merge(Lengths(own), "a call", seed=1000 * turn + rank)
                assert merged == (Lengths(turn if turn % 5 == 4 else size - 1), True, 1000 * turn)
            assert channel.merge(Extremes(), "a call", balance=size - 1 if rank == 0 else -1).balanced
            assert not channel.merge(Extremes(), "a call", balance=rank).balanced
        return counter.largest_reply

    largest = []
    for size in (2, 33):  # the seed no longer fits in the barrier's counter at the second
        largest.append(max(on_threads(size, body)[0]))
    assert largest[1] <= largest[0] + 8


def clipping_loop(mesh):
    twin, x = mlp(), torch.randn(4096, 8)
    model = parallelize(twin, mesh, constraints={"*": (Shard(0),)})

    def backward():
        model(rows(mesh, x)).sin().mean().backward()
        twin(x).sin().mean().backward()

    def step():
        backward()
        close(model.clip_grad_norm_(0.01), nn.utils.clip_grad_norm_(twin.parameters(), 0.01))
        step_both(model, twin)

    for _ in range(3):
        step()
    return model, twin, x, backward, step


@on_ranks(2)
def test_a_rank_that_skips_the_usual_clipping_is_named(mesh):
    model, twin, x, backward, step = clipping_loop(mesh)
    backward()
    with refused("rank 0 is in clip_grad_norm_ at .*, and rank 1 is in a call of the model"):
        model(rows(mesh, x)) if place(mesh) else model.clip_grad_norm_(0.01)
    step_both(model, twin)  # neither has clipped
    step()


@on_ranks(2)
def test_all_ranks_may_skip_the_usual_clipping(mesh):
    model, twin, _, backward, step = clipping_loop(mesh)
    for _ in range(2):
        backward()
        dist.all_reduce(torch.ones(3), group=mesh.get_group())
        step_both(model, twin)
        step()
        step()


@pytest.mark.parametrize("name", ["around", "in each block"])
@on_ranks(2)
def test_a_skipped_backward_among_eager_parts_stops_both_ranks(mesh, name):
    model, ddp = beside_ddp(EAGER[name](), mesh)
    x = torch.randn(3, 8)
    for _ in range(3):
        model(x).sum().backward()
    loss = model(x).sum()
    with refused("out of step: rank 0 is in the backward pass"):
        model(x) if place(mesh) else loss.backward()
    model.zero_grad()
    for each in (model, ddp):
        each(x).mean().backward()
    step_both(model, ddp.module, 1e-4)
    assert isinstance(model.plan, autoshard.Plan)


@on_ranks(2)
def test_ranks_on_both_sides_of_a_branch_on_a_size_stay_within_six(mesh):
    model = beside_ddp(Net(lambda s, x: s.net(x.cos() if x.shape[1] > 4 else x), net=stack()), mesh)[0]
    writes = writes_per_step(mesh, model, lambda number: model(own_length(mesh, number)).mean().backward())
    assert writes <= 6 and model.plan.eager == [], writes
