"""Any torch function on sharded tensors gives what it gives on the whole ones, under any layout."""

import contextlib
import copy
import ctypes
import io
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import autoshard
from autoshard.comm.mesh import MeshContext
from autoshard.graph.layout import REPLICATE, OnStages, Shard, chunked, is_valid
from autoshard.params import ops as ops
from autoshard.params.shard_spec import ShardSpec
from autoshard.params.sharded_tensor import ShardedTensor, as_whole, make_sharded
from tests.twins import Watch, close, on_ranks, place, refused

SHAPES = [(8, 4), (5, 7), (4, 4), (1, 6), (3, 8, 2), (9,), (16,), ()]


def random_layout(rng, shape, mesh):
    """Chunks with padding, blocks that go round the ranks, or some pipeline stages alone."""
    dims = [None, *range(len(shape)), *range(len(shape))]
    cyclic = tuple(REPLICATE if (d := rng.choice(dims)) is None else Shard(d, rng.choice((1, 2))) for _ in mesh)
    if rng.random() < 0.5 and is_valid(shape, cyclic, mesh):
        return cyclic
    if rng.random() < 0.2:
        return OnStages((rng.randrange(mesh[0]),)), *chunked(shape, [rng.choice(dims) for _ in mesh[1:]], mesh[1:])
    return chunked(shape, [rng.choice(dims) for _ in mesh], mesh)


def sharded(comm, whole, layout):
    spec = ShardSpec("w", tuple(whole.shape), layout, comm)
    make_sharded(parameter := nn.Parameter(spec.cut(whole).clone()), spec)
    return parameter


def flat(x):
    return x.reshape(-1)


# Each takes two tensors of one shape, and a plain one.
READS = {
    "arithmetic": lambda a, b, c: (2 - a) * b / (1 + b.abs()) + a**2 - (-a) % 3,
    "functions": lambda a, b, c: torch.lerp(a.exp(), F.gelu(b), 0.3) + (a * a + 1).log().sqrt() + a.reciprocal(),
    "plain operand": lambda a, b, c: torch.addcmul(c, a, c) + torch.where(c > 0, a, b),
    "broadcast": lambda a, b, c: a * c[..., :1] + c[0] if a.ndim else a * c,
    "outgrown": lambda a, b, c: a * torch.stack([c, 2 * c]),
    "comparisons": lambda a, b, c: ((a > b) | (a <= 0)) & ~a.isnan(),
    "conversions": lambda a, b, c: a.float().to(torch.float64).clone().type_as(b) + torch.ones_like(a),
    "sums": lambda a, b, c: (a.sum(), (a + 1).mean(), torch.sum(a.exp(), dtype=torch.float64), (a > 0).sum()),
    "extremes": lambda a, b, c: ((a - 9).max(), (a + 9).min(), torch.amax(a.round()), (a * 3).long().min()),
    "norms": lambda a, b, c: [a.norm(), *(torch.linalg.vector_norm(a, p) for p in (0, 1, 3, torch.inf, -torch.inf))],
    "spread": lambda a, b, c: (a.std(), (a + 100).var(unbiased=False), a.var(False)) if a.ndim else a,
    "tests": lambda a, b, c: ((a > -9).all(), (a > 9).any(), (a > 0).any(), a.relu().count_nonzero()),
    "by dimension": lambda a, b, c: (a.sum(0), a.mean(-1, keepdim=True), a.amin(0), a.norm(dim=-1), a.norm(1, 0)),
    "more by dimension": lambda a, b, c: (a.var(-1, correction=0), (a > 0).all(-1), a.max(0).values, a.argmax()),
    "products": lambda a, b, c: (flat(a) @ flat(b), torch.outer(flat(a), flat(c)), torch.tensordot(a, b, a.ndim)),
    "views": lambda a, b, c: (a[None].mT if a.ndim else a, a.view(-1)[::2], a.unsqueeze(0).expand(2, *a.shape)),
    "joins": lambda a, b, c: (torch.cat([flat(a), flat(c), flat(b)]), torch.stack((a, b)), flat(a).chunk(2)),
    "orders": lambda a, b, c: (flat(a).sort().values, a.softmax(-1), a.cumsum(0), flat(a).flip(0), a[a > 0]),
    "complex": lambda a, b, c: (torch.complex(a, b).norm(), torch.view_as_real(torch.complex(a, b).conj() * 1j)),
    "foreach": lambda a, b, c: (*torch._foreach_mul([a, b, c], [b, b, a]), *torch._foreach_norm([a, c, b], 3)),
    "python": lambda a, b, c: [torch.tensor(x) for x in (a.tolist(), a.numel(), a.shape, torch.equal(a, a + 0))],
}
WRITES = {
    "arithmetic": lambda a, b, c: a.mul_(b).add_(c, alpha=2).sub_(1).clamp_(max=0.5),
    "out": lambda a, b, c: torch.add(b, c, out=a.data),
    "fills": lambda a, b, c: (a.fill_(3).masked_fill_(b > 0, 1), nn.init.constant_(b, 2)),
    "copies": lambda a, b, c: (c.copy_(a), a.copy_(b), b.data.copy_(c * 2)),
    "data": lambda a, b, c: (setattr(a, "data", b.data + 1), setattr(b, "data", c.clone())),
    "random": lambda a, b, c: (nn.init.normal_(a), b.data.uniform_(), nn.init.trunc_normal_(a, std=0.5)),
    "items": lambda a, b, c: (a.__setitem__(b > 0, 7.0), b.__setitem__(..., a)),
    "views": lambda a, b, c: (a.data.view(-1)[-2:].normal_(), b.detach()[None].transpose(0, -1).mul_(2)),
    "two views": lambda a, b, c: torch._foreach_mul_([a.data.view(-1)[:1], a.data.view(-1)[1:]], 2.0),
    "a view as data": lambda a, b, c: (setattr(a, "data", b.data.view(b.shape)), b.set_(c.clone())),
    "scalars": lambda a, b, c: torch._foreach_addcmul_([a, b], [c, c], [c, c], torch.tensor([2.0, 3.0])),
    "diagonal": lambda a, b, c: a.diagonal().zero_() if a.ndim > 1 else a.view(-1).unfold(0, 1, 2).zero_(),
    "scatter": lambda a, b, c: a.view(-1).index_add_(0, torch.tensor([0, 0]), c.new_ones(2)),
    "foreach": lambda a, b, c: (torch._foreach_lerp_([a, c], [b, b], 0.3), torch._foreach_add_([a, b], 1.0)),
}


def outcome(function, tensors, writes):
    torch.manual_seed(7)
    with torch.set_grad_enabled(not writes):
        results = [t for t in torch.utils._pytree.tree_leaves(function(*tensors)) if t is not None]
    results = [as_whole(t).clone() for t in (tensors if writes else results)]
    if losses := [t.sin().sum() for t in results if t.requires_grad and not writes]:
        sum(losses).backward()
    gradients = [None if t.grad is None else as_whole(t.grad) for t in tensors[:2]]
    return [t.detach() for t in results], gradients


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("shape", "seed"), [((2,), 0), ((2, 2), 1), *[(s, n) for n in range(2, 8) for s in [(3,), (2, 2)]]]
)
@on_ranks()
def test_random_functions_under_random_layouts(mesh, seed):
    comm, rng = MeshContext(mesh, "a test"), random.Random(seed)
    for table in (READS, WRITES):
        for name, function in list(table.items()) * 3:
            shape = rng.choice(SHAPES)
            torch.manual_seed(rng.randrange(2**30))
            a, b, c = torch.randn(3, *shape, dtype=torch.float64)
            first = random_layout(rng, shape, comm.shape)
            second = rng.choice([first, random_layout(rng, shape, comm.shape)])
            ours = [sharded(comm, a, first), sharded(comm, b, second), c.clone()]
            theirs = [nn.Parameter(a.clone()), nn.Parameter(b.clone()), c.clone()]
            try:
                close(*(outcome(function, tensors, table is WRITES) for tensors in (ours, theirs)), 1e-6)
                for tensor, layout in zip(ours, (first, second), strict=False):  # which shows that padding stays zero
                    for held in filter(torch.is_tensor, (tensor, tensor.grad)):
                        close(held.to_local(), sharded(comm, held.full_tensor().detach(), layout).to_local())
            except Exception as error:
                error.add_note(f"{name}: {shape} {first} {second}")
                raise


def by_rows(mesh, *shape):
    comm, whole = MeshContext(mesh, "a test"), torch.randn(shape)
    return sharded(comm, whole, chunked(shape, [0], comm.shape)), whole


@on_ranks(2)
def test_elementwise_functions_need_no_other_rank_and_reductions_do_not_gather(mesh):
    ours, whole = by_rows(mesh, 5, 4)
    if place(mesh):
        with Watch() as watch:
            shadow = (ours.clone().detach() * whole).lerp_(ours.data, 0.5).half()
        assert type(shadow) is ShardedTensor and shadow.shape == (5, 4) and not watch.collectives
        assert len(ours) == 5 and ours.nbytes == 80 and "shape=[5, 4]" in repr(ours)
        assert ours.untyped_storage().nbytes() == 48 and ours.to_local().data_ptr() == ours.data_ptr()
    with Watch() as watch:
        ours.norm(), ours.abs().max(), ours.sum(1), torch._foreach_norm([ours.data, ours.data * 2, whole])
    assert watch.kinds == ["all_reduce"] * 4


@on_ranks(2)
def test_a_nan_in_one_shard_is_in_every_reduction(mesh):
    ours = by_rows(mesh, 4, 4)[0].data
    for row in (0, 3):
        ours.fill_(1)[row, 1] = torch.nan
        assert all(x.isnan() for x in (ours.max(), ours.min(), ours.sum(), *torch._foreach_norm([ours], torch.inf)))


@on_ranks(2)
def test_a_random_fill_is_the_first_ranks_also_in_replicas(mesh):
    comm = MeshContext(mesh, "a test")
    for layout in ((Shard(0, 2),), (REPLICATE,)):
        ours, expected = sharded(comm, torch.zeros(4, 4), layout), torch.empty(4, 4)
        for tensor, seed in ((ours, place(mesh)), (expected, 0)):
            torch.manual_seed(seed)
            nn.init.xavier_uniform_(tensor)
            tensor.data[-1:].normal_()
        close(ours.full_tensor().detach(), expected)


@on_ranks(2)
def test_a_view_follows_its_tensor_and_gradients_are_averaged_over_the_ranks(mesh):
    ours, whole = by_rows(mesh, 4, 4)
    row = ours.detach()[3]
    ours.data.mul_(2)
    close(row.clone(), 2 * whole[3])
    inputs = torch.randn(2, 4, 4)
    (inputs[place(mesh)] * ours).sum().backward()
    close(ours.grad.full_tensor(), inputs.mean(0))
    loss = (inputs[0] @ ours.T).sin().sum()
    with torch.no_grad():
        ours.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with refused("cannot be differentiated"):
        (ours * 2)[0] = 0


@on_ranks(2)
def test_files_copies_and_collectives_get_the_whole_tensor(mesh):
    ours, whole = by_rows(mesh, 5, 4)
    torch.save([ours, ours.data * 2, ours.data[1]], file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert [type(tensor) for tensor in loaded] == [nn.Parameter, torch.Tensor, torch.Tensor]
    close(loaded, [whole, 2 * whole, whole[1]])
    twin = copy.deepcopy(ours)
    dist.all_reduce(ours.data, group=mesh.get_group())
    dist.broadcast(twin.data, 0, mesh.get_group())
    assert dist.P2POp(dist.isend, whole, 0, mesh.get_group()).tensor is whole
    with contextlib.suppress(autoshard.AutoshardError):  # as by a name that was imported earlier, which may be refused
        dist.distributed_c10d.broadcast(twin.data, 0, mesh.get_group())
    close([ours.full_tensor(), twin.full_tensor()], [2 * whole, whole])
    dist.all_reduce(twin.data.view(-1)[4:], group=mesh.get_group())
    close(twin.full_tensor(), torch.cat([whole[:1], 2 * whole[1:]]))
    assert f"{twin[0, 0]:.3f}" == f"{whole[0, 0]:.3f}"
    with pytest.raises(RuntimeError, match="cannot reshape a sharded tensor in place"):
        twin.data.t_()
    with refused("has no address"):
        twin.data[0].data_ptr()
    with pytest.raises(ValueError, match="read-only"):
        ours.detach().numpy()[0] = 0
    with refused("must have the whole shape"):
        ours.data = ours.to_local()
    with refused("takes the address of w"):
        kernel = {"__name__": "kernels", "ct": ctypes}
        exec("def clear(p): ct.memset(p.data_ptr(), 0, p.nbytes)", kernel)
        kernel["clear"](ours)


@on_ranks(2)
def test_compiled_code_sees_the_whole_tensor(mesh):
    ours, whole = by_rows(mesh, 6, 4)
    function = torch.compile(lambda x: x / x.abs().max() * x.shape[0] + x.mean(0), backend="eager")
    close(as_whole(function(ours.detach())), function(whole))
