"""For tests that train a model on real ranks beside its twin in one process."""

import contextlib
import copy
import functools
import importlib
import inspect
import random
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import autoshard
from autoshard.solve import space


def on_ranks(*mesh_shape):
    """Run the test's body on the shared ranks, with a mesh as its first argument.

    Without a shape, the test is parametrized by `shape`, which the body does not get.
    """

    def decorate(body):
        def test(ranks, shape=mesh_shape, **arguments):
            __tracebackhide__ = True
            ranks.run(_run_body, shape, body.__module__, body.__name__, arguments)

        names = ["ranks", *["shape"] * (not mesh_shape), *list(inspect.signature(body).parameters)[1:]]
        functools.update_wrapper(test, body)
        test.__signature__ = inspect.Signature([inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in names])
        return test

    return decorate


def _run_body(mesh, module, name, arguments):
    getattr(importlib.import_module(module), name).__wrapped__(mesh, **arguments)


class Net(nn.Module):
    """A model from a function of (self, *inputs). Tensors among the members become buffers."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            if type(member) is torch.Tensor:
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def mlp(width=8, hidden=16):
    return nn.Sequential(nn.Linear(width, hidden), nn.Tanh(), nn.Linear(hidden, width))


def weight(*shape):
    return nn.Parameter(torch.randn(shape))


class _RandomCosts(autoshard.CostModel):
    seed = 0

    def op_time(self, op):
        return 1e-3 * random.Random(f"{self.seed} {op!r}").random()

    def collective_time(self, collective):
        return (1e-7 if self.seed % 2 else 1e-4) * random.Random(f"{self.seed} {collective!r}").random()


def random_costs(seed):
    """Prices that lead to valid plans that nobody would choose. Odd seeds make collectives almost free."""
    costs = _RandomCosts.preset("cpu")
    costs.seed = seed
    return costs


class FreeLinks(autoshard.CostModel):
    """Only arithmetic counts, so the plan splits all of it. Among such plans, the one that sends least wins."""

    def op_time(self, op):
        return 1e-6 * op.flops

    def collective_time(self, collective):
        return 1e-9 * (100 + collective.bytes)


def place(mesh):
    """This rank's index in row-major mesh order."""
    return mesh.mesh.flatten().tolist().index(torch.distributed.get_rank())


def rows(mesh, tensor, dim=0):
    return tensor.chunk(mesh.size(), dim)[place(mesh)]


def gather(mesh, tensor):
    """Every rank's tensor, stacked in mesh order."""
    for axis in reversed(range(mesh.ndim)):
        parts = [torch.empty_like(tensor) for _ in range(mesh.size(axis))]
        torch.distributed.all_gather(parts, tensor.detach().contiguous(), mesh.get_group(axis))
        tensor = torch.stack(parts)
    return tensor.flatten(0, mesh.ndim - 1)


def parallelize(model, mesh, *examples, **options):
    """A parallel copy. The model itself stays the twin."""
    return autoshard.auto_parallelize(copy.deepcopy(model), mesh, examples or None, **{"backend": "eager", **options})


def verify(model, mesh, *whole, **options):
    """`autoshard.verify` on this rank's rows of the inputs, or on all of them if `batch_axes` is ()."""
    mine = whole if options.get("batch_axes") == () else [rows(mesh, tensor) for tensor in whole]
    return autoshard.verify(model, mesh, tuple(mine), **{"backend": "eager", **options})


def held_share(model):
    """The share of the parameters' bytes that this rank holds."""
    return sum(p.untyped_storage().nbytes() for p in model.parameters()) / sum(p.nbytes for p in model.parameters())


def close(ours, theirs, tolerance=2e-5):
    __tracebackhide__ = True
    torch.testing.assert_close(ours, theirs, rtol=10 * tolerance, atol=tolerance)


def step_both(parallel, twin, tolerance=2e-5):
    """Take a step of SGD on both, and compare all state. Adam would hide a constant factor."""
    __tracebackhide__ = True
    untouched = [[name for name, p in model.named_parameters() if p.grad is None] for model in (parallel, twin)]
    assert untouched[0] == untouched[1], untouched
    for model in (parallel, twin):
        torch.optim.SGD(model.parameters(), lr=0.5).step()
        model.zero_grad()
    close(dict(parallel.full_state_dict()), dict(twin.state_dict()), tolerance)


def train_both(mesh, parallel, twin, *whole, steps=1, tolerance=2e-5):
    """For a model that returns one tensor, of rows or a loss."""
    __tracebackhide__ = True
    for _ in range(steps):
        ours, theirs = parallel(*(rows(mesh, tensor) for tensor in whole)), twin(*whole)
        close(ours, rows(mesh, theirs) if theirs.ndim else theirs, tolerance)
        ours.sin().mean().backward()
        theirs.sin().mean().backward()
        step_both(parallel, twin, tolerance)


def refused(pattern):
    return pytest.raises(autoshard.AutoshardError, match=pattern)


@contextlib.contextmanager
def warned(mesh, pattern, times=1):
    """The first rank gets so many warnings that hold the text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    found = [str(w.message) for w in caught if w.category is autoshard.AutoshardWarning and pattern in str(w.message)]
    assert place(mesh) or len(found) == times, [str(w.message) for w in caught]


@contextlib.contextmanager
def quiet():
    """Any warning of ours is an error."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", autoshard.AutoshardWarning)
        yield


class Watch(TorchDispatchMode):
    """Records the collectives that run, as (kind, bytes of the whole buffer), and the shapes of all results."""

    KINDS = ("all_gather", "all_reduce", "reduce_scatter", "all_to_all")

    def __init__(self):
        super().__init__()
        self.collectives, self.shapes, self.waits = [], [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [t for t in (result if isinstance(result, tuple | list) else [result]) if isinstance(t, torch.Tensor)]
        self.shapes += [tensor.shape for tensor in tensors]
        if func.namespace == "_c10d_functional":
            self.waits += "wait" in str(func)
            given = args[0][0] if isinstance(args[0], list) else args[0]
            self.collectives += [(k, max(given.nbytes, tensors[0].nbytes)) for k in self.KINDS if k in str(func)]
        return result

    @property
    def kinds(self):
        return [kind for kind, _ in self.collectives]


def beside_ddp(model, mesh, **options):
    """A sharded copy under join_batches=False, and a copy under DDP along the first axis."""
    options = {"join_batches": False, "param_fraction": 1.5 / mesh.size(), **options}
    if mesh.ndim > 1:
        options["batch_axes"] = ("dp",)
    ddp = nn.parallel.DistributedDataParallel(
        copy.deepcopy(model), process_group=mesh.get_group(0), find_unused_parameters=True
    )
    return parallelize(model, mesh, **options), ddp


def train_like_ddp(mesh, parallel, ddp, make_batch, steps=3, tolerance=2e-5):
    """`make_batch` gets 1, 2 or 3, by the rank and the step, and gives keywords."""
    __tracebackhide__ = True
    for step in range(steps):
        torch.manual_seed(100 * step + mesh.get_local_rank(0))
        batch = make_batch(1 + (step + mesh.get_local_rank(0)) % 3)
        ours, theirs = (getattr(output, "loss", output) for output in (parallel(**batch), ddp(**batch)))
        close(ours, theirs, tolerance)
        ours.sin().mean().backward()
        theirs.sin().mean().backward()
        step_both(parallel, ddp.module, tolerance)


@contextlib.contextmanager
def forcing(target, factors):
    """Plans that are made inside split each such op by these factors, one for each axis, if it can be split so."""
    offered = space.strategies

    def strategies(node, *args):
        found = offered(node, *args)
        forced = [s for s in found if node.target is target and _factors(s.picks) == tuple(factors)]
        return forced or found

    with mock.patch.object(space, "strategies", strategies):
        yield


def _factors(picks):
    return tuple(pick and pick[0] for pick in picks)


def picked(model_or_plan, target, blocks=False):
    """The ways in which the plan splits such ops."""
    solver = getattr(model_or_plan, "plan", model_or_plan).solver
    pairs = zip(solver.planner.analysis_for(solver.decisions).joint.nodes, solver.decisions.picks, strict=True)
    return {picks if blocks else _factors(picks) for node, picks in pairs if node.target is target}
