"""Routes between layouts on simulated ranks, and layouts against torch's placements."""

import functools
import itertools
import math
import random

import pytest
import torch
from torch.distributed import tensor as dtensor

from autoshard.graph.builder import RankBuilder
from autoshard.graph.ir import Value
from autoshard.graph.layout import MAX, MIN, PENDING, REPLICATE, SUM, Shard, chunked, is_valid, padded_shape
from autoshard.graph.placements import from_torch, is_plain, to_torch
from autoshard.graph.route import route
from autoshard.lower.local import is_comm
from autoshard.lower.redistribute import redistribute

CPU = torch.device("cpu")
REDUCE = {SUM: torch.sum, MAX: torch.amax, MIN: torch.amin}


def places(mesh):
    return list(itertools.product(*map(range, mesh)))


def layouts(shape, mesh, pending=(SUM, MAX)):
    """Every layout: plain, strided, padded and pending. A sum and a maximum never wait together."""
    shards = [Shard(dim, block) for dim, size in enumerate(shape) for block in range(1, size + 1)]
    options = [[REPLICATE, *pending, *shards] if ranks > 1 else [REPLICATE] for ranks in mesh]
    found = [layout for layout in itertools.product(*options) if is_valid(shape, layout, mesh)]
    found += [chunked(shape, dims, mesh) for dims in itertools.product([None, *range(len(shape))], repeat=len(mesh))]
    return [layout for layout in dict.fromkeys(found) if len(set(layout) & set(PENDING)) < 2]


def part(whole, layout, mesh, place):
    """One rank's elements, straight from the definition of Shard."""
    padded = padded_shape(tuple(whole.shape), layout, mesh)
    result = whole.new_zeros(padded)
    result[tuple(map(slice, whole.shape))] = whole
    for dim, size in enumerate(padded):
        owners = [(p.block, n, at) for p, n, at in zip(layout, mesh, place, strict=True) if p[0] == dim]
        mine = [i for i in range(size) if all(i // block % n == at for block, n, at in owners)]
        result = result.index_select(dim, torch.tensor(mine))
    return result


def spread(whole, layout, mesh):
    """What each rank holds. Pending parts are uneven and of mixed sign, and no one rank has every maximum."""
    held = {}
    for place in places(mesh):
        mine = whole
        for axis, (placement, ranks, at) in enumerate(zip(layout, mesh, place, strict=True)):
            if placement == SUM:
                mine = (whole + axis) * at * -7 if at else mine + (whole + axis) * 7 * sum(range(ranks))
            elif placement in PENDING:
                mine = mine + (whole + at) % ranks * (1 if placement == MIN else -1)
        held[place] = part(mine, layout, mesh, place)
    return held


@functools.cache
def group(place, axes, mesh):
    return [other for other in places(mesh) if all(other[a] == place[a] for a in range(len(mesh)) if a not in axes)]


def collective(comm, held, mesh):
    results = {}
    for place in held:
        members = group(place, comm.axes, mesh)
        stacked, index = torch.stack([held[other] for other in members]), members.index(place)
        if comm.kind in ("reduce_scatter", "all_to_all"):
            stacked = stacked.unflatten(1, (len(members), -1))[:, index]
        results[place] = REDUCE[comm.reduce](stacked, 0) if "reduce" in comm.kind else stacked.flatten(0, 1)
    return results


def simulate(builder, steps, held):
    mesh, builder.nodes = builder.mesh, []
    start = Value(tuple(next(iter(held.values())).shape), torch.int64, CPU)
    end = redistribute(builder, start, steps)
    values = {start: held}
    for axis, coordinate in enumerate(builder.coordinates):
        values[coordinate] = {place: torch.tensor([place[axis]]) for place in held}
    for node in builder.nodes:
        (result,) = node.results
        if is_comm(node):
            values[result] = collective(node.target, values[node.operands[0]], mesh)
        else:
            calls = {place: node.bind(values[value][place] for value in node.operands) for place in held}
            values[result] = {place: node.target(*args, **kwargs) for place, (args, kwargs) in calls.items()}
        assert all(tensor.shape == result.shape for tensor in values[result].values())
    return values[end]


@pytest.mark.parametrize(
    ("shape", "mesh", "most"),
    [
        ((), (2, 2), None),
        ((4, 6), (2,), None),
        ((6, 5, 1), (3,), None),
        ((4, 2), (2, 2), None),
        ((8,), (2, 2), None),
        ((6, 3), (2, 3), None),
        ((5, 2), (2, 1, 2), None),
        ((8, 3), (2, 2, 2), 400),
        ((12, 4), (2, 3, 2), 300),
    ],
    ids=str,
)
def test_every_pair_of_layouts(shape, mesh, most):
    whole, builder = torch.arange(1, math.prod(shape) + 1).view(shape), RankBuilder(CPU, mesh)
    pairs = list(itertools.product(layouts(shape, mesh), layouts(shape, mesh, pending=(SUM,))))
    sources = functools.cache(lambda layout: spread(whole, layout, mesh))
    wanted = functools.cache(lambda layout, place: part(whole, layout, mesh, place))
    for source, target in random.Random(0).sample(pairs, most) if most else pairs:
        routes = {tuple(route(shape, source, target, mesh, merge)) for merge in (None, lambda *steps: True)}
        for steps in routes:
            held = simulate(builder, steps, sources(source))
            summed = tuple(axis for axis, placement in enumerate(target) if placement == SUM)
            for place in held:
                total = sum(held[other] for other in group(place, summed, mesh))
                assert torch.equal(total, wanted(target, place)), (source, target, steps)


@pytest.mark.parametrize(
    ("source", "target", "kinds"),
    [
        ((Shard(0, 4), Shard(0, 2)), (REPLICATE, REPLICATE), ["all_gather"]),
        ((Shard(0, 4), Shard(0, 2)), (REPLICATE, Shard(0, 2)), ["all_gather"]),
        ((Shard(0, 4), REPLICATE), (Shard(1, 2), REPLICATE), ["all_to_all"]),
        ((SUM, SUM), (Shard(0, 4), Shard(0, 2)), ["reduce_scatter"]),
        ((SUM, SUM), (REPLICATE, Shard(0, 4)), ["reduce_scatter", "all_reduce"]),
        ((SUM, REPLICATE), (REPLICATE, Shard(1, 2)), ["slice", "all_reduce"]),
        ((MIN, MIN), (REPLICATE, REPLICATE), ["all_reduce"]),
    ],
)
def test_routes_are_the_short_ones(source, target, kinds):
    assert [step.kind for step in route((8, 4), source, target, (2, 2), lambda *steps: True)] == kinds


def torch_part(whole, placements, mesh, place):
    """One rank's part as DTensor cuts it."""
    for placement, ranks, at in zip(placements, mesh, place, strict=True):
        if not placement.is_replicate():
            whole = placement._split_tensor(whole, ranks, with_padding=False)[0][at]
    return whole


@pytest.mark.parametrize(
    ("shape", "mesh"), [((12, 5), (2,)), ((12, 4), (2, 3)), ((7, 3), (2, 2)), ((24, 2), (2, 3, 2)), ((16,), (2, 2, 2))]
)
def test_placements_mean_what_they_do_to_dtensor(shape, mesh):
    whole = torch.arange(1, math.prod(shape) + 1).view(shape)
    for layout in layouts(shape, mesh, pending=()):
        placements = to_torch(shape, layout, mesh)
        assert from_torch(shape, placements, mesh) == layout
        padded = torch.zeros(padded_shape(shape, layout, mesh), dtype=whole.dtype)
        padded[tuple(map(slice, shape))] = whole
        for place in places(mesh):
            mine = part(whole, layout, mesh, place)
            assert torch.equal(torch_part(padded, placements, mesh, place), mine), (layout, placements)
            if is_plain(shape, layout, mesh):
                assert all(type(p) in (dtensor.Shard, dtensor.Replicate) for p in placements)
                assert torch.equal(torch_part(whole, placements, mesh, place).flatten(), mine[mine != 0])
