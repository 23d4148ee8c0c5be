"""Seeded random programs under random costs and options, against one process.

`python -m tests.models.test_random_programs FIRST LAST` sweeps over more seeds. Some programs repeat a block,
and some get other rows and lengths in every call.
"""

import argparse
import contextlib
import functools
import math
import random
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.utils.checkpoint import checkpoint

import autoshard
from tests.late import late_collectives
from tests.ranks import Ranks
from tests.twins import close, parallelize, random_costs, rows, step_both

MESHES = [(2,), (2, 2), (3,), (2,), (2,), (2, 2), (2,), (4,)]
SIZES = [1, 2, 3, 4, 4, 5, 6, 8, 8, 12]


class Program(nn.Module):
    """Forward makes the same seeded choices on each call. The first call also creates the weights that they need."""

    def __init__(self, seed, draw, repeats):
        super().__init__()
        self.seed, self.draw, self.weights = seed, draw, nn.ParameterList()
        self.blocks = nn.Sequential(*(Repeated(f"block {seed}", draw) for _ in range(repeats)))
        self.register_buffer("total", torch.zeros((), dtype=torch.float64))

    def forward(self, x):
        draw = self.draw(self, x)
        draw.run(draw.random.randint(3, 8))
        draw.values.append(self.blocks(draw.values[-1]))
        draw.run(draw.random.randint(3, 8))
        self.total += draw.random.choice(draw.values).detach().mean()
        first, second = (draw.random.choice(draw.values) for _ in range(2))
        return draw.values[-1], (first.sin().mean() + draw.values[-1].cos().mean()), second.sum(draw.dim(second))


class Repeated(nn.Module):
    """Its copies make the same choices, each with weights of its own."""

    def __init__(self, seed, draw):
        super().__init__()
        self.seed, self.draw, self.weights = seed, draw, nn.ParameterList()

    def forward(self, x):
        draw = self.draw(self, x)
        draw.values.append(linear(draw, draw.values[0]).tanh())
        draw.values.append(F.linear(draw.values[-1], draw.weight(x.shape[-1], draw.values[-1].shape[-1])))
        draw.run(draw.random.randint(1, 4))
        return x + draw.values[2] * draw.values[-1].sin().mean()


class _Draw:
    def __init__(self, program, x):
        self.random, self._weights, self._used = random.Random(program.seed), program.weights, 0
        self.values = [x * self.weight(x.shape[-1])]

    def run(self, count):
        for _ in range(count):
            op, operand = self.random.choice(OPS), self.random.choice(self.values[-3:])
            result = op(self, operand)
            if 0 < result.ndim <= 4 and result.numel() < 20_000:
                self.values.append(result)

    def weight(self, *shape):
        earlier = [w for w in list(self._weights)[: self._used] if w.shape == shape]
        if earlier and self.random.random() < 0.3:
            return self.random.choice(earlier)
        if self._used == len(self._weights):
            self._weights.append(torch.randn(shape, dtype=torch.float64) / math.sqrt(shape[-1] if shape else 1))
        self._used += 1
        return self._weights[self._used - 1]

    def size(self):
        return self.random.choice(SIZES)

    def dim(self, x):
        return self.random.randrange(x.ndim)

    def pick(self, *options):
        return self.random.choice(options)

    def like(self, x):
        """Something that broadcasts against x."""
        peers = [value for value in self.values if value.shape == x.shape]
        if self.random.random() < 0.6 and peers:
            return self.random.choice(peers)
        return self.weight(*[self.pick(1, size, size) for size in x.shape[self.random.randint(0, x.ndim) :]])

    def indices(self, size, *shape):
        return torch.tensor([self.random.randrange(size) for _ in range(math.prod(shape))]).view(shape)


class _DrawForAnySize(_Draw):
    """Only the last dimension is fixed, and no choice depends on the others."""

    def run(self, count):
        for _ in range(count):
            self.values.append(self.random.choice(OPS_FOR_ANY_SIZE)(self, self.random.choice(self.values[-3:])))

    def leading(self, x):
        return self.random.randrange(x.ndim - 1)

    def like(self, x):
        return self.pick(self.weight(x.shape[-1]), x.sin(), x.mean(self.dim(x), keepdim=True))


def linear(d, x):
    width = d.size()
    return F.linear(x, d.weight(width, x.shape[-1]), d.weight(width) if d.pick(0, 1) else None)


def gram(d, x):
    return x if x.ndim < 2 else d.pick(x @ x.mT / x.shape[-1], x.mT @ x / x.shape[-2])


def pointwise(d, x):
    return d.pick(torch.tanh, torch.neg, F.gelu, F.silu, lambda t: 2 * t + 1, lambda t: t.clamp(-0.51, 0.53))(x)


def binary(d, x):
    ops = (torch.add, torch.sub, torch.mul, lambda a, b: a / (b * b + 1), lambda a, b: torch.where(a > 0.11, b, a))
    return d.pick(*ops)(x, d.like(x))


def reduce(d, x):
    # Ties are common, and rounding decides them, so a ramp keeps the extremes apart.
    ramp = torch.arange(x.numel(), dtype=x.dtype).view(x.shape).sin()
    op = d.pick(
        torch.sum, torch.mean, torch.logsumexp, lambda t, *a: (t + ramp).amax(*a), lambda t, *a: (t + ramp).amin(*a)
    )
    return x - op(x, d.dim(x), True) / 2 if d.pick(0, 1) else op(x, d.dim(x), d.pick(True, False))


def along(d, x):
    return d.pick(torch.softmax, torch.log_softmax, torch.cumsum, lambda t, i: t.flip(i), lambda t, i: t.roll(1, i))(
        x, d.dim(x)
    )


def norm(d, x):
    if x.ndim > 1 and x.numel() > x.shape[1] and d.pick(0, 1):
        return F.batch_norm(x, None, None, d.weight(x.shape[1]), d.weight(x.shape[1]), training=True, eps=0.1)
    return d.pick(F.layer_norm, F.rms_norm)(x, x.shape[-1:], d.weight(x.shape[-1]), eps=0.1)


def permute(d, x):
    return x.permute(d.random.sample(range(x.ndim), x.ndim))


def reshape(d, x):
    left, shape = x.numel(), []
    for _ in range(d.random.randint(0, 3)):
        shape.append(d.pick(*[size for size in range(1, 13) if not left % size]))
        left //= shape[-1]
    dim = d.dim(x)
    return d.pick(x.reshape(*shape, left), x.flatten(dim, min(dim + 1, x.ndim - 1)))


def cut(d, x):
    dim = d.dim(x)
    parts, start = x.chunk(d.pick(2, 3), dim), d.random.randrange(x.shape[dim])
    gated = parts[0] * parts[-1].sum(dim, keepdim=True)
    paired = parts[0] * parts[-1] if parts[0].shape == parts[-1].shape else gated
    return d.pick(paired, paired, x.select(dim, start), x.narrow(dim, start, x.shape[dim] - start), x[..., ::2])


def join(d, x):
    other, dim = d.like(x).expand_as(x), d.dim(x)
    padded = F.pad(x, (1, d.pick(0, 1)), value=d.pick(0.0, 0.5))
    repeated = x.repeat_interleave(2, dim)
    return d.pick(torch.cat([x, other], dim), torch.stack([other, x], dim), padded, repeated)


def index(d, x):
    dim = d.dim(x)
    some, each = d.indices(x.shape[dim], d.size()), d.indices(x.shape[dim], *x.shape) if x.numel() < 500 else None
    if each is not None and d.pick(0, 1):
        return d.pick(x.gather(dim, each), x.scatter_add(dim, each, x.sin()))
    return d.pick(x.index_select(dim, some), x[(slice(None),) * dim + (some,)])


def edit(d, x):
    y, dim = x.clone(), d.dim(x)
    y.select(dim, d.random.randrange(x.shape[dim])).mul_(d.weight())
    return y.add_(d.like(x))


def attend(d, x):
    if x.ndim < 3:
        return linear(d, x)
    keys = x * d.like(x)
    return F.scaled_dot_product_attention(x, keys, x.tanh(), is_causal=d.pick(True, False))


def convolve(d, x):
    if x.ndim != 3:
        return linear(d, x)
    groups = d.pick(1, x.shape[1])
    return F.conv1d(x, d.weight(groups * d.pick(1, 2, 4), x.shape[1] // groups, 3), padding=1, groups=groups)


def classify(d, x):
    logits = x.reshape(-1, x.shape[-1])
    labels = d.indices(x.shape[-1], len(logits))
    return x + F.cross_entropy(logits, labels) * F.embedding(labels, d.weight(x.shape[-1], x.shape[-1])).view(x.shape)


def recompute(d, x):
    return checkpoint(lambda t, w: (t @ w).tanh() @ w.T, x, d.weight(x.shape[-1], d.size()), use_reentrant=False)


OPS = [linear, linear, linear, gram, pointwise, binary, binary, reduce, reduce, along, norm, permute, permute]
OPS += [reshape, reshape, cut, join, index, edit, attend, convolve, classify, recompute]


def pool(d, x):
    dim = d.dim(x)
    ramp = torch.arange(x.shape[dim], dtype=x.dtype).sin().view(-1, *[1] * (x.ndim - dim - 1))
    op = d.pick(torch.sum, torch.mean, torch.logsumexp, torch.var, lambda t, *a, **k: (t + ramp).amax(*a, **k))
    return x - op(torch.cat([x, x.cos()], dim) if op is torch.var else x, dim, keepdim=True) / x.shape[dim]


def normalise(d, x):
    width = x.shape[-1]
    if d.pick(0, 1):
        return F.batch_norm(x.reshape(-1, width), None, None, d.weight(width), None, True, eps=0.1).view(x.shape)
    return d.pick(F.layer_norm, F.rms_norm)(x, [width], d.weight(width), eps=0.1)


def regroup(d, x):
    return x.transpose(0, 1) if d.pick(0, 1) else linear(d, x.flatten(0, 1)).unflatten(0, x.shape[:2])


def resize(d, x):
    dim = d.leading(x)
    shifted = F.pad(x, [0, 0] * (x.ndim - dim - 1) + [1, 0]).narrow(dim, 0, x.shape[dim])
    longer = F.pad(x, [0, 0] * (x.ndim - dim - 1) + [2, 1])
    strided = longer[(slice(None),) * dim + (slice(None, None, 2),)]
    return d.pick(torch.cat([x, x.cos()], dim), shifted, longer, strided, x - x.select(dim, -1).unsqueeze(dim))


def mix(d, x):
    way = d.pick("attention", "masked", "product", "convolution")
    if way == "product":
        return (x @ x.mT).tanh() @ x / x.shape[1]
    if way == "convolution":
        return F.conv1d(x.mT, d.weight(d.size(), x.shape[-1], 3), padding=1).mT
    positions = torch.arange(x.shape[1])
    mask = (positions[:, None] - positions).abs() < 3 if way == "masked" else None
    return F.scaled_dot_product_attention(
        x, x * d.like(x), x.tanh(), mask, is_causal=mask is None and d.pick(True, False)
    )


def label(d, x):
    width = x.shape[-1]
    labels = torch.arange(x.shape[0] * x.shape[1]) * 7 % width
    return x + F.cross_entropy(x.flatten(0, 1), labels) * F.embedding(labels, d.weight(width, width)).view(x.shape)


OPS_FOR_ANY_SIZE = [linear, linear, linear, pointwise, binary, binary, along, recompute]
OPS_FOR_ANY_SIZE += [pool, pool, normalise, regroup, regroup, resize, resize, mix, mix, label]


def check(mesh, seed, **overrides):
    choose = random.Random(f"options {seed}")
    torch.manual_seed(seed)
    axes = tuple(name for name in mesh.mesh_dim_names if choose.random() < 0.7)
    sizes = [choose.choice(SIZES) for _ in range(choose.randint(2, 3))]
    x = torch.randn(choose.randint(1, 3) * (mesh[axes].size() if axes else 2), *sizes[1:], dtype=torch.float64)
    changing = seed % 3 == 1
    if changing:
        x = torch.randn(2 * (mesh[axes].size() if axes else 1), 4, sizes[0], dtype=torch.float64)
    program = Program(seed, _DrawForAnySize if changing else _Draw, choose.choice([0, 2, 3, 4]))
    program(x)
    constraints = {
        name: [choose.choice([Replicate(), *map(Shard, range(p.ndim))]) for _ in range(mesh.ndim)]
        for name, p in program.named_parameters()
        if choose.random() < 0.5
    }
    mine = (rows(mesh[axes], x) if axes else x).requires_grad_(choose.random() < 0.3)
    options = {
        "backend": "eager",
        "batch_axes": axes,
        "constraints": constraints,
        "cost_model": random_costs(seed),
        "reshard_after_forward": choose.choice([None, True, False]),
        "passes": choose.choice([None, None, choose.sample(autoshard.PASSES, choose.randint(0, 3))]),
    }
    if changing:
        check_changing(mesh, program, x.shape[-1], choose, options | overrides)
    else:
        autoshard.verify(program, mesh, mine, tolerance=1e-8, **options | overrides)


def check_changing(mesh, twin, width, choose, options):
    """Trains on four shapes. The last must run in a symbolic program, since falling back would hide a fault."""
    axes = options["batch_axes"]
    twin = Scalars(twin)
    options["constraints"] = {f"program.{name}": wanted for name, wanted in options["constraints"].items()}
    model = parallelize(twin, mesh, **options)
    counts = choose.choice([[2] * 4, [3] * 4, [2, 3, 5, 4]])
    for count, length in zip(counts, choose.sample(range(4, 14), 4), strict=True):
        x = torch.randn(count * (mesh[axes].size() if axes else 1), length, width, dtype=torch.float64)
        ours, theirs = model(rows(mesh[axes], x) if axes else x), twin(x)
        close(ours, theirs, 1e-8)
        for loss in (ours, theirs):
            (loss / 10).backward()
        step_both(model, twin, 1e-8)
    assert model._engine.latest.sizes, model._engine.builder._build_warnings.not_symbolic


class Scalars(nn.Module):
    """One loss from all of a program's outputs, which also depends on the order of their elements."""

    def __init__(self, program):
        super().__init__()
        self.program = program

    def forward(self, x):
        return sum((y.flatten() + torch.arange(y.numel())).sin().mean() for y in self.program(x))


def check_late(mesh, seed, backend):
    """With all passes, on collectives that finish only at their waits. Returns how many ran."""
    with late_collectives() as groups:
        check(mesh, seed, backend=backend, passes=None)
    return sum(group.finished for group in groups)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("seed", range(8))
def test_a_random_program_matches_one_process(ranks, seed):
    ranks.run(check, MESHES[seed % len(MESHES)], seed)


def sweep(first, last, late):
    failed = []
    with contextlib.closing(Ranks()) as ranks:
        for seed in range(first, last + 1):
            try:
                job = functools.partial(check_late, backend=late) if late else check
                ranks.run(job, MESHES[seed % len(MESHES)], seed, timeout=600)
                print(f"seed {seed}: matches", flush=True)
            except Exception as error:
                failed.append(seed)
                print(f"seed {seed}: {type(error).__name__}: {error}", *getattr(error, "__notes__", ()), flush=True)
    print(f"{last - first + 1 - len(failed)} programs match one process. These seeds do not: {failed}")
    return bool(failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--late", choices=["eager", "inductor"], help="use late collectives, with this backend")
    sys.exit(sweep(**vars(parser.parse_args())))
